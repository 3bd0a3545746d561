"""Flow control for one consumer: batches of reads, confirms and acks, and the byte limit."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic

from proxy.broker.channel import BrokerChannel
from proxy.broker.connection import BrokerConnection
from proxy.broker.publisher import ConfirmingPublisher
from proxy.relay.messages import RelayPublish
from proxy.telemetry.metrics import HistogramSeries

# Under load the broker sends a few messages at a time, and one wakeup for each small read costs
# more CPU than relaying the messages. While many messages are in flight anyway, a small read
# therefore pauses reading for READ_BATCH_DELAY seconds, so that the socket buffer fills.
READ_BATCH_DELAY = 0.005
READ_BATCH_MIN_IN_FLIGHT = 64
READ_BATCH_TARGET_BYTES = 192 << 10

# Each ack is a write to the inbound queue's log, which delays the next delivery. Acks are therefore
# batched for ACK_BATCH_DELAY seconds, or until they reach this fraction of the prefetch count.
# A confirm only adds to the batch, so confirms stay in the socket buffer meanwhile. At a low rate,
# that saves one wakeup for each message.
ACK_BATCH_DELAY = 0.02
ACK_BATCH_FRACTION = 0.1

type _SocketRead = tuple[int, int, int, float]
"""The last delivery tag, message count, stream end offset and monotonic time of one read."""


class FlowController:
    """Decides when a consumer reads from its socket and when it writes settlements."""

    def __init__(
        self,
        connection: BrokerConnection,
        channel: BrokerChannel,
        publisher: ConfirmingPublisher[RelayPublish],
        max_in_flight_bytes: int,
        duration_series: HistogramSeries,
        on_timer_error: Callable[[Exception], None],
    ) -> None:
        self.prefetch_count = 1
        """The prefetch count in effect. At 1, acks are not batched and reading never pauses."""
        self._connection = connection
        self._channel = channel
        self._confirm_tracker = publisher.confirm_tracker
        self._set_confirm_reading = publisher.connection.set_reading
        self._may_delay_confirms, self._has_delayed_confirms = True, False
        self._last_exact_duration = 0.0
        self.max_in_flight_bytes: float = max_in_flight_bytes
        self._duration_series = duration_series
        self._on_timer_error = on_timer_error
        self._unresolved_reads: deque[_SocketRead] = deque()
        self._resolved_offset = connection.bytes_read
        self._read_timer: asyncio.TimerHandle | None = None
        self._ack_timer: asyncio.TimerHandle | None = None

    def record_read(self, last_tag: int, message_count: int) -> None:
        """Record one socket read, and delay the next read if this one was small."""
        offset = self._connection.bytes_read
        if (
            last_tag - self._confirm_tracker.last_resolved_tag > READ_BATCH_MIN_IN_FLIGHT
            and self._unresolved_reads
            and offset - self._unresolved_reads[-1][2] < READ_BATCH_TARGET_BYTES
            and self._read_timer is None
        ):
            self._read_timer = self._start_timer(READ_BATCH_DELAY, self._end_read_delay)
        self._unresolved_reads.append((last_tag, message_count, offset, monotonic()))
        if self._has_delayed_confirms and not self._has_few_in_flight():
            self._end_confirm_delay()

    def settle_resolved_deliveries(self) -> None:
        """Record durations, write or schedule settlements, and pause or resume reading."""
        tracker, reads = self._confirm_tracker, self._unresolved_reads
        tracker.advance_resolved_tag()
        while reads and reads[0][0] <= tracker.last_resolved_tag:
            _, message_count, self._resolved_offset, read_time = reads.popleft()
            duration = monotonic() - read_time
            if self._has_delayed_confirms:
                # The confirm arrived at an unknown time in the delay: assume an unchanged latency.
                duration = max(duration - ACK_BATCH_DELAY, min(duration, self._last_exact_duration))
            else:
                self._last_exact_duration = duration
            self._duration_series.record_duration(duration, message_count)
        if unsettled_count := tracker.last_resolved_tag - tracker.last_settled_tag:
            if unsettled_count >= self.prefetch_count * ACK_BATCH_FRACTION:
                self._write_settlements()
            elif self._ack_timer is None:
                self._ack_timer = self._start_timer(ACK_BATCH_DELAY, self._end_ack_delay)
                if self._may_delay_confirms and self._has_few_in_flight():
                    self._has_delayed_confirms = True
                    self._set_confirm_reading(False)
        self._update_reading()

    def remove_read_limits(self) -> None:
        """Never pause reading again, because closing the channel needs the broker's replies."""
        self.max_in_flight_bytes, self._may_delay_confirms = math.inf, False
        self._end_confirm_delay()
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _start_timer(self, delay: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        def run_callback() -> None:
            try:
                callback()
            except Exception as error:
                self._on_timer_error(error)

        return asyncio.get_running_loop().call_later(delay, run_callback)

    def _end_read_delay(self) -> None:
        self._read_timer = None
        self._update_reading()

    def _has_few_in_flight(self) -> bool:
        """Return whether the broker can deliver more without any ack, with a wide margin."""
        if not self._unresolved_reads:
            return True
        last_tag, _, offset, _ = self._unresolved_reads[-1]
        return (
            last_tag - self._confirm_tracker.last_settled_tag
            < self.prefetch_count * ACK_BATCH_FRACTION
            and offset - self._resolved_offset < self.max_in_flight_bytes * ACK_BATCH_FRACTION
        )

    def _end_confirm_delay(self) -> None:
        if self._has_delayed_confirms:
            self._has_delayed_confirms = False
            self._set_confirm_reading(True)

    def _end_ack_delay(self) -> None:
        if not (self._has_delayed_confirms and self._confirm_tracker.unconfirmed):
            self._write_settlements()
            return

        def write_after_next_poll() -> None:
            self._ack_timer = self._start_timer(0, self._write_settlements)

        self._set_confirm_reading(True)
        self._ack_timer = self._start_timer(0, write_after_next_poll)

    def _write_settlements(self) -> None:
        self._end_confirm_delay()
        if self._ack_timer:
            self._ack_timer.cancel()
            self._ack_timer = None
        if settlement_frames := self._confirm_tracker.take_settlement_frames(self._channel.number):
            self._channel.write_frames(settlement_frames)

    def _update_reading(self) -> None:
        reads = self._unresolved_reads
        in_flight_bytes = reads[-1][2] - self._resolved_offset if reads else 0
        # Raising the prefetch count from 1 needs the broker's replies while a delivery is unacked.
        self._connection.set_reading(
            self.prefetch_count == 1
            or (self._read_timer is None and in_flight_bytes < self.max_in_flight_bytes)
        )
