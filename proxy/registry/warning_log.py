"""Logs the warnings that `check` prints, for every schema source."""

lazy from proxy.telemetry.logs import log

_MAX_LOGGED_WARNINGS = 100


def log_schema_warnings(warnings: list[str]) -> None:
    """Log one event with the first warnings and the total count, unless there are none."""
    if warnings:
        log.warning(
            "schema warnings", warnings=warnings[:_MAX_LOGGED_WARNINGS], count=len(warnings)
        )
