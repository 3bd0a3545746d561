"""Decides whether a reader's protovalidate rules accept every value that a writer's rules do."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

type Rules = dict[str, Any]
"""The value of each rule, by a path such as `repeated.items.string.min_len`."""

_INTEGER_GROUPS = frozenset(
    f"{kind}{bits}" for kind in ("int", "uint", "sint", "fixed", "sfixed") for bits in (32, 64)
)
_NUMBER_BOUNDS = ("gt", "gte", "lt", "lte")
_IGNORE_IF_ZERO, _IGNORE_ALWAYS = 1, 3
_NON_CONSTRAINTS = ("example", "ignore")


class RuleChange(NamedTuple):
    """A rule of the reader that the writer's rules do not imply."""

    severity: Literal["breaking", "undecided"]
    path: str


class _Bound(NamedTuple):
    """A lower bound, or a negated upper bound, so that a greater one is always stricter."""

    value: float
    is_exclusive: bool


def compare_rules(writer: Rules, reader: Rules) -> Iterator[RuleChange]:
    """Yield each rule of `reader` that can reject a value which `writer` accepts."""
    writer, reader = _remove_inactive_rules(writer), _remove_inactive_rules(reader)
    for path, value in reader.items():
        group, _, name = path.rpartition(".")
        if name in _NON_CONSTRAINTS:
            continue
        if name == "required":
            # `compare_schemas` validates an empty message, which decides a top-level `required`.
            if group and path not in writer:
                yield RuleChange("undecided", path)
        elif _is_reversed_range(writer, group) or _is_reversed_range(reader, group):
            if _select_group(writer, group) != _select_group(reader, group):
                yield RuleChange("undecided", path)
        elif not _is_implied(writer, path, value):
            is_proven = _is_simple(path) and not _has_unrelated_rule(writer, path)
            yield RuleChange("breaking" if is_proven else "undecided", path)
    for path, value in writer.items():
        scope = path.removesuffix("ignore")
        is_ignore_removed = scope != path and value == _IGNORE_IF_ZERO and path not in reader
        if is_ignore_removed and scope and any(other.startswith(scope) for other in reader):
            yield RuleChange("undecided", path)


def _remove_inactive_rules(rules: Rules) -> Rules:
    ignored_scopes = tuple(
        path.removesuffix("ignore")
        for path, value in rules.items()
        if path.endswith("ignore") and value == _IGNORE_ALWAYS
    )
    active = {
        path: value
        for path, value in rules.items()
        if not path.startswith(ignored_scopes)
        and not path.endswith(".example")
        and (value is not False or path.endswith((".const", ".strict")))
    }
    # An exact length is a pair of bounds.
    for path in list(active):
        group, _, name = path.rpartition(".")
        if unit := {"len": "len", "len_bytes": "bytes"}.get(name):
            active[f"{group}.min_{unit}"] = active[f"{group}.max_{unit}"] = active.pop(path)
    return active


def _select_group(rules: Rules, group: str) -> Rules:
    return {path: value for path, value in rules.items() if path.rpartition(".")[0] == group}


def _get_bound_kind(name: str) -> str | None:
    """Return `gt`, `lt` or a name such as `min_len`, or None if the rule is not a bound."""
    if name in _NUMBER_BOUNDS:
        return name[:2]
    return name if name.startswith(("min_", "max_")) else None


def _create_bound(path: str, value: Any) -> _Bound:
    group, _, name = path.rpartition(".")
    number = value.seconds * 10**9 + value.nanos if hasattr(value, "nanos") else value
    if name.startswith(("lt", "max_")):
        number = -number
    is_exclusive = name in ("gt", "lt")
    if is_exclusive and group.rpartition(".")[2] in _INTEGER_GROUPS:
        return _Bound(number + 1, False)
    return _Bound(number, is_exclusive)


def _find_bound(rules: Rules, group: str, kind: str) -> _Bound | None:
    for path, value in _select_group(rules, group).items():
        if _get_bound_kind(path.rpartition(".")[2]) == kind:
            return _create_bound(path, value)
    return None


def _is_reversed_range(rules: Rules, group: str) -> bool:
    """Return whether the lower bound exceeds the upper one, which means outside the range."""
    lower, upper = _find_bound(rules, group, "gt"), _find_bound(rules, group, "lt")
    return bool(lower and upper and lower.value > -upper.value)


def _is_implied(writer: Rules, path: str, value: Any) -> bool:
    group, _, name = path.rpartition(".")
    other = writer.get(path)
    if path in writer and other == value:
        return True
    allowed = [writer[key]] if (key := f"{group}.const") in writer else writer.get(f"{group}.in")
    if kind := _get_bound_kind(name):
        bound = _create_bound(path, value)
        if allowed and name in _NUMBER_BOUNDS:
            return all(_create_bound(f"{group}.{kind}e", each) >= bound for each in allowed)
        is_unsigned = group.rpartition(".")[2].startswith(("uint", "fixed"))
        starts_at_zero = kind.startswith("min_") or (kind == "gt" and is_unsigned)
        default_bound = _Bound(0 if starts_at_zero else -math.inf, False)
        return (_find_bound(writer, group, kind) or default_bound) >= bound
    match name:
        case "in" | "const" if allowed:
            return all(each in (value if name == "in" else [value]) for each in allowed)
        case "not_in" if allowed:
            return not any(each in value for each in allowed)
        case "not_in" if other:
            return all(each in other for each in value)
        case "cel" | "cel_expression" if other:
            return set(map(_get_expression, value)) <= set(map(_get_expression, other))
        case "prefix" if other:
            return bool(other.startswith(value))
        case "suffix" if other:
            return bool(other.endswith(value))
        case "contains" if other:
            return value in other
    return False


def _get_expression(rule: Any) -> str:
    return str(getattr(rule, "expression", rule))


def _is_simple(path: str) -> bool:
    """Return whether the rule at `path` certainly rejects some values of its type."""
    name = path.rpartition(".")[2]
    return name not in ("cel", "cel_expression", "pattern", "strict", "oneof") and "[" not in path


def _has_unrelated_rule(writer: Rules, path: str) -> bool:
    """Return whether a rule of `writer` could imply the rule at `path` in an unmodelled way."""
    group, _, name = path.rpartition(".")
    for other_path in writer:
        other_group, _, other_name = other_path.rpartition(".")
        if not _is_simple(other_path):
            return True
        is_comparable = other_name == name or (
            _get_bound_kind(name) and _get_bound_kind(other_name)
        )
        if other_group == group and not (is_comparable or other_name in ("required", "ignore")):
            return True
    return False
