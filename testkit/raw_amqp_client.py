"""A minimal AMQP client that sends and receives properties as raw bytes.

Real clients cannot send many things that a broker accepts, and alter others as they decode.
This shares no code with the gate.
"""

import socket
import struct
from typing import Self
from urllib.parse import unquote, urlsplit


def encode_short_string(text: bytes) -> bytes:
    return bytes([len(text)]) + text


def encode_long_string(text: bytes) -> bytes:
    return struct.pack(">I", len(text)) + text


def encode_frame(frame_type: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BH", frame_type, channel) + encode_long_string(payload) + b"\xce"


def encode_method(channel: int, class_id: int, method_id: int, arguments: bytes = b"") -> bytes:
    return encode_frame(1, channel, struct.pack(">HH", class_id, method_id) + arguments)


def encode_content(channel: int, properties: bytes, body: bytes, chunk_size: int = 131064) -> bytes:
    header = encode_frame(2, channel, struct.pack(">HHQ", 60, 0, len(body)) + properties)
    return header + b"".join(
        encode_frame(3, channel, body[offset : offset + chunk_size])
        for offset in range(0, len(body), chunk_size)
    )


def encode_publish(
    exchange: bytes, key: bytes, properties: bytes, body: bytes, channel: int = 1
) -> bytes:
    address = b"\0\0" + encode_short_string(exchange) + encode_short_string(key) + b"\0"
    return encode_method(channel, 60, 40, address) + encode_content(channel, properties, body)


def encode_properties(**values: bytes) -> bytes:
    """Encode a property list. Each value is its wire form without the length prefix."""
    names = "content_type content_encoding headers delivery_mode priority correlation_id reply_to"
    names += " expiration message_id timestamp type user_id app_id cluster_id"
    flags, encoded = 0, b""
    for index, name in enumerate(names.split()):
        if name in values:
            flags |= 0x8000 >> index
            is_fixed_size = name in ("delivery_mode", "priority", "timestamp")
            encoded += (
                encode_long_string
                if name == "headers"
                else bytes
                if is_fixed_size
                else encode_short_string
            )(values[name])
    return struct.pack(">H", flags) + encoded


class RawAmqpClient:
    """A connection with one channel in confirm mode."""

    def __init__(self, url: str, timeout: float = 60) -> None:
        parts = urlsplit(url)
        self.socket = socket.create_connection((parts.hostname, parts.port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self.socket.makefile("rb")
        self._publish_count = 0
        self.call_method(b"AMQP\0\0\x09\x01")
        login = f"\0{parts.username}\0{parts.password}".encode()
        self.call_method(
            encode_method(
                0,
                10,
                11,
                encode_long_string(b"")
                + encode_short_string(b"PLAIN")
                + encode_long_string(login)
                + encode_short_string(b"en_US"),
            )
        )
        self.socket.sendall(encode_method(0, 10, 31, struct.pack(">HIH", 2047, 131072, 0)))
        self.call_method(
            encode_method(
                0, 10, 40, encode_short_string((unquote(parts.path[1:]) or "/").encode()) + b"\0\0"
            )
        )
        self.call_method(encode_method(1, 20, 10, b"\0"))
        self.call_method(encode_method(1, 85, 10, b"\0"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()
        self.socket.close()

    def read_payload(self) -> bytes:
        """Return the payload of the next frame that is not a heartbeat."""
        frame_header = self._stream.read(7)
        if len(frame_header) < 7:
            raise ConnectionError("the connection was closed")
        payload = self._stream.read(int.from_bytes(frame_header[3:]) + 1)[:-1]
        if frame_header[0] == 1 and payload[:4] in (b"\0\x0a\0\x32", b"\0\x14\0\x28"):
            raise ConnectionError(payload[7:-4].decode())
        return self.read_payload() if frame_header[0] == 8 else payload

    def call_method(self, data: bytes) -> bytes:
        self.socket.sendall(data)
        return self.read_payload()

    def publish_confirmed(self, publishes: list[bytes]) -> None:
        """Call `publish_batch`, and raise ConnectionError if a publish is nacked."""
        if self.publish_batch(publishes):
            raise ConnectionError("the broker nacked a publish")

    def publish_batch(self, publishes: list[bytes]) -> set[int]:
        """Send the output of `encode_publish`, and return the indexes that were nacked."""
        first_number = self._publish_count + 1
        unconfirmed, nacked = set(range(len(publishes))), set()
        self._publish_count += len(publishes)
        self.socket.sendall(b"".join(publishes))
        while unconfirmed:
            payload = self.read_payload()
            if payload[:4] not in (b"\0\x3c\0\x50", b"\0\x3c\0\x78"):
                continue  # A basic.return and its content precede the edge's nack.
            method_id, number, multiple = struct.unpack_from(">HQB", payload, 2)
            last_index = number - first_number
            indexes = unconfirmed & set(range(last_index + 1)) if multiple & 1 else {last_index}
            unconfirmed -= indexes
            if method_id != 80:
                nacked |= indexes
        return nacked

    def get_message(self, queue: str) -> tuple[bytes, bytes, bytes] | None:
        """Consume one message, and return its routing key, properties and body."""
        reply = self.call_method(
            encode_method(1, 60, 70, b"\0\0" + encode_short_string(queue.encode()) + b"\x01")
        )
        if reply[3] == 72:
            return None
        key = reply[15 + reply[13] : -4]
        header, chunks, size = self.read_payload(), [], 0
        while size < int.from_bytes(header[4:12]):
            chunks.append(self.read_payload())
            size += len(chunks[-1])
        return key, header[12:], b"".join(chunks)
