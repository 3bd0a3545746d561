"""The commands that need no broker."""

import io
import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fastavro
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

from bench.scaling import inputs
from bench.scaling.inputs import Files, MessageType, build_settings, generate_types, write_files
from bench.scaling.measurement import Case, Measurement, assert_equal, run_command
from proxy.registry.file_registry import read_registry
from proxy.schemas.protobuf.descriptors import load_bundle

type FileBuilder = Callable[[list[MessageType]], Files]
type Encoder = Callable[[dict[str, Any]], bytes]


def _write_project(directory: Path, schema_files: Files, route_count: int = 1) -> None:
    write_files(directory, {"gate.yaml": build_settings(route_count)})
    write_files(directory / "schemas", schema_files)


def _measure_schema_check(build_files: FileBuilder, directory: Path, size: int) -> Measurement:
    _write_project(directory, build_files(generate_types(size)))
    measurement, output = run_command(directory, "check", "-c", "gate.yaml", "--json")
    type_count = sum(name.startswith("Event") for name in json.loads(output)["types"])
    assert_equal("the number of types", type_count, size)
    return measurement


def _measure_route_check(directory: Path, size: int) -> Measurement:
    _write_project(directory, inputs.build_json_schema_files(generate_types(1)), size)
    measurement, output = run_command(directory, "check", "-c", "gate.yaml")
    assert_equal("the number of reports", output.count(f"OK (routes: {size},"), 1)
    return measurement


def _measure_init(directory: Path, size: int) -> Measurement:
    write_files(directory, inputs.build_asyncapi_files(generate_types(size)))
    measurement, _ = run_command(directory, "init", "output", "--from", "asyncapi.yaml")
    settings = (directory / "output/gate.yaml").read_text()
    assert_equal("the number of guards", settings.count("exchange: events"), size // 5)
    return measurement


def _create_avro_encoder(message_type: MessageType, _schema_directory: Path) -> Encoder:
    named_schemas: dict[str, Any] = {}
    for shared_schema in inputs.SHARED_AVRO_SCHEMAS.values():
        fastavro.parse_schema(shared_schema, named_schemas)
    schema = fastavro.parse_schema(message_type.build_avro_schema(), named_schemas)

    def encode_payload(payload: dict[str, Any]) -> bytes:
        fastavro.schemaless_writer(stream := io.BytesIO(), schema, payload)
        return stream.getvalue()

    return encode_payload


def _create_protobuf_encoder(message_type: MessageType, schema_directory: Path) -> Encoder:
    definition = read_registry(schema_directory)[message_type.name][""]
    message_class = GetMessageClass(load_bundle(definition.bundle).get_default_message(definition))
    return lambda payload: ParseDict(payload, message_class()).SerializeToString()


def _measure_validate(
    build_files: FileBuilder,
    create_encoder: Callable[[MessageType, Path], Encoder],
    directory: Path,
    size: int,
) -> Measurement:
    types = generate_types(10)
    _write_project(directory, build_files(types))
    bodies = map(create_encoder(types[0], directory / "schemas"), types[0].iter_payloads(size))
    write_files(directory, files := {f"{index}.bin": body for index, body in enumerate(bodies)})
    options = "-c", "gate.yaml", "--type", types[0].name
    measurement, output = run_command(directory, "validate", *options, *files)
    assert_equal("the number of valid bodies", output.count(": valid"), size)
    return measurement


def _measure_infer(directory: Path, size: int) -> Measurement:
    [message_type] = generate_types(1)
    lines = "\n".join(map(json.dumps, message_type.iter_payloads(size)))
    write_files(directory, {"gate.yaml": build_settings(), "samples.jsonl": lines})
    options = "-c", "gate.yaml", "--type", message_type.name, "-o", "schemas"
    measurement, output = run_command(directory, "infer", *options, "samples.jsonl")
    assert_inferred_schema(directory, message_type, output, size)
    return measurement


def assert_inferred_schema(
    directory: Path, message_type: MessageType, output: str, sample_count: int
) -> None:
    """Raise ResultError unless `infer` found every field, from `sample_count` samples."""
    schema = json.loads((directory / f"schemas/{message_type.name}.json").read_text())
    assert_equal("required", set(schema["required"]), set(message_type.fields))
    assert_equal("the number of reports", output.count(f" {sample_count:,} samples pass"), 1)


def _run_compat(directory: Path, *arguments: str, type_count: int) -> Measurement:
    measurement, output = run_command(directory, "compat", "--json", *arguments, exit_code=1)
    changes = json.loads(output)["changes"]
    breaking_count = sum(
        any(finding["verdict"] == "breaking" for finding in change["findings"])
        for change in changes
    )
    expected_count = len(range(0, type_count, inputs.CHANGE_INTERVAL))
    assert_equal("the number of types with a breaking change", breaking_count, expected_count)
    return measurement


def _write_versions(
    build_files: FileBuilder, directory: Path, type_count: int, **options: int
) -> None:
    for name in ("old", "new"):
        types = generate_types(type_count, is_changed=name == "new", **options)
        write_files(directory / name, build_files(types))


def _measure_file_compat(directory: Path, size: int) -> Measurement:
    _write_versions(inputs.build_json_schema_files, directory, 1, field_count=size)
    return _run_compat(directory, "old/Event0.json", "new/Event0.json", type_count=1)


def _measure_directory_compat(build_files: FileBuilder, directory: Path, size: int) -> Measurement:
    _write_versions(build_files, directory, size)
    return _run_compat(directory, "old", "new", type_count=size)


def _measure_git_compat(directory: Path, size: int) -> Measurement:
    write_files(directory / "schemas", inputs.build_json_schema_files(generate_types(size)))
    identity = "-c", "user.name=bench", "-c", "user.email=bench@example.com"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "old"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)
    changed_types = generate_types(size, is_changed=True)
    write_files(directory / "schemas", inputs.build_json_schema_files(changed_types))
    return _run_compat(directory, "--against", "HEAD", "schemas", type_count=size)


_LANGUAGES = {
    "JSON Schema": inputs.build_json_schema_files,
    "Protobuf": inputs.build_proto_files,
    "Avro": inputs.build_avro_files,
}
_DOCUMENTS = {
    "OpenAPI in YAML": inputs.build_openapi_files,
    "AsyncAPI in YAML": inputs.build_asyncapi_files,
    "AsyncAPI with Protobuf payloads": inputs.build_asyncapi_protobuf_files,
}
_ENCODERS = {
    "JSON Schema": lambda *_: lambda payload: json.dumps(payload).encode(),
    "Protobuf": _create_protobuf_encoder,
    "Avro": _create_avro_encoder,
}
CASES = [
    Case("`check`, settings", 20, "routes", _measure_route_check),
    *(
        Case(f"`check`, {name}", 50, "types", partial(_measure_schema_check, build_files))
        for name, build_files in (_LANGUAGES | _DOCUMENTS).items()
    ),
    Case("`init --from`", 50, "channels", _measure_init),
    *(
        Case(
            f"`validate`, {name}", 100, "files", partial(_measure_validate, _LANGUAGES[name], each)
        )
        for name, each in _ENCODERS.items()
    ),
    Case("`infer`, JSON Lines", 5000, "samples", _measure_infer),
    Case("`compat`, two files", 100, "properties", _measure_file_compat),
    *(
        Case(f"`compat`, {name}", 50, "types", partial(_measure_directory_compat, build_files))
        for name, build_files in _LANGUAGES.items()
    ),
    Case("`compat --against`", 50, "types", _measure_git_compat),
]
