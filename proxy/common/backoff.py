"""Exponential backoff between retries."""

import asyncio
import random


class ExponentialBackoff:
    """A delay, in seconds, that doubles after each retry up to `max_delay`."""

    def __init__(self, initial_delay: float = 0.1, max_delay: float = 5.0) -> None:
        self._initial_delay = initial_delay
        self._max_delay = max_delay
        self._delay = initial_delay

    async def wait_before_retry(self, max_delay: float | None = None) -> None:
        """Sleep for the current delay, then double it. `max_delay` overrides the limit once.

        The sleep is up to 25% shorter, so that clients that failed together do not retry together.
        """
        await asyncio.sleep(self._delay * random.uniform(0.75, 1))
        self._delay = min(self._delay * 2, max_delay or self._max_delay)

    def reset_delay(self) -> None:
        """Return to the initial delay."""
        self._delay = self._initial_delay
