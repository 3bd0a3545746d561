"""Standard streams that write every byte, or make the exit code report the failure.

Python's own streams do not: with `PYTHONUNBUFFERED`, they ignore a partial write to a pipe.
"""

import contextlib
import io
import os
import select
import signal
import sys
from collections.abc import Buffer, Iterator
from typing import TextIO

from proxy.cli.common import ExitCode

BROKEN_PIPE_EXIT_CODE = 128 + signal.SIGPIPE
_CLOSED_DESCRIPTOR = -1


class _BlockingWriter(io.RawIOBase):
    """Writes to a file descriptor, and waits for it even if it has `O_NONBLOCK`."""

    def __init__(self, stream: TextIO | None, *, defer_errors: bool) -> None:
        self.deferred_error: OSError | None = None
        """With `defer_errors`, the first failure. All later data is discarded."""
        self._descriptor = stream.fileno() if stream else _CLOSED_DESCRIPTOR
        self._defer_errors = defer_errors

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        while not self.deferred_error:
            try:
                return os.write(self._descriptor, data)
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                if not self._defer_errors:
                    raise
                self.deferred_error = error
        return memoryview(data).nbytes


def _create_text_stream(writer: _BlockingWriter, original: TextIO | None) -> TextIO:
    """Wrap `writer` in a BufferedWriter, which continues after a partial write."""
    return io.TextIOWrapper(
        io.BufferedWriter(writer),
        encoding=original.encoding if original else "utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )


@contextlib.contextmanager
def check_standard_streams() -> Iterator[None]:
    """Replace stdout and stderr, and exit with a non-zero code if a write to stdout failed."""
    writer = _BlockingWriter(sys.stdout, defer_errors=True)
    sys.stdout = _create_text_stream(writer, sys.stdout)
    if sys.stderr:
        # A failure must raise here, so that `dlq` removes no message without an audit record.
        sys.stderr = _create_text_stream(
            _BlockingWriter(sys.stderr, defer_errors=False), sys.stderr
        )
    try:
        yield
    finally:
        sys.stdout.flush()
        if isinstance(writer.deferred_error, BrokenPipeError):
            sys.exit(BROKEN_PIPE_EXIT_CODE)
        if writer.deferred_error:
            with contextlib.suppress(OSError):
                print(f"cannot write the output: {writer.deferred_error.strerror}", file=sys.stderr)
            sys.exit(ExitCode.USAGE)
