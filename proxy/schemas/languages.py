"""The supported schema languages, by the name in `SchemaDefinition.language`."""

from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any
lazy from importlib.util import find_spec

from proxy.schemas.base import (
    JSON_SCHEMA_LANGUAGE,
    CompiledSchema,
    MissingExtraError,
    SchemaDefinition,
    SchemaLanguage,
)
from proxy.schemas.collection import COLLECTION_LANGUAGE, CollectionSchema
from proxy.schemas.json_schema.language import JsonSchemaLanguage
from proxy.schemas.message_schema import MESSAGE_LANGUAGE, MessageSchema

_REQUIRED_MODULES = frozendict(avro=("fastavro",), protobuf=("grpc_tools", "protovalidate"))
"""The modules that the extra of each optional language installs."""


@cache
def get_language(name: str) -> SchemaLanguage:
    """Return the implementation of the schema language `name`, which is imported on first use."""
    if name == JSON_SCHEMA_LANGUAGE:
        return JsonSchemaLanguage()
    language: SchemaLanguage = resolve_name(
        f"proxy.schemas.{name}.language:{name.title()}Language"
    )()
    return language


def require_extra(language: str, source_name: str) -> None:
    """Raise MissingExtraError for the schema `source_name` unless `language` is installed."""
    if not all(map(find_spec, _REQUIRED_MODULES[language])):
        raise MissingExtraError(
            f"{source_name}: {language.title()} support is not installed;"
            f" run: pip install 'amqp-gate[{language}]'"
        )


def compile_schema(definition: SchemaDefinition) -> CompiledSchema:
    """Compile `definition` with its own language. Raises SchemaError."""
    if definition.language == COLLECTION_LANGUAGE:
        return CollectionSchema.from_definition(definition, compile_schema)
    if definition.language == MESSAGE_LANGUAGE:
        return MessageSchema.from_definition(definition, compile_schema)
    return get_language(definition.language).compile_schema(definition)


def find_sensitive_pointers(
    definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
) -> list[str]:
    """Return pointers to the values that any definition, in any language, declares sensitive."""
    return [
        pointer
        for name in dict.fromkeys(definition.language for definition in definitions)
        for pointer in get_language(name).find_sensitive_pointers(
            [definition for definition in definitions if definition.language == name],
            document,
            payload_pointer,
        )
    ]
