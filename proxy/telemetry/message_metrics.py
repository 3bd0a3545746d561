"""Counters and log events for the message outcomes of a route, retry or guard."""

from collections.abc import Iterable

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.schemas.result import UNKNOWN_TYPE_LABEL, DeadLetterReason, ValidationResult
from proxy.telemetry import tracing
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log
from proxy.telemetry.metrics import Counter, Series
from proxy.telemetry.violations import count_violation, get_keyword
from proxy.validation.attribution import (
    ClientIdentity,
    ProducerReader,
    get_failing_field,
    read_trace_context,
)

MESSAGES = Counter("messages_total", "Processed messages, by outcome.", "route", "type", "outcome")
REJECTS = Counter(
    "rejects_total",
    "Failed validations, including those in observe mode.",
    "route",
    "type",
    "reason",
)
DEAD_LETTERS = Counter(
    "dead_letters_total", "Messages that the gate sent to a dead-letter queue.", "route", "reason"
)
VERSIONS = Counter(
    "versions_total",
    "Valid messages, by the schema version that accepted them.",
    "route",
    "type",
    "version",
)

OUTCOMES = ("forwarded", "dead_lettered", "refused", "retried", "dropped")
_MAX_PREINITIALIZED_TYPES = 20
_MAX_CACHED_RESULTS = 20_000
_SPAN_ATTRIBUTE_NAMES = frozendict(
    message_id="messaging.message.id",
    correlation_id="messaging.message.conversation_id",
    reason="error.type",
)
"""The log fields that have a name in OpenTelemetry's semantic conventions."""

CounterGroup = tuple[Series, ...]
"""The series to increment together when a message's outcome is final."""


def increment_counters(counters: CounterGroup) -> None:
    """Increment each series in `counters` by 1."""
    for series in counters:
        series.value += 1


class MessageMetrics:
    """The message counters and rate-limited logs of one route, retry or guard.

    Series are initialized to 0, because a Prometheus rate() misses the first increment of a new
    series. With a large registry, a type's series are initialized at its first message instead.
    """

    def __init__(self, route: str, type_names: Iterable[str] = ()) -> None:
        self.route = route
        self.forwarded_counters_cache: dict[ValidationResult, CounterGroup] = {}
        """Results of `get_forwarded_counters`, which the fast path reads without a call."""
        self.producer_reader = ProducerReader()
        self._initialized_types: set[str] = set()
        self._log_limiters = {reason: LogRateLimiter() for reason in (*DeadLetterReason, None)}
        for reason in DeadLetterReason:
            DEAD_LETTERS.get_series(route, reason)
        known_types = list(type_names)
        for type_name in (
            UNKNOWN_TYPE_LABEL,
            *(known_types if len(known_types) <= _MAX_PREINITIALIZED_TYPES else ()),
        ):
            self._initialize_type_series(type_name)

    def _initialize_type_series(self, type_name: str) -> None:
        self._initialized_types.add(type_name)
        for outcome in OUTCOMES:
            MESSAGES.get_series(self.route, type_name, outcome)
        untyped_reasons = (DeadLetterReason.MISSING_TYPE, DeadLetterReason.UNKNOWN_TYPE)
        for reason in (
            DeadLetterReason.MALFORMED_BODY,
            *(
                untyped_reasons
                if type_name == UNKNOWN_TYPE_LABEL
                else (DeadLetterReason.SCHEMA_VIOLATION,)
            ),
        ):
            REJECTS.get_series(self.route, type_name, reason)

    def get_outcome_counters(self, result: ValidationResult, outcome: str) -> CounterGroup:
        """Return the `messages_total` series for the type of `result` and `outcome`."""
        if result.type not in self._initialized_types:
            self._initialize_type_series(result.type)
        return (MESSAGES.get_series(self.route, result.type, outcome),)

    def get_forwarded_counters(self, result: ValidationResult) -> CounterGroup:
        """Return the counters for a forwarded message, and cache them if it was accepted."""
        counters = self.get_outcome_counters(result, "forwarded")
        if result.is_accepted:
            if result.version:
                counters += (VERSIONS.get_series(self.route, result.type, result.version),)
            if len(self.forwarded_counters_cache) >= _MAX_CACHED_RESULTS:
                self.forwarded_counters_cache.clear()
            self.forwarded_counters_cache[result] = counters
        return counters

    def get_dead_lettered_counters(self, result: ValidationResult) -> CounterGroup:
        """Return the counters for a message dead-lettered with `result.reason`."""
        reason_series = DEAD_LETTERS.get_series(self.route, str(result.reason))
        return (*self.get_outcome_counters(result, "dead_lettered"), reason_series)

    def record_invalid_message(
        self,
        message: Message,
        result: ValidationResult,
        action: str,
        client: ClientIdentity | None = None,
    ) -> None:
        """Count, log and trace a failed validation. `action` names how the message is handled."""
        REJECTS.get_series(self.route, result.type, str(result.reason)).value += 1
        producer = self.producer_reader.read_producer(message)
        if producer is None and client and client.is_publisher:
            producer = client.login
        count_violation(self.route, producer, result)
        if (suppressed := self._log_limiters[result.reason].try_acquire()) is not None:
            fields = self._describe_message(message, result, producer, client)
            log.warning("invalid message", **fields, action=action, **suppressed)
        if tracing.span_recorder and (parent := read_trace_context(message)):
            fields = self._describe_message(message, result, producer, client)
            fields |= {"action": action, "keyword": get_keyword(result)}
            attributes = {
                _SPAN_ATTRIBUTE_NAMES.get(key) or f"amqp_gate.{key}": value
                for key, value in fields.items()
                if key != "trace_id"
            }
            attributes["messaging.system"] = "rabbitmq"
            tracing.span_recorder.record_error(
                parent, f"validate {self.route}", result.error, attributes
            )

    def log_message_event(
        self, event: str, message: Message, result: ValidationResult, **extra_fields: object
    ) -> None:
        """Log `event` with the message IDs and the failed rule, rate-limited per reason."""
        if (suppressed := self._log_limiters[result.reason].try_acquire()) is not None:
            producer = self.producer_reader.read_producer(message)
            fields = self._describe_message(message, result, producer, None)
            log.warning(event, **fields, **extra_fields, **suppressed)

    def _describe_message(
        self,
        message: Message,
        result: ValidationResult,
        producer: str | None,
        client: ClientIdentity | None,
    ) -> dict[str, str]:
        properties = Properties(message.properties).fields
        trace_context = read_trace_context(message)
        optional_fields = {
            "field": get_failing_field(result.pointer, result.rule),
            "producer": producer,
            "trace_id": trace_context.trace_id if trace_context else None,
            "login": client.login if client else None,
            "connection_name": client.connection_name if client else None,
        }
        return {
            "route": self.route,
            "type": result.declared_type or result.type,
            **{
                key: properties[key].decode(errors="backslashreplace")
                for key in ("message_id", "correlation_id")
                if key in properties
            },
            "reason": str(result.reason),
            "pointer": result.pointer,
            "rule": result.rule,
            **{key: value for key, value in optional_fields.items() if value},
        }
