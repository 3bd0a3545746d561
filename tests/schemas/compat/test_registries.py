import pytest
from msgspec.structs import replace

from proxy.schemas.compatibility import compare_registries
from proxy.schemas.json_schema.references import create_standalone_bundle
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE, create_definition
from proxy.schemas.languages import get_language

BOTH_DIRECTIONS = ["backward", "forward"]
WIDE, NARROW = {"type": "number"}, {"type": "integer"}
WIDE_WITH_TITLE = WIDE | {"title": "Amount"}


def make_registry(schemas_by_version):
    definitions = {
        version: create_definition("t", version, DEFAULT_ENGINE, create_standalone_bundle(schema))
        for version, schema in schemas_by_version.items()
    }
    return {"t": definitions} if definitions else {}


def summarize_changes(old, new, directions=BOTH_DIRECTIONS):
    return [
        (
            change.kind,
            change.old_version,
            change.new_version,
            [finding.direction for finding in change.findings],
        )
        for change in compare_registries(make_registry(old), make_registry(new), directions, 10)
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"1": WIDE, "2": NARROW}, {"01": WIDE, "2.0": NARROW}, []),
        ({}, {"": WIDE}, [("type_added", None, None, [])]),
        ({"": WIDE}, {}, [("type_removed", None, None, ["backward"])]),
        ({"": WIDE}, {"": WIDE_WITH_TITLE}, [("edited", None, None, [])]),
        ({"": {"const": 1}}, {"": {"const": True}}, [("edited", None, None, BOTH_DIRECTIONS)]),
        ({"1": WIDE, "2": WIDE}, {"1": NARROW, "2": WIDE}, [("edited", "1", "1", ["backward"])]),
        ({"1": WIDE}, {"1": WIDE, "2": WIDE_WITH_TITLE}, [("version_added", "1", "2", [])]),
        ({"1": WIDE}, {"1": WIDE, "2": NARROW}, [("version_added", "1", "2", ["backward"])]),
        (
            {"9": WIDE, "10": NARROW},
            {"9": WIDE, "10": NARROW, "11": WIDE},
            [("version_added", "10", "11", ["forward"])],
        ),
        ({"1": WIDE, "2": WIDE}, {"2": WIDE}, [("version_removed", "1", None, ["backward"])]),
        ({"": WIDE}, {"1": WIDE}, [("version_added", None, "1", [])]),
        (
            {"1": WIDE, "2": NARROW},
            {"": NARROW},
            [("edited", "1", None, ["backward"]), ("edited", "2", None, [])],
        ),
    ],
)
def test_version_is_compared_with_same_or_nearest_earlier_version(old, new, expected):
    assert summarize_changes(old, new) == expected


def test_type_removal_is_forward_compatible():
    assert summarize_changes({"": WIDE}, {}, ["forward"]) == [("type_removed", None, None, [])]


def test_change_of_schema_language_is_breaking(monkeypatch):
    json_language = get_language("json_schema")
    monkeypatch.setattr("proxy.schemas.compatibility.get_language", lambda _: json_language)
    old = make_registry({"": WIDE})
    new = {"t": {"": replace(old["t"][""], language="avro")}}
    [change] = compare_registries(old, new, BOTH_DIRECTIONS, 10)
    assert [finding[:3] for finding in change.findings] == [
        ("breaking", direction, "the schema language changes from json_schema to avro")
        for direction in BOTH_DIRECTIONS
    ]
