"""The `amqp-gate attach` and `amqp-gate detach` commands."""

import sys
from pathlib import Path
lazy import asyncio

import click

from proxy.cli.common import (
    ExitCode,
    exit_with_errors,
    get_exit_code,
    print_line,
    read_settings,
    settings_file_option,
)
from proxy.registry.errors import RegistryError
lazy from proxy.broker.errors import BrokerError
lazy from proxy.broker.management import ManagementError
lazy from proxy.config.routes import RouteSettings
lazy from proxy.config.settings import Settings
lazy from proxy.interception.planner import Plan
lazy from proxy.interception.service import AttachRequest, DetachRequest, InterceptionService
lazy from proxy.telemetry.logs import configure_logs

_route_option = click.option(
    "--route", "route_name", metavar="NAME", help="One route. Default: each route with intercept."
)
_yes_option = click.option(
    "--yes", "-y", "is_confirmed", is_flag=True, help="Apply the plan without a prompt."
)


@click.command("attach")
@settings_file_option
@_route_option
@_yes_option
@click.option(
    "--skip-exclusive",
    is_flag=True,
    help="Leave exclusive queues bound to the intercepted exchange.",
)
def attach_routes(
    config: Path, route_name: str | None, is_confirmed: bool, skip_exclusive: bool
) -> None:
    """Put a route behind its live exchange, or repair its bypasses. Shows the plan first."""
    _run_command(config, route_name, AttachRequest(skip_exclusive), is_confirmed=is_confirmed)


@click.command("detach")
@settings_file_option
@_route_option
@_yes_option
@click.option("--remove", is_flag=True, help="Also delete the target exchange.")
def detach_routes(config: Path, route_name: str | None, is_confirmed: bool, remove: bool) -> None:
    """Take a route out of live traffic, even while the gate is down. Shows the plan first."""
    _run_command(config, route_name, DetachRequest(remove), is_confirmed=is_confirmed)


def _run_command(
    config: Path,
    route_name: str | None,
    request: AttachRequest | DetachRequest,
    *,
    is_confirmed: bool,
) -> None:
    settings = read_settings(config)
    routes = _select_routes(config, settings, route_name)
    configure_logs(settings.log)
    verb = "attach" if isinstance(request, AttachRequest) else "detach"
    try:
        plans = asyncio.run(_create_plans(settings, request, routes))
        for route, plan in zip(routes, plans, strict=True):
            _print_plan(route, plan, verb)
        is_refused = verb == "attach" and any(plan.blockers for plan in plans)
        has_steps = not is_refused and any(plan.phases for plan in plans)
        if has_steps and (is_confirmed or _confirm_plan()):
            plans = asyncio.run(_execute_plans(settings, request, routes, verb))
    except RegistryError as error:
        exit_with_errors(get_exit_code(error), *error.problems)
    except (BrokerError, ManagementError) as error:
        subject = "broker" if isinstance(error, BrokerError) else "management API"
        advice = f"Every step is safe to stop at. Run {verb} again to continue."
        exit_with_errors(ExitCode.UNREACHABLE, f"cannot use the {subject}: {error}", advice)
    if problems := [
        f"cannot {verb} {route.name!r}: {blocker}"
        for route, plan in zip(routes, plans, strict=True)
        for blocker in plan.blockers
    ]:
        exit_with_errors(ExitCode.FINDING, *problems)


def _select_routes(config: Path, settings: Settings, name: str | None) -> list[RouteSettings]:
    candidates = [route for route in settings.routes if route.intercept]
    routes = [route for route in candidates if name in (None, route.name)]
    if not candidates:
        problem = "no route has intercept; `amqp-gate init --exchange NAME` writes one"
    elif not routes:
        names = ", ".join(repr(route.name) for route in candidates)
        problem = f"--route {name!r} is not a route with intercept; expected one of {names}"
    elif not settings.broker.management_url:
        problem = "broker.management_url is required to move bindings"
    else:
        problem = ""
    if problem:
        exit_with_errors(ExitCode.USAGE, f"{config}: {problem}")
    return routes


async def _create_plans(
    settings: Settings, request: AttachRequest | DetachRequest, routes: list[RouteSettings]
) -> list[Plan]:
    async with InterceptionService(settings, request) as service:
        return [await service.create_plan(route) for route in routes]


async def _execute_plans(
    settings: Settings,
    request: AttachRequest | DetachRequest,
    routes: list[RouteSettings],
    verb: str,
) -> list[Plan]:
    plans = []
    async with InterceptionService(settings, request) as service:
        for route in routes:
            plan = await service.execute_plan(route, lambda step: print_line(f"done: {step}"))
            plans.append(plan)
            if not plan.blockers:
                print_line(f"Route {route.name!r} is {verb}ed.")
    return plans


def _print_plan(route: RouteSettings, plan: Plan, verb: str) -> None:
    if not (plan.phases or plan.blockers):
        print_line(f"Route {route.name!r} is already {verb}ed.")
        return
    if plan.phases:
        print_line(f"Plan to {verb} route {route.name!r} (mode: {route.mode}):")
    for number, step in enumerate((step for phase in plan.phases for step in phase), start=1):
        print_line(f"{number:>4}. {step}")
    for note in plan.notes:
        print_line(f"note: {note}")


def _confirm_plan() -> bool:
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        return click.confirm("Apply this plan?")
    print_line("Nothing was changed. Add --yes to apply this plan.")
    return False
