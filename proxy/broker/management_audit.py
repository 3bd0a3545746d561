"""The part of `check --broker` that reads policies and bindings from the management API."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from proxy.broker.audit_finding import POLICY_WARNING, AuditFinding
from proxy.broker.bypasses import iter_bypass_findings
from proxy.broker.management import (
    BindingInfo,
    ManagementClient,
)
from proxy.broker.policies import (
    EffectiveQueue,
    Policy,
    fetch_effective_queue,
    predict_effective_queue,
)
from proxy.broker.policy_hazards import (
    DEFAULT_PRIORITY,
    GateQueue,
    QueueRole,
    build_shielding_policies,
    find_hazards,
    format_policy_command,
    list_gate_queues,
)
from proxy.broker.routing_graph import ExchangeInfo
from proxy.broker.topology_spec import Binding, build_required_topology
from proxy.config.settings import Settings
from proxy.config.topic_patterns import patterns_overlap


@dataclass(frozen=True)
class ManagementAudit:
    """A snapshot of the gate's queues and bindings, and of the virtual host's policies."""

    vhost: str
    queues: dict[str, tuple[GateQueue, EffectiveQueue]]
    """By name. A queue that does not exist yet has the values that it will get."""
    policies: list[Policy]
    operator_policies: list[Policy]
    exchange_types: dict[str, str]
    """The type of each existing exchange that is the source of a required binding."""
    bindings: dict[str, list[BindingInfo]]
    """The bindings of those exchanges, by source."""
    bypass_findings: list[AuditFinding]

    @classmethod
    async def fetch_snapshot(cls, settings: Settings) -> Self:
        """Read the queues, bindings and policies. Raises ManagementError."""
        client = ManagementClient(settings.broker)
        await client.verify_vhost()
        policies, operator_policies = [
            await client.get_json(list[Policy], kind, client.vhost) or []
            for kind in ("policies", "operator-policies")
        ]
        queues = {}
        for gate_queue in list_gate_queues(settings):
            spec = gate_queue.spec
            queue = await fetch_effective_queue(client, spec.name)
            queue = queue or predict_effective_queue(spec, policies, operator_policies)
            queues[spec.name] = gate_queue, queue
        exchange_types, bindings = {}, {}
        for name in {
            entity.exchange
            for source in settings.sources
            for entity in build_required_topology(source, settings).list_entities()
            if isinstance(entity, Binding)
        }:
            path = "exchanges", client.vhost, name
            if exchange := await client.get_json(ExchangeInfo, *path, disable_stats="true"):
                exchange_types[name] = exchange.type
                bindings[name] = (
                    await client.get_json(list[BindingInfo], *path, "bindings", "source") or []
                )
        bypasses = [finding async for finding in iter_bypass_findings(client, settings)]
        return cls(
            client.vhost, queues, policies, operator_policies, exchange_types, bindings, bypasses
        )

    @property
    def shielding_priority(self) -> int:
        """A priority above that of every existing policy."""
        return max(
            [DEFAULT_PRIORITY, *(math.floor(policy.priority) + 1 for policy in self.policies)]
        )

    def iter_policy_findings(self) -> Iterator[AuditFinding]:
        """Yield the findings about the policies of each queue, with the policy that shields it."""
        # A service's queue keeps its own policy unless that is unsafe.
        shielded = [
            (gate_queue, queue)
            for gate_queue, queue in self.queues.values()
            if gate_queue.role is not QueueRole.SERVICE or find_hazards(gate_queue.role, queue)
        ]
        commands = " && ".join(
            format_policy_command(policy, self.vhost)
            for policy in build_shielding_policies(shielded, self.shielding_priority)
        )
        for gate_queue, queue in self.queues.values():
            route = gate_queue.source.name
            if not queue.is_verified:
                text = f"the effective policy of {gate_queue.spec} is not known yet"
                yield AuditFinding("unverified", route, text)
            hazards = find_hazards(gate_queue.role, queue)
            for key, description in hazards.items():
                if self._is_set_by_operator(queue, key):
                    origin = f"operator policy {queue.operator_policy_name!r}"
                    fix = f"Exclude the queue from {origin}, which no policy can override.", ""
                else:
                    origin, fix = f"policy {queue.policy_name!r}", (commands, POLICY_WARNING)
                text = f"{origin} on {gate_queue.spec}: {description}"
                yield AuditFinding("unsafe", route, text, *fix)
            if gate_queue.role in (QueueRole.DEAD_LETTER, QueueRole.DELAY):
                for key in ("max-length", "max-length-bytes", "message-ttl"):
                    if key not in hazards and queue.is_set_by_policy(key):
                        effect = "shortens the delay" if "ttl" in key else "can pause the route"
                        origin = f"a policy on {gate_queue.spec}"
                        text = f"{origin}: {key}: {queue.get_value(key)} {effect}"
                        yield AuditFinding("note", route, text, commands, POLICY_WARNING)

    def _is_set_by_operator(self, queue: EffectiveQueue, key: str) -> bool:
        return any(
            policy.name == queue.operator_policy_name and key in policy.definition
            for policy in self.operator_policies
        )

    def get_binding_status(self, binding: Binding) -> Literal["present", "missing", "unverified"]:
        """Return whether `binding`, or one that covers it, exists."""
        if (exchange_type := self.exchange_types.get(binding.exchange)) is None:
            return "missing"
        existing = self.bindings[binding.exchange]
        direct = [
            candidate
            for candidate in existing
            if (candidate.destination_type, candidate.destination) == ("queue", binding.queue)
        ]
        if any(_covers_binding(candidate, binding, exchange_type) for candidate in direct):
            return "present"
        may_route = (direct and exchange_type not in ("direct", "topic")) or any(
            candidate.destination_type == "exchange" for candidate in existing
        )
        return "unverified" if may_route else "missing"


def _covers_binding(candidate: BindingInfo, expected: Binding, exchange_type: str) -> bool:
    if exchange_type == "fanout":
        return True
    if exchange_type == "headers":
        return candidate.arguments == expected.arguments
    if candidate.routing_key == expected.routing_key:
        return True
    is_literal = {"*", "#"}.isdisjoint(expected.routing_key.split("."))
    return exchange_type == "topic" and (
        candidate.routing_key == "#"
        or (is_literal and patterns_overlap(candidate.routing_key, expected.routing_key))
    )
