"""`type_map` and `type_modes` in the relay, the edge, `dlq`, `validate` and `check`."""

import json

import pika
import pytest

from proxy.config.loader import SettingsError, load_settings
from proxy.config.topic_patterns import compile_type_map
from proxy.config.validation import ValidationSettings
from proxy.schemas.result import PENDING_RESULT, ValidationResult, ValidationStatus
from proxy.validation.type_modes import is_enforced
from testkit.ports import find_free_port
from tests.environment import DEAD_LETTER, ORDER_SCHEMA, make_invalid_order, make_order, make_route
from tests.validation.helpers import create_validator_fixture, write_files

SELECTION = {
    "type": "routing_key",
    "type_map": {"order.created.*": "order.created", "refund.#": "refund", "*.png": "image"},
    "type_modes": {"refund": "observe", "image": "skip"},
}
FORWARDED = [
    ("order.created.eu", make_order(1)),
    ("order.created", make_order(2)),
    ("refund.issued.eu", make_invalid_order(3)),
    ("logo.png", b"\x89PNG"),
]


def write_settings(directory, **route):
    settings = {
        "broker": {"url": "amqp://127.0.0.1"},
        "registry": {"path": "schemas"},
        "routes": [make_route(**route)],
    }
    files = {"schemas/order.created.json": ORDER_SCHEMA, "order.json": make_invalid_order(1)}
    return write_files(directory, {"gate.yaml": settings, **files}) / "gate.yaml"


def test_first_matching_pattern_applies():
    map_type_name = compile_type_map({"a.*.c": "first", "a.#": "second"})
    names = ["a.b.c", "a.b.b.c", "a", "b.a"]
    assert list(map(map_type_name, names)) == ["first", "second", "second", "b.a"]


def test_type_map_with_fixed_type_is_rejected(tmp_path):
    with pytest.raises(SettingsError, match="type_map has no effect"):
        load_settings(write_settings(tmp_path, type="fixed:a", type_map={"#": "b"}))


def test_skipped_type_ignores_body_limit_and_encoding(tmp_path):
    fixture = create_validator_fixture(
        tmp_path, ORDER_SCHEMA, limits={"body": "1kB"}, type_modes={"order": "skip"}
    )
    result = fixture.validate_inline(b"\xff" * 2000, content_encoding="gzip")
    assert (result.is_accepted, result.type) == (True, "order")


def test_pending_result_uses_mode_of_declared_type():
    settings = ValidationSettings(mode="observe", type_modes={"order": "enforce"})
    assert is_enforced(settings, ValidationResult(ValidationStatus.PENDING, declared_type="order"))
    assert not is_enforced(settings, ValidationResult(ValidationStatus.PENDING, declared_type="a"))
    assert is_enforced(settings, PENDING_RESULT)


def test_route_and_dlq_apply_type_map_and_type_modes(environment, cli):
    environment.write_schema("refund", ORDER_SCHEMA)
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(**SELECTION)])
    for key, body in [("order.created.us", make_invalid_order(0)), *FORWARDED]:
        environment.publish_message(body, key=key, type=None)
    messages = environment.consume_messages("billing", len(FORWARDED))
    assert [(method.routing_key, body) for method, _, body in messages] == FORWARDED
    assert gate.get_metric("rejects_total", type="refund") == 1
    environment.wait_for_depth("orders.dead", 1)

    listing = cli("dlq", "list", "-c", gate.settings_file, "--json")
    dead_letter = json.loads(listing.stdout)
    assert (dead_letter["type"], dead_letter["reason"]) == ("order.created", "schema_violation")


def test_guard_enforces_one_type_in_observe_mode(environment):
    environment.write_schema("refund", ORDER_SCHEMA)
    environment.bind_queue()
    port = find_free_port()
    guard = {"name": "orders", "exchange": "orders", "dead_letter": DEAD_LETTER, **SELECTION}
    guard |= {"mode": "observe", "type_modes": {"order.created": "enforce", "image": "skip"}}
    gate = environment.start_gate(edge={"listen": f"127.0.0.1:{port}", "guards": [guard]})
    url = environment.url.replace(str(environment.rabbitmq.port), str(port))
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        with pytest.raises(pika.exceptions.NackError):
            channel.basic_publish("orders", "order.created.us", make_invalid_order(0))
        for key, body in FORWARDED:
            channel.basic_publish("orders", key, body)
    environment.consume_messages("billing", len(FORWARDED))
    assert gate.get_metric("messages_total", type="image", outcome="forwarded") == 1
    assert gate.get_metric("rejects_total") == 2


@pytest.mark.parametrize(
    ("locator", "options", "exit_code", "expected_text"),
    [
        ("routing_key", ["--routing-key", "order.created.eu"], 1, "violation (order.created)"),
        ("routing_key", ["--routing-key", "logo.png"], 0, "type_modes skips it"),
        ("routing_key", [], 2, "pass --type or --routing-key"),
        ("header:t", ["--header", "t=order.created.eu", "--header", "n:=1"], 1, "violation"),
        ("header:t", ["--header", "t"], 2, "expects NAME=VALUE"),
        ("header:t", ["--header", "t:={"], 2, "expects a JSON string"),
    ],
)
def test_validate_reads_type_from_options(
    cli, tmp_path, locator, options, exit_code, expected_text
):
    file = write_settings(tmp_path, **SELECTION | {"type": locator})
    result = cli("validate", "-c", file, *options, tmp_path / "order.json")
    assert result.returncode == exit_code
    assert expected_text in result.stdout + result.stderr


def test_check_warns_about_types_without_schema(cli, tmp_path):
    output = cli("check", "-c", write_settings(tmp_path, **SELECTION)).stdout
    assert "no schema for its type_modes type 'refund'" in output
    assert "image" not in output
