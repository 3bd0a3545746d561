"""Converts the application headers of a message to JSON, for an AsyncAPI `headers` schema."""

from typing import Any

import msgspec

from proxy.amqp import field_tables
from proxy.amqp.frames import ProtocolError
from proxy.amqp.properties import ROUTING_HEADERS, Properties
from proxy.amqp.property_reader import GATE_HEADER_PREFIX, REDELIVERY_HEADERS
from proxy.schemas.result import DeadLetterReason
from proxy.validation.content_encoding import BodyDecodeError

_BROKER_HEADERS = frozenset(
    {*REDELIVERY_HEADERS, *ROUTING_HEADERS, b"x-death", b"x-delay", b"x-stream-offset"}
    | {b"x-received-from", b"x-shovelled", b"x-routed-by", b"timestamp_in_ms"}
)
_BROKER_PREFIXES = (GATE_HEADER_PREFIX, b"x-first-death-", b"x-last-death-", b"x-shovelled-")
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def encode_headers(properties: bytes) -> bytes:
    """Return the headers as a JSON object. Raises BodyDecodeError.

    The headers of the broker and the gate are omitted, so that a redelivery, a retry and a replay
    have the same result as the original message.
    """
    try:
        headers = {
            name: field_tables.decode_value(value)
            for name, value in Properties(properties).headers or ()
            if name not in _BROKER_HEADERS and not name.startswith(_BROKER_PREFIXES)
        }
    except ProtocolError:
        rule = "headers: the field table is malformed"
        raise BodyDecodeError(DeadLetterReason.SCHEMA_VIOLATION, rule) from None
    return _encode_json(_decode_strings(headers))


def _decode_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decode_strings(name): _decode_strings(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(_decode_strings, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
