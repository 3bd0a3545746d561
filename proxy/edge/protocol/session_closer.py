"""Closes the client's and the broker's side of a session in order. No I/O.

The client gets connection.close-ok only after its dead-lettered publishes are confirmed.
"""

from proxy.amqp.constants import MethodId, ReplyCode
from proxy.amqp.frames import (
    ContentTooLargeError,
    Frame,
    Message,
    ProtocolError,
)
from proxy.amqp.methods import encode_close_frame, encode_method_frame
from proxy.edge.metrics import CloseCause
from proxy.edge.protocol.context import (
    BLOCK_CHANNEL,
    BLOCK_CONNECTION,
    ProxyChannel,
    SessionContext,
    SuspendedOperation,
)
from proxy.edge.protocol.delivery_handler import DeliveryHandler
from proxy.edge.protocol.frame_queue import FrameQueue
from proxy.edge.protocol.handshake import LoginRefusedError
from proxy.edge.protocol.state import (
    ChannelEvent,
    SessionEvent,
    SessionState,
    SessionStateMachine,
)

CLOSE_OK_TIMEOUT = 3.0
DEAD_LETTER_CONFIRM_TIMEOUT = 30.0
"""The seconds that a client's connection.close waits for the dead letters of its publishes."""

_CONNECTION_CLOSE_OK_FRAME = encode_method_frame(0, MethodId.CONNECTION_CLOSE_OK)


class SessionCloser:
    """Runs the closing handshakes that a peer, an error or a shutdown starts."""

    def __init__(
        self,
        context: SessionContext,
        state: SessionStateMachine,
        client_queue: FrameQueue,
        broker_queue: FrameQueue,
        delivery_handler: DeliveryHandler,
    ) -> None:
        self.close_reason: tuple[CloseCause, str] | None = None
        """The first cause of closing, and its error text."""
        self.lost_publish_count = 0
        """The discarded publishes whose client expects neither a confirm nor a commit result."""
        self.shutdown_steps: SuspendedOperation | None = None
        """The operation that the session must resume after each event."""
        self._context, self._state = context, state
        self._client_queue, self._broker_queue = client_queue, broker_queue
        self._delivery_handler = delivery_handler

    def discard_client_items(self) -> None:
        """Discard the unhandled frames of the client, and count the publishes that are lost."""
        for item in self._client_queue.discard_items():
            channel = self._context.channels.get(item.channel)
            if isinstance(item, Message) and channel:
                self.lost_publish_count += not (channel.confirm_mapper or channel.transaction)

    def record_close_reason(self, cause: CloseCause, error_text: str = "") -> None:
        """Record why the connection closes, unless an earlier reason is already recorded."""
        self.close_reason = self.close_reason or (cause, error_text)

    def handle_client_disconnect(self) -> None:
        """Forward the frames that the client has already sent, then close the broker connection."""
        self.record_close_reason(CloseCause.CLIENT)
        if not self._state.client.is_closed:
            self._state.process_event(SessionEvent.CLIENT_FINISHED)
            self._context.is_client_closed = True
            self._client_queue.parser.discard_partial_messages()
            self.shutdown_steps = self._disconnect_from_broker()

    def handle_broker_close(self) -> None:
        """Abort the channels after the broker's connection.close."""
        state = self._state
        self.record_close_reason(
            CloseCause.BROKER if state.is_authenticated else CloseCause.REFUSED
        )
        state.process_event(SessionEvent.CLOSE_RECEIVED_FROM_BROKER)
        self._apply_to_channels(ChannelEvent.ABORTED)
        self.discard_client_items()
        if state.client.is_closed:
            self.shutdown_steps = self._disconnect_from_broker()

    def handle_broker_disconnect(self) -> None:
        """Close the session immediately and discard all queued frames."""
        self.record_close_reason(CloseCause.BROKER)
        self._state.process_event(SessionEvent.CONNECTION_FINISHED)
        self.shutdown_steps = None
        self._apply_to_channels(ChannelEvent.ABORTED)
        self.discard_client_items()
        self._broker_queue.discard_items()
        # A session is part of reference cycles, so it can outlive its connection.
        self._client_queue.parser.discard_partial_messages()
        self._broker_queue.parser.discard_partial_messages()

    def start_shutdown(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for outstanding confirms, then send CONNECTION_FORCED."""
        state = self._state
        self._context.is_shutting_down = True
        if not state.is_authenticated:
            self.record_close_reason(CloseCause.SHUTDOWN)
            self.handle_broker_disconnect()
        elif not (state.client.is_closed or state.broker.is_closing):
            self.record_close_reason(CloseCause.SHUTDOWN)
            self.shutdown_steps = self._close_for_shutdown(self._context.host.get_time() + timeout)

    def _close_for_shutdown(self, deadline: float) -> SuspendedOperation:
        context, get_time = self._context, self._context.host.get_time
        self._apply_to_channels(ChannelEvent.DRAIN_STARTED)
        while (
            self._client_queue.backlogs
            or any(map(_awaits_publish_outcome, context.channels.values()))
        ) and get_time() < deadline:
            yield BLOCK_CONNECTION
        if self._state.broker.is_closing:
            return
        reply_text = "CONNECTION_FORCED - amqp-gate is shutting down"
        context.client_output.append(encode_close_frame(0, ReplyCode.CONNECTION_FORCED, reply_text))
        self._state.process_event(SessionEvent.CLOSE_SENT_TO_CLIENT)
        # A blocking client that is not reading its socket never sends close-ok.
        deadline = get_time() + CLOSE_OK_TIMEOUT
        while get_time() < deadline:
            yield BLOCK_CONNECTION
        self._state.process_event(SessionEvent.CLIENT_FINISHED)
        yield from self._disconnect_from_broker()

    def close_with_error(self, error: ProtocolError | LoginRefusedError) -> None:
        """Send the client a connection.close that describes `error`."""
        if isinstance(error, LoginRefusedError):
            cause, reply_code, reply_text = CloseCause.REFUSED, error.reply_code, str(error)
        else:
            cause, reply_code = CloseCause.PROTOCOL, ReplyCode.FRAME_ERROR
            hint = "; see edge.max_message" if isinstance(error, ContentTooLargeError) else ""
            reply_text = f"FRAME_ERROR - {error}{hint}"
        self._close_client(cause, reply_code, reply_text)

    def _close_client(self, cause: CloseCause, reply_code: int, reply_text: str) -> None:
        self.record_close_reason(cause, reply_text)
        if not self._state.client.is_closing:
            self._context.client_output.append(encode_close_frame(0, reply_code, reply_text))
        self.handle_client_disconnect()

    def _disconnect_from_broker(self) -> SuspendedOperation:
        state = self._state
        if state.broker is SessionState.OPEN:
            self._apply_to_channels(ChannelEvent.DRAIN_STARTED)
            while self._client_queue.backlogs:
                yield BLOCK_CONNECTION
        if state.broker is SessionState.OPEN:
            close_frame = encode_close_frame(0, ReplyCode.SUCCESS, "the client disconnected")
            yield from self._close_connection(close_frame)
        if state.broker is SessionState.CLOSE_RECEIVED:
            self._context.broker_output.append(_CONNECTION_CLOSE_OK_FRAME)
        elif state.is_authenticated:
            return  # Wait for close-ok, or the broker could drop messages that it has not routed.
        state.process_event(SessionEvent.CONNECTION_FINISHED)

    def handle_client_close(self, frame: Frame) -> SuspendedOperation:
        """Wait until every publish is forwarded or stored, then continue the close handshake."""
        context, state = self._context, self._state
        self._apply_to_channels(ChannelEvent.DRAIN_STARTED)
        deadline = context.host.get_time() + DEAD_LETTER_CONFIRM_TIMEOUT

        def has_pending_publishes() -> bool:
            # This operation is the backlog of channel 0.
            return bool(context.pending_dead_letter_bytes) or any(self._client_queue.backlogs)

        while has_pending_publishes() and context.host.get_time() < deadline:
            if state.client.is_closed:
                break
            yield BLOCK_CHANNEL
        if state.client.is_closed:
            return  # `_disconnect_from_broker` closes the broker connection.
        if has_pending_publishes() or context.has_dropped_publish:
            reply_text = (
                "INTERNAL_ERROR - amqp-gate could not store invalid messages from this connection "
                "in the dead-letter queue"
            )
            self._close_client(CloseCause.DEAD_LETTER_PATH, ReplyCode.INTERNAL_ERROR, reply_text)
        elif state.is_close_forced:
            context.client_output.append(_CONNECTION_CLOSE_OK_FRAME)
            self.handle_client_disconnect()
        else:
            self.record_close_reason(CloseCause.CLIENT)
            yield from self._close_connection(frame.encode())

    def _close_connection(self, close_frame: bytes) -> SuspendedOperation:
        yield from self._delivery_handler.drain_dead_letters(list(self._context.channels.values()))
        self._context.broker_output.append(close_frame)
        self._state.process_event(SessionEvent.CLOSE_SENT_TO_BROKER)
        self._apply_to_channels(ChannelEvent.ABORTED)

    def _apply_to_channels(self, event: ChannelEvent) -> None:
        for channel in self._context.channels.values():
            channel.process_event(event)


def _awaits_publish_outcome(channel: ProxyChannel) -> bool:
    """Return whether the client still expects a confirm, a commit result or a refusal."""
    if channel.state.is_closed:
        return channel.close_frame_override is not None
    if channel.confirm_mapper:
        return not channel.confirm_mapper.is_fully_confirmed
    return bool(channel.transaction and channel.transaction.pending_completions)
