"""The gate under broker policies that can delete messages."""

import socket
import sys
from pathlib import Path

from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from tests.environment import DEAD_LETTER, get_order_ids, make_invalid_order, make_order, make_route

COMMAND = [sys.executable, Path(__file__).with_name("short_interval_gate.py")]


def start_gate(environment, *, uses_management=True, **sections):
    broker = {"management_url": environment.management_url} if uses_management else {}
    gate = GateProcess(environment.write_settings(broker=broker, **sections), command=COMMAND)
    environment.gates.append(gate.start())
    return gate.wait_for_endpoint("/readyz")


def test_max_length_policy_drops_no_dead_letter(environment):
    environment.set_policy("dead$", {"max-length": 10})
    # A quorum queue overshoots its length limit by the publishes in flight.
    route = make_route(prefetch=1, dead_letter=DEAD_LETTER | {"method": "copy"})
    gate = environment.start_gate(routes=[route])
    environment.publish_messages(map(make_invalid_order, range(50)))
    wait_until(lambda: gate.get_metric("route_paused", cause="dead_letter_path"))
    environment.set_policy("dead$", {"max-length": 1000})
    received = set()
    wait_until(
        lambda: (
            received.update(get_order_ids(environment.drain_queue("orders.dead")))
            or received == set(range(50))
        )
    )


def test_only_queues_that_disappear_with_messages_are_reported(environment):
    route = make_route(retry={"delays": ["1h", "2h"], "deadline": "1d"})
    gate = start_gate(environment, uses_management=False, routes=[route])
    delay_queue = "amqp-gate.orders.inbound.delay.3600000ms"
    environment.publish_messages([make_order(1), make_order(2), make_invalid_order(3)])
    environment.wait_for_depth(delay_queue, 2)
    environment.wait_for_depth("orders.dead", 1)
    environment.set_policy("dead$|delay", {"expires": 200})
    wait_until(lambda: gate.get_metric("queue_lost_total") == 2)
    assert {(log["level"], log["queue"]) for log in gate.read_logs("queue lost")} == {
        ("error", delay_queue),
        ("error", "orders.dead"),
    }


def test_route_copies_while_a_policy_makes_rejects_unsafe(environment, rabbitmq):
    gate = start_gate(environment)

    def is_dead_letter_copied():
        environment.publish_message(make_invalid_order(1))
        return "x-gate-reason" in environment.consume_messages("orders.dead", 1)[0][1].headers

    assert not is_dead_letter_copied()
    environment.set_policy("^orders.inbound$", {"overflow": "drop-head"})
    wait_until(lambda: gate.get_metric("unsafe_policy", queue="orders.inbound", key="overflow"))
    assert is_dead_letter_copied()
    rabbitmq.call_management_api("DELETE", "policies", environment.vhost, "test")
    wait_until(lambda: not gate.get_metric("unsafe_policy"))
    assert not is_dead_letter_copied()
    methods = [log["method"] for log in gate.read_logs("dead-letter method")]
    assert methods == ["reject", "copy", "reject"]


def test_retries_survive_an_expires_policy_on_the_delay_queues(environment):
    environment.set_policy("delay", {"expires": 2000})
    retry = {"name": "work", "queue": "work", "declare": True, "dead_letter": DEAD_LETTER}
    gate = start_gate(
        environment,
        routes=[make_route(retry={"delays": ["4s"]})],
        retries=[retry | {"delays": ["4s"]}],
    )
    environment.publish_messages(map(make_order, range(50)))
    environment.publish_message(make_order(50), "", "work")
    method = wait_until(lambda: environment.channel.basic_get("work")[0])
    environment.channel.basic_reject(method.delivery_tag, requeue=False)
    wait_until(lambda: gate.get_metric("messages_total", route="orders", outcome="retried") == 50)
    environment.bind_queue()
    assert sorted(get_order_ids(environment.consume_messages("billing", 50))) == list(range(50))
    method, properties, _ = wait_until(
        lambda: (message := environment.channel.basic_get("work"))[0] and message
    )
    assert properties.expiration is None
    # The attempt was counted, so the second reject exhausts the retries.
    environment.channel.basic_reject(method.delivery_tag, requeue=False)
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [50]
    assert gate.get_metric("queue_lost_total") == 0


def test_silent_management_api_does_not_stop_traffic(environment):
    environment.bind_queue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        gate = environment.start_gate(broker={"management_url": url})
        environment.publish_messages([make_order(1), make_invalid_order(2)])
        assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
        assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [2]
    wait_until(lambda: gate.read_logs("policies not checked"))
    assert gate.get_metric("policy_check_healthy") == 0
    assert gate.stop() == 0


def test_wrong_management_path_is_not_mistaken_for_missing_queues(environment):
    gate = environment.start_gate(broker={"management_url": environment.management_url + "/x"})
    [record] = wait_until(lambda: gate.read_logs("policies not checked"))
    assert "check broker.management_url" in record["error"]
