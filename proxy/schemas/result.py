"""Validation results. A failed validation is returned as a value, never raised."""

import re
from enum import StrEnum

import msgspec
from msgspec.structs import force_setattr

UNKNOWN_TYPE_LABEL = "(unknown)"
"""The metric label shared by all message types that are not in the registry."""

MAX_ERROR_BYTES = 1024

PARSER_POSITION = re.compile(r"line \d+ column \d+|byte \d+\b")
"""A position as jsonschema-rs and msgspec report it. Errors quote it verbatim."""
_ARRAY_INDEX = re.compile(r"(?<=/)\d+(?=[/:])")
_NUMBER = re.compile(r"\d+")


class ValidationStatus(StrEnum):
    """The outcome of validating one message."""

    VALID = "valid"
    UNVALIDATED = "unvalidated"
    """The message has no schema, and the settings accept it without one."""
    INVALID = "invalid"
    VERSION_NOT_FOUND = "version_not_found"
    """The type is registered but the version is not, so a retry may succeed."""
    PENDING = "pending"
    """A schema fetch or a worker process is required: use `ValidationService`."""


class DeadLetterReason(StrEnum):
    """The values of the `x-gate-reason` header and the `reason` metric label."""

    SCHEMA_VIOLATION = "schema_violation"
    MALFORMED_BODY = "malformed_body"
    MISSING_TYPE = "missing_type"
    UNKNOWN_TYPE = "unknown_type"
    TOO_LARGE = "too_large"
    REGISTRY_UNAVAILABLE = "registry_unavailable"
    UNROUTABLE = "unroutable"
    RETRIES_EXHAUSTED = "retries_exhausted"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    EXPIRED = "expired"
    MAXLEN = "maxlen"
    DELIVERY_LIMIT = "delivery_limit"


_ACCEPTED_STATUSES = frozenset({ValidationStatus.VALID, ValidationStatus.UNVALIDATED})


class ValidationResult(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Contains no payload values. Valid messages share one instance per type and version."""

    status: ValidationStatus
    type: str = UNKNOWN_TYPE_LABEL
    """The registered type name, or UNKNOWN_TYPE_LABEL. Safe as a metric label."""
    version: str = ""
    """The version that accepted the message, if the type has versions. Safe as a metric label."""
    reason: DeadLetterReason | None = None
    """Set when `status` is INVALID or VERSION_NOT_FOUND."""
    pointer: str = ""
    """The JSON pointer to the invalid value in the payload."""
    rule: str = ""
    """The violated keyword and its constraint, or a description of another error."""
    declared_type: str = ""
    """The sender's type name, truncated, if that type is not registered."""
    is_accepted: bool = False
    """Derived from `status`. A field, because a property would add a call for every message."""

    def __post_init__(self) -> None:
        force_setattr(self, "is_accepted", self.status in _ACCEPTED_STATUSES)

    @property
    def error(self) -> str:
        """The value of the `x-gate-error` header."""
        text = f"{self.pointer}: {self.rule}" if self.pointer else self.rule
        return text.encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")


PENDING_RESULT = ValidationResult(ValidationStatus.PENDING, rule="the schema is not available")
UNVALIDATED_RESULT = ValidationResult(ValidationStatus.UNVALIDATED)
CONTROL_RESULT = ValidationResult(ValidationStatus.UNVALIDATED)
"""The result for a framework's own message, which may also answer any RPC request."""


def mask_error_positions(error: str) -> str:
    """Replace array indexes and parser positions in `error` with `*`, for use as a grouping key."""
    masked = PARSER_POSITION.sub(lambda position: _NUMBER.sub("*", position[0]), error)
    return _ARRAY_INDEX.sub("*", masked)
