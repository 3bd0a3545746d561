"""Four kinds of message, each with a schema and seeded, varying values.

Each has a few fields and a list, which grows until the body has the requested size.
"""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

Field = tuple[dict[str, Any], Callable[[Random], Any]]
"""A value's schema, and a function that generates such a value."""

_WORDS = "oak shelf spare blue wheel Zürich 40mm return crate São left valve set north kit".split()  # noqa: SIM905


def _string_field(generate: Callable[[Random], str], **keywords: Any) -> Field:
    return {"type": "string", **keywords}, generate


def _enum_field(*values: str) -> Field:
    return {"enum": list(values)}, lambda rng: rng.choice(values)


def _integer_field(minimum: int, maximum: int) -> Field:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}, lambda rng: rng.randint(
        minimum, maximum
    )


def _number_field(minimum: int, maximum: int, digits: int) -> Field:
    schema = {"type": "number", "minimum": minimum, "maximum": maximum}
    return schema, lambda rng: round(rng.uniform(minimum, maximum), digits)


def _text_field(words: int) -> Field:
    return _string_field(
        lambda rng: " ".join(rng.choices(_WORDS, k=rng.randint(1, words))), maxLength=200
    )


def _code_field(prefix: str) -> Field:
    return _string_field(
        lambda rng: f"{prefix}-{rng.randrange(10 ** rng.randint(3, 9))}",
        pattern=f"^{prefix}-[0-9]+$",
    )


def _object_field(**fields: Field) -> Field:
    schema = {
        "type": "object",
        "required": list(fields),
        "properties": {name: field[0] for name, field in fields.items()},
    }
    return schema, lambda rng: {name: field[1](rng) for name, field in fields.items()}


def generate_uuid(rng: Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _generate_timestamp(rng: Random) -> str:
    day = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    return f"{day}T{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}Z"


_ID = _string_field(generate_uuid, format="uuid")
_TIMESTAMP = _string_field(_generate_timestamp, format="date-time")
_EMAIL = _string_field(lambda rng: f"user{rng.randrange(10**6)}@example.com", format="email")
_FLAG: Field = {"type": "boolean"}, lambda rng: rng.uniform(0, 1) < 0.5


def encode_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


@dataclass
class Shape:
    name: str
    fields: dict[str, Field]
    list_name: str
    item: Field

    def build_schema(self) -> dict[str, Any]:
        items = {"type": "array", "minItems": 1, "items": self.item[0]}, lambda rng: []
        root = _object_field(id=_ID, at=_TIMESTAMP, **self.fields, **{self.list_name: items})
        return root[0] | {"additionalProperties": False}

    def generate_payload(self, rng: Random, size: float) -> dict[str, Any]:
        payload = _object_field(id=_ID, at=_TIMESTAMP, **self.fields)[1](rng) | {self.list_name: []}
        remaining_size, item_size = size - len(encode_json(payload)), 0
        while not item_size or remaining_size > item_size / 2:
            payload[self.list_name].append(item := self.item[1](rng))
            remaining_size -= (item_size := len(encode_json(item)) + 1)
        return payload


SHAPES = [
    Shape(
        "invoice.issued",
        {"currency": _enum_field("EUR", "USD", "BRL"), "total": _number_field(0, 90_000, 2)},
        "lines",
        _object_field(
            sku=_code_field("SKU"),
            title=_text_field(6),
            count=_integer_field(1, 40),
            price=_number_field(0, 900, 2),
        ),
    ),
    Shape(
        "parcel.scanned",
        {"tracking": _code_field("TRK")},
        "scans",
        _object_field(
            state=_enum_field("accepted", "sorted", "loaded", "delivered"),
            place=_object_field(lat=_number_field(-90, 90, 5), lon=_number_field(-180, 180, 5)),
            note=_text_field(4),
        ),
    ),
    Shape(
        "meter.read",
        {"meter": _code_field("M"), "estimated": _FLAG},
        "readings",
        _object_field(
            second=_integer_field(0, 86_400),
            kwh=_number_field(0, 50, 3),
            volts=_number_field(200, 250, 1),
        ),
    ),
    Shape(
        "ticket.updated",
        {"by": _EMAIL},
        "comments",
        _object_field(author=_integer_field(1, 10**7), public=_FLAG, text=_text_field(20)),
    ),
]
