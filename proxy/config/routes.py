"""Settings for routes, retries and dead-lettering."""

import re
from typing import Annotated, Literal, override

from msgspec import field

from proxy.config.field_types import (
    Arguments,
    Duration,
    Locator,
    Name,
    ShortString,
)
from proxy.config.model import Bounds, SettingsModel
from proxy.config.validation import ValidationSettings

SINGLE_ACTIVE_CONSUMER_ARGUMENT = "x-single-active-consumer"

QueueType = Literal["quorum", "classic"]
Prefetch = Annotated[int, Bounds(1, 65535)]


class DeadLetterSettings(SettingsModel):
    exchange: Name
    """The dead-letter exchange."""
    queue: Name
    """The dead-letter queue."""
    owner: str = ""
    """The team or person responsible for the dead-letter queue. Shown in alerts and listings."""
    method: Literal["auto", "reject", "copy"] = "auto"
    """`reject` rejects the message, and the broker dead-letters it. `copy` publishes a copy with
    the reason, waits for the publisher confirm and then acks the original. `auto` uses `reject`
    where that is known to be safe. Retries and guards always use `copy`."""
    routing_key: ShortString | None = None
    """The routing key of dead letters. Defaults to the name of the dead-letter queue."""
    exchange_type: Name = "topic"
    """The dead-letter exchange's type, if the gate declares it."""
    queue_type: QueueType = "quorum"
    """The dead-letter queue's type, if the gate declares it."""
    queue_arguments: Arguments = {}
    """Additional arguments for the dead-letter queue, if the gate declares it."""

    @property
    def effective_routing_key(self) -> str:
        """`routing_key`, or the queue name if it is not set."""
        return self.queue if self.routing_key is None else self.routing_key


class BindingSettings(SettingsModel):
    exchange: Name
    """The source exchange, which producers publish to."""
    routing_key: ShortString = "#"
    """The binding key."""
    arguments: Arguments = {}
    """The binding arguments, for example for a headers exchange."""
    exchange_type: Name = "topic"
    """The source exchange's type, if the gate declares it."""


class RetryScheduleSettings(SettingsModel):
    delays: list[Annotated[Duration, Bounds(maximum=30 * 86400)]] = field(
        default_factory=lambda: [2.0, 4.0, 8.0]
    )
    """The delay before each retry."""
    deadline: Duration = 300.0
    """The maximum time from the first failure to a scheduled retry."""


class RouteSettings(ValidationSettings):
    name: Name
    """The route's name in metrics, logs and `--route`."""
    queue: Name
    """The inbound queue."""
    bind: list[BindingSettings] = []
    """The bindings of the inbound queue."""
    intercept: Name | None = None
    """The live exchange that `attach` puts this route behind. Requires `exchange`."""
    exchange: Name | None = None
    """The target exchange, which receives valid messages."""
    to_queue: Name | None = None
    """Instead of `exchange`: the single queue that receives valid messages."""
    dead_letter: DeadLetterSettings
    """The destination of invalid messages."""
    unroutable: Literal["retry", "drop"] = "retry"
    """The action for a message that the target exchange routes to no queue. Use `drop` for events
    that may have no subscriber."""
    retry: RetryScheduleSettings = field(default_factory=RetryScheduleSettings)
    """The retry schedule for unroutable messages and for messages whose schema version is not in
    the registry yet."""
    ordered: bool = False
    """Preserves the inbound order across failures and consumer failover by relaying one message at
    a time."""
    ordering_key: Locator | None = None
    """The location of a key, such as `property:correlation_id`, in the same syntax as `type`.
    Preserves the inbound order among the messages of each key, and relays different keys
    concurrently. Excludes `ordered`."""
    error_reply: bool = False
    """Sends an error reply to the caller of an invalid RPC request."""
    prefetch: Prefetch = 1000
    """The prefetch count: the maximum number of unacknowledged messages."""
    declare: bool = True
    """If `false`, the gate declares no exchanges, queues or bindings for this route, and waits
    until the missing ones exist."""
    queue_type: QueueType = "quorum"
    """The inbound queue's type, if the gate declares it."""
    queue_arguments: Arguments = {}
    """Additional arguments for the inbound queue, if the gate declares it."""
    exchange_type: Name | None = None
    """The target exchange's type, if the gate declares it. Defaults to `topic`."""
    exchange_arguments: Arguments = {}
    """The target exchange's arguments, if the gate declares it."""

    @property
    def effective_exchange_type(self) -> str:
        """`exchange_type`, or `topic` if it is not set."""
        return self.exchange_type or "topic"

    @property
    def preserves_order(self) -> bool:
        """Whether `ordered` or `ordering_key` is set."""
        return self.ordered or self.ordering_key is not None

    @override
    def check_consistency(self) -> None:
        super().check_consistency()
        if self.ordered and self.ordering_key:
            raise ValueError(
                "set ordered for one order in the whole queue, or ordering_key, but not both"
            )
        if self.preserves_order and not self.queue_arguments.get(
            SINGLE_ACTIVE_CONSUMER_ARGUMENT, 1
        ):
            raise ValueError(
                f"ordered and ordering_key need {SINGLE_ACTIVE_CONSUMER_ARGUMENT},"
                " which queue_arguments disables"
            )
        if re.match(r'body:.*["\\\x00-\x1f]', self.ordering_key or ""):
            raise ValueError(
                "the pointer in ordering_key cannot contain a quote, backslash or control character"
            )
        if (self.exchange is None) == (self.to_queue is None):
            raise ValueError("set exactly one of exchange and to_queue")
        if self.intercept and self.exchange in (None, self.intercept):
            raise ValueError(
                "intercept requires exchange, set to another exchange that takes over its bindings"
            )


class RetrySettings(RetryScheduleSettings):
    name: Name
    """The retry's name in metrics, logs and `--route`."""
    queue: Name
    """The queue that the service consumes from."""
    dead_letter: DeadLetterSettings
    """The destination of messages whose retries are exhausted."""
    declare: bool = False
    """If `true`, the gate declares `queue` with arguments that dead-letter rejected messages to the
    gate."""
    queue_type: QueueType = "quorum"
    """The type of `queue`, if the gate declares it."""
    queue_arguments: Arguments = {}
    """Additional arguments for `queue`, if the gate declares it."""
    prefetch: Prefetch = 1000
    """The prefetch count: the maximum number of unacknowledged messages."""
