"""Empties a route's inbound queue and delay queues, whether or not the gate is running."""

import asyncio
from contextlib import AsyncExitStack
from time import monotonic

import msgspec
from msgspec.structs import replace

from proxy.amqp import frames, methods
from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Message
from proxy.broker import topology_spec
from proxy.broker.connection import ConnectionFactory
from proxy.broker.management import ManagementClient
from proxy.broker.policies import fetch_effective_queue
from proxy.broker.policy_hazards import QueueRole, find_hazards
from proxy.broker.routing_graph import RoutingGraph
from proxy.broker.topology_client import TopologyClient
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings
from proxy.relay.component import RelayComponent
from proxy.validation_service.service import ValidationService

STALL_TIMEOUT = 30.0
"""The drain fails if the backlog reaches no new minimum for this many seconds."""
_POLL_INTERVAL = 0.1
# A message that is being dead-lettered from a delay queue is counted in neither queue.
_QUIET_PERIOD = 0.5
_DELAY_QUEUE_PREFETCH = 1000


class DrainStalledError(Exception):
    """The route's queues still hold messages."""


class _QueueTotals(msgspec.Struct):
    messages_unacknowledged: int | None = None


async def fetch_queue_counts(client: TopologyClient, queue: str) -> tuple[int, int]:
    """Return the numbers of ready messages and of consumers. Raises BrokerError."""
    reply = await client.call_method(methods.encode_queue_declare(queue, {}, passive=True))
    return methods.decode_message_count(reply), int.from_bytes(reply[-4:])


class QueueDrainer:
    """Drains one route. Its methods raise BrokerError and ManagementError."""

    def __init__(
        self,
        route: RouteSettings,
        settings: Settings,
        connection_factory: ConnectionFactory,
        topology_client: TopologyClient,
        graph: RoutingGraph,
    ) -> None:
        self._route = route
        self._settings = replace(settings, routes=[route], retries=[], edge=None)
        self._connection_factory, self._topology = connection_factory, topology_client
        self._management = ManagementClient(settings.broker)
        self._graph = graph
        # Earlier settings may have left delay queues that the current ones do not name.
        prefix = topology_spec.get_delay_queue_prefix(route.queue)
        self._delay_queues = [name for name in graph.queues if name.startswith(prefix)]

    async def count_backlog(self, *, include_unacked: bool = True) -> int:
        """Return the number of messages in the inbound queue and the delay queues."""
        backlog = sum([await self._topology.get_queue_depth(name) for name in self._delay_queues])
        if self._route.queue not in self._graph.queues:
            return backlog
        ready_count, consumer_count = await fetch_queue_counts(self._topology, self._route.queue)
        if include_unacked and consumer_count:
            # Only the API has this count, which lags by up to 5 s.
            path = "queues", self._management.vhost, self._route.queue
            query = {"disable_stats": "true", "enable_queue_totals": "true"}
            totals = await self._management.get_json(_QueueTotals, *path, **query)
            backlog += (totals and totals.messages_unacknowledged) or 0
        return backlog + ready_count

    async def drain_queues(self) -> None:
        """Return once the queues are empty. Raises DrainStalledError and RegistryError too."""
        backlog_minimum, deadline = float("inf"), 0.0
        quiet_since = monotonic()
        async with AsyncExitStack() as relay_stack:
            is_relaying = False
            while True:
                if backlog := await self.count_backlog(include_unacked=not is_relaying):
                    if backlog < backlog_minimum:
                        backlog_minimum, deadline = backlog, monotonic() + STALL_TIMEOUT
                    elif monotonic() > deadline:
                        raise DrainStalledError(
                            f"{backlog} messages remain in {self._route.queue!r} and its delay"
                            f" queues after {STALL_TIMEOUT:g} s without progress"
                        )
                    # A second consumer would reorder the messages of a running gate.
                    if not (is_relaying or await self._has_consumer()):
                        await self._start_relay(relay_stack)
                        is_relaying = True
                    await self._end_delays()
                    quiet_since = monotonic()
                elif monotonic() - quiet_since > _QUIET_PERIOD:
                    if not is_relaying:
                        return
                    # Stopping requeues the unfinished deliveries, so the count is then exact.
                    await relay_stack.aclose()
                    is_relaying, quiet_since = False, monotonic()
                await asyncio.sleep(_POLL_INTERVAL)

    async def _has_consumer(self) -> bool:
        return (await fetch_queue_counts(self._topology, self._route.queue))[1] > 0

    async def _start_relay(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        service = await stack.enter_async_context(
            ValidationService(settings, use_disk_cache=True, isolate_redeliveries=True)
        )
        relay = RelayComponent(settings, service, self._connection_factory, self._topology)
        stack.push_async_callback(relay.stop, settings.shutdown_grace)
        task = asyncio.create_task(relay.run())
        stack.push_async_callback(asyncio.wait, [task])
        stack.callback(task.cancel)

    async def _end_delays(self) -> None:
        """Reject the waiting retries. Like expiry, that dead-letters them to the inbound queue."""
        for name in self._delay_queues:
            if depth := await self._topology.get_queue_depth(name):
                queue = await fetch_effective_queue(self._management, name)
                if queue and not find_hazards(QueueRole.DELAY, queue):
                    await self._reject_messages(name, depth)

    async def _reject_messages(self, queue: str, count: int) -> None:
        connection = await self._connection_factory.open_connection("detach")
        try:
            channel = await connection.open_channel()
            delivery_tags: list[int] = []

            def record_deliveries(messages: list[Message]) -> None:
                delivery_tags.extend(message.delivery_tag for message in messages)

            channel.on_messages = record_deliveries
            await channel.call_method(methods.encode_basic_qos(min(count, _DELAY_QUEUE_PREFETCH)))
            await channel.call_method(methods.encode_basic_consume(queue, "amqp-gate-detach"))
            await asyncio.sleep(_POLL_INTERVAL)
            await channel.call_method(methods.encode_basic_cancel("amqp-gate-detach"))
            if delivery_tags:
                # The flags are `multiple` without `requeue`.
                nack = frames.SETTLEMENT.pack(MethodId.BASIC_NACK, delivery_tags[-1], 1)
                channel.write_frames(frames.Frame(FrameType.METHOD, channel.number, nack).encode())
                await channel.wait_for_settlements(queue)
        finally:
            await connection.close()
