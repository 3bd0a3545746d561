"""Field tables in RabbitMQ's dialect. Values stay encoded until `decode_value` is called."""

from collections.abc import Container, Mapping
from decimal import Decimal
from struct import Struct
from typing import Any

from proxy.amqp.frames import ProtocolError

MAX_DEPTH = 32

_NUMERIC_FORMATS = frozendict(
    (ord(type_code), Struct(">" + struct_code))
    for type_code, struct_code in zip("tbBsuIilLfdT", "?bBhHiIqqfdQ", strict=True)
)
_FIXED_SIZES = frozendict(
    {type_code: layout.size for type_code, layout in _NUMERIC_FORMATS.items()}
    | {ord("D"): 5, ord("V"): 0}
)
_LENGTH_BYTES = tuple(length.to_bytes() for length in range(256))
_LONG_STRING = ord("S")
_LENGTH_PREFIXED_TYPES = frozenset(b"SxAF")
_unpack_value_length = Struct(">xI").unpack_from


def _find_value_end(data: bytes, offset: int, limit: int) -> int:
    type_code = data[offset] if offset < limit else 0
    if type_code in _LENGTH_PREFIXED_TYPES:
        end = offset + 5 + int.from_bytes(data[offset + 1 : offset + 5])
    elif type_code in _FIXED_SIZES:
        end = offset + 1 + _FIXED_SIZES[type_code]
    else:
        raise ProtocolError(f"a field table has a value of unknown type {type_code:#04x}")
    if end > limit:
        raise ProtocolError("a field table is truncated")
    return end


def find_entries(
    data: bytes, offset: int, limit: int, names: Container[bytes]
) -> tuple[tuple[bytes, bytes], ...]:
    """Return the last entry for each of `names` in the table at `data[offset:limit]`."""
    entries = {}
    while offset < limit:
        start = offset + 1 + data[offset]
        name = data[offset + 1 : start]
        # Most header values are long strings, so that case avoids a call.
        offset = (
            start + 5 + _unpack_value_length(data, start)[0]
            if data[start] == _LONG_STRING
            else _find_value_end(data, start, limit)
        )
        if name in names:
            entries[name] = data[start:offset]
    return tuple(entries.items())


def split_table(table: bytes) -> list[tuple[bytes, bytes]]:
    """Return the name and encoded value of each entry, in order, including duplicates."""
    entries, offset, size = [], 0, len(table)
    while offset < size:
        start = offset + 1 + table[offset]
        # A long string that fits in the table, the usual value, avoids a call.
        if not (
            start + 5 <= size
            and table[start] == _LONG_STRING
            and (end := start + 5 + _unpack_value_length(table, start)[0]) <= size
        ):
            end = _find_value_end(table, start, size)
        entries.append((table[offset + 1 : start], table[start:end]))
        offset = end
    return entries


def join_table(entries: list[tuple[bytes, bytes]]) -> bytes:
    """Encode `entries` as a table without a length prefix: the inverse of `split_table`."""
    parts: list[bytes] = []
    for name, value in entries:
        parts += (_LENGTH_BYTES[len(name)], name, value)
    return b"".join(parts)


def encode_string_value(text: bytes) -> bytes:
    """Encode `text` as a field value of type long string."""
    return b"S" + len(text).to_bytes(4) + text


def encode_table(arguments: Mapping[str, bool | int | float | str]) -> bytes:
    """Encode a flat table with its length prefix, for use as a method argument."""

    def encode_value(value: bool | int | float | str) -> bytes:
        if isinstance(value, str):
            return encode_string_value(value.encode())
        type_code = ord("t" if isinstance(value, bool) else "l" if isinstance(value, int) else "d")
        return bytes((type_code,)) + _NUMERIC_FORMATS[type_code].pack(value)

    table = join_table([(name.encode(), encode_value(value)) for name, value in arguments.items()])
    return len(table).to_bytes(4) + table


def decode_value(value: bytes, depth: int = 0) -> Any:
    """Decode a field value.

    Strings and names are returned as bytes, timestamps as integers, and containers nested deeper
    than MAX_DEPTH as None.
    """
    type_code = value[0]
    if type_code in _NUMERIC_FORMATS:
        return _NUMERIC_FORMATS[type_code].unpack_from(value, 1)[0]
    if type_code in b"Sx":
        return value[5:]
    if type_code == ord("D"):
        return Decimal(int.from_bytes(value[2:], signed=True)).scaleb(-value[1])
    if type_code == ord("V") or depth >= MAX_DEPTH:
        return None
    if type_code == ord("F"):
        return {name: decode_value(entry, depth + 1) for name, entry in split_table(value[5:])}
    items, offset = [], 5
    while offset < len(value):
        end = _find_value_end(value, offset, len(value))
        items.append(decode_value(value[offset:end], depth + 1))
        offset = end
    return items
