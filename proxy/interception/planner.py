"""Computes the steps that remain of `attach` or `detach` from a snapshot of the broker. No I/O.

    intercepted -> switch -> tap -> inbound queue -> gate -> target -> consumers' queues
                     `-- alternate exchange, while unbound ----^

Invariants:

- One publish enqueues one copy per queue, however many paths match. While the switch is unbound,
  a binding can therefore exist on both exchanges, and each is created before the other is deleted.
- Only the binding from the switch to the tap changes which path messages take, and it is atomic.
- The intercepted and the target exchange never lead to each other in both directions: in such a
  cycle, a message that matches no queue would reach neither alternate exchange.
- The switch is declared first and deleted last, so it exists while any binding is moved.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.broker import topology_spec
from proxy.broker.management import BindingInfo
from proxy.broker.routing_graph import RoutingGraph, get_destination
from proxy.broker.topology_spec import Exchange
from proxy.config.routes import RouteSettings
from proxy.interception import blockers
from proxy.interception.steps import (
    Bind,
    DeclareExchange,
    DeleteExchange,
    DrainQueues,
    Step,
    Unbind,
    describe_binding,
)


@dataclass(frozen=True)
class Plan:
    """What a command will do to one route."""

    phases: Sequence[Sequence[Step]] = ()
    """The steps within a phase are independent. A phase must be in effect before the next."""
    blockers: Sequence[str] = ()
    """Why the command cannot finish. `phases` has only the steps that are safe regardless."""
    notes: list[str] = field(default_factory=list)


def _create_plan(
    *phases: Sequence[Step], problems: Sequence[str] = (), notes: Iterable[str] = ()
) -> Plan:
    return Plan([phase for phase in phases if phase], problems, list(notes))


def _get_identity(binding: BindingInfo) -> tuple[object, ...]:
    # `properties_key` hashes the AMQP types of the arguments, which a copy may not have.
    arguments = json.dumps(binding.arguments, sort_keys=True)
    return get_destination(binding), binding.routing_key, arguments


class Planner:
    """Plans for one route from one snapshot."""

    def __init__(self, route: RouteSettings, graph: RoutingGraph) -> None:
        assert route.intercept and route.exchange
        self._route, self._graph = route, graph
        self._intercept, self._target = route.intercept, route.exchange
        self._switch = topology_spec.get_switch_exchange_name(route.queue)
        self._tap = topology_spec.get_tap_exchange_name(route.queue)
        self._intercept_bindings = self._list_consumer_bindings(self._intercept, self._switch)
        self._target_bindings = self._list_consumer_bindings(self._target, self._intercept)
        self.is_attached = bool(graph.list_bindings(self._switch, self._tap))

    def plan_attach(self, *, skip_exclusive: bool) -> Plan:
        """Return the steps that attach the route, or that repair its bypasses."""
        graph, route = self._graph, self._route
        skipped: list[BindingInfo] = []
        moved: list[BindingInfo] = []
        for binding in self._intercept_bindings:
            is_skipped = skip_exclusive and blockers.is_exclusive(graph, binding)
            (skipped if is_skipped else moved).append(binding)
        consumer_bindings = [*moved, *self._target_bindings]
        if problems := [
            *blockers.iter_mismatches(graph, route),
            *blockers.iter_switch_problems(graph, route),
            *blockers.iter_unmovable_bindings(graph, moved),
            *blockers.iter_loops(graph, route, consumer_bindings),
            *blockers.iter_parallel_paths(graph, route),
        ]:
            hint = "--skip-exclusive leaves exclusive queues where they are, without validation."
            has_exclusive = any(blockers.is_exclusive(graph, binding) for binding in moved)
            return Plan(blockers=problems, notes=[hint] if has_exclusive else [])
        own_exchanges = (
            topology_spec.build_switch_exchange(route),
            Exchange(self._tap, internal=True),
        )
        return _create_plan(
            [
                DeclareExchange(entity)
                for entity in own_exchanges
                if entity.name not in graph.exchanges
            ],
            [
                *self._bind_missing(self._tap, [BindingInfo("", route.queue, "queue", "")]),
                *self._bind_missing(self._target, moved),
            ],
            self._unbind_exchange(self._target, self._intercept),
            self._bind_catch_all(self._intercept, self._switch, consumer_bindings),
            [Unbind(binding) for binding in moved],
            self._bind_missing(self._switch, [BindingInfo("", self._tap, "exchange", "")]),
            notes=self._list_attach_notes(moved, skipped),
        )

    def plan_detach(self, *, remove: bool, needs_drain: bool) -> Plan:
        """Return the steps that detach the route. `remove` also deletes the target exchange."""
        graph, target = self._graph, self._target
        problems = list(blockers.iter_switch_problems(graph, self._route))
        if target not in graph.exchanges and (self.is_attached or needs_drain):
            problems.append(
                f"the target exchange {target!r} does not exist, so messages would be lost;"
                " declare it and bind the consumers' queues to it"
            )
        if problems:
            return Plan(blockers=problems)
        # These two take the gate out of the path, so no problem with a binding may prevent them.
        rollback: list[Sequence[Step]] = [
            self._unbind_exchange(self._switch, self._tap),
            [DrainQueues(self._route.queue)] if needs_drain else [],
        ]
        has_switch = self._switch in graph.exchanges
        moved = self._target_bindings if has_switch else []
        if problems := self._list_detach_problems(moved, remove=remove):
            note = f"Messages reach the consumers through {target!r}, without validation."
            return _create_plan(*rollback, problems=problems, notes=[note] if has_switch else [])
        keeps_forwarding = (
            not remove
            and {target, self._intercept} <= graph.exchanges.keys()
            and (has_switch or graph.list_bindings(target, self._intercept))
        )
        deleted = [target, self._tap, self._switch] if remove else [self._switch]
        return _create_plan(
            *rollback,
            self._bind_missing(self._intercept, moved),
            self._unbind_exchange(self._intercept, self._switch),
            self._bind_catch_all(target, self._intercept, [*moved, *self._intercept_bindings])
            if keeps_forwarding
            else [],
            [] if remove else [Unbind(binding) for binding in moved],
            [DeleteExchange(name) for name in deleted if name in graph.exchanges],
            notes=[
                f"Replays and republishes need {target!r}. Finish them before you remove it."
                if remove
                else f"{target!r} stays and forwards to {self._intercept!r}, for republishes and"
                " replays. --remove deletes it."
            ],
        )

    def _list_detach_problems(self, moved: list[BindingInfo], *, remove: bool) -> list[str]:
        graph, target = self._graph, self._target
        problems = list(blockers.iter_unmovable_bindings(graph, moved))
        if moved and (problem := blockers.explain_unusable_exchange(graph, self._intercept)):
            problems.append(problem)
        if remove:
            restored = set(map(_get_identity, [*moved, *self._intercept_bindings]))
            lost = [item for item in self._target_bindings if _get_identity(item) not in restored]
            lost += (item for name in graph.exchanges for item in graph.list_bindings(name, target))
            problems += (f"--remove would delete {describe_binding(item)}" for item in lost)
        return problems

    def _list_attach_notes(self, moved: list[BindingInfo], skipped: list[BindingInfo]) -> list[str]:
        intercept, target = self._intercept, self._target
        notes = [
            f"This binding stays and bypasses the gate: {describe_binding(item)}"
            for item in skipped
        ]
        if self.is_attached:
            repair = (
                "This repairs a bypass. It binds before it unbinds, so it may duplicate messages"
                f" and never loses one. Make these consumers bind to {target!r}."
            )
            return [*notes, repair] if moved else notes
        notes += (
            f"Deliveries will name the exchange {target!r}. A consumer that republishes there, as"
            f" Celery's retry() does, needs write permission on {target!r}, and such republishes"
            " are not validated.",
            "The BCC header is lost, and mandatory publishes are no longer returned.",
            f"A consumer that rebinds to {intercept!r} bypasses the gate until attach is rerun.",
        )
        if self._route.unroutable != "drop":
            notes.append(
                "unroutable is not drop, so messages that match no queue will be dead-lettered."
            )
        return notes

    def _list_consumer_bindings(self, source: str, own_destination: str) -> list[BindingInfo]:
        return [
            binding
            for binding in self._graph.list_bindings(source)
            if get_destination(binding) != ("exchange", own_destination)
        ]

    def _bind_missing(self, source: str, templates: Iterable[BindingInfo]) -> list[Step]:
        """Return a Bind for each of `templates` that the exchange `source` does not have."""
        existing = set(map(_get_identity, self._graph.list_bindings(source)))
        return [
            Bind(replace(template, source=source, properties_key=""))
            for identity, template in {_get_identity(item): item for item in templates}.items()
            if identity not in existing
        ]

    def _bind_catch_all(
        self, source: str, destination: str, consumer_bindings: list[BindingInfo]
    ) -> list[Step]:
        """Return the missing bindings that pass on every message, or every direct key in use."""
        exchange_type = self._graph.exchanges[source].type
        keys = ["#" if exchange_type == "topic" else ""]
        if exchange_type == "direct":
            keys = [binding.routing_key for binding in consumer_bindings]
        arguments = {"x-match": "all"} if exchange_type == "headers" else {}
        templates = (BindingInfo(source, destination, "exchange", key, arguments) for key in keys)
        return self._bind_missing(source, templates)

    def _unbind_exchange(self, source: str, destination: str) -> list[Step]:
        return [Unbind(binding) for binding in self._graph.list_bindings(source, destination)]
