"""The bound on the time of a validation step, which decides what runs on the event loop."""

import math
import subprocess
import sys

import pytest

from proxy.schemas.json_schema.cost import has_extreme_number
from proxy.schemas.json_schema.pattern_cost import count_active_states
from proxy.validation_service import worker_pool
from testkit.tool_installer import ROOT
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import VALID_ORDER, create_validator_fixture, make_message


def test_fuzzer_finds_no_step_that_blocks_event_loop():
    command = [sys.executable, "-m", "scripts.fuzz_limits", "--count", "60"]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert int(completed.stdout.split()[0]) > 60


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        ({"uniqueItems": True}, b"[%b]" % b",".join(b"1e-%d" % (400 + n) for n in range(200))),
        ({"uniqueItems": True}, [2**63 + index for index in range(3000)]),
        ({"items": {"multipleOf": 0.01}}, b"[%b1]" % (b"1e9999," * 10_000)),
        ({"items": {"enum": [index + 0.5 for index in range(2000)]}}, [1999.5] * 200),
        ({"additionalProperties": {"const": 1}}, b'{"a": 1e-9999}'),
        ({"pattern": "a.{1000}c"}, "ab" * 50_000),
        ({"items": {"not": {"pattern": r"^(a+)+\1$"}}}, ["a" * 17 + "!"] * 50),
        ({"maxItems": 1}, [[[[[[[[0]]]]]]]] * 50_000),
    ],
    ids=[
        "exponents",
        "collisions",
        "multipleOf",
        "enum",
        "const",
        "states",
        "backtracking",
        "error",
    ],
)
def test_slow_validation_is_deferred_to_worker(tmp_path, schema, body):
    assert create_validator_fixture(tmp_path, schema).get_inline_outcome(body) == "pending"


def test_ordinary_payloads_are_validated_inline(tmp_path):
    line_properties = {
        "sku": {"pattern": r"^[A-Z]{2}-\d{5}$"},
        "quantity": {"type": "integer", "minimum": 1},
        "price": {"minimum": 0, "multipleOf": 0.01},
        "parts": {"$ref": "#"},
    }
    fixture = create_validator_fixture(tmp_path, {"items": {"properties": line_properties}})
    line = {"sku": "AB-12345", "quantity": 2, "price": 9.5, "trace": "4e123" + "7" * 30}
    assert fixture.get_inline_outcome([line] * 500) == "valid"
    assert fixture.get_inline_outcome([line, line | {"quantity": 0}]) == "schema_violation"


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b'{"a": [1.5, -2, 1e9, true, false], "b": "4e123", "c": "123456789012345678901"}', False),
        (b"1e-400", True),
        (b'{"a":1E+400\n}', True),
        (b"[9223372036854775809]", True),
        (b"[1.00000000000000000001e1]", True),
    ],
)
def test_has_extreme_number(payload, expected):
    assert has_extreme_number(payload) is expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^[A-Z]{2}-\d{5}$", 1),
        ("^.{1,255}$", 2),
        ("a.{1000}", 1002),
        ("^a*b{100}", 101),
        ("^a{100}|b", 103),
        ("(a{10}b){10}", 111),
        (r"[{(]\{9}", 5),
        ("(?=.*x)a", math.inf),
    ],
)
def test_count_active_states(pattern, expected):
    assert count_active_states(pattern) == expected


async def test_small_input_is_inspected_without_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    schema = {**ORDER_SCHEMA, "properties": {"id": {"type": "string", "x-gdpr-sensitive": True}}}
    async with create_validator_fixture(tmp_path, schema) as fixture:
        message = make_message({"id": 1})
        assert len(await fixture.service.list_errors(fixture.validator, message)) == 2
        assert await fixture.service.find_sensitive_pointers(fixture.validator, message) == ["/id"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
async def test_small_payload_that_exceeds_small_worker_moves_to_large_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "SMALL_WORKER_MEMORY_LIMIT", 1 << 20)
    schema = {**ORDER_SCHEMA, "patternProperties": {"(?=.*x)a": {}}}
    async with create_validator_fixture(tmp_path, schema) as fixture:
        result = await fixture.validate_with_service(VALID_ORDER | {"pad": [[0]] * 40_000})
    assert result.is_accepted


def test_known_layout_does_not_admit_slow_numbers(tmp_path):
    fixture = create_validator_fixture(tmp_path, {"items": {"multipleOf": 0.01}})
    for _ in range(40):
        assert fixture.get_inline_outcome(b"[%b1]" % (b"1.25," * 4000)) == "valid"
    for number in (b"1e99", b"1." + b"0" * 30):
        for _ in range(100):
            assert fixture.get_inline_outcome(b"[%b1]" % (b"%b," % number * 4000)) == "pending"


@pytest.mark.parametrize(
    ("keywords", "body", "expected_rule"),
    [
        ({}, b'\xef\xbb\xbf {"a":1,"b":1}', "additionalProperties"),
        ({"required": ["a"]}, b'{"b":1}', "required"),
        ({}, b'{"\\u0061":"text"}', "type"),
        ({"type": "object"}, b"[1]", "type"),
        ({"patternProperties": {"^b": True}}, b'{"b":1,"a":"text"}', "type"),
    ],
)
def test_root_key_check_reports_only_real_violations(tmp_path, keywords, body, expected_rule):
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": False} | keywords
    result = create_validator_fixture(tmp_path, schema).validate_inline(body)
    assert result.rule.partition(":")[0] == expected_rule
