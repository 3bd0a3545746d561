"""Processes one peer's frames in order per channel, and queues those that must wait. No I/O."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from proxy.amqp.frames import Frame, Message
from proxy.amqp.parser import FrameParser
from proxy.edge.protocol.context import SuspendedOperation

MAX_QUEUED_BYTES = 1 << 20
"""The bytes to queue from a peer before the gate stops reading from it."""
_BYTES_PER_ITEM = 256

type Item = Frame | Message
type _Entry = tuple[float, Item]
"""An item and its arrival time."""


def _estimate_size(item: Item) -> int:
    if isinstance(item, Message):
        return len(item.body) + len(item.properties) + _BYTES_PER_ITEM
    return len(item.payload) + _BYTES_PER_ITEM


@dataclass(slots=True)
class _ChannelBacklog:
    """A suspended operation, the item that started it, and the later items of its channel."""

    operation: SuspendedOperation
    item: Item
    entries: deque[_Entry] = field(default_factory=deque)


class FrameQueue:
    """The frames and messages from one peer that are not yet handled.

    `unordered_method_ids` are handled even while their channel waits. They must not suspend.
    """

    def __init__(
        self,
        parser: FrameParser,
        handle_item: Callable[[Item], SuspendedOperation | None],
        unordered_method_ids: Container[int] = (),
    ) -> None:
        self.parser = parser
        self.backlogs: dict[int, _ChannelBacklog] = {}
        """By channel number. Empty unless an operation is suspended."""
        self.queued_bytes = 0
        """The size of the items that wait, including those of the suspended operations."""
        self.arrival_time = 0.0
        """When the item that was last passed to `handle_item` arrived."""
        self._handle_item = handle_item
        self._unordered_method_ids = unordered_method_ids
        self._new_items: deque[Item] = deque()
        self._last_receive_time = 0.0
        self._blocking_channel: int | None = None
        """The channel whose operation blocks the whole connection."""
        self._blocked_entries: deque[_Entry] = deque()

    @property
    def is_full(self) -> bool:
        """Whether the host must stop reading from the peer."""
        return self.queued_bytes > MAX_QUEUED_BYTES

    def receive_data(self, data: bytes, now: float) -> None:
        """Parse `data` and queue its complete frames and messages. Raises ProtocolError."""
        self._last_receive_time = now
        self._new_items += self.parser.receive_data(data)

    def process_items(self) -> None:
        """Resume the suspended operations, and handle every item that does not have to wait."""
        items, backlogs, handle_item = self._new_items, self.backlogs, self._handle_item
        if backlogs:
            self._resume_backlogs()
        self.arrival_time = self._last_receive_time
        while items:
            item = items.popleft()
            if not backlogs:
                if operation := handle_item(item):
                    self._start_operation(operation, item)
            elif self._blocking_channel is None:
                self._dispatch_item(item)
            else:
                self._append_entry(self._blocked_entries, item)

    def discard_items(self) -> list[Item]:
        """Cancel the suspended operations. Remove and return all unhandled items."""
        items = [*self._new_items, *(item for _, item in self._blocked_entries)]
        for backlog in self.backlogs.values():
            backlog.operation.close()
            items += backlog.item, *(item for _, item in backlog.entries)
        self._new_items.clear()
        self._blocked_entries.clear()
        self.backlogs.clear()
        self._blocking_channel, self.queued_bytes = None, 0
        return items

    def _append_entry(self, entries: deque[_Entry], item: Item) -> None:
        entries.append((self.arrival_time, item))
        self.queued_bytes += _estimate_size(item)

    def _pop_entry(self, entries: deque[_Entry]) -> Item:
        self.arrival_time, item = entries.popleft()
        self.queued_bytes -= _estimate_size(item)
        return item

    def _dispatch_item(self, item: Item) -> None:
        backlog = self.backlogs.get(item.channel)
        if backlog and item.method_id not in self._unordered_method_ids:
            self._append_entry(backlog.entries, item)
        elif operation := self._handle_item(item):
            self._start_operation(operation, item)

    def _start_operation(self, operation: SuspendedOperation, item: Item) -> None:
        if not self._advance_operation(operation, item.channel):
            self.backlogs[item.channel] = _ChannelBacklog(operation, item)
            self.queued_bytes += _estimate_size(item)

    def _advance_operation(self, operation: SuspendedOperation, channel_number: int) -> bool:
        """Run `operation` until it yields or returns. Return whether it has finished."""
        self._blocking_channel = None
        for blocks_only_channel in operation:
            if not blocks_only_channel:
                self._blocking_channel = channel_number
            return False
        return True

    def _resume_backlogs(self) -> None:
        if self._blocking_channel is not None:
            self._resume_backlog(self._blocking_channel)
        for channel_number in list(self.backlogs):
            if self._blocking_channel is not None:
                return
            self._resume_backlog(channel_number)
        while self._blocked_entries and self._blocking_channel is None:
            self._dispatch_item(self._pop_entry(self._blocked_entries))

    def _resume_backlog(self, channel_number: int) -> None:
        backlog = self.backlogs[channel_number]
        while self._advance_operation(backlog.operation, channel_number):
            self.queued_bytes -= _estimate_size(backlog.item)
            while backlog.entries:
                backlog.item = self._pop_entry(backlog.entries)
                if operation := self._handle_item(backlog.item):
                    backlog.operation = operation
                    self.queued_bytes += _estimate_size(backlog.item)
                    break
            else:
                del self.backlogs[channel_number]
                return
