"""Mandatory publishing with confirms, without decoding or re-encoding the messages."""

from collections.abc import Callable
from functools import lru_cache
from typing import Self

from proxy.amqp import methods
from proxy.amqp.frames import Message, append_message_frames, encode_basic_publish
from proxy.broker.channel import BrokerChannel
from proxy.broker.confirm_tracker import ConfirmTracker, OutgoingMessage, PublishFailure
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError, PauseCause, PublishError

CONFIRM_TIMEOUT = 30.0
"""The maximum wait for a confirm, in seconds, while the connection is not blocked."""

_encode_cached_publish = lru_cache(4096)(encode_basic_publish)


class ConfirmingPublisher[M: OutgoingMessage]:
    """A channel in confirm mode.

    The owner bounds the unconfirmed messages, and stops publishing while the connection is blocked.
    """

    def __init__(self, connection: BrokerConnection, channel: BrokerChannel) -> None:
        self.connection = connection
        self.channel = channel
        self.confirm_tracker: ConfirmTracker[M] = ConfirmTracker()
        self.on_confirms: Callable[[list[M], list[tuple[M, PublishFailure]]], None]
        """Called with the result of `ConfirmTracker.record_confirm`."""
        self.on_confirms = lambda *_: None
        self._buffered_messages: list[M] = []
        self.enqueue_message = self._buffered_messages.append
        """Buffer a message until `flush_messages`. Its properties must fit in a frame."""
        channel.on_confirm = self._on_confirm
        channel.on_messages = self._on_returns

    @classmethod
    async def open_on_connection(cls, connection: BrokerConnection) -> Self:
        """Open a channel on `connection` and enable confirms. Raises BrokerError."""
        channel = await connection.open_channel()
        await channel.call_method(methods.CONFIRM_SELECT)
        return cls(connection, channel)

    def flush_messages(self) -> None:
        """Publish the buffered messages with one write."""
        if not (messages := self._buffered_messages):
            return
        self.confirm_tracker.record_publishes(messages)
        chunks: list[bytes] = []
        channel_number, frame_max = self.channel.number, self.connection.frame_max
        for message in messages:
            method = _encode_cached_publish(message.exchange, message.routing_key)
            append_message_frames(
                chunks, channel_number, method, message.properties, message.body, frame_max
            )
        messages.clear()
        self.channel.write_frames(b"".join(chunks))

    def _on_confirm(self, sequence_number: int, multiple: bool, is_ack: bool) -> None:
        self.on_confirms(*self.confirm_tracker.record_confirm(sequence_number, multiple, is_ack))

    def _on_returns(self, messages: list[Message]) -> None:
        for message in messages:
            self.confirm_tracker.record_return(message)


def create_publish_error(message: OutgoingMessage, failure: PublishFailure) -> PublishError:
    """Create the error for a message that the broker returned or nacked."""
    return PublishError(message.exchange.decode(), failure)


def create_confirm_timeout_error() -> BrokerError:
    """Create the error for a publish that was not confirmed within CONFIRM_TIMEOUT."""
    return BrokerError(
        PauseCause.UNCONFIRMED, f"the broker confirmed nothing in {CONFIRM_TIMEOUT:g} s"
    )


async def dry_run_publish(connection: BrokerConnection, message: OutgoingMessage) -> None:
    """Publish `message` in a transaction and roll it back, so that no queue receives it.

    Raises BrokerError if the broker refuses the publish.
    """
    channel = await connection.open_channel()
    try:
        await channel.call_method(methods.TX_SELECT)
        chunks: list[bytes] = []
        method = encode_basic_publish(message.exchange, message.routing_key, mandatory=False)
        append_message_frames(
            chunks, channel.number, method, message.properties, message.body, connection.frame_max
        )
        channel.write_frames(b"".join(chunks))
        await channel.call_method(methods.TX_ROLLBACK)
    finally:
        channel.close_nowait()
