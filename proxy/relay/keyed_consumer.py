"""Consumes the queue of a route that has an `ordering_key`.

A quorum queue appends a requeued message behind those that were requeued earlier. Order therefore
survives repeated failures only if each consumer receives all requeued messages at once, and
requeues all that remain at once. This consumer never uses a prefetch count of 1 for redeliveries,
and never sends basic.cancel, which would activate the next consumer before the requeue.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import override

from proxy.amqp.frames import Message
from proxy.broker.channel import BrokerChannel
from proxy.broker.confirm_tracker import PublishFailure
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError
from proxy.broker.publisher import ConfirmingPublisher
from proxy.common.backoff import ExponentialBackoff
from proxy.relay import metrics
from proxy.relay.consumer import (
    MAX_BACKOFF_AFTER_NACK,
    ConsumerState,
    MessageHandlerProtocol,
    QueueConsumer,
)
from proxy.relay.deduplication import RedeliveryDeduplicator
from proxy.relay.flow_control import ACK_BATCH_DELAY, ACK_BATCH_FRACTION, FlowController
from proxy.relay.messages import RelayPublish
from proxy.relay.ordering import KeyedSequencer, SelectiveAckTracker


class _SelectiveFlowController(FlowController):
    """Counts only unresolved deliveries, so that a waiting one does not limit those after it."""

    _confirm_tracker: SelectiveAckTracker[RelayPublish]

    @override
    def settle_resolved_deliveries(self) -> None:
        """Write or schedule settlements, and pause or resume reading."""
        unsettled_count = len(self._confirm_tracker.unsettled)
        if unsettled_count >= self.prefetch_count * ACK_BATCH_FRACTION:
            self._write_settlements()
        elif unsettled_count and self._ack_timer is None:
            self._ack_timer = self._start_timer(ACK_BATCH_DELAY, self._write_settlements)
        unresolved_bytes = self._confirm_tracker.unresolved_bytes
        self._connection.set_reading(unresolved_bytes < self.max_in_flight_bytes)


class KeyedConsumer(QueueConsumer):
    """Dispatches one delivery of each key at a time, and different keys concurrently."""

    def __init__(
        self,
        handler: MessageHandlerProtocol,
        connection: BrokerConnection,
        channel: BrokerChannel,
        publisher: ConfirmingPublisher[RelayPublish],
        deduplicator: RedeliveryDeduplicator,
        read_key: Callable[[Message], str | None],
        report_pause: Callable[[BrokerError | None], None],
    ) -> None:
        """`report_pause` receives the error when a publish is nacked, and None on recovery."""
        self._tracker = publisher.confirm_tracker = SelectiveAckTracker[RelayPublish]()
        super().__init__(handler, connection, channel, publisher, deduplicator, 0)
        self._consumer_tag = "amqp-gate"
        self._duration_series = metrics.DURATION.get_series(handler.name)
        self._flow_controller = _SelectiveFlowController(
            connection,
            channel,
            publisher,
            handler.max_in_flight_bytes,
            self._duration_series,
            self._stop_with_exception,
        )
        self._flow_controller.prefetch_count = handler.prefetch
        self._read_key = read_key
        self._report_pause = report_pause
        self._sequencer = KeyedSequencer()
        self._redeliveries: deque[Message] = deque()
        """Active redeliveries. Each is published alone, which isolates a poison message."""
        self._nacked: deque[RelayPublish] = deque()
        self._nack_error: BrokerError | None = None
        self._backoff = ExponentialBackoff()

    @override
    async def start_consuming(self) -> None:
        """Subscribe to the handler's queue with its full prefetch count."""
        await self._subscribe_to_queue(self._handler.prefetch)

    @override
    def resume_dispatch(self) -> None:
        """Release the keys of resolved deliveries, dispatch the active ones, and settle."""
        self._update_dispatching()
        try:
            while True:
                self._release_keys()
                self._dispatch_active_deliveries()
                self._settle_deliveries()
                if not self._tracker.has_resolutions:
                    break
        except Exception as error:
            self._stop_with_exception(error)

    @override
    async def drain_deliveries(self, timeout: float) -> None:
        """Stop at once. `release_deliveries` waits for the confirms and requeues the rest."""
        self._set_state(ConsumerState.STOPPED)

    @override
    async def release_deliveries(self, confirm_timeout: float) -> None:
        """Stop, ack the confirmed deliveries, and requeue the others by closing the channel."""
        await super().release_deliveries(confirm_timeout)
        self.failed_publish = self.failed_publish or next(iter(self._nacked), None)

    @override
    def _on_messages(self, deliveries: list[Message]) -> None:
        if self.state is ConsumerState.STOPPED:
            return
        self._tracker.record_deliveries(deliveries, monotonic())
        try:
            for delivery in deliveries:
                self._add_delivery(delivery)
        except Exception as error:
            self._stop_with_exception(error)
        self.resume_dispatch()

    def _add_delivery(self, delivery: Message) -> None:
        if not delivery.redelivered:
            self._deduplicator.clear_settlements()
        elif self._settle_duplicate(delivery):
            return
        # A hash bounds the memory for each key. A collision only merges two sequences.
        if self._sequencer.add_delivery(hash(self._read_key(delivery)), delivery):
            self._enqueue_active_delivery(delivery)

    def _enqueue_active_delivery(self, delivery: Message) -> None:
        (self._redeliveries if delivery.redelivered else self._deliveries).append(delivery)

    def _release_keys(self) -> None:
        now = monotonic()
        for tag, read_time in self._tracker.collect_resolutions():
            self._duration_series.record_duration(now - read_time, 1)
            if successor := self._sequencer.release_key(tag):
                self._enqueue_active_delivery(successor)

    def _dispatch_active_deliveries(self) -> None:
        self.publisher.flush_messages()
        while self.is_dispatching and not self._tracker.unconfirmed:
            if self._nacked:
                self.publish_message(self._nacked.popleft())
            elif self._nack_error:
                self._nack_error = None
                self._report_pause(None)
            elif self._redeliveries:
                self._handler.handle_deliveries(self, deque([self._redeliveries.popleft()]))
            else:
                break
            self.publisher.flush_messages()
        if self.is_dispatching and not (self._nack_error or self._redeliveries):
            self._handler.handle_deliveries(self, self._deliveries)
            self.publisher.flush_messages()

    @override
    def _on_confirms(
        self, confirmed: list[RelayPublish], failed: list[tuple[RelayPublish, PublishFailure]]
    ) -> None:
        if confirmed and self._nack_error:
            self._backoff.reset_delay()
        if failed and failed[0][1] is PublishFailure.NACKED:
            self._pause_after_nack([outgoing for outgoing, _ in failed])
            failed = []
        super()._on_confirms(confirmed, failed)
        self.resume_dispatch()

    def _pause_after_nack(self, nacked: list[RelayPublish]) -> None:
        """Republish after a backoff. A requeue would count toward every delivery's limit."""
        self._nacked.extend(nacked)
        if self.state is not ConsumerState.STOPPED:
            self._nack_error = self._handler.create_publish_error(nacked[0], PublishFailure.NACKED)
            self._report_pause(self._nack_error)
            if not self._suspension_count:
                self.suspend_dispatch(self._backoff.wait_before_retry(MAX_BACKOFF_AFTER_NACK))
