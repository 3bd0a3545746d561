"""The relay's inbound and outgoing message records, and the error that pauses a route."""

from collections.abc import Awaitable, Callable

import msgspec

from proxy.amqp.frames import Message
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.dead_letter_format import GateHeaders
from proxy.broker.errors import BrokerError, PauseCause
from proxy.schemas.result import ValidationResult, ValidationStatus
from proxy.telemetry.message_metrics import CounterGroup


class InboundMessage(msgspec.Struct, gc=False):
    """A delivery and its decoded form. Only the slow path creates these."""

    delivery: Message
    """The message as the broker delivered it."""
    message: Message
    """The message as originally published, which is the form that is forwarded."""
    gate_headers: GateHeaders
    """The `x-gate-*` values recorded at earlier attempts."""


class RelayPublish(OutgoingMessage, gc=False):
    """An outgoing message, with the context needed to handle its confirm, nack or return."""

    delivery: Message = msgspec.field(default_factory=lambda: Message(b"", b"", b"", b""))
    counters: CounterGroup = ()
    """The series to increment after the confirm."""
    result: ValidationResult = ValidationResult(ValidationStatus.PENDING)
    inbound: InboundMessage | None = None
    """None on the fast path, where the delivery is forwarded unchanged."""
    reply: OutgoingMessage | None = None
    """The error reply to send after the confirm."""

    def get_inbound_message(self) -> InboundMessage:
        """Return the InboundMessage, creating it for a message published by the fast path."""
        return self.inbound or InboundMessage(self.delivery, self.delivery, {})


class RoutePausedError(BrokerError):
    """An error detected by the gate. The supervisor awaits `wait_for_recovery`, not a backoff."""

    def __init__(
        self, cause: PauseCause, message: str, wait_for_recovery: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(cause, message)
        self.wait_for_recovery = wait_for_recovery
