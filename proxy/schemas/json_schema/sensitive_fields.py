"""Finds the values to mask in a message whose schemas use `x-gdpr-sensitive`.

The search fails closed. If any schema has an annotation, a value is visible only at a location that
a schema declares and none annotates. Every branch of a combinator applies, whether or not the value
matches it. A value of the wrong JSON type is masked as a whole if any expected child is annotated.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache, partial
from types import NoneType
from typing import Any

import jsonschema_rs as rs

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.base import SchemaDefinition
from proxy.schemas.envelope_masking import list_members, split_envelope
from proxy.schemas.json_schema.compiler import compile_pattern, create_resolver
from proxy.schemas.json_schema.keywords import SENSITIVE_KEYWORD, iter_subschemas
from proxy.schemas.json_schema.references import SchemaBundle
from proxy.schemas.json_schema.schema import load_bundle

_SAME_VALUE_KEYWORDS = ("allOf", "anyOf", "oneOf", "if", "then", "else", "not")
_OTHER_PROPERTY_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
_ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_WHOLE_VALUE_KEYWORDS = ("propertyNames", "contentSchema")
"""An annotation below one of these masks the whole object or string."""
_UNKNOWN_SCHEMA = {SENSITIVE_KEYWORD: True}
"""Replaces the target of a reference that cannot be resolved statically."""
_MAX_CACHED_LOCATIONS = 4096

type _ScopedSchema = tuple[dict[str, Any], rs.Resolver]
"""A schema, and the resolver for its references."""
type _ChildGetter = Callable[[dict[str, Any]], list[Any]]


def find_sensitive_pointers(
    definitions: Iterable[SchemaDefinition], document: Any, payload_pointer: str
) -> list[str]:
    """Return pointers into `document` to the values to mask, including those of the envelope."""
    if (finder := _create_finder(tuple(definitions))) is None:
        return []
    if (parts := split_envelope(document, payload_pointer)) is None:
        return [""]
    pointers, payload = parts
    return [*pointers, *finder.iter_pointers(payload, payload_pointer)]


@lru_cache(512)
def _create_finder(definitions: tuple[SchemaDefinition, ...]) -> _SensitiveValueFinder | None:
    """Return None if no schema has an annotation."""
    bundles = [load_bundle(definition) for definition in definitions]
    if any(
        bundle.is_sensitive or any(map(_has_annotation, bundle.resources.values()))
        for bundle in bundles
    ):
        return _SensitiveValueFinder(bundles)
    return None


def _has_annotation(tree: Any) -> bool:
    """Return whether any subschema of `tree` is annotated, without following references."""
    return isinstance(tree, dict) and (
        bool(tree.get(SENSITIVE_KEYWORD))
        or any(_has_annotation(child) for _, _, child in iter_subschemas(tree))
    )


def _get_keyword_schemas(node: dict[str, Any], keywords: Iterable[str]) -> list[Any]:
    """Return the subschemas of keywords whose value is a schema or a list of schemas."""
    values = [node.get(keyword) for keyword in keywords]
    return [child for value in values for child in (value if isinstance(value, list) else [value])]


def _get_mapped_schemas(node: dict[str, Any], *keywords: str) -> list[Any]:
    """Return the subschemas of keywords whose value maps names to schemas."""
    mappings = [node[keyword] for keyword in keywords if isinstance(node.get(keyword), dict)]
    return [child for mapping in mappings for child in mapping.values()]


def _get_property_schemas(node: dict[str, Any], key: str) -> list[Any]:
    schemas = [
        schema
        for pattern, schema in node.get("patternProperties", {}).items()
        if compile_pattern(pattern)(key)
    ]
    if key in node.get("properties", {}):
        schemas.append(node["properties"][key])
    return schemas or [node.get(keyword) for keyword in _OTHER_PROPERTY_KEYWORDS]


def _get_positional_schemas(node: dict[str, Any]) -> list[Any]:
    values = node.get("items"), node.get("prefixItems")
    return next((value for value in values if isinstance(value, list)), [])


def _get_item_schemas(node: dict[str, Any], index: int) -> list[Any]:
    remaining = [node.get("items"), node.get("additionalItems"), node.get("unevaluatedItems")]
    return [*(_get_positional_schemas(node)[index : index + 1] or remaining), node.get("contains")]


def _get_named_schemas(node: dict[str, Any]) -> list[Any]:
    return _get_mapped_schemas(node, "properties")


def _get_whole_value_schemas(node: dict[str, Any]) -> list[Any]:
    return _get_keyword_schemas(node, _WHOLE_VALUE_KEYWORDS)


def _get_child_schemas(node: dict[str, Any]) -> list[Any]:
    return (
        _get_all_property_schemas(node)
        + _get_all_item_schemas(node)
        + _get_whole_value_schemas(node)
    )


def _get_all_property_schemas(node: dict[str, Any]) -> list[Any]:
    others = [node.get(keyword) for keyword in _OTHER_PROPERTY_KEYWORDS]
    return _get_mapped_schemas(node, "properties", "patternProperties") + others


def _get_all_item_schemas(node: dict[str, Any]) -> list[Any]:
    return _get_keyword_schemas(node, _ITEM_KEYWORDS)


def _is_annotated(schemas: list[_ScopedSchema]) -> bool:
    return any(node.get(SENSITIVE_KEYWORD) for node, _ in schemas)


class _SensitiveValueFinder:
    def __init__(self, bundles: list[SchemaBundle]) -> None:
        # Each lookup returns new objects, so cycle detection by `id` needs this cache.
        self._resolved: dict[tuple[str, str], tuple[Any, rs.Resolver]] = {}
        self._locations: dict[frozenset[int], _Location] = {}
        self._roots = self.expand_schemas(
            (bundle.root, create_resolver(bundle)) for bundle in bundles
        )

    def expand_schemas(self, schemas: Iterable[tuple[Any, rs.Resolver]]) -> list[_ScopedSchema]:
        """Return `schemas` and every subschema or reference that applies to the same value."""
        expanded: dict[int, _ScopedSchema] = {}
        stack = list(schemas)
        while stack:
            node, resolver = stack.pop()
            if not isinstance(node, dict) or id(node) in expanded:
                continue
            schema_id = node.get("$id", node.get("id"))
            if isinstance(schema_id, str) and "?" in schema_id:  # An embedded resource.
                resolver = self._resolve_reference(resolver, schema_id)[1]
            expanded[id(node)] = node, resolver
            if isinstance(node.get("$ref"), str):
                stack.append(self._resolve_reference(resolver, node["$ref"]))
            if "$dynamicRef" in node or "$recursiveRef" in node:
                stack.append((_UNKNOWN_SCHEMA, resolver))
            subschemas = _get_keyword_schemas(node, _SAME_VALUE_KEYWORDS)
            subschemas += _get_mapped_schemas(node, "dependencies", "dependentSchemas")
            stack += [(subschema, resolver) for subschema in subschemas]
        return list(expanded.values())

    def contains_annotation(self, schemas: list[_ScopedSchema]) -> bool:
        """Return whether `schemas` or their descendants at any depth are annotated."""
        visited: set[int] = set()
        while schemas := [schema for schema in schemas if id(schema[0]) not in visited]:
            if _is_annotated(schemas):
                return True
            visited.update(id(node) for node, _ in schemas)
            schemas = self.expand_children(schemas, _get_child_schemas)
        return False

    def get_location(self, schemas: list[_ScopedSchema]) -> _Location:
        """Return the location for the expanded `schemas`, which equal sets of schemas share."""
        key = frozenset(id(node) for node, _ in schemas)
        if key not in self._locations:
            self._locations[key] = _Location(self, schemas)
        return self._locations[key]

    def iter_pointers(self, payload: Any, payload_pointer: str) -> Iterator[str]:
        """Yield the pointer to each value to mask, in document order."""
        if len(self._locations) > _MAX_CACHED_LOCATIONS:
            self._locations.clear()
        stack: list[tuple[_Location | None, Any, str]] = [
            (self.get_location(self._roots), payload, payload_pointer)
        ]
        while stack:
            location, value, pointer = stack.pop()
            if location is None or location.is_masked_as_whole(value):
                yield pointer
                continue
            for token, member in reversed(list_members(value)):
                child = location.find_member(token)
                if child is None or type(member) not in child.visible_scalar_types:
                    stack.append((child, member, f"{pointer}/{escape_pointer_token(token)}"))

    def expand_children(
        self, schemas: list[_ScopedSchema], get_children: _ChildGetter
    ) -> list[_ScopedSchema]:
        """Return the expanded subschemas that `get_children` selects in each of `schemas`."""
        return self.expand_schemas(
            (child, resolver) for node, resolver in schemas for child in get_children(node)
        )

    def _resolve_reference(self, resolver: rs.Resolver, reference: str) -> tuple[Any, rs.Resolver]:
        key = (resolver.base_uri, reference)
        if key not in self._resolved:
            try:
                target = resolver.lookup(reference)
                self._resolved[key] = target.contents, target.resolver
            except rs.ReferencingError:
                self._resolved[key] = _UNKNOWN_SCHEMA, resolver
        return self._resolved[key]


class _Location:
    """The schemas that apply to one value. Caches what depends on the schemas alone."""

    def __init__(self, finder: _SensitiveValueFinder, schemas: list[_ScopedSchema]) -> None:
        self.visible_scalar_types: set[type] = set()
        """The types for which `is_masked_as_whole` has returned False, other than containers."""
        self._finder, self._schemas = finder, schemas
        self._is_masked_by_type: dict[type, bool] = {}
        self._members: dict[str | int, _Location | None] = {}
        self._prefix_length = max(
            (len(_get_positional_schemas(node)) for node, _ in schemas), default=0
        )

    def is_masked_as_whole(self, value: Any) -> bool:
        """Return whether `value` is masked, whatever its members are."""
        value_type = type(value)
        if (is_masked := self._is_masked_by_type.get(value_type)) is None:
            is_masked = self._is_masked_by_type[value_type] = (
                _is_annotated(self._schemas)
                or self._is_sensitive_type_mismatch(value_type)
                or self._has_annotated_child(_get_whole_value_schemas)
            )
            if not (is_masked or isinstance(value, dict | list)):
                self.visible_scalar_types.add(value_type)
        # If no key is declared, the keys are data too.
        return is_masked or (isinstance(value, dict) and bool(value) and not self._declares_keys)

    def find_member(self, token: str | int) -> _Location | None:
        """Return the location of the member at `token`, or None if no schema declares it."""
        if token in self._members:
            return self._members[token]
        if isinstance(token, int) and token > self._prefix_length:
            return self.find_member(self._prefix_length)
        schemas = self._find_member_schemas(token)
        location = None if schemas is None else self._finder.get_location(schemas)
        # Senders choose the other keys, so caching them would not be bounded.
        if isinstance(token, int) or self._is_named(token):
            self._members[token] = location
        return location

    @cached_property
    def _declares_keys(self) -> bool:
        return any(
            child
            for node, _ in self._schemas
            for child in (*node.get("properties", ()), *_get_all_property_schemas(node))
        )

    @cached_property
    def _needs_name(self) -> bool:
        """Beside an annotated property, any other key may be a misspelling of its name."""
        return self._has_annotated_child(_get_named_schemas)

    def _is_named(self, key: str) -> bool:
        return any(
            node.get("properties", {}).get(key, False) is not False for node, _ in self._schemas
        )

    def _find_member_schemas(self, token: str | int) -> list[_ScopedSchema] | None:
        expand_children = partial(self._finder.expand_children, self._schemas)
        if isinstance(token, int):
            return expand_children(lambda node: _get_item_schemas(node, token)) or None
        is_named = self._is_named(token)
        if self._needs_name and not is_named:
            return None
        children = expand_children(lambda node: _get_property_schemas(node, token))
        return children if is_named or any(node for node, _ in children) else None

    def _has_annotated_child(self, get_children: _ChildGetter) -> bool:
        children = self._finder.expand_children(self._schemas, get_children)
        return self._finder.contains_annotation(children)

    def _is_sensitive_type_mismatch(self, value_type: type) -> bool:
        """Detect, for example, an array or string where an annotated object is expected."""
        if value_type is NoneType:
            return False
        getters: dict[type, Any] = {dict: _get_all_property_schemas, list: _get_all_item_schemas}
        get_matching = getters.pop(value_type, None)
        if get_matching and any(child for node, _ in self._schemas for child in get_matching(node)):
            return False
        return any(map(self._has_annotated_child, getters.values()))
