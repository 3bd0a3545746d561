"""The `amqp-gate init` command."""

import json
import os
import shlex
from pathlib import Path

import click

from proxy.cli.common import ExitCode, exit_with_errors, json_option, print_json, print_line
lazy from proxy.cli.init_document import build_document_settings
lazy from proxy.cli.init_exchange import build_exchange_settings
lazy from proxy.config.json_schema import build_settings_schema

_SETTINGS_TEMPLATE = """\
# yaml-language-server: $schema=settings.schema.json
# ${NAME} and ${NAME:-default} read the environment. Paths are relative to this file.

broker:
  url: ${AMQP_URL:-amqp://guest:guest@localhost:5672/}

registry:
  path: schemas                  # contains <type>.json, or <type>/<version>.json

routes:
  - name: orders
    bind:                        # producers publish here
      - {exchange: orders.front, routing_key: "#"}
    queue: orders.inbound        # the gate consumes this queue
    exchange: orders             # consumers bind here, and receive valid messages only
    type: property:type          # the message type selects the schema
    mode: enforce                # observe forwards invalid messages and logs them
    dead_letter: {exchange: orders.dlx, queue: orders.dead, owner: team-orders}
"""
_SCHEMA_TEMPLATE = """\
{
  "$schema": "http://json-schema.org/draft-07/schema#",
  "type": "object",
  "required": ["order_id", "amount"],
  "properties": {
    "order_id": {"type": "string", "minLength": 1},
    "amount": {"type": "number", "minimum": 0}
  }
}
"""


@click.command("init")
@click.argument(
    "output_directory",
    type=Path,
    default=Path(),
    metavar="[DIRECTORY]",
    help="The output directory, by default the current one. Created if missing.",
)
@click.option(
    "--exchange",
    metavar="NAME",
    help="Write a route for this live exchange, read through AMQP_URL and AMQP_MANAGEMENT_URL.",
)
@click.option(
    "--type",
    "type_locator",
    metavar="LOCATOR",
    help="With --exchange: the location of the message type. Default: property:type.",
)
@click.option(
    "--from",
    "document",
    type=Path,
    metavar="DOCUMENT",
    help="Write settings for the channels of this AsyncAPI document.",
)
@json_option
def create_project(
    output_directory: Path,
    exchange: str | None,
    type_locator: str | None,
    document: Path | None,
    as_json: bool,
) -> None:
    """Write a starter settings file and schema. Never overwrites a file."""
    settings_file = output_directory / "gate.yaml"
    settings_schema = json.dumps(build_settings_schema(), indent=2) + "\n"
    schema_directory = output_directory / "schemas"
    if exchange is not None and document is not None:
        exit_with_errors(ExitCode.USAGE, "pass --exchange or --from, not both", as_json=as_json)
    elif exchange is not None:
        files = {settings_file: build_exchange_settings(exchange, type_locator, as_json=as_json)}
    elif type_locator is not None:
        exit_with_errors(ExitCode.USAGE, "--type requires --exchange", as_json=as_json)
    elif document is not None:
        text = build_document_settings(document, output_directory, as_json=as_json)
        files = {settings_file: text}
    else:
        files = {
            settings_file: _SETTINGS_TEMPLATE,
            schema_directory / "order.created.json": _SCHEMA_TEMPLATE,
        }
    files[output_directory / "settings.schema.json"] = settings_schema
    if existing_files := [file for file in files if os.path.lexists(file)]:
        problems = (f"{file}: already exists, so nothing was written" for file in existing_files)
        exit_with_errors(ExitCode.USAGE, *problems, as_json=as_json)
    try:
        if exchange is not None:
            schema_directory.mkdir(parents=True, exist_ok=True)
        _write_all_or_none(files)
    except OSError as error:
        cause = "is not a directory" if isinstance(error, FileExistsError) else error.strerror
        problem = f"{error.filename or output_directory}: cannot write: {cause}"
        exit_with_errors(ExitCode.USAGE, problem, as_json=as_json)

    if as_json:
        print_json({"ok": True, "written": list(files)})
        return
    for file in files:
        print_line(f"wrote {file}")
    print_line(f"Next: amqp-gate run -c {shlex.quote(str(settings_file))}")
    if exchange is not None:
        print_line(f"Then: amqp-gate attach -c {shlex.quote(str(settings_file))}")


def _write_all_or_none(files: dict[Path, str]) -> None:
    written = []
    try:
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("x", encoding="utf-8") as stream:
                written.append(file)
                stream.write(text)
    except OSError:
        for file in written:
            file.unlink()
        raise
