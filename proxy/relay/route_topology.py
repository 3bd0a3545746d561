"""Declares a route's exchanges, queues and bindings, and selects its dead-letter method."""

from collections.abc import Mapping
from typing import Any

from proxy.broker import topology_spec
from proxy.broker.delayed_exchange import DelayedExchangeDetector
from proxy.broker.errors import BrokerError, PauseCause
from proxy.broker.topology_client import TopologyClient, explain_unsafe_rejects
from proxy.broker.topology_spec import Exchange
from proxy.config.routes import SINGLE_ACTIVE_CONSUMER_ARGUMENT, RouteSettings
from proxy.config.settings import Settings
from proxy.telemetry.logs import log

MAX_DELIVERY_COUNT = 15
"""Below RabbitMQ's default delivery limit of 20, because one restart can add several deliveries."""


def get_max_delivery_count(arguments: Mapping[str, Any] | None) -> int | None:
    """Return the `x-delivery-count` at which to dead-letter a message before its queue deletes it.

    `arguments` are the queue's, or None if unknown. The result is None if the queue has a
    dead-letter exchange or is not a quorum queue.
    """
    if arguments is None:
        return MAX_DELIVERY_COUNT
    if arguments.get("x-queue-type") != "quorum" or "x-dead-letter-exchange" in arguments:
        return None
    limit = arguments.get("x-delivery-limit")
    if isinstance(limit, int) and limit >= 0:
        return max(1, min(limit - 1, MAX_DELIVERY_COUNT))
    return MAX_DELIVERY_COUNT


class RouteTopology:
    """The broker entities of one route, and the capabilities found while preparing them."""

    def __init__(self, route: RouteSettings, settings: Settings, client: TopologyClient) -> None:
        self._route = route
        self._client = client
        self._required = topology_spec.build_required_topology(route, settings)
        assert self._required.queue
        self._inbound_queue = self._required.queue
        self._may_declare = topology_spec.may_declare_queue(route, settings)
        self._was_prepared = False
        self._last_logged_fields: dict[str, dict[str, str]] = {}
        self.delays = self._required.delays
        """The TTL of each delay queue, in seconds."""
        self._method, self._method_explanation = "copy", "the inbound queue is not inspected yet"
        self._effective_method = self._method
        self._delay_queues_exist = False
        self._queue_arguments: Mapping[str, Any] | None = None
        self.target_detector = DelayedExchangeDetector(
            client, topology_spec.get_output_exchange_name(route), route
        )

    @property
    def max_delivery_count(self) -> int | None:
        """`get_max_delivery_count` for the inbound queue, under its policy if that is known."""
        monitor = self._client.policy_monitor
        queue = monitor.effective_queues.get(self._route.queue) if monitor else None
        return get_max_delivery_count(queue.effective_arguments if queue else self._queue_arguments)

    @property
    def may_reject(self) -> bool:
        """Whether the dead-letter method is `reject` rather than `copy`."""
        if self._client.policy_monitor:
            self._update_dead_letter_method()
        return self._effective_method == "reject"

    def _update_dead_letter_method(self) -> None:
        """Apply the last known policy to the selected method, and log a change."""
        method, explanation = self._method, self._method_explanation
        monitor = self._client.policy_monitor
        if method == "reject" and monitor:
            queue = monitor.effective_queues.get(self._route.queue)
            if queue and (
                problem := explain_unsafe_rejects(
                    queue.effective_arguments, self._route.dead_letter
                )
            ):
                method, explanation = "copy", f"under the effective policy, {problem}"
        self._log_on_change("dead-letter method", method=method, why=explanation)
        self._effective_method = method

    @property
    def has_delay_queues(self) -> bool:
        """Whether the delay queues exist and no policy is known to make them unsafe."""
        monitor = self._client.policy_monitor
        return self._delay_queues_exist and not (
            monitor and monitor.has_unsafe_delay_queue(self._route.name)
        )

    async def prepare_entities(self) -> None:
        """Declare or verify all entities, and update the capabilities. Raises BrokerError."""
        client, may_declare = self._client, self._may_declare
        self.target_detector.clear_cache()
        await self.verify_dead_letter_topology()
        # Deleting the target exchange also deletes its bindings. Redeclaring it would make every
        # message unroutable, so the route stays paused until the exchange's owner restores it.
        may_declare_output = (
            not self._was_prepared
            or bool(self._route.to_queue)
            or not await client.entity_exists(self._inbound_queue)
        )
        await client.ensure_entities(
            self._required.output, declare=may_declare and may_declare_output
        )
        await client.ensure_entities([self._inbound_queue], declare=may_declare)
        await self._inspect_inbound_queue()
        await self._prepare_delay_queues()
        if may_declare:
            await client.ensure_entities(self._required.source, declare=True)
        self._was_prepared = True
        if client.policy_monitor:
            await client.policy_monitor.wait_for_check()
        self._update_dead_letter_method()

    async def verify_dead_letter_topology(self) -> None:
        """Declare or verify the dead-letter exchange, queue and binding. Raises BrokerError."""
        await self._client.ensure_dead_letter_topology(
            self._route.dead_letter, declare=self._may_declare
        )

    async def get_inbound_queue_depth(self) -> int:
        """Return the number of ready messages in the inbound queue. Raises BrokerError."""
        return await self._client.get_queue_depth(self._route.queue)

    async def _inspect_inbound_queue(self) -> None:
        route, queue_arguments = self._route, None
        if route.preserves_order or self._may_declare:
            queue_arguments = await self._client.discover_queue_arguments(self._inbound_queue)
        self._queue_arguments = queue_arguments
        if route.preserves_order:
            self._check_single_active_consumer(queue_arguments)
        self._select_dead_letter_method(
            queue_arguments, await self._client.explain_unsupported_broker()
        )

    def _check_single_active_consumer(self, queue_arguments: Mapping[str, Any] | None) -> None:
        requirement = f"{SINGLE_ACTIVE_CONSUMER_ARGUMENT} on {self._inbound_queue}"
        if queue_arguments is None:
            self._log_on_change("order unverified", why=f"cannot verify {requirement}")
        elif queue_arguments and not queue_arguments.get(SINGLE_ACTIVE_CONSUMER_ARGUMENT):
            if self._route.ordering_key:
                raise BrokerError(PauseCause.REFUSED, f"ordering_key requires {requirement}")
            raise BrokerError(PauseCause.REFUSED, f"ordered: true requires {requirement}")

    def _select_dead_letter_method(
        self, queue_arguments: Mapping[str, Any] | None, broker_problem: str | None
    ) -> None:
        method = self._route.dead_letter.method
        if method != "auto":
            explanation = "set by dead_letter.method"
        elif not self._may_declare:
            method = "copy"
            explanation = "the dead-letter queue's binding cannot be verified with declare: false"
        elif problem := broker_problem or explain_unsafe_rejects(
            queue_arguments, self._route.dead_letter
        ):
            method, explanation = "copy", problem
        else:
            method, explanation = "reject", "the inbound queue uses at-least-once dead-lettering"
        self._method, self._method_explanation = method, explanation

    async def _prepare_delay_queues(self) -> None:
        self._delay_queues_exist = False
        if not self.delays:
            return
        entities = [*self._required.delay_return, *self._required.delay]
        try:
            await self._client.ensure_entities(entities, declare=self._may_declare)
            await self._verify_delay_exchanges()
        except BrokerError as error:
            if error.cause not in (PauseCause.MISSING, PauseCause.FORBIDDEN):
                raise
            self._log_on_change("retries wait in place", why=str(error))
        else:
            self._delay_queues_exist = True

    async def _verify_delay_exchanges(self) -> None:
        """Raise BrokerError if the user may not query a delay exchange, which may not exist."""
        for entity in self._required.delay:
            if isinstance(entity, Exchange) and await self._client.query_existence(entity) is None:
                raise BrokerError(PauseCause.FORBIDDEN, f"the user may not access {entity}")

    def _log_on_change(self, event: str, **fields: str) -> None:
        if self._last_logged_fields.get(event) != fields:
            self._last_logged_fields[event] = fields
            log.info(event, route=self._route.name, **fields)
