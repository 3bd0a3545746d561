"""Types that reference parts of one large file."""

import json
from random import Random

import pytest

from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import read_registry, read_schema
from proxy.schemas.json_schema import references
from proxy.schemas.json_schema.compiler import compile_bundle
from proxy.schemas.json_schema.keywords import DRAFT_URIS
from proxy.schemas.languages import compile_schema, get_language
from tests.validation.helpers import ENGINES, ValidatorFixture, write_files

INTEGER = {"type": "integer"}


def write_library(directory, library, pointer="/$defs/used", **other_files):
    files = {
        "shared/library.json": library,
        "type.json": {"$ref": f"shared/library.json#{pointer}"},
    }
    return write_files(directory, files | {f"shared/{k}.json": v for k, v in other_files.items()})


def test_bundles_and_keyword_checks_do_not_grow_with_the_shared_file(tmp_path, monkeypatch):
    def measure_registry(count):
        definitions = {f"t{n}": {"pattern": f"^{n}$"} for n in range(count)}
        files = {f"{name}.json": {"$ref": f"shared/a.json#/$defs/{name}"} for name in definitions}
        files["shared/a.json"] = {"$defs": definitions}
        directory = write_files(tmp_path / str(count), files)
        checked_trees.clear()
        ValidatorFixture({"path": directory})
        library_check_count = sum("$defs" in tree for tree in checked_trees)
        return len(read_registry(directory)["t0"][""].bundle), library_check_count

    def record_check(tree, *arguments):
        checked_trees.append(tree)
        return iter_keyword_errors(tree, *arguments)

    checked_trees, iter_keyword_errors = [], references.iter_keyword_errors
    monkeypatch.setattr(references, "iter_keyword_errors", record_check)
    assert measure_registry(3) == measure_registry(30)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("library", "pointer"),
    [
        ({"$defs": {"used": {"$ref": "#/$defs/a~1b%20c"}, "a/b c": INTEGER}}, "/$defs/used"),
        ({"type": "integer", "$defs": {"used": {"$ref": "#"}}}, "/$defs/used"),
        ({"allOf": [{"type": "string"}, INTEGER]}, "/allOf/1"),
        ({"definitions": {"a": {"items": INTEGER}}}, "/definitions/a/items"),
        ({"Amount": {"$ref": "#/Count"}, "Count": INTEGER}, "/Amount"),
        ({"$defs": {"used": {"$ref": "other.json#/$defs/a"}}}, "/$defs/used"),
        (
            {"definitions": {"used": {"allOf": [{"$ref": "#a"}]}, "b": {"$id": "#a", **INTEGER}}},
            "/definitions/used",
        ),
    ],
)
def test_every_kind_of_reference_keeps_its_target(tmp_path, library, pointer, engine):
    write_library(tmp_path, library, pointer, other={"$defs": {"a": INTEGER}})
    fixture = ValidatorFixture({"path": tmp_path, "engine": engine})
    outcomes = [fixture.get_inline_outcome(body, type="type") for body in (b"1", b'"1"')]
    assert outcomes == ["valid", "schema_violation"]


@pytest.mark.parametrize(
    "definitions",
    [
        {"used": {"$ref": "inner"}, "b": {"$id": "inner", **INTEGER}},
        {"used": {"$ref": "other.json"}, "b": {"$dynamicAnchor": "item", **INTEGER}},
    ],
)
def test_embedded_resources_and_dynamic_anchors_are_kept(tmp_path, definitions):
    dialect = {"$schema": DRAFT_URIS[20]}
    other = dialect | {"$dynamicRef": "#item", "$defs": {"any": {"$dynamicAnchor": "item"}}}
    write_library(tmp_path, dialect | {"$defs": definitions}, other=other)
    is_valid = compile_schema(read_registry(tmp_path)["type"][""]).is_valid
    assert [is_valid(b"1"), is_valid(b'"1"')] == [True, False]


@pytest.mark.parametrize(
    ("unused", "expected"),
    [
        ({"minimum": "1"}, "library.json:1: not a valid schema: at /$defs/unused/minimum"),
        ({"requierd": ["a"]}, "did you mean 'required'"),
        ({"$ref": "missing.json"}, "is not in the registry"),
    ],
)
def test_error_in_an_unused_definition_is_reported(tmp_path, unused, expected):
    library = {"$schema": DRAFT_URIS[20], "$defs": {"used": INTEGER, "unused": unused}}
    with pytest.raises(RegistryError) as exc_info:
        ValidatorFixture({"path": write_library(tmp_path, library)})
    assert expected in exc_info.value.problems[0]


def test_annotation_in_an_unused_definition_masks_the_envelope(tmp_path):
    write_library(tmp_path, {"$defs": {"used": INTEGER, "unused": {"x-gdpr-sensitive": True}}})
    definition = read_registry(tmp_path)["type"][""]
    find_pointers = get_language(definition.language).find_sensitive_pointers
    assert find_pointers([definition], {"user": "a", "data": 1}, "/data") == ["/user"]


@pytest.mark.parametrize("seed", range(10))
def test_pruned_bundle_agrees_with_the_complete_one(tmp_path, seed):
    def generate_reference():
        return {"$ref": f"{rng.choice(['', 'a.json', 'b.json'])}#/$defs/d{rng.randrange(8)}"}

    def generate_definition():
        items = generate_reference() if rng.random() < 0.7 else {}
        return {"pattern": rf"^\d{{{rng.randrange(3)}}}$", "items": items}

    rng = Random(seed)
    files = {
        f"shared/{name}.json": {"$defs": {f"d{n}": generate_definition() for n in range(8)}}
        for name in "ab"
    }
    write_files(tmp_path, files | {"type.json": {"$ref": "shared/a.json#/$defs/d0"}})
    pruned = compile_schema(read_registry(tmp_path)["type"][""])
    complete = compile_bundle(read_schema(tmp_path / "type.json"))
    for depth in range(8):
        for text in ("", "1", "12", "١"):
            payload = f"{'[' * depth}{json.dumps(text)}{']' * depth}".encode()
            assert pruned.is_valid(payload) == complete.is_valid(payload)


def test_avro_bundle_has_only_the_declarations_that_it_uses(tmp_path):
    def declare_record(name, field_type):
        return {"type": "record", "name": name, "fields": [{"name": "a", "type": field_type}]}

    library = [
        declare_record("Unused", "int"),
        declare_record("shop.Outer", declare_record("Inner", "Flag")),
        declare_record("Flag", "boolean"),
        declare_record("AlsoUnused", "int"),
    ]
    write_files(
        tmp_path, {"shared/a.avsc": library, "type.avsc": declare_record("T", "shop.Inner")}
    )
    definition = read_registry(tmp_path)["type"][""]
    assert b"Unused" not in definition.bundle
    assert compile_schema(definition).decode_payload(b"\1") == {"a": {"a": {"a": True}}}
