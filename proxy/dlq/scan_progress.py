"""Counts what a scan has read, in a queue that may not deliver in FIFO order. No I/O.

A rotated copy can overtake unread messages. From RabbitMQ 4.3, a quorum queue has strict
priorities, and a message without one has priority 4. In 4.0 to 4.2, it delivers one message of
priority 0 to 4 for every two of a higher priority.
"""

import secrets

from proxy.amqp.frames import Message
from proxy.amqp.properties import read_priority

_DEFAULT_PRIORITY = 4
_LOW_PRIORITIES = frozenset(range(_DEFAULT_PRIORITY))


class ScanProgress:
    """Distinguishes the copies of one scan from the messages that it has yet to visit."""

    def __init__(self) -> None:
        self.scan_id = secrets.token_hex(8)
        """The value of `x-gate-scan` on the copies of this scan."""
        self.total_count = self.read_count = 0
        self.copy_count = 0
        """The number of this scan's copies that are ready in the queue."""
        self._priorities: set[int] = set()
        self._has_received_copy = False
        self._default_priority_tags: set[int] = set()

    @property
    def remaining_count(self) -> int:
        """The number of messages that the scan still expects."""
        return self.total_count - self.read_count

    @property
    def is_reordered(self) -> bool:
        """Whether the deliveries so far show that the queue may not be in FIFO order."""
        return self._has_received_copy or len(self._priorities) > 1

    def needs_lowest_priority(self, message: Message) -> bool:
        """Return whether the copy of `message` could overtake others unless it has priority 0."""
        if message.delivery_tag in self._default_priority_tags:
            return False
        return self._has_received_copy or not self._priorities.isdisjoint(_LOW_PRIORITIES)

    def exclude_copies(self, batch: list[Message]) -> list[Message]:
        """Return the messages of `batch` that are not copies of this scan."""
        scan_id = self.scan_id.encode()
        return [message for message in batch if scan_id not in message.properties]

    def record_deliveries(self, batch: list[Message]) -> None:
        """Count `batch` as the broker delivered it, before parts are joined.

        Sorts `batch` into the order in which to rotate it.
        """
        scan_id, unread_messages = self.scan_id.encode(), self.exclude_copies(batch)
        if received_copy_count := len(batch) - len(unread_messages):
            self.copy_count -= received_copy_count
            if not self._has_received_copy:
                # The earlier copies must stay ahead of the messages that precede them in `batch`.
                if self.copy_count > 0:
                    self._default_priority_tags = {
                        message.delivery_tag for message in unread_messages
                    }
                batch.sort(key=lambda message: scan_id not in message.properties)
            self._has_received_copy = True
        self.read_count += len(unread_messages)
        for message in unread_messages:
            priority = read_priority(message.properties)
            self._priorities.add(_DEFAULT_PRIORITY if priority is None else priority)
