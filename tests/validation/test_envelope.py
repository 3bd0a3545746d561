"""Tests each envelope preset with messages in its framework's documented layout."""

import base64
import gzip
import json
import zlib
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.config.validation import EnvelopePresetName, ValidationSettings
from proxy.registry.errors import RegistryError
from proxy.validation.envelope import EnvelopeSelector, ExtractedPayload, extract_payload
from proxy.validation.envelope_presets import ENVELOPE_PRESETS
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    find_sensitive_pointers,
    list_errors,
    make_message,
    validate_without_worker,
    write_files,
)

STRUCTURED = {"content_type": "Application/CloudEvents+json; charset=utf-8"}
MASSTRANSIT = {"content_type": "application/vnd.masstransit+json"}
DOTNET = "Shop.Order, Shop, Version=1.0.0.0, Culture=neutral, PublicKeyToken=null"
GENERIC = "Shop.Box`1[[Shop.Order, Shop]]"


def encode_json(payload):
    return json.dumps(payload).encode()


def make_babelqueue_envelope(payload, **changes):
    envelope = {"job": "order", "trace_id": "t", "data": payload, "attempts": 0}
    envelope |= {"meta": {"id": "1", "schema_version": 1}} | changes
    return {key: value for key, value in envelope.items() if value is not None}


def make_header_properties(name, value, **other_headers):
    return {"headers": {name: value, **other_headers}}


# (format, type name, function from payload to body, properties)
PRESET_CASES = [
    ("plain", "order", encode_json, {"type": "order"}),
    ("babelqueue", "order", make_babelqueue_envelope, {}),
    (
        "babelqueue",
        "order",
        lambda payload: make_babelqueue_envelope(payload, job=" ", urn="order"),
        {},
    ),
    (
        "babelqueue",
        "order",
        lambda payload: make_babelqueue_envelope(payload, urn="other"),
        {"type": "other"},
    ),
    (
        "babelqueue",
        "order",
        lambda payload: (
            b"\xef\xbb\xbf" + json.dumps(make_babelqueue_envelope(payload), indent=2).encode()
        ),
        {},
    ),
    ("cloudevents", "order", lambda payload: {"type": "order", "data": payload}, STRUCTURED),
    (
        "cloudevents",
        "order",
        lambda payload: {
            "type": "order",
            "data_base64": base64.b64encode(encode_json(payload)).decode(),
        },
        STRUCTURED,
    ),
    ("cloudevents", "order", encode_json, make_header_properties("cloudEvents_type", "order")),
    ("cloudevents", "order", encode_json, make_header_properties("cloudEvents:type", "order")),
    ("celery", "order", encode_json, make_header_properties("task", "order")),
    (
        "celery",
        "order",
        lambda payload: zlib.compress(encode_json(payload)),
        make_header_properties("task", "order", compression="application/x-gzip"),
    ),
    (
        "spring",
        "com.shop.Order",
        lambda payload: gzip.compress(encode_json(payload)),
        make_header_properties("__TypeId__", "com.shop.Order") | {"content_encoding": "gzip:UTF-8"},
    ),
    (
        "masstransit",
        "urn:message:Shop:Order",
        lambda payload: {
            "messageType": ["urn:message:Shop:Rush", "urn:message:Shop:Order"],
            "message": payload,
        },
        MASSTRANSIT | make_header_properties("MT-MessageType", "other"),
    ),
    ("masstransit", "order", lambda payload: {"messageType": ["order"], "message": payload}, {}),
    (
        "masstransit",
        "urn:message:Shop:Order",
        encode_json,
        make_header_properties("MT-MessageType", "urn:message:Shop:Rush;urn:message:Shop:Order"),
    ),
    (
        "nservicebus",
        "Shop.Order",
        lambda payload: b"\xef\xbb\xbf" + encode_json(payload),
        make_header_properties("NServiceBus.EnclosedMessageTypes", f"Shop.Rush, Shop;{DOTNET}"),
    ),
    ("easynetq", "Shop.Order", encode_json, {"type": "Shop.Order, Shop"}),
    ("easynetq", GENERIC, encode_json, {"type": f"{GENERIC}, Shop"}),
    (
        "rebus",
        "Shop.Order",
        lambda payload: json.dumps(payload).encode("utf-16-le"),
        make_header_properties("rbs2-msg-type", "Shop.Order, Shop")
        | {"content_encoding": "utf-16"},
    ),
    (
        "symfony",
        "App\\Message\\Order",
        encode_json,
        make_header_properties("type", "App\\Message\\Order"),
    ),
    ("nestjs", "order", lambda payload: {"pattern": "order", "data": payload, "id": "7"}, {}),
    (
        "nestjs",
        '{"a":1,"cmd":"x"}',
        lambda payload: {"pattern": {"cmd": "x", "a": 1}, "data": payload},
        {},
    ),
    ("dramatiq", "order", lambda payload: {"actor_name": "order", **payload}, {}),
    ("watermill", "order", encode_json, make_header_properties("name", "order")),
    (
        "debezium",
        "shop.orders",
        lambda payload: {"schema": {}, "payload": payload},
        {"exchange": "shop.orders"},
    ),
]


def test_every_preset_is_a_format_setting_and_has_a_test_case():
    assert (
        ENVELOPE_PRESETS.keys()
        == set(get_args(EnvelopePresetName))
        == {case[0] for case in PRESET_CASES} | {"confluent"}
    )


@pytest.mark.parametrize(
    ("preset", "name", "body", "properties"), PRESET_CASES, ids=[case[0] for case in PRESET_CASES]
)
def test_preset_extracts_type_and_payload(tmp_path, preset, name, body, properties):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, name, format=preset)
    properties = {"type": None, **properties}
    for _ in range(2):
        valid_result, invalid_result = (
            fixture.validate_inline(body(payload), **properties)
            for payload in (VALID_ORDER, INVALID_ORDER)
        )
        assert (valid_result.is_accepted, valid_result.type) == (True, name)
        assert (invalid_result.reason, invalid_result.type, invalid_result.pointer) == (
            "schema_violation",
            name,
            "/amount",
        )


@pytest.mark.parametrize(
    ("preset", "name", "body", "properties"), PRESET_CASES, ids=[case[0] for case in PRESET_CASES]
)
def test_extract_payload_needs_no_catalog(preset, name, body, properties):
    selector = EnvelopeSelector(ValidationSettings(format=preset))
    message = make_message(body(VALID_ORDER), **{"type": None, **properties})
    extracted = extract_payload(selector, message, 1 << 20)
    assert name in extracted.schema_keys
    expected = {"actor_name": name, **VALID_ORDER} if preset == "dramatiq" else VALID_ORDER
    assert json.loads(extracted.payload) == expected


def test_extract_payload_returns_declared_version_or_confluent_prefix():
    selector = EnvelopeSelector(ValidationSettings(version="body:/v", payload="/data"))
    message = make_message(b'{"v": 1.10, "data": [1]}')
    assert extract_payload(selector, message, 100) == ExtractedPayload(["order"], "1.10", b"[1]")
    selector = EnvelopeSelector(ValidationSettings(format="confluent"))
    prefix = bytes([0, 0, 0, 0, 7])
    message = make_message(prefix + b"{}")
    assert extract_payload(selector, message, 100) == ExtractedPayload([prefix], None, b"{}")


@pytest.mark.parametrize(
    ("change", "pointer"),
    [
        ({"data": [1]}, "/data"),
        ({"data": None}, "/data"),
        ({"trace_id": " \t\n\v"}, "/trace_id"),
        ({"trace_id": ""}, "/trace_id"),
        ({"trace_id": 5}, "/trace_id"),
        ({"attempts": True}, "/attempts"),
        ({"attempts": 1.5}, "/attempts"),
        ({"attempts": None}, "/attempts"),
        ({"meta": {"schema_version": 10}}, "/meta/schema_version"),
        ({"meta": {"schema_version": "1"}}, "/meta/schema_version"),
        ({"meta": []}, "/meta/schema_version"),
    ],
)
def test_invalid_babelqueue_envelope_is_rejected_by_gate_and_sdk(tmp_path, change, pointer):
    from babelqueue import EnvelopeCodec

    envelope = make_babelqueue_envelope(VALID_ORDER, **change)
    result = create_validator_fixture(tmp_path, {}, format="babelqueue").validate_inline(envelope)
    assert (result.reason, result.type, result.pointer) == ("malformed_body", "order", pointer)
    assert not EnvelopeCodec.accepts(envelope)


def test_envelope_can_use_last_duplicate_key_and_rejects_invalid_json(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, ORDER_SCHEMA, format="nestjs", duplicate_keys="last"
    )
    prefix = b'{"pattern": "order", "data": %s, ' % encode_json(VALID_ORDER)
    assert (
        fixture.get_inline_outcome(prefix + b'"d\\u0061ta": %s}' % encode_json(INVALID_ORDER))
        == "schema_violation"
    )
    assert fixture.get_inline_outcome(prefix + b'"pattern": "other"}') == "unknown_type"
    for suffix in (b'"x": NaN}', b'"x": "\xff"}', b'"x": 1} 1', b'"x": [1,]}'):
        assert fixture.get_inline_outcome(prefix + suffix) == "malformed_body"
    assert fixture.get_inline_outcome(prefix + b'"x": ' + b"[" * 1_000_000) == "too_large"
    # This depth fits on the stack, so the parser reaches the truncated end.
    assert fixture.get_inline_outcome(prefix + b'"x": ' + b"[" * 100_000) == "malformed_body"


def test_cloudevent_without_data_is_validated_as_null(tmp_path):
    write_files(tmp_path, {"ping.json": {"type": "null"}})
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, format="cloudevents")
    assert fixture.get_inline_outcome({"type": "ping"}, **STRUCTURED) == "valid"
    assert fixture.get_inline_outcome({"type": "order"}, **STRUCTURED) == "schema_violation"
    both = {"type": "order", "data": VALID_ORDER, "data_base64": "e30="}
    assert fixture.get_inline_outcome(both, **STRUCTURED) == "malformed_body"
    assert fixture.get_inline_outcome({"type": "order", "data": VALID_ORDER}) == "missing_type"


def test_celery_built_in_tasks_need_no_schema(tmp_path):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, format="celery")
    assert (
        fixture.get_inline_outcome(
            [[], {}, {}], **make_header_properties("task", "celery.chord_unlock")
        )
        == "valid"
    )
    assert (
        fixture.get_inline_outcome([[], {}, {}], **make_header_properties("task", "shop.other"))
        == "unknown_type"
    )


def test_settings_override_preset_type_and_payload(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, ORDER_SCHEMA, format="debezium", type="routing_key", payload=""
    )
    assert fixture.get_inline_outcome(VALID_ORDER, key="order") == "valid"
    assert fixture.validator.body_accessor.get_payload_pointer(make_message(VALID_ORDER)) == ""
    celery_fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, format="celery", payload="/1")
    assert (
        celery_fixture.get_inline_outcome(
            [[], VALID_ORDER, {}], **make_header_properties("task", "order")
        )
        == "valid"
    )


def test_unusable_validation_settings_raise_registry_error(tmp_path):
    service = create_validator_fixture(tmp_path, {}).service
    with pytest.raises(RegistryError, match=r"needs registry\.url"):
        service.create_validator(ValidationSettings(format="confluent"))
    with pytest.raises(RegistryError, match="quote"):
        service.create_validator(ValidationSettings(payload='/a"b'))


_ENVELOPE_KEYS = "job urn type pattern messageType data message payload meta data_base64 v".split()  # noqa: SIM905
_JSON_BODIES = st.recursive(
    st.sampled_from(["order", "", "\ud800", 1, 1e300, 10**5000 // 10**4000, None, True]),
    lambda children: (
        st.lists(children, max_size=2)
        | st.dictionaries(st.sampled_from(_ENVELOPE_KEYS), children, max_size=4)
    ),
    max_leaves=8,
).map(encode_json)
_HEADER_NAMES = ["task", "compression", "type", "MT-MessageType", "ce-type", "rbs2-msg-type"]


@pytest.fixture(scope="module")
def preset_fixtures(tmp_path_factory):
    schema = ORDER_SCHEMA | {"additionalProperties": {"x-gdpr-sensitive": True}}
    directory = write_files(tmp_path_factory.mktemp("schemas"), {"order/1.json": schema})
    override_sets = [{"type": "fixed:order", "version": "body:/v"}, {}]
    return [
        ValidatorFixture({"path": directory}, format=preset, **overrides)
        for preset in ENVELOPE_PRESETS
        for overrides in override_sets[: 1 if preset == "confluent" else 2]
    ]


@given(
    _JSON_BODIES | _JSON_BODIES.map(gzip.compress) | st.binary(max_size=20),
    st.sampled_from([None, None, "gzip", "utf-16", b"\xff"]),
    st.sampled_from([None, *STRUCTURED.values(), *MASSTRANSIT.values(), b"charset=\xff"]),
    st.dictionaries(
        st.sampled_from(_HEADER_NAMES), st.sampled_from(["order", b"\xff", 1, [1], {}, None])
    ),
)
def test_arbitrary_message_gets_final_result_in_every_format(
    preset_fixtures, body, encoding, content_type, header_table
):
    message = make_message(
        body, content_encoding=encoding, content_type=content_type, headers=header_table
    )
    for validator in (fixture.validator for fixture in preset_fixtures):
        result = validate_without_worker(validator, message)
        assert result.is_accepted != bool(result.reason)
        assert bool(list_errors(validator, message)) != result.is_accepted
        assert all(
            pointer[:1] in "/" for pointer in find_sensitive_pointers(validator, message) or ()
        )
