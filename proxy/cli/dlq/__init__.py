"""The `amqp-gate dlq` subcommands and their options."""

from pathlib import Path

import click

from proxy.cli.common import (
    ExitCode,
    OrderedGroup,
    exit_with_errors,
    json_option,
    settings_file_option,
)
from proxy.cli.dlq.filter_options import FilterOptions, add_filter_options
lazy from proxy.cli.dlq.context import CommandContext
lazy from proxy.cli.dlq.read_commands import run_export, run_list, run_show
lazy from proxy.cli.dlq.write_commands import read_correction, run_discard, run_replay
lazy from proxy.dlq.operation import ReplayOptions

_yes_option = click.option(
    "--yes",
    "-y",
    "assume_yes",
    is_flag=True,
    help="Execute without a preview or a confirmation prompt.",
)
_operator_option = click.option(
    "--by", "operator", metavar="NAME", help="Operator name for the audit log. Default: user@host."
)


@click.group("dlq", cls=OrderedGroup)
def manage_dead_letters() -> None:
    """Inspect, replay, export and discard dead letters."""


@manage_dead_letters.command("list")
@settings_file_option
@add_filter_options()
@json_option
def list_dead_letters(config: Path, filters: FilterOptions, as_json: bool) -> None:
    """Count dead letters by reason, type and failing rule, with group ids and producers."""
    run_list(CommandContext(config, filters, as_json=as_json))


@manage_dead_letters.command("show")
@settings_file_option
@add_filter_options(default_limit=1)
@click.argument("message_id", required=False, metavar="[ID]", help="The message id to show.")
@json_option
def show_dead_letters(
    config: Path, filters: FilterOptions, message_id: str | None, as_json: bool
) -> None:
    """Show the errors, history and body of the first matching dead letter."""
    if message_id is not None:
        filters = filters._replace(message_ids=(*filters.message_ids, message_id))
    run_show(CommandContext(config, filters, as_json=as_json), reveal=filters.reveal)


@manage_dead_letters.command("replay")
@settings_file_option
@add_filter_options()
@click.option(
    "--patch",
    "patch_path",
    type=Path,
    metavar="FILE",
    help="Correct each body with this JSON Patch.",
)
@click.option(
    "--transform", "expression", metavar="JQ", help="Correct each body with this jq expression."
)
@click.option(
    "--from",
    "export_path",
    type=Path,
    metavar="FILE",
    help="Read an export file instead of the dead-letter queue.",
)
@click.option("--rate", type=float, metavar="N", help="Publish at most N messages per second.")
@click.option("--include-expired", is_flag=True, help="Also replay expired messages.")
@click.option(
    "--include-replied", is_flag=True, help="Also replay requests that received an error reply."
)
@_operator_option
@_yes_option
@json_option
def replay_dead_letters(
    config: Path,
    filters: FilterOptions,
    patch_path: Path | None,
    expression: str | None,
    export_path: Path | None,
    rate: float | None,
    include_expired: bool,
    include_replied: bool,
    operator: str | None,
    assume_yes: bool,
    as_json: bool,
) -> None:
    """Republish the dead letters that are now valid, and skip the others."""
    if rate is not None and not 0.01 <= rate <= 1e9:
        exit_with_errors(
            ExitCode.USAGE, "--rate: expected 0.01 to 1e9 messages per second", as_json=as_json
        )
    context = CommandContext(config, filters, as_json=as_json)
    options = ReplayOptions(
        patch=read_correction(context, patch_path, expression),
        rate=rate,
        include_expired=include_expired,
        include_replied=include_replied,
    )
    run_replay(context, options, export_path, operator, assume_yes=assume_yes)


@manage_dead_letters.command("export")
@settings_file_option
@add_filter_options()
@click.option(
    "-o",
    "--output",
    "output_path",
    type=Path,
    metavar="FILE",
    help="Write to this new file instead of stdout.",
)
@json_option
def export_dead_letters(
    config: Path, filters: FilterOptions, output_path: Path | None, as_json: bool
) -> None:
    """Export complete, unmasked dead letters as JSON Lines."""
    run_export(CommandContext(config, filters, as_json=as_json), output_path)


@manage_dead_letters.command("discard")
@settings_file_option
@add_filter_options()
@click.option("--all", "discard_all", is_flag=True, help="Discard without a filter.")
@_operator_option
@_yes_option
@json_option
def discard_dead_letters(
    config: Path,
    filters: FilterOptions,
    discard_all: bool,
    operator: str | None,
    assume_yes: bool,
    as_json: bool,
) -> None:
    """Delete dead letters permanently. Requires a filter or --all."""
    context = CommandContext(config, filters, as_json=as_json)
    if not (discard_all or context.dead_letter_filter.has_conditions):
        context.exit_with_errors(
            ExitCode.USAGE, "discard needs a filter, such as --reason or --older-than, or --all"
        )
    run_discard(context, operator, assume_yes=assume_yes)
