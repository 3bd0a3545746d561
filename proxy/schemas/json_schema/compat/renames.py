"""Finds optional properties that appear to be renamed.

In an open object such a change is compatible, but consumers no longer receive the value.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches

from jsonschema_rs import ReferencingError

from proxy.common.json_pointer import join_pointer
from proxy.schemas.base import CompatibilityFinding, SchemaError
from proxy.schemas.json_schema.compat.constraints import (
    ComparisonTimeoutError,
    Constraint,
    ConstraintStore,
    collect_in_place,
)
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair

type _Members = dict[str, list[Constraint]]
"""The constraints on each member of a value, by name or index. `*` is any other member."""


def find_renames(pair: SchemaPair, time_limit: float) -> list[CompatibilityFinding]:
    """Return a warning for each probable rename that is found within `time_limit` CPU seconds."""
    warnings = []
    # The comparison reports each of these errors as an undecided finding.
    with suppress(
        ComparisonTimeoutError,
        OverflowError,
        RecursionError,
        ReferencingError,
        SchemaError,
        ValueError,
    ):
        for warning in _iter_renames(pair, ConstraintStore(time_limit)):
            warnings.append(warning)
    return warnings


def _iter_renames(pair: SchemaPair, store: ConstraintStore) -> Iterator[CompatibilityFinding]:
    old_root, new_root, class_ids = pair.parse_schemas(store.check_deadline)

    def get_value_ids(members: list[Constraint]) -> frozenset[int]:
        return frozenset(class_ids[member.operands[-1]] for member in members)

    pending, visited = [("", [old_root], [new_root])], set()
    for pointer, old_scope, new_scope in pending:  # Grows during the loop.
        store.check_deadline()
        old_nodes, new_nodes = collect_in_place(old_scope), collect_in_place(new_scope)
        old_members, new_members = _group_members(old_nodes), _group_members(new_nodes)
        removed, added = (
            {name: get_value_ids(members[name]) for name in _list_optional(nodes, other_members)}
            for nodes, members, other_members in (
                (old_nodes, old_members, new_members),
                (new_nodes, new_members, old_members),
            )
        )
        for old_name, new_name in _pair_names(removed, added, store):
            source = next(node.source for node in new_members[new_name] if node.source)
            names = (json.dumps(name, ensure_ascii=False) for name in (old_name, new_name))
            yield CompatibilityFinding(
                "warning",
                "forward",
                "the optional property {} appears to be renamed to {}; a consumer that reads one"
                " name ignores the other".format(*names),
                pointer + join_pointer([new_name]),
                source.schema_pointer + join_pointer([new_name]),
            )
        for key, members in old_members.items():
            scopes = [
                [node.operands[-1] for node in nodes]
                for nodes in (members, new_members.get(key, []))
            ]
            if all(scopes) and (scope_key := tuple(map(frozenset, scopes))) not in visited:
                visited.add(scope_key)
                pending.append((pointer + join_pointer([key]), scopes[0], scopes[1]))


def _group_members(nodes: list[Constraint]) -> _Members:
    members = defaultdict(list)
    for node in nodes:
        if node.operator in ("property", "item"):
            members[str(node.argument)].append(node)
        elif node.operator in ("properties", "items"):
            members["*"].append(node)
    return dict(members)


def _list_optional(nodes: list[Constraint], other_members: _Members) -> list[str]:
    """Return the optional properties in `nodes` that `other_members` lacks."""
    required_names = {node.argument for node in nodes if node.operator == "required"}
    names = (node.argument for node in nodes if node.operator == "property")
    return [name for name in names if name not in required_names and name not in other_members]


def _pair_names(
    removed: dict[str, frozenset[int]],
    added: dict[str, frozenset[int]],
    store: ConstraintStore,
) -> Iterator[tuple[str, str]]:
    """Pair similar names, and then names whose schema no other removed or added name has."""
    unpaired = []
    added_by_key = {_normalize_name(name): name for name in added}
    for old_name in removed:
        store.check_deadline()
        if matches := get_close_matches(_normalize_name(old_name), added_by_key, 1, 0.75):
            yield old_name, added_by_key.pop(matches[0])
        else:
            unpaired.append(old_name)
    for old_name in unpaired:
        store.check_deadline()
        old_names = [name for name in unpaired if removed[name] == removed[old_name]]
        new_names = [name for name in added_by_key.values() if added[name] == removed[old_name]]
        if len(old_names) == len(new_names) == 1:
            yield old_name, new_names[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()
