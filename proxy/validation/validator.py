"""Synchronous message validation, shared by the relay, the edge and the commands."""

from collections import defaultdict
from time import perf_counter

import msgspec
from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import SelectedProperties
from proxy.config.validation import ValidationSettings
from proxy.schemas.base import (
    MAX_INLINE_PAYLOAD_BYTES,
    CompiledSchema,
    ValidationStep,
    validate_against_versions,
)
from proxy.schemas.catalog import CacheMiss, SchemaCatalog
from proxy.schemas.cpu_budget import MAX_STEP_SECONDS, CpuBudget, CpuBudgetExceededError
from proxy.schemas.message_schema import join_message
from proxy.schemas.result import (
    CONTROL_RESULT,
    PENDING_RESULT,
    UNKNOWN_TYPE_LABEL,
    DeadLetterReason,
    ValidationResult,
)
from proxy.validation.body_accessor import BodyAccessor
from proxy.validation.content_encoding import BodyDecodeError, ContentEncoding
from proxy.validation.duplicate_keys import DuplicateKeyDetector, KeyCheck
from proxy.validation.envelope import EnvelopeSelector
from proxy.validation.header_table import encode_headers
from proxy.validation.schema_selector import (
    DecodingPlan,
    SchemaSelection,
    SelectionOutcome,
)
from proxy.validation.type_modes import create_schema_selector, is_skipped

type PreparedPayload = tuple[SchemaSelection, bytes]
"""The selected schemas, and the payload to validate against them."""
type Preparation = PreparedPayload | ValidationResult | CacheMiss
"""The payload, the final result if there is nothing to validate, or the key to fetch."""


_NO_DUPLICATE, _SHORT_NUMBERS = KeyCheck.NO_DUPLICATE, KeyCheck.SHORT_NUMBERS
"""Aliases for the per-message path, because reading a member of an enum is slow."""


class DeferredKeyCheck(msgspec.Struct, gc=False):
    """`preparation` applies only if `texts` have no duplicate key."""

    texts: list[bytes]
    type_name: str
    preparation: Preparation


def _get_type_name(outcome: SelectionOutcome | None) -> str:
    if isinstance(outcome, SchemaSelection):
        return outcome.newest.definition.type
    return UNKNOWN_TYPE_LABEL


def _attach_headers(
    selection: SchemaSelection, payload: bytes, message: Message
) -> PreparedPayload:
    """Add the headers to `payload` if a schema validates them. Raises BodyDecodeError."""
    if not selection.has_header_schemas:
        return selection, payload
    return selection.include_headers(), join_message(encode_headers(message.properties), payload)


class MessageValidator:
    """Validates messages for one route or guard, using the schemas that are already cached."""

    def __init__(
        self,
        settings: ValidationSettings,
        catalog: SchemaCatalog,
        max_body_bytes: int,
        cpu_budget: CpuBudget | None = None,
        isolate_redeliveries: bool = False,
    ) -> None:
        """Raises ValueError for a JSON pointer that `JsonFieldExtractor` does not support."""
        self._envelope_selector = EnvelopeSelector(settings)
        self._schema_selector = create_schema_selector(settings, catalog)
        self.read_properties = self._envelope_selector.property_reader.read_properties
        self.source_name: str = getattr(settings, "name", "")
        """The name of the route or guard."""
        self._key_detectors: defaultdict[str, DuplicateKeyDetector] | None = (
            defaultdict(DuplicateKeyDetector) if settings.duplicate_keys == "reject" else None
        )
        """The detector for each registered type, and one for all other messages."""
        self.body_accessor = BodyAccessor(self._read_plan, self._schema_selector, catalog)
        self._catalog = catalog
        self._max_body_bytes = max_body_bytes
        self._cpu_budget = cpu_budget or CpuBudget()
        self._isolate_redeliveries = isolate_redeliveries

    def validate_message(
        self, message: Message, properties: SelectedProperties
    ) -> ValidationResult:
        """Validate `message` without blocking the event loop. Never raises.

        `properties` must come from this validator's `read_properties`. If the status is PENDING,
        pass the message to `ValidationService.validate_message`.
        """
        if message.redelivered and self.requires_worker(message):
            return PENDING_RESULT
        if perf_counter() >= self._cpu_budget.available_until and self._cpu_budget.is_exhausted():
            return PENDING_RESULT
        plan = properties.cached_plan
        if plan is None or plan.generation != self._catalog.generation:
            plan = self._get_plan(message, properties)
        selection: SchemaSelection = plan.selection
        payload, key_check = message.body, _NO_DUPLICATE
        if len(payload) > plan.max_direct_bytes:
            prepared = self._prepare_within(plan, message, properties, MAX_INLINE_PAYLOAD_BYTES)
            if isinstance(prepared, DeferredKeyCheck):
                key_check, prepared = self._check_keys_inline(prepared)
            if not isinstance(prepared, tuple):
                return prepared if isinstance(prepared, ValidationResult) else PENDING_RESULT
            selection, payload = prepared
        elif key_detector := plan.key_detector:
            try:
                if not (key_check := key_detector.check_keys(payload)):
                    return PENDING_RESULT
            except BodyDecodeError as error:
                return error.create_result(selection.newest.definition.type)
        newest = selection.newest
        if len(payload) <= selection.max_inline_bytes:
            if key_check is _NO_DUPLICATE and newest.has_slow_value(payload):
                return PENDING_RESULT
        elif key_check is not _SHORT_NUMBERS or len(payload) > selection.max_short_number_bytes:
            return self._validate_timed(selection, payload, 0)
        try:
            if newest.is_valid(payload):
                return newest.valid_result
            if key_check is _SHORT_NUMBERS and len(payload) <= selection.max_explained_bytes:
                is_current = self.is_selection_current(selection)
                return newest.explain_violation(payload) if is_current else PENDING_RESULT
        except (ValueError, RecursionError) as error:
            return newest.explain_parse_error(error)
        except CpuBudgetExceededError:
            return PENDING_RESULT
        return self._validate_timed(selection, payload, 1)

    def requires_worker(self, message: Message) -> bool:
        """Return whether `message` is a redelivery, which may have crashed or stalled a gate."""
        return self._isolate_redeliveries and bool(message.redelivered)

    def prepare_payload(self, message: Message) -> Preparation | DeferredKeyCheck:
        """Select the schemas and extract the payload, for a body of any size up to the limit."""
        plan, properties = self._read_plan(message)
        prepared = self._prepare_within(plan, message, properties, self._max_body_bytes)
        if not isinstance(prepared, DeferredKeyCheck):
            return prepared
        key_check, preparation = self._check_keys(prepared)
        return preparation if key_check else prepared

    def validate_within_budget(
        self, selection: SchemaSelection, payload: bytes, start_index: int = 0
    ) -> ValidationResult:
        """Validate `payload`, or return PENDING_RESULT if that could exceed the CPU budget.

        Schemas before `start_index` are known to reject the payload.
        """

        def check_budget(schema: CompiledSchema, step: ValidationStep) -> None:
            if (
                self._cpu_budget.is_exhausted()
                or schema.estimate_seconds(step, payload) > MAX_STEP_SECONDS
            ):
                raise CpuBudgetExceededError

        try:
            return validate_against_versions(selection.schemas, payload, check_budget, start_index)
        except CpuBudgetExceededError:
            return PENDING_RESULT

    def is_selection_current(self, selection: SchemaSelection) -> bool:
        """Return False if a registry refresh could add a version to `selection`."""
        return selection.is_exact or self._catalog.is_current(selection.key)

    def _validate_timed(
        self, selection: SchemaSelection, payload: bytes, start_index: int
    ) -> ValidationResult:
        """Validate within the budget. A violation is PENDING while a newer version may exist."""
        result = self.validate_within_budget(selection, payload, start_index)
        is_violation = result.reason is DeadLetterReason.SCHEMA_VIOLATION
        if is_violation and not self.is_selection_current(selection):
            return PENDING_RESULT
        return result

    def _check_keys(self, deferred: DeferredKeyCheck) -> tuple[KeyCheck, Preparation]:
        """Return the weakest result for the texts, and the preparation or a duplicate's error."""
        assert self._key_detectors is not None
        check_keys = self._key_detectors[deferred.type_name].check_keys
        try:
            return min(map(check_keys, deferred.texts)), deferred.preparation
        except BodyDecodeError as error:
            return _NO_DUPLICATE, error.create_result(deferred.type_name)

    def _check_keys_inline(self, deferred: DeferredKeyCheck) -> tuple[KeyCheck, Preparation]:
        """Like `_check_keys`, but the preparation is PENDING_RESULT if a worker is required."""
        if isinstance(deferred.preparation, tuple):
            selection, payload = deferred.preparation
            if 0 <= selection.max_short_number_bytes < len(payload):
                return KeyCheck.UNDECIDED, PENDING_RESULT  # `prepare_payload` checks the keys.
        key_check, preparation = self._check_keys(deferred)
        return key_check, preparation if key_check else PENDING_RESULT

    def _read_plan(self, message: Message) -> tuple[DecodingPlan, SelectedProperties]:
        properties = self.read_properties(message.properties)
        return self._get_plan(message, properties), properties

    def _get_plan(self, message: Message, properties: SelectedProperties) -> DecodingPlan:
        plan: DecodingPlan | None = properties.cached_plan
        if plan is not None and plan.generation == self._catalog.generation:
            return plan
        parser = self._envelope_selector.select_parser(properties)
        codec = parser.create_codec(properties, self._max_body_bytes)
        plan = properties.cached_plan = DecodingPlan(self._catalog.generation, parser, codec)
        plan.control_bodies = parser.get_control_bodies(properties)
        if parser.selects_by_properties:
            outcome = self._schema_selector.select_schemas(parser, message, properties, (), b"")
            if isinstance(outcome, SchemaSelection):
                plan.selection = outcome = outcome.apply_form(parser.get_payload_form(properties))
                if self._key_detectors is not None and not outcome.is_binary:
                    plan.key_detector = self._key_detectors[_get_type_name(outcome)]
                is_direct = parser.body_is_payload and not (
                    plan.control_bodies or parser.is_batch(properties) or outcome.has_header_schemas
                )
                if is_direct and codec.encoding == ContentEncoding():
                    plan.max_direct_bytes = min(
                        max(outcome.newest.inline_limits), self._max_body_bytes
                    )
        return plan

    def _prepare_within(
        self, plan: DecodingPlan, message: Message, properties: SelectedProperties, max_bytes: int
    ) -> Preparation | DeferredKeyCheck:
        """Return PENDING_RESULT if the body exceeds `max_bytes` but may be within the limit.

        The steps are those of `extract_payload`, with schema selection as early as possible: a
        message without a schema is not decoded, and a decoding error names the message type.
        """
        if message.body in plan.control_bodies:
            return CONTROL_RESULT
        parser, codec = plan.parser, plan.codec
        outcome: SelectionOutcome | None = plan.selection
        try:
            if outcome is None and not parser.selects_by_body:
                outcome = self._schema_selector.select_with_cache(
                    plan, message, properties, (), b""
                )
                if not isinstance(outcome, SchemaSelection) and (
                    len(message.body) <= self._max_body_bytes or is_skipped(outcome)
                ):
                    return outcome
            unpacked = codec.unpack_body_within(message.body, max_bytes)
            if unpacked is None:
                return PENDING_RESULT
            prefix, text = unpacked
            if prefix and not (outcome or parser.has_json_envelope):
                outcome = self._schema_selector.select_with_cache(
                    plan, message, properties, (), prefix
                )
                if not isinstance(outcome, SchemaSelection):
                    return outcome
            if isinstance(outcome, SchemaSelection) and outcome.is_binary:
                return _attach_headers(outcome, text, message)
            if codec.encoding.charset:
                text = codec.encoding.convert_to_utf8(text)
            fields = parser.extract_fields(text)
            outcome = outcome or self._schema_selector.select_with_cache(
                plan, message, properties, fields, prefix
            )
            if parser.preset.constraints:
                parser.check_constraints(fields)
            if parser.preset.control_fields and parser.has_control_fields(fields):
                outcome = CONTROL_RESULT
            texts = [text]
            preparation: Preparation
            if isinstance(outcome, SchemaSelection):
                preparation = outcome, parser.get_payload(text, fields)
                if parser.has_base64_payload(fields):
                    # The form of a payload in base64 is binary, unless it has a JSON Schema.
                    form = replace(parser.get_payload_form(properties), is_json=False)
                    preparation = outcome.apply_form(form), preparation[1]
                    if not preparation[0].is_binary:
                        texts.append(preparation[1])
                if outcome.has_header_schemas:
                    preparation = _attach_headers(*preparation, message)
            else:
                preparation = outcome
            if self._key_detectors is not None:
                return DeferredKeyCheck(texts, _get_type_name(outcome), preparation)
            return preparation
        except BodyDecodeError as error:
            return error.create_result(_get_type_name(outcome))
