"""Indexes one `registry.path` entry: a directory, a registry.json manifest or a document."""

import contextlib
import posixpath
import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from proxy.registry.errors import RegistryError
from proxy.registry.file_loaders import get_file_loader
from proxy.registry.file_snapshot import FileSnapshot
from proxy.registry.registry_files import (
    TREE_SUFFIXES,
    YAML_SUFFIXES,
    RegistryFiles,
    get_document_key,
    get_registry_directory,
)
from proxy.schemas.base import SchemaDefinition, SchemaError
from proxy.schemas.catalog import parse_version
from proxy.schemas.json_schema.keywords import ALL_KEYWORDS, iter_schema_nodes
from proxy.schemas.json_schema.lint import lint_schema
from proxy.schemas.json_schema.misspellings import find_intended_keyword
from proxy.schemas.json_schema.pruning import BundlePruner
from proxy.schemas.json_schema.references import (
    KeywordPolicy,
    ReferenceResolver,
    SchemaDocument,
    get_document_name,
)
from proxy.schemas.json_schema.schema import create_definition
from proxy.schemas.languages import get_language
from proxy.schemas.source_map import SourceLocation
lazy from proxy.registry.api_documents.embedded_schemas import EmbeddedSchemas
lazy from proxy.registry.api_documents.loader import ApiDocumentLoader
lazy from proxy.registry.api_documents.nodes import DocumentNode

MANIFEST_FILE_NAME = "registry.json"
_ERROR_POINTER = re.compile(r"not a valid schema: at (/.*?): ")
_ERROR_REFERENCE = re.compile(r"\$ref '(.*?)' ")


class IndexedDefinition(NamedTuple):
    """A definition, and where it is relative to the directory of its index."""

    definition: SchemaDefinition
    location: SourceLocation


def load_schema_document(
    files: RegistryFiles, name: str, aliases: dict[str, str] | None = None
) -> SchemaDocument:
    """Parse the JSON Schema in the JSON or YAML file `name`. Raises SchemaError."""
    tree = files.copy_tree(name)
    document = SchemaDocument(name, tree, aliases, files.parse_file(name).source_map)
    document.is_api_document = get_document_key(tree) is not None
    return document


def _is_schema_file(name: str) -> bool:
    return name.lower().endswith(TREE_SUFFIXES) or get_file_loader(name) is not None


def _names_types(name: str) -> bool:
    loader = get_file_loader(name)
    return bool(loader and loader.names_types)


class SchemaFileIndex:
    """Finds the types in the files of one path, and builds their definitions."""

    def __init__(
        self,
        path: Path,
        snapshot: FileSnapshot | None = None,
        policy: KeywordPolicy | None = None,
        other_directories: Sequence[Path] = (),
    ) -> None:
        """Read no file yet. `snapshot` records what `iter_definitions` reads."""
        self.path, self.directory = path, get_registry_directory(path)
        self.files = RegistryFiles(self.directory, snapshot, other_directories)
        self.files_by_type: dict[str, dict[str, str]] = {}
        """The files of the types that a file name or the manifest names, by type and version."""
        self.problems: list[str] = []
        self.manifest_name: str | None = None
        self._policy = policy
        self._pruner = BundlePruner()
        self._aliases: dict[str, str] = {}
        self._document_names: list[str] = []
        self._referenced_names: set[str] = set()
        """Includes the files that a document uses only for servers, parameters and the like."""
        self._warnings: list[str] = []

    @cached_property
    def resolver(self) -> ReferenceResolver:
        """The linker of the JSON Schemas. It is complete after `iter_definitions`."""
        names = (name for name in self.files.file_names if name.lower().endswith(TREE_SUFFIXES))
        return ReferenceResolver(names, self._load_document, self._policy)

    def prefix_with_directory(self, error: SchemaError | str) -> str:
        """Complete the path in a message that starts with a relative file name."""
        return f"{self.directory}/{error}"

    def iter_definitions(self, engine: str) -> Iterator[IndexedDefinition | None]:
        """Yield each definition whose references resolve, and add errors to `problems`.

        None is yielded after every other unit of work, so that an asynchronous caller can return
        to the event loop. Raises RegistryError if the path or its manifest cannot be read.
        """
        yield from self._list_files()
        for name in self._document_names:
            yield from self._report_errors(self._iter_document_definitions(name, engine))
        if self.manifest_name:
            self._index_manifest(self.manifest_name)
        else:
            yield from self._index_file_names()
            for name in filter(_names_types, self.files.file_names):
                yield from self._report_errors(self._iter_file_definitions(name, engine))
        # Resolving a reference by `$id` parses every file in one step, unless they are cached.
        for files_by_version in self.files_by_type.values():
            for name in files_by_version.values():
                if not get_file_loader(name):
                    with contextlib.suppress(SchemaError):
                        yield from self.files.iter_parse_steps(name)
                        self.resolver.get_document(name)
                    yield None
        for type_name, files_by_version in self.files_by_type.items():
            for version, name in files_by_version.items():
                definitions = self._iter_file_definitions(name, engine, type_name, version)
                yield from self._report_errors(definitions)

    def add_schema_error(self, error: SchemaError) -> None:
        """Add `error` to `problems`, with the line of the keyword that it is about."""
        name, _, cause = str(error).partition(": ")
        if document := self.resolver.loaded_documents.get(name):
            pointer = None if name in self.files.file_names else ""
            if match := _ERROR_POINTER.match(cause):
                pointer = match[1]
            elif match := _ERROR_REFERENCE.match(cause):
                nodes = iter_schema_nodes(document.tree)
                pointers = (f"{at}/$ref" for at, node in nodes if node.get("$ref") == match[1])
                pointer = next(pointers, pointer)
            if pointer is not None:
                error = SchemaError(f"{document.locate_pointer(pointer)}: {cause}")
        self._add_problem(error)

    def iter_warnings(self, ignored_keywords: Container[str] = ()) -> Iterator[list[str]]:
        """Yield the warnings for each file, after `iter_definitions` found no problems."""
        yield [self.prefix_with_directory(warning) for warning in self._warnings]
        for name, document in self.resolver.loaded_documents.items():
            if document.dependencies is None:
                continue
            causes = lint_schema(document.tree, ignored_keywords=ignored_keywords)
            if name not in self.files.file_names:
                yield [
                    self.prefix_with_directory(
                        f"{document.locate_pointer(cause.partition(': ')[0])}: {cause}"
                    )
                    for cause in causes
                ]
            elif name in self.files.used_names:
                yield [self.prefix_with_directory(f"{name}: {cause}") for cause in causes]

    def iter_unused_files(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each file that defines nothing, and the cause."""
        # The directory of a manifest path may be a whole project.
        schema_directories = set(map(posixpath.dirname, self.files.used_names))
        for name in self.files.file_names:
            if (
                name in self.files.used_names
                or name in self._referenced_names
                or name == self.manifest_name
                or posixpath.basename(name).lower().startswith("readme")
            ):
                continue
            if not _is_schema_file(name):
                if self.path == self.directory:
                    yield name, "does not have the suffix of a schema file, so it is unused"
            elif self.manifest_name:
                if self.path == self.directory or posixpath.dirname(name) in schema_directories:
                    yield name, f"is not in {self.manifest_name}, and nothing refers to it"
            elif self._parse_file_name(name):
                yield name, "has no JSON Schema keyword, so it is unused"
            else:
                suffix = posixpath.splitext(name)[1].lower()
                cause = f"is neither <type>{suffix} nor <type>/<version>{suffix}"
                yield name, f"{cause}, and nothing refers to it"

    def _list_files(self) -> Iterator[None]:
        """Set the file names, the manifest and the API documents."""
        files, name = self.files, self.path.name
        if self.path == self.directory:
            files.scan_files()
            manifests = (name for name in files.file_names if name.lower() == MANIFEST_FILE_NAME)
            self.manifest_name = next(manifests, None)
        else:
            files.file_names = [name]
        for candidate in files.file_names:
            if not candidate.lower().endswith(TREE_SUFFIXES):
                continue
            may_be_document = False
            try:
                if may_be_document := files.may_be_document(candidate):
                    yield from files.iter_parse_steps(candidate)
                    if get_document_key(files.parse_file(candidate).tree):
                        self._document_names.append(candidate)
            except SchemaError as error:
                if may_be_document:
                    self._add_problem(error)
            yield None
        if self.path != self.directory and not (self._document_names or get_file_loader(name)):
            self.manifest_name = name
            files.scan_files()
        elif self.path != self.directory:
            files.has_boundary = not self._document_names

    def _report_errors(
        self, definitions: Iterator[IndexedDefinition | None]
    ) -> Iterator[IndexedDefinition | None]:
        try:
            yield from definitions
        except SchemaError as error:
            self.add_schema_error(error)
            yield None

    def _iter_document_definitions(
        self, name: str, engine: str
    ) -> Iterator[IndexedDefinition | None]:
        build_definition = partial(self._link_schema, engine)
        loader = ApiDocumentLoader(self._embedded_schemas, build_definition)
        root = DocumentNode.load_root(self.files, name)
        for document_type in loader.iter_types(root):
            if document_type is None:
                yield None
                continue
            try:
                definition = document_type.build_definition()
            except SchemaError as error:
                self.add_schema_error(error)
                yield None
            else:
                definition = replace(definition, type=_sanitize_name(document_type.name))
                yield IndexedDefinition(definition, document_type.node.locate_pointer())
        self._warnings += loader.warnings
        self._referenced_names.update(root.iter_referenced_files())

    def _iter_file_definitions(
        self, name: str, engine: str, type_name: str | None = None, version: str = ""
    ) -> Iterator[IndexedDefinition | None]:
        self.files.used_names.add(name)
        loader = get_file_loader(name)
        definitions = []
        steps = loader.load_file(self.files, name) if loader else [self._link_schema(engine, name)]
        for step in steps:
            definitions += [step] if step else []
            yield None
        if type_name is not None and loader and loader.names_types and len(definitions) != 1:
            definitions = [each for each in definitions if each.type == type_name]
            if not definitions:
                raise SchemaError(f"{name}: does not define {type_name!r}")
        if loader and loader.names_types and definitions:
            warnings = get_language(definitions[0].language).list_warnings(definitions[0])
            self._warnings += [each for each in warnings if each not in self._warnings]
        for definition in definitions:
            if type_name is not None:
                definition = replace(definition, type=type_name, version=version)
            yield IndexedDefinition(definition, SourceLocation(name))

    def _link_schema(self, engine: str, name: str) -> SchemaDefinition:
        bundle = self.resolver.build_bundle(name)
        self.files.used_names.update(map(get_document_name, bundle.resources))
        return create_definition("", "", engine, self._pruner.prune_bundle(bundle))

    @cached_property
    def _embedded_schemas(self) -> EmbeddedSchemas:
        return EmbeddedSchemas()

    def _add_problem(self, error: SchemaError | str) -> None:
        self.problems.append(self.prefix_with_directory(error))

    def _load_document(self, name: str) -> SchemaDocument:
        if self._document_names and name in self._embedded_schemas:
            return self._embedded_schemas.load_document(name)
        return load_schema_document(self.files, name, self._aliases)

    @staticmethod
    def _parse_file_name(name: str) -> tuple[str, str] | None:
        """Return the type and version that `name` declares, or None."""
        type_name, _, version = posixpath.splitext(name)[0].partition("/")
        if version and not parse_version(version):
            return None
        # macOS stores file names in NFD, but publishers send type names in NFC.
        return unicodedata.normalize("NFC", unquote(type_name)), version

    def _index_file_names(self) -> Iterator[None]:
        document_parts = set(self.files.used_names)
        if self._document_names:
            document_parts -= self._embedded_schemas.standalone_files
        for name in filter(_is_schema_file, self.files.file_names):
            is_part = name in document_parts and not get_file_loader(name)
            if is_part or _names_types(name) or not (parsed := self._parse_file_name(name)):
                continue
            if name.lower().endswith(YAML_SUFFIXES):
                with contextlib.suppress(SchemaError):
                    yield from self.files.iter_parse_steps(name)
                    if _is_other_data(self.files.parse_file(name).tree):
                        continue
            self._add_file(*parsed, name)

    def _index_manifest(self, manifest_name: str) -> None:
        try:
            manifest = self.files.parse_file(manifest_name).tree
        except SchemaError as error:
            raise RegistryError(self.prefix_with_directory(error)) from None
        entries = manifest.get("schemas") if isinstance(manifest, dict) else None
        if not isinstance(entries, list):
            cause = 'must be {"schemas": [{"urn": ..., "schema": ...}]}, with keys in lower case'
            raise RegistryError(self.prefix_with_directory(f"{manifest_name}: {cause}"))
        existing_files = set(filter(_is_schema_file, self.files.file_names))
        for index, entry in enumerate(entries):
            entry = entry if isinstance(entry, dict) else {}
            urn, path = entry.get("urn"), entry.get("schema")
            version = str(entry.get("version", ""))
            if not (urn and isinstance(urn, str) and path and isinstance(path, str)):
                cause = 'needs the keys "urn" and "schema", in lower case, with string values'
            elif version and not parse_version(version):
                cause = f"the version {version!r} is not a number"
            elif (file_name := posixpath.normpath(path.replace("\\", "/"))) in existing_files:
                self._add_file(urn, version, file_name)
                if not version:
                    self._aliases[urn] = file_name
                continue
            elif file_name.startswith(("/", "../")):
                cause = f"{path!r} is outside the registry directory"
            else:
                cause = f"there is no JSON file {path!r}"
                for candidate in existing_files:
                    if candidate.lower() == file_name.lower():
                        cause += f"; there is {candidate!r}"
            self._add_problem(f"{manifest_name}: schemas[{index}]: {cause}")

    def _add_file(self, type_name: str, version: str, file_name: str) -> None:
        type_name = _sanitize_name(type_name)
        version = version.strip().lstrip("vV")
        files_by_version = self.files_by_type.setdefault(type_name, {})
        version_number = parse_version(version)
        for other_version, other_file in files_by_version.items():
            if not (version and other_version):
                cause = f"{type_name!r} is also in {other_file}; give each of its schemas a version"
            elif parse_version(other_version) == version_number:
                cause = f"version {version} of {type_name!r} is also in {other_file}"
            else:
                continue
            self._add_problem(f"{file_name}: {cause}")
            return
        files_by_version[version] = file_name


def _sanitize_name(type_name: str) -> str:
    return type_name.encode(errors="replace").decode()


def _is_other_data(tree: object) -> bool:
    """Return whether `tree` is a mapping in which no key resembles a keyword, such as settings."""
    return (
        isinstance(tree, dict)
        and bool(tree)
        and not any(
            key in ALL_KEYWORDS or find_intended_keyword(key, type(value))
            for key, value in tree.items()
        )
    )
