"""Dead-lettering, unroutable messages, poison messages and error replies of a route."""

import json
import os
from decimal import Decimal

import pika
import pytest

from proxy.amqp.frames import Message
from proxy.broker.dead_letter_format import decode_stored_message
from testkit import raw_amqp_client
from testkit.polling import wait_until
from testkit.rabbitmq_node import VERSION
from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_long_string,
    encode_properties,
    encode_short_string,
)
from tests.environment import DEAD_LETTER, get_order_ids, make_invalid_order, make_order, make_route

AT_LEAST_ONCE_ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-dead-letter-exchange": "orders.dlx",
    "x-dead-letter-routing-key": "orders.dead",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


def omit_argument(name):
    return {key: value for key, value in AT_LEAST_ONCE_ARGUMENTS.items() if key != name}


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        (AT_LEAST_ONCE_ARGUMENTS, "reject"),
        (
            {**AT_LEAST_ONCE_ARGUMENTS, "x-max-length": 500, "x-single-active-consumer": True},
            "reject",
        ),
        ({"x-queue-type": "quorum"}, "copy"),
        (omit_argument("x-overflow"), "copy"),
        (omit_argument("x-dead-letter-strategy"), "copy"),
        (omit_argument("x-dead-letter-routing-key"), "copy"),
        ({**AT_LEAST_ONCE_ARGUMENTS, "x-dead-letter-exchange": "gone"}, "copy"),
        ({"x-dead-letter-exchange": "orders.dlx", "x-max-priority": 3}, "copy"),
    ],
)
def test_auto_method_rejects_only_with_at_least_once_dead_lettering(environment, arguments, method):
    environment.channel.queue_declare("orders.inbound", durable=True, arguments=arguments)
    gate = environment.start_gate()
    environment.publish_message(make_invalid_order(1))
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)
    assert ("x-death" in properties.headers) == (method == "reject")
    assert [line["method"] for line in gate.read_logs("dead-letter method")] == [method]


def test_reject_method_works_with_a_dead_letter_policy(environment):
    environment.channel.queue_declare(
        "orders.inbound", durable=True, arguments={"x-queue-type": "quorum"}
    )
    environment.set_policy(
        "^orders.inbound$", {key[2:]: value for key, value in omit_argument("x-queue-type").items()}
    )
    environment.start_gate(routes=[make_route(dead_letter={**DEAD_LETTER, "method": "reject"})])
    environment.publish_message(make_invalid_order(1))
    assert (
        environment.consume_messages("orders.dead", 1)[0][1].headers["x-death"][0]["queue"]
        == "orders.inbound"
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"x-death": [{"queue": "payments", "reason": "expired", "count": 5}]},
        {"x-gate-reason": "expired", "x-gate-routing-key": "admin"},
        {"CC": ["other.dead"]},
    ],
)
def test_publisher_headers_cannot_forge_history_or_reroute_a_dead_letter(environment, headers):
    environment.bind_queue("other.dead", "orders.dlx", "other.dead")
    environment.start_gate()
    environment.publish_message(make_invalid_order(1), headers=headers)
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)
    assert properties.headers["x-gate-reason"] == "schema_violation"
    assert properties.headers["x-gate-routing-key"] == "order.eu"
    assert not {"x-death", "CC"} & properties.headers.keys()
    assert environment.get_queue_depth("other.dead") == 0


@pytest.mark.parametrize("method", ["reject", "copy"])
def test_dead_letter_has_no_expiration_and_survives_repeated_requeues(environment, method):
    environment.start_gate(routes=[make_route(dead_letter={**DEAD_LETTER, "method": method})])
    environment.publish_message(make_invalid_order(1), expiration="60000")
    for _ in range(25):
        delivery, properties, _ = wait_until(
            lambda: (response := environment.channel.basic_get("orders.dead"))[0] and response
        )
        assert properties.expiration is None
        environment.channel.basic_nack(delivery.delivery_tag)
    environment.wait_for_depth("orders.dead", 1)


@pytest.mark.parametrize("deleted_entity", ["exchange", "queue", "binding"])
def test_deleted_dead_letter_topology_is_redeclared_before_the_next_reject(
    environment, deleted_entity
):
    environment.set_policy("^orders.inbound$", {"overflow": "drop-head"})
    environment.start_gate()
    if deleted_entity == "exchange":
        environment.channel.exchange_delete("orders.dlx")
    elif deleted_entity == "queue":
        environment.channel.queue_delete("orders.dead")
    else:
        environment.channel.queue_unbind("orders.dead", "orders.dlx", "orders.dead")
    environment.publish_message(make_invalid_order(1))
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [1]


@pytest.mark.parametrize("method", ["reject", "auto"])
def test_missing_dead_letter_queue_pauses_the_route_when_declare_is_false(environment, method):
    environment.bind_queue()
    environment.channel.exchange_declare("orders.front", "topic", durable=True)
    environment.bind_queue("orders.inbound", "orders.front", x_dead_letter_exchange="orders.dlx")
    environment.bind_queue("orders.dead", "orders.dlx")
    gate = environment.start_gate(
        broker={"url": environment.create_user("gate", configure="^$"), "declare": False},
        routes=[make_route(dead_letter={**DEAD_LETTER, "method": method})],
    )
    environment.channel.queue_delete("orders.dead")
    environment.publish_messages([make_invalid_order(1), make_order(2)])
    wait_until(lambda: gate.get_metric("route_paused", cause="dead_letter_path"))
    environment.channel.queue_declare("orders.dead.new", durable=True)
    # Bind a second queue first: a reject between queue.declare and queue.bind would be dropped.
    environment.channel.queue_bind("orders.dead.new", "orders.dlx", "#")
    environment.bind_queue("orders.dead", "orders.dlx")
    assert get_order_ids(environment.consume_messages("orders.dead.new", 1)) == [1]
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]


def test_unroutable_message_is_retried_then_dead_lettered_with_its_metadata(environment):
    gate = environment.start_gate(routes=[make_route(retry={"delays": ["100ms", "200ms"]})])
    environment.publish_message(
        make_order(1), message_id="m1", expiration="50000", headers={"x-gate-attempt": "2"}
    )
    [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
    assert (body, properties.message_id) == (make_order(1), "m1")
    assert properties.headers["x-gate-reason"] == "unroutable"
    assert properties.headers["x-gate-attempt"] == "3"
    assert properties.headers["x-gate-routing-key"] == "order.eu"
    assert properties.headers["x-gate-exchange"] == "orders.front"
    assert gate.get_metric("messages_total", outcome="retried") == 2
    assert gate.get_metric("rejects_total") == 0


def test_retry_deadline_limits_the_attempt_count(environment):
    environment.start_gate(
        routes=[make_route(retry={"delays": ["100ms", "1m"], "deadline": "20s"})]
    )
    environment.publish_message(make_order(1))
    assert environment.consume_messages("orders.dead", 1)[0][1].headers["x-gate-attempt"] == "2"


def test_delayed_message_survives_a_restart_and_keeps_its_expiration(environment):
    routes = [make_route(retry={"delays": ["3s"]})]
    gate = environment.start_gate(routes=routes)
    environment.publish_message(make_order(1), expiration="120000")
    environment.wait_for_depth("amqp-gate.orders.inbound.delay.3000ms", 1)
    assert gate.stop() == 0
    environment.bind_queue()
    environment.wait_for_depth("orders.inbound", 1)
    environment.start_gate(routes=routes)
    [(method, properties, _)] = environment.consume_messages("billing", 1)
    assert (method.routing_key, properties.expiration, properties.headers) == (
        "order.eu",
        "120000",
        None,
    )


def test_returns_are_matched_correctly_when_ids_and_bodies_repeat(environment):
    environment.channel.exchange_declare("orders", "headers", durable=True)
    environment.channel.queue_declare("billing", durable=True, arguments={"x-queue-type": "quorum"})
    environment.channel.queue_bind("billing", "orders", arguments={"region": "eu"})
    environment.start_gate(routes=[make_route(retry={"delays": []})])
    with environment.channel.connection.channel() as channel:
        for number in range(400):
            headers = {"region": "eu" if number % 2 else "us"}
            properties = pika.BasicProperties(type="order.created", message_id="m", headers=headers)
            channel.basic_publish("orders.front", "k", make_order(1), properties)
    assert {
        properties.headers["region"]
        for _, properties, _ in environment.consume_messages("billing", 200)
    } == {"eu"}
    assert {
        properties.headers["region"]
        for _, properties, _ in environment.consume_messages("orders.dead", 200)
    } == {"us"}


def test_unroutable_drop_acks_the_message_without_dead_lettering(environment):
    gate = environment.start_gate(routes=[make_route(unroutable="drop")])
    environment.publish_message(make_order(1))
    wait_until(lambda: gate.get_metric("messages_total", outcome="dropped") == 1)
    assert gate.stop() == 0
    assert (
        environment.get_queue_depth("orders.inbound"),
        environment.get_queue_depth("orders.dead"),
    ) == (0, 0)


@pytest.mark.parametrize("padding", [b"x" * 130_950, os.urandom(130_950)], ids=["text", "random"])
def test_headers_exceeding_frame_max_are_dead_lettered_intact_without_a_pause(environment, padding):
    environment.bind_queue()
    gate = environment.start_gate(broker={"url": environment.create_user("gate")})
    table = encode_short_string(b"pad") + b"x" + encode_long_string(padding)
    sent_properties = encode_properties(
        type=b"order.created", user_id=b"guest", headers=table + b"\x01qx"
    )
    filler_size = 131_072 - 20 - len(sent_properties) - 4
    table += encode_short_string(b"q") + b"x" + encode_long_string(bytes(filler_size))
    sent_properties = encode_properties(type=b"order.created", user_id=b"guest", headers=table)
    with RawAmqpClient(environment.url) as client:
        client.publish_confirmed(
            [raw_amqp_client.encode_publish(b"orders.front", b"k", sent_properties, make_order(1))]
        )
        environment.publish_message(make_order(2))
        assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
        key, properties, body = wait_until(lambda: client.get_message("orders.dead"))
    message, gate_headers = decode_stored_message(Message(b"", key, properties, body))
    assert (gate_headers["reason"], message.body, message.routing_key) == (
        "too_large",
        make_order(1),
        b"k",
    )
    assert table in message.properties
    assert not gate.read_logs("route paused")


@pytest.mark.parametrize("inbound", ["safe", "classic"])
def test_poison_message_that_closes_the_channel_is_isolated(environment, rabbitmq, inbound):
    environment.bind_queue()
    if inbound == "classic":
        environment.channel.queue_declare("orders.inbound", durable=True)
    environment.start_gate().stop()
    oversized_body = make_order(50, note="x" * 300_000)
    environment.publish_messages(
        oversized_body if number == 50 else make_order(number) for number in range(100)
    )
    set_limit_expression = (
        "application:set_env(rabbit, max_message_size, {}), "
        "persistent_term:put(max_message_size, {})."
    )
    rabbitmq.run_rabbitmqctl("eval", set_limit_expression.format(200_000, 200_000))
    try:
        gate = environment.start_gate()
        wait_until(lambda: gate.get_metric("dead_letters_total", reason="too_large") == 1)
        wait_until(lambda: gate.get_metric("messages_total", outcome="forwarded") >= 99)
        assert gate.stop() == 0
    finally:
        rabbitmq.run_rabbitmqctl("eval", set_limit_expression.format(2**24, 2**24))
    assert set(get_order_ids(environment.drain_queue("billing"))) == set(range(100)) - {50}
    environment.wait_for_depth("orders.dead", 1)
    with RawAmqpClient(environment.url) as client:
        assert (
            decode_stored_message(Message(b"", *client.get_message("orders.dead")))[0].body
            == oversized_body
        )


@pytest.mark.skipif(VERSION < "4", reason="only RabbitMQ 4 closes the connection")
def test_poison_message_that_closes_the_connection_is_isolated(environment):
    environment.bind_queue(x_queue_type="stream")
    gate = environment.start_gate()
    environment.publish_message(make_order(1), headers={"x-price": Decimal("0.01")})
    environment.publish_message(make_order(2))
    [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
    assert (body, properties.headers["x-gate-reason"]) == (make_order(1), "unroutable")
    wait_until(lambda: gate.get_metric("messages_total", outcome="forwarded") >= 1)
    assert gate.stop() == 0
    assert (
        environment.get_queue_depth("orders.inbound"),
        environment.get_queue_depth("orders.dead"),
    ) == (0, 0)


def test_invalid_request_gets_an_error_reply_through_direct_reply_to(environment):
    environment.bind_queue()
    environment.start_gate(routes=[make_route(error_reply=True)])
    replies = []
    environment.channel.basic_consume(
        "amq.rabbitmq.reply-to", lambda *delivery: replies.append(delivery), auto_ack=True
    )
    environment.publish_message(
        make_order(1), reply_to="amq.rabbitmq.reply-to", correlation_id="c1"
    )
    [(_, request, _)] = environment.consume_messages("billing", 1)
    environment.publish_message(
        b"done", "", request.reply_to, correlation_id=request.correlation_id
    )
    environment.publish_message(
        make_invalid_order(2), reply_to="amq.rabbitmq.reply-to", correlation_id="c2"
    )
    wait_until(lambda: environment.channel.connection.process_data_events() or len(replies) == 2)

    assert [properties.correlation_id for _, _, properties, _ in replies] == ["c1", "c2"]
    _, _, properties, body = replies[1]
    assert properties.type == "amqp-gate.error"
    assert (
        json.loads(body)["reason"] == "schema_violation" and "amount" in json.loads(body)["error"]
    )
    assert environment.consume_messages("orders.dead", 1)[0][1].headers["x-gate-replied"] == "true"


def test_error_replies_are_opt_in_and_a_forbidden_reply_does_not_pause_the_route(environment):
    environment.channel.queue_declare("replies", durable=True)
    default_gate = environment.start_gate()
    environment.publish_message(make_invalid_order(1), reply_to="replies")
    environment.wait_for_depth("orders.dead", 1)
    default_gate.stop()
    url = environment.create_user("gate", write="^(orders|amqp-gate)")
    gate = environment.start_gate(broker={"url": url}, routes=[make_route(error_reply=True)])
    environment.publish_message(make_invalid_order(2), reply_to="replies")
    wait_until(lambda: gate.read_logs("error reply failed"))
    assert (environment.get_queue_depth("replies"), environment.get_queue_depth("orders.dead")) == (
        0,
        2,
    )
    assert not gate.read_logs("route paused")
