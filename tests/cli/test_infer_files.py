import json

import pytest

from proxy.sampling.collector import MAX_TYPES
from tests.environment import make_route

ORDERS = [{"id": index, "amount": 9.5} for index in range(20)]


def encode_lines(documents):
    return "".join(f"{json.dumps(document)}\n" for document in documents).encode()


@pytest.fixture
def run_infer(cli, tmp_path):
    def run_command(content, *arguments, file_name="samples.json", **route):
        settings = {"broker": {"url": "amqp://127.0.0.1"}, "registry": {"path": "schemas"}}
        (tmp_path / "gate.yaml").write_text(
            json.dumps(settings | {"routes": [make_route(**route)]})
        )
        (tmp_path / file_name).write_bytes(content)
        return cli("infer", "-c", "gate.yaml", "-o", "schemas", *arguments, file_name, cwd=tmp_path)

    return run_command


def read_schemas(tmp_path):
    return {path.name: json.loads(path.read_text()) for path in tmp_path.glob("schemas/*")}


def test_infer_writes_a_schema_that_validate_enforces(run_infer, cli, tmp_path):
    result = run_infer(encode_lines(ORDERS), "--type", "order")
    assert (result.returncode, result.stdout) == (0, "schemas/order.json: 20 of 20 samples pass\n")
    command = "validate", "-c", tmp_path / "gate.yaml", "--type", "order", "-"
    assert cli(*command, input='{"id": 99, "amount": 1}').returncode == 0
    assert cli(*command, input='{"id": 99}').returncode == 1


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (b'\xef\xbb\xbf{"id": 1}\r\n\r\n{"id": 2}', 2),
        (b'\xef\xbb\xbf\r\n{\r\n  "id": 1\r\n}\r\n', 1),
    ],
)
def test_infer_reads_bom_crlf_and_indented_json(run_infer, content, count):
    assert f"{count} of {count} samples" in run_infer(content, "--type", "order").stdout


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"id": 1}\n{"id": secret}\n', "samples.json:2: malformed_body: not valid JSON"),
        (b'{"id": 1, "id": 2}', "samples.json:1: malformed_body: a duplicate key"),
        (b"[" * 200 + b"]" * 200, "nested more than 127 levels"),
        ('{"id": 1}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_infer_with_bad_sample_names_the_cause(run_infer, tmp_path, content, expected):
    result = run_infer(content, "--type", "order")
    assert result.returncode == 2 and expected in result.stderr
    assert "secret" not in result.stderr and not read_schemas(tmp_path)


def test_infer_applies_format_type_map_and_type_modes(run_infer, tmp_path):
    events = [{"type": name, "data": {"id": 1}} for name in ("order.eu", "order.us", "log")]
    route = {"type_map": {"order.*": "order"}, "type_modes": {"log": "skip"}}
    assert run_infer(encode_lines(events), format="cloudevents", **route).returncode == 0
    schemas = read_schemas(tmp_path)
    assert [*schemas] == ["order.json"] and [*schemas["order.json"]["properties"]] == ["id"]


def test_infer_and_validate_map_the_type_option_to_the_same_schema(run_infer, cli, tmp_path):
    result = run_infer(encode_lines(ORDERS), "--type", "order.eu", type_map={"order.*": "order"})
    assert result.returncode == 0 and [*read_schemas(tmp_path)] == ["order.json"]
    command = "validate", "-c", tmp_path / "gate.yaml", "--type", "order.eu", "-"
    assert cli(*command, input=json.dumps(ORDERS[0])).returncode == 0


def test_infer_keeps_any_type_name_in_the_directory_and_loadable(run_infer, cli, tmp_path):
    names = ["../up", "/abs", "..", ".hidden", "registry", "a\\b", "urn:a:b", "é%41 #?", "a\0b"]
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    samples = [{"type": name, "data": deep} for name in names]
    result = run_infer(encode_lines(samples), type="body:/type", payload="/data")
    assert result.returncode == 0 and len(read_schemas(tmp_path)) == len(names)
    assert {path.name for path in tmp_path.iterdir()} == {"gate.yaml", "samples.json", "schemas"}
    files = [tmp_path / f"message{index}" for index in range(len(names))]
    for file, sample in zip(files, samples, strict=True):
        file.write_text(json.dumps(sample))
    assert cli("validate", "-c", tmp_path / "gate.yaml", *files).returncode == 0
    assert "warning" not in cli("check", "-c", tmp_path / "gate.yaml").stdout


def test_infer_bounds_the_number_of_types(run_infer):
    samples = [{"type": f"t{index}"} for index in range(MAX_TYPES + 1)]
    result = run_infer(encode_lines(samples), type="body:/type")
    assert result.returncode == 2 and f"more than {MAX_TYPES} types" in result.stderr


@pytest.mark.parametrize("existing_name", ["order.json", "order.yaml", "order/1.json"])
def test_infer_keeps_an_existing_schema_and_writes_the_others(run_infer, tmp_path, existing_name):
    existing = tmp_path / "schemas" / existing_name
    existing.parent.mkdir(parents=True)
    existing.write_text("not a schema")
    result = run_infer(encode_lines([{"type": "order"}, {"type": "refund"}]), type="body:/type")
    assert result.returncode == 1 and "already exists" in result.stderr
    assert existing.read_text() == "not a schema"
    assert {path.stem for path in tmp_path.glob("schemas/*")} == {"order", "refund"}
    assert len([*tmp_path.glob("schemas/*")]) == 2


def test_infer_with_drop_outliers_reports_what_it_rejects(run_infer):
    samples = ORDERS * 50
    samples[:3] = [{"id": 1, "amount": "9.5"}] * 3
    output = run_infer(encode_lines(samples), "--type", "order", "--drop-outliers").stdout
    assert "997 of 1,000 samples pass" in output and "/amount is a string in 3 of 1,000" in output
