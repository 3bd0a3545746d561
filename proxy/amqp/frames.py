"""Frames and messages, and the encoders that run for each message."""

from struct import Struct
from typing import cast

import msgspec

from proxy.amqp.constants import FrameType, MethodId

FRAME_END = b"\xce"
FRAME_OVERHEAD = 8
"""The size of a frame's type, channel, length and frame-end byte."""
FRAME_START = Struct(">BHI")
"""A frame's type, channel and payload length."""
HEADER_FRAME_START = Struct(">BBHIIQ")
"""The previous frame's end byte, FRAME_START, the class id with the weight, and the body size."""
BODY_FRAME_START = Struct(">BBHI")
"""The previous frame's end byte, then FRAME_START."""
SETTLEMENT = Struct(">IQB")
"""The payload of basic.ack, basic.nack and basic.reject: method id, delivery tag and flags."""

_METHOD, _HEADER, _BODY = map(int, (FrameType.METHOD, FrameType.HEADER, FrameType.BODY))
_BASIC_ACK, _BASIC_NACK = int(MethodId.BASIC_ACK), int(MethodId.BASIC_NACK)
_BASIC_CLASS_AND_WEIGHT = MethodId.BASIC_PUBLISH >> 16 << 16
_BASIC_PUBLISH_TEMPLATE = MethodId.BASIC_PUBLISH.to_bytes(4) + b"\x00\x00%c%b%c%b%c"
_pack_frame_start = FRAME_START.pack
_pack_header_start = HEADER_FRAME_START.pack
_pack_body_start = BODY_FRAME_START.pack


class ProtocolError(ValueError):
    """The bytes are not valid AMQP 0-9-1, or exceed a limit."""


class ContentTooLargeError(ProtocolError):
    """The partially received messages of a connection exceed the parser's `content_max`."""


class Frame(msgspec.Struct, gc=False):
    """A frame that is not part of a message."""

    frame_type: int
    channel: int
    payload: bytes

    @property
    def method_id(self) -> int:
        """The value of the frame's MethodId, or 0 if it is not a method frame."""
        return int.from_bytes(self.payload[:4]) if self.frame_type == _METHOD else 0

    def encode(self) -> bytes:
        """Return the frame in wire format."""
        start = _pack_frame_start(self.frame_type, self.channel, len(self.payload))
        return start + self.payload + FRAME_END


class Message(msgspec.Struct, gc=False):
    """A message whose properties and body are the bytes that were received."""

    exchange: bytes
    routing_key: bytes
    properties: bytes
    """The content header, starting at the property flags."""
    body: bytes
    delivery_tag: int = 0
    """Set by basic.deliver and basic.get-ok; otherwise 0."""
    redelivered: int = 0
    channel: int = 0
    method_id: int = 0
    method_payload: bytes = b""
    """The payload of the method frame that preceded the content."""


HEARTBEAT_FRAME = Frame(FrameType.HEARTBEAT, 0, b"").encode()


def encode_short_string(text: bytes) -> bytes:
    """Prefix `text`, of at most 255 bytes, with its length."""
    return bytes((len(text),)) + text


def encode_basic_publish(exchange: bytes, routing_key: bytes, *, mandatory: bool = True) -> bytes:
    """Return the payload of a basic.publish method."""
    return _BASIC_PUBLISH_TEMPLATE % (
        len(exchange),
        exchange,
        len(routing_key),
        routing_key,
        mandatory,
    )


def encode_ack(channel: int, delivery_tag: int, *, multiple: bool = False) -> bytes:
    """Return a basic.ack frame."""
    return Frame(_METHOD, channel, SETTLEMENT.pack(_BASIC_ACK, delivery_tag, multiple)).encode()


def encode_nack(
    channel: int, delivery_tag: int, *, multiple: bool = False, requeue: bool = False
) -> bytes:
    """Return a basic.nack frame."""
    payload = SETTLEMENT.pack(_BASIC_NACK, delivery_tag, multiple | requeue << 1)
    return Frame(_METHOD, channel, payload).encode()


def decode_settlement(payload: bytes) -> tuple[int, bool]:
    """Return the delivery tag and the `multiple` flag of a basic.ack or basic.nack payload."""
    if len(payload) != SETTLEMENT.size:
        raise ProtocolError(f"an ack or nack has {len(payload)} bytes, expected {SETTLEMENT.size}")
    _, delivery_tag, flags = SETTLEMENT.unpack(payload)
    return delivery_tag, bool(flags & 1)


def decode_close(payload: bytes) -> tuple[int, str]:
    """Return the reply code and reply text of a connection.close or channel.close payload."""
    return int.from_bytes(payload[4:6]), payload[7:-4].decode(errors="replace")


def fits_in_frame(properties: bytes, frame_max: int) -> bool:
    """Return whether `properties` fit in a header frame, which unlike a body cannot be split."""
    return len(properties) + 12 + FRAME_OVERHEAD <= frame_max


def append_message_frames(
    chunks: list[bytes], channel: int, method: bytes, properties: bytes, body: bytes, frame_max: int
) -> None:
    """Append the method, header and body frames of a message to `chunks`, for one later join."""
    body_size = len(body)
    method_start = _pack_frame_start(_METHOD, channel, len(method))
    header_start = _pack_header_start(
        0xCE, _HEADER, channel, len(properties) + 12, _BASIC_CLASS_AND_WEIGHT, body_size
    )
    max_payload_size = frame_max - FRAME_OVERHEAD
    if 0 < body_size <= max_payload_size:
        body_start = _pack_body_start(0xCE, _BODY, channel, body_size)
        chunks += method_start, method, header_start, properties, body_start, body, FRAME_END
        return
    chunks += method_start, method, header_start, properties
    body_view = cast(bytes, memoryview(body))  # bytes.join accepts views, which avoids a copy.
    for offset in range(0, body_size, max_payload_size):
        fragment = body_view[offset : offset + max_payload_size]
        chunks += _pack_body_start(0xCE, _BODY, channel, len(fragment)), fragment
    chunks.append(FRAME_END)
