"""Polling with a timeout."""

import time
from collections.abc import Callable


def wait_until[T](condition: Callable[[], T], description: str = "", timeout: float = 30) -> T:
    """Call `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    interval = 0.005
    while not (result := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__
            subject = description or f"{code.co_filename}:{code.co_firstlineno}"
            raise TimeoutError(f"timed out after {timeout} s waiting for {subject}")
        time.sleep(interval)
        interval = min(interval * 1.5, 0.1)
    return result
