"""Bounded retries: redelivers the messages that a service rejects, then dead-letters them."""

import contextlib
import time
from collections import deque

import msgspec

from proxy.amqp.frames import Message, ProtocolError
from proxy.amqp.properties import Properties
from proxy.broker import dead_letter_format, topology_spec
from proxy.broker.dead_letter_format import XDeathEntry
from proxy.broker.topology_client import TopologyClient
from proxy.broker.topology_spec import Binding, Exchange
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings
from proxy.relay.consumer import QueueConsumer
from proxy.relay.handler import MessageHandler, mark_invalid
from proxy.relay.messages import InboundMessage
from proxy.relay.retry_schedule import (
    EXPIRED_RULE,
    is_expired_at,
    record_expiry_time,
    schedule_next_attempt,
)
from proxy.schemas.result import (
    UNKNOWN_TYPE_LABEL,
    DeadLetterReason,
    ValidationResult,
    ValidationStatus,
)
from proxy.telemetry.logs import log
from proxy.telemetry.message_metrics import MessageMetrics
from proxy.validation_service.service import ValidationService

_MAX_HISTORY_ENTRIES = 8


class RetryHandler(MessageHandler):
    """Consumes the messages that the broker dead-letters from a service's queue."""

    def __init__(
        self,
        retry: RetrySettings,
        settings: Settings,
        topology_client: TopologyClient,
        validation_service: ValidationService,
    ) -> None:
        message_metrics = MessageMetrics(retry.name, validation_service.type_names)
        super().__init__(retry, settings, topology_client, message_metrics)
        self._retry = retry
        self._required_topology = topology_spec.build_required_topology(retry, settings)
        self._may_declare = settings.broker.declare
        self._may_declare_queue = topology_spec.may_declare_queue(retry, settings)
        self._rejected_exchange = topology_spec.get_rejected_queue_name(retry.queue).encode()
        self._validation_service = validation_service
        self._known_types: frozenset[str] = frozenset()
        self.apply_settings(retry, settings)

    def apply_settings(self, source: RouteSettings | RetrySettings, settings: Settings) -> None:
        """Recognize the messages that the routes of `settings` have relayed."""
        super().apply_settings(source, settings)
        self._route_output_exchanges = frozenset(
            topology_spec.get_output_exchange_name(route).encode() for route in settings.routes
        )

    async def prepare_topology(self) -> None:
        """Declare or verify the dead-letter, rejected, service and delay queues."""
        client, required = self._topology_client, self._required_topology
        await client.ensure_dead_letter_topology(self._retry.dead_letter, declare=self._may_declare)
        await client.ensure_entities(required.rejected, declare=self._may_declare)
        await self.verify_topology()
        await client.ensure_entities(required.delay, declare=self._may_declare)
        await self._migrate_return_exchange()
        if client.policy_monitor:
            await client.policy_monitor.wait_for_check()

    async def _migrate_return_exchange(self) -> None:
        """Recreate the internal return exchange of release 0.1.0, so that consumers can republish.

        Waiting retries stay in their delay queues, which dead-letter at least once: the broker
        retains one that expires while the exchange is absent, and routes it later.
        """
        exchange, binding = self._required_topology.delay_return
        assert isinstance(exchange, Exchange) and isinstance(binding, Binding)
        if not await self._topology_client.query_internal_flag(exchange):
            return
        if self._may_declare:
            await self._topology_client.recreate_exchange(exchange, binding)
            log.info("return exchange recreated", route=self.name, exchange=exchange.name)
        else:
            log.warning("return exchange is internal", route=self.name, exchange=exchange.name)

    async def verify_topology(self) -> None:
        """Verify the dead-letter topology, the service queue and its delay return binding.

        The binding is lost whenever the service deletes and redeclares its queue.
        """
        client, required = self._topology_client, self._required_topology
        assert required.queue
        self._known_types = frozenset(self._validation_service.type_names)
        await client.ensure_dead_letter_topology(self._retry.dead_letter, declare=self._may_declare)
        await client.ensure_entities([required.queue], declare=self._may_declare_queue)
        await client.ensure_entities(required.delay_return, declare=self._may_declare)
        if client.policy_monitor and client.policy_monitor.has_unsafe_delay_queue(self.name):
            # An `expires` policy deletes the delay queues while the retries wait in place.
            await client.ensure_entities(required.delay, declare=self._may_declare)

    def handle_deliveries(self, consumer: QueueConsumer, deliveries: deque[Message]) -> None:
        """Delay or dead-letter each delivery while `consumer.is_dispatching` is true."""
        while deliveries and consumer.is_dispatching:
            delivery = deliveries.popleft()
            # x-death is trusted only from the rejected exchange, where only the broker can publish.
            deaths = (
                dead_letter_format.parse_x_death(delivery)
                if delivery.exchange == self._rejected_exchange
                else []
            )
            inbound = self._decode_delivery(delivery, deaths)
            if self._apply_user_id_policy(consumer, inbound):
                self._retry_or_dead_letter(consumer, inbound, deaths)

    def _decode_delivery(self, delivery: Message, deaths: list[XDeathEntry]) -> InboundMessage:
        if deaths:
            was_relayed = deaths[0].exchange in self._route_output_exchanges
            was_delayed = dead_letter_format.has_returned_from_delay(
                self._retry.queue, deaths[0], deaths
            )
            with contextlib.suppress(ProtocolError):
                message, gate_headers = dead_letter_format.restore_dead_lettered_message(
                    delivery, deaths[0], was_delayed=was_delayed, keep_user_id=was_relayed
                )
                return InboundMessage(delivery, message, gate_headers)
        return InboundMessage(delivery, dead_letter_format.strip_gate_headers(delivery), {})

    def _retry_or_dead_letter(
        self, consumer: QueueConsumer, inbound: InboundMessage, deaths: list[XDeathEntry]
    ) -> None:
        result = self._create_labeled_result(inbound.message)
        queue = self._retry.queue
        if deaths and deaths[0].reason in dead_letter_format.BROKER_REASONS:
            reason = dead_letter_format.BROKER_REASONS[deaths[0].reason]
            rule = f"the broker dead-lettered the message from queue {queue!r}"
        else:
            now = time.time()
            gate_headers, delay = schedule_next_attempt(self._retry, inbound.gate_headers, now)
            inbound.gate_headers = record_expiry_time(inbound.message, gate_headers, now)
            if isinstance(delay, DeadLetterReason):
                reason = delay
                rule = f"the consumer of queue {queue!r} rejected the message on every attempt"
            elif is_expired_at(inbound.gate_headers, now + delay):
                reason, rule = DeadLetterReason.EXPIRED, EXPIRED_RULE
            else:
                self._delay_message(consumer, inbound, result, deaths, delay)
                return
        self._dead_letter_message(consumer, inbound, mark_invalid(result, reason, rule), deaths)

    def _delay_message(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        deaths: list[XDeathEntry],
        delay: float,
    ) -> None:
        """Delay a message in its delay queue, or unacked if a policy makes that queue unsafe.

        Either way it returns through the delay queue, whose `x-death` entry authenticates the
        attempt count.
        """
        monitor = self._topology_client.policy_monitor
        waits_in_place = bool(monitor and monitor.has_unsafe_delay_queue(self.name))

        def publish_retry() -> None:
            if not self._publish_to_delay_queue(
                consumer,
                inbound,
                result,
                delay,
                preserve_header_order=False,
                has_waited=waits_in_place,
            ):
                rule = "the message headers and the retry headers together exceed frame_max"
                failure = mark_invalid(result, DeadLetterReason.TOO_LARGE, rule)
                self._dead_letter_message(consumer, inbound, failure, deaths)

        if waits_in_place:
            consumer.schedule_callback(delay, publish_retry)
        else:
            publish_retry()

    def _dead_letter_message(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        deaths: list[XDeathEntry],
    ) -> None:
        inbound.gate_headers["history"] = _encode_history(deaths)
        self.message_metrics.log_message_event(
            "dead letter", inbound.message, result, attempts=inbound.gate_headers.get("attempt")
        )
        frame_max = consumer.publisher.connection.frame_max
        consumer.publish_message(self.build_dead_letter(inbound, result, frame_max))

    def _create_labeled_result(self, message: Message) -> ValidationResult:
        """Return a result that carries only the `type` property. Retries do not validate."""
        type_name = Properties(message.properties).fields.get("type", b"").decode(errors="replace")
        type_label = type_name if type_name in self._known_types else UNKNOWN_TYPE_LABEL
        return ValidationResult(ValidationStatus.PENDING, type_label, declared_type=type_name)


def _encode_history(deaths: list[XDeathEntry]) -> str:
    """Return the JSON value of the `x-gate-history` header."""
    history = [
        {
            "queue": death.queue[:255],
            "reason": death.reason[:32],
            "count": death.count,
            "time": death.time,
        }
        for death in deaths[:_MAX_HISTORY_ENTRIES]
    ]
    return msgspec.json.encode(history).decode()
