"""The base class of the settings sections, and the parser that their annotations drive.

A field's annotation is a section, a `Literal`, `bool`, `int`, `str`, `Path`, or a list, dictionary
or union of those. Its `Annotated` metadata is a `ValueFormat`, `Bounds`, or a function that returns
the checked value and raises ValueError.

The parser reports every error in one pass, which msgspec does not. pydantic does, but would add
12 MiB to each gate and double the startup time of each command.
"""

import difflib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

import msgspec

type SettingPath = tuple[str | int, ...]
"""The keys and list indexes that lead from the top of the file to a setting."""
type SettingConflict = tuple[SettingPath, str]
"""The path of a setting, and the cause of its error."""

_BOOLEAN_WORDS = frozendict(
    dict.fromkeys(["true", "yes", "on", "t", "y", "1"], True)
    | dict.fromkeys(["false", "no", "off", "f", "n", "0"], False)
)


class ValueFormat(NamedTuple):
    """Replaces the parser of the annotated type."""

    parse_value: Callable[[Any], Any]
    name: str
    """The name of the format in the settings reference."""
    json_schema: frozendict[str, Any]
    format_value: Callable[[Any], str] = str
    """The inverse of `parse_value`, for the defaults in the reference and the JSON Schema."""


class Bounds(NamedTuple):
    """The inclusive range of a number."""

    minimum: int | None = None
    maximum: int | None = None

    def __call__(self, value: float) -> float:
        """Return `value`. Raises ValueError if it is out of range."""
        if self.minimum is not None and value < self.minimum:
            raise ValueError(f"must be greater than or equal to {self.minimum}")
        if self.maximum is not None and value > self.maximum:
            raise ValueError(f"must be less than or equal to {self.maximum}")
        return value


def format_path(path: SettingPath) -> str:
    """Return `path` in the form `routes[0].queue`."""
    segments = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(segments).lstrip(".")


class InvalidSettingsError(ValueError):
    """A value does not match its annotation. `conflicts` lists every error."""

    def __init__(self, conflicts: list[SettingConflict]) -> None:
        super().__init__("; ".join(f"{format_path(path)}: {cause}" for path, cause in conflicts))
        self.conflicts = conflicts


class _KeywordOnlyMeta(msgspec.StructMeta):
    """Sets `kw_only`, which a subclass of a Struct does not inherit."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return super().__new__(cls, *arguments, kw_only=True, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(msgspec.field,))
class SettingsModel(msgspec.Struct, frozen=True, metaclass=_KeywordOnlyMeta):
    """A section of the settings file. Field docstrings generate the settings reference.

    The constructor takes parsed values, and checks nothing.
    """

    @classmethod
    def parse_fields(cls, **values: object) -> Self:
        """Create the section from values in the file's syntax. Raises InvalidSettingsError."""
        section: Self = parse_value(cls, values)
        return section

    def check_consistency(self) -> None:
        """Raise ValueError if the values, which are each valid, contradict each other."""

    def __repr__(self) -> str:
        """Omit the values, which can contain passwords."""
        return f"<{type(self).__name__}>"


@cache
def get_fields(model: type[SettingsModel]) -> frozendict[str, msgspec.structs.FieldInfo]:
    """Return the fields of `model` by name."""
    return frozendict({field.name: field for field in msgspec.structs.fields(model)})


def parse_value(annotation: Any, value: object, base_directory: Path = Path()) -> Any:
    """Convert `value` to the type `annotation`. Raises InvalidSettingsError."""
    parser = _ValueParser(base_directory)
    parsed = parser.parse_at_path(annotation, value, ())
    if parser.conflicts:
        raise InvalidSettingsError(parser.conflicts)
    return parsed


class _ValueParser:
    def __init__(self, base_directory: Path) -> None:
        self.conflicts: list[SettingConflict] = []
        self._base_directory = base_directory

    def parse_at_path(self, annotation: Any, value: Any, path: SettingPath) -> Any:
        """Return the parsed value, which is unusable if this call has added to `conflicts`."""
        try:
            return self._convert_value(annotation, value, path)
        except ValueError as error:
            self.conflicts.append((path, str(error)))
            return None

    def _convert_value(self, annotation: Any, value: Any, path: SettingPath) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._convert_annotated(arguments[0], arguments[1:], value, path)
        if origin is Union:
            if value is None and NoneType in arguments:
                return None
            # The alternatives are one type, or a scalar type and a list of it.
            is_list = isinstance(value, list) and get_origin(arguments[1]) is list
            return self._convert_value(arguments[is_list], value, path)
        if origin is Literal:
            if value not in arguments:
                *others, last = map(repr, arguments)
                raise ValueError(f"must be {', '.join(others)} or {last}")
            return value
        if origin is list:
            if not isinstance(value, list):
                raise ValueError("must be a list")
            return [
                self.parse_at_path(arguments[0], item, (*path, index))
                for index, item in enumerate(value)
            ]
        if annotation is Path:
            if not isinstance(value, str | Path):
                raise ValueError("must be a path")
            return self._base_directory / value
        if parse_scalar := _SCALAR_PARSERS.get(annotation):
            return parse_scalar(value)
        if not isinstance(value, dict):
            raise ValueError("must be a mapping")
        if origin is None:
            return self._convert_section(annotation, value, path)
        key_type, value_type = arguments
        return {
            self.parse_at_path(key_type, key, (*path, key)): self.parse_at_path(
                value_type, item, (*path, key)
            )
            for key, item in value.items()
        }

    def _convert_annotated(
        self, annotation: Any, metadata: tuple[Any, ...], value: Any, path: SettingPath
    ) -> Any:
        conflict_count = len(self.conflicts)
        if isinstance(value_format := metadata[0], ValueFormat):
            value, metadata = value_format.parse_value(value), metadata[1:]
        else:
            value = self._convert_value(annotation, value, path)
        if len(self.conflicts) == conflict_count:
            for check_value in metadata:
                value = check_value(value)
        return value

    def _convert_section(
        self, model: type[SettingsModel], mapping: dict[str, Any], path: SettingPath
    ) -> SettingsModel | None:
        conflict_count, fields, values = len(self.conflicts), get_fields(model), {}
        for key, field in fields.items():
            if key in mapping:
                values[key] = self.parse_at_path(field.type, mapping[key], (*path, key))
            elif field.required:
                self.conflicts.append((path, f"missing required key {key!r}"))
        for key in mapping:
            if key not in fields:
                [nearest] = difflib.get_close_matches(key.lower(), fields, 1, cutoff=0)
                self.conflicts.append(((*path, key), f"unknown key; the nearest is {nearest!r}"))
        if len(self.conflicts) > conflict_count:
            return None
        section = model(**values)
        section.check_consistency()
        return section


def parse_string(value: object) -> str:
    """Return a string, or a number as a string. Raises ValueError."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("must be a string")
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise ValueError("must be valid Unicode") from None


def _parse_boolean(value: object) -> bool:
    if (parsed := _BOOLEAN_WORDS.get(str(value).lower())) is None:
        raise ValueError("must be true or false")
    return parsed


def _parse_integer(value: object) -> int:
    try:
        return msgspec.convert(str(value).strip(), int, strict=False)
    except ValueError:
        raise ValueError("must be an integer") from None


_SCALAR_PARSERS: frozendict[type, Callable[[object], object]] = frozendict(
    {str: parse_string, bool: _parse_boolean, int: _parse_integer}
)
