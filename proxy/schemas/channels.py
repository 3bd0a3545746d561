"""Maps routing keys to the message types of AsyncAPI channels."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from proxy.config.topic_patterns import compile_topic_pattern
from proxy.schemas.base import SchemaDefinition

CHANNEL_PARAMETER = re.compile(r"\{[^{}]*\}")


def _normalize_pattern(pattern: str) -> str:
    """Replace a parameter with `*` if it is a whole word, and with `{}` inside a word."""
    words = CHANNEL_PARAMETER.sub("{}", pattern).split(".")
    return ".".join("*" if word == "{}" else word for word in words)


def _rank_pattern(pattern: str) -> tuple[int, int, int, str]:
    """Return a sort key that puts the most specific pattern first."""
    words = pattern.split(".")
    wildcard_count = words.count("#") + words.count("*")
    return wildcard_count - len(words), words.count("#"), pattern.count("{}"), pattern


def _is_literal(word: str) -> bool:
    return word not in ("*", "#") and "{}" not in word


class ChannelTable:
    """The types of each channel pattern. Channels that have equal patterns share their types."""

    def __init__(self, definitions: Iterable[SchemaDefinition] = ()) -> None:
        types_by_pattern: dict[str, list[str]] = {}
        for definition in definitions:
            for pattern in set(map(_normalize_pattern, definition.routing_keys)):
                types_by_pattern.setdefault(pattern, []).append(definition.type)
        self._types_by_key: dict[str, list[str]] = {}
        self._patterns: list[tuple[Callable[[bytes], bool], list[str]]] = []
        self._ranks_by_prefix: dict[tuple[str, ...], list[int]] = {}
        """The indexes into `_patterns`, by the words before the first wildcard."""
        for pattern in sorted(types_by_pattern, key=_rank_pattern):
            type_names, words = types_by_pattern[pattern], pattern.split(".")
            if len(prefix := tuple(takewhile(_is_literal, words))) < len(words):
                self._ranks_by_prefix.setdefault(prefix, []).append(len(self._patterns))
                self._patterns.append((compile_topic_pattern(pattern, b"{}"), type_names))
            else:
                self._types_by_key[pattern] = type_names
        self._prefix_lengths = set(map(len, self._ranks_by_prefix))

    def find_types(self, routing_key: str, is_type_name: bool) -> Sequence[str]:
        """Return the types of the most specific channel that matches `routing_key`, if any.

        A key that `is_type_name` is more specific than any pattern that has a wildcard.
        """
        if routing_key in self._types_by_key or is_type_name:
            return self._types_by_key.get(routing_key, ())
        key = routing_key.encode(errors="replace")
        words = tuple(routing_key.split("."))
        ranks: list[int] = []
        for length in self._prefix_lengths:
            ranks += self._ranks_by_prefix.get(words[:length], ())
        for rank in sorted(ranks):
            matches_key, type_names = self._patterns[rank]
            if matches_key(key):
                return type_names
        return ()
