"""Descriptor pools, and queries on descriptors.

A bundle is a serialized `FileDescriptorSet` in dependency order, without the built-in files. Its
last file declares the message type.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import (
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)
from google.protobuf.descriptor_pool import DescriptorPool
lazy import protovalidate

from proxy.schemas.base import SchemaDefinition, SchemaError
from proxy.schemas.source_map import SourceLocation

RULES_FILE_NAME = "buf/validate/validate.proto"
ANY_TYPE_NAME = "google.protobuf.Any"
_WELL_KNOWN_FILE = re.compile(
    r"google/protobuf/(any|api|descriptor|duration|empty|field_mask|source_context|struct"
    r"|timestamp|type|wrappers)\.proto"
)
_SPECIAL_JSON_FILE = re.compile(
    r"google/protobuf/(any|duration|field_mask|struct|timestamp|wrappers)\.proto"
)
# The field numbers in descriptor.proto that make up the path of a source location.
_FILE_MESSAGES, _MESSAGE_FIELDS, _NESTED_MESSAGES = 4, 2, 3


def is_built_in(file_name: str) -> bool:
    """Return whether the runtime provides `file_name`, in which case a user's copy is ignored."""
    return file_name == RULES_FILE_NAME or bool(_WELL_KNOWN_FILE.fullmatch(file_name))


@cache
def load_built_in_file(file_name: str) -> FileDescriptorProto:
    """Return the descriptor of a built-in file. Callers must not mutate it."""
    if file_name == RULES_FILE_NAME:
        data = protovalidate.ViolationPb.desc().file.proto.to_binary()
    else:
        module = import_module(file_name.removesuffix(".proto").replace("/", ".") + "_pb2")
        data = module.DESCRIPTOR.serialized_pb
    return FileDescriptorProto.FromString(data)


def create_bundle(files: Mapping[str, FileDescriptorProto], root_name: str) -> bytes:
    """Return the bundle of the file `root_name`. Raises ValueError for a missing import."""
    ordered: dict[str, FileDescriptorProto] = {}
    visited = set[str]()

    def add_file(name: str) -> None:
        if name in visited or is_built_in(name):
            return
        if name not in files:
            raise ValueError(f"lacks the imported file {name}; build it with --include_imports")
        visited.add(name)
        for dependency in files[name].dependency:
            add_file(dependency)
        ordered[name] = _strip_source_info(files[name])

    add_file(root_name)
    return FileDescriptorSet(file=ordered.values()).SerializeToString(deterministic=True)


def _strip_source_info(file: FileDescriptorProto) -> FileDescriptorProto:
    """Return a copy of `file` that has only the first lines of its messages and fields."""
    stripped = FileDescriptorProto()
    stripped.CopyFrom(file)
    stripped.ClearField("source_code_info")
    paths = set(_map_source_paths(file).values())
    for location in file.source_code_info.location:
        if tuple(location.path) in paths:
            stripped.source_code_info.location.add(path=location.path, span=location.span[:1])
    return stripped


def _map_source_paths(file: FileDescriptorProto) -> dict[str, tuple[int, ...]]:
    """Return the source location path of each message and field in `file`, by full name."""
    paths: dict[str, tuple[int, ...]] = {}
    pending: list[tuple[str, tuple[int, ...], Any]] = [
        (file.package, (_FILE_MESSAGES,), file.message_type)
    ]
    while pending:
        scope, parent_path, messages = pending.pop()
        for index, message in enumerate(messages):
            name = f"{scope}.{message.name}".lstrip(".")
            path = paths[name] = (*parent_path, index)
            for field_index, field in enumerate(message.field):
                paths[f"{name}.{field.name}"] = (*path, _MESSAGE_FIELDS, field_index)
            pending.append((name, (*path, _NESTED_MESSAGES), message.nested_type))
    return paths


class DescriptorBundle:
    """The descriptor pool of one bundle, which all message types of a file share."""

    def __init__(self, bundle: bytes) -> None:
        """Raises SchemaError."""
        self._bundle = bundle
        self.digest = hashlib.sha256(bundle).digest()
        self.pool = DescriptorPool()
        self._built_in_names = set[str]()
        files = FileDescriptorSet.FromString(bundle).file
        for file in files:
            try:
                self._add_file(file)
            except TypeError as error:
                raise SchemaError(f"{file.name}: {error}") from None
        # `FindFileByName` does not find a name that is not ASCII.
        package = files[-1].package
        self.top_level_messages: list[Descriptor] = [
            self.pool.FindMessageTypeByName(f"{package}.{message.name}".lstrip("."))
            for message in files[-1].message_type
        ]
        self.imports_rules = RULES_FILE_NAME in self._built_in_names

    @cached_property
    def rule_validator(self) -> protovalidate.Validator:
        """The validator for this pool. It caches the compiled rules of each message type."""
        return protovalidate.Validator()

    def list_messages(self) -> list[Descriptor]:
        """Return the message types of the last file, including nested ones."""
        messages = list(self.top_level_messages)
        for message in messages:
            messages += _exclude_map_entries(message.nested_types)
        return messages

    def get_default_message(self, definition: SchemaDefinition) -> Descriptor:
        """Return the type of a payload that has no message indexes."""
        if definition.root_name:
            return self.pool.FindMessageTypeByName(definition.root_name)
        messages = self.list_messages()
        return next((each for each in messages if each.full_name == definition.type), messages[0])

    def find_indexed_message(self, indexes: Sequence[int]) -> Descriptor:
        """Return the message type at Confluent's message indexes. Raises IndexError."""
        message = self.top_level_messages[indexes[0]]
        for index in indexes[1:]:
            nested_types = message.nested_types
            # Serializers disagree on whether the entry types of maps have an index.
            if nested_types[index].GetOptions().map_entry:
                nested_types = _exclude_map_entries(nested_types)
            message = nested_types[index]
        return message

    def locate_element(self, element: Descriptor | FieldDescriptor) -> SourceLocation:
        """Return the file and, if the bundle has it, the line of a message or field."""
        return SourceLocation(get_file(element).name, self._lines.get(element.full_name))

    @cached_property
    def _lines(self) -> dict[str, int | None]:
        lines: dict[str, int | None] = {}
        for file in FileDescriptorSet.FromString(self._bundle).file:
            locations = file.source_code_info.location
            by_path = {tuple(each.path): each.span[0] + 1 for each in locations if each.span}
            lines |= {name: by_path.get(path) for name, path in _map_source_paths(file).items()}
        return lines

    def _add_file(self, file: FileDescriptorProto) -> None:
        for name in filter(is_built_in, file.dependency):
            if name not in self._built_in_names:
                self._built_in_names.add(name)
                self._add_file(load_built_in_file(name))
        self.pool.Add(file)


_bundles = WeakValueDictionary[bytes, DescriptorBundle]()


def load_bundle(bundle: bytes) -> DescriptorBundle:
    """Return the pool of `bundle`, which is shared while it is in use. Raises SchemaError."""
    return _bundles.get(bundle) or _bundles.setdefault(bundle, DescriptorBundle(bundle))


def _exclude_map_entries(messages: Iterable[Descriptor]) -> list[Descriptor]:
    return [message for message in messages if not message.GetOptions().map_entry]


def iter_fields(message: Descriptor) -> Iterator[FieldDescriptor]:
    """Yield the fields of `message`, and the extensions that its pool declares for it."""
    yield from message.fields
    if message.extension_ranges:
        yield from message.file.pool.FindAllExtensions(message)


def list_reachable_messages(roots: Iterable[Descriptor]) -> list[Descriptor]:
    """Return `roots` and the types of their fields at any depth, including map entries."""
    visited = set(messages := list(roots))
    for message in messages:
        for field in iter_fields(message):
            if field.message_type and field.message_type not in visited:
                visited.add(field.message_type)
                messages.append(field.message_type)
    return messages


def get_file(element: Any) -> FileDescriptor:
    """Return the file that declares a message or field. The type stubs lack it for a field."""
    file: FileDescriptor = element.file
    return file


def get_map_value_field(field: FieldDescriptor) -> FieldDescriptor | None:
    """Return the value field of the entries of `field`, or None if it is not a map."""
    entry = field.message_type
    return entry.fields_by_number[2] if entry and entry.GetOptions().map_entry else None


def get_pointer_token(field: FieldDescriptor) -> str:
    """Return the key of `field` in a decoded message."""
    return f"[{field.full_name}]" if field.is_extension else field.name


@lru_cache(1024)
def map_json_keys(message: Descriptor) -> dict[str, FieldDescriptor]:
    """Return the fields of `message` by both of the keys that its JSON form accepts."""
    fields = {get_pointer_token(field): field for field in iter_fields(message)}
    return fields | {field.json_name: field for field in message.fields}


def find_any_type(any_message: Descriptor, type_url: object) -> Descriptor | None:
    """Return the type of the content of an `Any`, or None if the bundle does not declare it."""
    try:
        message: Descriptor = any_message.file.pool.FindMessageTypeByName(
            str(type_url).rpartition("/")[2]
        )
    except KeyError:
        return None
    return message


def has_special_json_form(message: Descriptor) -> bool:
    """Return whether the JSON form of `message` is not an object of its fields."""
    return bool(_SPECIAL_JSON_FILE.fullmatch(message.file.name))


@lru_cache(64)  # `compat` calls it for each message of a file.
def list_importing_files(bundle: bytes, imported_name: str) -> Sequence[str]:
    """Return the names of the files in `bundle` that import `imported_name`."""
    files = FileDescriptorSet.FromString(bundle).file
    return [file.name for file in files if imported_name in file.dependency]


def get_type_keyword(field: FieldDescriptor) -> str:
    """Return the kind of the type of `field`, such as `int32`, `enum` or `message`."""
    return (
        FieldDescriptorProto.Type.Name(FieldDescriptorProto.Type.ValueType(field.type))
        .removeprefix("TYPE_")
        .lower()
    )
