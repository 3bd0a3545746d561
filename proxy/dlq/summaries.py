"""Converts dead letters to JSON-compatible data, individually and in groups. No I/O."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from proxy.amqp import field_tables
from proxy.amqp.frames import ProtocolError
from proxy.amqp.properties import Properties
from proxy.dlq.models import DeadLetter, GroupKey, compute_group_id
from proxy.validation.attribution import UNKNOWN_PRODUCER_LABEL, mask_array_indexes

type SummaryCallback = Callable[[dict[str, Any]], None]
"""Receives the JSON-compatible description of one dead letter."""

MAX_GROUPS = 1000
MAX_PRODUCERS_PER_GROUP = 20
OVERFLOW_TYPE_LABEL = "(others)"
_MAX_TIMESTAMP = 253402300799  # 9999-12-31T23:59:59Z
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_INTEGER_PROPERTIES = ("delivery_mode", "priority", "timestamp")


def format_timestamp(seconds: float | None) -> str | None:
    """Format a Unix time as ISO 8601 in UTC. Return None if it is absent or out of range."""
    return _format_seconds(int(seconds)) if seconds and 0 < seconds <= _MAX_TIMESTAMP else None


@lru_cache(256)
def _format_seconds(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_age(seconds: float) -> str:
    """Format a duration in its largest whole unit, such as `3h`."""
    suffix, unit_seconds = next((unit for unit in _AGE_UNITS if seconds >= unit[1]), ("s", 1))
    return f"{max(0, int(seconds // unit_seconds))}{suffix}"


def format_count(count: int) -> str:
    """Format a count with its noun, such as `1,200 dead letters`."""
    return f"{count:,} dead letter{'s' * (count != 1)}"


def _decode_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _decode_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decode_text(name): _decode_strings(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_decode_strings(item) for item in value]
    return _decode_text(value) if isinstance(value, bytes) else value


def build_summary(dead_letter: DeadLetter, now: float) -> dict[str, Any]:
    """Return the object that `dlq list --json` prints. It contains no data from the body."""
    source, result = dead_letter.source, dead_letter.validation_result
    return {
        "queue": dead_letter.queue,
        "route": dead_letter.route,
        "owner": source.dead_letter.owner or None if source else None,
        "reason": dead_letter.reason,
        "type": dead_letter.type or None,
        "error": dead_letter.error or None,
        "group": dead_letter.group_id,
        "producer": dead_letter.producer,
        "pointer": dead_letter.pointer,
        "trace_id": dead_letter.trace_id,
        "message_id": dead_letter.get_property("message_id"),
        "correlation_id": dead_letter.get_property("correlation_id"),
        "exchange": _decode_text(dead_letter.message.exchange),
        "routing_key": _decode_text(dead_letter.message.routing_key),
        "time": format_timestamp(dead_letter.time),
        "age_seconds": None if dead_letter.time is None else max(0, int(now - dead_letter.time)),
        "attempts": dead_letter.get_integer_header("attempt"),
        "replied": "replied" in dead_letter.gate_headers,
        "passes": result.is_accepted if result else None,
        "bytes": len(dead_letter.message.body),
    }


def decode_headers(properties: Properties) -> dict[str, Any]:
    """Return the headers as JSON-compatible data."""
    headers = {}
    for name, value in properties.headers or ():
        try:
            headers[_decode_text(name)] = _decode_strings(field_tables.decode_value(value))
        except ProtocolError:
            headers[_decode_text(name)] = _decode_text(value)
    return headers


def build_details(dead_letter: DeadLetter) -> dict[str, Any]:
    """Return the history, properties and headers that `dlq show` adds to the summary."""
    properties = Properties(dead_letter.message.properties)
    return {
        "source": dead_letter.declared_source or None,
        "first_failure": format_timestamp((dead_letter.get_integer_header("since") or 0) / 1000),
        "history": [
            {
                "queue": entry.queue,
                "reason": entry.reason,
                "count": entry.count,
                "time": format_timestamp(entry.time),
            }
            for entry in dead_letter.history
        ],
        "properties": {
            name: int.from_bytes(value) if name in _INTEGER_PROPERTIES else _decode_text(value)
            for name, value in properties.fields.items()
        },
        "headers": decode_headers(properties),
    }


@dataclass
class DeadLetterGroup:
    """The dead letters that share a queue, route, reason, type and error."""

    queue: str
    route: str
    reason: str
    type: str
    error: str
    """The error without array indexes and text positions."""
    id: str = ""
    """The value for `--group`. Empty if the group does not correspond to one id."""
    pointer: str | None = None
    """The failing field, without array indexes."""
    producers: Counter[str] = field(default_factory=Counter)
    """The counts of the first MAX_PRODUCERS_PER_GROUP producers, and of OVERFLOW_TYPE_LABEL."""
    count: int = 0
    fixed_count: int = 0
    """How many were rejected by a route, and are accepted by the current schemas."""
    valid_count: int = 0
    oldest_time: float | None = None
    newest_time: float | None = None


class GroupedCounts:
    """Counts dead letters by group.

    Senders control the type names, so beyond MAX_GROUPS new groups ignore the type and the error.
    """

    def __init__(self) -> None:
        self._groups: dict[GroupKey, DeadLetterGroup] = {}

    @property
    def total_count(self) -> int:
        """The number of dead letters in all groups."""
        return sum(group.count for group in self._groups.values())

    def add_dead_letter(self, dead_letter: DeadLetter, error: str | None = None) -> DeadLetterGroup:
        """Count `dead_letter` and return its group. `error` overrides its own error in the key."""
        key, result = dead_letter.get_group_key(error), dead_letter.validation_result
        if key not in self._groups and len(self._groups) >= MAX_GROUPS:
            key = *key[:2], dead_letter.reason[:32], OVERFLOW_TYPE_LABEL, ""
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = DeadLetterGroup(*key)
            if key == dead_letter.get_group_key():
                pointer = dead_letter.pointer
                group.id = compute_group_id(key)
                group.pointer = pointer and mask_array_indexes(pointer)
        producer = dead_letter.producer or UNKNOWN_PRODUCER_LABEL
        if producer not in group.producers and len(group.producers) >= MAX_PRODUCERS_PER_GROUP:
            producer = OVERFLOW_TYPE_LABEL
        group.producers[producer] += 1
        group.count += 1
        group.fixed_count += dead_letter.is_fixed_by_schema
        group.valid_count += bool(result and result.is_accepted)
        if dead_letter.time is not None:
            group.oldest_time = min(dead_letter.time, group.oldest_time or dead_letter.time)
            group.newest_time = max(dead_letter.time, group.newest_time or 0)
        return group

    def get_sorted_groups(self) -> list[DeadLetterGroup]:
        """Return the groups in descending order of count."""
        return sorted(self._groups.values(), key=lambda group: -group.count)
