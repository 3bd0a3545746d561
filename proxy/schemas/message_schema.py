"""Validates a message's headers together with its payload, for AsyncAPI `headers` schemas."""

import hashlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from proxy.schemas.base import CompiledSchema, InlineLimits, SchemaDefinition, ValidationStep
from proxy.schemas.result import DeadLetterReason, ValidationResult

MESSAGE_LANGUAGE = "message"
_SEPARATOR = b"\0"
"""JSON text cannot contain it."""


def join_message(headers_json: bytes, payload: bytes) -> bytes:
    """Return the input of a `MessageSchema`."""
    return headers_json + _SEPARATOR + payload


class MessageSchema:
    """A `CompiledSchema` for the result of `join_message`.

    As one input, the headers are within the same CPU budget and worker limits as the payload.
    """

    inline_limits = InlineLimits()

    def __init__(
        self,
        payload_schema: CompiledSchema,
        compile_schema: Callable[[SchemaDefinition], CompiledSchema],
    ) -> None:
        """Without `payload_schema.definition.headers`, any headers are valid."""
        definition = payload_schema.definition
        self._payload_schema = payload_schema
        self._header_schema = compile_schema(definition.headers) if definition.headers else None
        bundle = msgspec.msgpack.encode(definition)
        self.definition = replace(definition, bundle=bundle, language=MESSAGE_LANGUAGE)
        self.digest = hashlib.sha256(bundle).digest()
        self.valid_result = payload_schema.valid_result
        self.is_valid: Callable[[bytes], bool] = self._is_valid

    @classmethod
    def from_definition(
        cls,
        definition: SchemaDefinition,
        compile_schema: Callable[[SchemaDefinition], CompiledSchema],
    ) -> MessageSchema:
        """Rebuild the schema whose `definition` was sent to a worker process."""
        payload_definition = msgspec.msgpack.decode(definition.bundle, type=SchemaDefinition)
        return cls(compile_schema(payload_definition), compile_schema)

    def has_slow_value(self, message: bytes, /) -> bool:
        """Return whether the headers or the payload have a value that is slow to validate."""
        return any(schema.has_slow_value(part) for schema, part in self._split_message(message))

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of `step`, which is infinite if none is known."""
        return sum(
            schema.estimate_seconds(part_step, part)
            for schema, part in self._split_message(payload)
            for part_step in {ValidationStep.IS_VALID, step}
        )

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for the message's type."""
        return self._payload_schema.create_invalid_result(reason, rule, pointer)

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error in the headers, or else the first error in the payload."""
        headers, _, body = payload.partition(_SEPARATOR)
        if self._header_schema and not self._header_schema.is_valid(headers):
            rule = f"headers: {self._header_schema.explain_violation(headers).error}"
            return self.create_invalid_result(DeadLetterReason.SCHEMA_VIOLATION, rule)
        return self._payload_schema.explain_violation(body)

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert an exception from `is_valid` to a result that contains no payload data."""
        return self._payload_schema.explain_parse_error(error)

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return up to `limit` (pointer, rule) pairs. A header error has the root pointer."""
        headers, _, body = payload.partition(_SEPARATOR)
        schema = self._header_schema
        errors = [
            ("", f"headers: {pointer}: {rule}" if pointer else f"headers: {rule}")
            for pointer, rule in (schema.list_errors(headers, limit, reveal) if schema else ())
        ]
        return [*errors, *self._payload_schema.list_errors(body, limit, reveal)][:limit]

    def _is_valid(self, message: bytes) -> bool:
        return all(schema.is_valid(part) for schema, part in self._split_message(message))

    def _split_message(self, message: bytes) -> list[tuple[CompiledSchema, bytes]]:
        headers, _, payload = message.partition(_SEPARATOR)
        parts = [(self._payload_schema, payload)]
        return [*parts, (self._header_schema, headers)] if self._header_schema else parts
