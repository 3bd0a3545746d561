"""Removes from a bundle the definitions of other documents that its root never reaches.

Without this, N types that share one file of N definitions take quadratic time and memory.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from proxy.common.json_pointer import split_pointer
from proxy.schemas.json_schema.compiler import compile_bundle
from proxy.schemas.json_schema.keywords import SENSITIVE_KEYWORD
from proxy.schemas.json_schema.references import REGISTRY_BASE_URI, SchemaBundle

type _Path = tuple[str, ...]
"""The keys that lead to a part of a document. The empty path is the whole document."""

_CONTAINER_PATHS = ((), ("definitions",), ("$defs",), ("components",), ("components", "schemas"))
"""The objects whose members are kept or removed separately."""
_IDENTITY_KEYWORDS = ("$schema", "$id", "id")
_DYNAMIC_SCOPE_KEYWORDS = frozenset({"$dynamicAnchor", "$recursiveAnchor", "$recursiveRef"})


class _Part(NamedTuple):
    references: list[tuple[str, str]]
    """The document URI and the fragment of each reference."""
    patterns: list[str]


def _iter_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in `value`. Treating data as a schema only keeps more definitions."""
    pending = [value]
    for item in pending:
        if type(item) is dict:
            yield item
            pending += item.values()
        elif type(item) is list:
            pending += item


class _Document:
    """A linked document, divided into parts on demand."""

    def __init__(self, uri: str, tree: Any) -> None:
        self._uri, self._tree = uri, tree
        self._parts: dict[_Path, _Part] = {}

    def find_path(self, fragment: str) -> _Path:
        """Return the part that contains the target of `fragment`."""
        if not (fragment.startswith("/") and self._is_divisible):
            return ()
        path, node = tuple[str, ...](), self._tree
        for token in split_pointer(unquote(fragment)):
            if path not in _CONTAINER_PATHS or not (type(node) is dict and token in node):
                break
            path, node = (*path, token), node[token]
        return path

    def get_part(self, path: _Path) -> _Part:
        """Return what the part at `path` contains."""
        if path not in self._parts:
            part = self._parts[path] = _Part([], [])
            for node in _iter_objects(self._get_value(path)):
                for keyword in ("$ref", "$dynamicRef", "$schema"):
                    if isinstance(reference := node.get(keyword), str):
                        address, _, fragment = reference.partition("#")
                        part.references.append((address.partition("?")[0] or self._uri, fragment))
                if isinstance(pattern := node.get("pattern"), str):
                    part.patterns.append(pattern)
                if isinstance(schemas := node.get("patternProperties"), dict):
                    part.patterns.extend(schemas)
        return self._parts[path]

    def extract_parts(self, paths: set[_Path]) -> Any:
        """Return the document with only `paths`. It shares its values with the original."""
        if () in paths:
            return self._tree
        root = {key: self._tree[key] for key in _IDENTITY_KEYWORDS if key in self._tree}
        for path in sorted(paths):
            if not any(path[:length] in paths for length in range(1, len(path))):
                parent = root
                for key in path[:-1]:
                    parent = parent.setdefault(key, {})
                parent[path[-1]] = self._get_value(path)
        return root

    @cached_property
    def has_sensitive_keyword(self) -> bool:
        """Whether any part has the annotation for masking."""
        return any(SENSITIVE_KEYWORD in node for node in _iter_objects(self._tree))

    @cached_property
    def _is_divisible(self) -> bool:
        """False if the target of a reference can depend on more than its pointer."""
        if not isinstance(self._tree, dict) or REGISTRY_BASE_URI in str(self._tree["$schema"]):
            return False
        return not any(
            not _DYNAMIC_SCOPE_KEYWORDS.isdisjoint(node)
            or (node is not self._tree and any(map(self._is_own_uri, node.items())))
            for node in _iter_objects(self._tree)
        )

    def _is_own_uri(self, member: tuple[str, Any]) -> bool:
        key, value = member
        return key in ("$id", "id") and isinstance(value, str) and value.startswith(self._uri)

    def _get_value(self, path: _Path) -> Any:
        value = self._tree
        for key in path:
            value = value[key]
        return value


class BundlePruner:
    """Prunes the bundles of one `ReferenceResolver`, and analyzes each definition once."""

    def __init__(self) -> None:
        self._documents: dict[str, _Document] = {}
        self._checked_uris: set[str] = set()

    def prune_bundle(self, bundle: SchemaBundle) -> SchemaBundle:
        """Return an equivalent bundle. Raises SchemaError once if a removed part is invalid."""
        if len(bundle.resources) == 1:
            return bundle
        for uri in bundle.resources.keys() - self._documents.keys():
            self._documents[uri] = _Document(uri, bundle.resources[uri])
        paths_by_uri = self._find_reachable_paths(bundle)
        pruned_uris = {uri for uri in bundle.resources if () not in paths_by_uri.get(uri, ())}
        if not pruned_uris:
            return bundle
        if not pruned_uris <= self._checked_uris:
            self._checked_uris |= pruned_uris
            compile_bundle(bundle)
        resources = {
            uri: self._documents[uri].extract_parts(paths_by_uri[uri])
            for uri in bundle.resources
            if uri in paths_by_uri
        }
        patterns = {
            pattern
            for uri, paths in paths_by_uri.items()
            for path in paths
            for pattern in self._documents[uri].get_part(path).patterns
        }
        return replace(
            bundle,
            resources=resources,
            patterns=sorted(patterns.intersection(bundle.patterns)),
            is_sensitive=any(self._documents[uri].has_sensitive_keyword for uri in pruned_uris),
        )

    def _find_reachable_paths(self, bundle: SchemaBundle) -> dict[str, set[_Path]]:
        paths_by_uri: dict[str, set[_Path]] = {}
        pending = [(bundle.uri, "")]
        for uri, fragment in pending:
            if uri in bundle.resources and () not in (paths := paths_by_uri.setdefault(uri, set())):
                document = self._documents[uri]
                if (path := document.find_path(fragment)) not in paths:
                    paths.add(path)
                    pending += document.get_part(path).references
        return paths_by_uri
