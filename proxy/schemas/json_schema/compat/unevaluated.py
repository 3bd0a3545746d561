"""Rewrites `unevaluatedProperties` and `unevaluatedItems` with the basic operators.

A keyword that has no exact equivalent becomes an `opaque` constraint.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from proxy.schemas.json_schema.compat.constraints import Constraint, to_canonical_json

Conditions = tuple[Constraint, ...]
Evaluator = tuple[Constraint, Conditions]
"""A constraint that may mark members as evaluated, and the conditions under which it does."""

_KEYWORDS_NOT_EVALUATING_PROPERTIES = ("propertyNames", "unevaluatedItems")


def resolve_unevaluated(
    pending: list[tuple[Constraint, Constraint, int]], check_deadline: Callable[[], None]
) -> None:
    """Rewrite `unevaluated` constraints in place.

    Each entry of `pending` is such a constraint, the constraint of its schema, and the draft.
    """
    replacements = []
    for constraint, schema, draft in pending:
        keyword = constraint.argument
        siblings = Constraint(
            "all", None, tuple(node for node in schema.operands if node.operator != "unevaluated")
        )
        evaluators = list(_iter_evaluators(siblings, (), check_deadline))
        if keyword == "unevaluatedProperties":
            exact = _rewrite_properties(constraint, evaluators)
            members = Constraint("properties", keyword, (Constraint("all"), *constraint.operands))
        else:
            exact = _rewrite_items(constraint, evaluators, draft)
            members = Constraint("items", 0, constraint.operands)
        replacement = exact or Constraint("opaque", (keyword, draft), (siblings, members))
        replacements.append((constraint, replacement))
    # Applied afterwards, because each rewrite must see the nested keywords in their original form.
    for constraint, replacement in replacements:
        if replacement.operator == "all":
            for operand in replacement.operands:
                operand.source = constraint.source
        constraint.operator = replacement.operator
        constraint.argument = replacement.argument
        constraint.operands = replacement.operands


def _iter_evaluators(
    constraint: Constraint, conditions: Conditions, check_deadline: Callable[[], None]
) -> Iterator[Evaluator]:
    check_deadline()
    operands = constraint.operands
    match constraint.operator, constraint.argument:
        case "all", None:
            for operand in operands:
                yield from _iter_evaluators(operand, conditions, check_deadline)
        case "any" | "one", _:
            for operand in operands:
                yield from _iter_evaluators(operand, (*conditions, operand), check_deadline)
        case "if", None | "dependentSchemas":
            for operand in operands:
                yield from _iter_evaluators(operand, (*conditions, operands[0]), check_deadline)
        case _:
            yield constraint, conditions


def _rewrite_properties(constraint: Constraint, evaluators: list[Evaluator]) -> Constraint | None:
    """Return the exact equivalent of `unevaluatedProperties`, or None if there is none."""
    conditions_by_name, patterns = defaultdict(list), []
    for evaluator, conditions in evaluators:
        if evaluator.operator == "property":
            conditions_by_name[evaluator.argument].append(conditions)
        elif evaluator.operator == "opaque":
            return None
        elif (
            evaluator.operator in ("properties", "unevaluated")
            and evaluator.argument not in _KEYWORDS_NOT_EVALUATING_PROPERTIES
        ):
            if conditions:
                return None
            is_pattern = evaluator.argument == "patternProperties"
            patterns.append(evaluator.operands[0] if is_pattern else Constraint("all"))
    keyword, [value_constraint] = constraint.argument, constraint.operands
    is_named = Constraint("enum", frozenset(map(to_canonical_json, conditions_by_name)))
    is_undeclared = Constraint("not", None, (Constraint("any", None, (is_named, *patterns)),))
    operands = [Constraint("properties", keyword, (is_undeclared, value_constraint))]
    for name, alternatives in conditions_by_name.items():
        if all(alternatives):  # No subschema evaluates the property unconditionally.
            has_name = Constraint("enum", frozenset({to_canonical_json(name)}))
            matches_no_pattern = Constraint("not", None, (Constraint("any", None, (*patterns,)),))
            name_constraint = Constraint("all", None, (has_name, matches_no_pattern))
            negations = tuple(
                Constraint("not", None, (Constraint("all", None, conditions),))
                for conditions in alternatives
            )
            is_unevaluated = Constraint("all", None, negations)
            consequent = Constraint(
                "properties", keyword, (name_constraint, value_constraint), constraint.source
            )
            operands.append(Constraint("if", "unevaluated", (is_unevaluated, consequent)))
    return Constraint("all", None, tuple(operands))


def _rewrite_items(
    constraint: Constraint, evaluators: list[Evaluator], draft: int
) -> Constraint | None:
    """Return the exact equivalent of `unevaluatedItems`, or None if there is none."""
    start_index, all_evaluated = 0, False
    for evaluator, conditions in evaluators:
        operator, argument = evaluator.operator, evaluator.argument
        evaluates_tail = operator == "items" or (
            operator == "unevaluated" and argument == constraint.argument
        )
        if operator == "opaque" or (operator == "if" and argument == "contains" and draft > 19):
            return None
        if conditions and (evaluates_tail or operator == "item"):
            return None
        all_evaluated |= evaluates_tail
        start_index = max(start_index, argument + 1 if operator == "item" else 0)
    operands = (Constraint("all"),) if all_evaluated else constraint.operands
    return Constraint("items", start_index, operands)
