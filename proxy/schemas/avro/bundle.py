"""Serializes an Avro schema with the documents that declare its named types."""

from typing import Any

import msgspec

from proxy.schemas.avro.model import AvroSchemaError, AvroType, TypeResolver, iter_types
from proxy.schemas.base import AVRO_LANGUAGE, SchemaDefinition


class _Bundle(msgspec.Struct):
    root_file: str
    documents: dict[str, Any]


def create_definition(
    type_name: str, version: str, root_file: str, resolver: TypeResolver
) -> SchemaDefinition:
    """Return the definition of the document `root_file`. Raises AvroSchemaError."""
    root = resolver.build_type(root_file)
    pointers_by_file: dict[str, set[str]] = {}
    for avro_type in iter_types(root):
        pointers_by_file.setdefault(avro_type.position.file, set()).add(avro_type.position.pointer)
    documents = {
        file: _prune_document(resolver.documents[file], pointers)
        for file, pointers in pointers_by_file.items()
        if file != root_file
    } | {root_file: resolver.documents[root_file]}
    try:
        bundle = msgspec.json.encode(_Bundle(root_file, dict(sorted(documents.items()))))
    except UnicodeError, RecursionError:
        cause = "contains invalid Unicode or is nested too deeply"
        raise AvroSchemaError(root.position, cause) from None
    return SchemaDefinition(type_name, version, "", bundle, AVRO_LANGUAGE)


def _prune_document(document: Any, used_pointers: set[str]) -> Any:
    """Replace the unused items of a list of declarations with None, which keeps all pointers."""
    if not isinstance(document, list):
        return document
    indexes = {int(pointer.split("/")[1]) for pointer in used_pointers}
    return [document[index] if index in indexes else None for index in range(max(indexes) + 1)]


def load_root_type(bundle: bytes) -> AvroType:
    """Build the type graph of a definition's `bundle`."""
    decoded = msgspec.json.decode(bundle, type=_Bundle)
    return TypeResolver(decoded.documents).build_type(decoded.root_file)
