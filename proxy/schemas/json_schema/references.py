"""Resolves `$ref`s between schemas, so that the engines never retrieve a URI.

Linking replaces the `$id` of each resource with a unique URI and rewrites every reference to one of
those URIs. If two documents declare the same `$id`, a reference resolves to its own document.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import msgspec

from proxy.schemas.base import SchemaError
from proxy.schemas.json_parser import parse_schema_text
from proxy.schemas.json_schema.keywords import (
    DEFAULT_DRAFT,
    DRAFT_URIS,
    KEYWORDS_BY_DRAFT,
    infer_draft,
    iter_schema_nodes,
    iter_subschemas,
    parse_draft,
)
from proxy.schemas.json_schema.misspellings import explain_unknown_root, iter_keyword_errors
from proxy.schemas.source_map import SourceLocation, SourceMap

REGISTRY_BASE_URI = "https://registry.invalid/schemas/"
"""A reference to a path outside the registry directory loses this prefix and does not resolve."""
MAX_SCHEMA_DEPTH = 100
_MAX_REPORTED_KEYWORD_ERRORS = 10
_IGNORE_HINT = "(list an intended name in registry.ignore_keywords)"
_FILE_SCHEME_PATTERN = re.compile(r"\Afile:/*")
_METASCHEMA_PATTERN = re.compile(r"https?://json-schema\.org/draft/20\d\d-\d\d/meta/[-a-z]+")


class SchemaBundle(msgspec.Struct, frozen=True):
    """A schema and all schemas that it references. References are absolute or start with `#`."""

    uri: str
    resources: dict[str, Any]
    """Parsed schemas by URI. Every schema that is an object has a `$schema`."""
    draft: int = DEFAULT_DRAFT
    patterns: list[str] = []
    unique_items: bool = False
    has_references: bool = False
    is_sensitive: bool = False
    """Whether a document had an annotation for masking before it was pruned."""

    @property
    def root(self) -> Any:
        """The parsed root schema."""
        return self.resources[self.uri]

    @property
    def name(self) -> str:
        """The file or subject name of the root schema."""
        return get_document_name(self.uri)


def get_document_name(uri: str) -> str:
    """Return the file or subject name for the URI of a linked schema."""
    return unquote(uri.removeprefix(REGISTRY_BASE_URI).partition("?")[0])


class KeywordPolicy(NamedTuple):
    """The settings `registry.ignore_keywords` and `registry.ignore_formats`."""

    ignored_keywords: Collection[str] = ()
    ignored_formats: Collection[str] = ()


class _Reference(NamedTuple):
    node: dict[str, Any]
    keyword: str
    base_uri: str
    is_schema: bool
    """False under an unknown keyword, where the node may be data instead of a schema."""


class SchemaDocument:
    """A parsed schema, which linking mutates."""

    def __init__(
        self,
        name: str,
        tree: Any,
        aliases: Mapping[str, str] | None = None,
        source_map: SourceMap | None = None,
    ) -> None:
        """`aliases` maps references, as written in this schema, to document names."""
        if not isinstance(tree, dict | bool):
            raise SchemaError(f"{name}: a schema must be a JSON object or a boolean")
        self.name, self.tree, self.aliases = name, tree, aliases or {}
        self._source_map = source_map
        self.uri = REGISTRY_BASE_URI + quote(name, errors="replace")
        self.ids: dict[str, str] = {}
        """Maps each declared `$id`, made absolute, to the URI that replaces it."""
        self.root_relative_id: str | None = None
        """The root's `$id`, resolved against the registry directory instead of the file."""
        self.format_nodes: list[dict[str, Any]] = []
        self.references: list[_Reference] = []
        self.dependencies: list[SchemaDocument] | None = None
        """The documents that this one references, or None until it is linked."""
        self.patterns: list[str] = []
        self.unique_items = False
        self.is_api_document = False
        """Whether the root is an AsyncAPI or OpenAPI object, so that only its parts are schemas."""
        self.draft: int | None = DEFAULT_DRAFT
        """None if `$schema` is a custom metaschema."""
        if isinstance(tree, dict):
            if "$schema" not in tree:
                tree["$schema"] = DRAFT_URIS[infer_draft(tree)]
            self.draft = parse_draft(str(tree["$schema"]))
            try:
                self._index_schema(tree, self.uri, self.draft or max(DRAFT_URIS), True, 0)
            except ValueError as error:
                raise SchemaError(f"{name}: an $id is not a URI: {error}") from None

    @cached_property
    def schema_pointers(self) -> set[str]:
        """The locations that are schemas even if no other document references them."""
        return {pointer for pointer, _ in iter_schema_nodes(self.tree)}

    @cached_property
    def referenced_fragments(self) -> set[tuple[str, str]]:
        """The URI and fragment of each reference that has a URI. Read it only after linking."""
        parts = (node[keyword].partition("#") for node, keyword, _, _ in self.references)
        return {(uri, unquote(fragment)) for uri, _, fragment in parts if uri}

    def locate_pointer(self, pointer: str) -> SourceLocation:
        """Return the file and line of `pointer`, or only the name if there is no source map."""
        if self._source_map:
            return self._source_map.locate_pointer(pointer)
        return SourceLocation(self.name)

    def _index_schema(
        self, node: dict[str, Any], base_uri: str, draft: int, is_schema: bool, depth: int
    ) -> None:
        """Collect the ids, references and patterns of `node`, and assign unique URIs."""
        if depth > MAX_SCHEMA_DEPTH:
            raise SchemaError(f"{self.name}: nested more than {MAX_SCHEMA_DEPTH} schemas deep")
        if is_schema and isinstance(dialect := node.get("$schema"), str):
            if declared_draft := parse_draft(dialect):
                draft, node["$schema"] = declared_draft, DRAFT_URIS[declared_draft]
            else:
                self.references.append(_Reference(node, "$schema", base_uri, not depth))
        key = "id" if draft == 4 else "$id"
        if (
            is_schema
            and isinstance(declared_id := node.get(key), str)
            and declared_id[:1] not in ("#", "")
        ):
            address, separator, anchor = declared_id.partition("#")
            # Before 2019-09, the siblings of `$ref` are ignored.
            if depth and draft <= 7 and "$ref" in node:
                del node[key]
            else:
                base_uri = urljoin(base_uri, address)
                if not depth:
                    self.root_relative_id = urljoin(REGISTRY_BASE_URI, address)
                assigned_uri = f"{self.uri}?{len(self.ids)}" if depth else self.uri
                node[key] = self.ids.setdefault(base_uri, assigned_uri) + (
                    anchor and separator + anchor
                )
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(node.get(keyword), str):
                self.references.append(_Reference(node, keyword, base_uri, is_schema))
        if isinstance(node.get("pattern"), str):
            self.patterns.append(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            self.patterns += node["patternProperties"]
        if isinstance(node.get("format"), str):
            self.format_nodes.append(node)
        if node.get("uniqueItems") is True:
            self.unique_items = True
        known_keywords = KEYWORDS_BY_DRAFT[draft]
        for keyword, _, child in iter_subschemas(node):
            child_is_schema = is_schema and (keyword in known_keywords or keyword == "$defs")
            self._index_schema(child, base_uri, draft, child_is_schema, depth + 1)


class ReferenceResolver:
    """Links a set of documents that may reference each other, loading each on first use."""

    def __init__(
        self,
        names: Iterable[str],
        load: Callable[[str], SchemaDocument],
        policy: KeywordPolicy | None = None,
    ) -> None:
        """With a `policy`, a misspelled keyword is an error. Without one, it is ignored."""
        self._policy = policy
        self._keyword_errors: dict[tuple[str, frozenset[str]], list[str]] = {}
        self._names = dict.fromkeys(names)
        self._load_document = load
        self.loaded_documents: dict[str, SchemaDocument] = {}

    def get_document(self, name: str) -> SchemaDocument:
        """Return the document `name`, loading it if necessary. Raises SchemaError."""
        if name not in self.loaded_documents:
            document = self.loaded_documents[name] = self._load_document(name)
            ignored_formats = self._policy.ignored_formats if self._policy else ()
            for node in document.format_nodes:
                if node.get("format") in ignored_formats:
                    del node["format"]
        return self.loaded_documents[name]

    def build_bundle(self, name: str) -> SchemaBundle:
        """Link the document `name` and its transitive references. Raises SchemaError."""
        root = self.get_document(name)
        if root.is_api_document:
            raise SchemaError(f"{name}: is an API document, not a schema")
        closure, stack = {root.uri: root}, [root]
        while stack:
            for dependency in self._link_document(stack.pop()):
                if dependency.uri not in closure:
                    closure[dependency.uri] = dependency
                    stack.append(dependency)
        documents = closure.values()
        if self._policy:
            self._check_keywords(root, documents, self._policy.ignored_keywords)
        return SchemaBundle(
            root.uri,
            {document.uri: document.tree for document in documents},
            next((document.draft for document in documents if document.draft), max(DRAFT_URIS)),
            [pattern for document in documents for pattern in document.patterns],
            any(document.unique_items for document in documents),
            any(document.references for document in documents),
        )

    def _check_keywords(
        self, root: SchemaDocument, documents: Collection[SchemaDocument], ignored: Collection[str]
    ) -> None:
        """Raise SchemaError if a keyword error weakens the linked `documents`."""
        fragments_by_uri = _collect_fragments(documents)
        for document in documents:
            fragments = frozenset(fragments_by_uri.get(document.uri, ()))
            other_roots = fragments - document.schema_pointers if any(fragments) else frozenset()
            key = document.name, other_roots
            if key not in self._keyword_errors:
                errors = iter_keyword_errors(document.tree, ignored, sorted(other_roots))
                self._keyword_errors[key] = [
                    f"{document.locate_pointer(pointer)}: at {pointer}: {cause}"
                    for pointer, cause in islice(errors, _MAX_REPORTED_KEYWORD_ERRORS)
                ]
            if messages := self._keyword_errors[key]:
                raise SchemaError(f"{'; '.join(messages)} {_IGNORE_HINT}")
            cause = explain_unknown_root(document.tree, ignored, document.draft or max(DRAFT_URIS))
            if cause and document is root:
                # A file of named definitions is also a type if it is in the registry's root.
                fragments = frozenset(self._all_fragments.get(root.uri, ()))
            if cause and not any(fragments):
                raise SchemaError(f"{document.locate_pointer('')}: {cause} {_IGNORE_HINT}")

    @cached_property
    def _all_fragments(self) -> dict[str, set[str]]:
        documents = []
        for name in self._names:
            with suppress(SchemaError):
                self._link_document(self.get_document(name))
                documents.append(self.get_document(name))
        return _collect_fragments(documents)

    def _link_document(self, document: SchemaDocument) -> list[SchemaDocument]:
        """Rewrite the references in `document`, and return the documents that they point to."""
        if document.dependencies is not None:
            return document.dependencies
        dependencies: dict[SchemaDocument, None] = {}
        changes = []
        find_target = cache(partial(self._find_target, document))
        for node, keyword, base_uri, is_schema in document.references:
            address, separator, fragment = node[keyword].partition("#")
            if not address:
                continue
            try:
                resolved = find_target(base_uri, address)
            except ValueError:
                resolved = None
            if resolved and resolved[0].is_api_document and not fragment:
                cause = "is an API document, not a schema"
                raise SchemaError(f"{document.name}: {keyword} {node[keyword]!r} {cause}")
            if resolved:
                dependencies[resolved[0]] = None
                changes.append((node, keyword, resolved[1] + (fragment and separator + fragment)))
            elif draft := parse_draft(address):
                changes.append((node, keyword, f"{DRAFT_URIS[draft].rstrip('#')}#{fragment}"))
            elif keyword == "$schema" and is_schema:
                raise SchemaError(
                    f"{document.name}: $schema {address!r} is not one of the drafts 4, 6, 7,"
                    " 2019-09 and 2020-12, and is not in the registry"
                )
            elif is_schema and not _METASCHEMA_PATTERN.fullmatch(address):
                raise SchemaError(
                    f"{document.name}: {keyword} {node[keyword]!r} is not in the registry, and"
                    " external references are never read or fetched"
                )
        for node, keyword, target in changes:
            node[keyword] = target
        document.dependencies = list(dependencies)
        return document.dependencies

    def _find_target(
        self, source: SchemaDocument, base_uri: str, address: str
    ) -> tuple[SchemaDocument, str] | None:
        """Return the document and the assigned URI for `address`, or None."""
        target = urljoin(base_uri, address)
        if target in source.ids:
            return source, source.ids[target]
        if name := source.aliases.get(address) or source.aliases.get(target):
            return self._find_by_name(name)
        path = _FILE_SCHEME_PATTERN.sub("", address)
        # Published schemas also write relative `$id`s and paths as if every file were in one root.
        root_relative_uri = urljoin(source.root_relative_id or REGISTRY_BASE_URI, path)
        return (
            self._find_by_path(urljoin(source.uri, address))
            or self._find_by_id(source, address, target)
            or self._find_by_path(urljoin(source.uri, path))
            or self._find_by_id(source, address, urljoin(REGISTRY_BASE_URI, path), True)
            or self._find_by_id(source, address, root_relative_uri, True)
            or (self._find_by_path(urljoin(REGISTRY_BASE_URI, path)) if path != address else None)
        )

    def _find_by_name(self, name: str) -> tuple[SchemaDocument, str]:
        document = self.get_document(name)
        return document, document.uri

    def _find_by_path(self, uri: str) -> tuple[SchemaDocument, str] | None:
        name = get_document_name(uri)
        exists = uri.startswith(REGISTRY_BASE_URI) and name in self._names
        return self._find_by_name(name) if exists else None

    def _find_by_id(
        self, source: SchemaDocument, address: str, uri: str, is_root_relative: bool = False
    ) -> tuple[SchemaDocument, str] | None:
        owners = self._targets_by_id.get((uri, is_root_relative), [])
        if len(owners) > 1:
            raise SchemaError(
                f"{source.name}: $ref {address!r} is the $id of both {owners[0][0].name} and"
                f" {owners[1][0].name}; refer to one of them by its path"
            )
        return owners[0] if owners else None

    @cached_property
    def _targets_by_id(self) -> dict[tuple[str, bool], list[tuple[SchemaDocument, str]]]:
        """Documents and assigned URIs, by absolute `$id` and whether it is `root_relative_id`."""
        owners: dict[tuple[str, bool], list[tuple[SchemaDocument, str]]] = {}
        for name in self._names:
            # An invalid file is reported only when a type or a path references it.
            with suppress(SchemaError):
                document = self.get_document(name)
                for uri, assigned_uri in document.ids.items():
                    owners.setdefault((uri, False), []).append((document, assigned_uri))
                if root_id := document.root_relative_id:
                    owners.setdefault((root_id, True), []).append((document, document.uri))
        return owners


def _collect_fragments(documents: Iterable[SchemaDocument]) -> dict[str, set[str]]:
    """Return the fragments that the linked `documents` reference, by the URI of the target."""
    fragments_by_uri: dict[str, set[str]] = {}
    for document in documents:
        for uri, fragment in document.referenced_fragments:
            fragments_by_uri.setdefault(uri, set()).add(fragment)
    return fragments_by_uri


def create_standalone_bundle(schema: Any, name: str = "schema.json") -> SchemaBundle:
    """Bundle a copy of a schema that has no external references. Raises SchemaError."""
    return ReferenceResolver(
        [name], lambda _: SchemaDocument(name, parse_schema_text(name, json.dumps(schema)))
    ).build_bundle(name)
