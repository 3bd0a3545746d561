"""Parses a message of a dead-letter queue into its original form, source and reason. No I/O."""

import contextlib
import hashlib
from functools import lru_cache
from typing import Any

import msgspec

from proxy.amqp.frames import Message, ProtocolError
from proxy.amqp.properties import Properties
from proxy.broker import dead_letter_format, topology_spec
from proxy.broker.dead_letter_format import GateHeaders, XDeathEntry
from proxy.config.edge import GuardSettings
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings, SourceSettings
from proxy.dlq import rotation_format
from proxy.schemas.result import (
    UNKNOWN_TYPE_LABEL,
    DeadLetterReason,
    ValidationResult,
    mask_error_positions,
)
from proxy.validation.attribution import ProducerReader, get_failing_field, read_trace_context

REJECTED_REASON = "rejected"
"""A consumer rejected the message, and revalidation finds no error."""
UNKNOWN_REASON = "unknown"
"""Neither the gate nor the broker dead-lettered the message."""
LOST_REASON_ERROR = "rejected by the route; basic.reject does not record the error"
GROUP_ID_LENGTH = 10

type GroupKey = tuple[str, str, str, str, str]
"""The queue, route, reason, type, and error without positions."""
_mask_error_positions = lru_cache(256)(mask_error_positions)


class HistoryEntry(msgspec.Struct, gc=False):
    """How many times the broker dead-lettered a message from one queue for one reason."""

    queue: str = msgspec.field(name="queue")
    reason: str = msgspec.field(name="reason")
    count: int = msgspec.field(name="count")
    time: int = msgspec.field(name="time")


class DeadLetter(msgspec.Struct, gc=False):
    """A message in a dead-letter queue, with the metadata parsed from its headers."""

    queue: str
    """The name of the dead-letter queue."""
    stored: Message
    """The message as it first arrived in the dead-letter queue."""
    message: Message
    """The message as its producer published it."""
    properties: dict[str, bytes]
    """The basic properties other than the headers."""
    source: SourceSettings | None = None
    """The route, retry or guard, if it is configured with this dead-letter queue."""
    declared_source: str = ""
    """The route or queue name in the headers, which a sender can forge."""
    reason: str = UNKNOWN_REASON
    type: str = ""
    error: str = ""
    time: float | None = None
    gate_headers: GateHeaders = {}
    """Only the headers that the gate itself wrote."""
    x_death_entries: list[XDeathEntry] = []
    has_malformed_headers: bool = False
    validation_result: ValidationResult | None = None
    """The result against the current schemas. None if there is no validator or no schema."""
    producer: str | None = None
    changes: list[dict[str, Any]] | None = None
    """The changes of a correction, if a preview chose this dead letter as a sample."""

    @property
    def route(self) -> str | None:
        """The name of `source`."""
        return self.source.name if self.source else None

    @property
    def pointer(self) -> str | None:
        """The JSON pointer to the field that `error` is about, or None if it is about no field."""
        result = self.validation_result
        if result and result.error == self.error:
            pointer, rule = result.pointer, result.rule
        elif self.error.startswith("/"):
            pointer, _, rule = self.error.partition(": ")
        else:
            pointer, rule = "", self.error
        if pointer or self.reason == DeadLetterReason.SCHEMA_VIOLATION:
            return get_failing_field(pointer, rule)
        return None

    @property
    def trace_id(self) -> str | None:
        """The trace id in the `traceparent` header."""
        context = read_trace_context(self.message)
        return context.trace_id if context else None

    @property
    def group_id(self) -> str:
        """The id of the group that `dlq list` counts this dead letter in."""
        return compute_group_id(self.get_group_key())

    @property
    def history(self) -> list[HistoryEntry]:
        """The dead-lettering events, newest first."""
        entries = [
            HistoryEntry(entry.queue, entry.reason, entry.count, entry.time)
            for entry in self.x_death_entries
        ]
        if not entries and "history" in self.gate_headers:
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                return msgspec.json.decode(self.gate_headers["history"], type=list[HistoryEntry])
        return entries

    @property
    def is_reply(self) -> bool:
        """Whether this is an RPC reply. Its guard's schema and target apply only to requests."""
        return self.gate_headers.get("rpc") == "reply"

    @property
    def is_reason_lost(self) -> bool:
        """Whether a route rejected the message for an error that validation no longer finds."""
        return self.reason == REJECTED_REASON and isinstance(self.source, RouteSettings)

    @property
    def is_fixed_by_schema(self) -> bool:
        """Whether a route rejected the message, and the current schemas accept it."""
        result = self.validation_result
        return bool(self.is_reason_lost and result and result.is_accepted)

    def get_group_key(self, error: str | None = None) -> GroupKey:
        """Return the values that a group shares. `error` replaces the dead letter's own error."""
        error = _mask_error_positions(self.error if error is None else error)
        return self.queue, self.route or "", self.reason, self.type, error

    def get_property(self, name: str) -> str | None:
        """Return the basic property `name` as text, or None if it is absent."""
        value = self.properties.get(name)
        return None if value is None else value.decode(errors="backslashreplace")

    def get_integer_header(self, name: str) -> int | None:
        """Return the gate header `name` as an integer, or None if it is absent or malformed."""
        text = self.gate_headers.get(name, "")
        return int(text) if text.isdecimal() and len(text) < 15 else None

    def compute_fingerprint(self) -> bytes:
        """Return a digest that is equal in every process, and before and after a rotation."""
        message = self.message
        identity = (self.queue, self.time, message.routing_key, message.body, self.properties)
        encoded = msgspec.msgpack.encode(identity, order="deterministic")
        return hashlib.blake2b(encoded, digest_size=16).digest()

    def apply_validation_result(self, result: ValidationResult) -> None:
        """Store `result`, and take from it the type, reason and error that the headers lack."""
        self.validation_result = result
        if not self.gate_headers.get("type"):
            type_name = result.declared_type or result.type
            self.type = self.type if type_name == UNKNOWN_TYPE_LABEL else type_name
        if self.reason in (REJECTED_REASON, UNKNOWN_REASON) and result.reason:
            self.reason, self.error = result.reason.value, result.error


@lru_cache(256)
def compute_group_id(key: GroupKey) -> str:
    """Return a short hexadecimal digest of `key` that is equal in every process."""
    return hashlib.blake2b(msgspec.json.encode(key), digest_size=GROUP_ID_LENGTH // 2).hexdigest()


@lru_cache(256)
def _parse_x_death(header_value: bytes) -> list[XDeathEntry]:
    """Cached: decoding is slow, and messages dead-lettered in one second often share the value."""
    properties = Properties()
    properties.headers = [(b"x-death", header_value)]
    return dead_letter_format.parse_x_death(Message(b"", b"", properties.encode(), b""))


class DeadLetterParser:
    """Parses the messages of one dead-letter queue.

    A header can select only among the sources that are configured with that queue. A dead letter
    that matches none of them is assigned to `default_source`.
    """

    def __init__(
        self, settings: Settings, queue: str, default_source: SourceSettings | None = None
    ) -> None:
        self._queue, self._default_source = queue, default_source
        self.sources = [source for source in settings.sources if source.dead_letter.queue == queue]
        self._sources_by_name = {source.name: source for source in self.sources}
        # For a shared queue, the precedence is route, retry, guard.
        self._sources_by_queue = {
            source.queue: source for source in reversed(self.sources) if source.queue
        }
        self._retries_by_rejected_queue = {
            topology_spec.get_consumed_queue_name(source): source
            for source in self.sources
            if isinstance(source, RetrySettings)
        }
        self._default_producer_reader = ProducerReader()
        self._producer_readers: dict[str | None, ProducerReader] = {
            source.name: ProducerReader(source.producer)
            for source in settings.sources
            if not isinstance(source, RetrySettings)
        }
        self._route_output_exchanges = frozenset(
            topology_spec.get_output_exchange_name(route).encode() for route in settings.routes
        )

    def parse_delivery(self, delivery: Message) -> DeadLetter:
        """Parse `delivery`. Malformed headers set `has_malformed_headers` and do not raise."""
        stored, properties = rotation_format.decode_rotated_message(delivery)
        headers = dict(properties.headers or ())
        dead_letter = DeadLetter(self._queue, stored, stored, properties.fields.copy())
        try:
            if b"x-death" in headers and (entries := _parse_x_death(headers[b"x-death"])):
                self._apply_x_death(dead_letter, properties, entries)
            elif b"x-gate-reason" in headers and b"x-death" not in headers:
                self._apply_gate_headers(dead_letter, properties)
            else:
                dead_letter.message = dead_letter_format.strip_gate_headers(stored)
        except ProtocolError:
            dead_letter.has_malformed_headers = True
        dead_letter.source = dead_letter.source or self._default_source
        dead_letter.type = dead_letter.type or dead_letter.get_property("type") or ""
        reader = self._producer_readers.get(dead_letter.route, self._default_producer_reader)
        producer = reader.read_producer(dead_letter.message)
        dead_letter.producer = producer or dead_letter.gate_headers.get("login")
        return dead_letter

    def _apply_gate_headers(self, dead_letter: DeadLetter, properties: Properties) -> None:
        """Fill in a dead letter that the gate published."""
        dead_letter.message, headers = dead_letter_format.decode_stored_message(
            dead_letter.stored, properties
        )
        dead_letter.gate_headers = headers
        dead_letter.declared_source = headers.get("route", "")
        dead_letter.source = self._sources_by_name.get(dead_letter.declared_source)
        dead_letter.reason = headers.get("reason", UNKNOWN_REASON)
        dead_letter.error = headers.get("error", "")
        type_name = headers.get("type", "")
        dead_letter.type = "" if type_name == UNKNOWN_TYPE_LABEL else type_name
        if (milliseconds := dead_letter.get_integer_header("time")) is not None:
            dead_letter.time = milliseconds / 1000

    def _apply_x_death(
        self, dead_letter: DeadLetter, properties: Properties, entries: list[XDeathEntry]
    ) -> None:
        """Fill in a dead letter that the broker dead-lettered."""
        entry = latest = entries[0]
        dead_letter.x_death_entries = entries
        dead_letter.declared_source, dead_letter.reason = latest.queue, latest.reason
        dead_letter.time = latest.time or None
        if retry := self._retries_by_rejected_queue.get(latest.queue):
            dead_letter.source = retry
            entry = next((other for other in entries if other.queue == retry.queue), latest)
            if entry.reason in dead_letter_format.BROKER_REASONS:
                dead_letter.reason = entry.reason
        else:
            dead_letter.source = self._sources_by_queue.get(latest.queue)
        source = dead_letter.source
        dead_letter.error = f"dead-lettered by the broker from queue {latest.queue!r}"
        if dead_letter.is_reason_lost:
            dead_letter.error = LOST_REASON_ERROR
        was_delayed = bool(
            source
            and source.queue
            and dead_letter_format.has_returned_from_delay(source.queue, entry, entries)
        )
        was_relayed = (
            isinstance(source, RetrySettings | GuardSettings)
            and entry.exchange in self._route_output_exchanges
        )
        dead_letter.message, headers = dead_letter_format.restore_dead_lettered_message(
            dead_letter.stored,
            entry,
            was_delayed=was_delayed,
            keep_user_id=was_relayed,
            properties=properties,
        )
        dead_letter.gate_headers = {
            name: headers[name] for name in ("attempt", "since") if name in headers
        }
