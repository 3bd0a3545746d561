"""Pattern matching with the semantics of a topic exchange."""

import re
from collections.abc import Callable, Mapping
from functools import cache

_MAX_ROUTING_KEY_BYTES = 255


def patterns_overlap(first: str, second: str) -> bool:
    """Return whether some routing key matches both patterns."""
    first_words, second_words = first.split("."), second.split(".")

    @cache
    def suffixes_overlap(i: int, j: int) -> bool:
        if i == len(first_words) or j == len(second_words):
            return all(word == "#" for word in first_words[i:] + second_words[j:])
        if "#" in (first_words[i], second_words[j]):
            return suffixes_overlap(i + 1, j) or suffixes_overlap(i, j + 1)
        return (
            first_words[i] == second_words[j] or "*" in (first_words[i], second_words[j])
        ) and suffixes_overlap(i + 1, j + 1)

    return suffixes_overlap(0, 0)


def compile_topic_pattern(pattern: str, placeholder: bytes = b".") -> Callable[[bytes], bool]:
    """Return a predicate that matches routing keys to `pattern`. An empty key has zero words.

    A `placeholder` inside a word matches a non-empty part of that word. The default never occurs.
    """
    wildcards = {b"*": rb"\.[^.]*", b"#": rb"(?:\..*)?"}
    words = pattern.encode().split(b".") if pattern else []
    parts = (
        wildcards.get(word) or rb"\." + b"[^.]+".join(map(re.escape, word.split(placeholder)))
        for word in words
    )
    match = re.compile(b"".join(parts), re.DOTALL).fullmatch
    return lambda key: match(key and b"." + key) is not None


def compile_type_map(type_map: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that maps a name to the type of its first matching pattern, or itself."""
    entries = [(compile_topic_pattern(pattern), name) for pattern, name in type_map.items()]

    def map_type_name(name: str) -> str:
        key = name.encode(errors="replace")
        # The length limit bounds the backtracking of a pattern with several `#`.
        if len(key) > _MAX_ROUTING_KEY_BYTES:
            return type_map.get("#", name)
        return next((type_name for matches_key, type_name in entries if matches_key(key)), name)

    return map_type_name
