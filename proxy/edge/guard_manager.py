"""Adds, updates and removes the edge's guards and their dead-letter writers."""

import asyncio
import contextlib
from weakref import WeakSet

from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.config.changes import is_source_changed
from proxy.config.settings import Settings
from proxy.edge.dead_letter_writer import DeadLetterWriter
from proxy.edge.metrics import PAUSED
from proxy.edge.protocol.guards import Guard, GuardIndex
from proxy.telemetry.metrics import remove_route_series
from proxy.validation_service.service import ValidationService

_CLOSE_TIMEOUT = 1.0


class GuardManager:
    """A removed guard's writer keeps running until no dead letter can reach it any more."""

    def __init__(
        self,
        validation_service: ValidationService,
        connection_factory: ConnectionFactory,
        topology_client: TopologyClient,
    ) -> None:
        self.index = GuardIndex([])
        self.writers: dict[str, DeadLetterWriter] = {}
        """By guard name, including removed guards."""
        self._validation_service = validation_service
        self._connection_factory, self._topology_client = connection_factory, topology_client
        self._referenced_guards: WeakSet[Guard] = WeakSet()
        """Includes a removed guard for as long as a suspended operation refers to it."""
        self._source_names: set[str] = set()
        self._task_group: asyncio.TaskGroup | None = None
        self._writer_tasks: dict[str, asyncio.Task[None]] = {}

    def apply_settings(self, settings: Settings) -> None:
        """Make the guards of `settings` the ones in `index`."""
        self._source_names = {source.name for source in settings.sources}
        bytes_per_guard = settings.limits.in_flight // max(len(settings.guards), 1) + 1
        previous_guards = {guard.name: guard for guard in self.index.guards}
        guards = []
        for guard_settings in settings.guards:
            if writer := self.writers.get(guard_settings.name):
                writer.apply_settings(guard_settings, bytes_per_guard)
            else:
                writer = self.writers[guard_settings.name] = DeadLetterWriter(
                    guard_settings, self._connection_factory, self._topology_client, bytes_per_guard
                )
            guard = previous_guards.pop(guard_settings.name, None)
            if guard is None:
                guard = Guard(guard_settings, self._validation_service, writer)
            elif is_source_changed(guard.settings, guard_settings):
                guard.apply_settings(guard_settings)
            guards.append(guard)
        for guard in previous_guards.values():
            guard.is_enforcing = False  # Releases the messages that wait for a schema.
        self._referenced_guards.update(guards)
        self.index.replace_guards(guards)
        self._start_new_writers()

    async def run_writers(self) -> None:
        """Run every writer's publish loop until cancelled."""
        async with asyncio.TaskGroup() as self._task_group:
            self._start_new_writers()
            await asyncio.Future()

    def expire_rpc_calls(self, now: float) -> None:
        """Time out the RPC calls of every guard that are overdue at `now`."""
        for guard in self.index.guards:
            if guard.rpc_tracker:
                guard.rpc_tracker.expire_calls(now)

    def stop_unused_writers(self) -> None:
        """Stop the idle writers of removed guards. Call it periodically."""
        if len(self.writers) == len(self.index.guards) or self._task_group is None:
            return
        for name in self.writers.keys() - {guard.name for guard in self._referenced_guards}:
            if not self.writers[name].pending_count:
                writer, task = self.writers.pop(name), self._writer_tasks.pop(name)
                self._task_group.create_task(_stop_writer(writer, task))
                PAUSED.remove_series(name)
                if name not in self._source_names:
                    remove_route_series(name)

    def _start_new_writers(self) -> None:
        for name, writer in self.writers.items():
            if self._task_group and name not in self._writer_tasks:
                self._writer_tasks[name] = self._task_group.create_task(writer.run_publish_loop())


async def _stop_writer(writer: DeadLetterWriter, task: asyncio.Task[None]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            await writer.close_connection()
    task.cancel()
