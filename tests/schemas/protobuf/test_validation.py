"""Protobuf payloads in the wire format and the JSON form, without a broker."""

import base64
import codecs
import gzip
import json
import time
from random import Random

import pytest

from proxy.schemas.base import PayloadEncodeError
from tests.schemas.protobuf.helpers import (
    HEADER,
    ORDER_ID,
    UNKNOWN_FIELD,
    encode_record,
    load_message_class,
    write_sources,
)
from tests.validation.helpers import (
    ValidatorFixture,
    find_sensitive_pointers,
    get_outcome,
    make_message,
    validate_without_worker,
)

JSON = {"content_type": "application/json; charset=utf-8"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("schemas"))


@pytest.fixture(scope="module")
def validator(directory):
    return ValidatorFixture({"path": directory}).validator


@pytest.fixture(scope="module")
def strict_validator(directory):
    return ValidatorFixture({"path": directory}, unknown_fields="reject").validator


def make_order_message(body, name="Order", **properties):
    return make_message(body, type=f"shop.{name}", **properties)


def get_error(validator, body, name="Order", **properties):
    return validate_without_worker(validator, make_order_message(body, name, **properties)).error


def encode_line(content):
    return encode_record(2, content)


def encode_fee(value, extra=b""):
    return encode_record(3, encode_record(1, b"secret") + encode_record(2, value) + extra)


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("Order", ORDER_ID, ""),
        ("Order", ORDER_ID + b"\x28\x01" + encode_record(5, b"\x02") + UNKNOWN_FIELD, ""),
        ("Order", ORDER_ID + encode_line(UNKNOWN_FIELD) + b"\x7b\x08\x01\x7c\x38\x09", ""),
        ("Order", b"", "/order_id: string.min_len: must be at least 2 characters"),
        ("Order", ORDER_ID[:-1], "not valid Protobuf: corrupt or truncated"),
        ("Order", encode_record(1, b"\xff\xff"), "not valid Protobuf: a string is not UTF-8"),
        ("Order", b"\x08\x01", "/order_id: wire_type: must be LEN, not VARINT"),
        (
            "Order",
            ORDER_ID + encode_line(b"") + encode_line(encode_record(2, b"\x0d1234")),
            "/lines/1/unit_price/cents: wire_type: must be VARINT, not I32",
        ),
        ("Order", ORDER_ID + encode_fee(b""), "/fees/*/cents: int64.gt: must be greater than 0"),
        (
            "Order",
            ORDER_ID + encode_fee(b"\x0a\x00"),
            "/fees/*/cents: wire_type: must be VARINT, not LEN",
        ),
        (
            "Order",
            ORDER_ID + encode_fee(b"", UNKNOWN_FIELD),
            "/fees/*: unknown_fields: the field number is not declared",
        ),
        ("Order", ORDER_ID + encode_record(4, b"secret" * 3), "/card: cel: card.length"),
        ("Order", ORDER_ID + b"\x50\x03", "/divisor: cel: divides: must divide 10"),
        ("Order", ORDER_ID + b"\x50\x00", "cel: divides cannot be evaluated for this message"),
        ("Order.Line", b"", ""),
        ("Legacy", b"\x08\x01\x1b\x22\x00\x1c\x28\x07" + UNKNOWN_FIELD, ""),
        ("Legacy", b"\x08\x01\x12\x00", "/children/0/id: required: the field is missing"),
        ("Legacy", b"\x08\x01\x1b\x20\x00\x1c", "/detail/text: wire_type: must be LEN, not VARINT"),
        ("Legacy", b"\x08\x01\xa0\x06\x01", "/[shop.remark]: wire_type: must be LEN, not VARINT"),
        ("Modern", b"\x08\x01\x13\x08\x01\x14" + UNKNOWN_FIELD, ""),
        ("Modern", b"\x08\x01\x13\x14", "/child/id: required: the field is missing"),
        ("Modern", b"\x08\x01\x12\x00", "/child: wire_type: must be SGROUP, not LEN"),
    ],
)
def test_wire_format(validator, name, body, expected):
    assert get_error(validator, body, name) == expected


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"orderId": "o1", "lines": [{"unit_price": {"cents": "5"}, "new": 1}], "new": {}}, ""),
        ({"order_id": "o1", "state": "PAID", "createdAt": "2026-01-01T00:00:00Z"}, ""),
        ({"orderId": "o1", "extra": {"@type": "x/other.Type", "a": 1}}, ""),
        ({"orderId": "o"}, "/orderId: string.min_len"),
        ({"orderId": "o1", "lines": [{"unitPrice": {}}]}, "/lines/0/unitPrice/cents: int64.gt"),
        ({"orderId": "o1", "order_id": "o"}, "/order_id: oneof"),
        ({"orderId": "o1", "state": "secret"}, "/state: type: must be a valid shop.Order.State"),
        ({"fees": {"secret": {"cents": "secret"}}}, "/fees/*/cents: type: must be a valid int64"),
        ({"codes": [1, 2**31]}, "/codes/1: type: must be a valid int32"),
        ({"createdAt": "secret"}, "/createdAt: type: must be a valid google.protobuf.Timestamp"),
        ({"lines": {}}, "/lines: type: must be an array"),
        ([], "type: must be an object"),
        (codecs.BOM_UTF8 + b'{"orderId": "o1"}', ""),
        (b'{"orderId": "o", "orderId": "o1"}', "duplicate"),
        (ORDER_ID, "not valid JSON"),
    ],
)
def test_json_form(validator, document, expected):
    error = get_error(validator, document, **JSON)
    assert expected in error and bool(error) == bool(expected) and "secret" not in error


def test_unknown_fields_can_be_rejected(strict_validator):
    assert get_error(strict_validator, ORDER_ID + b"\x38\x00") == ""
    error = get_error(strict_validator, ORDER_ID + encode_line(UNKNOWN_FIELD))
    assert error.startswith("/lines/0/*: unknown_fields")
    assert "closed enum" in get_error(strict_validator, b"\x08\x01\x28\x07", "Legacy")
    assert "unknown_fields" in get_error(strict_validator, {"orderId": "o1", "new": 1}, **JSON)


def test_binary_body_is_decompressed_and_its_charset_is_ignored(validator):
    body = ORDER_ID + encode_record(1, "é!".encode())
    assert get_error(validator, gzip.compress(body), content_encoding="gzip") == ""
    assert get_error(validator, body, content_type="application/protobuf; charset=utf-16") == ""


def test_cloudevent_carries_either_encoding(directory):
    validator = ValidatorFixture({"path": directory}, format="cloudevents").validator
    for data, expected in [
        ({"data": {"orderId": "o1"}}, "valid"),
        ({"data_base64": base64.b64encode(ORDER_ID).decode()}, "valid"),
        ({"data_base64": "CAE="}, "schema_violation"),
    ]:
        event = {"type": "shop.Order", **data}
        message = make_message(event, content_type="application/cloudevents+json")
        assert get_outcome(validate_without_worker(validator, message)) == expected
        assert find_sensitive_pointers(validator, message) == (
            ["/type"] if "data" in data else [""]
        )


def test_redacted_fields_are_found_in_both_encodings(validator):
    line = encode_line(encode_record(3, b"secret"))
    message = make_order_message(ORDER_ID + encode_record(6, line))
    expected = ["/card", "/parent/card", "/parent/lines/0/note"]
    assert sorted(find_sensitive_pointers(validator, message)) == expected
    document = {"extra": {"@type": "x/shop.Order", "card": 1}, "parent": {"extra": {"a": 1}}}
    pointers = find_sensitive_pointers(validator, make_order_message(document, **JSON))
    assert pointers == ["/extra/card", "/parent/extra"]


def test_patch_keeps_unknown_fields_or_is_refused(validator, directory):
    unresolved_any = encode_record(
        9, encode_record(1, b"x/other.Type") + encode_record(2, b"\x08\x01")
    )
    lines = encode_line(encode_record(1, b"a") + UNKNOWN_FIELD) + encode_line(
        encode_record(1, b"b")
    )
    message = make_order_message(b"\x08\x01" + lines + unresolved_any + UNKNOWN_FIELD)
    document = validator.body_accessor.decode_body(message)
    document["order_id"], document["lines"][0]["sku"] = "o1", "c"
    document["fees"] = {"tax": {"cents": 2**53 + 1}}
    expected = load_message_class(directory).FromString(
        ORDER_ID + lines.replace(b"a", b"c") + unresolved_any + UNKNOWN_FIELD
    )
    expected.fees["tax"].cents = 2**53 + 1
    assert validator.body_accessor.encode_body(message, document) == expected.SerializeToString()
    original_lines = validator.body_accessor.decode_body(message)["lines"]
    for change, cause in [
        ({"lines": original_lines[::-1]}, "cannot be moved"),
        ({"misspelled": 1}, "not declared"),
        ({"codes": ["x"]}, "must be a valid int32"),
        ({"extra": {"@type": "x/shop.Money"}}, "an Any has content"),
    ]:
        with pytest.raises(PayloadEncodeError, match=cause):
            validator.body_accessor.encode_body(message, document | change)


@pytest.mark.parametrize("seed", range(3))
def test_mutated_bodies_get_consistent_results(validator, strict_validator, directory, seed):
    random = Random(seed)
    order = load_message_class(directory)(
        order_id="o1",
        lines=[{"sku": "secret", "unit_price": {"cents": 5}}] * 2,
        fees={"secret": {"cents": 1}},
        codes=[1, -1],
        parent={"order_id": "o2", "created_at": {"seconds": 5}},
        extra={"type_url": "x/shop.Money", "value": b"\x08\x01"},
    ).SerializeToString()
    json_order = json.dumps(validator.body_accessor.decode_body(make_order_message(order))).encode()
    samples = [
        ("Order", order, {}),
        ("Order", json_order, JSON),
        ("Legacy", b"\x08\x01\x12\x02\x08\x02\x1b\x22\x01a\x1c\x28\x01\xa2\x06\x01a", {}),
    ]
    outcomes = set()
    for _ in range(1500):
        name, original, properties = random.choice(samples)
        body = bytearray(original)
        for _ in range(random.randint(1, 3)):
            start = random.randrange(len(body))
            body[start : start + random.randint(0, 2)] = random.randbytes(random.randint(0, 2))
        message = make_order_message(bytes(body), name, **properties)
        result = validate_without_worker(validator, message)
        outcomes.add(get_outcome(result))
        assert "secret" not in result.error and "too complex" not in result.error
        assert validate_without_worker(strict_validator, message).is_accepted <= result.is_accepted
        try:
            document = validator.body_accessor.decode_body(message)
        except ValueError:
            continue
        assert find_sensitive_pointers(validator, message) is not None
        if result.is_accepted and not properties:
            unchanged = make_order_message(
                validator.body_accessor.encode_body(message, document), name
            )
            assert validator.body_accessor.decode_body(unchanged) == document
    assert outcomes == {"valid", "malformed_body", "schema_violation"}


async def test_expensive_bodies_are_refused_outside_the_event_loop(tmp_path):
    fields = " ".join(f"string f{number} = {number};" for number in range(3, 300))
    source = f"""message Wide {{ repeated Wide items = 2; {fields} }}
    message Quadratic {{ repeated int32 items = 1 [(buf.validate.field).cel_expression =
        "this.all(a, this.all(b, a <= b))"]; }}"""
    write_sources(tmp_path, {"wide.proto": HEADER + source})
    deep_body = b""
    for _ in range(200):
        deep_body = encode_record(2, deep_body)
    async with ValidatorFixture({"path": tmp_path}) as fixture:
        for body, expected in [
            (deep_body, "too_large"),
            (b"\x7b" * 200 + b"\x7c" * 200, "malformed_body"),
            (b"\x12\xff\xff\xff\xff\x07", "malformed_body"),
            (b"\x12\x00" * 100_000, "too_large"),
            (b"\x12\x00" * 4_000_000, "too_large"),
            (encode_record(3, b"a" * 8_000_000), "valid"),
        ]:
            start_time = time.process_time()
            result = await fixture.validate_with_service(body, type="shop.Wide")
            assert get_outcome(result) == expected and time.process_time() - start_time < 0.5
        with pytest.raises(ValueError, match="more than"):
            fixture.validator.body_accessor.decode_body(
                make_order_message(b"\x12\x00" * 100_000, "Wide")
            )
        body = encode_record(1, b"\x01" * 600)
        assert fixture.get_inline_outcome(body, type="shop.Quadratic") == "pending"
        result = await fixture.validate_with_service(body, type="shop.Quadratic")
        assert result.rule == "cel: a rule exceeds the limit of 10,000 iterations"
