"""One scan of a dead-letter queue: every message present at the start, once and in order.

AMQP cannot peek, so a message that is to remain in the queue is preserved in one of two ways:

- Hold: it stays unacknowledged until the scan ends. A quorum queue counts that as a delivery, and
  deletes a message that reaches the delivery limit.
- Rotate: it is republished to the tail of the queue, and acknowledged after the confirm. The copy
  has a delivery count of 0. The original order is restored only when the scan completes.

A read-only scan holds only if the queue is known to have no delivery limit: it is a classic queue,
or the management API shows that no policy sets one. A scan that removes messages rotates, because
it can outlast the consumer timeout.

A read-only rotation does not depend on the visitor, which therefore runs concurrently with it, at
most one batch behind.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from proxy.amqp import methods
from proxy.amqp.constants import ReplyCode
from proxy.amqp.frames import Message
from proxy.broker import topology_spec
from proxy.broker.batch_publisher import BatchPublisher
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection, ConnectionFactory
from proxy.broker.errors import BrokerError, PauseCause
from proxy.broker.topology_client import TopologyClient
from proxy.common.waiting import Deadline
from proxy.config.routes import DeadLetterSettings
from proxy.dlq import rotation_format
from proxy.dlq.batch_consumer import BATCH_BYTES, MAX_PREFETCH, BatchConsumer
from proxy.dlq.queue_traits import inspect_queue
from proxy.dlq.scan_progress import ScanProgress

type RemoveCallback = Callable[[list[int]], None]
"""Removes messages of the current batch from the queue, by delivery tag."""
type BatchVisitor = Callable[[list[Message], RemoveCallback], Awaitable[None]]

MAX_BATCH_SIZE = 1000
"""The maximum number of republished but unacknowledged messages, which a crash can duplicate."""
LOCK_TIMEOUT = 120.0
_LOCK_RETRY_INTERVAL = 0.2
_MAX_REQUEST_BYTES = 4 * BATCH_BYTES
_REQUEST_GROWTH_FACTOR = 8
_MESSAGE_OVERHEAD_BYTES = 512
_MAX_EXTENSION_COUNT = 3
_FULL_QUEUE_RETRY_COUNT = 10
_FULL_QUEUE_RETRY_INTERVAL = 0.1


class IncompleteScanError(Exception):
    """A request has ended without reading every dead letter."""


class ScanMode(Enum):
    """How a scan preserves the messages that it does not remove."""

    HOLD = auto()
    """Leave messages unacknowledged."""
    ROTATE = auto()
    """Republish every message. Falls back to HOLD if the queue is full and holding is safe."""


@dataclass
class ScanControl:
    """The callbacks and stop signals of one request."""

    on_notice: Callable[[str], None] = lambda _: None
    on_progress: Callable[[str, int, int], None] = lambda *_: None
    """Receives the queue name, the number of messages read and the initial queue depth."""
    stop_requested: asyncio.Event = field(default_factory=asyncio.Event)
    """Visit no more messages. A rotation still runs to completion, to restore the order."""
    abort_requested: bool = False
    """End after the current batch, even if that changes the queue order."""
    max_batch_size: int = MAX_BATCH_SIZE
    incomplete_scans: list[str] = field(default_factory=list)
    """For each scan that ended with unread messages, the cause."""

    def report_alarm(self) -> None:
        """Emit the notice that a resource alarm is blocking publishes."""
        self.on_notice("waiting for the broker's memory or disk alarm to end")


class QueueScan:
    """A single-use scan. A message is acknowledged only after it is removed or republished."""

    def __init__(
        self,
        connection_factory: ConnectionFactory,
        topology: TopologyClient,
        settings: DeadLetterSettings,
        control: ScanControl,
    ) -> None:
        self._connection_factory, self._topology = connection_factory, topology
        self._settings, self._queue, self._control = settings, settings.queue, control
        self._mode = ScanMode.HOLD
        self._progress = ScanProgress()
        self._rotation_exchange: str | None = None
        """An exchange that routes only to this queue. None if republishing is impossible."""
        self._is_classic = self._is_holding_safe = False
        self._must_complete = False
        """Whether stopping now would leave the messages already read behind the unread ones."""
        self._prepared_copies: dict[int, tuple[Message, OutgoingMessage]] = {}
        """By delivery tag, the deliveries of the current request and their default copies."""
        self._nacked_messages: list[Message] = []
        self._queue_full_error: BrokerError | None = None
        self._removes_messages = False
        self._visitor_task: asyncio.Task[None] | None = None
        self._visitor_error: Exception | None = None

    async def visit_messages(self, visit_batch: BatchVisitor, *, removes_messages: bool) -> None:
        """Call `visit_batch` for each batch. Raises BrokerError, or what `visit_batch` raised."""
        self._removes_messages = removes_messages
        connection = await self._connection_factory.open_connection("dlq")
        try:
            publish_connection = await self._connection_factory.open_connection("dlq copies")
            self._publisher = BatchPublisher.for_connection(
                publish_connection, on_alarm=self._control.report_alarm
            )
            try:
                await self._acquire_lock(connection)
                if depth := await self._topology.get_queue_depth(self._queue):
                    await self._select_mode()
                    self._consumer = BatchConsumer(connection, self._topology, self._queue)
                    self._consumer.on_deliveries = self._prepare_copies
                    try:
                        await self._read_batches(depth, visit_batch)
                        await self._process_unjoined_parts(visit_batch)
                        await self._retry_nacked_messages()
                        await self._wait_for_visitor()
                    finally:
                        await self._cancel_visitor()
                        await self._consumer.close()
            finally:
                await publish_connection.close()
        finally:
            await connection.close()
        if self._visitor_error:
            raise self._visitor_error

    async def _acquire_lock(self, connection: BrokerConnection) -> None:
        """Exclude concurrent scans, each of which would receive only some of the messages.

        The lock is an exclusive queue, which the broker deletes when `connection` closes.
        """
        declare = methods.encode_queue_declare(f"amqp-gate.{self._queue}.lock", {}, exclusive=True)
        deadline = Deadline(LOCK_TIMEOUT)
        control = self._control
        while self._connection_factory.settings.declare and not control.stop_requested.is_set():
            try:
                await (await connection.open_channel()).call_method(declare)
            except BrokerError as error:
                if connection.close_error:
                    raise
                if error.reply_code == ReplyCode.RESOURCE_LOCKED:
                    cause = f"another dlq command is reading {self._queue!r}"
                    if deadline.is_expired:
                        raise BrokerError(PauseCause.REFUSED, cause) from None
                    control.on_notice(f"waiting because {cause}")
                    await asyncio.sleep(_LOCK_RETRY_INTERVAL)
                    continue
            return

    async def _select_mode(self) -> None:
        self._is_classic, self._is_holding_safe = await inspect_queue(
            self._topology,
            self._connection_factory.settings,
            self._settings,
            self._control.on_notice,
        )
        if self._is_holding_safe and not self._removes_messages:
            return
        error = await self._resolve_rotation_exchange()
        if error is None:
            self._mode = ScanMode.ROTATE
        elif not self._is_holding_safe:
            raise BrokerError(
                error.cause,
                f"queue {self._queue!r} may have a delivery limit, so a scan must republish each "
                f"message to it, but publishing is not possible: {error}. A scan needs no "
                "publishing if broker.management_url shows that the queue has no delivery limit",
            )

    async def _resolve_rotation_exchange(self) -> BrokerError | None:
        """Set `_rotation_exchange`, or return the error that prevents publishing.

        The dead-letter exchange is unsuitable, because other queues may be bound to it.
        """
        routing_key, exchange = self._queue.encode(), ""
        error = await self._publisher.check_publish(b"", routing_key)
        if error and error.cause is PauseCause.FORBIDDEN:
            exchange = topology_spec.get_ingress_exchange_name(self._queue)
            try:
                await self._topology.ensure_entities(
                    topology_spec.build_ingress_topology(self._queue),
                    declare=self._connection_factory.settings.declare,
                )
            except BrokerError:
                return error
            error = await self._publisher.check_publish(exchange.encode(), routing_key)
        self._rotation_exchange = None if error else exchange
        return error

    async def _read_batches(self, depth: int, visit_batch: BatchVisitor) -> None:
        control, consumer, progress = self._control, self._consumer, self._progress
        progress.total_count = depth
        request_size, extension_count = 1, 0
        while progress.remaining_count > 0 and not control.abort_requested:
            if control.stop_requested.is_set() and not self._must_complete:
                break
            self._prepared_copies.clear()
            await consumer.request_messages(min(request_size, progress.remaining_count))
            start_time = time.monotonic()
            while consumer.is_consuming:
                if not (batch := await consumer.receive_batch()):
                    return
                progress.record_deliveries(batch)
                if messages := consumer.part_assembler.join_parts(batch):
                    await self._process_batch(messages, visit_batch)
                control.on_progress(self._queue, progress.read_count, progress.total_count)
            request_size = self._compute_request_size(request_size, time.monotonic() - start_time)
            if progress.is_reordered:
                unread_count = (
                    await self._topology.get_queue_depth(self._queue) - progress.copy_count
                )
                if progress.remaining_count > 0:
                    # Otherwise the scan would rotate its copies forever if originals expired.
                    unread_count = min(unread_count, progress.remaining_count)
                elif (
                    unread_count > 0
                    and (extension_count := extension_count + 1) > _MAX_EXTENSION_COUNT
                ):
                    control.incomplete_scans.append(
                        f"{unread_count:,} messages in {self._queue!r} were not read, because new "
                        "ones keep arriving; they may include older ones of lower priority"
                    )
                    return
                # A new message of higher priority may have been counted instead of an older one.
                progress.total_count = progress.read_count + unread_count

    async def _process_unjoined_parts(self, visit_batch: BatchVisitor) -> None:
        """Visit each part of an incomplete dead letter by itself, so that it can be discarded."""
        parts = self._consumer.part_assembler.take_unjoined_parts()
        if parts and (self._must_complete or not self._control.stop_requested.is_set()):
            await self._process_batch(parts, visit_batch)

    def _compute_request_size(self, previous_size: int, elapsed_seconds: float) -> int:
        """Grow the request geometrically, within the limits on message count and bytes."""
        control = self._control
        max_size = MAX_BATCH_SIZE if self._mode is ScanMode.ROTATE else MAX_PREFETCH
        if control.max_batch_size < MAX_BATCH_SIZE and not control.stop_requested.is_set():
            # Under a rate limit, a slow request shrinks the next, so that acks are not delayed.
            is_fast = elapsed_seconds < 1
            max_size = (
                control.max_batch_size if is_fast else previous_size // _REQUEST_GROWTH_FACTOR
            )
        max_size = min(max_size, _MAX_REQUEST_BYTES // self._consumer.max_message_bytes)
        return max(1, min(previous_size * _REQUEST_GROWTH_FACTOR, max_size))

    async def _process_batch(self, batch: list[Message], visit_batch: BatchVisitor) -> None:
        rotate_all = self._mode is ScanMode.ROTATE
        # A quorum queue places a requeued message behind those that were requeued earlier.
        self._must_complete = rotate_all or bool(batch[-1].redelivered and not self._is_classic)
        unread_messages = self._progress.exclude_copies(batch)
        removed_tags: set[int] = set()

        def remove_messages(tags: list[int]) -> None:
            removed_tags.update(tags)
            self._consumer.ack_messages(tags)

        async def run_visitor() -> None:
            try:
                await visit_batch(unread_messages, remove_messages)
            except Exception as error:
                # The batch must still be rotated, or the failure would raise its delivery counts.
                self._visitor_error = error
                self._control.stop_requested.set()

        await self._wait_for_visitor()
        if unread_messages and not self._control.stop_requested.is_set():
            self._visitor_task = asyncio.create_task(run_visitor())
            if self._removes_messages or not rotate_all:
                await self._wait_for_visitor()
        # Raises if the channel is lost: the originals are requeued, so copies would be duplicates.
        self._consumer.ack_messages([])
        if rotate_all:
            await self._rotate_messages(
                [message for message in batch if message.delivery_tag not in removed_tags]
            )

    async def _wait_for_visitor(self) -> None:
        if self._visitor_task:
            await self._visitor_task

    async def _cancel_visitor(self) -> None:
        if self._visitor_task and self._visitor_task.cancel():
            await asyncio.wait([self._visitor_task])

    async def _rotate_messages(self, messages: list[Message]) -> None:
        """Republish and acknowledge `messages`, and those that a full queue nacked earlier."""
        messages, self._nacked_messages = self._nacked_messages + messages, []
        previous_part_count = self._publisher.extra_part_count
        failures = await self._publisher.publish_items(messages, self._get_copy)
        self._progress.copy_count += self._publisher.extra_part_count - previous_part_count
        self._nacked_messages = [message for message, _ in failures]
        self._progress.copy_count += len(messages) - len(failures)
        failed_tags = {message.delivery_tag for message in self._nacked_messages}
        self._consumer.ack_messages(
            [
                message.delivery_tag
                for message in messages
                if message.delivery_tag not in failed_tags
            ]
        )
        for _, error in failures:
            if error.cause is not PauseCause.FULL:
                raise error
            self._queue_full_error = BrokerError(
                PauseCause.FULL, f"queue {self._queue!r} is full and nacked a republished message"
            )
        nacked_bytes = sum(
            len(message.body) + _MESSAGE_OVERHEAD_BYTES for message in self._nacked_messages
        )
        if self._queue_full_error and nacked_bytes > _MAX_REQUEST_BYTES:
            self._fall_back_to_holding(self._queue_full_error)

    async def _retry_nacked_messages(self) -> None:
        for _ in range(_FULL_QUEUE_RETRY_COUNT):
            if self._nacked_messages:
                await asyncio.sleep(_FULL_QUEUE_RETRY_INTERVAL)
                await self._rotate_messages([])
        if self._queue_full_error and self._nacked_messages:
            self._fall_back_to_holding(self._queue_full_error)

    def _fall_back_to_holding(self, error: BrokerError) -> None:
        if not self._is_holding_safe:
            raise error
        self._nacked_messages, self._rotation_exchange, self._mode = [], None, ScanMode.HOLD

    def _prepare_copies(self, deliveries: list[Message]) -> None:
        """Encode the copies while the broker delivers, so that it does not wait for them later."""
        if self._mode is ScanMode.ROTATE and not self._removes_messages:
            for delivery in deliveries:
                self._prepared_copies[delivery.delivery_tag] = delivery, self._encode_copy(delivery)

    async def _get_copy(self, message: Message, compressed: bool) -> OutgoingMessage:
        lowest_priority = self._progress.needs_lowest_priority(message)
        prepared = self._prepared_copies.pop(message.delivery_tag, None)
        # A joined message has the delivery tag of its last part.
        if prepared and prepared[0] is message and not (lowest_priority or compressed):
            return prepared[1]
        return self._encode_copy(message, lowest_priority=lowest_priority, compressed=compressed)

    def _encode_copy(
        self, message: Message, *, lowest_priority: bool = False, compressed: bool = False
    ) -> OutgoingMessage:
        return rotation_format.encode_rotated_message(
            message,
            self._rotation_exchange or "",
            self._queue,
            self._publisher.connection.frame_max,
            scan_id=self._progress.scan_id,
            lowest_priority=lowest_priority,
            compressed=compressed,
        )
