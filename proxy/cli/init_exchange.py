"""The settings that `amqp-gate init --exchange` writes for a live exchange."""

import asyncio
import json
import os
import re

from yarl import URL

from proxy.broker.management import ManagementClient, ManagementError
from proxy.broker.routing_graph import RoutingGraph
from proxy.cli.common import ExitCode, exit_with_errors
from proxy.config.broker import BrokerSettings
from proxy.config.field_types import Locator
from proxy.config.model import InvalidSettingsError, parse_value
from proxy.interception.blockers import explain_unusable_exchange

_DEFAULT_URL = "amqp://guest:guest@localhost:5672/"
_MAX_PREFIX_BYTES = 200
_TEMPLATE = """\
# yaml-language-server: $schema=settings.schema.json
# ${{NAME}} and ${{NAME:-default}} read the environment. Paths are relative to this file.

broker:
  url: ${{AMQP_URL:-{url}}}
  management_url: ${{AMQP_MANAGEMENT_URL:-{management_url}}}

registry:
  path: schemas                  # `amqp-gate infer` writes <type>.json here

routes:
  - name: {name}
    # Producers publish here. `amqp-gate attach` moves its bindings to the target exchange.
    intercept: {intercept}
    queue: {queue}
    # The target exchange must route like the intercepted exchange.
    exchange: {target}
    exchange_type: {exchange_type}
{arguments}\
    unroutable: drop             # as the broker does with a message that matches no queue
    # The message type selects the schema: property:type, routing_key, header:NAME, ...
    type: {locator}
    mode: observe                # enforce dead-letters invalid messages
    dead_letter:
      exchange: {dead_letter_exchange}
      queue: {dead_letter_queue}
"""


def build_exchange_settings(exchange: str, locator: str | None, *, as_json: bool) -> str:
    """Read `exchange` from the broker and return the settings file's text, or exit."""
    url = os.environ.get("AMQP_URL") or _DEFAULT_URL
    locator, subject = locator or "property:type", "--type"
    try:
        parse_value(Locator, locator)
        subject = "AMQP_URL"
        BrokerSettings.parse_fields(url=url)
        subject = "AMQP_MANAGEMENT_URL"
        management_url = os.environ.get(subject) or _derive_management_url(URL(url))
        broker = BrokerSettings.parse_fields(url=url, management_url=management_url)
    except InvalidSettingsError as error:
        _, problem = error.conflicts[0]
        exit_with_errors(ExitCode.USAGE, f"{subject}: {problem}", as_json=as_json)
    try:
        graph = asyncio.run(RoutingGraph.fetch_snapshot(ManagementClient(broker)))
    except ManagementError as error:
        problem = f"cannot use the management API: {error} (set AMQP_URL and AMQP_MANAGEMENT_URL)"
        exit_with_errors(ExitCode.UNREACHABLE, problem, as_json=as_json)
    if cause := explain_unusable_exchange(graph, exchange):
        problem = f"--exchange: in virtual host {broker.vhost!r}, {cause}"
        exit_with_errors(ExitCode.USAGE, problem, as_json=as_json)
    # RabbitMQ reserves the names that start with `amq.`.
    prefix = re.sub(r"^amq(\.|$)", "amq-", exchange)
    prefix = prefix.encode()[:_MAX_PREFIX_BYTES].decode(errors="ignore")
    alternate = graph.get_alternate_exchange(exchange)
    values = {
        "name": prefix,
        "intercept": exchange,
        "queue": f"{prefix}.inbound",
        "target": f"{prefix}.checked",
        "exchange_type": graph.exchanges[exchange].type,
        "locator": locator,
        "dead_letter_exchange": f"{prefix}.dlx",
        "dead_letter_queue": f"{prefix}.dead",
    }
    arguments = (
        f"    exchange_arguments:\n      alternate-exchange: {format_scalar(alternate or '')}\n"
    )
    return _TEMPLATE.format(
        url=_DEFAULT_URL,
        management_url=management_url,
        arguments=arguments if alternate else "",
        **{key: format_scalar(value) for key, value in values.items()},
    )


def _derive_management_url(url: URL) -> str:
    scheme, port = ("https", 15671) if url.scheme == "amqps" else ("http", 15672)
    return str(URL.build(scheme=scheme, host=url.host or "", port=port))


def format_scalar(text: str) -> str:
    """Return YAML that the settings loader reads as the string `text`."""
    if re.fullmatch(
        r"(?i)(?!(null|true|false|yes|no|on|off|y|n)$)[a-z][a-z0-9_.:-]*[a-z0-9]", text
    ):
        return text
    escaped = re.sub(r"\$\{[A-Za-z_]\w*(:-[^}]*)?\}", r"$\g<0>", text)
    quoted = json.dumps(escaped, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
