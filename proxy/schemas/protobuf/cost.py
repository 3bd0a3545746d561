"""Bounds the CPU time and memory that validating a Protobuf payload of a given size can take."""

import bisect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.descriptor import Descriptor

from proxy.schemas.base import MAX_INLINE_PAYLOAD_BYTES
from proxy.schemas.cpu_budget import MAX_STEP_SECONDS
from proxy.schemas.protobuf.descriptors import iter_fields

_MAX_INLINE_MEMORY_BYTES = 16 << 20
_MIN_MESSAGE_BYTES = 2
"""An empty submessage, for which the runtime allocates every field and evaluates every rule."""
_MEMORY_PER_MESSAGE, _MEMORY_PER_FIELD = 48, 16
_SECONDS_PER_WIRE_BYTE = 0.4e-6
"""The cost of `WireScanner`, which runs only if a message has unknown fields."""
_SECONDS_PER_JSON_BYTE = 4e-6
_SECONDS_PER_STANDARD_RULE = 0.15e-6
_SECONDS_PER_EXPRESSION = 2e-6
_SECONDS_PER_ITERATION = 0.5e-6
_CEL_TOKEN = re.compile(
    r"""\.\s*(?:all|exists|exists_one|existsOne|filter|map|transform\w+)\s*\(|[()]|\bin\b"""
    r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)


class ValidationCost:
    """The worst case of validating one message type."""

    def __init__(
        self, rules_by_message: dict[Descriptor, list[tuple[str, Any]]], is_json: bool
    ) -> None:
        """`rules_by_message` has every type that a payload can contain."""
        fields = [field for message in rules_by_message for field in iter_fields(message)]
        nested_types = {field.message_type for field in fields if field.message_type}
        self._seconds_per_byte = _SECONDS_PER_JSON_BYTE if is_json else _SECONDS_PER_WIRE_BYTE
        self._loop_depths: list[int] = []
        rule_seconds = 0.0
        for message, rules in rules_by_message.items():
            depths = [_count_nested_loops(text) for text in _iter_expressions(rules)]
            self._loop_depths += filter(None, depths)
            # Each byte of a packed field can be an item.
            item_rules = [rule for rule in rules if rule[0].startswith("repeated.items")]
            seconds = _estimate_rule_seconds(item_rules)
            if message in nested_types:
                seconds = max(seconds, _estimate_rule_seconds(rules) / _MIN_MESSAGE_BYTES)
            rule_seconds = max(rule_seconds, seconds)
        self._seconds_per_byte += rule_seconds
        field_count = max((len(message.fields) for message in nested_types), default=0)
        message_memory = _MEMORY_PER_MESSAGE + _MEMORY_PER_FIELD * field_count
        self._max_bytes = _MAX_INLINE_MEMORY_BYTES * _MIN_MESSAGE_BYTES // message_memory
        sizes = range(1, MAX_INLINE_PAYLOAD_BYTES + 1)
        self.max_inline_bytes = bisect.bisect(sizes, MAX_STEP_SECONDS, key=self.estimate_seconds)

    def estimate_seconds(self, size: int) -> float:
        """Return the time for `size` bytes, or infinity if they need a worker's memory limit."""
        if size > self._max_bytes:
            return math.inf
        iteration_count = sum(float(size) ** min(depth, 8) for depth in self._loop_depths)
        return size * self._seconds_per_byte + iteration_count * _SECONDS_PER_ITERATION


def _estimate_rule_seconds(rules: Sequence[tuple[str, Any]]) -> float:
    expression_count = sum(1 for _ in _iter_expressions(rules))
    return len(rules) * _SECONDS_PER_STANDARD_RULE + expression_count * _SECONDS_PER_EXPRESSION


def _iter_expressions(rules: Sequence[tuple[str, Any]]) -> Iterator[str]:
    for path, value in rules:
        if path.endswith("]"):
            yield "this.all(item, true)"  # A predefined rule, which may loop over its field.
        elif path.rpartition(".")[2] in ("cel", "cel_expression"):
            yield from (getattr(rule, "expression", rule) for rule in value)


def _count_nested_loops(expression: str) -> int:
    """Return the deepest nesting of comprehensions and `in` operators in a CEL expression."""
    depths, max_depth = [0], 0
    for token in _CEL_TOKEN.findall(expression):
        if token == ")":
            depths = depths[:-1] or [0]
        elif token.endswith("("):
            depths.append(depths[-1] + (token != "("))
        max_depth = max(max_depth, depths[-1] + (token == "in" and depths[-1] > 0))
    return max_depth
