"""Tracks the consumers and basic.get calls of a client, and the guard of each. No I/O."""

from proxy.amqp.constants import DIRECT_REPLY_TO, FrameType, MethodId
from proxy.amqp.frames import (
    Frame,
    encode_nack,
    encode_short_string,
)
from proxy.amqp.methods import (
    decode_flags,
    decode_string,
    encode_method_frame,
    replace_flags,
)
from proxy.edge.protocol.consumer_replacer import (
    CANCEL_NOWAIT,
    CONSUME_NOWAIT,
    ConsumerReplacer,
    record_cancelled_consumer,
    replace_consumer_tag,
)
from proxy.edge.protocol.context import (
    BLOCK_CHANNEL,
    ProxyChannel,
    SessionContext,
    Subscription,
    SuspendedOperation,
)
from proxy.edge.protocol.guards import (
    GuardIndex,
)

_DECLARE_PASSIVE = _GET_NO_ACK = 1
_CONSUME_NO_ACK = 2


class SubscriptionHandler:
    """Handles the methods that name a queue, or that start or end a subscription."""

    def __init__(
        self, context: SessionContext, guard_index: GuardIndex, consumer_replacer: ConsumerReplacer
    ) -> None:
        self._context = context
        self._guard_index = guard_index
        self._consumer_replacer = consumer_replacer

    def handle_queue_declare(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward queue.declare, and record the queue that an empty name now refers to."""
        queue, flags_offset = decode_string(frame.payload, 6)
        if queue:
            channel.last_declared_queue = queue.translate(None, b"\r\n")  # As the broker does.
        elif not decode_flags(frame.payload, flags_offset) & _DECLARE_PASSIVE:
            channel.last_declared_queue = None
        self._context.broker_output.append(frame.encode())

    def handle_queue_declare_ok(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward queue.declare-ok, and record the name of a server-named queue."""
        queue, _ = decode_string(frame.payload, 4)
        if channel.last_declared_queue is None and queue not in self._guard_index.guards_by_queue:
            channel.last_declared_queue = queue
        self._context.client_output.append(frame.encode())

    def _create_subscription(
        self, channel: ProxyChannel, queue: bytes, no_ack: int
    ) -> Subscription:
        queue = queue or channel.last_declared_queue or b""
        guard = self._guard_index.guards_by_queue.get(queue)
        gate_acks = bool(no_ack and guard and guard.is_enforcing and queue != DIRECT_REPLY_TO)
        reply_address = channel.resolve_reply_address(queue)
        return Subscription(reply_address, guard, not no_ack, gate_acks, queue)

    def reassign_guards(self) -> None:
        """Give each existing subscription the guard that its queue has after a reload."""
        for channel in self._context.channels.values():
            pending_consumers = (subscription for _, subscription in channel.pending_consumers)
            for subscription in (
                *channel.consumers.values(),
                *pending_consumers,
                channel.pending_get,
            ):
                if subscription:
                    subscription.guard = self._guard_index.guards_by_queue.get(subscription.queue)

    def handle_consume(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward basic.consume without no-wait.

        The gate needs consume-ok, which names the consumer tag and precedes its first delivery.
        """
        queue, tag_offset = decode_string(frame.payload, 6)
        consumer_tag, flags_offset = decode_string(frame.payload, tag_offset)
        flags = decode_flags(frame.payload, flags_offset)
        subscription = self._create_subscription(channel, queue, flags & _CONSUME_NO_ACK)
        subscription.nowait = bool(flags & CONSUME_NOWAIT)
        channel.pending_consumers.append((consumer_tag, subscription))
        flags &= ~CONSUME_NOWAIT
        if subscription.gate_acks:
            flags &= ~_CONSUME_NO_ACK
        arguments = frame.payload[flags_offset + 1 :]
        self._consumer_replacer.record_consume(channel, subscription, flags, arguments)
        self._context.broker_output.append(replace_flags(frame, flags_offset, flags))

    def handle_consume_ok(self, channel: ProxyChannel, frame: Frame) -> None:
        """Register the consumer, and forward basic.consume-ok unless the client set no-wait."""
        consumer_tag, _ = decode_string(frame.payload, 4)
        requested_tags = [tag for tag, _ in channel.pending_consumers]
        index = requested_tags.index(consumer_tag if consumer_tag in requested_tags else b"")
        _, subscription = channel.pending_consumers.pop(index)
        subscription.client_tag = subscription.broker_tag = consumer_tag
        channel.consumers[consumer_tag] = subscription
        if not subscription.nowait:
            self._context.client_output.append(frame.encode())

    def handle_cancel(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward the client's basic.cancel without no-wait."""
        consumer_tag, flags_offset = decode_string(frame.payload, 4)
        if decode_flags(frame.payload, flags_offset) & CANCEL_NOWAIT:
            channel.nowait_cancel_tags.append(consumer_tag)
        if replaced_subscription := channel.replaced_consumers.pop(consumer_tag, None):
            consumer_tag = replaced_subscription.broker_tag
        # The consumer may still be pending, if the client has not waited for consume-ok.
        for tag, subscription in (
            (consumer_tag, channel.consumers.get(consumer_tag)),
            *channel.pending_consumers,
        ):
            if subscription and tag == consumer_tag:
                subscription.prefetch_count = 0
        arguments = encode_short_string(consumer_tag) + b"\0"
        self._context.broker_output.append(
            encode_method_frame(channel.number, MethodId.BASIC_CANCEL, arguments)
        )

    def handle_consumer_cancelled(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward basic.cancel-ok or the broker's basic.cancel, with the client's consumer tag."""
        if frame.method_id == MethodId.BASIC_CANCEL:
            self._requeue_withheld_deliveries(channel)
        consumer_tag, _ = decode_string(frame.payload, 4)
        subscription = channel.consumers.get(consumer_tag)
        record_cancelled_consumer(channel, consumer_tag)
        is_cancel_ok = frame.method_id == MethodId.BASIC_CANCEL_OK
        if subscription:
            if consumer_tag != subscription.broker_tag and not is_cancel_ok:
                return  # The consumer has a replacement.
            subscription.prefetch_count, consumer_tag = 0, subscription.client_tag
            if channel.replaced_consumers.get(consumer_tag) is subscription:
                del channel.replaced_consumers[consumer_tag]
        if is_cancel_ok and consumer_tag in channel.nowait_cancel_tags:
            channel.nowait_cancel_tags.remove(consumer_tag)
        else:
            payload = replace_consumer_tag(frame.payload, consumer_tag)
            self._context.client_output.append(
                Frame(FrameType.METHOD, channel.number, payload).encode()
            )

    def _requeue_withheld_deliveries(self, channel: ProxyChannel) -> None:
        """Abandon the pending dead letters of `channel`, and requeue their deliveries.

        After a consumer timeout, RabbitMQ 4.3 has already requeued some of them without saying
        which, and each would be dead-lettered twice. In a transaction a nack would need a commit.
        """
        if channel.transaction or channel.state.is_draining or channel.state.is_closed:
            return
        withheld_tags = channel.delivery_tracker.withheld_tags
        self._context.broker_output.extend(
            encode_nack(channel.number, tag, requeue=True) for tag in withheld_tags
        )
        withheld_tags.clear()

    def handle_get(self, channel: ProxyChannel, frame: Frame) -> SuspendedOperation:
        """Forward basic.get once the channel's previous basic.get is answered."""
        queue, flags_offset = decode_string(frame.payload, 6)
        flags = decode_flags(frame.payload, flags_offset)
        while channel.pending_get and not channel.state.is_closed:
            yield BLOCK_CHANNEL
        subscription = self._create_subscription(channel, queue, flags & _GET_NO_ACK)
        subscription.get_frame = replace_flags(
            frame, flags_offset, 0 if subscription.gate_acks else flags
        )
        channel.pending_get = subscription
        self._context.broker_output.append(subscription.get_frame)
