"""Ties the ack of each delivery to the confirm of its outgoing message. No I/O.

A delivery tag is resolved once it is known whether to ack or reject it, and settled once the frame
for that has been produced.

Invariants:
- A tag is settled once.
- A tag is acked only after its message was confirmed and not returned, or after `record_ack`.
- No `multiple` ack or nack covers an unresolved tag, and none names a settled tag.
"""

from collections import Counter
from enum import Enum, auto
from itertools import repeat

import msgspec

from proxy.amqp import frames
from proxy.amqp.frames import Message


class OutgoingMessage(msgspec.Struct, gc=False):
    """A message to publish. Subclasses add the caller's own context."""

    exchange: bytes
    routing_key: bytes
    properties: bytes
    body: bytes
    delivery_tag: int = 0
    """The delivery to ack once this message is confirmed, or 0."""


class PublishFailure(Enum):
    """How the broker reported that it did not enqueue a message."""

    RETURNED = auto()
    NACKED = auto()


type _ContentKey = tuple[bytes, bytes, bytes, bytes]


def _get_content_key(message: OutgoingMessage | Message) -> _ContentKey:
    return message.body, message.routing_key, message.exchange, message.properties


class ConfirmTracker[M: OutgoingMessage]:
    """Tracks one consuming channel and one publishing channel, both from their first message."""

    def __init__(self) -> None:
        self.unconfirmed: dict[int, M] = {}
        """The unconfirmed messages by sequence number, oldest first."""
        self.last_resolved_tag = 0
        """Every tag up to this one was resolved at the last `advance_resolved_tag`."""
        self.last_settled_tag = 0
        """Every tag up to this one has been settled with the broker."""
        self._last_sequence_number = 0
        self._confirmed_through = 0
        self._resolutions: dict[int, bool] = {}  # By delivery tag: True to ack, False to reject.
        self._rejected_tags: list[int] = []
        self._pending_returns: Counter[_ContentKey] = Counter()

    def record_publishes(self, messages: list[M]) -> None:
        """Assign the next sequence numbers to `messages`, which are published in this order."""
        self.unconfirmed.update(enumerate(messages, self._last_sequence_number + 1))
        self._last_sequence_number += len(messages)

    def record_return(self, returned: Message) -> None:
        """Record a basic.return, so that the confirm that follows it counts as a failure.

        A return has no sequence number and message ids may repeat, so it is matched by content.
        Identical messages are interchangeable: the next one to be confirmed counts as returned.
        """
        content_key = _get_content_key(returned)
        candidate_keys = []
        for message in self.unconfirmed.values():
            if message.body == returned.body and _get_content_key(message)[:3] == content_key[:3]:
                if message.properties == returned.properties:
                    self._pending_returns[content_key] += 1
                    return
                candidate_keys.append(_get_content_key(message))
        # The broker changed the properties. Failing every candidate risks duplicates, not loss.
        self._pending_returns.update(candidate_keys)

    def record_confirm(
        self, sequence_number: int, multiple: bool, is_ack: bool
    ) -> tuple[list[M], list[tuple[M, PublishFailure]]]:
        """Record a basic.ack or basic.nack, and return the confirmed and the failed messages.

        The delivery tags of failed messages stay unresolved.
        """
        pop = self.unconfirmed.pop
        if multiple:
            sequence_numbers = range(self._confirmed_through + 1, sequence_number + 1)
            messages = list(filter(None, map(pop, sequence_numbers, repeat(None))))
            self._confirmed_through = max(self._confirmed_through, sequence_number)
        else:
            messages = [pop(sequence_number)] if sequence_number in self.unconfirmed else []
        if not self.unconfirmed:
            self._confirmed_through = self._last_sequence_number
        elif sequence_number == self._confirmed_through + 1:
            self._confirmed_through = sequence_number

        failed = []
        if not is_ack:
            messages, failed = [], [(message, PublishFailure.NACKED) for message in messages]
        elif self._pending_returns:
            confirmed, messages = messages, []
            for message in confirmed:
                if self._take_return(message):
                    failed.append((message, PublishFailure.RETURNED))
                else:
                    messages.append(message)
        resolutions = self._resolutions
        for message in messages:
            resolutions[message.delivery_tag] = True
        resolutions.pop(0, None)
        return messages, failed

    def _take_return(self, message: M) -> bool:
        content_key = _get_content_key(message)
        return_count = self._pending_returns.pop(content_key, 0)
        if return_count > 1:
            self._pending_returns[content_key] = return_count - 1
        return return_count > 0

    def record_ack(self, tag: int) -> None:
        """Resolve `tag` as acked, for a delivery that has no outgoing message."""
        self._resolutions[tag] = True

    def record_reject(self, tag: int) -> None:
        """Resolve `tag` as rejected without requeueing."""
        self._resolutions[tag] = False

    def advance_resolved_tag(self) -> None:
        """Advance `last_resolved_tag` to just before the first unresolved tag."""
        pop, tag = self._resolutions.pop, self.last_resolved_tag + 1
        while (is_ack := pop(tag, None)) is not None:
            if not is_ack:
                self._rejected_tags.append(tag)
            tag += 1
        self.last_resolved_tag = tag - 1

    def take_settlement_frames(self, channel: int) -> bytes:
        """Return the frames that settle every tag before the first unresolved one."""
        self.advance_resolved_tag()
        first_tag, last_tag, rejected_tags = (
            self.last_settled_tag + 1,
            self.last_resolved_tag,
            self._rejected_tags,
        )
        self.last_settled_tag, self._rejected_tags = last_tag, []
        last_acked_tag = last_tag
        while rejected_tags and rejected_tags[-1] == last_acked_tag:
            last_acked_tag = rejected_tags.pop() - 1
        # Rejects must precede the multiple ack whose range includes them.
        settlement_frames = [frames.encode_nack(channel, tag) for tag in rejected_tags]
        if last_acked_tag >= first_tag:
            settlement_frames.append(frames.encode_ack(channel, last_acked_tag, multiple=True))
        if last_acked_tag < last_tag:
            settlement_frames.append(frames.encode_nack(channel, last_tag, multiple=True))
        return b"".join(settlement_frames)

    def take_final_settlement_frames(self, channel: int) -> bytes:
        """Return the frames that settle every resolved tag. Call it before the channel closes."""
        settlement_frames = [self.take_settlement_frames(channel)]
        for tag, is_ack in sorted(self._resolutions.items()):
            settlement_frames.append(
                frames.encode_ack(channel, tag) if is_ack else frames.encode_nack(channel, tag)
            )
        self._resolutions.clear()
        return b"".join(settlement_frames)
