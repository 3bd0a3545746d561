"""The dead-letter use cases, independent of any user interface."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from proxy.broker.connection import ConnectionFactory
from proxy.config.settings import Settings
from proxy.dlq.discard import discard_dead_letters
from proxy.dlq.export import encode_export_line
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.inspector import DeadLetterInspector
from proxy.dlq.masking import DeadLetterMasker, MessageContent
from proxy.dlq.models import DeadLetter
from proxy.dlq.operation import BulkOperation, OperationKind, OperationRequest, OperationResult
from proxy.dlq.queue_scan import IncompleteScanError, ScanControl
from proxy.dlq.reader import DeadLetterReader, StoredMessages
from proxy.dlq.replay import ReplayOperation
from proxy.dlq.summaries import GroupedCounts, SummaryCallback, build_details, build_summary
from proxy.validation_service.service import ValidationService


@dataclass
class Snapshot:
    """The grouped counts of the dead letters that one scan selected."""

    groups: GroupedCounts = field(default_factory=GroupedCounts)
    excluded_count: int = 0
    """The number of dead letters that did not match the filter, set when the scan ends."""


class DeadLetterService:
    """Lists, shows, exports, replays and discards dead letters.

    The service keeps no state between calls, and each call needs its own ScanControl. Messages
    are streamed to callbacks, so memory does not grow with the size of their bodies. A caller that
    passes its own `snapshot` or `result` can read it during the call and after a failure.

    Every method raises BrokerError if the broker fails. If a schema is unavailable, the method
    processes the remaining messages and then raises RegistryError. Likewise, it raises
    IncompleteScanError if a scan left messages unread. A malformed transform raises PatchError.
    """

    def __init__(self, settings: Settings, validation_service: ValidationService) -> None:
        self._settings, self._validation_service = settings, validation_service
        self._connection_factory = ConnectionFactory(settings.broker)

    async def create_snapshot(
        self,
        dead_letter_filter: DeadLetterFilter,
        control: ScanControl,
        *,
        snapshot: Snapshot | None = None,
        on_summary: SummaryCallback | None = None,
    ) -> Snapshot:
        """Count the matching dead letters by group, and pass each summary to `on_summary`."""
        snapshot = snapshot or Snapshot()

        async def add_dead_letter(dead_letter: DeadLetter) -> None:
            snapshot.groups.add_dead_letter(dead_letter)
            if on_summary:
                on_summary(build_summary(dead_letter, dead_letter_filter.reference_time))

        async with self.open_reader(dead_letter_filter, control) as reader:
            await reader.scan_dead_letters(add_dead_letter)
            snapshot.excluded_count = reader.excluded_count
        return snapshot

    async def get_details(
        self,
        dead_letter_filter: DeadLetterFilter,
        control: ScanControl,
        on_details: SummaryCallback,
        *,
        reveal: bool = False,
    ) -> None:
        """Pass the errors, history, headers and body of each match to `on_details`.

        Sensitive values are masked unless `reveal` is true.
        """

        async def report_details(dead_letter: DeadLetter) -> None:
            now = dead_letter_filter.reference_time
            on_details(await describe_dead_letter(reader, dead_letter, now, reveal=reveal))

        async with self.open_reader(dead_letter_filter, control) as reader:
            await reader.scan_dead_letters(report_details)

    async def export(
        self,
        dead_letter_filter: DeadLetterFilter,
        control: ScanControl,
        write_line: Callable[[bytes], None],
    ) -> None:
        """Pass each match to `write_line` as an unmasked line of the export format."""

        async def export_dead_letter(dead_letter: DeadLetter) -> None:
            summary = build_summary(dead_letter, dead_letter_filter.reference_time)
            write_line(encode_export_line(dead_letter, summary))

        async with self.open_reader(dead_letter_filter, control) as reader:
            await reader.scan_dead_letters(export_dead_letter)

    async def preview_operation(
        self,
        request: OperationRequest,
        control: ScanControl,
        *,
        result: OperationResult | None = None,
        on_outcome: SummaryCallback | None = None,
        stored_messages: StoredMessages | None = None,
    ) -> OperationResult:
        """Count what `request` would replay, discard or skip, without doing it.

        `stored_messages` is read instead of the queues.
        """
        operation = BulkOperation(
            request,
            result or OperationResult(),
            self._settings.broker.user,
            is_dry_run=True,
            on_outcome=on_outcome,
        )
        await self._run_operation(operation, control, stored_messages)
        return operation.result

    async def execute_operation(
        self,
        request: OperationRequest,
        control: ScanControl,
        *,
        preview: OperationResult | None = None,
        result: OperationResult | None = None,
        on_outcome: SummaryCallback | None = None,
    ) -> OperationResult:
        """Replay or discard the matching dead letters, and write the audit log.

        With `preview`, only the messages that the preview counted are affected.
        """
        operation = BulkOperation(
            request,
            result or OperationResult(),
            self._settings.broker.user,
            is_dry_run=False,
            confirmed_fingerprints=preview.fingerprints if preview else None,
            on_outcome=on_outcome,
        )
        try:
            await self._run_operation(operation, control)
        finally:
            with contextlib.suppress(OSError):
                operation.log_summary()
        return operation.result

    @contextlib.asynccontextmanager
    async def open_reader(
        self,
        dead_letter_filter: DeadLetterFilter,
        control: ScanControl,
        stored_messages: StoredMessages | None = None,
    ) -> AsyncIterator[DeadLetterReader]:
        """Provide a reader for one request. Raises RegistryError or IncompleteScanError on exit."""
        inspector = DeadLetterInspector(self._settings, self._validation_service)
        masker = DeadLetterMasker(self._settings, self._validation_service, inspector)
        reader = DeadLetterReader(
            self._settings,
            self._connection_factory,
            inspector,
            masker,
            dead_letter_filter,
            control,
            stored_messages,
        )
        try:
            yield reader
        finally:
            await reader.topology.close()
            await masker.aclose()
        if inspector.registry_error:
            raise inspector.registry_error
        if control.incomplete_scans:
            raise IncompleteScanError("; ".join(control.incomplete_scans))

    async def _run_operation(
        self,
        operation: BulkOperation,
        control: ScanControl,
        stored_messages: StoredMessages | None = None,
    ) -> None:
        dead_letter_filter = operation.request.dead_letter_filter
        if operation.request.kind is OperationKind.DISCARD:
            # Deletion is irreversible, so a reason that is only possible does not match.
            dead_letter_filter = replace(dead_letter_filter, require_exact_reason=True)
        async with self.open_reader(dead_letter_filter, control, stored_messages) as reader:
            if operation.request.kind is OperationKind.DISCARD:
                await discard_dead_letters(reader, operation)
            else:
                await ReplayOperation(reader, operation).replay_dead_letters()


async def describe_dead_letter(
    reader: DeadLetterReader, dead_letter: DeadLetter, now: float, *, reveal: bool
) -> dict[str, Any]:
    """Return the object that `dlq show --json` prints, masked unless `reveal` is true."""
    inspector = reader.inspector
    errors = await inspector.list_errors(dead_letter, reveal=reveal)
    details = build_details(dead_letter)
    if reveal:
        content = MessageContent(inspector.get_unmasked_body(dead_letter), details["headers"])
    else:
        content = await reader.masker.mask_content(dead_letter, details["headers"])
    return {
        **build_summary(dead_letter, now),
        "errors": [{"pointer": pointer, "rule": rule} for pointer, rule in errors],
        **details,
        "headers": content.headers,
        "body": content.body,
        "withheld": content.redaction_reason,
    }


@contextlib.asynccontextmanager
async def open_dead_letter_service(settings: Settings) -> AsyncIterator[DeadLetterService]:
    """Provide a service with its own ValidationService. Raises RegistryError."""
    async with ValidationService(settings) as validation_service:
        yield DeadLetterService(settings, validation_service)
