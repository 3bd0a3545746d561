"""The format of messages in delay queues and dead-letter queues. No I/O.

This is a persisted format: every later release must decode what this one writes.

A stored message is the original plus `x-gate-*` headers. Properties that the broker would act on
are moved into those headers: `expiration` would shorten a delay or delete a dead letter, `CC` and
`BCC` would route a dead letter to other queues, and a publisher's `x-death` would be mistaken for
the broker's. In a dead-letter queue, a message with `x-death` was therefore dead-lettered by the
broker, and a message without it was published by the gate.
"""

import base64
import binascii
import re
import string
import time
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

from msgspec.structs import replace

from proxy.amqp import field_tables
from proxy.amqp.frames import Message, ProtocolError, fits_in_frame
from proxy.amqp.properties import ROUTING_HEADERS, Properties
from proxy.amqp.property_reader import GATE_HEADER_PREFIX, REDELIVERY_HEADERS
from proxy.broker import topology_spec
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.config.routes import DeadLetterSettings
from proxy.schemas.result import DeadLetterReason, ValidationResult

GateHeaders = dict[str, str]
"""The `x-gate-*` headers, keyed by name without that prefix."""

USER_ID_HEADER = b"x-gate-user-id"
BROKER_REASONS = frozendict(
    {
        "expired": DeadLetterReason.EXPIRED,
        "maxlen": DeadLetterReason.MAXLEN,
        "delivery_limit": DeadLetterReason.DELIVERY_LIMIT,
    }
)
"""The dead-letter reason for each `x-death` reason other than a reject."""

_DEATH_HEADER_PREFIXES = (b"x-first-death-", b"x-last-death-")
_UNSAFE_TO_REJECT_PATTERN = re.compile(rb"x-(?:gate-|death|first-death-|last-death-)")
_IDENTIFYING_PROPERTIES = ("message_id", "correlation_id", "type", "delivery_mode")
_UNQUOTED_CHARACTERS = string.punctuation.replace("%", "") + " "
_X_DEATH_RESERVED_BYTES = 4096
_MAX_HEADER_TABLE_BYTES = 1 << 24
_MAX_DECOMPRESSED_MESSAGE_BYTES = 1 << 29
_unquote_with_cache = lru_cache(256)(unquote_to_bytes)


@dataclass(frozen=True)
class XDeathEntry:
    """An entry of `x-death`. Trust it only on a message that the broker has just dead-lettered."""

    queue: str
    reason: str
    count: int
    time: int
    exchange: bytes
    routing_key: bytes
    expiration: bytes


def _is_death_header(name: bytes) -> bool:
    return name == b"x-death" or name.startswith(_DEATH_HEADER_PREFIXES)


def _is_added_header(name: bytes) -> bool:
    return name in REDELIVERY_HEADERS or name.startswith(GATE_HEADER_PREFIX)


@lru_cache(256)
def _is_storage_header(name: bytes) -> bool:
    return (_is_added_header(name) and name != USER_ID_HEADER) or _is_death_header(name)


@lru_cache(256)
def _is_untrusted_header(name: bytes) -> bool:
    return _is_storage_header(name) or name == USER_ID_HEADER


@lru_cache(256)
def _get_gate_header_key(name: bytes) -> str | None:
    """Return the key of the header `name` in GateHeaders, or None if it has none."""
    if name.startswith(GATE_HEADER_PREFIX) and name != USER_ID_HEADER:
        return name.removeprefix(GATE_HEADER_PREFIX).decode(errors="replace")
    return None


def strip_gate_headers(message: Message) -> Message:
    """Return `message` without the broker's redelivery headers and any `x-gate-*` header."""
    return replace(
        message, properties=Properties(message.properties).drop_headers(_is_added_header).encode()
    )


def is_safe_to_reject(message: Message) -> bool:
    """Return whether a reject preserves `message` and leaves no header that `dlq` would misread."""
    # An alternation without a common prefix would be several times slower.
    if not (
        b"\x02CC" in message.properties or _UNSAFE_TO_REJECT_PATTERN.search(message.properties)
    ):
        return True
    return not any(
        name == b"CC" or name.startswith(GATE_HEADER_PREFIX) or _is_death_header(name)
        for name, _ in Properties(message.properties).headers or ()
    )


def encode_delayed_properties(
    message: Message, gate_headers: GateHeaders, frame_max: int, *, preserve_header_order: bool
) -> bytes | None:
    """Return the properties for a delay queue, or None if they would not fit in a frame.

    The broker reorders headers when it dead-letters a message. With `preserve_header_order`,
    `decode_stored_message` restores the original order.
    """
    properties = _add_gate_headers(
        message,
        gate_headers,
        drop_routing_headers=False,
        save_original_headers=preserve_header_order,
    ).encode()
    return properties if fits_in_frame(properties, frame_max - _X_DEATH_RESERVED_BYTES) else None


def build_dead_letter_headers(source_name: str, result: ValidationResult) -> GateHeaders:
    """Return the headers of every dead letter. `source_name` names the route, retry or guard."""
    return {
        "reason": str(result.reason),
        "error": result.error,
        "type": result.declared_type or result.type,
        "route": source_name,
        "time": str(round(time.time() * 1000)),
    }


def encode_dead_letter(
    message: Message,
    gate_headers: GateHeaders,
    dead_letter: DeadLetterSettings,
    frame_max: int,
    *,
    compressed: bool = False,
) -> OutgoingMessage:
    """Return the dead letter for `message`. Its properties always fit in a frame.

    `compressed` moves the properties and body into a compressed body, for a message that the broker
    refuses in its original form.
    """
    properties, body = (
        _add_gate_headers(
            message, gate_headers, drop_routing_headers=True, save_original_headers=False
        ),
        message.body,
    )
    if not fits_in_frame(encoded := properties.encode(), frame_max):
        properties = _add_gate_headers(
            message, gate_headers, drop_routing_headers=True, save_original_headers=True
        )
        encoded = properties.drop_headers(
            lambda name: not name.startswith(GATE_HEADER_PREFIX)
        ).encode()
    if compressed or not fits_in_frame(encoded, frame_max):
        minimal_properties = Properties()
        minimal_properties.fields = {
            name: properties.fields[name]
            for name in _IDENTIFYING_PROPERTIES
            if name in properties.fields
        }
        gate_headers = {**gate_headers, "packed": str(len(message.properties))}
        minimal_message = replace(message, properties=minimal_properties.encode())
        encoded = _add_gate_headers(
            minimal_message, gate_headers, drop_routing_headers=True, save_original_headers=False
        ).encode()
        body = zlib.compress(message.properties + body, 1)
    return OutgoingMessage(
        dead_letter.exchange.encode(),
        dead_letter.effective_routing_key.encode(),
        encoded,
        body,
        message.delivery_tag,
    )


def _add_gate_headers(
    message: Message,
    gate_headers: GateHeaders,
    *,
    drop_routing_headers: bool,
    save_original_headers: bool,
) -> Properties:
    properties = Properties(message.properties)
    gate_headers = {
        **{
            name: text
            for name, text in gate_headers.items()
            if name not in ("headers", "expiration")
        },
        "exchange": quote_from_bytes(message.exchange, _UNQUOTED_CHARACTERS),
        "routing-key": quote_from_bytes(message.routing_key, _UNQUOTED_CHARACTERS),
    }
    if "expiration" in properties.fields:
        gate_headers["expiration"] = quote_from_bytes(properties.fields.pop("expiration"))
    if (original_headers := properties.headers) is not None:
        properties.drop_headers(
            lambda name: (
                _is_death_header(name) or (drop_routing_headers and name in ROUTING_HEADERS)
            )
        )
        if save_original_headers or not original_headers or properties.headers != original_headers:
            gate_headers["headers"] = base64.b64encode(
                zlib.compress(field_tables.join_table(original_headers), 1)
            ).decode()
    for name, text in gate_headers.items():
        properties.add_header(GATE_HEADER_PREFIX + name.encode(), text.encode(errors="replace"))
    return properties


def decode_stored_message(
    message: Message, properties: Properties | None = None
) -> tuple[Message, GateHeaders]:
    """Return the original message and the gate headers of a message that the gate stored.

    A caller that has decoded the `properties` of `message` can pass them, and they are modified.
    Raises ProtocolError if the gate headers are corrupt.
    """
    properties = properties or Properties(message.properties)
    gate_headers = {
        key: value[5:].decode("utf-8", "replace")
        for name, value in properties.headers or ()
        if (key := _get_gate_header_key(name)) is not None and value[:1] == b"S"
    }
    body = message.body
    try:
        if "packed" in gate_headers:
            content, properties_size = (
                _decompress_bounded(body, _MAX_DECOMPRESSED_MESSAGE_BYTES),
                int(gate_headers.pop("packed")),
            )
            properties, body = Properties(content[:properties_size]), content[properties_size:]
        elif "headers" in gate_headers:
            table = _decompress_bounded(
                base64.b64decode(gate_headers.pop("headers")), _MAX_HEADER_TABLE_BYTES
            )
            properties.headers = field_tables.split_table(table)
        else:
            properties.drop_headers(_is_storage_header)
        if "expiration" in gate_headers:
            properties.fields["expiration"] = unquote_to_bytes(gate_headers.pop("expiration"))
        encoded = properties.encode()
    except ValueError, OverflowError, binascii.Error, zlib.error:
        raise ProtocolError("the x-gate headers of the message are corrupt") from None
    exchange = _unquote_name(gate_headers.pop("exchange", message.exchange))
    routing_key = _unquote_name(gate_headers.pop("routing-key", message.routing_key))
    return replace(
        message, exchange=exchange, routing_key=routing_key, properties=encoded, body=body
    ), gate_headers


def _unquote_name(text: str | bytes) -> bytes:
    """Return the exchange name or routing key that `text` encodes, truncated to 255 bytes."""
    return _unquote_with_cache(text[: 255 * len("%00")])[:255]


def _decompress_bounded(encoded: bytes, limit: int) -> bytes:
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(encoded, limit)
    if not decompressor.eof:
        raise ValueError(f"the zlib stream is truncated or exceeds {limit} bytes")
    return content


def parse_x_death(message: Message) -> list[XDeathEntry]:
    """Return the entries of the `x-death` header, newest first."""

    def parse_entry(entry: dict[bytes, Any]) -> XDeathEntry:
        def get_field(name: bytes, default: Any) -> Any:
            value = entry.get(name)
            return value if type(value) is type(default) else default

        routing_keys = [
            routing_key
            for routing_key in get_field(b"routing-keys", [])
            if isinstance(routing_key, bytes)
        ]
        return XDeathEntry(
            get_field(b"queue", b"").decode(errors="replace"),
            get_field(b"reason", b"").decode(errors="replace"),
            get_field(b"count", 1),
            get_field(b"time", 0),
            get_field(b"exchange", b"")[:255],
            routing_keys[0][:255] if routing_keys else message.routing_key,
            get_field(b"original-expiration", b"")[:255],
        )

    entries = Properties(message.properties).get_header(b"x-death")
    return (
        [parse_entry(entry) for entry in entries if type(entry) is dict]
        if type(entries) is list
        else []
    )


def has_returned_from_delay(queue: str, death: XDeathEntry, history: list[XDeathEntry]) -> bool:
    """Return whether the message that left `queue` with `death` had come from a delay queue.

    The exchange alone is no proof, because a consumer may republish to it. RabbitMQ 4 discards
    the `x-death` of a published message, so only the broker can put the expiry in `history`.
    """
    return (
        death.queue == queue
        and death.exchange == topology_spec.get_return_exchange_name(queue).encode()
        and any(
            entry.reason == "expired"
            and entry.queue.startswith(topology_spec.get_delay_queue_prefix(queue))
            for entry in history
        )
    )


def restore_dead_lettered_message(
    message: Message,
    death: XDeathEntry,
    *,
    was_delayed: bool,
    keep_user_id: bool = False,
    properties: Properties | None = None,
) -> tuple[Message, GateHeaders]:
    """Return a message as it was before the broker dead-lettered it, and its gate headers.

    Gate headers are trusted only if `was_delayed`, the result of `has_returned_from_delay`.
    Set `keep_user_id` if its `x-gate-user-id` is known to come from a gate. `properties` is as
    for `decode_stored_message`.
    """
    message = replace(message, exchange=death.exchange, routing_key=death.routing_key)
    if was_delayed:
        return decode_stored_message(message, properties)
    properties = properties or Properties(message.properties)
    properties.drop_headers(_is_storage_header if keep_user_id else _is_untrusted_header)
    if death.expiration:
        properties.fields["expiration"] = death.expiration
    return replace(message, properties=properties.encode()), {}
