"""Validates a message against each guard that applies to it, and records the outcome. No I/O."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import msgspec

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.error_replies import ERROR_REPLY_TYPE
from proxy.edge.protocol.context import BLOCK_CHANNEL, ProxyChannel, SchemaDeadline, SessionHost
from proxy.edge.protocol.guards import Guard, GuardMatch
from proxy.edge.protocol.rpc_tracker import RpcCallKey
from proxy.schemas.result import (
    CONTROL_RESULT,
    UNKNOWN_TYPE_LABEL,
    UNVALIDATED_RESULT,
    DeadLetterReason,
    ValidationResult,
    ValidationStatus,
)
from proxy.telemetry.message_metrics import increment_counters
from proxy.validation.attribution import ClientIdentity
from proxy.validation.locators import read_locator
from proxy.validation.type_modes import is_enforced

_UNRESOLVED_STATUSES = (ValidationStatus.PENDING, ValidationStatus.VERSION_NOT_FOUND)


@dataclass(slots=True)
class GuardResult:
    """The result of validating one message with one guard."""

    guard: Guard
    call_key: RpcCallKey | None
    """The call that the message answers, if it is an RPC reply."""
    result: ValidationResult

    @property
    def blocks_message(self) -> bool:
        """Whether the message must not be forwarded."""
        return (
            self.result.reason is not None
            and self.guard.is_enforcing
            and is_enforced(self.guard.settings, self.result)
        )


class _ErrorReplyBody(msgspec.Struct, forbid_unknown_fields=True):
    reason: str = msgspec.field(name="reason")
    error: str = msgspec.field(name="error")
    type: str = msgspec.field(name="type")
    route: str = msgspec.field(name="route")


def validate_with_guards(
    host: SessionHost,
    matches: list[GuardMatch],
    message: Message,
    deadline: SchemaDeadline,
    is_cancelled: Callable[[], bool],
    inline_result: ValidationResult | None = None,
) -> Generator[bool, None, list[GuardResult]]:
    """Return the result of each guard in `matches`, up to the first that blocks `message`.

    The list is empty if `is_cancelled` returns True while a validation is pending. With a single
    match, pass the result of an earlier inline validation as `inline_result`.
    """
    if matches[0][1] and _is_error_reply(message):
        return [GuardResult(*matches[0], UNVALIDATED_RESULT)]
    guard_results = []
    for guard, call_key in matches:
        validator = guard.get_reply_validator(call_key) if call_key else guard.validator
        if validator is None:
            guard_results.append(GuardResult(guard, call_key, UNVALIDATED_RESULT))
            continue
        result = inline_result or validator.validate_message(
            message, validator.read_properties(message.properties)
        )
        if result.status in _UNRESOLVED_STATUSES:
            validation = host.start_validation(guard, validator, message, deadline)
            try:
                while not validation.done():
                    if is_cancelled():
                        return []
                    yield BLOCK_CHANNEL
                result = validation.result()
            finally:
                validation.cancel()
        if call_key and result.is_accepted and result is not CONTROL_RESULT:
            result = _check_reply_type(guard, call_key, result)
        guard_results.append(GuardResult(guard, call_key, result))
        if guard_results[-1].blocks_message:
            break
    return guard_results


def _is_error_reply(message: Message) -> bool:
    """Return whether `message` is another gate's error reply, which has no registered schema."""
    if ERROR_REPLY_TYPE not in message.properties:
        return False
    try:
        msgspec.json.decode(message.body, type=_ErrorReplyBody)
    except ValueError:
        return False
    return Properties(message.properties).fields.get("type") == ERROR_REPLY_TYPE


def _check_reply_type(
    guard: Guard, call_key: RpcCallKey, result: ValidationResult
) -> ValidationResult:
    """Return `result`, or an invalid result if `rpc.replies` does not allow the reply's type."""
    if not (guard.rpc_tracker and guard.settings.rpc):
        return result  # A reload removed `rpc` during the validation.
    call = guard.rpc_tracker.find_call(call_key)
    allowed_types = guard.settings.rpc.replies.get(call.request_type) if call else None
    if call is None or allowed_types is None or result.type in allowed_types:
        return result
    registered_types = guard.validation_service.type_names
    if result.type == UNKNOWN_TYPE_LABEL and not set(allowed_types) <= set(registered_types):
        return result  # The reply has no schema, and may be of an allowed type that has none.
    rule = f"rpc.replies: this type does not answer {call.request_type}"
    return ValidationResult(
        ValidationStatus.INVALID, result.type, reason=DeadLetterReason.SCHEMA_VIOLATION, rule=rule
    )


def create_forward_callback(
    host: SessionHost,
    channel: ProxyChannel,
    guard_result: GuardResult,
    message: Message,
    client: ClientIdentity,
) -> Callable[[], None]:
    """Return a function that records `message` as forwarded, in the metrics and the RPC tracker.

    The function holds no reference to `message`, so a transaction can keep it until the commit.
    """
    guard, call_key, result = guard_result.guard, guard_result.call_key, guard_result.result
    if result.reason:
        guard.metrics.record_invalid_message(message, result, "forwarded", client)
    counters, rpc_tracker = guard.metrics.get_forwarded_counters(result), guard.rpc_tracker
    request_key = operation_id = None
    if guard.settings.rpc and not call_key:
        fields = Properties(message.properties).fields
        if reply_to := fields.get("reply_to"):
            request_key = channel.resolve_reply_address(reply_to), fields.get("correlation_id", b"")
            locator = guard.settings.rpc.operation_id
            operation_id = read_locator(locator, message) if locator else None

    def record_forwarded() -> None:
        increment_counters(counters)
        if rpc_tracker and call_key:
            rpc_tracker.record_reply(call_key, host.get_time(), is_valid=not result.reason)
        elif rpc_tracker and request_key:
            rpc_tracker.record_request(request_key, result.type, operation_id, host.get_time())

    return record_forwarded
