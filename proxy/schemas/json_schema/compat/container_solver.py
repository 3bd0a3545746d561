"""Builds the smallest object or array that satisfies atomic assertions about its members."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from proxy.schemas.json_schema.compat.constraints import (
    LOGICAL_OPERATORS,
    SIZE_OPERATORS,
    Assertion,
    Assignment,
    Constraint,
    ConstraintStore,
    Tags,
    collect_in_place,
    collect_reachable,
    get_present_names,
    to_canonical_json,
)
from proxy.schemas.json_schema.compat.solver_result import (
    MAX_EXAMPLE_LENGTH,
    NoSolution,
    Solution,
    SolverResult,
)

Scope = frozenset[Constraint]
"""The sender's constraints at one location in a message, which declare its property names."""

_NAME_OPERATORS = ("required", "property")
_ITEM_OPERATORS = ("item", "items")


@dataclass
class _Declarations:
    """The properties that a scope declares, by name or with a `properties` constraint."""

    by_name: dict[str, list[Constraint]] = field(default_factory=dict)
    by_pattern: list[Constraint] = field(default_factory=list)


class ContainerSolver:
    """Solves for objects and arrays, and calls `solve_member` for their members."""

    def __init__(
        self,
        store: ConstraintStore,
        solve_member: Callable[[Iterable[Assertion], Scope], SolverResult],
    ) -> None:
        self._store = store
        self._solve_member = solve_member
        self._declarations: dict[tuple[Scope, Tags], _Declarations] = {}

    def build_object(self, assertions: list[Assertion], scope: Scope) -> SolverResult:
        """Build an object that has only the properties that `assertions` require."""
        store = self._store
        present_names: dict[str, None] = {}
        absent_names, generated_names, pattern_constraints = set(), set(), []
        assertions_by_name = defaultdict(list)
        for node, expected in assertions:
            match node.operator, expected:
                case "required", True:
                    present_names[node.argument] = None
                case "required", False:
                    absent_names.add(node.argument)
                case "property", _:
                    assertions_by_name[node.argument].append((node.operands[0], expected))
                    if not expected:
                        present_names[node.argument] = None
                case "properties", True:
                    pattern_constraints.append(node)
                case "generated_name", _:
                    generated_names.add(node.argument)
        min_size, max_size = _get_size_bounds(assertions)
        if max(min_size, len(present_names)) > max_size or absent_names & present_names.keys():
            return NoSolution.UNSATISFIABLE

        declarations = self._get_declarations(scope, store.get_known_tags(dict(assertions)))
        results: dict[str, SolverResult] = {}
        for name in reversed(present_names):  # The newest assertion is the most likely to fail.
            pattern_scope = [
                node.operands[1]
                for node in declarations.by_pattern
                if store.is_satisfied(node.operands[0], name)
            ]
            if not (pattern_scope or name in declarations.by_name or name in generated_names):
                # The checker assumes that senders use only names that their schema declares.
                return NoSolution.UNSATISFIABLE
            member_assertions = assertions_by_name[name] + [
                (node.operands[1], True)
                for node in pattern_constraints
                if store.select_keys(node, [name])
            ]
            member_scope = frozenset(declarations.by_name.get(name, []) + pattern_scope)
            results[name] = self._solve_member(member_assertions, member_scope)
            if results[name] is NoSolution.UNSATISFIABLE:
                return NoSolution.UNSATISFIABLE
        members = {
            name: result for name in present_names if isinstance(result := results[name], Solution)
        }
        size = 2 + sum(len(name) + member.size for name, member in members.items())
        if len(members) < len(present_names) or size > MAX_EXAMPLE_LENGTH:
            return NoSolution.UNKNOWN
        return Solution({name: member.value for name, member in members.items()}, size)

    def build_array(self, assertions: list[Assertion], scope: Scope) -> SolverResult:
        """Build an array of the minimum length that `assertions` allow."""
        store = self._store
        min_size, max_size = _get_size_bounds(assertions)
        unique = next((truth for node, truth in assertions if node.operator == "unique"), None)
        item_assertions = [item for item in assertions if item[0].operator in _ITEM_OPERATORS]
        min_lengths = [node.argument + 1 for node, expected in item_assertions if not expected]
        length = max(min_size, *min_lengths, 2 if unique is False else 0)
        if length > max_size:
            return NoSolution.UNSATISFIABLE
        declarations = [
            node for node in collect_in_place(scope) if node.operator in (*_ITEM_OPERATORS, "count")
        ]

        def get_item_scope(index: int) -> Scope:
            return frozenset(
                node.operands[0] for node in declarations if _covers_index(node, index)
            )

        def get_assertions(index: int) -> list[Assertion]:
            return [
                (node.operands[0], expected)
                for node, expected in item_assertions
                if _covers_index(node, index) and (expected or node.operator == "item")
            ]

        # All items after this prefix have the same assertions as its last item.
        prefix_length = max((node.argument + 2 for node, _ in item_assertions), default=1)
        for index in range(min(length, prefix_length)):
            result = self._solve_member(get_assertions(index), get_item_scope(index))
            if result is NoSolution.UNSATISFIABLE:
                return result
        if 3 * length > MAX_EXAMPLE_LENGTH:
            return NoSolution.UNKNOWN
        is_homogeneous = all(
            node.operator == "items" and not node.argument for node, _ in item_assertions
        )
        values: list[Any] = []
        size = 2
        for index in range(length):
            store.check_deadline()
            member_assertions = get_assertions(index)
            if unique and values:
                used_values = frozenset(map(to_canonical_json, values))
                member_assertions.append((store.make_constraint("enum", used_values), False))
            elif unique is False and index >= length - 2:
                member_assertions = get_assertions(length - 2) + get_assertions(length - 1)
            result = self._solve_member(member_assertions, get_item_scope(index))
            if result is NoSolution.UNSATISFIABLE and unique and is_homogeneous:
                return result  # There are fewer distinct values than the array needs.
            if not isinstance(result, Solution):
                return NoSolution.UNKNOWN
            size += result.size + 2
            if size > MAX_EXAMPLE_LENGTH:
                return NoSolution.UNKNOWN
            values.append(result.value)
        return Solution(values, size)

    def list_array_branches(
        self, constraint: Constraint, assignment: Assignment, length: int
    ) -> list[list[Assertion]]:
        """Return the ways for one more item to violate `items`, or to match or fail a `count`.

        Items after the highest constrained index are equivalent, so one represents them all.
        """
        make = self._store.make_constraint
        tail_index = max(
            (
                node.argument + (node.operator == "item")
                for node in collect_in_place(assignment)
                if node.operator in _ITEM_OPERATORS
            ),
            default=0,
        )
        if constraint.operator == "items":
            indexes = range(constraint.argument, tail_index + 1)
            return [[(make("item", index, *constraint.operands), False)] for index in indexes]
        negation = make("not", None, *constraint.operands)
        mismatches = [make("item", index, negation) for index in range(max(tail_index + 1, length))]
        if assignment[constraint]:
            return [
                [(node, False)] for node in mismatches[: tail_index + 1] if node not in assignment
            ]
        if sum(assignment.get(node) is False for node in mismatches) >= constraint.argument:
            return []
        unassigned = next(node for node in mismatches if node not in assignment)
        return [[(unassigned, True)], [(unassigned, False)]]

    def list_object_branches(
        self, constraint: Constraint, assignment: Assignment, scope: Scope
    ) -> list[list[Assertion]]:
        """Return the ways to add a property, or to have one that violates `properties`.

        Names that no constraint distinguishes are equivalent, so one represents them all.
        """
        make, nodes = self._store.make_constraint, collect_in_place(assignment)
        known_names = [node.argument for node in nodes if node.operator in _NAME_OPERATORS]
        known_names += sorted(
            node.argument for node in collect_in_place(scope) if node.operator in _NAME_OPERATORS
        )
        name_assertions = [
            (make("type", frozenset({"string"})), True),
            (make("enum", frozenset(map(to_canonical_json, known_names))), False),
            *([(constraint.operands[0], True)] if constraint.operator == "properties" else []),
        ]
        name_constraints = list(
            dict.fromkeys(node.operands[0] for node in nodes if node.operator == "properties")
        )
        generated_names = list(self._generate_names(name_assertions, name_constraints))
        markers_by_name: dict[str, list[Assertion]] = {name: [] for name in known_names}
        for name in generated_names:
            if name is not None:
                markers_by_name[name] = [(make("generated_name", name), True)]
        if constraint.operator == "properties":
            branches = [
                [(make("property", name, constraint.operands[1]), False), *markers_by_name[name]]
                for name in self._store.select_keys(constraint, markers_by_name)
            ]
        else:
            present_names = get_present_names(assignment)
            branches = [
                [(make("required", name), True), *markers]
                for name, markers in markers_by_name.items()
                if name not in present_names
            ]
        if None in generated_names:
            # The branches are not exhaustive. A no-op branch prevents a false UNSATISFIABLE.
            branches.append([(make("generated_name", constraint), True)])
        return branches

    def _generate_names(
        self, assertions: list[Assertion], name_constraints: list[Constraint]
    ) -> Iterator[str | None]:
        """Yield one name for each combination of truth values of `name_constraints`.

        Yields None for a combination whose satisfiability is unknown.
        """
        pending = [(assertions, 0)]
        for combination, depth in pending:
            result = self._solve_member(combination, frozenset())
            if result is NoSolution.UNSATISFIABLE:
                continue
            if depth < len(name_constraints):
                for truth in (True, False):
                    pending.append(([*combination, (name_constraints[depth], truth)], depth + 1))
            elif isinstance(result, Solution):
                yield "extra" if self._store.may_satisfy(combination, "extra") else result.value
            else:
                yield None

    def _get_declarations(self, scope: Scope, tags: Tags) -> _Declarations:
        """Return the properties that `scope` declares, except in branches that `tags` exclude."""
        store = self._store

        def get_successors(node: Constraint) -> Iterable[Constraint]:
            if node.operator in ("any", "one"):
                return [branch for branch in node.operands if store.allows_tags(branch, tags)]
            if node.operator == "if" and not store.allows_tags(node.operands[0], tags):
                return node.operands[:1]
            is_in_place = node.operator in LOGICAL_OPERATORS or node.operator == "opaque"
            return node.operands if is_in_place else ()

        if (scope, tags) not in self._declarations:
            declarations = self._declarations[scope, tags] = _Declarations()
            always, never = store.make_constraint("all"), store.make_constraint("any")
            for node in collect_reachable(scope, get_successors):
                if node.operator in _NAME_OPERATORS:
                    declarations.by_name.setdefault(node.argument, []).extend(node.operands)
                elif node.operator == "properties" and node.argument == "propertyNames":
                    any_property = store.make_constraint("properties", None, always, always)
                    declarations.by_pattern.append(any_property)
                elif node.operator == "properties" and (
                    node.argument == "patternProperties" or node.operands[1] not in (always, never)
                ):
                    declarations.by_pattern.append(node)
        return self._declarations[scope, tags]


def _covers_index(constraint: Constraint, index: int) -> bool:
    if constraint.operator == "item":
        return bool(constraint.argument == index)
    return constraint.operator == "count" or bool(constraint.argument <= index)


def _get_size_bounds(assertions: list[Assertion]) -> tuple[int, float]:
    """Return the inclusive minimum and maximum size that `assertions` allow."""
    min_size, max_size = 0, math.inf
    for constraint, expected in assertions:
        if constraint.operator in SIZE_OPERATORS:
            if expected == (constraint.operator == "min_size"):
                min_size = max(min_size, constraint.argument[1] + (not expected))
            else:
                max_size = min(max_size, constraint.argument[1] - (not expected))
    return min_size, max_size
