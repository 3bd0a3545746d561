"""The `amqp-gate compat` command and its options."""

from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
lazy from tempfile import TemporaryDirectory

import click
from click.exceptions import Exit

from proxy.cli.common import ExitCode, exit_with_errors, json_option
from proxy.registry.errors import RegistryError
lazy from proxy.cli.compat import formats
lazy from proxy.cli.compat.accept_file import AcceptFileError, read_accepted_ids
lazy from proxy.cli.compat.report import CompatibilityReport, group_findings
lazy from proxy.cli.compat.schema_set import compare_schema_sets, load_base_schemas, load_schemas
lazy from proxy.schemas.base import Direction


class CompatibilityMode(StrEnum):
    """The directions to check. FULL checks both."""

    FULL = "full"
    BACKWARD = "backward"
    FORWARD = "forward"


class OutputFormat(StrEnum):
    """The values of `--format`."""

    TEXT = "text"
    JSON = "json"
    MARKDOWN = "markdown"
    GITHUB = "github"


@click.command("compat")
@click.argument(
    "old",
    type=Path,
    help="The schema file, schema directory, registry.json or API document before the"
    " change. With --against, the only path: the one in the work tree.",
)
@click.argument(
    "new", type=Path, required=False, help="The schema file or registry after the change."
)
@click.option(
    "--against",
    "git_ref",
    metavar="GIT_REF",
    help="Compare the path in the work tree with the same path in this commit.",
)
@click.option(
    "--mode",
    type=click.Choice(CompatibilityMode, case_sensitive=False),
    default="full",
    show_default=True,
    help="backward: the new schema must accept old messages. forward: the old schema must"
    " accept new messages. full: both.",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="The CPU time limit for one pair of schemas in one direction. A comparison that"
    " exceeds it is undecided.",
)
@click.option(
    "--accept",
    "accept_file",
    type=Path,
    metavar="FILE",
    help="A file with the id of one intended finding per line.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(OutputFormat, case_sensitive=False),
    default="text",
    show_default=True,
    help="github prints annotations for GitHub Actions. json is the same as --json.",
)
@json_option
def check_compatibility(
    old: Path,
    new: Path | None,
    git_ref: str | None,
    mode: CompatibilityMode,
    time_limit: float,
    accept_file: Path | None,
    output_format: OutputFormat,
    as_json: bool,
) -> None:
    """Check two schema files or two registries for breaking changes.

    Exits with 0 only if the change is proven compatible, or every finding is accepted. The proof
    assumes that producers send only property names that their schema declares.
    """
    if as_json and output_format not in (OutputFormat.TEXT, OutputFormat.JSON):
        problem = f"--json conflicts with --format {output_format}"
        exit_with_errors(ExitCode.USAGE, problem, as_json=True)
    output_format = OutputFormat.JSON if as_json else output_format
    as_json = output_format is OutputFormat.JSON
    if (new is None) == (git_ref is None):
        problem = "pass either two paths, or --against GIT_REF and one path"
        exit_with_errors(ExitCode.USAGE, problem, as_json=as_json)
    try:
        report = _create_report(old, new or old, git_ref, mode, time_limit, accept_file)
    except RegistryError as error:
        exit_with_errors(ExitCode.USAGE, *error.problems, as_json=as_json)
    except AcceptFileError as error:
        exit_with_errors(ExitCode.USAGE, error, as_json=as_json)
    print_report = {
        OutputFormat.TEXT: formats.print_text_report,
        OutputFormat.JSON: formats.print_json_report,
        OutputFormat.MARKDOWN: formats.print_markdown_report,
        OutputFormat.GITHUB: formats.print_github_report,
    }[output_format]
    print_report(report)
    raise Exit(ExitCode.SUCCESS if report.is_success else ExitCode.FINDING)


def _create_report(
    old_path: Path,
    new_path: Path,
    git_ref: str | None,
    mode: CompatibilityMode,
    time_limit: float,
    accept_file: Path | None,
) -> CompatibilityReport:
    accepted_ids = read_accepted_ids(accept_file) if accept_file else {}
    all_directions: tuple[Direction, ...] = ("backward", "forward")
    directions = [name for name in all_directions if mode in (name, CompatibilityMode.FULL)]
    warnings = []
    with ExitStack() as stack:
        if git_ref is None:
            old, new = load_schemas(old_path), load_schemas(new_path)
        else:
            new = load_schemas(new_path)
            temporary_directory = Path(stack.enter_context(TemporaryDirectory()))
            old = load_base_schemas(git_ref, new, temporary_directory)
            if not old.definitions:
                warnings.append(f"{git_ref} has no schemas at {new_path}, so every type is new")
        changes = compare_schema_sets(old, new, directions, time_limit)
        groups = group_findings(changes, old, new, accepted_ids)
    reported_ids = {group.id for group in groups}
    warnings += [
        f"{accept_file}:{line_number}: no finding has the id {finding_id}; delete the line"
        for finding_id, line_number in accepted_ids.items()
        if finding_id not in reported_ids
    ]
    return CompatibilityReport(mode, changes, groups, warnings)
