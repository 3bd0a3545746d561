"""How an invalid publish is refused, on each kind of channel."""

import json
import struct

import pika
import pytest

from proxy.amqp.constants import MethodId
from proxy.amqp.frames import Message
from proxy.broker.dead_letter_format import decode_stored_message
from testkit.fake_registry import FakeSchemaRegistry
from testkit.polling import wait_until
from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_long_string,
    encode_properties,
    encode_publish,
    encode_short_string,
)
from tests.edge.conftest import EXCHANGE_GUARD, publish_message
from tests.edge.session_driver import ORDER_PROPERTIES, encode_method
from tests.environment import ORDER_SCHEMA, get_order_ids, make_invalid_order, make_order


def test_forwarded_publishes_keep_bytes_and_order(environment, edge):
    edge.start_gate(EXCHANGE_GUARD)
    unusual_properties = encode_properties(
        type=b"order.created",
        message_id=b"\xff\xfe",
        timestamp=struct.pack(">Q", 1_700_000_000_000_000),
        headers=encode_short_string(b"rate") + b"d" + struct.pack(">d", 0.1),
    )
    sent = [
        (b"orders", b"a\xff", unusual_properties, make_order(1)),
        (b"orders", b"b", ORDER_PROPERTIES, make_order(2, note="x" * 3_000_000)),
        (b"", b"billing", b"\0\0", b""),
        (b"", b"billing", unusual_properties, b"not JSON, and not guarded"),
    ]
    with RawAmqpClient(edge.url) as client:
        client.publish_confirmed([encode_publish(*message) for message in sent])
        assert [client.get_message("billing") for _ in sent] == [message[1:] for message in sent]


def test_guard_matches_routing_key_cc_and_bcc(environment, edge):
    direct = {**EXCHANGE_GUARD, "name": "direct", "exchange": "", "routing_key": "billing"}
    edge.start_gate({**EXCHANGE_GUARD, "routing_key": "order.*"}, direct)
    channel = edge.open_channel(confirms=True)
    for exchange, guarded in (("orders", "order.eu"), ("", "billing")):
        for key, header_name in ((guarded, "To"), ("other", "CC"), ("other", "BCC")):
            with pytest.raises(pika.exceptions.NackError):
                publish_message(
                    channel,
                    make_invalid_order(0),
                    exchange,
                    key,
                    headers={header_name: ["x", guarded]},
                )
    publish_message(channel, make_invalid_order(1), key="order.eu.north", headers={"CC": ["audit"]})
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]


def test_return_reason_sends_basic_return_before_nack(environment, edge):
    environment.write_schema("long", {"required": ["é" * 200]})
    edge.start_gate({**EXCHANGE_GUARD, "return_reason": True})
    channel = edge.open_channel(confirms=True)
    with pytest.raises(pika.exceptions.NackError) as error_info:
        publish_message(channel, b"{}", type="long")
    [returned] = error_info.value.messages
    assert (returned.method.reply_code, returned.body) == (406, b"{}")
    assert returned.method.reply_text.startswith("PRECONDITION_FAILED - schema_violation: required")
    assert returned.method.reply_text.endswith("é")
    publish_message(channel, make_order(1))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]


def test_broker_nacks_and_returns_reach_matching_publish(environment, edge):
    environment.bind_queue("small", key="small", x_max_length=0, x_overflow="reject-publish")
    edge.start_gate(EXCHANGE_GUARD)
    channel = edge.open_channel(confirms=True)
    for body, key in ((make_invalid_order(1), "a"), (make_order(2), "small")):
        with pytest.raises(pika.exceptions.NackError):
            publish_message(channel, body, key=key)
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("", "nowhere", b"", mandatory=True)
    publish_message(channel, make_order(3))


def test_nack_follows_open_ok_and_select_ok_on_reused_channel(edge):
    edge.start_gate(EXCHANGE_GUARD)
    reopen_frames = encode_method(1, MethodId.CHANNEL_CLOSE, bytes(7)) + encode_method(
        1, MethodId.CHANNEL_OPEN, b"\0"
    )
    reopen_frames += encode_method(1, MethodId.CONFIRM_SELECT, b"\0")
    publishes = [
        encode_publish(b"orders", b"k", ORDER_PROPERTIES, body)
        for body in (make_invalid_order(1), make_order(2))
    ]
    with RawAmqpClient(edge.url) as client:
        for _ in range(2):
            client.socket.sendall(reopen_frames + b"".join(publishes))
            responses = [client.read_payload() for _ in range(5)]
            assert [int.from_bytes(payload[:4]) for payload in responses] == [
                MethodId.CHANNEL_CLOSE_OK,
                MethodId.CHANNEL_OPEN_OK,
                MethodId.CONFIRM_SELECT_OK,
                MethodId.BASIC_NACK,
                MethodId.BASIC_ACK,
            ]
            assert [int.from_bytes(payload[4:12]) for payload in responses[3:]] == [1, 2]


def test_transaction_with_invalid_message_fails_at_commit(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD)
    channel = edge.open_channel()
    channel.tx_select()
    publish_message(channel, make_invalid_order(0))
    channel.tx_rollback()
    publish_message(channel, make_order(1))
    channel.tx_commit()
    for body in (make_order(2), make_invalid_order(3), make_order(4)):
        publish_message(channel, body)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as error_info:
        channel.tx_commit()
    assert error_info.value.reply_code == 406
    assert 'schema_violation: required: lacks the property "amount"' in error_info.value.reply_text
    assert gate.get_metric("messages_total", outcome="forwarded") == 1

    reopened = channel.connection.channel(channel.channel_number)
    reopened.confirm_delivery()
    publish_message(reopened, make_order(5))
    assert (
        get_order_ids(environment.consume_messages("billing", 2)),
        environment.get_queue_depth("orders.dead"),
    ) == ([1, 5], 0)


def test_publish_without_confirms_dead_letters_invalid_and_forwards_valid(environment, edge, cli):
    gate = edge.start_gate(EXCHANGE_GUARD)
    connection = edge.open_connection(query="channel_max=1")
    channel = connection.channel()
    for number in range(1000):
        publish_message(
            channel,
            make_order(number) if number % 7 else make_invalid_order(number),
            key=f"k.{number % 3}",
        )
    connection.close()
    assert get_order_ids(environment.consume_messages("billing", 857)) == [
        number for number in range(1000) if number % 7
    ]
    environment.wait_for_depth("orders.dead", 143)
    assert len(gate.read_logs("publisher uses no confirms")) == 1
    wait_until(lambda: gate.get_metric("dead_letters_total", reason="schema_violation") == 143)

    environment.write_schema("order.created", {})
    assert cli("dlq", "replay", "-c", gate.settings_file, "--yes").returncode == 0
    replayed = [
        (method.exchange, method.routing_key)
        for method, _, _ in environment.consume_messages("billing", 143)
    ]
    assert replayed == [("orders", f"k.{number % 3}") for number in range(0, 1000, 7)]


def test_immediate_client_disconnect_loses_no_publish(environment, edge):
    edge.start_gate({**EXCHANGE_GUARD, "exchange": "new"})
    declare = (
        b"\0\0" + encode_short_string(b"new") + encode_short_string(b"fanout") + b"\x10" + bytes(4)
    )
    bind = (
        b"\0\0"
        + encode_short_string(b"billing")
        + encode_short_string(b"new")
        + b"\0\x01"
        + bytes(4)
    )
    bodies = [make_invalid_order(1), make_order(2), make_invalid_order(3), make_order(4)]
    with RawAmqpClient(edge.url) as client:
        client.call_method(encode_method(2, MethodId.CHANNEL_OPEN, b"\0"))
        client.socket.sendall(
            encode_method(2, MethodId.EXCHANGE_DECLARE, declare)
            + encode_method(2, MethodId.QUEUE_BIND, bind)
            + b"".join(
                encode_publish(b"new", b"k", ORDER_PROPERTIES, body, channel=2) for body in bodies
            )
        )
    assert get_order_ids(environment.consume_messages("billing", 2)) == [2, 4]
    assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [1, 3]


def test_publish_that_broker_would_refuse_is_not_dead_lettered(environment, edge):
    edge.start_gate(EXCHANGE_GUARD, {**EXCHANGE_GUARD, "name": "absent", "exchange": "absent"})
    reader, restricted = (
        environment.create_user("reader", write="^$"),
        environment.create_user("restricted"),
    )
    permissions = {"exchange": "orders", "write": "^order", "read": ".*"}
    environment.rabbitmq.call_management_api(
        "PUT",
        "topic-permissions",
        environment.vhost,
        f"restricted-{environment.vhost}",
        **permissions,
    )
    for url, overrides, code, text in [
        (reader, {}, 403, "exchange 'orders'"),
        (restricted, {"key": "refund.eu"}, 403, "topic 'refund.eu'"),
        (restricted, {"user_id": "guest"}, 406, "user_id"),
        (restricted, {"exchange": "absent"}, 404, "no exchange 'absent'"),
    ]:
        channel = edge.open_channel(url)
        if url == restricted:
            publish_message(channel, make_invalid_order(1))
        publish_message(channel, make_invalid_order(0), **overrides)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=text) as error_info:
            channel.basic_qos()
        assert error_info.value.reply_code == code
        assert channel.connection.channel().is_open
    assert get_order_ids(environment.consume_messages("orders.dead", 3)) == [1, 1, 1]


def test_dead_letter_preserves_cc_bcc_and_user_id_without_routing_by_them(environment, edge):
    edge.start_gate(EXCHANGE_GUARD)
    environment.bind_queue("unrelated", "orders.dlx", "other")
    user = f"writer-{environment.vhost}".encode()
    keys = b"A" + encode_long_string(b"S" + encode_long_string(b"other"))
    forged = encode_short_string(b"x-gate-route") + b"S" + encode_long_string(b"forged")
    tables = [
        encode_short_string(b"CC") + keys,
        encode_short_string(b"BCC") + keys,
    ]
    with RawAmqpClient(edge.rewrite_url(environment.create_user("writer"))) as client:
        client.call_method(encode_method(2, MethodId.CHANNEL_OPEN, b"\0"))
        for table in tables:
            sent = encode_properties(type=b"t", headers=table + forged, user_id=user)
            client.socket.sendall(encode_publish(b"orders", b"k", sent, b"{}", channel=2))
    environment.wait_for_depth("orders.dead", 2)
    with RawAmqpClient(environment.url) as client:
        for table in tables:
            message, gate_headers = decode_stored_message(
                Message(b"orders.dlx", *client.get_message("orders.dead"))
            )
            table += encode_short_string(b"x-gate-user-id") + b"S" + encode_long_string(user)
            expected_properties = encode_properties(type=b"t", headers=table)
            assert (message, gate_headers["route"]) == (
                Message(b"orders", b"k", expected_properties, b"{}"),
                "out",
            )
    assert (environment.get_queue_depth("unrelated"), environment.get_queue_depth("billing")) == (
        0,
        0,
    )


def test_malformed_headers_do_not_block_dead_lettering(environment, edge):
    edge.start_gate(EXCHANGE_GUARD)
    malformed_properties = encode_properties(
        headers=encode_short_string(b"table") + b"F" + encode_long_string(b"\x09cut")
    )
    with RawAmqpClient(edge.url) as client:
        client.call_method(encode_method(2, MethodId.CHANNEL_OPEN, b"\0"))
        for properties in (malformed_properties, ORDER_PROPERTIES):
            client.socket.sendall(encode_publish(b"orders", b"k", properties, b"{}", channel=2))
    environment.wait_for_depth("orders.dead", 2)
    with RawAmqpClient(environment.url) as client:
        dead_letters = [
            decode_stored_message(Message(b"", *client.get_message("orders.dead")))[0]
            for _ in range(2)
        ]
    assert [message.properties for message in dead_letters] == [
        malformed_properties,
        ORDER_PROPERTIES,
    ]


def test_observe_mode_counts_and_forwards_invalid_publishes(environment, edge):
    gate = edge.start_gate({**EXCHANGE_GUARD, "mode": "observe"})
    publish_message(edge.open_channel(confirms=True), make_invalid_order(1))
    publish_message(edge.open_channel(), make_invalid_order(2))
    assert (
        get_order_ids(environment.consume_messages("billing", 2)),
        environment.get_queue_depth("orders.dead"),
    ) == ([1, 2], 0)
    assert (
        gate.get_metric("rejects_total")
        == gate.get_metric("messages_total", outcome="forwarded")
        == 2
    )
    assert not gate.read_logs("publisher uses no confirms")


def test_registry_outage_delays_publishes_in_order(environment, edge):
    with FakeSchemaRegistry() as registry:
        registry.register_schema("order.created", ORDER_SCHEMA)
        registry.start_outage()
        gate = edge.start_gate(EXCHANGE_GUARD, registry={"url": registry.url})
        with RawAmqpClient(edge.url) as client:
            client.socket.sendall(
                encode_publish(b"orders", b"k", ORDER_PROPERTIES, make_order(1))
                + encode_publish(b"orders", b"k", ORDER_PROPERTIES, make_invalid_order(2))
                + encode_publish(b"", b"billing", ORDER_PROPERTIES, json.dumps({"id": 3}).encode())
            )
            wait_until(lambda: gate.read_logs("a message waits for its schema"))
            assert environment.get_queue_depth("billing") == 0
            registry.end_outage()
            assert client.read_payload()[:12] == MethodId.BASIC_NACK.to_bytes(4) + (2).to_bytes(8)
    assert get_order_ids(environment.consume_messages("billing", 2)) == [1, 3]
