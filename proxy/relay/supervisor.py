"""Keeps a route or retry consuming: pauses it on an error, retries the publish, and resumes it.

Deliveries left unacked during a pause would exceed the broker's consumer timeout repeatedly, and
each timeout would increase their delivery count. The supervisor therefore requeues them once, and
tests for recovery by republishing the failed message from memory.
"""

import asyncio
import contextlib
from enum import Enum, auto
from time import monotonic
from typing import Literal

from proxy.amqp.constants import ReplyCode
from proxy.broker.batch_publisher import publish_in_parts, publish_single_message
from proxy.broker.confirm_tracker import PublishFailure
from proxy.broker.connection import BrokerConnection, ConnectionFactory
from proxy.broker.errors import (
    BrokerError,
    PauseCause,
    PublishError,
    convert_exception,
    create_alarm_error,
)
from proxy.broker.publisher import (
    CONFIRM_TIMEOUT,
    ConfirmingPublisher,
    create_confirm_timeout_error,
)
from proxy.common.backoff import ExponentialBackoff
from proxy.relay import metrics
from proxy.relay.consumer import MAX_BACKOFF_AFTER_NACK, ConsumerState, QueueConsumer
from proxy.relay.deduplication import RedeliveryDeduplicator, ack_forwarded_redeliveries
from proxy.relay.handler import MessageHandler, mark_invalid
from proxy.relay.messages import RelayPublish, RoutePausedError
from proxy.schemas.result import DeadLetterReason
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log
from proxy.telemetry.message_metrics import increment_counters
lazy from proxy.relay.keyed_consumer import KeyedConsumer

HEALTH_CHECK_INTERVAL = 5.0
# A queue that accepted the retried publish may be full again immediately.
SINGLE_DELIVERIES_AFTER_NACK = 100
# INTERNAL_ERROR can be a broker failure or be caused by a message (a decimal header routed to a
# stream). A message published alone is a poison message after this many consecutive such errors.
POISON_MESSAGE_THRESHOLD = 3

_CONFIRM_TIMEOUT_ON_PAUSE = 5.0
_ERROR_REPLY_TIMEOUT = 1.0


class RouteState(Enum):
    """The lifecycle of a route or retry: STARTING -> RUNNING <-> PAUSED."""

    STARTING = auto()
    """No consumer has started yet, possibly because of an error. The gate is not ready."""
    RUNNING = auto()
    PAUSED = auto()
    """An error or a resource alarm interrupted consuming. The gate stays ready."""


class ConsumerSupervisor:
    """Owns the connections of one handler, and starts a new QueueConsumer after each error."""

    def __init__(self, handler: MessageHandler, connection_factory: ConnectionFactory) -> None:
        self.state = RouteState.STARTING
        self._pause_cause: PauseCause | None = None
        self._handler = handler
        self._connection_factory = connection_factory
        # A resource alarm blocks a publishing connection entirely, including its acks, so
        # consuming ("in") and publishing ("out") use separate connections.
        self._connections: dict[str, BrokerConnection] = {}
        self._consumer: QueueConsumer | None = None
        self._deduplicator = RedeliveryDeduplicator()
        self._failed_publish: RelayPublish | None = None
        self._internal_error_count = 0
        self._single_delivery_count = 0
        self._backoff = ExponentialBackoff()
        self._log_limiter = LogRateLimiter(burst=20, per_second=0.2)
        for cause in PauseCause:
            metrics.PAUSED.get_series(handler.name, cause)

    async def run_consumers(self) -> None:
        """Consume and recover from errors until cancelled. Call `shut_down` afterwards."""
        while True:
            try:
                await self._consume_then_pause()
            except Exception as exception:
                # The state is unknown. The broker requeues every unacked delivery on disconnect.
                error = convert_exception(exception, route=self._handler.name)
                self._update_state(error)
                for connection in self._connections.values():
                    connection.abort(error)
                self._consumer = self._failed_publish = None
                await self._backoff.wait_before_retry()

    async def shut_down(self, grace_period: float) -> None:
        """Finish in-flight messages within `grace_period` seconds and close the connections."""
        await self._finish_in_flight_messages(grace_period)
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    def update_in_flight_limit(self) -> None:
        """Apply the handler's `max_in_flight_bytes` to the running consumer."""
        if self._consumer:
            self._consumer.update_in_flight_limit()

    def release_resources(self) -> None:
        """Abort the connections that `shut_down` left open, and reset the pause metrics."""
        for connection in self._connections.values():
            connection.abort(BrokerError(PauseCause.UNREACHABLE, "the route has stopped"))
        if self._pause_cause:
            metrics.PAUSED.get_series(self._handler.name, self._pause_cause).value = 0

    async def _consume_then_pause(self) -> None:
        try:
            await self._handler.prepare_topology()
            await self._retry_failed_publish()
            await self._consume_until_error()
        except BrokerError as error:
            self._update_state(error)
            await self._release_consumer()
            await self._wait_before_restart(error)

    async def _finish_in_flight_messages(self, grace_period: float) -> None:
        handler = self._handler
        if self._consumer:
            await self._consumer.drain_deliveries(grace_period * 0.6)
            await self._consumer.release_deliveries(grace_period * 0.2)
            await handler.reply_sender.wait_until_idle(_ERROR_REPLY_TIMEOUT)
        # The scan cancels its consumer while it holds messages, which would reorder a keyed route.
        if self._deduplicator and not handler.read_ordering_key:
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(grace_period * 0.1):
                    connection = await self._get_connection("in")
                    await ack_forwarded_redeliveries(
                        connection, handler.queue, handler.prefetch, self._deduplicator
                    )

    async def _get_connection(self, direction: Literal["in", "out"]) -> BrokerConnection:
        connection = self._connections.get(direction)
        if connection is None or connection.close_error:
            connection_name = f"{self._handler.name} {direction}"
            connection = await self._connection_factory.open_connection(connection_name)
            connection.on_blocked = self._on_blocked_changed
            self._connections[direction] = connection
        return connection

    async def _get_publish_connection(self) -> BrokerConnection:
        connection = await self._get_connection("out")
        await connection.wait_until_unblocked()
        return connection

    async def _consume_until_error(self) -> None:
        publisher: ConfirmingPublisher[RelayPublish] = await ConfirmingPublisher.open_on_connection(
            await self._get_publish_connection()
        )
        try:
            connection = await self._get_connection("in")
            channel = await connection.open_channel()
        except BrokerError:
            publisher.channel.close_nowait()
            raise
        arguments = self._handler, connection, channel, publisher, self._deduplicator
        self._consumer = consumer = (
            KeyedConsumer(*arguments, self._handler.read_ordering_key, self._update_state)
            if self._handler.read_ordering_key
            else QueueConsumer(*arguments, self._single_delivery_count)
        )
        await consumer.start_consuming()
        self._single_delivery_count = 0
        self._update_state(None, consumer_started=True)
        consumer.spawn_task(self._monitor_consumer(consumer))
        raise await consumer.wait_for_error()

    async def _monitor_consumer(self, consumer: QueueConsumer) -> None:
        """Raise BrokerError when a confirm is overdue or the topology is no longer intact."""
        previous_oldest, last_progress_time = None, monotonic()
        while True:
            await asyncio.sleep(HEALTH_CHECK_INTERVAL)
            self._backoff.reset_delay()
            oldest_sequence = next(iter(consumer.confirm_tracker.unconfirmed), None)
            if (
                oldest_sequence is None
                or oldest_sequence != previous_oldest
                or consumer.publisher.connection.is_blocked
            ):
                previous_oldest, last_progress_time = oldest_sequence, monotonic()
            elif monotonic() - last_progress_time > CONFIRM_TIMEOUT:
                raise create_confirm_timeout_error()
            try:
                await self._handler.verify_topology()
            except BrokerError as error:
                # The topology client's connection can fail while the route's connections work.
                if error.cause not in (PauseCause.UNREACHABLE, PauseCause.LOGIN_REFUSED):
                    raise

    def _on_blocked_changed(self) -> None:
        """Keep the consumer through an alarm: written messages are delivered when it ends."""
        consumer = self._consumer
        if any(connection.is_blocked for connection in self._connections.values()):
            self._update_state(create_alarm_error())
        elif consumer and consumer.state is not ConsumerState.STOPPED:
            self._update_state(None)
        if consumer:
            consumer.resume_dispatch()

    async def _release_consumer(self) -> None:
        if consumer := self._consumer:
            while consumer.publisher.connection.is_blocked and consumer.has_unconfirmed_messages:
                self._on_blocked_changed()
                await consumer.wait_for_confirms(0.5)
            await consumer.release_deliveries(_CONFIRM_TIMEOUT_ON_PAUSE)
            self._consumer, self._failed_publish = None, consumer.failed_publish

    async def _wait_before_restart(self, error: BrokerError) -> None:
        if isinstance(error, RoutePausedError):
            with contextlib.suppress(BrokerError):
                await error.wait_for_recovery()
        elif error.cause is PauseCause.FULL:
            self._single_delivery_count = SINGLE_DELIVERIES_AFTER_NACK
            await self._backoff.wait_before_retry(MAX_BACKOFF_AFTER_NACK)
        else:
            await self._backoff.wait_before_retry()

    async def _retry_failed_publish(self) -> None:
        """Republish the failed message, or dead-letter it as a poison message.

        Raises BrokerError if the route must stay paused.
        """
        if (outgoing := self._failed_publish) is None:
            return
        try:
            await self._publish_in_isolation(outgoing)
        except BrokerError as error:
            is_internal_error = error.reply_code == ReplyCode.INTERNAL_ERROR
            self._internal_error_count = self._internal_error_count + 1 if is_internal_error else 0
            if not error.may_be_poison_message or (
                is_internal_error and self._internal_error_count < POISON_MESSAGE_THRESHOLD
            ):
                raise
            # The user may have lost the impersonator tag. The next consumer checks it again.
            if not error.is_user_id_mismatch:
                await self._dead_letter_poison_message(outgoing, error)
        self._failed_publish, self._internal_error_count = None, 0
        self._backoff.reset_delay()

    async def _publish_in_isolation(
        self, outgoing: RelayPublish, *, may_split: bool = False
    ) -> None:
        """Publish on a dedicated channel, and record a pending ack for the requeued original."""
        connection = await self._get_publish_connection()
        try:
            try:
                await publish_single_message(connection, outgoing)
            except BrokerError as error:
                if not (may_split and error.is_size_limit_exceeded):
                    raise
                await publish_in_parts(connection, outgoing)
        except PublishError as error:
            handler = self._handler
            if error.failure is PublishFailure.NACKED or not handler.may_be_unroutable(outgoing):
                raise handler.create_publish_error(outgoing, error.failure) from None
            if not await handler.is_stored_on_return(outgoing):
                return  # The route works. The next consumer handles the requeued original.
        increment_counters(outgoing.counters)
        self._deduplicator.record_pending_ack(outgoing.delivery)
        if outgoing.reply:
            self._handler.reply_sender.send_reply(connection, outgoing.reply)

    async def _dead_letter_poison_message(self, outgoing: RelayPublish, error: BrokerError) -> None:
        """Dead-letter a message whose publish makes the broker close the channel or connection.

        If publishing the dead letter fails in the same way, reject the original where that is
        safe, and otherwise publish the dead letter compressed, in parts if it is still too large.
        """
        handler, inbound, result = self._handler, outgoing.get_inbound_message(), outgoing.result
        if not result.reason or outgoing.exchange != handler.dead_letter_exchange:
            reason = (
                DeadLetterReason.TOO_LARGE
                if error.is_size_limit_exceeded
                else DeadLetterReason.UNROUTABLE
            )
            result = mark_invalid(result, reason, f"the broker refused the message: {error}")
        frame_max = (await self._get_publish_connection()).frame_max
        try:
            await self._publish_in_isolation(handler.build_dead_letter(inbound, result, frame_max))
        except BrokerError as dead_letter_error:
            if not dead_letter_error.may_be_poison_message:
                raise
            if handler.may_reject:
                counters = handler.message_metrics.get_dead_lettered_counters(result)
                self._deduplicator.record_pending_reject(inbound.delivery, counters)
            else:
                await self._publish_in_isolation(
                    handler.build_dead_letter(inbound, result, frame_max, compressed=True),
                    may_split=True,
                )
        handler.message_metrics.log_message_event("dead letter", inbound.message, result)

    def _update_state(self, error: BrokerError | None, *, consumer_started: bool = False) -> None:
        """Pause for `error`, or resume if it is None. Only a started consumer ends STARTING."""
        if consumer_started or self.state is not RouteState.STARTING:
            self.state = RouteState.PAUSED if error else RouteState.RUNNING
        cause = error.cause if error else None
        if cause is not self._pause_cause:
            self._pause_cause = cause
            self._report_pause_state(error)

    def _report_pause_state(self, error: BrokerError | None) -> None:
        name = self._handler.name
        for cause in PauseCause:
            metrics.PAUSED.get_series(name, cause).value = cause is self._pause_cause
        if (suppressed := self._log_limiter.try_acquire()) is None:
            return
        if error:
            log.warning(
                "route paused", route=name, cause=str(error.cause), error=str(error), **suppressed
            )
        else:
            log.info("route resumed", route=name, **suppressed)
