"""The producer, field and trace of an invalid message, in metrics, logs, spans and `dlq`."""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pika
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.telemetry.violations import MAX_VIOLATION_SERIES
from proxy.validation.attribution import read_trace_context
from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, EdgeFixture, publish_message
from tests.environment import ORDER_SCHEMA, make_invalid_order, make_order, make_route

TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACE_HEADERS = {"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"}


@pytest.fixture
def collector():
    """An OTLP/HTTP server. Its `spans` queue receives the request path and each span."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in resource.scope_spans[0].spans:
                    server.spans.put((self.path, span))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.url = queue.Queue(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_route_attributes_violations_in_bounded_series(environment):
    items = {"items": {"additionalProperties": {"type": "integer"}}}
    properties = {**ORDER_SCHEMA["properties"], "items": items}
    environment.write_schema("order.created", {**ORDER_SCHEMA, "properties": properties})
    environment.bind_queue()
    locators = ["header:service", "property:app_id", "property:user_id"]
    gate = environment.start_gate(routes=[make_route(producer=locators)])
    sender_url = environment.create_user("sender")
    sender = f"sender-{environment.vhost}"

    environment.publish_message(make_invalid_order(1), app_id="checkout", headers=TRACE_HEADERS)
    body = make_order(2, items=[{}, {"secret": "x"}])
    environment.publish_message(body, app_id="checkout", headers={"service": 'a"\nb'})
    with pika.BlockingConnection(pika.URLParameters(sender_url)) as connection:
        publish_message(connection.channel(), b"{", "orders.front", user_id=sender)
    wait_until(lambda: len(gate.read_logs("invalid message")) == 3)

    for producer, pointer, keyword in (
        ("checkout", "/amount", "required"),
        ('a"\nb', "/items/*/*", "type"),
        (sender, "", "malformed_body"),
    ):
        labels = {"producer": producer, "pointer": pointer, "keyword": keyword}
        assert gate.get_metric("violations_total", type="order.created", **labels) == 1
    line = gate.read_logs("invalid message")[0]
    assert (line["producer"], line["field"], line["trace_id"]) == ("checkout", "/amount", TRACE_ID)

    for number in range(MAX_VIOLATION_SERIES + 7):
        properties = pika.BasicProperties(type="order.created", app_id=f"app{number}")
        environment.channel.basic_publish("orders.front", "order.eu", b"{}", properties)
    wait_until(lambda: gate.get_metric("violations_total") == MAX_VIOLATION_SERIES + 10)
    assert gate.get_metric("violations_total", producer="(other)") == 10
    series_count = gate.request_endpoint("/metrics")[1].count("\namqp_gate_violations_total{")
    assert series_count == MAX_VIOLATION_SERIES + 1


def test_edge_uses_login_as_producer_only_for_publishes(environment, cli):
    environment.bind_queue()
    edge = EdgeFixture(environment)
    gate = edge.start_gate(EXCHANGE_GUARD, QUEUE_GUARD)
    parameters = pika.URLParameters(edge.url)
    parameters.client_properties = {"connection_name": "checkout-7"}
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        publish_message(channel, make_invalid_order(1))
        environment.wait_for_depth("orders.dead", 1)
        environment.publish_message(make_invalid_order(2), "orders")
        channel.basic_consume("billing", lambda *_: None)
        environment.wait_for_depth("orders.dead", 2)

    assert [
        (line.get("producer"), line["login"], line["connection_name"])
        for line in gate.read_logs("invalid message")
    ] == [("guest", "guest", "checkout-7"), (None, "guest", "checkout-7")]
    assert gate.get_metric("violations_total", route="out", producer="guest") == 1
    assert gate.get_metric("violations_total", route="in", producer="(unknown)") == 1
    lines = cli("dlq", "list", "-c", gate.settings_file, "--json").stdout.splitlines()
    assert [json.loads(line)["producer"] for line in lines] == ["guest", None]


@pytest.mark.parametrize("source", ["settings", "environment"])
def test_only_invalid_message_adds_error_span(environment, collector, source):
    environment.bind_queue()
    tracing = {"otlp_endpoint": collector.url} if source == "settings" else {}
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    if not tracing:
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
    with GateProcess(environment.write_settings(tracing=tracing), variables) as gate:
        gate.wait_for_endpoint()
        for body in (make_order(1), make_order(2, amount="secret")):
            environment.publish_message(body, app_id="checkout", headers=TRACE_HEADERS)
        path, span = collector.spans.get(timeout=30)
        assert gate.stop() == 0

    assert (path, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "/v1/traces",
        TRACE_ID,
        SPAN_ID,
    )
    assert span.status.code == span.status.STATUS_CODE_ERROR
    attributes = {item.key: item.value.string_value for item in span.attributes}
    assert (attributes["amqp_gate.producer"], attributes["amqp_gate.field"]) == (
        "checkout",
        "/amount",
    )
    assert "secret" not in str(span) and collector.spans.empty()
    [(_, properties, _)] = environment.consume_messages("billing", 1)
    assert properties.headers == TRACE_HEADERS


def test_unreachable_collector_is_logged_and_does_not_stop_route(environment):
    environment.bind_queue()
    tracing = {"otlp_endpoint": f"http://127.0.0.1:{find_free_port()}"}
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
    with GateProcess(environment.write_settings(tracing=tracing), variables) as gate:
        gate.wait_for_endpoint()
        environment.publish_messages([make_invalid_order(1), make_order(2)], headers=TRACE_HEADERS)
        environment.wait_for_depth("billing", 1)
        wait_until(lambda: gate.read_logs("span export failed"))
        assert gate.stop() == 0


def test_endpoint_without_extra_is_usage_error(environment, collector):
    settings_file = environment.write_settings(tracing={"otlp_endpoint": collector.url})
    script = "import sys; sys.modules['opentelemetry'] = None; import proxy.cli.main as m; m.main()"
    with GateProcess(settings_file, command=[sys.executable, "-c", script]) as gate:
        assert gate.process.wait(60) == 2
    assert "amqp-gate[tracing]" in gate.log_file.read_text()


@pytest.mark.parametrize(
    ("header", "is_valid"),
    [
        (f"00-{TRACE_ID}-{SPAN_ID}-00", True),
        (f"01-{TRACE_ID}-{SPAN_ID}-01-future", True),
        (f"ff-{TRACE_ID}-{SPAN_ID}-01", False),
        (f"00-{'0' * 32}-{SPAN_ID}-01", False),
        (f"00-{TRACE_ID}-{'0' * 16}-01", False),
        (f"00-{TRACE_ID}-{SPAN_ID}-011", False),
    ],
)
def test_traceparent_is_parsed_strictly(header, is_valid):
    properties = Properties()
    properties.add_header(b"traceparent", header.encode())
    assert bool(read_trace_context(Message(b"", b"", properties.encode(), b""))) == is_valid
