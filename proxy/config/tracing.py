"""The `tracing` section."""

from typing import Annotated

from yarl import URL

from proxy.config.model import SettingsModel


def _validate_endpoint(value: str) -> str:
    if not value:
        return value
    try:
        url = URL(value)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError("expected a URL such as http://collector:4318")
    return value.rstrip("/")


class TracingSettings(SettingsModel):
    otlp_endpoint: Annotated[str, _validate_endpoint] | None = None
    """The base URL of an OTLP/HTTP collector, which receives an error span for each invalid message
    that has a `traceparent` header. Defaults to `OTEL_EXPORTER_OTLP_ENDPOINT`. Requires the
    `tracing` extra."""
