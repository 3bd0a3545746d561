"""`check --broker` with and without the management API."""

import json
import shlex

import pytest

from testkit.ports import find_free_port
from tests.environment import DEAD_LETTER, make_route


@pytest.fixture
def check_broker(cli, environment):
    """Run the check as a user with only the `management` tag, and return its findings."""
    broker = {
        "url": environment.create_user("gate", "management"),
        "management_url": environment.management_url,
    }

    def get_findings(expected_exit_code, level, **sections):
        file = environment.write_settings(
            **sections | {"broker": broker | sections.get("broker", {})}
        )
        process = cli("check", "-c", file, "--broker", "--json")
        assert process.returncode == expected_exit_code, process.stdout + process.stderr
        return [item for item in json.loads(process.stdout)["findings"] if item["level"] == level]

    return get_findings


def test_summary_is_ok_only_if_everything_is_verified(cli, environment):
    process = cli("check", "--broker", "-c", environment.write_settings())
    assert process.returncode == 0 and ": 1 unverified (" in process.stdout
    file = environment.write_settings(broker={"management_url": environment.management_url})
    assert ": OK (" in cli("check", "--broker", "-c", file).stdout


def test_lossy_policy_is_found_before_and_after_declaration_and_shield_removes_it(
    check_broker, environment, rabbitmq
):
    definition = {"expires": 600_000, "message-ttl": 600_000, "delivery-limit": 0}
    environment.set_policy(".*", definition | {"max-length": 10, "overflow": "drop-head"})
    predicted = check_broker(1, "unsafe")
    environment.start_gate().stop()
    findings = check_broker(1, "unsafe")
    assert findings == predicted
    text = "\n".join(finding["text"] for finding in findings)
    for key in (*definition, "max-length"):
        assert f"policy 'test' on queue 'orders.dead': {key}" in text
    assert "delay.2000ms': expires" in text and "'orders.inbound': overflow" in text
    [command] = {finding["mend"] for finding in findings}
    rabbitmq.run_rabbitmqctl(*shlex.split(command)[1:])
    assert check_broker(0, "unverified") == []


def test_operator_policy_is_named_and_gets_no_shield(check_broker, environment, rabbitmq):
    rabbitmq.call_management_api(
        "PUT",
        *("operator-policies", environment.vhost, "cap"),
        pattern="dead$",
        definition={"message-ttl": 1000},
    )
    [finding] = check_broker(1, "unsafe")
    assert "operator policy 'cap'" in finding["text"] and "set_policy" not in finding["mend"]


def test_missing_binding_is_found_when_declare_is_false(check_broker, environment):
    environment.start_gate().stop()
    assert check_broker(0, "unverified", broker={"declare": False}) == []
    environment.channel.queue_unbind("orders.dead", "orders.dlx", "orders.dead")
    [finding] = check_broker(1, "missing", broker={"declare": False})
    assert "binding of 'orders.dead' to 'orders.dlx'" in finding["text"]
    environment.channel.queue_bind("orders.dead", "orders.dlx", "orders.*")
    check_broker(0, "missing", broker={"declare": False})


def test_service_queue_must_dead_letter_to_the_gate(check_broker, environment):
    environment.channel.queue_declare("work", durable=True)
    retries = [{"name": "work", "queue": "work", "dead_letter": DEAD_LETTER}]
    [finding] = check_broker(1, "unsafe", retries=retries)
    assert "does not dead-letter" in finding["text"]
    environment.set_policy("^work$", {"dead-letter-exchange": "amqp-gate.work.rejected"})
    assert check_broker(0, "unverified", retries=retries) == []


def test_unreachable_management_api_exits_3_with_the_other_findings(check_broker):
    broker = {"management_url": f"http://127.0.0.1:{find_free_port()}"}
    findings = check_broker(3, "unverified", broker=broker, routes=[make_route()])
    assert "policies cannot be read" in findings[0]["text"] and "refused" in findings[1]["text"]


def test_guard_on_missing_queue_or_exchange_is_reported(check_broker, environment):
    environment.bind_queue("billing")
    targets = [{"queue": "billing"}, {"exchange": ""}, {"queue": "biling"}, {"exchange": "odrers"}]
    guards = [
        {"name": f"guard{index}", "dead_letter": DEAD_LETTER, **target}
        for index, target in enumerate(targets)
    ]
    findings = check_broker(0, "unverified", edge={"guards": guards})
    assert [finding["route"] for finding in findings] == ["guard2", "guard3"]
    assert "queue 'biling' does not exist" in findings[0]["text"]
