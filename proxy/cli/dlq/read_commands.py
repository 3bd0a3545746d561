"""The output of `dlq list`, `show` and `export`, which remove no messages."""

import errno
import os
import tempfile
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from proxy.cli.common import ExitCode
from proxy.cli.dlq.context import CommandContext
from proxy.cli.dlq.formatting import format_details, format_groups, wrap_text
from proxy.dlq.service import Snapshot
from proxy.dlq.summaries import format_count

_MAX_PARTIAL_PREFIX_LENGTH = 50
"""Keeps the temporary file name within 255 bytes."""


def run_list(context: CommandContext) -> None:
    """Print a table of groups for each source, or one JSON summary for each dead letter."""
    snapshot = Snapshot()
    on_summary = context.write_json if context.as_json else None
    context.call_service(
        lambda service, control: service.create_snapshot(
            context.dead_letter_filter, control, snapshot=snapshot, on_summary=on_summary
        )
    )
    if not context.as_json:
        _write_snapshot(context, snapshot)
    context.flush_and_exit()


def _write_snapshot(context: CommandContext, snapshot: Snapshot) -> None:
    now = context.dead_letter_filter.reference_time
    owners = {source.name: source.dead_letter.owner for source in context.settings.sources}
    groups = snapshot.groups.get_sorted_groups()
    groups.sort(key=lambda group: (group.queue, not group.route, group.route))
    for (queue, route), members in groupby(groups, lambda group: (group.queue, group.route)):
        section = list(members)
        count = format_count(sum(group.count for group in section))
        owner = f", owner {owners[route]}" if owners.get(route) else ""
        title = f"{queue}: {count} of {route or 'unknown source'}{owner}"
        table = format_groups(section, now, show_valid_count=True)
        context.write_lines([*wrap_text("", title), *table, ""])
    if snapshot.excluded_count:
        selected_count = snapshot.groups.total_count
        context.write_lines([f"{selected_count:,} selected, {snapshot.excluded_count:,} excluded."])
    elif not (groups or context.failure):
        context.write_lines(["No dead letters."])


def run_show(context: CommandContext, *, reveal: bool) -> None:
    """Print the details of each matching dead letter. Exit with code 1 if there is none."""
    has_match = False

    def write_details(details: dict[str, Any]) -> None:
        nonlocal has_match
        if context.as_json:
            context.write_json(details)
        else:
            context.write_lines(([""] if has_match else []) + format_details(details))
        has_match = True

    context.call_service(
        lambda service, control: service.get_details(
            context.dead_letter_filter, control, write_details, reveal=reveal
        )
    )
    if not (has_match or context.failure):
        context.exit_with_errors(ExitCode.FINDING, "no dead letter matches")
    context.flush_and_exit()


def run_export(context: CommandContext, output_path: Path | None) -> None:
    """Write the export lines to stdout, or to a file that is named `output_path` once complete."""
    file = _create_partial_file(context, output_path) if output_path else None
    exported_count = 0

    def write_line(line: bytes) -> None:
        nonlocal exported_count
        (file.write if file else context.write_bytes)(line)
        exported_count += 1

    context.call_service(
        lambda service, control: service.export(context.dead_letter_filter, control, write_line)
    )
    if file and output_path:
        try:
            with file:
                # After a subsequent discard, this file is the only copy of the messages.
                file.flush()
                os.fsync(file.fileno())
            if not context.failure:
                _rename_durably(file.name, output_path)
        except OSError as error:
            context.record_write_error(error)
        if not context.failure:
            _write_export_result(context, output_path, exported_count)
        elif not exported_count:
            Path(file.name).unlink(missing_ok=True)
        elif os.path.exists(file.name):
            context.failure.errors.append(f"the export may be incomplete, and is in {file.name}")
    context.flush_and_exit()


def _write_export_result(context: CommandContext, path: Path, exported_count: int) -> None:
    if context.as_json:
        context.write_json({"ok": True, "exported": exported_count, "file": str(path)})
    else:
        context.write_lines([f"Wrote {format_count(exported_count)} to {path}."])


def _raise_if_exists(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))


def _create_partial_file(context: CommandContext, path: Path) -> IO[bytes]:
    """Create a temporary file beside `path`, with mode 0600 because an export is not masked."""
    try:
        _raise_if_exists(path)
        prefix = f"{path.name[:_MAX_PARTIAL_PREFIX_LENGTH]}."
        return tempfile.NamedTemporaryFile(
            "wb", prefix=prefix, suffix=".partial", dir=path.parent, delete=False
        )
    except OSError as error:
        context.exit_with_errors(ExitCode.USAGE, f"{path}: cannot be created: {error.strerror}")


def _rename_durably(source: str, destination: Path) -> None:
    """Rename `source` unless `destination` exists, and sync the directory. Raises OSError."""
    _raise_if_exists(destination)
    os.rename(source, destination)
    descriptor = os.open(destination.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
