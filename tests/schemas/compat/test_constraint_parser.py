import json
import random

import pytest

from proxy.schemas.base import SchemaError
from proxy.schemas.json_schema.compat.constraints import ConstraintStore, UnsupportedSchemaError
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.schemas.json_schema.references import create_standalone_bundle
from tests.schemas.compat import schema_generator
from tests.schemas.compat.helpers import compile_validator


def find_mismatches(schema, values):
    """Return the number of evaluated values, and those where constraints and validator differ."""
    store = ConstraintStore(60)
    pair = SchemaPair(create_standalone_bundle(schema), create_standalone_bundle(True))
    root, _, class_ids = pair.parse_schemas(store.check_deadline)
    constraint, is_valid = store.intern_graphs(class_ids, root)[root], compile_validator(schema)
    try:
        return len(values), [
            (schema, value)
            for value in values
            if store.is_satisfied(constraint, value) != is_valid(value)
        ]
    except UnsupportedSchemaError:
        return 0, []


def test_constraints_agree_with_validator_on_generated_messages():
    rng = random.Random(0)
    messages = [schema_generator.generate_message(rng) for _ in range(1000)]
    results = [
        find_mismatches(schema_generator.generate_schema_pair(rng)[1], rng.sample(messages, 50))
        for _ in range(600)
    ]
    assert [mismatch for _, mismatches in results for mismatch in mismatches] == []
    assert sum(value_count for value_count, _ in results) > 29_000


@pytest.mark.parametrize(("directory_name", "draft"), [("draft7", 7), ("draft2020-12", 20)])
def test_constraints_agree_with_validator_on_json_schema_test_suite(
    public_data, directory_name, draft
):
    tests = public_data / "json-schema-suite" / "tests" / directory_name
    results = []
    for file in [*tests.glob("*.json"), *tests.glob("optional/format/*.json")]:
        for group in json.loads(file.read_bytes()):
            schema = group["schema"]
            schema = {"$schema": DRAFT_URIS[draft]} | schema if isinstance(schema, dict) else schema
            try:
                results.append(find_mismatches(schema, [case["data"] for case in group["tests"]]))
            except SchemaError:  # The schema references the suite's HTTP server.
                continue
    assert [mismatch for _, mismatches in results for mismatch in mismatches] == []
    assert sum(value_count for value_count, _ in results) > 1000
