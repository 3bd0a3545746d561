"""Reads the headers with which Spring AMQP declares a batch, a collection or a map."""

import re
from typing import NamedTuple

from proxy.amqp.property_reader import SelectedProperties
from proxy.schemas.collection import Container
from proxy.validation.locators import convert_to_text, get_property_value

TYPE_LOCATOR = "header:__TypeId__"
_BATCH_FORMAT_HEADER = b"springBatchFormat"
_CONTENT_TYPE_HEADER = b"__ContentTypeId__"
_KEY_TYPE_HEADER = b"__KeyTypeId__"
HEADERS = (_BATCH_FORMAT_HEADER, _CONTENT_TYPE_HEADER, _KEY_TYPE_HEADER)

_ARRAY_CLASS_NAME = re.compile(r"\[L(.+);")
# Spring ignores the content type unless the class is a container, so other classes must not use it.
_CONTAINER_PACKAGES = ("java.util.", "kotlin.collections.", "com.google.common.collect.")


class ElementType(NamedTuple):
    """The type of the values in a JSON array or object."""

    name: str
    container: Container


def is_batch(properties: SelectedProperties) -> bool:
    """Return whether the body is a sequence of parts, each after its length."""
    return properties.headers.get(_BATCH_FORMAT_HEADER) == b"lengthHeader4"


def get_element_type(properties: SelectedProperties) -> ElementType | None:
    """Return the element type of an array, a collection or a map, and None for any other class."""
    class_name = convert_to_text(get_property_value(TYPE_LOCATOR, properties)) or ""
    if array_class := _ARRAY_CLASS_NAME.fullmatch(class_name):
        return ElementType(array_class[1], "array")
    name = convert_to_text(properties.headers.get(_CONTENT_TYPE_HEADER))
    if name and class_name.startswith(_CONTAINER_PACKAGES):
        return ElementType(name, "object" if _KEY_TYPE_HEADER in properties.headers else "array")
    return None
