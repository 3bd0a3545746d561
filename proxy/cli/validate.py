"""The `amqp-gate validate` command."""

import json
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
lazy import asyncio
lazy from difflib import get_close_matches

import click
from click.exceptions import Exit
from msgspec.structs import replace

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
lazy from proxy.amqp import field_tables
lazy from proxy.amqp.frames import Message
lazy from proxy.amqp.properties import Properties
lazy from proxy.config.edge import GuardSettings
lazy from proxy.config.model import get_fields
lazy from proxy.config.routes import RouteSettings
lazy from proxy.config.settings import Settings
lazy from proxy.config.topic_patterns import compile_type_map
lazy from proxy.config.validation import ValidationSettings
lazy from proxy.schemas.result import (
    UNKNOWN_TYPE_LABEL,
    DeadLetterReason,
    ValidationResult,
    ValidationStatus,
)
lazy from proxy.validation.envelope_presets import ENVELOPE_PRESETS
lazy from proxy.validation.type_modes import is_skipped
lazy from proxy.validation_service.service import ValidationService

_SCHEMA_FETCH_TIMEOUT = 60.0
_MAX_SHORT_STRING_BYTES = 255
_UNUSED_SETTINGS = frozenset({"mode", "correctable", "producer"})
"""The settings that do not affect the result of a validation."""

type _RouteOrGuard = RouteSettings | GuardSettings


@click.command("validate")
@settings_file_option
@click.argument(
    "paths",
    nargs=-1,
    type=Path,
    required=True,
    metavar="MESSAGE...",
    help="Files that each contain one body. - reads standard input.",
)
@click.option(
    "--route",
    "route_name",
    metavar="NAME",
    help="The route or guard to use. Required if they validate differently.",
)
@click.option(
    "--type",
    "type_name",
    metavar="TYPE",
    help="The message type, instead of the one at the `type` setting.",
)
@click.option("--routing-key", metavar="KEY", help="The routing key.")
@click.option(
    "--header",
    "header_options",
    multiple=True,
    metavar="NAME=VALUE",
    help="A string header, or NAME:=JSON for a number or boolean. Repeatable.",
)
@click.option("--version", metavar="VERSION", help="Validate against this version only.")
@click.option("--content-type", metavar="TEXT", help="The content_type property.")
@click.option(
    "--content-encoding", metavar="TEXT", help="The content_encoding property, e.g. gzip."
)
@json_option
def validate_files(
    config: Path,
    paths: tuple[Path, ...],
    route_name: str | None,
    type_name: str | None,
    routing_key: str | None,
    header_options: tuple[str, ...],
    version: str | None,
    content_type: str | None,
    content_encoding: str | None,
    as_json: bool,
) -> None:
    """Validate message bodies from files, as `run` would."""
    settings = read_settings(config, as_json=as_json)
    source = _select_source(settings, route_name, as_json)
    locators = [source.type] if source.type else ENVELOPE_PRESETS[source.format].type_locators
    try:
        headers = dict(map(_parse_header_option, header_options))
        key = _encode_short_string("--routing-key", routing_key or "")
        if not type_name:
            _check_type_is_supplied(source.name, locators, routing_key, headers)
    except ValueError as error:
        exit_with_errors(ExitCode.USAGE, error, as_json=as_json)
    if type_name and source.type != "routing_key":
        type_name = compile_type_map(source.type_map)(type_name)
    overrides = {"type": type_name, "version": version}
    source = replace(source, **{key: f"fixed:{value}" for key, value in overrides.items() if value})

    try:
        bodies = {str(path): _read_body(path, settings.limits.body) for path in paths}
    except OSError as error:
        cause = f"{error.filename}: cannot be read: {error.strerror}"
        exit_with_errors(ExitCode.USAGE, cause, as_json=as_json)
    messages = {
        file_name: _build_message(
            body,
            content_type or _guess_content_type(source, body, bool(type_name or headers)),
            content_encoding,
            key,
            headers,
        )
        for file_name, body in bodies.items()
    }

    try:
        reports = asyncio.run(_validate_messages(settings, source, messages))
    except RegistryError as error:
        exit_with_errors(get_exit_code(error), *error.problems, as_json=as_json)
    all_valid = all(report["valid"] for report in reports)
    if as_json:
        print_json({"ok": all_valid, "route": source.name, "messages": reports})
    else:
        for report in reports:
            _print_report(report)
    raise Exit(ExitCode.SUCCESS if all_valid else ExitCode.FINDING)


def _select_source(settings: Settings, name: str | None, as_json: bool) -> _RouteOrGuard:
    """Return the route or guard `name`. It is optional if all of them validate alike."""
    sources: list[_RouteOrGuard] = [*settings.routes, *settings.guards]
    if not sources:
        exit_with_errors(ExitCode.USAGE, "there are no routes or guards", as_json=as_json)
    matches = [source for source in sources if name in (None, source.name)]
    keys = get_fields(ValidationSettings).keys() - _UNUSED_SETTINGS
    distinct_settings = {json.dumps([getattr(source, key) for key in keys]) for source in matches}
    if len(distinct_settings) != 1:
        cause = "pass --route" if name is None else f"there is no route or guard {name!r}"
        choices = ", ".join(source.name for source in sources)
        exit_with_errors(ExitCode.USAGE, f"{cause}; choose from {choices}", as_json=as_json)
    return matches[0]


def _encode_short_string(option: str, text: str) -> bytes:
    """Return the bytes of a command-line argument. Raise ValueError above 255 bytes."""
    if len(encoded := os.fsencode(text)) > _MAX_SHORT_STRING_BYTES:
        raise ValueError(f"{option} must be at most {_MAX_SHORT_STRING_BYTES} bytes")
    return encoded


def _parse_header_option(text: str) -> tuple[bytes, bytes]:
    """Return the name and encoded value of NAME=VALUE or NAME:=JSON. Raise ValueError."""
    name, separator, value = text.partition("=")
    if not (separator and name.removesuffix(":")):
        raise ValueError(f"--header expects NAME=VALUE or NAME:=JSON, not {text!r}")
    encoded_name = _encode_short_string("a --header name", name.removesuffix(":"))
    if not name.endswith(":"):
        return encoded_name, field_tables.encode_string_value(os.fsencode(value))
    try:
        table = field_tables.encode_table({"": json.loads(value)})
    except ValueError, RecursionError, struct.error:
        cause = "expects a JSON string, boolean or 64-bit number"
        raise ValueError(f"--header {name}= {cause}") from None
    return encoded_name, field_tables.split_table(table[4:])[0][1]


def _check_type_is_supplied(
    source_name: str, locators: Sequence[str], routing_key: str | None, headers: dict[bytes, bytes]
) -> None:
    """Raise ValueError unless the body or an option supplies a value for one of `locators`."""
    supplied = {f"header:{os.fsdecode(name)}" for name in headers}
    if routing_key is not None:
        supplied.add("routing_key")
    if supplied.isdisjoint(locators) and not all(
        locator.startswith(("body:", "fixed:")) for locator in locators
    ):
        kind, _, name = locators[0].partition(":")
        option = {"routing_key": " or --routing-key", "header": f" or --header {name}=TYPE"}
        raise ValueError(
            f"{source_name} reads the type from {locators[0]}, which a file lacks;"
            f" pass --type{option.get(kind, '')}"
        )


def _read_body(path: Path, limit: int) -> bytes:
    """Read at most `limit + 1` bytes, which is enough to detect an oversized body."""
    if str(path) == "-":
        return sys.stdin.buffer.read(limit + 1)
    with path.open("rb") as stream:
        return stream.read(limit + 1)


def build_file_message(source: _RouteOrGuard, body: bytes, type_name: str | None) -> Message:
    """Return a message for `source` that has only a body and the likely content type."""
    return _build_message(body, _guess_content_type(source, body, bool(type_name)), None, b"", {})


def _guess_content_type(source: _RouteOrGuard, body: bytes, has_metadata: bool) -> str:
    """Return the envelope's media type, unless `body` is the data of a binary-mode CloudEvent."""
    if source.format == "cloudevents" and has_metadata and b'"specversion"' not in body:
        return ""
    return ENVELOPE_PRESETS[source.format].media_type.decode()


def _build_message(
    body: bytes,
    content_type: str,
    content_encoding: str | None,
    routing_key: bytes,
    headers: dict[bytes, bytes],
) -> Message:
    properties = Properties()
    for field, text in (("content_type", content_type), ("content_encoding", content_encoding)):
        properties.fields[field] = (text or "").encode(errors="replace")[:_MAX_SHORT_STRING_BYTES]
    properties.headers = list(headers.items()) or None
    return Message(b"", routing_key, properties.encode(), body)


async def _validate_messages(
    settings: Settings, source: _RouteOrGuard, messages: dict[str, Message]
) -> list[dict[str, Any]]:
    """Return one report for each file. Raise RegistryError if a schema is unavailable."""
    outcomes = []
    async with ValidationService(settings) as service:
        validator = service.create_validator(source)
        for file_name, message in messages.items():
            result = await service.validate_message(validator, message, _SCHEMA_FETCH_TIMEOUT)
            if result.status is ValidationStatus.PENDING:
                raise service.get_last_error()
            errors = [(result.pointer, result.rule)] if result.reason else []
            if result.reason is DeadLetterReason.SCHEMA_VIOLATION:
                errors = await service.list_errors(validator, message, reveal=True) or errors
            outcomes.append((file_name, result, errors))
    type_names = service.type_names
    return [_build_report(*outcome, type_names) for outcome in outcomes]


def _build_report(
    file_name: str, result: ValidationResult, errors: list[tuple[str, str]], type_names: list[str]
) -> dict[str, Any]:
    similar_types = get_close_matches(result.declared_type, type_names, 1)
    registered_type = None if result.type == UNKNOWN_TYPE_LABEL else result.type
    return {
        "file": file_name,
        "valid": result.is_accepted,
        "type": result.declared_type or registered_type,
        "version": result.version or None,
        "reason": result.reason,
        "errors": [{"pointer": pointer, "rule": rule} for pointer, rule in errors],
        "skipped": is_skipped(result),
        "nearest_type": similar_types[0] if similar_types else None,
    }


def _print_report(report: dict[str, Any]) -> None:
    suffix = f" ({report['type']})" if report["type"] else ""
    if report["version"]:
        suffix = f" ({report['type']}, version {report['version']})"
    if report["skipped"]:
        print_line(f"{report['file']}: accepted without validation, because type_modes skips it")
    elif report["valid"] and not suffix:
        print_line(f"{report['file']}: accepted without validation, because its type has no schema")
    else:
        print_line(f"{report['file']}: {report['reason'] or 'valid'}{suffix}")
    for error in report["errors"]:
        print_line("  " + ": ".join(filter(None, (error["pointer"], error["rule"]))))
    if report["nearest_type"]:
        print_line(f"  the nearest known type is {report['nearest_type']}")
