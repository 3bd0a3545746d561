import itertools
import random
import sys
from collections import Counter

import pytest

from proxy.schemas.json_schema.compat.pattern_automaton import compile_automaton, matches_atom
from proxy.schemas.json_schema.compat.pattern_solver import _build_alphabet, solve_patterns
from proxy.schemas.json_schema.compat.solver_result import NoSolution, Solution
from proxy.schemas.json_schema.compiler import compile_pattern
from tests.schemas.compat.helpers import find_incompatibilities

ATOMS = ["a", "b", "_", ".", r"\d", r"\w", r"\W", r"\s", r"\S", "[ab]", "[^a]", "[a-é]", r"\-"]
ATOMS += [r"\n", "😀", r"[\w-.]", "[^]", "[]", "[a&&b]"]
QUANTIFIERS = ["", "", "", "", "*", "+", "?", "{2}", "{0,2}", "{1,}", "+?"]
STRINGS = [
    "".join(characters)
    for length in range(4)
    for characters in itertools.product("ab_1-\n\r\u2028é😀", repeat=length)
]


def generate_pattern(rng, depth=1):
    def generate_term():
        if depth and rng.random() < 0.25:
            return f"({generate_pattern(rng, 0)}|{generate_pattern(rng, 0)})"
        return rng.choice(ATOMS)

    body = "".join(generate_term() + rng.choice(QUANTIFIERS) for _ in range(rng.randint(0, 2)))
    anchor_probability = 0.7 if depth else 0.15
    start, end = (anchor * (rng.random() < anchor_probability) for anchor in "^$")
    return start + body + end


def satisfies_keywords(text, keywords):
    def evaluate_keyword(schema):
        if "pattern" in schema:
            return compile_pattern(schema["pattern"])(text)
        return schema.get("minLength", 0) <= len(text) <= schema.get("maxLength", len(text))

    return all(evaluate_keyword(schema) == expected for schema, expected in keywords)


def test_pattern_solver_agrees_with_regex_engine():
    rng, result_counts = random.Random(0), Counter()
    for _ in range(600):
        schemas = [{"pattern": generate_pattern(rng)} for _ in range(rng.randint(1, 3))]
        schemas += [{rng.choice(["minLength", "maxLength"]): rng.randint(0, 3)}] * rng.randint(0, 1)
        keywords = [(schema, rng.random() < 0.7) for schema in schemas]
        matches = [text for text in STRINGS if satisfies_keywords(text, keywords)]
        excluded = set(matches[: rng.choice([0, 1, 2, 12])])
        result = solve_patterns(keywords, excluded, lambda: None)
        remaining = [text for text in matches if text not in excluded]
        if isinstance(result, Solution):
            assert satisfies_keywords(result.value, keywords), keywords
            assert result.value not in excluded
            assert all(len(result.value) <= len(text) for text in remaining), keywords
        else:
            assert (result, remaining) == (NoSolution.UNSATISFIABLE, []), keywords
        result_counts[type(result)] += 1
    assert min(result_counts[Solution], result_counts[NoSolution]) > 150


def test_alphabet_represents_every_code_point():
    automaton = compile_automaton(r".\d\w\s[^\u0300-\u0400][^\u0350-\u{1F600}]")
    signatures = {atoms for _, atoms in _build_alphabet([automaton], set(), lambda: None)}
    assert signatures == {
        frozenset(atom for atom in automaton.atoms if matches_atom(atom, chr(code)))
        for code in (*range(0xD800), *range(0xE000, 0x10000), *range(0x10000, sys.maxunicode, 97))
    }


@pytest.mark.parametrize(
    "pattern", ["(?=a)", r"(a)\1", r"\ba", r"\p{L}", r"[\p{L}]", "(?i:a)", "(?i)a", "(a{99}){99}"]
)
def test_unsupported_pattern_has_no_automaton(pattern):
    assert compile_automaton(pattern) is None


def make_closed_object(schemas_by_pattern):
    return {"patternProperties": schemas_by_pattern, "additionalProperties": False}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            make_closed_object({"^i_": INTEGER}),
            make_closed_object({"^i_": INTEGER, "^s_": STRING}),
            set(),
        ),
        (
            make_closed_object({"^i_": INTEGER}),
            make_closed_object({"^i_": INTEGER, "_s$": STRING}),
            {"breaking"},
        ),
        (make_closed_object({"^[ab]$": INTEGER}), {"maxProperties": 2}, set()),
        (make_closed_object({"^[abc]$": INTEGER}), {"maxProperties": 2}, {"breaking"}),
        (STRING | {"pattern": "^(EUR|USD)$"}, {"enum": ["EUR", "USD"]}, set()),
        (STRING | {"pattern": "^(EUR|USD)"}, {"enum": ["EUR", "USD"]}, {"breaking"}),
        (STRING | {"pattern": r"^\d{3}$"}, {"minLength": 3, "maxLength": 3}, set()),
        (STRING | {"pattern": "^a"}, {"not": {"pattern": "^b"}}, set()),
    ],
)
def test_disjoint_and_finite_patterns_are_decided(old, new, expected):
    findings = find_incompatibilities(old, new, ["backward"])
    assert {finding.severity for finding in findings} == expected
