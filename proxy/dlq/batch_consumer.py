"""Consumes an exact number of messages from a queue, and requeues the unacknowledged ones.

Each request has its own consumer, which is cancelled before any ack is sent. The broker therefore
delivers no more than the requested count, and the maximum prefetch count does not limit the total
number of unacknowledged messages.

A request that leaves messages unacknowledged also keeps its own channel. Closing those channels in
sequence preserves the queue order; a nack, or closing a channel with several consumers, does not.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from proxy.amqp import frames, methods
from proxy.amqp.frames import Message
from proxy.broker.channel import BrokerChannel
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError, PauseCause
from proxy.broker.message_parts import PartAssembler
from proxy.broker.topology_client import TopologyClient
from proxy.common.waiting import Deadline, wait_for_event

MAX_PREFETCH = 65535
BATCH_BYTES = 8 << 20
_IDLE_CHECK_INTERVAL = 1.0
_EMPTY_QUEUE_CHECK_DELAY = 3.0
_REQUEUE_TIMEOUT = 3.0
_BROKER_TIMEOUT = 30.0


@dataclass
class _BatchChannel:
    channel: BrokerChannel
    tag_offset: int
    """Added to the channel's delivery tags, to make them unique across the channels of a scan."""
    unacked_count: int = 0


class BatchConsumer:
    """A consumer with explicit demand. Its methods raise BrokerError."""

    def __init__(self, connection: BrokerConnection, topology: TopologyClient, queue: str) -> None:
        self.max_message_bytes = 1
        """The size of the largest message received for the current request."""
        self.part_assembler = PartAssembler()
        """Acknowledging a message that it joined acknowledges all the parts."""
        self.on_deliveries: Callable[[list[Message]], None] = lambda _: None
        """Receives messages as they arrive, before `receive_batch` returns them."""
        self._connection, self._topology, self._queue = connection, topology, queue
        self._channels: list[_BatchChannel] = []
        self._consumer_tag = ""
        self._remaining_count = self._last_tag = self._buffered_bytes = 0
        self._buffer: list[Message] = []
        self._pending_ack_tags: list[int] = []
        self._wakeup_event = asyncio.Event()
        self._error: BrokerError | None = None

    @property
    def is_consuming(self) -> bool:
        """Whether `receive_batch` has more messages to return for the current request."""
        return bool(self._consumer_tag)

    async def request_messages(self, count: int) -> None:
        """Start a consumer that receives at most `count` messages."""
        if not self._channels or self._channels[-1].unacked_count:
            channel = await self._connection.open_channel()
            channel.on_messages, channel.on_error = self._on_messages, self._on_error
            self._channels.append(_BatchChannel(channel, self._last_tag))
            # A commit passes many acks to the queue as one command. Without a transaction,
            # closing the channel drops all but 32 of the individual acks in flight.
            await channel.call_method(methods.TX_SELECT)
        self._remaining_count, self.max_message_bytes = count, 1
        self._consumer_tag = f"amqp-gate dlq {self._last_tag}"
        channel = self._channels[-1].channel
        await channel.call_method(methods.encode_basic_qos(count))
        await channel.call_method(methods.encode_basic_consume(self._queue, self._consumer_tag))

    async def receive_batch(self) -> list[Message]:
        """Return the next requested messages, up to about BATCH_BYTES.

        The result is empty if the queue has no more messages.
        """
        self._connection.set_reading(True)
        last_activity = time.monotonic()
        while self._remaining_count > 0 and self._buffered_bytes < BATCH_BYTES:
            if self._error:
                raise self._error
            previous_bytes_read = self._connection.bytes_read
            self._wakeup_event.clear()
            await wait_for_event(self._wakeup_event, _IDLE_CHECK_INTERVAL)
            idle_seconds = time.monotonic() - last_activity
            # Heartbeat frames do not count as activity.
            if self._connection.bytes_read > previous_bytes_read + 2 * frames.FRAME_OVERHEAD:
                last_activity = time.monotonic()
            elif idle_seconds > _BROKER_TIMEOUT:
                raise BrokerError(
                    PauseCause.UNREACHABLE,
                    f"queue {self._queue!r} delivered no message for {_BROKER_TIMEOUT:g} seconds",
                )
            elif idle_seconds > _EMPTY_QUEUE_CHECK_DELAY and not await self._get_depth():
                self._remaining_count = 0  # The rest expired or went to another consumer.
        if self._remaining_count <= 0:
            self._connection.set_reading(True)
            channel = self._channels[-1].channel
            await channel.call_method(methods.encode_basic_cancel(self._consumer_tag))
            self._consumer_tag = ""
        batch, self._buffer, self._buffered_bytes = self._buffer, [], 0
        return batch

    def ack_messages(self, tags: list[int]) -> None:
        """Acknowledge `tags` once the consumer is cancelled. Raise if a channel has failed."""
        self._pending_ack_tags += self.part_assembler.expand_tags(tags)
        if not self._consumer_tag:
            self._flush_acks()
        if self._error:
            raise self._error

    async def close(self) -> None:
        """Requeue the unacknowledged messages, and wait until the next scan can receive them."""
        for batch_channel in self._channels:
            batch_channel.channel.on_messages = lambda _: None
        self._connection.set_reading(True)
        self._flush_acks()
        for batch_channel in self._channels:
            channel = batch_channel.channel
            will_requeue = batch_channel.unacked_count and not channel.close_error
            depth = await self._get_depth() if will_requeue else None
            if await channel.close(_BROKER_TIMEOUT) and depth is not None:
                # The broker sends no notification of a requeue, so the depth is polled.
                deadline = Deadline(_REQUEUE_TIMEOUT)
                while await self._get_depth() <= depth and not deadline.is_expired:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)

    async def _get_depth(self) -> int:
        return await self._topology.get_queue_depth(self._queue)

    def _flush_acks(self) -> None:
        pending_tags, self._pending_ack_tags = sorted(self._pending_ack_tags), []
        offsets = [batch_channel.tag_offset for batch_channel in self._channels]
        for index, group in groupby(pending_tags, lambda tag: bisect_left(offsets, tag) - 1):
            batch_channel = self._channels[index]
            channel = batch_channel.channel
            tags = [tag - batch_channel.tag_offset for tag in group]
            batch_channel.unacked_count -= len(tags)
            if batch_channel.unacked_count or self._consumer_tag:
                channel.write_frames(
                    b"".join([frames.encode_ack(channel.number, tag) for tag in tags])
                )
            else:
                channel.write_frames(frames.encode_ack(channel.number, tags[-1], multiple=True))
            channel.commit_nowait()

    def _on_messages(self, messages: list[Message]) -> None:
        batch_channel = self._channels[-1]
        for message in messages:
            message.delivery_tag = self._last_tag = message.delivery_tag + batch_channel.tag_offset
        sizes = [len(message.body) + len(message.properties) for message in messages]
        self._buffer += messages
        self._buffered_bytes += sum(sizes)
        self.max_message_bytes = max(self.max_message_bytes, *sizes)
        batch_channel.unacked_count += len(messages)
        self._remaining_count -= len(messages)
        if self._remaining_count > 0 and self._buffered_bytes >= BATCH_BYTES:
            self._connection.set_reading(False)
        self._wakeup_event.set()
        self.on_deliveries(messages)

    def _on_error(self, error: BrokerError) -> None:
        self._error = error
        self._wakeup_event.set()
