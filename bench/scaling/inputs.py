"""Seeded message types, written in each schema language, and payloads for them."""

import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import yaml

type Files = dict[str, Any]
"""The content of each file: bytes, text, or a value to write in the format of its suffix."""

CHANGE_INTERVAL = 5
"""In a changed set of types, one type in this many has a breaking change."""
_MESSAGES_PER_PROTO_FILE = 10
_NOUNS = ("order", "invoice", "parcel", "refund", "account", "ticket", "meter", "route", "batch")
_STATES = ["OPEN", "PAID", "SENT", "CLOSED"]


class FieldKind(NamedTuple):
    """One type of field in each language, and a generator of its JSON values."""

    json_schema: dict[str, Any]
    protobuf: str
    avro: Any
    generate_value: Callable[[Random], Any]


def _generate_money(rng: Random) -> dict[str, Any]:
    return {"units": rng.randrange(10**6), "currency": rng.choice(["EUR", "USD"])}


_TEXT = FieldKind(
    {"type": "string", "maxLength": 200},
    "string",
    "string",
    lambda rng: " ".join(rng.choices(_NOUNS, k=3)),
)
_INTEGER = FieldKind({"type": "integer", "minimum": 0}, "int64", "long", lambda r: r.randrange(999))
_KINDS = (
    _TEXT,
    _INTEGER,
    FieldKind(
        {"type": "string", "format": "uuid"},
        "string",
        {"type": "string", "logicalType": "uuid"},
        lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
    ),
    FieldKind({"type": "number"}, "double", "double", Random.random),
    FieldKind({"type": "boolean"}, "bool", "boolean", lambda rng: rng.random() < 0.5),
    FieldKind({"$ref": "SHARED/State"}, "State", "State", lambda rng: rng.choice(_STATES)),
    FieldKind({"$ref": "SHARED/Money"}, "Money", "Money", _generate_money),
    FieldKind(
        {"type": "array", "items": {"$ref": "SHARED/Money"}},
        "repeated Money",
        {"type": "array", "items": "Money"},
        lambda rng: [_generate_money(rng) for _ in range(rng.randrange(5))],
    ),
)
_SHARED_JSON_SCHEMAS = {
    "State": {"enum": _STATES},
    "Money": {
        "type": "object",
        "required": ["units", "currency"],
        "properties": {"units": {"type": "integer"}, "currency": {"pattern": "^[A-Z]{3}$"}},
    },
}
_SHARED_PROTO = (
    f"enum State {{ {' '.join(f'{name} = {index};' for index, name in enumerate(_STATES))} }}\n"
    "message Money { int64 units = 1; string currency = 2; }\n"
)
SHARED_AVRO_SCHEMAS = {
    "State": {"type": "enum", "name": "State", "symbols": _STATES},
    "Money": {
        "type": "record",
        "name": "Money",
        "fields": [{"name": "units", "type": "long"}, {"name": "currency", "type": "string"}],
    },
}


class MessageType(NamedTuple):
    """A record whose fields are all required."""

    name: str
    fields: dict[str, FieldKind]

    def build_json_schema(self, shared_prefix: str) -> dict[str, Any]:
        properties = {
            name: {"description": f"The {name} of {self.name}.", **kind.json_schema}
            for name, kind in self.fields.items()
        }
        schema = {"type": "object", "required": [*self.fields], "properties": properties}
        return json.loads(json.dumps(schema).replace("SHARED", shared_prefix))

    def build_avro_schema(self) -> dict[str, Any]:
        fields = [{"name": name, "type": kind.avro} for name, kind in self.fields.items()]
        return {"type": "record", "name": self.name, "fields": fields}

    def format_proto_message(self) -> str:
        fields = "".join(
            f"  {kind.protobuf} {name} = {number};\n"
            for number, (name, kind) in enumerate(self.fields.items(), 1)
        )
        return f"message {self.name} {{\n{fields}}}\n"

    def iter_payloads(self, count: int) -> Iterator[dict[str, Any]]:
        rng = Random(self.name)
        for _ in range(count):
            yield {name: kind.generate_value(rng) for name, kind in self.fields.items()}


def generate_types(
    count: int, *, field_count: int = 15, is_changed: bool = False
) -> list[MessageType]:
    """Return types named `Event0` and so on. `is_changed` changes the type of some `id` fields."""
    rng, types = Random(0), []
    for index in range(count):
        fields = {"id": _INTEGER if is_changed and not index % CHANGE_INTERVAL else _TEXT}
        while len(fields) < field_count:
            fields["_".join(rng.choices(_NOUNS, k=4))] = rng.choice(_KINDS)
        types.append(MessageType(f"Event{index}", fields))
    return types


def build_json_schema_files(types: list[MessageType]) -> Files:
    return {"shared/types.json": {"definitions": _SHARED_JSON_SCHEMAS}} | {
        f"{each.name}.json": each.build_json_schema("shared/types.json#/definitions")
        for each in types
    }


def build_avro_files(types: list[MessageType]) -> Files:
    return {f"shared/{name}.avsc": schema for name, schema in SHARED_AVRO_SCHEMAS.items()} | {
        f"{each.name}.avsc": each.build_avro_schema() for each in types
    }


def build_proto_files(types: list[MessageType]) -> Files:
    files = {"shared.proto": f'syntax = "proto3";\n{_SHARED_PROTO}'}
    for index, each in enumerate(types):
        name = f"events{index // _MESSAGES_PER_PROTO_FILE}.proto"
        header = files.get(name, 'syntax = "proto3";\nimport "shared.proto";\n')
        files[name] = header + each.format_proto_message()
    return files


def build_openapi_files(types: list[MessageType]) -> Files:
    schemas = {each.name: each.build_json_schema("#/components/schemas") for each in types}
    components = {"schemas": _SHARED_JSON_SCHEMAS | schemas}
    return {"openapi.yaml": {"openapi": "3.1.0", "components": components}}


def build_asyncapi_files(types: list[MessageType]) -> Files:
    return _build_asyncapi_document(
        {each.name: each.build_json_schema("#/components/schemas") for each in types}
    )


def build_asyncapi_protobuf_files(types: list[MessageType]) -> Files:
    wrapper = {"schemaFormat": "application/vnd.google.protobuf;version=3"}
    header = f"{_SHARED_PROTO}// @RootNode\n"
    return _build_asyncapi_document(
        {each.name: wrapper | {"schema": header + each.format_proto_message()} for each in types}
    )


def _build_asyncapi_document(payloads: dict[str, Any]) -> Files:
    channels = {
        name: {
            "address": f"events.{name}",
            "bindings": {"amqp": {"exchange": {"name": f"events{index // 5}", "type": "topic"}}},
            "messages": {name: {"$ref": f"#/components/messages/{name}"}},
        }
        for index, name in enumerate(payloads)
    }
    messages = {name: {"payload": payload} for name, payload in payloads.items()}
    components = {"schemas": _SHARED_JSON_SCHEMAS, "messages": messages}
    return {"asyncapi.yaml": {"asyncapi": "3.0.0", "channels": channels, "components": components}}


def build_settings(route_count: int = 1, url: str = "amqp://127.0.0.1/") -> dict[str, Any]:
    """Return settings for the directory `schemas`."""
    routes = [
        {
            "name": f"route{index}",
            "queue": f"inbound{index}",
            "exchange": f"valid{index}",
            "dead_letter": {"exchange": "dlx", "queue": "dead"},
        }
        for index in range(route_count)
    ]
    return {"broker": {"url": url}, "registry": {"path": "schemas"}, "routes": routes}


def write_files(directory: Path, files: Files) -> None:
    """Write `files` below `directory`."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".yaml":
            path.write_text(yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False))
        else:
            path.write_text(json.dumps(content, indent=2))
