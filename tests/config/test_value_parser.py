"""The conversion of YAML values to settings."""

from random import Random

import pytest

from proxy.config.broker import BrokerSettings
from proxy.config.model import InvalidSettingsError, get_fields
from proxy.config.registry import RegistrySettings
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings
from tests.environment import make_route

BROKER = {"url": "amqp://gate:hunter2@localhost"}


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("declare", "No", False),
        ("declare", "off", False),
        ("declare", 0, False),
        ("ordered", "TRUE", True),
        ("prefetch", "7", 7),
        ("prefetch", 7.0, 7),
        ("name", 2024, "2024"),
        ("intercept", None, None),
        ("queue_arguments", {"a": "5", "b": 5, "c": True}, {"a": "5", "b": 5, "c": True}),
    ],
)
def test_value_is_converted_to_field_type(key, value, expected):
    parsed = getattr(RouteSettings.parse_fields(**make_route(**{key: value})), key)
    assert repr(parsed) == repr(expected)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("declare", "maybe", "declare: must be true or false"),
        ("prefetch", 1.5, "prefetch: must be an integer"),
        ("prefetch", 0, "prefetch: must be greater than or equal to 1"),
        ("prefetch", 65536, "prefetch: must be less than or equal to 65535"),
        ("name", True, "name: must be a string"),
        ("name", "", "name: must not be empty"),
        ("name", "\udcff", "name: must be valid Unicode"),
        ("name", "é" * 111, "name: must be at most 220 bytes in UTF-8"),
        ("bind", {}, "bind: must be a list"),
        ("bind", ["front"], "bind[0]: must be a mapping"),
        ("type_modes", {"a": "on"}, "type_modes.a: must be 'enforce', 'observe' or 'skip'"),
    ],
)
def test_invalid_value_error_names_path_and_cause(key, value, expected):
    with pytest.raises(InvalidSettingsError) as caught:
        RouteSettings.parse_fields(**make_route(**{key: value}))
    assert str(caught.value) == expected


def test_invalid_listen_variable_is_named(monkeypatch):
    monkeypatch.setenv("AMQP_GATE_HTTP_LISTEN", "9673")
    with pytest.raises(InvalidSettingsError, match="AMQP_GATE_HTTP_LISTEN: expected HOST:PORT"):
        Settings.parse_fields(broker=BROKER)


def test_repr_contains_no_password():
    registry = {"url": "http://registry", "username": "gate", "password": "hunter2"}
    settings = Settings.parse_fields(broker=BROKER, registry=registry)
    assert "hunter2" not in f"{settings} {settings.broker} {settings.registry!r}"


def test_any_value_is_parsed_or_reported_under_its_key():
    random = Random(1)
    scalars = [None, True, -1, 2**70, 1.5, float("nan"), "", "a", "\0", "5s", "/a", "amqp://a"]

    def generate_value(depth=0):
        kind = random.randrange(4 if depth < 2 else 2)
        if kind < 2:
            return random.choice(scalars)
        items = [generate_value(depth + 1) for _ in range(random.randrange(3))]
        return items if kind == 2 else dict(zip(["exchange", "a"], items, strict=False))

    rejected_count = 0
    for model, valid_values in (
        (RouteSettings, make_route()),
        (BrokerSettings, BROKER),
        (RegistrySettings, {"path": "schemas"}),
    ):
        for key in list(get_fields(model)) * 30:
            conflicts = []
            try:
                model.parse_fields(**valid_values | {key: generate_value()})
            except InvalidSettingsError as error:
                conflicts = error.conflicts
            assert all(path[:1] in ((), (key,)) and cause for path, cause in conflicts)
            rejected_count += bool(conflicts)
    assert rejected_count > 1000
