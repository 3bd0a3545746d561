"""Forwarding valid messages unchanged, and separating invalid ones."""

import struct

import pytest

from testkit import raw_amqp_client
from testkit.polling import wait_until
from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_long_string,
    encode_properties,
    encode_short_string,
)
from tests.environment import DEAD_LETTER, get_order_ids, make_invalid_order, make_order, make_route


def build_nested_table(depth):
    table = b""
    for _ in range(depth):
        table = encode_short_string(b"n") + b"F" + encode_long_string(table)
    return table


EDGE_CASE_PROPERTIES = [
    {},
    {"correlation_id": b"\xff\xfe"},
    {"message_id": b"\xc3\x28"},
    {"headers": encode_short_string(b"\xff\xfe") + b"S" + encode_long_string(b"\x80")},
    {"timestamp": struct.pack(">Q", 1_700_000_000_123)},
    {"timestamp": struct.pack(">Q", 1_700_000_000_123_456)},
    {"timestamp": struct.pack(">Q", 1_700_000_000_123_456_789)},
    {"headers": build_nested_table(600)},
    {"headers": b""},
    # RabbitMQ 4 sorts headers by name, with or without a gate.
    {
        "headers": encode_short_string(b"a")
        + b"d"
        + struct.pack(">d", 0.1)
        + encode_short_string(b"z")
        + b"l"
        + bytes(8)
    },
    {
        "headers": encode_short_string(b"h" * 200)
        + b"s\0\x01"
        + encode_short_string(b"v")
        + b"V"
        + encode_short_string(b"x-own")
        + b"b\x07"
    },
    {"expiration": b"100001"},
    {"user_id": b"guest", "app_id": b"shop", "priority": b"\x04", "reply_to": b"somewhere"},
]
EDGE_CASE_MESSAGES = [
    *(
        (b"order.eu", encode_properties(type=b"order.created", **fields), make_order(number))
        for number, fields in enumerate(EDGE_CASE_PROPERTIES)
    ),
    (b"order.\xff", encode_properties(type=b"order.created"), make_order(100)),
    (b"", encode_properties(type=b"order.created"), b' {"amount":1.10, "id":101}\r\n'),
    (b"big", encode_properties(type=b"order.created"), make_order(102, note="é" * 400_000)),
]


def publish_edge_case_messages(environment):
    with RawAmqpClient(environment.url) as client:
        client.publish_confirmed(
            [
                raw_amqp_client.encode_publish(b"orders.front", *message)
                for message in EDGE_CASE_MESSAGES
            ]
        )


def get_raw_messages(environment, queue, count):
    environment.wait_for_depth(queue, count)
    with RawAmqpClient(environment.url) as client:
        return [client.get_message(queue) for _ in range(count)]


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_forwarded_messages_are_byte_identical_and_in_order(environment, queue_type):
    environment.bind_queue()
    environment.start_gate(routes=[make_route(queue_type=queue_type)])
    publish_edge_case_messages(environment)
    assert get_raw_messages(environment, "billing", len(EDGE_CASE_MESSAGES)) == EDGE_CASE_MESSAGES


def test_messages_are_byte_identical_after_a_delay_queue(environment):
    gate = environment.start_gate(routes=[make_route(retry={"delays": ["300ms"] * 100})])
    publish_edge_case_messages(environment)
    wait_until(
        lambda: gate.get_metric("messages_total", outcome="retried") >= len(EDGE_CASE_MESSAGES)
    )
    environment.bind_queue()
    assert sorted(get_raw_messages(environment, "billing", len(EDGE_CASE_MESSAGES))) == sorted(
        EDGE_CASE_MESSAGES
    )


def test_redelivered_messages_lose_only_the_delivery_count_header(environment):
    environment.bind_queue()
    environment.start_gate().stop()
    environment.publish_message(make_order(1), headers={"tenant": "a"})
    environment.publish_message(make_order(2))
    for _ in range(2):
        with environment.channel.connection.channel() as channel:
            assert channel.basic_get("orders.inbound")[0] and channel.basic_get("orders.inbound")[0]
        environment.wait_for_depth("orders.inbound", 2)
    environment.start_gate()
    assert [
        properties.headers for _, properties, _ in environment.consume_messages("billing", 2)
    ] == [
        {"tenant": "a"},
        None,
    ]


def test_backlog_is_forwarded_in_order_and_counted(environment):
    environment.bind_queue()
    environment.start_gate().stop()
    environment.publish_messages(
        make_invalid_order(number) if number % 10 == 3 else make_order(number)
        for number in range(5000)
    )
    gate = environment.start_gate()
    assert get_order_ids(environment.consume_messages("billing", 4500)) == [
        number for number in range(5000) if number % 10 != 3
    ]
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 500))) == list(
        range(3, 5000, 10)
    )
    wait_until(lambda: gate.get_metric("relay_duration_seconds_count") == 5000)
    assert gate.get_metric("messages_total", type="order.created", outcome="forwarded") == 4500
    assert gate.get_metric("messages_total", type="order.created", outcome="dead_lettered") == 500
    assert gate.get_metric("dead_letters_total", route="orders", reason="schema_violation") == 500
    assert 50 <= len(gate.read_logs("invalid message")) < 200


INVALID_MESSAGES = [
    (b"", "order.created", "malformed_body"),
    (make_order(1)[:-3], "order.created", "malformed_body"),
    (b'{"id": 1, "amount": 1, "note": "\xff"}', "order.created", "malformed_body"),
    (b'{"id": 1, "amount": NaN}', "order.created", "malformed_body"),
    (b"[" * 100_000 + b"]" * 100_000, "order.created", "too_large"),
    (make_order(2), None, "missing_type"),
    (make_order(3), "order.invented", "unknown_type"),
    (make_invalid_order(4), "order.created", "schema_violation"),
]


@pytest.mark.parametrize("inbound", ["declared by the gate", "classic with no DLX"])
@pytest.mark.parametrize("engine", ["jsonschema-rs", "fastjsonschema"])
def test_invalid_messages_are_dead_lettered_with_their_reason_and_valid_ones_forwarded(
    environment, inbound, engine
):
    environment.bind_queue()
    if inbound == "classic with no DLX":
        environment.channel.queue_declare("orders.inbound", durable=True)
    gate = environment.start_gate(registry={"path": "schemas", "engine": engine})
    for number, (body, type_name, _) in enumerate(INVALID_MESSAGES):
        environment.publish_message(body, type=type_name)
        environment.publish_message(make_order(number))

    assert get_order_ids(environment.consume_messages("billing", len(INVALID_MESSAGES))) == list(
        range(len(INVALID_MESSAGES))
    )
    dead_letters = environment.consume_messages("orders.dead", len(INVALID_MESSAGES))
    assert sorted(body for _, _, body in dead_letters) == sorted(
        body for body, _, _ in INVALID_MESSAGES
    )
    reasons = [reason for _, _, reason in INVALID_MESSAGES]
    for reason in set(reasons):
        assert gate.get_metric("rejects_total", reason=reason) == reasons.count(reason)
    if inbound == "classic with no DLX":
        assert [properties.headers["x-gate-reason"] for _, properties, _ in dead_letters] == reasons
    else:
        assert {
            properties.headers["x-death"][0]["reason"] for _, properties, _ in dead_letters
        } == {"rejected"}
    assert "invented" not in gate.request_endpoint("/metrics")[1]


def test_invalid_message_log_has_the_rule_and_no_values_or_credentials(environment):
    url = environment.create_user("gate")
    gate = environment.start_gate(
        broker={"url": url}, routes=[make_route(dead_letter={**DEAD_LETTER, "method": "copy"})]
    )
    environment.publish_message(b'{"id": "4111-1111", "amount": 1}', message_id="m-\x1b[31m1")
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)

    [line] = gate.read_logs("invalid message")
    assert (line["route"], line["type"]) == ("orders", "order.created")
    assert (line["message_id"], line["reason"]) == ("m-\x1b[31m1", "schema_violation")
    assert line["pointer"] == "/id" and "integer" in line["rule"]
    assert properties.headers["x-gate-error"].startswith("/id: ")
    all_output = (
        gate.log_file.read_text() + gate.request_endpoint("/metrics")[1] + str(properties.headers)
    )
    assert not any(forbidden_text in all_output for forbidden_text in ("4111", "s3cret", "\x1b"))


def test_observe_mode_counts_invalid_messages_and_forwards_them(environment):
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(mode="observe")])
    environment.publish_messages([make_order(1), make_invalid_order(2), make_order(3)])
    assert get_order_ids(environment.consume_messages("billing", 3)) == [1, 2, 3]
    assert gate.get_metric("rejects_total", reason="schema_violation") == 1
    assert environment.get_queue_depth("orders.dead") == 0


def test_each_route_uses_its_own_type_locator(environment):
    environment.bind_queue()
    locators = {
        "header:kind": {"headers": {"kind": "order.created"}},
        "routing_key": {"key": "order.created"},
        "fixed:order.created": {},
        "body:/kind": {},
    }
    environment.start_gate(
        routes=[
            make_route(
                name=f"r{number}",
                queue=f"in{number}",
                bind=[{"exchange": f"front{number}"}],
                type=locator,
            )
            for number, locator in enumerate(locators)
        ]
    )
    for number, options in enumerate(locators.values()):
        environment.publish_message(
            make_order(number, kind="order.created"), f"front{number}", type=None, **options
        )
        environment.publish_message(
            make_order(number, kind="order.created", amount=-1),
            f"front{number}",
            type=None,
            **options,
        )
    assert sorted(get_order_ids(environment.consume_messages("billing", 4))) == [0, 1, 2, 3]
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 4))) == [0, 1, 2, 3]


def test_unknown_types_can_be_forwarded(environment):
    environment.bind_queue()
    environment.start_gate(routes=[make_route(unknown_type="forward")])
    environment.publish_message(make_order(1), type="order.invented")
    environment.publish_message(make_invalid_order(2))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [2]


def test_to_queue_keeps_the_routing_key_and_cc_cannot_reach_another_queue(environment):
    environment.channel.queue_declare("secrets", durable=True)
    environment.start_gate(routes=[make_route(exchange=None, to_queue="billing")])
    environment.publish_message(make_order(1), key="order.us", headers={"CC": ["secrets"]})
    [(method, properties, _)] = environment.consume_messages("billing", 1)
    assert (method.routing_key, properties.headers["CC"]) == ("order.us", ["secrets"])
    assert environment.get_queue_depth("secrets") == 0


def test_foreign_user_id_moves_to_a_header_and_a_forged_header_is_dropped(environment):
    environment.bind_queue()
    environment.start_gate(broker={"url": environment.create_user("gate")})
    environment.publish_message(
        make_order(1), user_id="guest", headers={"x-gate-user-id": "root", "a": 1}
    )
    environment.publish_message(
        make_order(2), headers={"x-gate-user-id": "root", "x-gate-attempt": "9"}
    )
    environment.publish_message(
        make_invalid_order(3), user_id="guest", headers={"x-gate-reason": "expired"}
    )
    first, second = (properties for _, properties, _ in environment.consume_messages("billing", 2))
    assert (first.user_id, first.headers) == (None, {"a": 1, "x-gate-user-id": "guest"})
    assert second.headers is None
    [(_, dead_letter, _)] = environment.consume_messages("orders.dead", 1)
    assert dead_letter.headers["x-gate-user-id"] == "guest"
    assert dead_letter.headers["x-gate-reason"] == "schema_violation"


def test_impersonator_keeps_the_user_id(environment):
    environment.bind_queue()
    environment.start_gate(broker={"url": environment.create_user("gate", tags="impersonator")})
    environment.publish_message(make_order(1), user_id="guest")
    [(_, properties, _)] = environment.consume_messages("billing", 1)
    assert (properties.user_id, properties.headers) == ("guest", None)
    assert environment.get_queue_depth("orders.dead") == 0
