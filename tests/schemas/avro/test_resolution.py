"""Schema resolution, checked against the Apache Avro library."""

import json
import random

import avro.schema
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from proxy.schemas.languages import get_language
from tests.schemas.avro.helpers import generate_schema, make_definition, make_record

EDITS = [
    ('"int"', '"long"'),
    ('"long"', '"int"'),
    ('"float"', '"double"'),
    ('"string"', '"boolean"'),
    ('"null", ', ""),
    ('"A", ', ""),
    ('"size": 1', '"size": 2'),
    ('"name": "b"', '"name": "z"'),
    ('"name": "b"', '"name": "z", "aliases": ["b"]'),
    ('"symbols": ["A", "B"', '"default": "A", "symbols": ["A"'),
]


def compare_schemas(old, new, direction):
    return get_language("avro").compare_schemas(
        make_definition(old), make_definition(new), [direction], 1
    )


@pytest.mark.parametrize("direction", ["backward", "forward"])
def test_random_changes_agree_with_apache_avro(direction):
    rng, outcomes = random.Random(1), []
    for _ in range(400):
        old_text = json.dumps(make_record(a=generate_schema(rng, []), b=generate_schema(rng, [])))
        new_text = old_text.replace(*rng.choice(EDITS), 1)
        texts = (new_text, old_text) if direction == "backward" else (old_text, new_text)
        expected = ReaderWriterCompatibilityChecker().get_compatibility(
            *map(avro.schema.parse, texts)
        )
        findings = compare_schemas(json.loads(old_text), json.loads(new_text), direction)
        outcomes.append(expected.compatibility is SchemaCompatibilityType.compatible)
        assert outcomes[-1] == (not findings), (old_text, new_text)
    assert 40 < sum(outcomes) < 360


@pytest.mark.parametrize(
    ("old_logical_type", "severity"), [("timestamp-millis", "breaking"), (None, "undecided")]
)
def test_changed_logical_type_is_not_compatible(old_logical_type, severity):
    old, new = (
        make_record(at={"type": "long", "logicalType": name})
        for name in (old_logical_type, "timestamp-micros")
    )
    [finding] = compare_schemas(old, new, "backward")
    assert (finding.severity, finding.pointer) == (severity, "/at")
