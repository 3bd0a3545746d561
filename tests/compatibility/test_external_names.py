"""Names that users' scripts depend on, checked through the installed command.

These tests import nothing from `proxy`, so renaming a Python symbol cannot change what they expect.
"""

import json
import re

import pytest

from tests.environment import ORDER_SCHEMA, make_invalid_order, make_order, make_route

DLQ_OPTIONS = (
    "--config --route --reason --type --message-id --older-than --newer-than --limit --adopt --json"
)
COMMAND_OPTIONS = {
    "run": "--config",
    "check": "--config --broker --json",
    "compat": "--mode --time-limit --json",
    "init": "--json",
    "validate": "--config --route --type --json",
    "dlq list": DLQ_OPTIONS,
    "dlq show": f"{DLQ_OPTIONS} --reveal",
    "dlq export": f"{DLQ_OPTIONS} --output",
    "dlq discard": f"{DLQ_OPTIONS} --all --by --yes",
    "dlq replay": f"{DLQ_OPTIONS} --patch --from --rate --include-expired --include-replied"
    " --by --yes",
}


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_help_lists_released_options(cli, command):
    result = cli(*command.split(), "--help")
    assert result.returncode == 0
    assert set(COMMAND_OPTIONS[command].split()) <= set(re.findall(r"--[a-z-]+", result.stdout))


def test_settings_schema_keeps_released_definition_names(cli, tmp_path):
    assert cli("init", tmp_path).returncode == 0
    definitions = json.loads((tmp_path / "settings.schema.json").read_text())["definitions"]
    expected = "Bind Broker DeadLetter Edge Guard Http Limits Log Registry Retry Route Rpc"
    assert {*expected.split(), "Schedule", "Tls", "Variable"} <= definitions.keys()
    assert all(definition.get("title", name) == name for name, definition in definitions.items())


def test_compat_json_keeps_released_keys(cli, tmp_path):
    (tmp_path / "old.json").write_text('{"type": "number"}')
    (tmp_path / "new.json").write_text('{"type": "integer"}')
    report = json.loads(cli("compat", "old.json", "new.json", "--json", cwd=tmp_path).stdout)
    assert set(report) == {"ok", "verdict", "mode", "changes", "findings", "warnings"}
    [change] = report["changes"]
    assert set(change) == {"kind", "type", "old_version", "new_version", "findings", "warnings"}
    [finding] = change["findings"]
    expected_keys = "verdict direction problem pointer schema_pointer who example"
    expected_keys += " id accepted file line"
    assert set(finding) == set(expected_keys.split())
    assert (report["mode"], change["kind"]) == ("full", "edited")
    assert (finding["verdict"], finding["direction"]) == ("breaking", "backward")


def test_check_json_keeps_released_keys_and_permission_names(environment, cli):
    url = environment.create_user("restricted", configure="^$", write="^$", read="^$")
    result = cli(
        "check", "-c", environment.write_settings(broker={"url": url}), "--broker", "--json"
    )
    report = json.loads(result.stdout)
    assert set(report) == {"ok", "types", "warnings", "findings"}
    for finding in report["findings"]:
        assert set(finding) == {"level", "route", "text", "mend", "caution"}
    [denial] = [finding for finding in report["findings"] if "set_permissions" in finding["mend"]]
    assert denial["level"] == "missing"
    for permission in ("configure", "write", "read"):
        assert f"{permission} on '" in denial["text"]


def test_http_server_keeps_released_paths(environment):
    gate = environment.start_gate()
    assert gate.request_endpoint("/healthz") == (200, "ok\n")
    assert gate.request_endpoint("/readyz") == (200, "ready\n")
    assert "amqp_gate_" in gate.request_endpoint("/metrics")[1]


@pytest.mark.parametrize(
    ("locator", "type_name"), [("exchange", "orders.front"), ("routing_key", "order.eu")]
)
def test_type_locator_keeps_released_name(environment, locator, type_name):
    environment.write_schema(type_name, ORDER_SCHEMA)
    environment.bind_queue()
    environment.start_gate(routes=[make_route(type=locator)])
    environment.publish_message(make_order(1), type="unregistered")
    environment.consume_messages("billing", 1)


def test_error_reply_keeps_released_fields(environment):
    environment.bind_queue()
    environment.channel.queue_declare("replies", durable=True)
    environment.start_gate(routes=[make_route(error_reply=True)])
    environment.publish_message(
        make_invalid_order(1), reply_to="replies", correlation_id="request-1"
    )
    [(_, properties, body)] = environment.consume_messages("replies", 1)
    assert (properties.type, properties.correlation_id) == ("amqp-gate.error", "request-1")
    assert properties.headers["x-gate-reason"] == "schema_violation"
    reply = json.loads(body)
    assert reply.pop("error")
    assert reply == {"reason": "schema_violation", "type": "order.created", "route": "orders"}


def test_audit_log_keeps_released_events_and_keys(environment, cli):
    environment.bind_queue()
    gate = environment.start_gate()
    environment.publish_message(make_invalid_order(1), message_id="order-1")
    environment.wait_for_depth("orders.dead", 1)
    options = "--route orders --adopt --reason schema_violation --type order.created --limit 5"
    options += " --message-id order-1 --older-than 1ms --newer-than 1h --by alice --yes"
    result = cli("dlq", "discard", "-c", gate.settings_file, *options.split())
    records = [json.loads(line) for line in result.stderr.splitlines() if line.startswith("{")]
    events = {record["event"]: record for record in records}
    expected_keys = "by user queue route reason type message_id correlation_id"
    assert set(expected_keys.split()) <= events["discarded"].keys()
    expected_summary = {
        "by": "alice",
        "user": "guest",
        "discarded": 1,
        "staying": 0,
        "queues": ["orders.dead"],
        "route": "orders",
        "adopt": True,
        "reasons": ["schema_violation"],
        "types": ["order.created"],
        "message_ids": ["order-1"],
        "older_than": 0.001,
        "newer_than": 3600,
        "limit": 5,
    }
    assert expected_summary.items() <= events["discarded in all"].items()
