"""The preview, confirmation prompt and output of `dlq replay` and `dlq discard`."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

import click

from proxy.cli.common import ExitCode
from proxy.cli.dlq.context import CommandContext
from proxy.cli.dlq.formatting import format_groups, format_sample
from proxy.dlq.operation import (
    OperationKind,
    OperationRequest,
    OperationResult,
    ReplayOptions,
    get_operator_name,
)
from proxy.dlq.patch import MAX_PATCH_BYTES, Patch, PatchError
from proxy.dlq.summaries import GroupedCounts, format_count
from proxy.dlq.transform import Transform

_VERBS = frozendict({OperationKind.REPLAY: "replay", OperationKind.DISCARD: "discard"})


def read_correction(
    context: CommandContext, patch_path: Path | None, expression: str | None
) -> Patch | Transform | None:
    """Return the value of `--patch` or `--transform`. Exit if it is unusable."""
    if expression is None:
        return _read_patch(context, patch_path) if patch_path else None
    if patch_path:
        context.exit_with_errors(ExitCode.USAGE, "--patch and --transform exclude each other")
    try:
        return Transform(expression)
    except PatchError as error:
        context.exit_with_errors(ExitCode.USAGE, f"--transform: {error}")


def _read_patch(context: CommandContext, path: Path) -> Patch:
    """Read the JSON Patch at `path`. Exit if it is malformed or no selected source allows it."""
    try:
        with path.open("rb") as file:
            patch = Patch(file.read(MAX_PATCH_BYTES + 1))
    except OSError as error:
        context.exit_with_errors(ExitCode.USAGE, f"{path}: cannot be read: {error.strerror}")
    except PatchError as error:
        context.exit_with_errors(ExitCode.USAGE, f"{path}: {error}")
    if conflicts := patch.find_settings_conflicts(
        context.settings, context.dead_letter_filter.route
    ):
        context.exit_with_errors(ExitCode.USAGE, *(f"{path}: {conflict}" for conflict in conflicts))
    return patch


def run_replay(
    context: CommandContext,
    options: ReplayOptions,
    export_path: Path | None,
    operator: str | None,
    *,
    assume_yes: bool,
) -> None:
    """Replay from the dead-letter queues, or from the export file at `export_path`."""
    with contextlib.ExitStack() as stack:
        if export_path:
            try:
                file = stack.enter_context(export_path.open("rb"))
            except OSError as error:
                context.exit_with_errors(
                    ExitCode.USAGE, f"{export_path}: cannot be read: {error.strerror}"
                )
            if not file.seekable():
                context.exit_with_errors(
                    ExitCode.USAGE, f"{export_path}: is read twice, so it cannot be a pipe"
                )
            options = replace(options, export_file=file)
        request = _build_request(context, OperationKind.REPLAY, operator)
        _run_operation(context, replace(request, replay_options=options), assume_yes)


def run_discard(context: CommandContext, operator: str | None, *, assume_yes: bool) -> None:
    """Delete the matching dead letters."""
    _run_operation(context, _build_request(context, OperationKind.DISCARD, operator), assume_yes)


def _build_request(
    context: CommandContext, kind: OperationKind, operator: str | None
) -> OperationRequest:
    return OperationRequest(
        kind=kind,
        dead_letter_filter=context.dead_letter_filter,
        operator=operator or get_operator_name(),
        # A terminal does not persist the log, and a line per message would obscure the result.
        log_each_message=not sys.stderr.isatty() or context.settings.log.format == "json",
    )


def _run_operation(context: CommandContext, request: OperationRequest, assume_yes: bool) -> None:
    on_outcome = context.write_json if context.as_json else None
    preview = None
    if not assume_yes:
        preview = OperationResult()
        context.call_service(
            lambda service, control: service.preview_operation(
                request, control, result=preview, on_outcome=on_outcome
            )
        )
        _write_result(context, preview, f"Would {_VERBS[request.kind]}", "would be skipped")
        if not _confirm_preview(context, request, preview):
            context.flush_and_exit()
    result = OperationResult()
    context.call_service(
        lambda service, control: service.execute_operation(
            request, control, preview=preview, result=result, on_outcome=on_outcome
        )
    )
    participle = request.kind.value
    _write_result(
        context, result, participle.capitalize(), f"not {participle}", show_completed=assume_yes
    )
    context.flush_and_exit(ExitCode.FINDING if result.skipped.total_count else ExitCode.SUCCESS)


def _confirm_preview(
    context: CommandContext, request: OperationRequest, preview: OperationResult
) -> bool:
    """Ask for confirmation, if the session is interactive and there is something to do."""
    verb, count = _VERBS[request.kind], preview.completed.total_count
    if context.failure or context.as_json or not count:
        return False
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        context.write_lines([f"Nothing was changed. Add --yes to {verb} them."])
        return False
    # The scan has ended, so no message is unacknowledged while the prompt waits.
    context.flush_output()
    return click.confirm(f"{verb.capitalize()} {format_count(count)}?")


def _write_result(
    context: CommandContext,
    result: OperationResult,
    completed_label: str,
    skipped_label: str,
    *,
    show_completed: bool = True,
) -> None:
    """Write the text output. `show_completed` adds the table of the completed groups."""
    if context.as_json:
        return
    completed_count, skipped_count = result.completed.total_count, result.skipped.total_count
    heading = f"{completed_label} {format_count(completed_count)}"
    if completed_count and show_completed:
        _write_table(context, heading, result.completed)
    elif completed_count or not context.failure:
        context.write_lines([f"{heading}."])
    for group_id, sample in result.samples.items():
        context.write_lines(format_sample(group_id, sample))
    if skipped_count:
        _write_table(context, f"{skipped_count:,} {skipped_label}", result.skipped)


def _write_table(context: CommandContext, heading: str, counts: GroupedCounts) -> None:
    rows = format_groups(counts.get_sorted_groups(), context.dead_letter_filter.reference_time)
    context.write_lines([f"{heading}:", *rows, ""])
