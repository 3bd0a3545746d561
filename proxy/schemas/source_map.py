"""Maps a JSON pointer in a parsed document to the file and line that it was parsed from."""

import json
import re
from functools import cached_property
from typing import NamedTuple, Protocol

from proxy.common.json_pointer import split_pointer

_SEPARATORS = re.compile(r"[\s,:]*")
_decode_value = json.JSONDecoder().raw_decode


class SourceLocation(NamedTuple):
    """A file or subject name, and a 1-based line number if it is known."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class SourceMap(Protocol):
    """The loader of each file format provides one for each document that it parses."""

    def locate_pointer(self, pointer: str) -> SourceLocation:
        """Return the location of the key or array item at `pointer`.

        For a pointer that does not exist, return the location of its deepest ancestor that does.
        """


class JsonSourceMap:
    """The `SourceMap` of valid JSON text. It scans the text only when a location is requested."""

    def __init__(self, file: str, content: bytes | str) -> None:
        self._file, self._content = file, content
        self._members_by_offset: dict[int, dict[str, tuple[int, int]]] = {}

    def locate_pointer(self, pointer: str) -> SourceLocation:
        """Return the location of `pointer`, or of its deepest ancestor that exists."""
        member_offset = value_offset = self._skip_separators(0)
        for token in split_pointer(pointer):
            if value_offset not in self._members_by_offset:
                self._members_by_offset[value_offset] = self._scan_members(value_offset)
            if not (offsets := self._members_by_offset[value_offset].get(token)):
                break
            member_offset, value_offset = offsets
        return SourceLocation(self._file, self._text.count("\n", 0, member_offset) + 1)

    @cached_property
    def _text(self) -> str:
        if isinstance(self._content, str):
            return self._content
        return self._content.decode(json.detect_encoding(self._content), "surrogatepass")

    def _skip_separators(self, offset: int) -> int:
        match = _SEPARATORS.match(self._text, offset)
        return match.end() if match else offset

    def _scan_members(self, offset: int) -> dict[str, tuple[int, int]]:
        """Return the offsets of the start and the value of each member of the value at `offset`."""
        text, members = self._text, dict[str, tuple[int, int]]()
        if (bracket := text[offset]) not in "{[":
            return members
        offset += 1
        while text[start := self._skip_separators(offset)] not in "}]":
            key, offset = _decode_value(text, start) if bracket == "{" else (len(members), start)
            offset = self._skip_separators(offset)
            members[str(key)] = start, offset
            offset = _decode_value(text, offset)[1]
        return members
