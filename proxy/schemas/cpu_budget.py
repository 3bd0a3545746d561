"""Limits the time for which validation blocks the event loop.

A validation step runs on the event loop only if its worst case is at most MAX_STEP_SECONDS, and
only while the current iteration has used less than CPU_BUDGET_SECONDS.
"""

import math
from collections.abc import Callable
from time import perf_counter, thread_time

CPU_BUDGET_SECONDS = 0.025
MAX_STEP_SECONDS = 0.1


class CpuBudgetExceededError(Exception):
    """Validation was interrupted, or did not start, because it could block the event loop."""


class CpuBudget:
    """Measures the CPU time since the first validation in an event loop iteration."""

    def __init__(self) -> None:
        self.call_soon: Callable[[Callable[[], None]], object] | None = None
        """The event loop's `call_soon`. None disables the budget."""
        self.available_until = 0.0
        """The `perf_counter` value before which `is_exhausted` is certain to return False."""
        self._cpu_deadline = math.inf

    def is_exhausted(self) -> bool:
        """Return whether validation must wait for the next event loop iteration."""
        if self.call_soon is None or (now := perf_counter()) < self.available_until:
            return False
        cpu_time = thread_time()
        if self._cpu_deadline == math.inf:
            self._cpu_deadline = cpu_time + CPU_BUDGET_SECONDS
            self.call_soon(self._reset_deadline)
        self.available_until = now + self._cpu_deadline - cpu_time
        return cpu_time >= self._cpu_deadline

    def _reset_deadline(self) -> None:
        self.available_until, self._cpu_deadline = 0.0, math.inf
