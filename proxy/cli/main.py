"""The `amqp-gate` entry point. It imports only the command that it runs."""

import sys
from collections.abc import Callable

import click

from proxy import __version__
from proxy.cli.output import check_standard_streams
lazy from proxy.cli import attach, check, compat, console, dlq, infer, init, run, topology, validate

_COMMAND_LOADERS: frozendict[str, Callable[[], click.Command]] = frozendict(
    {
        "run": lambda: run.run_gate,
        "check": lambda: check.check_settings,
        "validate": lambda: validate.validate_files,
        "compat": lambda: compat.check_compatibility,
        "console": lambda: console.start_console,
        "infer": lambda: infer.infer_schemas,
        "init": lambda: init.create_project,
        "attach": lambda: attach.attach_routes,
        "detach": lambda: attach.detach_routes,
        "dlq": lambda: dlq.manage_dead_letters,
        "topology": lambda: topology.manage_topology,
    }
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names."""
        return list(_COMMAND_LOADERS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return a command. For an unknown name, register all, to suggest one."""
        if cmd_name in _COMMAND_LOADERS:
            return _COMMAND_LOADERS[cmd_name]()
        self.commands = {name: load_command() for name, load_command in _COMMAND_LOADERS.items()}
        return None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    __version__, message="%(prog)s %(version)s", help="Print the version and exit."
)
def dispatch_command() -> None:
    """Validate RabbitMQ messages against the schema registered for their type.

    Exit codes: 0 success; 1 the command found a problem, such as an invalid message; 2 invalid
    arguments, settings or schemas; 3 the broker or the registry is unreachable.
    """


def main() -> None:
    """Run the command that `sys.argv` names."""
    # structlog imports these if they are installed, which costs 6 MiB. No command uses them.
    for module_name in ("rich", "greenlet"):
        sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]
    with check_standard_streams():
        dispatch_command(prog_name="amqp-gate")
