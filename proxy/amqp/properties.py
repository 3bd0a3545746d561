"""Message properties. Decoding and re-encoding them yields the same bytes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self

from proxy.amqp import field_tables
from proxy.amqp.frames import Message, ProtocolError

# For each property: its flag, its fixed size (or 0), and the size of its length prefix (or 0).
_PROPERTY_LAYOUT = frozendict(
    {
        "content_type": (0x8000, 0, 1),
        "content_encoding": (0x4000, 0, 1),
        "headers": (0x2000, 0, 4),
        "delivery_mode": (0x1000, 1, 0),
        "priority": (0x0800, 1, 0),
        "correlation_id": (0x0400, 0, 1),
        "reply_to": (0x0200, 0, 1),
        "expiration": (0x0100, 0, 1),
        "message_id": (0x0080, 0, 1),
        "timestamp": (0x0040, 8, 0),
        "type": (0x0020, 0, 1),
        "user_id": (0x0010, 0, 1),
        "app_id": (0x0008, 0, 1),
        "cluster_id": (0x0004, 0, 1),
    }
)
_PRIORITY_FLAG = _PROPERTY_LAYOUT["priority"][0] >> 8
EMPTY_PROPERTIES = b"\x00\x00"
ROUTING_HEADERS = (b"CC", b"BCC")
"""The headers that contain additional routing keys."""


@lru_cache(64)
def _list_present_properties(flags: bytes) -> list[tuple[str, int]]:
    """Return the name and the fixed size (or 0) of each property that `flags` sets."""
    return [
        (name, fixed_size)
        for name, (flag, fixed_size, _) in _PROPERTY_LAYOUT.items()
        if int.from_bytes(flags) & flag
    ]


def split_properties(data: bytes) -> dict[str, bytes]:
    """Return the encoded value of each property in `data`. Raises ProtocolError."""
    fields, end = {}, 2
    try:
        for name, fixed_size in _list_present_properties(data[:2]):
            if fixed_size:
                start, end = end, end + fixed_size
            elif name == "headers":
                start, end = end + 4, end + 4 + int.from_bytes(data[end : end + 4])
            else:
                start, end = end + 1, end + 1 + data[end]
            fields[name] = data[start:end]
    except IndexError:
        raise ProtocolError("the properties are truncated") from None
    if fields and end > len(data):
        raise ProtocolError("the properties are truncated")
    return fields


def _join_properties(fields: dict[str, bytes]) -> bytes:
    flags, layout = _get_encoding_layout(tuple(fields))
    parts = [flags]
    for name, length_size in layout:
        value = fields[name]
        parts += (len(value).to_bytes(length_size) if length_size else b"", value)
    return b"".join(parts)


@lru_cache(64)
def _get_encoding_layout(names: tuple[str, ...]) -> tuple[bytes, list[tuple[str, int]]]:
    """Return the flags for `names`, and each name and its length prefix size in wire order."""
    present = {name: layout for name, layout in _PROPERTY_LAYOUT.items() if name in names}
    flags = sum(flag for flag, _, _ in present.values())
    return flags.to_bytes(2), [(name, size) for name, (_, _, size) in present.items()]


def read_priority(data: bytes) -> int | None:
    """Return the priority in the encoded properties `data`, or None if there is none."""
    if data[0] & _PRIORITY_FLAG:
        return split_properties(data)["priority"][0]
    return None


class Properties:
    """Mutable, decoded properties. For read-only access PropertyReader is faster."""

    __slots__ = ("fields", "headers")

    def __init__(self, data: bytes = EMPTY_PROPERTIES) -> None:
        self.fields = split_properties(data)
        """The encoded value of each property except `headers`."""
        table = self.fields.pop("headers", None)
        self.headers = None if table is None else field_tables.split_table(table)
        """Header names and encoded values. None means no table, which is not an empty table."""

    def get_header(self, name: bytes) -> Any:
        """Return the decoded value of the last header named `name`, or None."""
        for key, value in reversed(self.headers or ()):
            if key == name:
                return field_tables.decode_value(value)
        return None

    def add_header(self, name: bytes, text: bytes) -> Self:
        """Append a header with a long-string value."""
        if self.headers is None:
            self.headers = []
        self.headers.append((name, field_tables.encode_string_value(text)))
        return self

    def drop_headers(self, should_drop: Callable[[bytes], bool]) -> Self:
        """Remove the headers whose name satisfies `should_drop`, and the table if none remain."""
        if self.headers:
            self.headers = [entry for entry in self.headers if not should_drop(entry[0])] or None
        return self

    def encode(self) -> bytes:
        """Return the properties in wire format, starting at the property flags."""
        fields = self.fields
        if self.headers is not None:
            fields = {**fields, "headers": field_tables.join_table(self.headers)}
        return _join_properties(fields)


def get_routing_keys(message: Message) -> list[bytes]:
    """Return the routing key of `message`, followed by the keys in its CC and BCC headers."""
    routing_keys = [message.routing_key]
    if b"CCA" in message.properties:  # The end of either header name, then the array type code.
        for name, value in Properties(message.properties).headers or ():
            if name in ROUTING_HEADERS and value[:1] == b"A":
                routing_keys += (
                    key for key in field_tables.decode_value(value) if isinstance(key, bytes)
                )
    return routing_keys
