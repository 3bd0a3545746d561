"""Inbound quorum queues without a dead-letter exchange, which delete at their delivery limit."""

import pytest

from proxy.relay.route_topology import get_max_delivery_count
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_order

QUORUM = {"x-queue-type": "quorum"}


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        (None, 15),
        (QUORUM, 15),
        (QUORUM | {"x-delivery-limit": -1}, 15),
        (QUORUM | {"x-delivery-limit": 100}, 15),
        (QUORUM | {"x-delivery-limit": 5}, 4),
        (QUORUM | {"x-delivery-limit": 1}, 1),
        (QUORUM | {"x-dead-letter-exchange": ""}, None),
        ({"x-queue-type": "classic"}, None),
    ],
)
def test_max_delivery_count_follows_the_queue_arguments(arguments, expected_count):
    assert get_max_delivery_count(arguments) == expected_count


@pytest.mark.parametrize(
    ("arguments", "initial_count"), [({}, 14), ({"x-delivery-limit": 3}, 1)], ids=["default", "3"]
)
def test_restart_with_a_full_target_dead_letters_the_message(environment, arguments, initial_count):
    environment.channel.queue_declare("orders.inbound", durable=True, arguments=QUORUM | arguments)
    environment.bind_queue(x_max_length=0, x_overflow="reject-publish")
    environment.publish_message(make_order(1), "", "orders.inbound")
    for _ in range(initial_count):
        with environment.channel.connection.channel() as channel:
            wait_until(lambda: channel.basic_get("orders.inbound")[0])
    gate = environment.start_gate()
    wait_until(lambda: gate.get_metric("route_paused", cause="full") == 1)
    environment.wait_for_depth("orders.inbound", 1)
    gate.kill()
    assert environment.get_queue_depth("orders.dead") == 0

    gate = environment.start_gate()
    [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
    assert (body, properties.headers["x-gate-reason"]) == (make_order(1), "delivery_limit")
    assert gate.stop() == 0
    assert environment.get_queue_depth("orders.inbound") == 0


def test_delivery_count_from_a_sender_is_ignored(environment):
    environment.channel.queue_declare("orders.inbound", durable=True, arguments=QUORUM)
    environment.bind_queue()
    environment.start_gate()
    environment.publish_message(make_order(1), headers={"x-delivery-count": 19})
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
