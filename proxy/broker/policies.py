"""Resolves a queue's arguments and policies into the values that RabbitMQ enforces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from proxy.amqp.methods import Arguments
from proxy.broker.topology_spec import NO_DELIVERY_LIMIT, Queue
lazy from proxy.broker.management import ManagementClient

DEFAULT_DELIVERY_LIMIT = 20
"""RabbitMQ 4's limit for a quorum queue that has neither an argument nor a policy."""
_LIMIT_KEYS = ("expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit")


class Policy(msgspec.Struct, frozen=True):
    """A policy or an operator policy, with the keys of the management API and definitions files."""

    name: str
    pattern: str
    definition: dict[str, Any]
    priority: int | float = 0
    apply_to: str = msgspec.field(name="apply-to", default="queues")


@dataclass(frozen=True)
class EffectiveQueue:
    """A queue's arguments together with the policies that apply to it."""

    name: str
    queue_type: str
    arguments: Mapping[str, Any]
    definition: Mapping[str, Any] = field(default_factory=dict)
    """The definitions of the policy and the operator policy, merged."""
    policy_name: str | None = None
    operator_policy_name: str | None = None
    is_verified: bool = True
    """False if `definition` is unknown, so that the values reflect only `arguments`."""

    def get_value(self, key: str) -> Any:
        """Return the value in force for a policy key such as `max-length`, or None."""
        argument, policy_value = self.arguments.get(f"x-{key}"), self.definition.get(key)
        if argument is None or policy_value is None:
            return policy_value if argument is None else argument
        if key in _LIMIT_KEYS:
            return _select_lower_limit(argument, policy_value)
        return policy_value if key == "overflow" and self.queue_type == "quorum" else argument

    def is_set_by_policy(self, key: str) -> bool:
        """Return whether a policy makes the value of `key` differ from the queue's argument."""
        return bool(self.get_value(key) != self.arguments.get(f"x-{key}"))

    @property
    def effective_arguments(self) -> Arguments:
        """The arguments of a queue that would behave like this one without a policy."""
        overrides = {f"x-{key}": self.get_value(key) for key in self.definition}
        return {**self.arguments, **overrides, "x-queue-type": self.queue_type}

    @property
    def delivery_limit(self) -> int | None:
        """The delivery limit in force, or None if there is none."""
        if self.queue_type != "quorum":
            return None
        limit = self.get_value("delivery-limit")
        if not isinstance(limit, int):
            return DEFAULT_DELIVERY_LIMIT
        return limit if 0 <= limit < NO_DELIVERY_LIMIT else None


def _select_lower_limit(first: Any, second: Any) -> Any:
    """Return the stricter of two limits. A negative limit means unlimited."""
    if not (isinstance(first, int) and isinstance(second, int)):
        return second
    return max(first, second) if min(first, second) < 0 else min(first, second)


async def fetch_effective_queue(client: ManagementClient, name: str) -> EffectiveQueue | None:
    """Return the queue `name`, or None if it does not exist. Raises ManagementError."""
    if (queue := await client.get_queue(name)) is None:
        return None
    return EffectiveQueue(
        name,
        queue.type,
        queue.arguments,
        dict(queue.effective_policy_definition or {}),
        queue.policy,
        queue.operator_policy,
        is_verified=queue.effective_policy_definition is not None,
    )


def predict_effective_queue(
    queue: Queue, policies: list[Policy], operator_policies: list[Policy]
) -> EffectiveQueue:
    """Return what `queue` will be once it is declared under these policies."""
    queue_type = str(queue.arguments.get("x-queue-type", "classic"))
    try:
        policy = _select_policy(queue.name, queue_type, policies)
        operator_policy = _select_policy(queue.name, queue_type, operator_policies)
    except re.error, LookupError:
        return EffectiveQueue(queue.name, queue_type, queue.arguments, is_verified=False)
    definition = dict(policy.definition) if policy else {}
    for key, value in operator_policy.definition.items() if operator_policy else ():
        definition[key] = _select_lower_limit(definition.get(key), value)
    return EffectiveQueue(
        queue.name,
        queue_type,
        queue.arguments,
        definition,
        policy.name if policy else None,
        operator_policy.name if operator_policy else None,
    )


def _select_policy(name: str, queue_type: str, policies: list[Policy]) -> Policy | None:
    """Return the matching policy of highest priority.

    Raises LookupError on a tie, which RabbitMQ resolves arbitrarily, and re.error for a pattern
    in syntax that only PCRE has.
    """
    matches = [
        policy
        for policy in policies
        if policy.apply_to in ("all", "queues", f"{queue_type}_queues")
        and re.search(policy.pattern, name)
    ]
    matches.sort(key=lambda policy: policy.priority, reverse=True)
    if len(matches) > 1 and matches[0].priority == matches[1].priority:
        raise LookupError(f"several policies of priority {matches[0].priority} match {name!r}")
    return matches[0] if matches else None
