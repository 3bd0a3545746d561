"""Builds the components of `amqp-gate run`, runs them, and shuts them down within one deadline."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Protocol

from proxy.broker.connection import ConnectionFactory
from proxy.broker.queue_depth_monitor import monitor_queue_depths
from proxy.broker.topology_client import TopologyClient
from proxy.config.address import Address
from proxy.config.settings import Settings
from proxy.relay.component import RelayComponent
from proxy.server.reloader import SettingsReloader
from proxy.server.settings_file import SettingsFile
from proxy.telemetry.http_server import serve_http
from proxy.telemetry.logs import log
from proxy.validation.content_encoding import import_charset_codecs
from proxy.validation_service.service import ValidationService
lazy from proxy.broker.bypasses import monitor_bypasses
lazy from proxy.broker.policy_monitor import PolicyMonitor
lazy from proxy.edge.server import EdgeServer

# The part of `shutdown_grace` that is reserved for closing the event loop and the interpreter.
_EXIT_RESERVE_FRACTION, _MAX_EXIT_RESERVE = 0.25, 1.0


class ListenError(Exception):
    """A listen address could not be bound. The message names the setting and the cause."""


class Component(Protocol):
    """A long-running part of the server: the relay or the edge."""

    @property
    def ready(self) -> bool:
        """Whether the component has started. /readyz returns 200 when all components have."""

    async def run(self) -> None:
        """Run until cancelled."""

    def apply_settings(self, settings: Settings, /) -> None:
        """Switch to reloaded `settings`, whose validators are known to be valid."""

    async def stop(self, grace_period: float, /) -> None:
        """Finish in-flight messages. Called after `run` is cancelled.

        The call is cancelled if it takes longer than `grace_period` seconds.
        """


async def run_server(
    settings: Settings, settings_file: SettingsFile, on_stop_signal: Callable[[], None]
) -> None:
    """Run the gate until SIGTERM or SIGINT, then shut down within `settings.shutdown_grace`.

    Raises RegistryError if the schemas cannot be loaded, and ListenError.
    `on_stop_signal` is called at the first stop signal.
    """
    loop, shutdown_timeout = asyncio.get_running_loop(), asyncio.timeout(None)
    connection_factory = ConnectionFactory(settings.broker)
    exit_reserve = min(settings.shutdown_grace * _EXIT_RESERVE_FRACTION, _MAX_EXIT_RESERVE)
    grace_period = settings.shutdown_grace - exit_reserve

    def start_shutdown() -> None:
        on_stop_signal()
        log.info("stopping")
        shutdown_timeout.reschedule(loop.time() + grace_period)
        # A timeout cancels only once, so it does not end a closing handshake that starts later.
        loop.call_later(grace_period, connection_factory.abort_connections)

    try:
        async with shutdown_timeout, AsyncExitStack() as exit_stack:
            # aiormq's tasks would keep the process alive for as long as a socket is open.
            exit_stack.callback(connection_factory.abort_connections)
            components = await _run_until_signal(
                settings, settings_file, exit_stack, connection_factory, start_shutdown
            )
            await asyncio.gather(*(component.stop(grace_period) for component in components))
    except TimeoutError:
        if not shutdown_timeout.expired():
            raise
        # The broker requeues the unacked deliveries when the connections close.
        log.warning("shutdown deadline exceeded", shutdown_grace=settings.shutdown_grace)
    log.info("stopped")


async def _run_until_signal(
    settings: Settings,
    settings_file: SettingsFile,
    exit_stack: AsyncExitStack,
    connection_factory: ConnectionFactory,
    start_shutdown: Callable[[], None],
) -> list[Component]:
    """Build and run the components, and return them after a stop signal has cancelled `run`."""
    # No import may happen under traffic: it blocks the event loop and reads the installed files.
    import_charset_codecs()
    validation_service = await exit_stack.enter_async_context(
        ValidationService(settings, use_disk_cache=True, isolate_redeliveries=True)
    )
    policy_monitor = PolicyMonitor(settings) if settings.broker.management_url else None
    topology_client = TopologyClient(connection_factory, policy_monitor)
    topology_client.loss_detector.watch_queues(settings)
    exit_stack.push_async_callback(topology_client.close)
    components: list[Component] = [
        RelayComponent(settings, validation_service, connection_factory, topology_client)
    ]
    if settings.edge:
        edge_server = EdgeServer(settings, validation_service, connection_factory, topology_client)
        components.append(edge_server)
        with _translate_listen_error("edge.listen", settings.edge.listen):
            await exit_stack.enter_async_context(edge_server.open_listener())
    was_ready = False

    def check_readiness() -> bool:
        # A route that a reload adds must not take a serving gate out of its Service.
        nonlocal was_ready
        was_ready = was_ready or all(component.ready for component in components)
        return was_ready

    def start_monitors(current_settings: Settings) -> None:
        for task in monitor_tasks:
            task.cancel()
        monitors = [monitor_queue_depths(topology_client, current_settings)]
        if policy_monitor:
            monitors.append(monitor_bypasses(current_settings))
        monitor_tasks[:] = map(task_group.create_task, monitors)

    def apply_settings(new_settings: Settings) -> None:
        check_readiness()
        for component in components:
            component.apply_settings(new_settings)
        topology_client.loss_detector.watch_queues(new_settings)
        if policy_monitor:
            policy_monitor.apply_settings(new_settings)
        start_monitors(new_settings)

    monitor_tasks: list[asyncio.Task[None]] = []
    reloader = SettingsReloader(settings_file, settings, validation_service, apply_settings)
    with _translate_listen_error("http.listen", settings.http.listen):
        await exit_stack.enter_async_context(serve_http(settings.http.listen, check_readiness))

    stop_event, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    loop.add_signal_handler(signal.SIGINT, stop_event.set)
    loop.add_signal_handler(signal.SIGHUP, reloader.request_reload)
    # The objects created so far live until the process exits, so the collector can skip them.
    gc.collect()
    gc.freeze()
    log.info("started", http=str(settings.http.listen), types=len(validation_service.type_names))

    async with asyncio.TaskGroup() as task_group:
        coroutines = [
            *(component.run() for component in components),
            validation_service.watch_schemas(),
            reloader.watch_settings(),
            *([policy_monitor.run_checks()] if policy_monitor else []),
        ]
        tasks = [task_group.create_task(coroutine) for coroutine in coroutines]
        start_monitors(settings)
        await stop_event.wait()
        start_shutdown()
        for task in (*tasks, *monitor_tasks):
            task.cancel()
    return components


@contextmanager
def _translate_listen_error(setting_key: str, address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ListenError(f"{setting_key}: cannot listen on {address}: {cause}") from None
