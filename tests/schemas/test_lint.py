import pytest

from proxy.schemas.json_schema.lint import lint_schema
from tests.environment import ORDER_SCHEMA
from tests.validation.helpers import DRAFT_2020


@pytest.mark.parametrize(
    ("schema", "expected_warning"),
    [
        ({"prefixItems": [{}]}, "/prefixItems: draft 7 ignores prefixItems"),
        ({"items": {"unevaluatedProperties": False}}, "/items/unevaluatedProperties: draft 7"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "draft 4 ignores"),
        ({"$schema": DRAFT_2020, "additionalItems": False}, "2020-12 ignores additionalItems"),
        ({"$ref": "#/definitions/a", "maxLength": 1}, "ignores maxLength next to $ref"),
        ({"properties": {"a": {"Minimum": 1}}}, "did you mean minimum?"),
        ({"requried": ["a"]}, "did you mean required?"),
        ({"x-gdpr-sensitve": True}, "did you mean x-gdpr-sensitive?"),
        ({"format": "datetime"}, "did you mean date-time?"),
        ({"then": {}}, "ignored without if"),
        ({"pattern": r"\Aa\z"}, r"\A is literal text"),
        ({"nullable": True}, 'add "null" to type'),
    ],
)
def test_ignored_keyword_produces_warning(schema, expected_warning):
    [actual_warning] = lint_schema(schema)
    assert expected_warning in actual_warning


def test_correct_schema_produces_no_warning():
    keyword_like_names = {"properties": {"requried": {"const": {"typ": 1}, "x-owner": {"a": 1}}}}
    draft_2020_schema = {
        "$schema": DRAFT_2020,
        "$ref": "#/$defs/a",
        "maxLength": 1,
        "$defs": {"a": True},
    }
    for schema in (
        ORDER_SCHEMA,
        keyword_like_names,
        draft_2020_schema,
        {"format": "uuid", "$defs": {}},
    ):
        assert list(lint_schema(schema)) == []
