"""The cluster, its TCP proxies and the gates. Each fault is a method of ChaosEnvironment."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL

import pika

from testkit.fake_registry import FakeSchemaRegistry
from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.rabbitmq_node import RabbitMqNode
from testkit.tcp_proxy import TcpProxy
from testkit.tool_installer import ROOT

SCHEMA = {"type": "object", "required": ["id", "amount"]}
FAULTS = (
    "kill_gate", "close_all_connections", "raise_alarm", "kill_node",
    "stop_gate", "drop_all_traffic", "drop_publishes",
    "interrupt_registry", "kill_dlq_commands",
)  # fmt: skip


class ChaosEnvironment:
    def __init__(self, stack: ExitStack, rng: random.Random, *, ack_early: bool) -> None:
        self._rng = rng
        self.nodes = _start_cluster(stack)
        self.proxies = [stack.enter_context(TcpProxy(node.port)) for node in self.nodes]
        with pika.BlockingConnection(pika.URLParameters(self.nodes[0].url)) as connection:
            channel = connection.channel()
            arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
            for exchange, queue, extra_arguments in (
                ("orders", "billing", {}),
                ("unguarded", "audit", {}),
                # A reconnected consumer must not overtake the messages of its old connection.
                ("keyed", "ledger", {"x-single-active-consumer": True}),
            ):
                channel.exchange_declare(exchange, "topic", durable=True)
                channel.queue_declare(queue, durable=True, arguments=arguments | extra_arguments)
                channel.queue_bind(queue, exchange, "#")

        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._registry = stack.enter_context(FakeSchemaRegistry())
        self._registry.register_schema("order.created", SCHEMA)
        command = [sys.executable, "-m", "scripts.chaos.early_ack_gate"] if ack_early else None
        urls = [f"amqp://127.0.0.1:{proxy.port}/" for proxy in self.proxies]
        self.gates = []
        self.edge_urls: list[str] = []
        # One replica rejects and the other copies, so that each fault hits both methods.
        for number, method in enumerate(("auto", "copy")):
            route = {
                "name": "orders",
                "queue": "inbound",
                "bind": [{"exchange": "front"}],
                "exchange": "orders",
                "dead_letter": {"exchange": "dlx", "queue": "dead", "method": method},
            }
            keyed_route = route | {
                "name": "keyed",
                "queue": "keyed.inbound",
                "bind": [{"exchange": "keyed.front"}],
                "exchange": "keyed",
                "ordering_key": "routing_key",
            }
            broker = {"url": urls[number:] + urls[:number], "heartbeat": "2s"}
            file = directory / f"gate{number}.yaml"
            listen = f"127.0.0.1:{find_free_port()}"
            # The replica that restarts comes first, so that the edge's clients start on it.
            self.edge_urls.insert(0, f"amqp://guest:guest@{listen}/")
            dead_letter = {"exchange": "dlx", "queue": "dead"}
            guards = [
                {"name": "publishes", "exchange": "orders", "dead_letter": dead_letter},
                {"name": "deliveries", "queue": "audit", "dead_letter": dead_letter},
            ]
            settings = {
                "broker": broker,
                "registry": {"url": self._registry.url},
                "routes": [route, keyed_route],
                "edge": {"listen": listen, "guards": guards},
            }
            file.write_text(json.dumps(settings))
            gate = stack.enter_context(GateProcess(file, {"PYTHONPATH": str(ROOT)}, command))
            self.gates.append(gate.wait_for_endpoint("/readyz"))
        self._declared_at = time.monotonic()
        self._killed_node: RabbitMqNode | None = None

    # The first replica is never restarted, so that its memory can be measured over the whole run.

    def kill_gate(self) -> None:
        self.gates[1].kill()
        self.gates[1].start()

    def stop_gate(self) -> None:
        if code := self.gates[1].stop():
            raise RuntimeError(f"the gate exited with code {code} after SIGTERM")
        self.gates[1].start()

    def close_all_connections(self) -> None:
        for proxy in self.proxies:
            proxy.close_connections()

    def drop_all_traffic(self) -> None:
        for proxy in self.proxies:
            proxy.drop_traffic()

    def drop_publishes(self) -> None:
        """Drop publishes while acks still arrive. Other faults usually drop both together."""
        for proxy in self.proxies:
            proxy.drop_traffic(b" out")  # The suffix of each publishing connection's name.
        time.sleep(1)
        self.close_all_connections()

    def raise_alarm(self) -> None:
        with self._rng.choice(self.nodes).raise_memory_alarm():
            time.sleep(self._rng.uniform(1, 3))

    def kill_node(self) -> None:
        self._killed_node = self._rng.choice(self.nodes)
        self._killed_node.kill()

    def interrupt_registry(self) -> None:
        """Restart a replica during a registry outage, so that it depends on its disk cache."""
        self._registry.start_outage()
        self.kill_gate()
        self.gates[1].wait_for_endpoint("/readyz")
        time.sleep(self._rng.uniform(1, 3))
        self._registry.end_outage()

    def kill_dlq_commands(self) -> None:
        """Send SIGKILL to each `dlq` command as soon as it has taken dead letters."""
        with pika.BlockingConnection(pika.URLParameters(self.nodes[0].url)) as connection:
            channel = connection.channel()

            def get_status() -> pika.spec.Queue.DeclareOk:
                return channel.queue_declare("dead", passive=True).method

            for arguments in (["list"], ["export"], ["replay", "--yes"]):
                wait_until(lambda: get_status().message_count and not get_status().consumer_count)
                command = [COMMAND, "dlq", *arguments, "-c", self.gates[0].settings_file]
                with subprocess.Popen(command, stdout=DEVNULL, stderr=DEVNULL) as process:
                    while process.poll() is None and not get_status().consumer_count:
                        pass
                    time.sleep(self._rng.uniform(0, 0.05))
                    process.kill()
                if process.returncode not in (0, 1, -signal.SIGKILL):
                    raise RuntimeError(f"dlq {arguments[0]} exited with code {process.returncode}")

    def restore_cluster(self, fault: str) -> None:
        """Restart a killed node before `fault`, so that two nodes are never down at once."""
        # A consumer without heartbeats keeps its unacked deliveries until its connection closes.
        for proxy in self.proxies:
            proxy.close_dropped_connections()
        if node := self._killed_node:
            node.start()
            self._killed_node = None
        if fault == "kill_node":
            # A node killed just after a quorum queue is declared can restart without its data.
            time.sleep(max(0, self._declared_at + 10 - time.monotonic()))

    def get_settled_counts(self) -> list[float]:
        return [
            gate.wait_for_endpoint("/healthz").get_metric("relay_duration_seconds_count")
            for gate in self.gates
        ]

    def are_routes_active(self) -> bool:
        return all(
            gate.request_endpoint("/readyz")[0] == 200 and not gate.get_metric("route_paused")
            for gate in self.gates
        )


def _start_cluster(stack: ExitStack) -> list[RabbitMqNode]:
    # By default the broker retries an unconfirmed dead letter only after 180 s.
    advanced_config = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 5000}]}]."
    nodes = [first := RabbitMqNode(plugins=(), advanced_config=advanced_config)]
    nodes += (
        RabbitMqNode(plugins=(), advanced_config=advanced_config, cluster_peer=first)
        for _ in range(2)
    )
    peers = "cluster_formation.peer_discovery_backend = classic_config\n" + "".join(
        f"cluster_formation.classic_config.nodes.{number} = {node.name}\n"
        for number, node in enumerate(nodes, 1)
    )
    for node in nodes:
        with (node.home_directory / "rabbitmq.conf").open("a") as config_file:
            config_file.write(peers)
        stack.push(node)
        node.start(wait=False)
    wait_until(lambda: all(node.is_running() for node in nodes), "three nodes", timeout=180)
    running = json.loads(first.run_rabbitmqctl("cluster_status", "--formatter", "json"))[
        "running_nodes"
    ]
    if len(running) != 3:
        raise RuntimeError(f"the cluster has only {running}")
    return nodes
