"""A restart during a registry outage."""

import stat

import pytest

from proxy.config.model import parse_value
from proxy.config.settings import Settings
from proxy.config.validation import ValidationSettings
from proxy.validation_service.service import ValidationService
from testkit.fake_registry import make_error_response
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_invalid_order, make_order, make_route
from tests.validation.helpers import INVALID_ORDER, VALID_ORDER, get_outcome, make_message


def test_restart_during_outage_forwards_valid_messages_and_delays_the_others(environment, server):
    environment.bind_queue()
    sections = {
        "registry": {"url": server.url, "cache_directory": "cache"},
        "routes": [make_route(retry={"delays": ["200ms"]})],
    }
    gate = environment.start_gate(**sections)
    environment.publish_message(make_order(0), type="order")
    environment.consume_messages("billing", 1)
    gate.stop()
    files = [path for path in (environment.directory / "cache").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}

    server.register_schema("order", {"required": ["id"]})
    server.start_outage()
    gate = environment.start_gate(**sections)
    environment.publish_messages([make_order(1), make_invalid_order(2), b"{}"], type="order")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    wait_until(lambda: gate.get_metric("schema_waits_total", route="orders") >= 4)
    assert environment.get_queue_depth("orders.dead") == 0

    server.end_outage()
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
    assert environment.consume_messages("orders.dead", 1)[0][2] == b"{}"


@pytest.fixture
def validate_after_restart(server, tmp_path):
    async def validate_order(body=VALID_ORDER, use_disk_cache=True, **changes):
        registry = {"url": server.url, "cache_directory": tmp_path / "cache", **changes}
        settings = parse_value(
            Settings, {"broker": {"url": "amqp://127.0.0.1"}, "registry": registry}
        )
        async with ValidationService(settings, use_disk_cache=use_disk_cache) as service:
            validator = service.create_validator(ValidationSettings(version="header:v"))
            message = make_message(body, headers={"v": 1})
            return get_outcome(await service.validate_message(validator, message, 20))

    return validate_order


async def test_disk_cache_is_read_only_by_the_same_login_in_an_outage(
    server, validate_after_restart
):
    assert await validate_after_restart() == "valid"
    server.start_outage(502)
    assert await validate_after_restart() == "valid"
    assert await validate_after_restart(INVALID_ORDER) == "pending"
    assert await validate_after_restart(username="other") == "pending"
    assert await validate_after_restart(use_disk_cache=False) == "pending"
    server.response_override = lambda path: make_error_response(401)
    assert await validate_after_restart() == "pending"


async def test_deleted_subject_is_removed_from_the_disk_cache(server, validate_after_restart):
    assert await validate_after_restart() == "valid"
    server.rows.clear()
    assert await validate_after_restart() == "unknown_type"
    server.start_outage(404)
    assert await validate_after_restart() == "pending"


async def test_truncated_cache_file_is_a_cache_miss(server, validate_after_restart, tmp_path):
    assert await validate_after_restart() == "valid"
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(path.read_bytes()[:-1])
    server.start_outage(404)
    assert await validate_after_restart() == "pending"


def test_unwritable_cache_directory_logs_one_warning(environment, server):
    (environment.directory / "file").touch()
    environment.bind_queue()
    gate = environment.start_gate(registry={"url": server.url, "cache_directory": "file/cache"})
    environment.publish_message(make_order(0), type="order")
    environment.consume_messages("billing", 1)
    [warning] = gate.read_logs("schema cache not writable")
    assert warning["directory"].endswith("file/cache")
