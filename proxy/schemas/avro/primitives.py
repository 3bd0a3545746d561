"""Reads and writes the variable-length values of Avro's binary encoding."""

import math
import re

from proxy.schemas.result import DeadLetterReason

MAX_EMPTY_VALUES = 100_000
"""The limit on values that occupy no bytes, such as the items of an `array<null>`."""
UUID_PATTERN = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class AvroError(ValueError):
    """A payload is invalid. The rule and the pointer contain no payload data."""

    def __init__(
        self,
        rule: str,
        pointer: str = "",
        reason: DeadLetterReason = DeadLetterReason.SCHEMA_VIOLATION,
    ) -> None:
        super().__init__(rule)
        self.rule, self.pointer, self.reason = rule, pointer, reason


def create_malformed_error(cause: str, pointer: str = "") -> AvroError:
    """Return the error for bytes that cannot be decoded with the schema."""
    return AvroError(f"not valid Avro: {cause}", pointer, DeadLetterReason.MALFORMED_BODY)


def read_long(data: bytes, offset: int) -> tuple[int, int]:
    """Return the zigzag varint at `offset` and the next offset. Raises IndexError at the end."""
    value = shift = 0
    while (byte := data[offset]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        offset += 1
        if shift > 63:
            raise create_malformed_error("an integer is longer than 10 bytes")
    value |= byte << shift
    return (value >> 1) ^ -(value & 1), offset + 1


def read_length(data: bytes, offset: int) -> tuple[int, int]:
    """Return the length prefix at `offset` and the next offset."""
    length, offset = read_long(data, offset)
    if not 0 <= length <= len(data) - offset:
        raise create_malformed_error("a length is negative or exceeds the body")
    return length, offset


def encode_long(value: int) -> bytes:
    """Return the zigzag varint of `value`."""
    value = value << 1 if value >= 0 else ~(value << 1)
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def convert_float(value: float) -> float | str:
    """Return the JSON form of `value`, which is a string if it is not finite."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
