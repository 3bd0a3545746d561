"""Finds a string, number, boolean or null that satisfies atomic assertions.

Unsatisfiability is proven with the canonical form of jsonschema-rs, which handles intervals,
multiples, lengths and pattern inclusion. It is used only for scalars: for a complete schema it
returns no example or pointer, and its run time is exponential in the number of conditions.
`pattern_solver` decides the remaining combinations of regular patterns.
"""

import json
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import chain, count, islice
from typing import Any

import jsonschema_rs
from jsonschema_rs.canonical import CanonicalizationError, Containment

from proxy.schemas.json_schema.compat.constraints import (
    Assertion,
    ConstraintStore,
    create_schema_bundle,
    get_enum_values,
    get_kind,
)
from proxy.schemas.json_schema.compat.pattern_solver import solve_patterns
from proxy.schemas.json_schema.compat.solver_result import (
    NoSolution,
    Solution,
    SolverResult,
    find_first_solution,
)
from proxy.schemas.json_schema.compat.string_generator import generate_strings
from proxy.schemas.json_schema.compiler import build_engine_options, translate_bundle

KeywordAssertions = list[tuple[dict[str, Any], bool]]

_SCHEMAS_BY_KIND: frozendict[str, dict[str, Any]] = frozendict(
    {
        "string": {"type": "string"},
        "integer": {"type": "integer"},
        "integral_float": {"type": "integer"},
        "fraction": {"type": "number", "not": {"type": "integer"}},
    }
)


def solve_scalar(store: ConstraintStore, kind: str, assertions: list[Assertion]) -> SolverResult:
    """Search for a scalar of `kind` that satisfies `assertions`, which must be atomic."""

    def select_candidate(values: Iterable[Any]) -> SolverResult:
        return find_first_solution(
            Solution.from_value(value) for value in values if store.may_satisfy(assertions, value)
        )

    if kind not in _SCHEMAS_BY_KIND:
        return select_candidate([None] if kind == "null" else [False, True])
    keywords = [
        (json.loads(node.argument), expected)
        for node, expected in assertions
        if node.operator in ("string", "number")
    ]
    excluded_values = [
        value
        for node, _ in assertions
        if node.operator == "enum"
        for value in get_enum_values(node)
    ]
    if kind == "string":
        candidates: Iterator[Any] = generate_strings(keywords, len(excluded_values))
    else:
        candidates = _generate_numbers(kind, keywords, len(excluded_values))
    if isinstance(result := select_candidate(islice(candidates, 2)), Solution):
        return result
    # The proof uses the latest draft, so it omits keywords that are specific to another draft.
    proof_keywords = [
        (_replace_uuid_format(schema), expected)
        for schema, expected in keywords
        if "$schema" not in schema
    ]
    required_schema = {
        "allOf": [
            _SCHEMAS_BY_KIND[kind],
            *(schema for schema, expected in proof_keywords if expected),
        ]
    }
    forbidden_schema = {
        "anyOf": [
            {"enum": excluded_values} if excluded_values else False,
            *(schema for schema, expected in proof_keywords if not expected),
        ]
    }
    if _is_subschema(json.dumps(required_schema), json.dumps(forbidden_schema)):
        return NoSolution.UNSATISFIABLE
    if kind == "string":
        excluded_strings = {value for value in excluded_values if isinstance(value, str)}
        result = solve_patterns(proof_keywords, excluded_strings, store.check_deadline)
        if result is NoSolution.UNSATISFIABLE:
            return result
        if isinstance(result, Solution):
            candidates = chain(candidates, [result.value])
    result = select_candidate(candidates)
    return result if isinstance(result, Solution) else NoSolution.UNKNOWN


def _replace_uuid_format(schema: dict[str, Any]) -> dict[str, Any]:
    uuid_pattern = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
    return {"pattern": uuid_pattern} if schema.get("format") == "uuid" else schema


@lru_cache(maxsize=4096)
def _is_subschema(inner: str, outer: str) -> bool:
    """Return whether every value of the schema `inner` provably satisfies `outer`."""
    # Patterns are comparable only if the same regex engine compiles all of them.
    bundle = translate_bundle(create_schema_bundle(f'{{"allOf": [{inner}, {outer}]}}'))
    options = build_engine_options(bundle)
    try:
        inner_form, outer_form = (
            jsonschema_rs.canonicalize({"$schema": bundle.root["$schema"]} | schema, **options)
            for schema in bundle.root["allOf"]
        )
        return outer_form.covers(inner_form) == Containment.YES
    except CanonicalizationError, jsonschema_rs.ValidationError:
        return False


def _generate_numbers(
    kind: str, keywords: KeywordAssertions, excluded_count: int
) -> Iterator[int | float]:
    """Yield multiples of decreasing step sizes, starting at the allowed value nearest to 1."""
    minimum: Fraction | float = -math.inf
    maximum: Fraction | float = math.inf
    divisors = [] if kind == "fraction" else [Fraction(1)]
    for schema, expected in keywords:
        [(keyword, value)] = schema.items()
        if keyword == "multipleOf":
            divisors += [Fraction(str(value))] if expected else []
        elif expected == (keyword in ("minimum", "exclusiveMinimum")):
            minimum = max(minimum, Fraction(str(value)))
        else:
            maximum = min(maximum, Fraction(str(value)))
    steps = [Fraction(1, 2), *(Fraction(1, 10**exponent) for exponent in range(1, 18))]
    if divisors:
        numerator = math.lcm(*(divisor.numerator for divisor in divisors))
        steps = [Fraction(numerator, math.gcd(*(divisor.denominator for divisor in divisors)))]
    for step in steps:
        start = round(min(max(Fraction(1), minimum), maximum) / step)
        offsets = (
            distance * sign for distance in count() for sign in (1, -1) if distance or sign > 0
        )
        for offset in islice(offsets, 2 * excluded_count + 100):
            exact = (start + offset) * step
            if minimum <= exact <= maximum and (kind == "integer" or abs(exact) < 1e300):
                number = int(exact) if kind == "integer" else float(exact)
                if get_kind(number) == kind:
                    yield number
