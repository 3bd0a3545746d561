"""Group ids, producers, and the filters that select by them."""

import json

from tests.dlq.helpers import make_gate_headers
from tests.environment import ORDER_SCHEMA, make_invalid_order, make_order

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_filters_select_listed_groups(environment, dlq):
    dlq.declare_topology()
    headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    dlq.reject_messages([make_order(0, amount="9.50")] * 3, app_id="checkout", headers=headers)
    dlq.reject_messages([make_order(1, amount="1")], app_id="mobile")
    dlq.reject_messages([make_invalid_order(2)] * 2)

    summaries = dlq.run_json("list")
    assert [(item["producer"], item["pointer"], item["trace_id"]) for item in summaries] == [
        *[("checkout", "/amount", TRACE_ID)] * 3,
        ("mobile", "/amount", None),
        *[(None, "/amount", None)] * 2,
    ]
    type_group, required_group = dict.fromkeys(item["group"] for item in summaries)
    assert f"group {type_group}, from checkout (3), mobile (1)" in dlq.run_command("list").stdout
    assert len(dlq.run_json("list", "--group", type_group, "--pointer", "/amount")) == 4
    assert dlq.run_json("list", "--pointer", "/id") == []
    assert len(dlq.run_json("discard", "--producer", "mobile", "--yes")) == 1
    assert len(dlq.run_json("discard", "--group", type_group, "--yes")) == 3

    environment.write_schema("order.created", {**ORDER_SCHEMA, "required": ["id"]})
    for command in ("list", "replay"):
        output = dlq.run_command(command).stdout
        assert "passes now" in output and "rejected" not in output
    assert "Reason          passes now" in dlq.run_command("show").stdout
    assert "no dead letter of group" in dlq.run_command("list", "--group", required_group).stderr
    assert environment.get_queue_depth("orders.dead") == 2


def test_contains_matches_masked_values_only_with_reveal(environment, dlq):
    properties = {**ORDER_SCHEMA["properties"], "card": {"x-gdpr-sensitive": True}}
    properties["city"] = {"type": "string"}
    environment.write_schema("order.created", {**ORDER_SCHEMA, "properties": properties})
    dlq.declare_topology()
    body = json.dumps({"id": 1, "card": "4111222233334444", "city": "Zürich"}).encode()
    dlq.publish_dead_letters([body], {**make_gate_headers(), "copy": "4111222233334444"})
    dlq.publish_dead_letters([make_order(2), b"{4111222233334444"])

    assert len(dlq.run_json("list", "--contains", "ZÜRICH")) == 1
    assert dlq.run_json("list", "--contains", "41112222") == []
    assert len(dlq.run_json("list", "--contains", "41112222", "--reveal")) == 2
    result = dlq.run_command("discard", "--contains", "Zürich", "--yes")
    assert "rich" not in result.stderr
    assert environment.get_queue_depth("orders.dead") == 2


def test_malformed_filter_is_usage_error(dlq):
    for option, value in (("--group", "orders"), ("--pointer", "amount"), ("--contains", "")):
        assert option in dlq.run_command("discard", option, value, "--yes", exit_code=2).stderr
