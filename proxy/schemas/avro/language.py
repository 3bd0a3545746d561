"""The `SchemaLanguage` implementation for Avro."""

from collections.abc import Sequence
from typing import Any

from proxy.schemas.avro.bundle import load_root_type
from proxy.schemas.avro.json_form import SENSITIVE_ATTRIBUTE, iter_masked_pointers
from proxy.schemas.avro.model import AvroType, iter_types
from proxy.schemas.avro.schema import CompiledAvroSchema
from proxy.schemas.base import CompatibilityFinding, CompiledSchema, Direction, SchemaDefinition
from proxy.schemas.envelope_masking import split_envelope
lazy from proxy.schemas.avro.resolution import find_incompatibilities


class AvroLanguage:
    """Avro 1.12 schemas."""

    file_suffixes: tuple[str, ...] = (".avsc",)

    def compile_schema(self, definition: SchemaDefinition) -> CompiledSchema:
        """Compile `definition` for its payload form. Raises SchemaError."""
        return CompiledAvroSchema(definition)

    def compare_schemas(
        self,
        old: SchemaDefinition,
        new: SchemaDefinition,
        directions: Sequence[Direction],
        time_limit: float,
    ) -> list[CompatibilityFinding]:
        """Return what schema resolution cannot read in each of `directions`."""
        old_root, new_root = load_root_type(old.bundle), load_root_type(new.bundle)
        return [
            finding
            for direction in directions
            for finding in find_incompatibilities(old_root, new_root, direction)
        ]

    def generate_example(self, definition: SchemaDefinition, time_limit: float) -> str | None:
        """Return None: findings for Avro have no example."""
        return None

    def list_warnings(self, definition: SchemaDefinition) -> list[str]:
        """Return a warning for each logical type that is not validated."""
        return [
            f"{avro_type.position}: the logicalType {name!r} is unknown or invalid for"
            f" {avro_type.kind}, and is ignored"
            for avro_type in iter_types(load_root_type(definition.bundle))
            if (name := avro_type.attributes.get("logicalType")) and not avro_type.logical_type
        ]

    def find_sensitive_pointers(
        self, definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
    ) -> list[str]:
        """If any version marks a value, return the marked and the undeclared values' pointers."""
        roots = [load_root_type(definition.bundle) for definition in definitions]
        if not any(map(_has_sensitive_attribute, roots)):
            return []
        if (parts := split_envelope(document, payload_pointer)) is None:
            return [""]
        envelope_pointers, payload = parts
        return [*envelope_pointers, *iter_masked_pointers(roots, payload, payload_pointer)]


def _has_sensitive_attribute(root: AvroType) -> bool:
    return any(
        attributes.get(SENSITIVE_ATTRIBUTE)
        for avro_type in iter_types(root)
        for attributes in (avro_type.attributes, *(field.attributes for field in avro_type.fields))
    )
