"""Reads selected properties of a message and skips the others.

This runs for each message, so the offset arithmetic is inlined. A property test checks that it
agrees with `properties.py`.
"""

from collections.abc import Iterable
from struct import Struct
from struct import error as StructError
from typing import Any

from proxy.amqp import field_tables, properties
from proxy.amqp.frames import ProtocolError

GATE_HEADER_PREFIX = b"x-gate-"
DELIVERY_COUNT_HEADER = b"x-delivery-count"
ACQUIRED_COUNT_HEADER = b"x-acquired-count"
REDELIVERY_HEADERS = frozenset({DELIVERY_COUNT_HEADER, ACQUIRED_COUNT_HEADER})
"""The headers that a quorum queue adds to a redelivery. RabbitMQ 4.3 added the second."""

_MAX_CACHE_ENTRIES = 8192
_MAX_CACHED_HEADER_BYTES = 1024
# frame_max is at least 4096, and the properties after the headers take at most 2058 bytes.
_MAX_SAFE_HEADERS_END = 2000
_INLINED_FIELDS = frozenset({"content_type", "content_encoding", "type", "user_id", "app_id"})
_unpack_length = Struct(">I").unpack_from


class SelectedProperties:
    """The requested fields and headers. Messages with equal values share one instance."""

    __slots__ = ("cached_plan", "fields", "headers", "requires_slow_path")

    def __init__(
        self, fields: dict[str, bytes], headers: dict[bytes, Any], requires_slow_path: bool
    ) -> None:
        self.fields = fields
        self.headers = headers
        """Header values, decoded by `field_tables.decode_value`."""
        self.requires_slow_path = requires_slow_path
        """False if the properties can be forwarded unchanged. True if they may have a `user_id`,
        a redelivery header or an `x-gate-*` header, or may not fit in a frame."""
        self.cached_plan: Any = None
        """A slot in which the reader's owner caches a value derived from these properties."""


class PropertyReader:
    """Reads `fields` and `headers`, and caches the result for each distinct combination of values.

    Request only values that many messages share: a unique id would make every lookup a cache miss.
    """

    def __init__(self, fields: Iterable[str] = (), headers: Iterable[bytes] = ()) -> None:
        self._fields = frozenset(fields)
        self._headers = frozenset(headers)
        self._reads_ids = not self._fields.isdisjoint({"user_id", "app_id"})
        self._suffix_flags = 0x38 if self._reads_ids else 0x20 if "type" in self._fields else 0
        """The flags of the last properties that are read: `type`, `user_id` and `app_id`."""
        self._reads_other_fields = bool(self._fields - _INLINED_FIELDS)
        self._cache: dict[object, SelectedProperties] = {}

    def read_properties(self, data: bytes) -> SelectedProperties:
        """Return the selected values in `data`. Raises ProtocolError if `data` is malformed."""
        try:
            high_flags, low_flags, offset = data[0], data[1], 2
            if high_flags & 0x80:  # content_type
                offset += 1 + data[offset]
            if high_flags & 0x40:  # content_encoding
                offset += 1 + data[offset]
            prefix = data[:offset]
            requires_slow_path = low_flags & 0x10  # user_id
            header_entries = None
            if high_flags & 0x20:
                start = offset + 4
                offset = start + _unpack_length(data, offset)[0]
                if offset > _MAX_SAFE_HEADERS_END or (
                    data.find(b"x-", start, offset) > 0 and _may_have_added_headers(data)
                ):
                    requires_slow_path = 1
                if self._headers:
                    header_entries = field_tables.find_entries(data, start, offset, self._headers)
            suffix = None
            if low_flags & self._suffix_flags:
                offset += (high_flags >> 4 & 1) + (high_flags >> 3 & 1)  # delivery_mode, priority
                if high_flags & 0x04:  # correlation_id
                    offset += 1 + data[offset]
                if high_flags & 0x02:  # reply_to
                    offset += 1 + data[offset]
                if high_flags & 0x01:  # expiration
                    offset += 1 + data[offset]
                if low_flags & 0x80:  # message_id
                    offset += 1 + data[offset]
                if low_flags & 0x40:  # timestamp
                    offset += 8
                suffix = data[offset : None if self._reads_ids else offset + 1 + data[offset]]
        except IndexError, StructError:
            raise ProtocolError("the properties are truncated") from None
        cache_key = (
            prefix,
            suffix,
            requires_slow_path,
            header_entries,
            self._reads_other_fields and tuple(self._extract_fields(data).values()),
        )
        return self._cache.get(cache_key) or self._decode_and_cache(
            cache_key, data, header_entries or (), bool(requires_slow_path)
        )

    def _extract_fields(self, data: bytes) -> dict[str, bytes]:
        fields = properties.split_properties(data)
        return {name: value for name, value in fields.items() if name in self._fields}

    def _decode_and_cache(
        self,
        cache_key: object,
        data: bytes,
        header_entries: tuple[tuple[bytes, bytes], ...],
        requires_slow_path: bool,
    ) -> SelectedProperties:
        selected = SelectedProperties(
            self._extract_fields(data),
            {name: field_tables.decode_value(value) for name, value in header_entries},
            requires_slow_path,
        )
        if len(self._cache) >= _MAX_CACHE_ENTRIES:
            self._cache.clear()
        if sum(len(value) for _, value in header_entries) <= _MAX_CACHED_HEADER_BYTES:
            self._cache[cache_key] = selected
        return selected


def _may_have_added_headers(data: bytes) -> bool:
    return (
        GATE_HEADER_PREFIX in data or DELIVERY_COUNT_HEADER in data or ACQUIRED_COUNT_HEADER in data
    )
