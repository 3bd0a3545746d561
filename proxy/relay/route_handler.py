"""Validates each message of a route's inbound queue, then forwards, delays or dead-letters it."""

import asyncio
import contextlib
import time
from collections import deque

from proxy.amqp.frames import Message, ProtocolError, fits_in_frame
from proxy.amqp.properties import Properties
from proxy.amqp.property_reader import DELIVERY_COUNT_HEADER
from proxy.broker import dead_letter_format, topology_spec
from proxy.broker.delayed_exchange import UNKNOWN_TYPE_EXPLANATION, requests_delay
from proxy.broker.error_replies import build_error_reply
from proxy.broker.errors import PauseCause
from proxy.broker.topology_client import TopologyClient
from proxy.config.changes import is_source_changed
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings
from proxy.relay.consumer import QueueConsumer
from proxy.relay.handler import MessageHandler, mark_invalid
from proxy.relay.loop_detection import LoopDetector
from proxy.relay.messages import InboundMessage, RelayPublish, RoutePausedError
from proxy.relay.retry_schedule import (
    EXPIRED_RULE,
    is_expired_at,
    record_expiry_time,
    schedule_next_attempt,
)
from proxy.relay.route_topology import RouteTopology
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
from proxy.telemetry.message_metrics import MessageMetrics, increment_counters
from proxy.validation.attribution import ProducerReader
from proxy.validation.type_modes import is_enforced
from proxy.validation_service.service import ValidationService
lazy from proxy.validation.ordering_key import OrderingKeyReader

LOOP_PAUSE_DURATION = 60.0

# To preserve message order, a route suspends dispatch while a schema is fetched: for at most
# SCHEMA_FETCH_TIMEOUT seconds at a time, and at most SCHEMA_WAIT_MAX_FRACTION of the elapsed time.
# When that budget is exhausted, messages wait in a delay queue instead.
SCHEMA_FETCH_TIMEOUT = 2.0
SCHEMA_WAIT_MAX_FRACTION = 0.1
_MIN_SCHEMA_WAIT = 0.1
_REGISTRY_RETRY_INTERVAL = 0.25


class RouteHandler(MessageHandler):
    """Maps the validation result of each delivery to its destination."""

    def __init__(
        self,
        route: RouteSettings,
        settings: Settings,
        topology_client: TopologyClient,
        validation_service: ValidationService,
        loop_detector: LoopDetector,
    ) -> None:
        message_metrics = MessageMetrics(route.name, validation_service.type_names)
        super().__init__(route, settings, topology_client, message_metrics)
        if route.ordered:
            self.prefetch = 1
        if route.ordering_key:
            key_reader = OrderingKeyReader(route.ordering_key, route, settings.limits.body)
            self.read_ordering_key = key_reader.read_key
        self._route = route
        self._topology = RouteTopology(route, settings, topology_client)
        self._validation_service = validation_service
        self._validator = validation_service.create_validator(route)
        self.message_metrics.producer_reader = ProducerReader(route.producer)
        self._output_exchange = topology_spec.get_output_exchange_name(route).encode()
        self._loop_detector = loop_detector
        self._slow_path_exchanges = self._get_slow_path_exchanges()
        self._looped_message_count = 0
        """The number of upcoming deliveries that were already queued when a loop pause ended."""
        self._schema_wait_budget = SCHEMA_FETCH_TIMEOUT
        self._budget_updated_at = 0.0

    @property
    def may_reject(self) -> bool:
        """Whether the route's current dead-letter method is `reject`."""
        return self._topology.may_reject

    def apply_settings(self, source: RouteSettings | RetrySettings, settings: Settings) -> None:
        """Use the validation settings of `source` from the next delivery on."""
        assert isinstance(source, RouteSettings)
        super().apply_settings(source, settings)
        self._slow_path_exchanges = self._get_slow_path_exchanges()
        if is_source_changed(self._route, source):
            self._route = source
            self._validator = self._validation_service.create_validator(source)
            self.message_metrics.producer_reader = ProducerReader(source.producer)
            self.message_metrics.forwarded_counters_cache.clear()

    def _get_slow_path_exchanges(self) -> frozenset[bytes]:
        own_exchanges = {self._return_exchange, self.dead_letter_exchange}
        return self._loop_detector.output_exchanges | own_exchanges

    async def prepare_topology(self) -> None:
        """Declare or verify the route's topology, and select its dead-letter method."""
        await self._topology.prepare_entities()

    async def verify_topology(self) -> None:
        """Declare or verify the dead-letter topology. Raises BrokerError."""
        await self._topology.verify_dead_letter_topology()

    def handle_deliveries(self, consumer: QueueConsumer, deliveries: deque[Message]) -> None:
        """Validate and dispatch deliveries while `consumer.is_dispatching` is true.

        This is the per-message fast path: attributes are bound to locals, and forwarding a valid
        message is inlined.
        """
        read_properties = self._validator.read_properties
        validate_message = self._validator.validate_message
        slow_path_exchanges, output_exchange = self._slow_path_exchanges, self._output_exchange
        counters_cache = self.message_metrics.forwarded_counters_cache
        publish_message, pop_delivery = consumer.publish_message, deliveries.popleft
        while deliveries:
            delivery = pop_delivery()
            properties = read_properties(delivery.properties)
            if (
                properties.requires_slow_path
                or delivery.exchange in slow_path_exchanges
                or self._looped_message_count
            ):
                self._handle_slow_path(consumer, delivery)
            elif counters := counters_cache.get(result := validate_message(delivery, properties)):
                publish_message(
                    RelayPublish(
                        output_exchange, delivery.routing_key, delivery.properties, delivery.body,
                        delivery.delivery_tag, delivery, counters, result,
                    )
                )  # fmt: skip
                continue
            else:
                self._dispatch_result(consumer, InboundMessage(delivery, delivery, {}), result)
            if not consumer.is_dispatching:
                return

    def may_be_unroutable(self, outgoing: RelayPublish) -> bool:
        """Return whether `outgoing` was for a target exchange, which may have no binding for it."""
        return outgoing.exchange == self._output_exchange and not self._route.to_queue

    async def is_stored_on_return(self, outgoing: RelayPublish) -> bool:
        """Return whether a delayed-message exchange has stored `outgoing`. Raises BrokerError."""
        return await self._topology.target_detector.is_stored_on_return(outgoing.properties)

    def handle_return(self, consumer: QueueConsumer, outgoing: RelayPublish) -> None:
        """Ack a message that the target delays. Drop, retry or dead-letter an unroutable one."""
        inbound, result = outgoing.get_inbound_message(), outgoing.result
        detector, has_delay = self._topology.target_detector, requests_delay(outgoing.properties)

        async def detect_type_and_handle_return() -> None:
            await detector.detect_type()
            self.handle_return(consumer, outgoing)

        if has_delay and not detector.is_detected:
            consumer.suspend_dispatch(detect_type_and_handle_return())
        elif has_delay and detector.is_delayed:
            consumer.ack_delivery(outgoing.delivery_tag, outgoing.counters)
        elif self._route.unroutable == "drop":
            counters = self.message_metrics.get_outcome_counters(result, "dropped")
            consumer.ack_delivery(outgoing.delivery_tag, counters)
        elif has_delay and detector.is_delayed is None:
            # A retry could be a duplicate, and an ack could be a loss.
            result = mark_invalid(result, DeadLetterReason.UNROUTABLE, UNKNOWN_TYPE_EXPLANATION)
            self._publish_dead_letter(consumer, inbound, result, allow_reply=False)
        elif not self._schedule_retry(consumer, inbound, result):
            rule = f"no queue is bound to {self._route.exchange!r} for its routing key"
            result = mark_invalid(result, DeadLetterReason.UNROUTABLE, rule)
            self._publish_dead_letter(consumer, inbound, result)

    def _handle_slow_path(self, consumer: QueueConsumer, delivery: Message) -> None:
        """Handle a delivery that needs header changes, decoding or loop detection."""
        inbound = InboundMessage(delivery, dead_letter_format.strip_gate_headers(delivery), {})
        if delivery.exchange == self._return_exchange:
            with contextlib.suppress(ProtocolError):
                inbound.message, inbound.gate_headers = dead_letter_format.decode_stored_message(
                    delivery
                )
        if not self._apply_user_id_policy(consumer, inbound):
            return
        if self._is_near_delivery_limit(delivery):
            result = ValidationResult(
                ValidationStatus.INVALID,
                reason=DeadLetterReason.DELIVERY_LIMIT,
                rule=f"the message is near the delivery limit of queue {self.queue!r}",
            )
            self._publish_dead_letter(consumer, inbound, result, allow_reply=False)
            return
        predates_loop_pause = self._looped_message_count > 0
        if predates_loop_pause:
            self._looped_message_count -= 1
        is_own_dead_letter = (
            delivery.exchange == self.dead_letter_exchange
            and delivery.routing_key == self._dead_letter_routing_key
        )
        if not (
            is_own_dead_letter or self._loop_detector.detect_loop(delivery, self._output_exchange)
        ):
            self._validate_and_dispatch(consumer, inbound)
        elif predates_loop_pause:
            result = ValidationResult(
                ValidationStatus.INVALID,
                reason=DeadLetterReason.UNROUTABLE,
                rule="the message looped back to the route that published it",
            )
            self._publish_dead_letter(consumer, inbound, result, allow_reply=False)
        else:
            exchange = delivery.exchange.decode(errors="replace")
            description = (
                f"queue {self.queue!r} receives the route's own output from exchange {exchange!r}"
            )
            consumer.stop_with_error(
                RoutePausedError(PauseCause.LOOP, description, self._wait_after_loop)
            )

    def _is_near_delivery_limit(self, delivery: Message) -> bool:
        # On a first delivery, the header comes from the sender.
        if not delivery.redelivered or (max_count := self._topology.max_delivery_count) is None:
            return False
        count = Properties(delivery.properties).get_header(DELIVERY_COUNT_HEADER)
        return isinstance(count, int) and count >= max_count

    async def _wait_after_loop(self) -> None:
        """Wait, then resume, because AMQP offers no way to check that the binding was removed.

        Looped messages that are already queued would pause the route again indefinitely, so they
        are counted here and dead-lettered on delivery.
        """
        await asyncio.sleep(LOOP_PAUSE_DURATION)
        self._loop_detector.clear_history()
        self._looped_message_count = await self._topology.get_inbound_queue_depth()

    def _validate_and_dispatch(self, consumer: QueueConsumer, inbound: InboundMessage) -> None:
        validator, message = self._validator, inbound.message
        result = validator.validate_message(message, validator.read_properties(message.properties))
        self._dispatch_result(consumer, inbound, result)

    def _dispatch_result(
        self, consumer: QueueConsumer, inbound: InboundMessage, result: ValidationResult
    ) -> None:
        if inbound.gate_headers and self._dead_letter_if_expired(consumer, inbound, result, 0):
            return
        if result.is_accepted:
            self._forward_message(consumer, inbound, result)
        elif result.status is ValidationStatus.INVALID:
            self._handle_invalid_message(consumer, inbound, result)
        else:
            consumer.suspend_dispatch(self._validate_with_service(consumer, inbound))

    async def _validate_with_service(
        self, consumer: QueueConsumer, inbound: InboundMessage
    ) -> None:
        """Validate a message that needs a schema fetch or a worker process, and dispatch it."""
        start_time = time.monotonic()
        refill = (start_time - self._budget_updated_at) * SCHEMA_WAIT_MAX_FRACTION
        budget = min(SCHEMA_FETCH_TIMEOUT, self._schema_wait_budget + refill)
        result = await self._validation_service.validate_message(
            self._validator, inbound.message, budget if budget > _MIN_SCHEMA_WAIT else 0
        )
        self._budget_updated_at = time.monotonic()
        self._schema_wait_budget = max(budget - (self._budget_updated_at - start_time), 0)

        is_observing = not is_enforced(self._route, result)
        is_pending = result.status is ValidationStatus.PENDING
        if result.is_accepted or (is_pending and is_observing):
            self._forward_message(consumer, inbound, result)
        elif is_pending:
            self._handle_registry_outage(consumer, inbound, result)
        elif (
            is_observing
            or result.status is not ValidationStatus.VERSION_NOT_FOUND
            or not self._schedule_retry(consumer, inbound, result)
        ):
            self._handle_invalid_message(consumer, inbound, result)

    def _handle_registry_outage(
        self, consumer: QueueConsumer, inbound: InboundMessage, result: ValidationResult
    ) -> None:
        """Delay a message without counting an attempt, or pause a route that cannot delay one."""

        async def wait_for_schema() -> None:
            await self._validation_service.validate_with_retries(
                self._validator, inbound.message, SCHEMA_FETCH_TIMEOUT, _REGISTRY_RETRY_INTERVAL
            )

        has_delay_queues = self._topology.has_delay_queues
        if not (has_delay_queues or self._route.ordering_key):
            raise RoutePausedError(
                PauseCause.REGISTRY, "a schema cannot be fetched from the registry", wait_for_schema
            )
        delay = self._topology.delays[0] if has_delay_queues else topology_spec.REGISTRY_RETRY_DELAY
        if self._dead_letter_if_expired(consumer, inbound, result, delay):
            return
        if not has_delay_queues or not self._publish_to_delay_queue(
            consumer, inbound, result, delay, preserve_header_order=True
        ):
            consumer.schedule_callback(
                delay, lambda: self._validate_and_dispatch(consumer, inbound)
            )

    def _forward_message(
        self, consumer: QueueConsumer, inbound: InboundMessage, result: ValidationResult
    ) -> None:
        message, frame_max = inbound.message, consumer.publisher.connection.frame_max
        if fits_in_frame(message.properties, frame_max):
            counters = self.message_metrics.get_forwarded_counters(result)
            consumer.publish_message(
                RelayPublish(
                    self._output_exchange, message.routing_key, message.properties, message.body,
                    message.delivery_tag, inbound.delivery, counters, result, inbound,
                )
            )  # fmt: skip
        else:
            rule = f"the message headers exceed frame_max ({frame_max} bytes)"
            result = mark_invalid(result, DeadLetterReason.TOO_LARGE, rule)
            self._publish_dead_letter(consumer, inbound, result)

    def _handle_invalid_message(
        self, consumer: QueueConsumer, inbound: InboundMessage, result: ValidationResult
    ) -> None:
        if not is_enforced(self._route, result):
            self.message_metrics.record_invalid_message(inbound.message, result, "forwarded")
            self._forward_message(consumer, inbound, result)
            return
        self.message_metrics.record_invalid_message(inbound.message, result, "dead-lettered")
        outgoing = None
        if self._route.error_reply:
            outgoing = self._build_dead_letter_with_reply(consumer, inbound, result)
        # An error reply is sent after the dead letter's confirm, and a reject has no confirm.
        if (
            self.may_reject
            and not (outgoing and outgoing.reply)
            and dead_letter_format.is_safe_to_reject(inbound.delivery)
        ):
            counters = self.message_metrics.get_dead_lettered_counters(result)
            consumer.reject_delivery(inbound.delivery.delivery_tag, counters)
        else:
            consumer.publish_message(
                outgoing or self._build_dead_letter_with_reply(consumer, inbound, result)
            )

    def _publish_dead_letter(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        *,
        allow_reply: bool = True,
    ) -> None:
        """Dead-letter by publishing, for reasons that `dlq` cannot derive by revalidating."""
        self.message_metrics.log_message_event("dead letter", inbound.message, result)
        consumer.publish_message(
            self._build_dead_letter_with_reply(consumer, inbound, result, allow_reply=allow_reply)
        )

    def _build_dead_letter_with_reply(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        *,
        allow_reply: bool = True,
    ) -> RelayPublish:
        """Attach an error reply if the route enables them and the message has a `reply_to`."""
        reply = None
        if allow_reply and self._route.error_reply:
            reply = build_error_reply(inbound.message, self.name, result)
            if reply.routing_key:
                inbound.gate_headers = {**inbound.gate_headers, "replied": "true"}
            else:
                reply = None
        outgoing = self.build_dead_letter(inbound, result, consumer.publisher.connection.frame_max)
        outgoing.reply = reply
        return outgoing

    def _dead_letter_if_expired(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        delay: float,
    ) -> bool:
        """Dead-letter a message that expires within `delay` seconds, and return whether it does."""
        now = time.time()
        if delay:
            inbound.gate_headers = record_expiry_time(inbound.message, inbound.gate_headers, now)
        if is_expired := is_expired_at(inbound.gate_headers, now + delay):
            result = mark_invalid(result, DeadLetterReason.EXPIRED, EXPIRED_RULE)
            self._publish_dead_letter(consumer, inbound, result, allow_reply=False)
        return is_expired

    def _schedule_retry(
        self, consumer: QueueConsumer, inbound: InboundMessage, result: ValidationResult
    ) -> bool:
        """Count a failed attempt and schedule the next. Return False if no attempt remains."""
        inbound.gate_headers, delay = schedule_next_attempt(
            self._route.retry, inbound.gate_headers, time.time()
        )
        if isinstance(delay, DeadLetterReason):
            return False
        if self._dead_letter_if_expired(consumer, inbound, result, delay):
            return True
        if not (
            self._topology.has_delay_queues
            and self._publish_to_delay_queue(
                consumer, inbound, result, delay, preserve_header_order=True
            )
        ):
            increment_counters(self.message_metrics.get_outcome_counters(result, "retried"))
            consumer.schedule_callback(
                delay, lambda: self._validate_and_dispatch(consumer, inbound)
            )
        return True
