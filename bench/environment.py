"""The broker, and a fresh virtual host on it for each run.

front0 ─▶ in0 ─▶ relay ─▶ target ─▶ out
           └─ rejected ─▶ dlx ─▶ dead
"""

import json
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pika
import trustme

from bench import binary_payloads
from bench.load_generator import MessageCountError
from bench.resource_usage import get_cpu_seconds, list_process_tree
from bench.workloads import Workload
from testkit.ports import find_free_port
from testkit.rabbitmq_node import RabbitMqNode

DEAD_LETTER = {"exchange": "dlx", "queue": "dead"}
_WAL_BYTES = 2**31


class BenchmarkBroker(RabbitMqNode):
    """A node with the Shovel plugin and a TLS port."""

    def __init__(self) -> None:
        plugins = "rabbitmq_management", "rabbitmq_shovel"
        super().__init__(plugins=plugins)
        self.tls_port, self.ca_file = find_free_port(), self.home_directory / "ca.pem"
        authority, pem = trustme.CA(), self.home_directory / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        with (self.home_directory / "rabbitmq.conf").open("a") as settings:
            settings.write(
                f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
                f"ssl_options.certfile = {pem}\n"
                f"ssl_options.keyfile = {pem}\n"
                f"raft.wal_max_size_bytes = {_WAL_BYTES}\n"
                "raft.wal_max_entries = 100000000\n"
            )

    def roll_over_wal(self) -> None:
        """Roll the write-ahead log over between runs, where it slows no measurement."""
        if any(
            file.stat().st_size > _WAL_BYTES / 2
            for file in self.home_directory.glob("data/*/quorum/*/*.wal")
        ):
            self.run_rabbitmqctl("eval", "ra_log_wal:force_roll_over(ra_log_wal).")


class BenchmarkEnvironment:
    """The topology that the gate would declare, shared by every implementation."""

    def __init__(self, rabbitmq: RabbitMqNode, workload: Workload) -> None:
        self.rabbitmq, self.workload, self.vhost = rabbitmq, workload, uuid.uuid4().hex[:12]
        self.url = self.relay_url = rabbitmq.url + self.vhost
        self.inbound_queues = [f"in{number}" for number in range(workload.routes)]
        self.ca_file = None
        if workload.tls:
            self.relay_url = f"amqps://guest:guest@127.0.0.1:{rabbitmq.tls_port}/{self.vhost}"
            self.ca_file = str(rabbitmq.ca_file)

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="bench-"))
        self.schema_directory = self.directory / "schemas"
        self.schema_directory.mkdir()
        self.descriptor_file = self.directory / "descriptors.binpb"
        if language := self.workload.language:
            binary_payloads.write_schemas(language, self.schema_directory)
            if language == "protovalidate":
                self.descriptor_file.write_bytes(binary_payloads.build_descriptor_set(language))
        else:
            for name, schema in self.workload.iter_schemas():
                (self.schema_directory / f"{name}.json").write_text(json.dumps(schema))
        self.rabbitmq.call_management_api("PUT", "vhosts", self.vhost)
        permissions = dict.fromkeys(["configure", "write", "read"], ".*")
        self.rabbitmq.call_management_api("PUT", "permissions", self.vhost, "guest", **permissions)
        self._connection = pika.BlockingConnection(pika.URLParameters(self.url + "?heartbeat=0"))
        self._channel = self._connection.channel()

        queue_type = {"x-queue-type": self.workload.queue_type}
        inbound = queue_type | {
            "x-dead-letter-exchange": "dlx",
            "x-dead-letter-routing-key": "dead",
        }
        if self.workload.queue_type == "quorum":
            inbound |= {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
            inbound |= {"x-delivery-limit": 20}
        if self.workload.ordering_keys:
            inbound |= {"x-single-active-consumer": True}
        self._declare_bound_queue("target", "out", "#", queue_type)
        dead_letter_arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
        self._declare_bound_queue("dlx", "dead", "dead", dead_letter_arguments)
        for number, queue in enumerate(self.inbound_queues):
            self._declare_bound_queue(f"front{number}", queue, "#", inbound)
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self.rabbitmq.call_management_api("DELETE", "vhosts", self.vhost)
        shutil.rmtree(self.directory)

    def _declare_bound_queue(
        self, exchange: str, queue: str, key: str, arguments: dict[str, Any]
    ) -> None:
        self._channel.exchange_declare(exchange, "topic", durable=True)
        self._channel.queue_declare(queue, durable=True, arguments=arguments)
        self._channel.queue_bind(queue, exchange, key)

    def get_queue_depth(self, queue: str) -> int:
        return self._channel.queue_declare(queue, passive=True).method.message_count

    def get_consumer_count(self, queue: str) -> int:
        return self._channel.queue_declare(queue, passive=True).method.consumer_count

    def assert_queue_depths(self, **depths: int) -> None:
        """Raise MessageCountError unless the queues have `depths` and the others are empty."""
        expected = dict.fromkeys([*self.inbound_queues, "out", "dead"], 0) | depths
        if (actual := {queue: self.get_queue_depth(queue) for queue in expected}) != expected:
            raise MessageCountError(f"the queue depths are {actual}, expected {expected}")

    def wait_for_idle_broker(self) -> None:
        """Wait up to two seconds for the broker to finish its background work."""
        broker = list_process_tree(self.rabbitmq.process.pid)
        for _ in range(40):
            before = get_cpu_seconds(broker)
            time.sleep(0.05)
            if get_cpu_seconds(broker) - before < 0.005:
                return

    @contextmanager
    def measure_broker_cpu(self, figures: dict[str, float], messages: int) -> Iterator[None]:
        broker = list_process_tree(self.rabbitmq.process.pid)
        before = get_cpu_seconds(broker)
        yield
        figures["broker"] = (get_cpu_seconds(broker) - before) / messages * 1e6

    def write_settings(self, **sections: Any) -> Path:
        """Write the gate's settings. Without `sections`, each inbound queue gets a route."""
        workload = self.workload
        routes = [
            {"name": queue, "queue": queue, "exchange": "target", "dead_letter": DEAD_LETTER}
            | ({"format": "cloudevents"} if workload.envelope else {})
            | ({} if workload.queue_type == "quorum" else {"queue_type": workload.queue_type})
            | ({"ordering_key": "header:tenant"} if workload.ordering_keys else {})
            | ({"duplicate_keys": workload.duplicate_keys} if workload.duplicate_keys else {})
            for queue in self.inbound_queues
        ]
        tls = {"tls": {"ca_file": self.ca_file}} if workload.tls else {}
        settings = {
            "broker": {"url": self.relay_url, **tls},
            "registry": {"path": "schemas"}
            | ({"engine": workload.engine} if workload.engine else {}),
        }
        file = self.directory / "gate.yaml"
        file.write_text(json.dumps(settings | (sections or {"routes": routes})))
        return file
