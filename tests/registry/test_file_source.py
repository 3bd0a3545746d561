import asyncio

import pytest

from proxy.common import time_slicing
from proxy.registry import file_source, metrics
from proxy.schemas.result import ValidationStatus
from testkit.polling import wait_until
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    write_files,
)


@pytest.fixture(autouse=True)
def _shorten_poll_interval(monkeypatch):
    monkeypatch.setattr(file_source, "POLL_INTERVAL", 0.02)


def swap_symlink(symlink, target):
    symlink.with_name("..next").symlink_to(target)
    symlink.with_name("..next").rename(symlink)


async def test_configmap_symlink_swap_triggers_reload(tmp_path, watch_schemas):
    write_files(tmp_path, {"..1/order.json": ORDER_SCHEMA, "..2/order.json": {"required": ["x"]}})
    swap_symlink(tmp_path / "..data", "..1")
    (tmp_path / "order.json").symlink_to("..data/order.json")
    async with watch_schemas(ValidatorFixture({"path": tmp_path})) as fixture:
        assert (fixture.service.type_names, fixture.get_inline_outcome(VALID_ORDER)) == (
            ["order"],
            "valid",
        )
        [before] = metrics.INFO.series_by_labels
        swap_symlink(tmp_path / "..data", "..2")
        await asyncio.to_thread(
            wait_until, lambda: fixture.get_inline_outcome(VALID_ORDER) == "schema_violation"
        )
        [after] = metrics.INFO.series_by_labels
    assert before != after


async def test_directory_symlink_swap_triggers_reload(tmp_path, watch_schemas):
    write_files(
        tmp_path, {"1/order.json": ORDER_SCHEMA, "2/order.json": ORDER_SCHEMA, "2/b.json": {}}
    )
    swap_symlink(tmp_path / "current", "1")
    async with watch_schemas(
        ValidatorFixture({"path": tmp_path / "current"}, type="routing_key")
    ) as fixture:
        valid_result = fixture.validate_inline(VALID_ORDER, key="order")
        assert fixture.get_inline_outcome(VALID_ORDER, key="b") == "unknown_type"
        swap_symlink(tmp_path / "current", "2")
        await asyncio.to_thread(
            wait_until, lambda: fixture.get_inline_outcome(VALID_ORDER, key="b") == "valid"
        )
        assert fixture.validate_inline(VALID_ORDER, key="order") is valid_result
        assert metrics.SCHEMAS.value == 2


@pytest.mark.parametrize("failure", ["corrupt", "empty", "move"])
async def test_invalid_update_keeps_previous_schemas(tmp_path, watch_schemas, failure):
    directory = tmp_path / "schemas"
    async with watch_schemas(create_validator_fixture(directory, ORDER_SCHEMA)) as fixture:
        error_count = metrics.ERRORS.value
        if failure == "corrupt":
            write_files(directory, {"other.json": b"{", "order.json": {}})
        elif failure == "empty":
            (directory / "order.json").unlink()
        else:
            directory.rename(tmp_path / "moved")
        await asyncio.to_thread(wait_until, lambda: not metrics.HEALTHY.value)
        assert metrics.ERRORS.value == error_count + 1
        assert (
            fixture.get_inline_outcome(VALID_ORDER),
            fixture.get_inline_outcome(INVALID_ORDER),
        ) == (
            "valid",
            "schema_violation",
        )
        write_files(directory, {"other.json": {}, "order.json": {}})
        await asyncio.to_thread(
            wait_until,
            lambda: metrics.HEALTHY.value and fixture.get_inline_outcome(INVALID_ORDER) == "valid",
        )


async def test_reload_request_does_not_wait_for_poll_interval(tmp_path, watch_schemas, monkeypatch):
    monkeypatch.setattr(file_source, "POLL_INTERVAL", 3600)
    async with watch_schemas(create_validator_fixture(tmp_path, ORDER_SCHEMA)) as fixture:
        write_files(tmp_path, {"order.json": {}})
        fixture.service.request_reload()
        await asyncio.to_thread(
            wait_until, lambda: fixture.get_inline_outcome(INVALID_ORDER) == "valid"
        )


async def test_unknown_version_triggers_check_for_changes(tmp_path):
    write_files(tmp_path, {"order/1.json": ORDER_SCHEMA})
    async with ValidatorFixture({"path": tmp_path}, version="header:v") as fixture:
        write_files(tmp_path, {"order/2.json": {}})
        assert (
            fixture.validate_inline(INVALID_ORDER, headers={"v": 2}).status
            is ValidationStatus.VERSION_NOT_FOUND
        )
        results = await asyncio.gather(
            *(fixture.validate_with_service(INVALID_ORDER, 0, headers={"v": 2}) for _ in range(3))
        )
        assert [result.version for result in results] == ["2"] * 3
        assert (
            await fixture.validate_with_service(INVALID_ORDER, 0, headers={"v": 3})
        ).status is ValidationStatus.VERSION_NOT_FOUND


async def test_large_reload_yields_to_event_loop(tmp_path, watch_schemas):
    write_files(tmp_path, {f"t{index}.json": ORDER_SCHEMA for index in range(5000)})
    async with watch_schemas(create_validator_fixture(tmp_path, ORDER_SCHEMA)) as fixture:
        write_files(tmp_path, {"order.json": {}})
        fixture.service.request_reload()
        loop, long_iteration_count = asyncio.get_running_loop(), 0
        while fixture.get_inline_outcome(INVALID_ORDER) != "valid":
            before = loop.time()
            await asyncio.sleep(0)
            long_iteration_count += loop.time() - before > 0.8 * time_slicing._SLICE_SECONDS
        assert long_iteration_count > 15
