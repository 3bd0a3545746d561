"""Runs the installed command, and measures its time and memory."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from testkit.gate_process import COMMAND

# Linux counts the memory of the parent at `exec` in the child's peak, so the parent must be small.
_LAUNCHER = """\
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.perf_counter() - start_time
print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ResultError(Exception):
    """A command did not produce the expected result, so its time is meaningless."""


class Measurement(NamedTuple):
    """The cost of one operation. The memory is that of its largest process."""

    seconds: float
    cpu_seconds: float
    peak_mib: float


class Case(NamedTuple):
    """A row of the table. `measure` takes an empty directory and a size."""

    feature: str
    usual_size: int
    unit: str
    measure: Callable[[Path, int], Measurement]


def run_command(directory: Path, *arguments: str, exit_code: int = 0) -> tuple[Measurement, str]:
    """Run `amqp-gate` in `directory`, and return its cost and output. Raises ResultError."""
    command = [sys.executable, "-I", "-S", "-c", _LAUNCHER, COMMAND, *arguments]
    process = subprocess.run(
        command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if process.returncode != exit_code:
        output = (process.stdout + process.stderr)[-2000:]
        raise ResultError(f"{arguments[0]} exited with {process.returncode}:\n{output}")
    return Measurement(*map(float, process.stderr.splitlines()[-1].split())), process.stdout


def assert_equal(subject: str, actual: object, expected: object) -> None:
    """Raise ResultError unless `actual` equals `expected`."""
    if actual != expected:
        raise ResultError(f"{subject} is {actual!r}, expected {expected!r}")
