"""Renders the metrics in Prometheus text format."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from proxy.telemetry.metrics import (
    DURATION_BUCKET_BOUNDS,
    METRIC_FAMILIES,
    Counter,
    Gauge,
    Histogram,
)

_SERIES_PER_CHUNK = 100
_BUCKET_LABELS = (*(str(float(bound)) for bound in DURATION_BUCKET_BOUNDS), "+Inf")
_PROCESS_COLLECTOR = ProcessCollector(registry=None)


class _SingleMetricCollector(Collector):
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> list[Metric]:
        """Return the wrapped metric."""
        return [self._metric]


def _build_metric(
    family: Counter | Histogram, labeled_series: Iterable[tuple[tuple[str, ...], Any]]
) -> Metric:
    if isinstance(family, Histogram):
        histogram = HistogramMetricFamily(family.name, family.help_text, labels=family.label_names)
        for labels, series in labeled_series:
            buckets = list(zip(_BUCKET_LABELS, accumulate(series.counts), strict=True))
            histogram.add_metric(labels, buckets, series.total)
        return histogram
    metric_type = GaugeMetricFamily if isinstance(family, Gauge) else CounterMetricFamily
    metric = metric_type(family.name, family.help_text, labels=family.label_names)
    for labels, series in labeled_series:
        metric.add_metric(labels, series.value)
    return metric


def render_metrics() -> Iterator[bytes]:
    """Yield all metrics, `_SERIES_PER_CHUNK` series at a time.

    Rendering thousands of types takes over 100 ms, so the caller runs the event loop in between.
    """
    yield generate_latest(_PROCESS_COLLECTOR)
    for family in METRIC_FAMILIES:
        labeled_series = family.series_by_labels.copy()
        remaining = iter(labeled_series.items())
        for start in range(0, len(labeled_series) or 1, _SERIES_PER_CHUNK):
            metric = _build_metric(family, islice(remaining, _SERIES_PER_CHUNK))
            text = generate_latest(_SingleMetricCollector(metric))
            # The HELP and TYPE lines must appear only in the first chunk.
            yield text.split(b"\n", 2)[2] if start else text
