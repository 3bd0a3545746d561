"""The `SchemaLanguage` implementation for Protobuf."""

from collections.abc import Sequence
from typing import Any

from proxy.schemas.base import CompatibilityFinding, CompiledSchema, Direction, SchemaDefinition
from proxy.schemas.protobuf.descriptors import list_importing_files
from proxy.schemas.protobuf.schema import JsonFormSchema, WireFormatSchema
lazy from proxy.schemas.protobuf.comparison import compare_schemas
lazy from proxy.schemas.protobuf.sensitive_fields import find_sensitive_pointers


class ProtobufLanguage:
    """Each definition is one message type, or a file of a Confluent registry."""

    file_suffixes: tuple[str, ...] = (".proto", ".binpb")

    def compile_schema(self, definition: SchemaDefinition) -> CompiledSchema:
        """Compile `definition` for its payload form. Raises SchemaError."""
        return (JsonFormSchema if definition.form.is_json else WireFormatSchema)(definition)

    def compare_schemas(
        self,
        old: SchemaDefinition,
        new: SchemaDefinition,
        directions: Sequence[Direction],
        time_limit: float,
    ) -> list[CompatibilityFinding]:
        """Compare the wire format and the rules. It needs no search, so `time_limit` is unused."""
        return compare_schemas(old, new, directions)

    def generate_example(self, definition: SchemaDefinition, time_limit: float) -> str | None:
        """Return None: a finding for Protobuf names a field instead."""
        return None

    def list_warnings(self, definition: SchemaDefinition) -> list[str]:
        """Return a warning for each file whose rules are those of protoc-gen-validate."""
        return [
            f"{name}: the protoc-gen-validate rules are ignored; migrate them to protovalidate"
            for name in list_importing_files(definition.bundle, "validate/validate.proto")
        ]

    def find_sensitive_pointers(
        self, definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
    ) -> list[str]:
        """Return pointers to the values of the fields that any version marks `debug_redact`."""
        return find_sensitive_pointers(definitions, document, payload_pointer)
