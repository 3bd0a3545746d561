import pytest

from proxy.schemas.json_schema.compat.renames import find_renames
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
from proxy.schemas.json_schema.references import create_standalone_bundle

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def make_schema(properties, required):
    item = {"properties": properties | {"child": {"$ref": "#"}}, "required": required}
    return create_standalone_bundle({"items": item})


@pytest.mark.parametrize(
    ("old", "new", "required", "expected_pointers"),
    [
        ({"note": STRING}, {"comment": STRING | {"title": "Comment"}}, [], ["/*/comment"]),
        ({"user_id": STRING}, {"userId": INTEGER, "email": STRING}, [], ["/*/userId"]),
        ({"note": STRING}, {"count": INTEGER}, [], []),
        ({"note": STRING}, {"city": STRING, "email": STRING}, [], []),
        ({"note": STRING}, {"note": STRING, "notes": STRING}, [], []),
        ({"note": STRING}, {"notes": STRING}, ["notes"], []),
    ],
)
def test_rename_needs_similar_name_or_unique_equal_schema(old, new, required, expected_pointers):
    warnings = find_renames(SchemaPair(make_schema(old, []), make_schema(new, required)), 10)
    assert [warning.pointer for warning in warnings] == expected_pointers
