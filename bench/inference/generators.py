"""Building blocks that each provide a true schema and a generator of valid values."""

import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from random import Random
from typing import Any, NamedTuple


class Shape(NamedTuple):
    schema: dict
    generate: Callable[[Random], Any]
    presence: float = 1.0
    """The probability that a record has this property."""


def create_string(generate: Callable[[Random], str], string_format: str = "") -> Shape:
    return Shape(
        {"type": "string"} | ({"format": string_format} if string_format else {}), generate
    )


def create_choice(*values: str) -> Shape:
    """Return a string with a few values, the later ones rarer. Its schema allows any string."""
    weights = [1 / (index + 1) ** 2 for index in range(len(values))]
    return create_string(lambda random: random.choices(values, weights)[0])


def create_optional(shape: Shape, presence: float) -> Shape:
    return shape._replace(presence=presence)


def create_nullable(shape: Shape, null_probability: float) -> Shape:
    return Shape(
        {"anyOf": [{"type": "null"}, shape.schema]},
        lambda random: None if random.random() < null_probability else shape.generate(random),
    )


def create_record(**properties: Shape) -> Shape:
    schema = {
        "type": "object",
        "required": [name for name, shape in properties.items() if shape.presence == 1],
        "properties": {name: shape.schema for name, shape in properties.items()},
    }
    return Shape(
        schema,
        lambda random: {
            name: shape.generate(random)
            for name, shape in properties.items()
            if random.random() < shape.presence
        },
    )


def create_list(item: Shape, min_length: int = 0, max_length: int = 4) -> Shape:
    return Shape(
        {"type": "array", "items": item.schema},
        lambda random: [
            item.generate(random) for _ in range(random.randint(min_length, max_length))
        ],
    )


def create_tuple(*items: Shape) -> Shape:
    schema = {"type": "array", "prefixItems": [item.schema for item in items]}
    return Shape(
        schema | {"minItems": len(items), "maxItems": len(items)},
        lambda random: [item.generate(random) for item in items],
    )


def create_map(key: Shape, value: Shape, max_size: int = 4) -> Shape:
    return Shape(
        {"type": "object", "additionalProperties": value.schema},
        lambda random: {
            key.generate(random): value.generate(random) for _ in range(random.randint(0, max_size))
        },
    )


def create_union(tag_name: str, branches: dict[Any, dict[str, Shape]], **common: Shape) -> Shape:
    """Return a tagged union in which the frequency of a branch is inverse to its rank."""
    records = [
        create_record(**{tag_name: Shape({"const": tag}, lambda _, tag=tag: tag)}, **common, **own)
        for tag, own in branches.items()
    ]
    weights = [1 / (index + 1) for index in range(len(records))]
    return Shape(
        {"oneOf": [record.schema for record in records]},
        lambda random: random.choices(records, weights)[0].generate(random),
    )


def _generate_word(random: Random) -> str:
    return "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(4, 9)))


def _generate_time(random: Random) -> datetime:
    return datetime.fromtimestamp(random.randrange(1_700_000_000, 1_800_000_000), UTC)


WORD = create_string(_generate_word)
TEXT = create_string(lambda random: f"{_generate_word(random)} {_generate_word(random)}")
SKU = create_string(lambda random: f"SKU-{random.randrange(10_000)}")
UUID = create_string(lambda random: str(uuid.UUID(int=random.getrandbits(128))), "uuid")
DATE_TIME = create_string(lambda random: _generate_time(random).isoformat(), "date-time")
DATE = create_string(lambda random: _generate_time(random).date().isoformat(), "date")
EMAIL = create_string(lambda random: f"{_generate_word(random)}@example.com", "email")
URI = create_string(lambda random: f"https://example.com/{_generate_word(random)}", "uri")
IPV4 = create_string(lambda random: f"192.0.2.{random.randrange(256)}", "ipv4")
INTEGER = Shape({"type": "integer"}, lambda random: random.randrange(100_000))
BOOLEAN = Shape({"type": "boolean"}, lambda random: random.random() < 0.5)
# JavaScript serializes a whole number without a fraction.
NUMBER = Shape(
    {"type": "number"},
    lambda random: (
        random.randrange(500) + (random.random() < 0.8 and random.randrange(1, 99) / 100)
    ),
)
