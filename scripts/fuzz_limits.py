"""Searches for a schema and a payload that block the event loop.

Each seed selects a schema and a family of payloads. For each validation step, the fuzzer grows the
payload to the largest size that the gate would accept on the event loop, and measures the CPU time.
"""

import argparse
import contextlib
import faulthandler
import json
import math
import random
import sys
from collections.abc import Callable, Iterator
from time import thread_time
from typing import Any, NamedTuple

from proxy.schemas.base import CompiledSchema, SchemaError, ValidationStep
from proxy.schemas.cpu_budget import CPU_BUDGET_SECONDS, MAX_STEP_SECONDS, CpuBudgetExceededError
from proxy.schemas.json_schema.fastjsonschema_engine import enable_cpu_timer
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.schemas.json_schema.references import create_standalone_bundle
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE, create_definition
from proxy.schemas.languages import compile_schema

MAX_DELAY_SECONDS = 0.25
_HANG_TIMEOUT = 30
_MAX_PAYLOAD_BYTES = 2 << 20
_RANDOM_TEXT = "".join(random.Random(0).choices("ab", k=1 << 20))

type _ValueFactory = Callable[[int, int], str]
"""Returns JSON text, given a scale and an index that makes the value distinct."""

_NUMBER_FACTORIES: list[_ValueFactory] = [
    lambda _, index: str(index),
    lambda _, index: str(index % 10),
    lambda _, index: f"{index}.37",
    lambda _, index: f"{index % 9 + 1}e9",
    lambda _, index: f"{index}.0",
    lambda _, index: f"0.{index * 7919:014}",
    lambda _, index: str(2**53 + index),
    lambda _, index: str(2**63 + index),
    lambda _, index: str(-(10**30) - index),
    lambda _, index: f"1.{index:030}",
    lambda _, index: f"{index + 1}E+99",
    lambda _, index: f"1e-{400 + index}",
    lambda _, index: f"{index % 9 + 1}e999",
    lambda _, index: f"{index % 9 + 1}e-99",
    lambda _, index: f"{index % 9 + 1}e-999",
    lambda _, index: f"{index % 9 + 1}e-9999",
    lambda _, index: f"{index + 1}e9999 ",
    lambda _, index: f"1e-{10**6 + index}",
    lambda scale, index: f"0.{'7182' * scale}{index}",
    lambda scale, index: f"{'7182' * scale}{index}e-{scale}",
]
_STRING_FACTORIES: list[_ValueFactory] = [
    lambda scale, index: f'"{_RANDOM_TEXT[index % 997 : index % 997 + scale]}"',
    lambda scale, _: f'"{"a" * scale}!"',
    lambda scale, _: f'"{"é." * scale}é"',
    lambda scale, _: '"' + r"\\p{L}{99}" * scale + '"',
    lambda scale, _: f'"{"(a{99})" * scale}"',
    lambda scale, _: f'"a@xn--{"a" * scale}"',
]
_PATTERNS = [
    *("^[a-z]+$", "^(a+)+$", "a[ab]{20}c", "a.{300}c", "^(a|b)*a(a|b){30}$", "^.{1,999}$"),
    *("^a|a[ab]{99}c", "((a|b){9}){9}c", r"\b\p{L}{1,40}\b!$", "^(?=.*a)(?!.*c).*$"),
    *("(?=.*x)a", r"^(a+)+\1$"),
]
_FORMATS = ["regex", "idn-hostname", "idn-email", "hostname", "iri", "uri-template", "date-time"]
_SCHEMA_NUMBERS = [0, 1, 3, 0.01, 1.5, 2**64, 10**40, 1e-300, 1e300, 0.1234567890123456]


class Measurement(NamedTuple):
    """The CPU time of one step, for the largest payload that the event loop would validate."""

    seconds: float
    seed: int
    engine: str
    step: str
    schema: str
    payload_size: int
    payload_prefix: bytes


def _generate_leaf(rng: random.Random) -> tuple[Any, _ValueFactory]:
    if rng.random() < 0.3:
        string_schemas = [
            {"pattern": rng.choice(_PATTERNS)},
            {"pattern": rng.choice(_PATTERNS)},
            {"format": rng.choice(_FORMATS)},
            {"minLength": 2, "enum": [f"a{index}" for index in range(rng.choice([2, 2000]))]},
            {"contentEncoding": "base64", "contentMediaType": "application/json"},
        ]
        return rng.choice(string_schemas), rng.choice(_STRING_FACTORIES)
    number = rng.choice(_SCHEMA_NUMBERS)
    number_schemas = [
        {},
        {"type": "integer"},
        {rng.choice(["minimum", "maximum", "exclusiveMaximum"]): number},
        {"multipleOf": number or 7},
        {"const": number},
        {"enum": [number + index for index in range(rng.choice([2, 30, 1000]))]},
    ]
    return rng.choice(number_schemas), rng.choice(_NUMBER_FACTORIES)


def _repeat_value(
    rng: random.Random, create_value: _ValueFactory, item_template: str, brackets: str
) -> _ValueFactory:
    """Return a factory of containers, whose scale is either their length or that of their items."""
    fixed_size, scales_length = rng.choice([1, 2, 15, 200]), rng.random() < 0.8

    def create_container(scale: int, index: int) -> str:
        length, item_scale = (scale, fixed_size) if scales_length else (fixed_size, scale)
        items, size = [], 0
        while len(items) < length and size <= _MAX_PAYLOAD_BYTES:
            value = create_value(item_scale, index + len(items))
            items.append(item_template.format(index=len(items), value=value))
            size += len(items[-1])
        return brackets[0] + ",".join(items) + brackets[1]

    return create_container


def _wrap_schema(
    rng: random.Random, schema: Any, create_value: _ValueFactory, definitions: dict[str, Any]
) -> tuple[Any, _ValueFactory]:
    """Nest `schema` in one more keyword, and adapt the payloads to it."""
    name = f"d{len(definitions)}"
    reference = {"$ref": f"#/definitions/{name}"}
    create_array = _repeat_value(rng, create_value, "{value}", "[]")
    match rng.choice(["array", "array", "unique", "map", "property", "branch", "shared", "cycle"]):
        case "array":
            keyword = rng.choice(["items", "items", "contains", "unevaluatedItems"])
            return {keyword: schema, **rng.choice([{}, {}, {"maxItems": 1}])}, create_array
        case "unique":
            return {"uniqueItems": True, **rng.choice([{}, {"items": schema}])}, create_array
        case "map":
            map_schemas = [
                {"additionalProperties": schema},
                {"unevaluatedProperties": schema},
                {"patternProperties": {rng.choice(_PATTERNS): schema, "": schema}},
                {"propertyNames": {"pattern": rng.choice(_PATTERNS)}},
                {"required": [f"b{index}" for index in range(500)]},
            ]
            return rng.choice(map_schemas), _repeat_value(
                rng, create_value, '"a{index}":{value}', "{}"
            )
        case "property":
            key = rng.choice(["", "a", "unit_price_in_cents"])
            return {"properties": {key: schema}}, (
                lambda scale, index: f'{{"{key}":{create_value(scale, index)}}}'
            )
        case "branch":
            branches = [{**schema, "minProperties": index} for index in range(rng.choice([2, 40]))]
            return {rng.choice(["allOf", "anyOf", "oneOf"]): branches}, create_value
        case "shared":
            definitions[name] = schema
            for level in range(rng.choice([1, 6, 30])):
                shared = {"$ref": f"#/definitions/{name}"}
                name = f"d{len(definitions)}_{level}"
                branches = [shared, {**shared, "title": ""}]
                definitions[name] = {rng.choice(["allOf", "anyOf"]): branches}
            return {"$ref": f"#/definitions/{name}"}, create_value
        case _:
            depth = rng.choice([3, 25, 110])
            branches = [{"items": reference, "minItems": index} for index in range(2)]
            extra = rng.choice([{}, {}, {"uniqueItems": True}, {"unevaluatedItems": False}])
            combinator = rng.choice(["allOf", "anyOf", "oneOf"])
            definitions[name] = {**schema, combinator: branches, **extra}
            return reference, (
                lambda scale, index: "[" * depth + create_array(scale, index) + ",0]" * depth
            )


def _generate_case(rng: random.Random) -> tuple[dict[str, Any], _ValueFactory]:
    schema, create_value = _generate_leaf(rng)
    if rng.random() < 0.6:  # Without a failing value, the engine cannot stop early.
        schema = {"anyOf": [schema, {"type": ["number", "string", "array"]}]}
    definitions: dict[str, Any] = {}
    for _ in range(rng.randint(1, 3)):
        schema, create_value = _wrap_schema(rng, schema, create_value, definitions)
    dialect = DRAFT_URIS[rng.choice([7, 7, 19, 20])]
    return {"$schema": dialect, "allOf": [schema], "definitions": definitions}, create_value


def _find_largest_payload(
    schema: CompiledSchema, step: ValidationStep, create_value: _ValueFactory
) -> bytes:
    """Return an empty payload if even the smallest one needs a worker process."""
    payload, scale = b"", 1
    for factor in (8, 1.5):
        next_scale = math.ceil(scale * factor) if payload else 1
        while len(payload) < len(
            candidate := create_value(next_scale, 0).encode()
        ) <= _MAX_PAYLOAD_BYTES and (schema.estimate_seconds(step, candidate) <= MAX_STEP_SECONDS):
            payload, scale, next_scale = candidate, next_scale, math.ceil(next_scale * factor)
    return payload


def measure_seed(seed: int) -> Iterator[Measurement]:
    """Yield a measurement for each step that the case of `seed` would run on the event loop."""
    rng = random.Random(seed)
    tree, create_value = _generate_case(rng)
    engine = "fastjsonschema" if rng.random() < 0.2 else DEFAULT_ENGINE
    try:
        schema = compile_schema(create_definition("", "", engine, create_standalone_bundle(tree)))
    except SchemaError:
        return
    operations: dict[ValidationStep, Callable[[bytes], object]] = {
        ValidationStep.IS_VALID: schema.is_valid,
        ValidationStep.EXPLAIN_VIOLATION: schema.explain_violation,
        ValidationStep.LIST_ERRORS: lambda payload: schema.list_errors(payload, 20, False),
    }
    for step, run_step in operations.items():
        if payload := _find_largest_payload(schema, step, create_value):
            start_time = thread_time()
            with contextlib.suppress(ValueError, RecursionError, CpuBudgetExceededError):
                run_step(payload)
            seconds = thread_time() - start_time
            yield Measurement(
                seconds, seed, engine, step.name, json.dumps(tree)[:500], len(payload), payload[:80]
            )


def main() -> int:
    """Print the slowest steps. Return 1 if one could delay the event loop beyond the limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000, help="the number of seeds")
    arguments = parser.parse_args()
    enable_cpu_timer(True)
    measurements: list[Measurement] = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        print(f"\rseed {seed}", end="", file=sys.stderr)
        faulthandler.dump_traceback_later(_HANG_TIMEOUT, exit=True)
        measurements += measure_seed(seed)
    measurements.sort(reverse=True)
    print(f"\n{len(measurements)} steps; the slowest:", *measurements[:8], sep="\n")
    return int(measurements[0].seconds + CPU_BUDGET_SECONDS > MAX_DELAY_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
