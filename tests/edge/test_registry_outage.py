"""Publishes and deliveries whose schema is unavailable."""

import time

import pika
import pytest

from proxy.amqp.constants import MethodId
from testkit.fake_registry import FakeSchemaRegistry
from testkit.polling import wait_until
from testkit.raw_amqp_client import RawAmqpClient, encode_publish
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message, receive_messages
from tests.edge.session_driver import ORDER_PROPERTIES, encode_method
from tests.environment import ORDER_SCHEMA, get_order_ids, make_order


@pytest.fixture
def registry():
    with FakeSchemaRegistry() as registry:
        registry.register_schema("order.created", ORDER_SCHEMA)
        yield registry


def test_publishes_time_out_in_every_channel_mode_while_other_channels_flow(
    environment, edge, registry, cli
):
    registry.start_outage()
    environment.bind_queue("audit", "unguarded")
    gate = edge.start_gate(EXCHANGE_GUARD, registry={"url": registry.url})
    transaction_channel = edge.open_channel()
    transaction_channel.tx_select()
    publish_message(transaction_channel, make_order(0))
    with RawAmqpClient(edge.url) as client:  # It exits without connection.close.
        for channel in (2, 3):
            client.call_method(encode_method(channel, MethodId.CHANNEL_OPEN, b"\0"))
        start_time = time.monotonic()
        for exchange, channel, count in (
            (b"orders", 2, 20),
            (b"unguarded", 2, 100),
            (b"unguarded", 3, 100),
        ):
            for body in map(make_order, range(count)):
                client.socket.sendall(
                    encode_publish(exchange, b"k", ORDER_PROPERTIES, body, channel)
                )
    assert get_order_ids(environment.consume_messages("audit", 100)) == list(range(100))
    assert environment.get_queue_depth("orders.dead") == 0

    with pytest.raises(pika.exceptions.NackError):
        publish_message(edge.open_channel(confirms=True), make_order(0))
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="registry_unavailable"):
        transaction_channel.tx_commit()
    assert get_order_ids(environment.consume_messages("audit", 100)) == list(range(100))
    environment.wait_for_depth("orders.dead", 20)
    assert 5 <= time.monotonic() - start_time < 20, "the timeouts of 20 publishes must overlap"
    assert gate.get_metric("dead_letters_total", reason="registry_unavailable") == 20

    registry.end_outage()
    cli("dlq", "replay", "-c", gate.settings_file, "--reason", "registry_unavailable", "--yes")
    assert get_order_ids(environment.consume_messages("billing", 20)) == list(range(20))


@pytest.mark.parametrize(("is_outage", "queue"), [(True, "orders.dead"), (False, "billing")])
def test_full_buffer_ends_schema_wait_only_in_outage(environment, edge, registry, is_outage, queue):
    if is_outage:
        registry.start_outage()
    edge.start_gate(EXCHANGE_GUARD, registry={"url": registry.url})
    channel, start_time = edge.open_channel(), time.monotonic()
    for number in range(200):
        publish_message(channel, make_order(number, padding="x" * 100_000))
    environment.wait_for_depth(queue, 200)
    assert time.monotonic() - start_time < 30, "20 MB must not take 5 s for each full buffer"


def test_waiting_delivery_delays_neither_other_channels_nor_confirms(environment, edge, registry):
    registry.start_outage()
    environment.bind_queue("audit", "unguarded")
    gate = edge.start_gate(QUEUE_GUARD, registry={"url": registry.url})
    environment.publish_message(make_order(1), "orders")
    channel, bodies = edge.open_channel(confirms=True), []
    channel.basic_consume("billing", lambda *delivery: bodies.append(delivery[-1]))
    wait_until(lambda: gate.read_logs("a message waits for its schema"))
    publish_message(channel, make_order(2), "unguarded")
    assert get_order_ids(receive_messages(channel.connection.channel(), "audit", 1)) == [2]
    assert bodies == []
    registry.end_outage()
    assert wait_until(lambda: channel.connection.sleep(0.01) or bodies) == [make_order(1)]
