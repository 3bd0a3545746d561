"""The environment of a `dlq` subcommand: filter, signals, progress, output and failures."""

import asyncio
import contextlib
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import uvloop
from click.exceptions import Exit
from msgspec.structs import replace

from proxy.broker.errors import BrokerError
from proxy.cli.common import ExitCode, escape_control_characters, exit_with_errors, read_settings
from proxy.cli.dlq.filter_options import FilterOptions
from proxy.cli.dlq.formatting import encode_json
from proxy.config.field_types import parse_duration
from proxy.dlq.export import ExportError, escape_json_control_characters
from proxy.dlq.filters import REASONS, DeadLetterFilter
from proxy.dlq.models import GROUP_ID_LENGTH
from proxy.dlq.patch import PatchError
from proxy.dlq.queue_scan import IncompleteScanError, ScanControl
from proxy.dlq.service import DeadLetterService, open_dead_letter_service
from proxy.registry.errors import RegistryError
from proxy.telemetry.logs import configure_logs

type ServiceCall = Callable[[DeadLetterService, ScanControl], Awaitable[object]]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_IN_MEMORY_OUTPUT_BYTES = 32 << 20
_ERASE_LINE = "\x1b[K"


class CommandFailure(NamedTuple):
    """The reason why a command ended early."""

    exit_code: int
    errors: list[str]


class CommandContext:
    """Runs service calls for one subcommand. The constructor exits on invalid options."""

    def __init__(self, settings_file: Path, filters: FilterOptions, *, as_json: bool) -> None:
        self.as_json = as_json
        self.settings = read_settings(settings_file, as_json=as_json)
        self.dead_letter_filter = self._parse_filter(filters)
        self.failure: CommandFailure | None = None
        # Output is buffered until the scan ends, so that a pager or a pipe cannot stall the scan.
        self._output = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_OUTPUT_BYTES)  # noqa: SIM115
        self._printed_notices: set[str] = set()
        self._is_progress_visible = False
        self._next_progress_time = 0.0
        # The audit log is written at every configured log level.
        configure_logs(replace(self.settings.log, level="info"))

    def exit_with_errors(self, exit_code: ExitCode, *errors: object) -> NoReturn:
        """Print `errors` in the command's output format, and exit."""
        exit_with_errors(exit_code, *errors, as_json=self.as_json)

    def _parse_filter(self, options: FilterOptions) -> DeadLetterFilter:
        names = [source.name for source in self.settings.sources]
        if not names:
            self.exit_with_errors(ExitCode.USAGE, "the settings have no route, retry or guard")
        if options.route not in (None, *names):
            cause = f"there is no route, retry or guard {options.route!r}"
            self.exit_with_errors(ExitCode.USAGE, f"{cause}; choose from {', '.join(names)}")
        if options.adopt and not options.route:
            self.exit_with_errors(ExitCode.USAGE, "--adopt requires --route")
        reasons = frozenset(reason.lower() for reason in options.reasons)
        for reason in reasons.difference(REASONS):
            self.exit_with_errors(
                ExitCode.USAGE, f"there is no reason {reason!r}; choose from {', '.join(REASONS)}"
            )
        groups = frozenset(group.lower() for group in options.groups)
        for group in groups:
            if not re.fullmatch(f"[0-9a-f]{{{GROUP_ID_LENGTH}}}", group):
                self.exit_with_errors(
                    ExitCode.USAGE, f"--group: {group!r} is not a group id; `dlq list` shows them"
                )
        for pointer in options.pointers:
            if pointer and not pointer.startswith("/"):
                self.exit_with_errors(
                    ExitCode.USAGE, f"--pointer: {pointer!r} is not a JSON pointer, such as /amount"
                )
        if options.contains == "":
            self.exit_with_errors(ExitCode.USAGE, "--contains: the text is empty")
        return DeadLetterFilter(
            route=options.route,
            adopt=options.adopt,
            reasons=reasons,
            types=frozenset(options.types),
            message_ids=frozenset(options.message_ids),
            groups=groups,
            producers=frozenset(options.producers),
            pointers=frozenset(options.pointers),
            contains=options.contains,
            reveal=options.reveal,
            older_than=self._parse_age("--older-than", options.older_than),
            newer_than=self._parse_age("--newer-than", options.newer_than),
            limit=options.limit,
        )

    def _parse_age(self, option_name: str, text: str | None) -> float | None:
        try:
            return None if text is None else parse_duration(text)
        except ValueError as error:
            self.exit_with_errors(ExitCode.USAGE, f"{option_name}: {error}")

    def call_service(self, call: ServiceCall) -> None:
        """Run `call`, and store any error in `failure` so that partial results can be printed."""
        try:
            uvloop.run(self._call_with_signal_handlers(call))
        except RegistryError as error:
            exit_code = ExitCode.UNREACHABLE if error.unreachable else ExitCode.USAGE
            self.failure = CommandFailure(exit_code, error.problems)
        except BrokerError as error:
            self.failure = CommandFailure(ExitCode.UNREACHABLE, [f"cannot use the broker: {error}"])
        except ExportError as error:
            self.failure = CommandFailure(ExitCode.USAGE, [f"--from: {error}"])
        except PatchError as error:
            self.failure = CommandFailure(ExitCode.USAGE, [f"--transform: {error}"])
        except IncompleteScanError as error:
            self.failure = CommandFailure(ExitCode.FINDING, [str(error)])
        except OSError as error:
            self.record_write_error(error)
        except asyncio.CancelledError:
            assert self.failure
        finally:
            self._write_stderr("")

    def record_write_error(self, error: OSError) -> None:
        """Set `failure` to an error in writing the output."""
        self.failure = CommandFailure(
            ExitCode.USAGE, [f"cannot write the output: {error.strerror}"]
        )

    async def _call_with_signal_handlers(self, call: ServiceCall) -> None:
        control = ScanControl(self._print_notice, self._print_progress)
        task = asyncio.current_task()

        def handle_signal(signal_number: int) -> None:
            # The first signal requests a stop, the second an abort, and the third cancels the task.
            if control.abort_requested and task:
                task.cancel()
            control.abort_requested = self.failure is not None
            control.stop_requested.set()
            self.failure = CommandFailure(
                128 + signal_number, ["interrupted; the remaining dead letters stay in the queue"]
            )
            self._print_notice("stopping after restoring the queue order; interrupt again to abort")

        loop = asyncio.get_running_loop()
        for signal_number in _STOP_SIGNALS:
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                loop.add_signal_handler(signal_number, handle_signal, signal_number)
        self._next_progress_time = time.monotonic() + (0.5 if sys.stderr.isatty() else 5)
        try:
            async with open_dead_letter_service(self.settings) as service:
                await call(service, control)
        finally:
            for signal_number in _STOP_SIGNALS:
                loop.remove_signal_handler(signal_number)

    def _print_notice(self, text: str) -> None:
        if text not in self._printed_notices:
            self._printed_notices.add(text)
            self._write_stderr(escape_control_characters(text) + "\n")

    def _print_progress(self, name: str, read_count: int, total_count: int) -> None:
        if (now := time.monotonic()) >= self._next_progress_time:
            is_terminal = sys.stderr.isatty()
            text = f"{escape_control_characters(name)[:50]}: {read_count:,} of {total_count:,}"
            self._next_progress_time = now + (0.1 if is_terminal else 5)
            self._write_stderr(text + ("\r" if is_terminal else "\n"))
            self._is_progress_visible = is_terminal

    def _write_stderr(self, text: str) -> None:
        prefix = _ERASE_LINE if self._is_progress_visible else ""
        with contextlib.suppress(OSError):
            print(prefix + text, end="", file=sys.stderr, flush=True)
        self._is_progress_visible = False

    def write_bytes(self, data: bytes) -> None:
        """Append `data` to the output buffer."""
        self._output.write(data)

    def write_lines(self, lines: list[str]) -> None:
        """Append `lines` to the output buffer, with control characters escaped."""
        text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
        self.write_bytes(text.encode(sys.stdout.encoding, "backslashreplace"))

    def write_json(self, value: Any) -> None:
        """Append `value` to the output buffer as one line of JSON."""
        self.write_bytes(escape_json_control_characters(encode_json(value)) + b"\n")

    def flush_output(self) -> None:
        """Move the output buffer to stdout."""
        try:
            self._output.seek(0)
            shutil.copyfileobj(self._output, sys.stdout.buffer)
        except OSError as error:
            self.record_write_error(error)
            self._output = tempfile.SpooledTemporaryFile()  # noqa: SIM115
        sys.stdout.flush()
        self._output.seek(0)
        self._output.truncate()

    def flush_and_exit(self, exit_code: ExitCode = ExitCode.SUCCESS) -> NoReturn:
        """Print the output and any failure, and exit. A failure overrides `exit_code`."""
        if self.failure and self.as_json:
            self.write_json({"ok": False, "errors": self.failure.errors})
        self.flush_output()
        for error in self.failure.errors if self.failure else ():
            self._print_notice(error)
        raise Exit(self.failure.exit_code if self.failure else exit_code)
