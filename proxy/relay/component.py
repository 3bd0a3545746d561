"""The server component that runs all routes and retries."""

import asyncio
import contextlib
from dataclasses import dataclass

from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.config.changes import requires_new_consumer
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings
from proxy.relay.handler import MessageHandler
from proxy.relay.loop_detection import LoopDetector
from proxy.relay.retry_handler import RetryHandler
from proxy.relay.route_handler import RouteHandler
from proxy.relay.supervisor import ConsumerSupervisor, RouteState
from proxy.telemetry.metrics import remove_route_series
from proxy.validation_service.service import ValidationService


@dataclass(eq=False)
class _Relay:
    """One route or retry."""

    source: RouteSettings | RetrySettings
    handler: MessageHandler
    supervisor: ConsumerSupervisor
    task: asyncio.Task[None] | None = None


class RelayComponent:
    """Runs one ConsumerSupervisor for each route and each retry in the settings."""

    def __init__(
        self,
        settings: Settings,
        validation_service: ValidationService,
        connection_factory: ConnectionFactory,
        topology_client: TopologyClient,
    ) -> None:
        self._validation_service = validation_service
        self._connection_factory, self._topology_client = connection_factory, topology_client
        self._loop_detector = LoopDetector(settings.routes)
        self._relays: dict[str, _Relay] = {}
        self._stop_tasks: dict[_Relay, asyncio.Task[None]] = {}
        """The relays that a reload removed or replaced, until their messages are finished."""
        self._task_group: asyncio.TaskGroup | None = None
        self.apply_settings(settings)

    @property
    def ready(self) -> bool:
        """Whether every route and retry has started consuming at least once."""
        return all(
            relay.supervisor.state is not RouteState.STARTING for relay in self._relays.values()
        )

    async def run(self) -> None:
        """Run all supervisors until cancelled. The caller must then call `stop`."""
        async with asyncio.TaskGroup() as self._task_group:
            self._start_new_relays()
            await asyncio.Future()

    async def stop(self, grace_period: float) -> None:
        """Finish in-flight messages within `grace_period` seconds and close the connections."""
        await asyncio.gather(
            *(relay.supervisor.shut_down(grace_period) for relay in self._relays.values()),
            *self._stop_tasks.values(),
        )

    def apply_settings(self, settings: Settings) -> None:
        """Add, replace and remove relays. One with only new validation settings keeps consuming."""
        self._settings = settings
        self._loop_detector.set_routes(settings.routes)
        source_list: list[RouteSettings | RetrySettings] = [*settings.routes, *settings.retries]
        sources = {source.name: source for source in source_list}
        for name, relay in list(self._relays.items()):
            if name in sources and not requires_new_consumer(relay.source, sources[name]):
                relay.handler.apply_settings(sources[name], settings)
                relay.supervisor.update_in_flight_limit()
            else:
                del self._relays[name]
                self._stop_tasks[relay] = asyncio.create_task(self._stop_relay(relay))
        for name, source in sources.items():
            if name not in self._relays:
                self._relays[name] = self._create_relay(source)
        self._start_new_relays()

    def _create_relay(self, source: RouteSettings | RetrySettings) -> _Relay:
        arguments = self._settings, self._topology_client, self._validation_service
        handler = (
            RouteHandler(source, *arguments, self._loop_detector)
            if isinstance(source, RouteSettings)
            else RetryHandler(source, *arguments)
        )
        return _Relay(source, handler, ConsumerSupervisor(handler, self._connection_factory))

    def _start_new_relays(self) -> None:
        for relay in self._relays.values():
            if self._task_group and relay.task is None:
                relay.task = self._task_group.create_task(self._run_relay(relay))

    async def _run_relay(self, relay: _Relay) -> None:
        # A predecessor on the same queue would compete for deliveries and reorder them.
        if stop_tasks := [
            task
            for previous, task in self._stop_tasks.items()
            if previous.source.name == relay.source.name
            or previous.source.queue == relay.source.queue
        ]:
            await asyncio.wait(stop_tasks)
        await relay.supervisor.run_consumers()

    async def _stop_relay(self, relay: _Relay) -> None:
        """Stop `relay` as a shutdown of the gate would, within `shutdown_grace`."""
        grace_period = self._settings.shutdown_grace
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace_period):
                    if relay.task:
                        relay.task.cancel()
                        await asyncio.wait([relay.task])
                    await relay.supervisor.shut_down(grace_period)
        finally:
            relay.supervisor.release_resources()
            del self._stop_tasks[relay]
        if all(source.name != relay.source.name for source in self._settings.sources):
            remove_route_series(relay.source.name)
