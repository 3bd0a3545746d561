"""The metrics of the settings that are in force."""

from proxy.config.routes import RetrySettings
from proxy.config.settings import Settings
from proxy.telemetry.metrics import Gauge

SETTINGS_HEALTHY = Gauge(
    "settings_healthy", "0 while the settings file on disk is not the one in force."
)
ROUTE_INFO = Gauge(
    "route_info", "Always 1. Names the mode in force for a route or guard.", "route", "mode"
)


def record_modes(settings: Settings) -> None:
    """Replace the `route_info` series with those of `settings`."""
    ROUTE_INFO.series_by_labels.clear()
    for source in settings.sources:
        if not isinstance(source, RetrySettings):
            ROUTE_INFO.get_series(source.name, source.mode).value = 1
