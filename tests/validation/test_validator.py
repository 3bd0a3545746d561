import gzip
import json
import tracemalloc
import zlib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.schemas.result import ValidationStatus
from proxy.validation.locators import read_locator
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    DRAFT_2020,
    ENGINES,
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    list_errors,
    make_message,
    write_files,
)

ORDER_TEXT = json.dumps(VALID_ORDER | {"name": "Zoë"}, ensure_ascii=False)


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def fixture(tmp_path, engine):
    return create_validator_fixture(tmp_path, ORDER_SCHEMA, engine=engine)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (VALID_ORDER, "valid"),
        (b"\xef\xbb\xbf" + ORDER_TEXT.encode(), "valid"),
        (b'{"id": 1, "amount": -1, "amount": 1}', "malformed_body"),
        (b'{"id": 1%s, "amount": 1}' % (b"0" * 40), "valid"),
        (b'{"id": 1, "amount": 1, "x": %s%s}' % (b"[" * 126, b"]" * 126), "valid"),
        (b'{"id": 1, "amount": 1, "amount": -1}', "malformed_body"),
        (b"\xef\xbb\xbf{}", "schema_violation"),
        ([], "schema_violation"),
        (b"", "malformed_body"),
        (b'{"id": 1, "amou', "malformed_body"),
        (b'{"id": 1, "amount": NaN}', "malformed_body"),
        (b'{"id": 1, "amount": 1} {}', "malformed_body"),
        (ORDER_TEXT.encode("latin-1"), "malformed_body"),
        (b'{"name": "\xff"}', "malformed_body"),
        (b'{"x": %s%s}' % (b"[" * 127, b"]" * 127), "too_large"),
        (b"[" * 100_000, "too_large"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_body_is_classified_with_expected_reason(fixture, body, expected):
    assert fixture.get_inline_outcome(body) == expected
    assert fixture.validate_inline(body).type == "order"


def test_valid_messages_share_one_result_instance(fixture):
    assert fixture.validate_inline(VALID_ORDER, message_id="a") is fixture.validate_inline(
        ORDER_TEXT.encode(), message_id="bcd"
    )


def test_invalid_utf8_in_envelope_reports_no_position(tmp_path):
    fixture = create_validator_fixture(tmp_path, {}, payload="/data")
    assert fixture.validate_inline(b'{"data": "\xff"}').error == "not valid UTF-8"


def test_missing_and_unknown_types_share_one_label(fixture):
    assert (
        fixture.get_inline_outcome(VALID_ORDER, type=None)
        == fixture.get_inline_outcome(VALID_ORDER, type=" ")
        == "missing_type"
    )
    result = fixture.validate_inline(VALID_ORDER, type=b"\xffinvented")
    assert (result.reason, result.type) == ("unknown_type", "(unknown)")
    assert result.declared_type == "\\xffinvented"


def test_forwarding_unknown_types_does_not_forward_missing_or_invalid_ones(tmp_path):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, unknown_type="forward")
    assert fixture.get_inline_outcome(b"not JSON", type="other") == "valid"
    assert fixture.get_inline_outcome(VALID_ORDER, type=None) == "missing_type"
    assert fixture.get_inline_outcome(INVALID_ORDER) == "schema_violation"


@pytest.mark.parametrize(
    ("locator", "build_type_fields"),
    [
        ("property:app_id", lambda name: ({}, {"app_id": name})),
        ("header:Kind", lambda name: ({}, {"headers": {"other": 1, "Kind": name}})),
        ("body:/kind", lambda name: ({"kind": name}, {})),
        ("body:/a~1b/1/kind", lambda name: ({"a/b": [0, {"kind": name}]}, {})),
        ("routing_key", lambda name: ({}, {"key": name})),
        ("exchange", lambda name: ({}, {"exchange": name})),
    ],
)
def test_every_locator_kind_reads_type(tmp_path, locator, build_type_fields):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, type=locator)
    for payload, name, expected in 2 * [
        (VALID_ORDER, "order", "valid"),
        (INVALID_ORDER, "order", "schema_violation"),
        (VALID_ORDER, "other", "unknown_type"),
        (VALID_ORDER, "", "missing_type"),
    ]:
        body_fields, properties = build_type_fields(name)
        assert fixture.get_inline_outcome(payload | body_fields, **properties) == expected
        assert read_locator(locator, make_message(payload | body_fields, **properties)) == (
            name or None
        )


def test_fixed_type_with_payload_pointer_needs_no_type_property(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, ORDER_SCHEMA, type="fixed:order", payload="/1/order"
    )
    assert fixture.get_inline_outcome([INVALID_ORDER, {"order": VALID_ORDER}], type=None) == "valid"
    assert (
        fixture.validate_inline([VALID_ORDER, {"order": INVALID_ORDER}]).error
        == "/amount: minimum: must be at least 0"
    )
    for malformed_body in (
        [VALID_ORDER],
        VALID_ORDER,
        5,
        b'["\xff", {"order": {"id": 1, "amount": 1}}]',
        b"5 5",
    ):
        assert fixture.get_inline_outcome(malformed_body) == "malformed_body"


@pytest.mark.parametrize(
    ("schema", "valid_payload", "invalid_payload"),
    [
        ({"multipleOf": 0.01}, 19.01, 19.011),
        ({"format": "date"}, "2024-02-29", "2024-02-30"),
        ({"format": "uuid"}, "7b3f9c2a-e41d-4f88-9b2a-1c0d5e6f7a8b", "7b3f9c2a"),
        ({"maximum": 2**64}, 2**64, 2**64 + 1),
        ({"pattern": "^(?!tmp)\\w+$"}, "order", "tmp1"),
        ({"pattern": "^[A-Z]{3}$"}, "EUR", "EUR\n"),
        ({"pattern": "^\\d+$"}, "123", "١٢٣"),
        ({"properties": {"a": {"default": 1}}, "required": ["a"]}, {"a": 2}, {}),
        ({"items": [{"type": "string"}]}, ["a", 1], [1]),
        (
            {
                "$schema": "https://json-schema.org/draft-04/schema",
                "minimum": 1,
                "exclusiveMinimum": True,
            },
            2,
            1,
        ),
    ],
)
def test_keyword_edge_cases_match_specification(
    tmp_path, engine, schema, valid_payload, invalid_payload
):
    fixture = create_validator_fixture(tmp_path, schema, engine=engine)
    assert (
        fixture.get_inline_outcome(valid_payload),
        fixture.get_inline_outcome(invalid_payload),
    ) == (
        "valid",
        "schema_violation",
    )


SECRET = "4111111111111111"


@pytest.mark.parametrize(
    ("schema", "body", "error"),
    [
        ({"required": ["id"]}, {SECRET: 1}, 'required: lacks the property "id"'),
        ({"maxLength": 3}, SECRET * 12_500, "maxLength: must have at most 3 characters"),
        ({"items": {"enum": ["a"]}}, ["a", SECRET], '/1: enum: must be one of ["a"]'),
        ({"additionalProperties": {"type": "null"}}, {SECRET: 1}, "/*: type: must be null"),
        (
            {"patternProperties": {"^4": {"properties": {"items": {"items": {"const": 1}}}}}},
            {SECRET: {"items": [SECRET]}},
            "/*/items/0: const: must be 1",
        ),
        (
            {"properties": {"properties": {"additionalProperties": {"$ref": "#/definitions/a"}}}}
            | {"definitions": {"a": {"properties": {"b/c": {"format": "date"}}}}},
            {"properties": {SECRET: {"b/c": SECRET}}},
            "/properties/*/b~1c: format: must be a valid date",
        ),
        (
            {"properties": {"a": {}}, "additionalProperties": False},
            {SECRET: 1},
            "additionalProperties: has a property that the schema does not allow",
        ),
        (
            {"additionalProperties": False},
            {SECRET: 1},
            "additionalProperties: has a property that the schema does not allow",
        ),
        (
            {"propertyNames": {"maxLength": 2}},
            {SECRET: 1},
            "propertyNames: has a property whose name is not allowed",
        ),
        (
            {"anyOf": [{"type": "null"}, {"properties": {"a": {"pattern": "^x"}}}]},
            {"a": SECRET},
            "/a: pattern: must match ^x (in the closest alternative of anyOf)",
        ),
        ({"oneOf": [{}, {}]}, SECRET, "oneOf: must match exactly one of the alternatives"),
        ({}, SECRET.encode() + b"x", "not valid JSON at line 1 column 17"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_error_contains_pointer_and_rule_but_no_payload_data(tmp_path, engine, schema, body, error):
    fixture = create_validator_fixture(tmp_path, schema, engine=engine)
    assert fixture.validate_inline(body).error == error
    assert SECRET not in repr(list_errors(fixture.validator, make_message(body)))


_KEYS = st.sampled_from([SECRET, "a", "items", "properties"])
_VALUES = st.recursive(
    st.sampled_from([SECRET, int(SECRET), None]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_KEYS, children, max_size=3),
    max_leaves=8,
)


def _build_parent_schemas(children):
    single_schema_keywords = (
        "additionalProperties unevaluatedProperties unevaluatedItems items contains"
    )
    return (
        st.dictionaries(
            st.sampled_from(f"{single_schema_keywords} propertyNames not if then else".split()),
            children,
        )
        | st.dictionaries(
            st.sampled_from(["properties", "patternProperties", "dependentSchemas"]),
            st.dictionaries(st.sampled_from(["a", "items", "properties", "1"]), children),
        )
        | st.dictionaries(
            st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]),
            st.lists(children, min_size=1, max_size=2),
        )
    )


_LEAF_SCHEMAS = [False, {"type": "array"}, {"const": 1}, {"maxLength": 1}, {"required": ["a"]}]


@given(
    _build_parent_schemas(
        st.recursive(st.sampled_from(_LEAF_SCHEMAS), _build_parent_schemas, max_leaves=4)
    ),
    st.lists(_VALUES, min_size=5, max_size=5),
)
def test_errors_contain_no_payload_key_or_value_for_any_schema(tmp_path_factory, schema, bodies):
    fixture = create_validator_fixture(
        tmp_path_factory.mktemp("s"), {"$schema": DRAFT_2020, **schema}
    )
    for body in bodies:
        assert SECRET not in repr(
            (fixture.validate_inline(body), list_errors(fixture.validator, make_message(body)))
        )


def test_list_errors_returns_all_errors_and_includes_keys_only_with_reveal(tmp_path):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA | {"additionalProperties": False})
    message = make_message({"id": "x", "amount": -1, "extra": 1})
    assert sorted(pointer for pointer, _ in list_errors(fixture.validator, message)) == [
        "",
        "/amount",
        "/id",
    ]
    assert len(list_errors(fixture.validator, message, limit=2)) == 2
    assert '"extra"' in repr(list_errors(fixture.validator, message, reveal=True))
    assert list_errors(fixture.validator, make_message(VALID_ORDER)) == []


ENCODING_CASES = [
    (gzip.compress, {"content_encoding": "gzip"}, "utf-8"),
    (zlib.compress, {"content_encoding": "deflate"}, "utf-8"),
    (gzip.compress, {"content_encoding": "gzip, UTF-8"}, "utf-8-sig"),
    (gzip.compress, {"content_encoding": "GZIP:ISO-8859-1"}, "latin-1"),
    (
        lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
        {"content_encoding": "gzip"},
        "utf-8",
    ),
    (bytes, {"content_type": 'text/plain; Charset="Windows-1252"'}, "cp1252"),
    (bytes, {"content_encoding": "utf-16"}, "utf-16"),
    (bytes, {"content_encoding": "UTF-16"}, "utf-16-be"),
    (bytes, {"content_type": "application/json;charset=utf-16"}, "utf-16-le"),
    (bytes, {"content_encoding": "utf-32le"}, "utf-32-le"),
    (bytes, {"content_encoding": "binary"}, "utf-8"),
    (bytes, {"content_encoding": "punycode"}, "utf-8"),
    (bytes, {"content_encoding": "us-ascii", "content_type": "text/plain"}, "utf-8"),
]


@pytest.mark.parametrize(("compress", "properties", "charset"), ENCODING_CASES)
def test_compression_and_charset_are_decoded_and_preserved_by_encode_body(
    tmp_path, compress, properties, charset
):
    fixture = create_validator_fixture(
        tmp_path, {"properties": {"name": {"enum": ["Zoë", "Łucja 🙂"]}}}
    )
    message = make_message(compress(ORDER_TEXT.encode(charset)), **properties)
    assert fixture.get_inline_outcome(message.body, **properties) == "valid"
    other = compress(ORDER_TEXT.replace("ë", "é").encode(charset))
    assert fixture.get_inline_outcome(other, **properties) == "schema_violation"

    changed = fixture.validator.body_accessor.decode_body(message) | {"name": "Łucja 🙂"}
    body = fixture.validator.body_accessor.encode_body(message, changed)
    assert body[:2] == message.body[:2]
    assert fixture.get_inline_outcome(body, **properties) == "valid"
    assert fixture.validator.body_accessor.decode_body(make_message(body, **properties)) == changed


def test_decode_and_encode_preserve_number_precision(fixture):
    message = make_message(
        b'{"a":0.1000000000000000000001,"b":123456789012345678901234567890,"c":19.01}'
    )
    document = fixture.validator.body_accessor.decode_body(message)
    assert (document["a"], document["c"]) == (Decimal("0.1000000000000000000001"), 19.01)
    assert fixture.validator.body_accessor.encode_body(message, document) == message.body
    with pytest.raises(ValueError, match="not valid JSON"):
        fixture.validator.body_accessor.decode_body(make_message(b"{x"))


def test_invalid_compression_or_charset_is_malformed_body(fixture):
    compressed = gzip.compress(ORDER_TEXT.encode())
    for body in (ORDER_TEXT.encode(), compressed[:-4], compressed + b"trailing", b""):
        assert fixture.get_inline_outcome(body, content_encoding="gzip") == "malformed_body"
    assert (
        fixture.get_inline_outcome(ORDER_TEXT.encode("utf-16")[:-1], content_encoding="utf-16")
        == "malformed_body"
    )


def test_body_limit_applies_before_and_after_decompression(tmp_path):
    fixture = create_validator_fixture(tmp_path, {}, limits={"body": "1kB"}, unknown_type="forward")
    for size, expected in ((1000, "valid"), (1001, "too_large")):
        body = b"1".ljust(size)
        assert (
            fixture.get_inline_outcome(body)
            == fixture.get_inline_outcome(body, type="other")
            == expected
        )
        assert fixture.get_inline_outcome(gzip.compress(body), content_encoding="gzip") == expected


async def test_gzip_bomb_is_rejected_without_full_decompression(tmp_path):
    bomb = gzip.compress(bytes(20 << 20)) * 50
    async with create_validator_fixture(tmp_path, {}) as fixture:
        tracemalloc.start()
        result = await fixture.validate_with_service(bomb, content_encoding="gzip")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (result.reason, result.type) == ("too_large", "order")
    assert peak < 64 << 20


V1, V2, V10 = ({"required": [name]} for name in ("one", "two", "ten"))


@pytest.fixture
def versioned_directory(tmp_path):
    return write_files(tmp_path, {"order/1.json": V1, "order/v2.json": V2, "order/10.json": V10})


def test_unversioned_message_matches_newest_accepting_version(versioned_directory):
    fixture = ValidatorFixture({"path": versioned_directory})
    assert fixture.validate_inline({"one": 1}).version == "1"
    assert fixture.validate_inline({"one": 1, "two": 1}).version == "2"
    assert fixture.validate_inline({"two": 1, "ten": 1}).version == "10"
    assert fixture.validate_inline({}).error == 'required: lacks the property "ten"'


@pytest.mark.parametrize("declared_version", [2, "2", "v2", "02", "2.0"])
def test_declared_version_selects_only_that_version(versioned_directory, declared_version):
    by_header = ValidatorFixture({"path": versioned_directory}, version="header:v")
    assert (
        by_header.validate_inline({"two": 1, "ten": 1}, headers={"v": declared_version}).version
        == "2"
    )
    assert (
        by_header.get_inline_outcome({"one": 1}, headers={"v": declared_version})
        == "schema_violation"
    )
    assert by_header.validate_inline({"one": 1}).version == "1"
    by_body = ValidatorFixture({"path": versioned_directory}, version="body:/v")
    assert by_body.validate_inline({"two": 1, "ten": 1, "v": declared_version}).version == "2"
    assert by_body.get_inline_outcome({"one": 1, "v": declared_version}) == "schema_violation"


def test_only_unregistered_version_has_status_version_not_found(versioned_directory):
    registry = {"path": versioned_directory, "versions": {"order": [2, 10]}}
    fixture = ValidatorFixture(registry, version="header:v", unknown_type="forward")
    for declared_version, expected_status in (
        (11, ValidationStatus.VERSION_NOT_FOUND),
        (1, ValidationStatus.INVALID),
        ("newest", ValidationStatus.INVALID),
        ({"a": 1}, ValidationStatus.INVALID),
    ):
        result = fixture.validate_inline({"one": 1}, headers={"v": declared_version})
        assert (result.reason, result.type, result.status) == (
            "unknown_type",
            "order",
            expected_status,
        )
    assert fixture.get_inline_outcome({"one": 1}) == "schema_violation"
    latest = ValidatorFixture({"path": versioned_directory, "versions": {"order": "latest"}})
    assert (latest.get_inline_outcome({"two": 1}), latest.get_inline_outcome({"ten": 1})) == (
        "schema_violation",
        "valid",
    )
