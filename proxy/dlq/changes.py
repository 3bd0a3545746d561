"""Compares a body before and after a correction, and masks the differences. No I/O."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from proxy.common.json_pointer import join_pointer
from proxy.dlq.masking import MASK

ABSENT: Any = object()
"""The value of a member that does not exist, as opposed to null."""

type Tokens = tuple[str | int, ...]


class Change(NamedTuple):
    """One value that was added, removed or replaced."""

    tokens: Tokens
    before: Any
    after: Any


def iter_changes(before: Any, after: Any, tokens: Tokens = ()) -> Iterator[Change]:
    """Yield the deepest differences. An array that becomes shorter is replaced as a whole."""
    # Equality alone would miss a change between 1, 1.0 and true.
    if before == after and repr(before) == repr(after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from iter_changes(before.get(key, ABSENT), after.get(key, ABSENT), (*tokens, key))
    elif isinstance(before, list) and isinstance(after, list) and len(before) <= len(after):
        for index, item in enumerate(after):
            yield from iter_changes(get_value(before, (index,)), item, (*tokens, index))
    elif type(before) is not type(after) or before != after:
        yield Change(tokens, before, after)


def get_value(document: Any, tokens: Tokens) -> Any:
    """Return the value at `tokens`, or ABSENT."""
    for token in tokens:
        if isinstance(document, dict):
            document = document.get(token, ABSENT)
        elif isinstance(document, list) and isinstance(token, int) and token < len(document):
            document = document[token]
        else:
            return ABSENT
    return document


def apply_change(document: Any, change: Change) -> Any:
    """Apply `change` in place, and return the document, which is new if the root is replaced."""
    if not change.tokens:
        return change.after
    parent, key = get_value(document, change.tokens[:-1]), change.tokens[-1]
    if change.after is ABSENT:
        del parent[key]
    elif isinstance(parent, list) and change.before is ABSENT:
        parent.append(change.after)
    else:
        parent[key] = change.after
    return document


def describe_change(change: Change) -> dict[str, Any]:
    """Return `pointer`, `before` and `after` as JSON-compatible data, without an absent side."""
    fields = {
        "pointer": join_pointer(change.tokens),
        "before": change.before,
        "after": change.after,
    }
    return {name: value for name, value in fields.items() if value is not ABSENT}


def mask_change(change: Change, masked_before: Any, masked_after: Any, probe: Any) -> Change:
    """Return `change` without any key or value that is masked, or derived from a masked value.

    `probe` is the result of correcting `masked_before`. It cannot depend on a masked value, so
    whatever it has in common with the real result is safe to show.
    """
    tokens = change.tokens

    def get_masked_value(value: Any, masked_document: Any) -> Any:
        masked_value = get_value(masked_document, tokens)
        return MASK if masked_value is ABSENT and value is not ABSENT else masked_value

    after = get_masked_value(change.after, masked_after)
    if after is not ABSENT and any(iter_changes(change.after, get_value(probe, tokens))):
        after = MASK
    visible_tokens = tuple(
        token
        if any(get_value(body, tokens[:depth]) is not ABSENT for body in (masked_before, probe))
        else "*"
        for depth, token in enumerate(tokens, 1)
    )
    return Change(visible_tokens, get_masked_value(change.before, masked_before), after)
