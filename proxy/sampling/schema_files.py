"""Names and creates schema files. A sender chooses the type name, so it is never used as a path."""

import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

_MAX_FILE_NAME_BYTES = 255
_UNSAFE_CHARACTER = re.compile(r"[^\w.:+@$-]|\A[.-]")
_SCHEMA_SUFFIXES = (".json", ".yaml", ".yml", ".avsc")
_MAX_INLINE_LENGTH = 100


def encode_file_name(type_name: str) -> str | None:
    """Return the name of the file that the gate loads as `type_name`, or None if there is none."""
    if not unicodedata.is_normalized("NFC", type_name):
        return None
    name = _UNSAFE_CHARACTER.sub(_encode_character, type_name)
    if name.lower() == "registry":  # registry.json would be a manifest.
        name = f"%{ord(name[0]):02X}{name[1:]}"
    name += ".json"
    return name if len(name.encode()) <= _MAX_FILE_NAME_BYTES else None


def _encode_character(match: re.Match[str]) -> str:
    return quote(match[0], safe="", errors="replace").replace(".", "%2E").replace("-", "%2D")


def find_existing_schema(directory: Path, type_name: str) -> Path | None:
    """Return the file or the version directory that already defines `type_name` in `directory`."""
    for path in directory.iterdir():
        is_schema_file = path.suffix.lower() in _SCHEMA_SUFFIXES
        stem = path.stem if is_schema_file else path.name
        if unicodedata.normalize("NFC", unquote(stem)) == type_name and (
            is_schema_file or path.is_dir()
        ):
            return path
    return None


def write_schema(directory: Path, type_name: str, schema: dict[str, Any]) -> Path:
    """Create the file for `type_name`. Raises FileExistsError or another OSError."""
    path = directory / str(encode_file_name(type_name))
    with path.open("x", encoding="utf-8") as file:
        try:
            file.write(_format_json(schema) + "\n")
            file.flush()
        except OSError:
            os.unlink(path)  # A truncated schema would make the whole registry invalid.
            raise
    return path


def _format_json(value: Any, indent: str = "", prefix_length: int = 0) -> str:
    """Indent `value`, but keep a short container of scalars, or of lists of them, on one line."""
    text = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or not value:
        return text
    children = value.values() if isinstance(value, dict) else value
    is_leaf = not any(isinstance(child, dict) for child in children)
    if is_leaf and indent and len(indent) + prefix_length + len(text) < _MAX_INLINE_LENGTH:
        return text
    child_indent = indent + "  "
    prefixes = [
        f"{json.dumps(key, ensure_ascii=False)}: " if isinstance(value, dict) else ""
        for key in value
    ]
    lines = [
        child_indent + prefix + _format_json(child, child_indent, len(prefix))
        for prefix, child in zip(prefixes, children, strict=True)
    ]
    return f"{text[0]}\n{',\n'.join(lines)}\n{indent}{text[-1]}"
