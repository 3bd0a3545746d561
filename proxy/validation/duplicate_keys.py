"""Detects duplicate keys in JSON text. Both engines keep the last value, but consumers differ."""

import contextlib
import json
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jiter

from proxy.common.json_extractor import BOM
from proxy.schemas.base import MAX_INLINE_PAYLOAD_BYTES
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.result import DeadLetterReason
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.key_layout import KeyLayout, LayoutTooLargeError, remove_escaped_quotes

# Compiling a layout takes as long as parsing hundreds of texts, so the interval (a count of parsed
# texts, weighted by size) doubles after each update.
_MIN_UPDATE_INTERVAL = 16
_MAX_UPDATE_INTERVAL = 4096
_BYTES_PER_COUNTED_TEXT = 8 << 10
_SAMPLE_PREFIX_BYTES = 64 << 10
_MAX_INLINE_SCAN_BYTES = 16 << 10
_MAX_OBJECT_DEPTH = 200
"""The depth at which jiter stops."""
_BACKSLASH = ord("\\")
# The closing quote is optional, so that an unterminated string is scanned once.
_STRING = rb'"(?:[^"\\]++|\\.)*+"?+'
_KEY_OR_BRACE = re.compile(
    rb'(?:[^"{}]++|%b(?!\s*+:))*+(%b|[{}]|\Z)' % (_STRING, _STRING), re.DOTALL
)
_STRING_PATTERN = re.compile(_STRING, re.DOTALL)
_find_long_number = re.compile(rb"[-.0-9]{17}|[0-9][eE]").search


def _create_duplicate_error(position: str) -> BodyDecodeError:
    return BodyDecodeError(DeadLetterReason.MALFORMED_BODY, f"a duplicate key at {position}")


class KeyCheck(IntEnum):
    """The result of `check_keys`. Each member implies the facts of the previous ones."""

    UNDECIDED = 0
    """Only `scan_keys` can decide."""
    NO_DUPLICATE = 1
    """No key is duplicated, or the text is not JSON."""
    NO_HUGE_EXPONENT = 2
    SHORT_NUMBERS = 3
    """No number has an exponent or more than 16 characters."""


class DuplicateKeyDetector:
    """Checks the texts of one message type, and parses only those that have an unknown layout."""

    __slots__ = (
        "_allow_whitespace",
        "_countdown",
        "_interval",
        "_layout",
        "_layout_result",
        "_match_layout",
    )

    def __init__(self) -> None:
        self._layout = KeyLayout()
        self._match_layout: Callable[[bytes], object] = lambda _: None
        self._layout_result = KeyCheck.SHORT_NUMBERS
        self._allow_whitespace = False
        self._countdown = self._interval = _MIN_UPDATE_INTERVAL

    def check_keys(self, text: bytes) -> KeyCheck:
        """Raise BodyDecodeError for a duplicate key. Invalid JSON may or may not raise it."""
        # Searching for one byte is much faster than searching for two.
        has_escaped_quote = _BACKSLASH in text and b'\\"' in text
        if self._match_layout(remove_escaped_quotes(text) if has_escaped_quote else text):
            return self._layout_result
        return self._parse_keys(text)

    def _parse_keys(self, text: bytes) -> KeyCheck:
        self._countdown -= 1 + len(text) // _BYTES_PER_COUNTED_TEXT
        is_sample = self._countdown <= 0
        if len(text) > MAX_INLINE_PAYLOAD_BYTES:
            if is_sample:
                with contextlib.suppress(ValueError):
                    prefix = text[:_SAMPLE_PREFIX_BYTES].removeprefix(BOM)
                    self._update_layout(text, jiter.from_json(prefix, partial_mode=True))
            return KeyCheck.UNDECIDED
        try:
            document = jiter.from_json(
                text.removeprefix(BOM),
                allow_inf_nan=False,
                cache_mode="keys",
                catch_duplicate_keys=True,
            )
        except ValueError as error:
            cause, _, position = str(error).rpartition(" at ")
            if cause.startswith("Detected duplicate key"):
                raise _create_duplicate_error(position) from None
            if cause != "number out of range":
                raise BodyDecodeError(*classify_parse_error(error)) from None
            # A number with more than 4,300 digits is valid JSON.
            if len(text) > _MAX_INLINE_SCAN_BYTES:
                return KeyCheck.UNDECIDED
            scan_keys(text)
        else:
            if is_sample:
                self._update_layout(text, document)
        return KeyCheck.NO_DUPLICATE

    def _update_layout(self, text: bytes, document: Any) -> None:
        self._countdown = self._interval = min(2 * self._interval, _MAX_UPDATE_INTERVAL)
        try:
            self._layout.add_document(document)
        except LayoutTooLargeError:
            self._layout = KeyLayout()
            return
        unquoted_text = _STRING_PATTERN.sub(b"", text[:_SAMPLE_PREFIX_BYTES])
        self._allow_whitespace |= len(unquoted_text.split(maxsplit=1)) > 1
        if _find_long_number(unquoted_text):
            self._layout_result = KeyCheck.NO_HUGE_EXPONENT
        allow_long_numbers = self._layout_result is KeyCheck.NO_HUGE_EXPONENT
        pattern = self._layout.compile_pattern(self._allow_whitespace, allow_long_numbers)
        self._match_layout = pattern.fullmatch


def scan_keys(text: bytes) -> None:
    """Raise BodyDecodeError if a JSON text, or a concatenation of several, has a duplicate key.

    It is several times slower than jiter, but stores only the keys of the objects that are open.
    """
    key_sets: list[set[bytes]] = []
    for match in _KEY_OR_BRACE.finditer(text):
        token = match[1]
        if token == b"{":
            key_sets.append(set())
            if len(key_sets) > _MAX_OBJECT_DEPTH:
                raise BodyDecodeError(*classify_parse_error(RecursionError()))
        elif token == b"}":
            del key_sets[-1:]
        elif token and key_sets:
            key = _unescape_key(token) if _BACKSLASH in token else token[1:-1]
            if key in key_sets[-1]:
                raise _create_duplicate_error(f"byte {match.start(1)}")
            key_sets[-1].add(key)


def _unescape_key(token: bytes) -> bytes:
    try:
        key: str = json.loads(token.decode())
        return key.encode()
    except ValueError:
        raise BodyDecodeError(DeadLetterReason.MALFORMED_BODY, "not valid JSON") from None
