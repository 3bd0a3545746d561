"""Finds the keywords in a schema that its draft silently ignores."""

import re
from collections.abc import Container, Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.compiler import get_known_formats
from proxy.schemas.json_schema.keywords import (
    ALL_KEYWORDS,
    DEFAULT_DRAFT,
    DRAFT_NAMES,
    KEYWORDS_BY_DRAFT,
    SENSITIVE_KEYWORD,
    iter_subschemas,
    parse_draft,
)
from proxy.schemas.json_schema.patterns import detect_syntax

_FOREIGN_REGEX_SYNTAX = re.compile(r"\\\\|(\\[pP]\{|\\[AZzhQ]|\[:[a-z]+:\])")
"""Syntax of other regex dialects that is literal text in a JavaScript pattern without `u`."""
_NON_ASSERTING_KEYWORDS = frozenset(
    {"$schema", "$id", "id", "$comment", "$defs", "definitions", "title", "description", "default"}
    | {"examples", "example", "deprecated", "readOnly", "writeOnly", "$ref"}
)
"""Ignoring one of these does not weaken validation."""
_REQUIRED_SIBLINGS = frozendict(
    {
        "then": "if",
        "else": "if",
        "minContains": "contains",
        "maxContains": "contains",
    }
)


def lint_schema(
    schema: Any,
    draft: int = DEFAULT_DRAFT,
    pointer: str = "",
    ignored_keywords: Container[str] = (),
) -> Iterator[str]:
    """Yield a `pointer: cause` warning for each ignored keyword in `schema`."""
    if not isinstance(schema, dict):
        return
    if "$schema" in schema:
        draft = parse_draft(str(schema["$schema"])) or max(KEYWORDS_BY_DRAFT)
    for keyword in schema:
        if (
            keyword not in _NON_ASSERTING_KEYWORDS
            and keyword not in ignored_keywords
            and (cause := _explain_ignored_keyword(schema, keyword, draft))
        ):
            yield f"{pointer}{join_pointer([keyword])}: {cause}"
    for keyword, name, child in iter_subschemas(schema):
        if keyword in KEYWORDS_BY_DRAFT[draft] or keyword == "$defs":
            tokens = [keyword] if name is None else [keyword, name]
            yield from lint_schema(child, draft, pointer + join_pointer(tokens), ignored_keywords)


def _explain_ignored_keyword(schema: dict[str, Any], keyword: str, draft: int) -> str | None:
    draft_name, value = DRAFT_NAMES[draft], schema[keyword]
    if keyword not in ALL_KEYWORDS:
        return _explain_unknown_keyword(keyword)
    if keyword not in KEYWORDS_BY_DRAFT[draft]:
        supporting_drafts = " or ".join(
            DRAFT_NAMES[other]
            for other, keywords in KEYWORDS_BY_DRAFT.items()
            if keyword in keywords
        )
        return f"{draft_name} ignores {keyword}; it needs a $schema of {supporting_drafts}"
    if draft <= 7 and "$ref" in schema:
        return f"{draft_name} ignores {keyword} next to $ref; put the $ref in an allOf"
    if keyword in _REQUIRED_SIBLINGS and _REQUIRED_SIBLINGS[keyword] not in schema:
        return f"{keyword} is ignored without {_REQUIRED_SIBLINGS[keyword]}"
    if keyword == "additionalItems" and not isinstance(schema.get("items"), list):
        return "additionalItems is ignored unless items is a list"
    if keyword == "format" and value not in get_known_formats(draft):
        suggestions = get_close_matches(str(value).lower(), get_known_formats(draft), 1, 0.75)
        return f"{draft_name} does not check the format {value!r}" + _format_suggestion(suggestions)
    if keyword == "pattern":
        return _explain_foreign_syntax(str(value))
    if keyword == "patternProperties" and isinstance(value, dict):
        return next(filter(None, map(_explain_foreign_syntax, value)), None)
    return None


def _explain_foreign_syntax(pattern: str) -> str | None:
    syntax = next(filter(None, _FOREIGN_REGEX_SYNTAX.findall(pattern)), None)
    if not syntax or detect_syntax(pattern) != "annex_b":
        return None
    return f"{syntax} is literal text: JavaScript accepts the pattern only without the u flag"


@lru_cache(1024)
def _explain_unknown_keyword(keyword: str) -> str | None:
    if keyword.lower().startswith("x-") and not keyword.lower().startswith("x-gdpr"):
        return None
    if keyword == SENSITIVE_KEYWORD:
        return None
    if keyword == "nullable":
        return 'nullable is an OpenAPI keyword and is ignored; add "null" to type'
    keywords_by_lower_case = {name.lower(): name for name in (*ALL_KEYWORDS, SENSITIVE_KEYWORD)}
    suggestions = [
        keywords_by_lower_case[match]
        for match in get_close_matches(keyword.lower(), keywords_by_lower_case, 1, 0.75)
    ]
    return f"{keyword} is not a keyword and is ignored" + _format_suggestion(suggestions)


def _format_suggestion(suggestions: list[str]) -> str:
    return "".join(f"; did you mean {suggestion}?" for suggestion in suggestions)
