"""Formats a JSON document as lines with their validation errors, and compares documents. No I/O."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from proxy.common.json_pointer import join_pointer, split_pointer
from proxy.dlq.export import escape_json_control_characters
from proxy.dlq.masking import MASK
from proxy.dlq.patch import PatchError

MAX_LINE_COUNT = 2000
MAX_LINE_LENGTH = 2000
MAX_DEPTH = 40
encode_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


class BodyLine(NamedTuple):
    """One line of an indented document."""

    indent: str
    key: str
    value: str
    kind: str
    """The CSS class of `value`."""
    suffix: str = ""
    rules: tuple[str, ...] = ()
    """The violated rules of the value that starts on this line."""


def format_json(document: Any) -> str:
    """Return indented JSON with exact numbers, and with control characters escaped."""
    return escape_json_control_characters(msgspec.json.format(encode_json(document))).decode()


def build_body_lines(document: Any, errors: list[tuple[str, str]]) -> list[BodyLine]:
    """Return the first lines of `document`. A `*` in the pointer of an error matches any key."""
    patterns = [(split_pointer(pointer), rule) for pointer, rule in errors]

    def iter_lines(value: Any, path: list[str], key: str, suffix: str) -> Iterator[BodyLine]:
        indent = "  " * len(path)
        rules = tuple(
            rule
            for tokens, rule in patterns
            if len(tokens) == len(path)
            and all(token in (name, "*") for token, name in zip(tokens, path, strict=True))
        )
        if not (isinstance(value, dict | list) and value and len(path) < MAX_DEPTH):
            text = encode_json(value).decode()
            kind = "masked" if value == MASK else "string" if isinstance(value, str) else "literal"
            yield BodyLine(indent, key, _truncate_text(text), kind, suffix, rules)
            return
        is_object = isinstance(value, dict)
        yield BodyLine(indent, key, "{" if is_object else "[", "", "", rules)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for number, (name, item) in enumerate(items, 1):
            label = f"{_truncate_text(json.dumps(name, ensure_ascii=False))}: " if is_object else ""
            yield from iter_lines(item, [*path, str(name)], label, "," * (number < len(value)))
        yield BodyLine(indent, "", "}" if is_object else "]", "", suffix)

    lines = list(islice(iter_lines(document, [], "", ""), MAX_LINE_COUNT + 1))
    if len(lines) > MAX_LINE_COUNT:
        lines[-1] = BodyLine("", "", f"… truncated after {MAX_LINE_COUNT:,} lines", "masked")
    return lines


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_LINE_LENGTH else f"{text[:MAX_LINE_LENGTH]}…"


def iter_patch_operations(
    before: Any, after: Any, path: tuple[object, ...] = ()
) -> Iterator[dict[str, Any]]:
    """Yield the JSON Patch from the masked document `before` to its edited copy `after`.

    A value that was left masked is not part of the patch. Raises PatchError if a mask would be
    written to the message.
    """
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key not in after:
                yield {"op": "remove", "path": join_pointer((*path, key))}
            elif key not in before:
                yield _create_write_operation("add", (*path, key), after[key])
            else:
                yield from iter_patch_operations(before[key], after[key], (*path, key))
    elif encode_json(before) == encode_json(after):
        return
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        changed_indexes = [
            index
            for index, item in enumerate(before)
            if encode_json(item) != encode_json(after[index])
        ]
        # Reordered items would keep the masked values of their previous positions.
        if any(
            _has_mask(after[index]) and after[index] in before[:index] + before[index + 1 :]
            for index in changed_indexes
        ):
            raise PatchError(f"{join_pointer(path)} has masked values, so it cannot be reordered")
        for index in changed_indexes:
            yield from iter_patch_operations(before[index], after[index], (*path, index))
    else:
        yield _create_write_operation("replace", path, after)


def _has_mask(value: Any) -> bool:
    return encode_json(MASK) in encode_json(value)


def _create_write_operation(name: str, path: tuple[object, ...], value: Any) -> dict[str, Any]:
    if _has_mask(value):
        raise PatchError(f"{join_pointer(path)} would be set to the mask {MASK}; enter the value")
    return {"op": name, "path": join_pointer(path), "value": value}
