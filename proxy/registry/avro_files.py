"""Loads Avro schemas from `.avsc` files and from AsyncAPI payloads."""

import contextlib
from typing import Any

from proxy.registry.registry_files import RegistryFiles
from proxy.schemas.avro.bundle import create_definition, load_root_type
from proxy.schemas.avro.model import AvroSchemaError, TypeResolver, iter_types
from proxy.schemas.base import AVRO_LANGUAGE, SchemaDefinition, SchemaError
from proxy.schemas.json_parser import parse_schema_text
from proxy.schemas.languages import require_extra


def load_avro_file(files: RegistryFiles, file_name: str) -> list[SchemaDefinition]:
    """Return the schema in `file_name`. It may use the names that any `.avsc` file declares."""
    require_extra(AVRO_LANGUAGE, file_name)
    files.parse_file(file_name)
    try:
        definition = create_definition("", "", file_name, _get_resolver(files))
    except AvroSchemaError as error:
        source_map = files.parse_file(error.position.file).source_map
        raise SchemaError(
            f"{source_map.locate_pointer(error.position.pointer)}: {error.cause}"
        ) from None
    used_types = iter_types(load_root_type(definition.bundle))
    files.used_names.update({file_name}, (avro_type.position.file for avro_type in used_types))
    return [definition]


def load_avro_payload(files: RegistryFiles, file_name: str, schema: Any) -> SchemaDefinition:
    """Return the definition of an AsyncAPI payload: a parsed schema, or the text of a file."""
    require_extra(AVRO_LANGUAGE, file_name)
    if isinstance(schema, str) and file_name.lower().endswith(".avsc"):
        schema = parse_schema_text(file_name, schema)
    resolver = TypeResolver({file_name: schema}, _get_resolver(files))
    return create_definition("", "", file_name, resolver)


def _get_resolver(files: RegistryFiles) -> TypeResolver:
    if AVRO_LANGUAGE not in files.cache:
        files.cache[AVRO_LANGUAGE] = TypeResolver(_parse_avro_files(files))
    resolver: TypeResolver = files.cache[AVRO_LANGUAGE]
    return resolver


def _parse_avro_files(files: RegistryFiles) -> dict[str, Any]:
    documents = {}
    for name in files.file_names:
        if name.lower().endswith(".avsc"):
            # The error of an invalid file is reported when that file is loaded.
            with contextlib.suppress(SchemaError):
                documents[name] = files.parse_file(name).tree
    return documents
