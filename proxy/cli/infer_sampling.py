"""The prompt, signals and progress of `infer` while it reads from the broker."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Awaitable

import click
import uvloop

from proxy.broker.connection import ConnectionFactory
from proxy.broker.errors import BrokerError
from proxy.cli.common import ExitCode, escape_control_characters, exit_with_errors
from proxy.config.edge import GuardSettings
from proxy.config.routes import BindingSettings, RouteSettings
from proxy.config.settings import Settings
from proxy.dlq.queue_scan import ScanControl
from proxy.sampling.collector import SampleCollector
from proxy.sampling.dead_letters import sample_dead_letters
from proxy.sampling.live_traffic import SamplingPlan, plan_bindings, sample_traffic
from proxy.telemetry.logs import configure_logs
lazy from proxy.broker.management import ManagementError, ManagementFailure

_LOG_PROGRESS_INTERVAL = 5.0
_ERASE_LINE = "\x1b[K"


def print_notice(text: str, end: str = "\n") -> None:
    """Print `text` to standard error, in place of any progress line."""
    prefix = _ERASE_LINE if sys.stderr.isatty() else ""
    with contextlib.suppress(OSError):
        print(prefix + escape_control_characters(text), end=end, file=sys.stderr, flush=True)


class BrokerSampler:
    """Fills a collector. After a broker failure, it keeps the samples and returns UNREACHABLE."""

    def __init__(
        self, settings: Settings, source: RouteSettings | GuardSettings, collector: SampleCollector
    ) -> None:
        self._settings, self._source, self._collector = settings, source, collector
        self._connection_factory = ConnectionFactory(settings.broker)
        self._control = ScanControl(print_notice, self._print_progress)
        self._start_time = self._last_progress_time = time.monotonic()
        configure_logs(settings.log)

    def read_dead_letters(self) -> ExitCode:
        """Sample the dead-letter queue. Raises OSError."""
        return self._run_sampling(
            sample_dead_letters(self._settings, self._source, self._collector, self._control), None
        )

    def read_live_traffic(
        self, binding: BindingSettings | None, seconds: float | None, is_confirmed: bool
    ) -> ExitCode:
        """Sample live traffic for at most `seconds`. Raises SampleError or OSError."""
        source = self._source
        try:
            plan = uvloop.run(plan_bindings(self._connection_factory, source, binding))
        except BrokerError as error:
            exit_with_errors(ExitCode.UNREACHABLE, f"cannot use the broker: {error}")
        except ManagementError as error:
            is_outage = error.failure is ManagementFailure.UNREACHABLE
            exit_with_errors(ExitCode.UNREACHABLE if is_outage else ExitCode.USAGE, error)
        if plan.changes_routing:
            _confirm_routing_change(plan, is_confirmed)
        exit_code = self._run_sampling(
            sample_traffic(self._connection_factory, source, plan, self._collector, self._control),
            seconds,
        )
        is_intercepting = isinstance(source, RouteSettings) and source.intercept
        if is_intercepting and not self._collector.message_count:
            print_notice(f"{source.name} has traffic only after `amqp-gate run` and `attach`")
        return exit_code

    def _run_sampling(self, sampling: Awaitable[None], seconds: float | None) -> ExitCode:
        control = self._control

        def handle_signal() -> None:
            control.abort_requested = control.stop_requested.is_set()
            control.stop_requested.set()

        async def sample_until_stopped() -> None:
            loop = asyncio.get_running_loop()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(signal_number, handle_signal)
            if seconds:
                loop.call_later(seconds, control.stop_requested.set)
            try:
                await sampling
            finally:
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    loop.remove_signal_handler(signal_number)

        self._start_time = time.monotonic()
        try:
            uvloop.run(sample_until_stopped())
        except BrokerError as error:
            print_notice(f"cannot use the broker: {error}")
            return ExitCode.UNREACHABLE
        print_notice(self._describe_progress())
        return ExitCode.SUCCESS

    def _print_progress(self, *_: object) -> None:
        now = time.monotonic()
        if sys.stderr.isatty():
            print_notice(self._describe_progress(), end="\r")
        elif now - self._last_progress_time >= _LOG_PROGRESS_INTERVAL:
            self._last_progress_time = now
            print_notice(self._describe_progress())

    def _describe_progress(self) -> str:
        collector, seconds = self._collector, time.monotonic() - self._start_time
        return (
            f"messages: {collector.message_count:,}, types: {len(collector.spools)}, "
            f"elapsed: {seconds:.0f}s"
        )


def _confirm_routing_change(plan: SamplingPlan, is_confirmed: bool) -> None:
    """Name the effect of the new bindings, and exit unless the user accepts it."""
    for binding in plan.bindings:
        print_notice(f"new binding: exchange {binding.exchange!r}, key {binding.routing_key!r}")
    print_notice(
        "While it exists, a message that matches no other binding is neither sent to the alternate "
        "exchange nor returned to a `mandatory` publisher, and so is lost."
    )
    if is_confirmed:
        return
    if not sys.stdin.isatty():
        exit_with_errors(ExitCode.USAGE, "Nothing was changed. Add --yes to sample anyway.")
    click.confirm("Sample anyway?", abort=True, err=True)
