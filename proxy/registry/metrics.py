"""Metrics of the schema sources."""

import hashlib
import time
from collections.abc import Iterable

from proxy.schemas.catalog import CatalogEntry
from proxy.telemetry.metrics import Counter, Gauge

ERRORS = Counter(
    "registry_errors_total", "Reloads and fetches of schemas that failed."
).get_series()
HEALTHY = Gauge(
    "registry_healthy", "0 while the last reload or fetch of schemas failed."
).get_series()
LOADED = Gauge(
    "schemas_loaded_timestamp_seconds", "When the schemas were last confirmed to be current."
).get_series()
SCHEMAS = Gauge("schemas", "The schemas in use, counting each version.").get_series()
SCHEMA_WAITS = Counter(
    "schema_waits_total", "Validations postponed because the schema was unavailable.", "route"
)
INFO = Gauge("schemas_info", "1, with a digest of the schemas in use.", "digest")


def record_success() -> None:
    """Mark the registry as healthy and the loaded schemas as current."""
    HEALTHY.value = 1
    LOADED.value = time.time()


def record_failure() -> None:
    """Mark the registry as unhealthy and count the error."""
    HEALTHY.value = 0
    ERRORS.value += 1


def record_loaded_schemas(entries: Iterable[CatalogEntry]) -> str:
    """Export the count and the combined digest of the schemas in `entries`; return the digest."""
    digests = sorted(schema.digest for entry in entries for schema in entry.schemas.values())
    digest = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    SCHEMAS.value = len(digests)
    INFO.series_by_labels.clear()
    INFO.get_series(digest).value = 1
    return digest
