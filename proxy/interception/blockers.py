"""Finds the reasons why bindings cannot be moved without loss, duplicates or a loop. No I/O."""

from collections.abc import Iterable, Iterator

from proxy.broker.management import BindingInfo
from proxy.broker.routing_graph import RoutingGraph, get_destination
from proxy.broker.topology_spec import ALTERNATE_EXCHANGE_ARGUMENT, get_switch_exchange_name
from proxy.config.routes import RouteSettings
from proxy.config.topic_patterns import patterns_overlap
from proxy.interception.steps import describe_binding

SUPPORTED_EXCHANGE_TYPES = ("topic", "direct", "fanout", "headers")
# The management API's substitutes for bytes that are not UTF-8.
_BINARY_PREFIXES = ("Not UTF-8, base64 is: ", "Invalid UTF-8, base64 is: ")


def explain_unusable_exchange(graph: RoutingGraph, name: str) -> str | None:
    """Return why the exchange `name` cannot be intercepted, or None if it can."""
    if (exchange := graph.exchanges.get(name)) is None:
        return f"exchange {name!r} does not exist"
    if exchange.type not in SUPPORTED_EXCHANGE_TYPES:
        supported = ", ".join(SUPPORTED_EXCHANGE_TYPES)
        return f"exchange {name!r} has the type {exchange.type!r}; supported types: {supported}"
    return None


def iter_mismatches(graph: RoutingGraph, route: RouteSettings) -> Iterator[str]:
    """Yield each way in which the target would route differently from the intercepted exchange."""
    assert route.intercept and route.exchange
    if problem := explain_unusable_exchange(graph, route.intercept):
        yield problem
        return
    intercepted = graph.exchanges[route.intercept]
    alternate = graph.get_alternate_exchange(route.intercept)
    expected = f"{route.intercept!r} has"
    if (exchange_type := route.effective_exchange_type) != intercepted.type:
        yield f"exchange_type is {exchange_type!r}, but {expected} {intercepted.type!r}"
    if (
        configured := route.exchange_arguments.get(ALTERNATE_EXCHANGE_ARGUMENT, alternate)
    ) != alternate:
        yield (
            f"exchange_arguments has the alternate exchange {configured!r},"
            f" but {expected} {_describe_name(alternate)}"
        )
    if (target := graph.exchanges.get(route.exchange)) is None:
        yield f"the target exchange {route.exchange!r} does not exist; `amqp-gate run` declares it"
        return
    subject = f"the target exchange {target.name!r}"
    fix = "correct the settings, delete the target exchange and restart the gate"
    if target.type != intercepted.type:
        yield f"{subject} has the type {target.type!r}, but {expected} {intercepted.type!r}; {fix}"
    if (actual := graph.get_alternate_exchange(target.name)) != alternate:
        yield (
            f"the alternate exchange of {subject} is {_describe_name(actual)},"
            f" but {expected} {_describe_name(alternate)}; {fix}"
        )
    if target.internal or target.auto_delete or not target.durable:
        yield f"{subject} must be durable, and neither internal nor auto-delete"


def _describe_name(name: str | None) -> str:
    return "none" if name is None else repr(name)


def iter_switch_problems(graph: RoutingGraph, route: RouteSettings) -> Iterator[str]:
    """Yield why an existing switch would not route to the target exchange once it is unbound."""
    switch = get_switch_exchange_name(route.queue)
    if switch not in graph.exchanges:
        return
    if (alternate := graph.get_alternate_exchange(switch)) != route.exchange:
        yield (
            f"the alternate exchange of {switch!r} is {_describe_name(alternate)}, not"
            f" {route.exchange!r}; detach with the settings that the route was attached with"
        )


def is_exclusive(graph: RoutingGraph, binding: BindingInfo) -> bool:
    """Return whether the destination of `binding` is an exclusive queue."""
    queue = graph.queues.get(binding.destination)
    return binding.destination_type == "queue" and queue is not None and queue.exclusive


def iter_unmovable_bindings(graph: RoutingGraph, bindings: Iterable[BindingInfo]) -> Iterator[str]:
    """Yield a text for each of `bindings` that the management API cannot reproduce."""
    for binding in bindings:
        texts = [binding.destination, binding.routing_key, *binding.arguments.values()]
        if is_exclusive(graph, binding):
            cause = "the queue is exclusive, so only its own connection can bind it"
        elif binding.destination in (".", ".."):
            cause = "the management API cannot address this name"
        elif any(isinstance(text, str) and text.startswith(_BINARY_PREFIXES) for text in texts):
            cause = "the management API cannot write bytes that are not UTF-8"
        elif any(value in (None, "undefined") for value in binding.arguments.values()):
            cause = "the management API cannot write a void argument"
        else:
            continue
        yield f"cannot move {describe_binding(binding)}: {cause}"


def iter_loops(
    graph: RoutingGraph, route: RouteSettings, bindings: Iterable[BindingInfo]
) -> Iterator[str]:
    """Yield a text for each of `bindings` that would send the route's output back to its input."""
    assert route.intercept
    inputs = {("exchange", route.intercept), ("queue", route.queue)}
    paths = [(describe_binding(binding), get_destination(binding)) for binding in bindings]
    if alternate := graph.get_alternate_exchange(route.intercept):
        paths.append((f"the alternate exchange {alternate!r}", ("exchange", alternate)))
    for description, (kind, name) in paths:
        if inputs & graph.find_reachable_nodes((kind, name), route.intercept):
            yield f"cannot move {description}: it leads back to the route, so messages would loop"
        elif kind == "exchange" and name.startswith("amqp-gate.") and name.endswith(".switch"):
            yield f"cannot move {description}: another route intercepts this exchange"


def iter_parallel_paths(graph: RoutingGraph, route: RouteSettings) -> Iterator[str]:
    """Yield a text for each queue that one publish can reach both through the route and past it.

    RabbitMQ enqueues one copy per publish, however many paths match. The gate's republish is a
    second publish, so such a queue would receive two.
    """
    assert route.intercept and route.exchange
    intercept, intercept_node = route.intercept, ("exchange", route.intercept)
    downstream = {
        node
        for name in (intercept, route.exchange)
        for node in graph.find_reachable_nodes(("exchange", name), "")
        if node[0] == "queue"
    }
    for upstream in graph.find_upstream_exchanges(intercept):
        if upstream == route.exchange:
            continue
        branches = [
            (binding, graph.find_reachable_nodes(get_destination(binding), intercept))
            for binding in graph.list_bindings(upstream)
        ]
        entries = [binding for binding, nodes in branches if intercept_node in nodes]
        exchange_type = graph.exchanges[upstream].type
        for binding, nodes in branches:
            if (shared := nodes & downstream) and any(
                entry is not binding and _may_both_match(exchange_type, entry, binding)
                for entry in entries
            ):
                yield (
                    f"queue {min(shared)[1]!r} would receive duplicates: {upstream!r} routes to it"
                    f" both through {intercept!r} and through {describe_binding(binding)}"
                )


def _may_both_match(exchange_type: str, first: BindingInfo, second: BindingInfo) -> bool:
    if exchange_type == "topic":
        return patterns_overlap(first.routing_key, second.routing_key)
    return exchange_type != "direct" or first.routing_key == second.routing_key
