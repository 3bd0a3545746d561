"""Reads and parses the files of one `registry.path` entry."""

import json
import os
import re
import stat
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from proxy.registry.file_snapshot import FileSnapshot
from proxy.schemas.base import SchemaError
from proxy.schemas.json_parser import MAX_SCHEMA_BYTES, parse_schema_text
from proxy.schemas.source_map import JsonSourceMap, SourceMap
lazy from proxy.schemas.yaml_parser import parse_yaml

YAML_SUFFIXES = (".yaml", ".yml")
TREE_SUFFIXES = (".json", *YAML_SUFFIXES)
"""The suffixes of JSON Schemas and of AsyncAPI and OpenAPI documents."""
_REFERENCED_SUFFIXES = (*TREE_SUFFIXES, ".avsc", ".proto")
_DOCUMENT_KEYS = ("asyncapi", "openapi", "swagger")
_DOCUMENT_KEY_PATTERN = re.compile(rb"""(asyncapi|openapi|swagger)["']?\s*:""")


class ParsedFile(NamedTuple):
    """The JSON value of a file, which callers must not mutate, and the lines of its members."""

    tree: Any
    source_map: SourceMap


def get_registry_directory(path: Path) -> Path:
    """Return the directory to which the file names of the registry at `path` are relative."""
    return path.parent if path.is_file() else path


def get_document_key(tree: Any) -> str | None:
    """Return the top-level key, as written, that makes `tree` an API document, or None."""
    keys = tree if isinstance(tree, dict) else ()
    return next((key for key in keys if key.lower() in _DOCUMENT_KEYS), None)


class RegistryFiles:
    """The files below one directory, for the duration of one load."""

    def __init__(
        self,
        directory: Path,
        snapshot: FileSnapshot | None = None,
        other_directories: Sequence[Path] = (),
    ) -> None:
        """`other_directories` are those of other `registry.path` entries, which may be read too."""
        self.directory = directory
        self.file_names: list[str] = []
        """The sorted files of the registry. For a path that is one document, only that file."""
        self.used_names: set[str] = set()
        """The files that contributed to a schema."""
        self.has_boundary = True
        """False for a path that is one document: its relative references may leave `directory`."""
        self.cache: dict[str, Any] = {}
        """State that a `FileLoader` shares between its files."""
        self._snapshot = snapshot or FileSnapshot()
        self._allowed_directories = [
            os.path.abspath(path) for path in (directory, *other_directories)
        ]
        self._parsed_files: dict[str, ParsedFile] = {}

    def scan_files(self) -> None:
        """Set `file_names` to all files below the directory. Raises RegistryError."""
        self.file_names = sorted(self._snapshot.list_directory(self.directory))

    def read_file(self, name: str) -> bytes:
        """Return the content of `name`, and mark it as used and watched. Raises SchemaError."""
        self.used_names.add(name)
        return self._read_content(name)

    def parse_file(self, name: str) -> ParsedFile:
        """Parse the JSON or YAML file `name` once, without marking it as used."""
        for _ in self.iter_parse_steps(name):
            pass
        return self._parsed_files[name]

    def copy_tree(self, name: str) -> Any:
        """Return a value of the file `name` that the caller may mutate."""
        return json.loads(json.dumps(self.parse_file(name).tree))

    def iter_parse_steps(self, name: str) -> Generator[None]:
        """Parse `name` into the cache, yielding after each unit of work. Raises SchemaError."""
        if name in self._parsed_files:
            return
        content = self._read_content(name)
        if name.lower().endswith(YAML_SUFFIXES):
            parsed = ParsedFile(*(yield from parse_yaml(name, content)))
        else:
            parsed = ParsedFile(parse_schema_text(name, content), JsonSourceMap(name, content))
        self._parsed_files[name] = parsed

    def may_be_document(self, name: str) -> bool:
        """Return whether the text of `name` has the key of an API document. Raises SchemaError."""
        # Removing NUL makes the search work on UTF-16 too.
        text = self._read_content(name).replace(b"\0", b"").lower()
        return bool(_DOCUMENT_KEY_PATTERN.search(text))

    def _is_allowed(self, path: Path) -> bool:
        if not self.has_boundary and path.suffix.lower() in _REFERENCED_SUFFIXES:
            return True
        return any(map(Path(os.path.abspath(path)).is_relative_to, self._allowed_directories))

    def _read_content(self, name: str) -> bytes:
        path = self.directory / name
        if name.startswith(("/", "../")) and not self._is_allowed(path):
            cause = "is outside the registry; add its directory to registry.path"
            raise SchemaError(f"{name}: {cause}")
        self._snapshot.record_file(path)
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise SchemaError(f"{name}: is not a regular file")
            if status.st_size > MAX_SCHEMA_BYTES:
                raise SchemaError(f"{name}: larger than {MAX_SCHEMA_BYTES >> 20} MiB")
            return path.read_bytes()
        except OSError as error:
            raise SchemaError(f"{name}: cannot be read: {error.strerror}") from None
        except ValueError:
            raise SchemaError(f"{name!r}: is not a valid file name") from None
