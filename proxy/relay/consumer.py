"""Consumes one queue on one channel, from basic.consume until an error or shutdown.

The consumer receives, publishes and settles messages. Its handler chooses each destination.

Every requeue counts toward a message's delivery limit. A consumer therefore uses a prefetch count
of 1 until it has passed all redelivered messages. A repeating error or crash then increases the
delivery count of only one message, and a poison message is isolated from the others.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from time import monotonic
from typing import Any, Protocol

from proxy.amqp import methods
from proxy.amqp.frames import Message
from proxy.broker.channel import BrokerChannel
from proxy.broker.confirm_tracker import PublishFailure
from proxy.broker.connection import BrokerConnection
from proxy.broker.error_reply_sender import ErrorReplySender
from proxy.broker.errors import BrokerError, PauseCause, convert_exception
from proxy.broker.publisher import ConfirmingPublisher
from proxy.broker.user_id_policy import UserIdPolicy
from proxy.relay import metrics
from proxy.relay.deduplication import RedeliveryDeduplicator
from proxy.relay.flow_control import FlowController
from proxy.relay.messages import RelayPublish
from proxy.telemetry.message_metrics import CounterGroup, increment_counters

DEAD_LETTER_CHECK_TTL = 0.5
"""A reject is sent only within this many seconds of verifying the dead-letter topology."""

# When one full queue nacks a message, the other bound queues still accept it, so each retried
# publish is a duplicate for them.
MAX_BACKOFF_AFTER_NACK = 15.0

_SETTLEMENT_TIMEOUT = 2.0
_CHANNEL_CLOSE_TIMEOUT = 1.0
_POLL_INTERVAL = 0.01


class ConsumerState(Enum):
    """The lifecycle of a QueueConsumer. STOPPED is final.

    CONSUMING -> DRAINING -> STOPPED    on shutdown
    CONSUMING -> STOPPED                on an error
    """

    CONSUMING = auto()
    DRAINING = auto()
    """Finishing the deliveries already received. The prefetch count is not raised."""
    STOPPED = auto()
    """No delivery is dispatched. Confirms that still arrive are settled."""


class MessageHandlerProtocol(Protocol):
    """The part of a route or retry handler that a QueueConsumer uses."""

    name: str
    queue: str
    prefetch: int
    max_in_flight_bytes: int
    reply_sender: ErrorReplySender

    def handle_deliveries(self, consumer: QueueConsumer, deliveries: deque[Message]) -> None:
        """Pop and handle deliveries from the left while `consumer.is_dispatching` is true."""

    def may_be_unroutable(self, outgoing: RelayPublish) -> bool:
        """Return False if a basic.return of `outgoing` must pause the route."""

    def handle_return(self, consumer: QueueConsumer, outgoing: RelayPublish) -> None:
        """Handle a returned message for which `may_be_unroutable` is true."""

    def create_publish_error(self, outgoing: RelayPublish, failure: PublishFailure) -> BrokerError:
        """Return the error that pauses the route after `outgoing` was nacked or returned."""

    async def verify_topology(self) -> None:
        """Verify the dead-letter topology. Raises BrokerError."""


class QueueConsumer:
    """Passes deliveries to a handler, and acks each after its outgoing message is confirmed."""

    def __init__(
        self,
        handler: MessageHandlerProtocol,
        connection: BrokerConnection,
        channel: BrokerChannel,
        publisher: ConfirmingPublisher[RelayPublish],
        deduplicator: RedeliveryDeduplicator,
        single_delivery_count: int,
    ) -> None:
        """`single_delivery_count` first deliveries are handled before the prefetch is raised."""
        self.state = ConsumerState.CONSUMING
        self.publisher = publisher
        self.publish_message = publisher.enqueue_message
        self.confirm_tracker = publisher.confirm_tracker
        self.user_id_policy = UserIdPolicy(publisher.connection)
        self.is_dispatching = True
        """Cached for the per-message loop. Only `_update_dispatching` changes it."""
        self.failed_publish: RelayPublish | None = None
        """The first outgoing message that failed or remained unconfirmed."""
        self._handler = handler
        self._connection = connection
        self._channel = channel
        self._deduplicator = deduplicator
        self._flow_controller = FlowController(
            connection,
            channel,
            publisher,
            handler.max_in_flight_bytes,
            metrics.DURATION.get_series(handler.name),
            self._stop_with_exception,
        )
        self._remaining_single_deliveries = single_delivery_count
        self._consumer_tag = "amqp-gate-single"
        self._deliveries: deque[Message] = deque()
        self._suspension_count = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BrokerError | None = None
        self._error_event = asyncio.Event()
        self._pending_rejects: list[tuple[int, CounterGroup]] = []
        self._topology_verified_at = 0.0
        self._verification_task: asyncio.Task[None] | None = None

        channel.on_messages = self._on_messages
        channel.on_error = self._on_channel_error
        publisher.channel.on_error = self.stop_with_error
        publisher.on_confirms = self._on_confirms

    async def start_consuming(self) -> None:
        """Subscribe to the handler's queue with a prefetch count of 1."""
        await self._subscribe_to_queue(1)

    # Operations for handlers, in addition to `publish_message`.

    def reject_delivery(self, delivery_tag: int, counters: CounterGroup) -> None:
        """Reject a delivery without requeue, once the dead-letter topology is verified."""
        self._pending_rejects.append((delivery_tag, counters))

    def ack_delivery(self, delivery_tag: int, counters: CounterGroup) -> None:
        """Ack a delivery that needs no outgoing message."""
        self.confirm_tracker.record_ack(delivery_tag)
        increment_counters(counters)

    def suspend_dispatch(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, and dispatch no further delivery until it has finished."""

        def end_suspension(_task: asyncio.Task[None]) -> None:
            self._suspension_count -= 1
            self.resume_dispatch()

        self._suspension_count += 1
        self._update_dispatching()
        self.spawn_task(coroutine).add_done_callback(end_suspension)

    def defer_delivery(self, delivery: Message, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, then dispatch `delivery` again before any other delivery."""
        self._deliveries.appendleft(delivery)
        self.suspend_dispatch(coroutine)

    def schedule_callback(self, delay: float, callback: Callable[[], None]) -> None:
        """Call `callback` after `delay` seconds. Dispatch continues up to the prefetch count."""

        async def call_after_delay() -> None:
            await asyncio.sleep(delay)
            callback()

        self.spawn_task(call_after_delay())

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` until the consumer stops. An exception in it stops the consumer."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self.state is ConsumerState.STOPPED:
            task.cancel()
        return task

    def stop_with_error(self, error: BrokerError) -> None:
        """Stop the consumer and pass `error` to `wait_for_error`, unless it is already stopped."""
        if self.state is not ConsumerState.STOPPED:
            self._error = error
            self._error_event.set()
            self._set_state(ConsumerState.STOPPED)

    def resume_dispatch(self) -> None:
        """Dispatch buffered deliveries unless suspended, then flush publishes and settlements."""
        self._update_dispatching()
        try:
            if self.is_dispatching and self._deliveries:
                if self._flow_controller.prefetch_count == 1:
                    self._dispatch_single_delivery()
                else:
                    self._handler.handle_deliveries(self, self._deliveries)
            self.publisher.flush_messages()
            self._settle_deliveries()
        except Exception as error:
            # The event loop only logs a callback's exception, which would leave a delivery unacked.
            self._stop_with_exception(error)

    # Operations for the supervisor.

    def update_in_flight_limit(self) -> None:
        """Apply the handler's current `max_in_flight_bytes`."""
        if self.state is not ConsumerState.STOPPED:
            self._flow_controller.max_in_flight_bytes = self._handler.max_in_flight_bytes

    async def wait_for_error(self) -> BrokerError:
        """Wait until an error stops the consumer, and return that error."""
        await self._error_event.wait()
        assert self._error
        return self._error

    async def drain_deliveries(self, timeout: float) -> None:
        """Cancel the subscription, finish the received deliveries within `timeout`, and stop."""
        self._set_state(ConsumerState.DRAINING)
        with contextlib.suppress(TimeoutError, BrokerError):
            async with asyncio.timeout(timeout):
                # With a prefetch count of 1, basic.cancel would activate the next single active
                # consumer while this one has an unacked message. Stopping immediately leaves only
                # one confirm to wait for.
                if self._handler.prefetch > 1:
                    await _poll_until(lambda: not self._suspension_count)
                    await self._channel.call_method(
                        methods.encode_basic_cancel(self._consumer_tag), timeout
                    )
                    await _poll_until(
                        lambda: self._is_idle() or self.state is ConsumerState.STOPPED
                    )
        self._set_state(ConsumerState.STOPPED)

    async def release_deliveries(self, confirm_timeout: float) -> None:
        """Stop, ack the confirmed deliveries, and requeue the others by closing the channel."""
        self._set_state(ConsumerState.STOPPED)
        await self.wait_for_confirms(confirm_timeout)
        tracker, channel = self.confirm_tracker, self._channel
        self.failed_publish = self.failed_publish or next(iter(tracker.unconfirmed.values()), None)
        self.publisher.channel.close_nowait()
        channel.on_messages = lambda _: None
        self._connection.set_reading(True)
        channel.write_frames(tracker.take_final_settlement_frames(channel.number))
        if self._flow_controller.prefetch_count > 1:
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_SETTLEMENT_TIMEOUT):
                    await channel.wait_for_settlements(self._handler.queue)
        if not await channel.close(_CHANNEL_CLOSE_TIMEOUT):
            message = f"channel.close timed out after {_CHANNEL_CLOSE_TIMEOUT:g} s"
            self._connection.abort(BrokerError(PauseCause.UNREACHABLE, message))

    async def wait_for_confirms(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for all outstanding publisher confirms."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await _poll_until(lambda: not self.has_unconfirmed_messages)

    @property
    def has_unconfirmed_messages(self) -> bool:
        """Whether a publisher confirm is outstanding and can still arrive."""
        return bool(self.confirm_tracker.unconfirmed) and self.publisher.channel.close_error is None

    def _set_state(self, state: ConsumerState) -> None:
        if self.state is ConsumerState.STOPPED:
            return
        self.state = state
        if state is ConsumerState.STOPPED:
            self._update_dispatching()
            self._deliveries.clear()
            self._flow_controller.remove_read_limits()
            for task in self._tasks:
                task.cancel()

    def _update_dispatching(self) -> None:
        self.is_dispatching = not (
            self._suspension_count
            or self.publisher.connection.is_blocked
            or self.state is ConsumerState.STOPPED
        )

    def _is_idle(self) -> bool:
        """Return whether no work remains, ignoring deliveries that wait for a scheduled retry."""
        return not (
            self._deliveries
            or self._suspension_count
            or self._pending_rejects
            or self.confirm_tracker.unconfirmed
        )

    async def _subscribe_to_queue(self, prefetch_count: int) -> None:
        await self._channel.call_method(methods.encode_basic_qos(prefetch_count))
        await self._channel.call_method(
            methods.encode_basic_consume(self._handler.queue, self._consumer_tag)
        )

    def _dispatch_single_delivery(self) -> None:
        delivery = self._deliveries[0]
        if not delivery.redelivered:
            self._deduplicator.clear_settlements()
            self._remaining_single_deliveries -= 1
            if (
                self._remaining_single_deliveries < 0
                and self._handler.prefetch > 1
                and self.state is ConsumerState.CONSUMING
            ):
                self.suspend_dispatch(self._raise_prefetch())
                return
        elif self._settle_duplicate(delivery):
            self._deliveries.popleft()
            return
        self._handler.handle_deliveries(self, self._deliveries)

    def _settle_duplicate(self, redelivery: Message) -> bool:
        """Settle `redelivery` if an earlier consumer has handled it, and return whether one has."""
        if settlement := self._deduplicator.pop_settlement(redelivery):
            settle = self.ack_delivery if settlement.is_ack else self.reject_delivery
            settle(redelivery.delivery_tag, settlement.counters)
        return settlement is not None

    async def _raise_prefetch(self) -> None:
        # The single delivery stays unacked, so basic.cancel has no other delivery to requeue.
        await self._channel.call_method(methods.encode_basic_cancel(self._consumer_tag))
        self._consumer_tag = "amqp-gate"
        await self._subscribe_to_queue(self._handler.prefetch)
        self._flow_controller.prefetch_count = self._handler.prefetch

    def _on_messages(self, deliveries: list[Message]) -> None:
        if self.state is not ConsumerState.STOPPED:
            self._flow_controller.record_read(deliveries[-1].delivery_tag, len(deliveries))
            self._deliveries.extend(deliveries)
            self.resume_dispatch()

    def _on_channel_error(self, error: BrokerError) -> None:
        # After a basic.cancel, the broker still accepts acks for deliveries that did not time out.
        channel = self._channel
        channel.write_frames(self.confirm_tracker.take_final_settlement_frames(channel.number))
        self.stop_with_error(error)

    def _on_confirms(
        self, confirmed: list[RelayPublish], failed: list[tuple[RelayPublish, PublishFailure]]
    ) -> None:
        for outgoing in confirmed:
            for series in outgoing.counters:  # increment_counters, inlined for speed
                series.value += 1
            if outgoing.reply:
                self._handler.reply_sender.send_reply(self.publisher.connection, outgoing.reply)
        if self._channel.close_error:
            for outgoing in confirmed:
                self._deduplicator.record_pending_ack(outgoing.delivery)
        for outgoing, failure in failed:
            if failure is PublishFailure.RETURNED and self._handler.may_be_unroutable(outgoing):
                self._handler.handle_return(self, outgoing)
            else:
                self.failed_publish = self.failed_publish or outgoing
                self.stop_with_error(self._handler.create_publish_error(outgoing, failure))
        if failed:
            self.publisher.flush_messages()
        self._settle_deliveries()

    def _settle_deliveries(self) -> None:
        if (
            self._pending_rejects
            and self._verification_task is None
            and self.state is not ConsumerState.STOPPED
        ):
            if monotonic() - self._topology_verified_at < DEAD_LETTER_CHECK_TTL:
                self._record_pending_rejects()
            else:
                self._verification_task = self.spawn_task(self._verify_topology_and_reject())
        self._flow_controller.settle_resolved_deliveries()

    async def _verify_topology_and_reject(self) -> None:
        await self._handler.verify_topology()
        self._topology_verified_at = monotonic()
        self._verification_task = None
        self._record_pending_rejects()

    def _record_pending_rejects(self) -> None:
        for delivery_tag, counters in self._pending_rejects:
            self.confirm_tracker.record_reject(delivery_tag)
            increment_counters(counters)
        self._pending_rejects.clear()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            self._stop_with_exception(error)
        else:
            self.resume_dispatch()

    def _stop_with_exception(self, error: BaseException) -> None:
        self.stop_with_error(convert_exception(error, route=self._handler.name))


async def _poll_until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - setting an event would slow the per-message path
        await asyncio.sleep(_POLL_INTERVAL)
