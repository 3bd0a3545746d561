"""Guards, and the index that finds the guards that apply to a message. No I/O."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties, get_routing_keys
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.config.edge import GuardSettings, RpcSettings
from proxy.config.topic_patterns import compile_topic_pattern
from proxy.config.validation import ReplySettings
from proxy.edge.protocol.rpc_tracker import RpcCallKey, RpcTracker
from proxy.schemas.result import ValidationResult
from proxy.telemetry.message_metrics import MessageMetrics
from proxy.validation.attribution import ProducerReader
from proxy.validation.envelope_presets import ENVELOPE_PRESETS
from proxy.validation.validator import MessageValidator
from proxy.validation_service.service import ValidationService

ANSWERED_REQUEST_HEADERS = frozendict(replied="true")
REPLACED_REPLY_HEADERS = frozendict(replied="true", rpc="reply")
_INHERITED_REPLY_SETTINGS = {
    "name",
    "format",
    "unknown_type",
    "unknown_fields",
    "duplicate_keys",
    "type_modes",
}
_BYTES_PER_DEAD_LETTER = 1024
_CELERY_DELAY_EXCHANGE = re.compile(rb"(?:.+_)?celery_delayed_(?:\d+|delivery)")
_CELERY_DELAY_PREFIX = re.compile(rb"\A(?:[01]\.){28}")
"""The countdown in binary, which Celery puts before the routing key of a delayed task."""


@dataclass(slots=True, eq=False)
class PendingDeadLetter:
    """An invalid message that is not yet confirmed in its dead-letter queue."""

    message: Message
    result: ValidationResult
    on_finished: Callable[[bool], None]
    """Called with True if the dead letter is stored, and with False if it never will be."""
    is_still_pending: Callable[[], bool] = lambda: True
    """Returns False once the broker has requeued the original message."""
    error_reply: OutgoingMessage | None = None
    """Sent after the dead letter is stored."""
    extra_gate_headers: Mapping[str, str] = frozendict()
    connection_failure_count: int = 0
    """How often the connection closed while this was the only unconfirmed message."""

    @property
    def estimated_size(self) -> int:
        """The bytes of memory that the dead letter uses while it is buffered."""
        return len(self.message.body) + len(self.message.properties) + _BYTES_PER_DEAD_LETTER


class DeadLetterSink(Protocol):
    """A bounded buffer of messages for a guard's dead-letter queue."""

    @property
    def is_full(self) -> bool:
        """Whether callers must wait before they submit another dead letter."""

    @property
    def is_paused(self) -> bool:
        """Whether the broker currently refuses or blocks dead letters."""

    def submit_dead_letter(self, dead_letter: PendingDeadLetter) -> None:
        """Buffer `dead_letter` for publishing."""


class Guard:
    """The validators, metrics and dead-letter sink of one entry in `edge.guards`."""

    def __init__(
        self,
        settings: GuardSettings,
        validation_service: ValidationService,
        dead_letter_sink: DeadLetterSink,
    ) -> None:
        self.name = settings.name
        self.validation_service = validation_service
        self.dead_letter_sink = dead_letter_sink
        self.metrics = MessageMetrics(settings.name, validation_service.type_names)
        self.rpc_tracker: RpcTracker | None = None
        self.has_seen_publish_without_confirms = False
        self.schema_timeout_time = -math.inf
        """When a message last reached its deadline without a schema."""
        self.apply_settings(settings)

    def apply_settings(self, settings: GuardSettings) -> None:
        """Use `settings` from the next message on. Pending RPC calls stay tracked."""
        self.settings = settings
        self.is_enforcing = settings.enforces_any_type
        """Whether the guard can block a message of some type."""
        self.validator = self.validation_service.create_validator(settings)
        self.metrics.producer_reader = ProducerReader(settings.producer)
        self.metrics.forwarded_counters_cache.clear()
        self._reply_validators = self._create_reply_validators(settings.rpc) if settings.rpc else {}
        """The validator for the replies to each request type. None is the key for other types."""
        if settings.rpc is None:
            if self.rpc_tracker:
                self.rpc_tracker.discard_pending_calls()
            self.rpc_tracker = None
        elif self.rpc_tracker:
            self.rpc_tracker.settings = settings.rpc
        else:
            self.rpc_tracker = RpcTracker(settings.name, settings.rpc)

    def get_reply_validator(self, call_key: RpcCallKey) -> MessageValidator | None:
        """Return None if neither the reply nor `rpc.replies` can provide the reply's type."""
        call = self.rpc_tracker.find_call(call_key) if self.rpc_tracker else None
        default = self._reply_validators.get(None)
        return self._reply_validators.get(call.request_type, default) if call else default

    def _create_reply_validators(self, rpc: RpcSettings) -> dict[str | None, MessageValidator]:
        """A type that is fixed, or read from the request's address, does not apply to replies."""
        settings, create_validator = self.settings, self.validation_service.create_validator
        locator = settings.type
        variant = ENVELOPE_PRESETS[settings.format].reply_variant
        if (locator or "").partition(":")[0] in ("fixed", "routing_key", "exchange"):
            reply_types = {name for names in rpc.replies.values() for name in names}
            locator = f"fixed:{reply_types.pop()}" if len(reply_types) == 1 else None
            settings = replace(settings, type_map={})
        elif locator and variant and not variant.type_locators:
            variant = None  # The application adds a type to its replies.
        if variant is None:
            return {None: create_validator(replace(settings, type=locator))}
        reply_settings = ReplySettings(
            **{key: getattr(settings, key) for key in _INHERITED_REPLY_SETTINGS}
        )
        if variant.type_locators:
            overrides = {key: getattr(settings, key) for key in ("version", "payload", "type_map")}
            overrides["type"] = locator
            return {None: create_validator(replace(reply_settings, **overrides))}
        return {
            request_type: create_validator(replace(reply_settings, reply_types=names))
            for request_type, names in rpc.replies.items()
            if names
        }


type GuardMatch = tuple[Guard, RpcCallKey | None]
"""A guard that applies to a message, with the key of the call if the message is an RPC reply."""
type _PatternEntry = tuple[Callable[[bytes], bool], GuardMatch]


class GuardIndex:
    """All guards, indexed by queue and by exchange."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.replace_guards(guards)

    def replace_guards(self, guards: Iterable[Guard]) -> None:
        """Rebuild the index in place, because every session refers to it."""
        self.guards = list(guards)
        self.guards_by_queue = {
            guard.settings.queue.encode(): guard for guard in self.guards if guard.settings.queue
        }
        rpc_guards = [guard for guard in self.guards if guard.rpc_tracker]
        self.rpc_client_guards = [guard for guard in rpc_guards if not guard.settings.queue]
        self._rpc_server_guards = [guard for guard in rpc_guards if guard.settings.queue]
        self._patterns_by_exchange: dict[bytes, list[_PatternEntry]] = {}
        self._celery_patterns: list[_PatternEntry] = []
        for guard in self.guards:
            if (exchange := guard.settings.exchange) is not None:
                entry = compile_topic_pattern(guard.settings.routing_key), (guard, None)
                self._patterns_by_exchange.setdefault(exchange.encode(), []).append(entry)
                # Celery delays no task for a direct exchange, such as the default exchange.
                settings = guard.settings
                if exchange and (settings.format == "celery" or settings.type == "header:task"):
                    self._celery_patterns.append(entry)
        # If every guard of an exchange matches all routing keys, no key needs to be parsed.
        self._wildcard_matches_by_exchange = {
            exchange: [guard_match for _, guard_match in entries]
            for exchange, entries in self._patterns_by_exchange.items()
            if all(guard.settings.routing_key == "#" for _, (guard, _) in entries)
        }

    def match_publish(self, message: Message) -> list[GuardMatch]:
        """Return the guards that apply to a published message. An RPC reply match comes first."""
        exchange = message.exchange
        matches = self._wildcard_matches_by_exchange.get(exchange)
        if matches is None:
            matches = []
            if entries := self._patterns_by_exchange.get(exchange):
                routing_keys = get_routing_keys(message)
                matches = [
                    guard_match
                    for matches_key, guard_match in entries
                    if any(map(matches_key, routing_keys))
                ]
        if self._celery_patterns and _CELERY_DELAY_EXCHANGE.fullmatch(exchange):
            # The message does not name its final exchange, so only the routing key selects guards.
            routing_key = _CELERY_DELAY_PREFIX.sub(b"", message.routing_key)
            return matches + [
                guard_match
                for matches_key, guard_match in self._celery_patterns
                if matches_key(routing_key) and guard_match not in matches
            ]
        if not exchange and self._rpc_server_guards:
            return match_rpc_reply(self._rpc_server_guards, message.routing_key, message) + matches
        return matches


def match_rpc_reply(guards: list[Guard], address: bytes, message: Message) -> list[GuardMatch]:
    """Return the guard that treats `message`, sent to `address`, as an RPC reply, if any.

    That is the guard that tracks the call, or else the first that has seen the reply address.
    """
    candidates = [
        (guard, guard.rpc_tracker)
        for guard in guards
        if guard.rpc_tracker and address in guard.rpc_tracker.reply_addresses
    ]
    if not candidates:
        return []
    key = address, Properties(message.properties).fields.get("correlation_id", b"")
    tracking_guards = (guard for guard, tracker in candidates if tracker.find_call(key))
    return [(next(tracking_guards, candidates[0][0]), key)]
