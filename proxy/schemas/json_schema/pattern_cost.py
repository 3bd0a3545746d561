"""Bounds the work of matching a regular expression."""

import math
import re
from functools import lru_cache

from proxy.schemas.json_schema.compiler import may_backtrack
from proxy.schemas.json_schema.patterns import translate_pattern

_TOKEN_PATTERN = re.compile(
    r"(?P<repeat>[*+?]|\{(?P<minimum>\d+)(?P<range>,(?P<maximum>\d*))?\})\??"
    r"|\((?:\?(?:<\w+>|.))?|\\[pPux]\{[^}]*\}|\\.|\[(?:\\.|[^]\\])*\]|.",
    re.DOTALL,
)


@lru_cache(4096)
def count_active_states(pattern: str) -> float:
    """Return an upper bound of the automaton states that one input character can visit.

    The bound is infinite for a pattern that needs backtracking.
    """
    if may_backtrack(pattern):
        return math.inf
    pattern = translate_pattern(pattern)
    group_counts, last_count, aligned_count = [0.0], 0.0, 0.0
    # After `^`, and up to the first group or variable repetition, only one state is active.
    is_aligned = pattern.startswith("^")
    for token in _TOKEN_PATTERN.finditer(pattern):
        text = token[0]
        if text[0] == "(":
            is_aligned = False
            group_counts.append(0.0)
        elif text == ")" and len(group_counts) > 1:
            last_count = group_counts.pop()
            group_counts[-1] += last_count
        elif text == "|" and len(group_counts) == 1:
            is_aligned, aligned_count = False, 0.0
        elif token["repeat"]:
            repetitions = max(float(token["maximum"] or token["minimum"] or 1), 1)
            group_counts[-1] += last_count * (repetitions - 1)
            last_count *= repetitions
        else:
            last_count = 1.0
            group_counts[-1] += 1
        if is_aligned:
            aligned_count = group_counts[0]
            is_aligned = not token["repeat"] or bool(token["minimum"] and not token["range"])
    return 1 + sum(group_counts) - aligned_count
