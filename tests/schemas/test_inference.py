import json
import tracemalloc
from random import Random

import jsonschema_rs as rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.inference import generators as shapes
from bench.inference.__main__ import generate_trial, infer_with_gate, measure_tool
from bench.inference.shapes import TUNED_SHAPES
from proxy.schemas.json_schema import inference
from proxy.schemas.json_schema.inference import infer_schema


def infer_from(samples, **options):
    payloads = [json.dumps(sample).encode() for sample in samples]
    return infer_schema(lambda: payloads, **options)


def generate_samples(shape, count=200):
    random = Random(0)
    return [shape.generate(random) for _ in range(count)]


def infer_property(values):
    return infer_from({"value": value} for value in values).schema["properties"]["value"]


def is_valid(schema, document):
    return rs.is_valid(schema, document, validate_formats=True)


def test_record_has_required_optional_and_nullable_properties_and_stays_open():
    samples = [
        {"id": index, "price": index / 2, "note": (index % 2 and "a") or None}
        | ({"gift": True} if index % 3 else {})
        for index in range(60)
    ]
    assert infer_from(samples).schema == {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "required": ["id", "price", "note"],
        "properties": {
            "id": {"type": "integer"},
            "price": {"type": "number"},
            "note": {"type": ["string", "null"]},
            "gift": {"type": "boolean"},
        },
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2027-01-06T10:00:00Z", "date-time"),
        ("2027-01-06", "date"),
        ("10:00:00Z", "time"),
        ("PT5M", "duration"),
        ("f81d4fae-7dec-11d0-a765-00a0c91e6bf6", "uuid"),
        ("https://example.com/a", "uri"),
        ("ann@example.com", "email"),
        ("192.0.2.1", "ipv4"),
        ("2001:db8::1", "ipv6"),
        ("order:17", None),
        ("2027-13-45", None),
        ("2027-01-06T10:00:00", None),
    ],
)
def test_format_is_one_that_the_engine_accepts(text, expected):
    assert infer_property([text] * 30).get("format") == expected


def test_few_samples_support_only_types():
    assert infer_from([{"id": 1, "day": "2027-01-06", "note": None}] * 3).schema["properties"] == {
        "id": {"type": "number"},
        "day": {"type": "string"},
        "note": {},
    }
    assert "required" not in infer_from([{"id": 1}] * 9).schema


def test_rare_property_gets_no_constraint():
    samples = [{"id": 1}] * 997 + [{"id": 1, "fault": {"code": 1}}] * 3
    assert infer_from(samples).schema["properties"]["fault"] == {"properties": {"code": {}}}


@pytest.mark.parametrize(
    "key",
    [
        shapes.UUID,
        shapes.SKU,
        shapes.WORD,
        shapes.DATE,
        shapes.EMAIL,
        shapes.create_choice("EUR", "USD", "GBP"),
        shapes.create_string(lambda random: str(random.randrange(5))),
    ],
)
def test_map_with_data_keys_has_no_key_in_the_schema(key):
    schema = infer_property(generate_samples(shapes.create_map(key, shapes.INTEGER)))
    assert schema["additionalProperties"] == {"type": "integer"}
    assert "properties" not in schema


def test_record_with_data_keys_keeps_only_its_names():
    samples = [{"total": 1, f"user{index}@example.com": "x"} for index in range(50)]
    assert infer_property(samples)["properties"] == {"total": {"type": "integer"}}


def test_tuple_is_distinguished_from_list_of_constant_length():
    assert infer_property([[1, "a"]] * 30) == {
        "type": "array",
        "prefixItems": [{"type": "integer"}, {"type": "string"}],
        "minItems": 2,
        "maxItems": 2,
    }
    assert infer_property([["a", "b"]] * 30) == {"type": "array", "items": {"type": "string"}}


def test_tagged_union_in_sorted_samples_validates_each_branch():
    samples = [{"via": "card", "last4": "1"}] * 3000 + [{"via": "bank", "account": 1}] * 300
    schema = infer_from(samples).schema
    assert is_valid(schema, {"via": "bank", "account": 2, "new": 1})
    assert not is_valid(schema, {"via": "bank", "last4": "1"})
    assert not is_valid(schema, {"via": "cash"})


@pytest.mark.parametrize("other", [None, "text", [], {}, {"type": None}])
def test_union_beside_other_values_accepts_every_sample(other):
    inferred = infer_from([{"type": "a", "x": 1}, {"type": "b", "y": 1}] * 50 + [other] * 5)
    assert inferred.rejected_count == 0
    assert not is_valid(inferred.schema, {"type": "a", "y": 1})


def test_union_with_rare_tags_accepts_other_tags_and_omits_their_values():
    samples = [{"type": "a", "x": 1}, {"type": "b", "y": 1}] * 100 + [{"type": "rare"}]
    inferred = infer_from(samples)
    assert is_valid(inferred.schema, {"type": "unseen"})
    assert "rare" not in json.dumps(inferred.schema)
    assert [*map(str, inferred.deviations)] == ["/type has a rare tag in 1 of 201"]
    assert infer_from(samples, drop_outliers=True).rejected_count == 1


def test_schema_has_no_value_that_only_correlates_with_an_optional_property():
    samples = [
        {"currency": "EUR", "status": "paid", "vat": 1},
        {"currency": "USD", "status": "new"},
    ]
    text = json.dumps(infer_from(samples * 100).schema)
    assert not any(value in text for value in ("EUR", "USD", "paid", "new"))


def test_schema_has_no_value_of_a_region_or_a_quantity_that_correlates_with_the_shape():
    regions = [{"region": "North", "state": 1}, {"region": "South", "canton": 1}]
    regions += [{"region": name} for name in ("East", "West", "Central")]
    sizes = [{"size": 59, "fork": 1}, {"size": 300, "mirror": 1}]
    for samples in (regions, sizes):
        assert "oneOf" not in infer_from(samples * 50).schema


def test_personal_data_is_marked_by_format_and_by_name():
    sample = {"to": "a@example.com", "phoneNumber": "1", "customer": {"name": "A"}}
    sample |= {"product": {"name": "B"}, "email_verified": True}
    assert infer_from([sample]).sensitive_pointers == ["/to", "/phoneNumber", "/customer/name"]


def test_rare_deviations_are_reported_and_dropped_on_request():
    sample = {"amount": 1, "day": "2027-01-06", "pair": [1, "a"]}
    samples = [sample] * 993 + [sample | {"amount": "1"}] * 3
    samples += [sample | {"amount": 1.5}, sample | {"day": "today"}, sample | {"pair": [1]}]
    samples.append({"amount": 1, "day": "2027-01-06"})
    accepting, dropping = infer_from(samples), infer_from(samples, drop_outliers=True)
    assert [*map(str, accepting.deviations)] == [
        "/amount is a string in 3 of 1,000",
        "/amount is not an integer in 1 of 1,000",
        "/day is not a valid date in 1 of 1,000",
        "/pair has length 1 in 1 of 999",
        "/pair is missing in 1 of 1,000",
    ]
    assert (accepting.rejected_count, dropping.rejected_count) == (0, 7)
    assert dropping.schema == infer_from([sample] * 1000).schema


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, 2.5, 10**30, "a", "b", "2027-01-06", "a@example.com"]),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "x", "y", "17", "$ref", "a/b"]), children)
    ),
    max_leaves=8,
)
TAGGED_VALUES = st.fixed_dictionaries(
    {}, optional={"type": st.sampled_from(["a", "b", 1, 1.0, True, None]), "x": JSON_VALUES}
)


@settings(max_examples=150)
@given(st.lists(st.tuples(JSON_VALUES | TAGGED_VALUES, st.sampled_from([1, 4, 60])), min_size=1))
def test_every_sample_passes_by_default(weighted_samples):
    samples = [sample for sample, count in weighted_samples for _ in range(count)]
    assert infer_from(samples).rejected_count == 0


@pytest.mark.parametrize("name", TUNED_SHAPES)
def test_unseen_messages_pass_and_mutations_are_caught(name):
    trial = generate_trial(TUNED_SHAPES[name], seed=0, unseen_count=1000)
    passed_percent, caught_percent = measure_tool(infer_with_gate, trial)
    assert passed_percent >= 99.9 and caught_percent >= 95


def test_memory_does_not_grow_with_the_sample_count(monkeypatch):
    monkeypatch.setattr(inference, "MAX_PLANNING_SAMPLES", 200)

    def measure_peak_bytes(count):
        tracemalloc.start()
        try:
            infer_schema(lambda: (b'{"by":{"k%d":"v%d"}}' % (n, n) for n in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(10_000) < 1.5 * measure_peak_bytes(1000)
