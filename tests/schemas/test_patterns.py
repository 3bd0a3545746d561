"""Patterns have JavaScript's meaning in both engines, in `compat` and in masking."""

import json
import shutil
import subprocess
from random import Random

import pytest

from proxy.schemas.base import SchemaError
from proxy.schemas.json_schema.compat.comparison import compare_schemas
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
from proxy.schemas.json_schema.patterns import detect_syntax
from proxy.schemas.json_schema.references import create_standalone_bundle
from proxy.schemas.json_schema.schema import create_definition
from proxy.schemas.languages import compile_schema
from tests.validation.helpers import (
    ENGINES,
    create_validator_fixture,
    find_sensitive_pointers,
    make_message,
)

NODE_SCRIPT = """
const compile = (source, flags) => { try { return new RegExp(source, flags) } catch {} };
const cases = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(cases.map(([source, texts]) => {
  const regex = compile(source, "u") ?? compile(source, "");
  const syntax = regex ? (regex.unicode ? "unicode" : "annex_b") : "invalid";
  return [syntax, regex ? texts.map((text) => regex.test(text)) : null];
})));
"""
TERMS = r"""
    a b A 1 - _ < > , / & ~ é . ^ $ | { } ] {a} {,2} \< \> \- \_ \/ \. \{ \] \\ \a \e \z \A \k \p \c
    \cJ \c1 \x \x41 \u \u0061 \u{61} \0 \01 \141 \8 \w \W \d \D \s \S \b \B \n \t \v \p{L} \P{Lu}
    \p{Greek} \p{Script=Greek} [ab] [^a] [] [^] [\w-.] [a-\d] [--/] [a-c-e] [[] [a&&b] [a~~b] [+--]
    [\b] [\B] [\c1] [\c] [\1] [^\W_] [^\s\S] [\S\d] [\p{L}-] [[:alpha:]] [\^] [a^] [\u0000-\uffff]
""".split()  # noqa: SIM905
GROUP_STARTS = ["(", "(?:", "(?=", "(?!", "(?<=", "(?<!", "(?i:", "(?s:", "(?m:"]
QUANTIFIERS = ["", "", "", "", "", "*", "+", "?", "{2}", "{0,2}", "{1,}", "+?"]
ALPHABET = "aaabbA1-_<>,/&~.{}[]\\^ezkpcxuBL8:éα\n\r\t\b\x01\x11 \u2028\ufeff\u0661"
FIXED_CASES = [
    (r"^\<[a-z]+\>$", ["<a>", "a"]),
    (r"^[\w-.]+$", ["a-b.c", "a/b"]),
    (r"^{a}$", ["{a}", "a"]),
    (r"^\p{L}+$", ["éα", "p{L}", "𐐀"]),
    (r"^\p{L}\_$", ["é_", "p{L}_"]),
    (r"^.$", ["😀", "\r"]),
    (r"^\<.+\>$", ["<😀>", "<>"]),
    (r"^\ud83d\ude00$", ["😀", "😁"]),
    (r"^\-[\ud800-\udbff][\udc00-\udfff]$", ["-😀", "-a"]),
    (r"^\-[\u0020-\uffff]+$", ["-😀", "-\t"]),
    (r"^[^\ud800-\udfff]+$", ["a", "😀"]),
    (r"^(?<$q>['x])a\k<$q>\-$", ["'a'-", "'ax-"]),
    (r"^(?:(?<n>a)|(?<n>b))\k<n>$", ["aa", "bb", "ab"]),
    (r"^(a)?\1\2b\-$", ["\x02b-", "aa\x02b-", "a\x02b-"]),
    (r"(?=a)a\b", ["aé", "ab"]),
    (r"^\k<a>$", ["k<a>", ""]),
]


def generate_pattern(random, depth=0):
    pattern = ""
    for _ in range(random.randint(1, 3)):
        if depth < 2 and random.random() < 0.2:
            pattern += f"{random.choice(GROUP_STARTS)}{generate_pattern(random, depth + 1)})"
        else:
            pattern += random.choice(TERMS)
        pattern += random.choice(QUANTIFIERS)
    return f"^(?:{pattern})$" if not depth and random.random() < 0.4 else pattern


def generate_cases(seed, count):
    random = Random(seed)
    for _ in range(count):
        pattern = generate_pattern(random)
        alphabets = random.choices([ALPHABET, pattern], k=40)
        texts = ["".join(random.choices(chars, k=random.randint(0, 4))) for chars in alphabets]
        yield pattern, [*texts, pattern.replace("\\", "")]


def compile_for_engine(schema, engine):
    return compile_schema(create_definition("order", "", engine, create_standalone_bundle(schema)))


def find_mismatches(cases, engine):
    """Return (pattern, cause) for each case in which `engine` and Node.js disagree."""
    output = subprocess.check_output(["node", "-e", NODE_SCRIPT], input=json.dumps(cases).encode())
    mismatches = []
    for (pattern, texts), (syntax, expected) in zip(cases, json.loads(output), strict=True):
        if syntax == "invalid":
            continue
        if detect_syntax(pattern) != syntax:
            mismatches.append((pattern, f"expected the syntax {syntax}"))
            continue
        try:
            is_valid = compile_for_engine({"pattern": pattern}, engine).is_valid
        except SchemaError as error:
            mismatches.append((pattern, str(error)))
            continue
        actual = [is_valid(json.dumps(text).encode()) for text in texts]
        if actual != expected:
            results = zip(texts, actual, expected, strict=True)
            mismatches.append((pattern, next(row for row in results if row[1] != row[2])))
    return mismatches


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.parametrize("engine", ENGINES)
def test_pattern_results_equal_those_of_node(engine):
    assert find_mismatches([*FIXED_CASES, *generate_cases(0, 1000)], engine) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_error_quotes_pattern_as_written(tmp_path, engine):
    fixture = create_validator_fixture(tmp_path, {"pattern": r"^\<[a-z]+\>$"}, engine=engine)
    assert fixture.get_inline_outcome("<a>") == "valid"
    assert fixture.validate_inline("a").rule == r"pattern: must match ^\<[a-z]+\>$"


@pytest.mark.parametrize("engine", ENGINES)
def test_equivalent_pattern_properties_apply_and_can_be_referenced(tmp_path, engine):
    schema = {
        "properties": {"copy": {"$ref": "#/patternProperties/%5E%5C%3C"}},
        "patternProperties": {"^<": {"maximum": 5}, r"^\<": {"minimum": 1}},
        "additionalProperties": False,
    }
    fixture = create_validator_fixture(tmp_path, schema, engine=engine)
    bodies = [{"<a": 3, "copy": 9}, {"<a": 0}, {"<a": 6}, {"copy": 0}, {"a": 3}]
    assert [fixture.validate_inline(body).is_accepted for body in bodies] == [True] + [False] * 4


@pytest.mark.parametrize("engine", ENGINES)
def test_word_boundary_is_ascii_beside_backtracking_pattern(engine):
    schema = compile_for_engine({"allOf": [{"pattern": r"a\b"}, {"pattern": "(?=a)"}]}, engine)
    assert schema.is_valid('"aé"'.encode())
    assert not schema.is_valid(b'"ab"')


def test_pattern_that_is_not_javascript_is_load_error():
    for pattern in ("(a", "(" * 50_000 + ")" * 50_000):
        with pytest.raises(SchemaError, match="at /pattern"):
            compile_for_engine({"pattern": pattern}, ENGINES[0])


@pytest.mark.parametrize(
    ("new_pattern", "expected_severities"), [("^<[a-z]+>$", set()), ("^[a-z]+$", {"breaking"})]
)
def test_compat_uses_the_same_meaning(new_pattern, expected_severities):
    old, new = (
        create_standalone_bundle({"type": "string", "pattern": pattern})
        for pattern in (r"^\<[a-z]+\>$", new_pattern)
    )
    findings = compare_schemas(SchemaPair(old, new), ["backward", "forward"], 10)
    assert {finding.severity for finding in findings} == expected_severities


def test_masking_uses_the_same_meaning(tmp_path):
    schema = {"patternProperties": {r"^\<[\w-.]": {"x-gdpr-sensitive": True}}}
    fixture = create_validator_fixture(tmp_path, schema)
    assert find_sensitive_pointers(fixture.validator, make_message({"<a": 1})) == ["/<a"]
