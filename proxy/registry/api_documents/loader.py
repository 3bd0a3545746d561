"""Converts the message types of an AsyncAPI or OpenAPI document to schema definitions."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from proxy.registry.api_documents.asyncapi import AsyncApiDocument, AsyncApiMessage
from proxy.registry.api_documents.embedded_schemas import (
    Dialect,
    EmbeddedSchemas,
    find_dialect,
    get_media_type,
    get_openapi_dialect,
)
from proxy.registry.api_documents.nodes import DocumentNode
from proxy.registry.file_loaders import PAYLOAD_LOADERS, PayloadLoader
from proxy.registry.registry_files import RegistryFiles, get_document_key
from proxy.schemas.base import SchemaDefinition, SchemaError

_SUPPORTED_VERSIONS = frozendict(asyncapi=("2", "3"), openapi=("3",))
_DESCRIPTIVE_KEYWORDS = frozenset({"title", "description", "examples", "example"})


class DocumentType(NamedTuple):
    """A message type in a document."""

    name: str
    node: DocumentNode
    build_definition: Callable[[], SchemaDefinition]
    """Raises SchemaError. The caller sets the `type` of the result."""


def get_major_version(root: DocumentNode) -> int:
    """Return the major version of a document. Raises SchemaError if it is not supported."""
    key = get_document_key(root.value) or ""
    version = root.get_child(key)
    if key != key.lower():
        raise version.create_error(f"the key {key!r} must be in lower case")
    if (major := str(version.value).partition(".")[0]) not in _SUPPORTED_VERSIONS.get(key, ()):
        raise version.create_error(
            f"{key} {str(version.value)[:20]} is not supported; use AsyncAPI 2 or 3, or OpenAPI 3"
        )
    return int(major)


class ApiDocumentLoader:
    """Lists the types of documents, and collects warnings about what they leave unchecked."""

    def __init__(
        self, schemas: EmbeddedSchemas, build_definition: Callable[[str], SchemaDefinition]
    ) -> None:
        """`build_definition` links the JSON Schema that has a document name of `schemas`."""
        self._schemas, self._build_definition = schemas, build_definition
        self.warnings: list[str] = []

    def iter_types(self, root: DocumentNode) -> Iterator[DocumentType | None]:
        """Yield each type at `root`, and None after other units of work. Raises SchemaError."""
        major_version = get_major_version(root)
        if "openapi" in root.value:
            dialect = get_openapi_dialect(root.value["openapi"])
            nodes = list(root.get_member("components", "schemas").iter_members())
            for node in nodes:
                yield DocumentType(node.key, node, partial(self._build_schema, node, dialect))
            if not nodes:
                self.warnings.append(
                    f"{root.file_name}: has no components.schemas, so it is unused"
                )
            return
        messages = AsyncApiDocument(root, major_version).messages
        yield from _prepare_payloads(root.files, messages)
        for message in messages:
            yield DocumentType(
                message.type_name, message.node, partial(self._build_message, message)
            )
        if not messages:
            self.warnings.append(f"{root.file_name}: has no messages, so it is unused")

    def _build_schema(self, node: DocumentNode, dialect: Dialect) -> SchemaDefinition:
        return self._build_definition(self._schemas.add_schema(node, dialect))

    def _build_message(self, message: AsyncApiMessage) -> SchemaDefinition:
        return replace(
            self._build_payload(message),
            headers=self._build_headers(message),
            routing_keys=tuple(sorted(set(message.routing_keys))),
        )

    def _build_payload(self, message: AsyncApiMessage) -> SchemaDefinition:
        node = message.node.get_child("payload")
        if node.value is None:
            for key in message.node.value:
                if key != "payload" and get_close_matches(key.lower(), ["payload"], cutoff=0.8):
                    cause = f"{key!r} is not a message field; did you mean 'payload'?"
                    raise message.node.get_child(key).create_error(cause)
            self.warnings.append(
                f"{message.node.locate_pointer()}: the message {message.type_name!r} has no"
                " payload, so it accepts every JSON body"
            )
            return self._build_schema(
                DocumentNode(node.files, node.file_name, node.pointer, True), Dialect.JSON_SCHEMA
            )
        node, schema_format = _unwrap_payload(message)
        if dialect := find_dialect(schema_format):
            return self._build_schema(node, dialect)
        if (loader := PAYLOAD_LOADERS.get(get_media_type(schema_format))) is None:
            raise node.create_error(f"the schemaFormat {schema_format!r} is not supported")
        node = node.follow_references()
        try:
            return loader.load_payload(node.files, node.file_name, node.value)
        except SchemaError as error:
            if not node.pointer:
                raise
            raise node.create_error(str(error).removeprefix(f"{node.file_name}: ")) from None

    def _build_headers(self, message: AsyncApiMessage) -> SchemaDefinition | None:
        parts = []
        for layer in message.layers:
            node, schema_format = _unwrap_schema(layer.get_member("headers"), None)
            if not (dialect := find_dialect(schema_format)):
                raise node.create_error(f"headers cannot have the schemaFormat {schema_format!r}")
            if _has_constraints(node):
                parts.append((node, dialect))
        if not parts:
            return None
        owner = message.node.get_child("headers")
        return self._build_definition(self._schemas.add_merged_schema(owner, parts))


def _prepare_payloads(files: RegistryFiles, messages: list[AsyncApiMessage]) -> Iterator[None]:
    """Pass the payloads that are not JSON Schemas to their loaders, all at once."""
    payloads_by_loader: dict[PayloadLoader, list[tuple[str, Any]]] = {}
    for message in messages:
        # The error is reported when the definition of the message is built.
        with suppress(SchemaError):
            node, schema_format = _unwrap_payload(message)
            if loader := PAYLOAD_LOADERS.get(get_media_type(schema_format)):
                node = node.follow_references()
                payloads_by_loader.setdefault(loader, []).append((node.file_name, node.value))
        yield None
    for loader, payloads in payloads_by_loader.items():
        yield from loader.prepare_payloads(files, payloads)


def _unwrap_payload(message: AsyncApiMessage) -> tuple[DocumentNode, str | None]:
    return _unwrap_schema(message.node.get_child("payload"), message.get_text("schemaFormat"))


def _unwrap_schema(
    node: DocumentNode, default_format: str | None
) -> tuple[DocumentNode, str | None]:
    """Return the schema and the format in a `{schemaFormat, schema}` wrapper, if `node` is one."""
    target = node.list_reference_chain(allow_siblings=False)[-1]
    keys = target.value.keys() if isinstance(target.value, dict) else set()
    if "schemaFormat" in keys or keys == {"schema"}:
        if (schema := target.get_child("schema")).value is None:
            raise target.create_error("schemaFormat needs the key schema beside it")
        return schema, target.get_text("schemaFormat")
    return node, default_format


def _has_constraints(headers: DocumentNode) -> bool:
    """Return False for a schema that accepts every header table, such as Springwolf's default."""
    schema = headers.list_reference_chain(allow_siblings=False)[-1].value
    if not isinstance(schema, dict):
        return schema not in (None, True)
    return any(
        key not in _DESCRIPTIVE_KEYWORDS
        and (key, value) not in (("type", "object"), ("properties", {}))
        for key, value in schema.items()
    )
