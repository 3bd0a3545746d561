"""Generates the JSON Schema that editors and the Helm chart use to validate settings."""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from proxy.config.model import Bounds, SettingsModel, ValueFormat, get_fields
from proxy.config.settings import Settings

_VARIABLE_REFERENCE = frozendict({"$ref": "#/definitions/Variable"})
_SCALAR_SCHEMAS: frozendict[type, dict[str, str]] = frozendict(
    {
        bool: {"type": "boolean"},
        int: {"type": "integer"},
        str: {"type": "string"},
        Path: {"format": "path", "type": "string"},
        NoneType: {"type": "null"},
    }
)
_IRREGULAR_SECTION_NAMES = frozendict(
    {
        "BindingSettings": "Bind",
        "LimitSettings": "Limits",
        "RetryScheduleSettings": "Schedule",
        "ValidationSettings": "Contract",
    }
)


def get_section_name(class_name: str) -> str:
    """Return the name of a settings model in the JSON Schema's `definitions` and in the manual."""
    return (
        _IRREGULAR_SECTION_NAMES.get(class_name)
        or class_name.removesuffix("Settings")
        or class_name
    )


@cache
def read_descriptions(model: type) -> dict[str, str]:
    """Return the docstring of each field of `model`, on one line."""
    if model is SettingsModel:
        return {}
    descriptions = dict(read_descriptions(model.__bases__[0]))
    [definition] = ast.parse(inspect.getsource(model)).body
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                descriptions[name] = " ".join(docstring.split())
    return descriptions


def format_default(field: FieldInfo) -> Any:
    """Return the default of `field` in the file's syntax, or NODEFAULT if it is not constant."""

    def format_value(annotation: Any, value: Any) -> Any:
        match get_args(annotation):
            case [_, ValueFormat() as value_format, *_] if value is not None:
                return value_format.format_value(value)
            case [item_type] if isinstance(value, list):
                return [format_value(item_type, item) for item in value]
        return value

    if field.default_factory is dict or get_origin(field.type) is list:
        return format_value(field.type, field.default_factory())
    is_constant = field.default is not msgspec.NODEFAULT
    return format_value(field.type, field.default) if is_constant else field.default


def _build_type_schema(annotation: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    """Return the schema for a value of `annotation`, and add its sections to `definitions`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if isinstance(arguments[1], ValueFormat):
            return dict(arguments[1].json_schema)
        bounds = next((item for item in arguments if isinstance(item, Bounds)), Bounds())
        keywords = {key: value for key, value in bounds._asdict().items() if value is not None}
        return keywords | _build_type_schema(arguments[0], definitions)
    if origin is Literal:
        return {"enum": list(arguments), "type": "string"}
    schemas = [_build_type_schema(argument, definitions) for argument in arguments]
    if origin is Union:
        return {"anyOf": schemas}
    if origin is list:
        return {"items": schemas[0], "type": "array"}
    if origin is dict:
        return {"additionalProperties": schemas[1], "type": "object"}
    if annotation in _SCALAR_SCHEMAS:
        return dict(_SCALAR_SCHEMAS[annotation])
    name = get_section_name(annotation.__name__)
    definitions[name] = _build_section_schema(annotation, name, definitions)
    return {"$ref": f"#/definitions/{name}"}


def _build_section_schema(
    model: type[SettingsModel], title: str, definitions: dict[str, Any]
) -> dict[str, Any]:
    properties = {}
    for key, field in get_fields(model).items():
        schema = _build_type_schema(field.type, definitions)
        if "enum" in schema or schema.get("type") in ("integer", "boolean"):
            schema = {"anyOf": [schema, dict(_VARIABLE_REFERENCE)]}
        properties[key] = {"description": read_descriptions(model)[key]}
        if (default := format_default(field)) is not msgspec.NODEFAULT:
            properties[key]["default"] = default
        properties[key] |= schema
    required = [key for key, field in get_fields(model).items() if field.required]
    return {
        "additionalProperties": False,
        "properties": properties,
        **({"required": required} if required else {}),
        "title": title,
        "type": "object",
    }


def build_settings_schema() -> dict[str, Any]:
    """Return the settings file's JSON Schema in draft 7, which has the widest editor support."""
    sections: dict[str, Any] = {}
    schema = _build_section_schema(Settings, "amqp-gate settings", sections)
    variable = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        "definitions": dict(sorted(sections.items())) | {"Variable": variable},
    }
    plain_document: dict[str, Any] = json.loads(json.dumps(document))  # No tuple or frozendict.
    return plain_document
