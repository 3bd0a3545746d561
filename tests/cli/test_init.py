import json

import jsonschema_rs
import pytest
from ruamel.yaml import YAML

from testkit.gate_process import GateProcess


def test_generated_files_pass_check_and_run(cli, environment):
    directory = environment.directory / "new" / "gate"
    assert cli("init", directory).returncode == 0
    report = json.loads(cli("check", "--json", "-c", directory / "gate.yaml").stdout)
    assert report["ok"] and not report["warnings"]
    environment.bind_queue()
    with GateProcess(directory / "gate.yaml", {"AMQP_URL": environment.url}) as gate:
        gate.wait_for_endpoint()
        valid_body, invalid_body = b'{"order_id": "a", "amount": 1}', b'{"order_id": "a"}'
        environment.publish_messages([valid_body, invalid_body])
        assert environment.consume_messages("billing", 1)[0][2] == valid_body
        assert environment.consume_messages("orders.dead", 1)[0][2] == invalid_body


def test_generated_settings_reference_and_satisfy_editor_schema(cli, tmp_path):
    report = json.loads(cli("init", "--json", cwd=tmp_path).stdout)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")}
    assert report["ok"] and set(report["written"]) == files
    text = (tmp_path / "gate.yaml").read_text()
    schema = tmp_path / text.splitlines()[0].split("$schema=")[1]
    assert jsonschema_rs.is_valid(json.loads(schema.read_text()), YAML(typ="safe").load(text))


@pytest.mark.parametrize(
    ("existing_path", "cause"),
    [
        ("gate.yaml", "already exists"),
        ("schemas/order.created.json", "already exists"),
        ("settings.schema.json", "already exists"),
        ("schemas", "is not a directory"),
    ],
)
def test_init_writes_nothing_if_a_path_exists(cli, tmp_path, existing_path, cause):
    file = tmp_path / existing_path
    file.parent.mkdir(exist_ok=True)
    file.write_text("original")
    process = cli("init", tmp_path, "--json")
    assert process.returncode == 2 and not json.loads(process.stdout)["ok"]
    assert str(file) in process.stderr and cause in process.stderr
    assert {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == {
        file: "original"
    }
