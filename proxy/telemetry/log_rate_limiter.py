"""Limits the rate of a log event that each message could cause."""

import time


class LogRateLimiter:
    """A token bucket that allows `burst` log lines at once and refills at `per_second`."""

    def __init__(self, burst: int = 50, per_second: float = 5) -> None:
        self._burst = burst
        self._per_second = per_second
        self._tokens = float(burst)
        self._last_refill_time = time.monotonic()
        self._suppressed_count = 0

    def try_acquire(self) -> dict[str, int] | None:
        """Consume a token and return extra log fields, or return None if the limit is exceeded.

        The `suppressed` field counts the lines suppressed since the previous allowed line.
        """
        now = time.monotonic()
        refill = (now - self._last_refill_time) * self._per_second
        self._tokens = min(self._burst, self._tokens + refill)
        self._last_refill_time = now
        if self._tokens < 1:
            self._suppressed_count += 1
            return None
        self._tokens -= 1
        suppressed_count, self._suppressed_count = self._suppressed_count, 0
        return {"suppressed": suppressed_count} if suppressed_count else {}
