"""Formats jsonschema-rs errors using only text from the schema, never from the payload."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jsonschema_rs import ValidationError, ValidationErrorKind

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema import combinators
from proxy.schemas.json_schema.keywords import SCHEMA_MAP_KEYWORDS

_RULE_TEMPLATES = frozendict(
    {
        "additionalItems": "must have at most {} items",
        "additionalProperties": "has a property that the schema does not allow",
        "anyOf": "matches none of the alternatives",
        "const": "must be {}",
        "contains": "has no item that matches the subschema",
        "contentEncoding": "must be encoded as {}",
        "contentMediaType": "must have the media type {}",
        "enum": "must be one of {}",
        "exclusiveMaximum": "must be less than {}",
        "exclusiveMinimum": "must be greater than {}",
        "falseSchema": "is not allowed here",
        "format": "must be a valid {}",
        "maxContains": "must have at most {} matching items",
        "maxItems": "must have at most {} items",
        "maxLength": "must have at most {} characters",
        "maxProperties": "must have at most {} properties",
        "maximum": "must be at most {}",
        "minContains": "must have at least {} matching items",
        "minItems": "must have at least {} items",
        "minLength": "must have at least {} characters",
        "minProperties": "must have at least {} properties",
        "minimum": "must be at least {}",
        "multipleOf": "must be a multiple of {}",
        "not": "must not match the subschema",
        "oneOf": "must match exactly one of the alternatives",
        "pattern": "must match {}",
        "propertyNames": "has a property whose name is not allowed",
        "required": "lacks the property {}",
        "type": "must be {}",
        "unevaluatedItems": "has an item that the schema does not allow",
        "unevaluatedProperties": "has a property that the schema does not allow",
        "uniqueItems": "must not repeat an item",
    }
)
_ITEM_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
)
_DYNAMIC_KEY_KEYWORDS = frozenset(
    {"additionalProperties", "patternProperties", "unevaluatedProperties"}
)
_MAX_QUOTED_LENGTH = 200
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def format_rule(keyword: str, value: Any = None) -> str:
    """Describe the constraint of `keyword`, where `value` is its value in the schema."""
    template = _RULE_TEMPLATES.get(keyword, "cannot be checked within the engine's limits")
    if "{}" in template:
        if keyword == "type":
            text = " or ".join(value)
        elif keyword in ("pattern", "format") or type(value) in (int, float):
            text = str(value)
        else:
            text = _encode_json(value)
        quoted = text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "…"
        return f"{keyword}: {template.format(quoted)}"
    return f"{keyword}: {template}"


def describe_error(
    error: ValidationError, source_patterns: Mapping[str, str], reveal: bool = False
) -> tuple[str, str]:
    """Return the pointer and the rule. Sender-defined keys become `*` unless `reveal` is set.

    `source_patterns` maps the engine's patterns to their spelling in the schema.
    """
    kind, suffix = error.kind, ""
    while kind.name in combinators.COMBINATOR_KEYWORDS and (
        closest := _find_closest_branch_error(error)
    ):
        suffix = suffix or f" (in the closest alternative of {kind.name})"
        error, kind = closest, closest.kind
    keyword = kind.name
    if keyword == "not" and isinstance(negated := kind.value, dict):
        keyword = str(negated.get(combinators.ORIGINAL_KEYWORD_ANNOTATION, keyword))
    text = format_rule(keyword, kind.value if "{}" in _RULE_TEMPLATES.get(keyword, "") else None)
    if isinstance(kind, ValidationErrorKind.Pattern):
        text = format_rule(keyword, source_patterns.get(kind.pattern, kind.pattern))
    elif keyword == "pattern":
        text = "pattern: takes too many steps to match"
    if reveal and keyword in _DYNAMIC_KEY_KEYWORDS:
        text += f": {_encode_json(kind.value)[1:-1][:_MAX_QUOTED_LENGTH]}"
    path = error.instance_path
    if not reveal and path:
        path = _mask_dynamic_keys(path, error.evaluation_path)
    return join_pointer(path), text + suffix


def _find_closest_branch_error(error: ValidationError) -> ValidationError | None:
    """Return the first error of the only branch whose `type` and `const` keywords match."""
    depth = len(error.instance_path)

    def excludes_branch(branch_error: ValidationError) -> bool:
        keyword, relative_depth = branch_error.kind.name, len(branch_error.instance_path) - depth
        return (keyword == "type" and not relative_depth) or (
            keyword == "const" and relative_depth <= 1
        )

    branches = error.kind.context  # type: ignore[attr-defined]
    candidates = [errors for errors in branches if not any(map(excludes_branch, errors))]
    return candidates[0][0] if len(candidates) == 1 and candidates[0] else None


def _mask_dynamic_keys(path: list[str | int], evaluation_path: list[str | int]) -> list[str | int]:
    visibility = _get_token_visibility(tuple(evaluation_path))
    if len(visibility) < len(path):
        visibility += (False,) * len(path)
    return [token if visible else "*" for token, visible in zip(path, visibility, strict=False)]


@lru_cache(1024)
def _get_token_visibility(evaluation_path: tuple[str | int, ...]) -> tuple[bool, ...]:
    """Return, for each instance path token, whether it is an index or a schema-defined name."""
    visibility, keywords = [], iter(evaluation_path)
    for keyword in keywords:
        if keyword == "properties" or keyword in _ITEM_KEYWORDS or keyword in _DYNAMIC_KEY_KEYWORDS:
            visibility.append(keyword not in _DYNAMIC_KEY_KEYWORDS)
        if keyword in SCHEMA_MAP_KEYWORDS:
            next(keywords, None)  # The next token is a name, not a keyword.
    return tuple(visibility)
