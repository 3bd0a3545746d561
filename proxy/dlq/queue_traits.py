"""Determines whether a dead-letter queue keeps the messages that a scan requeues."""

from collections.abc import Callable
from typing import NamedTuple

from proxy.broker import topology_spec
from proxy.broker.policies import fetch_effective_queue
from proxy.broker.topology_client import TopologyClient
from proxy.config.broker import BrokerSettings
from proxy.config.routes import DeadLetterSettings
lazy from proxy.broker.management import ManagementClient, ManagementError


class QueueTraits(NamedTuple):
    """What is known about a queue. Each field is False if it cannot be verified."""

    is_classic: bool
    is_holding_safe: bool
    """Whether the queue has no delivery limit."""


async def inspect_queue(
    topology: TopologyClient,
    broker: BrokerSettings,
    dead_letter: DeadLetterSettings,
    on_notice: Callable[[str], None],
) -> QueueTraits:
    """Return the traits of the dead-letter queue. Raises BrokerError.

    A policy can set a delivery limit that AMQP does not expose, so only the management API can
    show that a quorum queue has none.
    """
    if broker.management_url:
        try:
            effective = await fetch_effective_queue(ManagementClient(broker), dead_letter.queue)
        except ManagementError as error:
            on_notice(f"cannot read the policies of queue {dead_letter.queue!r}: {error}")
        else:
            if effective and effective.queue_type == "quorum":
                return QueueTraits(
                    False, effective.is_verified and effective.delivery_limit is None
                )
            if effective and effective.queue_type == "classic":
                return QueueTraits(True, True)
    [queue] = [
        entity
        for entity in topology_spec.build_dead_letter_topology(dead_letter)
        if isinstance(entity, topology_spec.Queue)
    ]
    arguments = await topology.discover_queue_arguments(queue)
    is_classic = arguments is not None and arguments.get("x-queue-type", "classic") == "classic"
    return QueueTraits(is_classic, is_classic)
