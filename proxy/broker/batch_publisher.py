"""Publishes a batch of messages and waits for their confirms.

Invariants:
- Every item is confirmed, skipped by its encoder, or reported as failed.
- The confirm timeout is suspended during a resource alarm, because the broker processes what was
  already written once the alarm ends.
- A poison message closes the channel, which leaves the other unconfirmed messages in doubt. They
  are published again one at a time, so they can be duplicated but not lost.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import groupby
from typing import Self

from proxy.amqp.properties import EMPTY_PROPERTIES
from proxy.broker.confirm_tracker import OutgoingMessage, PublishFailure
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError, create_alarm_error
from proxy.broker.message_parts import split_message
from proxy.broker.publisher import (
    CONFIRM_TIMEOUT,
    ConfirmingPublisher,
    create_confirm_timeout_error,
    create_publish_error,
    dry_run_publish,
)
from proxy.broker.user_id_policy import UserIdPolicy
from proxy.common.waiting import wait_for_event

type MessageEncoder[T] = Callable[[T, bool], Awaitable[OutgoingMessage | None]]
"""Given an item and whether to compress it, returns its message, or None to skip the item."""

_LARGE_BODY_SIZE = 1 << 20
_MIN_PART_SIZE = 1024


class _IndexedMessage(OutgoingMessage, kw_only=True, gc=False):
    index: int
    """The position of its item in the batch."""


class BatchPublisher:
    """Publishes one batch at a time on a channel that it reopens as needed.

    The connection must have no consumers: a resource alarm would block their acks too.
    """

    connection: BrokerConnection
    """The connection of the most recent channel."""
    user_id_policy: UserIdPolicy
    """The policy for the most recent channel."""

    def __init__(
        self,
        get_connection: Callable[[], Awaitable[BrokerConnection]],
        *,
        on_alarm: Callable[[], object] | None = None,
        abort_on_timeout: bool = True,
    ) -> None:
        """Create a publisher that awaits `get_connection` whenever it needs a new channel.

        `on_alarm` is called when a wait for confirms finds the connection blocked. A confirm
        timeout aborts the connection if `abort_on_timeout` is true, and otherwise closes only the
        channel.
        """
        self.extra_part_count = 0
        """How many more messages than items were enqueued, because items were split."""
        self._get_connection = get_connection
        self._on_alarm = on_alarm
        self._abort_on_timeout = abort_on_timeout
        self._publisher: ConfirmingPublisher[_IndexedMessage] | None = None

    @classmethod
    def for_connection(
        cls,
        connection: BrokerConnection,
        *,
        on_alarm: Callable[[], object] | None = None,
        abort_on_timeout: bool = True,
    ) -> Self:
        """Create a publisher that uses only `connection`, and never reconnects."""

        async def get_connection() -> BrokerConnection:
            return connection

        publisher = cls(get_connection, on_alarm=on_alarm, abort_on_timeout=abort_on_timeout)
        publisher.connection, publisher.user_id_policy = connection, UserIdPolicy(connection)
        return publisher

    async def check_publish(self, exchange: bytes, routing_key: bytes) -> BrokerError | None:
        """Return the error that a publish to `exchange` would cause, or None. Enqueues nothing."""
        connection = await self._get_connection()
        probe = OutgoingMessage(exchange, routing_key, EMPTY_PROPERTIES, b"")
        # The broker may process a connection's first publish before it blocks the connection.
        for _ in range(2):
            if connection.is_blocked:
                break
            dry_run = asyncio.create_task(dry_run_publish(connection, probe))
            with connection.watch_blocked_state(dry_run.cancel):
                await asyncio.wait([dry_run])
            if dry_run.cancelled():
                return connection.close_error or create_alarm_error()
            try:
                dry_run.result()
            except BrokerError as error:
                return error
        return create_alarm_error() if connection.is_blocked else None

    async def publish_batch[M: OutgoingMessage](
        self, messages: Iterable[M]
    ) -> list[tuple[M, BrokerError]]:
        """Publish `messages` in order, and return those that failed, each with its error."""

        async def get_message(message: M, _compressed: bool) -> OutgoingMessage:
            return message

        return await self._publish_all(list(messages), get_message, None, can_reencode=False)

    async def publish_items[T](
        self,
        items: Iterable[T],
        encode: MessageEncoder[T],
        on_confirmed: Callable[[T], object] | None = None,
    ) -> list[tuple[T, BrokerError]]:
        """Publish a message for each item, in order, and return the failed items and their errors.

        `encode` runs before every attempt, and may use `connection` and `user_id_policy`. A
        suspected poison message is retried alone, then compressed, and then in parts if it is too
        large: if its error still has `may_be_poison_message`, the broker refused every form.
        `on_confirmed` is called for each item as its confirm arrives.
        """
        return await self._publish_all(list(items), encode, on_confirmed, can_reencode=True)

    def close_channel(self) -> None:
        """Close the current channel, if any, without waiting. A later batch opens a new one."""
        if self._publisher:
            self._publisher.channel.close_nowait()

    async def _publish_all[T](
        self,
        items: list[T],
        encode: MessageEncoder[T],
        on_confirmed: Callable[[T], object] | None,
        *,
        can_reencode: bool,
    ) -> list[tuple[T, BrokerError]]:
        errors: dict[int, BrokerError] = {}
        unfinished = set(range(len(items)))

        def record_result(index: int, error: BrokerError | None) -> None:
            if error:
                errors[index] = error
                return
            unfinished.discard(index)
            if on_confirmed:
                on_confirmed(items[index])

        async def encode_items(indexes: Iterable[int], compressed: bool) -> list[_IndexedMessage]:
            await self._ensure_channel()
            messages = []
            for index in indexes:
                errors.pop(index, None)
                if message := await encode(items[index], compressed):
                    content = (
                        message.exchange,
                        message.routing_key,
                        message.properties,
                        message.body,
                    )
                    messages.append(_IndexedMessage(*content, index=index))
                else:
                    unfinished.discard(index)
            return messages

        async def split_if_too_large(message: _IndexedMessage) -> None:
            if errors[message.index].is_size_limit_exceeded:
                await self._ensure_channel()
                self.extra_part_count += await publish_in_parts(self.connection, message) - 1
                del errors[message.index]
                record_result(message.index, None)

        try:
            groups = (
                _split_at_large_messages(await encode_items(range(len(items)), False))
                if items
                else []
            )
            for group in groups:
                await self._publish_group(group, record_result)
                retry_forms = (False, True) if can_reencode else (False,) if len(group) > 1 else ()
                for index in (message.index for message in group):
                    for compressed in retry_forms:
                        if index in errors and errors[index].may_be_poison_message:
                            retry = await encode_items([index], compressed)
                            await self._publish_group(retry, record_result)
                            if compressed and index in errors:
                                await split_if_too_large(retry[0])
        except BrokerError as error:
            # These items were not tried in every form, so none may be reported as poison.
            batch_error = (
                BrokerError(error.cause, str(error)) if error.may_be_poison_message else error
            )
            for index in unfinished:
                if index not in errors or errors[index].may_be_poison_message:
                    errors[index] = batch_error
        return [(items[index], errors[index]) for index in sorted(errors)]

    async def _ensure_channel(self) -> ConfirmingPublisher[_IndexedMessage]:
        if self._publisher is None or self._publisher.channel.close_error:
            self.connection = await self._get_connection()
            self.user_id_policy = UserIdPolicy(self.connection)
            self._publisher = await ConfirmingPublisher.open_on_connection(self.connection)
        return self._publisher

    async def _publish_group(
        self,
        messages: list[_IndexedMessage],
        record_result: Callable[[int, BrokerError | None], None],
    ) -> None:
        """Publish `messages` with one write, and call `record_result` for each of them.

        Raises BrokerError if no channel can be opened, or if the connection closes for a reason
        that no message can have caused.
        """
        if not messages:
            return
        publisher, wakeup_event = await self._ensure_channel(), asyncio.Event()

        def handle_confirms(
            confirmed: list[_IndexedMessage], failed: list[tuple[_IndexedMessage, PublishFailure]]
        ) -> None:
            for message in confirmed:
                record_result(message.index, None)
            for message, failure in failed:
                record_result(message.index, create_publish_error(message, failure))
            wakeup_event.set()

        publisher.on_confirms = handle_confirms
        publisher.channel.on_error = lambda _: wakeup_event.set()
        for message in messages:
            publisher.enqueue_message(message)
        publisher.flush_messages()
        try:
            error = await self._wait_for_confirms(publisher, wakeup_event)
        except asyncio.CancelledError:
            # A late confirm would be attributed to the next batch.
            self.close_channel()
            raise
        finally:
            # An idle channel must not keep the batch in memory.
            publisher.on_confirms = _ignore_confirms
        if error:
            for message in publisher.confirm_tracker.unconfirmed.values():
                record_result(message.index, error)
            if error.is_connection_error and not error.may_be_poison_message:
                raise error

    async def _wait_for_confirms(
        self, publisher: ConfirmingPublisher[_IndexedMessage], wakeup_event: asyncio.Event
    ) -> BrokerError | None:
        """Wait until nothing is unconfirmed, or return the error that closed the channel."""
        connection, channel = publisher.connection, publisher.channel
        with connection.watch_blocked_state(wakeup_event.set):
            while publisher.confirm_tracker.unconfirmed:
                if channel.close_error:
                    return channel.close_error
                if connection.is_blocked and self._on_alarm:
                    self._on_alarm()
                wakeup_event.clear()
                timeout = None if connection.is_blocked else CONFIRM_TIMEOUT
                if not await wait_for_event(wakeup_event, timeout):
                    error = create_confirm_timeout_error()
                    if self._abort_on_timeout:
                        connection.abort(error)
                    channel.close_nowait()
                    return error
        return None


def _ignore_confirms(*_: object) -> None:
    pass


def _split_at_large_messages(messages: list[_IndexedMessage]) -> list[list[_IndexedMessage]]:
    """Split `messages` into consecutive groups, with each large message in a group of its own.

    A body above the broker's size limit closes the channel, which would duplicate its neighbours.
    """

    def get_group_key(message: _IndexedMessage) -> int | None:
        return message.index if len(message.body) > _LARGE_BODY_SIZE else None

    return [list(group) for _, group in groupby(messages, get_group_key)]


async def publish_single_message(connection: BrokerConnection, message: OutgoingMessage) -> None:
    """Publish `message` on a channel of its own, so that no other message can cause its error.

    Raises PublishError if the broker returns or nacks it, and BrokerError for any other failure.
    """
    publisher = BatchPublisher.for_connection(connection, abort_on_timeout=False)
    try:
        for _, error in await publisher.publish_batch([message]):
            raise error
    finally:
        publisher.close_channel()


async def publish_in_parts(connection: BrokerConnection, message: OutgoingMessage) -> int:
    """Publish an oversized dead letter as parts, and return their number.

    AMQP does not expose `max_message_size`, so the number doubles until the broker accepts the
    first part, which is the largest. Raises like `publish_single_message`.
    """
    part_count = 2
    while True:
        first_part, *other_parts = split_message(message, part_count)
        try:
            await publish_single_message(connection, first_part)
            break
        except BrokerError as error:
            if not error.is_size_limit_exceeded or len(first_part.body) <= _MIN_PART_SIZE:
                raise
            part_count *= 2
    for part in other_parts:
        await publish_single_message(connection, part)
    return part_count
