"""Keeps the cost of reporting a failed `anyOf` or `oneOf` linear in the payload size.

jsonschema-rs reports every error of every branch, each with a copy of its value. With a recursive
schema that is exponential: a 25-byte payload can need 70 MB. `is_valid` does not have this cost.
"""

from collections.abc import Iterator
from typing import Any

import jsonschema_rs as rs

from proxy.schemas.json_schema.compiler import create_resolver
from proxy.schemas.json_schema.keywords import iter_subschemas, parse_draft
from proxy.schemas.json_schema.references import SchemaBundle

COMBINATOR_KEYWORDS = ("anyOf", "oneOf")
ORIGINAL_KEYWORD_ANNOTATION = "x-gate-original-keyword"
"""Records which combinator a generated `not` replaces, for the error message."""
_NULL_SCHEMA = {"type": "null"}


def _walk_schema(schema: Any, skipped_keywords: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for keyword, _, child in iter_subschemas(schema):
            if keyword not in skipped_keywords:
                yield from _walk_schema(child, skipped_keywords)


def may_recurse(bundle: SchemaBundle) -> bool:
    """Return True unless the references in `bundle` are known to have no cycle."""
    acyclic: set[tuple[str, str]] = set()

    def has_cycle(schema: Any, resolver: rs.Resolver, path: frozenset[tuple[str, str]]) -> bool:
        for node in _walk_schema(schema, ("definitions", "$defs")):
            if "$dynamicRef" in node or "$recursiveRef" in node:
                return True
            if "$ref" in node and (key := (resolver.base_uri, str(node["$ref"]))) not in acyclic:
                target = resolver.lookup(key[1])
                if key in path or has_cycle(target.contents, target.resolver, path | {key}):
                    return True
                acyclic.add(key)
        return False

    try:
        return bundle.has_references and has_cycle(
            bundle.root, create_resolver(bundle), frozenset()
        )
    except rs.ReferencingError, ValueError, RecursionError:
        return True


def collapse_combinators(bundle: SchemaBundle) -> bool:
    """Mutate `bundle` so that each combinator fails with one error. Return whether it changed."""
    changed = False
    for schema in bundle.resources.values():
        for node in list(_walk_schema(schema)):
            for keyword in COMBINATOR_KEYWORDS:
                if isinstance(node.get(keyword), list) and isinstance(node.get("allOf", []), list):
                    supports_if = (parse_draft(schema["$schema"]) or bundle.draft) >= 7
                    replacement = _build_replacement(keyword, node.pop(keyword), supports_if)
                    node.setdefault("allOf", []).append(replacement)
                    changed = True
    return changed


def _build_replacement(keyword: str, branches: list[Any], supports_if: bool) -> dict[str, Any]:
    if not supports_if:
        return {"not": {ORIGINAL_KEYWORD_ANNOTATION: keyword, "not": {keyword: branches}}}
    non_null_branches = [branch for branch in branches if branch != _NULL_SCHEMA]
    if len(branches) == 2 and len(non_null_branches) == 1:
        return {"if": _NULL_SCHEMA, "else": non_null_branches[0]}
    # Unlike `not`, `if` preserves the annotations that `unevaluatedProperties` depends on.
    return {"if": {keyword: branches}, "else": {"not": {ORIGINAL_KEYWORD_ANNOTATION: keyword}}}
