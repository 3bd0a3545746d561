"""Loads the settings file and reports every configuration error with its line number."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from proxy.config.cross_validation import find_conflicts
from proxy.config.edge import GuardSettings
from proxy.config.model import (
    InvalidSettingsError,
    SettingConflict,
    SettingPath,
    format_path,
    parse_value,
)
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings, SourceSettings

MAX_FILE_BYTES = 1 << 20
MAX_NODE_COUNT = 200_000  # YAML aliases can expand a small file to a huge tree.
_VARIABLE_PATTERN = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_SOURCE_MODELS: frozendict[SettingPath, type[SourceSettings]] = frozendict(
    {
        ("routes",): RouteSettings,
        ("retries",): RetrySettings,
        ("edge", "guards"): GuardSettings,
    }
)


@dataclass(frozen=True)
class SettingsIssue:
    """One configuration error. `setting` is a path such as `routes[0].queue`, or empty."""

    file: Path
    line: int | None
    setting: str
    cause: str

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else str(self.file)
        return ": ".join(filter(None, (location, self.setting, self.cause)))


class SettingsError(Exception):
    """The settings file is unreadable or invalid. `issues` lists every error."""

    def __init__(self, *issues: SettingsIssue) -> None:
        super().__init__("\n".join(map(str, issues)))
        self.issues = issues


def load_settings(file: Path) -> Settings:
    """Parse `file`, expand environment variables and validate the result.

    Raises SettingsError with all errors, sorted by line number.
    """
    try:
        tree = _read_yaml(file)
        expander = _VariableExpander()
        data = expander.expand_node(tree, ())
    except RecursionError, OverflowError:
        raise SettingsError(
            SettingsIssue(file, None, "", "YAML nesting or alias expansion exceeds the limit")
        ) from None

    conflicts = list(expander.unset_variables)
    errors: list[SettingConflict] = []
    try:
        settings: Settings = parse_value(Settings, data, file.parent)
    except InvalidSettingsError as error:
        errors = error.conflicts
    unset_paths = {path for path, _ in conflicts}
    conflicts += [(path, cause) for path, cause in errors if path not in unset_paths]
    conflicts += _find_cross_setting_conflicts(data, errors)
    if conflicts:
        issues = dict.fromkeys(
            SettingsIssue(file, _find_line_number(tree, path), format_path(path), cause)
            for path, cause in conflicts
        )
        raise SettingsError(*sorted(issues, key=lambda issue: issue.line or 0))
    return settings


def _read_yaml(file: Path) -> Any:
    line = None
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            cause = "larger than 1 MiB"
        elif isinstance(tree := YAML().load(content), dict):
            return tree
        else:
            cause = "contains no settings; run `amqp-gate init` to create an example"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except MarkedYAMLError as error:
        # The library's full text quotes the line, which may contain a password.
        line = error.problem_mark.line + 1 if error.problem_mark else None
        is_duplicate = isinstance(error, DuplicateKeyError)
        cause = "duplicate key" if is_duplicate else f"not valid YAML: {error.problem}"
    except YAMLError as error:
        cause = f"not UTF-8 text: {str(error).splitlines()[0]}"
    except ValueError as error:
        cause = f"not valid YAML: {error}"
    raise SettingsError(SettingsIssue(file, line, "", cause))


class _VariableExpander:
    """Expands `${NAME}` in parsed values, so that a variable cannot inject YAML structure."""

    def __init__(self) -> None:
        self.unset_variables: list[SettingConflict] = []
        self._node_count = 0

    def expand_node(self, node: Any, path: SettingPath) -> Any:
        """Return an expanded copy of `node`. Raises OverflowError above MAX_NODE_COUNT nodes."""
        self._node_count += 1
        if self._node_count > MAX_NODE_COUNT:
            raise OverflowError
        if isinstance(node, dict):
            return {
                str(key): self.expand_node(value, (*path, str(key))) for key, value in node.items()
            }
        if isinstance(node, list):
            return [self.expand_node(item, (*path, index)) for index, item in enumerate(node)]
        if isinstance(node, str):
            return _VARIABLE_PATTERN.sub(
                lambda match: self._resolve_variable(match, path), str(node)
            )
        return node

    def _resolve_variable(self, match: re.Match[str], path: SettingPath) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            self.unset_variables.append((path, f"the environment variable {name} is not set"))
        return os.environ.get(name, match[0])


def _resolve_path(node: Any, path: SettingPath) -> tuple[SettingPath, Any]:
    """Return the longest prefix of `path` that exists in `node`, and the value there."""
    for depth, step in enumerate(path):
        in_list = isinstance(node, list) and isinstance(step, int) and step < len(node)
        if not (in_list or (isinstance(node, dict) and step in node)):
            return path[:depth], node
        node = node[step]
    return path, node


def _find_cross_setting_conflicts(
    data: dict[str, Any], errors: list[SettingConflict]
) -> Iterator[SettingConflict]:
    """Run the cross-setting checks, so that one run reports field errors and conflicts.

    Removes the invalid keys from `data` first, so that the rest of each source can be checked.
    """
    for path in sorted((path for path, _ in errors), key=len, reverse=True):
        while path and isinstance(path[-1], int):
            path = path[:-1]
        if any(isinstance(step, int) for step in path) and _resolve_path(data, path)[0] == path:
            _resolve_path(data, path[:-1])[1].pop(path[-1], None)
    sources: dict[SettingPath, SourceSettings] = {}
    for section, model in _SOURCE_MODELS.items():
        resolved_path, items = _resolve_path(data, section)
        if resolved_path != section or not isinstance(items, list):
            continue
        for index, item in enumerate(items):
            with contextlib.suppress(InvalidSettingsError):
                sources[(*section, index)] = parse_value(model, item)
    yield from find_conflicts(sources)
    if data.get("registry") is None and not all(
        isinstance(source, RetrySettings) for source in sources.values()
    ):
        yield (), "missing key 'registry', which routes and guards require"
    if not errors and not sources and data.get("edge") is None:
        yield (), "at least one of routes, retries and edge is required"


def _find_line_number(tree: Any, path: SettingPath) -> int:
    line = 0
    for step in _resolve_path(tree, path)[0]:
        # A key that came through a `<<` merge has no position of its own.
        line = (tree.lc.data or {}).get(step, [line])[0]
        tree = tree[step]
    return line + 1
