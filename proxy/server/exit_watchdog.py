"""Ends the process at `shutdown_grace` if the event loop cannot."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from proxy.telemetry.logs import log

_LOG_TIMEOUT = 0.05


@contextmanager
def create_exit_watchdog(timeout: float) -> Iterator[Callable[[], None]]:
    """Yield a function that gives the `with` block `timeout` more seconds, then exits with 1.

    Cancellation cannot end a blocked system call, such as a DNS lookup or a write to a full pipe.
    """
    timer = threading.Timer(timeout, _force_exit)
    timer.daemon = True
    try:
        yield timer.start
    finally:
        timer.cancel()


def _force_exit() -> None:
    # Standard error may be what blocks the event loop.
    log_thread = threading.Thread(target=lambda: log.error("exit forced"), daemon=True)
    log_thread.start()
    log_thread.join(_LOG_TIMEOUT)
    os._exit(1)
