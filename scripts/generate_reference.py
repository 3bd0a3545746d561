"""Generates the reference pages and JSON Schemas from the code: `make reference`."""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click
from msgspec import NODEFAULT
from msgspec.structs import FieldInfo

from proxy.cli.main import dispatch_command
from proxy.config import field_types, loader
from proxy.config.json_schema import (
    build_settings_schema,
    format_default,
    get_section_name,
    read_descriptions,
)
from proxy.config.model import Bounds, SettingsModel, ValueFormat, get_fields
from proxy.config.settings import Settings
from proxy.config.validation import ValidationSettings
from testkit.tool_installer import ROOT

VALUES_SCHEMA_FILE = ROOT / "helm/amqp-gate/values.schema.json"

_SETTINGS_INTRODUCTION = f"""\
# Settings

<!-- Generated from the models in proxy/config by `make reference`. -->

The gate reads one YAML file of up to {loader.MAX_FILE_BYTES >> 20} MiB at startup. It requires \
`broker`, and at least one of
`routes`, `retries` and `edge`. `amqp-gate check -c FILE` reports every error with its line number,
including unknown and duplicate keys.

`amqp-gate init` writes an example and [settings.schema.json](../../config/settings.schema.json).
Editors use that schema if the file starts with
`# yaml-language-server: $schema=settings.schema.json`.

## Value types

| Type | Format | Example |
|---|---|---|
| duration | At least `1ms`, in {", ".join(f"`{unit}`" for unit in field_types.DURATION_UNITS)} \
| `1.5s` |
| size | Positive, in {", ".join(f"`{unit}`" for unit in field_types.SIZE_UNITS)} | `16MiB` |
| path | Relative to the settings file | `schemas` |
| address | `HOST:PORT`, with an IPv6 host in brackets and quotes | `127.0.0.1:9673` |
| string | Quoted if it contains YAML syntax | `"#"` |

## Environment variables

| Syntax | Expands to |
|---|---|
| `${{NAME}}` | The variable's value. An unset variable is an error. |
| `${{NAME:-default}}` | The value, or `default` if the variable is unset or empty |
| `$${{NAME}}` | The literal `${{NAME}}` |

A variable supplies all or part of one value, never keys or list items. Quote it inside
`{{...}}` and `[...]`.
"""

_TYPE_NAMES = frozendict({bool: "boolean", int: "integer", str: "string", Path: "path"})


def _format_table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    """Format a Markdown table, with each row on one line."""
    header, *body = (
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |"
        for row in (headings, *rows)
    )
    return "\n".join((header, "|---" * len(headings) + "|", *body)) + "\n"


def _iter_models(annotation: Any) -> Iterator[type[SettingsModel]]:
    """Yield the settings models in a field's `annotation`, including in lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, SettingsModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_models(argument)


def _iter_sections(
    model: type[SettingsModel], prefix: str = ""
) -> Iterator[tuple[type[SettingsModel], str]]:
    """Yield every model nested in `model` with its key path, such as `routes[].bind[]`."""
    for key, field in get_fields(model).items():
        for section in _iter_models(field.type):
            key_path = prefix + key + ("[]" if get_origin(field.type) is list else "")
            yield section, key_path
            yield from _iter_sections(section, f"{key_path}.")


def _format_section_link(model: type[SettingsModel]) -> str:
    name = get_section_name(model.__name__)
    return f"[{name}](#{name.lower()})"


def _format_bounds(bounds: Bounds, unit: str) -> str:
    labeled_bounds = zip(("from", "up to"), bounds, strict=True)
    return "".join(f" {label} {bound}{unit}" for label, bound in labeled_bounds if bound)


def _describe_type(annotation: Any) -> str:
    """Describe a field's type, with its bounds."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        has_format = isinstance(arguments[1], ValueFormat)
        name = arguments[1].name if has_format else _describe_type(arguments[0])
        bounds = next((item for item in arguments if isinstance(item, Bounds)), Bounds())
        return name + _format_bounds(bounds, "s" if name == "duration" else "")
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is list:
        return f"list of {_describe_type(arguments[0])}"
    if origin is dict:
        return f"map to {_describe_type(arguments[1])}"
    if origin:
        return ", ".join(_describe_type(member) for member in arguments if member is not type(None))
    return _TYPE_NAMES.get(annotation) or _format_section_link(annotation)


def _format_default(field: FieldInfo) -> str:
    if field.required:
        return "required"
    if (default := format_default(field)) in (NODEFAULT, None, [], {}, ""):
        return ""
    literal = json.dumps(default)
    needs_quotes = "#" in literal or "{" in literal
    return f"`{literal if needs_quotes else literal.replace('"', '')}`"


def _format_settings_table(model: type[SettingsModel]) -> str:
    """Tabulate the fields of `model`, required ones first. Inherited fields become a link."""
    inherits_validation = ValidationSettings in model.__bases__
    rows = []
    for key, field in sorted(get_fields(model).items(), key=lambda row: not row[1].required):
        if not (inherits_validation and key in get_fields(ValidationSettings)):
            type_name, description = _describe_type(field.type), read_descriptions(model)[key]
            rows.append((f"`{key}`", type_name, _format_default(field), description))
    table = _format_table(("Key", "Type", "Default", "Description"), rows)
    if inherits_validation:
        return f"It also accepts the keys of {_format_section_link(ValidationSettings)}.\n\n{table}"
    return table


def render_settings_page() -> str:
    """Render the settings reference, with one section for each model."""
    key_paths: dict[type[SettingsModel], list[str]] = {}
    for model, key_path in _iter_sections(Settings):
        key_paths.setdefault(model, []).append(f"`{key_path}`")
        if issubclass(model, ValidationSettings):
            key_paths.setdefault(ValidationSettings, []).append(f"`{key_path}`")
    blocks = [_SETTINGS_INTRODUCTION, "## Top level\n", _format_settings_table(Settings)]
    for model, paths in key_paths.items():
        blocks += (
            f"## {get_section_name(model.__name__)}\n",
            f"Used in {', '.join(paths)}.\n",
            _format_settings_table(model),
        )
    return "\n".join(blocks)


def _list_parameter_rows(command: Any) -> list[tuple[str, str]]:
    """List the (syntax, help text) pairs that `--help` prints for a command."""
    context = click.Context(command)
    records = (parameter.get_help_record(context) for parameter in command.params)
    return [(f"`{syntax}`", help_text) for syntax, help_text in filter(None, records)]


def _iter_command_blocks(
    command: Any, names: tuple[str, ...] = (), shared_rows: Iterable[tuple[str, str]] = ()
) -> Iterator[str]:
    """Yield the Markdown for `command` and its subcommands, omitting `shared_rows`."""
    if names:
        yield f"{'#' * (len(names) + 1)} {' '.join(names)}\n"
    yield f"{inspect.cleandoc(command.help)}\n"
    rows = [row for row in _list_parameter_rows(command) if row not in shared_rows]
    context = click.Context(command)
    subcommand_names = command.list_commands(context) if isinstance(command, click.Group) else []
    subcommands = {name: command.get_command(context, name) for name in subcommand_names}
    common_rows = []
    if names and subcommands:
        first, *others = map(_list_parameter_rows, subcommands.values())
        common_rows = [row for row in first if all(row in other for other in others)]
        yield "Every subcommand accepts these options.\n"
    if rows or common_rows:
        yield _format_table(("Parameter", "Description"), rows + common_rows)
    for name, subcommand in subcommands.items():
        yield from _iter_command_blocks(subcommand, (*names, name), common_rows)


def render_commands_page() -> str:
    """Render the command reference from the help texts of the CLI."""
    header = "# Commands\n\n<!-- Generated from proxy/cli by `make reference`. -->\n"
    return "\n".join((header, *_iter_command_blocks(dispatch_command)))


def _replace_alternative_with_condition(setting: dict[str, Any]) -> None:
    """Rewrite "X or null" and "X or ${NAME}" with `if`, so that Helm reports only X's errors."""
    match setting.get("anyOf"):
        case [schema, ({"type": "null"} | {"$ref": "#/definitions/Variable"}) as alternative]:
            del setting["anyOf"]
            setting |= {"if": alternative, "else": schema}


def build_values_schema() -> dict[str, Any]:
    """Return the chart's values schema with its `definitions` rebuilt from the settings models."""
    schema = build_settings_schema()
    definitions = schema["definitions"]
    # `required` is omitted: the default values have no settings, and checks.yaml reports that.
    definitions["Settings"] = {
        keyword: schema[keyword] for keyword in ("type", "additionalProperties", "properties")
    }
    for definition in definitions.values():
        for setting in definition.get("properties", {}).values():
            setting.pop("default", None)
            _replace_alternative_with_condition(setting)
    return json.loads(VALUES_SCHEMA_FILE.read_text("utf-8")) | {"definitions": definitions}


def render_generated_files() -> dict[Path, str]:
    """Return the expected content of every generated file."""
    return {
        ROOT / "docs/reference/commands.md": render_commands_page(),
        ROOT / "docs/reference/settings.md": render_settings_page(),
        ROOT / "config/settings.schema.json": json.dumps(build_settings_schema(), indent=2) + "\n",
        VALUES_SCHEMA_FILE: json.dumps(build_values_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for file, text in render_generated_files().items():
        file.write_text(text, encoding="utf-8")
        print("wrote", file.relative_to(ROOT))
