"""Avro's JSON encoding, which is also the form that `dlq` shows, masks and patches."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.avro.model import INTEGER_RANGES, MAX_DEPTH, AvroType
from proxy.schemas.avro.primitives import AvroError, encode_long
from proxy.schemas.result import DeadLetterReason

SENSITIVE_ATTRIBUTE = "x-gdpr-sensitive"
_NON_FINITE_FLOATS = frozendict({"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf})


def encode_document(avro_type: AvroType, document: Any) -> bytes:
    """Convert the JSON form to the binary encoding. Raises AvroError if it has the wrong shape."""
    output = bytearray()
    _write_value(output, avro_type, document, 0)
    return bytes(output)


def _write_value(output: bytearray, avro_type: AvroType, value: Any, depth: int) -> None:
    if depth > 2 * MAX_DEPTH:
        rule = f"nested more than {MAX_DEPTH} levels deep"
        raise AvroError(rule, reason=DeadLetterReason.TOO_LARGE)
    match avro_type.kind, value:
        case "record", dict():
            for member in avro_type.fields:
                if member.name not in value:
                    raise AvroError(f'required: lacks the field "{member.name}"')
                _write_child(output, member.type, value[member.name], member.name, depth)
            if len(value) > len(avro_type.fields):
                raise AvroError("fields: has an undeclared field")
        case "array", list():
            output += encode_long(len(value)) if value else b""
            for index, item in enumerate(value):
                _write_child(output, avro_type.children[0], item, index, depth)
            output.append(0)
        case "map", dict():
            output += encode_long(len(value)) if value else b""
            for key, item in value.items():
                output += _encode_text(key, "utf-8")
                _write_child(output, avro_type.children[0], item, "*", depth)
            output.append(0)
        case "union", _:
            entries = {"null": None} if value is None else value
            for index, branch in enumerate(avro_type.children):
                if isinstance(entries, dict) and len(entries) == 1 and branch.name in entries:
                    output += encode_long(index)
                    return _write_child(output, branch, entries[branch.name], branch.name, depth)
            raise AvroError('union: must be {"<branch name>": value}, or null for a null branch')
        case _:
            output += _encode_scalar(avro_type, value)
    return None


def _write_child(
    output: bytearray, avro_type: AvroType, value: Any, token: str | int, depth: int
) -> None:
    try:
        _write_value(output, avro_type, value, depth + 1)
    except AvroError as error:
        error.pointer = f"/{escape_pointer_token(str(token))}{error.pointer}"
        raise


def _encode_scalar(avro_type: AvroType, value: Any) -> bytes:
    kind, attributes = avro_type.kind, avro_type.attributes
    match kind, value:
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int() if not isinstance(value, bool):
            if value not in (bounds := INTEGER_RANGES[kind]):
                raise AvroError(f"range: {kind} must be from {bounds[0]} to {bounds[-1]}")
            return encode_long(value)
        case "float" | "double", str() if value in _NON_FINITE_FLOATS:
            return _encode_scalar(avro_type, _NON_FINITE_FLOATS[value])
        case "float" | "double", _ if hasattr(value, "__float__") and not isinstance(value, bool):
            try:
                return struct.pack("<f" if kind == "float" else "<d", float(value))
            except OverflowError:
                raise AvroError(f"range: too large for a {kind}") from None
        case "string" | "bytes", str():
            return _encode_text(value, "utf-8" if kind == "string" else "latin-1")
        case "fixed", str():
            if len(value) != attributes["size"]:
                raise AvroError(f"size: must have {attributes['size']} bytes")
            return _encode_text(value, "latin-1")[len(encode_long(len(value))) :]
        case "enum", _:
            if not (isinstance(value, str) and value in attributes["symbols"]):
                raise AvroError(f"enum: must be one of the symbols of {avro_type.name}")
            return encode_long(attributes["symbols"].index(value))
    raise AvroError(f"type: must be of type {kind}")


def _encode_text(text: str, encoding: str) -> bytes:
    try:
        encoded = text.encode(encoding)
    except UnicodeEncodeError:
        raise AvroError(f"type: has a character outside {encoding}") from None
    return encode_long(len(encoded)) + encoded


def iter_masked_pointers(types: Sequence[AvroType], value: Any, pointer: str) -> Iterator[str]:
    """Yield the pointer of each value that one of `types` marks, or that none of them declares."""
    if not types or any(avro_type.attributes.get(SENSITIVE_ATTRIBUTE) for avro_type in types):
        yield pointer
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            item_pointer = f"{pointer}/{escape_pointer_token(str(key))}"
            members = [member for owner in types for member in owner.fields if member.name == key]
            if any(member.attributes.get(SENSITIVE_ATTRIBUTE) for member in members):
                yield item_pointer
                continue
            item_types = [member.type for member in members]
            for owner in types:
                if owner.kind == ("map" if isinstance(value, dict) else "array"):
                    item_types += owner.children
            # Versions may differ in whether a value is wrapped in a union.
            branches = [
                branch
                for owner in types
                for branch in (owner.children if owner.kind == "union" else [owner])
                if branch.name == key
            ]
            is_wrapper = any(owner.kind == "union" for owner in types)
            item_types += branches if is_wrapper else ()
            yield from iter_masked_pointers(
                _add_union_branches(item_types, item), item, item_pointer
            )
    elif all(avro_type.fields or avro_type.children for avro_type in types) and value is not None:
        yield pointer  # A scalar where the schema declares a container.


def _add_union_branches(types: list[AvroType], value: Any) -> list[AvroType]:
    """Add the branches of each union, in case another version stores `value` unwrapped."""
    unions = [avro_type for avro_type in types if avro_type.kind == "union"]
    if value is None or len(unions) == len(types):
        return list(dict.fromkeys(types))
    return list(dict.fromkeys([*types, *(branch for union in unions for branch in union.children)]))
