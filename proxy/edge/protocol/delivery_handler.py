"""Forwards valid deliveries to a client, and withholds and dead-letters invalid ones. No I/O.

Valid deliveries do not wait for the dead letter of an earlier invalid one. Instead, the client's
`multiple` acks are split so that none of them covers a withheld delivery.
"""

from collections.abc import Callable

from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import (
    Frame,
    Message,
    append_message_frames,
    decode_settlement,
    encode_ack,
)
from proxy.amqp.methods import (
    BASIC_GET_EMPTY,
    encode_method_frame,
    replace_delivery_tag,
)
from proxy.broker.error_replies import build_error_reply
from proxy.edge.protocol.consumer_replacer import (
    ConsumerReplacer,
    replace_consumer_tag,
)
from proxy.edge.protocol.context import (
    BLOCK_CHANNEL,
    BLOCK_CONNECTION,
    ProxyChannel,
    SchemaDeadline,
    SessionContext,
    Subscription,
    SuspendedOperation,
)
from proxy.edge.protocol.guard_validation import (
    GuardResult,
    create_forward_callback,
    validate_with_guards,
)
from proxy.edge.protocol.guards import (
    ANSWERED_REQUEST_HEADERS,
    REPLACED_REPLY_HEADERS,
    GuardIndex,
    GuardMatch,
    PendingDeadLetter,
    match_rpc_reply,
)
from proxy.edge.protocol.state import ChannelEvent
from proxy.schemas.result import ValidationResult
from proxy.telemetry.message_metrics import increment_counters

DEAD_LETTER_DRAIN_TIMEOUT = 5.0
"""The seconds that a close or recover waits for dead letters whose originals it would requeue."""

_BASIC_DELIVER = int(MethodId.BASIC_DELIVER)
_BASIC_REJECT = int(MethodId.BASIC_REJECT)
_UNKNOWN_SUBSCRIPTION = Subscription(b"", None, client_acks=True, gate_acks=False)


class DeliveryHandler:
    """Handles the deliveries and settlements of one connection."""

    def __init__(
        self,
        context: SessionContext,
        guard_index: GuardIndex,
        create_deadline: Callable[[], SchemaDeadline],
    ) -> None:
        self._create_deadline = create_deadline
        self.consumer_replacer = ConsumerReplacer(context)
        self._context = context
        self._guard_index = guard_index
        self._channels_with_pending_acks: set[ProxyChannel] = set()

    def handle_get_empty(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward basic.get-empty, which completes the pending basic.get."""
        channel.pending_get = None
        self._context.client_output.append(frame.encode())

    def handle_settlement(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward the client's ack, nack or reject for the deliveries that the client owns."""
        delivery_tag, multiple = decode_settlement(frame.payload)
        requested = delivery_tag, multiple and frame.method_id != _BASIC_REJECT
        if channel.transaction:
            channel.transaction.has_client_operations = True
        output = self._context.broker_output
        for settlement in channel.delivery_tracker.map_client_settlement(*requested):
            if settlement == requested:
                output.append(frame.encode())
            else:
                output.append(replace_delivery_tag(frame, *settlement))

    def handle_recover(self, channel: ProxyChannel, frame: Frame) -> SuspendedOperation:
        """Forward either form of recover as basic.recover.

        The gate needs recover-ok, which follows the last delivery that the broker requeues.
        """
        was_draining = channel.state.is_draining
        yield from self.drain_dead_letters([channel])
        channel.pending_recover_method = frame.method_id
        self._context.broker_output.append(
            encode_method_frame(channel.number, MethodId.BASIC_RECOVER, frame.payload[4:])
        )
        while channel.pending_recover_method and not channel.state.is_closed:
            yield BLOCK_CONNECTION
        if was_draining:
            channel.process_event(ChannelEvent.DRAIN_STARTED)

    def handle_recover_ok(self, channel: ProxyChannel, frame: Frame) -> None:
        """Discard the requeued delivery tags, and forward recover-ok if the client expects it."""
        if channel.pending_recover_method == MethodId.BASIC_RECOVER:
            self._context.client_output.append(frame.encode())
        channel.delivery_tracker.clear_tags()
        channel.pending_recover_method = None
        if not self._context.is_shutting_down:
            channel.process_event(ChannelEvent.RECOVER_COMPLETED)

    def drain_dead_letters(self, channels: list[ProxyChannel]) -> SuspendedOperation:
        """Wait for the pending dead letters of `channels`, and ack their original deliveries.

        Otherwise the broker would requeue the originals, and they would be dead-lettered twice.
        """
        for channel in channels:
            channel.process_event(ChannelEvent.DRAIN_STARTED)
        get_time = self._context.host.get_time
        deadline = get_time() + DEAD_LETTER_DRAIN_TIMEOUT
        while get_time() < deadline and any(
            channel.pending_dead_letter_count and not channel.state.is_closed
            for channel in channels
        ):
            yield BLOCK_CONNECTION
        self.flush_acks()

    def flush_acks(self) -> None:
        """Send the gate's pending acks on every channel where that is currently safe."""
        output = self._context.broker_output
        for channel in list(self._channels_with_pending_acks):
            transaction = channel.transaction
            if not channel.state.is_closed and channel.delivery_tracker.pending_ack_tags:
                # In a transaction an ack needs a commit, which must not commit the client's work.
                if channel.pending_recover_method or (
                    transaction
                    and (transaction.has_client_operations or any(transaction.pending_completions))
                ):
                    continue
                for delivery_tag, multiple in channel.delivery_tracker.pop_pending_acks():
                    output.append(encode_ack(channel.number, delivery_tag, multiple=multiple))
                if transaction:
                    transaction.pending_completions.append(False)
                    output.append(encode_method_frame(channel.number, MethodId.TX_COMMIT))
            self._channels_with_pending_acks.remove(channel)

    def handle_delivery(self, channel: ProxyChannel, message: Message) -> SuspendedOperation | None:
        """Forward a basic.deliver or basic.get-ok, or return the operation that validates it."""
        if message.method_id == _BASIC_DELIVER:
            payload = message.method_payload
            consumer_tag = payload[5 : 5 + payload[4]]
            subscription = channel.consumers.get(consumer_tag, _UNKNOWN_SUBSCRIPTION)
        else:
            subscription = channel.pending_get or _UNKNOWN_SUBSCRIPTION
        guard, rpc_guards = subscription.guard, self._guard_index.rpc_client_guards
        matches = result = None
        if rpc_guards:
            matches = match_rpc_reply(rpc_guards, subscription.reply_address, message)
        if guard and not (matches or guard.rpc_tracker or channel.state.is_draining):
            # The common case is inlined for speed: one guard, and a result with cached counters.
            validator = guard.validator
            result = validator.validate_message(
                message, validator.read_properties(message.properties)
            )
            if counters := guard.metrics.forwarded_counters_cache.get(result):
                for series in counters:
                    series.value += 1
                guard = None
        if guard:
            matches = [*(matches or ()), (guard, None)]
        if matches:
            return self._validate_delivery(channel, subscription, matches, message, result)
        self._forward_delivery(channel, subscription, message)
        return None

    def _forward_delivery(
        self, channel: ProxyChannel, subscription: Subscription, message: Message
    ) -> None:
        if subscription.client_acks:
            channel.delivery_tracker.forwarded_tags[message.delivery_tag] = True
        elif subscription.gate_acks:
            channel.delivery_tracker.pending_ack_tags.append(message.delivery_tag)
            self._channels_with_pending_acks.add(channel)
        self._write_delivery(
            channel, subscription, message.method_payload, message.properties, message.body
        )

    def _write_delivery(
        self,
        channel: ProxyChannel,
        subscription: Subscription,
        method_payload: bytes,
        properties: bytes,
        body: bytes,
    ) -> None:
        if subscription is channel.pending_get:
            channel.pending_get = None
        elif subscription.is_replaced:
            method_payload = replace_consumer_tag(method_payload, subscription.client_tag)
        context = self._context
        append_message_frames(
            context.client_output,
            channel.number,
            method_payload,
            properties,
            body,
            context.frame_max,
        )

    def _validate_delivery(
        self,
        channel: ProxyChannel,
        subscription: Subscription,
        matches: list[GuardMatch],
        message: Message,
        inline_result: ValidationResult | None,
    ) -> SuspendedOperation:
        host = self._context.host
        requires_ack = subscription.client_acks or subscription.gate_acks

        def will_be_requeued() -> bool:
            return channel.state.is_draining and requires_ack

        guard_results: list[GuardResult] = []
        if not will_be_requeued():
            guard_results = yield from validate_with_guards(
                host, matches, message, self._create_deadline(), will_be_requeued, inline_result
            )
        is_blocked = bool(guard_results) and guard_results[-1].blocks_message
        while (
            is_blocked
            and guard_results[-1].guard.dead_letter_sink.is_full
            and not will_be_requeued()
        ):
            yield BLOCK_CHANNEL
        if will_be_requeued() or not guard_results:
            channel.delivery_tracker.withheld_tags[message.delivery_tag] = None
            if subscription is channel.pending_get:
                get_empty = Frame(FrameType.METHOD, channel.number, BASIC_GET_EMPTY)
                self.handle_get_empty(channel, get_empty)
        elif is_blocked:
            self._withhold_delivery(channel, subscription, guard_results[-1], message)
        else:
            self._forward_delivery(channel, subscription, message)
            for guard_result in guard_results:
                create_forward_callback(
                    host, channel, guard_result, message, self._context.consumer_identity
                )()

    def _withhold_delivery(
        self,
        channel: ProxyChannel,
        subscription: Subscription,
        guard_result: GuardResult,
        message: Message,
    ) -> None:
        guard, result, host = guard_result.guard, guard_result.result, self._context.host
        tracker, delivery_tag = channel.delivery_tracker, message.delivery_tag
        requires_ack = subscription.client_acks or subscription.gate_acks

        def record_outcome(is_stored: bool) -> None:
            channel.pending_dead_letter_count -= 1
            self.consumer_replacer.record_released(subscription, delivery_tag)
            if is_stored:
                increment_counters(guard.metrics.get_dead_lettered_counters(result))
                tracker.release_withheld_tag(delivery_tag)
                self._channels_with_pending_acks.add(channel)
            elif not requires_ack:
                increment_counters(guard.metrics.get_outcome_counters(result, "dropped"))
            host.schedule_processing()

        dead_letter = PendingDeadLetter(message, result, record_outcome)
        channel.pending_dead_letter_count += 1
        if requires_ack:
            tracker.withheld_tags[delivery_tag] = None
            self.consumer_replacer.record_withheld(channel, subscription, message)
            dead_letter.is_still_pending = lambda: (
                delivery_tag in tracker.withheld_tags and not channel.state.is_closed
            )
        guard.metrics.record_invalid_message(
            message, result, "dead-lettered", self._context.consumer_identity
        )
        if rpc_tracker := guard.rpc_tracker:
            reply = build_error_reply(message, guard.name, result)
            if guard_result.call_key:
                rpc_tracker.record_reply(guard_result.call_key, host.get_time(), is_valid=False)
                if subscription.client_acks:
                    tracker.forwarded_tags[delivery_tag] = False
                self._write_delivery(
                    channel, subscription, message.method_payload, reply.properties, reply.body
                )
                dead_letter.extra_gate_headers = REPLACED_REPLY_HEADERS
            elif reply.routing_key:
                dead_letter.error_reply = reply
                dead_letter.extra_gate_headers = ANSWERED_REQUEST_HEADERS
        if subscription is channel.pending_get:
            self._context.broker_output.append(subscription.get_frame)
        guard.dead_letter_sink.submit_dead_letter(dead_letter)
