"""The `BinarySchema` implementation for Avro."""

import codecs
import hashlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from fastavro.schema import fingerprint, parse_schema, to_parsing_canonical_form

from proxy.schemas.avro.binary_reader import BinaryReader, compile_reader
from proxy.schemas.avro.bundle import load_root_type
from proxy.schemas.avro.json_form import encode_document
from proxy.schemas.avro.model import MAX_DEPTH, AvroSchemaError, build_standalone_schema, iter_types
from proxy.schemas.avro.primitives import AvroError, create_malformed_error
from proxy.schemas.base import InlineLimits, SchemaDefinition, ValidationStep
from proxy.schemas.cpu_budget import MAX_STEP_SECONDS
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus

_SINGLE_OBJECT_MARKER = b"\xc3\x01"
_SECONDS_PER_BYTE = 0.4e-6
"""An upper bound for a value of one byte."""
_SECONDS_PER_JSON_BYTE = 1e-6
"""What parsing and converting the JSON encoding adds to it."""
_SECONDS_PER_RECORD = 0.1e-6
"""What each level of records can add to it."""
_MAX_EMPTY_VALUES_SECONDS = 0.02
_MAX_LAZY_COMPILE_LENGTH = 3000
"""A schema with a longer canonical form can take over 5 ms to compile, so it compiles at load."""


class _Codec:
    """What all payload forms of one schema share."""

    def __init__(self, bundle: bytes) -> None:
        self.root = load_root_type(bundle)
        try:
            self._canonical_form = to_parsing_canonical_form(
                parse_schema(build_standalone_schema(self.root))
            )
        except Exception as error:  # fastavro raises several unrelated types.
            raise AvroSchemaError(self.root.position, f"not valid Avro: {error}") from None
        # One process uses few of the schemas in a large registry.
        if len(self._canonical_form) > _MAX_LAZY_COMPILE_LENGTH:
            _ = self.validate_binary, self.single_object_header
        record_count = sum(avro_type.kind == "record" for avro_type in iter_types(self.root))
        self.seconds_per_byte = (
            _SECONDS_PER_BYTE + min(record_count, MAX_DEPTH) * _SECONDS_PER_RECORD
        )

    @cached_property
    def single_object_header(self) -> bytes:
        digest = fingerprint(self._canonical_form, "CRC-64-AVRO")
        return _SINGLE_OBJECT_MARKER + bytes.fromhex(digest)

    @cached_property
    def validate_binary(self) -> BinaryReader:
        return compile_reader(self.root, builds_value=False)

    @cached_property
    def decode_binary(self) -> BinaryReader:
        return compile_reader(self.root, builds_value=True)


_get_codec: Callable[[bytes], _Codec] = lru_cache(1024)(_Codec)


class CompiledAvroSchema:
    """Validates the raw, single-object or JSON encoding, as `definition.form` selects."""

    def __init__(self, definition: SchemaDefinition) -> None:
        """Raises SchemaError."""
        self.definition = definition
        self.digest = hashlib.sha256(msgspec.msgpack.encode(definition)).digest()
        self.valid_result = ValidationResult(
            ValidationStatus.VALID, definition.type, definition.version
        )
        self.is_valid: Callable[[bytes], bool] = lambda payload: self._find_error(payload) is None
        self._codec = _get_codec(definition.bundle)
        self._seconds_per_byte = self._codec.seconds_per_byte
        if definition.form.is_json:
            self._seconds_per_byte += _SECONDS_PER_JSON_BYTE
        self.inline_limits = InlineLimits(
            int((MAX_STEP_SECONDS - _MAX_EMPTY_VALUES_SECONDS) / self._seconds_per_byte)
        )

    def has_slow_value(self, payload: bytes, /) -> bool:
        """Return False: the validation time is linear in the payload size."""
        return False

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of any step."""
        return _MAX_EMPTY_VALUES_SECONDS + len(payload) * self._seconds_per_byte

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for this schema's message type."""
        return ValidationResult(
            ValidationStatus.INVALID, self.definition.type, "", reason, pointer, rule
        )

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error in a payload for which `is_valid` returned False."""
        error = self._find_error(payload)
        assert error
        return self.create_invalid_result(error.reason, error.rule, error.pointer)

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert a JSON parser's exception to a result that contains no payload data."""
        return self.create_invalid_result(*classify_parse_error(error))

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return the first error. The bytes after it cannot be interpreted."""
        error = self._find_error(payload)
        return [(error.pointer, error.rule)] if error else []

    def decode_payload(self, payload: bytes) -> Any:
        """Return Avro's JSON form of `payload`. Raises ValueError."""
        return self._codec.decode_binary(payload, self._get_header_size(payload))

    def encode_payload(self, document: Any, original_payload: bytes) -> bytes:
        """Encode `document` with the header of `original_payload`. Raises ValueError."""
        header = original_payload[: self._get_header_size(original_payload)]
        return header + encode_document(self._codec.root, document)

    def _get_header_size(self, payload: bytes) -> int:
        if payload.startswith(header := self._codec.single_object_header):
            return len(header)
        if self.definition.form.has_several_versions:
            raise create_malformed_error(
                "the type has several versions, and the message names none of them by its version,"
                " schema id or single-object fingerprint"
            )
        return 0

    def _find_error(self, payload: bytes) -> AvroError | None:
        """Raises ValueError for a payload in the JSON encoding that is not JSON."""
        codec, header_size = self._codec, 0
        try:
            if self.definition.form.is_json:
                document = msgspec.json.decode(payload.removeprefix(codecs.BOM_UTF8))
                codec.validate_binary(encode_document(codec.root, document), 0)
            else:
                codec.validate_binary(payload, header_size := self._get_header_size(payload))
        except AvroError as error:
            if not header_size and payload.startswith(_SINGLE_OBJECT_MARKER):
                return create_malformed_error("the fingerprint is not that of an accepted version")
            return error
        return None
