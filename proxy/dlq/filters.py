"""The conditions that select dead letters. No I/O."""

import time
from dataclasses import dataclass, field

from proxy.dlq.models import REJECTED_REASON, UNKNOWN_REASON, DeadLetter
from proxy.schemas.result import DeadLetterReason
from proxy.validation.attribution import UNKNOWN_PRODUCER_LABEL, mask_array_indexes

REASONS = (*(reason.value for reason in DeadLetterReason), REJECTED_REASON, UNKNOWN_REASON)
_VALIDATION_REASONS = frozenset(
    (
        DeadLetterReason.SCHEMA_VIOLATION,
        DeadLetterReason.MALFORMED_BODY,
        DeadLetterReason.MISSING_TYPE,
        DeadLetterReason.UNKNOWN_TYPE,
        DeadLetterReason.TOO_LARGE,
    )
)


@dataclass(frozen=True, kw_only=True)
class DeadLetterFilter:
    """A dead letter must match every condition that is set, with any value of that condition."""

    route: str | None = None
    adopt: bool = False
    """Assign dead letters with an unknown source to `route`."""
    reasons: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    message_ids: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    producers: frozenset[str] = frozenset()
    pointers: frozenset[str] = frozenset()
    """Failing fields. A pointer with `*` for each array index matches any indexes."""
    contains: str | None = None
    """Text in the body or the headers, in any letter case. DeadLetterReader checks it."""
    reveal: bool = False
    """Whether `contains` and the preview of a correction have access to masked values."""
    older_than: float | None = None
    newer_than: float | None = None
    limit: int | None = None
    require_exact_reason: bool = False
    """Exclude a rejected dead letter whose original reason can no longer be determined."""
    reference_time: float = field(default_factory=time.time)
    """The Unix time from which ages are measured."""

    @property
    def has_conditions(self) -> bool:
        """Whether a condition is set besides `route`, which only locates the dead-letter queue."""
        return bool(self.get_audit_fields().keys() - {"route", "adopt", "reveal"})

    def matches_metadata(self, dead_letter: DeadLetter) -> bool:
        """Check the conditions that need no validation: route, message id, producer and age."""
        if self.route and dead_letter.route != self.route:
            return False
        if self.message_ids and dead_letter.get_property("message_id") not in self.message_ids:
            return False
        producer = dead_letter.producer or UNKNOWN_PRODUCER_LABEL
        if self.producers and producer not in self.producers:
            return False
        if dead_letter.time is None:
            return not (self.older_than or self.newer_than)
        age = self.reference_time - dead_letter.time
        return not (
            (self.older_than and age < self.older_than)
            or (self.newer_than and age >= self.newer_than)
        )

    def matches_validation_result(self, dead_letter: DeadLetter) -> bool:
        """Check the conditions that depend on validation: type, group, pointer and reason.

        After a schema fix, a rejected message is valid and its reason is unknown. It then matches
        every validation reason, so that the fix does not hide it from the filter.
        """
        if self.types and dead_letter.type not in self.types:
            return False
        if self.groups and dead_letter.group_id not in self.groups:
            return False
        if self.pointers and (
            (pointer := dead_letter.pointer) is None
            or self.pointers.isdisjoint((pointer, mask_array_indexes(pointer)))
        ):
            return False
        if not self.reasons or dead_letter.reason in self.reasons:
            return True
        return (
            dead_letter.is_reason_lost
            and not self.require_exact_reason
            and bool(self.reasons & _VALIDATION_REASONS)
        )

    def get_audit_fields(self) -> dict[str, object]:
        """Return the conditions that are set, under their audit-log keys."""
        conditions = {
            "route": self.route,
            "adopt": self.adopt,
            "reasons": sorted(self.reasons),
            "types": sorted(self.types),
            "message_ids": sorted(self.message_ids),
            "groups": sorted(self.groups),
            "producers": sorted(self.producers),
            "pointers": sorted(self.pointers),
            "contains": bool(self.contains),  # The text is payload data.
            "reveal": self.reveal,
            "older_than": self.older_than,
            "newer_than": self.newer_than,
            "limit": self.limit,
        }
        return {key: value for key, value in conditions.items() if value}
