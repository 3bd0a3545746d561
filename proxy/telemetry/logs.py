"""Structured logs on standard error."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from proxy.config.settings import LogSettings

# A command that does not call `configure_logs` prints its own errors, so events are discarded.
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
log: FilteringBoundLogger = structlog.get_logger()

MAX_FIELD_BYTES = 1024


def _decode_bytes_values(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """Truncate and decode bytes values: publishers control their encoding and length."""
    for key, value in event.items():
        if isinstance(value, bytes):
            event[key] = value[:MAX_FIELD_BYTES].decode(errors="backslashreplace")
    return event


def configure_logs(settings: LogSettings) -> None:
    """Configure the log level and format, and filter the logs of third-party libraries."""
    is_terminal = sys.stderr.isatty()
    renderer: Processor = structlog.processors.JSONRenderer()
    if settings.format == "text" or (settings.format == "auto" and is_terminal):
        # repr_native_str escapes control characters in publisher-supplied values.
        renderer = structlog.dev.ConsoleRenderer(
            colors=is_terminal, repr_native_str=True, sort_keys=False, pad_event_to=24
        )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _decode_bytes_values,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    # Third-party libraries log client errors with tracebacks and raw client data: discard those.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("asyncio").handlers = [_InternalErrorHandler(logging.ERROR)]


class _InternalErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Log an asyncio error record as an `internal error` event."""
        # The remaining text lists the callback's arguments, which may contain message bodies.
        location = record.getMessage().partition("(")[0].partition("\n")[0]
        log.error("internal error", where=location, exc_info=record.exc_info)
