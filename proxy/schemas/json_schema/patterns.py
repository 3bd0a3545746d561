"""Translates ECMA-262 patterns to the subset that jsonschema-rs interprets as JavaScript does.

A pattern that is valid with the `u` flag has that meaning. Any other has the meaning of Annex B,
the syntax without the flag. regress only checks the syntax: it cannot match in linear time.
"""

import re
from functools import lru_cache
from typing import Literal

import regress

type PatternSyntax = Literal["unicode", "annex_b", "invalid"]
type _Ranges = list[tuple[int, int]]

_COMMON_ESCAPES = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\c[a-zA-Z]"
_UNICODE_ESCAPES = (
    r"\\[pPu]\{[^}]*\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|" + _COMMON_ESCAPES + r"|\\.|."
)
# A backslash before a `c` that starts no control escape is a literal.
_ANNEX_B_ESCAPES = _COMMON_ESCAPES + r"|\\[0-3][0-7]{0,2}|\\[4-7][0-7]?|\\[^c]|."
_CHARACTER = frozendict(
    unicode=re.compile(_UNICODE_ESCAPES, re.DOTALL), annex_b=re.compile(_ANNEX_B_ESCAPES, re.DOTALL)
)
_CLASS_CHARACTER = _CHARACTER | {"annex_b": re.compile(r"\\c[0-9_]|" + _ANNEX_B_ESCAPES, re.DOTALL)}
_CLASS = r"\[(?:\\.|[^]\\])*\]"
_GROUP_START = r"\((?:\?(?:<?[=!]|<(?P<name>[^>]*)>|[-ims]*:))?"
_STRUCTURE = re.compile(
    rf"(?P<set>{_CLASS})|(?P<group>{_GROUP_START})"
    r"|(?P<quantifier>(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??)|[)|^$.]|\\[bB]"
    r"|\\(?P<number>[1-9][0-9]{0,8})|\\k<(?P<reference>[^>]*)>",
    re.DOTALL,
)
_GROUP_SCANNER = re.compile(rf"\\.|{_CLASS}|{_GROUP_START}", re.DOTALL)
_CONTROL_ESCAPES = frozendict(b=8, t=9, n=10, v=11, f=12, r=13)
_LINE_CHARACTER = r"[^\n\r\u2028\u2029]"
_MULTILINE_ANCHORS = frozendict({"^": f"(?<!{_LINE_CHARACTER})", "$": f"(?!{_LINE_CHARACTER})"})
_WORD_BOUNDARIES = frozendict(
    {r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))", r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))"}
)
_HIGH_SURROGATE, _LOW_SURROGATE, _SURROGATE_END = 0xD800, 0xDC00, 0xE000
_FIRST_ASTRAL, _LAST_ASTRAL = 0x10000, 0x10FFFF


@lru_cache(4096)
def detect_syntax(pattern: str) -> PatternSyntax:
    """Return the syntax under which JavaScript accepts `pattern`, preferring the `u` flag."""
    syntaxes: dict[str, PatternSyntax] = {"u": "unicode", "": "annex_b"}
    for flags, syntax in syntaxes.items():
        try:
            regress.Regex(pattern, flags)
        except regress.RegressError, UnicodeError:
            continue
        return syntax
    return "invalid"


@lru_cache(4096)
def translate_pattern(pattern: str, expand_word_boundaries: bool = False) -> str:
    """Return the equivalent of `pattern` for jsonschema-rs.

    The backtracking engine needs `expand_word_boundaries`, because its `\\b` is not ASCII-only.
    A pattern that is not JavaScript, such as `(?i)a`, is returned for the engine to decide.
    """
    if (syntax := detect_syntax(pattern)) == "invalid":
        return pattern
    return _Translator(pattern, syntax, expand_word_boundaries).translate_terms()


def _decode_character(token: str, syntax: str) -> int | str:
    """Return the code point of a literal or escape, or the text of a class escape such as `\\d`."""
    if len(token) == 1:
        return ord(token)
    letter, digits = token[1], token[2:]
    if letter in "dDsSwW" or (letter in "pP" and syntax == "unicode"):
        return token
    if letter in "01234567":
        return int(token[1:], 8)
    if not digits:
        return _CONTROL_ESCAPES.get(letter, ord(letter))
    if letter == "c":
        return ord(digits) % 32
    units = [int(unit, 16) for unit in digits.strip("{}").split("\\u")]
    return _join_surrogates(*units) if len(units) == 2 else units[0]


def _join_surrogates(high: int, low: int) -> int:
    return _FIRST_ASTRAL + ((high - _HIGH_SURROGATE) << 10) + low - _LOW_SURROGATE


def _is_within(ranges: _Ranges, start: int, end: int) -> bool:
    return bool(ranges) and all(start <= first and last < end for first, last in ranges)


def _format_character(code: int, special_characters: str) -> str:
    character = chr(code)
    if character in special_characters:
        return "\\" + character
    return character if character.isprintable() or code >= _FIRST_ASTRAL else f"\\u{code:04x}"


def _format_class(ranges: _Ranges, escapes: str = "", is_negated: bool = False) -> str:
    """Format a character class without its surrogates, which no valid string contains."""
    body = escapes
    for first, last in ranges:
        for bounds in (first, min(last, _HIGH_SURROGATE - 1)), (max(first, _SURROGATE_END), last):
            if bounds[0] <= bounds[1]:
                body += "-".join(_format_character(end, "\\[]^-") for end in dict.fromkeys(bounds))
    if not body:
        body, is_negated = r"\s\S", not is_negated
    return f"[{'^' * is_negated}{body}]"


class _Translator:
    """Translates one syntactically valid pattern, from left to right."""

    def __init__(self, pattern: str, syntax: str, expand_word_boundaries: bool) -> None:
        self._pattern, self._syntax = pattern, syntax
        self._assertions = _WORD_BOUNDARIES if expand_word_boundaries else frozendict[str, str]()
        self._group_names = [
            match["name"]
            for match in _GROUP_SCANNER.finditer(pattern)
            if match["name"] or match[0] == "("
        ]
        self._output: list[str] = []
        self._open_groups: list[tuple[int, set[str]]] = []
        """For each open group, its index in the output and the enclosing flags."""
        self._flags: set[str] = set()
        self._closed_group_index = 0
        self._high_surrogates: tuple[int, _Ranges] = -1, []
        """The output length after the last term of only high surrogates, and its ranges."""

    def translate_terms(self) -> str:
        offset = 0
        while offset < len(self._pattern):
            match = _STRUCTURE.match(self._pattern, offset)
            if not (match and self._append_structure(match)):
                match = _CHARACTER[self._syntax].match(self._pattern, offset)
                assert match
                character = _decode_character(match[0], self._syntax)
                if isinstance(character, str):
                    self._output.append(character)
                else:
                    self._append_ranges([(character, character)])
            offset = match.end()
        return "".join(self._output)

    def _append_structure(self, match: re.Match[str]) -> bool:
        """Return False if the token only resembles a backreference, and is a literal."""
        token, output = match[0], self._output
        if match["set"]:
            self._append_class(token[1:-1])
        elif match["group"]:
            self._open_groups.append((len(output), self._flags))
            if token.endswith(":"):
                added, _, removed = token[2:-1].partition("-")
                self._flags = (self._flags | set(added)) - set(removed)
            output.append("(" if match["name"] else token)
        elif token == ")":
            self._closed_group_index, self._flags = self._open_groups.pop()
            output.append(token)
        elif match["quantifier"] and self._follows_lookahead():
            # An optional lookahead is never evaluated, and a repeated one is evaluated once.
            if re.match(r"[*?]|\{0+\D", token):
                output[self._closed_group_index] = "(?:|(?!)" + output[self._closed_group_index]
                output.append(")")
        elif match["number"]:
            if int(match["number"]) > len(self._group_names):
                return False
            output.append(f"(?:{token})")
        elif match["reference"] is not None:
            if not any(self._group_names):
                return False
            # At most one of the groups with this name has matched. The others are empty.
            names = enumerate(self._group_names, 1)
            references = [f"\\{number}" for number, name in names if name == match["reference"]]
            output.append(f"(?:{''.join(references)})")
        elif "s" in self._flags and token == ".":
            output.append(r"[\s\S]")
        elif "m" in self._flags and token in _MULTILINE_ANCHORS:
            output.append(_MULTILINE_ANCHORS[token])
        else:
            output.append(self._assertions.get(token, token))
        return True

    def _follows_lookahead(self) -> bool:
        return self._output[-1] == ")" and self._output[self._closed_group_index] in ("(?=", "(?!")

    def _append_class(self, body: str) -> None:
        tokens = _CLASS_CHARACTER[self._syntax].findall(body.removeprefix("^"))
        ranges: _Ranges = []
        escapes, index = "", 0
        while index < len(tokens):
            size = 3 if index + 2 < len(tokens) and tokens[index + 1] == "-" else 1
            match [
                _decode_character(token, self._syntax) for token in tokens[index : index + size]
            ]:
                case [int(first), _, int(last)]:
                    ranges.append((first, last))
                case members:  # Next to a class escape, as in `[\w-.]`, a hyphen is a literal.
                    ranges += [(code, code) for code in members if isinstance(code, int)]
                    escapes += "".join(text for text in members if isinstance(text, str))
            index += size
        if self._syntax == "annex_b" and any(
            first <= _HIGH_SURROGATE and last >= _SURROGATE_END - 1 for first, last in ranges
        ):
            ranges.append((_FIRST_ASTRAL, _LAST_ASTRAL))
        if escapes or body.startswith("^"):
            self._output.append(_format_class(ranges, escapes, body.startswith("^")))
        else:
            self._append_ranges(ranges)

    def _append_ranges(self, ranges: _Ranges) -> None:
        """Append a term. Annex B matches code units, so two terms can form a surrogate pair."""
        output_length, high_ranges = self._high_surrogates
        if output_length == len(self._output) and _is_within(
            ranges, _LOW_SURROGATE, _SURROGATE_END
        ):
            self._output.pop()
            self._high_surrogates = -1, []
            ranges = [
                (_join_surrogates(high, first), _join_surrogates(high, last))
                for first_high, last_high in high_ranges
                for high in range(first_high, last_high + 1)
                for first, last in ranges
            ]
        elif self._syntax == "annex_b" and _is_within(ranges, _HIGH_SURROGATE, _LOW_SURROGATE):
            self._high_surrogates = len(self._output) + 1, ranges
        match ranges:
            case [(first, last)] if first == last and not _HIGH_SURROGATE <= first < _SURROGATE_END:
                self._output.append(_format_character(first, r"\^$.*+?()[]{}|"))
            case _:
                self._output.append(_format_class(ranges))
