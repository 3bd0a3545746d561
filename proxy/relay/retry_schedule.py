"""Computes the delay before the next attempt, for routes and retries. No I/O."""

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.dead_letter_format import GateHeaders
from proxy.config.routes import RetryScheduleSettings
from proxy.schemas.result import DeadLetterReason

EXPIRED_RULE = "the message's expiration elapses before its next attempt"

_EXPIRY_HEADER = "expires-at"


def _parse_integer_header(gate_headers: GateHeaders, name: str, default: int) -> int:
    value = gate_headers.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 20 else default


def schedule_next_attempt(
    schedule: RetryScheduleSettings, gate_headers: GateHeaders, now: float
) -> tuple[GateHeaders, float | DeadLetterReason]:
    """Count one failed attempt at Unix time `now`.

    Returns the updated gate headers, and either the delay in seconds before the next attempt or
    the dead-letter reason if the schedule allows no further attempt.
    """
    attempt_count = _parse_integer_header(gate_headers, "attempt", 0) + 1
    first_failure_ms = _parse_integer_header(gate_headers, "since", round(now * 1000))
    gate_headers = {**gate_headers, "attempt": str(attempt_count), "since": str(first_failure_ms)}
    if attempt_count > len(schedule.delays):
        return gate_headers, DeadLetterReason.RETRIES_EXHAUSTED
    delay = schedule.delays[attempt_count - 1]
    if now + delay > first_failure_ms / 1000 + schedule.deadline:
        return gate_headers, DeadLetterReason.DEADLINE_EXCEEDED
    return gate_headers, delay


def record_expiry_time(message: Message, gate_headers: GateHeaders, now: float) -> GateHeaders:
    """Return `gate_headers` with the time at which `message` expires, if it has an `expiration`.

    The broker does not report the age of a message, so the TTL starts at the first delay.
    """
    expiration = Properties(message.properties).fields.get("expiration", b"")
    if _EXPIRY_HEADER in gate_headers or not expiration.removeprefix(b"+").isdigit():
        return gate_headers
    start_ms = _parse_integer_header(gate_headers, "since", round(now * 1000))
    return {**gate_headers, _EXPIRY_HEADER: str(start_ms + int(expiration))}


def is_expired_at(gate_headers: GateHeaders, unix_time: float) -> bool:
    """Return whether the time that `record_expiry_time` recorded is at or before `unix_time`."""
    time_ms = round(unix_time * 1000)
    return _parse_integer_header(gate_headers, _EXPIRY_HEADER, time_ms + 1) <= time_ms
