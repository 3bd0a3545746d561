"""Compiles a regular pattern to a finite automaton that searches a string, as `pattern` does.

Look-around, back-references, word boundaries, flags and Unicode properties are unsupported.
The gate's regex engine decides which characters a literal or a class matches.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from proxy.schemas.json_schema.compiler import compile_pattern
from proxy.schemas.json_schema.patterns import detect_syntax, translate_pattern

_MAX_NODE_COUNT = 2000
_CHARACTER = r"\\u[0-9a-f]{4}|\\[dDsSwW]|\\[^0-9a-zA-Z]"
_TOKEN = re.compile(
    rf"(?P<atom>\[(?:{_CHARACTER}|[^]\\])*\]|{_CHARACTER}|[^][\\(){{}}|*+?^$])"
    r"|(?P<quantifier>[*+?]|\{[0-9]{1,9}(?:,[0-9]{0,9})?\})\??"
    r"|\(\?:|\((?!\?)|[)|^$]"
)
_QUANTIFIER_BOUNDS = frozendict({"*": "0,", "+": "1,", "?": "0,1"})
_ACCEPTING_NODE = 0


class _UnsupportedPatternError(Exception):
    """The pattern is outside the supported syntax, or exceeds _MAX_NODE_COUNT."""


class _Repetition(NamedTuple):
    term: _Term
    min_count: int
    max_count: int | None


type _Alternatives = list[list[_Term]]
type _Term = str | _Repetition | _Alternatives
"""A string is an anchor, or the text of an atom that matches one character."""


class AutomatonState(NamedTuple):
    """A state of the deterministic automaton."""

    nodes: frozenset[int]
    """The nodes that can consume the next character."""
    is_accepting: bool
    """Whether the pattern matches if the string ends here."""


MATCHED = AutomatonState(frozenset({_ACCEPTING_NODE}), True)
"""The pattern matches, whatever follows."""
FAILED = AutomatonState(frozenset(), False)
"""The pattern does not match, whatever follows."""


class PatternAutomaton:
    """A Thompson automaton, which `consume_character` determinizes lazily."""

    def __init__(self, alternatives: _Alternatives) -> None:
        self._nodes: list[tuple[str, list[int]]] = [("", [])]
        """Each node has an atom, an anchor or no label, and its successors."""
        self._start_node = self._add_term(alternatives, _ACCEPTING_NODE)
        self.atoms = sorted({label for label, _ in self._nodes} - {"", "^", "$"})
        self.initial_state = self._create_state([], ("", "^"))

    def consume_character(self, state: AutomatonState, atoms: frozenset[str]) -> AutomatonState:
        """Return the state after a character that matches exactly `atoms`."""
        if state == MATCHED:
            return state
        nodes = (self._nodes[node] for node in state.nodes)
        return self._create_state([targets[0] for label, targets in nodes if label in atoms], ("",))

    def _create_state(self, nodes: list[int], open_labels: tuple[str, ...]) -> AutomatonState:
        # A match can start at every offset.
        closure = self._compute_closure([*nodes, self._start_node], open_labels)
        if _ACCEPTING_NODE in closure:
            return MATCHED
        return AutomatonState(
            frozenset(node for node in closure if self._nodes[node][0] not in ("", "^", "$")),
            _ACCEPTING_NODE in self._compute_closure(list(closure), (*open_labels, "$")),
        )

    def _compute_closure(self, pending: list[int], open_labels: tuple[str, ...]) -> set[int]:
        closure = set()
        while pending:
            if (node := pending.pop()) not in closure:
                closure.add(node)
                label, successors = self._nodes[node]
                if label in open_labels:
                    pending += successors
        return closure

    def _add_node(self, label: str, successors: list[int]) -> int:
        if len(self._nodes) == _MAX_NODE_COUNT:
            raise _UnsupportedPatternError
        self._nodes.append((label, successors))
        return len(self._nodes) - 1

    def _add_term(self, term: _Term, successor: int) -> int:
        """Return the entry node of `term`, which continues at `successor`."""
        if isinstance(term, str):
            return self._add_node(term, [successor])
        if isinstance(term, _Repetition):
            return self._add_repetition(term, successor)
        entries = []
        for sequence in term:
            entry = successor
            for member in reversed(sequence):
                entry = self._add_term(member, entry)
            entries.append(entry)
        return self._add_node("", entries)

    def _add_repetition(self, repetition: _Repetition, successor: int) -> int:
        term, min_count, max_count = repetition
        entry = successor
        if max_count is None:
            entry = self._add_node("", [successor])
            self._nodes[entry][1].append(self._add_term(term, entry))
        else:
            for _ in range(max_count - min_count):
                entry = self._add_node("", [self._add_term(term, entry), successor])
        for _ in range(min_count):
            entry = self._add_term(term, entry)
        return entry


@lru_cache(maxsize=1024)
def compile_automaton(pattern: str) -> PatternAutomaton | None:
    """Return the automaton of an ECMA-262 `pattern`, or None if it is unsupported."""
    translated = translate_pattern(pattern)
    if detect_syntax(pattern) == "invalid" or detect_syntax(translated) != "unicode":
        return None
    try:
        return PatternAutomaton(_parse_alternatives(translated))
    except _UnsupportedPatternError:
        return None


def matches_atom(atom: str, character: str) -> bool:
    """Return whether the gate's regex engine matches `character` with `atom`."""
    return compile_pattern(f"^{atom}$")(character)


def _parse_alternatives(pattern: str) -> _Alternatives:
    """Parse a syntactically valid result of `translate_pattern`."""
    open_groups: list[_Alternatives] = [[[]]]
    offset = 0
    while offset < len(pattern):
        if not (match := _TOKEN.match(pattern, offset)):
            raise _UnsupportedPatternError
        offset, token, sequence = match.end(), match[0], open_groups[-1][-1]
        if quantifier := match["quantifier"]:
            bounds = _QUANTIFIER_BOUNDS.get(quantifier, quantifier[1:-1]).split(",")
            max_count = int(bounds[-1]) if bounds[-1] else None
            sequence.append(_Repetition(sequence.pop(), int(bounds[0]), max_count))
        elif token in ("(", "(?:"):
            open_groups.append([[]])
            sequence.append(open_groups[-1])
        elif token == ")":
            open_groups.pop()
        elif token == "|":
            open_groups[-1].append([])
        else:
            sequence.append(token)
    return open_groups[0]
