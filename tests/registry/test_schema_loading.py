"""Misspelled keywords, draft inference, `$id` references and ignored formats."""

import json

import pytest

from proxy.registry.errors import RegistryError
from proxy.schemas.source_map import JsonSourceMap, SourceLocation
from testkit.polling import wait_until
from tests.environment import ORDER_SCHEMA, make_invalid_order
from tests.validation.helpers import (
    ENGINES,
    ValidatorFixture,
    create_validator_fixture,
    write_files,
)

INTEGER = {"type": "integer"}


def load_files(directory, files, **registry):
    return ValidatorFixture({"path": write_files(directory, files), **registry})


@pytest.mark.parametrize(
    ("key", "value", "expected_keyword"),
    [
        ("requierd", ["a"], "required"),
        ("Required", ["a"], "required"),
        ("Type", "object", "type"),
        ("tpye", "object", "type"),
        ("min_length", 1, "minLength"),
        ("propertys", {}, "properties"),
        ("additionalProperty", False, "additionalProperties"),
        ("ref", "#", "$ref"),
        ("enums", [1], "enum"),
    ],
)
def test_near_miss_names_file_line_and_keyword(tmp_path, key, value, expected_keyword):
    text = json.dumps({"properties": {"a": {"title": "A", key: value}}}, indent=1)
    with pytest.raises(RegistryError) as error:
        load_files(tmp_path, {"order.json": text.encode()})
    [problem] = error.value.problems
    assert problem.startswith(f"{tmp_path}/order.json:5: at /properties/a/{key}: ")
    assert f"did you mean {expected_keyword!r}?" in problem
    load_files(tmp_path, {}, ignore_keywords=[key])


def test_near_miss_behind_reference_to_unknown_key_is_error(tmp_path):
    files = {
        "order.json": {"$ref": "parts/all.json#/components/Order"},
        "parts/all.json": {"components": {"Order": {"requierd": ["a"]}}},
    }
    with pytest.raises(RegistryError, match=r"parts/all\.json:1: at /components/Order/requierd"):
        load_files(tmp_path, files)


@pytest.mark.parametrize(
    "schema",
    [
        {"id": 1, "amount": 9.5},
        {"$schema": "http://json-schema.org/draft-07/schema#", "amount": INTEGER},
        {"properties": {"address": {"zip": INTEGER}}},
    ],
)
def test_schema_of_only_unknown_keys_is_error(tmp_path, schema):
    with pytest.raises(RegistryError, match=r"order\.json:1: .*only unknown keys"):
        load_files(tmp_path, {"order.json": schema})


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"x-owner": "billing", "example": {"requierd": 1}},
        {"type": "object", "tsType": "A", "typeof": "function", "note": {}, "patterns": ["a"]},
        {"properties": {"Type": {"javaName": "a"}, "requierd": {"const": {"Type": 1}}}},
        {"x-meta": {"Type": "a"}, "$ref": "#/Items", "Items": INTEGER},
    ],
)
def test_annotations_and_names_are_not_errors(tmp_path, schema):
    assert load_files(tmp_path, {"order.json": schema}).service.type_names == ["order"]


def test_file_of_named_definitions_loads(tmp_path):
    files = {"common.json": {"Money": INTEGER}, "order.json": {"$ref": "common.json#/Money"}}
    fixture = load_files(tmp_path, files)
    assert [fixture.validate_inline(body).is_accepted for body in (1, "1")] == [True, False]


def test_run_logs_warnings_and_keeps_last_good_set_after_misspelling(environment):
    environment.write_schema("order.created", ORDER_SCHEMA | {"nullable": True})
    environment.bind_queue()
    gate = environment.start_gate()
    wait_until(lambda: "nullable is an OpenAPI keyword" in str(gate.read_logs()), "the warning")
    environment.write_schema("order.created", {"Type": "object", "Required": ["id"]})
    wait_until(lambda: "at /Required" in str(gate.read_logs()), "the reload error")
    environment.publish_message(make_invalid_order(1))
    assert len(environment.consume_messages("orders.dead", 1)) == 1
    assert environment.get_queue_depth("billing") == 0
    environment.write_schema("order.created", ORDER_SCHEMA | {"format": "datetime"})
    wait_until(
        lambda: "did you mean date-time?" in str(gate.read_logs()), "the warning after reload"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_source_map_locates_keys_and_items(encoding):
    text = '\r\n{"a/b": [\r\n"]",\r\n{"c":\r\n1}],\r\n"\\u00e9": {},\r\n"d": 1,\r\n"d": 2}'
    source_map = JsonSourceMap("a.json", text.encode(encoding))
    expected_lines = {"": 2, "/a~1b/0": 3, "/a~1b/1/c": 4, "/é": 6, "/é/missing": 6, "/d": 8}
    for pointer, line in expected_lines.items():
        assert source_map.locate_pointer(pointer) == SourceLocation("a.json", line)


@pytest.mark.parametrize(
    ("schema", "valid_body", "invalid_body"),
    [
        ({"properties": {"a": {"prefixItems": [INTEGER]}}}, {"a": [1]}, {"a": ["1"]}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"prefixItems": [INTEGER]}}}, [1], ["1"]),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"items": [INTEGER], "unevaluatedItems": False}, [1], [1, 2]),
        # A property name does not select a draft, so `maximum` next to `$ref` is ignored.
        (
            {
                "properties": {"prefixItems": {"$ref": "#/$defs/a", "maximum": 0}},
                "$defs": {"a": INTEGER},
            },
            {"prefixItems": 1},
            {"prefixItems": "1"},
        ),
    ],
)
def test_keywords_select_draft_without_schema_keyword(tmp_path, schema, valid_body, invalid_body):
    fixture = create_validator_fixture(tmp_path, schema)
    assert fixture.get_inline_outcome(valid_body) == "valid"
    assert fixture.get_inline_outcome(invalid_body) == "schema_violation"


def load_with_reference(directory, reference, files, **registry):
    manifest = {"schemas": [{"urn": "order", "schema": "order/created.json"}]}
    root = {"$id": "order$created", "allOf": [{"$ref": reference}]}
    files = {"registry.json": manifest, "order/created.json": root, **files}
    return load_files(directory, files, **registry)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("reference", "file_name", "declared_id"),
    [
        ("shared/buyer.json", "shared/buyer.json", {"$id": "shared/buyer.json"}),
        ("shared/buyer.json", "other/name.json", {"$id": "shared/buyer.json"}),
        ("file://buyer.json", "buyer.json", {}),
        ("file://Buyer.json", "order/Buyer.json", {}),
        ("file://buyer.json", "other/name.json", {"$id": "file://buyer.json"}),
    ],
)
def test_relative_id_and_file_uri_resolve(tmp_path, engine, reference, file_name, declared_id):
    fixture = load_with_reference(
        tmp_path, reference, {file_name: INTEGER | declared_id}, engine=engine
    )
    assert [fixture.validate_inline(body).is_accepted for body in (1, "1")] == [True, False]


def test_ambiguous_id_and_file_outside_registry_are_errors(tmp_path):
    buyer = {"$id": "shared/buyer.json"}
    write_files(tmp_path, {"outside.json": INTEGER})
    directory = tmp_path / "registry"
    with pytest.raises(RegistryError, match=r"\$id of both a/x\.json and b/x\.json"):
        load_with_reference(directory, "shared/buyer.json", {"a/x.json": buyer, "b/x.json": buyer})
    for reference in ("file://../../outside.json", f"file://{tmp_path}/outside.json"):
        with pytest.raises(RegistryError, match="is not in the registry"):
            load_with_reference(directory, reference, {})


@pytest.mark.parametrize("engine", ENGINES)
def test_ignored_format_is_annotation_and_other_formats_are_asserted(tmp_path, engine):
    files = {
        "order.json": {"properties": {"at": {"$ref": "parts/at.json"}, "id": {"format": "uuid"}}},
        "parts/at.json": {"type": "string", "format": "date-time"},
    }
    bodies = [{"at": "2024-01-31T12:00:00"}, {"at": 1}, {"id": "a"}]
    assert not load_files(tmp_path, files, engine=engine).validate_inline(bodies[0]).is_accepted
    fixture = load_files(tmp_path, files, engine=engine, ignore_formats=["date-time"])
    assert [fixture.validate_inline(body).is_accepted for body in bodies] == [True, False, False]


def test_duplicate_key_that_discards_a_rule_is_error(tmp_path):
    load_files(tmp_path, {"order.json": b'{"title": "a", "title": "b", "type": "object"}'})
    with pytest.raises(RegistryError, match=r"order\.json: the key 'required' appears twice"):
        load_files(tmp_path, {"order.json": b'{"required": ["a"], "required": []}'})
