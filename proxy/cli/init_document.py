"""The settings that `amqp-gate init --from` writes for the channels of an AsyncAPI document."""

import os
from pathlib import Path
from typing import NamedTuple

from proxy.cli.common import ExitCode, exit_with_errors
from proxy.cli.init_exchange import format_scalar
from proxy.registry.api_documents.asyncapi import AsyncApiChannel, AsyncApiDocument
from proxy.registry.api_documents.loader import get_major_version
from proxy.registry.api_documents.nodes import DocumentNode
from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import FileRegistry
from proxy.registry.registry_files import get_document_key
from proxy.schemas.base import SchemaError
from proxy.schemas.channels import CHANNEL_PARAMETER

_MAX_NAME_BYTES = 200
_HEADER_TEMPLATE = """\
# yaml-language-server: $schema=settings.schema.json
# ${{NAME}} and ${{NAME:-default}} read the environment. Paths are relative to this file.

broker:
  url: ${{AMQP_URL:-amqp://guest:guest@localhost:5672/}}

registry:
  path: {path}
"""
_ROUTE_TEMPLATE = """
# These channels name no exchange or queue. Replace the exchange names with yours.
routes:
  - name: channels
    bind:                        # producers publish here
{bindings}\
    queue: channels.inbound
    exchange: channels           # consumers bind here, and receive valid messages only
    {type_setting}
    mode: enforce                # observe forwards invalid messages and logs them
    dead_letter: {{exchange: amqp-gate.dlx, queue: channels.dead}}
"""
_EDGE_TEMPLATE = """
edge:
  listen: 127.0.0.1:5673         # the service connects here instead of to the broker
  guards:
"""
_GUARD_TEMPLATE = """\
    - name: {name}
      {scope}
      {type_setting}
      mode: enforce              # observe forwards invalid messages and logs them
      dead_letter:
        exchange: amqp-gate.dlx
        queue: {dead_letter_queue}
"""


class _Scope(NamedTuple):
    """The setting that names what a guard validates, and its value."""

    setting: str
    name: str


def build_document_settings(document_path: Path, output_directory: Path, *, as_json: bool) -> str:
    """Return the text of a settings file with a guard for each queue and exchange, or exit."""
    try:
        root = _load_document(document_path)
        channels = AsyncApiDocument(root, get_major_version(root)).channels
        channels_by_scope: dict[_Scope, list[AsyncApiChannel]] = {}
        for channel in channels:
            if channel.messages and (scope := _find_scope(channel)):
                channels_by_scope.setdefault(scope, []).append(channel)
        is_spring = root.get_text("info", "x-generator") == "springwolf"
    except RegistryError as error:
        exit_with_errors(ExitCode.USAGE, *error.problems, as_json=as_json)
    except SchemaError as error:
        exit_with_errors(ExitCode.USAGE, f"{document_path.parent}/{error}", as_json=as_json)
    unbound = [each for each in channels if each.messages and not _find_scope(each)]
    if not (channels_by_scope or unbound):
        problem = f"{document_path}: has no channel with a message"
        exit_with_errors(ExitCode.USAGE, problem, as_json=as_json)
    path = os.path.relpath(document_path.parent.resolve(), output_directory.resolve())
    text = _HEADER_TEMPLATE.format(path=format_scalar(str(Path(path, document_path.name))))
    if unbound:
        text += _format_route(unbound, is_spring)
    if channels_by_scope:
        text += _EDGE_TEMPLATE
    for scope, scope_channels in channels_by_scope.items():
        name = scope.name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "default"
        if scope.setting == "exchange" and _Scope("queue", scope.name) in channels_by_scope:
            name += ".publish"
        text += _GUARD_TEMPLATE.format(
            name=format_scalar(name),
            scope=f"{scope.setting}: {format_scalar(scope.name)}",
            type_setting=_format_type_setting(scope_channels, is_spring, scope.setting == "queue"),
            # RabbitMQ reserves the names that start with `amq.`.
            dead_letter_queue=format_scalar(f"{name}.dead".replace("amq.", "amq-", 1)),
        )
    return text


def _format_route(channels: list[AsyncApiChannel], is_spring: bool) -> str:
    keys = dict.fromkeys(
        ".".join("*" if CHANNEL_PARAMETER.search(word) else word for word in key.split("."))
        for channel in channels
        for key in channel.list_routing_keys() or ["#"]
    )
    bindings = "".join(
        f"      - exchange: channels.front\n        routing_key: {format_scalar(key)}\n"
        for key in keys
    )
    type_setting = _format_type_setting(channels, is_spring, is_queue=False)
    return _ROUTE_TEMPLATE.format(bindings=bindings, type_setting=type_setting)


def _load_document(path: Path) -> DocumentNode:
    if not path.is_file():
        raise RegistryError(f"{path}: {'is not a file' if path.exists() else 'does not exist'}")
    registry = FileRegistry([path])
    root = DocumentNode.load_root(registry.indexes[0].files, path.name)
    if str(get_document_key(root.value)).lower() != "asyncapi":
        raise RegistryError(
            f"{path}: is not an AsyncAPI document: it has no top-level asyncapi key"
        )
    registry.check_schemas()
    return root


def _find_scope(channel: AsyncApiChannel) -> _Scope | None:
    """Return the queue that the channel is consumed from, or the exchange it is published to."""
    if queue := channel.get_binding("queue", "name"):
        return _Scope("queue", queue)
    if exchange := channel.get_binding("exchange", "name"):
        return _Scope("exchange", exchange)
    if channel.get_binding("is") == "queue" and channel.address:
        return _Scope("queue", channel.address)
    is_default_exchange = channel.get_binding("exchange", "type") == "default"
    return _Scope("exchange", "") if is_default_exchange else None


def _format_type_setting(channels: list[AsyncApiChannel], is_spring: bool, is_queue: bool) -> str:
    if is_spring:
        return "format: spring"
    type_names = {message.type_name for channel in channels for message in channel.messages}
    ignores_routing_key = any(
        channel.get_binding("exchange", "type") in ("fanout", "headers")
        or not channel.list_routing_keys()
        for channel in channels
    )
    # A queue may have bindings that the document does not list.
    if len(type_names) == 1 and (ignores_routing_key or is_queue):
        return f"type: {format_scalar(f'fixed:{type_names.pop()}')}"
    return f"type: {'property:type' if ignores_routing_key else 'routing_key'}"
