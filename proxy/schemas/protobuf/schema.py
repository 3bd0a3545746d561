"""Validates payloads against one Protobuf message type."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
lazy import protovalidate

from proxy.common.json_extractor import BOM
from proxy.schemas.base import (
    TOO_COMPLEX_MESSAGE,
    InlineLimits,
    PayloadEncodeError,
    SchemaDefinition,
    ValidationStep,
)
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.protobuf.cost import ValidationCost
from proxy.schemas.protobuf.descriptors import (
    get_map_value_field,
    get_pointer_token,
    iter_fields,
    list_reachable_messages,
    load_bundle,
)
from proxy.schemas.protobuf.rules import compile_rules, iter_violations, list_message_rules
from proxy.schemas.protobuf.wire import FieldError, WireScanner, split_message_indexes
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
lazy from proxy.schemas.protobuf import json_form
lazy from proxy.schemas.protobuf.patching import apply_changes

MAX_DEPTH = 100
"""The nesting limit of the runtime, and of `json_format`."""
MAX_DECODED_VALUES = 500_000
_STEP_COST_FACTORS = frozendict(
    {
        ValidationStep.IS_VALID: 1,
        ValidationStep.EXPLAIN_VIOLATION: 2,
        ValidationStep.LIST_ERRORS: 20,
    }
)


class _ParseError(ValueError):
    def __init__(self, reason: DeadLetterReason, rule: str) -> None:
        super().__init__(rule)
        self.reason, self.rule = reason, rule


def _convert_decode_error(error: DecodeError) -> _ParseError:
    text = str(error)
    if "Depth" in text:
        return _ParseError(DeadLetterReason.TOO_LARGE, f"nested more than {MAX_DEPTH} levels deep")
    if "alloc" in text:
        return _ParseError(DeadLetterReason.TOO_LARGE, "parsing exceeds the memory limit")
    cause = "a string is not UTF-8" if "UTF-8" in text else "corrupt or truncated"
    return _ParseError(DeadLetterReason.MALFORMED_BODY, f"not valid Protobuf: {cause}")


class _ProtobufSchema:
    """The parts of `CompiledSchema` that do not depend on the encoding."""

    has_slow_value: Callable[[bytes], bool] = staticmethod(().__contains__)

    def __init__(self, definition: SchemaDefinition) -> None:
        """Raises SchemaError."""
        self.definition = definition
        self._bundle = bundle = load_bundle(definition.bundle)
        # All messages of a file share the bundle, so it is hashed only once.
        summary = msgspec.structs.replace(definition, bundle=bundle.digest)
        self.digest = hashlib.sha256(msgspec.msgpack.encode(summary)).digest()
        self.valid_result = ValidationResult(
            ValidationStatus.VALID, definition.type, definition.version
        )
        self._descriptor = bundle.get_default_message(definition)
        messages = list_reachable_messages(
            [self._descriptor] if definition.root_name else bundle.list_messages()
        )
        rules_by_message = {
            message: list_message_rules(message) if bundle.imports_rules else []
            for message in messages
        }
        for message in filter(rules_by_message.get, messages):
            compile_rules(bundle, message)
        self._has_rules = any(rules_by_message.values())
        self._has_required_fields = any(
            field.is_required for message in messages for field in iter_fields(message)
        )
        self._cost = ValidationCost(rules_by_message, definition.form.is_json)
        self.inline_limits = InlineLimits(self._cost.max_inline_bytes)
        self.is_valid: Callable[[bytes], bool] = self._is_valid

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of `step`, which is infinite if none is known."""
        return _STEP_COST_FACTORS[step] * self._cost.estimate_seconds(len(payload))

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for this schema's message type."""
        return ValidationResult(
            ValidationStatus.INVALID, self.definition.type, "", reason, pointer, rule
        )

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error in a payload for which `is_valid` returned False."""
        try:
            errors = self._iter_errors(payload, is_first_only=True, reveal=False)
            pointer, rule = next(errors, ("", TOO_COMPLEX_MESSAGE))
        except _ParseError as error:
            return self.explain_parse_error(error)
        return self.create_invalid_result(DeadLetterReason.SCHEMA_VIOLATION, rule, pointer)

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert a parser's exception to a result that contains no payload data."""
        if isinstance(error, _ParseError):
            return self.create_invalid_result(error.reason, error.rule)
        return self.create_invalid_result(*classify_parse_error(error))

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return up to `limit` (pointer, rule) pairs. `reveal` includes map keys."""
        try:
            return list(islice(self._iter_errors(payload, False, reveal), limit))
        except _ParseError:
            return []

    def _is_valid(self, payload: bytes) -> bool:
        raise NotImplementedError

    def _iter_errors(
        self, payload: bytes, is_first_only: bool, reveal: bool
    ) -> Iterator[FieldError]:
        raise NotImplementedError

    def _satisfies_rules(self, message: Message) -> bool:
        if self._has_required_fields and not message.IsInitialized():
            return False
        if not self._has_rules:
            return True
        try:
            return not self._bundle.rule_validator.collect_violations(message, fail_fast=True)
        except protovalidate.EvaluationError:
            return False

    def _iter_rule_errors(
        self, message: Any, is_first_only: bool, reveal: bool
    ) -> Iterator[FieldError]:
        if self._has_required_fields:
            for pointer in _iter_missing_fields(message):
                yield pointer, "required: the field is missing"
        if self._has_rules:
            yield from iter_violations(self._bundle, message, is_first_only, reveal)


def _iter_missing_fields(message: Any) -> Iterator[str]:
    """Yield a pointer to each missing required field. A map key appears as `*`."""
    values = dict(message.ListFields())
    for field in iter_fields(message.DESCRIPTOR):
        pointer, value = f"/{get_pointer_token(field)}", values.get(field)
        value_field = get_map_value_field(field)
        if value is None:
            if field.is_required:
                yield pointer
        elif (value_field or field).message_type:
            children: Iterable[tuple[str, Any]] = [("", value)]
            if value_field:
                children = (("/*", child) for child in value.values())
            elif field.is_repeated:
                children = ((f"/{index}", child) for index, child in enumerate(value))
            for subscript, child in children:
                if not child.IsInitialized():
                    yield from (pointer + subscript + rest for rest in _iter_missing_fields(child))


class WireFormatSchema(_ProtobufSchema):
    """A `BinarySchema` for the wire format, optionally after Confluent's message indexes."""

    def __init__(self, definition: SchemaDefinition) -> None:
        """Raises SchemaError."""
        super().__init__(definition)
        self._scanner = WireScanner(definition.form.rejects_unknown_fields)
        self._message_class = GetMessageClass(self._descriptor)
        self._has_indexes = definition.form.follows_schema_id

    def decode_payload(self, payload: bytes) -> Any:
        """Return the JSON form of `payload`, with declared names. Raises ValueError."""
        descriptor, data = self._split_payload(payload)
        # The values are counted before parsing, which allocates them.
        try:
            value_count = self._scanner.count_values(descriptor, data, MAX_DECODED_VALUES)
        except IndexError, RecursionError:
            raise ValueError("not valid Protobuf") from None
        if value_count > MAX_DECODED_VALUES:
            raise ValueError(f"has more than {MAX_DECODED_VALUES} values")
        return json_form.convert_to_document(_parse_message(descriptor, data))

    def encode_payload(self, document: Any, original_payload: bytes) -> bytes:
        """Apply the changes in `document` to `original_payload`. Raises ValueError."""
        descriptor, data = self._split_payload(original_payload)
        message = _parse_message(descriptor, data)
        # The encoder converts exact numbers, which `json_format` does not accept.
        document = msgspec.json.decode(
            msgspec.json.Encoder(decimal_format="number").encode(document)
        )
        checker = json_form.DocumentChecker(True, checks_values=True, reveal=False)
        for pointer, rule in checker.iter_errors(descriptor, copy.deepcopy(document), ""):
            raise PayloadEncodeError(f"{pointer}: {rule}")
        before = json_form.parse_document(descriptor, json_form.convert_to_document(message))
        after = json_form.parse_document(descriptor, document)
        if before is None or after is None:
            raise PayloadEncodeError(f"is not the JSON form of {descriptor.full_name}")
        apply_changes(message, before, after)
        indexes = original_payload[: len(original_payload) - len(data)]
        return indexes + message.SerializePartialToString()

    def _split_payload(self, payload: bytes) -> tuple[Descriptor, bytes]:
        """Return the message type, and the payload without message indexes."""
        if not self._has_indexes:
            return self._descriptor, payload
        try:
            indexes, size = split_message_indexes(payload)
            if self.definition.root_name:
                return self._descriptor, payload[size:]
            return self._bundle.find_indexed_message(indexes), payload[size:]
        except ValueError, IndexError:
            rule = "the message indexes after the schema id select no message type"
            raise _ParseError(DeadLetterReason.MALFORMED_BODY, rule) from None

    def _is_valid(self, payload: bytes) -> bool:
        descriptor, message_class = self._descriptor, self._message_class
        try:
            if self._has_indexes:
                descriptor, payload = self._split_payload(payload)
                message_class = GetMessageClass(descriptor)
            message = message_class.FromString(payload)
        except DecodeError, _ParseError:
            return False
        if _discard_unknown_fields(message, payload) and (
            self.definition.form.rejects_unknown_fields
            or any(self._scanner.iter_errors(descriptor, payload, 0, len(payload)))
        ):
            return False
        return self._satisfies_rules(message)

    def _iter_errors(
        self, payload: bytes, is_first_only: bool, reveal: bool
    ) -> Iterator[FieldError]:
        descriptor, data = self._split_payload(payload)
        message = _parse_message(descriptor, data)
        if _discard_unknown_fields(message, data):
            is_explained = False
            for error in self._scanner.iter_errors(descriptor, data, 0, len(data)):
                is_explained = True
                yield error
            if self.definition.form.rejects_unknown_fields and not is_explained:
                yield "", "unknown_fields: a closed enum has a value that is not declared"
        yield from self._iter_rule_errors(message, is_first_only, reveal)


def _parse_message(descriptor: Descriptor, data: bytes) -> Message:
    try:
        return GetMessageClass(descriptor).FromString(data)
    except DecodeError as error:
        raise _convert_decode_error(error) from None


def _discard_unknown_fields(message: Message, data: bytes) -> bool:
    """Remove the unknown fields at every depth, and return whether there were any.

    `message` was parsed from `data`. Most encoders write the same bytes as this runtime, so the
    second parse is rarely needed.
    """
    message.DiscardUnknownFields()
    known_data = message.SerializePartialToString()
    return known_data != data and len(known_data) != len(
        message.FromString(data).SerializePartialToString()
    )


class JsonFormSchema(_ProtobufSchema):
    """A `CompiledSchema` for the JSON form of a message type."""

    def _is_valid(self, payload: bytes) -> bool:
        document = _parse_json(payload)
        if any(self._iter_structure_errors(document, checks_values=False, reveal=False)):
            return False
        message = json_form.parse_document(self._descriptor, document)
        return message is not None and self._satisfies_rules(message)

    def _iter_errors(
        self, payload: bytes, is_first_only: bool, reveal: bool
    ) -> Iterator[FieldError]:
        document, is_explained = _parse_json(payload), False
        for error in self._iter_structure_errors(document, checks_values=True, reveal=reveal):
            is_explained = True
            yield error
        if is_explained:
            return
        if (message := json_form.parse_document(self._descriptor, document)) is None:
            yield "", f"type: must be the JSON form of {self._descriptor.full_name}"
            return
        for pointer, rule in self._iter_rule_errors(message, is_first_only, reveal):
            yield json_form.translate_pointer(self._descriptor, document, pointer), rule

    def _iter_structure_errors(
        self, document: Any, checks_values: bool, reveal: bool
    ) -> Iterator[FieldError]:
        rejects_unknown_fields = self.definition.form.rejects_unknown_fields
        checker = json_form.DocumentChecker(rejects_unknown_fields, checks_values, reveal)
        try:
            yield from checker.iter_errors(self._descriptor, document, "")
        except RecursionError as error:
            raise _ParseError(*classify_parse_error(error)) from None


def _parse_json(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload.removeprefix(BOM))
    except (ValueError, RecursionError) as error:
        raise _ParseError(*classify_parse_error(error)) from None
