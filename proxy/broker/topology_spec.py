"""The exchanges, queues and bindings that the settings require. No I/O.

The names and arguments are a persisted format: they exist on users' brokers.

The gate's own exchanges are fanouts with one queue each. Unlike the default exchange, a fanout
preserves the routing key and ignores `CC`, which could otherwise name any queue.
"""

from dataclasses import dataclass, field

from proxy.amqp.methods import Arguments
from proxy.config.routes import (
    SINGLE_ACTIVE_CONSUMER_ARGUMENT,
    DeadLetterSettings,
    RetrySettings,
    RouteSettings,
)
from proxy.config.settings import Settings, SourceSettings

INBOUND_DELIVERY_LIMIT = 20
# Each inspection of a message counts as a delivery. -1 is not usable: RabbitMQ 3.10 treats it as
# a limit, and 4.2 then reorders requeued messages.
NO_DELIVERY_LIMIT = 2**31 - 1
AT_LEAST_ONCE_ARGUMENTS: Arguments = frozendict(
    {
        "x-queue-type": "quorum",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
)
"""A queue retains a dead letter that it cannot route only if it has all of these arguments."""
ALTERNATE_EXCHANGE_ARGUMENT = "alternate-exchange"
REGISTRY_RETRY_DELAY = 2.0
"""The retry delay while the registry is unreachable, for a route without `retry.delays`."""


@dataclass(frozen=True)
class Exchange:
    """A durable exchange."""

    name: str
    exchange_type: str = "fanout"
    arguments: Arguments = field(default_factory=dict)
    internal: bool = False

    def __str__(self) -> str:
        return f"exchange {self.name!r}"


@dataclass(frozen=True)
class Queue:
    """A durable queue."""

    name: str
    arguments: Arguments

    def __str__(self) -> str:
        return f"queue {self.name!r}"


@dataclass(frozen=True)
class Binding:
    """A binding of a queue to an exchange."""

    exchange: str
    queue: str
    routing_key: str = ""
    arguments: Arguments = field(default_factory=dict)

    def __str__(self) -> str:
        return f"binding of {self.queue!r} to {self.exchange!r} with key {self.routing_key!r}"


type TopologyEntity = Exchange | Queue | Binding


@dataclass(frozen=True)
class RequiredTopology:
    """The entities that one route, retry or guard needs, grouped by purpose."""

    dead_letter: list[TopologyEntity]
    output: list[TopologyEntity] = field(default_factory=list)
    """A route's target exchange, or its target queue with the ingress exchange."""
    rejected: list[TopologyEntity] = field(default_factory=list)
    """The exchange and queue that receive a service's rejects, for a retry."""
    queue: Queue | None = None
    """A route's inbound queue or a retry's service queue."""
    source: list[TopologyEntity] = field(default_factory=list)
    """The exchanges that a route's inbound queue is bound to, and the bindings."""
    delays: list[float] = field(default_factory=list)
    """The delays, in seconds, that `delay` has a queue for."""
    delay_return: list[TopologyEntity] = field(default_factory=list)
    delay: list[TopologyEntity] = field(default_factory=list)

    def list_entities(self) -> list[TopologyEntity]:
        """Return all the entities, each after those that it depends on."""
        queues = [self.queue] if self.queue else []
        return [
            *self.dead_letter,
            *self.output,
            *self.rejected,
            *queues,
            *self.source,
            *self.delay_return,
            *self.delay,
        ]


def build_required_topology(source: SourceSettings, settings: Settings) -> RequiredTopology:
    """Return every entity that `source` needs."""
    dead_letter = build_dead_letter_topology(source.dead_letter)
    if isinstance(source, RouteSettings):
        delays = get_route_delays(source, settings)
        return RequiredTopology(
            dead_letter,
            output=build_output_topology(source),
            queue=build_inbound_queue(source),
            source=build_source_topology(source),
            delays=delays,
            delay_return=build_return_topology(source.queue, internal=True) if delays else [],
            delay=build_delay_topology(source.queue, delays),
        )
    if isinstance(source, RetrySettings):
        return RequiredTopology(
            dead_letter,
            rejected=build_rejected_topology(source),
            queue=build_service_queue(source),
            delays=source.delays,
            delay_return=build_return_topology(source.queue, internal=False),
            delay=build_delay_topology(source.queue, source.delays),
        )
    return RequiredTopology(dead_letter)


def may_declare_queue(source: SourceSettings, settings: Settings) -> bool:
    """Return whether both `broker.declare` and the route's or retry's `declare` are true."""
    return settings.broker.declare and (
        not isinstance(source, RouteSettings | RetrySettings) or source.declare
    )


def get_ingress_exchange_name(queue: str) -> str:
    """Return the name of the exchange that routes only to `queue`."""
    return f"amqp-gate.{queue}.door"


def get_return_exchange_name(queue: str) -> str:
    """Return the name of the exchange through which delayed messages reach `queue`."""
    return f"amqp-gate.{queue}.back"


def get_switch_exchange_name(queue: str) -> str:
    """Return the name of the exchange that sends intercepted messages to `queue` or past it."""
    return f"amqp-gate.{queue}.switch"


def get_tap_exchange_name(queue: str) -> str:
    """Return the name of the fanout between the switch and `queue`, which `infer` may bind to."""
    return f"amqp-gate.{queue}.tap"


def get_delay_queue_prefix(queue: str) -> str:
    """Return the start of the name of every delay queue of `queue`."""
    return f"amqp-gate.{queue}.delay."


def get_delay_queue_name(queue: str, seconds: float) -> str:
    """Return the name of the delay queue, and of its exchange, for a delay of `seconds`."""
    return f"{get_delay_queue_prefix(queue)}{round(seconds * 1000)}ms"


def get_rejected_queue_name(queue: str) -> str:
    """Return the name of the queue, and of its exchange, that receive the rejects of `queue`."""
    return f"amqp-gate.{queue}.rejected"


def get_consumed_queue_name(source: RouteSettings | RetrySettings) -> str:
    """Return the name of the queue that the gate consumes for `source`."""
    if isinstance(source, RouteSettings):
        return source.queue
    return get_rejected_queue_name(source.queue)


def get_target_queue_name(source: SourceSettings) -> str | None:
    """Return the queue that valid messages of `source` go to, or None if it is an exchange."""
    return source.to_queue if isinstance(source, RouteSettings) else source.queue


def get_output_exchange_name(route: RouteSettings) -> str:
    """Return the name of the exchange that `route` publishes valid messages to."""
    return route.exchange or get_ingress_exchange_name(route.to_queue or "")


def get_route_delays(route: RouteSettings, settings: Settings) -> list[float]:
    """Return the delays that `route` may need a queue for. An ordered route retries in memory."""
    if route.preserves_order:
        return []
    if settings.registry and settings.registry.url:
        return route.retry.delays or [REGISTRY_RETRY_DELAY]
    retries_unroutable = route.unroutable == "retry" and route.exchange
    return route.retry.delays if retries_unroutable or route.version else []


def build_dead_letter_topology(dead_letter: DeadLetterSettings) -> list[TopologyEntity]:
    """Return the dead-letter exchange, queue and binding."""
    arguments: dict[str, bool | int | float | str] = {
        "x-queue-type": dead_letter.queue_type,
        # Without it, a length limit from a policy would drop the oldest dead letters.
        "x-overflow": "reject-publish",
    }
    if dead_letter.queue_type == "quorum":
        arguments["x-delivery-limit"] = NO_DELIVERY_LIMIT
    return [
        Exchange(dead_letter.exchange, dead_letter.exchange_type),
        Queue(dead_letter.queue, {**arguments, **dead_letter.queue_arguments}),
        Binding(dead_letter.exchange, dead_letter.queue, dead_letter.effective_routing_key),
    ]


def build_ingress_topology(queue: str) -> list[TopologyEntity]:
    """Return the ingress exchange of `queue` and its binding. The queue must already exist."""
    exchange = get_ingress_exchange_name(queue)
    return [Exchange(exchange), Binding(exchange, queue)]


def build_output_topology(route: RouteSettings) -> list[TopologyEntity]:
    """Return the target exchange of `route`, or its target queue with the ingress exchange."""
    if route.to_queue is None:
        return [
            Exchange(
                get_output_exchange_name(route),
                route.effective_exchange_type,
                route.exchange_arguments,
            )
        ]
    return [
        Queue(route.to_queue, {"x-queue-type": "quorum"}),
        *build_ingress_topology(route.to_queue),
    ]


def _build_queue_arguments(queue_type: str, dead_letter_exchange: str) -> Arguments:
    arguments = {"x-queue-type": queue_type, "x-dead-letter-exchange": dead_letter_exchange}
    if queue_type != "quorum":
        return arguments
    return {**arguments, **AT_LEAST_ONCE_ARGUMENTS, "x-delivery-limit": INBOUND_DELIVERY_LIMIT}


def _build_consumed_queue_arguments(queue_type: str, dead_letter: DeadLetterSettings) -> Arguments:
    return {
        **_build_queue_arguments(queue_type, dead_letter.exchange),
        "x-dead-letter-routing-key": dead_letter.effective_routing_key,
    }


def build_safe_reject_arguments(dead_letter: DeadLetterSettings) -> Arguments:
    """Return the arguments that make a queue retain each reject until it is dead-lettered."""
    return {
        "x-dead-letter-exchange": dead_letter.exchange,
        "x-dead-letter-routing-key": dead_letter.effective_routing_key,
        **AT_LEAST_ONCE_ARGUMENTS,
    }


def build_inbound_queue(route: RouteSettings) -> Queue:
    """Return the queue that `route` consumes."""
    arguments = _build_consumed_queue_arguments(route.queue_type, route.dead_letter)
    ordering_arguments = {SINGLE_ACTIVE_CONSUMER_ARGUMENT: True} if route.preserves_order else {}
    return Queue(route.queue, {**arguments, **ordering_arguments, **route.queue_arguments})


def build_source_topology(route: RouteSettings) -> list[TopologyEntity]:
    """Return the source exchanges of `route`, each followed by its binding to the inbound queue."""
    tap = get_tap_exchange_name(route.queue)
    tap_entities: list[TopologyEntity] = [Exchange(tap, internal=True), Binding(tap, route.queue)]
    return (tap_entities if route.intercept else []) + [
        entity
        for binding in route.bind
        for entity in (
            Exchange(binding.exchange, binding.exchange_type),
            Binding(binding.exchange, route.queue, binding.routing_key, binding.arguments),
        )
    ]


def build_switch_exchange(route: RouteSettings) -> Exchange:
    """Return the switch of `route`. While it has no binding, it routes to the target exchange."""
    arguments = {ALTERNATE_EXCHANGE_ARGUMENT: get_output_exchange_name(route)}
    return Exchange(get_switch_exchange_name(route.queue), arguments=arguments, internal=True)


def build_service_queue(retry: RetrySettings) -> Queue:
    """Return the queue that the service consumes, which dead-letters its rejects to the gate."""
    arguments = _build_queue_arguments(retry.queue_type, get_rejected_queue_name(retry.queue))
    return Queue(retry.queue, {**arguments, **retry.queue_arguments})


def build_rejected_topology(retry: RetrySettings) -> list[TopologyEntity]:
    """Return the exchange, queue and binding that receive the service's rejects."""
    name = get_rejected_queue_name(retry.queue)
    queue = Queue(name, _build_consumed_queue_arguments("quorum", retry.dead_letter))
    return [Exchange(name, internal=True), queue, Binding(name, name)]


def build_return_topology(queue: str, *, internal: bool) -> list[TopologyEntity]:
    """Return the delay return exchange of `queue` and its binding. The queue must already exist.

    A route's is `internal`, because the route trusts the gate headers of what arrives through it.
    A retry's is not: consumers such as Celery republish to the exchange that a delivery names.
    """
    exchange = get_return_exchange_name(queue)
    return [Exchange(exchange, internal=internal), Binding(exchange, queue)]


def build_delay_topology(queue: str, delays: list[float]) -> list[TopologyEntity]:
    """Return an exchange, a delay queue and a binding for each distinct value in `delays`."""
    entities: list[TopologyEntity] = []
    for seconds in dict.fromkeys(delays):
        name = get_delay_queue_name(queue, seconds)
        arguments = {
            **AT_LEAST_ONCE_ARGUMENTS,
            "x-dead-letter-exchange": get_return_exchange_name(queue),
            "x-message-ttl": round(seconds * 1000),
        }
        entities += Exchange(name), Queue(name, arguments), Binding(name, name)
    return entities
