"""The metric families of routes and retries."""

from proxy.telemetry.metrics import Gauge, Histogram

PAUSED = Gauge("route_paused", "1 while the route is paused for this cause.", "route", "cause")
DURATION = Histogram(
    "relay_duration_seconds", "Time from reading a message until its outcome is final.", "route"
)
