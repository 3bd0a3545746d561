"""The `amqp-gate infer` command."""

import contextlib
import sys
from pathlib import Path

import click
from click.exceptions import Exit
from msgspec.structs import replace

from proxy.cli.common import (
    ExitCode,
    exit_with_errors,
    print_line,
    read_settings,
    settings_file_option,
)
lazy from proxy.cli.infer_sampling import BrokerSampler, print_notice
lazy from proxy.cli.validate import build_file_message
lazy from proxy.config.edge import GuardSettings
lazy from proxy.config.field_types import parse_duration
lazy from proxy.config.routes import BindingSettings, RouteSettings
lazy from proxy.config.settings import Settings
lazy from proxy.config.topic_patterns import compile_type_map
lazy from proxy.sampling.collector import SampleCollector, SampleError
lazy from proxy.sampling.sample_files import read_bodies
lazy from proxy.sampling.schema_files import find_existing_schema, write_schema
lazy from proxy.schemas.json_schema.inference import InferredSchema, infer_schema
lazy from proxy.schemas.json_schema.inference.rendering import MIN_CONSTRAINT_SAMPLES
lazy from proxy.validation.envelope_presets import ENVELOPE_PRESETS

DEFAULT_COUNT = 10_000
DEFAULT_DURATION = 60.0
_MAX_REPORTED_DEVIATIONS = 100

type _RouteOrGuard = RouteSettings | GuardSettings


@click.command("infer")
@settings_file_option
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=Path,
    required=True,
    metavar="DIRECTORY",
    help="Where to write <type>.json.",
)
@click.argument(
    "paths",
    nargs=-1,
    type=Path,
    metavar="[SAMPLE]...",
    help="JSON or JSON Lines files of message bodies, instead of live traffic. - reads "
    "standard input.",
)
@click.option(
    "--route", "route_name", metavar="NAME", help="The route or guard, if there are several."
)
@click.option(
    "--type",
    "type_name",
    metavar="TYPE",
    help="The type of the sample files. Without files, the only type to sample.",
)
@click.option(
    "--dead-letters", is_flag=True, help="Read the dead-letter queue, and remove nothing."
)
@click.option(
    "--count", type=click.IntRange(min=1), metavar="N", help="Stop after this many messages."
)
@click.option(
    "--duration",
    metavar="DURATION",
    help="Stop live sampling after this time, such as 5m. Without --count and --duration, "
    f"it stops after {DEFAULT_COUNT} messages or {DEFAULT_DURATION:g}s.",
)
@click.option("--drop-outliers", is_flag=True, help="Make the schema reject rare deviations.")
@click.option("--exchange", metavar="NAME", help="Sample this exchange with a new binding.")
@click.option("--routing-key", metavar="KEY", help="The key for --exchange. Default: #.")
@click.option(
    "--yes", "is_confirmed", is_flag=True, help="Add a binding that changes routing without asking."
)
def infer_schemas(
    config: Path,
    output_directory: Path,
    paths: tuple[Path, ...],
    route_name: str | None,
    type_name: str | None,
    dead_letters: bool,
    count: int | None,
    duration: str | None,
    drop_outliers: bool,
    exchange: str | None,
    routing_key: str | None,
    is_confirmed: bool,
) -> None:
    """Write a JSON Schema for each message type, from live traffic, files or dead letters."""
    settings = read_settings(config)
    is_live = not (paths or dead_letters)
    if paths and dead_letters:
        exit_with_errors(ExitCode.USAGE, "pass either --dead-letters or sample files")
    if not is_live and (duration or exchange):
        exit_with_errors(ExitCode.USAGE, "--duration and --exchange apply only to live traffic")
    binding = _parse_binding(exchange, routing_key)
    try:
        seconds = None if duration is None else parse_duration(duration)
    except ValueError as error:
        exit_with_errors(ExitCode.USAGE, f"--duration: {error}")
    if is_live and not (count or seconds):
        count, seconds = DEFAULT_COUNT, DEFAULT_DURATION
    source = _select_source(settings, route_name, bool(paths))
    if paths and type_name:
        if source.type != "routing_key":
            type_name = compile_type_map(source.type_map)(type_name)
        source = replace(source, type=f"fixed:{type_name}", type_map={})
    _check_type_locators(source, bool(paths))

    try:
        collector = SampleCollector(
            source, settings.limits.body, selected_type=type_name, max_count=count
        )
    except ValueError as error:
        exit_with_errors(ExitCode.USAGE, f"{source.name}: {error}")
    exit_code = ExitCode.SUCCESS
    try:
        with contextlib.closing(collector):
            output_directory.mkdir(parents=True, exist_ok=True)
            if paths:
                _read_files(paths, source, type_name, collector, settings.limits.body)
            else:
                sampler = BrokerSampler(settings, source, collector)
                exit_code = (
                    sampler.read_dead_letters()
                    if dead_letters
                    else sampler.read_live_traffic(binding, seconds, is_confirmed)
                )
            is_complete = _write_schemas(collector, output_directory, drop_outliers)
    except SampleError as error:
        exit_with_errors(ExitCode.USAGE, error)
    except OSError as error:
        exit_with_errors(ExitCode.USAGE, f"{error.filename or 'a write failed'}: {error.strerror}")
    raise Exit(exit_code or (ExitCode.SUCCESS if is_complete else ExitCode.FINDING))


def _parse_binding(exchange: str | None, routing_key: str | None) -> BindingSettings | None:
    if exchange is None:
        if routing_key is not None:
            exit_with_errors(ExitCode.USAGE, "--routing-key requires --exchange")
        return None
    try:
        return BindingSettings.parse_fields(
            exchange=exchange, routing_key="#" if routing_key is None else routing_key
        )
    except ValueError:
        cause = "--exchange must have 1 to 255 bytes, and --routing-key at most 255"
        exit_with_errors(ExitCode.USAGE, cause)


def _select_source(settings: Settings, name: str | None, reads_files: bool) -> _RouteOrGuard:
    """Return the route or guard `name`. For files, it is optional if all of them decode alike."""
    sources: list[_RouteOrGuard] = [*settings.routes, *settings.guards]
    if not sources:
        exit_with_errors(ExitCode.USAGE, "there are no routes or guards")
    matches = [source for source in sources if name in (None, source.name)]
    layouts = {
        (source.format, source.type, source.payload, *source.type_map.items()) for source in matches
    }
    if len(layouts if reads_files else matches) != 1:
        cause = "pass --route" if name is None else f"there is no route or guard {name!r}"
        choices = ", ".join(source.name for source in sources)
        exit_with_errors(ExitCode.USAGE, f"{cause}; choose from {choices}")
    return matches[0]


def _check_type_locators(source: _RouteOrGuard, reads_files: bool) -> None:
    locators = [source.type] if source.type else ENVELOPE_PRESETS[source.format].type_locators
    if not locators:
        cause = f"{source.name} identifies schemas by registry id, so its messages name no type"
        exit_with_errors(ExitCode.USAGE, cause)
    if reads_files and not locators[0].startswith(("body:", "fixed:")):
        cause = f"{source.name} reads the type from {locators[0]}, which a file lacks; pass --type"
        exit_with_errors(ExitCode.USAGE, cause)


def _read_files(
    paths: tuple[Path, ...],
    source: _RouteOrGuard,
    type_name: str | None,
    collector: SampleCollector,
    max_bytes: int,
) -> None:
    """Add every body in `paths`. Raises SampleError with the file and line, or OSError."""
    for path in paths:
        is_stdin = str(path) == "-"
        with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
            for location, body in read_bodies(stream, str(path), max_bytes):
                if collector.is_full:
                    return
                try:
                    collector.add_message(build_file_message(source, body, type_name))
                except SampleError as error:
                    raise SampleError(f"{location}: {error}") from None


def _write_schemas(collector: SampleCollector, directory: Path, drop_outliers: bool) -> bool:
    """Write and report each schema. Return whether every sampled type got one. Raises OSError."""
    is_complete = bool(collector.spools) and not collector.has_omitted_types
    for type_name, spool in sorted(collector.spools.items()):
        if not (existing_path := find_existing_schema(directory, type_name)):
            inferred = infer_schema(spool.read_payloads, drop_outliers=drop_outliers)
            try:
                path = write_schema(directory, type_name, inferred.schema)
            except FileExistsError as error:
                existing_path = error.filename
            else:
                _print_report(path, inferred, drop_outliers)
                continue
        print_notice(f"{existing_path}: already exists, so it was not overwritten")
        is_complete = False
    for cause, count in collector.skipped_counts.most_common():
        print_notice(f"skipped {count:,} of {collector.message_count:,} messages: {cause}")
    if not collector.spools:
        print_notice("there are no samples, so no schema was written")
    return is_complete


def _print_report(path: Path, inferred: InferredSchema, drop_outliers: bool) -> None:
    count, deviations = inferred.sample_count, inferred.deviations
    print_line(f"{path}: {count - inferred.rejected_count:,} of {count:,} samples pass")
    if count < MIN_CONSTRAINT_SAMPLES:
        print_line(f"  required properties and formats need {MIN_CONSTRAINT_SAMPLES} samples")
    for deviation in deviations[:_MAX_REPORTED_DEVIATIONS]:
        print_line(f"  {deviation}")
    if len(deviations) > _MAX_REPORTED_DEVIATIONS:
        print_line(f"  and {len(deviations) - _MAX_REPORTED_DEVIATIONS:,} more deviations")
    if deviations and drop_outliers:
        print_line("  the schema leaves out these deviations")
    elif deviations:
        print_line("  the schema accepts these deviations; --drop-outliers leaves them out")
    if inferred.sensitive_pointers:
        print_line(f"  marked x-gdpr-sensitive: {', '.join(inferred.sensitive_pointers)}")
