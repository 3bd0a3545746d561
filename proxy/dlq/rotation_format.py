"""Encodes the copy of a dead letter that a scan republishes to the tail of its queue. No I/O.

This is a persisted format. Most copies differ from the original only by `x-gate-scan`, which lets a
scan recognize its own copies. If a property or header would have side effects on publishing, the
copy is wrapped: those fields are removed, and `x-gate-kept` stores the original properties. A
wrapped copy has no `x-death` header, so a sender cannot forge one by having the broker dead-letter
a message.
"""

import base64
import zlib

from msgspec.structs import replace

from proxy.amqp.frames import Message, encode_short_string, fits_in_frame
from proxy.amqp.properties import ROUTING_HEADERS, Properties
from proxy.amqp.property_reader import REDELIVERY_HEADERS
from proxy.broker import dead_letter_format
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.config.routes import DeadLetterSettings

_ORIGINAL_PROPERTIES_HEADER = b"x-gate-kept"
_COMPRESSED_MARKER = b"packed"
_SCAN_ID_HEADER = b"x-gate-scan"
_SIDE_EFFECT_PROPERTIES = ("expiration", "user_id")
_LOWEST_PRIORITY = b"\0"
_MAX_PROPERTIES_BYTES = 1 << 24
_is_delivery_header = (REDELIVERY_HEADERS | {_SCAN_ID_HEADER}).__contains__


def encode_rotated_message(
    delivery: Message,
    exchange: str,
    queue: str,
    frame_max: int,
    *,
    scan_id: str,
    lowest_priority: bool = False,
    compressed: bool = False,
) -> OutgoingMessage:
    """Return the copy of `delivery` to publish to `queue` through `exchange`.

    The copy has priority 0 if `lowest_priority` is true, and otherwise no priority.
    `compressed` moves the whole message into the body, for a message that the broker refuses.
    """
    address = exchange.encode(), queue.encode()
    properties = Properties(delivery.properties).drop_headers(_is_delivery_header)
    header_names = dict(properties.headers or ()).keys()
    encoded_properties = properties.add_header(_SCAN_ID_HEADER, scan_id.encode()).encode()
    priority = _LOWEST_PRIORITY if lowest_priority else None
    if (
        not header_names.isdisjoint(
            (b"x-death", b"x-gate-routing-key", _ORIGINAL_PROPERTIES_HEADER)
        )
        and header_names.isdisjoint(ROUTING_HEADERS)
        and properties.fields.keys().isdisjoint(_SIDE_EFFECT_PROPERTIES)
        and properties.fields.get("priority") == priority
        and fits_in_frame(encoded_properties, frame_max)
        and not compressed
    ):
        return OutgoingMessage(*address, encoded_properties, delivery.body, delivery.delivery_tag)

    original_properties = Properties(delivery.properties).drop_headers(_is_delivery_header).encode()
    original, _ = decode_rotated_message(replace(delivery, properties=original_properties))
    serialized = (
        encode_short_string(original.exchange)
        + encode_short_string(original.routing_key)
        + original.properties
    )
    for name in (*_SIDE_EFFECT_PROPERTIES, "priority"):
        properties.fields.pop(name, None)
    priority_field = {"priority": priority} if priority else {}
    properties.fields |= priority_field
    properties.drop_headers(
        lambda name: name in ROUTING_HEADERS or name in (b"x-death", _ORIGINAL_PROPERTIES_HEADER)
    )
    encoded_properties = properties.add_header(
        _ORIGINAL_PROPERTIES_HEADER, base64.b64encode(zlib.compress(serialized, 1))
    ).encode()
    if fits_in_frame(encoded_properties, frame_max) and not compressed:
        return OutgoingMessage(*address, encoded_properties, original.body, delivery.delivery_tag)
    dead_letter_settings = DeadLetterSettings(exchange=queue, queue=queue)
    outgoing = dead_letter_format.encode_dead_letter(
        original,
        {"kept": _COMPRESSED_MARKER.decode(), "scan": scan_id},
        dead_letter_settings,
        frame_max,
        compressed=True,
    )
    properties = Properties(outgoing.properties)
    properties.fields |= priority_field
    return OutgoingMessage(*address, properties.encode(), outgoing.body, delivery.delivery_tag)


def decode_rotated_message(delivery: Message) -> tuple[Message, Properties]:
    """Return the message as it first arrived in the queue, and its decoded properties."""
    properties = Properties(delivery.properties)
    if _SCAN_ID_HEADER in delivery.properties:
        properties.drop_headers(_SCAN_ID_HEADER.__eq__)
        delivery = replace(delivery, properties=properties.encode())
    if _ORIGINAL_PROPERTIES_HEADER not in delivery.properties:
        return delivery, properties
    original = _unwrap_message(delivery, properties)
    return original, Properties(original.properties)


def _unwrap_message(delivery: Message, properties: Properties) -> Message:
    """Return the message that `delivery` wraps, or `delivery` if the wrapper is malformed."""
    try:
        wrapper = properties.get_header(_ORIGINAL_PROPERTIES_HEADER)
        if not isinstance(wrapper, bytes) or b"x-death" in dict(properties.headers or ()):
            return delivery
        if wrapper == _COMPRESSED_MARKER:
            return dead_letter_format.decode_stored_message(delivery)[0]
        serialized = zlib.decompressobj().decompress(
            base64.b64decode(wrapper), _MAX_PROPERTIES_BYTES
        )
        key_offset = 1 + serialized[0]
        properties_offset = key_offset + 1 + serialized[key_offset]
        Properties(serialized[properties_offset:])
    except ValueError, IndexError, zlib.error:
        return delivery
    return replace(
        delivery,
        exchange=serialized[1:key_offset],
        routing_key=serialized[key_offset + 1 : properties_offset],
        properties=serialized[properties_offset:],
    )
