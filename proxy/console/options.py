"""The options of the console's HTTP server."""

import ssl
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

from proxy.config.address import Address


@dataclass(frozen=True, kw_only=True)
class ConsoleOptions:
    """The validated command-line options of `amqp-gate console`."""

    listen: Address
    allowed_hosts: frozenset[str]
    """Lower-case host names that are accepted in addition to the listener's own."""
    path_prefix: str
    """Empty, or a path with a leading slash and no trailing slash."""
    trusted_proxies: tuple[IPv4Network | IPv6Network, ...]
    session_timeout: float
    ssl_context: ssl.SSLContext | None
