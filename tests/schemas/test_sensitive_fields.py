import pytest

from tests.validation.helpers import (
    DRAFT_2020,
    ValidatorFixture,
    create_validator_fixture,
    find_sensitive_pointers,
    make_message,
    write_files,
)

SENSITIVE = {"x-gdpr-sensitive": True}
PERSON = {"type": "object", "properties": {"email": {"x-gdpr-sensitive": "email"}, "id": {}}}


@pytest.mark.parametrize(
    ("schema", "body", "pointers"),
    [
        (PERSON, {"email": 5, "id": 1, "other": 1}, ["/email", "/other"]),
        ({"properties": {"a": {"x-gdpr-sensitive": False}}}, {"a": 1}, []),
        ({"items": PERSON}, [{"email": "a"}, {}, {"email": "b"}], ["/0/email", "/2/email"]),
        ({"items": [{}, SENSITIVE]}, [1, 2, 3], ["/1", "/2"]),
        ({"$schema": DRAFT_2020, "prefixItems": [{}], "items": SENSITIVE}, [1, 2], ["/1"]),
        ({"oneOf": [{"type": "null"}, {"allOf": [PERSON]}]}, {"email": "a"}, ["/email"]),
        ({"if": False, "then": PERSON}, {"email": "a"}, ["/email"]),
        ({"properties": {"a": {}}, "additionalProperties": SENSITIVE}, {"a": 1, "b/": 1}, ["/b~1"]),
        ({"patternProperties": {"^tel": SENSITIVE}}, {"tel1": 1, "a": 1}, ["/tel1", "/a"]),
        (
            {"properties": {"name": SENSITIVE, "parent": {"$ref": "#"}}, "allOf": [{"$ref": "#"}]},
            {"parent": {"parent": {"name": "a"}}},
            ["/parent/parent/name"],
        ),
        ({"properties": {"customer": PERSON}}, {"customer": [{"email": "a"}]}, ["/customer"]),
        ({"properties": {"customer": PERSON}}, {"customer": '{"email": "a"}'}, ["/customer"]),
        (
            {"properties": {"customer": {"items": PERSON}}},
            {"customer": {"email": "a"}},
            ["/customer"],
        ),
    ],
)
def test_sensitive_values_are_found_in_valid_and_invalid_messages(tmp_path, schema, body, pointers):
    assert (
        find_sensitive_pointers(
            create_validator_fixture(tmp_path, schema).validator, make_message(body)
        )
        == pointers
    )


def test_annotations_apply_across_versions_references_and_envelopes(tmp_path):
    files = {
        "order/1.json": {
            "properties": {"customer": {"$ref": "../parts/person.json#/definitions/a"}}
        },
        "order/2.json": {"properties": {"card": SENSITIVE}},
        "parts/person.json": {"definitions": {"a": {"$ref": "#/definitions/b"}, "b": PERSON}},
    }
    registry = {"path": write_files(tmp_path, files), "versions": {"order": "latest"}}
    validator = ValidatorFixture(registry, format="nestjs").validator
    data = {"customer": {"email": "a"}, "card": 1, "id": 1}
    assert find_sensitive_pointers(validator, make_message({"pattern": "order", "data": data})) == [
        "/pattern",
        "/data/customer/email",
        "/data/card",
        "/data/id",
    ]
    assert find_sensitive_pointers(validator, make_message({"pattern": "order", "dta": data})) == [
        ""
    ]
    assert (
        find_sensitive_pointers(validator, make_message({"pattern": "other", "data": data})) is None
    )


def test_result_does_not_depend_on_earlier_messages(tmp_path):
    schema = {"properties": {"customer": PERSON, "free": {}, "pair": {"items": [{}, SENSITIVE]}}}
    validator = create_validator_fixture(tmp_path, schema).validator
    cases = [
        ({"customer": None, "free": {}, "pair": [1]}, []),
        ({"customer": "a", "free": {"key": 1}}, ["/customer", "/free"]),
        ({"customer": {"id": 1, "mail": "a"}, "free": 1}, ["/customer/mail"]),
        ({"pair": [1, 2, 3, 4], "0": 1}, ["/pair/1", "/pair/2", "/pair/3", "/0"]),
    ]
    for body, pointers in [*cases, *reversed(cases)]:
        assert find_sensitive_pointers(validator, make_message(body)) == pointers
