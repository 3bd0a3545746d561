"""Decides whether a string can satisfy patterns, negated patterns, lengths and exclusions.

The search is breadth-first over the product of the patterns' automata. It is exhaustive, so it
proves that two patterns are disjoint, or that a finite list contains every match of a pattern.
"""

import operator
import re
import string
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

from proxy.schemas.json_schema.compat.pattern_automaton import (
    FAILED,
    MATCHED,
    PatternAutomaton,
    compile_automaton,
    matches_atom,
)
from proxy.schemas.json_schema.compat.solver_result import NoSolution, Solution, SolverResult
from proxy.schemas.json_schema.compat.string_generator import get_length_bounds

_MAX_STATE_COUNT = 5000
_MAX_PREFIX_LENGTH = 1024
_SURROGATES = range(0xD800, 0xE000)
_UNICODE_SPACES = (0x85, 0xA0, 0x1680, 0x180E, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F)
_CLASS_BOUNDARIES = (*_UNICODE_SPACES, 0x205F, 0x3000, 0xFEFF, _SURROGATES[0], _SURROGATES[-1])
"""Outside ASCII, `.` and the class escapes distinguish only these code points."""
_CODE_POINT_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")


def solve_patterns(
    keywords: list[tuple[dict[str, Any], bool]],
    excluded_values: Collection[str],
    check_deadline: Callable[[], None],
) -> SolverResult:
    """Search for a shortest string that gives each one-keyword schema its expected result.

    Formats and unsupported patterns are ignored, so the caller must validate a solution.
    """
    assertions = [
        (automaton, expected)
        for schema, expected in keywords
        if "pattern" in schema and (automaton := compile_automaton(schema["pattern"]))
    ]
    if not assertions:
        return NoSolution.UNKNOWN
    automata = [automaton for automaton, _ in assertions]
    conflicts = [FAILED if expected else MATCHED for _, expected in assertions]
    expected_results = [expected for _, expected in assertions]
    min_length, max_length = get_length_bounds(keywords, sys.maxsize)
    alphabet = _build_alphabet(automata, set().union(*excluded_values), check_deadline)
    excluded_prefixes = _collect_prefixes(excluded_values)
    consume_character = cache(PatternAutomaton.consume_character)

    pending = [("", tuple(automaton.initial_state for automaton in automata))]
    visited = set()
    for text, states in pending:  # Grows during the loop.
        check_deadline()
        if len(text) > max_length:
            break
        results = [state.is_accepting for state in states]
        if results == expected_results and len(text) >= min_length and text not in excluded_values:
            return Solution.from_value(text)
        if len(pending) > _MAX_STATE_COUNT or len(text) == _MAX_PREFIX_LENGTH:
            return NoSolution.UNKNOWN
        for character, atoms in alphabet:
            next_text = text + character
            next_states = tuple(
                consume_character(automaton, state, atoms)
                for automaton, state in zip(automata, states, strict=True)
            )
            # Above `min_length`, the first string to reach a state has the most continuations.
            prefix = next_text if next_text in excluded_prefixes else None
            key = next_states, min(len(next_text), min_length), prefix
            if key not in visited and not any(
                map(operator.eq, next_states, conflicts, strict=True)
            ):
                visited.add(key)
                pending.append((next_text, next_states))
    return NoSolution.UNSATISFIABLE


def _collect_prefixes(values: Iterable[str]) -> set[str]:
    return {
        value[:length]
        for value in values
        for length in range(1, min(len(value), _MAX_PREFIX_LENGTH) + 1)
    }


def _build_alphabet(
    automata: list[PatternAutomaton], literals: set[str], check_deadline: Callable[[], None]
) -> list[tuple[str, frozenset[str]]]:
    """Return one character of each equivalence class, with the atoms that it matches.

    Each member of `literals` is a class of its own.
    """
    atoms = {atom for automaton in automata for atom in automaton.atoms}
    boundaries = {*_CLASS_BOUNDARIES, *map(ord, literals.union(*atoms))}
    boundaries.update(int(code, 16) for code in _CODE_POINT_ESCAPE.findall("".join(atoms)))
    # Every range between two boundaries starts next to one of them.
    codes = {code + offset for code in boundaries for offset in (-1, 0, 1)}.union(range(0x81))
    readable_codes = map(ord, string.ascii_letters + string.digits + string.punctuation)
    characters: dict[tuple[frozenset[str], str | None], str] = {}
    for code in dict.fromkeys([*readable_codes, *sorted(codes)]):
        check_deadline()
        if 0 <= code <= sys.maxunicode and code not in _SURROGATES:
            character = chr(code)
            matched = frozenset(atom for atom in atoms if matches_atom(atom, character))
            characters.setdefault(
                (matched, character if character in literals else None), character
            )
    return [(character, matched) for (matched, _), character in characters.items()]
