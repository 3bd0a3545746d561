"""The binary and JSON encodings, checked against fastavro."""

import contextlib
import io
import random

import fastavro
import fastavro.utils
import pytest

from proxy.schemas.base import SchemaError, validate_against_versions
from tests.schemas.avro.helpers import (
    add_single_object_header,
    compile_avro,
    encode_avro,
    generate_schema,
    make_array,
    make_record,
    validate_avro,
)

ENUM = {"type": "enum", "name": "E", "symbols": ["A", "B"]}
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 2}
LINKED_LIST = make_record("Node", next=["null", "Node"])


def encode_long(number):
    return encode_avro("long", number)


@pytest.mark.parametrize(
    ("field_type", "payload", "reason", "error"),
    [
        ("int", b"\x02\x00", "malformed_body", "trailing bytes"),
        ("double", bytes(7), "malformed_body", "truncated"),
        ("int", encode_long(2**31), "schema_violation", "/a: range: int"),
        ("long", b"\xff" * 9 + b"\x02", "schema_violation", "/a: range: long"),
        ("long", b"\x80" * 11, "malformed_body", "longer than 10 bytes"),
        ("boolean", b"\x07", "schema_violation", "/a: type: a boolean"),
        (ENUM, encode_long(-1), "schema_violation", "/a: enum"),
        (ENUM, encode_long(2), "schema_violation", "/a: enum"),
        (["null", "int"], encode_long(-1) + b"\0", "schema_violation", "/a: union"),
        ("string", encode_long(-1), "malformed_body", "a length is negative"),
        ("bytes", encode_long(2**40), "malformed_body", "exceeds the body"),
        ("string", b"\x02\xff", "malformed_body", "/a: not valid Avro: a string is not UTF-8"),
        (make_array("boolean"), b"\x02\x00\x02\x02\x00", "schema_violation", "/a/1: type"),
        (make_array("double"), encode_long(2**60), "malformed_body", "block count"),
        (make_array("int"), b"\x01\x04\x00\x00", "malformed_body", "wrong size"),
        (make_array("null"), encode_long(2**30) + b"\0", "too_large", "occupy no bytes"),
        ({"type": "map", "values": "boolean"}, b"\x02\x02k\x02\0", "schema_violation", "/a/*: "),
        (LINKED_LIST, b"\x02" * 5000 + b"\0", "too_large", "nested more than 100"),
        ({"type": "string", "logicalType": "uuid"}, b"\x02x", "schema_violation", "uuid"),
        ({"type": "int", "logicalType": "time-millis"}, b"\x01", "schema_violation", "time-millis"),
        (DECIMAL, b"\x02\x64", "schema_violation", "at most 2 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_payload_has_reason_pointer_and_rule(field_type, payload, reason, error):
    result = validate_avro(make_record(a=field_type), payload)
    assert result.reason == reason
    assert error in result.error


@pytest.mark.parametrize(
    ("field_type", "payload"),
    [
        ("int", encode_long(-(2**31))),
        ("long", encode_long(2**63 - 1)),
        (make_array("int"), b"\x03\x04\x00\x00\x02\x00\x00"),
        (DECIMAL, b"\x02\x9d"),
        (LINKED_LIST, b"\x02" * 90 + b"\0"),
    ],
    ids=["int", "long", "sized block", "decimal", "recursion"],
)
def test_boundary_payload_is_valid(field_type, payload):
    assert validate_avro(make_record(a=field_type), payload).is_accepted


def test_single_object_encoding_requires_the_schemas_fingerprint():
    schema, other_schema = make_record(a="int"), make_record(b="int")
    assert validate_avro(schema, add_single_object_header(schema, b"\2")).is_accepted
    assert (
        "fingerprint" in validate_avro(schema, add_single_object_header(other_schema, b"\2")).rule
    )


def test_deep_schema_and_wide_union_compile():
    deep_schema, value = "int", 1
    for _ in range(90):
        deep_schema, value = make_array(deep_schema), [value]
    assert validate_avro(deep_schema, encode_avro(deep_schema, value)).is_accepted
    union = [make_record(f"R{index}", a=make_array("int")) for index in range(3000)]
    assert validate_avro(union, encode_long(2999) + b"\0").is_accepted


def test_schema_text_is_never_executed():
    name = "'+str(1/0)+'{x}\n"
    result = validate_avro(make_record(**{name: "boolean"}), b"\2")
    assert result.pointer == "/" + name.replace("/", "~1")


@pytest.mark.parametrize("seed", range(4))
def test_random_payloads_agree_with_fastavro(seed):
    rng = random.Random(seed)
    random.seed(seed)
    rejected_count = 0
    for _ in range(40):
        schema = make_record(a=generate_schema(rng, []))
        compiled = compile_avro(schema)
        payload = encode_avro(schema, fastavro.utils.generate_one(schema))
        if len(payload) > 20_000:
            continue
        assert compiled.is_valid(payload), schema
        assert compiled.encode_payload(compiled.decode_payload(payload), payload) == payload
        for _ in range(20):
            index = rng.randint(0, len(payload))
            mutated = payload[:index] + rng.randbytes(rng.randint(0, 2)) + payload[index + 1 :]
            if validate_against_versions([compiled], mutated).is_accepted:
                fastavro.schemaless_reader(stream := io.BytesIO(mutated), schema)
                assert stream.read() == b""
            else:
                rejected_count += 1
                with contextlib.suppress(ValueError):
                    compiled.decode_payload(mutated)
    assert rejected_count > 100


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (make_record(a="Money"), "'Money' is not an Avro type"),
        (make_record(a=["int", "int"]), "another int"),
        ({"type": "record", "name": "R"}, "'fields' is missing"),
        ({"type": "enum", "name": "E", "symbols": ["A", "A"]}, "unique"),
        ({"type": "fixed", "name": "F", "size": "1"}, "'size'"),
        (None, "expected a type name"),
    ],
)
def test_invalid_schema_names_its_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        compile_avro(schema)


@pytest.mark.parametrize("length", [0, 63, 64, 65, 127, 128, 8191, 8192])
def test_string_lengths_at_each_prefix_size(length):
    payload = encode_avro("string", "a" * length)
    assert validate_avro("string", payload).is_accepted
    for corrupt in (payload[:-1], payload + b"a", bytes([payload[0] | 1]) + payload[1:]):
        assert validate_avro("string", corrupt).reason == "malformed_body"
