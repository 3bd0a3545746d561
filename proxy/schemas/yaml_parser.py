"""Parses YAML 1.2 (the core schema) to JSON values, and records the line of each value."""

import math
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import yaml
lazy from ruamel.yaml import YAML, events
lazy from ruamel.yaml.error import MarkedYAMLError, YAMLError

from proxy.common.json_pointer import split_pointer
from proxy.schemas.base import SchemaError
from proxy.schemas.source_map import SourceLocation

MAX_DEPTH = 250
MAX_ALIAS_BYTES = 4 << 20
"""The limit for the approximate JSON size of everything that the aliases of a file expand to."""
_BYTES_PER_NODE = 8
_TAG_PREFIX = "tag:yaml.org,2002:"
_STRING_TAGS = ("!", f"{_TAG_PREFIX}str")
_CORE_TAGS = tuple(_TAG_PREFIX + name for name in ("null", "bool", "int", "float", "seq", "map"))
_CONSTANTS: frozendict[str, bool | None] = frozendict(
    dict.fromkeys(("", "~", "null", "Null", "NULL"))
    | dict.fromkeys(("true", "True", "TRUE"), True)
    | dict.fromkeys(("false", "False", "FALSE"), False)
)
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_PREFIXED_INTEGER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")

type _LineTree = dict[str, tuple[int, _LineTree]]
"""The line and the members of each member, by key or array index."""


class YamlSourceMap:
    """The `SourceMap` of a YAML file. A value inside an alias is located at its anchor."""

    def __init__(self, file: str, root_line: int, members: _LineTree) -> None:
        self._file, self._root_line, self._members = file, root_line, members

    def locate_pointer(self, pointer: str) -> SourceLocation:
        """Return the location of `pointer`, or of its deepest ancestor that exists."""
        line, members = self._root_line, self._members
        for token in split_pointer(pointer):
            if token not in members:
                break
            line, members = members[token]
        return SourceLocation(self._file, line)


@dataclass(slots=True)
class _Node:
    value: Any
    line: int
    text: str | None = None
    """The source text of a scalar, which is its value as a mapping key."""
    members: _LineTree = field(default_factory=dict)
    size: int = _BYTES_PER_NODE
    height: int = 0


class _TreeBuilder:
    """Builds nodes from parser events. Raises ValueError for YAML that has no JSON equivalent."""

    def __init__(self, parser_events: Iterator[Any], event_classes: ModuleType) -> None:
        """`event_classes` is the `events` module of the parser."""
        self._events, self._classes = parser_events, event_classes
        self._anchors: dict[str, _Node] = {}
        self._alias_bytes = 0
        self.line = 1
        """The line of the last event, or of the error."""

    def build_root(self) -> Generator[None, None, _Node]:
        """Return the root of the only document, yielding after each node."""
        root = None
        for event in self._events:
            if isinstance(event, self._classes.NodeEvent):
                node = yield from self._build_node(event, 0)
                if root and node.text != "":
                    self.line = node.line
                    raise ValueError("has more than one YAML document; use one file for each")
                root = root or node
        return root or _Node(None, 1)

    def _build_node(self, event: Any, depth: int) -> Generator[None, None, _Node]:
        self.line = event.start_mark.line + 1
        if isinstance(event, self._classes.AliasEvent):
            node = self._expand_alias(event.anchor)
        elif event.tag and event.tag not in (*_STRING_TAGS, *_CORE_TAGS):
            raise ValueError(f"the YAML tag {event.tag} is not supported")
        elif isinstance(event, self._classes.ScalarEvent):
            is_string = event.tag in _STRING_TAGS or (event.style and not event.tag)
            value = event.value if is_string else _resolve_scalar(event.value)
            node = _Node(value, self.line, event.value, size=_BYTES_PER_NODE + len(event.value))
        else:
            node = _Node(
                {} if isinstance(event, self._classes.MappingStartEvent) else [], self.line
            )
            if depth <= MAX_DEPTH:
                yield from self._fill_collection(node, depth)
        if depth + node.height > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _expand_alias(self, anchor: str) -> _Node:
        if anchor not in self._anchors:
            raise ValueError(f"the alias *{anchor} is undefined or recursive; use $ref to recurse")
        self._alias_bytes += self._anchors[anchor].size
        if self._alias_bytes > MAX_ALIAS_BYTES:
            raise ValueError(f"YAML aliases expand to more than {MAX_ALIAS_BYTES >> 20} MiB")
        return self._anchors[anchor]

    def _fill_collection(self, node: _Node, depth: int) -> Generator[None]:
        merged = _Node({}, node.line)
        while not isinstance(event := next(self._events), self._classes.CollectionEndEvent):
            line = event.start_mark.line + 1
            child = yield from self._build_node(event, depth + 1)
            if isinstance(node.value, list):
                node.members[str(len(node.value))] = line, child.members
                node.value.append(child.value)
            elif (key := child.text) is None or key in node.value:
                self.line = line
                raise ValueError(
                    "a key must be a string" if key is None else f"duplicate key {key!r}"
                )
            else:
                node.size += child.size
                child = yield from self._build_node(next(self._events), depth + 1)
                if key == "<<" and not getattr(event, "style", None):
                    _merge_mappings(merged, child)
                else:
                    node.value[key], node.members[key] = child.value, (line, child.members)
            node.size += child.size
            node.height = max(node.height, child.height + 1)
            yield
        if merged.value:
            node.value, node.members = merged.value | node.value, merged.members | node.members


def _merge_mappings(target: _Node, source: _Node) -> None:
    """Add the value of a merge key to `target`. An earlier mapping has priority."""
    mappings = [(source.value, source.members)]
    if isinstance(source.value, list):
        item_members = (members for _, members in source.members.values())
        mappings = list(zip(source.value, item_members, strict=True))
    for mapping, members in reversed(mappings):
        if not isinstance(mapping, dict):
            raise ValueError("the value of << must be a mapping or a list of mappings")
        target.value |= mapping
        target.members |= members


def _resolve_scalar(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text[0].isalpha():
        return text
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _PREFIXED_INTEGER.fullmatch(text):
        return int(text, 0)
    is_float = _FLOAT.fullmatch(text)
    if _NON_FINITE.fullmatch(text) or (is_float and math.isinf(float(text))):
        raise ValueError(f"{text} is not a finite number; put it in quotes if it is a string")
    return float(text) if is_float else text


def parse_yaml(name: str, content: bytes) -> Generator[None, None, tuple[Any, YamlSourceMap]]:
    """Return the value and the source map, yielding after each node for cooperative scheduling.

    An alias shares objects with its anchor. Raises SchemaError with `name` and the line.
    """
    try:
        builder = _TreeBuilder(yaml.parse(content, yaml.CBaseLoader), yaml.events)
        root = yield from builder.build_root()
    except yaml.YAMLError, ValueError:
        root = yield from _parse_with_ruamel(name, content)
    return root.value, YamlSourceMap(name, root.line, root.members)


def _parse_with_ruamel(name: str, content: bytes) -> Generator[None, None, _Node]:
    """Parse or explain what LibYAML refuses, several times more slowly.

    LibYAML refuses some valid YAML 1.2, such as an anchor with a dot, or a literal block that
    starts with a tab.
    """
    builder = _TreeBuilder(YAML(typ="safe", pure=True).parse(content), events)
    try:
        return (yield from builder.build_root())
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else builder.line
        raise SchemaError(f"{name}:{line}: not valid YAML: {error.problem}") from None
    except YAMLError as error:
        cause = str(error).splitlines()[0]
        raise SchemaError(f"{name}: not UTF-8 text; save it as UTF-8: {cause}") from None
    except (ValueError, AssertionError) as error:  # The parser asserts the %YAML version.
        raise SchemaError(f"{name}:{builder.line}: {error}") from None
