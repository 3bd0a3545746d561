import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from tests.interception.helpers import (
    SWITCH,
    TAP,
    Traffic,
    assert_succeeded,
    bind_three_queues,
    get_broker_variables,
    list_bindings,
    list_exchanges,
    start_intercepting_gate,
)

SPECIAL_TEXT = "a/b #%2F+?~_é ${HOME}\"'"


def test_attach_and_detach_finish_when_killed_after_each_step(environment):
    traffic = bind_three_queues(environment)
    original_bindings = list_bindings(environment, "orders")
    gate = start_intercepting_gate(environment)
    script = Path(__file__).with_name("self_killing_command.py")

    def run_until_finished(verb):
        command = [sys.executable, script, verb, "-c", gate.settings_file, "--yes"]
        completed = subprocess.run(command, capture_output=True, text=True, timeout=240)
        *killed_outputs, last_output = assert_succeeded(completed).split("killed\n")
        write_counts = [len(re.findall(r"(?m)^ +\d+\. (?!drain)", text)) for text in killed_outputs]
        assert write_counts == list(range(len(write_counts), 0, -1))
        assert len(write_counts) > 8
        assert f"is already {verb}ed" in last_output

    with traffic.publish_continuously():
        run_until_finished("attach")
        assert list_bindings(environment, "orders") == [("orders", SWITCH, "#", "{}")]
        wait_until(lambda: gate.get_metric("messages_total") > 10)
        run_until_finished("detach")
        assert list_bindings(environment, "orders") == original_bindings
    assert list_bindings(environment, "orders.checked") == [("orders.checked", "orders", "#", "{}")]
    assert SWITCH not in list_exchanges(environment)


@pytest.mark.parametrize("exchange_type", ["topic", "direct", "fanout", "headers"])
def test_each_exchange_type_keeps_its_routing(environment, cli, exchange_type):
    """Covers special characters, an exchange-to-exchange binding and an alternate exchange."""
    channel, exchange, special_queue = environment.channel, f"in {SPECIAL_TEXT}", SPECIAL_TEXT
    for name in ("unmatched", "downstream"):
        channel.exchange_declare(name, "fanout", durable=True)
        channel.queue_declare(name, durable=True)
        channel.queue_bind(name, name)
    alternate = {"alternate-exchange": "unmatched"}
    if exchange_type in ("topic", "headers"):
        environment.set_policy("^in .*'$", alternate)
        alternate = None
    channel.exchange_declare(exchange, exchange_type, durable=True, arguments=alternate)
    channel.queue_declare(special_queue, durable=True)
    first, second = {"region": SPECIAL_TEXT, "tier": 3}, {"urgent": True}
    is_headers = exchange_type == "headers"
    # The management API cannot list a binding that has both arguments and a ~ in its key.
    key = SPECIAL_TEXT.replace("~", "") if is_headers else SPECIAL_TEXT
    channel.queue_bind(special_queue, exchange, key, first if is_headers else None)
    channel.exchange_bind("downstream", exchange, "..", second if is_headers else None)
    cases = [
        (SPECIAL_TEXT, first, [special_queue]),
        ("..", second, ["downstream"]),
        ("other", None, ["unmatched"]),
    ]
    if exchange_type == "fanout":
        cases = [(key, headers, [special_queue, "downstream"]) for key, headers, _ in cases]
    original_bindings = list_bindings(environment, exchange)
    variables = get_broker_variables(environment)
    assert_succeeded(cli("init", environment.directory, "--exchange", exchange, env=variables))
    gate = GateProcess(environment.directory / "gate.yaml", variables).start()
    environment.gates.append(gate)

    with Traffic(environment, cases, exchange).publish_continuously():
        assert_succeeded(cli("attach", "-c", gate.settings_file, "--yes", env=variables))
        gate.wait_for_endpoint()
        wait_until(lambda: gate.get_metric("messages_total") > 10)
        assert {binding[1][-7:] for binding in list_bindings(environment, exchange)} == {".switch"}
        assert_succeeded(cli("detach", "-c", gate.settings_file, "--yes", env=variables))
    assert list_bindings(environment, exchange) == original_bindings
    # A republish or a replay goes to the target exchange.
    with Traffic(environment, cases, f"{exchange}.checked").publish_continuously():
        pass


def test_reattach_and_removal_during_sampling_keep_routing(environment, cli):
    traffic = bind_three_queues(environment)
    original_bindings = list_bindings(environment, "orders")
    gate = start_intercepting_gate(environment)
    environment.channel.queue_declare("samples", durable=True)
    environment.channel.queue_bind("samples", TAP)
    with traffic.publish_continuously():
        for arguments in (["attach"], ["detach"], ["attach"], ["detach", "--remove"]):
            assert_succeeded(cli(*arguments, "-c", gate.settings_file, "--yes"))
            traffic.wait_for_messages()
    assert environment.get_queue_depth("samples") == gate.get_metric("messages_total") > 0
    assert list_bindings(environment, "orders") == original_bindings
    assert list_exchanges(environment).isdisjoint({"orders.checked", SWITCH, TAP})
