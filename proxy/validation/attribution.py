"""Identifies the producer, the trace and the failing field of an invalid message. No I/O."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from proxy.amqp.frames import Message, ProtocolError
from proxy.amqp.properties import Properties
from proxy.amqp.property_reader import SelectedProperties
from proxy.common.json_pointer import escape_pointer_token
from proxy.config.validation import DEFAULT_PRODUCER_LOCATORS
from proxy.validation.locators import (
    METHOD_LOCATORS,
    convert_to_text,
    create_property_reader,
    get_property_value,
)

UNKNOWN_PRODUCER_LABEL = "(unknown)"
MAX_PRODUCER_LENGTH = 128

_MOVED_USER_ID_HEADER = "x-gate-user-id"
"""Holds `user_id` after a gate without the impersonator tag has republished the message."""
_MOVED_USER_ID_BYTES = _MOVED_USER_ID_HEADER.encode()
_TRACEPARENT = re.compile(
    rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|\Z)"
)
_REQUIRED_RULE = re.compile(r'required: lacks the \w+ ("(?:[^"\\]|\\.)*")')
_INDEX_TOKEN = re.compile(r"(?<=/)\d+(?=/|\Z)")


class TraceContext(NamedTuple):
    """The fields of a W3C `traceparent` header, in hexadecimal."""

    trace_id: str
    span_id: str
    flags: str


class ClientIdentity(NamedTuple):
    """The edge client that published a message, or that was to receive it."""

    login: str = ""
    connection_name: str = ""
    is_publisher: bool = False


class ProducerReader:
    """Reads the first of the `producer` locators that is present in a message."""

    def __init__(self, locators: Sequence[str] = DEFAULT_PRODUCER_LOCATORS) -> None:
        self._locators = list(locators)
        if "property:user_id" in locators:
            index = locators.index("property:user_id") + 1
            self._locators.insert(index, f"header:{_MOVED_USER_ID_HEADER}")
        self._property_reader = create_property_reader(self._locators)
        self._plain_reader = create_property_reader(list(locators))
        """Omits the header, whose lookup visits every entry of the table."""
        self._depends_on_method = not METHOD_LOCATORS.keys().isdisjoint(locators)

    def read_producer(self, message: Message) -> str | None:
        """Return the producer, truncated to MAX_PRODUCER_LENGTH, or None if none is named."""
        data = message.properties
        reader = self._property_reader if _MOVED_USER_ID_BYTES in data else self._plain_reader
        try:
            properties = reader.read_properties(data)
        except ProtocolError:
            return None
        if properties.cached_plan is None or self._depends_on_method:
            properties.cached_plan = self._find_producer(message, properties)
        return properties.cached_plan or None

    def _find_producer(self, message: Message, properties: SelectedProperties) -> str:
        for locator in self._locators:
            if locator in METHOD_LOCATORS:
                value = METHOD_LOCATORS[locator](message)
            else:
                value = get_property_value(locator, properties)
            if value is not None and (text := convert_to_text(value)):
                return text[:MAX_PRODUCER_LENGTH]
        return ""


def read_trace_context(message: Message) -> TraceContext | None:
    """Return the `traceparent` header of `message`, or None if it is absent or malformed."""
    if b"traceparent" not in message.properties:
        return None
    try:
        value = Properties(message.properties).get_header(b"traceparent")
    except ProtocolError:
        return None
    match = _TRACEPARENT.match(value) if isinstance(value, bytes) else None
    return TraceContext(*map(bytes.decode, match.groups())) if match else None


@lru_cache(1024)
def get_failing_field(pointer: str, rule: str) -> str:
    """Return `pointer`, or the pointer to the missing property if `rule` is a `required` rule."""
    if match := _REQUIRED_RULE.match(rule):
        try:
            return f"{pointer}/{escape_pointer_token(json.loads(match[1]))}"
        except ValueError:
            return pointer
    return pointer


def mask_array_indexes(pointer: str) -> str:
    """Replace each array index in `pointer` with `*`."""
    return _INDEX_TOKEN.sub("*", pointer)
