"""Broker connection settings."""

import re
from typing import Annotated, override

from yarl import URL

from proxy.config.field_types import (
    Duration,
    File,
)
from proxy.config.model import Bounds, SettingsModel, ValueFormat, parse_string
from proxy.config.tls import TlsSettings

_DEFAULT_HEARTBEAT, _MAX_HEARTBEAT = 10.0, 3600
_TLS_QUERY_PARAMETERS = {
    "cafile",
    "cacertfile",
    "capath",
    "cadata",
    "certfile",
    "keyfile",
    "no_verify_ssl",
}


def _validate_url(value: str) -> str:
    # The URL may contain a password, so error messages must not quote it.
    try:
        url = URL(value)
    except ValueError:
        raise ValueError("invalid URL; percent-encode any / # ? or @ in the password") from None
    if url.scheme not in ("amqp", "amqps") or not url.host:
        raise ValueError(
            "expected amqp://HOST or amqps://HOST, with an optional user, port and vhost"
        )
    if url.fragment or "@" in url.raw_path_qs:
        raise ValueError("percent-encode any / # ? or @ in the password and the virtual host")
    if _TLS_QUERY_PARAMETERS & url.query.keys():
        raise ValueError("set certificates under broker.tls, not in the URL")
    if url.query.keys() - {"auth", "heartbeat"}:
        raise ValueError("the URL's query may contain only auth and heartbeat")
    for heartbeat in url.query.getall("heartbeat", []):
        if not (re.fullmatch("[0-9]{1,4}", heartbeat) and 1 <= int(heartbeat) <= _MAX_HEARTBEAT):
            raise ValueError(
                f"heartbeat in the URL must be 1 to {_MAX_HEARTBEAT} seconds; "
                "the gate needs heartbeats to detect a lost connection"
            )
    return value


def _validate_management_url(value: str) -> str | None:
    if not value:
        return None
    try:
        url = URL(value)
    except ValueError:
        url = URL()
    if "@" in value:
        raise ValueError("remove the login: the gate uses the login of broker.url")
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError(
            "expected http://HOST:PORT or https://HOST:PORT, with an optional path prefix"
        )
    return value


def _parse_vhost(url: str) -> str:
    return URL(url).path[1:] or "/"


def _parse_urls(value: object) -> list[str]:
    if not (urls := value if isinstance(value, list) else [value]):
        raise ValueError("must not be empty")
    return [_validate_url(parse_string(url)) for url in urls]


_URLS_FORMAT = ValueFormat(
    _parse_urls,
    "string, or list of string",
    frozendict(items=frozendict(type="string"), type=("string", "array")),
)


class BrokerSettings(SettingsModel):
    url: Annotated[list[str], _URLS_FORMAT]
    """An `amqp://` or `amqps://` URL, or a list of URLs for the nodes of one cluster. Add
    `?auth=external` to authenticate with the client certificate."""
    management_url: Annotated[str, _validate_management_url] | None = None
    """The URL of the management API, such as `http://rabbitmq:15672`, from which the gate reads
    policies and bindings. It uses the login and `tls` of `broker`, and the user needs the
    `management` tag. An empty string means not set."""
    username: str | None = None
    """Overrides the user name in the URL."""
    password_file: File | None = None
    """A file whose content overrides the password in the URL. The gate rereads it for each
    connection attempt."""
    tls: TlsSettings | None = None
    """Certificates for `amqps://` and `https://`. The gate rereads them for each connection
    attempt."""
    heartbeat: Annotated[Duration, Bounds(1, _MAX_HEARTBEAT)] | None = None
    """The heartbeat interval, by default `10s`. The gate closes a connection that receives nothing
    for about three intervals. `?heartbeat=SECONDS` in the URL sets it too."""
    declare: bool = True
    """If `false`, the gate declares no exchanges, queues or bindings, and waits until the missing
    ones exist."""

    @override
    def check_consistency(self) -> None:
        if len({_parse_vhost(url) for url in self.url}) > 1:
            raise ValueError("all URLs must have the same virtual host")
        if self.tls and any(URL(url).scheme != "amqps" for url in self.url):
            raise ValueError(
                "tls is set, but a URL is amqp://, which is not encrypted; use amqps://"
            )
        if len(self._collect_heartbeats()) > 1:
            raise ValueError(
                "heartbeat has different values in the URLs and broker.heartbeat; set it once"
            )

    def _collect_heartbeats(self) -> set[float]:
        heartbeats = {
            float(value) for url in self.url for value in URL(url).query.getall("heartbeat", [])
        }
        return heartbeats | ({self.heartbeat} if self.heartbeat else set())

    @property
    def effective_heartbeat(self) -> float:
        """The heartbeat interval in seconds, from `heartbeat` or from the URL."""
        return next(iter(self._collect_heartbeats()), _DEFAULT_HEARTBEAT)

    @property
    def vhost(self) -> str:
        """The virtual host, which is the same in every URL."""
        return _parse_vhost(self.url[0])

    @property
    def user(self) -> str:
        """The login name: `username`, else the first URL's user, else `guest`."""
        return self.username or URL(self.url[0]).user or "guest"
