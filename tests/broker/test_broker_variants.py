"""The behavior of RabbitMQ 4.3 and of other brokers, injected by the TCP proxy."""

import contextlib
import json
import re
from functools import partial

import pytest

from testkit.broker_imitations import (
    AcquiredCountAdder,
    ConsumerTimeoutInjector,
    PassiveDeclareRefuser,
    ProductRenamer,
)
from testkit.polling import wait_until
from testkit.tcp_proxy import TcpProxy
from tests.edge.conftest import QUEUE_GUARD, EdgeFixture, receive_messages
from tests.environment import get_order_ids, make_invalid_order, make_order, make_route
from tests.relay.test_recovery import build_proxied_url, wait_for_pause

LEAST_PERMISSIONS = {
    "configure": "^$",
    "write": r"^(orders|orders\.dlx|amqp-gate\.orders\.inbound\.delay\..*)$",
    "read": r"^orders\.inbound$",
}


@pytest.fixture
def start_proxy(environment):
    """A function that starts a proxy with a rewriter, and returns the broker URL through it."""
    with contextlib.ExitStack() as stack:

        def start_rewriting_proxy(create_rewriter, url=environment.url):
            tcp_proxy = stack.enter_context(TcpProxy(environment.rabbitmq.port, create_rewriter))
            return build_proxied_url(tcp_proxy, url)

        yield start_rewriting_proxy


def create_restricted_broker_settings(environment, start_proxy, permissions, accepted_permissions):
    """Return settings whose passive declares need one of `accepted_permissions`."""
    pattern = re.compile("|".join(permissions[name] for name in accepted_permissions))
    refuser = partial(PassiveDeclareRefuser, is_permitted=pattern.search)
    url = start_proxy(refuser, environment.create_user("gate", **permissions))
    return {"url": url, "declare": False}


@pytest.mark.parametrize(
    ("accepted_permissions", "write_pattern"),
    [
        pytest.param(["configure"], LEAST_PERMISSIONS["write"], id="4.3.0"),
        pytest.param(LEAST_PERMISSIONS, LEAST_PERMISSIONS["write"], id="4.3.1"),
        pytest.param(LEAST_PERMISSIONS, r"^orders(\.dlx)?$", id="4.3.1 without delay queues"),
    ],
)
def test_route_runs_when_passive_declares_are_refused(
    environment, start_proxy, cli, accepted_permissions, write_pattern
):
    environment.bind_queue(key="order.*")
    routes = [make_route(retry={"delays": ["50ms"]})]
    environment.start_gate(routes=routes).stop()
    permissions = LEAST_PERMISSIONS | {"write": write_pattern}
    broker = create_restricted_broker_settings(
        environment, start_proxy, permissions, accepted_permissions
    )
    gate = environment.start_gate("/healthz", broker=broker, routes=routes)
    gate.wait_for_endpoint("/readyz", 15)
    environment.publish_messages([make_order(1), make_invalid_order(2)])
    environment.publish_message(make_order(3), key="unbound")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [2, 3]
    assert not gate.read_logs("route paused")
    result = cli("check", "--broker", "-c", gate.settings_file)
    assert result.returncode == (0 if permissions == LEAST_PERMISSIONS else 1), result.stdout
    assert "the existence of queue 'orders.dead'" in result.stdout


def test_edge_runs_when_passive_declares_are_refused(environment, start_proxy):
    environment.bind_queue()
    environment.start_gate().stop()
    broker = create_restricted_broker_settings(
        environment, start_proxy, LEAST_PERMISSIONS, LEAST_PERMISSIONS
    )
    environment.publish_messages([make_invalid_order(1), make_order(2)], "orders")
    edge = EdgeFixture(environment)
    edge.start_gate(QUEUE_GUARD, broker=broker)
    with edge.open_connection() as connection:
        assert get_order_ids(receive_messages(connection.channel(), "billing", 1)) == [2]
        assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [1]


def test_dlq_replays_when_passive_declares_are_refused(environment, start_proxy, cli):
    environment.bind_queue()
    routes = [make_route(exchange=None, to_queue="billing")]
    gate = environment.start_gate(routes=routes)
    environment.publish_message(make_invalid_order(1))
    environment.wait_for_depth("orders.dead", 1)
    gate.stop()
    environment.write_schema("order.created", {})
    permissions = {
        "configure": r"^orders\.dead$",
        "write": r"^(amq\.default|amqp-gate\..*)$",
        "read": r"^orders\.dead$",
    }
    broker = create_restricted_broker_settings(environment, start_proxy, permissions, permissions)
    settings_file = environment.write_settings(broker=broker, routes=routes)
    result = cli("dlq", "replay", "--yes", "-c", settings_file)
    assert result.returncode == 0, result.stdout + result.stderr
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]


def test_acquired_count_is_removed_and_causes_no_duplicate(environment, start_proxy):
    environment.bind_queue(x_max_length=10, x_overflow="reject-publish")
    gate = environment.start_gate(broker={"url": start_proxy(AcquiredCountAdder)})
    environment.publish_messages(make_order(number) for number in range(30))
    wait_for_pause(gate, "full")
    messages = []
    while len(messages) < 30:
        environment.wait_for_depth("billing", 10)
        messages += environment.drain_queue("billing")
    assert gate.stop() == 0
    assert sorted(get_order_ids(messages)) == list(range(30))
    assert [properties.headers for _, properties, _ in messages] == [None] * 30
    assert environment.get_queue_depth("orders.inbound") == 0


def requeue_messages(environment, queue, count):
    """Receive `count` messages and close the channel, which raises their delivery count."""
    environment.wait_for_depth(queue, count)
    with environment.channel.connection.channel() as channel:
        for _ in range(count):
            assert channel.basic_get(queue)[0]
    environment.wait_for_depth(queue, count)


def test_acquired_count_is_absent_from_edge_dead_letters_and_replays(environment, start_proxy, cli):
    environment.bind_queue(x_queue_type="quorum")
    environment.publish_messages([make_invalid_order(1), make_order(2)], "orders")
    requeue_messages(environment, "billing", 2)
    edge = EdgeFixture(environment)
    gate = edge.start_gate(QUEUE_GUARD, broker={"url": start_proxy(AcquiredCountAdder)})
    with edge.open_connection() as connection:
        receive_messages(connection.channel(), "billing", 1, auto_ack=True)
        environment.wait_for_depth("orders.dead", 1)
    assert gate.stop() == 0
    with environment.channel.connection.channel() as channel:
        assert "x-acquired-count" not in channel.basic_get("orders.dead")[1].headers
    environment.wait_for_depth("orders.dead", 1)
    environment.write_schema("order.created", {})
    result = cli("dlq", "replay", "--yes", "--json", "-c", gate.settings_file)
    assert result.returncode == 0, result.stderr
    [(_, properties, body)] = environment.consume_messages("billing", 1)
    assert json.loads(body) == {"id": 1}
    assert "x-acquired-count" not in properties.headers


def test_consumer_timeout_that_cancels_the_route_causes_no_duplicate(environment, start_proxy):
    environment.bind_queue()
    injector = ConsumerTimeoutInjector()
    gate = environment.start_gate(broker={"url": start_proxy(injector.create_rewriter)})
    injector.confirms_enabled.clear()
    environment.publish_messages(make_order(number) for number in range(200))
    environment.wait_for_depth("billing", 200)
    injector.time_out_consumers()
    wait_until(lambda: gate.get_metric("route_paused"))
    injector.confirms_enabled.set()
    wait_until(lambda: gate.read_logs("route resumed"))
    environment.wait_for_depth("orders.inbound", 0)
    assert gate.stop() == 0
    assert sorted(get_order_ids(environment.drain_queue("billing"))) == list(range(200))


def test_consumer_timeout_that_cancels_an_edge_client_causes_no_duplicate(environment, start_proxy):
    environment.bind_queue(x_queue_type="quorum")
    arguments = {"x-max-length": 2, "x-overflow": "reject-publish"}
    environment.channel.queue_declare("orders.dead", durable=True, arguments=arguments)
    environment.publish_messages([b"filler"] * 2, "", "orders.dead")
    injector, edge = ConsumerTimeoutInjector(), EdgeFixture(environment)
    gate = edge.start_gate(QUEUE_GUARD, broker={"url": start_proxy(injector.create_rewriter)})
    environment.publish_message(make_invalid_order(1), "orders")
    with edge.open_connection() as connection:
        channel = connection.channel()
        channel.basic_consume("billing", print)
        wait_until(lambda: gate.read_logs("guard cannot dead-letter"))
        injector.time_out_consumers()
        wait_until(lambda: connection.process_data_events(0.01) or not channel.consumer_tags)
        channel.basic_consume("billing", print)
        wait_until(lambda: len(gate.read_logs("invalid message")) == 2)
        environment.channel.queue_purge("orders.dead")
        wait_until(lambda: environment.get_queue_depth("orders.dead"))
    assert gate.stop() == 0
    assert get_order_ids(environment.drain_queue("orders.dead")) == [1]
    assert environment.get_queue_depth("billing") == 0


def test_auto_method_copies_on_a_broker_that_is_not_rabbitmq(environment, start_proxy, cli):
    gate = environment.start_gate(broker={"url": start_proxy(ProductRenamer)})
    environment.publish_message(make_invalid_order(1))
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)
    assert "x-death" not in properties.headers
    assert [record["method"] for record in gate.read_logs("dead-letter method")] == ["copy"]
    assert "OtherMQ!" in cli("check", "--broker", "-c", gate.settings_file).stdout
