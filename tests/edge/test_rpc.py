"""RPC validation and tracking, with the edge on the caller's side and on the server's side."""

import json

import pika
import pytest

from testkit.polling import wait_until
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message, receive_messages
from tests.environment import make_invalid_order, make_order

DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"
RPC_SETTINGS = {"replies": {"order.created": ["order.priced"]}, "operation_id": "body:/id"}
PRICE_BODY = b'{"price": 1}'


@pytest.fixture(autouse=True)
def _declare_replies(environment):
    environment.write_schema("order.priced", {"required": ["price"]})
    environment.channel.queue_declare("replies", durable=True)


def publish_reply(channel, address, correlation_id, body=PRICE_BODY, **properties):
    publish_message(
        channel,
        body,
        "",
        address,
        correlation_id=correlation_id,
        **{"type": "order.priced"} | properties,
    )


def get_reply_counts(gate):
    names = ("ok", "invalid", "late", "duplicate", "unknown")
    return {
        name: count
        for name in names
        if (count := gate.get_metric("rpc_replies_total", outcome=name))
    }


def start_consumer(channel, address, **options):
    """Start a consumer, and return a function that waits for its next `count` deliveries."""
    deliveries = []
    channel.basic_consume(address, lambda _, *message: deliveries.append(message), **options)

    def receive_replies(count):
        wait_until(lambda: channel.connection.process_data_events(0) or len(deliveries) >= count)
        return [deliveries.pop(0) for _ in range(count)]

    return receive_replies


@pytest.mark.parametrize("kind", ["direct", "named", "server-named"])
def test_valid_reply_is_forwarded_and_invalid_reply_becomes_error_reply(environment, edge, kind):
    gate = edge.start_gate({**EXCHANGE_GUARD, "rpc": RPC_SETTINGS})
    caller = edge.open_channel(confirms=True)
    address = {"direct": DIRECT_REPLY_TO, "named": "replies"}.get(kind)
    reply_to = address or caller.queue_declare("", exclusive=True).method.queue
    receive_replies = start_consumer(caller, address or "", auto_ack=kind == "direct")
    for number in range(3):
        publish_message(caller, make_order(number), reply_to=reply_to, correlation_id=f"c{number}")
    delivered_reply_to = environment.consume_messages("billing", 3)[0][1].reply_to
    assert delivered_reply_to.startswith(reply_to)
    assert gate.get_metric("rpc_pending") == gate.get_metric("rpc_requests_total") == 3

    publish_reply(environment.channel, delivered_reply_to, "c0")
    publish_reply(environment.channel, delivered_reply_to, "c0")
    publish_reply(environment.channel, delivered_reply_to, "unmatched")
    publish_reply(environment.channel, delivered_reply_to, "c1", b'{"cost": "secret"}')
    publish_reply(
        environment.channel, delivered_reply_to, "c2", make_order(2), type="order.created"
    )
    replies = receive_replies(5)
    assert [properties.correlation_id for _, properties, _ in replies] == [
        "c0",
        "c0",
        "unmatched",
        "c1",
        "c2",
    ]
    assert [body for _, _, body in replies[:3]] == [PRICE_BODY] * 3
    assert [properties.type for _, properties, _ in replies[3:]] == ["amqp-gate.error"] * 2
    assert json.loads(replies[3][2]) == {
        "reason": "schema_violation",
        "error": 'required: lacks the property "price"',
        "type": "order.priced",
        "route": "out",
    }
    assert "does not answer order.created" in json.loads(replies[4][2])["error"]
    assert get_reply_counts(gate) == {"ok": 1, "duplicate": 1, "unknown": 1, "invalid": 2}
    assert (
        gate.get_metric("rpc_pending"),
        gate.get_metric("rpc_reply_duration_seconds_count"),
    ) == (0, 3)

    dead_letters = environment.consume_messages("orders.dead", 2)
    assert [body for _, _, body in dead_letters] == [b'{"cost": "secret"}', make_order(2)]
    assert (
        dead_letters[0][1].headers["x-gate-replied"],
        dead_letters[0][1].headers["x-gate-rpc"],
    ) == (
        "true",
        "reply",
    )
    if kind != "direct":
        for method, _, _ in replies:
            caller.basic_ack(method.delivery_tag)
    caller.basic_qos()
    caller.close()
    assert environment.get_queue_depth("replies") == 0
    assert "secret" not in gate.log_file.read_text()


def test_request_times_out_and_late_reply_is_still_delivered(environment, edge):
    gate = edge.start_gate({**EXCHANGE_GUARD, "rpc": {**RPC_SETTINGS, "timeout": "100ms"}})
    caller = edge.open_channel(confirms=True)
    publish_message(caller, make_order(7), reply_to="replies", correlation_id="c")
    wait_until(lambda: gate.get_metric("rpc_timeouts_total") == 1)
    [record] = gate.read_logs("request timed out")
    assert (record["correlation_id"], record["operation_id"]) == ("c", "7")
    publish_reply(environment.channel, "replies", "c")
    assert caller.basic_get("replies")[2] == PRICE_BODY
    assert (
        get_reply_counts(gate),
        gate.get_metric("rpc_pending"),
        environment.get_queue_depth("billing"),
    ) == (
        {"late": 1},
        0,
        1,
    )


def test_duplicate_requests_are_forwarded_and_repeated_operation_is_counted(environment, edge):
    gate = edge.start_gate({**EXCHANGE_GUARD, "rpc": RPC_SETTINGS})
    caller = edge.open_channel(confirms=True)
    for correlation_id in ("first", "first", "second"):
        publish_message(caller, make_order(7), reply_to="replies", correlation_id=correlation_id)
    environment.consume_messages("billing", 3)
    assert (gate.get_metric("rpc_pending"), gate.get_metric("rpc_repeated_operations_total")) == (
        2,
        1,
    )
    [record] = gate.read_logs("operation repeated")
    assert (record["correlation_id"], record["operation_id"]) == ("second", "7")


def test_reconnected_caller_receives_replies_and_max_pending_evicts_oldest(environment, edge):
    gate = edge.start_gate({**EXCHANGE_GUARD, "rpc": {**RPC_SETTINGS, "max_pending": 2}})
    caller = edge.open_channel(confirms=True)
    for number in range(3):
        publish_message(caller, make_order(number), reply_to="replies", correlation_id=f"c{number}")
    caller.connection.close()
    assert (gate.get_metric("rpc_pending"), gate.get_metric("rpc_evictions_total")) == (2, 1)
    for number in range(3):
        publish_reply(environment.channel, "replies", f"c{number}")
    assert [body for _, _, body in receive_messages(edge.open_channel(), "replies", 3)] == [
        PRICE_BODY
    ] * 3
    assert get_reply_counts(gate) == {"unknown": 1, "ok": 2}


def test_invalid_direct_reply_to_request_is_dead_lettered_without_reply_to(environment, edge):
    gate = edge.start_gate({**EXCHANGE_GUARD, "rpc": RPC_SETTINGS})
    caller = edge.open_channel()
    start_consumer(caller, DIRECT_REPLY_TO, auto_ack=True)
    publish_message(caller, make_invalid_order(1), reply_to=DIRECT_REPLY_TO, correlation_id="c")
    [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
    assert (properties.reply_to, body, gate.get_metric("rpc_pending")) == (
        None,
        make_invalid_order(1),
        0,
    )


@pytest.mark.parametrize("address", [DIRECT_REPLY_TO, "replies"])
def test_queue_guard_with_rpc_validates_requests_and_replies(environment, edge, address):
    gate = edge.start_gate({**QUEUE_GUARD, "rpc": RPC_SETTINGS})
    receive_replies = start_consumer(environment.channel, address, auto_ack=True)
    for number, body in enumerate([make_invalid_order(0), make_order(1), make_order(2)]):
        environment.publish_message(body, "orders", reply_to=address, correlation_id=f"c{number}")
    server = edge.open_channel(confirms=True)
    reply_to = receive_messages(server, "billing", 2)[0][1].reply_to
    [(_, error, _)] = receive_replies(1)
    assert (error.type, error.correlation_id) == ("amqp-gate.error", "c0")

    with pytest.raises(pika.exceptions.NackError):
        publish_reply(server, reply_to, "c1", b"{}")
    publish_reply(server, reply_to, "c1")
    assert receive_replies(1)[0][2] == PRICE_BODY
    publish_reply(edge.open_channel(), reply_to, "c2", b"{}")
    [(_, error, _)] = receive_replies(1)
    assert (error.type, error.correlation_id) == ("amqp-gate.error", "c2")
    assert [
        properties.correlation_id
        for _, properties, _ in environment.consume_messages("orders.dead", 2)
    ] == [
        "c0",
        "c2",
    ]
    assert (get_reply_counts(gate), gate.get_metric("rpc_pending")) == ({"ok": 1, "invalid": 2}, 0)


def test_error_reply_from_one_guard_is_accepted_by_another(environment, edge):
    gate = edge.start_gate(
        {**EXCHANGE_GUARD, "type": "fixed:order.priced", "rpc": {}},
        {**QUEUE_GUARD, "rpc": RPC_SETTINGS},
    )
    caller = edge.open_channel(confirms=True)
    receive_replies = start_consumer(caller, DIRECT_REPLY_TO, auto_ack=True)
    publish_message(caller, PRICE_BODY, reply_to=DIRECT_REPLY_TO, correlation_id="c")
    assert edge.open_channel().basic_get("billing")[0] is None
    assert json.loads(receive_replies(1)[0][2])["route"] == "in"
    assert (get_reply_counts(gate), len(environment.consume_messages("orders.dead", 1))) == (
        {"ok": 1},
        1,
    )
