"""Finds the bindings of an intercepted exchange that avoid the gate."""

import asyncio
from collections.abc import AsyncIterator

from proxy.broker import metrics
from proxy.broker.audit_finding import AuditFinding
from proxy.broker.management import BindingInfo, ManagementClient, ManagementError
from proxy.broker.routing_graph import get_destination
from proxy.broker.topology_spec import get_switch_exchange_name, get_tap_exchange_name
from proxy.config.routes import RouteSettings
from proxy.config.settings import Settings

POLL_INTERVAL = 5.0


async def _fetch_bindings(client: ManagementClient, exchange: str) -> list[BindingInfo]:
    path = "exchanges", client.vhost, exchange, "bindings", "source"
    return await client.get_json(list[BindingInfo], *path) or []


async def fetch_bypasses(
    client: ManagementClient, route: RouteSettings
) -> list[BindingInfo] | None:
    """Return the bindings that avoid `route`, or None if it is not attached."""
    assert route.intercept
    switch, tap = get_switch_exchange_name(route.queue), get_tap_exchange_name(route.queue)
    if ("exchange", tap) not in map(get_destination, await _fetch_bindings(client, switch)):
        return None
    bindings = await _fetch_bindings(client, route.intercept)
    return [binding for binding in bindings if get_destination(binding) != ("exchange", switch)]


async def iter_bypass_findings(
    client: ManagementClient, settings: Settings
) -> AsyncIterator[AuditFinding]:
    """Yield a finding for each bypass and each detached route. Raises ManagementError."""
    for route in settings.routes:
        if not route.intercept:
            continue
        if (bypasses := await fetch_bypasses(client, route)) is None:
            text = f"the route is not attached, so it validates nothing from {route.intercept!r}"
            yield AuditFinding("note", route.name, text, "Run amqp-gate attach.")
        for binding in bypasses or ():
            yield AuditFinding(
                "unsafe",
                route.name,
                f"bypass: {binding.destination_type} {binding.destination!r} is bound to"
                f" {route.intercept!r} with key {binding.routing_key!r}, and receives unvalidated"
                " messages, possibly as duplicates",
                f"Run amqp-gate attach again, and make the consumer bind to {route.exchange!r}.",
            )


async def monitor_bypasses(settings: Settings) -> None:
    """Update `amqp_gate_bypass_bindings` every POLL_INTERVAL seconds until cancelled."""
    client = ManagementClient(settings.broker)
    routes = [route for route in settings.routes if route.intercept]
    try:
        while True:
            for route in routes:
                try:
                    bypasses = await fetch_bypasses(client, route)
                except ManagementError:
                    continue  # The gauge keeps its value, and PolicyMonitor reports the failure.
                metrics.BYPASS_BINDINGS.get_series(route.name).value = len(bypasses or ())
            await asyncio.sleep(POLL_INTERVAL)
    finally:
        for route in routes:
            metrics.BYPASS_BINDINGS.remove_series(route.name)
