"""Converts the schemas inside API documents to JSON Schema documents.

Each `$ref` target becomes a document of its own, named `file#pointer`, so that the bundle of a type
contains only the definitions that it uses.
"""

import json
from collections.abc import Sequence
from enum import StrEnum
from functools import reduce
from typing import Any
from urllib.parse import quote, unquote

from proxy.registry.api_documents.nodes import DocumentNode
from proxy.registry.registry_files import get_document_key
from proxy.schemas.json_schema.keywords import ALL_KEYWORDS, DRAFT_URIS, iter_subschemas
from proxy.schemas.json_schema.references import MAX_SCHEMA_DEPTH, SchemaDocument

_ANNOTATIONS = ("discriminator", "externalDocs", "xml", "example", "deprecated")
_ANNOTATION_FORMATS = ("int32", "int64", "float", "double", "byte", "binary", "password")
_APPLICATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "not", "const"})


class Dialect(StrEnum):
    """The rules for a schema that has no `$schema`."""

    JSON_SCHEMA = "JSON Schema"
    """Draft 7, or a later draft if the schema uses its keywords, as pydantic's schemas do."""
    OPENAPI_3_0 = "OpenAPI 3.0"
    OPENAPI_3_1 = "OpenAPI 3.1"


def get_openapi_dialect(version: object) -> Dialect:
    """Return the dialect of an `openapi` version."""
    return Dialect.OPENAPI_3_0 if str(version).startswith("3.0") else Dialect.OPENAPI_3_1


class EmbeddedSchemas:
    """Assigns document names to the schemas in API documents, and converts them on demand."""

    def __init__(self) -> None:
        self._parts_by_name: dict[str, Sequence[tuple[DocumentNode, Dialect]]] = {}
        self.standalone_files: set[str] = set()
        """The referenced files that are ordinary JSON Schemas as a whole."""

    def __contains__(self, name: str) -> bool:
        return name in self._parts_by_name

    def add_schema(self, node: DocumentNode, dialect: Dialect) -> str:
        """Return the document name for the schema at `node`. Raises SchemaError."""
        node, dialect = _resolve_schema(node, dialect)
        name = f"{node.file_name}#{node.pointer}"
        if self._parts_by_name.setdefault(name, [(node, dialect)])[0][1] is not dialect:
            name += f" ({dialect})"
            self._parts_by_name[name] = [(node, dialect)]
        if not node.pointer and dialect is not Dialect.OPENAPI_3_0:
            self.standalone_files.add(node.file_name)
        return name

    def add_merged_schema(
        self, owner: DocumentNode, parts: Sequence[tuple[DocumentNode, Dialect]]
    ) -> str:
        """Return the document name for `parts`, each applied to the previous as a merge patch."""
        if len(parts) == 1:
            return self.add_schema(*parts[0])
        name = f"{owner.file_name}#{owner.pointer} (with traits)"
        self._parts_by_name[name] = [_resolve_schema(*part) for part in parts]
        return name

    def load_document(self, name: str) -> SchemaDocument:
        """Convert the schema that has the document name `name`. Raises SchemaError."""
        aliases: dict[str, str] = {}
        parts = self._parts_by_name[name]
        tree = reduce(_apply_merge_patch, (self._convert_root(*part, aliases) for part in parts))
        return SchemaDocument(name, tree, aliases, parts[-1][0])

    def _convert_root(self, node: DocumentNode, dialect: Dialect, aliases: dict[str, str]) -> Any:
        tree = json.loads(json.dumps(node.value))
        if not isinstance(tree, dict):
            return tree
        self._convert_schema(tree, node, dialect, aliases, 0)
        root = DocumentNode.load_root(node.files, node.file_name)
        declared = [
            tree.pop("$schema", None),
            root.get_child(
                "jsonSchemaDialect" if get_document_key(root.value) else "$schema"
            ).value,
            DRAFT_URIS[20] if dialect is Dialect.OPENAPI_3_1 else None,
        ]
        if uri := next(filter(None, declared), None):
            is_openapi = str(uri).startswith("https://spec.openapis.org/")
            tree["$schema"] = DRAFT_URIS[20] if is_openapi else uri
        return tree

    def _convert_schema(
        self,
        schema: dict[str, Any],
        node: DocumentNode,
        dialect: Dialect,
        aliases: dict[str, str],
        depth: int,
    ) -> None:
        """Rewrite `schema`, which is a copy of the value of `node`, in place."""
        if depth > MAX_SCHEMA_DEPTH:
            raise node.create_error(f"nested more than {MAX_SCHEMA_DEPTH} schemas deep")
        for keyword in (*_ANNOTATIONS, "$id"):
            schema.pop(keyword, None)
        if schema.get("format") in _ANNOTATION_FORMATS:
            del schema["format"]
        for keyword, key, child in iter_subschemas(schema):
            if keyword in ALL_KEYWORDS:
                child_node = node.get_child(keyword)
                child_node = child_node if key is None else child_node.get_child(key)
                self._convert_schema(child, child_node, dialect, aliases, depth + 1)
        if "$ref" in schema:
            address = quote(
                self.add_schema(node.resolve_reference(), dialect), "", errors="replace"
            )
            schema["$ref"], aliases[address] = address, unquote(address)
        if dialect is Dialect.OPENAPI_3_0:
            _convert_openapi_keywords(schema)


def _resolve_schema(node: DocumentNode, dialect: Dialect) -> tuple[DocumentNode, Dialect]:
    """Follow references and remove a `schemaFormat` wrapper, which a `$ref` may point to."""
    target = node.list_reference_chain(allow_siblings=False)[-1]
    if isinstance(target.value, dict) and "schemaFormat" in target.value:
        if (wrapped_dialect := find_dialect(target.get_text("schemaFormat"))) is None:
            raise target.create_error("a JSON Schema cannot refer to another schemaFormat")
        dialect = wrapped_dialect
        target = target.get_child("schema").list_reference_chain(allow_siblings=False)[-1]
    if get_document_key(target.value) or not isinstance(target.value, dict | bool):
        raise node.create_error(f"{node.key} must be a schema, or a $ref to one")
    root = DocumentNode.load_root(target.files, target.file_name)
    if version := root.get_child("openapi").value:
        dialect = get_openapi_dialect(version)
    return target, dialect


def get_media_type(schema_format: str | None) -> str:
    """Return `schema_format` in lower case and without parameters."""
    return (schema_format or "").partition(";")[0].strip().lower()


def find_dialect(schema_format: str | None) -> Dialect | None:
    """Return the dialect for a `schemaFormat`, or None if it is not a kind of JSON Schema."""
    media_type = get_media_type(schema_format).removesuffix("+json").removesuffix("+yaml")
    if media_type == "application/vnd.oai.openapi":
        is_3_1 = "=3.1" in (schema_format or "")
        return Dialect.OPENAPI_3_1 if is_3_1 else Dialect.OPENAPI_3_0
    is_json_schema = media_type in ("", "application/vnd.aai.asyncapi", "application/schema")
    return Dialect.JSON_SCHEMA if is_json_schema else None


def _convert_openapi_keywords(schema: dict[str, Any]) -> None:
    """Replace OpenAPI 3.0's boolean exclusive bounds and `nullable` with draft 7 keywords."""
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if not (isinstance(schema.get("nullable"), bool) and schema.pop("nullable")):
        return
    if _APPLICATORS & schema.keys():
        # Generators write a nullable reference as `nullable` beside `allOf`.
        extensions = {key: schema.pop(key) for key in list(schema) if key.startswith("x-")}
        branches = [dict(schema), {"type": "null"}]
        schema.clear()
        schema.update(extensions, anyOf=branches)
        return
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)


def _apply_merge_patch(target: Any, patch: Any) -> Any:
    if not (isinstance(target, dict) and isinstance(patch, dict)) or "$ref" in target | patch:
        return patch
    return target | {key: _apply_merge_patch(target.get(key), patch[key]) for key in patch}
