"""Bounds the time that jsonschema-rs, which cannot be interrupted, needs for a payload.

The bound is linear in the payload size, and derives from the schema and from the worst measured
cost of each keyword. `scripts/fuzz_limits.py` searches for inputs that exceed it.
"""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jsonschema_rs as rs

from proxy.schemas.json_schema.compiler import create_resolver
from proxy.schemas.json_schema.keywords import SCHEMA_MAP_KEYWORDS
from proxy.schemas.json_schema.pattern_cost import count_active_states
from proxy.schemas.json_schema.references import SchemaBundle

# All costs are in seconds.
_PARSE_COST_PER_BYTE = 100e-9
_KEYWORD_COST = 50e-9
_COMPARISON_COST = 30e-9
_STRING_COST_PER_BYTE = 2e-9
_FORMAT_COST = 2e-6
_FORMAT_COST_PER_BYTE = 100e-9
_REGEX_STATE_COST_PER_BYTE = 25e-9
_HASH_COST_PER_BYTE = 200e-9
_PAIRWISE_COST_PER_BYTE = 2.5e-6
"""`uniqueItems` compares all pairs of items in a short array."""
_INTEGER_COMPARISON_COST = 0.4e-6
_DECIMAL_OPERATION_COST = 3e-6
_EXTREME_NUMBER_COST = 150e-6
_EXTREME_NUMBER_COST_PER_BYTE = 1e-6
_COPY_COST_PER_VALUE = 2e-6
_COPY_COST_PER_BYTE = 5e-9
_EXTREME_COPY_COST_PER_BYTE = 5e-6

_MAX_PAYLOAD_DEPTH = 127
_MIN_ITEM_BYTES = len("0,")
_MIN_MEMBER_BYTES = len('"":0,')
_UNEVALUATED_FACTOR = 3
"""`unevaluatedProperties` and `unevaluatedItems` apply the adjacent keywords again."""

_IN_PLACE_KEYWORDS = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"}
)
_REPEATED_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"}
    | {"additionalProperties", "patternProperties", "unevaluatedProperties"}
)
_BOUND_KEYWORDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_FORMAT_KEYWORDS = frozenset({"format", "contentEncoding", "contentMediaType"})
_ANNOTATION_KEYWORDS = frozenset(
    {"$schema", "$id", "$comment", "$defs", "definitions"}
    | {"title", "description", "default", "examples"}
)

_NUMBER_SHAPES = bytes.maketrans(b"123456789+-.E]} \t\r\n", b"000000000000e,,,,,,")
_LONG_MANTISSA = b"0" * 17
_find_huge_exponent = re.compile(rb"e0000++(?:,|$)").search
_find_long_exponent = re.compile(rb"e00++(?:,|$)").search
_find_long_mantissa = re.compile(rb"%b(?:e0)?+(?:,|$)" % _LONG_MANTISSA).search


class LinearCost(NamedTuple):
    """A cost of `fixed`, plus `per_byte` for each byte of a JSON value."""

    fixed: float = 0.0
    per_byte: float = 0.0

    def get_total(self, size: int) -> float:
        """Return the cost for a value of `size` bytes."""
        return self.fixed + self.per_byte * max(size, 1)

    def get_max_size(self, max_cost: float) -> int:
        """Return the largest size that costs at most `max_cost`, or -1 if there is none."""
        if not self.get_total(1) <= max_cost:
            return -1
        return int((max_cost - self.fixed) / self.per_byte)


MAX_COPY_COST = LinearCost(_COPY_COST_PER_VALUE, _COPY_COST_PER_VALUE + _COPY_COST_PER_BYTE)
"""A bound of `estimate_copy_cost` for any payload without extreme numbers."""


def has_huge_exponent(payload: bytes) -> bool:
    """Return whether an exponent may have four or more characters.

    One comparison or copy of such a number takes up to 20 ms. This runs for every message, so a
    substring search precedes the regular expression.
    """
    shapes = payload.translate(_NUMBER_SHAPES)
    return b"0e0000" in shapes and bool(_find_huge_exponent(shapes))


def has_extreme_number(payload: bytes) -> bool:
    """Return whether a number may have 17 or more characters, or an exponent of two or more.

    The engine uses arbitrary-precision arithmetic for these, and hashes them as 64-bit floats,
    so they can all collide in `uniqueItems`.
    """
    shapes = payload.translate(_NUMBER_SHAPES)
    return (b"0e00" in shapes and bool(_find_long_exponent(shapes))) or (
        _LONG_MANTISSA in shapes and bool(_find_long_mantissa(shapes))
    )


def count_values(payload: bytes) -> int:
    """Estimate the number of JSON values from above, by counting delimiters."""
    return 1 + sum(map(payload.count, b",[{"))


def estimate_copy_cost(payload: bytes, has_extreme_numbers: bool) -> float:
    """Return the cost of an error that contains a copy of the whole payload."""
    per_byte = _EXTREME_COPY_COST_PER_BYTE if has_extreme_numbers else _COPY_COST_PER_BYTE
    return count_values(payload) * _COPY_COST_PER_VALUE + len(payload) * per_byte


def estimate_validation_cost(bundle: SchemaBundle, has_extreme_numbers: bool) -> LinearCost:
    """Return the cost of parsing a payload and deciding whether it is valid."""
    cost = _analyze_bundle(bundle, partial(_get_keyword_cost, has_extreme_numbers))
    return LinearCost(cost.fixed, cost.per_byte + _PARSE_COST_PER_BYTE)


def count_overlapping_errors(bundle: SchemaBundle) -> float:
    """Return how many errors can contain the same value if all errors are collected."""
    return 1 + _analyze_bundle(bundle, _get_error_weight).per_byte


def _get_error_weight(keyword: str, value: Any, is_recursive: bool) -> LinearCost:
    # The engine caches the outcome of a reference, but not its errors. `propertyNames` has an error
    # for each name, with a copy of the whole object.
    if is_recursive or keyword == "propertyNames":
        return LinearCost(0, math.inf)
    # `required` has an error for each name, and other errors contain a copy of the keyword's value.
    is_copied = keyword in ("required", "dependentRequired", "dependencies", "enum", "const", "not")
    return LinearCost(0, len(_list_values(value)) if is_copied else 1)


def _get_keyword_cost(
    has_extreme_numbers: bool, keyword: str, value: Any, is_recursive: bool
) -> LinearCost:
    """Return the cost of one keyword, without its subschemas."""
    fixed, per_byte, numbers = _KEYWORD_COST, 0.0, []
    if keyword in ("enum", "const", "required", "dependentRequired", "dependencies"):
        values = _list_values(value)
        fixed += _COMPARISON_COST * len(values)
        numbers = [item for item in values if type(item) in (int, float)]
    elif keyword == "multipleOf" or keyword in _BOUND_KEYWORDS:
        numbers = [value]
    elif keyword == "type" and "integer" in str(value):
        numbers = [0]
    elif keyword == "pattern" and isinstance(value, str):
        per_byte = _REGEX_STATE_COST_PER_BYTE * count_active_states(value)
    elif keyword == "patternProperties" and isinstance(value, dict):
        per_byte = _REGEX_STATE_COST_PER_BYTE * sum(map(count_active_states, value))
    elif keyword in _FORMAT_KEYWORDS:
        fixed, per_byte = _FORMAT_COST, _FORMAT_COST_PER_BYTE
    elif keyword in ("minLength", "maxLength"):
        per_byte = _STRING_COST_PER_BYTE
    elif keyword == "uniqueItems" and value is True:
        depth = _MAX_PAYLOAD_DEPTH if is_recursive else 1
        plain_cost = _PAIRWISE_COST_PER_BYTE + _HASH_COST_PER_BYTE * depth
        per_byte = math.inf if has_extreme_numbers else plain_cost
    elif keyword in ("$dynamicRef", "$recursiveRef"):
        per_byte = math.inf
    for number in numbers:
        if has_extreme_numbers or not (number == 0 or 1e-17 < abs(number) < 1e20):
            fixed += _EXTREME_NUMBER_COST
            per_byte += _EXTREME_NUMBER_COST_PER_BYTE
        elif type(number) is int and (keyword == "type" or keyword in _BOUND_KEYWORDS):
            fixed += _INTEGER_COMPARISON_COST
        else:
            fixed += _DECIMAL_OPERATION_COST
    return LinearCost(fixed, per_byte)


def _list_values(value: Any) -> list[Any]:
    """Return `value` and every value nested in it."""
    values = [value]
    for item in values:
        if isinstance(item, dict | list):
            values.extend(item.values() if isinstance(item, dict) else item)
    return values


class _SchemaCost(NamedTuple):
    """Two bounds of the cost of applying a schema to one value."""

    single: LinearCost = LinearCost()
    """Each of `properties` adds its fixed cost. This is tighter for the root value."""
    amortized: LinearCost = LinearCost()
    """A property's fixed cost is divided by its minimum size. This is tighter for array items."""

    def get_repeated_cost(self, min_bytes: int = _MIN_ITEM_BYTES) -> float:
        """Return the cost per byte for any number of values of at least `min_bytes` each."""
        return self.amortized.per_byte + self.amortized.fixed / min_bytes


def _sum_costs(costs: list[_SchemaCost], factor: int = 1) -> _SchemaCost:
    def sum_bounds(bounds: list[LinearCost]) -> LinearCost:
        return LinearCost(
            factor * sum(bound.fixed for bound in bounds),
            factor * sum(bound.per_byte for bound in bounds),
        )

    return _SchemaCost(
        sum_bounds([cost.single for cost in costs]), sum_bounds([cost.amortized for cost in costs])
    )


type _ReferenceKey = tuple[str, str]
type _KeywordCostFunction = Callable[[str, Any, bool], LinearCost]


class _CostAnalyzer:
    """Sums keyword costs over a schema, and follows each reference once."""

    def __init__(
        self, get_keyword_cost: _KeywordCostFunction, cycle_costs: dict[_ReferenceKey, _SchemaCost]
    ) -> None:
        """`cycle_costs` has the cost to charge for a reference that closes a cycle."""
        self._get_keyword_cost = get_keyword_cost
        self._cycle_costs = cycle_costs
        self._costs: dict[_ReferenceKey, _SchemaCost | None] = {}
        self._cycle_keys: set[_ReferenceKey] = set()

    def get_cycle_costs(self) -> dict[_ReferenceKey, _SchemaCost]:
        """Return the cost of one iteration of each cycle that `analyze_schema` found."""
        return {key: self._costs[key] or _SchemaCost() for key in self._cycle_keys}

    def analyze_schema(self, node: Any, resolver: rs.Resolver) -> _SchemaCost:
        """Return the cost of applying `node` to one value."""
        if not isinstance(node, dict):
            return _SchemaCost(LinearCost(_KEYWORD_COST), LinearCost(_KEYWORD_COST))
        # Linking gives each embedded resource a URI with a query string.
        if "?" in (schema_id := str(node.get("$id", node.get("id")))):
            resolver = resolver.lookup(schema_id).resolver
        costs = []
        for keyword, value in node.items():
            if keyword in _ANNOTATION_KEYWORDS:
                continue
            own_cost = self._get_keyword_cost(keyword, value, bool(self._cycle_costs))
            costs.append(_SchemaCost(own_cost, own_cost))
            if keyword == "$ref":
                costs.append(self._analyze_reference(value, resolver))
            elif keyword == "properties" and value:
                costs.append(self._analyze_properties(value, resolver))
            elif keyword in _IN_PLACE_KEYWORDS:
                costs += self._analyze_children(keyword, value, resolver)
            elif keyword in _REPEATED_KEYWORDS:
                children = self._analyze_children(keyword, value, resolver)
                cost = LinearCost(0, sum(child.get_repeated_cost() for child in children))
                costs.append(_SchemaCost(cost, cost))
        is_reapplied = "unevaluatedProperties" in node or "unevaluatedItems" in node
        return _sum_costs(costs, _UNEVALUATED_FACTOR if is_reapplied else 1)

    def _analyze_children(
        self, keyword: str, value: Any, resolver: rs.Resolver
    ) -> list[_SchemaCost]:
        children: Iterable[Any] = value if isinstance(value, list) else [value]
        if keyword in SCHEMA_MAP_KEYWORDS:
            children = value.values()
        return [self.analyze_schema(child, resolver) for child in children]

    def _analyze_properties(self, schemas: dict[str, Any], resolver: rs.Resolver) -> _SchemaCost:
        """Take the maximum cost per byte, because each byte belongs to only one property."""
        costs = {name: self.analyze_schema(child, resolver) for name, child in schemas.items()}
        lookup_cost = _COMPARISON_COST * len(costs)
        single = LinearCost(
            lookup_cost + sum(cost.single.fixed for cost in costs.values()),
            max(cost.single.per_byte for cost in costs.values()),
        )
        per_byte = max(
            cost.get_repeated_cost(len(name) + _MIN_MEMBER_BYTES) for name, cost in costs.items()
        )
        return _SchemaCost(single, LinearCost(lookup_cost, per_byte))

    def _analyze_reference(self, reference: str, resolver: rs.Resolver) -> _SchemaCost:
        key = (resolver.base_uri if reference.startswith("#") else "", reference)
        if key not in self._costs:
            self._costs[key] = None
            target = resolver.lookup(reference)
            self._costs[key] = self.analyze_schema(target.contents, target.resolver)
        if cost := self._costs[key]:
            return cost
        self._cycle_keys.add(key)
        return self._cycle_costs.get(key, _SchemaCost())


def _analyze_bundle(bundle: SchemaBundle, get_keyword_cost: _KeywordCostFunction) -> LinearCost:
    analyzer = _CostAnalyzer(get_keyword_cost, {})
    try:
        resolver = create_resolver(bundle)
        cost = analyzer.analyze_schema(bundle.root, resolver).single
        if cycle_costs := analyzer.get_cycle_costs():
            analyzer = _CostAnalyzer(get_keyword_cost, cycle_costs)
            cost = analyzer.analyze_schema(bundle.root, resolver).single
    except rs.ReferencingError, ValueError, TypeError, AttributeError, RecursionError:
        # A keyword that the schema's draft ignores can have any value.
        return LinearCost(math.inf, math.inf)
    # The engine caches the outcome of a recursive reference, so it applies once to each value.
    recursion_cost = sum(cycle.get_repeated_cost() for cycle in analyzer.get_cycle_costs().values())
    return LinearCost(cost.fixed, cost.per_byte + recursion_cost)
