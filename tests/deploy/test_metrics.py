"""The dashboard, the alerts and the manual, against the metrics that the gate exports."""

import itertools
import json
import re
import urllib.parse
import urllib.request
from importlib import import_module

import pika

from proxy.broker.errors import PauseCause
from proxy.edge.metrics import REPLY_OUTCOMES, CloseCause
from proxy.schemas.result import DeadLetterReason
from proxy.telemetry.message_metrics import OUTCOMES
from proxy.telemetry.metrics import METRIC_FAMILIES, Histogram
from testkit.polling import wait_until
from testkit.ports import find_free_port, is_listening
from testkit.tool_installer import ROOT
from tests.deploy.programs import ALERTS, DASHBOARD, read_yaml, run_program, run_server, write_yaml
from tests.environment import DEAD_LETTER, ORDER_SCHEMA, make_invalid_order, make_order, make_route

for file in ROOT.glob("proxy/*/metrics.py"):
    import_module(f"proxy.{file.parent.name}.metrics")

LABELS = {family.name: list(family.label_names) for family in METRIC_FAMILIES}
SERIES = LABELS | {
    family.name + suffix: [*family.label_names, "le"]
    for family in METRIC_FAMILIES
    if isinstance(family, Histogram)
    for suffix in ("_bucket", "_sum", "_count")
}
METRIC_NAME = re.compile(r"\bamqp_gate_\w+")
DASHBOARD_MODEL = json.loads(DASHBOARD.read_bytes())
TARGETS = [target for panel in DASHBOARD_MODEL["panels"] for target in panel.get("targets", ())]
RULES = [rule for group in read_yaml(ALERTS)["groups"] for rule in group["rules"]]
MANUAL = (ROOT / "docs/reference/metrics.md").read_text("utf-8")


def test_dashboard_alerts_and_docs_name_only_existing_metrics():
    for file in (DASHBOARD, ALERTS, ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        assert set(METRIC_NAME.findall(file.read_text("utf-8"))) - SERIES.keys() == set(), file


def test_queries_use_only_labels_that_their_metrics_have():
    panel_queries = [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]
    for query, text in panel_queries + [
        (rule["expr"], rule["annotations"]["summary"]) for rule in RULES
    ]:
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        named = re.findall(r"(?:\{\{|\$labels\.)(\w+)", text)
        assert not grouped or set(named) <= set(grouped), query
        used = {*grouped, *named, *re.findall(r'(\w+)=~?"', query)}
        for name in METRIC_NAME.findall(query):
            assert used <= {*SERIES[name], "namespace", "instance"}, query


def test_manual_lists_every_metric_with_its_labels_and_their_values():
    rows = re.findall(r"^\| `(amqp_gate_\w+)` \|(.*?)\|", MANUAL, re.M)
    assert {name: re.findall(r"\w+", labels) for name, labels in rows} == LABELS
    text = MANUAL + (ROOT / "docs/reference/reasons.md").read_text("utf-8")
    values = (*DeadLetterReason, *PauseCause, *CloseCause, *OUTCOMES, *REPLY_OUTCOMES)
    assert [value for value in values if f"`{value}`" not in text] == []


def query_prometheus(port, expression):
    expression = re.sub(r"\$(namespace|route)", ".*", expression)
    expression = re.sub(r"\$__(rate_interval|range)", "10s", expression)
    url = f"http://127.0.0.1:{port}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with client.open(url, timeout=20) as response:
            series = json.load(response)["data"]["result"]
    except urllib.error.HTTPError as error:
        if error.code == 503:  # It is still starting.
            return []
        raise AssertionError(expression) from error
    return [sample for sample in series if sample["value"][1] != "NaN"]


def test_every_query_of_the_dashboard_returns_data_under_mixed_traffic(environment):
    (environment.directory / "schemas/order.created.json").unlink()
    environment.write_schema("order.created/1", ORDER_SCHEMA)
    environment.bind_queue()
    environment.bind_queue("server", "rpc")
    listen, port = f"127.0.0.1:{find_free_port()}", find_free_port()
    guard = {"name": "caller", "exchange": "rpc", "dead_letter": DEAD_LETTER}
    gate = environment.start_gate(
        endpoint="/healthz",
        broker={"management_url": environment.management_url},
        routes=[
            make_route(intercept="live"),
            make_route(name="waiting", queue="absent", bind=None, declare=False),
        ],
        edge={"listen": listen, "guards": [{**guard, "rpc": {"timeout": "1s"}}]},
    )
    wait_until(
        lambda: (
            environment.get_queue_depth("orders.inbound") is not None
            and environment.get_consumer_count("orders.inbound")
        )
    )

    config = read_yaml(ROOT / "deploy/prometheus.yaml")
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(ALERTS)]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{gate.port}"]
    file = write_yaml(environment.directory / "prometheus.yaml", config)
    server = f"--config.file={file}", f"--web.listen-address=127.0.0.1:{port}"

    # An alert's condition is false on a healthy gate, but each series that it reads must exist.
    selectors = re.findall(
        r"\b(?:amqp_gate_\w+|up)\b(?:\{.*?\})?", str([rule["expr"] for rule in RULES])
    )
    queries_without_data = {target["expr"] for target in TARGETS} | set(selectors)
    numbers = itertools.count()
    url = f"amqp://guest:guest@{listen}/{environment.vhost}"
    with (
        run_server(environment.directory, "prometheus", *server),
        pika.BlockingConnection(pika.URLParameters(url)) as connection,
    ):
        caller = connection.channel()
        caller.basic_consume("amq.rabbitmq.reply-to", lambda *_: None, auto_ack=True)

        def have_all_queries_data():
            environment.publish_messages(
                [make_order(1), make_order(2), make_invalid_order(3), b"not JSON"]
            )
            environment.publish_message(make_order(4), type="unheard.of")
            for body in (make_order(5), make_order(6), make_order(7), make_invalid_order(8)):
                rpc_properties = {
                    "reply_to": "amq.rabbitmq.reply-to",
                    "correlation_id": str(next(numbers)),
                }
                caller.basic_publish(
                    "rpc", "ask", body, pika.BasicProperties(type="order.created", **rpc_properties)
                )
            requests = environment.consume_messages("server", 3)
            for (_, request, _), body in zip(
                requests, (make_order(5), make_invalid_order(6)), strict=False
            ):
                environment.publish_message(
                    body, "", request.reply_to, correlation_id=request.correlation_id
                )
            connection.process_data_events()
            queries_without_data.difference_update(
                [
                    expression
                    for expression in queries_without_data
                    if query_prometheus(port, expression)
                ]
            )
            return not queries_without_data

        wait_until(lambda: is_listening(port), "Prometheus")
        try:
            wait_until(have_all_queries_data, timeout=60)
        finally:
            assert not queries_without_data

    assert gate.get_metric("rpc_replies_total", outcome="invalid") > 0
    assert (
        run_program("promtool", "check", "metrics", input=gate.request_endpoint("/metrics")[1])
        == ""
    )
