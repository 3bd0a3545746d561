"""The edge component of a running gate: its listening socket, connections and guards."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Callable
from time import monotonic

from proxy.amqp.frames import Message
from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.common.waiting import Deadline
from proxy.config.settings import Settings
from proxy.edge import metrics
from proxy.edge.connection import ClientConnection, is_loopback
from proxy.edge.errors import MessageLossError
from proxy.edge.guard_manager import GuardManager
from proxy.edge.memory_budget import MemoryBudget
from proxy.edge.metrics import CloseCause
from proxy.edge.protocol.context import SchemaDeadline
from proxy.edge.protocol.guards import Guard
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log
from proxy.validation.type_modes import is_enforced
from proxy.validation.validator import MessageValidator
from proxy.validation_service.service import ValidationService

TIMER_INTERVAL = 0.25
"""Short enough to send heartbeats for the minimum heartbeat timeout, 1 second."""
SCHEMA_FETCH_TIMEOUT = 2.0
_SCHEMA_RETRY_INTERVAL = 0.25
_SHUTDOWN_POLL_INTERVAL = 0.02
_CONFIRM_GRACE_FRACTION, _TOTAL_GRACE_FRACTION = 0.6, 0.9
"""The fractions of `shutdown_grace` for outstanding confirms, and for the whole shutdown."""
_RESERVED_FILE_DESCRIPTORS = 128
_REGISTRY_UNAVAILABLE_RESULT = ValidationResult(
    ValidationStatus.INVALID,
    reason=DeadLetterReason.REGISTRY_UNAVAILABLE,
    rule="the schema is not available, so the message was not validated",
)


class EdgeServer:
    """Accepts client connections, and runs their timer and the guards' dead-letter writers."""

    def __init__(
        self,
        settings: Settings,
        validation_service: ValidationService,
        connection_factory: ConnectionFactory,
        topology_client: TopologyClient,
    ) -> None:
        assert settings.edge
        self.endpoints = connection_factory.endpoints
        self.vhost = settings.broker.vhost
        self.max_message_bytes = settings.edge.max_message
        # Separate, so that publishes that an alarm blocks cannot delay the deliveries that end it.
        self.publish_budget = MemoryBudget(settings.limits.in_flight)
        self.delivery_budget = MemoryBudget(settings.limits.in_flight)
        self._lost_message_count = 0
        self._is_stopping = False
        self._settings = settings.edge
        self._validation_service = validation_service
        self._guard_manager = GuardManager(validation_service, connection_factory, topology_client)
        self._guard_manager.apply_settings(settings)
        self._writers = self._guard_manager.writers.values()
        self.guard_index = self._guard_manager.index
        self._max_connections = _raise_open_file_limit(settings.edge.max_connections)
        self._connections: set[ClientConnection] = set()
        self._server: asyncio.Server | None = None
        self._background_tasks: list[asyncio.Task[None]] = []
        self._close_log_limiters = {
            cause: LogRateLimiter(burst=10, per_second=0.5) for cause in CloseCause
        }
        self._registry_log_limiter = LogRateLimiter(burst=1, per_second=0.1)

    @property
    def ready(self) -> bool:
        """Whether every guard has verified its dead-letter topology at least once."""
        return all(writer.is_started for writer in self._writers)

    @contextlib.asynccontextmanager
    async def open_listener(self) -> AsyncIterator[None]:
        """Listen on `edge.listen`, even if the broker is unreachable.

        Raises OSError on entry, and MessageLossError on exit if the shutdown lost a message.
        """
        address = self._settings.listen
        self._server = server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self).client, address.host, address.port, backlog=1024
        )
        log.info("edge listens", listen=str(address), guards=len(self._writers))
        if not all(is_loopback(socket.getsockname()[0]) for socket in server.sockets):
            log.warning("edge is open to the network", effect="credentials are sent unencrypted")
        # These tasks outlive `run`, because `stop` depends on them.
        coroutines = [self._run_timer(), self._guard_manager.run_writers()]
        self._background_tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            yield
        finally:
            server.close()
            for connection in list(self._connections):
                connection.abort_connection(CloseCause.SHUTDOWN)
            for name, writer in self._guard_manager.writers.items():
                if unwritten_count := writer.count_only_copies():
                    log.error("dead letters not written", route=name, count=unwritten_count)
                    self._lost_message_count += unwritten_count
            for task in self._background_tasks:
                task.cancel()
            await asyncio.wait(self._background_tasks)
            if self._is_stopping and self._lost_message_count:
                raise MessageLossError

    async def run(self) -> None:
        """Wait until cancelled, or raise the error of a failed background task."""
        finished_tasks, _ = await asyncio.wait(
            self._background_tasks, return_when=asyncio.FIRST_COMPLETED
        )
        finished_tasks.pop().result()

    async def stop(self, grace: float) -> None:
        """Close all connections and write the buffered dead letters, within `grace` seconds."""
        deadline = Deadline(grace * _TOTAL_GRACE_FRACTION)
        self._is_stopping = True
        previous_dropped_count = sum(writer.dropped_count for writer in self._writers)
        if self._server:
            self._server.close()
        for connection in list(self._connections):
            connection.start_shutdown(grace * _CONFIRM_GRACE_FRACTION)
        await _wait_until(lambda: not self._connections, deadline)
        await _wait_until(
            lambda: not any(writer.pending_count for writer in self._writers), deadline
        )
        dropped_count = sum(writer.dropped_count for writer in self._writers)
        self._lost_message_count += dropped_count - previous_dropped_count
        if not any(writer.pending_count for writer in self._writers):
            await asyncio.gather(*(writer.close_connection() for writer in self._writers))

    def apply_settings(self, settings: Settings) -> None:
        """Apply the guards of `settings` to all connections, including existing ones."""
        self._guard_manager.apply_settings(settings)
        for connection in self._connections:
            connection.reassign_guards()

    async def _run_timer(self) -> None:
        while True:
            await asyncio.sleep(TIMER_INTERVAL)
            now = monotonic()
            for connection in list(self._connections):
                connection.handle_timer(now)
            self._guard_manager.expire_rpc_calls(now)
            if not self._is_stopping:
                self._guard_manager.stop_unused_writers()

    def register_connection(self, connection: ClientConnection) -> bool:
        """Add a new connection. Return False if `edge.max_connections` is reached."""
        if len(self._connections) >= self._max_connections:
            return False
        self._connections.add(connection)
        metrics.CONNECTIONS.get_series().value = len(self._connections)
        return True

    def unregister_connection(
        self, connection: ClientConnection, cause: CloseCause, error_text: str
    ) -> None:
        """Remove a closed connection, count it by `cause`, and log `error_text` if not empty."""
        self._connections.discard(connection)
        metrics.CONNECTIONS.get_series().value = len(self._connections)
        metrics.CLOSED.get_series(cause).value += 1
        if lost_count := connection.lost_publish_count:
            client = str(connection.client_address)
            log.error("publishes not forwarded", client=client, cause=str(cause), count=lost_count)
            self._lost_message_count += lost_count if self._is_stopping else 0
        if error_text and (suppressed := self._close_log_limiters[cause].try_acquire()) is not None:
            log.warning(
                "edge connection ended",
                client=str(connection.client_address),
                cause=str(cause),
                error=error_text,
                **suppressed,
            )

    async def validate_message(
        self, guard: Guard, validator: MessageValidator, message: Message, deadline: SchemaDeadline
    ) -> ValidationResult:
        """Validate `message`, and retry until `deadline` while its schema is unavailable.

        The time in a worker process does not count: only a missing schema ends in a timeout.
        """
        service = self._validation_service
        while True:
            timeout = min(max(deadline(guard) - monotonic(), 0), SCHEMA_FETCH_TIMEOUT)
            result = await service.validate_message(validator, message, timeout)
            if result.status is not ValidationStatus.PENDING:
                return result
            must_wait = guard.is_enforcing and is_enforced(guard.settings, result)
            if must_wait and self._registry_log_limiter.try_acquire() is not None:
                error_text = str(service.get_last_error())
                log.warning("a message waits for its schema", route=guard.name, error=error_text)
            remaining_time = deadline(guard) - monotonic()
            if remaining_time <= 0 or not must_wait:
                guard.schema_timeout_time = monotonic()
                return _REGISTRY_UNAVAILABLE_RESULT if must_wait else result
            await asyncio.sleep(min(remaining_time, _SCHEMA_RETRY_INTERVAL))


async def _wait_until(condition: Callable[[], bool], deadline: Deadline) -> None:
    while not (condition() or deadline.is_expired):  # noqa: ASYNC110
        await asyncio.sleep(_SHUTDOWN_POLL_INTERVAL)


def _raise_open_file_limit(max_connections: int) -> int:
    """Raise the soft RLIMIT_NOFILE for `max_connections`, and return how many connections fit.

    Each connection uses two file descriptors, and the default soft limit is often only 1,024.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = 2 * max_connections + _RESERVED_FILE_DESCRIPTORS
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(new_limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    capacity = max((new_limit - _RESERVED_FILE_DESCRIPTORS) // 2, 1)
    if capacity < max_connections:
        log.warning(
            "the open-file limit lowers edge.max_connections", limit=hard_limit, to=capacity
        )
    return capacity
