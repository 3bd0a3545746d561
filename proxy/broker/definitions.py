"""Builds the RabbitMQ definitions file for the topology that the settings require. No I/O."""

from typing import Any

import msgspec

from proxy.broker import topology_spec
from proxy.broker.permissions import Permissions
from proxy.broker.policies import predict_effective_queue
from proxy.broker.policy_hazards import QueueRole, build_shielding_policies, list_gate_queues
from proxy.broker.topology_spec import Binding, Exchange, Queue, TopologyEntity
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings


def build_definitions(settings: Settings, policy_priority: int) -> dict[str, list[dict[str, Any]]]:
    """Return the exchanges, queues, bindings, policies and permissions, by section."""
    entities: list[TopologyEntity] = []
    permissions = Permissions()
    for source in settings.sources:
        required = topology_spec.build_required_topology(source, settings)
        own_entities = required.list_entities()
        permissions.add_runtime_permissions(source, required)
        if topology_spec.may_declare_queue(source, settings):
            permissions.add_declare_permissions(own_entities)
        elif settings.broker.declare and isinstance(source, RetrySettings):
            permissions.add_declare_permissions(
                entity for entity in own_entities if entity is not required.queue
            )
        # RabbitMQ 4.3 allows a passive declare, which reads the depth, only with a permission.
        permissions.write.add(source.dead_letter.queue)
        entities += own_entities
        if isinstance(source, RouteSettings) and source.intercept:
            entities.append(topology_spec.build_switch_exchange(source))
    # Of several declarations of one name, the one with the most arguments is its owner's.
    entities.sort(key=lambda entity: len(entity.arguments), reverse=True)
    shielded_queues = [
        (queue, predict_effective_queue(queue.spec, [], []))
        for queue in list_gate_queues(settings)
        if queue.role is not QueueRole.SERVICE
    ]
    sections: dict[str, list[dict[str, Any]]] = {
        "exchanges": [
            _describe_entity(entity) | {"type": entity.exchange_type, "internal": entity.internal}
            for entity in _select_distinct(entities, Exchange)
            if not entity.name.startswith("amq.")
        ],
        "queues": [_describe_entity(entity) for entity in _select_distinct(entities, Queue)],
        "bindings": [
            {
                "source": binding.exchange,
                "destination": binding.queue,
                "destination_type": "queue",
                "routing_key": binding.routing_key,
                "arguments": dict(binding.arguments),
            }
            for binding in {repr(item): item for item in entities}.values()
            if isinstance(binding, Binding)
        ],
        "policies": msgspec.to_builtins(build_shielding_policies(shielded_queues, policy_priority)),
        "permissions": [{"user": settings.broker.user, **permissions.build_patterns()}],
    }
    vhost = {"vhost": settings.broker.vhost}
    return {name: [vhost | item for item in items] for name, items in sections.items()}


def _select_distinct[T: Exchange | Queue](entities: list[TopologyEntity], kind: type[T]) -> list[T]:
    distinct: dict[str, T] = {}
    for entity in entities:
        if isinstance(entity, kind):
            distinct.setdefault(entity.name, entity)
    return list(distinct.values())


def _describe_entity(entity: Exchange | Queue) -> dict[str, Any]:
    arguments = dict(entity.arguments)
    return {"name": entity.name, "durable": True, "auto_delete": False, "arguments": arguments}
