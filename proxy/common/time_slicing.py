"""Runs long computations on the event loop in time slices, so that I/O continues."""

import asyncio
import time
from collections.abc import Iterable

_SLICE_SECONDS = 0.003


async def collect_cooperatively[T](steps: Iterable[T]) -> list[T]:
    """Return the items of `steps` as a list, yielding to the event loop after each time slice.

    Each step must be short. A worker thread would make the loop wait for the GIL at every read.
    """
    results, slice_end = [], time.monotonic() + _SLICE_SECONDS
    for result in steps:
        results.append(result)
        if time.monotonic() > slice_end:
            await asyncio.sleep(0)
            slice_end = time.monotonic() + _SLICE_SECONDS
    return results
