"""The result types of the constraint solver."""

import json
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

MAX_EXAMPLE_LENGTH = 2_000_000
"""In characters. A violation that requires a longer example is undecided."""


class NoSolution(Enum):
    """The reason why the solver returned no value."""

    UNSATISFIABLE = auto()
    """The solver proved that no value exists."""
    UNKNOWN = auto()
    """The solver found neither a value nor a proof."""


class Solution(NamedTuple):
    """A value that satisfies the assertions, and the approximate length of its JSON text."""

    value: Any
    size: int

    @classmethod
    def from_value(cls, value: Any) -> Solution:
        """Wrap `value` and measure its size."""
        return cls(value, len(json.dumps(value)))


SolverResult = Solution | NoSolution


def find_first_solution(results: Iterable[SolverResult]) -> SolverResult:
    """Return the first solution. Without one, return UNSATISFIABLE only if all results are."""
    failure = NoSolution.UNSATISFIABLE
    for result in results:
        if isinstance(result, Solution):
            return result
        if result is NoSolution.UNKNOWN:
            failure = result
    return failure
