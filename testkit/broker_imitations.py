"""Frame rewriters that make any RabbitMQ behave like version 4.3 or like another product."""

import contextlib
import socket
import threading
from collections.abc import Callable

from proxy.amqp import frames, methods
from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Frame
from proxy.amqp.properties import Properties
from testkit.frame_rewriter import FrameRewriter

_CONTENT_HEADER_PREFIX_SIZE = 12
_SETTLEMENT_METHODS = (MethodId.BASIC_ACK, MethodId.BASIC_NACK, MethodId.BASIC_REJECT)


class PassiveDeclareRefuser(FrameRewriter):
    """Makes a passive declare need configure permission, unless `is_permitted` accepts the name.

    It clears the passive flag, so the broker itself sends the 403 to a user without it.
    """

    def __init__(
        self, client: socket.socket, broker: socket.socket, is_permitted: Callable[[str], object]
    ) -> None:
        super().__init__(client, broker)
        self._is_permitted = is_permitted

    def handle_client_frame(self, frame: Frame) -> None:
        if frame.method_id in (MethodId.QUEUE_DECLARE, MethodId.EXCHANGE_DECLARE):
            name, offset = methods.decode_string(frame.payload, 6)
            if frame.method_id == MethodId.EXCHANGE_DECLARE:
                _, offset = methods.decode_string(frame.payload, offset)
            if not self._is_permitted(name.decode()):
                payload = bytearray(frame.payload)
                payload[offset] &= ~1
                frame.payload = bytes(payload)
        self.send_to_broker(frame)


class AcquiredCountAdder(FrameRewriter):
    """Adds `x-acquired-count` to each delivery that has `x-delivery-count`."""

    def handle_broker_frame(self, frame: Frame) -> None:
        if frame.frame_type == FrameType.HEADER:
            properties = Properties(frame.payload[_CONTENT_HEADER_PREFIX_SIZE:])
            headers = dict(properties.headers or ())
            if b"x-delivery-count" in headers:
                headers.setdefault(b"x-acquired-count", headers[b"x-delivery-count"])
                properties.headers = sorted(headers.items())
                frame.payload = frame.payload[:_CONTENT_HEADER_PREFIX_SIZE] + properties.encode()
        self.send_to_client(frame)


class ProductRenamer(FrameRewriter):
    """Replaces RabbitMQ's name in connection.start with `OtherMQ!`, which has the same length."""

    def handle_broker_frame(self, frame: Frame) -> None:
        if frame.method_id == MethodId.CONNECTION_START:
            frame.payload = frame.payload.replace(b"RabbitMQ", b"OtherMQ!")
        self.send_to_client(frame)


class ConsumerTimeoutInjector:
    """Times out consumers on demand. Pass `create_rewriter` to a TcpProxy."""

    def __init__(self) -> None:
        self.confirms_enabled = threading.Event()
        """While it is clear, a connection receives nothing from its next publisher confirm on."""
        self.confirms_enabled.set()
        self._rewriters: list[_ConsumerTimeoutRewriter] = []

    def create_rewriter(self, client: socket.socket, broker: socket.socket) -> FrameRewriter:
        self._rewriters.append(_ConsumerTimeoutRewriter(client, broker, self.confirms_enabled))
        return self._rewriters[-1]

    def time_out_consumers(self) -> None:
        """Cancel each consumer that had a delivery, and requeue its deliveries.

        The channel stays open, and later acks for those deliveries are ignored.
        """
        for rewriter in self._rewriters:
            with contextlib.suppress(OSError):
                rewriter.time_out_consumers()


class _ConsumerTimeoutRewriter(FrameRewriter):
    def __init__(
        self, client: socket.socket, broker: socket.socket, confirms_enabled: threading.Event
    ) -> None:
        super().__init__(client, broker)
        self._confirms_enabled = confirms_enabled
        self._last_deliveries: dict[int, tuple[bytes, int]] = {}
        """The consumer tag and delivery tag of each channel's last delivery."""
        self._last_requeued_tags: dict[int, int] = {}

    def handle_broker_frame(self, frame: Frame) -> None:
        if frame.method_id == MethodId.BASIC_ACK:
            self._confirms_enabled.wait(60)
        elif frame.method_id == MethodId.BASIC_DELIVER:
            consumer_tag, offset = methods.decode_string(frame.payload, 4)
            delivery_tag = int.from_bytes(frame.payload[offset : offset + 8])
            self._last_deliveries[frame.channel] = consumer_tag, delivery_tag
        self.send_to_client(frame)

    def handle_client_frame(self, frame: Frame) -> None:
        if frame.payload == methods.CHANNEL_OPEN:
            self._last_deliveries.pop(frame.channel, None)
            self._last_requeued_tags.pop(frame.channel, None)
        elif frame.method_id in _SETTLEMENT_METHODS:
            delivery_tag, _ = frames.decode_settlement(frame.payload)
            if delivery_tag <= self._last_requeued_tags.get(frame.channel, -1):
                return
        self.send_to_broker(frame)

    def time_out_consumers(self) -> None:
        for channel, (consumer_tag, delivery_tag) in self._last_deliveries.copy().items():
            self._last_requeued_tags[channel] = delivery_tag
            cancel_nowait = methods.encode_basic_cancel(consumer_tag.decode())[:-1] + b"\x01"
            requeue_all = frames.SETTLEMENT.pack(MethodId.BASIC_NACK, delivery_tag, 0b11)
            cancel_frame = Frame(FrameType.METHOD, channel, cancel_nowait)
            self.send_to_broker(cancel_frame, Frame(FrameType.METHOD, channel, requeue_all))
            self.send_to_client(cancel_frame)
