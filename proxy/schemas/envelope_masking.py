"""Separates a payload from its envelope, whose fields are masked because no schema covers them."""

from typing import Any

from proxy.common.json_pointer import escape_pointer_token, split_pointer


def split_envelope(document: Any, payload_pointer: str) -> tuple[list[str], Any] | None:
    """Return pointers to the envelope's other members, and the payload.

    Returns None if `payload_pointer` does not resolve, so that the payload could be anywhere.
    """
    pointers: list[str] = []
    payload, pointer = document, ""
    for token in split_pointer(payload_pointer):
        members = {str(key): member for key, member in list_members(payload)}
        if token not in members:
            return None
        pointers += [f"{pointer}/{escape_pointer_token(key)}" for key in members if key != token]
        payload, pointer = members[token], f"{pointer}/{escape_pointer_token(token)}"
    return pointers, payload


def list_members(value: Any) -> list[tuple[Any, Any]]:
    """Return the (key, member) pairs of an object or array, and none for a scalar."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []
