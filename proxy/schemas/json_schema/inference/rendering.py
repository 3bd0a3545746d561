"""Converts statistics to a schema, with only the constraints that their counts support."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.inference.statistics import (
    MAX_TUPLE_LENGTH,
    MapStatistics,
    RecordStatistics,
    TupleStatistics,
    UnionStatistics,
    ValueStatistics,
)
from proxy.schemas.json_schema.inference.values import (
    FORMAT_KEYWORDS,
    JSON_TYPES,
    PERSONAL_FORMATS,
    is_sensitive_name,
)
from proxy.schemas.json_schema.keywords import SENSITIVE_KEYWORD

MIN_CONSTRAINT_SAMPLES = 10
"""With fewer samples, a schema has only property names and types."""
MAX_OUTLIER_SHARE = 0.02
_TYPE_SUPPORT = 10
_CONSTRAINT_SUPPORT = 30
_MIN_TAG_SUPPORT = 5
_TYPE_DESCRIPTIONS = frozendict(
    {"object": "an object", "array": "an array", "integer": "an integer", "null": "null"}
)

type _Schema = dict[str, Any]


class Location(NamedTuple):
    """A location in a payload. `*` is any array index or map key."""

    tokens: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    """The tags of the enclosing union branches."""

    def get_child(self, token: str) -> Location:
        """Return the location of a property or an item."""
        return self._replace(tokens=(*self.tokens, token))

    def __str__(self) -> str:
        return join_pointer(self.tokens) or "the payload"


class Deviation(NamedTuple):
    """A rare exception to a constraint that all other values satisfy."""

    location: Location
    description: str
    value_count: int
    total_count: int

    def __str__(self) -> str:
        text = f"{self.location} {self.description} in {self.value_count:,} of {self.total_count:,}"
        conditions = " and ".join(self.location.conditions)
        return f"{text} where {conditions}" if conditions else text


class SchemaRenderer:
    """Renders one tree, and collects its deviations and sensitive locations."""

    def __init__(self, sample_count: int, drop_outliers: bool) -> None:
        self.deviations: list[Deviation] = []
        self.sensitive_pointers: dict[str, None] = {}
        self._drop_outliers = drop_outliers
        # A location that is in every sample needs less support than one that is rare.
        self._type_support = min(_TYPE_SUPPORT, sample_count)
        self._support = max(MIN_CONSTRAINT_SAMPLES, min(_CONSTRAINT_SUPPORT, sample_count))

    def render_value(self, node: ValueStatistics, location: Location = Location()) -> _Schema:  # noqa: B008
        """Return the schema of the values that `node` counted."""
        schema: _Schema = {}
        types = self._select_types(node, location)
        # Null alone does not show which type the location has when it is set.
        if node.count >= self._type_support and types != ["null"]:
            schema["type"] = types[0] if len(types) == 1 else types
        if "string" in types:
            schema |= self._render_format(node.format_counts, location)
        if self._is_sensitive(node, location):
            schema[SENSITIVE_KEYWORD] = True
            self.sensitive_pointers[str(location)] = None
        if "object" in types:
            if isinstance(node.objects, MapStatistics):
                schema |= self._render_map(node.objects, location)
            elif node.objects:
                # A value that is no object, such as null, satisfies every branch of a union.
                union_keyword = "oneOf" if schema.get("type") == "object" else "anyOf"
                schema |= self._render_record(node.objects, location, union_keyword)
        if "array" in types:
            if isinstance(node.arrays, TupleStatistics):
                schema |= self._render_tuple(node.arrays, location)
            elif node.arrays and (items := self.render_value(node.arrays, location.get_child("*"))):
                schema["items"] = items
        return schema

    def _must_accept(self, location: Location, description: str, count: int, total: int) -> bool:
        """Return whether the schema must accept `count` of `total` values. Record a rare case."""
        if 0 < count <= MAX_OUTLIER_SHARE * total:
            self.deviations.append(Deviation(location, description, count, total))
            return not self._drop_outliers
        return count > 0

    def _select_types(self, node: ValueStatistics, location: Location) -> list[str]:
        counts = node.type_counts.copy()
        if counts["number"] > MAX_OUTLIER_SHARE * node.count or node.count < self._support:
            counts["number"] += counts.pop("integer", 0)
        is_mostly_null = counts["null"] >= (1 - MAX_OUTLIER_SHARE) * node.count
        types = []
        for name in JSON_TYPES.values():
            description = f"is {_TYPE_DESCRIPTIONS.get(name, f'a {name}')}"
            if name == "number" and counts["integer"]:
                description = "is not an integer"
            if (is_mostly_null and counts[name]) or self._must_accept(
                location, description, counts[name], node.count
            ):
                types.append(name)
        return [name for name in types if name != "integer" or "number" not in types]

    def _render_format(self, counts: Counter[str], location: Location) -> _Schema:
        total = counts.total()
        if total < self._support:
            return {}
        name, count = counts.most_common(1)[0]
        if not name or self._must_accept(location, f"is not a valid {name}", total - count, total):
            is_timestamp = counts["timestamp"] + counts["date-time"] == total
            return FORMAT_KEYWORDS["timestamp"] if is_timestamp else {}
        return FORMAT_KEYWORDS[name]

    def _is_sensitive(self, node: ValueStatistics, location: Location) -> bool:
        if not PERSONAL_FORMATS.isdisjoint(node.format_counts):
            return True
        *_, parent_name, name = "", "", *(token for token in location.tokens if token != "*")
        is_property = location.tokens[-1:] != ("*",)
        return (
            is_property and not node.type_counts["boolean"] and is_sensitive_name(name, parent_name)
        )

    def _render_map(self, node: MapStatistics, location: Location) -> _Schema:
        schema: _Schema = {}
        location = location.get_child("*")
        keys = self.render_value(node.keys, location)
        keys.pop("type", None)
        if keys:
            schema["propertyNames"] = keys
        if values := self.render_value(node.values, location):
            schema["additionalProperties"] = values
        return schema

    def _render_record(
        self, node: RecordStatistics, location: Location, union_keyword: str
    ) -> _Schema:
        properties, required = {}, []
        for name, values in node.properties.items():
            child = location.get_child(name)
            properties[name] = self.render_value(values, child)
            if node.count >= self._support and not self._must_accept(
                child, "is missing", node.count - values.count, node.count
            ):
                required.append(name)
        schema: _Schema = {"required": required, "properties": properties}
        if node.union:
            tag_count = node.properties[node.union.tag_name].count
            branches = self._render_branches(node.union, tag_count, location, union_keyword)
            schema[union_keyword] = branches
            if node.union.tag_name not in required:
                for branch in branches[: len(node.union.branches)]:
                    branch["required"] = [node.union.tag_name, *branch.get("required", ())]
                if len(branches) == len(node.union.branches):
                    branches.append({"not": {"required": [node.union.tag_name]}})
        return {keyword: value for keyword, value in schema.items() if value}

    def _render_branches(
        self, union: UnionStatistics, tag_count: int, location: Location, union_keyword: str
    ) -> list[_Schema]:
        """Return a schema for each tag, and one for other tags unless all tags are known."""
        branches, tags = [], [msgspec.json.decode(tag) for tag in union.branches]
        tag_location = location.get_child(union.tag_name)
        for tag, (tag_text, record) in zip(tags, union.branches.items(), strict=True):
            conditions = (*location.conditions, f"{tag_location} is {tag_text.decode()}")
            branch = self._render_record(
                record, location._replace(conditions=conditions), union_keyword
            )
            properties = {union.tag_name: {"const": tag}, **branch.pop("properties", {})}
            branches.append({"properties": properties, **branch})
        sizes = [record.count for record in union.branches.values()]
        # Tags that are rare in the samples indicate tags that are absent from them.
        if (
            self._must_accept(tag_location, "has a rare tag", tag_count - sum(sizes), tag_count)
            or tag_count < self._support
            or min(sizes) < _MIN_TAG_SUPPORT
        ):
            branches.append({"properties": {union.tag_name: {"not": {"enum": tags}}}})
        return branches

    def _render_tuple(self, node: TupleStatistics, location: Location) -> _Schema:
        schema: _Schema = {
            "prefixItems": [
                self.render_value(item, location.get_child(str(index)))
                for index, item in enumerate(node.items)
            ]
        }
        if (total := node.length_counts.total()) >= self._support:
            lengths = [
                length
                for length, count in sorted(node.length_counts.items())
                if self._must_accept(location, _describe_length(length), count, total)
            ]
            schema["minItems"] = lengths[0]
            if lengths[-1] <= MAX_TUPLE_LENGTH:
                schema["maxItems"] = lengths[-1]
        return schema


def _describe_length(length: int) -> str:
    if length > MAX_TUPLE_LENGTH:
        return f"has more than {MAX_TUPLE_LENGTH} items"
    return f"has length {length}"
