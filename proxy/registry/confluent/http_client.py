"""HTTP requests to a Confluent-compatible registry, with authentication, rate limit and retries."""

import asyncio
import base64
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from proxy.config.registry import RegistrySettings
from proxy.registry.confluent.response_cache import ResponseCache
from proxy.registry.errors import RegistryError
from proxy.schemas.json_parser import MAX_SCHEMA_BYTES

PAGE_SIZE = 1000
_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)
"""Subject, version and schema not found."""
_RETRY_DELAYS = (0.1, 0.4)
_MAX_RETRY_DELAY = 2.0
"""A request fails instead of being retried if `Retry-After` exceeds this many seconds."""
_MAX_RETRY_AFTER = 60.0
_BURST_SECONDS = 0.5
"""A burst may use the unused request allowance of this many seconds."""
_MAX_RESPONSE_BYTES = 2 * MAX_SCHEMA_BYTES
_MAX_LIST_ITEMS = 200_000


class UnexpectedResponseError(RegistryError):
    """The server responded with an error status, or with a body that is not the API's."""

    def __init__(self, url: str, status: int) -> None:
        hint = ""
        if status in (401, 403):
            hint = "; check the registry's username, password or token"
        elif status < 400 or status == 404:
            hint = ", but not a schema registry response; check registry.url"
        super().__init__(f"{url}: HTTP {status}{hint}", unreachable=True)
        self.status = status


def is_forbidden(error: RegistryError) -> bool:
    """Return whether the registry accepted the credentials but denied access to one resource."""
    return isinstance(error, UnexpectedResponseError) and error.status == 403


def is_unauthorized(error: RegistryError | None) -> bool:
    """Return whether the registry rejected the credentials."""
    return isinstance(error, UnexpectedResponseError) and error.status == 401


class _ErrorResponse(msgspec.Struct):
    error_code: int = msgspec.field(name="error_code", default=0)


def _read_secret(value: str | None, file: Path | None) -> str | None:
    if file:
        return file.read_text("utf-8-sig").strip()
    return value.strip() if value else None


class RegistryHttpClient:
    """Sends GET requests to `registry.url`. The session is opened on first use."""

    def __init__(self, settings: RegistrySettings, cache: ResponseCache | None = None) -> None:
        """Each successful response is written to `cache`."""
        self._settings = settings
        self._cache = cache
        self._configured_url = URL(settings.url or "")
        self.url = str(self._configured_url.with_user(None)).rstrip("/")
        """The base URL without credentials, which is safe to log."""
        self._session: aiohttp.ClientSession | None = None
        self._request_interval = 1 / settings.requests_per_second
        self._next_request_time = 0.0

    @property
    def is_rate_limited(self) -> bool:
        """Whether the rate limit would delay the next request."""
        return self._next_request_time > time.monotonic()

    async def close(self) -> None:
        """Close the session. A later request opens a new one."""
        if self._session:
            await self._session.close()
            self._session = None

    async def get_json[T](self, response_type: type[T], *path: object, query: str = "") -> T | None:
        """Fetch and decode the resource with these `path` segments.

        Return None if the registry reports that it does not exist. Raise RegistryError otherwise.
        """
        segments = (quote(str(segment), safe="") for segment in path)
        url = URL("/".join([self.url, *segments]) + query, encoded=True)
        for delay in (*_RETRY_DELAYS, 0):
            status, retry_after, body = await self._send_request(url)
            if status not in (408, 429) and status < 500:
                break
            if retry_after.isdecimal():
                requested_delay = min(float(retry_after), _MAX_RETRY_AFTER)
                resume_time = time.monotonic() + requested_delay
                self._next_request_time = max(self._next_request_time, resume_time)
                if requested_delay > _MAX_RETRY_DELAY:
                    break
            await asyncio.sleep(delay)
        try:
            if status == 200:
                response = msgspec.json.decode(body, type=response_type)
                if self._cache:
                    self._cache.write_response(url, body)
                return response
            if status == 404:
                error_code = msgspec.json.decode(body, type=_ErrorResponse).error_code
                if error_code in _NOT_FOUND_ERROR_CODES:
                    if self._cache:
                        self._cache.delete_response(url)
                    return None
        except ValueError, RecursionError:
            pass
        raise UnexpectedResponseError(self.url, status)

    async def get_all_pages[T](
        self, item_type: type[T], *path: str, last_item: T | None = None
    ) -> list[T] | None:
        """Fetch a paginated list, as `get_json` does. Stop early once it contains `last_item`.

        The server may return short pages or ignore the pagination parameters.
        """
        items: dict[T, None] = {}
        page_type: Any = list[item_type]  # type: ignore[valid-type]
        while last_item not in items:
            offset = len(items)
            page = await self.get_json(
                page_type, *path, query=f"?offset={offset}&limit={PAGE_SIZE}"
            )
            if page is None:
                return None
            items.update(dict.fromkeys(page))
            if len(items) == offset:
                break
            if len(items) > _MAX_LIST_ITEMS:
                cause = f"lists more than {_MAX_LIST_ITEMS} subjects or versions"
                raise RegistryError(f"{self.url}: {cause}", unreachable=True)
        return list(items)

    async def _send_request(self, url: URL) -> tuple[int, str, bytes]:
        """Return the response's status, `Retry-After` header and body."""
        now = time.monotonic()
        send_time = max(self._next_request_time, now - _BURST_SECONDS)
        self._next_request_time = send_time + self._request_interval
        await asyncio.sleep(send_time - now)
        try:
            session = self._session or self._open_session()
            headers = self._build_headers()
            async with session.get(url, headers=headers, allow_redirects=False) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_RESPONSE_BYTES:
                        raise OSError(f"the response exceeds {_MAX_RESPONSE_BYTES >> 20} MiB")
                return response.status, response.headers.get("Retry-After", ""), bytes(body)
        except TimeoutError:
            cause = f"no response within {self._settings.timeout:g} s"
        except OSError as error:
            cause = str(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                cause = f"cannot connect: {error.args[-1]}"
        except aiohttp.ClientError as error:
            # The exception's message may contain the Authorization header.
            cause = f"the connection failed ({type(error).__name__})"
        except ValueError:
            cause = "the password, token or header is not one line of text"
        # OpenSSL's error text. A new session reloads the certificate files, which may have rotated.
        if self._session and url.scheme == "https" and "SSL" in cause:
            await self.close()
        raise RegistryError(f"{self.url}: {cause}", unreachable=True)

    def _open_session(self) -> aiohttp.ClientSession:
        uses_tls = self._configured_url.scheme == "https"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=self._settings.tls.get_ssl_context() if uses_tls else True
            ),
            timeout=aiohttp.ClientTimeout(total=self._settings.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._session

    def _build_headers(self) -> dict[str, str]:
        settings, url = self._settings, self._configured_url
        headers = {"Accept": "application/vnd.schemaregistry.v1+json, application/json"}
        headers |= settings.headers
        username = url.user if settings.username is None else settings.username
        if token := _read_secret(settings.token, settings.token_file):
            headers["Authorization"] = f"Bearer {token}"
        elif username is not None:
            password = _read_secret(settings.password, settings.password_file) or url.password
            credentials = f"{username}:{password or ''}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        return headers


class OfflineRegistryClient(RegistryHttpClient):
    """Answers requests from a ResponseCache, without using the network."""

    def __init__(self, settings: RegistrySettings, cache: ResponseCache) -> None:
        super().__init__(settings)
        self._stored_responses = cache

    async def _send_request(self, url: URL) -> tuple[int, str, bytes]:
        if (body := self._stored_responses.read_response(url)) is None:
            raise RegistryError(f"{self.url}: the response is not cached", unreachable=True)
        return 200, "", body
