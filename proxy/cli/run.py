"""The `amqp-gate run` command."""

import signal
from pathlib import Path

import click
lazy import uvloop

from proxy.cli.common import ExitCode, exit_with_errors, read_settings, settings_file_option
from proxy.registry.errors import RegistryError
lazy from proxy.edge.errors import MessageLossError
lazy from proxy.server.application import ListenError, run_server
lazy from proxy.server.exit_watchdog import create_exit_watchdog
lazy from proxy.server.settings_file import SettingsFile
lazy from proxy.telemetry.logs import configure_logs
lazy from proxy.telemetry.tracing import TracingError, enable_tracing

_MAX_SPAN_FLUSH_SECONDS, _SPAN_FLUSH_FRACTION = 0.5, 0.125
"""Half of the time that `run_server` leaves for the exit."""


@click.command("run")
@settings_file_option
def run_gate(config: Path) -> None:
    """Run the gate until SIGTERM or SIGINT. SIGHUP reloads the settings and schemas."""
    # These handlers apply until the event loop replaces them. No message is in flight before then.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _exit_immediately)
    settings_file = SettingsFile(config)
    settings = read_settings(config)
    configure_logs(settings.log)
    flush_timeout = min(_MAX_SPAN_FLUSH_SECONDS, settings.shutdown_grace * _SPAN_FLUSH_FRACTION)
    try:
        with (
            create_exit_watchdog(settings.shutdown_grace) as start_watchdog,
            enable_tracing(settings.tracing, flush_timeout),
        ):
            uvloop.run(run_server(settings, settings_file, start_watchdog))
    except RegistryError as error:
        exit_with_errors(ExitCode.USAGE, *error.problems)
    except ListenError as error:
        exit_with_errors(ExitCode.USAGE, f"{config}: {error}")
    except TracingError as error:
        exit_with_errors(ExitCode.USAGE, f"{config}: tracing.otlp_endpoint: {error}")
    except MessageLossError:
        raise SystemExit(ExitCode.FINDING) from None


def _exit_immediately(*_: object) -> None:
    raise SystemExit(0)
