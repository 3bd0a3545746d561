"""Republishes dead letters to the target that is configured for their source, and to no other."""

import contextlib
import time
from collections.abc import AsyncIterator

from proxy.amqp.frames import Message, ProtocolError, fits_in_frame
from proxy.amqp.properties import Properties, get_routing_keys
from proxy.amqp.property_reader import GATE_HEADER_PREFIX, REDELIVERY_HEADERS
from proxy.broker import dead_letter_format, topology_spec
from proxy.broker.batch_publisher import BatchPublisher
from proxy.broker.confirm_tracker import OutgoingMessage, PublishFailure
from proxy.broker.delayed_exchange import (
    UNKNOWN_TYPE_EXPLANATION,
    DelayedExchangeDetector,
    requests_delay,
)
from proxy.broker.errors import BrokerError, MissingEntityError, PauseCause, PublishError
from proxy.common.waiting import wait_for_event
from proxy.config.edge import GuardSettings
from proxy.config.routes import RouteSettings
from proxy.config.settings import SourceSettings
from proxy.config.topic_patterns import compile_topic_pattern
from proxy.dlq.correction import BodyCorrector
from proxy.dlq.models import DeadLetter
from proxy.dlq.operation import BulkOperation
from proxy.dlq.patch import IDENTITY_CHANGE_MESSAGE, Patch, PatchError
from proxy.dlq.queue_scan import RemoveCallback
from proxy.dlq.reader import DeadLetterReader
from proxy.dlq.summaries import format_timestamp
from proxy.schemas.result import UNKNOWN_TYPE_LABEL, DeadLetterReason

MAX_SAMPLES = 10
_MAX_BATCH_SECONDS = 20
"""The maximum duration of a rate-limited batch, far below any consumer timeout."""
_MAX_CATCH_UP_SECONDS = 0.05
"""How much of the time spent waiting for confirms the rate limiter recovers. It bounds bursts."""

type _PendingReplay = tuple[DeadLetter, OutgoingMessage]


class _NotReplayableError(Exception):
    """A dead letter must be skipped. The text is the skip reason."""


def get_replay_exchange(source: SourceSettings) -> str:
    """Return the target exchange, which comes from the settings and never from a message."""
    if isinstance(source, RouteSettings):
        return topology_spec.get_output_exchange_name(source)
    if isinstance(source, GuardSettings) and source.exchange is not None:
        return source.exchange
    return topology_spec.get_ingress_exchange_name(source.queue or "")


def _is_covered_by_guard(guard: GuardSettings, message: Message) -> bool:
    """Return whether `guard` matches the exchange and every routing key of `message`."""
    try:
        is_covered = all(map(compile_topic_pattern(guard.routing_key), get_routing_keys(message)))
    except ProtocolError:
        return False
    return is_covered and message.exchange == get_replay_exchange(guard).encode()


def _is_internal_header(name: bytes) -> bool:
    return name in REDELIVERY_HEADERS or (
        name.startswith(GATE_HEADER_PREFIX) and name != dead_letter_format.USER_ID_HEADER
    )


class ReplayOperation:
    """A single-use replay. A dead letter is removed only after the broker confirms its copy."""

    def __init__(self, reader: DeadLetterReader, operation: BulkOperation) -> None:
        self._reader, self._operation = reader, operation
        self._options = operation.request.replay_options
        self._rate = None if operation.is_dry_run else self._options.rate
        self._target_errors: dict[str, str | None] = {}
        """For each source name that was checked, why its target is unusable, or None."""
        self._target_detectors: dict[bytes, DelayedExchangeDetector] = {}
        self._next_publish_time = 0.0
        patch = self._options.patch
        self._corrector = BodyCorrector(reader, patch) if patch else None
        if self._rate:
            reader.control.max_batch_size = max(1, int(self._rate * _MAX_BATCH_SECONDS))

    async def replay_dead_letters(self) -> None:
        """Replay the selected dead letters, or only count them in a dry run.

        Raises BrokerError, ExportError, or PatchError for a malformed transform.
        """
        async with self._corrector or contextlib.nullcontext():
            await self._connect_and_replay()

    async def _connect_and_replay(self) -> None:
        reader = self._reader
        self._connection = await reader.connection_factory.open_connection("dlq replay")
        self._publisher = BatchPublisher.for_connection(
            self._connection, on_alarm=reader.control.report_alarm
        )
        try:
            error = await self._publisher.check_publish(b"", b"")
            if error and error.cause is PauseCause.ALARM:
                raise error
            if self._options.export_file:
                await reader.read_export(self._options.export_file, self._replay_batch)
            else:
                await reader.read_queues(
                    self._replay_batch, removes_messages=not self._operation.is_dry_run
                )
        finally:
            await self._connection.close()

    async def _replay_batch(
        self, dead_letters: AsyncIterator[DeadLetter], remove_messages: RemoveCallback
    ) -> None:
        pending: list[_PendingReplay] = []
        async for dead_letter in dead_letters:
            try:
                outgoing = await self._build_outgoing_message(dead_letter)
            except (_NotReplayableError, PatchError) as error:
                self._operation.record_skipped(dead_letter, str(error))
                continue
            if not self._operation.claim_confirmation(dead_letter):
                continue
            if self._rate:
                if self._next_publish_time > time.monotonic():
                    await self._publish_pending(pending, remove_messages)
                    pending = []
                    if not await self._wait_for_rate_limit():
                        break
                catch_up = _MAX_CATCH_UP_SECONDS if self._next_publish_time else 0
                earliest_time = max(self._next_publish_time, time.monotonic() - catch_up)
                self._next_publish_time = earliest_time + 1 / self._rate
            if self._operation.is_dry_run:
                await self._record_sample(dead_letter, outgoing.body)
            pending.append((dead_letter, outgoing))
            self._reader.count_toward_limit()
        await self._publish_pending(pending, remove_messages)

    async def _record_sample(self, dead_letter: DeadLetter, corrected_body: bytes) -> None:
        samples = self._operation.result.samples
        if self._corrector and len(samples) < MAX_SAMPLES and dead_letter.group_id not in samples:
            reveal = self._operation.request.dead_letter_filter.reveal
            sample = await self._corrector.build_sample(dead_letter, corrected_body, reveal=reveal)
            samples[dead_letter.group_id], dead_letter.changes = sample, sample["changes"]

    async def _wait_for_rate_limit(self) -> bool:
        """Wait until the next publish is allowed. Return False if a stop was requested."""
        delay = max(self._next_publish_time - time.monotonic(), 0.001)
        return not await wait_for_event(self._reader.control.stop_requested, delay)

    async def _publish_pending(
        self, pending: list[_PendingReplay], remove_messages: RemoveCallback
    ) -> None:
        operation = self._operation
        if operation.is_dry_run:
            operation.record_completed([dead_letter for dead_letter, _ in pending])
            return
        # Raises if the consuming channel is lost, when a published message could not be removed.
        remove_messages([])
        failures = await self._publisher.publish_batch(outgoing for _, outgoing in pending)
        errors = {
            outgoing.delivery_tag: reason
            for outgoing, error in failures
            if (reason := self._explain_failure(outgoing, error))
        }
        confirmed = [
            dead_letter for dead_letter, outgoing in pending if outgoing.delivery_tag not in errors
        ]
        try:
            remove_messages([dead_letter.stored.delivery_tag for dead_letter in confirmed])
        finally:
            operation.record_completed(confirmed)
        for dead_letter, outgoing in pending:
            if outgoing.delivery_tag in errors:
                operation.record_skipped(dead_letter, errors[outgoing.delivery_tag])
        if self._connection.close_error:
            raise self._connection.close_error

    def _explain_failure(self, outgoing: OutgoingMessage, error: BrokerError) -> str | None:
        """Return the skip reason, or None if a delayed-message exchange has stored `outgoing`."""
        is_returned = isinstance(error, PublishError) and error.failure is PublishFailure.RETURNED
        if not (is_returned and requests_delay(outgoing.properties)):
            return str(error)
        is_delayed = self._target_detectors[outgoing.exchange].is_delayed
        if is_delayed is None:
            return UNKNOWN_TYPE_EXPLANATION
        return None if is_delayed else str(error)

    async def _detect_target_type(self, source: SourceSettings, exchange: bytes) -> None:
        if exchange not in self._target_detectors:
            self._target_detectors[exchange] = DelayedExchangeDetector(
                self._reader.topology, exchange.decode(), source
            )
        await self._target_detectors[exchange].detect_type()

    async def _build_outgoing_message(self, dead_letter: DeadLetter) -> OutgoingMessage:
        """Return the message to publish. Raises _NotReplayableError or PatchError."""
        source = self._check_eligibility(dead_letter)
        message = await self._patch_and_validate(dead_letter, source)
        if (
            isinstance(source, GuardSettings)
            and source.queue is None
            and not _is_covered_by_guard(source, message)
        ):
            raise _NotReplayableError(
                f"the exchange, routing key or CC header does not match guard {source.name!r}"
            )
        exchange = get_replay_exchange(source).encode()
        if source.name not in self._target_errors:
            self._target_errors[source.name] = await self._check_target(
                source, exchange, message.routing_key
            )
        if target_error := self._target_errors[source.name]:
            raise _NotReplayableError(target_error)
        if "user_id" in dead_letter.properties or b"x-gate-packed" in dead_letter.stored.properties:
            message = await self._publisher.user_id_policy.apply_policy(
                message, exchange, message.routing_key
            )
        if requests_delay(message.properties) and not self._operation.is_dry_run:
            await self._detect_target_type(source, exchange)
        properties = self._encode_replay_properties(message, dead_letter.reason)
        return OutgoingMessage(
            exchange, message.routing_key, properties, message.body, dead_letter.stored.delivery_tag
        )

    def _check_eligibility(self, dead_letter: DeadLetter) -> SourceSettings:
        """Return the source of `dead_letter`, or raise if its metadata rules out a replay."""
        if dead_letter.has_malformed_headers:
            raise _NotReplayableError("the headers are malformed")
        if dead_letter.is_reply:
            raise _NotReplayableError("the message is an RPC reply that an error reply replaced")
        if dead_letter.source is None:
            name = dead_letter.declared_source
            problem = f"{name!r} is not in the settings" if name else "is unknown"
            raise _NotReplayableError(
                f"the source {problem}; --route R --adopt assigns the message to route R"
            )
        if dead_letter.reason == DeadLetterReason.EXPIRED and not self._options.include_expired:
            raise _NotReplayableError("the message expired; --include-expired replays it")
        if "replied" in dead_letter.gate_headers and not self._options.include_replied:
            raise _NotReplayableError(
                "the caller received an error reply; --include-replied replays the request"
            )
        return dead_letter.source

    async def _patch_and_validate(self, dead_letter: DeadLetter, source: SourceSettings) -> Message:
        """Return the original message with the patch applied, or raise if it is not valid."""
        inspector, corrector = self._reader.inspector, self._corrector
        message, result = dead_letter.message, dead_letter.validation_result
        validator = inspector.get_validator(source)
        if validator is None:
            if corrector:
                raise _NotReplayableError(
                    f"nothing is correctable in {source.name!r}, because its queue has no guard"
                )
            return message
        if corrector and result:
            if result.is_accepted and not self._operation.request.dead_letter_filter.message_ids:
                option = "--patch" if isinstance(self._options.patch, Patch) else "--transform"
                raise _NotReplayableError(
                    f"already valid; omit {option}, or select the message with --message-id"
                )
            original_type = result.declared_type or result.type
            message = await corrector.correct_message(dead_letter)
            result = await inspector.validate_message(validator, message)
            patched_type = (result.declared_type or result.type) if result else original_type
            if original_type not in (UNKNOWN_TYPE_LABEL, patched_type):
                raise _NotReplayableError(IDENTITY_CHANGE_MESSAGE)
        if result is None:
            raise _NotReplayableError("the schema is unavailable")
        if not result.is_accepted:
            raise _NotReplayableError(f"still invalid: {result.error}")
        return message

    async def _check_target(
        self, source: SourceSettings, exchange: bytes, routing_key: bytes
    ) -> str | None:
        """Return why the target of `source` is missing or forbidden, or None if it is usable.

        A missing target exchange is not declared, because it would have no bindings.
        """
        topology = self._reader.topology
        queue = topology_spec.get_target_queue_name(source)
        # A retry's `declare` covers its service queue, not the gate's ingress exchange.
        declare = self._reader.settings.broker.declare and (
            not isinstance(source, RouteSettings) or source.declare
        )
        try:
            if queue:
                await topology.ensure_entities([topology_spec.Queue(queue, {})], declare=False)
                if declare and self._operation.is_dry_run:
                    return None
                await topology.ensure_entities(
                    topology_spec.build_ingress_topology(queue), declare=declare
                )
            if publish_error := await self._publisher.check_publish(exchange, routing_key):
                raise publish_error
        except MissingEntityError as error:
            return error.description
        except BrokerError as error:
            if error.cause not in (PauseCause.MISSING, PauseCause.FORBIDDEN):
                raise
            return str(error)
        return None

    def _encode_replay_properties(self, message: Message, reason: str) -> bytes:
        """Replace the internal headers of `message` with the `x-gate-replay-*` headers.

        Those are omitted if they do not fit in the frame. The audit log has the same values.
        """
        properties = Properties(message.properties).drop_headers(_is_internal_header)
        original_properties = properties.encode()
        replay_headers = {
            "by": self._operation.operator,
            "at": format_timestamp(time.time()),
            "reason": reason[:64],
            **self._operation.provenance,
        }
        for name, value in replay_headers.items():
            header = b"x-gate-replay-" + name.encode()
            properties.add_header(header, str(value).encode(errors="replace"))
        frame_max = self._connection.frame_max
        for encoded in (properties.encode(), original_properties):
            if fits_in_frame(encoded, frame_max):
                return encoded
        raise _NotReplayableError(f"the headers exceed frame_max ({frame_max} bytes)")
