"""Combines the definitions of all `registry.path` entries, and compiles them."""

import contextlib
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from proxy.registry.errors import RegistryError
from proxy.registry.file_index import MANIFEST_FILE_NAME, SchemaFileIndex, load_schema_document
from proxy.registry.file_loaders import get_file_loader
from proxy.registry.file_snapshot import FileSnapshot, scan_directory
from proxy.registry.registry_files import (
    TREE_SUFFIXES,
    RegistryFiles,
    get_document_key,
    get_registry_directory,
)
from proxy.schemas.base import CompiledSchema, SchemaDefinition, SchemaError
from proxy.schemas.catalog import parse_version, select_accepted_versions
from proxy.schemas.equivalence import are_definitions_equal
from proxy.schemas.json_schema.references import KeywordPolicy, ReferenceResolver, SchemaBundle
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE
from proxy.schemas.languages import compile_schema
from proxy.schemas.source_map import SourceLocation


class FileRegistry:
    """One load of a list of paths."""

    def __init__(
        self,
        paths: Sequence[Path],
        snapshot: FileSnapshot | None = None,
        policy: KeywordPolicy | None = None,
    ) -> None:
        """Read no file yet. `snapshot` records what `iter_schemas` reads."""
        snapshot = snapshot or FileSnapshot()
        for path in paths:
            snapshot.record_file(path)
        directories = [get_registry_directory(path) for path in paths]
        self.indexes = [SchemaFileIndex(path, snapshot, policy, directories) for path in paths]
        self.definitions: dict[str, dict[str, SchemaDefinition]] = {}
        """By type and version. An unversioned type has the version `""`."""
        self._origins: dict[tuple[str, str], tuple[SchemaFileIndex, SourceLocation]] = {}

    @property
    def problems(self) -> list[str]:
        """The errors that `iter_schemas` has found."""
        return [problem for index in self.indexes for problem in index.problems]

    def get_index(self, definition: SchemaDefinition) -> SchemaFileIndex:
        """Return the index of the first path that has `definition`."""
        return self._origins[definition.type, definition.version][0]

    def get_location(self, definition: SchemaDefinition) -> SourceLocation:
        """Return where `definition` is, relative to the directory of its index."""
        return self._origins[definition.type, definition.version][1]

    def iter_schemas(
        self, engine: str, reusable: Iterable[CompiledSchema] = ()
    ) -> Iterator[CompiledSchema | None]:
        """Yield each schema, or None after another unit of work. Errors go to `problems`.

        A definition that is in `reusable` is not compiled again.
        """
        cache = {schema.definition: schema for schema in reusable}
        for index in self.indexes:
            try:
                for indexed in index.iter_definitions(engine):
                    if indexed:
                        self._add_definition(indexed.definition, index, indexed.location)
                    yield None
            except RegistryError as error:
                index.problems += error.problems
        for definitions in self.definitions.values():
            for definition in definitions.values():
                try:
                    if definition.headers and definition not in cache:
                        compile_schema(definition.headers)
                    yield cache.get(definition) or compile_schema(definition)
                except SchemaError as error:
                    self.get_index(definition).add_schema_error(error)
                    yield None

    def check_schemas(self) -> None:
        """Load and compile every schema. Raise RegistryError if one is invalid."""
        for _ in self.iter_schemas(DEFAULT_ENGINE):
            pass
        if self.problems:
            raise RegistryError(*self.problems)

    def iter_warnings(self, ignored_keywords: Container[str] = ()) -> Iterator[list[str]]:
        """Yield the warnings for each file, after `iter_schemas` found no problems."""
        used_paths = {
            os.path.abspath(index.directory / name)
            for index in self.indexes
            for name in index.files.used_names
        }
        for index in self.indexes:
            yield [
                index.prefix_with_directory(f"{name}: {cause}")
                for name, cause in index.iter_unused_files()
                if os.path.abspath(index.directory / name) not in used_paths
            ]
            yield from index.iter_warnings(ignored_keywords)

    def create_empty_error(self) -> RegistryError:
        """Return the error for a registry that has no definitions."""
        paths = ", ".join(str(index.path) for index in self.indexes)
        return RegistryError(
            f"{paths}: contains no schemas; add <type>.json or <type>/<version>.json",
            *(warning for warnings in self.iter_warnings() for warning in warnings),
        )

    def _add_definition(
        self, definition: SchemaDefinition, index: SchemaFileIndex, location: SourceLocation
    ) -> None:
        type_name, version = definition.type, definition.version
        definitions = self.definitions.setdefault(type_name, {})
        for other in definitions.values():
            if version and other.version and parse_version(version) != parse_version(other.version):
                continue
            if bool(version) == bool(other.version) and are_definitions_equal(definition, other):
                routing_keys = tuple(sorted({*other.routing_keys, *definition.routing_keys}))
                definitions[other.version] = replace(other, routing_keys=routing_keys)
            else:
                other_index, other_location = self._origins[type_name, other.version]
                cause = f"{type_name!r} is defined differently in"
                index.problems.append(
                    index.prefix_with_directory(f"{location}: {cause} ")
                    + other_index.prefix_with_directory(str(other_location))
                )
            return
        definitions[version] = definition
        self._origins[type_name, version] = index, location


def is_registry_path(path: Path) -> bool:
    """Return whether `path` defines named types, as opposed to being one schema."""
    if path.is_dir() or path.name.lower() == MANIFEST_FILE_NAME:
        return True
    if loader := get_file_loader(path.name):
        return loader.names_types
    with contextlib.suppress(SchemaError):
        tree = RegistryFiles(path.parent).parse_file(path.name).tree
        # A renamed registry.json is also a valid schema, which would accept every message.
        is_manifest = isinstance(tree, dict) and isinstance(tree.get("schemas"), list)
        return is_manifest or get_document_key(tree) is not None
    return False


def load_registry(path: Path) -> FileRegistry:
    """Load and compile the schemas at `path`. Raise RegistryError if one is invalid."""
    registry = FileRegistry([path])
    registry.check_schemas()
    return registry


def read_registry(path: Path) -> dict[str, dict[str, SchemaDefinition]]:
    """Return every schema by type name and version, newest version first.

    An unversioned type has the version `""`. Raise RegistryError if a schema does not compile.
    """
    registry = load_registry(path)
    if not registry.definitions:
        raise registry.create_empty_error()
    return {
        type_name: {
            version: by_version[version] for version in select_accepted_versions(by_version, "any")
        }
        for type_name, by_version in registry.definitions.items()
    }


def read_schema(file: Path) -> SchemaBundle:
    """Return one schema, resolving references to files in its directory tree.

    The schema is not compiled. Raise RegistryError if it cannot be read or resolved.
    """
    path = Path(os.path.abspath(file))
    # <type>/<version>.json may refer to any file of its registry, which is one level higher.
    directory = path.parent.parent if parse_version(path.stem) else path.parent
    root_name = path.relative_to(directory).as_posix()
    load_document = partial(load_schema_document, RegistryFiles(directory))

    try:
        try:
            return ReferenceResolver([root_name], load_document).build_bundle(root_name)
        except SchemaError:
            # The directory can be arbitrarily large, so it is scanned only when necessary.
            names = scan_directory(directory)
            file_names = [
                root_name,
                *(name for name in names if name.lower().endswith(TREE_SUFFIXES)),
            ]
            return ReferenceResolver(file_names, load_document).build_bundle(root_name)
    except SchemaError as error:
        raise RegistryError(f"{directory}/{error}") from None
