"""Builds a schema definition from a registered schema and its references, by `schemaType`."""

import contextlib
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from proxy.config.registry import RegistrySettings
from proxy.schemas.base import (
    AVRO_LANGUAGE,
    PROTOBUF_LANGUAGE,
    SchemaDefinition,
    SchemaError,
    UnsupportedSchemaTypeError,
)
from proxy.schemas.json_parser import parse_schema_text
from proxy.schemas.json_schema.references import (
    KeywordPolicy,
    ReferenceResolver,
    SchemaDocument,
)
from proxy.schemas.json_schema.schema import create_definition
from proxy.schemas.languages import require_extra
from proxy.schemas.source_map import JsonSourceMap
lazy from proxy.registry.protobuf import confluent_loader
lazy from proxy.schemas.avro.bundle import create_definition as create_avro_definition
lazy from proxy.schemas.avro.model import TypeResolver

_AVRO_ONLY_TYPES = (
    *("record", "error", "enum", "fixed", "map"),
    *("bytes", "int", "long", "float", "double"),
)


class RegisteredSource(NamedTuple):
    """The text of one registered schema."""

    label: str
    text: str
    declared_type: str | None
    """The `schemaType` of the response."""
    aliases: dict[str, str]
    """The label of each reference, by its name with and without a leading `./`."""


type _DefinitionBuilder = Callable[
    [str, str, Sequence[RegisteredSource], RegistrySettings], Awaitable[SchemaDefinition]
]


async def build_definition(
    type_name: str, version: str, sources: Sequence[RegisteredSource], settings: RegistrySettings
) -> SchemaDefinition:
    """Return the definition of `sources[0]`, which references the others. Raises SchemaError."""
    schema_type = _get_schema_type(sources[0])
    if schema_type not in _BUILDERS:
        raise UnsupportedSchemaTypeError(
            f"{sources[0].label}: the schemaType {schema_type} is not supported"
        )
    for source in sources[1:]:
        if (other_type := _get_schema_type(source)) != schema_type:
            raise SchemaError(
                f"{source.label}: is {other_type}, but the {schema_type} schema"
                f" {sources[0].label} refers to it"
            )
    return await _BUILDERS[schema_type](type_name, version, sources, settings)


def _get_schema_type(source: RegisteredSource) -> str:
    if source.declared_type:
        return source.declared_type.upper()
    # Confluent omits `schemaType` for Avro, and `bqschema serve` omits it for JSON Schema.
    with contextlib.suppress(SchemaError):
        tree = parse_schema_text(source.label, source.text)
        if isinstance(tree, bool) or (isinstance(tree, dict) and not _is_avro(tree)):
            return "JSON"
    return "AVRO"


def _is_avro(tree: dict[str, object]) -> bool:
    return "fields" in tree or "protocol" in tree or tree.get("type") in _AVRO_ONLY_TYPES


async def _build_json_definition(
    type_name: str, version: str, sources: Sequence[RegisteredSource], settings: RegistrySettings
) -> SchemaDefinition:
    uses_defs = any("#/$defs/" in source.text for source in sources)
    documents = {}
    for label, text, _, aliases in sources:
        tree = parse_schema_text(label, text)
        # Confluent resolves `#/$defs/X` to `definitions` in a schema without `$defs`.
        if uses_defs and isinstance(tree, dict) and "definitions" in tree:
            tree.setdefault("$defs", copy.deepcopy(tree["definitions"]))
        documents[label] = SchemaDocument(label, tree, aliases, JsonSourceMap(label, text))
    policy = KeywordPolicy(settings.ignore_keywords, settings.ignore_formats)
    resolver = ReferenceResolver(documents, documents.__getitem__, policy)
    return create_definition(
        type_name, version, settings.engine, resolver.build_bundle(sources[0].label)
    )


async def _build_avro_definition(
    type_name: str, version: str, sources: Sequence[RegisteredSource], settings: RegistrySettings
) -> SchemaDefinition:
    require_extra(AVRO_LANGUAGE, sources[0].label)
    documents = {source.label: parse_schema_text(source.label, source.text) for source in sources}
    return create_avro_definition(type_name, version, sources[0].label, TypeResolver(documents))


async def _build_protobuf_definition(
    type_name: str, version: str, sources: Sequence[RegisteredSource], settings: RegistrySettings
) -> SchemaDefinition:
    require_extra(PROTOBUF_LANGUAGE, sources[0].label)
    return await confluent_loader.build_definition(type_name, version, sources)


_BUILDERS: frozendict[str, _DefinitionBuilder] = frozendict(
    AVRO=_build_avro_definition,
    JSON=_build_json_definition,
    PROTOBUF=_build_protobuf_definition,
)
