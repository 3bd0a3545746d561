"""Reads the value that a locator (such as `header:type`) refers to, and parses type names."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import PropertyReader, SelectedProperties
from proxy.common.json_extractor import JsonFieldExtractor
from proxy.validation.content_encoding import ContentEncoding, decompress_body
from proxy.validation.envelope_presets import TypeNameSyntax

MAX_TYPE_NAMES = 32
MAX_VALUE_BYTES = 16 << 10
METHOD_LOCATORS: frozendict[str, Callable[[Message], bytes]] = frozendict(
    {
        "exchange": lambda message: message.exchange,
        "routing_key": lambda message: message.routing_key,
    }
)
"""The locators that read an argument of basic.publish or basic.deliver."""

_ENCODING_PROPERTIES = ("content_type", "content_encoding")
_DEFAULT_MAX_BODY_BYTES = 16 << 20
_DOTNET_DELIMITERS = re.compile(r"[][,]")
# Decimal preserves trailing zeros, so that version 1.10 differs from version 1.1.
_decode_json = msgspec.json.Decoder(float_hook=Decimal).decode


def create_property_reader(locators: list[str], *extra_headers: bytes) -> PropertyReader:
    """Return a reader for `locators`, `extra_headers` and the content encoding properties."""
    parsed = [locator.partition(":") for locator in locators]
    return PropertyReader(
        [*_ENCODING_PROPERTIES, *(name for kind, _, name in parsed if kind == "property")],
        [*extra_headers, *(name.encode() for kind, _, name in parsed if kind == "header")],
    )


def get_content_encoding(
    properties: SelectedProperties, compression_header: bytes | None = None
) -> ContentEncoding:
    """Return the compression and charset that `properties` declare."""
    content_type, content_encoding = (
        properties.fields.get(name, b"") for name in _ENCODING_PROPERTIES
    )
    compression = properties.headers.get(compression_header) if compression_header else None
    return ContentEncoding.from_properties(content_type, content_encoding, compression)


def get_property_value(locator: str, properties: SelectedProperties) -> Any:
    """Return the value of a `property:`, `header:` or `fixed:` locator."""
    kind, _, name = locator.partition(":")
    if kind == "header":
        return properties.headers.get(name.encode())
    return properties.fields.get(name) if kind == "property" else name


def parse_json_value(text: bytes | msgspec.Raw) -> Any:
    """Parse a body field. Returns None if it is invalid, and a placeholder if it is too long."""
    if len(text) > MAX_VALUE_BYTES:
        return "(too long)"
    try:
        return _decode_json(text)
    except ValueError, ArithmeticError, RecursionError:
        return None


def convert_to_text(value: Any) -> str | None:
    """Return a number or a non-blank string as text, and None for any other value."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value if value.strip() else None
    return str(value) if type(value) in (int, float, Decimal) else None


def parse_type_names(value: Any, syntax: TypeNameSyntax) -> list[str]:
    """Return the type names in a locator's value, at most MAX_TYPE_NAMES."""
    if syntax == "route" and isinstance(value, dict | int):
        try:
            return [msgspec.json.encode(value, order="sorted").decode()]
        except TypeError, RecursionError:
            return []
    is_list_syntax = syntax in ("list", "dotnet")
    items = value[:MAX_TYPE_NAMES] if is_list_syntax and isinstance(value, list) else [value]
    texts = [
        text for item in items if isinstance(item, str | bytes) and (text := convert_to_text(item))
    ]
    if not is_list_syntax:
        return texts
    names = [name for text in texts for name in text.split(";", MAX_TYPE_NAMES)][:MAX_TYPE_NAMES]
    if syntax == "dotnet":
        names = [_strip_assembly(name) for name in names]
    return [stripped for name in names if (stripped := name.strip())]


def _strip_assembly(name: str) -> str:
    """Cut a .NET type name at the first comma outside the brackets of its generic arguments."""
    depth = 0
    for delimiter in _DOTNET_DELIMITERS.finditer(name, 0, MAX_VALUE_BYTES):
        if delimiter[0] == "," and not depth:
            return name[: delimiter.start()]
        depth += (delimiter[0] == "[") - (delimiter[0] == "]")
    return name


@cache
def _get_property_reader(locator: str) -> PropertyReader:
    return create_property_reader([locator])


@cache
def _get_field_extractor(locator: str) -> JsonFieldExtractor:
    return JsonFieldExtractor([locator.removeprefix("body:")])


def read_locator(
    locator: str, message: Message, max_body_bytes: int = _DEFAULT_MAX_BODY_BYTES
) -> str | None:
    """Return the string or number at `locator` as text. `max_body_bytes` limits decompression."""
    if locator in METHOD_LOCATORS:
        return convert_to_text(METHOD_LOCATORS[locator](message))
    properties = _get_property_reader(locator).read_properties(message.properties)
    if not locator.startswith("body:"):
        return convert_to_text(get_property_value(locator, properties))
    encoding = get_content_encoding(properties)
    try:
        body = message.body
        if encoding.is_compressed:
            body = decompress_body(body, max_body_bytes) or b""
        field = _get_field_extractor(locator).extract_fields(encoding.convert_to_utf8(body))[-1]
        return convert_to_text(_decode_json(field))
    except ValueError, ArithmeticError, RecursionError:
        return None
