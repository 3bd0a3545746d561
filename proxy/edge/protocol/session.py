"""Proxies one client connection: takes bytes from both peers and buffers the output. No I/O.

Invariants:
- Each channel's frames are handled in the order of arrival. While one waits, so do the later ones,
  except the broker's responses to publishes.
- The gate writes whole messages, so its own frames never interleave with a message's frames.
- No channel frame is handled before the broker has accepted the client's login.
"""

from collections.abc import Callable

from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import (
    FRAME_OVERHEAD,
    Frame,
    Message,
    ProtocolError,
    append_message_frames,
)
from proxy.amqp.parser import FrameParser
from proxy.edge.protocol.context import (
    BLOCK_CONNECTION,
    ProxyChannel,
    SessionContext,
    SessionHost,
    SuspendedOperation,
)
from proxy.edge.protocol.delivery_handler import DeliveryHandler
from proxy.edge.protocol.frame_queue import FrameQueue
from proxy.edge.protocol.guards import GuardIndex
from proxy.edge.protocol.handshake import Handshake, LoginRefusedError
from proxy.edge.protocol.publish_handler import CHANNEL_CLOSE_TRIGGER_EXCHANGE, PublishHandler
from proxy.edge.protocol.schema_timeout import SchemaTimeoutPolicy
from proxy.edge.protocol.session_closer import SessionCloser
from proxy.edge.protocol.state import (
    ChannelEvent,
    ChannelState,
    SessionEvent,
    SessionState,
    SessionStateMachine,
)
from proxy.edge.protocol.subscription_handler import SubscriptionHandler

MAX_HANDSHAKE_BYTES = 128 << 10

_BASIC_RETURN = int(MethodId.BASIC_RETURN)
_PUBLISH_RESPONSE_METHOD_IDS = frozenset(
    {
        MethodId.BASIC_ACK,
        MethodId.BASIC_NACK,
        MethodId.BASIC_RETURN,
        MethodId.CONFIRM_SELECT_OK,
        MethodId.CHANNEL_FLOW_OK,
    }
)
"""These overtake a delivery that waits, so that its channel can still publish."""

type _MethodHandler = Callable[[ProxyChannel, Frame], SuspendedOperation | None]


class ProxySession:
    """Dispatches the frames of a client and its broker connection."""

    def __init__(
        self,
        host: SessionHost,
        guard_index: GuardIndex,
        vhost: str,
        max_message_bytes: int,
        *,
        is_remote_client_via_loopback: bool = False,
    ) -> None:
        self.context = context = SessionContext(host)
        self.state = SessionStateMachine()
        self.handshake = Handshake(context, vhost, is_remote_client_via_loopback)
        self.client_queue = FrameQueue(
            FrameParser(context.frame_max, max_message_bytes), self._handle_client_item
        )
        self.broker_queue = FrameQueue(
            FrameParser(), self._handle_broker_item, _PUBLISH_RESPONSE_METHOD_IDS
        )
        publish_timeouts = SchemaTimeoutPolicy(context, self.client_queue, is_client=True)
        delivery_timeouts = SchemaTimeoutPolicy(context, self.broker_queue, is_client=False)
        self._publish_handler = publishes = PublishHandler(
            context, guard_index, publish_timeouts.create_deadline
        )
        self._delivery_handler = deliveries = DeliveryHandler(
            context, guard_index, delivery_timeouts.create_deadline
        )
        self._consumer_replacer = deliveries.consumer_replacer
        self._permission_check = publishes.permission_check
        subscriptions = SubscriptionHandler(context, guard_index, self._consumer_replacer)
        self.reassign_guards = subscriptions.reassign_guards
        self.closer = SessionCloser(
            context, self.state, self.client_queue, self.broker_queue, deliveries
        )
        self._handshake_bytes = 0

        self._client_handlers: dict[int, _MethodHandler] = {
            MethodId.CHANNEL_CLOSE: self._close_channel,
            MethodId.CONFIRM_SELECT: publishes.handle_mode_select,
            MethodId.TX_SELECT: publishes.handle_mode_select,
            MethodId.TX_COMMIT: publishes.handle_transaction_end,
            MethodId.TX_ROLLBACK: publishes.handle_transaction_end,
            # Consumers are tracked even without a queue guard, because a reload can add one.
            MethodId.QUEUE_DECLARE: subscriptions.handle_queue_declare,
            MethodId.BASIC_QOS: self._consumer_replacer.handle_qos,
            MethodId.BASIC_CONSUME: subscriptions.handle_consume,
            MethodId.BASIC_CANCEL: subscriptions.handle_cancel,
            MethodId.BASIC_GET: subscriptions.handle_get,
            MethodId.BASIC_RECOVER: deliveries.handle_recover,
            MethodId.BASIC_RECOVER_ASYNC: deliveries.handle_recover,
            MethodId.BASIC_ACK: deliveries.handle_settlement,
            MethodId.BASIC_NACK: deliveries.handle_settlement,
            MethodId.BASIC_REJECT: deliveries.handle_settlement,
        }
        self._broker_handlers: dict[int, _MethodHandler] = {
            MethodId.BASIC_ACK: publishes.handle_confirm,
            MethodId.BASIC_NACK: publishes.handle_confirm,
            MethodId.QUEUE_DECLARE_OK: subscriptions.handle_queue_declare_ok,
            MethodId.BASIC_QOS_OK: self._consumer_replacer.handle_qos_ok,
            MethodId.BASIC_CONSUME_OK: subscriptions.handle_consume_ok,
            MethodId.BASIC_CANCEL_OK: subscriptions.handle_consumer_cancelled,
            MethodId.BASIC_CANCEL: subscriptions.handle_consumer_cancelled,
            MethodId.BASIC_GET_EMPTY: deliveries.handle_get_empty,
            MethodId.BASIC_RECOVER_OK: deliveries.handle_recover_ok,
        }

    @property
    def needs_timer(self) -> bool:
        """Whether `process_pending` must be called periodically, and not only after events."""
        return bool(
            self.client_queue.backlogs
            or self.broker_queue.backlogs
            or self.closer.close_reason
            or self._consumer_replacer.is_active
        )

    def receive_client_data(self, data: bytes) -> None:
        """Process bytes from the client. A protocol error closes the client's connection."""
        if self.state.client.is_closed:
            return
        try:
            if not self.state.is_authenticated:
                self._handshake_bytes += len(data)
                if self._handshake_bytes > MAX_HANDSHAKE_BYTES:
                    raise ProtocolError(f"the handshake is larger than {MAX_HANDSHAKE_BYTES} bytes")
            self.client_queue.receive_data(data, self.context.host.get_time())
        except ProtocolError as error:
            self.closer.close_with_error(error)
        self.process_pending()

    def receive_broker_data(self, data: bytes) -> None:
        """Process bytes from the broker. Raises ProtocolError if they are malformed."""
        self.broker_queue.receive_data(data, self.context.host.get_time())
        self.process_pending()

    def process_pending(self) -> None:
        """Resume suspended operations. Raises ProtocolError for a malformed broker frame."""
        self._process_broker_queue()
        try:
            self.client_queue.process_items()
        except (ProtocolError, LoginRefusedError) as error:
            self.closer.discard_client_items()
            self.closer.close_with_error(error)
        if self.broker_queue.backlogs:
            self._process_broker_queue()
        self._delivery_handler.flush_acks()
        if self._consumer_replacer.is_active:
            self._consumer_replacer.restore_prefetch_windows()
        if self.closer.shutdown_steps:
            next(self.closer.shutdown_steps, None)

    def _process_broker_queue(self) -> None:
        output = self.context.client_output
        discards_output, start_index = self.state.client.is_closing, len(output)
        self.broker_queue.process_items()
        if discards_output:
            del output[start_index:]

    def _handle_client_item(self, item: Frame | Message) -> SuspendedOperation | None:
        if isinstance(item, Message):
            return self._publish_handler.handle_publish(item)
        context, method_id = self.context, item.method_id
        channel = context.channels.get(item.channel)
        if channel and (handler := self._client_handlers.get(method_id)):
            if channel.state.is_closed and method_id != MethodId.CHANNEL_CLOSE:
                return None
            return handler(channel, item)
        if item.frame_type == FrameType.HEARTBEAT:
            pass
        elif method_id == MethodId.CONNECTION_CLOSE and not item.channel:
            return self.closer.handle_client_close(item)
        elif method_id == MethodId.CONNECTION_CLOSE_OK:
            if self.state.is_close_forced:
                self.closer.handle_client_disconnect()
                return None
            self.state.process_event(SessionEvent.CONNECTION_FINISHED)
        elif not self.state.is_authenticated:
            self.handshake.forward_client_frame(item)
            return self._wait_for_open_ok() if method_id == MethodId.CONNECTION_OPEN else None
        elif method_id == MethodId.CHANNEL_OPEN and item.channel:
            return self._open_channel(item)
        elif method_id == MethodId.CONNECTION_UPDATE_SECRET:
            self._permission_check.clear_cache()
        elif channel and method_id == MethodId.CHANNEL_CLOSE_OK:
            self._handle_channel_close_ok(channel, ChannelEvent.CLIENT_CLOSE_OK)
        elif channel and channel.state.is_closed:
            return None
        context.broker_output.append(item.encode())
        return None

    def _wait_for_open_ok(self) -> SuspendedOperation:
        while self.state.broker is SessionState.HANDSHAKE:
            yield BLOCK_CONNECTION

    def _open_channel(self, frame: Frame) -> SuspendedOperation:
        context, number = self.context, frame.channel
        while (
            (existing_channel := context.channels.get(number))
            and existing_channel.state.awaits_broker_close_ok
            and not self.state.broker.is_closing
        ):
            yield BLOCK_CONNECTION
        if existing_channel is None:
            channel = context.channels[number] = ProxyChannel(number)
            if self.state.broker.is_closing:
                channel.process_event(ChannelEvent.ABORTED)
            elif context.is_shutting_down:
                channel.process_event(ChannelEvent.DRAIN_STARTED)
        context.broker_output.append(frame.encode())

    def _close_channel(self, channel: ProxyChannel, frame: Frame) -> SuspendedOperation:
        yield from self._delivery_handler.drain_dead_letters([channel])
        channel.process_event(ChannelEvent.CLIENT_CLOSE)
        self.context.broker_output.append(frame.encode())

    def _handle_channel_close_ok(self, channel: ProxyChannel, event: ChannelEvent) -> None:
        channel.process_event(event)
        if channel.state is ChannelState.CLOSED:
            del self.context.channels[channel.number]

    def _handle_broker_item(self, item: Frame | Message) -> SuspendedOperation | None:
        context = self.context
        channel = context.channels.get(item.channel)
        if isinstance(item, Message):
            if item.method_id != _BASIC_RETURN:
                return self._delivery_handler.handle_delivery(channel, item) if channel else None
            content = item.method_payload, item.properties, item.body
            append_message_frames(context.client_output, item.channel, *content, context.frame_max)
        elif channel:
            if handler := self._broker_handlers.get(item.method_id):
                return handler(channel, item)
            self._handle_broker_channel_frame(channel, item)
        elif item.channel == self._permission_check.probe_channel_number:
            self._permission_check.receive_frame(item)
        elif item.channel:
            context.client_output.append(item.encode())
        else:
            self._handle_broker_connection_frame(item)
        return None

    def _handle_broker_channel_frame(self, channel: ProxyChannel, frame: Frame) -> None:
        data = frame.encode()
        match frame.method_id:
            case MethodId.CHANNEL_OPEN_OK | MethodId.CONFIRM_SELECT_OK:
                channel.pending_reply_count -= 1
            case MethodId.CHANNEL_FLOW_OK if channel.pending_flow_count:
                channel.pending_flow_count -= 1
                return
            case MethodId.TX_COMMIT_OK | MethodId.TX_ROLLBACK_OK if channel.transaction:
                completions = channel.transaction.pending_completions
                if completions and not completions.popleft():
                    return  # The reply to the gate's own tx.commit.
            case MethodId.CHANNEL_CLOSE:
                channel.process_event(ChannelEvent.BROKER_CLOSE)
                # The broker's 404 names the exchange if the gate triggered this close.
                if CHANNEL_CLOSE_TRIGGER_EXCHANGE.encode() in frame.payload:
                    data = channel.close_frame_override or data
                channel.close_frame_override = None
            case MethodId.CHANNEL_CLOSE_OK:
                self._handle_channel_close_ok(channel, ChannelEvent.BROKER_CLOSE_OK)
        self.context.client_output.append(data)

    def _handle_broker_connection_frame(self, frame: Frame) -> None:
        state = self.state
        self.handshake.forward_broker_frame(frame)
        match frame.method_id:
            case MethodId.CONNECTION_OPEN_OK:
                state.process_event(SessionEvent.OPEN_OK_RECEIVED)
                # Like RabbitMQ, accept clients that exclude the frame overhead from frame_max.
                parser = self.client_queue.parser
                size_limit = max(parser.frame_max, parser.content_max)
                parser.frame_max = min(self.context.frame_max, size_limit) + FRAME_OVERHEAD
            case MethodId.CONNECTION_CLOSE_OK:
                state.process_event(SessionEvent.CONNECTION_FINISHED)
            case MethodId.CONNECTION_CLOSE:
                self.closer.handle_broker_close()
