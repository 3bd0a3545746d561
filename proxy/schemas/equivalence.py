"""Compares definitions, ignoring the names of the files that they came from."""

import re

import msgspec

from proxy.schemas.base import JSON_SCHEMA_LANGUAGE, SchemaDefinition
from proxy.schemas.json_schema.references import REGISTRY_BASE_URI
from proxy.schemas.json_schema.schema import load_bundle

_RESOURCE_URI = re.compile(re.escape(REGISTRY_BASE_URI).encode() + rb'[^"#?]*')


def are_definitions_equal(first: SchemaDefinition | None, second: SchemaDefinition | None) -> bool:
    """Return whether both have the same payload schema and the same `headers` schema."""
    if first is None or second is None:
        return first is second
    if first.language != second.language or not are_definitions_equal(
        first.headers, second.headers
    ):
        return False
    return (first.bundle, first.root_name) == (second.bundle, second.root_name) or (
        first.language == JSON_SCHEMA_LANGUAGE
        and _normalize_bundle(first) == _normalize_bundle(second)
    )


def _normalize_bundle(definition: SchemaDefinition) -> list[bytes]:
    """Return each resource with sorted keys, and with URIs numbered in the order of first use."""
    bundle = load_bundle(definition)
    uris, resources = [bundle.uri], []

    def replace_uri(match: re.Match[bytes]) -> bytes:
        if (uri := match[0].decode()) not in bundle.resources:
            return match[0]
        if uri not in uris:
            uris.append(uri)
        return b"%b%d" % (REGISTRY_BASE_URI.encode(), uris.index(uri))

    for uri in uris:  # `replace_uri` appends to the list.
        resource = bundle.resources[uri]
        if isinstance(resource, dict) and resource.get("$id") == uri:
            del resource["$id"]
        resources.append(
            _RESOURCE_URI.sub(replace_uri, msgspec.json.encode(resource, order="sorted"))
        )
    return resources
