"""Finds each keyword of a receiver's schema that a valid message of the sender can violate."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.compat.constraints import (
    Constraint,
    ConstraintStore,
    KeywordLocation,
    collect_conjuncts,
    collect_reachable,
)
from proxy.schemas.json_schema.compat.solver import ConstraintSolver
from proxy.schemas.json_schema.compat.solver_result import NoSolution, Solution, SolverResult

_MAX_VISITS_PER_CONSTRAINT = 20
"""Limits the locations that are reported for one keyword, which recursion makes unbounded."""
_MAX_VALUE_LENGTH = 60
_MEMBER_OPERATORS = ("property", "properties", "item", "items")
_TRANSPARENT_KEYWORDS = (
    "",
    "$ref",
    "properties",
    "patternProperties",
    "prefixItems",
    "allOf",
    "if",
)
"""A `false` schema in these is reported at its own location, and otherwise at the keyword's."""
_ROOT_LOCATION = KeywordLocation("#", "", None)
_NO_VALUE = object()
_MULTI_PROPERTY_POINTER = re.compile(
    r"/(?:(?:additional|unevaluated)Properties(?:/[^/]+)?|propertyNames)$"
)
"""Matches the location of a keyword that applies to several properties of one object."""


class Violation(NamedTuple):
    """A keyword that a message violates, or may violate if `result` is UNKNOWN."""

    pointer: str
    """A JSON pointer into the example. Without an example, `*` is any name or index."""
    source: KeywordLocation
    problem: str
    result: SolverResult
    property_name: str | None = None


class _Ancestor(NamedTuple):
    """An enclosing constraint of the receiver."""

    constraint: Constraint
    wrap_operand: Callable[[Constraint], Constraint]
    """Rebuilds the constraint so that it checks only the given operand."""


_Ancestors = tuple[_Ancestor, ...]


class ViolationFinder:
    """Descends into the receiver's constraints for as long as a counterexample may exist."""

    def __init__(
        self, store: ConstraintStore, interned: dict[Constraint, Constraint], sender: Constraint
    ) -> None:
        self._store = store
        self._interned = interned
        self._sender = interned[sender]
        self._sender_nodes = set(collect_reachable([self._sender], lambda node: node.operands))
        self._solver = ConstraintSolver(store)
        self._visit_counts: Counter[Constraint] = Counter()

    def find_violations(self, receiver: Constraint) -> Iterator[Violation]:
        """Yield at least one violation, unless `receiver` accepts every message of the sender."""
        result = self._find_counterexample(self._interned[receiver], ())
        if result is NoSolution.UNSATISFIABLE:
            return
        is_attributed = False
        for violation in self._search_constraint(receiver, (), frozenset(), _ROOT_LOCATION):
            is_attributed = True
            yield violation
        if not is_attributed:
            yield Violation("", _ROOT_LOCATION, "rejects this value", result)

    def _find_counterexample(self, constraint: Constraint, ancestors: _Ancestors) -> SolverResult:
        """Search for a message of the sender that violates the interned `constraint`."""
        for ancestor in reversed(ancestors):
            constraint = ancestor.wrap_operand(constraint)
        assertions = [(self._sender, True), (constraint, False)]
        return self._solver.find_solution(assertions, frozenset({self._sender}))

    def _bisect_constraints(
        self,
        constraints: Sequence[Constraint],
        ancestors: _Ancestors,
        visited: frozenset[Constraint],
        source: KeywordLocation,
    ) -> Iterator[Violation]:
        """Search `constraints` by bisection, because usually only a few are violated."""
        operands = (self._interned[constraint] for constraint in constraints)
        conjunction = self._store.make_constraint("all", None, *operands)
        if self._find_counterexample(conjunction, ancestors) is NoSolution.UNSATISFIABLE:
            return
        if len(constraints) == 1:
            yield from self._search_constraint(constraints[0], ancestors, visited, source)
        else:
            middle = len(constraints) // 2
            yield from self._bisect_constraints(constraints[:middle], ancestors, visited, source)
            yield from self._bisect_constraints(constraints[middle:], ancestors, visited, source)

    def _search_constraint(
        self,
        constraint: Constraint,
        ancestors: _Ancestors,
        visited: frozenset[Constraint],
        source: KeywordLocation,
    ) -> Iterator[Violation]:
        """Yield the violations inside `constraint`, which may have a counterexample."""
        if constraint in visited or self._visit_counts[constraint] == _MAX_VISITS_PER_CONSTRAINT:
            return
        self._visit_counts[constraint] += 1
        visited |= {constraint}
        interned, operator = self._interned[constraint], constraint.operator
        if constraint.source and (
            constraint.source.keyword or source.keyword in _TRANSPARENT_KEYWORDS
        ):
            source = constraint.source
        if operator == "all" and constraint.argument is None:
            yield from self._bisect_constraints(constraint.operands, ancestors, visited, source)
        elif operator in _MEMBER_OPERATORS or (
            operator == "if" and constraint.argument != "contains"
        ):
            wrap_operand = partial(
                self._store.make_constraint,
                interned.operator,
                interned.argument,
                *interned.operands[:-1],
            )
            ancestors = (*ancestors, _Ancestor(interned, wrap_operand))
            yield from self._search_constraint(constraint.operands[-1], ancestors, visited, source)
        elif operator in ("any", "one"):
            yield from self._search_union(constraint, ancestors, visited, source)
        else:
            yield from self._report_violation(constraint, interned, ancestors, source)

    def _search_union(
        self,
        constraint: Constraint,
        ancestors: _Ancestors,
        visited: frozenset[Constraint],
        source: KeywordLocation,
    ) -> Iterator[Violation]:
        """Report a value inside the branch that its type or tag selects, or else at the union."""
        make, union = self._store.make_constraint, self._interned[constraint]
        discriminator = self._store.find_discriminator(union)
        selectors = {
            branch: self._make_branch_selector(self._interned[branch], discriminator)
            for branch in constraint.operands
        }
        selector_counts = Counter(selectors.values())
        reported_cases = []
        for branch, selector in selectors.items():
            if discriminator and self._interned[branch] in self._sender_nodes:
                continue  # Searching every unchanged variant would take quadratic time.
            if selector_counts[selector] == 1 and selector is not make("all"):
                condition = make("all", None, selector, make("not", None, union))
                parent = _Ancestor(union, partial(make, "if", None, condition))
                yield from self._bisect_constraints([branch], (*ancestors, parent), visited, source)
                violates_branch = make("not", None, self._interned[branch])
                reported_cases.append(make("all", None, selector, violates_branch))
        remainder = make("any", None, union, *reported_cases)
        yield from self._report_violation(constraint, remainder, ancestors, source, discriminator)

    def _make_branch_selector(self, branch: Constraint, discriminator: str | None) -> Constraint:
        """Return a constraint on only the type and the discriminator value of `branch`."""
        make = self._store.make_constraint
        operands = [node for node in collect_conjuncts(branch) if node.operator == "type"]
        if discriminator in (tags := self._store.get_tags(branch)):
            operands.append(make("required", discriminator))
            operands.append(make("property", discriminator, make("enum", tags[discriminator])))
        return make("all", None, *operands)

    def _report_violation(
        self,
        constraint: Constraint,
        interned: Constraint,
        ancestors: _Ancestors,
        source: KeywordLocation,
        discriminator: str | None = None,
    ) -> Iterator[Violation]:
        result = self._find_counterexample(interned, ancestors)
        if result is NoSolution.UNSATISFIABLE:
            return
        path, value = self._locate_value(result, interned, ancestors)
        if constraint.operator == "required":
            path.append(constraint.argument)
        elif isinstance(value, dict) and discriminator in value:
            path, value = [*path, discriminator], value[discriminator]
        problem = _describe_problem(constraint, source, value)
        names_property = constraint.operator == "required" or _MULTI_PROPERTY_POINTER.search(
            source.schema_pointer
        )
        property_name = str(path[-1]) if path and names_property else None
        yield Violation(join_pointer(path), source, problem, result, property_name)

    def _locate_value(
        self, result: SolverResult, violated: Constraint, ancestors: _Ancestors
    ) -> tuple[list[Any], Any]:
        """Return the path and the value in the example that violates `violated`."""
        wrapped = [violated]
        for ancestor in reversed(ancestors):
            wrapped.append(ancestor.wrap_operand(wrapped[-1]))
        path = []
        value: Any = result.value if isinstance(result, Solution) else _NO_VALUE
        for (parent, _), operand in zip(ancestors, wrapped[-2::-1], strict=False):
            if parent.operator not in _MEMBER_OPERATORS:
                continue
            key = parent.argument if parent.operator in ("property", "item") else "*"
            if value is not _NO_VALUE:
                key = next(
                    candidate
                    for candidate in self._store.select_keys(parent, value)
                    if self._store.may_satisfy([(operand, False)], value[candidate])
                )
                value = value[key]
            path.append(key)
        return path, value


def _describe_problem(constraint: Constraint, source: KeywordLocation, value: Any) -> str:
    """Return the predicate of a sentence whose subject is the receiver's schema."""
    value_text = "this value" if value is _NO_VALUE else _format_value(value)
    operator = constraint.operator
    if operator == "required":
        if source.keyword == "required":
            return "requires this property"
        return f"requires this property if {_format_value(source.value)} is present"
    if operator == "any" and not constraint.operands:
        return "allows no value here" + (f" ({source.keyword})" if source.keyword else "")
    if operator in ("any", "one"):
        quantifier = "no single" if operator == "one" else "no"
        return f"has {quantifier} branch of {source.keyword} that matches {value_text}"
    rule = source.keyword
    if source.keyword not in ("not", "contains") and operator != "opaque":
        rule += f": {_format_value(source.value)}"
    return f"has {rule}" if value is _NO_VALUE else f"rejects {value_text} ({rule})"


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
