"""The interfaces that every schema language implements."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from proxy.schemas.result import DeadLetterReason, ValidationResult
lazy from proxy.schemas.source_map import SourceLocation

JSON_SCHEMA_LANGUAGE = "json_schema"
AVRO_LANGUAGE = "avro"
PROTOBUF_LANGUAGE = "protobuf"
BINARY_LANGUAGES = frozenset({AVRO_LANGUAGE, PROTOBUF_LANGUAGE})
MAX_INLINE_PAYLOAD_BYTES = 1 << 20
"""The largest payload that is validated on the event loop, whatever its schema."""
TOO_COMPLEX_MESSAGE = "violates the schema; the payload is too complex to locate the error"


class SchemaError(Exception):
    """A schema cannot be loaded or compiled. The message has the form `file[:line]: cause`."""


class UnsupportedSchemaTypeError(SchemaError):
    """A schema is in a language that this installation cannot validate."""


class MissingExtraError(UnsupportedSchemaTypeError):
    """The extra for a schema's language is not installed."""


class PayloadEncodeError(ValueError):
    """`encode_payload` refuses a document. The message contains no payload data."""


class PayloadForm(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a route and a message present a payload to a Protobuf or Avro schema."""

    is_json: bool = False
    """Whether the payload is in the language's JSON encoding, as UTF-8 with an optional BOM."""
    follows_schema_id: bool = False
    """Whether a Confluent prefix was removed. A Protobuf payload then starts with indexes."""
    rejects_unknown_fields: bool = False
    has_several_versions: bool = False
    """Whether other Avro versions apply too, so that only a fingerprint identifies the writer's."""


class SchemaDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """The serializable input for compiling one schema version, in this process or a worker.

    The registry digest in the metrics is a hash of the serialized fields, including their names.
    """

    type: str
    version: str
    engine: str
    bundle: bytes
    """The schema and everything that it references, in a format that the language defines."""
    language: str = JSON_SCHEMA_LANGUAGE
    headers: SchemaDefinition | None = None
    """The JSON Schema of the AMQP header table, from an AsyncAPI message."""
    routing_keys: tuple[str, ...] = ()
    """The patterns of the AsyncAPI channels that carry this type."""
    root_name: str = ""
    """The Protobuf message type in `bundle`. If empty, message indexes or `type` select it."""
    form: PayloadForm = PayloadForm()
    """Has its default in a catalog. See `apply_payload_form`."""

    @property
    def is_binary(self) -> bool:
        """Whether payloads are not JSON, in which case the compiled schema is a `BinarySchema`."""
        return self.language in BINARY_LANGUAGES and not self.form.is_json


class ValidationStep(Enum):
    """An operation of `CompiledSchema` that cannot be interrupted."""

    IS_VALID = auto()
    EXPLAIN_VIOLATION = auto()
    LIST_ERRORS = auto()


class InlineLimits(NamedTuple):
    """The payload sizes up to which a step takes at most MAX_STEP_SECONDS, or -1 if unknown.

    A short number has no exponent and at most 16 characters.
    """

    any_payload: int = -1
    """For `is_valid`, unless `has_slow_value` is true."""
    short_numbers: int = -1
    """For `is_valid` on JSON with only short numbers. If known, every larger payload is slower."""
    explanation: int = -1
    """For `is_valid` and `explain_violation` together, on JSON with only short numbers."""


class CompiledSchema(Protocol):
    """One version of one message type, ready to validate payloads."""

    definition: SchemaDefinition
    digest: bytes
    """The SHA-256 hash of `definition`."""
    valid_result: ValidationResult
    """The result that all valid payloads share."""
    is_valid: Callable[[bytes], bool]
    """Raises ValueError for a payload that cannot be parsed. It is an attribute so that the
    per-message path calls the engine directly."""

    @property
    def inline_limits(self) -> InlineLimits:
        """The sizes up to which validation needs no call of `estimate_seconds`."""

    def has_slow_value(self, payload: bytes, /) -> bool:
        """Return whether `payload` has a value that is slow to validate, whatever its size."""

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of `step`, which is infinite if none is known."""

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for this schema's message type."""

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error in a payload for which `is_valid` returned False."""

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert an exception from `is_valid` to a result that contains no payload data."""

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return up to `limit` (pointer, rule) pairs. `reveal` includes sender-defined keys."""


class BinarySchema(CompiledSchema, Protocol):
    """A schema whose payloads cannot be read without it.

    `is_valid` returns False for a payload that it cannot parse, because another version may parse
    it. `explain_violation` then returns `malformed_body` or `too_large`.
    """

    def decode_payload(self, payload: bytes) -> Any:
        """Return `payload` as a JSON document, for display and patches. Raises ValueError."""

    def encode_payload(self, document: Any, original_payload: bytes) -> bytes:
        """Encode `document`, a modified result of `decode_payload(original_payload)`.

        Raises ValueError if it does not fit the schema, or if other data would be lost.
        """


Direction = Literal["backward", "forward"]
"""`backward` validates old messages against the new schema, and `forward` does the reverse."""


class CompatibilityFinding(NamedTuple):
    """A proven (`breaking`) or possible (`undecided`) incompatibility between two schemas.

    A `warning` is a compatible change that is probably unintended.
    """

    severity: Literal["breaking", "undecided", "warning"]
    direction: Direction
    problem: str
    pointer: str = ""
    """A JSON pointer into the payload."""
    schema_pointer: str | None = None
    """The location of the violated keyword in the schema that rejects the payload."""
    example: str | None = None
    """The JSON text of a payload that demonstrates the incompatibility."""
    property_name: str | None = None
    """The offending property, if the keyword at `schema_pointer` applies to several."""
    location: SourceLocation | None = None
    """The file and line in the new schema. By default they are derived from `schema_pointer`."""


class SchemaLanguage(Protocol):
    """The operations on the definitions of one schema language."""

    file_suffixes: tuple[str, ...]
    """The lower-case suffixes of this language's schema files."""

    def compile_schema(self, definition: SchemaDefinition) -> CompiledSchema:
        """Compile `definition`. Raises SchemaError."""

    def compare_schemas(
        self,
        old: SchemaDefinition,
        new: SchemaDefinition,
        directions: Sequence[Direction],
        time_limit: float,
    ) -> list[CompatibilityFinding]:
        """Return the findings in `directions`. An empty list is a proof of compatibility.

        `time_limit` is the CPU time in seconds for each direction.
        """

    def generate_example(self, definition: SchemaDefinition, time_limit: float) -> str | None:
        """Return a valid payload as JSON text, or None if none is found within `time_limit`."""

    def list_warnings(self, definition: SchemaDefinition) -> list[str]:
        """Return a `location: cause` warning for each part of `definition` that is ignored."""

    def find_sensitive_pointers(
        self, definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
    ) -> list[str]:
        """Return pointers to the values in `document` that any definition declares sensitive.

        `document` is the decoded body, and `payload_pointer` locates the payload in it.
        """


def validate_against_versions(
    schemas: Sequence[CompiledSchema],
    payload: bytes,
    before_step: Callable[[CompiledSchema, ValidationStep], None] | None = None,
    start_index: int = 0,
) -> ValidationResult:
    """Return the result of the first schema that accepts `payload`, or the error of `schemas[0]`.

    `before_step` is called before each step, and may raise to prevent it. Schemas before
    `start_index` are known to reject the payload.
    """
    try:
        for schema in schemas[start_index:]:
            if before_step:
                before_step(schema, ValidationStep.IS_VALID)
            if schema.is_valid(payload):
                return schema.valid_result
        if before_step:
            before_step(schemas[0], ValidationStep.EXPLAIN_VIOLATION)
        return schemas[0].explain_violation(payload)
    except (ValueError, RecursionError) as error:
        return schemas[0].explain_parse_error(error)
