"""Builds a regular expression for JSON texts whose keys are distinct and in a known order.

Matching it costs less than half of parsing the text, and producers rarely vary their key order.

The expression consumes every quote, brace and bracket explicitly, and lists each key of an object
once. Therefore a valid JSON text that matches, and has no escaped quote, has no duplicate key.
It also has no exponent of more than two digits, which could be slow to validate. Without
`allow_long_numbers`, it has no exponent at all, and no number of more than 16 characters.
"""

import re
from typing import Any

import msgspec

from proxy.common.json_extractor import BOM

_STRING_PATTERN = rb'"[^"]*+"'
# One range is faster than two. It includes `/`, which valid JSON has only in strings.
_SHORT_NUMBER_PATTERN = rb"[\--9]{1,16}+"
_NUMBER_PATTERN = rb"[\--9]++(?:[eE][-+]?+[0-9]{1,2}+)?+"
_KEYWORD_PATTERN = rb"(?:true|false|null)"
_MAX_NODE_COUNT = 200
_MAX_KEY_LENGTH = 100
_MAX_DEPTH = 16
_MAX_SAMPLED_ITEMS = 500
"""After this many array items of a document, only the first item of each array is added."""


class LayoutTooLargeError(Exception):
    """The documents have too many distinct keys or levels, or a key is too long."""


def remove_escaped_quotes(text: bytes) -> bytes:
    """Remove the escaped backslashes and quotes, so that every quote delimits a string.

    Keys that differ afterwards also differed before, if both are in a layout: a layout spells each
    character in one way.
    """
    return text.replace(b"\\\\", b"").replace(b'\\"', b"")


def _select_scalar_pattern(value: object) -> bytes:
    if isinstance(value, str):
        return _STRING_PATTERN
    if value is None or isinstance(value, bool):
        return _KEYWORD_PATTERN
    return _NUMBER_PATTERN


class _Node:
    """The kinds of value that the documents have at one location."""

    __slots__ = ("items", "members", "required_keys", "scalar_patterns")

    def __init__(self) -> None:
        self.scalar_patterns: set[bytes] = set()
        self.items: _Node | None = None
        self.members: dict[str, _Node] | None = None
        self.required_keys: set[str] = set()

    def build_pattern(self, space: bytes, number: bytes) -> bytes:
        """Return the expression for a value. `space` matches the whitespace between tokens."""
        alternatives = sorted(
            number if pattern is _NUMBER_PATTERN else pattern for pattern in self.scalar_patterns
        )
        if self.items is not None:
            item = self.items.build_pattern(space, number)
            if _NUMBER_PATTERN in self.items.scalar_patterns:
                item += rb"(?![\--9])"  # The comma is optional, so one number could match as two.
            alternatives.append(rb"\[%b(?:%b%b,?+%b)*+\]" % (space, item, space, space))
        if self.members is not None:
            pattern, separator = b"", b""
            for key, node in self.members.items():
                tokens = (
                    re.escape(msgspec.json.encode(key)),
                    b":",
                    node.build_pattern(space, number),
                )
                member = space.join([separator, *tokens, b""])
                if key in self.required_keys:
                    pattern, separator = pattern + member, b","
                else:
                    pattern, separator = pattern + b"(?:%b)?+" % member, separator or b",?+"
            alternatives.append(rb"\{%b%b\}" % (pattern, space))
        if len(alternatives) == 1:
            return alternatives[0]
        return b"(?:%b)" % (b"|".join(alternatives) or b"(?!)")


class KeyLayout:
    """The union of the keys, and their order, in several documents."""

    def __init__(self) -> None:
        self._root = _Node()
        self._node_count = 1
        self._remaining_item_count = 0

    def add_document(self, document: Any) -> None:
        """Extend the layout. Raises LayoutTooLargeError, after which the layout is unusable."""
        self._remaining_item_count = _MAX_SAMPLED_ITEMS
        self._add_value(self._root, document, 0)

    def compile_pattern(
        self, allow_whitespace: bool, allow_long_numbers: bool
    ) -> re.Pattern[bytes]:
        """Return the expression for a whole text. Each option makes it slower."""
        number = _NUMBER_PATTERN if allow_long_numbers else _SHORT_NUMBER_PATTERN
        value = self._root.build_pattern(rb"\s*+" if allow_whitespace else b"", number)
        return re.compile(rb"(?:%b)?+\s*+%b\s*+" % (BOM, value))

    def _create_node(self) -> _Node:
        self._node_count += 1
        if self._node_count > _MAX_NODE_COUNT:
            raise LayoutTooLargeError
        return _Node()

    def _add_value(self, node: _Node, value: Any, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise LayoutTooLargeError
        if isinstance(value, dict):
            self._add_object(node, value, depth)
        elif isinstance(value, list):
            node.items = node.items or self._create_node()
            sampled_items = value[: max(self._remaining_item_count, 1)]
            self._remaining_item_count -= len(sampled_items)
            for item in sampled_items:
                self._add_value(node.items, item, depth + 1)
        else:
            node.scalar_patterns.add(_select_scalar_pattern(value))

    def _add_object(self, node: _Node, value: dict[str, Any], depth: int) -> None:
        if node.members is None:
            node.members, node.required_keys = {}, set(value)
        node.required_keys &= value.keys()
        previous_key = None
        for key, child in value.items():
            if key not in node.members:
                if len(key) > _MAX_KEY_LENGTH:
                    raise LayoutTooLargeError
                members = list(node.members.items())
                index = 0 if previous_key is None else list(node.members).index(previous_key) + 1
                members.insert(index, (key, self._create_node()))
                node.members = dict(members)
            self._add_value(node.members[key], child, depth + 1)
            previous_key = key
