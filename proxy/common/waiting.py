"""Waiting with a timeout."""

import asyncio
import contextlib
from time import monotonic


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    """Wait up to `timeout` seconds (None: no limit) for `event`, and return whether it is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


class Deadline:
    """A point on the monotonic clock, `seconds` after its creation."""

    def __init__(self, seconds: float) -> None:
        self._expires_at = monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, or 0 once it has passed."""
        return max(0.0, self._expires_at - monotonic())

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed."""
        return monotonic() >= self._expires_at
