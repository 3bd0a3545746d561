"""Control messages, batches, collections and compression, as the frameworks send them."""

import gzip
import json
import re
from compression import zstd
from pathlib import Path
from random import Random

import pytest

from proxy.validation.content_encoding import decompress_body
from tests.environment import ORDER_SCHEMA, make_route
from tests.validation import celery_app
from tests.validation.helpers import (
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    make_message,
    write_files,
)

VALID, INVALID = (json.dumps(order).encode() for order in (VALID_ORDER, INVALID_ORDER))
AMOUNT_ERROR = "/amount: minimum: must be at least 0"
BATCH_HEADERS = {"__TypeId__": "order", "springBatchFormat": "lengthHeader4"}
LIST_HEADERS = {"__TypeId__": "java.util.ArrayList", "__ContentTypeId__": "order"}
MAP_HEADERS = LIST_HEADERS | {"__TypeId__": "java.util.HashMap", "__KeyTypeId__": "String"}
FAULT_TYPES = ["urn:message:MassTransit:Fault[[Shop:Order]]", "urn:message:MassTransit:Fault"]


def encode_batch(*parts):
    return b"".join(len(part).to_bytes(4) + part for part in parts)


@pytest.mark.parametrize(
    ("preset", "body", "properties", "expected"),
    [
        ("debezium", b"default", {"exchange": "order"}, "valid"),
        ("debezium", b"defaults", {"exchange": "order"}, "malformed_body"),
        ("plain", b"default", {}, "malformed_body"),
        ("debezium", {"payload": {"ts_ms": 1}}, {"exchange": "__debezium-heartbeat.a"}, "valid"),
        ("nservicebus", b"", {"headers": {"NServiceBus.ControlMessage": "True"}}, "valid"),
        ("nservicebus", b"{}", {"headers": {"NServiceBus.ControlMessage": "True"}}, "missing_type"),
        ("nservicebus", b"", {"headers": {"NServiceBus.ControlMessage": "False"}}, "missing_type"),
        ("masstransit", {"messageType": FAULT_TYPES, "message": {}}, {}, "valid"),
        ("masstransit", {"messageType": [*FAULT_TYPES, "a"], "message": {}}, {}, "unknown_type"),
        ("easynetq", b"", {"headers": {"IsFaulted": True}}, "malformed_body"),
        (
            "rebus",
            gzip.compress(INVALID, mtime=0),
            {"headers": {"rbs2-msg-type": "order, Shop", "rbs2-content-encoding": "gzip"}},
            "schema_violation",
        ),
    ],
)
def test_preset_accepts_only_its_control_messages(tmp_path, preset, body, properties, expected):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, format=preset)
    assert fixture.get_inline_outcome(body, **properties) == expected


def test_debezium_tombstone_passes_with_overridden_type_and_payload(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, ORDER_SCHEMA, format="debezium", type="fixed:order", payload=""
    )
    assert fixture.get_inline_outcome(b"default") == "valid"
    assert fixture.get_inline_outcome(INVALID) == "schema_violation"


@pytest.mark.parametrize(
    ("headers", "body", "expected_error"),
    [
        (BATCH_HEADERS, encode_batch(VALID, b"\xef\xbb\xbf" + VALID), ""),
        (BATCH_HEADERS, encode_batch(VALID, INVALID), f"/1{AMOUNT_ERROR}"),
        (BATCH_HEADERS, encode_batch(VALID, VALID + b"," + VALID), "/1: not valid JSON at byte 25"),
        (BATCH_HEADERS, encode_batch(b""), "/0: not valid JSON: empty or truncated"),
        (BATCH_HEADERS, encode_batch(b'{"a":1,"a":2}'), "a duplicate key at line 1 column 13"),
        (BATCH_HEADERS, encode_batch(VALID)[:-1], "the batch is truncated"),
        (BATCH_HEADERS, encode_batch(VALID) + b"\0", "the batch is truncated"),
        (BATCH_HEADERS, b"", "the batch is truncated"),
        (BATCH_HEADERS, encode_batch(*[b"1"] * 10_001), "more than 10000 batch parts"),
        (LIST_HEADERS, [VALID_ORDER] * 2, ""),
        (LIST_HEADERS, [], ""),
        (LIST_HEADERS, [VALID_ORDER, INVALID_ORDER], f"/1{AMOUNT_ERROR}"),
        (LIST_HEADERS, VALID_ORDER, "type: must be an array"),
        (LIST_HEADERS | {"__TypeId__": "Other"}, [], "the registry has no schema for this type"),
        (LIST_HEADERS | {"__TypeId__": "order"}, INVALID_ORDER, AMOUNT_ERROR),
        ({"__TypeId__": "[Lorder;"}, [INVALID_ORDER], f"/0{AMOUNT_ERROR}"),
        (MAP_HEADERS, {"a": VALID_ORDER}, ""),
        (MAP_HEADERS, {"secret": INVALID_ORDER}, f"/*{AMOUNT_ERROR}"),
        (
            BATCH_HEADERS | LIST_HEADERS,
            encode_batch(b"[]", b"[%b]" % INVALID),
            f"/1/0{AMOUNT_ERROR}",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_spring_container_is_valid_if_every_element_is(tmp_path, headers, body, expected_error):
    fixture = create_validator_fixture(tmp_path, ORDER_SCHEMA, format="spring")
    result = fixture.validate_inline(body, headers=headers)
    assert (result.is_accepted, result.error) == (not expected_error, expected_error)


async def test_worker_validates_large_batch_whose_parts_have_different_versions(tmp_path):
    write_files(tmp_path, {"order/1.json": {"type": "string"}, "order/2.json": ORDER_SCHEMA})
    parts = [VALID, b'"%b"' % (b"a" * 1000)] * 1200
    async with ValidatorFixture({"path": tmp_path}, format="spring") as fixture:
        result = await fixture.validate_with_service(encode_batch(*parts), headers=BATCH_HEADERS)
        assert (result.status, result.type) == ("valid", "order")
        message = make_message(encode_batch(*parts, INVALID, INVALID), headers=BATCH_HEADERS)
        errors = await fixture.service.list_errors(fixture.validator, message)
        assert [pointer for pointer, _ in errors] == ["/2400/amount", "/2401/amount"]
        # None makes `dlq show` withhold the body.
        assert await fixture.service.find_sensitive_pointers(fixture.validator, message) is None


def test_patched_batch_keeps_its_framing_charset_and_compression(tmp_path):
    validator = create_validator_fixture(tmp_path, {}, format="spring").validator
    body = zstd.compress(encode_batch(b'"\xe9"', b"1"))
    message = make_message(body, headers=BATCH_HEADERS, content_encoding="zstd:ISO-8859-1")
    assert validator.body_accessor.decode_body(message) == ["é", 1]
    patched = validator.body_accessor.encode_body(message, ["é", 22])
    assert zstd.decompress(patched) == encode_batch(b'"\xe9"', b"22")


def test_zstd_body_is_validated_within_size_limit(tmp_path):
    write_files(tmp_path, {"order.json": ORDER_SCHEMA})
    fixture = ValidatorFixture({"path": tmp_path}, {"body": "10kB"})
    skippable_frame = b"\x50\x2a\x4d\x18\x01\0\0\0x"
    for body, expected in [
        (zstd.compress(VALID.ljust(10_000)), "valid"),
        (skippable_frame + zstd.compress(VALID[:5]) + zstd.compress(VALID[5:]), "valid"),
        (zstd.compress(INVALID), "schema_violation"),
        (zstd.compress(VALID.ljust(10_001)), "too_large"),
        (zstd.compress(bytes(100 << 20)), "too_large"),
        (skippable_frame * 257, "too_large"),
        (zstd.compress(VALID)[:-1], "malformed_body"),
        (zstd.compress(VALID) + b"trailing", "malformed_body"),
    ]:
        assert fixture.get_inline_outcome(body, content_encoding="zstd") == expected


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_members_are_decompressed_across_input_chunks(compress):
    random = Random(1)
    members = [random.randbytes(size) + bytes(size) for size in (0, 1, 200_000, 65_500, 3)]
    body, expected = b"".join(map(compress, members)), b"".join(members)
    assert decompress_body(body, len(expected)) == expected
    assert decompress_body(body, len(expected) - 1) is None


def test_manual_celery_schema_accepts_arguments_by_position_and_by_name(environment):
    manual = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text()
    environment.write_schema("shop.add", json.loads(re.search(r"```json(.*?)```", manual, re.S)[1]))
    environment.bind_queue("tasks")
    environment.start_gate(routes=[make_route(format="celery")])
    with celery_app.make_app(environment.url, environment.directory) as app:
        task = app.tasks["shop.add"]
        calls = [((1, 2), {}), ((1,), {"y": 2}), ((), {"x": 1, "y": 2})]
        invalid_calls = [(("1", 2), {}), ((1,), {"y": "2"}), ((), {"x": 1}), ((1,), {})]
        for args, kwargs in calls + invalid_calls:
            app.send_task(task.name, args, kwargs, compression="zstd")
    for queue, expected in (("tasks", calls), ("orders.dead", invalid_calls)):
        messages = environment.consume_messages(queue, len(expected))
        received = [json.loads(zstd.decompress(body))[:2] for _, _, body in messages]
        assert received == [[list(args), kwargs] for args, kwargs in expected]
