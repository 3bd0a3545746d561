import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from proxy.schemas.base import SchemaError
from proxy.schemas.yaml_parser import parse_yaml

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("aN0o1.:-#e~ \n'é", max_size=6),
    lambda values: st.lists(values) | st.dictionaries(st.text("a1: ", max_size=3), values),
    max_leaves=12,
)


def parse_text(text):
    steps = parse_yaml("a.yaml", text if isinstance(text, bytes) else text.encode())
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def test_scalars_follow_the_core_schema_of_yaml_1_2():
    text = "[NO, on, 2027-01-06, 1_000, 12:30, 010, 0o10, 0x10, 1e3, ~, True, '1', !!str 2, =]"
    expected = ["NO", "on", "2027-01-06", "1_000", "12:30", 10, 8, 16, 1e3, None, True, "1", "2"]
    assert repr(parse_text(text)[0]) == repr([*expected, "="])
    assert parse_text("{200: a, 1.10: b, null: c}")[0] == {"200": "a", "1.10": "b", "null": "c"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: &v1.2 1\nb: *v1.2", {"a": 1, "b": 1}),
        ("a: |\n \tb\n", {"a": "\tb\n"}),
        ("%YAML 1.2\n---\na: [http://b, c?]", {"a": ["http://b", "c?"]}),
    ],
)
def test_syntax_of_yaml_1_2(text, expected):
    assert parse_text(text)[0] == expected


@given(JSON_VALUES)
def test_dumped_values_round_trip(value):
    stream = io.StringIO()
    dumper = YAML(typ="safe", pure=True)
    dumper.default_flow_style = False
    dumper.dump(value, stream)
    assert parse_text(stream.getvalue())[0] == value
    assert parse_text(json.dumps(value))[0] == value


@given(st.text("a: -[]{},&*!|>'\"%?#<\n\t\\", max_size=20))
def test_arbitrary_text_parses_or_raises_schema_error(text):
    try:
        value, _ = parse_text(text)
    except SchemaError:
        return
    assert json.loads(json.dumps(value)) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_merge_keys_and_lines(encoding):
    text = (
        "base: &base\r\n  a: 1\r\n  b: 2\r\nnext:\r\n  <<: *base\r\n  b:\r\n    - x\r\n    - é\r\n"
    )
    tree, source_map = parse_text(text.encode(encoding))
    assert tree["next"] == {"a": 1, "b": ["x", "é"]}
    pointers = ["", "/next/a", "/next/b/1", "/next/missing"]
    assert [source_map.locate_pointer(pointer).line for pointer in pointers] == [1, 2, 8, 4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\na: 2", "a.yaml:2: duplicate key 'a'"),
        ("a: 1\n\tb: 2", "a.yaml:2: not valid YAML"),
        ("a: 1\n---\nb: 2", "a.yaml:3: has more than one YAML document"),
        ("a: &a [*a]", "a.yaml:1: the alias *a is undefined or recursive"),
        ("a: !include b.yaml", "a.yaml:1: the YAML tag !include is not supported"),
        ("a: .inf", "a.yaml:1: .inf is not a finite number"),
        (b"a: \xe9\n", "a.yaml: not UTF-8 text"),
        ("- " * 5000, "a.yaml:1: nested more than 250 levels deep"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "a.yaml:7: YAML aliases expand to more than 4 MiB",
        ),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_errors_name_the_line(text, expected):
    with pytest.raises(SchemaError) as exc_info:
        parse_text(text)
    assert str(exc_info.value).startswith(expected)
