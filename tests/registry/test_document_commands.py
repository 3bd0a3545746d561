"""Each kind of source through the installed command, with a real broker where it needs one."""

import json

import pytest

from proxy.config.loader import load_settings
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_invalid_order, make_order, make_route
from tests.registry.api_documents import (
    ASYNCAPI_2,
    ASYNCAPI_3_FILES,
    OPENAPI_3_0,
    OPENAPI_3_1,
    ORDER_YAML,
)
from tests.validation.helpers import write_files

SOURCES = {
    "yaml": ("", {"order.created.yaml": ORDER_YAML}),
    "asyncapi-2": ("api.yaml", {"api.yaml": ASYNCAPI_2}),
    "asyncapi-3": ("asyncapi.yaml", ASYNCAPI_3_FILES),
    "openapi-3.0": ("api.yaml", {"api.yaml": OPENAPI_3_0}),
    "openapi-3.1": ("api.yaml", {"api.yaml": OPENAPI_3_1}),
}


def add_required_property(files):
    return {
        name: text.replace(b"[id, amount]", b"[id, amount, tax]") for name, text in files.items()
    }


@pytest.mark.parametrize(("path", "files"), SOURCES.values(), ids=SOURCES)
def test_source_relays_reloads_and_replays(environment, cli, path, files):
    directory = write_files(environment.directory / "contracts", add_required_property(files))
    write_files(environment.directory, {"other/ping.v1.json": {}})
    environment.bind_queue()
    route = make_route(type="routing_key" if "asyncapi" in str(files) else None)
    gate = environment.start_gate(registry={"path": ["other", f"contracts/{path}"]}, routes=[route])
    properties = {"key": "order.created.eu", "headers": {"tenant": "acme"}}
    bodies = [make_order(1, tax=1), make_order(2), make_invalid_order(3)]
    environment.publish_messages(bodies, **properties)
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    environment.wait_for_depth("orders.dead", 2)

    write_files(directory, files)
    wait_until(lambda: "schemas reloaded" in gate.log_file.read_text(), "the reload")
    environment.publish_message(make_order(4), **properties)
    assert get_order_ids(environment.consume_messages("billing", 1)) == [4]
    cli("dlq", "replay", "-c", environment.directory / "gate0.yaml", "--yes")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [3]


@pytest.mark.parametrize("source", ["asyncapi-3", "openapi-3.0"])
def test_compat_compares_documents_as_registries(cli, tmp_path, source):
    path, files = SOURCES[source]
    old = write_files(tmp_path / "old", files) / path
    new = write_files(tmp_path / "new", add_required_property(files)) / path
    assert cli("compat", old, old).returncode == 0
    completed = cli("compat", old, new, "--json")
    assert completed.returncode == 1
    assert [change["type"] for change in json.loads(completed.stdout)["changes"]] == [
        "order.created"
    ]
    write_files(tmp_path, {"schema.json": {}})
    assert cli("compat", old, tmp_path / "schema.json").returncode == 2


def test_init_writes_a_route_for_channels_without_bindings(cli, tmp_path):
    document = write_files(tmp_path / "api", {"a: b.yaml": ASYNCAPI_2}) / "a: b.yaml"
    assert cli("init", tmp_path / "gate", "--from", document).returncode == 0
    settings = load_settings(settings_file := tmp_path / "gate/gate.yaml")
    assert [binding.routing_key for binding in settings.routes[0].bind] == [
        "order.created.*",
        "ping",
    ]
    write_files(tmp_path, {"order.json": make_order(1)})
    for key, exit_code in [("order.created.eu", 0), ("ping", 1)]:
        completed = cli(
            "validate", "-c", settings_file, "--routing-key", key, tmp_path / "order.json"
        )
        assert completed.returncode == exit_code, completed.stderr


def test_init_rejects_other_files_and_writes_nothing(cli, tmp_path):
    write_files(tmp_path, {"api.yaml": OPENAPI_3_0})
    for name, cause in [("api.yaml", "is not an AsyncAPI document"), ("x.yaml", "does not exist")]:
        completed = cli("init", tmp_path / "gate", "--from", tmp_path / name)
        assert completed.returncode == 2 and cause in completed.stderr
    assert not (tmp_path / "gate").exists()
