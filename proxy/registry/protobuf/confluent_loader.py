"""Builds the definition of a Protobuf schema in a Confluent registry."""

import asyncio
import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from proxy.registry.protobuf.compiler import CompileJob, compile_job, get_bundle
from proxy.schemas.base import PROTOBUF_LANGUAGE, SchemaDefinition, SchemaError
from proxy.schemas.protobuf.descriptors import create_bundle, is_built_in, load_bundle

if TYPE_CHECKING:
    from proxy.registry.confluent.definitions import RegisteredSource

_ROOT_FILE_NAME = "amqp-gate-root.proto"
_WRAPPER_FILE_NAME = "amqp-gate-wrapper.proto"
_META_OPTIONS = "".join(
    f"extend google.protobuf.{target}Options {{ Meta {name}_meta = 1088; }}"
    for target, name in [
        *((target, target.lower()) for target in ("File", "Message", "Field", "Enum")),
        ("EnumValue", "enum_value"),
    ]
)
# Serializers do not register these imports, because the registry has them built in.
_CONFLUENT_SOURCES = frozendict(
    {
        "confluent/meta.proto": (
            'syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";'
            "message Meta { string doc = 1; map<string, string> params = 2;"
            f" repeated string tags = 3; }} {_META_OPTIONS}"
        ).encode(),
        "confluent/type/decimal.proto": (
            b'syntax = "proto3"; package confluent.type;'
            b"message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"
        ),
    }
)


async def build_definition(
    type_name: str, version: str, registered_sources: Sequence[RegisteredSource]
) -> SchemaDefinition:
    """Return the definition of the first source, whose message indexes select the message type.

    A source is `.proto` text, or a `FileDescriptorProto` in base64. Raises SchemaError.
    """
    by_label = {source.label: source for source in registered_sources}
    root_label = registered_sources[0].label
    labels_by_name = {_ROOT_FILE_NAME: root_label}
    for source in registered_sources:
        for name, label in source.aliases.items():
            if not (name.startswith("./") or is_built_in(name)):
                labels_by_name.setdefault(name, label)
    sources, descriptors = dict(_CONFLUENT_SOURCES), []
    for name, label in labels_by_name.items():
        if descriptor := _decode_descriptor(by_label[label].text):
            descriptor.name = name
            descriptors.append(descriptor)
            sources.pop(name, None)
        else:
            sources[name] = by_label[label].text.encode(errors="replace")
    # The compiler takes only source files as roots.
    sources[_WRAPPER_FILE_NAME] = f'syntax = "proto3"; import "{_ROOT_FILE_NAME}";'.encode()
    job = CompileJob(sources, [_WRAPPER_FILE_NAME], descriptors)
    results = await asyncio.to_thread(compile_job, job)
    try:
        files = FileDescriptorSet.FromString(get_bundle(results, _WRAPPER_FILE_NAME)).file
        bundle = create_bundle({file.name: file for file in files}, _ROOT_FILE_NAME)
        if not load_bundle(bundle).top_level_messages:
            raise SchemaError(f"{_ROOT_FILE_NAME}: declares no message")
    except SchemaError as error:
        name, _, cause = str(error).partition(":")
        raise SchemaError(f"{labels_by_name.get(name, root_label)}:{cause}") from None
    return SchemaDefinition(type_name, version, "", bundle, PROTOBUF_LANGUAGE)


def _decode_descriptor(text: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    except ValueError, DecodeError:
        return None
