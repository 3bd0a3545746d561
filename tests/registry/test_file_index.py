import json
import unicodedata

import pytest

from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import read_registry, read_schema
from proxy.schemas.json_schema.schema import load_bundle
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import (
    DRAFT_2020,
    ENGINES,
    INVALID_ORDER,
    VALID_ORDER,
    ValidatorFixture,
    create_validator_fixture,
    get_outcome,
    make_message,
    validate_without_worker,
    write_files,
)

NON_NEGATIVE_SCHEMA = {"type": "number", "minimum": 0}


def make_order_schema(reference, **keywords):
    return {"properties": {"amount": {"$ref": reference}}, **keywords}


def get_load_problems(path, **settings):
    with pytest.raises(RegistryError) as exc_info:
        ValidatorFixture({"path": path, **settings})
    assert not exc_info.value.unreachable
    return [problem.removeprefix(f"{path}/") for problem in exc_info.value.problems]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "files",
    [
        {"order.json": make_order_schema("money.json"), "money.json": NON_NEGATIVE_SCHEMA},
        {
            "order/1.json": make_order_schema("../parts/a b.json#/$defs/money"),
            "parts/a b.json": {"$defs": {"money": {"$ref": "sum.json"}}},
            "parts/sum.json": NON_NEGATIVE_SCHEMA,
        },
        {
            "order.json": make_order_schema("urn:x:money"),
            "parts/m.json": {"$id": "urn:x:money", **NON_NEGATIVE_SCHEMA},
        },
        {
            "order.json": make_order_schema(
                "money.json", **{"$id": "https://shop.example/v1/order"}
            ),
            "money.json": {"$id": "https://bank.example/money", **NON_NEGATIVE_SCHEMA},
        },
        {
            "order.json": make_order_schema("https://shop.example/same#/definitions/a")
            | {"$id": "https://shop.example/same", "definitions": {"a": NON_NEGATIVE_SCHEMA}},
            "a.json": {"$id": "https://shop.example/same", "definitions": {"a": False}},
        },
        {
            "order.json": make_order_schema("other.json#/definitions/b")
            | {"$id": "urn:same", "definitions": {"a": False}},
            "other.json": {
                "$id": "urn:same",
                "definitions": {"a": NON_NEGATIVE_SCHEMA, "b": {"$ref": "#/definitions/a"}},
            },
        },
        {
            "registry.json": {
                "schemas": [
                    {"urn": "order", "schema": ".\\s\\o.json", "owner": "a", "status": "active"},
                    {"urn": "urn:money", "schema": "s/m.json"},
                ]
            },
            "s/o.json": make_order_schema("urn:money"),
            "s/m.json": NON_NEGATIVE_SCHEMA,
            "unlisted.json": b"not JSON",
        },
    ],
)
def test_references_resolve_across_files_and_prefer_own_document(tmp_path, engine, files):
    fixture = ValidatorFixture({"path": write_files(tmp_path, files), "engine": engine})
    assert (fixture.get_inline_outcome(VALID_ORDER), fixture.get_inline_outcome(INVALID_ORDER)) == (
        "valid",
        "schema_violation",
    )


def test_referenced_schema_keeps_its_own_draft(tmp_path):
    files = {
        "order.json": {"$schema": DRAFT_2020, "prefixItems": [{"$ref": "pair.json"}]},
        "pair.json": {"items": [{"format": "uuid"}]},
    }
    fixture = ValidatorFixture({"path": write_files(tmp_path, files)})
    assert (fixture.get_inline_outcome([[1, "x"]]), fixture.get_inline_outcome([["x"]])) == (
        "valid",
        "schema_violation",
    )


@pytest.mark.parametrize(
    ("dialect", "schema", "valid_body", "invalid_body"),
    [
        ("http://json-schema.org/draft-04/schema#", {"type": "integer", "const": 5}, 1, 1.5),
        ("http://json-schema.org/draft-06/schema", {"const": 1, "if": True, "then": False}, 1, 2),
        (
            "https://json-schema.org/draft/2019-09/schema",
            {"items": [{"format": "date"}], "unevaluatedItems": False},
            ["2024-02-29"],
            ["2024-02-29", 1],
        ),
        (
            "https://json-schema.org/draft/2019-09/schema#",
            {"$recursiveAnchor": True, "items": {"$recursiveRef": "#"}, "maxItems": 1},
            [[1]],
            [[1, 2]],
        ),
    ],
)
def test_older_drafts_use_their_own_semantics(tmp_path, dialect, schema, valid_body, invalid_body):
    fixture = create_validator_fixture(tmp_path, {"$schema": dialect, **schema})
    assert [
        get_outcome(validate_without_worker(fixture.validator, make_message(body)))
        for body in (valid_body, invalid_body)
    ] == ["valid", "schema_violation"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("container", ["definitions", "components"])
def test_reference_outside_registry_is_rejected_without_being_read(
    tmp_path, server, engine, container
):
    write_files(
        tmp_path, {"money.json": NON_NEGATIVE_SCHEMA, "schemas/money.json": NON_NEGATIVE_SCHEMA}
    )
    outside = tmp_path / "money.json"
    for target in (f"{server.url}/schemas/ids/1", "../money.json", str(outside), outside.as_uri()):
        schema = make_order_schema(f"#/{container}/a", **{container: {"a": {"$ref": target}}})
        [problem] = get_load_problems(
            write_files(tmp_path / "schemas", {"order.json": schema}), engine=engine
        )
        assert problem.startswith(("order.json:1: $ref ", "order.json: not a valid schema"))
    write_files(tmp_path / "schemas", {"order.json": {"$schema": f"{server.url}/meta"}})
    assert "is not one of the drafts" in get_load_problems(tmp_path / "schemas", engine=engine)[0]
    assert server.requests == []


def test_all_schema_errors_are_reported_with_file_names(tmp_path):
    files = {
        "a.json": b'{\n"type": "object"\n"required": []}',
        "b.json": {"properties": {"x": {"type": "strng"}}},
        "c.json": '{\n"title": "é"}'.encode("latin-1"),
        "d.json": {"$ref": "#/definitions/gone"},
        "e.json": {"pattern": "("},
        "f.json": [],
        "g.json": {},
        "g/1.json": {},
        "h/1.json": {},
        "h/v01.json": {},
        "i.json": b"[" * 100_000,
        "j.json": b'{"not":' * 200 + b"{}" + b"}" * 200,
        "k.json": b'{"minimum": NaN}',
        "l.json": {"$ref": "parts/bad.json"},
        "parts/bad.json": {"required": "id"},
        "m.json": {"$ref": "urn:twice"},
        "n/1.json": {"$id": "urn:twice"},
        "n/2.json": {"$id": "urn:twice"},
        "o.json": b'{"title": "\\ud800"}',
        "p.json": b'{"maximum": 1e999}',
    }
    problems = get_load_problems(write_files(tmp_path, files))
    expected = [
        "a.json:3: not valid JSON",
        'b.json:1: not a valid schema: at /properties/x/type: "strng" is not one of',
        "c.json:2: not UTF-8",
        "d.json: not a valid schema",
        "e.json:1: not a valid schema: at /pattern",
        "f.json: a schema must be a JSON object",
        "g/1.json: 'g' is also in g.json",
        "h/v01.json: version 01 of 'h' is also in h/1.json",
        "i.json: nested too deeply",
        "j.json: nested more than 100",
        "k.json: NaN is not JSON",
        "m.json:1: $ref 'urn:twice' is the $id of both n/1.json and n/2.json",
        "o.json: contains invalid Unicode",
        "p.json:1: not a valid schema: at /maximum",
        "parts/bad.json:1: not a valid schema: at /required",
    ]
    assert [
        problem[: len(prefix)] for problem, prefix in zip(sorted(problems), expected, strict=True)
    ] == expected


def test_manifest_errors_include_entry_index(tmp_path):
    entries = [
        {"URN": "a", "schema": "a.json"},
        {"urn": "b", "schema": "A.json"},
        {"urn": "c", "schema": "../a.json"},
        {"urn": "d", "schema": "a.json", "version": "new"},
    ]
    problems = get_load_problems(
        write_files(tmp_path, {"registry.json": {"schemas": entries}, "a.json": {}})
    )
    causes = ["in lower case", "there is 'a.json'", "outside the registry", "not a number"]
    for index, (problem, cause) in enumerate(zip(problems, causes, strict=True)):
        assert problem.startswith(f"registry.json: schemas[{index}]") and cause in problem


def test_empty_registry_missing_registry_and_no_accepted_version_are_errors(tmp_path):
    assert "contains no schemas" in get_load_problems(tmp_path)[0]
    assert "No such file" in get_load_problems(tmp_path / "absent")[0]
    write_files(tmp_path, {"order/1.json": {}})
    assert "accepts none" in get_load_problems(tmp_path, versions={"order": [2]})[0]


def test_fastjsonschema_rejects_unsupported_draft(tmp_path):
    write_files(tmp_path, {"order.json": {"$schema": DRAFT_2020}})
    assert "is draft 2020-12" in get_load_problems(tmp_path, engine="fastjsonschema")[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_with_bom_crlf_utf16_and_uppercase_suffix(tmp_path, encoding):
    def encode_file(tree):
        return json.dumps(tree, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)

    schema, name = encode_file({"enum": ["café"]}), "créé"
    write_files(tmp_path / "a", {unicodedata.normalize("NFD", name) + ".JSON": schema})
    manifest = encode_file({"schemas": [{"urn": name, "schema": "é.json"}]})
    write_files(tmp_path / "b", {"Registry.JSON": manifest, "é.json": schema})
    for directory in "ab":
        fixture = ValidatorFixture({"path": tmp_path / directory})
        assert fixture.get_inline_outcome("café", type=name) == "valid"
        assert fixture.get_inline_outcome("cafe", type=name) == "schema_violation"


def test_percent_encoded_file_name_is_decoded(tmp_path):
    assert create_validator_fixture(tmp_path, {}, "App%5COrder%2Fv1").service.type_names == [
        "App\\Order/v1"
    ]


async def test_check_warns_about_unknown_keywords_unused_files_and_unknown_types(tmp_path):
    files = {
        "order/1.json": make_order_schema("../p/m.json"),
        "p/m.json": {"minimum": 0, "nullable": True},
    }
    write_files(tmp_path, files | {"order/final.json": {}})
    fixture = ValidatorFixture(
        {"path": tmp_path, "versions": {"ordr": "latest"}}, type="fixed:odrer"
    )
    warnings = await fixture.service.check_schemas()
    assert [warning.removeprefix(f"{tmp_path}/").split(":")[0] for warning in warnings] == [
        "order/final.json",
        "p/m.json",
        "registry.versions",
        "the registry has no schema for its fixed type 'odrer'",
    ]


def test_read_registry_and_read_schema_resolve_references(tmp_path):
    files = {"order/9.json": ORDER_SCHEMA, "order/10.json": make_order_schema("../money.json")}
    registry = read_registry(write_files(tmp_path, files | {"money.json": NON_NEGATIVE_SCHEMA}))
    assert {name: list(versions) for name, versions in registry.items()} == {
        "money": [""],
        "order": ["10", "9"],
    }
    bundle = read_schema(tmp_path / "order" / "10.json")
    assert bundle == load_bundle(registry["order"]["10"])
    assert bundle.resources[bundle.root["properties"]["amount"]["$ref"]]["minimum"] == 0
