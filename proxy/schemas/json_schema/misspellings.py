"""Finds the keyword errors that would make a schema accept messages that it is meant to reject."""

import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.keywords import ALL_KEYWORDS, KEYWORDS_BY_DRAFT, iter_schema_nodes

_KEYWORDS_BY_VALUE_TYPES: frozendict[tuple[type, ...], str] = frozendict(
    {
        (int, float): "multipleOf maximum minimum maxLength minLength maxItems minItems"
        " maxProperties minProperties maxContains minContains",
        (int, float, bool): "exclusiveMaximum exclusiveMinimum",
        (str,): "$ref $dynamicRef $recursiveRef format pattern",
        (str, list): "type",
        (bool,): "uniqueItems",
        (list,): "enum allOf anyOf oneOf prefixItems",
        (list, bool): "required",
        (dict,): "properties patternProperties dependencies dependentRequired dependentSchemas"
        " if then else not contains propertyNames",
        (dict, list): "items",
        (dict, bool): "additionalProperties additionalItems unevaluatedProperties unevaluatedItems",
        (object,): "const",
    }
)
_VALUE_TYPES = frozendict(
    {name: types for types, names in _KEYWORDS_BY_VALUE_TYPES.items() for name in names.split()}
)
"""The validation keywords, each with the types that its value usually has."""
_ANNOTATION_PATTERN = re.compile(
    r"[xX]-.*|\$comment|examples?|nullable|discriminator|externalDocs|xml|deprecationMessage"
    r"|(ts|java|existingJava|markdown)[A-Z].*",
    re.DOTALL,
)
"""Common annotations and vendor keywords."""
_COINCIDENTAL_WORDS = frozenset({"cost", "note", "of", "is", "in", "it", "ui", "terms", "num"})
"""Plausible vendor keywords that are one edit from a validation keyword."""
_MIN_LENGTH_FOR_TWO_EDITS = 9


def _is_within_distance(left: str, right: str, max_edits: int) -> bool:
    """Return whether `max_edits` insertions, deletions, substitutions or transpositions suffice."""
    if left == right or not max_edits or abs(len(left) - len(right)) > max_edits:
        return left == right
    if left[:1] == right[:1]:
        return _is_within_distance(left[1:], right[1:], max_edits)
    remainders = [(left[1:], right), (left, right[1:]), (left[1:], right[1:])]
    if left[:2] == right[1::-1]:
        remainders.append((left[2:], right[2:]))
    return any(_is_within_distance(*pair, max_edits - 1) for pair in remainders)


@lru_cache(1024)
def _normalize_name(name: str) -> str:
    """Remove the case, the separators and the plural ending `ies`."""
    return re.sub(r"[-_\s:]", "", name).lower().removeprefix("$").replace("ties", "ty")


def find_intended_keyword(name: str, value_type: type) -> str | None:
    """Return the validation keyword of which the unknown key `name` is a near miss, or None.

    A difference in case or separators is always a near miss. A difference in letters is one only
    if `value_type` fits the keyword, so that `"patterns": [...]` remains a vendor keyword.
    """
    if name.startswith("_") or name in _COINCIDENTAL_WORDS or _ANNOTATION_PATTERN.fullmatch(name):
        return None
    return _find_nearest_keyword(_normalize_name(name), value_type)


@lru_cache(4096)
def _find_nearest_keyword(normalized_name: str, value_type: type) -> str | None:
    for edit_count in range(3):
        for keyword, value_types in _VALUE_TYPES.items():
            if edit_count and not issubclass(value_type, value_types):
                continue
            if edit_count == 2 and len(keyword) < _MIN_LENGTH_FOR_TWO_EDITS:
                continue
            if _is_within_distance(normalized_name, _normalize_name(keyword), edit_count):
                return keyword
    return None


def iter_keyword_errors(
    schema: Any, ignored_keywords: Container[str], fragments: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield (pointer, cause) for each near miss, and each subschema that lacks `properties`.

    `fragments` are the pointers into `schema` that other documents reference.
    """
    nodes = dict(iter_schema_nodes(schema, fragments))
    if all(node.keys() <= ALL_KEYWORDS for node in nodes.values()):
        return
    containers = {
        pointer[: match.start()] for pointer in nodes for match in re.finditer("/", pointer)
    }
    for pointer, node in nodes.items():
        pointers = {name: pointer + join_pointer([name]) for name in node.keys() - ALL_KEYWORDS}
        # A key through which a `$ref` passes is the name of a definition.
        unknown_names = [
            name
            for name in node
            if name in pointers
            and name not in ignored_keywords
            and pointers[name] not in nodes
            and pointers[name] not in containers
        ]
        has_near_miss = False
        for name in unknown_names:
            if keyword := find_intended_keyword(name, type(node[name])):
                has_near_miss = True
                yield (
                    pointers[name],
                    f"{name!r} is not a keyword; did you mean {keyword!r}?",
                )
        # In a subschema, unknown keys are often vendor keywords. Fields have schemas as values.
        if (
            pointer
            and not has_near_miss
            and len(unknown_names) == len(node)
            and any(_is_field_definition(name, node[name]) for name in node)
            and not pointer.rpartition("/")[0].endswith(("/definitions", "/$defs"))
        ):
            yield pointer, _describe_unknown_keys(unknown_names)


def explain_unknown_root(root: Any, ignored_keywords: Container[str], draft: int) -> str | None:
    """Return the error for a document that has only unknown keys besides `$schema`, or None."""
    names = [name for name in root if name != "$schema"] if isinstance(root, dict) else []
    # After draft 4, `id` is more probably a field of a message that was saved as a schema.
    known_names = ALL_KEYWORDS - ({"id"} - KEYWORDS_BY_DRAFT[draft])
    if any(name in known_names or name in ignored_keywords for name in names):
        return None
    unknown_names = [name for name in names if not _ANNOTATION_PATTERN.fullmatch(name)]
    return _describe_unknown_keys(unknown_names) if unknown_names else None


def _is_field_definition(name: str, value: Any) -> bool:
    return (
        isinstance(value, dict)
        and not _ANNOTATION_PATTERN.fullmatch(name)
        and not value.keys().isdisjoint(_VALUE_TYPES)
    )


def _describe_unknown_keys(names: list[str]) -> str:
    listing = ", ".join(repr(name[:40]) for name in names[:5])
    return (
        f"the schema has only unknown keys ({listing}), so it accepts every value; field names"
        " belong under 'properties'"
    )
