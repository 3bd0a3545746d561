"""Loads one side of a comparison, and maps its schema pointers to files and lines."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from proxy.cli.compat.git_snapshot import export_snapshot
from proxy.registry.errors import RegistryError
from proxy.registry.file_loaders import FILE_LOADERS, get_file_loader
from proxy.registry.file_registry import FileRegistry, is_registry_path, load_registry, read_schema
from proxy.registry.registry_files import TREE_SUFFIXES, RegistryFiles
from proxy.schemas.base import Direction, SchemaDefinition, SchemaError
from proxy.schemas.compatibility import (
    RegistryDefinitions,
    SchemaChange,
    compare_definitions,
    compare_registries,
)
from proxy.schemas.json_schema.references import get_document_name
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE, create_definition
from proxy.schemas.languages import compile_schema
from proxy.schemas.source_map import SourceLocation


@dataclass
class SchemaSet:
    """A registry, or one schema file."""

    path: Path
    definitions: RegistryDefinitions | SchemaDefinition
    files: RegistryFiles
    display_directory: Path
    """The directory that reported locations start with. For a commit, the one in the work tree."""
    origin: FileRegistry | SourceLocation
    """The registry that knows the location of each type, or the location of the one schema."""

    def qualify_pointer(self, definition: SchemaDefinition, schema_pointer: str) -> str:
        """Prefix `schema_pointer` with the file of `definition`, unless it names a file."""
        if schema_pointer.startswith("#"):
            return self._get_location(definition).file + schema_pointer
        return schema_pointer

    def locate_pointer(self, definition: SchemaDefinition, schema_pointer: str) -> SourceLocation:
        """Return the location of `schema_pointer`, or else that of `definition`.

        The pointer may come from the other side of the comparison, and not exist in this one.
        """
        location = self._get_location(definition)
        file_name, _, pointer = schema_pointer.partition("#")
        if file_name not in self.files.used_names and file_name not in self.files.file_names:
            file_name = location.file
        if pointer.startswith("/"):
            with suppress(SchemaError):
                location = self.files.parse_file(file_name).source_map.locate_pointer(pointer)
        return self.prefix_location(location)

    def prefix_location(self, location: SourceLocation) -> SourceLocation:
        """Convert a location in the registry to a path that is valid in the working directory."""
        return location._replace(file=os.path.normpath(self.display_directory / location.file))

    def _get_location(self, definition: SchemaDefinition) -> SourceLocation:
        if isinstance(self.origin, SourceLocation):
            return self.origin
        return self.origin.get_location(definition)


def load_schemas(path: Path, allow_empty: bool = False) -> SchemaSet:
    """Load a schema file or a registry. Raises RegistryError if `run` would not load it."""
    if not (path.is_dir() or path.is_file()):
        cause = "is neither a file nor a directory" if path.exists() else "does not exist"
        raise RegistryError(f"{path}: {cause}")
    is_registry = is_registry_path(path)
    if not (is_registry or get_file_loader(path.name)):
        return _load_json_schema(path)
    registry = load_registry(path)
    if not (registry.definitions or allow_empty):
        raise registry.create_empty_error()
    files = registry.indexes[0].files
    if is_registry:
        return SchemaSet(path, registry.definitions, files, files.directory, registry)
    [versions] = registry.definitions.values()
    return SchemaSet(path, versions[""], files, files.directory, registry)


def load_base_schemas(git_ref: str, new: SchemaSet, temporary_directory: Path) -> SchemaSet:
    """Load the path of `new` from a commit, where it may be absent. Raises RegistryError."""
    suffixes = (*TREE_SUFFIXES, *FILE_LOADERS)
    root, path = export_snapshot(git_ref, new.path, suffixes, temporary_directory)
    if not os.path.lexists(path):
        return SchemaSet(path, {}, new.files, new.display_directory, new.origin)
    try:
        old = load_schemas(path, allow_empty=True)
    except RegistryError as error:
        problems = (problem.replace(f"{root}/", f"{git_ref}:") for problem in error.problems)
        raise RegistryError(*problems) from None
    old.path, old.display_directory = Path(f"{git_ref}:{new.path}"), new.display_directory
    return old


def compare_schema_sets(
    old: SchemaSet, new: SchemaSet, directions: Sequence[Direction], time_limit: float
) -> list[SchemaChange]:
    """Return the changes. Raises RegistryError if only one side is a registry."""
    match old.definitions, new.definitions:
        case SchemaDefinition() as old_schema, SchemaDefinition() as new_schema:
            return [compare_definitions(old_schema, new_schema, directions, time_limit)]
        case {} as old_types, {} as new_types:
            return list(compare_registries(old_types, new_types, directions, time_limit))
    if not old.definitions:
        return []
    schema, registry = (old, new) if isinstance(old.definitions, SchemaDefinition) else (new, old)
    raise RegistryError(
        f"{registry.path} is a registry and {schema.path} is one schema; "
        "pass two registries or two schema files"
    )


def _load_json_schema(path: Path) -> SchemaSet:
    bundle = read_schema(path)
    try:
        definition = compile_schema(create_definition("", "", DEFAULT_ENGINE, bundle)).definition
    except SchemaError as error:
        cause = str(error).removeprefix(f"{path.name}: ")
        raise RegistryError(f"{path}: {cause}") from None
    directory = Path(os.path.normpath(path.joinpath(*[os.pardir] * len(Path(bundle.name).parts))))
    files = RegistryFiles(directory)
    files.used_names.update(map(get_document_name, bundle.resources))
    return SchemaSet(path, definition, files, directory, SourceLocation(bundle.name))
