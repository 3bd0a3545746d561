"""The `CompiledSchema` implementation for JSON Schema."""

import hashlib
import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from time import thread_time

import msgspec
from jsonschema_rs import JsonTextValidator, ValidationError

from proxy.schemas.base import (
    MAX_INLINE_PAYLOAD_BYTES,
    TOO_COMPLEX_MESSAGE,
    InlineLimits,
    SchemaDefinition,
    SchemaError,
    ValidationStep,
)
from proxy.schemas.cpu_budget import MAX_STEP_SECONDS
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.json_schema import combinators, cost, error_messages
from proxy.schemas.json_schema.compiler import compile_bundle, map_patterns
from proxy.schemas.json_schema.references import SchemaBundle
from proxy.schemas.json_schema.root_keys import RootKeyCheck
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
lazy from proxy.schemas.json_schema.fastjsonschema_engine import compile_with_fastjsonschema

DEFAULT_ENGINE = "jsonschema-rs"

_MAX_LAZY_COMPILE_SECONDS = 0.005
"""A schema that compiles more slowly is prepared when it loads, instead of on first use."""
_ERROR_SETUP_FACTOR = 5
"""The time to prepare a schema for locating errors, as a multiple of its compile time."""

_MAX_DETAILED_VALUE_COUNT = 500
"""In a payload with more values, errors inside `anyOf` and `oneOf` branches are not reported."""
_MAX_LISTED_VALUE_COUNT = 10_000
"""The same limit for `list_errors`, which is not on the per-message path."""
_NUMBER_TOO_LONG_MESSAGE = "violates the schema; a number is too long to locate the error"


def create_definition(
    type_name: str, version: str, engine: str, bundle: SchemaBundle
) -> SchemaDefinition:
    """Serialize `bundle` as JSON, which needs a tenth of the memory. Raises SchemaError."""
    try:
        return SchemaDefinition(type_name, version, engine, msgspec.json.encode(bundle))
    except UnicodeError, RecursionError:
        raise SchemaError(
            f"{bundle.name}: contains invalid Unicode or is nested too deeply"
        ) from None


def load_bundle(definition: SchemaDefinition) -> SchemaBundle:
    """Deserialize a new copy of the bundle in `definition`."""
    return msgspec.json.decode(definition.bundle, type=SchemaBundle)


class CompiledJsonSchema:
    """Validates with the configured engine, and always locates errors with jsonschema-rs."""

    has_slow_value = staticmethod(cost.has_huge_exponent)

    def __init__(self, definition: SchemaDefinition) -> None:
        """Raises SchemaError."""
        bundle = load_bundle(definition)
        self.definition = definition
        self.digest = hashlib.sha256(msgspec.msgpack.encode(definition)).digest()
        self.valid_result = ValidationResult(
            ValidationStatus.VALID, definition.type, definition.version
        )
        start_time = thread_time()
        validator = compile_bundle(bundle)
        compile_seconds = thread_time() - start_time
        self._has_slow_error_setup = _ERROR_SETUP_FACTOR * compile_seconds > MAX_STEP_SECONDS
        self.is_valid: Callable[[bytes], bool] = self._compile_and_validate
        # Most validators are discarded to save memory, and compiled again on first use: one process
        # uses few of the schemas in a large registry.
        if compile_seconds > _MAX_LAZY_COMPILE_SECONDS:
            self._validator = validator
            _ = self.inline_limits
        if definition.engine != DEFAULT_ENGINE:
            self.is_valid = compile_with_fastjsonschema(
                bundle, fallback=lambda payload: self._validator.is_valid(payload)
            )

    @cached_property
    def inline_limits(self) -> InlineLimits:
        """The sizes up to which validation needs no call of `estimate_seconds`."""
        short_cost, extreme_cost = self._validation_costs
        explanation_cost = cost.LinearCost(
            *(
                3 * pass_cost + self._overlapping_error_count * copy_cost
                for pass_cost, copy_cost in zip(short_cost, cost.MAX_COPY_COST, strict=True)
            )
        )
        any_limit, short_limit, explanation_limit = (
            min(bound.get_max_size(MAX_STEP_SECONDS), MAX_INLINE_PAYLOAD_BYTES)
            for bound in (extreme_cost, short_cost, explanation_cost)
        )
        return InlineLimits(
            any_limit, short_limit, -1 if self._has_slow_error_setup else explanation_limit
        )

    def estimate_seconds(self, step: ValidationStep, payload: bytes) -> float:
        """Return an upper bound of the CPU time of `step`, which is infinite if none is known."""
        pass_count = 1 if step is ValidationStep.IS_VALID else 2
        short_cost, extreme_cost = self._validation_costs
        if pass_count * (seconds := short_cost.get_total(len(payload))) > MAX_STEP_SECONDS:
            return math.inf
        if has_extreme_number := cost.has_extreme_number(payload):
            if self.has_slow_value(payload):
                return math.inf
            seconds = extreme_cost.get_total(len(payload))
        if step is ValidationStep.IS_VALID:
            return seconds
        if self._has_slow_error_setup:
            return math.inf
        is_collecting = step is ValidationStep.LIST_ERRORS or self._reports_branch_errors(
            payload, _MAX_DETAILED_VALUE_COUNT
        )
        error_count = self._overlapping_error_count if is_collecting else 1
        copy_seconds = cost.estimate_copy_cost(payload, has_extreme_number)
        return pass_count * seconds + error_count * copy_seconds

    def create_invalid_result(
        self, reason: DeadLetterReason, rule: str, pointer: str = ""
    ) -> ValidationResult:
        """Return an INVALID result for this schema's message type."""
        return ValidationResult(
            ValidationStatus.INVALID, self.definition.type, "", reason, pointer, rule
        )

    def explain_violation(self, payload: bytes) -> ValidationResult:
        """Return the first error in a payload for which `is_valid` returned False."""
        if result := self._root_key_check.find_violation(payload):
            return result
        pointer, rule = "", TOO_COMPLEX_MESSAGE
        if validator := self._select_error_validator(payload, _MAX_DETAILED_VALUE_COUNT):
            try:
                validator.validate(payload)
                rule = f"violates the schema according to {self.definition.engine}"
            except ValidationError as error:
                pointer, rule = error_messages.describe_error(error, self._source_patterns)
            except ValueError, ArithmeticError:
                rule = _NUMBER_TOO_LONG_MESSAGE
        return self.create_invalid_result(DeadLetterReason.SCHEMA_VIOLATION, rule, pointer)

    def explain_parse_error(self, error: Exception) -> ValidationResult:
        """Convert a JSON parser's exception to a result that contains no payload data."""
        return self.create_invalid_result(*classify_parse_error(error))

    def list_errors(self, payload: bytes, limit: int, reveal: bool) -> list[tuple[str, str]]:
        """Return up to `limit` (pointer, rule) pairs, or none if the errors cannot be located."""
        validator = self._select_error_validator(payload, _MAX_LISTED_VALUE_COUNT)
        try:
            errors = islice(validator.iter_errors(payload), limit) if validator else ()
            return [
                error_messages.describe_error(error, self._source_patterns, reveal)
                for error in errors
            ]
        except ValueError, ArithmeticError:
            return []

    @cached_property
    def _validation_costs(self) -> tuple[cost.LinearCost, cost.LinearCost]:
        """The cost of `is_valid` without, and with, extreme numbers in the payload."""
        bundle = load_bundle(self.definition)
        return (
            cost.estimate_validation_cost(bundle, has_extreme_numbers=False),
            cost.estimate_validation_cost(bundle, has_extreme_numbers=True),
        )

    @cached_property
    def _overlapping_error_count(self) -> float:
        return cost.count_overlapping_errors(load_bundle(self.definition))

    @cached_property
    def _validator(self) -> JsonTextValidator:
        return compile_bundle(load_bundle(self.definition))

    @cached_property
    def _source_patterns(self) -> dict[str, str]:
        translations = map_patterns(load_bundle(self.definition))
        return {translated: pattern for pattern, translated in translations.items()}

    def _compile_and_validate(self, payload: bytes) -> bool:
        self.is_valid = self._validator.is_valid
        return self.is_valid(payload)

    def _select_error_validator(
        self, payload: bytes, max_value_count: int
    ) -> JsonTextValidator | None:
        if self._reports_branch_errors(payload, max_value_count):
            return self._validator
        return self._collapsed_validator[0]

    def _reports_branch_errors(self, payload: bytes, max_value_count: int) -> bool:
        collapsed, is_recursive = self._collapsed_validator
        return (
            collapsed is not self._validator
            and not is_recursive
            and (len(payload) <= max_value_count or cost.count_values(payload) <= max_value_count)
        )

    @cached_property
    def _collapsed_validator(self) -> tuple[JsonTextValidator | None, bool]:
        """A validator that reports one error per combinator, and whether the schema may recurse."""
        bundle = load_bundle(self.definition)
        is_recursive = combinators.may_recurse(bundle)
        try:
            changed = combinators.collapse_combinators(bundle)
            return compile_bundle(bundle) if changed else self._validator, is_recursive
        except SchemaError:  # A reference points into a branch that the rewrite moved.
            return None, is_recursive

    @cached_property
    def _root_key_check(self) -> RootKeyCheck:
        return RootKeyCheck(
            load_bundle(self.definition).root,
            partial(self.create_invalid_result, DeadLetterReason.SCHEMA_VIOLATION),
        )
