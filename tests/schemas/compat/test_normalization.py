import copy
import random

import pytest

from proxy.schemas.json_schema.keywords import DRAFT_URIS
from tests.schemas.compat import schema_generator
from tests.schemas.compat.helpers import find_incompatibilities
from tests.schemas.compat.test_solver import compare_and_verify

NO_OP_KEYWORDS = [
    {"additionalProperties": True},
    {"additionalProperties": {"description": "Anything."}},
    {"unevaluatedProperties": True},
    {"items": {}},
    {"minProperties": 0},
    {"minItems": 0},
    {"minLength": 0},
]


@pytest.mark.parametrize("no_op", [{}, *NO_OP_KEYWORDS[:3]])
def test_optional_property_in_one_branch_of_untagged_union_is_compatible(no_op):
    branches = [
        {
            "type": "object",
            "properties": {f"id{index}": {"type": "string"}, f"count{index}": {"type": "integer"}},
            **no_op,
        }
        for index in range(12)
    ]
    old = {"$schema": DRAFT_URIS[20], "anyOf": branches}
    new = copy.deepcopy(old)
    new["anyOf"][5]["properties"]["note"] = {"type": "string"}
    assert find_incompatibilities(old, new) == []


@pytest.mark.parametrize(
    ("keyword", "evaluator"),
    [("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")],
)
@pytest.mark.parametrize("combinator", ["allOf", "anyOf"])
def test_no_op_keyword_that_evaluates_members_is_preserved(keyword, evaluator, combinator):
    new = {"$schema": DRAFT_URIS[20], keyword: False, combinator: [{"minLength": 1}]}
    old = new | {combinator: [{"minLength": 1, evaluator: True}]}
    assert find_incompatibilities(old, new, ["backward"])


def test_compatible_pair_with_no_op_keywords_has_no_counterexample():
    rng, statuses = random.Random(0), []
    for _ in range(150):
        old, new = schema_generator.generate_schema_pair(rng)
        for schema in (old, new):
            for subschema in list(schema_generator.iter_subschemas(schema)):
                if rng.random() < 0.5:
                    subschema |= copy.deepcopy(rng.choice(NO_OP_KEYWORDS)) | subschema
        statuses += [compare_and_verify(old, new), compare_and_verify(new, old)]
    assert statuses.count("compatible") > 150 and statuses.count("undecided") < 10
