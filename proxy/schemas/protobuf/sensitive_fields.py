"""Finds the values of `debug_redact` fields in the JSON form of a message."""

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.descriptor import Descriptor

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.base import SchemaDefinition
from proxy.schemas.envelope_masking import split_envelope
from proxy.schemas.protobuf.descriptors import (
    ANY_TYPE_NAME,
    find_any_type,
    get_map_value_field,
    has_special_json_form,
    iter_fields,
    list_reachable_messages,
    load_bundle,
    map_json_keys,
)


def find_sensitive_pointers(
    definitions: Sequence[SchemaDefinition], document: Any, payload_pointer: str
) -> list[str]:
    """Return pointers into `document` to the values to mask, including those of the envelope."""
    roots: list[Descriptor] = []
    for definition in definitions:
        bundle = load_bundle(definition.bundle)
        is_named = bool(definition.root_name)
        roots += [bundle.get_default_message(definition)] if is_named else bundle.list_messages()
    if not any(
        message.full_name == ANY_TYPE_NAME
        or any(field.GetOptions().debug_redact for field in iter_fields(message))
        for message in list_reachable_messages(roots)
    ):
        return []
    if (parts := split_envelope(document, payload_pointer)) is None:
        return [""]
    envelope_pointers, payload = parts
    return [*envelope_pointers, *_iter_pointers(set(roots), payload, payload_pointer)]


def _iter_pointers(messages: set[Descriptor], value: Any, pointer: str) -> Iterator[str]:
    """Yield the sensitive pointers in `value`, whose type is one of `messages`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_pointers(messages, item, f"{pointer}/{index}")
        return
    for any_type in [message for message in messages if message.full_name == ANY_TYPE_NAME]:
        type_url = value.get("@type") if isinstance(value, dict) else None
        content_type = find_any_type(any_type, type_url)
        if content_type and content_type.full_name != ANY_TYPE_NAME:
            messages = messages | {content_type}
        elif value and value != {"@type": type_url}:
            yield pointer
            return
    messages = {message for message in messages if not has_special_json_form(message)}
    if not messages or value is None:
        return
    if not isinstance(value, dict):
        yield pointer
        return
    for key, member in value.items():
        member_pointer = f"{pointer}/{escape_pointer_token(key)}"
        named_fields = [field for each in messages if (field := map_json_keys(each).get(key))]
        # Another version of the same message can redact this field under another name.
        fields = named_fields + [
            renamed
            for field in named_fields
            for message in messages
            if field.containing_type and message.name == field.containing_type.name
            if (renamed := message.fields_by_number.get(field.number))
        ]
        if any(field.GetOptions().debug_redact for field in fields):
            yield member_pointer
            continue
        child_types = {field.message_type for field in fields if not get_map_value_field(field)}
        yield from _iter_pointers(set(filter(None, child_types)), member, member_pointer)
        value_fields = filter(None, map(get_map_value_field, fields))
        if value_types := {field.message_type for field in value_fields if field.message_type}:
            if not isinstance(member, dict):
                yield member_pointer
                continue
            for map_key, item in member.items():
                item_pointer = f"{member_pointer}/{escape_pointer_token(map_key)}"
                yield from _iter_pointers(value_types, item, item_pointer)
