"""The Confluent wire format prefix: a magic byte, then a schema id (0) or a GUID (1)."""

import uuid

_PREFIX_LENGTHS = frozendict({b"\x00": 5, b"\x01": 17})


def split_prefix(data: bytes) -> tuple[bytes, bytes] | None:
    """Return the prefix and the remaining bytes, or None if `data` has no complete prefix."""
    length = _PREFIX_LENGTHS.get(data[:1])
    if length is None or len(data) < length:
        return None
    return data[:length], data[length:]


def format_schema_id(prefix: bytes) -> str:
    """Format a prefix as `id:<number>` or `guid:<uuid>`."""
    if prefix[0]:
        return f"guid:{uuid.UUID(bytes=prefix[1:])}"
    return f"id:{int.from_bytes(prefix[1:])}"
