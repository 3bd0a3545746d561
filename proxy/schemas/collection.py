"""Validates each element of a batch or collection separately, against any version of its type."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from proxy.common.json_extractor import BOM
from proxy.schemas.base import CompiledSchema, InlineLimits, SchemaDefinition, ValidationStep
from proxy.schemas.result import DeadLetterReason, ValidationResult

COLLECTION_LANGUAGE = "collection"

Container = Literal["array", "object"]

_SECONDS_PER_ELEMENT = 2e-6
_MAX_ESTIMATED_BYTES = 256 << 10
"""An estimate visits every element, so a larger collection goes to a worker without one."""
_decode_array = msgspec.json.Decoder(list[Raw]).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class CollectionSchema:
    """A `CompiledSchema` for a container in which every element is valid for one of `schemas`."""

    inline_limits = InlineLimits()

    def __init__(self, container: Container, schemas: Sequence[CompiledSchema]) -> None:
        """`schemas` is ordered newest first."""
        self._container, self._schemas = container, schemas
        newest = schemas[0]
        version = newest.definition.version if len(schemas) == 1 else ""
        bundle = msgspec.msgpack.encode((container, [schema.definition for schema in schemas]))
        self.definition = replace(
            newest.definition, version=version, bundle=bundle, language=COLLECTION_LANGUAGE
        )
        self.digest = hashlib.sha256(bundle).digest()
        self.valid_result = (
            newest.valid_result if len(schemas) == 1 else replace(newest.valid_result, version="")
        )
        self.is_valid: Callable[[bytes], bool] = self._is_valid

    @classmethod
    def from_definition(
        cls,
        definition: SchemaDefinition,
        compile_schema: Callable[[SchemaDefinition], CompiledSchema],
    ) -> CollectionSchema:
        """Rebuild the schema whose `definition` was sent to a worker process."""
        container, definitions = msgspec.msgpack.decode(
            definition.bundle, type=tuple[Container, list[SchemaDefinition]]
        )
        return cls(container, [compile_schema(element) for element in definitions])

    def has_slow_value(self, payload: bytes, /) -> bool:
        """Return whether `payload` has a value that is slow to validate, whatever its size."""
        return self._schemas[0].has_slow_value(payload)

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of `step`, which is infinite if none is known."""
        if len(payload) > _MAX_ESTIMATED_BYTES or payload.count(b",") > 10_000:
            return float("inf")
        return sum(
            _SECONDS_PER_ELEMENT + schema.estimate_seconds(element_step, bytes(element))
            for element in self._split_payload(payload) or ()
            for schema in self._schemas
            for element_step in {ValidationStep.IS_VALID, step}
        )

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for the elements' message type."""
        return self._schemas[0].create_invalid_result(reason, rule, pointer)

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error of the first invalid element."""
        if (elements := self._split_payload(payload)) is None:
            rule = f"type: must be an {self._container}"
            return self.create_invalid_result(DeadLetterReason.SCHEMA_VIOLATION, rule)
        prefix, element = next(iter(self._find_invalid_elements(elements)))
        result = self._schemas[0].explain_violation(element)
        return replace(result, pointer=prefix + result.pointer)

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert an exception from `is_valid` to a result that contains no payload data."""
        return self._schemas[0].explain_parse_error(error)

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return up to `limit` (pointer, rule) pairs from all invalid elements."""
        errors = (
            (prefix + pointer, rule)
            for prefix, element in self._find_invalid_elements(self._split_payload(payload) or ())
            for pointer, rule in self._schemas[0].list_errors(element, limit, reveal)
        )
        return list(islice(errors, limit))

    def _is_valid(self, payload: bytes) -> bool:
        elements = self._split_payload(payload)
        return elements is not None and not any(self._find_invalid_elements(elements))

    def _split_payload(self, payload: bytes) -> Iterable[Raw] | None:
        """Return None if `payload` is another kind of value. Raises ValueError for invalid JSON."""
        text = payload.removeprefix(BOM)
        try:
            return (
                _decode_array(text) if self._container == "array" else _decode_object(text).values()
            )
        except msgspec.ValidationError:
            msgspec.json.decode(text, type=Raw)
            return None
        except RecursionError as error:
            raise ValueError("recursion limit exceeded") from error

    def _find_invalid_elements(self, elements: Iterable[Raw]) -> Iterable[tuple[str, bytes]]:
        """Yield (pointer, element) pairs. A key is payload data, so its pointer is `/*`."""
        for index, element in enumerate(map(bytes, elements)):
            if not any(schema.is_valid(element) for schema in self._schemas):
                yield f"/{index}" if self._container == "array" else "/*", element
