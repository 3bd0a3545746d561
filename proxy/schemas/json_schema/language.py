"""The `SchemaLanguage` implementation for JSON Schema."""

from collections.abc import Sequence
from typing import Any

from proxy.schemas.base import CompatibilityFinding, CompiledSchema, Direction, SchemaDefinition
from proxy.schemas.json_schema.references import get_document_name
from proxy.schemas.json_schema.schema import CompiledJsonSchema, load_bundle
lazy from proxy.schemas.json_schema.compat.comparison import compare_schemas, generate_example
lazy from proxy.schemas.json_schema.compat.renames import find_renames
lazy from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
lazy from proxy.schemas.json_schema.lint import lint_schema
lazy from proxy.schemas.json_schema.sensitive_fields import find_sensitive_pointers


class JsonSchemaLanguage:
    """JSON Schema drafts 4, 6, 7, 2019-09 and 2020-12."""

    file_suffixes: tuple[str, ...] = (".json",)

    def compile_schema(self, definition: SchemaDefinition) -> CompiledSchema:
        """Compile `definition` with the engine that it names. Raises SchemaError."""
        return CompiledJsonSchema(definition)

    def compare_schemas(
        self,
        old: SchemaDefinition,
        new: SchemaDefinition,
        directions: Sequence[Direction],
        time_limit: float,
    ) -> list[CompatibilityFinding]:
        """Return the findings in `directions`. An empty list is a proof of compatibility.

        `time_limit` is the CPU time in seconds for each direction.
        """
        pair = SchemaPair(load_bundle(old), load_bundle(new))
        findings = compare_schemas(pair, directions, time_limit)
        return findings + find_renames(pair, time_limit)

    def generate_example(self, definition: SchemaDefinition, time_limit: float) -> str | None:
        """Return a valid payload as JSON text, or None if none is found within `time_limit`."""
        return generate_example(load_bundle(definition), time_limit)

    def list_warnings(self, definition: SchemaDefinition) -> list[str]:
        """Return a `location: cause` warning for each part of `definition` that is ignored."""
        bundle = load_bundle(definition)
        warnings = []
        for uri, resource in bundle.resources.items():
            document_name = "" if uri == bundle.uri else get_document_name(uri)
            warnings += [f"{document_name}#{warning}" for warning in lint_schema(resource)]
        return warnings

    def find_sensitive_pointers(
        self, definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
    ) -> list[str]:
        """Return pointers to the values in `document` that are annotated `x-gdpr-sensitive`."""
        return find_sensitive_pointers(definitions, document, payload_pointer)
