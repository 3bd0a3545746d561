"""A channel that exchanges method payloads and complete messages, without decoding them."""

import asyncio
from collections.abc import Callable
from typing import Any

from proxy.amqp import frames, methods
from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Frame, Message
from proxy.broker.errors import BrokerError, PauseCause
from proxy.common.waiting import wait_for_event

CALL_TIMEOUT = 30.0

_BASIC_ACK = int(MethodId.BASIC_ACK)
_BASIC_NACK = int(MethodId.BASIC_NACK)
_CHANNEL_CLOSE = int(MethodId.CHANNEL_CLOSE)
_BARRIER_CONSUMER_TAG = "amqp-gate-last"


def _ignore_event(*_: Any) -> None:
    pass


class BrokerChannel:
    """A channel from `BrokerConnection.open_channel`. The owner assigns the `on_*` callbacks."""

    def __init__(
        self, number: int, write_data: Callable[[bytes], None], release_number: Callable[[], Any]
    ) -> None:
        self.number = number
        self.close_error: BrokerError | None = None
        """Why the channel closed, or None while it is open."""
        self.on_messages: Callable[[list[Message]], None] = _ignore_event
        """Called with consecutive deliveries or returns from one socket read."""
        self.on_confirm: Callable[[int, bool, bool], None] = _ignore_event
        """Called with a confirm's sequence number, `multiple` flag, and whether it is an ack."""
        self.on_error: Callable[[BrokerError], None] = _ignore_event
        """Called if the broker closes the channel or cancels its consumer, or disconnects.
        After a cancel, the channel stays open only until the callback returns."""
        self._write_data = write_data
        self._release_number = release_number
        self._pending_reply: asyncio.Future[bytes | BrokerError] | None = None
        self._call_lock = asyncio.Lock()
        self._closed_event = asyncio.Event()

    def write_frames(self, data: bytes) -> None:
        """Write encoded frames, unless the channel is closed."""
        if self.close_error is None:
            self._write_data(data)

    async def call_method(self, method: bytes, timeout: float = CALL_TIMEOUT) -> bytes:
        """Send a method payload and return the payload of its reply. Raises BrokerError."""
        async with self._call_lock:
            if self.close_error:
                raise self.close_error
            self._pending_reply = asyncio.get_running_loop().create_future()
            self._send_method(method)
            try:
                async with asyncio.timeout(timeout):
                    reply = await self._pending_reply
            except TimeoutError:
                reply = BrokerError(
                    PauseCause.UNREACHABLE, f"the broker did not reply within {timeout:g} s"
                )
                self.close_nowait()
            except asyncio.CancelledError:
                # A late reply would be attributed to the next call.
                self.close_nowait()
                raise
        if isinstance(reply, BrokerError):
            raise reply
        return reply

    def commit_nowait(self) -> None:
        """Send tx.commit without waiting for commit-ok."""
        if self.close_error is None:
            self._send_method(methods.TX_COMMIT)

    async def wait_for_settlements(self, queue: str) -> None:
        """Wait until `queue` has processed this channel's acks and rejects. Call it before closing.

        A channel passes about 32 settlements at a time to a quorum queue, and discards the rest if
        it closes. Starting and cancelling a consumer is ordered after them in the queue's log. That
        consumer may receive one message, which is requeued when the channel closes.
        """
        await self.call_method(methods.encode_basic_qos(1))
        await self.call_method(methods.encode_basic_consume(queue, _BARRIER_CONSUMER_TAG))
        await self.call_method(methods.encode_basic_cancel(_BARRIER_CONSUMER_TAG))

    def close_nowait(self) -> None:
        """Send channel.close without waiting for close-ok. Unacked messages are requeued."""
        if self.close_error is None:
            self._send_method(methods.CHANNEL_CLOSE)
            self._set_close_error(BrokerError(PauseCause.UNREACHABLE, "the channel is closed"))

    async def close(self, timeout: float = 5) -> bool:
        """Close the channel, and return whether that completed within `timeout` seconds."""
        self.close_nowait()
        return await wait_for_event(self._closed_event, timeout)

    def receive_messages(self, messages: list[Message]) -> None:
        """Pass messages from the connection to `on_messages`, unless the channel is closed."""
        if self.close_error is None:
            self.on_messages(messages)

    def receive_frame(self, frame: Frame) -> None:
        """Handle a frame that the connection received for this channel."""
        method_id = frame.method_id
        if method_id == _CHANNEL_CLOSE:
            self._send_method(methods.CHANNEL_CLOSE_OK)
            # If both sides sent channel.close, the number stays in use until close-ok arrives.
            if self.close_error is None:
                self.handle_closed(BrokerError.from_close(*frames.decode_close(frame.payload)))
        elif frame.payload == methods.CHANNEL_CLOSE_OK and self.close_error:
            self.handle_closed(self.close_error)
        elif self.close_error or frame.payload == methods.TX_COMMIT_OK:
            pass
        elif method_id in (_BASIC_ACK, _BASIC_NACK):
            self.on_confirm(*frames.decode_settlement(frame.payload), method_id == _BASIC_ACK)
        elif method_id == MethodId.BASIC_CANCEL:
            # After a consumer timeout, RabbitMQ 4.3 leaves the channel open but ignores acks for
            # the deliveries that it requeued. Closing requeues all of them, so none is in doubt.
            self.on_error(BrokerError(PauseCause.MISSING, "the broker cancelled the consumer"))
            self.close_nowait()
        elif self._pending_reply and not self._pending_reply.done():
            self._pending_reply.set_result(frame.payload)

    def handle_closed(self, error: BrokerError) -> None:
        """Release the channel number, and report `error` if the channel was still open."""
        self._release_number()
        self._closed_event.set()
        if self.close_error is None:
            self._set_close_error(error)
            self.on_error(error)

    def _set_close_error(self, error: BrokerError) -> None:
        self.close_error = error
        if self._pending_reply and not self._pending_reply.done():
            self._pending_reply.set_result(error)

    def _send_method(self, method: bytes) -> None:
        self._write_data(Frame(FrameType.METHOD, self.number, method).encode())
