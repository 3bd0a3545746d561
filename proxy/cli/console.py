"""The `amqp-gate console` command."""

import re
from collections.abc import Callable
from ipaddress import ip_network
from pathlib import Path
lazy import ssl

import click
from msgspec.structs import replace
lazy import uvloop

from proxy.cli.common import ExitCode, exit_with_errors, read_settings, settings_file_option
from proxy.registry.errors import RegistryError
lazy from proxy.broker.errors import BrokerError
lazy from proxy.config.address import parse_address
lazy from proxy.config.field_types import parse_duration
lazy from proxy.console.options import ConsoleOptions
lazy from proxy.console.server import run_console
lazy from proxy.telemetry.logs import configure_logs


@click.command("console")
@settings_file_option
@click.option(
    "--listen",
    default="127.0.0.1:9674",
    show_default=True,
    metavar="HOST:PORT",
    help="The address to serve on.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Accept this name in the Host header. Repeatable.",
)
@click.option("--path-prefix", metavar="PATH", help="Serve below this path, such as /amqp-gate.")
@click.option(
    "--trusted-proxy",
    "trusted_proxies",
    multiple=True,
    metavar="CIDR",
    help="Take the client's address from this proxy's X-Forwarded-For header. Repeatable.",
)
@click.option(
    "--session-timeout",
    default="30m",
    show_default=True,
    metavar="DURATION",
    help="End a session that is idle for this long.",
)
@click.option(
    "--tls-cert-file", type=Path, metavar="FILE", help="Serve HTTPS with this PEM certificate."
)
@click.option(
    "--tls-key-file",
    type=Path,
    metavar="FILE",
    help="The private key, unless the certificate file has it.",
)
def start_console(
    config: Path,
    listen: str,
    allowed_hosts: tuple[str, ...],
    path_prefix: str | None,
    trusted_proxies: tuple[str, ...],
    session_timeout: str,
    tls_cert_file: Path | None,
    tls_key_file: Path | None,
) -> None:
    """Serve the web console for dead letters, and its JSON API."""
    settings = read_settings(config)
    options = ConsoleOptions(
        listen=_parse_option("--listen", parse_address, listen),
        allowed_hosts=frozenset(
            _parse_option("--allow-host", _parse_host, host) for host in allowed_hosts
        ),
        path_prefix=_parse_option("--path-prefix", _parse_path_prefix, path_prefix or ""),
        trusted_proxies=tuple(
            _parse_option("--trusted-proxy", ip_network, text) for text in trusted_proxies
        ),
        session_timeout=_parse_option("--session-timeout", parse_duration, session_timeout),
        ssl_context=_create_ssl_context(tls_cert_file, tls_key_file),
    )
    # The audit log is written at every configured log level.
    configure_logs(replace(settings.log, level="info"))
    try:
        uvloop.run(run_console(settings, options))
    except RegistryError as error:
        exit_with_errors(ExitCode.USAGE, *error.problems)
    except BrokerError as error:
        exit_with_errors(ExitCode.USAGE, error)
    except OSError as error:
        exit_with_errors(ExitCode.USAGE, f"cannot listen on {options.listen}: {error.strerror}")


def _parse_option[T](name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        exit_with_errors(ExitCode.USAGE, f"{name} {text!r}: {error}")


def _parse_host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[[0-9a-fA-F:.]+\]", text, re.ASCII):
        raise ValueError("expected a host name without a scheme or port")
    return text.lower().strip("[]")


def _parse_path_prefix(text: str) -> str:
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", text, re.ASCII):
        raise ValueError("expected a path such as /amqp-gate")
    return text.removesuffix("/")


def _create_ssl_context(cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext | None:
    if cert_file is None:
        if key_file:
            exit_with_errors(ExitCode.USAGE, "--tls-key-file requires --tls-cert-file")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # An empty password keeps OpenSSL from prompting for one.
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        exit_with_errors(
            ExitCode.USAGE, f"{cert_file}: cannot load the certificate or key: {error}"
        )
    return context
