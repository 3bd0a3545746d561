"""Parses a byte stream into frames and complete messages.

The result does not depend on how the stream is chunked. Channels may interleave, and a message is
returned at the position of its last frame. Properties and bodies are not decoded.
"""

from struct import Struct
from struct import error as StructError

from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import (
    BODY_FRAME_START,
    FRAME_OVERHEAD,
    FRAME_START,
    HEADER_FRAME_START,
    ContentTooLargeError,
    Frame,
    Message,
    ProtocolError,
)

_METHOD = int(FrameType.METHOD)
_HEADER = int(FrameType.HEADER)
_BODY = int(FrameType.BODY)
_HEARTBEAT = int(FrameType.HEARTBEAT)
_BASIC_PUBLISH = int(MethodId.BASIC_PUBLISH)
_BASIC_DELIVER = int(MethodId.BASIC_DELIVER)
_BASIC_GET_OK = int(MethodId.BASIC_GET_OK)
_CONTENT_METHOD_IDS = {
    method_id.to_bytes(4): method_id
    for method_id in (_BASIC_PUBLISH, int(MethodId.BASIC_RETURN), _BASIC_DELIVER, _BASIC_GET_OK)
}
_unpack_frame_start = FRAME_START.unpack_from
_unpack_header_start = HEADER_FRAME_START.unpack_from
_unpack_body_start = BODY_FRAME_START.unpack_from
_unpack_delivery_fields = Struct(
    ">QBB"
).unpack_from  # Delivery tag, redelivered flag, exchange name length.
_UNLIMITED = 1 << 62


class _PartialMessage:
    """A message whose header or body frames have not all arrived."""

    __slots__ = ("body_size", "fragments", "message", "missing_size")

    def __init__(self, message: Message) -> None:
        self.message = message
        self.body_size = self.missing_size = -1  # Until the header frame arrives.
        self.fragments: list[bytes] = []


class FrameParser:
    """An incremental parser for one direction of a connection.

    `frame_max` limits the size of a frame. `content_max` limits the total size of the bodies and
    properties of partially received messages, over all channels.
    """

    def __init__(self, frame_max: int = _UNLIMITED, content_max: int = _UNLIMITED) -> None:
        self.frame_max = frame_max
        self.content_max = content_max
        self.partial_bytes = 0
        """The body and property bytes that have arrived for incomplete messages."""
        self._buffered_chunks: list[bytes] = []
        self._missing_size = 0
        self._partial_messages: dict[int, _PartialMessage] = {}
        self._partial_content_size = 0

    def receive_data(self, data: bytes) -> list[Frame | Message]:
        """Return the frames and messages that `data` completes.

        Raises ProtocolError, after which the parser is unusable.
        """
        if self._buffered_chunks:
            self._buffered_chunks.append(data)
            self._missing_size -= len(data)
            if self._missing_size > 0:
                return []
            data = b"".join(self._buffered_chunks)
            self._buffered_chunks = []
        try:
            return self._parse_frames(data)
        except IndexError, StructError:
            raise ProtocolError("a method frame is truncated") from None

    def discard_partial_messages(self) -> None:
        """Release the incomplete messages, after the peer has disconnected."""
        self._partial_messages.clear()
        self.partial_bytes = self._partial_content_size = 0

    def _parse_frames(self, data: bytes) -> list[Frame | Message]:
        items: list[Frame | Message] = []
        partial_messages = self._partial_messages
        max_payload_size = self.frame_max - FRAME_OVERHEAD
        content_max = self.content_max
        offset, size = 0, len(data)
        end = 6
        while offset + 7 <= size:
            frame_type, channel, length = _unpack_frame_start(data, offset)
            if length > max_payload_size:
                raise ProtocolError(f"a frame is larger than {self.frame_max} bytes")
            end = offset + 7 + length
            if end >= size:
                break
            if data[end] != 0xCE:
                raise ProtocolError("a frame does not end with the frame-end byte 0xCE")
            payload = data[offset + 7 : end]
            offset = end + 1
            if frame_type != _METHOD or (partial_messages and channel in partial_messages):
                self._receive_content_frame(items, frame_type, channel, payload)
                continue
            method_id = _CONTENT_METHOD_IDS.get(payload[:4])
            if method_id is None:
                items.append(Frame(frame_type, channel, payload))
                continue

            if method_id == _BASIC_DELIVER:
                exchange_offset = 15 + payload[4]
                delivery_tag, redelivered, exchange_length = _unpack_delivery_fields(
                    payload, exchange_offset - 10
                )
            elif method_id == _BASIC_GET_OK:
                exchange_offset = 14
                delivery_tag, redelivered, exchange_length = _unpack_delivery_fields(payload, 4)
            else:
                exchange_offset = 7 if method_id == _BASIC_PUBLISH else 8 + payload[6]
                delivery_tag, redelivered, exchange_length = 0, 0, payload[exchange_offset - 1]
            key_offset = exchange_offset + exchange_length + 1
            exchange = payload[exchange_offset : key_offset - 1]
            routing_key = payload[key_offset : key_offset + payload[key_offset - 1]]

            # Fast path: the header frame and a single body frame are already in `data`.
            properties = body = b""
            if end + 22 < size and not partial_messages:
                _, frame_type, header_channel, length, _, body_size = _unpack_header_start(
                    data, end
                )
                header_end = end + 8 + length
                body_end = header_end + 8 + body_size
                if (
                    body_end < size
                    and frame_type == _HEADER
                    and header_channel == channel
                    and 14 <= length <= max_payload_size
                    and 0 < body_size <= max_payload_size
                    and body_size + length - 12 <= content_max
                    and _unpack_body_start(data, header_end) == (0xCE, _BODY, channel, body_size)
                    and data[body_end] == 0xCE
                ):
                    properties, body = data[end + 20 : header_end], data[header_end + 8 : body_end]
                    offset = body_end + 1
            message = Message(
                exchange, routing_key, properties, body,
                delivery_tag, redelivered, channel, method_id, payload,
            )  # fmt: skip
            if body:
                items.append(message)
            else:
                partial_messages[channel] = _PartialMessage(message)
        else:
            end = offset + 6
        if offset < size:
            self._buffered_chunks = [data[offset:]]
            self._missing_size = end + 1 - size
        return items

    def _receive_content_frame(
        self, items: list[Frame | Message], frame_type: int, channel: int, payload: bytes
    ) -> None:
        if frame_type == _HEARTBEAT:
            items.append(Frame(frame_type, channel, payload))
            return
        partial = self._partial_messages.get(channel)
        if partial is None or frame_type != (_HEADER if partial.body_size < 0 else _BODY):
            raise ProtocolError(f"unexpected frame of type {frame_type}")
        if frame_type == _HEADER:
            if len(payload) < 14:
                raise ProtocolError("a header frame is truncated")
            partial.message.properties = payload[12:]
            self.partial_bytes += len(partial.message.properties)
            partial.body_size = partial.missing_size = int.from_bytes(payload[4:12])
            self._partial_content_size += partial.body_size + len(partial.message.properties)
            if self._partial_content_size > self.content_max:
                raise ContentTooLargeError(
                    f"message bodies are larger than {self.content_max} bytes"
                )
        elif payload:
            partial.fragments.append(payload)
            self.partial_bytes += len(payload)
            partial.missing_size -= len(payload)
            if partial.missing_size < 0:
                raise ProtocolError("a body exceeds the size in its content header")
        if not partial.missing_size:
            partial.message.body = b"".join(partial.fragments)
            content_size = partial.body_size + len(partial.message.properties)
            self._partial_content_size -= content_size
            self.partial_bytes -= content_size
            del self._partial_messages[channel]
            items.append(partial.message)
