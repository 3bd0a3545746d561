"""Replaces a consumer whose prefetch window holds only withheld deliveries. No I/O.

While a guard cannot dead-letter, as in a memory alarm, withheld deliveries stay unacknowledged and
the broker stops delivering. basic.qos does not affect a running consumer, but a new consumer has an
empty window. It starts before the old one is cancelled, so an auto-delete queue survives.
A channel-wide (`global`) limit does affect running consumers, so the gate raises it instead.

Invariants:
- The client sees only its own consumer tag.
- The client holds no delivery of a consumer that is replaced, so its prefetch limit still holds.
"""

from itertools import count

from proxy.amqp.constants import MethodId
from proxy.amqp.frames import Frame, Message, encode_short_string
from proxy.amqp.methods import decode_flags, decode_string, encode_method_frame
from proxy.edge.protocol.context import ProxyChannel, SessionContext, Subscription
from proxy.edge.protocol.guards import DeadLetterSink

CONSUME_NOWAIT, CANCEL_NOWAIT = 8, 1
_CONSUME_EXCLUSIVE = 4
_QOS_GLOBAL = 1
_MAX_PREFETCH_COUNT = 65535
_MAX_CANCELLED_CONSUMERS = 64

_replacement_ids = count(1)


def replace_consumer_tag(payload: bytes, consumer_tag: bytes) -> bytes:
    """Return the payload of a method whose first field is a consumer tag, with `consumer_tag`."""
    _, end_offset = decode_string(payload, 4)
    return payload[:4] + encode_short_string(consumer_tag) + payload[end_offset:]


def record_cancelled_consumer(channel: ProxyChannel, consumer_tag: bytes) -> None:
    """Keep the most recently cancelled consumers registered, because a delivery can follow."""
    if subscription := channel.consumers.get(consumer_tag):
        channel.cancelled_consumers.append((consumer_tag, subscription))
    if len(channel.cancelled_consumers) > _MAX_CANCELLED_CONSUMERS:
        oldest_tag, subscription = channel.cancelled_consumers.popleft()
        if channel.consumers.get(oldest_tag) is subscription:
            del channel.consumers[oldest_tag]


class ConsumerReplacer:
    """Tracks the prefetch windows of one connection's consumers, and replaces stalled ones."""

    def __init__(self, context: SessionContext) -> None:
        self._stalled_consumers: dict[Subscription, ProxyChannel] = {}
        self._globally_limited_channels: dict[ProxyChannel, DeadLetterSink] = {}
        """The channels that have a channel-wide prefetch limit and withheld deliveries."""
        self._context = context

    @property
    def is_active(self) -> bool:
        """Whether `restore_prefetch_windows` must be called periodically."""
        return bool(self._stalled_consumers or self._globally_limited_channels)

    def handle_qos(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward basic.qos, and record the prefetch count of the channel's later consumers."""
        prefetch_count = int.from_bytes(frame.payload[8:10])
        if decode_flags(frame.payload, 10) & _QOS_GLOBAL:
            channel.global_prefetch_count = channel.broker_global_prefetch_count = prefetch_count
        else:
            channel.prefetch_count = prefetch_count
            channel.global_prefetch_count = 0  # RabbitMQ removes the channel-wide limit.
        channel.pending_qos_replies.append(True)
        self._context.broker_output.append(frame.encode())

    def handle_qos_ok(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward basic.qos-ok, unless it answers the gate's own basic.qos."""
        if not channel.pending_qos_replies or channel.pending_qos_replies.pop(0):
            self._context.client_output.append(frame.encode())

    def record_consume(
        self, channel: ProxyChannel, subscription: Subscription, flags: int, arguments: bytes
    ) -> None:
        """Make `subscription` replaceable, given the `flags` and `arguments` sent to the broker."""
        if not flags & _CONSUME_EXCLUSIVE:
            subscription.prefetch_count = channel.prefetch_count
            subscription.consume_options = bytes((flags | CONSUME_NOWAIT,)) + arguments

    def record_withheld(
        self, channel: ProxyChannel, subscription: Subscription, message: Message
    ) -> None:
        """Count `message` against the prefetch window until `record_released` is called."""
        if channel.global_prefetch_count and subscription.guard:
            self._globally_limited_channels[channel] = subscription.guard.dead_letter_sink
        if b"x-stream-offset" in message.properties:
            subscription.prefetch_count = 0  # A new stream consumer would start at another offset.
        if not subscription.prefetch_count or channel.global_prefetch_count:
            return
        if decode_string(message.method_payload, 4)[0] == subscription.broker_tag:
            subscription.withheld_tags.add(message.delivery_tag)
            if len(subscription.withheld_tags) >= subscription.prefetch_count:
                self._stalled_consumers[subscription] = channel

    def record_released(self, subscription: Subscription, delivery_tag: int) -> None:
        """Record that a withheld delivery is about to be acknowledged, or was requeued."""
        if delivery_tag in subscription.withheld_tags:
            subscription.withheld_tags.remove(delivery_tag)
            self._stalled_consumers.pop(subscription, None)

    def restore_prefetch_windows(self) -> None:
        """Let the broker deliver again where a guard is paused and can buffer more dead letters."""
        for channel, sink in list(self._globally_limited_channels.items()):
            withheld_count = channel.pending_dead_letter_count
            is_limited = channel.global_prefetch_count and not channel.state.is_draining
            limit = min(channel.global_prefetch_count + withheld_count, _MAX_PREFETCH_COUNT)
            broker_limit = channel.broker_global_prefetch_count
            may_raise = sink.is_paused and not sink.is_full
            if is_limited and (limit < broker_limit or (limit > broker_limit and may_raise)):
                channel.broker_global_prefetch_count = limit
                self._send_qos(channel, limit, _QOS_GLOBAL)
            if not (is_limited and withheld_count):
                del self._globally_limited_channels[channel]
        for subscription, channel in list(self._stalled_consumers.items()):
            guard = subscription.guard
            if guard is None or channel.state.is_draining or not subscription.prefetch_count:
                del self._stalled_consumers[subscription]
            elif guard.dead_letter_sink.is_paused and not guard.dead_letter_sink.is_full:
                del self._stalled_consumers[subscription]
                self._replace_consumer(channel, subscription)

    def _replace_consumer(self, channel: ProxyChannel, subscription: Subscription) -> None:
        old_tag, new_tag = subscription.broker_tag, b"amqp-gate.%d" % next(_replacement_ids)
        subscription.broker_tag, subscription.is_replaced = new_tag, True
        subscription.withheld_tags.clear()
        channel.consumers[new_tag] = channel.replaced_consumers[subscription.client_tag] = (
            subscription
        )
        record_cancelled_consumer(channel, old_tag)
        # The reply address of a guarded queue is its name.
        names = encode_short_string(subscription.reply_address) + encode_short_string(new_tag)
        consume_arguments = bytes(2) + names + subscription.consume_options
        cancel_arguments = encode_short_string(old_tag) + bytes((CANCEL_NOWAIT,))
        output, number = self._context.broker_output, channel.number
        has_other_prefetch = channel.prefetch_count != subscription.prefetch_count
        if has_other_prefetch:
            self._send_qos(channel, subscription.prefetch_count)
        output.append(encode_method_frame(number, MethodId.BASIC_CONSUME, consume_arguments))
        output.append(encode_method_frame(number, MethodId.BASIC_CANCEL, cancel_arguments))
        if has_other_prefetch:
            self._send_qos(channel, channel.prefetch_count)

    def _send_qos(self, channel: ProxyChannel, prefetch_count: int, flags: int = 0) -> None:
        channel.pending_qos_replies.append(False)
        arguments = bytes(4) + prefetch_count.to_bytes(2) + bytes((flags,))
        self._context.broker_output.append(
            encode_method_frame(channel.number, MethodId.BASIC_QOS, arguments)
        )
