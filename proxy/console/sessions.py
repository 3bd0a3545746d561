"""Logins, their rate limit, and browser sessions. All state is in memory."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from cachetools import TTLCache

from proxy.config.settings import Settings
from proxy.console.access import BrokerUser
from proxy.console.errors import RequestError
from proxy.telemetry.logs import log

MAX_SESSION_SECONDS = 12 * 3600
LOCKOUT_SECONDS = 60
MAX_FAILURES_PER_USER = 5
MAX_FAILURES_PER_ADDRESS = 30
_MAX_CONCURRENT_LOGINS = 4
_MAX_SESSION_COUNT = 1000
_MAX_FAILURE_KEYS = 10_000
_MAX_USER_NAME_LENGTH = 255


class Authenticator:
    """Checks logins with the broker, and limits the failures of each client address."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._failure_counts = TTLCache[tuple[str, ...], int](_MAX_FAILURE_KEYS, LOCKOUT_SECONDS)
        # Without this bound, concurrent attempts would all pass the limit before one is counted.
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LOGINS)

    async def authenticate_user(
        self, name: str, password: str, address: str, *, is_local: bool
    ) -> BrokerUser:
        """Return the user. Raises RequestError with 401 or 429, or BrokerError."""
        logged_name = name[:_MAX_USER_NAME_LENGTH]
        limits = {
            (address,): MAX_FAILURES_PER_ADDRESS,
            (address, logged_name): MAX_FAILURES_PER_USER,
        }
        async with self._semaphore:
            if any(self._failure_counts.get(key, 0) >= limit for key, limit in limits.items()):
                raise RequestError(
                    HTTPStatus.TOO_MANY_REQUESTS,
                    f"Too many failed logins. Try again in {LOCKOUT_SECONDS} seconds.",
                )
            try:
                # The broker sees the console's address, so it cannot apply this rule itself.
                if name == "guest" and not is_local:
                    raise RequestError(
                        HTTPStatus.UNAUTHORIZED, "User 'guest' can only log in via localhost."
                    )
                user = BrokerUser(self._settings, name, password)
                await user.get_readable_queues()
            except RequestError:
                for key in limits:
                    self._failure_counts[key] = self._failure_counts.get(key, 0) + 1
                log.warning("console login refused", by=logged_name, address=address)
                raise
        return user


@dataclass
class Session:
    """A logged-in browser. It holds the password, which every permission check needs."""

    user: BrokerUser
    id: str = field(default_factory=secrets.token_urlsafe)
    csrf_token: str = field(default_factory=secrets.token_urlsafe)
    start_time: float = field(default_factory=time.monotonic)


class SessionStore:
    """Sessions expire after `idle_timeout` seconds without a request, or MAX_SESSION_SECONDS."""

    def __init__(self, idle_timeout: float) -> None:
        self._sessions = TTLCache[str, Session](_MAX_SESSION_COUNT, idle_timeout)

    def create_session(self, user: BrokerUser) -> Session:
        """Start a session with a new id."""
        session = Session(user)
        self._sessions[session.id] = session
        return session

    def resume_session(self, session_id: str) -> Session | None:
        """Return the session and restart its idle timeout, or return None if it has expired."""
        session = self._sessions.pop(session_id, None)
        if session is None or time.monotonic() - session.start_time > MAX_SESSION_SECONDS:
            return None
        self._sessions[session_id] = session
        return session

    def delete_session(self, session_id: str) -> None:
        """End the session, if it exists."""
        self._sessions.pop(session_id, None)
