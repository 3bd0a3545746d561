"""BatchPublisher, UserIdPolicy and ErrorReplySender against a real broker."""

import asyncio

import pytest

from proxy.amqp.frames import Message
from proxy.amqp.properties import EMPTY_PROPERTIES
from proxy.broker import batch_publisher
from proxy.broker.batch_publisher import BatchPublisher, publish_single_message
from proxy.broker.confirm_tracker import OutgoingMessage, PublishFailure
from proxy.broker.connection import ConnectionFactory
from proxy.broker.error_reply_sender import MAX_REPLY_CHANNELS, ErrorReplySender
from proxy.broker.errors import BrokerError, PauseCause, PublishError
from proxy.broker.user_id_policy import UserIdPolicy
from proxy.config.broker import BrokerSettings
from testkit.raw_amqp_client import encode_properties

# The broker closes the channel with 406 if `expiration` is not a number.
POISON_PROPERTIES = encode_properties(expiration=b"never")


def make_message(body, properties=EMPTY_PROPERTIES, queue=b"target"):
    return OutgoingMessage(b"", queue, properties, body)


def drain_bodies(environment):
    return [body for _, _, body in environment.drain_queue("target")]


async def open_connection(url):
    return await ConnectionFactory(BrokerSettings.parse_fields(url=url)).open_connection("test")


@pytest.fixture
async def connection(environment):
    environment.channel.queue_declare("target", durable=True)
    opened_connection = await open_connection(environment.url)
    yield opened_connection
    await opened_connection.close()


async def test_batch_reports_only_poison_and_returned_messages(environment, connection):
    poison, unroutable = make_message(b"2", POISON_PROPERTIES), make_message(b"3", queue=b"absent")
    failures = await BatchPublisher.for_connection(connection).publish_batch(
        [make_message(b"1"), poison, unroutable, make_message(b"4")]
    )
    assert [message for message, _ in failures] == [poison, unroutable]
    assert failures[0][1].may_be_poison_message and not failures[0][1].is_connection_error
    assert failures[1][1].failure is PublishFailure.RETURNED
    assert set(drain_bodies(environment)) == {b"1", b"4"}


async def test_only_poison_items_are_compressed(environment, connection):
    async def encode_item(name, compressed):
        if name == b"skipped":
            return None
        is_poison = name == b"refused" or (name == b"compressible" and not compressed)
        properties = POISON_PROPERTIES if is_poison else EMPTY_PROPERTIES
        return make_message(name + b".z" * compressed, properties)

    confirmed = []
    [(failed_item, error)] = await BatchPublisher.for_connection(connection).publish_items(
        [b"compressible", b"skipped", b"refused", b"valid"], encode_item, confirmed.append
    )
    assert failed_item == b"refused" and error.may_be_poison_message
    assert confirmed == [b"compressible", b"valid"]
    assert drain_bodies(environment) == [b"compressible.z", b"valid"]


async def test_closed_connection_fails_batch_without_marking_poison(connection):
    connection.abort(BrokerError.from_close(541, "INTERNAL_ERROR"))
    failures = await BatchPublisher.for_connection(connection).publish_batch(
        [make_message(b"1"), make_message(b"2")]
    )
    assert [(str(error), error.may_be_poison_message) for _, error in failures] == [
        ("INTERNAL_ERROR", False)
    ] * 2


@pytest.mark.parametrize("abort_on_timeout", [True, False])
async def test_confirm_timeout_closes_connection_only_if_requested(
    connection, monkeypatch, abort_on_timeout
):
    publisher = BatchPublisher.for_connection(connection, abort_on_timeout=abort_on_timeout)
    assert await publisher.publish_batch([make_message(b"1")]) == []
    monkeypatch.setattr(batch_publisher, "CONFIRM_TIMEOUT", 0.05)
    connection.set_reading(False)
    [(_, error)] = await publisher.publish_batch([make_message(b"2")])
    assert error.cause is PauseCause.UNCONFIRMED
    assert (connection.close_error is error) == abort_on_timeout


async def test_single_message_to_full_queue_raises_nack_error(environment, connection):
    arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
    environment.channel.queue_declare("full", durable=True, arguments=arguments)
    with pytest.raises(PublishError) as caught:
        await publish_single_message(connection, make_message(b"1", queue=b"full"))
    assert (caught.value.failure, caught.value.cause) == (PublishFailure.NACKED, PauseCause.FULL)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [("impersonator", ("alice", None)), ("", (None, {"x-gate-user-id": "alice"}))],
)
async def test_foreign_user_id_is_kept_only_for_impersonator(environment, tags, expected):
    environment.channel.queue_declare("target", durable=True)
    connection = await open_connection(environment.create_user("gate", tags))
    original = Message(b"", b"target", encode_properties(user_id=b"alice"), b"1")
    message = await UserIdPolicy(connection).apply_policy(original, b"", b"target")
    await publish_single_message(connection, make_message(message.body, message.properties))
    await connection.close()
    [(_, properties, _)] = environment.drain_queue("target")
    assert (properties.user_id, properties.headers) == expected


async def test_error_replies_reuse_bounded_channels_and_survive_refusal(
    environment, connection, monkeypatch
):
    open_channel, opened_channels = connection.open_channel, []

    async def record_opened_channel():
        opened_channels.append(channel := await open_channel())
        return channel

    monkeypatch.setattr(connection, "open_channel", record_opened_channel)
    sender, bodies = ErrorReplySender("test"), [b"%03d" % number for number in range(200)]
    sender.send_reply(connection, make_message(b"refused", POISON_PROPERTIES))
    for body in bodies:
        sender.send_reply(connection, make_message(body))
    await asyncio.sleep(0)
    assert sender.pending_count == 201
    await sender.wait_until_idle(30)
    assert sender.pending_count == 0
    assert len(opened_channels) <= MAX_REPLY_CHANNELS + 1  # The refusal closed one.
    assert sorted(drain_bodies(environment)) == bodies
