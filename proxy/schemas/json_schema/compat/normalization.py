"""Removes keywords that restrict nothing, so that the solver does not branch on them."""

import json
from collections import defaultdict

from proxy.schemas.json_schema.compat.constraints import KINDS, Constraint, collect_reachable

_NO_OP_STRING_SCHEMAS = (json.dumps({"minLength": 0}), json.dumps({"pattern": ""}))
_ADDITIONAL_PROPERTY_KEYWORDS = ("additionalProperties", "unevaluatedProperties")


def remove_no_op_constraints(root: Constraint) -> None:
    """Remove each conjunct below `root` that every value satisfies and that declares no name.

    `unevaluated` constraints must already be rewritten, because they depend on no-op keywords.
    """
    nodes = collect_reachable([root], lambda node: node.operands)
    no_ops = _find_no_ops(nodes)
    # Opaque constraints are equivalent if their operands are, including the no-op keywords.
    opaque_nodes = [node for node in nodes if node.operator == "opaque"]
    preserved = set(collect_reachable(opaque_nodes, lambda node: node.operands))
    for node in nodes:
        if node.operator == "all" and node not in preserved:
            node.operands = tuple(operand for operand in node.operands if operand not in no_ops)


def _find_no_ops(nodes: list[Constraint]) -> set[Constraint]:
    """Return the least fixed point, in time linear in the size of the graph."""
    dependents = defaultdict(list)
    remaining_counts, no_ops = {}, []
    for node in nodes:
        if (prerequisites := _get_prerequisites(node)) is None:
            continue
        remaining_counts[node] = len(prerequisites)
        for prerequisite in prerequisites:
            dependents[prerequisite].append(node)
        if not prerequisites:
            no_ops.append(node)
    for node in no_ops:  # Grows during the loop.
        for dependent in dependents[node]:
            remaining_counts[dependent] -= 1
            if not remaining_counts[dependent]:
                no_ops.append(dependent)
    return set(no_ops)


def _get_prerequisites(node: Constraint) -> tuple[Constraint, ...] | None:
    """Return the operands that must be no-ops for `node` to be one, or None if it never is."""
    match node.operator:
        case "all" | "item" | "items":
            return node.operands
        case "properties" if node.argument in _ADDITIONAL_PROPERTY_KEYWORDS:
            return node.operands[1:]
        case "min_size" if node.argument[1] == 0:
            return ()
        case "string" if node.argument in _NO_OP_STRING_SCHEMAS:
            return ()
        case "type" if node.argument.issuperset(KINDS):
            return ()
    return None
