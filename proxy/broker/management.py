"""A client of RabbitMQ's management HTTP API, with the login and TLS settings of `broker`.

Import this module with `lazy import`: aiohttp costs 9 MiB.
"""

import base64
from enum import StrEnum
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from proxy.broker.endpoints import describe_connect_error, read_password
from proxy.broker.errors import BrokerError
from proxy.config.broker import BrokerSettings
from proxy.config.tls import TlsSettings

REQUEST_TIMEOUT = 10.0
MAX_RESPONSE_BYTES = 32 * 2**20


class ManagementFailure(StrEnum):
    """Why a management API request failed."""

    UNREACHABLE = "unreachable"
    """No response, or a 5xx status. A write may or may not have been applied."""
    UNAUTHORIZED = "unauthorized"
    """A wrong login, or a missing tag or permission."""
    NOT_FOUND = "not_found"
    REFUSED = "refused"
    """The API understood the request and refused it."""
    INVALID_RESPONSE = "invalid_response"


class ManagementError(Exception):
    """A failed management API request. The text contains no credentials."""

    def __init__(self, failure: ManagementFailure, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.failure = failure
        self.status = status
        """The HTTP status, or 0 if there was no response."""

    @property
    def is_specific_to_resource(self) -> bool:
        """Whether a request for another resource may succeed."""
        return self.failure in (ManagementFailure.NOT_FOUND, ManagementFailure.REFUSED)


class QueueInfo(msgspec.Struct, frozen=True):
    """A queue as the API reports it."""

    name: str
    type: str = "classic"
    arguments: dict[str, Any] = {}
    policy: str | None = None
    operator_policy: str | None = None
    effective_policy_definition: dict[str, Any] | tuple[()] | None = None
    """None if the API does not report it yet. Some versions send `[]` for an empty definition."""


class BindingInfo(msgspec.Struct, frozen=True):
    """A binding as the API reports it."""

    source: str
    destination: str
    destination_type: str
    routing_key: str
    arguments: dict[str, Any] = {}
    properties_key: str = ""
    """The last path segment of the binding's own resource."""


class _ErrorResponse(msgspec.Struct):
    error: str
    reason: Any = ""


class ManagementClient:
    """Sends requests to `broker.management_url`. Its methods raise ManagementError.

    Each request has its own connection, so there is nothing to close, and rotated passwords and
    certificates take effect immediately.
    """

    def __init__(self, settings: BrokerSettings) -> None:
        assert settings.management_url
        self._settings = settings
        self.url = str(URL(settings.management_url)).rstrip("/").removesuffix("/api")
        self.vhost = settings.vhost

    async def verify_vhost(self) -> None:
        """Raise ManagementError if the URL or the virtual host is wrong.

        Other requests cannot tell that from a missing resource, because both get a 404.
        """
        if await self.get_json(list[Any], "policies", self.vhost) is None:
            text = f"{self.url} has no virtual host {self.vhost!r}; check broker.management_url"
            raise ManagementError(ManagementFailure.NOT_FOUND, text, 404)

    async def get_queue(self, name: str) -> QueueInfo | None:
        """Return the queue `name`, or None if it does not exist."""
        # The statistics database lags by several seconds, and `disable_stats` bypasses it.
        path = "queues", self.vhost, name
        queue = await self.get_json(QueueInfo, *path, disable_stats="true")
        if queue and queue.effective_policy_definition is None:
            return await self.get_json(QueueInfo, *path)
        return queue

    async def list_queue_bindings(self, name: str) -> list[BindingInfo]:
        """Return the bindings whose destination is the queue `name`."""
        return await self.get_json(list[BindingInfo], "queues", self.vhost, name, "bindings") or []

    async def get_json[T](self, response_type: type[T], *path: str, **query: str) -> T | None:
        """Fetch and decode `/api/<path>`. Return None if the resource does not exist."""
        try:
            body = await self.send_request("GET", *path, query=query)
        except ManagementError as error:
            if error.failure is ManagementFailure.NOT_FOUND:
                return None
            raise
        try:
            return msgspec.json.decode(body, type=response_type)
        except ValueError, RecursionError:
            raise self._create_invalid_response_error(200) from None

    async def send_request(
        self, method: str, *path: str, body: object = None, query: dict[str, str] | None = None
    ) -> bytes:
        """Send `body` as JSON to `/api/<path>`, and return the response body.

        Each item of `path` is one unescaped segment.
        """
        # The server resolves these even when percent-encoded, which would address another resource.
        if unaddressable := {"", ".", ".."}.intersection(path):
            text = f"the management API cannot address the name {unaddressable.pop()!r}"
            raise ManagementError(ManagementFailure.REFUSED, text)
        url = "/".join([self.url, "api", *(quote(segment, safe="") for segment in path)])
        if query:
            url += f"?{urlencode(query)}"
        try:
            status, content = await self._fetch_response(method, URL(url, encoded=True), body)
        except BrokerError as error:
            raise ManagementError(ManagementFailure.UNAUTHORIZED, str(error)) from None
        except (OSError, aiohttp.ClientError) as error:
            text = f"{self.url}: {_describe_transport_error(error)}"
            raise ManagementError(ManagementFailure.UNREACHABLE, text) from None
        if not 200 <= status < 300:
            raise self._create_status_error(status, content)
        return content

    async def _fetch_response(self, method: str, url: URL, body: object) -> tuple[int, bytes]:
        settings = self._settings
        credentials = f"{settings.user}:{read_password(settings, URL(settings.url[0]))}"
        headers = {
            "Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}",
            "Content-Type": "application/json",
        }
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT)) as session,
            session.request(
                method,
                url,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                allow_redirects=False,
                ssl=url.scheme == "http" or (settings.tls or TlsSettings()).get_ssl_context(),
            ) as response,
        ):
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise OSError(f"the response exceeds {MAX_RESPONSE_BYTES >> 20} MiB")
            return response.status, bytes(content)

    def _create_status_error(self, status: int, content: bytes) -> ManagementError:
        text = f"{self.url}: HTTP {status}"
        if status >= 500:
            return ManagementError(ManagementFailure.UNREACHABLE, text, status)
        try:
            reason = msgspec.json.decode(content, type=_ErrorResponse).reason
        except ValueError, RecursionError:
            if status not in (401, 403):
                return self._create_invalid_response_error(status)
            reason = ""
        text += f" {reason!r:.300}" if reason else ""
        if status in (401, 403):
            user = self._settings.user
            text += f"; check the password, `management` tag and permissions of user {user!r}"
            return ManagementError(ManagementFailure.UNAUTHORIZED, text, status)
        failure = ManagementFailure.NOT_FOUND if status == 404 else ManagementFailure.REFUSED
        return ManagementError(failure, text, status)

    def _create_invalid_response_error(self, status: int) -> ManagementError:
        text = f"{self.url}: HTTP {status}, but not a management API response"
        return ManagementError(
            ManagementFailure.INVALID_RESPONSE, f"{text}; check broker.management_url", status
        )


def _describe_transport_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no response within {REQUEST_TIMEOUT:g} s"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {describe_connect_error(error.args[-1])}"
    if isinstance(error, aiohttp.ClientError):
        # The exception's message may contain the Authorization header.
        return f"the connection failed ({type(error).__name__})"
    return str(error)
