"""Counts the values at each location of a payload. The only values that it stores are tags.

`structure` creates every node, so the statistics do not grow. Values are counted in batches, one
location at a time, which needs far fewer calls.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from proxy.schemas.json_schema.inference.values import (
    JSON_TYPES,
    detect_format,
    encode_tag,
    split_columns,
)

MAX_TUPLE_LENGTH = 16


@dataclass(slots=True)
class ValueStatistics:
    """The values at one location."""

    count: int = 0
    type_counts: Counter[str] = field(default_factory=Counter)
    format_counts: Counter[str] = field(default_factory=Counter)
    """Counts every string, under `""` if it has no format."""
    objects: RecordStatistics | MapStatistics | None = None
    arrays: ValueStatistics | TupleStatistics | None = None
    """For arrays that are not tuples, the statistics of all their items."""

    def add_values(self, values: list[Any]) -> None:
        """Count `values` and their descendants."""
        self.count += len(values)
        for value_type, count in Counter(map(type, values)).items():
            self.type_counts[JSON_TYPES[value_type]] += count
            group = values
            if count < len(values):
                group = [value for value in values if type(value) is value_type]
            if value_type is str:
                for text, text_count in Counter(group).items():
                    self.format_counts[detect_format(text)] += text_count
            elif value_type is dict and self.objects:
                self.objects.add_objects(group)
            elif value_type is list and isinstance(self.arrays, TupleStatistics):
                self.arrays.add_arrays(group)
            elif value_type is list and isinstance(self.arrays, ValueStatistics):
                self.arrays.add_values([*chain.from_iterable(group)])


@dataclass(slots=True)
class TupleStatistics:
    """Arrays in which each index has its own meaning."""

    items: list[ValueStatistics]
    length_counts: Counter[int] = field(default_factory=Counter)
    """All lengths above MAX_TUPLE_LENGTH count as MAX_TUPLE_LENGTH + 1."""

    def add_arrays(self, arrays: list[list[Any]]) -> None:
        """Count the lengths and the items of `arrays`."""
        self.length_counts.update(min(len(array), MAX_TUPLE_LENGTH + 1) for array in arrays)
        for index, statistics in enumerate(self.items):
            statistics.add_values([array[index] for array in arrays if index < len(array)])


@dataclass(slots=True)
class MapStatistics:
    """Objects whose keys are data."""

    values: ValueStatistics
    keys: ValueStatistics = field(default_factory=ValueStatistics)

    def add_objects(self, objects: list[dict[str, Any]]) -> None:
        """Count the keys and the values of `objects`."""
        self.keys.add_values([*chain.from_iterable(objects)])
        self.values.add_values([*chain.from_iterable(map(dict.values, objects))])


@dataclass(slots=True)
class RecordStatistics:
    """Objects with named properties."""

    properties: dict[str, ValueStatistics] = field(default_factory=dict)
    count: int = 0
    union: UnionStatistics | None = None
    """Has the properties that depend on a tag. `properties` has the others, and the tag."""

    def add_objects(self, objects: list[dict[str, Any]]) -> None:
        """Count the properties of `objects` that planning found."""
        self.count += len(objects)
        for name, column in split_columns(objects).items():
            if statistics := self.properties.get(name):
                statistics.add_values(column)
        if self.union:
            objects_by_tag = defaultdict(list)
            for members in objects:
                objects_by_tag[encode_tag(members.get(self.union.tag_name))].append(members)
            for tag, group in objects_by_tag.items():
                if tag in self.union.branches:
                    self.union.branches[tag].add_objects(group)


@dataclass(slots=True)
class UnionStatistics:
    """The branches of a tagged union, by the JSON text of their tag."""

    tag_name: str
    branches: dict[bytes, RecordStatistics]
