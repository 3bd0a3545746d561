"""Finds the policy values that can lose messages, and builds the shielding policies. No I/O."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from proxy.broker import topology_spec
from proxy.broker.policies import DEFAULT_DELIVERY_LIMIT, EffectiveQueue, Policy
from proxy.broker.topology_spec import Queue
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings, SourceSettings

HAZARD_KEYS = (
    "expires",
    "message-ttl",
    "max-length",
    "max-length-bytes",
    "overflow",
    "delivery-limit",
    "dead-letter-routing-key",
)
DEFAULT_PRIORITY = 10


class QueueRole(Enum):
    """What the gate uses a queue for."""

    DEAD_LETTER = auto()
    DELAY = auto()
    CONSUMED = auto()
    """A route's inbound queue, or the queue that receives a service's rejects."""
    SERVICE = auto()
    """A retry's service queue, whose limits are the service's own choice."""


@dataclass(frozen=True)
class GateQueue:
    """A queue that the gate depends on."""

    spec: Queue
    role: QueueRole
    source: SourceSettings
    """The first route, retry or guard that uses the queue."""


def list_gate_queues(settings: Settings) -> list[GateQueue]:
    """Return each distinct dead-letter, delay, consumed and service queue."""
    queues: dict[str, GateQueue] = {}
    for source in settings.sources:
        required = topology_spec.build_required_topology(source, settings)
        own_role = QueueRole.CONSUMED if isinstance(source, RouteSettings) else QueueRole.SERVICE
        for role, entities in (
            (QueueRole.DEAD_LETTER, required.dead_letter),
            (own_role, [required.queue]),
            (QueueRole.CONSUMED, required.rejected),
            (QueueRole.DELAY, required.delay),
        ):
            for entity in entities:
                if isinstance(entity, Queue):
                    queues.setdefault(entity.name, GateQueue(entity, role, source))
    return list(queues.values())


def find_hazards(role: QueueRole, queue: EffectiveQueue) -> dict[str, str]:
    """Return a description for each policy key that can lose messages from `queue`."""
    return {
        key: f"{key}: {queue.get_value(key)} {effect}"
        for key, effect in _iter_lossy_values(role, queue)
        if queue.is_set_by_policy(key)
    }


def _iter_lossy_values(role: QueueRole, queue: EffectiveQueue) -> Iterator[tuple[str, str]]:
    """Yield each key whose value would be lossy if it is set, with its effect."""
    yield "expires", "deletes the queue with its messages"
    drops_head = queue.get_value("overflow") in (None, "drop-head") or (
        # Quorum queues treat reject-publish-dlx, which they do not support, as drop-head.
        queue.queue_type == "quorum" and queue.get_value("overflow") != "reject-publish"
    )
    requests_at_least_once = (
        queue.queue_type == "quorum"
        and queue.get_value("dead-letter-strategy") == "at-least-once"
        and queue.get_value("dead-letter-exchange") is not None
    )
    if role is not QueueRole.DEAD_LETTER and requests_at_least_once and drops_head:
        yield "overflow", "disables at-least-once dead-lettering"
    if role is QueueRole.SERVICE:
        return
    if drops_head:
        for key in ("max-length", "max-length-bytes"):
            if queue.get_value(key) is not None:
                yield key, "drops the oldest messages"
                yield "overflow", f"drops the oldest messages at {key}"
    limit = queue.delivery_limit
    if role is QueueRole.DEAD_LETTER:
        yield "message-ttl", "removes dead letters"
        if limit is not None:
            yield "delivery-limit", "deletes dead letters that are inspected and requeued"
    elif role is QueueRole.DELAY:
        yield "dead-letter-routing-key", "replaces the routing key of each retried message"
    elif drops_head or not requests_at_least_once:
        effect = "removes messages without at-least-once dead-lettering"
        yield "message-ttl", effect
        if limit is not None and limit < DEFAULT_DELIVERY_LIMIT:
            yield "delivery-limit", effect


def build_shielding_policies(
    queues: Iterable[tuple[GateQueue, EffectiveQueue]], priority: int = DEFAULT_PRIORITY
) -> list[Policy]:
    """Return policies that displace every policy of lower `priority` from `queues`.

    Queues that have the gate's arguments share one policy. Any other queue gets a policy that
    also supplies the dead-lettering arguments or the delivery limit that it lacks.
    """
    names_by_definition: dict[frozendict[str, Any], list[str]] = {}
    for gate_queue, queue in queues:
        definition = frozendict(_build_shielding_definition(gate_queue, queue))
        names_by_definition.setdefault(definition, []).append(queue.name)
    policies = []
    for definition, names in names_by_definition.items():
        pattern = f"^({'|'.join(map(re.escape, sorted(names)))})$"
        # The digest keeps the policies of several gates in one virtual host apart.
        name = f"amqp-gate.shield.{hashlib.sha256(pattern.encode()).hexdigest()[:8]}"
        policies.append(Policy(name, pattern, dict(definition), priority))
    return policies


def _build_shielding_definition(gate_queue: GateQueue, queue: EffectiveQueue) -> dict[str, Any]:
    # RabbitMQ ignores a whole policy if the queue's type does not support one of its keys.
    is_quorum = queue.queue_type == "quorum"
    expected: dict[str, Any] = {}
    if gate_queue.role is QueueRole.DEAD_LETTER:
        if is_quorum:
            expected["delivery-limit"] = topology_spec.NO_DELIVERY_LIMIT
    else:
        if "x-dead-letter-exchange" not in queue.arguments:
            for key in ("dead-letter-exchange", "dead-letter-routing-key"):
                if (value := gate_queue.spec.arguments.get(f"x-{key}")) is not None:
                    expected[key] = value
        if is_quorum:
            expected["dead-letter-strategy"] = "at-least-once"
    missing = {key: value for key, value in expected.items() if f"x-{key}" not in queue.arguments}
    return {**missing, "overflow": "reject-publish"}


def format_policy_command(policy: Policy, vhost: str) -> str:
    """Return the shell command that sets `policy`."""
    command = ["rabbitmqctl", "set_policy", "-p", vhost, "--apply-to", policy.apply_to]
    command += "--priority", str(policy.priority), policy.name, policy.pattern
    return shlex.join([*command, json.dumps(policy.definition)])
