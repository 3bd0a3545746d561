"""The `amqp-gate check` command."""

from pathlib import Path
lazy import asyncio

import click
from click.exceptions import Exit

from proxy.cli.common import (
    ExitCode,
    exit_with_errors,
    get_exit_code,
    json_option,
    print_json,
    print_line,
    read_settings,
    settings_file_option,
)
from proxy.registry.errors import RegistryError
lazy from proxy.broker.audit_finding import AuditFinding
lazy from proxy.broker.errors import BrokerError
lazy from proxy.broker.management import ManagementError
lazy from proxy.broker.management_audit import ManagementAudit
lazy from proxy.broker.topology_audit import audit_topology
lazy from proxy.config.settings import Settings
lazy from proxy.validation_service.service import ValidationService


@click.command("check")
@settings_file_option
@click.option(
    "--broker",
    "check_broker",
    is_flag=True,
    help="Also check the broker's topology, permissions and policies.",
)
@json_option
def check_settings(config: Path, check_broker: bool, as_json: bool) -> None:
    """Check the settings and schemas without changing anything."""
    settings = read_settings(config, as_json=as_json)
    try:
        type_names, warnings = asyncio.run(_check_schemas(settings))
    except RegistryError as error:
        exit_with_errors(get_exit_code(error), *error.problems, as_json=as_json)
    try:
        findings, is_complete = asyncio.run(_audit_broker(settings)) if check_broker else ([], True)
    except BrokerError as error:
        exit_with_errors(ExitCode.UNREACHABLE, f"cannot use the broker: {error}", as_json=as_json)
    error_count = sum(finding.is_serious for finding in findings)
    unverified_count = sum(finding.level == "unverified" for finding in findings)

    if as_json:
        print_json(
            {
                "ok": is_complete and not error_count,
                "types": type_names,
                "warnings": warnings,
                "findings": [_serialize_finding(finding) for finding in findings],
            }
        )
    else:
        for warning in warnings:
            print_line(f"warning: {warning}")
        for finding in findings:
            print_line(": ".join(filter(None, (finding.level, finding.route, finding.text))))
            for line in filter(None, (finding.remediation, finding.warning)):
                print_line(f"    {line}")
        counts = {"to fix": error_count, "unverified": unverified_count}
        status = ", ".join(f"{count} {label}" for label, count in counts.items() if count) or "OK"
        print_line(
            f"{config}: {status} (routes: {len(settings.routes)}, retries: {len(settings.retries)},"
            f" guards: {len(settings.guards)}, types: {len(type_names)})"
        )
    if error_count:
        raise Exit(ExitCode.FINDING)
    raise Exit(ExitCode.SUCCESS if is_complete else ExitCode.UNREACHABLE)


async def _audit_broker(settings: Settings) -> tuple[list[AuditFinding], bool]:
    """Return the findings, and False if the management API failed. Raise BrokerError."""
    management, failures = None, []
    if settings.broker.management_url:
        try:
            management = await ManagementAudit.fetch_snapshot(settings)
        except ManagementError as error:
            failures.append(
                AuditFinding("unverified", "", f"cannot use the management API: {error}")
            )
    return [*await audit_topology(settings, management), *failures], not failures


def _serialize_finding(finding: AuditFinding) -> dict[str, str]:
    return {
        "level": finding.level,
        "route": finding.route,
        "text": finding.text,
        "mend": finding.remediation,
        "caution": finding.warning,
    }


async def _check_schemas(settings: Settings) -> tuple[list[str], list[str]]:
    """Return the type names and the warnings. Raise RegistryError."""
    async with ValidationService(settings) as service:
        for source in (*settings.routes, *settings.guards):
            service.create_validator(source)
        warnings = await service.check_schemas()
        return service.type_names, warnings
