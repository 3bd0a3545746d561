"""Reads the Protobuf wire format where the runtime hides it: in fields that it treats as unknown.

The runtime stores a declared field that has the wrong wire type among the unknown fields, so a
consumer would silently read the default value.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from proxy.schemas.protobuf.descriptors import get_map_value_field, get_pointer_token, iter_fields

type FieldError = tuple[str, str]
"""A JSON pointer into the decoded message, and the violated rule."""

_MAX_VARINT_BYTES = 10
_MAX_MESSAGE_INDEXES = 100


class WireType(IntEnum):
    """The low three bits of a tag."""

    VARINT = 0
    I64 = 1
    LEN = 2
    SGROUP = 3
    EGROUP = 4
    I32 = 5


_WIRE_TYPES = frozendict(
    {
        getattr(FieldDescriptor, f"TYPE_{name}"): wire_type
        for wire_type, names in (
            (WireType.I64, ("DOUBLE", "FIXED64", "SFIXED64")),
            (WireType.LEN, ("STRING", "BYTES", "MESSAGE")),
            (WireType.SGROUP, ("GROUP",)),
            (WireType.I32, ("FLOAT", "FIXED32", "SFIXED32")),
        )
        for name in names
    }
)


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset after it. Raises ValueError."""
    value = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a varint is truncated or too long")


def split_message_indexes(payload: bytes) -> tuple[list[int], int]:
    """Return the message indexes that follow a Confluent prefix, and their size in bytes.

    Raises ValueError.
    """
    values, (count, offset) = [], read_varint(payload, 0)
    if count <= 2 * _MAX_MESSAGE_INDEXES:
        for _ in range(count // 2):
            value, offset = read_varint(payload, offset)
            values.append(value)
        # The varints are zigzag-encoded, so an odd one is negative.
        if not any(value % 2 for value in (count, *values)):
            return [value // 2 for value in values] or [0], offset
    raise ValueError("a message index or their count is out of range")


def iter_records(data: bytes, offset: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the tag, value offset and end offset of each field in data that the runtime parsed.

    A group is one record, whose value includes its end tag. Iteration stops after an end tag.
    """
    while offset < end:
        if (tag := data[offset]) < 0x80:
            offset += 1
        else:
            tag, offset = read_varint(data, offset)
        start, wire_type = offset, tag & 7
        # The wire types are literals, because enum members take three times as long to compare.
        if wire_type == 0:
            while data[offset] > 0x7F:
                offset += 1
            offset += 1
        elif wire_type == 2:
            if (length := data[offset]) < 0x80:
                start += 1
            else:
                length, start = read_varint(data, offset)
            offset = start + length
        elif wire_type == 3:
            for record in iter_records(data, start, end):
                offset = record[2]
        elif wire_type == 4:
            end = offset
        else:
            offset += 8 if wire_type == 1 else 4
        yield tag, start, offset


def remove_field(data: bytes, number: int) -> bytes:
    """Return the serialized message `data` without any top-level record of field `number`."""
    parts, start = [], 0
    for tag, _, end in iter_records(data, 0, len(data)):
        if tag >> 3 != number:
            parts.append(data[start:end])
        start = end
    return b"".join(parts)


type _TagTable = dict[int, FieldDescriptor | None]
"""The valid tags of a message type. The value is the field, if its type is a message."""


class WireScanner:
    """Finds fields with a wrong wire type, and optionally undeclared ones, at any depth."""

    def __init__(self, rejects_unknown_fields: bool) -> None:
        self._rejects_unknown_fields = rejects_unknown_fields
        self._tag_tables: dict[Descriptor, _TagTable] = {}

    def iter_errors(
        self, descriptor: Descriptor, data: bytes, start: int, end: int
    ) -> Iterator[FieldError]:
        """Yield the errors of the message in `data[start:end]`. A map key appears as `*`."""
        table = self._get_tag_table(descriptor)
        item_counts: dict[int, int] = {}
        for tag, value_start, value_end in iter_records(data, start, end):
            if tag not in table:
                if error := self._describe_tag(descriptor, tag):
                    yield error
            elif field := table[tag]:
                index = item_counts[tag] = item_counts.get(tag, -1) + 1
                if value_start == value_end:
                    continue
                assert field.message_type
                for pointer, rule in self.iter_errors(
                    field.message_type, data, value_start, value_end
                ):
                    is_list = field.is_repeated and not get_map_value_field(field)
                    yield _get_field_pointer(field) + (f"/{index}" * is_list) + pointer, rule

    def count_values(self, descriptor: Descriptor, data: bytes, limit: int) -> int:
        """Return the number of declared fields in all nested messages, stopping above `limit`."""
        pending = [(descriptor, 0, len(data))]
        total = len(descriptor.fields)
        while pending:
            descriptor, start, end = pending.pop()
            table = self._get_tag_table(descriptor)
            for tag, value_start, value_end in iter_records(data, start, end):
                total += 1
                if (field := table.get(tag)) and field.message_type:
                    total += len(field.message_type.fields)
                    pending.append((field.message_type, value_start, value_end))
                if total > limit:
                    return total
        return total

    def _get_tag_table(self, descriptor: Descriptor) -> _TagTable:
        if (table := self._tag_tables.get(descriptor)) is None:
            table = self._tag_tables[descriptor] = {}
            for field in iter_fields(descriptor):
                wire_type = _WIRE_TYPES.get(field.type, WireType.VARINT)
                table[field.number << 3 | wire_type] = field if field.message_type else None
                if field.is_repeated and not field.message_type:
                    table[field.number << 3 | WireType.LEN] = None
        return table

    def _describe_tag(self, descriptor: Descriptor, tag: int) -> FieldError | None:
        """Return the error for a tag that is not in the table of `descriptor`, if it is one."""
        number, wire_type = tag >> 3, tag & 7
        if wire_type == WireType.EGROUP:
            return None
        field = descriptor.fields_by_number.get(number)
        if field is None and descriptor.extension_ranges:
            with suppress(KeyError):
                field = descriptor.file.pool.FindExtensionByNumber(descriptor, number)
        if field:
            expected = _WIRE_TYPES.get(field.type, WireType.VARINT)
            rule = f"wire_type: must be {expected.name}, not {WireType(wire_type).name}"
            return _get_field_pointer(field), rule
        # The runtime treats a map entry with a third field as unknown, and applies no rule to it.
        if self._rejects_unknown_fields or descriptor.GetOptions().map_entry:
            return "/*", "unknown_fields: the field number is not declared"
        return None


def _get_field_pointer(field: FieldDescriptor) -> str:
    is_in_map = field.containing_type and field.containing_type.GetOptions().map_entry
    return "/*" if is_in_map else f"/{get_pointer_token(field)}"
