"""A draft-independent representation of JSON Schema as a graph of constraints.

| operator           | argument    | operands    | is satisfied if                                |
|--------------------|-------------|-------------|------------------------------------------------|
| all, any, one      |             | any number  | all, at least one or exactly one of them are   |
| not                |             | one         | the operand is not                             |
| if                 |             | two         | the first is not, or the second is             |
| type               | kinds       |             | the value has one of the kinds                 |
| enum               | JSON texts  |             | the value equals one of them                   |
| string, number     | schema text |             | the gate's validator accepts the value         |
| min_size, max_size | kind, size  |             | the object or array size is within the bound   |
| required           | name        |             | the object has the property                    |
| property           | name        | value       | the property is absent or satisfies `value`    |
| properties         | keyword     | name, value | all properties matching `name` satisfy `value` |
| item               | index       | value       | the item is absent or satisfies `value`        |
| items              | start index | value       | all items from the index on satisfy `value`    |
| unique             |             |             | no two items are equal                         |
| count              | minimum     | value       | at least `minimum` items satisfy `value`       |
| generated_name     | name        |             | always; marks a name that the solver generated |
| opaque             | an identity | any number  | unknown; only the validator can evaluate it    |

As in JSON Schema, a constraint on one kind of value is satisfied by every other kind.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jsonschema_rs

from proxy.schemas.json_schema.compiler import compile_bundle
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.schemas.json_schema.references import SchemaBundle, create_standalone_bundle

to_canonical_json = jsonschema_rs.canonical.json.to_string
"""Serializes a value so that values that are equal in JSON Schema have the same text."""

NUMBER_KINDS = ("integer", "fraction", "integral_float")
"""`integral_float` is a number such as 1.0, which is an integer in every draft except 4."""
KINDS = ("string", "integer", "object", "array", "boolean", "fraction", "null", "integral_float")
"""The disjoint kinds of JSON value, in the search order that produces the simplest examples."""
LOGICAL_OPERATORS = frozenset({"all", "any", "one", "not", "if"})
SIZE_OPERATORS = ("min_size", "max_size")

_KINDS_BY_TYPE = frozendict(
    {str: "string", int: "integer", dict: "object", list: "array", bool: "boolean"}
)
_KINDS_BY_OPERATOR: frozendict[str, tuple[str, ...]] = frozendict(
    {
        "string": ("string",),
        "number": NUMBER_KINDS,
        **dict.fromkeys(("required", "property", "properties"), ("object",)),
        **dict.fromkeys(("item", "items", "unique", "count"), ("array",)),
    }
)
_MAX_CACHED_VERDICTS = 100_000


class ComparisonTimeoutError(Exception):
    """The comparison exceeded its CPU time limit."""


class UnsupportedSchemaError(Exception):
    """An `opaque` constraint was evaluated."""


class KeywordLocation(NamedTuple):
    """The schema keyword that a constraint was parsed from."""

    schema_pointer: str
    keyword: str
    value: Any


@dataclass(eq=False, slots=True)
class Constraint:
    """A node of the constraint graph, compared by identity. Recursive schemas form cycles."""

    operator: str
    argument: Any = None
    operands: tuple[Constraint, ...] = ()
    source: KeywordLocation | None = None

    def applies_to(self, kind: str) -> bool:
        """Return whether the operator restricts values of `kind`."""
        if self.operator in SIZE_OPERATORS:
            return bool(self.argument[0] == kind)
        return kind in _KINDS_BY_OPERATOR.get(self.operator, KINDS)


Assertion = tuple[Constraint, bool]
"""A constraint and its expected truth value."""
Assignment = dict[Constraint, bool]
"""The truth values that one branch of the search has assigned."""
Tags = frozenset[tuple[str, frozenset[str]]]
"""Property names, each with its allowed values as canonical JSON, as in a tagged union."""


def create_schema_bundle(schema_text: str) -> SchemaBundle:
    """Parse `schema_text` in the latest draft, unless it has its own `$schema`."""
    latest_draft = {"$schema": DRAFT_URIS[max(DRAFT_URIS)]}
    return create_standalone_bundle(latest_draft | json.loads(schema_text))


@lru_cache(maxsize=4096)
def compile_predicate(schema_text: str) -> Callable[[Any], bool]:
    """Return a function that validates a decoded value against `schema_text`."""
    is_valid = compile_bundle(create_schema_bundle(schema_text)).is_valid
    return lambda value: is_valid(json.dumps(value))


def get_kind(value: Any) -> str:
    """Return the member of KINDS that a decoded JSON value belongs to."""
    if value is None:
        return "null"
    return _KINDS_BY_TYPE.get(type(value)) or ("fraction" if value % 1 else "integral_float")


def collect_reachable(
    roots: Iterable[Constraint], get_successors: Callable[[Constraint], Iterable[Constraint]]
) -> list[Constraint]:
    """Return `roots` and every constraint reachable from them, in breadth-first order."""
    reachable = list(dict.fromkeys(roots))
    visited = set(reachable)
    for constraint in reachable:
        for successor in get_successors(constraint):
            if successor not in visited:
                visited.add(successor)
                reachable.append(successor)
    return reachable


def collect_conjuncts(constraint: Constraint) -> list[Constraint]:
    """Return `constraint` and the operands of its nested `all` constraints."""
    return collect_reachable(
        [constraint], lambda node: node.operands if node.operator == "all" else ()
    )


def collect_in_place(constraints: Iterable[Constraint]) -> list[Constraint]:
    """Return the constraints that apply to the same value, through any logical operator."""
    return collect_reachable(
        constraints, lambda node: node.operands if node.operator in LOGICAL_OPERATORS else ()
    )


def get_present_names(assignment: Assignment) -> set[str]:
    """Return the properties that an object must have to satisfy `assignment`."""
    return {
        constraint.argument
        for constraint, expected in assignment.items()
        if (constraint.operator, expected) in (("required", True), ("property", False))
    }


def get_enum_values(enum: Constraint) -> list[Any]:
    """Return the decoded values of an `enum` constraint, in a deterministic order."""
    return [json.loads(text) for text in sorted(enum.argument)]


class ConstraintStore:
    """Interns and evaluates the constraints of one comparison, and enforces its time limit.

    Structurally equal constraints are interned to one object, so identity implies equivalence.
    """

    def __init__(self, time_limit: float) -> None:
        self._interned: dict[Any, Constraint] = {}
        self._tags: dict[Constraint, dict[str, frozenset[str]]] = {}
        self._discriminators: dict[Constraint, str | None] = {}
        self._allowed_kinds: dict[Constraint, frozenset[str]] = {}
        self._verdicts: dict[tuple[Constraint, int], tuple[bool, Any]] = {}
        """By the id of the value. Each entry holds its value, so that the id stays unique."""
        # CPU time, so that the result does not depend on the load of the machine.
        self._deadline = time.thread_time() + time_limit
        self._next_check_time = 0.0

    def check_deadline(self) -> None:
        """Raise ComparisonTimeoutError if the time limit is exceeded."""
        # The CPU clock needs a system call, and it never advances faster than the monotonic one.
        if (now := time.monotonic()) >= self._next_check_time:
            if (remaining_seconds := self._deadline - time.thread_time()) < 0:
                raise ComparisonTimeoutError
            self._next_check_time = now + remaining_seconds

    def make_constraint(
        self, operator: str, argument: Any = None, *operands: Constraint
    ) -> Constraint:
        """Return the interned constraint with these fields. `operands` must be interned."""
        if operator == "all" and len(set(operands)) == 1:
            return operands[0]
        key = build_structural_key(operator, argument, operands)
        return self._interned.setdefault(key, Constraint(operator, argument, operands))

    def make_equality_constraint(self, value: Any) -> Constraint:
        """Return a constraint that only `value` satisfies, with one operand for each member."""
        make = self.make_constraint
        if not isinstance(value, dict | list):
            return make("enum", frozenset({to_canonical_json(value)}))
        kind = get_kind(value)
        operands = [make("type", frozenset({kind}))]
        if isinstance(value, dict):
            for name, member in value.items():
                operands.append(make("property", name, self.make_equality_constraint(member)))
            operands += [make("required", name) for name in value]
        else:
            for index, item in enumerate(value):
                operands.append(make("item", index, self.make_equality_constraint(item)))
            operands.append(make("min_size", (kind, len(value))))
        return make("all", None, *operands, make("max_size", (kind, len(value))))

    def intern_graphs(
        self, class_ids: dict[Constraint, int], *roots: Constraint
    ) -> dict[Constraint, Constraint]:
        """Map every constraint reachable from `roots` to the one copy for its id in `class_ids`."""
        nodes = collect_reachable(roots, lambda node: node.operands)
        representatives = {
            class_ids[node]: node for node in reversed(nodes) if unwrap_single_operand(node) is node
        }
        copies = {
            class_id: Constraint(node.operator, node.argument)
            for class_id, node in representatives.items()
        }
        interned = {node: copies[class_ids[node]] for node in nodes}
        for class_id, copy in copies.items():
            copy.operands = tuple(interned[node] for node in representatives[class_id].operands)
            key = build_structural_key(copy.operator, copy.argument, copy.operands)
            self._interned[key] = copy
        return interned

    def is_satisfied(self, constraint: Constraint, value: Any) -> bool:
        """Evaluate `constraint` for `value`. Raises UnsupportedSchemaError at an opaque one."""
        # Candidates share their members, which are never mutated.
        key = constraint, id(value)
        if (entry := self._verdicts.get(key)) is None:
            self.check_deadline()
            entry = self._evaluate_constraint(constraint, value), value
            if len(self._verdicts) >= _MAX_CACHED_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = entry
        return entry[0]

    def _evaluate_constraint(self, constraint: Constraint, value: Any) -> bool:
        argument, operands, kind = constraint.argument, constraint.operands, get_kind(value)
        if not constraint.applies_to(kind):
            return True
        is_satisfied = self.is_satisfied
        match constraint.operator:
            case "all":
                return all(is_satisfied(operand, value) for operand in operands)
            case "any":
                return any(is_satisfied(operand, value) for operand in operands)
            case "one":
                return sum(is_satisfied(operand, value) for operand in operands) == 1
            case "not":
                return not is_satisfied(operands[0], value)
            case "if":
                return not is_satisfied(operands[0], value) or is_satisfied(operands[1], value)
            case "type":
                return kind in argument
            case "enum":
                return to_canonical_json(value) in argument
            case "string" | "number":
                return compile_predicate(argument)(value)
            case "min_size":
                return bool(len(value) >= argument[1])
            case "max_size":
                return bool(len(value) <= argument[1])
            case "required":
                return argument in value
            case "property" | "properties" | "item" | "items":
                keys = self.select_keys(constraint, value)
                return all(is_satisfied(operands[-1], value[key]) for key in keys)
            case "generated_name":
                return True
            case "unique":
                return len(set(map(to_canonical_json, value))) == len(value)
            case "count":
                return bool(sum(is_satisfied(operands[0], item) for item in value) >= argument)
        raise UnsupportedSchemaError

    def may_satisfy(self, assertions: Iterable[Assertion], value: Any) -> bool:
        """Return False only if `value` provably violates one of `assertions`."""
        for constraint, expected in assertions:
            try:
                if self.is_satisfied(constraint, value) != expected:
                    return False
            except UnsupportedSchemaError:
                continue
        return True

    def select_keys(self, constraint: Constraint, container: Any) -> Iterable[Any]:
        """Return the names or indexes in `container` that a member constraint applies to."""
        argument = constraint.argument
        if constraint.operator == "properties":
            return [name for name in container if self.is_satisfied(constraint.operands[0], name)]
        if constraint.operator == "property":
            return [argument] if argument in container else []
        stop = argument + 1 if constraint.operator == "item" else None
        return range(len(container))[argument:stop]

    def get_tags(self, constraint: Constraint) -> dict[str, frozenset[str]]:
        """Return the properties that `constraint` restricts to an enum, with their values."""
        if constraint not in self._tags:
            self._tags[constraint] = {
                member.argument: enum.argument
                for member in collect_conjuncts(constraint)
                if member.operator == "property"
                for enum in collect_conjuncts(member.operands[0])
                if enum.operator == "enum"
            }
        return self._tags[constraint]

    def find_discriminator(self, union: Constraint) -> str | None:
        """Return a property whose value selects at most one object branch of `union`."""
        if union not in self._discriminators:
            branch_tags = [
                self.get_tags(branch)
                for branch in union.operands
                if "object" in self.get_allowed_kinds(branch)
            ]
            self._discriminators[union] = (
                next(_iter_disjoint_tags(branch_tags), None) if len(branch_tags) > 1 else None
            )
        return self._discriminators[union]

    def get_allowed_kinds(self, constraint: Constraint) -> frozenset[str]:
        """Return the kinds that no `type` conjunct of `constraint` excludes."""
        if constraint not in self._allowed_kinds:
            conjuncts = collect_conjuncts(constraint)
            kind_sets = (node.argument for node in conjuncts if node.operator == "type")
            self._allowed_kinds[constraint] = frozenset(KINDS).intersection(*kind_sets)
        return self._allowed_kinds[constraint]

    def get_known_tags(self, assignment: Assignment) -> Tags:
        """Return the tags that every object that satisfies `assignment` has."""
        present_names = get_present_names(assignment)
        return frozenset(
            tag
            for node, expected in assignment.items()
            if expected and node.operator == "property" and node.argument in present_names
            for tag in self.get_tags(node).items()
        )

    def allows_tags(self, constraint: Constraint, tags: Tags) -> bool:
        """Return False if no object with `tags` can satisfy `constraint`."""
        allowed = self.get_tags(constraint)
        return not any(
            name in allowed and allowed[name].isdisjoint(values) for name, values in tags
        )


def _iter_disjoint_tags(branch_tags: list[dict[str, frozenset[str]]]) -> Iterator[str]:
    """Yield the tag names that all branches have, with no value in two branches."""
    for name in branch_tags[0]:
        if all(name in tags for tags in branch_tags):
            values = [value for tags in branch_tags for value in tags[name]]
            if len(values) == len(set(values)):
                yield name


def build_structural_key(operator: str, argument: Any, operands: Iterable[Any]) -> tuple[Any, ...]:
    """Return a key that is equal for constraints that differ at most in an irrelevant order."""
    is_unordered = operator in ("all", "any")
    return operator, argument, frozenset(operands) if is_unordered else tuple(operands)


def unwrap_single_operand(constraint: Constraint) -> Constraint:
    """Skip `all` nodes with one operand, which a `$ref` or a one-keyword schema produces."""
    visited = set()
    while (
        constraint.operator == "all" and len(constraint.operands) == 1 and constraint not in visited
    ):
        visited.add(constraint)
        constraint = constraint.operands[0]
    return constraint
