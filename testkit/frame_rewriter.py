"""The base class for changing the AMQP frames of one connection through a TcpProxy."""

import socket
import threading
from collections.abc import Iterable

from proxy.amqp.frames import FRAME_OVERHEAD, FRAME_START, Frame

_PROTOCOL_HEADER_SIZE = 8


class FrameRewriter:
    """Forwards every frame. A subclass overrides the `handle_*` methods to imitate another broker.

    The handlers of one direction run in one thread. The `send_*` methods are thread-safe.
    """

    def __init__(self, client: socket.socket, broker: socket.socket) -> None:
        self._client, self._broker = client, broker
        self._buffers = {client: bytearray(), broker: bytearray()}
        self._send_locks = {client: threading.Lock(), broker: threading.Lock()}
        self._has_forwarded_protocol_header = False

    def handle_client_frame(self, frame: Frame) -> None:
        """Handle a frame from the client. It is dropped unless it is sent on."""
        self.send_to_broker(frame)

    def handle_broker_frame(self, frame: Frame) -> None:
        """Handle a frame from the broker. It is dropped unless it is sent on."""
        self.send_to_client(frame)

    def send_to_broker(self, *frames: Frame) -> None:
        """Write `frames` to the broker, with no other frame between them."""
        self._send_frames(self._broker, frames)

    def send_to_client(self, *frames: Frame) -> None:
        """Write `frames` to the client, with no other frame between them."""
        self._send_frames(self._client, frames)

    def receive_data(self, source: socket.socket, data: bytes) -> None:
        """Buffer `data` from `source`, and pass each complete frame to its handler."""
        buffer = self._buffers[source]
        buffer += data
        if source is self._client and not self._has_forwarded_protocol_header:
            if len(buffer) < _PROTOCOL_HEADER_SIZE:
                return
            self._has_forwarded_protocol_header = True
            self._broker.sendall(buffer[:_PROTOCOL_HEADER_SIZE])
            del buffer[:_PROTOCOL_HEADER_SIZE]
        handle = self.handle_client_frame if source is self._client else self.handle_broker_frame
        while len(buffer) >= FRAME_OVERHEAD:
            frame_type, channel, size = FRAME_START.unpack_from(buffer)
            if len(buffer) < size + FRAME_OVERHEAD:
                return
            payload = bytes(buffer[FRAME_START.size : FRAME_START.size + size])
            del buffer[: size + FRAME_OVERHEAD]
            handle(Frame(frame_type, channel, payload))

    def _send_frames(self, sink: socket.socket, frames: Iterable[Frame]) -> None:
        with self._send_locks[sink]:
            sink.sendall(b"".join(frame.encode() for frame in frames))
