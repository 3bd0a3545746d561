"""Classifies values and property names."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jsonschema_rs as rs
import msgspec

JSON_TYPES: frozendict[type, str] = frozendict(
    {
        dict: "object",
        list: "array",
        str: "string",
        int: "integer",
        float: "number",
        bool: "boolean",
        type(None): "null",
    }
)
PERSONAL_FORMATS = frozenset({"email", "ipv4", "ipv6"})

_LOCAL_DATE_TIME = "[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}"
_FORMAT_PREFIXES = frozendict(
    {
        "date-time": _LOCAL_DATE_TIME,
        "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}\Z",
        "time": "[0-9]{2}:[0-9]{2}:",
        "duration": "PT?[0-9]",
        "uuid": "[0-9a-fA-F]{8}-",
        "uri": "[a-zA-Z][a-zA-Z0-9+.-]{1,20}://",
        "email": r"[^@\s]{1,64}@[^@\s.]+\.",
        "ipv4": r"[0-9]{1,3}\.[0-9]{1,3}\.",
        "ipv6": "[0-9a-fA-F]{0,4}:[0-9a-fA-F]{0,4}:",
    }
)
"""A format also needs its prefix, because `uri` alone would match any text such as `a:b`."""
FORMAT_KEYWORDS: frozendict[str, dict[str, str]] = frozendict(
    {name: {"format": name} for name in _FORMAT_PREFIXES}
    | {"timestamp": {"pattern": f"^{_LOCAL_DATE_TIME}"}}
)
"""The keywords for each result of `detect_format`. A `timestamp` is not valid RFC 3339."""
_FORMAT_CHECKS: list[tuple[str, Callable[[str], object], Callable[[str], bool]]] = [
    (
        name,
        re.compile(_FORMAT_PREFIXES.get(name, _LOCAL_DATE_TIME)).match,
        rs.Draft202012Validator(keywords, validate_formats=True).is_valid,
    )
    for name, keywords in FORMAT_KEYWORDS.items()
]
_match_any_prefix = re.compile("|".join(_FORMAT_PREFIXES.values())).match

_MAX_NAME_LENGTH = 100
_DATA_TEXT = re.compile(r"\A[0-9]+\Z|(?:[0-9][^0-9]{0,4}){6}|.@.+\.|://")
_TAG_TEXT = re.compile(r"[\w$#@][\w$#.:/+, -]*")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PERSON = "customer|user|buyer|contact|recipient|patient|employee|holder|author|person|guest"
_SENSITIVE_NAME = re.compile(
    r"\b(?:e ?mails?|(?:tele)?phones?|mobile|msisdn|iban|ssn|passport|password|passwd|secret|token"
    r"|api ?key|birth(?:day|date)?|dob|surname|street|address(?:es)?|post(?:al)? ?code|zip(?:code)?"
    r"|pan|cvv|cvc|ip|latitude|longitude|(?:card|account|tax|social security) ?number|tax id"
    rf"|(?:first|last|full|middle|given|family|{_PERSON}) ?name)\b"
)

# Inference needs only the type of a number with a fraction or an exponent, and 1e400 is no float.
parse_payload: Callable[[bytes], Any] = msgspec.json.Decoder(float_hook=lambda _: 0.5).decode
_parse_like_gate = rs.JsonTextValidator({"type": "null"}).is_valid


def check_payload(payload: bytes) -> None:
    """Raise ValueError if the gate or `parse_payload` cannot parse `payload`."""
    _parse_like_gate(payload)
    parse_payload(payload)


def detect_format(text: str) -> str:
    """Return the key in FORMAT_KEYWORDS that `text` satisfies, or `""`."""
    if _match_any_prefix(text):
        for name, match_prefix, is_valid in _FORMAT_CHECKS:
            if match_prefix(text) and is_valid(text):
                return name
    return ""


def get_kind(value: Any) -> str:
    """Return the format of a string that has one, or the JSON type. Integers are `number`."""
    if type(value) is str:
        return detect_format(value) or "string"
    return "number" if type(value) is int else JSON_TYPES[type(value)]


def split_columns(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the values of each key in `objects`."""
    columns = defaultdict(list)
    for members in objects:
        for key, value in members.items():
            columns[key].append(value)
    return columns


def is_data_text(text: str) -> bool:
    """Return whether `text` is an id, an address or similar, and so cannot be a name."""
    return len(text) > _MAX_NAME_LENGTH or bool(_DATA_TEXT.search(text) or detect_format(text))


def encode_tag(value: Any) -> bytes | None:
    """Return `value` as JSON, or None if it cannot be the tag of a union."""
    if isinstance(value, str):
        is_tag = not is_data_text(value) and bool(_TAG_TEXT.fullmatch(value))
    else:
        is_tag = isinstance(value, int) and 0 <= value < 1000
    return msgspec.json.encode(value) if is_tag else None


@lru_cache(4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of a name in camel case, snake case or similar."""
    return tuple(word.lower() for word in _WORD.findall(name))


def is_sensitive_name(name: str, parent_name: str = "") -> bool:
    """Return whether the property `name` of the object `parent_name` suggests personal data."""
    words = split_words(name)
    if words == ("name",):
        words = (*(word.removesuffix("s") for word in split_words(parent_name)), *words)
    return words[-1:] not in (("type",), ("count",)) and bool(
        _SENSITIVE_NAME.search(" ".join(words))
    )
