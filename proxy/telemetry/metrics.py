"""Metrics stored as plain numbers. prometheus_client objects are built only during a scrape.

Each package declares its metric families in its own `metrics.py`, and keeps references to the
series that it updates.
"""

from bisect import bisect_left
from collections.abc import Sequence

PREFIX = "amqp_gate_"
DURATION_BUCKET_BOUNDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
)

METRIC_FAMILIES: list[Counter | Gauge | Histogram] = []


class Series:
    """The value of one counter or gauge series."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float = 0


class HistogramSeries:
    """The non-cumulative bucket counts and the sum of one histogram series."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(DURATION_BUCKET_BOUNDS) + 1)
        self.total = 0.0

    def record_duration(self, seconds: float, sample_count: int = 1) -> None:
        """Record `sample_count` observations of `seconds`."""
        self.counts[bisect_left(DURATION_BUCKET_BOUNDS, seconds)] += sample_count
        self.total += seconds * sample_count


class _MetricFamily[SeriesT]:
    def __init__(
        self, name: str, help_text: str, labels: Sequence[str], series_type: type[SeriesT]
    ) -> None:
        self.name = PREFIX + name
        self.help_text = help_text
        self.label_names = labels
        self.series_by_labels: dict[tuple[str, ...], SeriesT] = {}
        self._series_type = series_type

    def get_series(self, *labels: str) -> SeriesT:
        """Return the series with these label values, creating it at 0 if it does not exist."""
        series = self.series_by_labels.get(labels)
        if series is None:
            series = self.series_by_labels[labels] = self._series_type()
        return series

    def remove_series(self, *labels: str) -> None:
        """Remove the series with these label values, if it exists."""
        self.series_by_labels.pop(labels, None)


class Counter(_MetricFamily[Series]):
    """A counter family. Constructing one registers it for /metrics."""

    def __init__(self, name: str, help_text: str, *labels: str) -> None:
        super().__init__(name, help_text, labels, Series)
        METRIC_FAMILIES.append(self)


class Gauge(Counter):
    """A gauge family. Constructing one registers it for /metrics."""


class Histogram(_MetricFamily[HistogramSeries]):
    """A duration histogram family. Constructing one registers it for /metrics."""

    def __init__(self, name: str, help_text: str, *labels: str) -> None:
        super().__init__(name, help_text, labels, HistogramSeries)
        METRIC_FAMILIES.append(self)


def remove_route_series(route: str) -> None:
    """Remove every series of a route, retry or guard that is no longer in the settings."""
    for family in METRIC_FAMILIES:
        if family.label_names and family.label_names[0] == "route":
            for labels in [labels for labels in family.series_by_labels if labels[0] == route]:
                family.remove_series(*labels)
