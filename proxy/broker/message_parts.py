"""Splits a dead letter that exceeds the broker's `max_message_size`, and rejoins it. No I/O.

This is a persisted format. Each part has the properties of the whole message, a slice of its body,
and the header `x-gate-part: <id>:<index>:<count>`. Parts may be duplicated, reordered, or separated
by other messages.
"""

import re
from collections import defaultdict
from hashlib import blake2b

from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.confirm_tracker import OutgoingMessage

_PART_HEADER = b"x-gate-part"
_PART_PATTERN = re.compile(rb"([0-9a-f]{32}):(\d{1,6}):(\d{1,6})")


def split_message(message: OutgoingMessage, part_count: int) -> list[OutgoingMessage]:
    """Return `part_count` parts of `message`. No part is larger than the first."""
    digest = blake2b(message.properties, digest_size=16)
    digest.update(message.body)
    part_size = -(-len(message.body) // part_count)
    return [
        OutgoingMessage(
            message.exchange,
            message.routing_key,
            Properties(message.properties)
            .add_header(_PART_HEADER, f"{digest.hexdigest()}:{index}:{part_count}".encode())
            .encode(),
            message.body[index * part_size : (index + 1) * part_size],
        )
        for index in range(part_count)
    ]


def _parse_part_header(delivery: Message) -> tuple[bytes, int, int] | None:
    """Return the id, index and count of a part, or None for any other message."""
    if _PART_HEADER not in delivery.properties:
        return None
    properties = Properties(delivery.properties)
    value = properties.get_header(_PART_HEADER)
    # A sender's headers survive only when the broker dead-letters the message, which adds x-death.
    if not isinstance(value, bytes) or b"x-death" in dict(properties.headers or ()):
        return None
    match = _PART_PATTERN.fullmatch(value)
    if match is None or int(match[2]) >= int(match[3]):
        return None
    return match[1], int(match[2]), int(match[3])


class PartAssembler:
    """Joins the parts among the deliveries of one queue scan."""

    def __init__(self) -> None:
        self._pending_parts: defaultdict[tuple[bytes, int], dict[int, list[Message]]]
        self._pending_parts = defaultdict(dict)
        """By id and count, then by index."""
        self._part_tags: dict[int, list[int]] = {}

    def join_parts(self, deliveries: list[Message]) -> list[Message]:
        """Return `deliveries` without parts, and with each message that a part has completed.

        A joined message has the position and the delivery tag of the part that arrived last.
        """
        messages = []
        for delivery in deliveries:
            if (header := _parse_part_header(delivery)) is None:
                messages.append(delivery)
            elif message := self._add_part(delivery, *header):
                messages.append(message)
        return messages

    def take_unjoined_parts(self) -> list[Message]:
        """Remove and return the parts of incomplete messages, in delivery order."""
        parts = [
            part
            for parts_by_index in self._pending_parts.values()
            for duplicates in parts_by_index.values()
            for part in duplicates
        ]
        self._pending_parts.clear()
        return sorted(parts, key=lambda part: part.delivery_tag)

    def expand_tags(self, tags: list[int]) -> list[int]:
        """Replace the delivery tag of each joined message with the tags of all its parts."""
        return [part_tag for tag in tags for part_tag in self._part_tags.pop(tag, (tag,))]

    def _add_part(
        self, delivery: Message, message_id: bytes, index: int, part_count: int
    ) -> Message | None:
        parts_by_index = self._pending_parts[message_id, part_count]
        parts_by_index.setdefault(index, []).append(delivery)
        if len(parts_by_index) < part_count:
            return None
        parts = [parts_by_index[index].pop(0) for index in range(part_count)]
        self._pending_parts[message_id, part_count] = {
            index: duplicates for index, duplicates in parts_by_index.items() if duplicates
        }
        self._part_tags[delivery.delivery_tag] = [part.delivery_tag for part in parts]
        return replace(
            delivery,
            properties=Properties(delivery.properties).drop_headers(_PART_HEADER.__eq__).encode(),
            body=b"".join(part.body for part in parts),
            redelivered=max(part.redelivered for part in parts),
        )
