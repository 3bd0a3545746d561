"""Finds the property whose value determines the other properties of an object."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from proxy.schemas.json_schema.inference.values import (
    encode_tag,
    get_kind,
    is_sensitive_name,
    split_words,
)

MAX_TAGS = 100
MIN_BRANCH_SIZE = 3
"""A rarer value may be data or a typing error, so it gets no branch."""
_MAX_CANDIDATES = 16
_MAX_FEATURE_DEPTH = 3
_MIN_TAGGED_SHARE = 0.9
_MIN_DISTINCT_SHARE = 0.8
_NOISE_SHARE = 0.02
_TAG_LOG_PROBABILITY = math.log(1e-6)
_DEPENDENCE_LOG_PROBABILITY = math.log(1e-4)
_TAG_WORDS = frozenset(
    {"type", "typename", "kind", "event", "action", "op", "operation", "command", "method"}
    | {"tag", "variant", "discriminator", "class", "object", "version"}
)

type _Feature = tuple[str, ...]
"""The keys that lead to a value, followed by its kind, or by `""` for a value of any kind."""
type _Objects = list[dict[str, Any]]


class TaggedUnion(NamedTuple):
    """A partition of objects by the JSON text of their tag."""

    tag_name: str
    branches: dict[bytes, _Objects]
    dependent_names: set[str]
    """The properties whose presence or shape differs between branches."""


def find_union(objects: _Objects, names: list[str]) -> TaggedUnion | None:
    """Return the union that explains most of the variation among the properties `names`."""
    candidates = [(name, groups) for name in names if (groups := _group_by_tag(objects, name))]
    if not candidates:
        return None
    candidates.sort(key=lambda candidate: (not _is_tag_name(candidate[0]), len(candidate[1])))
    feature_ids: dict[_Feature, int] = {}
    feature_lists = [
        [
            feature_ids.setdefault(feature, len(feature_ids))
            for name in names
            if name in members
            for feature in _iter_features(members[name], (name,))
        ]
        for members in objects
    ]
    features = list(feature_ids)
    best_union, best_score = None, (False, 0.0)
    for name, groups in candidates[:_MAX_CANDIDATES]:
        branch_counts = [
            (len(indexes), Counter(item for index in indexes for item in feature_lists[index]))
            for indexes in groups.values()
        ]
        evidence, dependent_names = _measure_dependence(name, branch_counts, features)
        score = _is_tag_name(name), evidence - len(groups)
        if evidence and (best_union is None or score > best_score):
            branches = {tag: [objects[index] for index in groups[tag]] for tag in sorted(groups)}
            best_union, best_score = TaggedUnion(name, branches, dependent_names), score
    return best_union


def _is_tag_name(name: str) -> bool:
    words = split_words(name)
    return not _TAG_WORDS.isdisjoint(words[:-1] if words[-1:] == ("name",) else words[-1:])


def _group_by_tag(objects: _Objects, name: str) -> dict[bytes, list[int]] | None:
    """Return the indexes of the objects for each frequent value, if `name` can be a tag."""
    words = split_words(name)
    is_identity = words[-1:] in (("id",), ("name",), ("login",)) and not _is_tag_name(name)
    if is_identity or is_sensitive_name(name):
        return None
    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, members in enumerate(objects):
        if tag := encode_tag(members.get(name)):
            groups[tag].append(index)
            if len(groups) > MAX_TAGS:
                return None
    is_code = _is_tag_name(name) or words[-1:] in (("code",), ("status",))
    if not is_code and any(tag.isdigit() for tag in groups):
        return None  # Other integers are quantities.
    frequent = {tag: indexes for tag, indexes in groups.items() if len(indexes) >= MIN_BRANCH_SIZE}
    is_covered = sum(map(len, frequent.values())) >= _MIN_TAGGED_SHARE * len(objects)
    return frequent if is_covered and len(frequent) > 1 else None


def _iter_features(value: Any, path: tuple[str, ...]) -> Iterator[_Feature]:
    yield *path, ""
    yield *path, get_kind(value)
    if len(path) < _MAX_FEATURE_DEPTH:
        if isinstance(value, dict):
            for key, member in value.items():
                yield from _iter_features(member, (*path, key))
        elif isinstance(value, list) and value:
            # Whether an array is empty is not a difference in shape.
            item_features = _iter_features(value[0], (*path, "*"))
            yield from (feature for feature in item_features if feature != (*path, "*", ""))


def _measure_dependence(
    tag_name: str, branch_counts: list[tuple[int, Counter[int]]], features: list[_Feature]
) -> tuple[float, set[str]]:
    """Return the evidence for the tag, or 0 if it is none, and the properties that depend on it.

    The evidence is the negative log probability that features are by chance in all objects of some
    branches and in no object of others.
    """
    total_size = sum(size for size, _ in branch_counts)
    total_counts: Counter[int] = Counter()
    for _, counts in branch_counts:
        total_counts.update(counts)
    evidence, dependent_names = 0.0, set()
    partitions: list[tuple[set[int], set[int]]] = []
    for feature_id, total_count in total_counts.items():
        feature = features[feature_id]
        if not MIN_BRANCH_SIZE <= total_count < total_size or feature[0] == tag_name:
            continue
        share = total_count / total_size
        present, absent, log_probability = set(), set(), 0.0
        for index, (size, counts) in enumerate(branch_counts):
            if counts[feature_id] >= size * (1 - _NOISE_SHARE) and share < 1 - _NOISE_SHARE:
                present.add(index)
                log_probability += size * math.log(share)
            elif counts[feature_id] <= size * _NOISE_SHARE * share:
                absent.add(index)
                log_probability += size * math.log(1 - share)
            elif counts[feature_id] == size:
                present.add(index)
        if log_probability < _DEPENDENCE_LOG_PROBABILITY:
            dependent_names.add(feature[0])
        if present and absent and log_probability < _TAG_LOG_PROBABILITY:
            evidence -= log_probability
            if feature[-1] not in ("", "null"):
                partitions.append((present, absent))
    is_tag = _is_tag_name(tag_name) or _are_branches_distinct(partitions, len(branch_counts))
    return evidence if is_tag else 0.0, dependent_names


def _are_branches_distinct(partitions: list[tuple[set[int], set[int]]], branch_count: int) -> bool:
    """Return whether most branches differ pairwise, and two each have what the other lacks.

    A tag's values go into the schema, so a property without a conventional name must do more than
    correlate with some optional properties, as a country or a status does.
    """
    pairs = {(one, other) for present, absent in partitions for one in present for other in absent}
    distinct_count = len({frozenset(pair) for pair in pairs})
    return distinct_count >= _MIN_DISTINCT_SHARE * math.comb(branch_count, 2) and any(
        (other, one) in pairs for one, other in pairs
    )
