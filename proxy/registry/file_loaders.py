"""The loaders of schema languages other than JSON Schema, by file suffix and by `schemaFormat`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from proxy.registry.registry_files import RegistryFiles
from proxy.schemas.base import PROTOBUF_LANGUAGE, SchemaDefinition
from proxy.schemas.languages import require_extra
lazy from proxy.registry import avro_files
lazy from proxy.registry.protobuf import file_loader as protobuf_files


class FileLoader(NamedTuple):
    """Loads the schema files that have one suffix."""

    load_file: Callable[[RegistryFiles, str], Iterable[SchemaDefinition | None]]
    """Returns the definitions in a file, with None after each other unit of work. Raises
    SchemaError with a relative file name."""
    names_types: bool
    """If False, a file has one definition, whose type and version come from the file name."""


type Payloads = Sequence[tuple[str, Any]]
"""The file name and the value of AsyncAPI payloads. The value of a file that is neither JSON nor
YAML is its text."""


class PayloadLoader(NamedTuple):
    """Loads the AsyncAPI payloads that have one `schemaFormat`. Its functions raise SchemaError."""

    load_payload: Callable[[RegistryFiles, str, Any], SchemaDefinition]
    prepare_payloads: Callable[[RegistryFiles, Payloads], Iterable[None]] = lambda *_: ()
    """Runs first, once for each document, and yields after each unit of work."""


def _load_protobuf_file(files: RegistryFiles, name: str) -> Iterable[SchemaDefinition | None]:
    require_extra(PROTOBUF_LANGUAGE, name)
    if name.lower().endswith(".proto"):
        return protobuf_files.load_proto_file(files, name)
    return protobuf_files.load_descriptor_set(files, name)


def _compile_protobuf_payloads(files: RegistryFiles, payloads: Payloads) -> Iterable[None]:
    require_extra(PROTOBUF_LANGUAGE, payloads[0][0])
    return protobuf_files.compile_payloads(files, payloads)


FILE_LOADERS: frozendict[str, FileLoader] = frozendict(
    {
        ".avsc": FileLoader(lambda *arguments: avro_files.load_avro_file(*arguments), False),
        ".binpb": FileLoader(_load_protobuf_file, True),
        ".proto": FileLoader(_load_protobuf_file, True),
    }
)
"""By lower-case suffix, including the dot."""
PAYLOAD_LOADERS: frozendict[str, PayloadLoader] = frozendict(
    dict.fromkeys(
        (f"application/vnd.apache.avro{suffix}" for suffix in ("", "+json", "+yaml")),
        PayloadLoader(lambda *arguments: avro_files.load_avro_payload(*arguments)),
    )
    | {
        "application/vnd.google.protobuf": PayloadLoader(
            lambda *arguments: protobuf_files.load_payload(*arguments), _compile_protobuf_payloads
        )
    }
)
"""By the lower-case media type of `schemaFormat`, without parameters."""


def get_file_loader(file_name: str) -> FileLoader | None:
    """Return the loader for the suffix of `file_name`, or None."""
    return FILE_LOADERS.get(PurePath(file_name).suffix.lower())
