"""Decides which objects are maps, records or tagged unions, and which arrays are tuples."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from proxy.schemas.json_schema.inference.statistics import (
    MAX_TUPLE_LENGTH,
    MapStatistics,
    RecordStatistics,
    TupleStatistics,
    UnionStatistics,
    ValueStatistics,
)
from proxy.schemas.json_schema.inference.unions import find_union
from proxy.schemas.json_schema.inference.values import get_kind, is_data_text, split_columns

MAX_NODES = 20_000
MAX_DEPTH = 20
"""A level adds at most four levels to the schema, and the gate loads 100."""
_DOMINANT_SHARE = 0.95
_MIN_EVIDENCE_COUNT = 10
_MIN_MAP_KEYS = 8
_MIN_RARE_KEYS = 20
_MIN_CODE_KEYS = 3
_MIN_NUMBERED_KEYS = 5
_DIGITS = re.compile("[0-9]+")
_CODE = re.compile("[A-Z]{2,4}|[a-z]{2}(?:[-_][A-Za-z]{2,4})?")
"""A currency, country, ticker or locale code."""

type _Columns = dict[str, list[Any]]
"""The values of each key in a list of objects."""


class StructurePlanner:
    """Builds one tree of empty statistics. Past MAX_NODES or MAX_DEPTH, nodes get no children."""

    def __init__(self) -> None:
        self._remaining_nodes = MAX_NODES

    def plan_value(self, values: list[Any], depth: int = 0) -> ValueStatistics:
        """Return the node for a location that has `values`."""
        node = ValueStatistics()
        if depth < MAX_DEPTH and self._remaining_nodes > 0:
            if objects := [value for value in values if type(value) is dict]:
                node.objects = self._plan_objects(objects, depth + 1)
            if arrays := [value for value in values if type(value) is list]:
                node.arrays = self._plan_arrays(arrays, depth + 1)
        return node

    def _plan_arrays(
        self, arrays: list[list[Any]], depth: int
    ) -> ValueStatistics | TupleStatistics:
        columns = _split_tuples(arrays)
        self._remaining_nodes -= len(columns) or 1
        if columns:
            return TupleStatistics([self.plan_value(column, depth) for column in columns])
        return self.plan_value([item for array in arrays for item in array], depth)

    def _plan_objects(
        self, objects: list[dict[str, Any]], depth: int
    ) -> RecordStatistics | MapStatistics:
        columns = split_columns(objects)
        names = _find_property_names(columns, len(objects))
        if columns and not names:
            self._remaining_nodes -= 2
            values = [value for column in columns.values() for value in column]
            return MapStatistics(self.plan_value(values, depth))
        return self._plan_record(objects, names, depth)

    def _plan_record(
        self, objects: list[dict[str, Any]], names: list[str], depth: int
    ) -> RecordStatistics:
        columns = split_columns(objects)
        names = [name for name in names if name in columns][: max(self._remaining_nodes, 0)]
        self._remaining_nodes -= len(names)
        union = find_union(objects, names) if depth < MAX_DEPTH else None
        record = RecordStatistics()
        for name in names:
            if not (union and name in union.dependent_names):
                record.properties[name] = self.plan_value(columns[name], depth)
        if union:
            dependent_names = [name for name in names if name in union.dependent_names]
            branches = {
                tag: self._plan_record(members, dependent_names, depth + 1)
                for tag, members in union.branches.items()
            }
            record.union = UnionStatistics(union.tag_name, branches)
        return record


def _find_dominant_kind(values: Iterable[Any]) -> str | None:
    """Return the kind of nearly all values other than null, or None if they are mixed."""
    counts = Counter(get_kind(value) for value in values if value is not None)
    kind, count = counts.most_common(1)[0] if counts else ("null", 0)
    return kind if count >= _DOMINANT_SHARE * counts.total() else None


def _find_property_names(columns: _Columns, object_count: int) -> list[str]:
    """Return the keys that are names and not data. The result is empty for a map."""
    shares = {key: len(column) / object_count for key, column in columns.items()}
    stable_keys = {
        key for key in columns if shares[key] >= 0.9 and object_count >= _MIN_EVIDENCE_COUNT
    }
    family_sizes = Counter(_DIGITS.sub("0", key) for key in columns)

    def is_numbered(key: str) -> bool:
        digit_count = sum(map(str.isdigit, key))
        return digit_count >= 3 or family_sizes[_DIGITS.sub("0", key)] >= _MIN_NUMBERED_KEYS

    names = [
        key
        for key in columns
        if not is_data_text(key) and (key in stable_keys or not is_numbered(key))
    ]
    rare_count = sum(len(columns[name]) <= 2 and shares[name] < 0.1 for name in names)
    if rare_count >= _MIN_RARE_KEYS and rare_count >= len(names) / 4:
        names = [name for name in names if shares[name] >= 0.1]
    if len(names) < len(columns) / 5 and all(shares[name] < 0.5 for name in names):
        return []
    has_code_keys = (
        len(columns) >= _MIN_CODE_KEYS
        and all(map(_CODE.fullmatch, columns))
        and (len(columns) >= _MIN_MAP_KEYS or len(stable_keys) <= 1)
    )
    has_sparse_keys = len(columns) >= _MIN_MAP_KEYS and max(shares.values()) <= 0.6
    if (has_code_keys or has_sparse_keys) and _are_columns_alike(columns):
        return []
    return names


def _are_columns_alike(columns: _Columns) -> bool:
    """Return whether all keys have values of one kind, and objects that share a property."""
    values = [value for column in columns.values() for value in column if value is not None]
    kind = _find_dominant_kind(values)
    if kind != "object":
        return kind is not None
    key_counts = Counter(key for value in values if type(value) is dict for key in value)
    return max(key_counts.values(), default=0) >= len(values) / 2


def _split_tuples(arrays: list[list[Any]]) -> list[list[Any]]:
    """Return the values at each index if `arrays` are tuples, and otherwise an empty list."""
    lengths = sorted(map(len, arrays))
    outlier_count = len(arrays) // 50
    min_length, max_length = lengths[outlier_count], lengths[-1 - outlier_count]
    if not 2 <= max_length <= MAX_TUPLE_LENGTH:
        return []
    columns = [
        [array[index] for array in arrays if index < len(array)] for index in range(max_length)
    ]
    min_count = min(len(arrays), _MIN_EVIDENCE_COUNT)
    kinds = {_find_dominant_kind(column) for column in columns if len(column) >= min_count}
    distinct_kinds = kinds - {None, "null"}
    if min_length != max_length:
        return columns if len(distinct_kinds) > 1 and None not in kinds else []
    # A list of objects or strings can have a constant length by coincidence, unlike coordinates.
    is_vector = kinds == {"number"} and len(arrays) >= _MIN_EVIDENCE_COUNT
    return columns if is_vector or len(distinct_kinds) > 1 else []
