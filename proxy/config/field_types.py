"""The value types that settings share."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

from proxy.config.model import Bounds, ValueFormat, parse_string

DURATION_UNITS = frozendict(ms=0.001, s=1, m=60, h=3600, d=86400)
SIZE_UNITS = frozendict(B=1, kB=10**3, MB=10**6, GB=10**9, KiB=2**10, MiB=2**20, GiB=2**30)
_LOCATOR_PATTERN = re.compile(
    r"property:(type|app_id|content_type|message_id|correlation_id)"
    r"|header:.+|body:/.*|routing_key|exchange|fixed:.+"
)
_check_64_bit_range = Bounds(-(2**63), 2**63 - 1)


def _parse_quantity(value: object, units: Mapping[str, float], examples: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([A-Za-z]+)", str(value))
    if not match or match[2] not in units:
        raise ValueError(
            f"write a number and one of the units {', '.join(units)}, such as {examples}"
        )
    if not float(match[1]):
        raise ValueError("must be greater than zero")
    return float(match[1]) * float(units[match[2]])


def _format_quantity(units: Mapping[str, float], value: float) -> str:
    unit = next(unit for unit in reversed(list(units)) if value % units[unit] == 0)
    return f"{value / units[unit]:g}{unit}"


def parse_duration(value: object) -> float:
    """Convert a duration such as `500ms` to seconds. Raises ValueError if it is invalid."""
    seconds = _parse_quantity(value, DURATION_UNITS, "500ms or 2s")
    if seconds < 0.001:
        raise ValueError("must be at least 1ms")
    return seconds


def _parse_size(value: object) -> int:
    return int(_parse_quantity(value, SIZE_UNITS, "16MiB"))


def _parse_argument(value: object) -> bool | int | float | str:
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(_check_64_bit_range(value))
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return parse_string(value)
    raise ValueError("must be a string, a number or a boolean")


def _validate_locator(value: str) -> str:
    if not _LOCATOR_PATTERN.fullmatch(value):
        raise ValueError(
            "expected property:type (or app_id, content_type, message_id, correlation_id), "
            "header:NAME, body:/pointer, routing_key, exchange or fixed:NAME"
        )
    if value.startswith("body:"):
        _validate_pointer(value.removeprefix("body:"))
    return value


def _validate_pointer(value: str) -> str:
    if not re.fullmatch(r"(/([^~/]|~[01])*)*", value):
        raise ValueError("a JSON pointer must be empty or start with /, with ~ escaped as ~0")
    return value


def _check_byte_length(max_bytes: int, value: str) -> str:
    if len(value.encode()) > max_bytes:
        raise ValueError(f"must be at most {max_bytes} bytes in UTF-8")
    return value


def _parse_non_empty_string(value: object) -> str:
    if not (text := parse_string(value)):
        raise ValueError("must not be empty")
    return text


def _check_readable(value: Path) -> Path:
    try:
        value.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read {value}: {error.strerror}") from None
    return value


def _create_quantity_format(
    parse_quantity: Callable[[object], float], name: str, units: Mapping[str, float]
) -> ValueFormat:
    pattern = rf"^([0-9]+(\.[0-9]+)? ?({'|'.join(units)})|.*\$\{{.+)$"
    schema = frozendict(pattern=pattern, type="string")
    return ValueFormat(parse_quantity, name, schema, partial(_format_quantity, units))


_SECRET_FORMAT = ValueFormat(
    parse_string, "string", frozendict(format="password", type="string", writeOnly=True)
)
_NON_EMPTY_FORMAT = ValueFormat(
    _parse_non_empty_string, "string", frozendict(minLength=1, type="string")
)
_ARGUMENT_FORMAT = ValueFormat(
    _parse_argument,
    "boolean, integer, number, string",
    frozendict(type=("boolean", "number", "string")),
)

Duration = Annotated[float, _create_quantity_format(parse_duration, "duration", DURATION_UNITS)]
Size = Annotated[int, _create_quantity_format(_parse_size, "size", SIZE_UNITS)]
Locator = Annotated[str, _validate_locator]
Pointer = Annotated[str, _validate_pointer]
File = Annotated[Path, _check_readable]
Secret = Annotated[str, _SECRET_FORMAT]
NonEmptyString = Annotated[str, _NON_EMPTY_FORMAT]
ShortString = Annotated[str, partial(_check_byte_length, 255)]
# AMQP allows 255 bytes. The rest is reserved for the affixes of derived queue and exchange names.
Name = Annotated[NonEmptyString, partial(_check_byte_length, 220)]
Arguments = dict[
    Annotated[str, partial(_check_byte_length, 128)],
    Annotated[bool | int | float | str, _ARGUMENT_FORMAT],
]
