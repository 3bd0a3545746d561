"""Detects that a dead-letter or delay queue disappeared while it held messages. No I/O."""

from dataclasses import dataclass, field

from proxy.broker import metrics, topology_spec
from proxy.config.settings import Settings
from proxy.schemas.result import DeadLetterReason
from proxy.telemetry.logs import log
from proxy.telemetry.message_metrics import DEAD_LETTERS
from proxy.telemetry.metrics import Series


@dataclass
class _QueueState:
    write_counters: list[Series] = field(default_factory=list)
    """Their sum is the number of messages that this process has stored in the queue."""
    depth: int | None = None
    """The depth at the last poll, or None before the first."""
    write_count_at_poll: int = 0
    is_added_by_reload: bool = False
    """If so, the writes before the first poll may have gone to the source's previous queue."""


class QueueLossDetector:
    """Adds the writes since the last poll to the polled depth, so recent messages count too."""

    def __init__(self) -> None:
        self._states: dict[str, _QueueState] = {}
        self.delay_queues: list[str] = []

    def watch_queues(self, settings: Settings) -> None:
        """Watch only the dead-letter and delay queues of `settings`, and keep their history."""
        write_counts = {queue: self.count_writes(queue) for queue in self._states}
        previous_states, self._states, self.delay_queues = self._states, {}, []
        for source in settings.sources:
            self._states.setdefault(source.dead_letter.queue, _QueueState()).write_counters += (
                DEAD_LETTERS.get_series(source.name, reason) for reason in DeadLetterReason
            )
            for delay in topology_spec.build_required_topology(source, settings).delays:
                queue = topology_spec.get_delay_queue_name(source.queue or "", delay)
                if queue not in self._states:
                    self._states[queue] = previous_states.get(queue) or _QueueState([Series()])
                    self.delay_queues.append(queue)
        for queue, state in self._states.items():
            metrics.QUEUE_LOST.get_series(queue)
            if previous := previous_states.pop(queue, None):
                unpolled_count = write_counts[queue] - previous.write_count_at_poll
                state.depth = previous.depth
                state.write_count_at_poll = self.count_writes(queue) - unpolled_count
                state.is_added_by_reload = previous.is_added_by_reload
            else:
                state.is_added_by_reload = bool(write_counts)
        for queue in previous_states:
            metrics.QUEUE_LOST.remove_series(queue)

    def get_write_counters(self, delay_queue: str) -> list[Series]:
        """Return the series to increment when the broker confirms a message to `delay_queue`."""
        state = self._states.get(delay_queue)
        return state.write_counters if state else []

    def count_writes(self, queue: str) -> int:
        """Return the number of messages that this process has stored in `queue`."""
        state = self._states.get(queue)
        return int(sum(series.value for series in state.write_counters)) if state else 0

    def may_hold_messages(self, queue: str) -> bool:
        """Return False if `queue` was empty at the last poll and has had no write since."""
        state = self._states[queue]
        return state.depth != 0 or self.count_writes(queue) != state.write_count_at_poll

    def record_depth(self, queue: str, depth: int, write_count: int) -> None:
        """Record a poll. `write_count` is the result of `count_writes` before the request."""
        if state := self._states.get(queue):
            state.depth, state.write_count_at_poll = depth, write_count

    def record_missing_queue(self, queue: str) -> None:
        """Record that `queue` does not exist, and report a loss if it held messages."""
        if (state := self._states.get(queue)) is None:
            return
        write_count = self.count_writes(queue)
        message_count = (state.depth or 0) + write_count - state.write_count_at_poll
        if message_count and not (state.is_added_by_reload and state.depth is None):
            metrics.QUEUE_LOST.get_series(queue).value += 1
            log.error("queue lost", queue=queue, messages=message_count)
        self.record_depth(queue, 0, write_count)
