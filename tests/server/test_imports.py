"""`run` imports everything that its settings can reach before it reports ready.

An import under traffic blocks the event loop, and fails if the installation was upgraded meanwhile.
"""

import contextlib
import gzip
import signal
import sys
import zlib
from pathlib import Path

import pika
import pytest

from testkit.fake_registry import FakeSchemaRegistry
from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.tcp_proxy import TcpProxy
from tests.environment import DEAD_LETTER, ORDER_SCHEMA, make_invalid_order, make_order, make_route

RECORDING_COMMAND = [sys.executable, Path(__file__).with_name("import_recording_gate.py")]
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}


@contextlib.contextmanager
def forbid_imports_after_ready(environment, **sections):
    """Start a gate, yield it once it is ready, then stop it and check its recorded imports."""
    gate = GateProcess(environment.write_settings(**sections), command=RECORDING_COMMAND).start()
    environment.gates.append(gate)
    gate.wait_for_endpoint("/readyz")
    imports_file = environment.directory / "imports.txt"
    startup_imports = imports_file.read_text().split()
    assert "proxy.relay.consumer" in startup_imports
    # Each of these libraries would add at least 5 MiB.
    assert not {"pydantic", "rich.console"} & set(startup_imports)
    needs_http_client = "management_url" in sections.get("broker", {}) or "url" in sections.get(
        "registry", {}
    )
    assert ("aiohttp" in startup_imports) == needs_http_client
    yield gate
    assert gate.stop() == 0
    assert imports_file.read_text().split()[len(startup_imports) :] == []


def publish_mixed_traffic(channel, exchange):
    """Publish 5 valid and 4 invalid messages. The largest needs a worker process."""

    def publish_body(body, type_name="order.created", **properties):
        properties = pika.BasicProperties(type=type_name, reply_to="replies", **properties)
        channel.basic_publish(exchange, "order.eu", body, properties)

    publish_body(make_order(1), user_id="guest")
    publish_body(make_order(2, lines=[{"sku": number} for number in range(200_000)]))
    for encoding, compress in COMPRESSORS.items():
        publish_body(compress(make_order(3)), content_encoding=encoding)
    publish_body(make_order(3).decode().encode("utf-16"), content_encoding="utf-16")
    publish_body(make_invalid_order(4))
    publish_body(b"{\xff")
    publish_body(make_order(5), "order.invented")
    publish_body(b"not gzip", content_encoding="gzip")


@pytest.mark.parametrize(
    ("engine", "log_format"), [("jsonschema-rs", "json"), ("fastjsonschema", "text")]
)
def test_relay_imports_nothing_after_ready(environment, rabbitmq, engine, log_format):
    environment.bind_queue(key="order.*")
    retry = {"name": "work", "queue": "work", "delays": ["50ms"], "declare": True}
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        url = environment.create_user("gate", "management").replace(
            f":{rabbitmq.port}/", f":{tcp_proxy.port}/"
        )
        with forbid_imports_after_ready(
            environment,
            broker={"url": url, "management_url": environment.management_url},
            log={"format": log_format},
            registry={"path": "schemas", "engine": engine},
            routes=[make_route(error_reply=True, retry={"delays": ["50ms"]})],
            retries=[{**retry, "dead_letter": DEAD_LETTER}],
        ) as gate:
            publish_mixed_traffic(environment.channel, "orders.front")
            environment.publish_message(make_order(6), key="unroutable")
            environment.publish_message(make_order(7), "", "work")
            for _ in range(2):
                method = wait_until(lambda: environment.channel.basic_get("work")[0])
                environment.channel.basic_reject(method.delivery_tag, requeue=False)
            environment.consume_messages("billing", 5)
            environment.consume_messages("orders.dead", 6)

            id_schema = {"type": "string", "format": "date-time", "pattern": "^2"}
            environment.write_schema("order.paid", {"properties": {"id": id_schema}})
            environment.write_schema("order.shipped", ORDER_SCHEMA)
            gate.process.send_signal(signal.SIGHUP)
            tcp_proxy.close_connections()
            wait_until(lambda: "route resumed" in gate.log_file.read_text())
            environment.publish_message(make_order(8), type="order.paid")
            wait_until(lambda: gate.get_metric("rejects_total", type="order.paid"))
            assert gate.request_endpoint("/missing")[0] == 404


def test_remote_registry_imports_nothing_after_ready(environment):
    environment.bind_queue()
    with FakeSchemaRegistry() as registry:
        registry.register_schema("order.created", ORDER_SCHEMA)
        with forbid_imports_after_ready(environment, registry={"url": registry.url}):
            publish_mixed_traffic(environment.channel, "orders.front")
            environment.consume_messages("billing", 5)
            environment.consume_messages("orders.dead", 4)


def test_edge_imports_nothing_after_ready(environment, rabbitmq):
    environment.bind_queue()
    port = find_free_port()
    guard = {"name": "orders", "exchange": "orders", "dead_letter": DEAD_LETTER}
    edge = {"listen": f"127.0.0.1:{port}", "guards": [guard]}
    with forbid_imports_after_ready(environment, edge=edge) as gate:
        url = environment.url.replace(f":{rabbitmq.port}/", f":{port}/")
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            publish_mixed_traffic(connection.channel(), "orders")
            wait_until(lambda: gate.get_metric("rejects_total") == 4)
        environment.consume_messages("billing", 5)
