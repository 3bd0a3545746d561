"""Order within each key of an `ordering_key` route, on a real broker."""

import json

import pytest

from testkit.fake_registry import FakeSchemaRegistry
from testkit.polling import wait_until
from testkit.tcp_proxy import TcpProxy
from tests.environment import (
    DEAD_LETTER,
    ORDER_SCHEMA,
    get_order_ids,
    make_invalid_order,
    make_order,
    make_route,
)
from tests.relay.test_recovery import build_proxied_url, wait_for_pause
from tests.server.test_reload import reload_sections

LONG_RETRY = {"delays": ["100ms"] * 1500}


def make_keyed_route(**changes):
    return make_route(**{"ordering_key": "body:/customer", "retry": LONG_RETRY} | changes)


def make_keyed_orders(numbers, key_count):
    return [make_order(number, customer=number % key_count) for number in numbers]


def assert_key_order(messages, message_count):
    """Assert that each id arrived, and that the first arrivals of each key are ascending."""
    ids_by_key = {}
    for order in map(json.loads, dict.fromkeys(body for _, _, body in messages)):
        ids_by_key.setdefault(order.get("customer"), []).append(order["id"])
    assert ids_by_key == {key: sorted(ids) for key, ids in ids_by_key.items()}
    assert set(get_order_ids(messages)) == set(range(message_count))


def count_retries(gates):
    return sum(gate.get_metric("messages_total", outcome="retried") for gate in gates)


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_key_order_survives_retries_connection_faults_and_failovers(
    environment, rabbitmq, queue_type
):
    environment.bind_queue(key="order.eu")
    routes = [make_keyed_route(queue_type=queue_type, prefetch=300)]
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        broker = {"url": build_proxied_url(tcp_proxy, environment.url)}
        first, second, third = (
            environment.start_gate(broker=broker, routes=routes) for _ in range(3)
        )
        # Key 0 waits for a binding, so every fault requeues its messages again.
        environment.publish_message(make_order(0, customer=0), key="late")
        environment.publish_messages(make_keyed_orders(range(1, 300), 10))
        wait_until(lambda: count_retries([first]))
        for step, (inject_fault, gates) in enumerate(
            [
                (first.stop, [second, third]),
                (second.kill, [third]),
                (tcp_proxy.close_connections, [third]),
            ],
            1,
        ):
            environment.publish_messages(make_keyed_orders(range(step * 300, step * 300 + 300), 10))
            inject_fault()
            retry_count = count_retries(gates)
            wait_until(lambda gates=gates, count=retry_count: count_retries(gates) > count + 1)
        environment.bind_queue()
        messages = []

        def has_all_messages():
            messages.extend(environment.drain_queue("billing"))
            return len(set(get_order_ids(messages))) == 1200

        wait_until(has_all_messages, timeout=60)
        assert third.stop() == 0
    assert_key_order(messages, 1200)
    assert environment.get_queue_depth("orders.inbound") == 0
    assert environment.get_queue_depth("orders.dead") == 0


@pytest.mark.parametrize("ordering", [{}, {"ordering_key": None, "ordered": True}])
def test_order_survives_reloads_that_replace_the_consumer(environment, ordering):
    environment.bind_queue(key="order.eu")
    gate = environment.start_gate(routes=[make_keyed_route(**ordering)])
    environment.publish_message(make_order(0, customer=0), key="late")
    for step in range(3):
        environment.publish_messages(make_keyed_orders(range(step * 100 + 1, step * 100 + 101), 10))
        route = make_keyed_route(prefetch=150 + step, **ordering)
        reload_sections(gate, send_signal=True, routes=[route])
        retry_count = count_retries([gate])
        wait_until(lambda count=retry_count: count_retries([gate]) > count + 1)
    environment.bind_queue()
    assert_key_order(environment.consume_messages("billing", 301), 301)


def test_waiting_key_does_not_stop_other_keys(environment):
    environment.bind_queue(key="order.eu")
    route = make_keyed_route(ordering_key="header:customer-id", prefetch=10)
    gate = environment.start_gate(routes=[route], limits={"in_flight": "1MiB", "body": "1MiB"})
    environment.publish_message(make_order(0), key="late", headers={"customer-id": "a"})
    environment.publish_message(make_order(1), headers={"customer-id": "a"})
    environment.publish_message(make_order(2), key="late")
    environment.publish_message(make_order(3))
    # These exceed both the prefetch count and limits.in_flight.
    orders = [make_order(number, padding="x" * 30_000) for number in range(4, 104)]
    environment.publish_messages(orders, headers={"customer-id": 7})
    assert get_order_ids(environment.consume_messages("billing", 100)) == list(range(4, 104))
    environment.bind_queue()
    ids = get_order_ids(environment.consume_messages("billing", 4))
    assert ids.index(0) < ids.index(1)
    assert ids.index(2) < ids.index(3)
    assert gate.stop() == 0
    assert environment.get_queue_depth("orders.inbound") == 0


@pytest.mark.parametrize("method", ["reject", "copy"])
def test_dead_letter_releases_its_key(environment, method):
    environment.bind_queue(key="order.eu")
    dead_letter = DEAD_LETTER | {"method": method}
    environment.start_gate(
        routes=[make_keyed_route(retry={"delays": ["100ms"]}, dead_letter=dead_letter)]
    )
    environment.publish_message(make_order(0), key="unroutable")
    environment.publish_messages(
        [make_invalid_order(1), make_order(2), make_invalid_order(3), make_order(4)]
    )
    assert get_order_ids(environment.consume_messages("billing", 2)) == [2, 4]
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 3))) == [0, 1, 3]


def test_full_target_queue_pauses_without_reordering_or_exhausting_the_delivery_limit(environment):
    environment.bind_queue(x_max_length=20, x_overflow="reject-publish")
    route = make_keyed_route(queue_arguments={"x-delivery-limit": 2})
    gate = environment.start_gate(routes=[route])
    environment.publish_messages(make_keyed_orders(range(120), 7))
    wait_for_pause(gate, "full")
    messages = []
    while len(messages) < 120:
        wait_until(lambda: environment.get_queue_depth("billing"))
        messages += environment.drain_queue("billing")
    assert_key_order(messages, 120)
    assert len(messages) == 120
    wait_until(lambda: not gate.get_metric("route_paused"))


def test_key_order_survives_a_deleted_target_exchange(environment):
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_keyed_route()])
    environment.channel.exchange_delete("orders")
    environment.publish_messages(make_keyed_orders(range(200), 7))
    wait_until(lambda: gate.read_logs("route paused"))
    environment.bind_queue()
    assert_key_order(environment.consume_messages("billing", 200), 200)


def test_registry_outage_delays_only_the_keys_that_need_a_schema(environment):
    environment.bind_queue()
    with FakeSchemaRegistry() as registry:
        registry.register_schema("order.created", ORDER_SCHEMA)
        environment.start_gate(registry={"url": registry.url}, routes=[make_keyed_route()])
        environment.publish_message(make_order(0, customer="b"))
        environment.consume_messages("billing", 1)
        registry.start_outage()
        environment.publish_message(make_order(1, customer="a"), type="order.paid")
        environment.publish_messages([make_order(2, customer="a"), make_order(3, customer="b")])
        assert get_order_ids(environment.consume_messages("billing", 1)) == [3]
        registry.register_schema("order.paid", ORDER_SCHEMA)
        registry.end_outage()
        assert get_order_ids(environment.consume_messages("billing", 2)) == [1, 2]


def test_queue_without_a_single_active_consumer_is_refused(environment):
    environment.channel.queue_declare(
        "orders.inbound", durable=True, arguments={"x-queue-type": "quorum"}
    )
    gate = environment.start_gate("/healthz", routes=[make_keyed_route()])
    wait_for_pause(gate, "refused")
    error = gate.read_logs("route paused")[0]["error"]
    assert "ordering_key requires x-single-active-consumer" in error
    assert environment.get_consumer_count("orders.inbound") == 0
