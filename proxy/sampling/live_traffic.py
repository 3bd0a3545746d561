"""Samples live traffic through a temporary queue that cannot delay or refuse a publish."""

import asyncio
import contextlib
import secrets
from typing import Any, NamedTuple

from proxy.amqp import frames, methods
from proxy.amqp.frames import Message
from proxy.broker import topology_spec
from proxy.broker.connection import ConnectionFactory
from proxy.broker.errors import BrokerError
from proxy.broker.topology_client import TopologyClient
from proxy.common.waiting import wait_for_event
from proxy.config.edge import GuardSettings
from proxy.config.routes import BindingSettings, RouteSettings
from proxy.dlq.queue_scan import ScanControl
from proxy.sampling.collector import SampleCollector, SampleError
lazy from proxy.broker.management import ManagementClient

MAX_QUEUE_BYTES = 32 << 20
MAX_QUEUE_LENGTH = 10_000
"""The byte limit counts only bodies, so it does not bound small messages."""
_PREFETCH_COUNT = 32
_POLL_INTERVAL = 0.25
_UNBIND_INTERVAL = 0.5
"""The time for the publishes that were routed before an unbind to reach the sampling queue."""
_COPYING_EXCHANGE_TYPES = ("direct", "fanout", "headers", "topic")
"""Other types, such as x-consistent-hash, may route a message to a new queue *instead*."""


class SamplingPlan(NamedTuple):
    """The bindings of the sampling queue."""

    bindings: list[BindingSettings]
    changes_routing: bool
    """Whether a binding may match a message that no other binding matches."""


async def plan_bindings(
    connection_factory: ConnectionFactory,
    source: RouteSettings | GuardSettings,
    requested_binding: BindingSettings | None,
) -> SamplingPlan:
    """Mirror the bindings that feed the queue of `source`, unless a binding is requested.

    Raises SampleError, BrokerError or ManagementError.
    """
    settings = connection_factory.settings
    management = ManagementClient(settings) if settings.management_url else None
    if isinstance(source, RouteSettings) and source.intercept:
        if requested_binding:
            raise SampleError(f"--exchange: {source.name} has `intercept`, so it needs no binding")
        tap = topology_spec.get_tap_exchange_name(source.queue)
        return SamplingPlan([BindingSettings(exchange=tap, exchange_type="fanout")], False)
    plan = SamplingPlan([], True)
    if requested_binding:
        plan = SamplingPlan([requested_binding], True)
    elif isinstance(source, GuardSettings) and source.exchange:
        binding = BindingSettings(exchange=source.exchange, routing_key=source.routing_key)
        plan = SamplingPlan([binding], True)
    elif (
        source.queue and management and (bindings := await _list_bindings(management, source.queue))
    ):
        plan = SamplingPlan(bindings, False)
    elif isinstance(source, RouteSettings):
        # Without the management API, an inbound queue that exists is the evidence for `bind`.
        is_bound = not management and await _query_queue(connection_factory, source.queue)
        plan = SamplingPlan(source.bind, not is_bound)
    if not plan.bindings:
        raise SampleError(
            f"{source.name} has no known binding to sample, and the default exchange allows none; "
            "set broker.management_url, or pass --exchange, --dead-letters or sample files"
        )
    for binding in plan.bindings:
        exchange_type = await _get_exchange_type(management, binding)
        if exchange_type not in _COPYING_EXCHANGE_TYPES:
            raise SampleError(
                f"exchange {binding.exchange!r} has type {exchange_type}, so a sampling queue "
                "could take messages from other queues; pass --dead-letters or sample files"
            )
    return plan


async def _list_bindings(management: ManagementClient, queue: str) -> list[BindingSettings]:
    """Return the bindings of `queue`, except the implicit one and that for delayed messages."""
    excluded_exchanges = ("", topology_spec.get_return_exchange_name(queue))
    bindings = []
    for binding in await management.list_queue_bindings(queue):
        if not all(isinstance(value, int | float | str) for value in binding.arguments.values()):
            raise SampleError(f"a binding to {binding.source!r} has an argument that is no scalar")
        if binding.source not in excluded_exchanges:
            bindings.append(
                BindingSettings(
                    exchange=binding.source,
                    routing_key=binding.routing_key,
                    arguments=binding.arguments,
                )
            )
    return bindings


async def _query_queue(connection_factory: ConnectionFactory, queue: str) -> bool | None:
    topology = TopologyClient(connection_factory)
    try:
        return await topology.query_existence(topology_spec.Queue(queue, {}))
    finally:
        await topology.close()


async def _get_exchange_type(management: ManagementClient | None, binding: BindingSettings) -> str:
    """Return the routing algorithm of the binding's exchange, as reported or as configured."""
    exchange: dict[str, Any] = {"type": binding.exchange_type}
    if management:
        path = "exchanges", management.vhost, binding.exchange
        exchange = await management.get_json(dict[str, Any], *path) or exchange
    if exchange["type"] == "x-delayed-message":
        return str(exchange.get("arguments", {}).get("x-delayed-type", "topic"))
    return str(exchange["type"])


async def sample_traffic(
    connection_factory: ConnectionFactory,
    source: RouteSettings | GuardSettings,
    plan: SamplingPlan,
    collector: SampleCollector,
    control: ScanControl,
) -> None:
    """Offer messages until `collector` is full or a stop is requested.

    Raises BrokerError or OSError. The broker deletes the queue when the connection closes.
    """
    queue = f"amqp-gate.{source.queue or source.name}.infer.{secrets.token_hex(4)}"
    arguments: methods.Arguments = {
        "x-queue-type": "classic",
        "x-overflow": "drop-head",
        "x-max-length-bytes": MAX_QUEUE_BYTES,
        "x-max-length": MAX_QUEUE_LENGTH,
        # No such exchange exists. This overrides a policy that would dead-letter dropped copies.
        "x-dead-letter-exchange": queue,
    }
    errors: list[Exception] = []

    def handle_error(error: Exception) -> None:
        errors.append(error)
        control.stop_requested.set()

    def handle_messages(messages: list[Message]) -> None:
        try:
            for message in messages:
                collector.offer_message(message)
        except OSError as error:
            handle_error(error)
        tag = messages[-1].delivery_tag
        channel.write_frames(frames.encode_ack(channel.number, tag, multiple=True))
        if collector.is_full:
            control.stop_requested.set()

    connection = await connection_factory.open_connection("infer")
    try:
        channel = await connection.open_channel()
        channel.on_messages, channel.on_error = handle_messages, handle_error
        await channel.call_method(methods.encode_queue_declare(queue, arguments, exclusive=True))
        for binding in plan.bindings:
            await channel.call_method(
                methods.encode_queue_bind(
                    queue, binding.exchange, binding.routing_key, binding.arguments
                )
            )
        await channel.call_method(methods.encode_basic_qos(_PREFETCH_COUNT))
        await channel.call_method(methods.encode_basic_consume(queue, "amqp-gate infer"))
        exchanges = ", ".join(dict.fromkeys(repr(binding.exchange) for binding in plan.bindings))
        control.on_notice(f"sampling {exchanges}; interrupt to stop and write the schemas")
        while not await wait_for_event(control.stop_requested, _POLL_INTERVAL):
            control.on_progress(queue, collector.message_count, 0)
        if errors:
            raise errors[0]
        # RabbitMQ nacks a producer's publish that is routed to a queue while it is being deleted.
        channel.on_messages = lambda _: None
        with contextlib.suppress(BrokerError):
            for binding in plan.bindings:
                await channel.call_method(
                    methods.encode_queue_unbind(
                        queue, binding.exchange, binding.routing_key, binding.arguments
                    )
                )
            await asyncio.sleep(_UNBIND_INTERVAL)
    finally:
        await connection.close()
