"""Checks of a request's host, origin and client address, and the security response headers."""

from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address

from aiohttp import web

from proxy.console.errors import RequestError
from proxy.console.options import ConsoleOptions

SECURITY_HEADERS = frozendict(
    {
        "Content-Security-Policy": (
            "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
            "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "X-Frame-Options": "DENY",
        "Referrer-Policy": "same-origin",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Cache-Control": "no-store",
        "Server": "amqp-gate",
    }
)
_LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})
_PROXY_HEADER_PREFIXES = (
    "forwarded",
    "x-forwarded-",
    "x-real-ip",
    "x-original-",
    "x-envoy-",
    "via",
)


def _parse_ip_address(text: str | None) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address((text or "").strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _get_host_name(request: web.Request) -> str:
    host = request.headers.get("Host", "").lower()
    name, separator, port = host.rpartition(":")
    return (name if separator and port.isdecimal() else host).strip("[]")


def check_host(request: web.Request, options: ConsoleOptions) -> None:
    """Raise RequestError for an unknown Host header, which prevents DNS rebinding."""
    local_host = request.get_extra_info("sockname", ("",))[0]
    host = _get_host_name(request)
    if host not in {*_LOOPBACK_HOSTS, *options.allowed_hosts, options.listen.host, local_host}:
        raise RequestError(
            HTTPStatus.BAD_REQUEST,
            f"The Host header {host!r} is not allowed. Add it with --allow-host.",
        )


def check_origin(request: web.Request) -> None:
    """Raise RequestError if a browser sent `request` on behalf of another origin."""
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        is_allowed = fetch_site in ("same-origin", "none")
    else:
        origin = request.headers.get("Origin")
        is_allowed = origin is None or origin.partition("://")[2] == request.headers.get("Host")
    if not is_allowed:
        raise RequestError(HTTPStatus.FORBIDDEN, "The request comes from another origin.")


def is_local_request(request: web.Request, options: ConsoleOptions) -> bool:
    """Return whether the client is on this machine, and no proxy can have forwarded `request`."""
    peer = _parse_ip_address(request.remote)
    return (
        peer is not None
        and peer.is_loopback
        and _get_host_name(request) in _LOOPBACK_HOSTS
        and not any(name.lower().startswith(_PROXY_HEADER_PREFIXES) for name in request.headers)
        # These options imply a proxy, which may rewrite the Host header and add no other.
        and not (options.allowed_hosts or options.trusted_proxies or options.path_prefix)
    )


def get_client_address(request: web.Request, options: ConsoleOptions) -> str:
    """Return the peer's address, or the nearest one in X-Forwarded-For that is not trusted."""
    hops = ",".join(request.headers.getall("X-Forwarded-For", ())).split(",")
    address = _parse_ip_address(request.remote)
    while address and hops and any(address in network for network in options.trusted_proxies):
        address = _parse_ip_address(hops.pop()) or address
    return str(address)
