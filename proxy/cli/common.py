"""Options, exit codes and output functions that the commands share."""

import json
import sys
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import click
from click.exceptions import Exit

from proxy.registry.errors import RegistryError
lazy from proxy.config.loader import SettingsError, load_settings
lazy from proxy.config.settings import Settings

settings_file_option = click.option(
    "-c", "--config", type=Path, required=True, metavar="FILE", help="Path to the settings file."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the output as JSON.")


class OrderedGroup(click.Group):
    """Lists its commands in the order of their definition."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names."""
        return list(self.commands)


class ExitCode(IntEnum):
    """The exit codes of all commands."""

    SUCCESS = 0
    FINDING = 1
    USAGE = 2
    UNREACHABLE = 3


def get_exit_code(error: RegistryError) -> ExitCode:
    """Return UNREACHABLE for a registry outage, and USAGE for invalid schemas or settings."""
    return ExitCode.UNREACHABLE if error.unreachable else ExitCode.USAGE


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters, including line breaks, with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_line(line: str = "") -> None:
    """Print `line` to standard output, with control characters escaped."""
    print(escape_control_characters(line))


def print_json(value: Any) -> None:
    """Print `value` to standard output as one line of ASCII JSON."""
    print(json.dumps(value, default=str))


def exit_with_errors(code: ExitCode, *problems: object, as_json: bool = False) -> NoReturn:
    """Print each problem to standard error and exit. With `as_json`, also print them as JSON."""
    messages = [str(problem) for problem in problems]
    for message in messages:
        print(escape_control_characters(message), file=sys.stderr)
    if as_json:
        print_json({"ok": False, "errors": messages})
    raise Exit(code)


def read_settings(file: Path, *, as_json: bool = False) -> Settings:
    """Load the settings from `file`, or print their errors and exit with USAGE."""
    try:
        return load_settings(file)
    except SettingsError as error:
        exit_with_errors(ExitCode.USAGE, *error.issues, as_json=as_json)
