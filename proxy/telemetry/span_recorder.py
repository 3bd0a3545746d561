"""Records error spans, which a background thread exports with OTLP over HTTP."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import override

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from proxy.telemetry.logs import log
from proxy.validation.attribution import TraceContext

_SERVICE_NAME = "amqp-gate"


class _LoggingExporter(OTLPSpanExporter):
    """Logs the start and the end of an outage. The library's own logs are discarded."""

    _is_failing = False

    @override
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Export `spans`, and log a result that differs from the previous one."""
        result = super().export(spans)
        is_failing = result is SpanExportResult.FAILURE
        if is_failing and not self._is_failing:
            log.warning("span export failed", spans=len(spans))
        elif self._is_failing and not is_failing:
            log.info("span export resumed")
        self._is_failing = is_failing
        return result


class SpanRecorder:
    """Never blocks: the queue of spans is bounded, and drops spans when it is full."""

    def __init__(self, traces_url: str | None) -> None:
        """Raises ValueError if an OTEL_* variable is invalid."""
        resource = Resource.create({SERVICE_NAME: _SERVICE_NAME})
        self._provider = TracerProvider(
            # The default sampler drops the errors of each trace that its sender did not sample.
            sampler=None if os.environ.get("OTEL_TRACES_SAMPLER") else ALWAYS_ON,
            resource=resource.merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(_LoggingExporter(traces_url)))
        self._tracer = self._provider.get_tracer(_SERVICE_NAME)

    def record_error(
        self, parent: TraceContext, name: str, error: str, attributes: Mapping[str, str]
    ) -> None:
        """Add a span with the status ERROR and the description `error` as a child of `parent`."""
        parent_context = trace.SpanContext(
            int(parent.trace_id, 16),
            int(parent.span_id, 16),
            is_remote=True,
            trace_flags=trace.TraceFlags(int(parent.flags, 16)),
        )
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent_context))
        span = self._tracer.start_span(name, context, trace.SpanKind.CONSUMER, attributes)
        span.set_status(trace.StatusCode.ERROR, error)
        span.end()

    def shut_down(self, timeout: float) -> None:
        """Export the queued spans, and wait for that for at most `timeout` seconds."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(timeout)
