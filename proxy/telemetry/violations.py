"""Counts failed validations by producer and field, in a bounded number of series."""

import re
from functools import lru_cache

from proxy.schemas.result import DeadLetterReason, ValidationResult
from proxy.telemetry.metrics import Counter
from proxy.validation.attribution import (
    UNKNOWN_PRODUCER_LABEL,
    get_failing_field,
    mask_array_indexes,
)

VIOLATIONS = Counter(
    "violations_total",
    "Failed validations, by producer and failing field.",
    "route",
    "type",
    "producer",
    "pointer",
    "keyword",
)
MAX_VIOLATION_SERIES = 500
OVERFLOW_LABEL = "(other)"
_MAX_POINTER_LENGTH = 256
_KEYWORD = re.compile(r"[\w.]{1,64}(?=:)")


def get_keyword(result: ValidationResult) -> str:
    """Return the violated schema keyword, or the reason if no keyword applies."""
    return _get_field_labels(result.reason, result.pointer, result.rule)[1]


@lru_cache(1024)
def _get_field_labels(reason: DeadLetterReason | None, pointer: str, rule: str) -> tuple[str, str]:
    match = _KEYWORD.match(rule) if reason is DeadLetterReason.SCHEMA_VIOLATION else None
    field = mask_array_indexes(get_failing_field(pointer, rule))[:_MAX_POINTER_LENGTH]
    return field, match[0] if match else str(reason)


def count_violation(route: str, producer: str | None, result: ValidationResult) -> None:
    """Increment `violations_total`. Past MAX_VIOLATION_SERIES, only `route` and `type` vary."""
    pointer, keyword = _get_field_labels(result.reason, result.pointer, result.rule)
    labels = route, result.type, producer or UNKNOWN_PRODUCER_LABEL, pointer, keyword
    if (series := VIOLATIONS.series_by_labels.get(labels)) is None:
        if len(VIOLATIONS.series_by_labels) >= MAX_VIOLATION_SERIES:
            labels = route, result.type, OVERFLOW_LABEL, OVERFLOW_LABEL, OVERFLOW_LABEL
        series = VIOLATIONS.get_series(*labels)
    series.value += 1
