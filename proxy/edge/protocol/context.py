"""The data that a session's handlers share: output buffers and channels. No I/O.

An operation that must wait is a generator, which yields until its condition holds. The session
resumes it after every event, and queues the later frames from the same peer until it finishes:
those of its own channel if it yields BLOCK_CHANNEL, and all of them if it yields BLOCK_CONNECTION.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from proxy.amqp.constants import DIRECT_REPLY_TO
from proxy.amqp.frames import Message
from proxy.edge.protocol.confirm_mapper import ConfirmSequenceMapper
from proxy.edge.protocol.delivery_tracker import DeliveryTracker
from proxy.edge.protocol.guards import Guard
from proxy.edge.protocol.state import ChannelStateMachine
from proxy.schemas.result import ValidationResult
from proxy.validation.attribution import ClientIdentity
from proxy.validation.validator import MessageValidator

type SuspendedOperation = Generator[bool]
type SchemaDeadline = Callable[[Guard], float]
"""Returns the time until which one message may wait for a guard's schema. It can change."""

BLOCK_CHANNEL, BLOCK_CONNECTION = True, False

_channel_ids = count()


class PendingValidation(Protocol):
    """The part of `asyncio.Future` that a session uses."""

    def done(self) -> bool:
        """Return whether the validation has finished."""

    def result(self) -> ValidationResult:
        """Return the result of a finished validation."""

    def cancel(self) -> object:
        """Cancel the validation if it is still running."""


class SessionHost(Protocol):
    """The clock and the asynchronous services that a session needs."""

    def get_time(self) -> float:
        """Return the monotonic time in seconds."""

    def schedule_processing(self) -> None:
        """Schedule a call that resumes the session and writes its output."""

    def start_validation(
        self, guard: Guard, validator: MessageValidator, message: Message, deadline: SchemaDeadline
    ) -> PendingValidation:
        """Validate `message` asynchronously, and resume the session when that finishes."""


@dataclass(slots=True, eq=False)
class Subscription:
    """A consumer or an outstanding basic.get."""

    reply_address: bytes
    """The queue, as the `reply_to` property of a request would name it."""
    guard: Guard | None
    client_acks: bool
    gate_acks: bool
    """The client requested no-ack, but the broker must keep an invalid message until the gate has
    dead-lettered it."""
    queue: bytes = b""
    get_frame: bytes = b""
    """The encoded basic.get, which is resent after an invalid message."""
    nowait: bool = False
    client_tag: bytes = b""
    broker_tag: bytes = b""
    is_replaced: bool = False
    """Whether the gate has replaced the consumer, so that the two tags differ."""
    prefetch_count: int = 0
    """0 if the consumer has no limit or must not be replaced."""
    consume_options: bytes = b""
    """The encoded flags and arguments for the basic.consume of a replacement."""
    withheld_tags: set[int] = field(default_factory=set)
    """The withheld deliveries in the prefetch window of `broker_tag`."""


@dataclass(slots=True)
class Transaction:
    """The current transaction of a channel in transaction mode."""

    commit_callbacks: list[Callable[[], None]] = field(default_factory=list)
    first_invalid_result: ValidationResult | None = None
    has_client_operations: bool = False
    """Whether it contains a publish or a settlement from the client."""
    pending_completions: deque[bool] = field(default_factory=deque)
    """For each unanswered tx.commit or tx.rollback, whether the client (not the gate) sent it."""


class ProxyChannel(ChannelStateMachine):
    """The state of one client channel."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.confirm_mapper: ConfirmSequenceMapper | None = None
        """Set if the channel is in confirm mode."""
        self.transaction: Transaction | None = None
        self.pending_reply_count = 1
        """Outstanding channel.open-ok and confirm.select-ok frames, which must precede any nack."""
        self.close_frame_override: bytes | None = None
        """The channel.close that the client gets instead of the one that the gate triggered."""
        self.pending_flow_count = 0
        """Unanswered channel.flow frames that the gate sent as synchronization barriers."""

        self.delivery_tracker = DeliveryTracker()
        self.pending_dead_letter_count = 0
        self.pending_recover_method: int | None = None
        """The client's basic.recover or basic.recover-async, until the broker answers."""
        self.last_declared_queue: bytes | None = b""
        """The queue that an empty name refers to. None while the broker generates its name."""
        self.consumers: dict[bytes, Subscription] = {}
        """By the broker's consumer tag."""
        self.replaced_consumers: dict[bytes, Subscription] = {}
        """By the client's consumer tag."""
        self.prefetch_count = self.global_prefetch_count = 0
        self.broker_global_prefetch_count = 0
        """`global_prefetch_count`, plus the withheld deliveries while their guard is paused."""
        self.pending_qos_replies: list[bool] = []
        """For each unanswered basic.qos, whether the client (not the gate) sent it."""
        self.pending_consumers: list[tuple[bytes, Subscription]] = []
        self.nowait_cancel_tags: list[bytes] = []
        self.cancelled_consumers: deque[tuple[bytes, Subscription]] = deque()
        self.pending_get: Subscription | None = None
        self._direct_reply_address = b"%b\0%d" % (DIRECT_REPLY_TO, next(_channel_ids))

    def resolve_reply_address(self, queue: bytes) -> bytes:
        """Return `queue`, or an address unique to this channel if it is Direct Reply-to."""
        return self._direct_reply_address if queue == DIRECT_REPLY_TO else queue


class SessionContext:
    """The output buffers, channels and negotiated limits of one connection."""

    def __init__(self, host: SessionHost) -> None:
        self.host = host
        self.client_output: list[bytes] = []
        self.broker_output: list[bytes] = []
        self.channels: dict[int, ProxyChannel] = {}
        self.frame_max = 131072
        self.channel_max = 65535
        self.client_address = ""
        self.publisher_identity = self.consumer_identity = ClientIdentity()
        """The client in each of its roles, from connection.start-ok."""
        self.refusal_bytes = 0
        """The size of the nacks and returns for refused publishes. The host resets it."""
        self.is_shutting_down = False
        """Whether the gate is stopping, so that a new publish could not get its confirm."""
        self.is_client_closed = False
        """Whether the client can send nothing more, so that backpressure has no effect on it."""
        self.pending_dead_letter_bytes = 0
        """The size of the client's publishes that are not yet confirmed in a dead-letter queue."""
        self.has_dropped_publish = False
        """Whether the broker has permanently refused the dead letter of a publish."""
