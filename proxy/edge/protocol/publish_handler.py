"""Forwards a client's valid publishes and refuses the invalid ones. No I/O.

The channel's mode decides how: a nack in confirm mode, a failed tx.commit in transaction mode,
and a dead letter otherwise.
"""

from collections.abc import Callable

from msgspec.structs import replace

from proxy.amqp.constants import FrameType, MethodId, ReplyCode
from proxy.amqp.frames import (
    Frame,
    Message,
    ProtocolError,
    append_message_frames,
    decode_settlement,
    encode_nack,
)
from proxy.amqp.methods import (
    decode_flags,
    encode_close_frame,
    encode_exchange_declare,
    replace_delivery_tag,
)
from proxy.broker.error_replies import build_error_reply
from proxy.edge.protocol.confirm_mapper import ConfirmSequenceMapper
from proxy.edge.protocol.context import (
    BLOCK_CHANNEL,
    BLOCK_CONNECTION,
    ProxyChannel,
    SchemaDeadline,
    SessionContext,
    SuspendedOperation,
    Transaction,
)
from proxy.edge.protocol.guard_validation import (
    GuardResult,
    create_forward_callback,
    validate_with_guards,
)
from proxy.edge.protocol.guards import (
    REPLACED_REPLY_HEADERS,
    Guard,
    GuardIndex,
    GuardMatch,
    PendingDeadLetter,
)
from proxy.edge.protocol.permission_check import PublishPermissionCheck
from proxy.edge.protocol.replies import encode_refusal_return, format_refusal_text
from proxy.edge.protocol.state import ChannelEvent
from proxy.schemas.result import ValidationResult
from proxy.telemetry.logs import log
from proxy.telemetry.message_metrics import increment_counters

CHANNEL_CLOSE_TRIGGER_EXCHANGE = "amq.gate.refused-an-invalid-message"
"""An exchange that cannot exist, because clients may not declare names that start with `amq.`."""

MAX_PENDING_DEAD_LETTER_BYTES = 2 << 20
"""The limit for one connection, so that a single client cannot fill a guard's buffer."""

_BASIC_PUBLISH = int(MethodId.BASIC_PUBLISH)
_SELECT_NOWAIT = 1


class PublishHandler:
    """Handles the publishes, confirms and transactions of one connection."""

    def __init__(
        self,
        context: SessionContext,
        guard_index: GuardIndex,
        create_deadline: Callable[[], SchemaDeadline],
    ) -> None:
        self._create_deadline = create_deadline
        self.permission_check = PublishPermissionCheck(context)
        self._context = context
        self._match_publish = guard_index.match_publish

    def handle_publish(self, message: Message) -> SuspendedOperation | None:
        """Forward `message`, or return the operation that validates it. Raises ProtocolError."""
        context = self._context
        channel = context.channels.get(message.channel)
        if channel is None or message.method_id != _BASIC_PUBLISH:
            raise ProtocolError(
                f"content on channel {message.channel} is not a basic.publish on an open channel"
            )
        confirm_mapper = channel.confirm_mapper
        if channel.state.is_closed or (context.is_shutting_down and confirm_mapper):
            return None
        if matches := self._match_publish(message):
            guard = matches[0][0]
            if len(matches) > 1 or guard.rpc_tracker or channel.transaction:
                return self._validate_publish(channel, matches, message)
            # The common case is inlined for speed: one guard, and a result with cached counters.
            validator = guard.validator
            result = validator.validate_message(
                message, validator.read_properties(message.properties)
            )
            counters = guard.metrics.forwarded_counters_cache.get(result)
            if counters is None or not (confirm_mapper or guard.has_seen_publish_without_confirms):
                return self._validate_publish(channel, matches, message, result)
            for series in counters:
                series.value += 1
        self._forward_publish(channel, message)
        return None

    def _forward_publish(self, channel: ProxyChannel, message: Message) -> None:
        if channel.confirm_mapper:
            channel.confirm_mapper.forward_count += 1
        elif channel.transaction:
            channel.transaction.has_client_operations = True
        context = self._context
        append_message_frames(
            context.broker_output,
            message.channel,
            message.method_payload,
            message.properties,
            message.body,
            context.frame_max,
        )

    def _validate_publish(
        self,
        channel: ProxyChannel,
        matches: list[GuardMatch],
        message: Message,
        inline_result: ValidationResult | None = None,
    ) -> SuspendedOperation:
        context = self._context
        if not (channel.confirm_mapper or channel.transaction):
            for guard, _ in matches:
                self._warn_about_missing_confirms(guard)

        def is_cancelled() -> bool:
            return channel.state.is_closed or bool(
                context.is_shutting_down and channel.confirm_mapper
            )

        guard_results = yield from validate_with_guards(
            context.host, matches, message, self._create_deadline(), is_cancelled, inline_result
        )
        if not guard_results or channel.state.is_closed:
            return
        if guard_results[-1].blocks_message:
            yield from self._refuse_publish(channel, guard_results[-1], message)
            return
        self._forward_publish(channel, message)
        for guard_result in guard_results:
            record_forwarded = create_forward_callback(
                context.host, channel, guard_result, message, context.publisher_identity
            )
            if channel.transaction:
                channel.transaction.commit_callbacks.append(record_forwarded)
            else:
                record_forwarded()

    def _warn_about_missing_confirms(self, guard: Guard) -> None:
        if guard.is_enforcing and not guard.has_seen_publish_without_confirms:
            log.warning(
                "publisher uses no confirms",
                route=guard.name,
                client=self._context.client_address,
                effect="invalid messages are dead-lettered to "
                f"{guard.settings.dead_letter.queue} without notifying the publisher",
            )
        guard.has_seen_publish_without_confirms = True

    def _refuse_publish(
        self, channel: ProxyChannel, guard_result: GuardResult, message: Message
    ) -> SuspendedOperation:
        guard, result, context = guard_result.guard, guard_result.result, self._context
        if transaction := channel.transaction:
            transaction.first_invalid_result = transaction.first_invalid_result or result
        elif confirm_mapper := channel.confirm_mapper:
            while channel.pending_reply_count and not channel.state.is_closed:
                yield BLOCK_CONNECTION
            if channel.state.is_closed:
                return
            output = context.client_output
            start_index = len(output)
            if guard.settings.return_reason:
                content = encode_refusal_return(message, result), message.properties, message.body
                append_message_frames(output, channel.number, *content, context.frame_max)
            output.append(encode_nack(channel.number, confirm_mapper.record_refusal()))
            context.refusal_bytes += sum(map(len, output[start_index:]))
        elif close_reason := (yield from self.permission_check.check_publish(channel, message)):
            self._trigger_channel_close(channel, *close_reason, MethodId.BASIC_PUBLISH)
        else:
            yield from self._dead_letter_publish(guard_result, message)
            return
        guard.metrics.record_invalid_message(message, result, "refused", context.publisher_identity)
        increment_counters(guard.metrics.get_outcome_counters(result, "refused"))
        if guard.rpc_tracker and guard_result.call_key:
            guard.rpc_tracker.record_invalid_reply(guard_result.call_key)

    def _dead_letter_publish(
        self, guard_result: GuardResult, message: Message
    ) -> SuspendedOperation:
        guard, result, context = guard_result.guard, guard_result.result, self._context
        host = context.host
        # At shutdown, waiting would lose the valid publishes that are queued behind this one.
        while not context.is_shutting_down and (
            guard.dead_letter_sink.is_full
            or (
                context.pending_dead_letter_bytes >= MAX_PENDING_DEAD_LETTER_BYTES
                and not context.is_client_closed
            )
        ):
            yield BLOCK_CHANNEL

        def record_outcome(is_stored: bool) -> None:
            context.pending_dead_letter_bytes -= size
            context.has_dropped_publish |= not is_stored
            increment_counters(
                guard.metrics.get_dead_lettered_counters(result)
                if is_stored
                else guard.metrics.get_outcome_counters(result, "dropped")
            )
            host.schedule_processing()

        dead_letter = PendingDeadLetter(message, result, record_outcome)
        size = dead_letter.estimated_size
        context.pending_dead_letter_bytes += size
        guard.metrics.record_invalid_message(
            message, result, "dead-lettered", context.publisher_identity
        )
        if guard.rpc_tracker and guard_result.call_key:
            # Without confirms the RPC server is not notified, so it will not send a valid reply.
            error_reply = build_error_reply(message, guard.name, result)
            dead_letter.error_reply = replace(error_reply, routing_key=message.routing_key)
            dead_letter.extra_gate_headers = REPLACED_REPLY_HEADERS
            guard.rpc_tracker.record_reply(guard_result.call_key, host.get_time(), is_valid=False)
        if login := context.publisher_identity.login:
            dead_letter.extra_gate_headers = {**dead_letter.extra_gate_headers, "login": login}
        guard.dead_letter_sink.submit_dead_letter(dead_letter)

    def _trigger_channel_close(
        self, channel: ProxyChannel, reply_code: int, reply_text: str, failed_method_id: int
    ) -> None:
        """Make the broker close `channel`, so that both peers run the normal close handshake."""
        if channel.state.is_closed:
            return
        channel.process_event(ChannelEvent.ABORTED)
        channel.close_frame_override = encode_close_frame(
            channel.number, reply_code, reply_text, failed_method_id
        )
        payload = encode_exchange_declare(
            CHANNEL_CLOSE_TRIGGER_EXCHANGE, "direct", {}, passive=True
        )
        self._context.broker_output.append(
            Frame(FrameType.METHOD, channel.number, payload).encode()
        )

    def handle_mode_select(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward confirm.select or tx.select. The broker closes a channel that selects both."""
        self._context.broker_output.append(frame.encode())
        if channel.transaction:
            return
        if frame.method_id == MethodId.CONFIRM_SELECT:
            channel.confirm_mapper = channel.confirm_mapper or ConfirmSequenceMapper()
            if not decode_flags(frame.payload, 4) & _SELECT_NOWAIT:
                channel.pending_reply_count += 1
        elif not channel.confirm_mapper:
            channel.transaction = Transaction()
            channel.delivery_tracker.begin_transaction()

    def handle_transaction_end(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward tx.commit or tx.rollback. Committing an invalid publish closes the channel."""
        if transaction := channel.transaction:
            if frame.method_id == MethodId.TX_ROLLBACK:
                channel.delivery_tracker.roll_back_transaction()
            elif transaction.first_invalid_result:
                reply_text = format_refusal_text(transaction.first_invalid_result)
                self._trigger_channel_close(
                    channel, ReplyCode.PRECONDITION_FAILED, reply_text, MethodId.TX_COMMIT
                )
                return
            else:
                channel.delivery_tracker.begin_transaction()
                for callback in transaction.commit_callbacks:
                    callback()
            transaction.pending_completions.append(True)
            channel.transaction = Transaction(pending_completions=transaction.pending_completions)
        self._context.broker_output.append(frame.encode())

    def handle_confirm(self, channel: ProxyChannel, frame: Frame) -> None:
        """Forward the broker's ack or nack with the client's sequence numbers."""
        output = self._context.client_output
        if channel.confirm_mapper is None:
            output.append(frame.encode())
            return
        broker_number, multiple = decode_settlement(frame.payload)
        for client_number in channel.confirm_mapper.map_confirm(broker_number, multiple):
            if client_number == broker_number:
                output.append(frame.encode())
            else:
                output.append(replace_delivery_tag(frame, client_number, multiple))
