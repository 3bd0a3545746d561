"""Compares two JSON Schemas. A finding is breaking only if the validator confirms its example."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from jsonschema_rs import ReferencingError

from proxy.schemas.base import CompatibilityFinding, Direction, SchemaError
from proxy.schemas.json_schema.compat.constraints import (
    ComparisonTimeoutError,
    ConstraintStore,
    UnsupportedSchemaError,
)
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
from proxy.schemas.json_schema.compat.solver_result import Solution
from proxy.schemas.json_schema.compat.violations import ViolationFinder
from proxy.schemas.json_schema.compiler import compile_bundle
from proxy.schemas.json_schema.references import (
    REGISTRY_BASE_URI,
    SchemaBundle,
    create_standalone_bundle,
)

MAX_FINDINGS = 100
"""For one pair of schemas in one direction."""


def compare_schemas(
    pair: SchemaPair, directions: Sequence[Direction], time_limit: float
) -> list[CompatibilityFinding]:
    """Return the findings in `directions`. An empty list is a proof of compatibility.

    `time_limit` is the CPU time in seconds for each direction.
    """
    old, new = pair.old, pair.new
    # Compared as JSON text, because True == 1 in Python.
    if old.uri == new.uri and json.dumps(old.resources) == json.dumps(new.resources):
        return []
    return [
        finding
        for direction in directions
        for finding in _compare_within_limits(pair, direction, time_limit)
    ]


def generate_example(schema: SchemaBundle, time_limit: float) -> str | None:
    """Return the JSON text of a value that `schema` accepts, or None if none is found."""
    pair = SchemaPair(schema, create_standalone_bundle(False))
    findings = compare_schemas(pair, ["backward"], time_limit)
    return next((finding.example for finding in findings if finding.example), None)


def _compare_within_limits(
    pair: SchemaPair, direction: Direction, time_limit: float
) -> Iterator[CompatibilityFinding]:
    """Yield distinct findings, and a final undecided one if the comparison is incomplete."""
    reported: set[CompatibilityFinding] = set()
    try:
        for finding in _iter_findings(pair, direction, time_limit):
            if len(reported) == MAX_FINDINGS:
                problem = f"the comparison stopped after {MAX_FINDINGS} findings"
                break
            if finding not in reported:
                reported.add(finding)
                yield finding
        else:
            return
    except ComparisonTimeoutError:
        problem = f"the comparison exceeded its time limit of {time_limit:g} s"
    except RecursionError:
        problem = "the schemas are nested too deeply or have an infinite reference cycle"
    except UnsupportedSchemaError, OverflowError, ReferencingError, SchemaError, ValueError:
        problem = "the schemas contain a name, number, pattern or reference that cannot be compared"
    yield CompatibilityFinding("undecided", direction, problem)


def _iter_findings(
    pair: SchemaPair, direction: Direction, time_limit: float
) -> Iterator[CompatibilityFinding]:
    if _has_custom_metaschema(pair.old) or _has_custom_metaschema(pair.new):
        problem = "a custom metaschema may change the meaning of keywords"
        yield CompatibilityFinding("undecided", direction, problem)
        return
    order = 1 if direction == "backward" else -1
    sender, receiver = (pair.old, pair.new)[::order]
    receiver_name = "the new schema" if direction == "backward" else "the old schema"
    store = ConstraintStore(time_limit)
    old_root, new_root, class_ids = pair.parse_schemas(store.check_deadline)
    sender_root, receiver_root = (old_root, new_root)[::order]
    sender_accepts = compile_bundle(sender).is_valid
    receiver_accepts = compile_bundle(receiver).is_valid
    interned = store.intern_graphs(class_ids, sender_root, receiver_root)
    finder = ViolationFinder(store, interned, sender_root)
    for violation in finder.find_violations(receiver_root):
        pointers = violation.pointer, violation.source.schema_pointer
        keyword = violation.source.keyword
        subject = f"{keyword} in {receiver_name}" if keyword else receiver_name
        problem = f"found no message that violates {subject}, and no proof that none exists"
        finding = CompatibilityFinding("undecided", direction, problem, *pointers)
        if isinstance(violation.result, Solution):
            example = json.dumps(violation.result.value, ensure_ascii=False)
            with suppress(ValueError):  # The example exceeds the validator's nesting limit.
                if sender_accepts(example) and not receiver_accepts(example):
                    problem = f"{receiver_name} {violation.problem}"
                    finding = CompatibilityFinding(
                        "breaking", direction, problem, *pointers, example
                    )
        yield finding._replace(property_name=violation.property_name)


def _has_custom_metaschema(schema: SchemaBundle) -> bool:
    return f'"$schema": "{REGISTRY_BASE_URI}' in json.dumps(schema.resources)
