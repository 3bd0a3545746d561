"""Converts a schema of any language to JSON documents for display. No I/O."""

from typing import Any

import msgspec

from proxy.schemas.base import AVRO_LANGUAGE, PROTOBUF_LANGUAGE, SchemaDefinition
from proxy.schemas.json_schema.references import get_document_name
from proxy.schemas.json_schema.schema import load_bundle
lazy from proxy.schemas.protobuf import descriptors


def list_schema_documents(definition: SchemaDefinition) -> dict[str, Any]:
    """Return the documents of `definition` by name. For Protobuf, each lists a message's fields."""
    if definition.language == AVRO_LANGUAGE:
        return dict(msgspec.json.decode(definition.bundle)["documents"])
    if definition.language == PROTOBUF_LANGUAGE:
        return _describe_protobuf_messages(definition)
    bundle = load_bundle(definition)
    resources = {bundle.uri: bundle.root} | bundle.resources
    return {get_document_name(uri): resource for uri, resource in resources.items()}


def _describe_protobuf_messages(definition: SchemaDefinition) -> dict[str, Any]:
    messages = [descriptors.load_bundle(definition.bundle).get_default_message(definition)]
    documents: dict[str, dict[str, str]] = {}
    for message in messages:
        if message.full_name in documents:
            continue
        fields = documents[message.full_name] = {}
        for field in descriptors.iter_fields(message):
            named_type = field.message_type or field.enum_type
            type_name = named_type.full_name if named_type else descriptors.get_type_keyword(field)
            fields[field.name] = f"{'repeated ' * field.is_repeated}{type_name} = {field.number}"
            if field.message_type:
                messages.append(field.message_type)
    return documents
