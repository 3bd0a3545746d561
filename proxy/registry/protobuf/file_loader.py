"""Loads `.proto` files, descriptor sets and AsyncAPI payloads."""

import codecs
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError

from proxy.registry.protobuf.compiler import (
    CompileJob,
    get_bundle,
    is_safe_path,
    iter_compile_steps,
)
from proxy.registry.registry_files import RegistryFiles
from proxy.schemas.base import PROTOBUF_LANGUAGE, SchemaDefinition, SchemaError
from proxy.schemas.protobuf.descriptors import (
    create_bundle,
    is_built_in,
    list_reachable_messages,
    load_bundle,
)

_IMPORT = re.compile(rb"""\bimport\s*(?:public|weak|option)?\s*["']([^"'\n]+)["']""")
_SYNTAX = re.compile(r"\b(?:syntax|edition)\s*=")
_PROTO2_LABEL = re.compile(r"\brequired\s+[\w.]+\s+\w+\s*=")
_ROOT_ANNOTATION = re.compile(r"@RootNode\b.*?^\s*message\s+(\w+)\s*\{", re.DOTALL | re.MULTILINE)
_PAYLOAD_FILE_NAME = "amqp-gate-payload.proto"
_PAYLOAD_CACHE_KEY = "protobuf payloads"


def load_proto_file(files: RegistryFiles, name: str) -> Iterator[SchemaDefinition | None]:
    """Yield a definition for each message in `name`, and None while the compiler runs."""
    if is_built_in(name):
        return
    if files.read_file(name).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SchemaError(f"{name}: is UTF-16; save it as UTF-8")
    results = files.cache.setdefault(PROTOBUF_LANGUAGE, {})
    if name not in results:
        # One process compiles every file.
        other_names = (each for each in files.file_names if each.lower().endswith(".proto"))
        roots = [each for each in dict.fromkeys([name, *other_names]) if not is_built_in(each)]
        [compiled] = yield from iter_compile_steps([CompileJob(_read_sources(files, roots), roots)])
        results |= compiled
    yield from _iter_definitions(get_bundle(results, name))


def load_descriptor_set(files: RegistryFiles, name: str) -> Iterator[SchemaDefinition | None]:
    """Yield a definition for each message in the `FileDescriptorSet` or Buf image `name`."""
    try:
        descriptors = FileDescriptorSet.FromString(files.read_file(name)).file
        descriptors_by_name = {file.name: file for file in descriptors}
        if not descriptors or not all(
            isinstance(each, str) and each for each in descriptors_by_name
        ):
            raise DecodeError
        for file_name in descriptors_by_name:
            if not is_built_in(file_name):
                yield from _iter_definitions(create_bundle(descriptors_by_name, file_name))
    except DecodeError, RecursionError:
        raise SchemaError(f"{name}: is not a binary FileDescriptorSet") from None
    except (ValueError, SchemaError) as error:
        raise SchemaError(f"{name}: {error}") from None


def compile_payloads(files: RegistryFiles, payloads: Sequence[tuple[str, Any]]) -> Iterator[None]:
    """Compile the (file name, value) of each payload in one process, for `load_payload`."""
    valid_payloads = [(name, schema) for name, schema in payloads if isinstance(schema, str)]
    jobs = []
    for file_name, schema in valid_payloads:
        jobs.append(_create_payload_job(files, file_name, schema))
        yield None
    results = yield from iter_compile_steps(jobs)
    files.cache.setdefault(_PAYLOAD_CACHE_KEY, {}).update(zip(valid_payloads, results, strict=True))


def load_payload(files: RegistryFiles, file_name: str, schema: Any) -> SchemaDefinition:
    """Return the root message of an AsyncAPI payload, whose value is `.proto` source.

    The root has the comment `@RootNode`, or is the only message that no other message contains.
    `compile_payloads` must have compiled the payload.
    """
    if not isinstance(schema, str):
        raise SchemaError(f"{file_name}: a Protobuf payload must be a string of .proto source")
    results = files.cache[_PAYLOAD_CACHE_KEY][file_name, schema]
    try:
        bundle = get_bundle(results, *results)
    except SchemaError as error:
        prefix = f"{file_name}: in the Protobuf payload, line "
        raise SchemaError(str(error).replace(f"{_PAYLOAD_FILE_NAME}:", prefix)) from None
    messages = load_bundle(bundle).top_level_messages
    if annotation := _ROOT_ANNOTATION.search(schema):
        candidates = [message for message in messages if message.name == annotation[1]]
    else:
        contained = {
            nested for message in messages for nested in list_reachable_messages([message])[1:]
        }
        candidates = [message for message in messages if message not in contained]
    if len(candidates) != 1:
        raise SchemaError(
            f"{file_name}: the Protobuf payload has {len(candidates)} root messages;"
            " add the comment @RootNode before one message"
        )
    return _create_definition(bundle, candidates[0].full_name)


def _create_payload_job(files: RegistryFiles, file_name: str, schema: str) -> CompileJob:
    source = schema.removeprefix("\ufeff")
    if not _SYNTAX.search(source):
        source = f'syntax = "proto{2 if _PROTO2_LABEL.search(source) else 3}"; {source}'
    is_file = file_name.lower().endswith(".proto") and is_safe_path(file_name)
    root = file_name if is_file else _PAYLOAD_FILE_NAME
    content = source.encode(errors="replace")
    return CompileJob(_read_sources(files, _list_imports(content)) | {root: content}, [root])


def _iter_definitions(bundle: bytes) -> Iterator[SchemaDefinition]:
    descriptors = load_bundle(bundle)
    for message in descriptors.list_messages():
        yield _create_definition(bundle, message.full_name)


def _create_definition(bundle: bytes, message_name: str) -> SchemaDefinition:
    return SchemaDefinition(message_name, "", "", bundle, PROTOBUF_LANGUAGE, root_name=message_name)


def _list_imports(source: bytes) -> list[str]:
    return [name.decode(errors="replace") for name in _IMPORT.findall(source)]


def _read_sources(files: RegistryFiles, names: list[str]) -> dict[str, bytes]:
    """Read `names` and their imports. The compiler reports an import that cannot be read."""
    sources: dict[str, bytes] = {}
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in sources and is_safe_path(name):
            with contextlib.suppress(SchemaError):
                sources[name] = files.read_file(name)
                pending += _list_imports(sources[name])
    return sources
