"""Converts between messages and their JSON form. No error contains message data."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Error as ProtobufError
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from proxy.common.json_pointer import escape_pointer_token, split_pointer
from proxy.schemas.protobuf.descriptors import (
    ANY_TYPE_NAME,
    find_any_type,
    get_map_value_field,
    get_type_keyword,
    has_special_json_form,
    map_json_keys,
)
from proxy.schemas.protobuf.wire import FieldError

_CONVERSION_ERRORS = (
    *(json_format.Error, ProtobufError, ValueError, TypeError),
    *(LookupError, AttributeError, ArithmeticError, RecursionError),
)
"""`json_format` does not convert every exception that unexpected input causes."""


class _AnyTypeResolver:
    """Resolves the type of an `Any` to an empty message if the bundle does not declare it."""

    def __init__(self, message: Descriptor) -> None:
        self._message = message

    def FindMessageTypeByName(self, name: str) -> Any:
        """Implement the one method of `DescriptorPool` that `json_format` calls."""
        return find_any_type(self._message, name) or Empty.DESCRIPTOR


def convert_to_document(message: Any) -> Any:
    """Return the JSON form, with declared names and default values. Raises ValueError."""
    resolver: Any = _AnyTypeResolver(message.DESCRIPTOR)
    try:
        return json_format.MessageToDict(
            message,
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
            descriptor_pool=resolver,
        )
    except _CONVERSION_ERRORS:
        raise ValueError("a value of a well-known type has no JSON form") from None


def parse_document(descriptor: Descriptor, document: Any) -> Message | None:
    """Return the message for `document`, or None if a key or value does not fit `descriptor`."""
    message = GetMessageClass(descriptor)()
    resolver: Any = _AnyTypeResolver(descriptor)
    try:
        return json_format.ParseDict(document, message, descriptor_pool=resolver)
    except _CONVERSION_ERRORS:
        return None


class DocumentChecker:
    """Checks the structure of a JSON form, and removes the undeclared keys that are allowed.

    The option `ignore_unknown_fields` of `json_format` would also drop a misspelled enum value.
    """

    def __init__(self, rejects_unknown_fields: bool, checks_values: bool, reveal: bool) -> None:
        """`checks_values` locates the values for which `parse_document` returns None."""
        self._rejects_unknown_fields = rejects_unknown_fields
        self._checks_values, self._reveal = checks_values, reveal

    def iter_errors(self, message: Descriptor, value: Any, pointer: str) -> Iterator[FieldError]:
        """Yield the errors in `value`, which is at `pointer` and must be a `message`."""
        if not isinstance(value, dict):
            yield pointer, "type: must be an object"
            return
        keys, assigned_names = list(value), set[str]()
        if message.full_name == ANY_TYPE_NAME and "@type" in value:
            keys.remove("@type")
            if (content_type := find_any_type(message, value["@type"])) is None:
                for key in keys:
                    del value[key]
                return
            message = content_type
            if has_special_json_form(message):
                return
        for key in keys:
            if (field := map_json_keys(message).get(key)) is None:
                del value[key]
                if self._rejects_unknown_fields:
                    yield self._append_key(pointer, key), "unknown_fields: the key is not declared"
            elif value[key] is not None:
                name = (field.containing_oneof or field).full_name
                if name in assigned_names:
                    yield f"{pointer}/{key}", "oneof: another key sets the same field or oneof"
                assigned_names.add(name)
                yield from self._iter_field_errors(message, key, value[key], f"{pointer}/{key}")

    def _iter_field_errors(
        self, message: Descriptor, key: str, value: Any, pointer: str
    ) -> Iterator[FieldError]:
        field = map_json_keys(message)[key]
        value_field = get_map_value_field(field)
        if field.is_repeated and not isinstance(value, dict if value_field else list):
            yield pointer, f"type: must be an {'object' if value_field else 'array'}"
            return
        item_type = (value_field or field).message_type
        is_object = item_type and (
            item_type.full_name == ANY_TYPE_NAME or not has_special_json_form(item_type)
        )
        if not (is_object or self._checks_values):
            return
        items: Iterator[tuple[str, Any, Any]]
        if value_field:
            items = ((self._append_key(pointer, k), v, {k: v}) for k, v in value.items())
        elif field.is_repeated:
            items = ((f"{pointer}/{index}", item, [item]) for index, item in enumerate(value))
        else:
            items = iter([(pointer, value, value)])
        for item_pointer, item, container in items:
            if item_type and is_object:
                yield from self.iter_errors(item_type, item, item_pointer)
            elif parse_document(message, {key: container}) is None:
                yield item_pointer, f"type: must be a valid {_get_type_name(value_field or field)}"

    def _append_key(self, pointer: str, key: str) -> str:
        return f"{pointer}/{escape_pointer_token(key) if self._reveal else '*'}"


def _get_type_name(field: FieldDescriptor) -> str:
    if named_type := field.message_type or field.enum_type:
        return named_type.full_name
    return get_type_keyword(field)


def translate_pointer(descriptor: Descriptor, document: Any, pointer: str) -> str:
    """Return `pointer`, which has declared names, with the keys that `document` uses."""
    message: Descriptor | None = descriptor
    translated, tokens = "", iter(split_pointer(pointer))
    for token in tokens:
        field = map_json_keys(message).get(token) if message else None
        members = document if isinstance(document, dict) else {}
        key = field.json_name if field and token not in members else token
        translated += f"/{escape_pointer_token(key)}"
        document, message = members.get(key), field.message_type if field else None
        if field and field.is_repeated and (subscript := next(tokens, None)) is not None:
            translated += f"/{escape_pointer_token(subscript)}"
            message = (get_map_value_field(field) or field).message_type
            if isinstance(document, list):
                document = document[int(subscript)]
            elif isinstance(document, dict):
                document = document.get(subscript, next(iter(document.values()), None))
    return translated
