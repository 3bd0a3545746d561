"""Extracts fields from JSON text as raw slices, without building Python objects for the rest."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from proxy.common.json_pointer import join_pointer, split_pointer

BOM = b"\xef\xbb\xbf"
ABSENT = Raw()
"""The value of a field that is not in the document."""
_ARRAY_INDEX = re.compile(r"0|[1-9][0-9]{0,2}")


def _create_decoder(field_count: int, **struct_options: Any) -> Any:
    fields = [(f"f{index}", Raw, ABSENT) for index in range(field_count)]
    struct_type = msgspec.defstruct("Fields", fields, gc=False, **struct_options)
    return msgspec.json.Decoder(struct_type).decode


class JsonFieldExtractor:
    """Extracts a fixed set of JSON pointers, with one nested extractor per intermediate key."""

    def __init__(self, pointers: Sequence[str], allow_other_keys: bool = True) -> None:
        """`pointers` must not contain `""`. Without `allow_other_keys`, `extract_members` treats
        an object that has another key like a value that is not an object.

        Raises ValueError for a key that contains a quote, a backslash or a control character.
        """
        keys = list(dict.fromkeys(split_pointer(pointer)[0] for pointer in pointers))
        self._decode_object = _create_decoder(
            len(keys),
            rename={f"f{index}": key for index, key in enumerate(keys)},
            forbid_unknown_fields=not allow_other_keys,
        )
        self._array_indexes = [int(key) if _ARRAY_INDEX.fullmatch(key) else None for key in keys]
        length = max((index + 1 for index in self._array_indexes if index is not None), default=0)
        self._decode_array = _create_decoder(length, array_like=True)
        self.field_indexes = {join_pointer([key]): index for index, key in enumerate(keys)}
        """The index of each pointer's value in the result of `extract_fields`."""
        self._children: list[tuple[int, JsonFieldExtractor]] = []
        for prefix, index in list(self.field_indexes.items()):
            suffixes = [
                pointer.removeprefix(prefix)
                for pointer in pointers
                if pointer.startswith(f"{prefix}/")
            ]
            if suffixes:
                child, offset = JsonFieldExtractor(suffixes), len(self.field_indexes)
                self._children.append((index, child))
                for suffix, child_index in child.field_indexes.items():
                    self.field_indexes[prefix + suffix] = offset + child_index
        self._all_absent = (ABSENT,) * len(self.field_indexes)

    def extract_members(self, text: bytes | Raw) -> tuple[Raw, ...] | None:
        """Return the value of each top-level key, or None if `text` is not a JSON object."""
        try:
            return astuple(self._decode_object(text))
        except msgspec.ValidationError:
            return None
        except msgspec.DecodeError:
            if isinstance(text, bytes) and text.startswith(BOM) and not text.startswith(BOM, 3):
                return self.extract_members(text[3:])
            raise

    def extract_fields(self, text: bytes | Raw) -> tuple[Raw, ...]:
        """Return the raw JSON or ABSENT for each pointer. Raises ValueError or RecursionError."""
        values = self.extract_members(text) or self._extract_items(bytes(text).removeprefix(BOM))
        for index, child in self._children:
            values += child.extract_fields(values[index]) if values[index] else child._all_absent
        return values

    def _extract_items(self, text: bytes) -> tuple[Raw, ...]:
        try:
            items = astuple(self._decode_array(text))
        except msgspec.ValidationError:
            msgspec.json.decode(text, type=Raw)  # A scalar has no fields but must be valid JSON.
            return (ABSENT,) * len(self._array_indexes)
        return tuple(ABSENT if index is None else items[index] for index in self._array_indexes)
