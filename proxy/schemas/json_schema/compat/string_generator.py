"""Generates candidate strings for keyword assertions. The caller validates each candidate."""

import re
import string
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from random import Random
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from proxy.schemas.json_schema.compat.solver_result import MAX_EXAMPLE_LENGTH
from proxy.schemas.json_schema.compiler import may_backtrack
from proxy.schemas.json_schema.patterns import translate_pattern

_FORMAT_EXAMPLES = frozendict(
    {
        "date": ["2024-01-31"],
        "time": ["12:00:00Z", "12:00:00.5+01:00"],
        "date-time": ["2024-01-31T12:00:00Z", "2024-01-31T12:00:00.5+01:00"],
        "duration": ["P1D", "PT1H30M"],
        "email": ["a@example.com", "A.b+1@example.org"],
        "idn-email": ["a@example.com", "é@example.com"],
        "hostname": ["example.com", "a"],
        "idn-hostname": ["example.com", "é.example"],
        "ipv4": ["192.0.2.1", "198.51.100.100"],
        "ipv6": ["2001:db8::1", "2001:0db8:0000:0000:0000:0000:0000:0001"],
        "uri": ["https://example.com/a", "http://example.com/a", "urn:example:a"],
        "uri-reference": ["https://example.com/a", "/a"],
        "iri": ["https://example.com/a", "https://example.com/é"],
        "iri-reference": ["https://example.com/a", "/é"],
        "uri-template": ["/a/{b}"],
        "json-pointer": ["/a"],
        "relative-json-pointer": ["0/a"],
        "uuid": ["3f2b8c1e-5d4a-4b6f-9a7c-0e1d2c3b4a59", "3F2B8C1E-5D4A-1B6F-1A7C-0E1D2C3B4A59"],
    }
)
_CONTENT_EXAMPLES = ["e30=", "{}"]
_ALPHABET = string.ascii_letters + string.digits + "-_. " + string.punctuation + "é\t\n"
_REGEX_TRANSLATIONS = frozendict(
    {
        r"\\p\{(Lu|Uppercase\w*)\}": "A",
        r"\\p\{N\w*\}": r"\\d",
        r"\\p\{[^}]*\}": r"\\w",
    }
)
"""Approximates ECMA-262 regex syntax that Python's parser does not support."""
_RANDOM_CANDIDATE_COUNT = 300
_MAX_BACKTRACKING_LENGTH = 4096
"""The maximum candidate length for a backtracking pattern, whose match cannot be interrupted."""


def get_length_bounds(
    keywords: list[tuple[dict[str, Any], bool]], max_length: int
) -> tuple[int, int]:
    """Return the inclusive length bounds that `keywords` allow, up to `max_length`."""
    min_length = 0
    for schema, expected in keywords:
        if (length := schema.get("minLength" if expected else "maxLength")) is not None:
            min_length = max(min_length, int(length) + (not expected))
        elif (length := schema.get("maxLength" if expected else "minLength")) is not None:
            max_length = min(max_length, int(length) - (not expected))
    return min_length, max_length


def generate_strings(
    keywords: list[tuple[dict[str, Any], bool]], excluded_count: int
) -> Iterator[str]:
    """Yield a deterministic sequence of candidates, simplest first.

    `keywords` pairs one-keyword schemas with their expected results. `excluded_count` is the
    number of values that the caller excludes, and increases the number of random candidates.
    """
    min_length, max_length = get_length_bounds(keywords, MAX_EXAMPLE_LENGTH)
    seeds, patterns = [], []
    for schema, expected in keywords:
        if expected and "pattern" in schema:
            patterns += _parse_pattern(schema["pattern"])
        elif expected and schema.keys().isdisjoint(("minLength", "maxLength")):
            seeds += _FORMAT_EXAMPLES.get(schema.get("format", ""), _CONTENT_EXAMPLES)
    if any(may_backtrack(schema.get("pattern", "")) for schema, _ in keywords):
        max_length = min(max_length, _MAX_BACKTRACKING_LENGTH)
    if min_length > max_length:
        return
    random = Random(0)
    seeds += [_sample_pattern(pattern, None, max(min_length, 1)) for pattern in patterns]
    seeds += [_sample_pattern(pattern, None, 0) for pattern in patterns] or ["a"]
    yield from (seed for seed in seeds if min_length <= len(seed) <= max_length)
    for seed in seeds:
        for index in (len(seed), len(seed) - 1, 1, len(seed) // 2):
            padding = (seed[index - 1 : index] or "a") * (min_length - len(seed))
            yield (seed[:index] + padding + seed[index:])[:max_length]
        # A host name label has at most 63 characters, so pad with more labels.
        yield (seed + ".a" * ((min_length - len(seed) + 1) // 2))[:max_length]
    yield from ((char * max(min_length, 1))[:max_length] for char in _ALPHABET)
    for attempt in range(_RANDOM_CANDIDATE_COUNT + 3 * excluded_count):
        text = random.choice(seeds)
        if patterns:
            target_length = random.choice((0, 1, 2, 5, 40, min_length, min_length // 2))
            text = _sample_pattern(random.choice(patterns), random, target_length)
            if attempt % 4 == 1:  # For a value that must match two patterns.
                text += _sample_pattern(random.choice(patterns), random, 1)
        if attempt % 2 == 0 or not patterns:
            index = random.choice((0, len(text), random.randint(0, len(text))))
            extra = random.choice(_ALPHABET) if attempt % 4 else str(attempt)
            text = text[:index] + extra + text[index + random.randint(0, 1) :]
        yield text.ljust(min_length, text[-1:] or "a")[:max_length]


def _parse_pattern(pattern: str) -> list[Any]:
    """Return a list with the parse tree of `pattern`, or an empty list if parsing fails."""
    pattern = translate_pattern(pattern)
    for ecma_syntax, python_syntax in _REGEX_TRANSLATIONS.items():
        pattern = re.sub(ecma_syntax, python_syntax, pattern)
    with suppress(re.error, OverflowError), warnings.catch_warnings(action="ignore"):
        return [_parser.parse(pattern)]
    return []


def _sample_pattern(pattern: Any, random: Random | None, target_length: int) -> str:
    """Return a string that the parsed `pattern` probably matches; the simplest if `random` is None.

    Repetitions extend the string towards `target_length` characters.
    """
    text = ""
    for opcode, argument in pattern:
        match str(opcode):
            case "LITERAL":
                text += chr(argument)
            case "IN" | "ANY" | "NOT_LITERAL":
                items = (
                    argument if str(opcode) == "IN" else [("NEGATE", None), ("LITERAL", argument)]
                )
                choices = _sample_character_class(tuple(items)) or "a"
                text += random.choice(choices) if random else choices[0]
            case "BRANCH":
                text += _sample_pattern(
                    random.choice(argument[1]) if random else argument[1][0], random, target_length
                )
            case "SUBPATTERN":
                text += _sample_pattern(argument[3], random, target_length)
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_repeats, max_repeats, body = argument
                repeat_length = 0 if random and random.random() < 0.3 else target_length
                first_repeat = _sample_pattern(body, random, min(target_length, 3))
                repeat_count = min(
                    max(min_repeats, -(-repeat_length // (len(first_repeat) or 1))), max_repeats
                )
                samples = [first_repeat] + [
                    _sample_pattern(body, random, 1) for _ in range(1 < repeat_count < 100)
                ]
                other_repeats = samples[-1] * min(
                    repeat_count - 1, MAX_EXAMPLE_LENGTH // (len(samples[-1]) or 1)
                )
                text += first_repeat + other_repeats if repeat_count else ""
        text = text[:MAX_EXAMPLE_LENGTH]
    return text


@lru_cache(maxsize=1024)
def _sample_character_class(items: tuple[tuple[Any, Any], ...]) -> str:
    """Return sample characters of a parsed character class."""
    ranges = [
        (argument, argument)
        for opcode, argument in items
        if str(opcode) == "LITERAL" and argument is not None
    ]
    ranges += [argument for opcode, argument in items if str(opcode) == "RANGE"]
    categories = [
        _CATEGORY_PATTERNS[str(argument)] for opcode, argument in items if str(opcode) == "CATEGORY"
    ]
    negated = str(items[0][0]) == "NEGATE"
    endpoints = [chr(end) for bounds in ranges for end in bounds if not 0xD800 <= end <= 0xDFFF]
    return "".join(
        char
        for char in dict.fromkeys([*_ALPHABET, *endpoints])
        if negated
        != (
            any(low <= ord(char) <= high for low, high in ranges)
            or any(re.match(category, char, re.ASCII) for category in categories)
        )
    )


_CATEGORY_PATTERNS = frozendict(
    {
        f"CATEGORY_{prefix}{name}": "\\" + (escape.upper() if prefix else escape)
        for name, escape in (("DIGIT", "d"), ("SPACE", "s"), ("WORD", "w"))
        for prefix in ("", "NOT_")
    }
)
