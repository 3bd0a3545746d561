"""Finds a missing or an undeclared key in the root object of an invalid payload.

These are the most common errors, and jsonschema-rs would copy the whole payload to report one.
"""

import re
from collections.abc import Callable
from typing import Any

from proxy.common.json_extractor import ABSENT, BOM, JsonFieldExtractor
from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.error_messages import format_rule
from proxy.schemas.result import ValidationResult

_match_object_start = re.compile(rb"(?:%b)?\s*\{" % BOM).match


class RootKeyCheck:
    """The `required` and `additionalProperties: false` keywords of a root schema."""

    def __init__(self, root: Any, create_result: Callable[[str], ValidationResult]) -> None:
        """`create_result` converts a rule to the result that `find_violation` returns."""
        if not isinstance(root, dict) or "$ref" in root:
            root = {}
        required_names = list(dict.fromkeys(root.get("required") or ()))
        self._required_extractor = _create_extractor(required_names, allow_other_keys=True)
        self._missing_key_results = [
            create_result(format_rule("required", name)) for name in required_names
        ]
        is_closed = root.get("additionalProperties") is False and "patternProperties" not in root
        declared_names = list(root.get("properties", ())) if is_closed else []
        self._declared_extractor = _create_extractor(declared_names, allow_other_keys=False)
        self._undeclared_key_result = create_result(format_rule("additionalProperties"))

    def find_violation(self, payload: bytes) -> ValidationResult | None:
        """Return the result for the first missing key, else for an undeclared key, else None."""
        if self._required_extractor:
            if (values := self._required_extractor.extract_members(payload)) is None:
                return None
            if ABSENT in values:
                return self._missing_key_results[values.index(ABSENT)]
        is_undeclared = (
            self._declared_extractor
            and _match_object_start(payload)
            and self._declared_extractor.extract_members(payload) is None
        )
        return self._undeclared_key_result if is_undeclared else None


def _create_extractor(names: list[str], allow_other_keys: bool) -> JsonFieldExtractor | None:
    try:
        pointers = [join_pointer([name]) for name in names]
        return JsonFieldExtractor(pointers, allow_other_keys) if names else None
    except ValueError:
        return None
