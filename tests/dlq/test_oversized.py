"""Dead letters that exceed `max_message_size` together with their headers."""

import gzip
import random

import pika
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.message_parts import PartAssembler, split_message
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.dlq.helpers import DEFAULT_QUORUM
from tests.environment import DEAD_LETTER, ORDER_SCHEMA, get_order_ids, make_order, make_route

MAX_MESSAGE_SIZE = 400_000
GENERATOR = random.Random(1)
# Incompressible, and with no room in the header frame for any x-gate header.
HEADERS = {"signature": GENERATOR.randbytes(130_990)}
PROPERTIES = {
    "headers": HEADERS,
    "content_encoding": "gzip",
    "message_id": "big",
    "type": "order.new",
}
BODY = gzip.compress(make_order(1, note=GENERATOR.randbytes(340_000).hex()))


@pytest.fixture(scope="module")
def _lower_max_message_size(rabbitmq):
    expression = (
        "application:set_env(rabbit, max_message_size, {0}), "
        "persistent_term:put(max_message_size, {0})."
    )
    rabbitmq.run_rabbitmqctl("eval", expression.format(MAX_MESSAGE_SIZE))
    yield
    rabbitmq.run_rabbitmqctl("eval", expression.format(2**24))


def dead_letter_with_route(environment, route):
    gate = environment.start_gate(routes=[route])
    environment.publish_message(BODY, **PROPERTIES)
    environment.publish_message(make_order(2))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
    return gate


def dead_letter_with_copy(environment):
    return dead_letter_with_route(environment, make_route(queue_type="classic"))


def dead_letter_with_reject(environment):
    return dead_letter_with_route(environment, make_route())


def dead_letter_with_guard(environment):
    address = f"127.0.0.1:{find_free_port()}"
    guard = {"name": "out", "exchange": "orders", "dead_letter": DEAD_LETTER}
    gate = environment.start_gate(edge={"listen": address, "guards": [guard]})
    url = f"amqp://guest:guest@{address}/{environment.vhost}"
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        properties = pika.BasicProperties(**PROPERTIES)
        connection.channel().basic_publish("orders", "order.eu", BODY, properties)
        wait_until(lambda: gate.get_metric("dead_letters_total") == 1)
    return gate


@pytest.mark.usefixtures("_lower_max_message_size")
@pytest.mark.parametrize(
    "create_dead_letter", [dead_letter_with_copy, dead_letter_with_reject, dead_letter_with_guard]
)
def test_oversized_dead_letter_is_rotated_exported_and_replayed_whole(
    environment, dlq, create_dead_letter
):
    dlq.declare_topology(DEFAULT_QUORUM)  # Its delivery limit makes every scan rotate.
    gate = create_dead_letter(environment)
    assert gate.stop() == 0
    wait_until(lambda: environment.get_queue_depth("orders.dead"))
    dlq.settings_file = gate.settings_file
    [summary] = dlq.run_json("list")
    assert (summary["message_id"], summary["reason"]) == ("big", "unknown_type")
    export_file = environment.directory / "export.jsonl"
    dlq.run_command("export", "-o", export_file)
    environment.wait_for_depth("orders.dead", 2)

    environment.write_schema("order.new", ORDER_SCHEMA)
    dlq.run_command("replay", "--yes")
    dlq.run_command("replay", "--yes", "--from", export_file)
    for method, properties, body in environment.consume_messages("billing", 2):
        assert (method.routing_key, properties.headers, body) == ("order.eu", HEADERS, BODY)
    assert environment.get_queue_depth("orders.dead") == 0


def test_part_of_an_incomplete_dead_letter_is_listed_and_not_replayed(environment, dlq):
    dlq.declare_topology(DEFAULT_QUORUM)
    headers = {"x-gate-reason": "too_large", "x-gate-packed": "2", "x-gate-part": "0" * 32 + ":0:2"}
    dlq.publish_dead_letters([b"x\x01"], headers)
    assert len(dlq.run_json("list")) == 1
    assert "malformed" in dlq.run_command("replay", "--yes", exit_code=1).stdout
    assert environment.get_queue_depth("orders.dead") == 1


@given(st.lists(st.tuples(st.binary(max_size=9), st.integers(2, 4)), max_size=5), st.randoms())
def test_shuffled_and_duplicated_parts_are_joined_exactly_once(specifications, generator):
    properties = Properties().add_header(b"x-gate-packed", b"2").encode()
    parts = [
        part
        for body, part_count in specifications
        for part in split_message(OutgoingMessage(b"", b"", properties, body), part_count)
    ]
    generator.shuffle(parts)
    assembler, messages = PartAssembler(), []
    for tag, part in enumerate(parts):
        messages += assembler.join_parts([Message(b"", b"", part.properties, part.body, tag)])
    assert sorted((message.properties, message.body) for message in messages) == sorted(
        (properties, body) for body, _ in specifications
    )
    tags = assembler.expand_tags([message.delivery_tag for message in messages])
    assert sorted(tags) == list(range(len(parts)))
    assert assembler.take_unjoined_parts() == []
