"""The two schemas of a comparison, with the work that its directions share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from proxy.schemas.json_schema.compat.constraint_parser import parse_constraints
from proxy.schemas.json_schema.compat.constraints import (
    Constraint,
    build_structural_key,
    collect_reachable,
    unwrap_single_operand,
)
from proxy.schemas.json_schema.references import SchemaBundle


class ParsedPair(NamedTuple):
    """The root constraints of both schemas. Callers must not mutate them."""

    old_root: Constraint
    new_root: Constraint
    class_ids: dict[Constraint, int]
    """Structurally equal constraints have the same id."""


class SchemaPair:
    """An old and a new schema, which are parsed at most once."""

    def __init__(self, old: SchemaBundle, new: SchemaBundle) -> None:
        self.old, self.new = old, new
        self._parsed: ParsedPair | None = None

    def parse_schemas(self, check_deadline: Callable[[], None]) -> ParsedPair:
        """Return the constraints. Raises what `parse_constraints` and `check_deadline` raise."""
        if self._parsed is None:
            roots = [parse_constraints(bundle, check_deadline) for bundle in (self.old, self.new)]
            self._parsed = ParsedPair(roots[0], roots[1], _assign_class_ids(roots, check_deadline))
        return self._parsed


def _assign_class_ids(
    roots: list[Constraint], check_deadline: Callable[[], None]
) -> dict[Constraint, int]:
    """Partition the constraints that `roots` reach by refinement.

    All constraints start in one class, and a class is split only where its members differ. This
    also merges equivalent recursive schemas.
    """
    nodes = collect_reachable(roots, lambda node: node.operands)
    unwrapped = {node: unwrap_single_operand(node) for node in nodes}
    operands_by_node = {
        node: [unwrapped[operand] for operand in node.operands]
        for node in nodes
        if unwrapped[node] is node
    }
    class_ids, class_count = dict.fromkeys(operands_by_node, 0), 0
    while True:
        check_deadline()
        ids_by_key: dict[Any, int] = {}
        get_id = class_ids.__getitem__
        class_ids = {
            node: ids_by_key.setdefault(
                build_structural_key(node.operator, node.argument, map(get_id, operands)),
                len(ids_by_key),
            )
            for node, operands in operands_by_node.items()
        }
        if len(ids_by_key) == class_count:
            return {node: class_ids[unwrapped[node]] for node in nodes}
        class_count = len(ids_by_key)
