"""Compares the broker with the settings, and reports how to fix each difference. Read-only."""

import json
import re
from collections.abc import AsyncIterator
from typing import Literal

from proxy.amqp.constants import ReplyCode
from proxy.amqp.methods import Arguments
from proxy.broker import topology_spec
from proxy.broker.audit_finding import POLICY_WARNING, AuditFinding
from proxy.broker.connection import ConnectionFactory
from proxy.broker.errors import BrokerError
from proxy.broker.permissions import Permissions, has_permission
from proxy.broker.policies import EffectiveQueue, Policy
from proxy.broker.policy_hazards import DEFAULT_PRIORITY, format_policy_command
from proxy.broker.topology_client import TopologyClient, explain_unsafe_rejects
from proxy.broker.topology_spec import (
    NO_DELIVERY_LIMIT,
    Binding,
    Exchange,
    Queue,
    RequiredTopology,
    TopologyEntity,
)
from proxy.config.edge import GuardSettings
from proxy.config.routes import SINGLE_ACTIVE_CONSUMER_ARGUMENT, RetrySettings, RouteSettings
from proxy.config.settings import Settings, SourceSettings
lazy from proxy.broker.management_audit import ManagementAudit

_LOSSY_ARGUMENTS = ("x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes")


async def audit_topology(
    settings: Settings, management: ManagementAudit | None = None
) -> list[AuditFinding]:
    """Return the distinct findings. Raises BrokerError if the broker is unreachable.

    Without `management`, policies and bindings are reported as unverified.
    """
    connection_factory = ConnectionFactory(settings.broker)
    client = TopologyClient(connection_factory)
    try:
        auditor = _TopologyAuditor(settings, connection_factory, client, management)
        return list(dict.fromkeys([finding async for finding in auditor.iter_findings()]))
    finally:
        await client.close()


class _TopologyAuditor:
    def __init__(
        self,
        settings: Settings,
        connection_factory: ConnectionFactory,
        client: TopologyClient,
        management: ManagementAudit | None,
    ) -> None:
        self._management = management
        self._settings = settings
        self._connection_factory = connection_factory
        self._client = client
        self._required_permissions = Permissions()
        self._existing_names: set[str] = set()

    async def iter_findings(self) -> AsyncIterator[AuditFinding]:
        """Yield the findings of each source, then those about permissions and policies."""
        for source in self._settings.sources:
            required = topology_spec.build_required_topology(source, self._settings)
            self._required_permissions.add_runtime_permissions(source, required)
            async for finding in self._check_entities(source, required):
                yield finding
            async for finding in self._check_queue_arguments(source, required):
                yield finding
            if isinstance(source, RetrySettings):
                async for finding in self._check_return_exchange(source, required):
                    yield finding
            if isinstance(source, GuardSettings) and (absent := await self._check_guard(source)):
                yield absent
        if broker_problem := await self._client.explain_unsupported_broker():
            text = f"{broker_problem}, so dead_letter.method auto copies invalid messages"
            yield AuditFinding("unverified", "", text)
        if permission_finding := await self._check_permissions():
            yield permission_finding
        if self._management:
            for finding in self._management.iter_policy_findings():
                yield finding
            for finding in self._management.bypass_findings:
                yield finding
        else:
            text = "policies cannot be read over AMQP, and may delete messages from any queue"
            yield AuditFinding("unverified", "", text, "Set a working broker.management_url.")

    async def _check_return_exchange(
        self, retry: RetrySettings, required: RequiredTopology
    ) -> AsyncIterator[AuditFinding]:
        exchange = required.delay_return[0]
        assert isinstance(exchange, Exchange)
        text = (
            f"a consumer of {retry.queue!r} that republishes to its delivery's exchange, "
            f"as Celery's retry() does, needs write permission on {exchange.name!r}"
        )
        yield AuditFinding("note", retry.name, text)
        if exchange.name not in self._existing_names:
            return
        is_internal = await self._client.query_internal_flag(exchange)
        remediation = f"Recreate it without the internal flag, and bind {retry.queue!r} to it."
        if is_internal is None:
            text = f"whether {exchange} is internal cannot be read without configure permission"
            yield AuditFinding("unverified", retry.name, text, remediation)
        elif is_internal and self._settings.broker.declare:
            text = f"`run` will recreate {exchange} without the internal flag"
            yield AuditFinding("note", retry.name, text)
        elif is_internal:
            text = f"{exchange} is internal, so a message that a consumer republishes to it is lost"
            yield AuditFinding("unsafe", retry.name, text, remediation)

    async def _check_guard(self, guard: GuardSettings) -> AuditFinding | None:
        if guard.exchange == "":
            return None
        entity = Exchange(guard.exchange) if guard.exchange else Queue(guard.queue or "", {})
        try:
            exists = await self._client.query_existence(entity)
        except BrokerError as error:
            if error.reply_code == ReplyCode.RESOURCE_LOCKED:
                return None  # An exclusive queue of another connection.
            raise
        if exists:
            return None
        if exists is None:
            return _create_unknown_existence_finding(guard.name, entity)
        text = f"guarded {entity} does not exist, so the guard validates nothing"
        remediation = "Check its spelling, unless a client declares it later."
        return AuditFinding("unverified", guard.name, text, remediation)

    def _get_verified_queue(self, name: str) -> EffectiveQueue | None:
        queue = self._management.queues[name][1] if self._management else None
        return queue if queue and queue.is_verified else None

    async def _check_permissions(self) -> AuditFinding | None:
        connection = await self._connection_factory.open_connection("check")
        try:
            denied = [
                f"{permission} on {name!r}"
                for permission, name in self._required_permissions.list_requirements()
                if not (permission == "configure" and name in self._existing_names)
                and not await has_permission(connection, permission, name)
            ]
        finally:
            await connection.close()
        if not denied:
            return None
        broker = self._settings.broker
        return AuditFinding(
            "missing",
            "",
            f"user {broker.user!r} lacks permission: {', '.join(denied)}",
            self._required_permissions.format_rabbitmqctl_command(broker),
            "This command replaces the user's current permissions.",
        )

    def _may_declare(
        self, source: SourceSettings, required: RequiredTopology, entity: TopologyEntity
    ) -> bool:
        # A route's `declare` covers all its entities, and a retry's only the service queue.
        if isinstance(source, RouteSettings) or entity == required.queue:
            return topology_spec.may_declare_queue(source, self._settings)
        return self._settings.broker.declare

    async def _check_entities(
        self, source: SourceSettings, required: RequiredTopology
    ) -> AsyncIterator[AuditFinding]:
        # A route without delay queues still runs: it keeps its retries unacknowledged in memory.
        is_route = isinstance(source, RouteSettings)
        optional = required.delay_return + required.delay if is_route else []
        to_declare: list[TopologyEntity] = []
        unverified_bindings = []
        for entity in required.list_entities():
            may_declare = self._may_declare(source, required, entity)
            if may_declare:
                self._required_permissions.add_declare_permissions([entity])
            if isinstance(entity, Binding):
                if self._management is None:
                    if not may_declare:
                        unverified_bindings.append(entity)
                elif (status := self._management.get_binding_status(entity)) == "present":
                    continue
                elif may_declare:
                    to_declare.append(entity)
                elif status == "unverified":
                    text = f"the {entity} does not exist, but another binding may replace it"
                    yield AuditFinding(status, source.name, text)
                elif entity not in optional or entity.exchange in self._existing_names:
                    yield AuditFinding(status, source.name, f"the {entity} does not exist")
            elif (exists := await self._client.query_existence(entity)) is None:
                yield _create_unknown_existence_finding(source.name, entity)
            elif exists:
                self._existing_names.add(entity.name)
            elif may_declare:
                to_declare.append(entity)
            elif entity in optional:
                text = f"without {entity}, retries wait unacknowledged in the gate"
                yield AuditFinding("note", source.name, text, _describe_declaration(entity))
            else:
                text = f"{entity} does not exist"
                yield AuditFinding("missing", source.name, text, _describe_declaration(entity))
        if to_declare:
            text = f"`run` will declare {', '.join(map(str, to_declare))}"
            yield AuditFinding("note", source.name, text)
        for binding in unverified_bindings:
            yield AuditFinding("unverified", source.name, f"the {binding} cannot be read over AMQP")

    async def _check_queue_arguments(
        self, source: SourceSettings, required: RequiredTopology
    ) -> AsyncIterator[AuditFinding]:
        for queue in (*required.dead_letter, required.queue):
            if not isinstance(queue, Queue) or not await self._client.entity_exists(queue):
                continue
            if verified := self._get_verified_queue(queue.name):
                arguments: Arguments | None = {
                    **verified.arguments,
                    "x-queue-type": verified.queue_type,
                }
            else:
                arguments = await self._client.discover_queue_arguments(queue)
            if arguments is None:
                text = f"the arguments of {queue} cannot be read without configure permission"
                yield AuditFinding("unverified", source.name, text)
            finding = None
            if queue is not required.queue:
                finding = self._check_dead_letter_queue(source.name, queue, arguments or {})
            elif isinstance(source, RouteSettings):
                finding = self._check_inbound_queue(source, arguments)
            elif isinstance(source, RetrySettings):
                finding = self._check_service_queue(source, arguments or {})
            if finding:
                yield finding
            if queue is required.queue and "x-expires" in (arguments or {}):
                text = f"x-expires deletes {queue} without dead-lettering its messages"
                remediation = "Recreate the queue without x-expires."
                yield AuditFinding("unsafe", source.name, text, remediation)

    def _check_dead_letter_queue(
        self, source_name: str, queue: Queue, arguments: Arguments
    ) -> AuditFinding | None:
        verified = self._get_verified_queue(queue.name)
        overflow = verified.get_value("overflow") if verified else arguments.get("x-overflow")
        rejects_overflow = overflow == "reject-publish"
        lossy_arguments = ", ".join(
            name
            for name in _LOSSY_ARGUMENTS
            if name in arguments and not (rejects_overflow and "length" in name)
        )
        if lossy_arguments:
            text = f"dead-letter {queue} discards messages because of {lossy_arguments}"
            remediation = f"Recreate the queue without {lossy_arguments}."
            return AuditFinding("unsafe", source_name, text, remediation)
        delivery_limit = arguments.get("x-delivery-limit")
        if arguments.get("x-queue-type") != "quorum" or delivery_limit == NO_DELIVERY_LIMIT:
            return None
        if verified and (
            verified.delivery_limit is None or verified.is_set_by_policy("delivery-limit")
        ):
            return None  # `iter_policy_findings` reports a limit that a policy sets.
        text = (
            f"dead-letter {queue} has a delivery limit, "
            "so inspecting it with tools other than `dlq` can delete messages"
        )
        if delivery_limit is not None:
            remediation = "Recreate the queue without x-delivery-limit."
            return AuditFinding("unsafe", source_name, text, remediation)
        command = self._format_policy_command(queue.name, {"x-delivery-limit": NO_DELIVERY_LIMIT})
        if verified:
            return AuditFinding("note", source_name, text, command, POLICY_WARNING)
        text = f"unless a policy raises it, {text}"
        return AuditFinding("unverified", source_name, text, command, POLICY_WARNING)

    def _check_inbound_queue(
        self, route: RouteSettings, arguments: Arguments | None
    ) -> AuditFinding | None:
        if (
            route.preserves_order
            and arguments
            and not arguments.get(SINGLE_ACTIVE_CONSUMER_ARGUMENT)
        ):
            setting = "ordering_key" if route.ordering_key else "ordered"
            text = f"{setting} needs {SINGLE_ACTIVE_CONSUMER_ARGUMENT} on queue {route.queue!r}"
            remediation = f"Recreate the queue with {SINGLE_ACTIVE_CONSUMER_ARGUMENT}."
            return AuditFinding("unsafe", route.name, text, remediation)
        if verified := self._get_verified_queue(route.queue):
            arguments = verified.effective_arguments
        reason = explain_unsafe_rejects(arguments, route.dead_letter)
        if reason is None:
            return None
        is_classic = arguments is not None and arguments.get("x-queue-type") != "quorum"
        command = self._format_policy_command(
            route.queue, topology_spec.build_safe_reject_arguments(route.dead_letter)
        )
        if route.dead_letter.method == "reject":
            if is_classic:
                text = f"classic queue {route.queue!r} drops a reject that it cannot dead-letter"
                return AuditFinding("unsafe", route.name, text, "Set dead_letter.method to auto.")
            if verified:
                text = f"rejects from {route.queue!r} can be lost: {reason}"
                return AuditFinding("unsafe", route.name, text, command, POLICY_WARNING)
            text = f"rejects from {route.queue!r} can be lost unless a policy applies: {reason}"
            return AuditFinding("unverified", route.name, text, command, POLICY_WARNING)
        text = f"invalid messages will be copied and not rejected: {reason}"
        if is_classic or "x-dead-letter-exchange" in (arguments or {}):
            return AuditFinding("note", route.name, text)
        text += "; without a policy, messages that reach the delivery limit are deleted"
        level: Literal["note", "unverified"] = "note" if verified else "unverified"
        return AuditFinding(level, route.name, text, command, POLICY_WARNING)

    def _check_service_queue(
        self, retry: RetrySettings, arguments: Arguments
    ) -> AuditFinding | None:
        expected_exchange = topology_spec.get_rejected_queue_name(retry.queue)
        actual_exchange = arguments.get("x-dead-letter-exchange")
        verified = self._get_verified_queue(retry.queue)
        effective = verified.get_value("dead-letter-exchange") if verified else actual_exchange
        if effective == expected_exchange:
            return None
        if actual_exchange is not None:
            text = (
                f"queue {retry.queue!r} dead-letters to {actual_exchange!r}, so nothing is retried"
            )
            remediation = (
                f"Recreate the queue with x-dead-letter-exchange={expected_exchange}; "
                "a policy cannot override a queue argument."
            )
            return AuditFinding("unsafe", retry.name, text, remediation)
        is_quorum = arguments.get("x-queue-type") == "quorum"
        expected_arguments = {
            "x-dead-letter-exchange": expected_exchange,
            **(topology_spec.AT_LEAST_ONCE_ARGUMENTS if is_quorum else {}),
        }
        command = self._format_policy_command(retry.queue, expected_arguments)
        if verified:
            text = f"queue {retry.queue!r} does not dead-letter its rejects to the gate"
            return AuditFinding("unsafe", retry.name, text, command, POLICY_WARNING)
        text = f"queue {retry.queue!r} drops rejects, unless a policy dead-letters them to the gate"
        return AuditFinding("unverified", retry.name, text, command, POLICY_WARNING)

    def _format_policy_command(self, queue: str, arguments: Arguments) -> str:
        definition = {
            name.removeprefix("x-"): value
            for name, value in arguments.items()
            if name != "x-queue-type"
        }
        priority = self._management.shielding_priority if self._management else DEFAULT_PRIORITY
        policy = Policy(f"amqp-gate.{queue}", f"^{re.escape(queue)}$", definition, priority)
        return format_policy_command(policy, self._settings.broker.vhost)


def _create_unknown_existence_finding(source_name: str, entity: Exchange | Queue) -> AuditFinding:
    text = f"the existence of {entity} cannot be verified without a permission on it"
    return AuditFinding("unverified", source_name, text)


def _describe_declaration(entity: Exchange | Queue) -> str:
    if isinstance(entity, Queue):
        return f"Declare it durable, with the arguments {json.dumps(entity.arguments)}."
    flags = "durable and internal" if entity.internal else "durable"
    return f"Declare it {flags}, of type {entity.exchange_type}."
