"""Seeded mutations of valid messages, and an oracle for data that has no true schema."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

type Path = tuple[str | int, ...]

_OTHER_TYPE_VALUES = ("text", 7, True, [], {})
OPERATORS: dict[str, tuple[type | tuple[type, ...], Callable[[Any, Random], Any]]] = {
    "remove a property": (dict, lambda value, random: _remove_member(value, random)),
    "set null": (object, lambda *_: None),
    "change the type": (object, lambda _, random: random.choice(_OTHER_TYPE_VALUES)),
    "add a fraction": (int, lambda value, _: value + 0.5),
    "corrupt a string": (str, lambda value, _: f"not {value}"),
    "reverse an array": (list, lambda value, _: value[::-1]),
    "shorten an array": (list, lambda value, _: value[:-1]),
}


def _remove_member(members: dict, random: Random) -> dict:
    removed_key = random.choice([*members] or [None])
    return {key: value for key, value in members.items() if key != removed_key}


def iter_values(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield `value` and each of its descendants, with their paths."""
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_values(child, (*path, key))


def _replace_value(document: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    result = copy.copy(document)
    result[path[0]] = _replace_value(document[path[0]], path[1:], value)
    return result


def create_mutations(
    messages: list, is_valid: Callable[[Any], bool], count: int, random: Random
) -> list:
    """Return `count` messages with one random change each, which `is_valid` rejects."""
    mutations = []
    while len(mutations) < count:
        message = random.choice(messages)
        value_type, mutate = random.choice([*OPERATORS.values()])
        if targets := [item for item in iter_values(message) if isinstance(item[1], value_type)]:
            path, value = random.choice(targets)
            mutated = _replace_value(message, path, mutate(value, random))
            if not is_valid(mutated):
                mutations.append(mutated)
    return mutations


def create_oracle(messages: list) -> Callable[[Any], bool]:
    """Return a check for the types and the always-present keys at each path in all `messages`."""
    types: defaultdict[Path, set[type]] = defaultdict(set)
    required: dict[Path, set[str]] = {}

    def iter_locations(message: Any) -> Iterator[tuple[Path, Any]]:
        for path, value in iter_values(message):
            yield tuple(0 if isinstance(key, int) else key for key in path), value

    for message in messages:
        for path, value in iter_locations(message):
            types[path] |= {int, float} if type(value) is float else {type(value)}
            if isinstance(value, dict):
                required[path] = required.get(path, set(value)) & value.keys()
    return lambda message: all(
        type(value) in types[path] and (type(value) is not dict or required[path] <= value.keys())
        for path, value in iter_locations(message)
    )
