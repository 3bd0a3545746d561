import pytest

from tests.deploy.programs import ALERTS, read_yaml, run_program, write_yaml

RULES = {rule["alert"]: rule for group in read_yaml(ALERTS)["groups"] for rule in group["rules"]}
DEAD_LETTER_DEPTH = 'amqp_gate_review_queue_messages{queue="orders.dead", owner="team-orders"}'
PAUSED = 'amqp_gate_route_paused{route="r", cause="full", instance="a"}'
BACKLOG = 'amqp_gate_backlog_messages{route="r"}'
CLOSED = 'amqp_gate_edge_connections_closed_total{cause="%s"}'
BUCKET = 'amqp_gate_relay_duration_seconds_bucket{route="r", le="%s"}'
REJECTS = 'amqp_gate_rejects_total{route="r", type="t", reason="schema_violation"}'
MESSAGES = 'amqp_gate_messages_total{route="r", type="t", outcome="%s"}'
TIMEOUTS = 'amqp_gate_rpc_timeouts_total{route="r"}'
REQUESTS = 'amqp_gate_rpc_requests_total{route="r"}'
REPLIES = 'amqp_gate_rpc_replies_total{route="r", outcome="%s"}'
HEALTHY, ERRORS = "amqp_gate_registry_healthy", "amqp_gate_registry_errors_total"
SINGLE_INCREMENT = "0x17 1x12"
"""A counter that increments once, two minutes before the alerts are evaluated."""

# For each alert: series that fire it at minute 20, then near misses. One value per minute.
CASES = {
    "AmqpGateDown": (
        {'up{job="amqp-gate"}': "0x30"},
        {'up{job="amqp-gate"}': "1x17 0x12", 'up{job="other"}': "0x30"},
    ),
    "AmqpGateRouteUnserved": (
        {PAUSED: "0x9 stale"},
        {PAUSED: "0x9 stale", PAUSED.replace('"a"', '"b"'): "_x11 0x19"},
    ),
    "AmqpGateRoutePaused": ({PAUSED: "1x18 0 1x10"}, {PAUSED: "0x18 1 1 0x9"}),
    "AmqpGateGuardPaused": (
        {'amqp_gate_edge_paused{route="r"}': "1x30"},
        {'amqp_gate_edge_paused{route="r"}': "0x18 1 1 0x9"},
    ),
    "AmqpGateEdgeDisconnects": (
        {CLOSED % "unreachable": "0+5x30"},
        {CLOSED % "unreachable": SINGLE_INCREMENT, CLOSED % "client": "0+500x30"},
    ),
    "AmqpGateQueueLost": (
        {'amqp_gate_queue_lost_total{queue="q"}': SINGLE_INCREMENT},
        {'amqp_gate_queue_lost_total{queue="q"}': "1x9 0x20"},
    ),
    "AmqpGateUnsafePolicy": (
        {'amqp_gate_unsafe_policy{queue="q", key="expires"}': "0x15 1x14"},
        {'amqp_gate_unsafe_policy{queue="q", key="expires"}': "1x15 0x14"},
    ),
    "AmqpGateBypassed": (
        {'amqp_gate_bypass_bindings{route="orders"}': "0x15 2x14"},
        {'amqp_gate_bypass_bindings{route="orders"}': "2x15 0x14"},
    ),
    "AmqpGatePoliciesUnchecked": (
        {"amqp_gate_policy_check_healthy": "0x30"},
        {"amqp_gate_policy_check_healthy": "1x15 0x14"},
    ),
    "AmqpGateFallingBehind": (
        {BACKLOG: "2000+100x30"},
        {BACKLOG: "90000-1000x30"},
        {BACKLOG: "0+10x30"},
    ),
    "AmqpGateSlow": (
        {BUCKET % "1.0": "0+90x30", BUCKET % "2.5": "0+100x30", BUCKET % "+Inf": "0+100x30"},
        {BUCKET % "1.0": "0+999x30", BUCKET % "2.5": "0+1000x30", BUCKET % "+Inf": "0+1000x30"},
    ),
    "AmqpGateManyInvalid": (
        {REJECTS: "0+10x30", MESSAGES % "forwarded": "0+100x30"},
        {REJECTS: "0+1x30", MESSAGES % "forwarded": "0+99x30", MESSAGES % "refused": "0+1x30"},
        {REJECTS: SINGLE_INCREMENT, MESSAGES % "dead_lettered": SINGLE_INCREMENT},
    ),
    "AmqpGateDeadLettersWaiting": (
        {DEAD_LETTER_DEPTH.replace("team-orders", ""): "1x30"},
        {DEAD_LETTER_DEPTH: "5x9 0 5x19"},
    ),
    "AmqpGateSchemasStale": (
        {HEALTHY: "0x30", ERRORS: "1x30"},
        {HEALTHY: "1x30", ERRORS: "1x30"},
        {HEALTHY: "0x30", ERRORS: "0x30"},
    ),
    "AmqpGateSettingsStale": (
        {HEALTHY.replace("registry", "settings"): "0x30"},
        {HEALTHY.replace("registry", "settings"): "0x5 1x24"},
    ),
    "AmqpGateRpcTimeouts": (
        {TIMEOUTS: "0+10x30", REQUESTS: "0+100x30"},
        {TIMEOUTS: "0+1x30", REQUESTS: "0+100x30"},
    ),
    "AmqpGateRpcInvalidReplies": (
        {REPLIES % "invalid": "0+10x30", REPLIES % "ok": "0+90x30"},
        {REPLIES % "invalid": "0+1x30", REPLIES % "late": "0+99x30"},
    ),
}


@pytest.fixture
def promtool_test(tmp_path):
    def run_cases(*cases):
        tests = [
            {
                "interval": "1m",
                "input_series": [
                    {"series": key, "values": values} for key, values in series.items()
                ],
                **expected,
            }
            for series, expected in cases
        ]
        file = write_yaml(tmp_path / "test.yaml", {"rule_files": [str(ALERTS)], "tests": tests})
        assert "SUCCESS" in run_program("promtool", "test", "rules", file)

    return run_cases


def test_rules_pass_promtool():
    assert f"{len(RULES)} rules found" in run_program(
        "promtool", "check", "rules", "--lint-fatal", ALERTS
    )


@pytest.mark.parametrize("alert", RULES)
def test_alert_fires_on_symptom_and_not_on_near_miss(promtool_test, alert):
    def build_expectation(*samples):
        query = f'count by (owner) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
        return {"promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": samples}]}

    firing, *quiet = CASES[alert]
    owned = {"labels": '{owner="platform"}', "value": 1}
    promtool_test(
        (firing, build_expectation(owned)), *((series, build_expectation()) for series in quiet)
    )


def test_dead_letter_alert_fires_once_for_queue_owner_across_replicas(promtool_test):
    alert = {
        "exp_labels": {"severity": "warning", "queue": "orders.dead", "owner": "team-orders"},
        "exp_annotations": {
            "summary": "Dead letters in orders.dead: 7.",
            "runbook_url": "docs/alerts.md#amqpgatedeadletterswaiting",
        },
    }
    test = {"alertname": "AmqpGateDeadLettersWaiting", "eval_time": "20m", "exp_alerts": [alert]}
    replicas = {
        DEAD_LETTER_DEPTH.replace("}", f', instance="{instance}"}}'): "7x30" for instance in "ab"
    }
    promtool_test((replicas, {"alert_rule_test": [test]}))


@pytest.mark.parametrize("rates", [{"mobile": 2, "checkout": 8}, {}])
def test_invalid_message_alert_names_top_producer(promtool_test, rates):
    violations = 'amqp_gate_violations_total{route="%s", type="t", producer="%s"}'
    series = {REJECTS: "0+10x30", MESSAGES % "forwarded": "0+100x30"}
    series |= {violations % ("r", producer): f"0+{rate}x30" for producer, rate in rates.items()}
    series[violations % ("other-route", "batch")] = "0+99x30"
    alert = {
        "exp_labels": {"severity": "warning", "owner": "platform", "route": "r", "type": "t"},
        "exp_annotations": {
            "summary": "10% of t on r is invalid." + " Top producer: checkout." * bool(rates),
            "runbook_url": "docs/alerts.md#amqpgatemanyinvalid",
        },
    }
    test = {"alertname": "AmqpGateManyInvalid", "eval_time": "20m", "exp_alerts": [alert]}
    promtool_test((series, {"alert_rule_test": [test]}))


def test_each_alert_has_for_clause_and_runbook_section_with_severity():
    for name, rule in RULES.items():
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        opening = f"\n## {name}\n\n{rule['labels']['severity'].capitalize()}"
        assert rule["for"] and anchor == name.lower()
        assert opening in (ALERTS.parents[3] / page).read_text("utf-8")
