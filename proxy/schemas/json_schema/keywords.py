"""The keywords of each JSON Schema draft, and traversal of subschemas."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import jsonpointer

from proxy.common.json_pointer import escape_pointer_token

DRAFT_URIS = frozendict(
    {
        4: "http://json-schema.org/draft-04/schema#",
        6: "http://json-schema.org/draft-06/schema#",
        7: "http://json-schema.org/draft-07/schema#",
        19: "https://json-schema.org/draft/2019-09/schema",
        20: "https://json-schema.org/draft/2020-12/schema",
    }
)
"""Keyed by the draft numbers of jsonschema-rs."""
DRAFT_NAMES = frozendict(
    {4: "draft 4", 6: "draft 6", 7: "draft 7", 19: "draft 2019-09", 20: "draft 2020-12"}
)
DEFAULT_DRAFT = 7
SENSITIVE_KEYWORD = "x-gdpr-sensitive"

_KEYWORDS_BY_DRAFT_RANGE = frozendict(
    {
        (
            4,
            20,
        ): "$schema $ref title description default format type enum multipleOf maximum minimum"
        " exclusiveMaximum exclusiveMinimum maxLength minLength pattern items maxItems minItems"
        " uniqueItems maxProperties minProperties required properties patternProperties"
        " additionalProperties allOf anyOf oneOf not definitions dependencies",
        (4, 4): "id",
        (4, 19): "additionalItems",
        (6, 20): "$id const contains propertyNames examples",
        (7, 20): "$comment if then else readOnly writeOnly contentMediaType contentEncoding",
        (19, 19): "$recursiveRef $recursiveAnchor",
        (19, 20): "$anchor $defs $vocabulary dependentRequired dependentSchemas maxContains"
        " minContains unevaluatedItems unevaluatedProperties deprecated contentSchema",
        (20, 20): "prefixItems $dynamicRef $dynamicAnchor",
    }
)
KEYWORDS_BY_DRAFT = frozendict(
    {
        draft: frozenset(
            keyword
            for (first, last), keywords in _KEYWORDS_BY_DRAFT_RANGE.items()
            if first <= draft <= last
            for keyword in keywords.split()
        )
        for draft in DRAFT_URIS
    }
)
ALL_KEYWORDS = frozenset[str]().union(*KEYWORDS_BY_DRAFT.values())
_POST_DRAFT_7_KEYWORDS = frozenset(
    {"prefixItems", "dependentRequired", "dependentSchemas", "minContains", "maxContains"}
    | {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
)
"""The validation keywords that only 2019-09 or 2020-12 has."""
SCHEMA_MAP_KEYWORDS = frozenset(
    {"properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"}
)
"""Keywords that map names to schemas."""
DATA_KEYWORDS = frozenset(
    {"const", "enum", "default", "examples", "required", "type", "dependentRequired", "$vocabulary"}
)
"""Keywords whose object and array values are data, not schemas."""

_DIALECT_PATTERN = re.compile(
    r"https?://json-schema\.org/(?:draft[-/](?:0|20)(\d\d?)(?:-\d\d)?/)?schema#?"
)


def parse_draft(dialect: str) -> int | None:
    """Return the draft of a `$schema` URI, or None. Accepts http or https and an optional `#`."""
    match = _DIALECT_PATTERN.fullmatch(dialect)
    draft = match and int(match[1] or DEFAULT_DRAFT)
    return draft if draft in DRAFT_URIS else None


def iter_subschemas(node: dict[str, Any]) -> Iterator[tuple[str, str | int | None, dict[str, Any]]]:
    """Yield (keyword, name or index, child) for each direct child object that may be a schema.

    Objects under unknown keywords are included, because a `$ref` can point to them.
    """
    for keyword, value in node.items():
        if type(value) is dict:
            if keyword in SCHEMA_MAP_KEYWORDS:
                for name, child in value.items():
                    if type(child) is dict:
                        yield keyword, name, child
            elif keyword not in DATA_KEYWORDS:
                yield keyword, None, value
        elif type(value) is list and keyword not in DATA_KEYWORDS:
            for index, child in enumerate(value):
                if type(child) is dict:
                    yield keyword, index, child


def iter_schema_nodes(
    root: Any, fragments: Iterable[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (pointer, node) for each object in `root` that is certainly a schema.

    An object under an unknown keyword is one only if a local `$ref` or `fragments` points to it.
    """
    pending = [*((pointer, None) for pointer in fragments), ("", root)]
    visited: set[str] = set()
    while pending:
        pointer, node = pending.pop()
        if pointer in visited:
            continue
        visited.add(pointer)
        if node is None and pointer.startswith("/"):
            try:
                node = jsonpointer.resolve_pointer(root, pointer)
            except jsonpointer.JsonPointerException, TypeError:
                continue
        if not isinstance(node, dict):
            continue
        yield pointer, node
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#/"):
            pending.append((unquote(reference[1:]), None))
        for keyword, name, child in reversed([*iter_subschemas(node)]):
            if keyword in ALL_KEYWORDS:
                suffix = "" if name is None else f"/{escape_pointer_token(name)}"
                pending.append((f"{pointer}/{keyword}{suffix}", child))


def infer_draft(root: dict[str, Any]) -> int:
    """Return the draft of a schema without `$schema`, from the keywords that it uses."""
    keywords: set[str] = set()
    has_tuple_items = False
    for _, node in iter_schema_nodes(root):
        keywords |= node.keys() & _POST_DRAFT_7_KEYWORDS
        has_tuple_items |= isinstance(node.get("items"), list)
    if not keywords:
        return DEFAULT_DRAFT
    # 2020-12 rejects a list in `items`, and ignores `$recursiveRef`.
    needs_2019 = has_tuple_items or "$recursiveRef" in keywords
    return 19 if needs_2019 and keywords <= KEYWORDS_BY_DRAFT[19] else 20
