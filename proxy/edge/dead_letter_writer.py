"""Publishes a guard's dead letters and error replies on the gate's own broker connection."""

import asyncio
from itertools import islice
from time import monotonic

from msgspec.structs import replace

from proxy.amqp.constants import DIRECT_REPLY_TO
from proxy.amqp.properties import Properties
from proxy.broker import dead_letter_format
from proxy.broker.batch_publisher import BatchPublisher
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection, ConnectionFactory
from proxy.broker.error_reply_sender import ErrorReplySender
from proxy.broker.errors import BrokerError, PauseCause, convert_exception, create_alarm_error
from proxy.broker.topology_client import TopologyClient
from proxy.common.backoff import ExponentialBackoff
from proxy.common.waiting import wait_for_event
from proxy.config.edge import GuardSettings
from proxy.edge import metrics
from proxy.edge.protocol.guards import PendingDeadLetter
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log

TOPOLOGY_CHECK_INTERVAL = 5.0
MAX_BATCH_SIZE = 500
POISON_MESSAGE_THRESHOLD = 2
"""The number of connection failures after which a dead letter is published compressed."""


class DeadLetterWriter:
    """Buffers the dead letters of one guard, and retries each until the broker confirms it."""

    def __init__(
        self,
        settings: GuardSettings,
        connection_factory: ConnectionFactory,
        topology_client: TopologyClient,
        max_buffered_bytes: int,
    ) -> None:
        self.is_started = False
        """Whether the dead-letter topology has been verified at least once."""
        self.dropped_count = 0
        """The number of dead letters that the broker has permanently refused."""
        self._guard_name, self._dead_letter_settings = settings.name, settings.dead_letter
        self._requested_settings = settings.dead_letter
        self._connection_factory, self._topology_client = connection_factory, topology_client
        self._max_buffered_bytes = max_buffered_bytes
        self._buffered_bytes = 0
        self._dead_letters: dict[PendingDeadLetter, None] = {}
        """An ordered set."""
        self._wakeup_event = asyncio.Event()
        self._connection: BrokerConnection | None = None
        self._publisher = BatchPublisher(
            self._get_connection, on_alarm=lambda: self._report_pause_state(create_alarm_error())
        )
        self._reply_sender = ErrorReplySender(settings.name)
        self._paused_gauge = metrics.PAUSED.get_series(settings.name)
        self._log_limiter = LogRateLimiter(burst=20, per_second=0.2)

    @property
    def is_full(self) -> bool:
        """Whether callers must wait before they submit another dead letter."""
        return self._buffered_bytes >= self._max_buffered_bytes

    @property
    def is_paused(self) -> bool:
        """Whether the broker currently refuses or blocks dead letters."""
        return bool(self._paused_gauge.value)

    @property
    def pending_count(self) -> int:
        """The number of dead letters and error replies that the broker has not confirmed."""
        return len(self._dead_letters) + self._reply_sender.pending_count

    def apply_settings(self, settings: GuardSettings, max_buffered_bytes: int) -> None:
        """Write the next batch, including buffered dead letters, to `settings.dead_letter`."""
        self._requested_settings = settings.dead_letter
        self._max_buffered_bytes = max_buffered_bytes
        self._wakeup_event.set()

    def count_only_copies(self) -> int:
        """Return the number of buffered dead letters whose original the broker has not requeued."""
        return sum(dead_letter.is_still_pending() for dead_letter in self._dead_letters)

    async def close_connection(self) -> None:
        """Close the broker connection with the closing handshake."""
        if self._connection:
            await self._connection.close()

    def submit_dead_letter(self, dead_letter: PendingDeadLetter) -> None:
        """Buffer `dead_letter` for publishing."""
        self._dead_letters[dead_letter] = None
        self._buffered_bytes += dead_letter.estimated_size
        self._wakeup_event.set()

    async def run_publish_loop(self) -> None:
        """Publish dead letters and periodically verify their topology, until cancelled."""
        backoff, next_check_time = ExponentialBackoff(), 0.0
        try:
            while True:
                if self._dead_letter_settings != self._requested_settings:
                    self._dead_letter_settings, next_check_time = self._requested_settings, 0.0
                try:
                    if monotonic() >= next_check_time:
                        await self._topology_client.ensure_dead_letter_topology(
                            self._dead_letter_settings,
                            declare=self._connection_factory.settings.declare,
                        )
                        self.is_started = True
                        next_check_time = monotonic() + TOPOLOGY_CHECK_INTERVAL
                    if self._dead_letters:
                        await self._publish_next_batch()
                except Exception as error:
                    self._report_pause_state(convert_exception(error, route=self._guard_name))
                    self._discard_requeued_messages()
                    await backoff.wait_before_retry()
                    next_check_time = 0.0
                    continue
                self._report_pause_state(None)
                backoff.reset_delay()
                is_current = self._dead_letter_settings == self._requested_settings
                if is_current and not self._dead_letters:
                    self._wakeup_event.clear()
                    await wait_for_event(self._wakeup_event, next_check_time - monotonic())
        finally:
            self._reply_sender.cancel_pending()
            if self._connection:
                # The shutdown deadline may have passed, so this must not wait for the broker.
                self._connection.abort(BrokerError(PauseCause.UNREACHABLE, "the gate has stopped"))

    async def _get_connection(self) -> BrokerConnection:
        if self._connection is None or self._connection.close_error:
            self._connection = await self._connection_factory.open_connection(
                f"{self._guard_name} dead letters"
            )
        return self._connection

    async def _publish_next_batch(self) -> None:
        """Publish the oldest dead letters. Raises BrokerError if any of them must be retried."""
        # While paused, probe with one message: other bound queues may store what one queue nacks.
        batch = list(islice(self._dead_letters, 1 if self.is_paused else MAX_BATCH_SIZE))
        was_published = False

        async def encode_item(
            dead_letter: PendingDeadLetter, compressed: bool
        ) -> OutgoingMessage | None:
            nonlocal was_published
            message = await self._encode_dead_letter(dead_letter, compressed)
            was_published = True
            return message

        failures = await self._publisher.publish_items(batch, encode_item, self._handle_confirm)
        retryable_errors = []
        for dead_letter, error in failures:
            if error.may_be_poison_message:
                log.error(
                    "the broker refuses a dead letter", route=self._guard_name, error=str(error)
                )
                self.dropped_count += 1
                self._finish_dead_letter(dead_letter, is_stored=False)
                continue
            retryable_errors.append(error)
            if len(batch) == 1 and was_published and error.is_connection_error:
                dead_letter.connection_failure_count += 1
        if retryable_errors:
            raise retryable_errors[0]

    async def _encode_dead_letter(
        self, dead_letter: PendingDeadLetter, compressed: bool
    ) -> OutgoingMessage | None:
        """Return the message to publish, or None if the broker has requeued the original."""
        if not dead_letter.is_still_pending():
            self._finish_dead_letter(dead_letter, is_stored=False)
            return None
        settings = self._dead_letter_settings
        message = await self._publisher.user_id_policy.apply_policy(
            dead_letter_format.strip_gate_headers(dead_letter.message),
            settings.exchange.encode(),
            settings.effective_routing_key.encode(),
        )
        properties = Properties(message.properties)
        if properties.fields.get("reply_to") == DIRECT_REPLY_TO:
            # It is valid only on the sender's channel. The broker closes any other that uses it.
            del properties.fields["reply_to"]
            message = replace(message, properties=properties.encode())
        # Some malformed headers make the broker drop the connection without a reply code.
        compressed |= dead_letter.connection_failure_count >= POISON_MESSAGE_THRESHOLD
        headers = dead_letter_format.build_dead_letter_headers(self._guard_name, dead_letter.result)
        return dead_letter_format.encode_dead_letter(
            message,
            {**headers, **dead_letter.extra_gate_headers},
            settings,
            self._publisher.connection.frame_max,
            compressed=compressed,
        )

    def _handle_confirm(self, dead_letter: PendingDeadLetter) -> None:
        self._finish_dead_letter(dead_letter, is_stored=True)
        if dead_letter.error_reply:
            self._reply_sender.send_reply(self._publisher.connection, dead_letter.error_reply)

    def _discard_requeued_messages(self) -> None:
        for dead_letter in list(self._dead_letters):
            if not dead_letter.is_still_pending():
                self._finish_dead_letter(dead_letter, is_stored=False)

    def _finish_dead_letter(self, dead_letter: PendingDeadLetter, *, is_stored: bool) -> None:
        if dead_letter in self._dead_letters:
            del self._dead_letters[dead_letter]
            self._buffered_bytes -= dead_letter.estimated_size
            dead_letter.on_finished(is_stored)

    def _report_pause_state(self, error: BrokerError | None) -> None:
        """Update the paused gauge, and log if it changed. `error` is None after a success."""
        if bool(error) == self.is_paused:
            return
        self._paused_gauge.value = int(bool(error))
        if (suppressed := self._log_limiter.try_acquire()) is None:
            return
        if error:
            fields = {"cause": str(error.cause), "error": str(error), **suppressed}
            log.warning("guard cannot dead-letter", route=self._guard_name, **fields)
        else:
            log.info("guard can dead-letter again", route=self._guard_name, **suppressed)
