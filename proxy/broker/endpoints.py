"""The nodes of the cluster, and failover between them."""

import asyncio
import os
from collections.abc import Awaitable, Callable

from yarl import URL

from proxy.broker.errors import BrokerError, PauseCause
from proxy.config.address import Address
from proxy.config.broker import BrokerSettings
from proxy.config.tls import TlsSettings

CONNECT_TIMEOUT = 10.0


def get_host_and_port(url: URL) -> Address:
    """Return the address in `url`, with the scheme's default port if it has none."""
    return Address(url.raw_host or "", url.port or (5671 if url.scheme == "amqps" else 5672))


def read_password(settings: BrokerSettings, url: URL) -> str:
    """Return the content of `password_file`, else the password in `url`. Raises BrokerError."""
    if not settings.password_file:
        return url.password or "guest"
    try:
        return settings.password_file.read_text("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise BrokerError(
            PauseCause.LOGIN_REFUSED, f"cannot read password_file: {reason}"
        ) from None


async def open_socket[P: asyncio.BaseProtocol](
    settings: BrokerSettings, url: URL, protocol_factory: Callable[[], P]
) -> tuple[asyncio.Transport, P]:
    """Open a TCP or TLS connection to `url`. Raises OSError.

    Each call reloads the certificates, so that rotated ones take effect.
    """
    context = (settings.tls or TlsSettings()).get_ssl_context() if url.scheme == "amqps" else None
    return await asyncio.get_running_loop().create_connection(
        protocol_factory, *get_host_and_port(url), ssl=context
    )


def describe_connect_error(error: BaseException) -> str:
    """Return the reason for a failed connection attempt."""
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or f"timed out after {CONNECT_TIMEOUT:g} s"


class EndpointList:
    """The URLs of the cluster's nodes, with the most recently failed one last."""

    def __init__(self, settings: BrokerSettings) -> None:
        self.urls = tuple(URL(url) for url in settings.url)
        self._settings = settings

    def mark_failed(self, failed_url: URL) -> None:
        """Move `failed_url` to the end of the list."""
        self.urls = (*(url for url in self.urls if url != failed_url), failed_url)

    async def connect_with_failover[T](self, connect: Callable[[URL], Awaitable[T]]) -> T:
        """Call `connect` with each URL in turn, and return the first result.

        If every call raises BrokerError, raises one that lists the errors.
        """
        errors = []
        for url in self.urls:
            try:
                return await connect(url)
            except BrokerError as error:
                self.mark_failed(url)
                errors.append(error)
        is_login_refused = any(error.cause is PauseCause.LOGIN_REFUSED for error in errors)
        cause = PauseCause.LOGIN_REFUSED if is_login_refused else PauseCause.UNREACHABLE
        raise BrokerError(cause, "; ".join(map(str, errors)))

    async def open_first_socket(self, protocol_factory: Callable[[], asyncio.Protocol]) -> None:
        """Connect a protocol to the first reachable node, with no handshake. Raises BrokerError."""

        async def connect_to_node(url: URL) -> None:
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await open_socket(self._settings, url, protocol_factory)
            except OSError as error:
                text = f"{get_host_and_port(url)}: {describe_connect_error(error)}"
                raise BrokerError(PauseCause.UNREACHABLE, text) from None

        await self.connect_with_failover(connect_to_node)
