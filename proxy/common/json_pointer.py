"""Conversions between JSON pointers (RFC 6901) and their reference tokens."""

from collections.abc import Iterable

import jsonpointer


def escape_pointer_token(token: object) -> str:
    """Escape an object key or array index for use in a JSON pointer."""
    escaped: str = jsonpointer.escape(str(token))
    return escaped


def join_pointer(tokens: Iterable[object]) -> str:
    """Build a JSON pointer from unescaped object keys and array indexes."""
    return "".join([f"/{escape_pointer_token(token)}" for token in tokens])


def split_pointer(pointer: str) -> list[str]:
    """Return the unescaped tokens of `pointer`. An invalid `~` escape is kept as literal text."""
    return [jsonpointer.unescape(token) for token in pointer.split("/")[1:]]
