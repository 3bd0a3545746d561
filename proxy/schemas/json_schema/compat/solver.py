"""Finds a value that satisfies some constraints and violates others, or proves that none exists.

For each kind of value, the solver propagates the assertions and builds a candidate from the atomic
ones alone. It branches only on a disjunction that the candidate violates, so conditions that are
irrelevant to a change cause no branching.

UNSATISFIABLE is a proof, because ignoring an unsupported constraint can only admit more values.
For the same reason, a solution is only a candidate until the gate's validator has confirmed it.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from proxy.schemas.json_schema.compat.constraints import (
    KINDS,
    LOGICAL_OPERATORS,
    SIZE_OPERATORS,
    Assertion,
    Assignment,
    Constraint,
    ConstraintStore,
    collect_conjuncts,
    get_enum_values,
    get_kind,
)
from proxy.schemas.json_schema.compat.container_solver import ContainerSolver, Scope
from proxy.schemas.json_schema.compat.scalar_solver import solve_scalar
from proxy.schemas.json_schema.compat.solver_result import (
    NoSolution,
    Solution,
    SolverResult,
    find_first_solution,
)

Goal = tuple[frozenset[Assertion], Scope]

_DISJUNCTIVE_OPERATORS = frozendict(
    {
        True: ("any", "one", "if", "count"),
        False: ("all", "one", "properties", "items", "count", "enum"),
    }
)
"""For each expected truth value, the operators that can have it in more than one way."""


class ConstraintSolver:
    """A memoizing backtracking search over the interned constraints of one store."""

    def __init__(self, store: ConstraintStore) -> None:
        self._store = store
        self._container_solver = ContainerSolver(store, self.find_solution)
        self._results: dict[Goal, SolverResult] = {}
        self._active_goals: dict[Goal, bool] = {}
        """The goals on the call stack, each with whether it was reentered recursively."""

    def find_solution(self, assertions: Iterable[Assertion], scope: Scope) -> SolverResult:
        """Search for a value that satisfies `assertions` and uses only names that `scope` has."""
        assertions = list(assertions)
        goal = frozenset(assertions), scope
        if goal in self._results:
            return self._results[goal]
        if goal in self._active_goals:
            # A minimal solution does not contain another solution of the same goal.
            self._active_goals[goal] = True
            return NoSolution.UNSATISFIABLE
        self._active_goals[goal] = False
        earlier_result_count = len(self._results)
        allowed_kinds = set(KINDS).intersection(
            *(self._store.get_allowed_kinds(node) for node, expected in assertions if expected)
        )
        result = find_first_solution(
            self._solve_branch(assertions, scope, kind, {}, assertions)
            for kind in KINDS
            if kind in allowed_kinds
        )
        was_reentered = self._active_goals.pop(goal)
        if was_reentered and result is not NoSolution.UNSATISFIABLE:
            # Proofs of subgoals may depend on the provisional UNSATISFIABLE returned above.
            for subgoal in list(islice(self._results, earlier_result_count, None)):
                if self._results[subgoal] is NoSolution.UNSATISFIABLE:
                    del self._results[subgoal]
        self._results[goal] = result
        return result

    def _solve_branch(
        self,
        goal: list[Assertion],
        scope: Scope,
        kind: str,
        parent_assignment: Assignment,
        branch: list[Assertion],
    ) -> SolverResult:
        """Search for a value of `kind` under `parent_assignment` extended with `branch`."""
        store = self._store
        store.check_deadline()
        assignment = dict(parent_assignment)
        if not self._propagate_assertions(assignment, branch, kind):
            return NoSolution.UNSATISFIABLE
        assertions = [item for item in assignment.items() if item[0].applies_to(kind)]

        if enums := [node for node, expected in assertions if expected and node.operator == "enum"]:
            values = _select_enum_values(min(enums, key=lambda enum: len(enum.argument)), kind)
            return find_first_solution(
                Solution.from_value(value) for value in values if store.may_satisfy(goal, value)
            )
        if kind == "object":
            result = self._container_solver.build_object(assertions, scope)
        elif kind == "array":
            result = self._container_solver.build_array(assertions, scope)
        else:
            atoms = [item for item in assertions if item[0].operator not in LOGICAL_OPERATORS]
            result = solve_scalar(store, kind, atoms)
        if result is NoSolution.UNSATISFIABLE:
            return result

        disjunctions = [
            (node, expected)
            for node, expected in assertions
            if _is_disjunction(node, expected)
            and not (kind == "object" and self._has_exclusive_branches(node, assignment))
        ]
        if isinstance(result, Solution):
            disjunctions = [
                assertion
                for assertion in disjunctions
                if not store.may_satisfy([assertion], result.value)
            ]
            if not disjunctions and store.may_satisfy(goal, result.value):
                return result
        branches = self._choose_branches(disjunctions, assignment, scope, kind, result)
        if branches is None:
            return NoSolution.UNKNOWN
        return find_first_solution(
            self._solve_branch(goal, scope, kind, assignment, child) for child in branches
        )

    def _choose_branches(
        self,
        disjunctions: list[Assertion],
        assignment: Assignment,
        scope: Scope,
        kind: str,
        candidate: SolverResult,
    ) -> list[list[Assertion]] | None:
        """Return the feasible branches of the disjunction with the fewest, or None if none is left.

        A branch is feasible if it does not contradict `assignment`.
        """
        fewest: list[list[Assertion]] | None = None
        for constraint, expected in disjunctions:
            if constraint.operator in LOGICAL_OPERATORS:
                branches = list(self._iter_logical_branches(constraint, expected, kind, assignment))
            elif not isinstance(candidate, Solution):
                continue
            elif constraint.operator == "enum":
                branches = [[(self._store.make_equality_constraint(candidate.value), False)]]
            elif kind == "array":
                branches = self._container_solver.list_array_branches(
                    constraint, assignment, len(candidate.value)
                )
            else:
                branches = self._container_solver.list_object_branches(
                    constraint, assignment, scope
                )
            if any(
                all(assignment.get(node) == truth for node, truth in branch) for branch in branches
            ):
                continue  # A branch is already assigned, so the violation is in a nested one.
            branches = [
                branch
                for branch in branches
                if all(assignment.get(node, truth) == truth for node, truth in branch)
            ]
            if fewest is None or len(branches) < len(fewest):
                fewest = branches
            if len(fewest) < 2:
                break
        return fewest

    def _propagate_assertions(
        self, assignment: Assignment, assertions: list[Assertion], kind: str
    ) -> bool:
        """Add `assertions` and their implications to `assignment`. Return False on a conflict."""
        pending = list(assertions)
        for constraint, expected in pending:
            if constraint in assignment:
                if assignment[constraint] != expected:
                    return False
                continue
            assignment[constraint] = expected
            operands = constraint.operands
            match constraint.operator, expected:
                case ("all", True) | ("any", False):
                    pending += [(operand, expected) for operand in operands]
                case "not", _:
                    pending.append((operands[0], not expected))
                case "if", False:
                    pending += [(operands[0], True), (operands[1], False)]
                case "type", _ if (kind in constraint.argument) != expected:
                    return False
                case _, False if not constraint.applies_to(kind):
                    return False
        unions = [
            (self._store.make_constraint("any", None, *constraint.operands), expected)
            for constraint, expected in assignment.items()
            if kind == "object" and self._has_exclusive_branches(constraint, assignment)
        ]
        unions = [(union, truth) for union, truth in unions if assignment.get(union) != truth]
        return not unions or self._propagate_assertions(assignment, unions, kind)

    def _iter_logical_branches(
        self, constraint: Constraint, expected: bool, kind: str, assignment: Assignment
    ) -> Iterator[list[Assertion]]:
        """Yield the alternative ways for a logical operator to have the value `expected`."""
        store, operands = self._store, constraint.operands
        if constraint.operator in ("any", "one"):
            tags = store.get_known_tags(assignment if kind == "object" else {})
            operands = tuple(
                operand
                for operand in operands
                if kind in store.get_allowed_kinds(operand) and store.allows_tags(operand, tags)
            )
        if constraint.operator == "if":
            yield [(operands[0], False)]
            yield [(operands[0], True), (operands[1], True)]
        elif constraint.operator != "one":
            yield from ([(operand, expected)] for operand in operands)
        else:
            if not expected:
                yield [(store.make_constraint("any", None, *operands), False)]
            for index, operand in enumerate(operands):
                store.check_deadline()
                others = operands[index + 1 :] + (operands[:index] if expected else ())
                yield [(operand, True), (store.make_constraint("any", None, *others), not expected)]

    def _has_exclusive_branches(self, union: Constraint, assignment: Assignment) -> bool:
        """Return whether `union` is a `one` that equals `any`, as no object matches twice."""
        store = self._store
        if union.operator != "one" or (discriminator := store.find_discriminator(union)) is None:
            return False
        required = store.make_constraint("required", discriminator)
        return assignment.get(required) or all(
            required in collect_conjuncts(branch)
            for branch in union.operands
            if "object" in store.get_allowed_kinds(branch)
        )


def _is_disjunction(constraint: Constraint, expected: bool) -> bool:
    if constraint.operator in SIZE_OPERATORS:
        is_lower_bound = expected == (constraint.operator == "min_size")
        return constraint.argument[0] == "object" and is_lower_bound
    return constraint.operator in _DISJUNCTIVE_OPERATORS[expected]


def _select_enum_values(enum: Constraint, kind: str) -> list[Any]:
    values = get_enum_values(enum)
    if kind == "integral_float":
        values = [
            float(value) for value in values if get_kind(value) == "integer" and abs(value) < 2**53
        ]
    return [value for value in values if get_kind(value) == kind]
