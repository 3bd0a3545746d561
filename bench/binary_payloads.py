"""The shapes of `payloads.py` in Protobuf and Avro, with schemas derived from the JSON Schemas."""

import functools
import io
import json
import tempfile
from pathlib import Path
from random import Random
from typing import Any, Literal

import fastavro
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

from bench.payloads import SHAPES, Shape
from proxy.registry.file_registry import read_registry
from proxy.schemas.protobuf.descriptors import load_bundle

type BinaryLanguage = Literal["protobuf", "protovalidate", "avro"]
"""`protovalidate` is Protobuf with a rule for each constraint of the JSON Schema."""

_PROTOBUF_TYPES = {"string": "string", "integer": "int32", "number": "double", "boolean": "bool"}
_AVRO_TYPES = _PROTOBUF_TYPES | {"integer": "int", "boolean": "boolean"}
_RULE_NAMES = {"minimum": "gte", "maximum": "lte", "maxLength": "max_len", "pattern": "pattern"}


def get_type_name(shape: Shape) -> str:
    return "bench." + shape.name.title().replace(".", "")


def _declare_message(name: str, schema: dict[str, Any], has_rules: bool) -> str:
    members = []
    for number, (key, field) in enumerate(schema["properties"].items(), 1):
        item, type_name, rules = field.get("items", field), key.title(), []
        if "enum" in item:
            values = (f"{value} = {index};" for index, value in enumerate(item["enum"]))
            members.append(f"enum {type_name} {{ {' '.join(values)} }}")
            rules.append("enum.defined_only = true")
        elif item["type"] == "object":
            members.append(_declare_message(type_name, item, has_rules))
            rules.append("required = true" if item is field else "repeated.min_items = 1")
        else:
            type_name = _PROTOBUF_TYPES[item["type"]]
            for keyword, value in item.items():
                if keyword in _RULE_NAMES:
                    rules.append(f"{type_name}.{_RULE_NAMES[keyword]} = {json.dumps(value)}")
                elif value in ("uuid", "email"):
                    rules.append(f"string.{value} = true")
        options = ", ".join(f"(buf.validate.field).{rule}" for rule in rules if has_rules)
        label = "" if item is field else "repeated "
        members.append(f"{label}{type_name} {key} = {number}{options and f' [{options}]'};")
    return f"message {name} {{\n{'\n'.join(members)}\n}}"


def _build_avro_type(name: str, schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return {"type": "enum", "name": name, "symbols": schema["enum"]}
    if schema["type"] == "array":
        return {"type": "array", "items": _build_avro_type(name, schema["items"])}
    if schema["type"] != "object":
        return _AVRO_TYPES[schema["type"]]
    fields = [
        {"name": key, "type": _build_avro_type(key.title(), field)}
        for key, field in schema["properties"].items()
    ]
    return {"type": "record", "name": name, "fields": fields}


def _build_avro_schema(shape: Shape) -> Any:
    return _build_avro_type(get_type_name(shape), shape.build_schema())


def write_schemas(language: BinaryLanguage, directory: Path) -> None:
    """Write the schema files of every shape."""
    if language == "avro":
        for shape in SHAPES:
            file = directory / f"{get_type_name(shape)}.avsc"
            file.write_text(json.dumps(_build_avro_schema(shape)))
        return
    has_rules = language == "protovalidate"
    lines = ['syntax = "proto3";', "package bench;"]
    lines += ['import "buf/validate/validate.proto";'] * has_rules
    for shape in SHAPES:
        name = get_type_name(shape).removeprefix("bench.")
        lines.append(_declare_message(name, shape.build_schema(), has_rules))
    (directory / "bench.proto").write_text("\n".join(lines))


@functools.cache
def _load_protobuf_file(language: BinaryLanguage) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        write_schemas(language, Path(directory))
        definition = read_registry(Path(directory))[get_type_name(SHAPES[0])][""]
    return load_bundle(definition.bundle).pool.FindFileByName("bench.proto")


def build_descriptor_set(language: BinaryLanguage) -> bytes:
    """Return `bench.proto` and its imports, in dependency order, for the Node peer."""
    files = [_load_protobuf_file(language)]
    for file in files:
        files += file.dependencies
    descriptors = FileDescriptorSet()
    for file in dict.fromkeys(reversed(files)):
        descriptors.file.add().ParseFromString(file.serialized_pb)
    return descriptors.SerializeToString()


def _encode_payload(language: BinaryLanguage, shape: Shape, payload: Any) -> bytes:
    if language == "avro":
        fastavro.schemaless_writer(stream := io.BytesIO(), _build_avro_schema(shape), payload)
        return stream.getvalue()
    descriptor = _load_protobuf_file(language).pool.FindMessageTypeByName(get_type_name(shape))
    return ParseDict(payload, GetMessageClass(descriptor)()).SerializeToString()


def generate_body(language: BinaryLanguage, shape: Shape, random: Random, size: float) -> bytes:
    """Return a valid body of about `size` bytes, which holds more values than JSON of that size."""
    sample = _encode_payload(language, shape, shape.generate_payload(random, 1000))
    payload = shape.generate_payload(random, size * 1000 / len(sample))
    return _encode_payload(language, shape, payload)
