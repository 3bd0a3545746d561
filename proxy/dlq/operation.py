"""The request, progress and audit log of a replay or a discard."""

import getpass
import os
import socket
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import IO, Any

from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.models import DeadLetter
from proxy.dlq.patch import Patch
from proxy.dlq.summaries import GroupedCounts, SummaryCallback, build_summary
from proxy.dlq.transform import Transform
from proxy.telemetry.logs import log

_MAX_OPERATOR_LENGTH = 200


def get_operator_name() -> str:
    """Return user@host for this process, the default operator name in the audit log."""
    try:
        user = getpass.getuser()
    except KeyError, OSError:
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


class OperationKind(Enum):
    """The values are audit-log event names and the `outcome` of the JSON output."""

    REPLAY = "replayed"
    DISCARD = "discarded"


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """The options that apply only to a replay."""

    patch: Patch | Transform | None = None
    rate: float | None = None
    """The maximum number of messages per second."""
    include_expired: bool = False
    include_replied: bool = False
    """Also replay requests whose callers received an error reply."""
    export_file: IO[bytes] | None = None
    """A seekable export file to read instead of the dead-letter queues."""


@dataclass(frozen=True, kw_only=True)
class OperationRequest:
    """What to replay or discard, and on whose behalf."""

    kind: OperationKind
    dead_letter_filter: DeadLetterFilter
    operator: str
    replay_options: ReplayOptions = field(default_factory=ReplayOptions)
    log_each_message: bool = True
    """If false, the audit log receives only the summary."""


@dataclass
class OperationResult:
    """The counts of an operation, updated while it runs."""

    completed: GroupedCounts = field(default_factory=GroupedCounts)
    skipped: GroupedCounts = field(default_factory=GroupedCounts)
    fingerprints: Counter[bytes] = field(default_factory=Counter)
    """For a preview, the fingerprints of the dead letters in `completed`."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a preview of a correction, by group id, the changes to the group's first dead letter."""


class BulkOperation:
    """One preview or execution of a request: updates its result and writes the audit log."""

    def __init__(
        self,
        request: OperationRequest,
        result: OperationResult,
        broker_user: str,
        *,
        is_dry_run: bool,
        confirmed_fingerprints: Counter[bytes] | None = None,
        on_outcome: SummaryCallback | None = None,
    ) -> None:
        self.request, self.result, self.is_dry_run = request, result, is_dry_run
        self.operator = request.operator[:_MAX_OPERATOR_LENGTH]
        self.provenance: dict[str, str] = {}
        """The patch and export file of a replay, for the audit log and the replay headers."""
        if patch := request.replay_options.patch:
            self.provenance["patch"] = patch.summary
        if export_file := request.replay_options.export_file:
            self.provenance["from"] = Path(export_file.name).name
        self._audit_fields = {"user": broker_user, **self.provenance}
        self._unclaimed_fingerprints = (
            None if confirmed_fingerprints is None else confirmed_fingerprints.copy()
        )
        self._on_outcome = on_outcome

    def claim_confirmation(self, dead_letter: DeadLetter) -> bool:
        """Return whether the confirmed preview, if any, covers `dead_letter`.

        Each previewed fingerprint covers one message, so a later duplicate is not covered.
        """
        if self._unclaimed_fingerprints is None:
            return True
        fingerprint = dead_letter.compute_fingerprint()
        self._unclaimed_fingerprints[fingerprint] -= 1
        return self._unclaimed_fingerprints[fingerprint] >= 0

    def record_skipped(self, dead_letter: DeadLetter, skip_reason: str) -> None:
        """Count a dead letter that remains in its queue."""
        self.result.skipped.add_dead_letter(dead_letter, skip_reason)
        self._report_outcome(dead_letter, skip_reason)

    def record_completed(self, dead_letters: list[DeadLetter]) -> None:
        """Count replayed or discarded dead letters, and log them unless this is a dry run."""
        kind = self.request.kind
        for dead_letter in dead_letters:
            # The original error no longer applies to a replayed message.
            error = "" if kind is OperationKind.REPLAY else None
            self.result.completed.add_dead_letter(dead_letter, error)
            self._report_outcome(dead_letter, None)
            if self.is_dry_run:
                self.result.fingerprints[dead_letter.compute_fingerprint()] += 1
            elif self.request.log_each_message:
                log.info(
                    kind.value,
                    by=self.operator,
                    queue=dead_letter.queue,
                    route=dead_letter.route,
                    reason=dead_letter.reason,
                    type=dead_letter.type,
                    message_id=dead_letter.properties.get("message_id"),
                    correlation_id=dead_letter.properties.get("correlation_id"),
                    **self._audit_fields,
                )

    def log_summary(self) -> None:
        """Write the totals and the filter to the audit log."""
        event, completed = self.request.kind.value, self.result.completed
        fields: dict[str, Any] = {
            "by": self.operator,
            event: completed.total_count,
            "staying": self.result.skipped.total_count,
            **self._audit_fields,
            "queues": sorted({group.queue for group in completed.get_sorted_groups()}),
            **self.request.dead_letter_filter.get_audit_fields(),
        }
        log.info(f"{event} in all", **fields)

    def _report_outcome(self, dead_letter: DeadLetter, skip_reason: str | None) -> None:
        if self._on_outcome:
            outcome: dict[str, Any] = {
                "outcome": "stays" if skip_reason else self.request.kind.value,
                "why": skip_reason,
                "preview": self.is_dry_run,
            }
            if dead_letter.changes is not None:
                outcome["changes"] = dead_letter.changes
            reference_time = self.request.dead_letter_filter.reference_time
            self._on_outcome(outcome | build_summary(dead_letter, reference_time))
