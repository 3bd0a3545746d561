"""Validations that are too slow for the event loop."""

import asyncio
import contextlib
import gzip
import json
import sys

import psutil
import pytest

from proxy.schemas import cpu_budget
from proxy.schemas.base import TOO_COMPLEX_MESSAGE
from proxy.schemas.json_schema.compiler import may_backtrack
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.validation_service import worker_pool
from testkit.polling import wait_until
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    ENGINES,
    INVALID_ORDER,
    SLOW_FASTJSONSCHEMA_SCHEMA,
    VALID_ORDER,
    create_validator_fixture,
    get_outcome,
    make_message,
)

PADDING = {"pad": "x" * (2 << 20)}


def list_worker_processes():
    workers = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if (
                child.status() != "zombie"
                and "proxy.validation_service.worker_process" in child.cmdline()
            ):
                workers.append(child)
    return workers


@pytest.mark.parametrize("engine", ENGINES)
async def test_large_body_is_validated_in_worker_with_same_result(tmp_path, engine):
    async with create_validator_fixture(tmp_path, ORDER_SCHEMA, engine=engine) as fixture:
        assert fixture.get_inline_outcome(VALID_ORDER | PADDING) == "pending"
        compressed_body = gzip.compress(json.dumps(VALID_ORDER | PADDING).encode())
        valid, compressed, invalid, malformed = await asyncio.gather(
            fixture.validate_with_service(VALID_ORDER | PADDING, 0),
            fixture.validate_with_service(compressed_body, 0, content_encoding="gzip"),
            fixture.validate_with_service(INVALID_ORDER | PADDING, 0),
            fixture.validate_with_service(json.dumps(PADDING).encode()[:-1], 0),
        )
        assert valid is compressed is fixture.validate_inline(VALID_ORDER)
        assert (invalid.reason, invalid.error) == (
            "schema_violation",
            fixture.validate_inline(INVALID_ORDER).error,
        )
        assert malformed.reason == "malformed_body"
        assert len(list_worker_processes()) == 1
    assert not list_worker_processes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
async def test_large_invalid_body_is_explained_within_memory_limit(tmp_path):
    body = b"[" + b'{"sku": "AB-12345", "qty": 2},' * 350_000 + b"1]"
    async with create_validator_fixture(tmp_path / "a", {"items": {"type": "object"}}) as fixture:
        assert (await fixture.validate_with_service(body)).error == "/350000: type: must be object"
    async with create_validator_fixture(tmp_path / "b", {"maxItems": 5}) as fixture:
        result = await fixture.validate_with_service(body)
        assert (result.reason, result.rule) == ("schema_violation", TOO_COMPLEX_MESSAGE)
        assert (await fixture.validate_with_service([PADDING])).is_accepted


async def test_pattern_exceeding_step_limit_rejects_message_even_under_not(tmp_path):
    async with create_validator_fixture(tmp_path, {"not": {"pattern": r"^(a+)+\1$"}}) as fixture:
        result = await fixture.validate_with_service("a" * 60 + "!")
    assert result.rule == "pattern: takes too many steps to match"


def test_nested_quantifiers_do_not_block_default_engine(tmp_path):
    fixture = create_validator_fixture(tmp_path, {"pattern": "^(a+)+$"})
    assert fixture.get_inline_outcome("a" * 200_000 + "!") == "schema_violation"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("^(a+)+$", False),
        (r"^(?:a|b)\\1$", False),
        (r"^(?=.*\d)(?![()])(?!\s*$).{8,}$", False),
        ("(?=.*x)a", True),
        ("^(?=a)b|(?=.*x)a", True),
        ("^((?!.*x).)*$", True),
        (r"^(a+)+\1$", True),
    ],
)
def test_may_backtrack_classifies_patterns(pattern, expected):
    assert may_backtrack(pattern) == expected


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        ({"pattern": "(?=.*x)a"}, "a" * 900_000),
        ({"uniqueItems": True}, [10**30 + index for index in range(30_000)]),
    ],
    ids=["look-ahead", "uniqueItems"],
)
async def test_validation_exceeding_time_limit_is_too_large(tmp_path, monkeypatch, schema, body):
    monkeypatch.setattr(worker_pool, "CPU_LIMIT_SECONDS", 0.2)
    async with create_validator_fixture(tmp_path, schema) as fixture:
        assert fixture.get_inline_outcome(body) == "pending"
        result = await fixture.validate_with_service(body)
        assert (result.reason, result.rule) == ("too_large", "takes more than 0.2 s to validate")
        assert (await fixture.validate_with_service(PADDING)).is_accepted


async def test_fastjsonschema_is_interrupted_inline_and_completes_in_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("proxy.schemas.json_schema.fastjsonschema_engine.CPU_BUDGET_SECONDS", 0.01)
    async with create_validator_fixture(
        tmp_path, SLOW_FASTJSONSCHEMA_SCHEMA, engine="fastjsonschema"
    ) as fixture:
        assert fixture.get_inline_outcome([0]) == "valid"
        assert fixture.get_inline_outcome([299] * 200) == "pending"
        assert get_outcome(await fixture.validate_with_service([299] * 200)) == "valid"
        assert fixture.get_inline_outcome([299] * 10_000) == "pending"
        monkeypatch.setattr(worker_pool, "CPU_LIMIT_SECONDS", 0.1)
        result = await fixture.validate_with_service([299] * 10_000)
        assert (result.reason, result.rule) == ("too_large", "takes more than 0.3 s to validate")


async def test_batch_of_small_expensive_messages_exceeds_inline_cpu_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_budget, "CPU_BUDGET_SECONDS", 0.005)
    body = gzip.compress(b"[" + b"0," * 400_000 + b"0]")
    async with create_validator_fixture(tmp_path, {}) as fixture:
        outcomes = [fixture.get_inline_outcome(body, content_encoding="gzip") for _ in range(20)]
        assert "pending" in outcomes
        assert (await fixture.validate_with_service(body, content_encoding="gzip")).is_accepted


RECURSIVE_SCHEMA = {
    "anyOf": [
        {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 5},
    ]
}


@pytest.mark.parametrize("draft", [6, 7, 20])
async def test_recursive_schema_does_not_block_error_reporting(tmp_path, draft):
    fixture = create_validator_fixture(tmp_path, {"$schema": DRAFT_URIS[draft], **RECURSIVE_SCHEMA})
    body, rule = b"[" * 120 + b"1" + b"]" * 120, "anyOf: matches none of the alternatives"
    assert fixture.validate_inline(body).error == rule
    async with fixture:
        assert await fixture.service.list_errors(fixture.validator, make_message(body)) == [
            ("", rule)
        ]


async def test_error_inside_large_optional_value_has_pointer(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, {"anyOf": [{"items": {"type": "string"}}, {"type": "null"}]}
    )
    async with fixture:
        result = await fixture.validate_with_service(["a", *[1] * 100_000])
    assert result.error == "/1: type: must be string"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("number", [b"9" * 5000, b"1e" + b"9" * 30, b"1e999999"], ids=len)
async def test_huge_number_is_schema_violation_without_leaking_value(tmp_path, engine, number):
    fixture = create_validator_fixture(tmp_path, {"maximum": 5, "multipleOf": 0.01}, engine=engine)
    async with fixture:
        result = await fixture.validate_with_service(number)
        assert result.reason == "schema_violation" and "9999" not in result.error
        assert await fixture.service.list_errors(fixture.validator, make_message(number))


async def test_killed_worker_is_replaced_and_idle_worker_exits(tmp_path, monkeypatch):
    async with create_validator_fixture(tmp_path, ORDER_SCHEMA) as fixture:
        assert (await fixture.validate_with_service(VALID_ORDER | PADDING)).is_accepted
        [process] = list_worker_processes()
        process.kill()
        monkeypatch.setattr(worker_pool, "IDLE_TIMEOUT", 0.01)
        assert (await fixture.validate_with_service(VALID_ORDER | PADDING)).is_accepted
        await asyncio.to_thread(
            wait_until, lambda: not psutil.Process().children() or not list_worker_processes()
        )


async def test_worker_start_failure_leaves_message_pending(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    async with create_validator_fixture(tmp_path, ORDER_SCHEMA) as fixture:
        assert get_outcome(await fixture.validate_with_service(VALID_ORDER | PADDING)) == "pending"
