"""The top-level settings model."""

import os
from typing import Literal

from msgspec import field

from proxy.config.address import Address, ListenAddress, parse_address
from proxy.config.broker import BrokerSettings
from proxy.config.edge import EdgeSettings, GuardSettings
from proxy.config.field_types import (
    Duration,
    Size,
)
from proxy.config.model import SettingsModel
from proxy.config.registry import RegistrySettings
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.tracing import TracingSettings

SourceSettings = RouteSettings | RetrySettings | GuardSettings
"""A source of dead letters: a route, a retry or a guard."""


def _read_default_http_address() -> Address:
    variable = "AMQP_GATE_HTTP_LISTEN"
    try:
        return parse_address(os.environ.get(variable, "127.0.0.1:9673"))
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


class HttpSettings(SettingsModel):
    listen: ListenAddress = field(default_factory=_read_default_http_address)
    """The address that serves `/metrics`, `/healthz` and `/readyz`. Defaults to
    `AMQP_GATE_HTTP_LISTEN`, which the container image sets to all interfaces, or else to
    `127.0.0.1:9673`."""


class LimitSettings(SettingsModel):
    body: Size = 16 << 20
    """The maximum body size, before and after decompression. A larger message is invalid with the
    reason `too_large`."""
    in_flight: Size = 32 << 20
    """The maximum total size of unconfirmed messages, divided equally among routes and retries."""


class LogSettings(SettingsModel):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum log level."""
    format: Literal["auto", "json", "text"] = "auto"
    """The log format. `auto` selects `text` on a terminal and `json` otherwise."""


class Settings(SettingsModel):
    broker: BrokerSettings
    """The connection to RabbitMQ."""
    registry: RegistrySettings | None = None
    """The source of schemas. Required by routes and guards."""
    http: HttpSettings = field(default_factory=HttpSettings)
    """The HTTP server for metrics and health probes."""
    routes: list[RouteSettings] = []
    """Each route validates the messages of an inbound queue and forwards the valid ones to a target
    exchange or queue."""
    retries: list[RetrySettings] = []
    """Bounded retries for messages that a service rejects without requeue."""
    edge: EdgeSettings | None = None
    """An AMQP proxy that clients connect to instead of the broker."""
    limits: LimitSettings = field(default_factory=LimitSettings)
    """Size and memory limits."""
    log: LogSettings = field(default_factory=LogSettings)
    """Logging to standard error."""
    tracing: TracingSettings = field(default_factory=TracingSettings)
    """Error spans for invalid messages."""
    shutdown_grace: Duration = 20.0
    """How long the gate waits for in-flight messages after SIGTERM."""

    @property
    def guards(self) -> list[GuardSettings]:
        """The edge's guards, or an empty list if `edge` is not set."""
        return self.edge.guards if self.edge else []

    @property
    def allows_empty_registry(self) -> bool:
        """Whether there are routes or guards, and none of them enforces any type."""
        validated_sources: list[RouteSettings | GuardSettings] = [*self.routes, *self.guards]
        return bool(validated_sources) and not any(
            source.enforces_any_type for source in validated_sources
        )

    @property
    def sources(self) -> list[SourceSettings]:
        """All routes, retries and guards, in that order."""
        return [*self.routes, *self.retries, *self.guards]
