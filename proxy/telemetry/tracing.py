"""Enables the export of error spans. OpenTelemetry is imported only if an endpoint is set."""

import contextlib
import os
from collections.abc import Iterator

from proxy.config.tracing import TracingSettings
from proxy.telemetry.logs import log
lazy from proxy.telemetry.span_recorder import SpanRecorder

_TRACES_PATH = "/v1/traces"

span_recorder: SpanRecorder | None = None
"""Set while `enable_tracing` is active and an endpoint is configured."""


class TracingError(Exception):
    """Tracing is configured but cannot start. The message names the cause."""


def _get_exporter_variable(name: str) -> str | None:
    prefix = "OTEL_EXPORTER_OTLP_"
    return os.environ.get(f"{prefix}TRACES_{name}") or os.environ.get(prefix + name)


def _create_recorder(endpoint: str | None) -> SpanRecorder:
    """Raises TracingError. Without `endpoint`, the exporter reads the environment."""
    if endpoint:
        endpoint = endpoint.removesuffix(_TRACES_PATH) + _TRACES_PATH
    elif _get_exporter_variable("PROTOCOL") == "grpc":
        raise TracingError("OTEL_EXPORTER_OTLP_PROTOCOL is grpc; expected http/protobuf")
    try:
        return SpanRecorder(endpoint)
    except ImportError:
        raise TracingError(
            "OpenTelemetry is not installed; run: pip install 'amqp-gate[tracing]'"
        ) from None
    except ValueError as error:
        raise TracingError(f"an OTEL_* variable is invalid: {error}") from None


@contextlib.contextmanager
def enable_tracing(settings: TracingSettings, flush_timeout: float) -> Iterator[None]:
    """Export spans within the context, and flush them for up to `flush_timeout` seconds on exit.

    Raises TracingError only if `otlp_endpoint` is set, because a platform may inject the OTEL_*
    variables into every container.
    """
    global span_recorder
    if settings.otlp_endpoint:
        span_recorder = _create_recorder(settings.otlp_endpoint)
    elif _get_exporter_variable("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none":
        try:
            span_recorder = _create_recorder(None)
        except TracingError as error:
            log.warning("tracing disabled", error=str(error))
    try:
        yield
    finally:
        if recorder := span_recorder:
            span_recorder = None
            recorder.shut_down(flush_timeout)
