"""Orders the deliveries of a route that has an `ordering_key`. No I/O.

Invariants:
- At most one delivery of each key is active, from its dispatch until its tag is resolved.
- The deliveries of one key become active in the order in which they were added.
- State exists only for unsettled deliveries, so the prefetch count bounds it.
"""

from collections import deque
from collections.abc import Hashable
from typing import override

from proxy.amqp import frames
from proxy.amqp.frames import Message
from proxy.broker.confirm_tracker import ConfirmTracker, OutgoingMessage


class KeyedSequencer:
    """Holds back each delivery until the earlier deliveries of its key are resolved."""

    def __init__(self) -> None:
        self._active_keys: dict[int, Hashable] = {}  # By delivery tag.
        self._waiting: dict[Hashable, deque[Message] | None] = {}  # For each active key.

    def __len__(self) -> int:
        """Return the number of keys that have an active delivery."""
        return len(self._waiting)

    def add_delivery(self, key: Hashable, delivery: Message) -> bool:
        """Add `delivery` to the sequence of `key`, and return whether it is active at once."""
        if key not in self._waiting:
            self._waiting[key] = None
            self._active_keys[delivery.delivery_tag] = key
            return True
        if waiting := self._waiting[key]:
            waiting.append(delivery)
        else:
            self._waiting[key] = deque([delivery])
        return False

    def release_key(self, delivery_tag: int) -> Message | None:
        """End the active delivery `delivery_tag`, and return its successor, which becomes active.

        Returns None if the key has no waiting delivery, or if `delivery_tag` is not active.
        """
        if delivery_tag not in self._active_keys:
            return None
        key = self._active_keys.pop(delivery_tag)
        if waiting := self._waiting[key]:
            successor = waiting.popleft()
            self._active_keys[successor.delivery_tag] = key
            return successor
        del self._waiting[key]
        return None


class SelectiveAckTracker[M: OutgoingMessage](ConfirmTracker[M]):
    """Also settles the tags after an unresolved one, so that they leave the prefetch window."""

    def __init__(self) -> None:
        super().__init__()
        self.unresolved_bytes = 0
        self.unsettled: dict[int, bool] = {}
        """The collected tags that have no settlement frame yet: True to ack, False to reject."""
        self._unresolved: dict[int, tuple[int, float]] = {}  # The size and read time, by tag.

    @property
    def has_resolutions(self) -> bool:
        """Whether `collect_resolutions` would return any tag."""
        return bool(self._resolutions)

    def record_deliveries(self, deliveries: list[Message], read_time: float) -> None:
        """Record `deliveries`, which must be in tag order, as unresolved."""
        for delivery in deliveries:
            size = len(delivery.body) + len(delivery.properties)
            self._unresolved[delivery.delivery_tag] = size, read_time
            self.unresolved_bytes += size

    def collect_resolutions(self) -> list[tuple[int, float]]:
        """Move the tags resolved since the last call to `unsettled`. Return each with its time."""
        collected = []
        for tag in self._resolutions:
            size, read_time = self._unresolved.pop(tag)
            self.unresolved_bytes -= size
            collected.append((tag, read_time))
        self.unsettled |= self._resolutions
        self._resolutions.clear()
        return collected

    @override
    def take_settlement_frames(self, channel: int) -> bytes:
        """Return the frames that settle every collected tag."""
        first_unresolved_tag = next(iter(self._unresolved), None)
        rejects, single_acks, last_contiguous_tag = [], [], 0
        for tag, is_ack in sorted(self.unsettled.items()):
            if not is_ack:
                rejects.append(frames.encode_nack(channel, tag))
            elif first_unresolved_tag is None or tag < first_unresolved_tag:
                last_contiguous_tag = tag
            else:
                single_acks.append(frames.encode_ack(channel, tag))
        self.unsettled.clear()
        # Rejects must precede the multiple ack whose range includes them.
        multiple_ack = frames.encode_ack(channel, last_contiguous_tag, multiple=True)
        return b"".join([*rejects, multiple_ack if last_contiguous_tag else b"", *single_acks])
