"""The ValidationService operations other than a single validation."""

import sys

import pytest

from proxy.validation_service import worker_pool
from testkit.fake_registry import FakeSchemaRegistry
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    ENGINES,
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    make_message,
)

QUADRATIC_SCHEMA = {"uniqueItems": True}
LARGE_NUMBERS = [10**30 + index for index in range(30_000)]


async def list_errors(fixture, body):
    return await fixture.service.list_errors(fixture.validator, make_message(body))


async def find_sensitive_pointers(fixture, body, **properties):
    message = make_message(body, **properties)
    return await fixture.service.find_sensitive_pointers(fixture.validator, message)


@pytest.mark.parametrize("engine", ENGINES)
async def test_list_errors_returns_every_error(tmp_path, engine):
    async with create_validator_fixture(tmp_path, ORDER_SCHEMA, engine=engine) as fixture:
        errors = await list_errors(fixture, {"amount": -1})
        assert sorted(pointer for pointer, _ in errors) == ["", "/amount"]
        assert await list_errors(fixture, VALID_ORDER) == []
        assert await list_errors(fixture, b"{") == [("", fixture.validate_inline(b"{").rule)]


async def test_list_errors_exceeding_time_limit_returns_first_error(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "CPU_LIMIT_SECONDS", 0.2)
    schema = {"items": [{"type": "string"}, QUADRATIC_SCHEMA, False]}
    async with create_validator_fixture(tmp_path, schema) as fixture:
        assert len(await list_errors(fixture, [1, [], 1])) == 2
        errors = await list_errors(fixture, [1, LARGE_NUMBERS, 1])
        assert errors == [("/0", "type: must be string")]


async def test_find_sensitive_pointers_returns_more_than_one_pipe_buffer(tmp_path):
    async with create_validator_fixture(tmp_path, {"items": {"x-gdpr-sensitive": True}}) as fixture:
        pointers = await find_sensitive_pointers(fixture, [0.5] * 20_000)
        assert sorted(pointers) == sorted(f"/{index}" for index in range(20_000))
        assert await find_sensitive_pointers(fixture, [1], type="unknown") is None
        assert await find_sensitive_pointers(fixture, b"[") is None


@pytest.mark.parametrize("failure", ["time limit", "worker cannot start"])
async def test_failed_sensitive_field_search_masks_whole_body(tmp_path, monkeypatch, failure):
    if failure == "time limit":
        monkeypatch.setattr(worker_pool, "CPU_LIMIT_SECONDS", 0.05)
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    schema = {"patternProperties": {"(?=.*x)a": {"x-gdpr-sensitive": True}}}
    body = {"a" * 200_000 + str(index): 1 for index in range(20)}
    async with create_validator_fixture(tmp_path, schema) as fixture:
        assert await find_sensitive_pointers(fixture, body) == [""]


async def test_validate_with_retries_reports_errors_until_registry_recovers():
    with FakeSchemaRegistry() as server:
        server.register_schema("order", ORDER_SCHEMA)
        server.response_override = lambda path: (403, "Forbidden")
        errors = []

        def record_error(error):
            errors.append(str(error))
            server.end_outage()

        async with ValidatorFixture({"url": server.url}) as fixture:
            result = await fixture.service.validate_with_retries(
                fixture.validator, make_message(INVALID_ORDER), 20, 0.05, record_error
            )
    assert result.reason == "schema_violation"
    assert errors and all("HTTP 403" in error for error in errors)
