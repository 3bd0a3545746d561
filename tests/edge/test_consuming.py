"""Invalid deliveries are withheld, and never lost, however the client settles the valid ones."""

import contextlib
import json
import struct

import pika
import pytest

from proxy.amqp.constants import MethodId
from testkit.fake_registry import FakeSchemaRegistry
from testkit.polling import wait_until
from testkit.raw_amqp_client import RawAmqpClient, encode_short_string
from tests.edge.conftest import QUEUE_GUARD, publish_message, receive_messages
from tests.edge.session_driver import encode_method
from tests.environment import ORDER_SCHEMA, get_order_ids, make_invalid_order, make_order

MIXED_ORDERS = [
    make_invalid_order(0),
    make_order(1),
    make_invalid_order(2),
    make_order(3),
    make_order(4),
]


@contextlib.contextmanager
def block_dead_letter_queue(environment):
    arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
    environment.channel.exchange_declare("orders.dlx", "topic", durable=True)
    environment.channel.queue_declare("orders.dead", durable=True, arguments=arguments)
    yield
    environment.channel.queue_delete("orders.dead")


@pytest.mark.parametrize("settlement", ["ack", "ack all", "nack", "nack all", "no acks"])
def test_withheld_delivery_is_not_settled_before_dead_letter_is_confirmed(
    environment, edge, settlement
):
    with block_dead_letter_queue(environment):
        gate = edge.start_gate(QUEUE_GUARD)
        environment.publish_messages(MIXED_ORDERS, "orders")
        channel = edge.open_channel()
        messages = receive_messages(channel, "billing", 3, auto_ack=settlement == "no acks")
        assert get_order_ids(messages) == [1, 3, 4]
        tag = 0 if "all" in settlement else messages[-1][0].delivery_tag
        if settlement.startswith("ack"):
            channel.basic_ack(tag, multiple=True)
        elif settlement.startswith("nack"):
            channel.basic_nack(tag, multiple=True, requeue=False)
        channel.basic_qos()
        wait_until(lambda: gate.get_metric("edge_paused", route="in") == 1)
        gate.kill()
    assert get_order_ids(environment.consume_messages("billing", 2)) == [0, 2]


def test_withheld_deliveries_are_dead_lettered_after_queue_recovers(environment, edge):
    with block_dead_letter_queue(environment):
        gate = edge.start_gate(QUEUE_GUARD)
        environment.publish_messages(MIXED_ORDERS, "orders")
        channel = edge.open_channel()
        receive_messages(channel, "billing", 3, auto_ack=True)
        wait_until(lambda: gate.get_metric("edge_paused") == 1)
    wait_until(lambda: gate.get_metric("edge_paused") == 0)
    dead_letters = environment.consume_messages("orders.dead", 2)
    assert get_order_ids(dead_letters) == [0, 2]
    assert dead_letters[0][1].headers["x-gate-reason"] == "schema_violation"
    channel.connection.close()
    assert environment.get_queue_depth("billing") == 0


@pytest.mark.parametrize("auto_ack", [False, True])
def test_basic_get_skips_invalid_messages(environment, edge, auto_ack):
    edge.start_gate(QUEUE_GUARD)
    environment.publish_messages([*MIXED_ORDERS, make_invalid_order(5)], "orders")
    channel = edge.open_channel()
    channel.queue_declare("billing", passive=True)
    responses = [
        channel.basic_get(name, auto_ack) for name in ("billing", "", "billing", "billing")
    ]
    assert (get_order_ids(responses[:3]), responses[3][0]) == ([1, 3, 4], None)
    if not auto_ack:
        channel.basic_reject(responses[0][0].delivery_tag, requeue=True)
        channel.basic_ack(responses[2][0].delivery_tag, multiple=True)
    channel.close()
    assert get_order_ids(environment.consume_messages("orders.dead", 3)) == [0, 2, 5]
    assert get_order_ids(environment.consume_messages("billing", not auto_ack)) == (
        [] if auto_ack else [1]
    )


def test_gate_acks_in_transaction_without_committing_client_operations(environment, edge):
    environment.bind_queue("results", "results")
    edge.start_gate(QUEUE_GUARD)
    channel = edge.open_channel()
    channel.tx_select()
    channel.basic_qos(prefetch_count=2)
    environment.publish_messages(
        [make_invalid_order(0), make_invalid_order(1), make_order(2)], "orders"
    )
    [(first, _, _)] = receive_messages(channel, "billing", 1)
    # A pending ack would wait for the transaction to end, and count against the prefetch limit.
    wait_until(lambda: edge.gate.get_metric("dead_letters_total") == 2)
    publish_message(channel, make_order(100), "results")
    channel.basic_ack(first.delivery_tag)
    environment.publish_messages([make_invalid_order(3), make_order(4)], "orders")
    environment.wait_for_depth("orders.dead", 3)
    channel.tx_rollback()
    [(second, _, body)] = receive_messages(channel, "billing", 1)
    assert json.loads(body)["id"] == 4
    channel.basic_ack(second.delivery_tag, multiple=True)
    channel.tx_commit()
    channel.close()
    assert list(map(environment.get_queue_depth, ("billing", "results", "orders.dead"))) == [
        0,
        0,
        3,
    ]


def test_recover_redelivers_valid_messages_without_duplicate_dead_letters(environment, edge):
    edge.start_gate(QUEUE_GUARD)
    environment.publish_messages(MIXED_ORDERS, "orders")
    channel = edge.open_channel()
    receive_messages(channel, "billing", 3)
    channel.basic_recover(requeue=True)
    redelivered = receive_messages(channel, "billing", 3)
    channel.basic_ack(redelivered[-1][0].delivery_tag, multiple=True)
    channel.close()
    assert (sorted(get_order_ids(redelivered)), environment.get_queue_depth("billing")) == (
        [1, 3, 4],
        0,
    )
    assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [0, 2]


def test_nowait_consumers_with_generated_or_reused_tags_are_guarded(environment, edge):
    environment.bind_queue("unguarded", "unguarded")
    edge.start_gate(QUEUE_GUARD)

    def encode_consume(queue, tag):
        no_ack_nowait = b"\x0a"
        names = encode_short_string(queue) + encode_short_string(tag)
        return encode_method(1, MethodId.BASIC_CONSUME, b"\0\0" + names + no_ack_nowait + bytes(4))

    def read_order_id():
        assert client.read_payload()[:4] == MethodId.BASIC_DELIVER.to_bytes(4)
        client.read_payload()
        return json.loads(client.read_payload())["id"]

    with RawAmqpClient(edge.url) as client:
        environment.publish_message(make_invalid_order(9), "unguarded")
        client.socket.sendall(encode_consume(b"unguarded", b"tag"))
        assert read_order_id() == 9
        for tag in (b"tag", b""):
            cancel = encode_method(1, MethodId.BASIC_CANCEL, encode_short_string(b"tag") + b"\x01")
            client.socket.sendall(cancel + encode_consume(b"billing", tag))
            assert client.call_method(
                encode_method(1, MethodId.BASIC_QOS, bytes(7))
            ) == struct.pack(">HH", 60, 11)  # basic.qos-ok
            environment.publish_messages(MIXED_ORDERS, "orders")
            assert [read_order_id() for _ in range(3)] == [1, 3, 4]
        assert get_order_ids(environment.consume_messages("orders.dead", 4)) == [0, 2, 0, 2]


def test_broker_cancel_is_forwarded_to_consumer(environment, edge):
    edge.start_gate(QUEUE_GUARD)
    channel, cancelled = edge.open_channel(), []
    channel.add_on_cancel_callback(cancelled.append)
    tag = channel.basic_consume("billing", print)
    environment.channel.queue_delete("billing")
    wait_until(lambda: channel.connection.sleep(0) or cancelled)
    assert cancelled[0].method.consumer_tag == tag


def test_duplicate_ack_gets_broker_error(environment, edge):
    edge.start_gate(QUEUE_GUARD)
    environment.publish_message(make_order(1), "orders")
    channel = edge.open_channel()
    tag = channel.basic_get("billing")[0].delivery_tag
    channel.basic_ack(tag)
    channel.basic_ack(tag, multiple=True)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="unknown delivery tag"):
        channel.basic_qos()


def test_observe_mode_delivers_invalid_messages(environment, edge):
    gate = edge.start_gate({**QUEUE_GUARD, "mode": "observe"})
    environment.publish_messages(MIXED_ORDERS, "orders")
    messages = receive_messages(edge.open_channel(), "billing", 5, auto_ack=True)
    assert get_order_ids(messages) == [0, 1, 2, 3, 4]
    assert (gate.get_metric("rejects_total"), environment.get_queue_depth("orders.dead")) == (2, 0)


def test_large_deliveries_validated_in_worker_keep_order(environment, edge):
    edge.start_gate(QUEUE_GUARD)
    note = "x" * 3_000_000
    environment.publish_messages(
        [make_order(1, note=note), make_order("2", note=note), make_order(3)], "orders"
    )
    assert get_order_ids(receive_messages(edge.open_channel(), "billing", 2)) == [1, 3]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == ["2"]


def test_registry_outage_delays_deliveries_but_not_channel_close(environment, edge):
    with FakeSchemaRegistry() as registry:
        registry.register_schema("order.created", ORDER_SCHEMA)
        registry.start_outage()
        gate = edge.start_gate(QUEUE_GUARD, registry={"url": registry.url})
        environment.publish_messages(MIXED_ORDERS, "orders")
        channel = edge.open_channel()
        channel.basic_consume("billing", print, auto_ack=True)
        wait_until(lambda: gate.read_logs("a message waits for its schema"))
        channel._impl.close()  # Skips the basic.cancel that pika would wait for.
        wait_until(lambda: channel.connection.sleep(0) or channel.is_closed)
        environment.wait_for_depth("billing", 5)
        registry.end_outage()
        assert get_order_ids(receive_messages(edge.open_channel(), "billing", 3)) == [1, 3, 4]
    assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [0, 2]


def test_replay_of_withheld_delivery_targets_only_its_queue(environment, edge, cli):
    environment.bind_queue("audit")
    gate = edge.start_gate(QUEUE_GUARD)
    environment.publish_message(make_invalid_order(1), "orders", headers={"CC": ["audit"]})
    assert edge.open_channel().basic_get("billing")[0] is None
    environment.wait_for_depth("orders.dead", 1)
    environment.write_schema("order.created", {})
    assert cli("dlq", "replay", "-c", gate.settings_file, "--yes").returncode == 0
    [(method, properties, _)] = environment.consume_messages("billing", 1)
    assert (method.routing_key, properties.headers["CC"]) == ("order.eu", ["audit"])
    assert environment.get_queue_depth("audit") == 1
