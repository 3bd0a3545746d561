"""`compat` for Protobuf, with `buf breaking` as the reference for the wire format."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from proxy.registry.file_registry import read_registry
from proxy.schemas.protobuf.comparison import compare_schemas
from tests.schemas.protobuf.helpers import HEADER, write_sources
from tests.validation.helpers import write_files

SCALARS = ["int32", "uint64", "sint32", "sint64", "bool", "fixed32", "sfixed32", "fixed64"]
SCALARS += ["float", "double", "string", "bytes"]
WIRE_CHANGES = [
    *((f"optional {old} a = 1;", f"optional {new} a = 1;") for old in SCALARS for new in SCALARS),
    ("optional int32 a = 1;", "optional int32 b = 1; optional int32 c = 2;"),
    ("optional int32 a = 1;", "optional int32 a = 2;"),
    ("optional int32 a = 1;", "reserved 1;"),
    ("reserved 1 to 3;", "reserved 1 to 2;"),
    ("reserved 1, 2;", "reserved 1 to 5;"),
    ("optional int32 a = 1;", "required int32 a = 1;"),
    ("required int32 a = 1;", "optional int32 a = 1;"),
    ("", "required int32 a = 1;"),
    ("optional int32 a = 1;", "repeated int32 a = 1;"),
    ("repeated int32 a = 1;", "repeated int32 a = 1 [packed = true];"),
    ("optional int32 a = 1;", "oneof o { int32 a = 1; }"),
    ("optional int32 a = 1 [default = 1];", "optional int32 a = 1 [default = 2];"),
    ("map<string, int32> a = 1;", "map<string, string> a = 1;"),
    ("enum E { A = 0; B = 1; } optional E a = 1;", "enum E { A = 0; } optional E a = 1;"),
    (
        "enum E { A = 0; B = 1; } optional E a = 1;",
        "enum E { A = 0; reserved 1; } optional E a = 1;",
    ),
    ("enum E { A = 0; } optional E a = 1;", "enum E { A = 0; } optional int32 a = 1;"),
]
RULE_CHANGES = [
    # The type, the old and new rules, and the backward and forward severity.
    ("int32", "int32: {gt: 0}", "int32: {gte: 1}", None, None),
    ("int32", "int32: {lt: 9}", "int32: {lt: 5}", "breaking", None),
    ("double", "double: {gte: 1}", "double: {gt: 1}", "breaking", None),
    ("int32", "int32: {in: [1, 2]}", "int32: {in: [1]}", "breaking", None),
    ("int32", "int32: {gt: 9, lt: 5}", "int32: {gt: 8, lt: 5}", "undecided", "undecided"),
    ("uint32", "", "uint32: {gte: 0}", None, None),
    ("string", "string: {len: 3}", "string: {max_len: 5}", None, "breaking"),
    ("string", "", "string: {email: true}", "breaking", None),
    ("string", "", "required: true", "breaking", None),
    ("string", "string: {min_len: 1}", "required: true, string: {min_len: 1}", None, None),
    ("string", 'string: {pattern: "a*"}', 'string: {pattern: "b*"}', "undecided", "undecided"),
    ("string", "", 'cel_expression: "size(this) < 5"', "undecided", None),
    ("string", "", "string: {min_len: 1}, ignore: IGNORE_ALWAYS", None, None),
    (
        "string",
        "string: {uuid: true}, ignore: IGNORE_IF_ZERO_VALUE",
        "string: {uuid: true}",
        "breaking",
        None,
    ),
    ("repeated int32", "", "repeated: {items: {int32: {gt: 0}}}", "breaking", None),
]


def compare_messages(tmp_path, header, changes):
    """Declare one message on each line, and return the findings of each in both directions."""
    registries = []
    for name, bodies in zip(("old", "new"), zip(*changes, strict=True), strict=True):
        lines = [f"message M{index} {{ {body} }}" for index, body in enumerate(bodies)]
        directory = write_sources(tmp_path / name, {"a.proto": header + "\n".join(lines)})
        registries.append(read_registry(directory))
    return [
        compare_schemas(
            *(each[f"shop.M{index}"][""] for each in registries), ["backward", "forward"]
        )
        for index in range(len(changes))
    ]


def test_wire_findings_agree_with_buf(tmp_path):
    findings = compare_messages(tmp_path, 'syntax = "proto2"; package shop;\n', WIRE_CHANGES)
    for name in ("old", "new"):
        write_files(tmp_path / name, {"buf.yaml": {"version": "v2", "breaking": {"use": ["WIRE"]}}})
    command = [Path(sys.executable).with_name("buf"), "breaking", "new", "--against", "old"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout
    expected = {WIRE_CHANGES[int(line) - 2] for line in re.findall(r"a\.proto:(\d+):", output)}
    actual = {change for change, each in zip(WIRE_CHANGES, findings, strict=True) if each}
    # buf does not report that an old reader can reject bytes that are not UTF-8.
    assert actual ^ expected == {("optional string a = 1;", "optional bytes a = 1;")}


@pytest.fixture(scope="module")
def rule_findings(tmp_path_factory):
    changes = [
        [f"{kind} a = 1 [(buf.validate.field) = {{ {rules} }}];" for rules in (old, new)]
        for kind, old, new, *_ in RULE_CHANGES
    ]
    return compare_messages(tmp_path_factory.mktemp("rules"), HEADER, changes)


@pytest.mark.parametrize("index", range(len(RULE_CHANGES)))
def test_rule_change(rule_findings, index):
    severities = [
        min(
            (each.severity for each in rule_findings[index] if each.direction == name), default=None
        )
        for name in ("backward", "forward")
    ]
    assert severities == list(RULE_CHANGES[index][3:])


def test_command_reports_the_file_and_line_of_a_nested_field(tmp_path, cli):
    source = HEADER + "message A { repeated B items = 1; }\nmessage B {\n  int32 n = 1;\n}"
    old = write_sources(tmp_path / "old", {"a.proto": source})
    new = write_sources(tmp_path / "new", {"a.proto": source.replace("int32", "string")})
    completed = cli("compat", old, new)
    assert completed.returncode == 1 and "a.proto:4" in completed.stdout
    assert "reads field 1 as string, not int32" in completed.stdout
    assert cli("compat", old, old).returncode == 0
