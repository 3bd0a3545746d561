"""The filter options that all `dlq` subcommands share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import click

type Command = Callable[..., None]


class FilterOptions(NamedTuple):
    """The unparsed values of the filter options."""

    route: str | None
    reasons: tuple[str, ...]
    types: tuple[str, ...]
    message_ids: tuple[str, ...]
    groups: tuple[str, ...]
    producers: tuple[str, ...]
    pointers: tuple[str, ...]
    contains: str | None
    older_than: str | None
    newer_than: str | None
    limit: int | None
    adopt: bool
    reveal: bool


def add_filter_options(default_limit: int | None = None) -> Callable[[Command], Command]:
    """Return a decorator that adds the filter options, and passes their values as `filters`."""
    options = [
        click.option(
            "--route", metavar="R", help="Select the dead letters of this route, retry or guard."
        ),
        click.option(
            "--reason",
            "reasons",
            multiple=True,
            metavar="REASON",
            help="Select by dead-letter reason. Repeatable.",
        ),
        click.option(
            "--type",
            "types",
            multiple=True,
            metavar="T",
            help="Select by message type. Repeatable.",
        ),
        click.option(
            "--message-id",
            "message_ids",
            multiple=True,
            metavar="ID",
            help="Select by message id. Repeatable.",
        ),
        click.option(
            "--group",
            "groups",
            multiple=True,
            metavar="ID",
            help="Select a group that `dlq list` shows. Repeatable.",
        ),
        click.option(
            "--producer",
            "producers",
            multiple=True,
            metavar="P",
            help="Select by producer. Repeatable.",
        ),
        click.option(
            "--pointer",
            "pointers",
            multiple=True,
            metavar="POINTER",
            help="Select by failing field, such as /amount. Repeatable.",
        ),
        click.option(
            "--contains", metavar="TEXT", help="Select by text in the body or the headers."
        ),
        click.option(
            "--older-than", metavar="AGE", help="Select dead letters at least this old, such as 7d."
        ),
        click.option(
            "--newer-than", metavar="AGE", help="Select dead letters newer than this, such as 30m."
        ),
        click.option(
            "--limit",
            type=click.IntRange(min=1),
            metavar="N",
            help="Process at most N dead letters.",
            default=default_limit,
            show_default=True,
        ),
        click.option(
            "--adopt", is_flag=True, help="Assign dead letters with an unknown source to --route."
        ),
        click.option("--reveal", is_flag=True, help="Show and search sensitive values unmasked."),
    ]

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            filters = FilterOptions(*map(arguments.pop, FilterOptions._fields))
            command(filters=filters, **arguments)

        decorated: Command = run_command
        for add_option in reversed(options):
            decorated = add_option(decorated)
        return decorated

    return decorate_command
