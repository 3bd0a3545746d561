"""Navigates API documents, following `$ref` within and across files."""

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from proxy.common.json_pointer import escape_pointer_token, join_pointer, split_pointer
from proxy.registry.registry_files import TREE_SUFFIXES, RegistryFiles
from proxy.schemas.base import SchemaError
from proxy.schemas.json_schema.keywords import iter_schema_nodes
from proxy.schemas.source_map import SourceLocation

_MAX_REFERENCE_CHAIN = 50
_TREE_SUFFIXES = (*TREE_SUFFIXES, ".avsc")


class DocumentNode(NamedTuple):
    """A value and its location. A missing member has the value None."""

    files: RegistryFiles
    file_name: str
    pointer: str
    value: Any

    @classmethod
    def load_root(cls, files: RegistryFiles, file_name: str) -> DocumentNode:
        """Return the value of a file, or its text if it is not JSON or YAML. Raises SchemaError."""
        files.used_names.add(file_name)
        if file_name.lower().endswith(_TREE_SUFFIXES):
            return cls(files, file_name, "", files.parse_file(file_name).tree)
        text = files.read_file(file_name).decode("utf-8-sig", errors="replace")
        return cls(files, file_name, "", text)

    @property
    def key(self) -> str:
        """The key of this value in its parent, or the file name without its suffix."""
        stem = posixpath.splitext(posixpath.basename(self.file_name))[0]
        return split_pointer(self.pointer)[-1] if self.pointer else stem

    def locate_pointer(self, pointer: str = "") -> SourceLocation:
        """Return the file and line of `pointer`, which is relative to this node."""
        if not self.file_name.lower().endswith(_TREE_SUFFIXES):
            return SourceLocation(self.file_name)
        source_map = self.files.parse_file(self.file_name).source_map
        return source_map.locate_pointer(self.pointer + pointer)

    def create_error(self, cause: str) -> SchemaError:
        """Return an error that starts with the file and line of this node."""
        return SchemaError(f"{self.locate_pointer()}: {cause}")

    def get_child(self, key: str | int) -> DocumentNode:
        """Return the member `key`, without following references."""
        value = None
        if isinstance(self.value, dict):
            value = self.value.get(key)
        elif isinstance(self.value, list) and str(key).isdecimal() and len(str(key)) < 10:
            value = self.value[int(key)] if int(key) < len(self.value) else None
        return DocumentNode(
            self.files, self.file_name, f"{self.pointer}/{escape_pointer_token(key)}", value
        )

    def get_member(self, *keys: str) -> DocumentNode:
        """Return the value at `keys`, following the references of the objects that contain it."""
        node = self
        for key in keys:
            node = node.follow_references()._require_type(dict, "a mapping").get_child(key)
        return node

    def get_text(self, *keys: str) -> str | None:
        """Return the string or integer at `keys` as text, or None if it is missing."""
        node = self.get_member(*keys)._require_type(str | int, "a string")
        return None if node.value is None else str(node.value)

    def iter_members(self) -> Iterator[DocumentNode]:
        """Yield the values of this mapping."""
        node = self.follow_references()._require_type(dict, "a mapping")
        return map(node.get_child, node.value or ())

    def iter_items(self) -> Iterator[DocumentNode]:
        """Yield the items of this list."""
        node = self.follow_references()._require_type(list, "a list")
        return map(node.get_child, range(len(node.value or ())))

    def list_reference_chain(self, allow_siblings: bool = True) -> list[DocumentNode]:
        """Return this node and each `$ref` target, up to the first that is not a reference."""
        chain = [self]
        while (
            isinstance(value := chain[-1].value, dict)
            and "$ref" in value
            and (allow_siblings or len(value) == 1)
        ):
            if len(chain) > _MAX_REFERENCE_CHAIN:
                raise self.create_error(f"$ref {self.value['$ref']!r} is circular")
            chain.append(chain[-1].resolve_reference())
        return chain

    def follow_references(self) -> DocumentNode:
        """Return the final target if this node is a reference, and otherwise this node."""
        return self.list_reference_chain()[-1]

    def resolve_reference(self) -> DocumentNode:
        """Return the target of this node's `$ref`. Raises SchemaError."""
        source = self.get_child("$ref")._require_type(str, "a string")
        address, _, fragment = (source.value or "").partition("#")
        root = source._load_target_file(address)
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            pointers = [
                pointer
                for pointer, node in iter_schema_nodes(root.value)
                if node.get("$anchor") == fragment or node.get("$id") == f"#{fragment}"
            ]
        else:
            pointers = [fragment]
            if not address and fragment.startswith(("/$defs/", "/definitions/")):
                # A schema that was pasted into the document refers to its own definitions.
                tokens = split_pointer(self.pointer)
                pointers += (
                    join_pointer(tokens[:length]) + fragment for length in range(len(tokens), 0, -1)
                )
        for index, pointer in enumerate(pointers):
            target = root._find_descendant(pointer, follows_references=not index)
            if source.value and target.value is not None:
                return target
        raise source.create_error(f"$ref {source.value!r} points to nothing")

    def iter_referenced_files(self) -> Iterator[str]:
        """Yield the file name for each `$ref` below this node, without reading the file."""
        pending = [self.value]
        while pending:
            if isinstance(value := pending.pop(), list):
                pending += value
            elif isinstance(value, dict):
                pending += value.values()
                if isinstance(reference := value.get("$ref"), str):
                    yield self._get_target_name(reference.partition("#")[0])

    def _get_target_name(self, address: str) -> str:
        directory = posixpath.dirname(self.file_name)
        return posixpath.normpath(posixpath.join(directory, unquote(address)))

    def _find_descendant(self, pointer: str, follows_references: bool) -> DocumentNode:
        node = self
        for index, token in enumerate(split_pointer(pointer)):
            child = node.get_child(token)
            if child.value is None and follows_references and index:
                # `#/channels/a/messages/b` is valid where `a` is itself a reference.
                try:
                    child = node.follow_references().get_child(token)
                except RecursionError:
                    raise node.create_error("$ref is circular") from None
            node = child
        return node

    def _load_target_file(self, address: str) -> DocumentNode:
        root = self.load_root(self.files, self.file_name)
        if not address or address == root.get_child("$id").value:
            return root
        try:
            if urlsplit(address).scheme or unquote(address).startswith("/"):
                raise ValueError("is not a relative path, and URLs are never fetched")
            return self.load_root(self.files, self._get_target_name(address))
        except (SchemaError, ValueError) as error:
            raise self.create_error(f"$ref {self.value!r}: {error}") from None

    def _require_type(self, expected_type: Any, description: str) -> DocumentNode:
        if self.value is not None and not isinstance(self.value, expected_type):
            raise self.create_error(f"{self.key} must be {description}")
        return self
