import json
import shlex
import socket
import subprocess
import sys

import pytest

from testkit.gate_process import GateProcess
from testkit.ports import find_free_port
from testkit.tool_installer import ROOT
from tests.environment import DEAD_LETTER, get_order_ids, make_invalid_order, make_order, make_route


def get_findings(cli, file, expected_exit_code):
    process = cli("check", "-c", file, "--broker", "--json")
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return json.loads(process.stdout)["findings"]


def apply_remediation(rabbitmq, finding):
    rabbitmq.run_rabbitmqctl(*shlex.split(finding["mend"])[1:])


def test_example_settings_pass_check(cli):
    process = cli("check", "-c", ROOT / "config/gate.yaml")
    assert (process.returncode, process.stderr) == (0, "") and "OK" in process.stdout


def test_invalid_settings_or_schemas_exit_2_from_check_and_run(cli, environment):
    invalid_settings = environment.write_settings(routes=[make_route(moed="observe")])
    for command in ("check", "run"):
        process = cli(command, "-c", invalid_settings)
        assert process.returncode == 2 and "the nearest is 'mode'" in process.stderr
    (environment.directory / "schemas/broken.json").write_text("{")
    for command in ("check", "run"):
        process = cli(command, "-c", environment.write_settings())
        assert process.returncode == 2 and "broken.json" in process.stderr


def test_port_in_use_error_names_setting(cli, environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = cli(
            "run",
            "-c",
            environment.write_settings(http={"listen": f"127.0.0.1:{listener.getsockname()[1]}"}),
        )
    assert (
        process.returncode == 2 and "http.listen" in process.stderr and "in use" in process.stderr
    )


def test_unreachable_broker_exits_3_without_printing_password(cli, environment):
    file = environment.write_settings(
        broker={"url": f"amqp://u:hunter2@127.0.0.1:{find_free_port()}"}
    )
    process = cli("check", "-c", file, "--broker")
    assert (
        process.returncode == 3 and "refused" in process.stderr and "hunter2" not in process.stderr
    )


def test_check_declares_nothing_and_causes_no_redelivery(cli, environment, rabbitmq):
    assert "will declare" in get_findings(cli, environment.write_settings(), 0)[0]["text"]
    assert rabbitmq.call_management_api("GET", "queues", environment.vhost) == []
    environment.bind_queue()
    environment.start_gate().stop()
    environment.publish_message(make_order(1))
    assert [finding["level"] for finding in get_findings(cli, environment.write_settings(), 0)] == [
        "unverified"
    ]
    assert not environment.consume_messages("orders.inbound", 1)[0][0].redelivered
    assert (environment.get_queue_depth("billing"), environment.get_queue_depth("orders.dead")) == (
        0,
        0,
    )


def test_entities_are_missing_when_declare_is_false(cli, environment):
    findings = get_findings(cli, environment.write_settings(broker={"declare": False}), 1)
    missing = " ".join(finding["text"] for finding in findings if finding["level"] == "missing")
    assert all(
        repr(name) in missing for name in ("orders.inbound", "orders.dlx", "orders.dead", "orders")
    )


def test_printed_permissions_are_sufficient_to_run(cli, environment, rabbitmq):
    broker = {"url": environment.create_user("gate", configure="^$", write="^$", read="^$")}
    [denied] = [
        finding
        for finding in get_findings(cli, environment.write_settings(broker=broker), 1)
        if finding["level"] == "missing"
    ]
    for permission in (
        "configure on 'orders.inbound'",
        "write on 'orders'",
        "read on 'orders.inbound'",
    ):
        assert permission in denied["text"]
    apply_remediation(rabbitmq, denied)
    get_findings(cli, environment.write_settings(broker=broker), 0)
    environment.bind_queue()
    environment.start_gate(broker=broker)
    environment.publish_messages([make_order(1), make_invalid_order(2)])
    assert (
        get_order_ids(environment.consume_messages("billing", 1)),
        get_order_ids(environment.consume_messages("orders.dead", 1)),
    ) == ([1], [2])


def test_printed_policies_route_rejected_messages_to_dead_letter_queue(cli, environment, rabbitmq):
    environment.channel.queue_declare(
        "orders.inbound", durable=True, arguments={"x-queue-type": "quorum"}
    )
    environment.channel.queue_declare("work", durable=True)
    sections = {
        "routes": [make_route(dead_letter={**DEAD_LETTER, "method": "reject"})],
        "retries": [{"name": "work", "queue": "work", "delays": [], "dead_letter": DEAD_LETTER}],
    }
    policies = [
        finding
        for finding in get_findings(cli, environment.write_settings(**sections), 0)
        if "set_policy" in finding["mend"]
    ]
    assert len(policies) == 2 and all("displace" in finding["caution"] for finding in policies)
    for finding in policies:
        apply_remediation(rabbitmq, finding)
    environment.start_gate(**sections)
    environment.publish_message(make_invalid_order(1))
    environment.publish_message(make_order(2), "", "work")
    environment.channel.basic_reject(
        environment.channel.basic_get("work")[0].delivery_tag, requeue=False
    )
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 2))) == [1, 2]


@pytest.mark.parametrize("ordering", [{"ordered": True}, {"ordering_key": "routing_key"}])
def test_queues_that_expire_messages_are_reported_unsafe(cli, environment, ordering):
    environment.channel.queue_declare(
        "orders.inbound", durable=True, arguments={"x-expires": 600_000}
    )
    environment.channel.queue_declare(
        "orders.dead", durable=True, arguments={"x-message-ttl": 1000}
    )
    findings = get_findings(cli, environment.write_settings(routes=[make_route(**ordering)]), 1)
    unsafe = " ".join(finding["text"] for finding in findings if finding["level"] == "unsafe")
    assert all(
        argument in unsafe
        for argument in ("x-expires", "x-message-ttl", "x-single-active-consumer")
    )


def test_built_wheel_relays_outside_checkout(environment, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    wheels = list((tmp_path / "dist").iterdir())
    subprocess.run([*install, tmp_path / "lib", *wheels], check=True, capture_output=True)
    environment.bind_queue()
    env, command = (
        {"PYTHONPATH": str(tmp_path / "lib")},
        [sys.executable, tmp_path / "lib/bin/amqp-gate"],
    )
    with GateProcess(environment.write_settings(), env, command) as gate:
        gate.wait_for_endpoint("/readyz")
        environment.publish_message(make_order(1))
        assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
