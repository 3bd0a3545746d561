"""Runs `attach` and `detach`. The plan is recomputed from the broker before each phase."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Self

from proxy.broker.connection import ConnectionFactory
from proxy.broker.errors import BrokerError
from proxy.broker.management import ManagementClient, ManagementError, ManagementFailure
from proxy.broker.permissions import has_permission
from proxy.broker.routing_graph import RoutingGraph
from proxy.broker.topology_client import TopologyClient
from proxy.broker.topology_spec import get_output_exchange_name
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings
from proxy.interception.drain import DrainStalledError, QueueDrainer, fetch_queue_counts
from proxy.interception.planner import Plan, Planner
from proxy.interception.steps import DrainQueues, Step

PHASE_INTERVAL = 0.25
"""Routing reads several bindings non-atomically, and cluster nodes apply a change at different
times. This interval keeps the routing of one message from spanning two phases."""
CONSUMER_TIMEOUT = 10.0
"""How long `attach` waits for a gate that is still starting."""
_MAX_STEP_ATTEMPTS = 3


@dataclass(frozen=True)
class AttachRequest:
    """The options of `attach`."""

    skip_exclusive: bool = False


@dataclass(frozen=True)
class DetachRequest:
    """The options of `detach`."""

    remove: bool = False


class InterceptionService:
    """An async context manager. Its methods raise BrokerError, ManagementError, RegistryError."""

    def __init__(self, settings: Settings, request: AttachRequest | DetachRequest) -> None:
        self._settings, self._request = settings, request
        self._management = ManagementClient(settings.broker)
        self._connection_factory = ConnectionFactory(settings.broker)
        self._topology = TopologyClient(self._connection_factory)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._topology.close()
        self._connection_factory.abort_connections()

    async def create_plan(self, route: RouteSettings, needs_drain: bool | None = None) -> Plan:
        """Return the steps that remain for `route`, without changing anything.

        `needs_drain` applies to `detach`. If it is None, the route's backlog decides.
        """
        request = self._request
        if isinstance(request, AttachRequest):
            await self._management.verify_vhost()
            problems = await self._list_gate_problems(route)
            planner = Planner(route, await RoutingGraph.fetch_snapshot(self._management))
            plan = planner.plan_attach(skip_exclusive=request.skip_exclusive)
            if problems:
                notes = plan.notes if plan.blockers else []
                return Plan(blockers=[*problems, *plan.blockers], notes=notes)
            return plan
        graph = await RoutingGraph.fetch_snapshot(self._management)
        planner = Planner(route, graph)
        if needs_drain is None:
            needs_drain = await self._create_drainer(route, graph).count_backlog() > 0
        return planner.plan_detach(
            remove=request.remove, needs_drain=needs_drain or planner.is_attached
        )

    async def execute_plan(self, route: RouteSettings, on_step: Callable[[Step], None]) -> Plan:
        """Apply steps until none remains, and return the final plan with any blockers."""
        attempt_counts: dict[str, int] = {}
        needs_drain = None
        while (plan := await self.create_plan(route, needs_drain)).phases:
            await asyncio.sleep(PHASE_INTERVAL)
            for step in plan.phases[0]:
                attempt_counts[repr(step)] = attempt_count = attempt_counts.get(repr(step), 0) + 1
                if attempt_count > _MAX_STEP_ATTEMPTS:
                    return Plan(blockers=[f"this step fails or is undone repeatedly: {step}"])
                try:
                    await self._apply_step(route, step)
                except DrainStalledError as error:
                    return Plan(blockers=[f"{error}; new messages already avoid the gate"])
                except ManagementError as error:
                    if error.failure is not ManagementFailure.NOT_FOUND:
                        raise
                    break  # A client deleted an entity after the snapshot.
                on_step(step)
            # A backlog of zero directly after the switch is unbound does not prove a drain.
            needs_drain = any(DrainQueues(route.queue) in phase for phase in plan.phases[1:])
        return plan

    async def _apply_step(self, route: RouteSettings, step: Step) -> None:
        if isinstance(step, DrainQueues):
            graph = await RoutingGraph.fetch_snapshot(self._management)
            await self._create_drainer(route, graph).drain_queues()
        else:
            await step.apply_change(self._management)

    def _create_drainer(self, route: RouteSettings, graph: RoutingGraph) -> QueueDrainer:
        return QueueDrainer(route, self._settings, self._connection_factory, self._topology, graph)

    async def _list_gate_problems(self, route: RouteSettings) -> list[str]:
        """Return why messages would accumulate in the inbound queue."""
        deadline = monotonic() + CONSUMER_TIMEOUT
        while not await self._count_consumers(route.queue):
            if monotonic() > deadline:
                return [f"queue {route.queue!r} has no consumer; start `amqp-gate run` first"]
            await asyncio.sleep(0.2)
        target = get_output_exchange_name(route)
        connection = await self._connection_factory.open_connection("attach")
        try:
            if await has_permission(connection, "write", target):
                return []
        finally:
            await connection.close()
        return [f"user {self._settings.broker.user!r} lacks write permission on {target!r}"]

    async def _count_consumers(self, queue: str) -> int:
        try:
            return (await fetch_queue_counts(self._topology, queue))[1]
        except BrokerError as error:
            if error.is_entity_missing:
                return 0
            raise
