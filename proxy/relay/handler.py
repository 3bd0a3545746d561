"""The base class of route and retry handlers: delaying and dead-lettering a message."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker import dead_letter_format, topology_spec
from proxy.broker.confirm_tracker import OutgoingMessage, PublishFailure
from proxy.broker.error_reply_sender import ErrorReplySender
from proxy.broker.errors import BrokerError, PauseCause
from proxy.broker.publisher import create_publish_error
from proxy.broker.topology_client import TopologyClient
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings
from proxy.relay.consumer import QueueConsumer
from proxy.relay.messages import InboundMessage, RelayPublish
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
from proxy.telemetry.message_metrics import CounterGroup, MessageMetrics


class MessageHandler(ABC):
    """Chooses the destination of each delivery. One handler outlives many QueueConsumers."""

    def __init__(
        self,
        source: RouteSettings | RetrySettings,
        settings: Settings,
        topology_client: TopologyClient,
        message_metrics: MessageMetrics,
    ) -> None:
        self.name = source.name
        self.queue = topology_spec.get_consumed_queue_name(source)
        self.prefetch = source.prefetch
        self.read_ordering_key: Callable[[Message], str | None] | None = None
        """Set if the route has an `ordering_key`."""
        self.max_in_flight_bytes = _get_in_flight_limit(settings)
        self.message_metrics = message_metrics
        self.reply_sender = ErrorReplySender(source.name)
        self.dead_letter_exchange = source.dead_letter.exchange.encode()
        self._dead_letter_routing_key = source.dead_letter.effective_routing_key.encode()
        self._return_exchange = topology_spec.get_return_exchange_name(source.queue).encode()
        self._source = source
        self._topology_client = topology_client

    @property
    def may_reject(self) -> bool:
        """Whether basic.reject on the consumed queue reliably dead-letters a message."""
        return False

    def apply_settings(self, source: RouteSettings | RetrySettings, settings: Settings) -> None:
        """Apply reloaded `settings`, in which `source` differs at most in validation settings."""
        self._source = source
        self.max_in_flight_bytes = _get_in_flight_limit(settings)

    @abstractmethod
    async def prepare_topology(self) -> None:
        """Declare or verify all topology that consuming requires. Raises BrokerError."""

    @abstractmethod
    async def verify_topology(self) -> None:
        """Verify the entities whose deletion would cause no error. Raises BrokerError."""

    @abstractmethod
    def handle_deliveries(self, consumer: QueueConsumer, deliveries: deque[Message]) -> None:
        """Pop and handle deliveries from the left while `consumer.is_dispatching` is true."""

    def may_be_unroutable(self, outgoing: RelayPublish) -> bool:
        """Return False if a basic.return of `outgoing` must pause the route."""
        return False

    async def is_stored_on_return(self, outgoing: RelayPublish) -> bool:
        """Return whether the exchange that returned `outgoing` will still deliver it."""
        return False

    def handle_return(self, consumer: QueueConsumer, outgoing: RelayPublish) -> None:
        """Handle a returned message. Subclasses that override `may_be_unroutable` implement it."""
        raise NotImplementedError

    def create_publish_error(self, outgoing: RelayPublish, failure: PublishFailure) -> BrokerError:
        """Return the error that pauses the route after `outgoing` was nacked or returned."""
        error = create_publish_error(outgoing, failure)
        if outgoing.exchange == self.dead_letter_exchange:
            return BrokerError(PauseCause.DEAD_LETTER_PATH, str(error))
        return error

    def build_dead_letter(
        self,
        inbound: InboundMessage,
        result: ValidationResult,
        frame_max: int,
        *,
        compressed: bool = False,
    ) -> RelayPublish:
        """Return the outgoing message that stores `inbound` in the dead-letter queue."""
        gate_headers = {
            **inbound.gate_headers,
            **dead_letter_format.build_dead_letter_headers(self.name, result),
        }
        outgoing = dead_letter_format.encode_dead_letter(
            inbound.message,
            gate_headers,
            self._source.dead_letter,
            frame_max,
            compressed=compressed,
        )
        counters = self.message_metrics.get_dead_lettered_counters(result)
        return _create_relay_publish(outgoing, inbound, result, counters)

    def _apply_user_id_policy(self, consumer: QueueConsumer, inbound: InboundMessage) -> bool:
        """Update `inbound.message`. Return False if it was deferred for a permission check."""
        policy = consumer.user_id_policy
        if (message := policy.try_apply_policy(inbound.message)) is not None:
            inbound.message = message
            return True
        consumer.defer_delivery(
            inbound.delivery,
            policy.check_permission(self.dead_letter_exchange, self._dead_letter_routing_key),
        )
        return False

    def _publish_to_delay_queue(
        self,
        consumer: QueueConsumer,
        inbound: InboundMessage,
        result: ValidationResult,
        delay: float,
        *,
        preserve_header_order: bool,
        has_waited: bool = False,
    ) -> bool:
        """Delay a message by `delay` seconds. Return False if its headers exceed `frame_max`.

        With `has_waited`, the message expires from the delay queue immediately.
        """
        message = inbound.message
        properties = dead_letter_format.encode_delayed_properties(
            message,
            inbound.gate_headers,
            consumer.publisher.connection.frame_max,
            preserve_header_order=preserve_header_order,
        )
        if properties is None:
            return False
        if has_waited:
            expiring_properties = Properties(properties)
            expiring_properties.fields["expiration"] = b"0"
            properties = expiring_properties.encode()
        queue = topology_spec.get_delay_queue_name(self._source.queue, delay)
        outgoing = OutgoingMessage(queue.encode(), message.routing_key, properties, message.body)
        counters = self.message_metrics.get_outcome_counters(result, "retried")
        if not has_waited:
            counters += tuple(self._topology_client.loss_detector.get_write_counters(queue))
        consumer.publish_message(_create_relay_publish(outgoing, inbound, result, counters))
        return True


def _get_in_flight_limit(settings: Settings) -> int:
    return settings.limits.in_flight // (len(settings.routes) + len(settings.retries)) + 1


def _create_relay_publish(
    outgoing: OutgoingMessage,
    inbound: InboundMessage,
    result: ValidationResult,
    counters: CounterGroup,
) -> RelayPublish:
    return RelayPublish(
        outgoing.exchange, outgoing.routing_key, outgoing.properties, outgoing.body,
        inbound.delivery.delivery_tag, inbound.delivery, counters, result, inbound,
    )  # fmt: skip


def mark_invalid(result: ValidationResult, reason: DeadLetterReason, rule: str) -> ValidationResult:
    """Return `result` changed to a failure that is unrelated to schema validation."""
    return replace(result, status=ValidationStatus.INVALID, reason=reason, pointer="", rule=rule)
