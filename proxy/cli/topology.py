"""The `amqp-gate topology` commands."""

import json
import sys
from pathlib import Path

import click

from proxy.cli.common import escape_control_characters, read_settings, settings_file_option
lazy from proxy.broker.definitions import build_definitions
lazy from proxy.broker.policy_hazards import DEFAULT_PRIORITY


@click.group("topology")
def manage_topology() -> None:
    """Work with the topology that the settings require."""


@manage_topology.command("export")
@settings_file_option
@click.option(
    "--policy-priority", type=int, metavar="N", help="The shielding policy's priority. Default: 10."
)
@click.option(
    "--no-permissions",
    "omit_permissions",
    is_flag=True,
    help="Omit the permissions of the gate's user.",
)
def export_definitions(config: Path, policy_priority: int | None, omit_permissions: bool) -> None:
    """Print the required topology as a RabbitMQ definitions file. Needs no broker."""
    settings = read_settings(config)
    priority = DEFAULT_PRIORITY if policy_priority is None else policy_priority
    definitions = build_definitions(settings, priority)
    if omit_permissions:
        del definitions["permissions"]
    else:
        note = f"note: importing this replaces the permissions of user {settings.broker.user!r}"
        print(escape_control_characters(f"{note}; --no-permissions omits them"), file=sys.stderr)
    print(json.dumps(definitions, indent=2))
