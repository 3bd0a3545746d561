"""Common schema changes, and the directions in which each one breaks compatibility."""

import json
from itertools import combinations
from unittest.mock import ANY

import pytest

from proxy.schemas.json_schema.keywords import DRAFT_URIS
from tests.schemas.compat.helpers import compile_validator, find_incompatibilities

STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
CLOSED = {"additionalProperties": False}
LATEST = {"$schema": DRAFT_URIS[20]}
DRAFT4 = {"$schema": DRAFT_URIS[4]}


def make_object(*required, **properties):
    return {"type": "object", "properties": properties} | (
        {"required": list(required)} if required else {}
    )


def make_string(**keywords):
    return STRING | keywords


def make_array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def make_ref(name):
    return {"$ref": f"#/definitions/{name}"}


def make_variant(kind, *required, **properties):
    return make_object("kind", *required, kind={"const": kind}, **properties)


def make_condition(kind, then):
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": then}


def make_tree(value, name="node"):
    return make_ref(name) | {
        "definitions": {name: make_object(value=value, children=make_array(make_ref(name)))}
    }


def make_json_value(number):
    return {
        "anyOf": [
            STRING,
            number,
            make_array({"$ref": "#"}),
            make_object() | {"additionalProperties": {"$ref": "#"}},
        ]
    }


CARD, BANK = make_variant("card", "pan", pan=STRING), make_variant("bank", "iban", iban=STRING)
PAYMENT = make_object("kind", kind={"enum": ["card", "bank"]}, pan=STRING, iban=STRING)
UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"

# name: old, new, pointers of backward findings, pointers of forward findings
CHANGES = {
    "annotations": (
        make_object(a=STRING),
        make_object(a=make_string(title="A", default="x", deprecated=True)),
        [],
        [],
    ),
    "optional added": (make_object(a=STRING), make_object(a=STRING, b=INTEGER), [], []),
    "optional added to an explicitly open object": (
        make_object() | {"additionalProperties": True},
        make_object(b=INTEGER) | {"additionalProperties": {}},
        [],
        [],
    ),
    "optional added to a closed object": (
        make_object() | CLOSED,
        make_object(b=STRING) | CLOSED,
        [],
        ["/b"],
    ),
    "optional added to a map": (
        make_object() | {"additionalProperties": STRING},
        make_object(b=INTEGER) | {"additionalProperties": STRING},
        ["/b"],
        ["/b"],
    ),
    "optional added under a pattern": (
        make_object() | {"patternProperties": {"^b": {}}},
        make_object(b=INTEGER),
        ["/b"],
        [],
    ),
    "optional added in a nested object": (
        make_object(a=make_array(make_object(b=STRING))),
        make_object(a=make_array(make_object(b=STRING, c=NULL))),
        [],
        [],
    ),
    "required added": (make_object(a=STRING), make_object("b", a=STRING, b=STRING), ["/b"], []),
    "required dropped": (
        make_object("a", "b", a=STRING, b=STRING),
        make_object("a", a=STRING),
        [],
        ["/b"],
    ),
    "required renamed": (make_object("a", a=STRING), make_object("b", b=STRING), ["/b"], ["/a"]),
    "untyped property given a type": (make_object(a={}), make_object(a=STRING), ["/a"], []),
    "object closed": (make_object(a=STRING), make_object(a=STRING) | CLOSED, ["/extra"], []),
    "map values narrowed": (
        make_object() | {"additionalProperties": NUMBER},
        make_object() | {"additionalProperties": INTEGER},
        ["/extra"],
        [],
    ),
    "pattern properties narrowed": (
        make_object() | {"patternProperties": {"^x-": STRING}},
        make_object() | {"patternProperties": {"^x-": make_string(maxLength=3)}},
        ["/x-"],
        [],
    ),
    "names limited": (
        make_object(abc=STRING) | CLOSED,
        make_object(abc=STRING) | CLOSED | {"propertyNames": {"maxLength": 2}},
        ["/abc"],
        [],
    ),
    "minProperties": (
        make_object() | {"minProperties": 2},
        make_object() | {"minProperties": 3},
        [""],
        [],
    ),
    "names that need escaping": (
        make_object(**{"a/b~": STRING}),
        make_object(**{"a/b~": NULL}),
        ["/a~1b~0"],
        ["/a~1b~0"],
    ),
    "integer to number": (INTEGER, NUMBER, [], [""]),
    "made nullable": (
        make_object(a=STRING),
        make_object(a={"type": ["string", "null"]}),
        [],
        ["/a"],
    ),
    "nullable rewritten equivalently": (
        {"type": ["string", "null"]},
        {"oneOf": [NULL, STRING]},
        [],
        [],
    ),
    "change within a nullable": (
        {"anyOf": [make_object(a=STRING), NULL]},
        {"anyOf": [make_object("a", a=STRING, b=NULL), NULL]},
        ["/a"],
        [],
    ),
    "enum value added": ({"enum": ["a"]}, {"enum": ["a", "b"]}, [], [""]),
    "enum rewritten equivalently": (
        {"enum": ["a", 1]},
        {"oneOf": [{"const": 1.0}, {"const": "a"}]},
        [],
        [],
    ),
    "true is not 1": ({"const": True}, {"const": 1}, [""], [""]),
    "enum of objects": ({"const": {"a": 1}}, make_object("a", a={"const": 1}) | CLOSED, [], []),
    "enum to range": ({"enum": [1, 2, 3]}, INTEGER | {"minimum": 1, "maximum": 3}, [], []),
    "enum to pattern": ({"enum": ["EUR", "USD"]}, make_string(pattern="^[A-Z]{3}$"), [], [""]),
    "maximum lowered": (NUMBER | {"maximum": 100}, NUMBER | {"maximum": 99.99}, [""], []),
    "bound made exclusive": (NUMBER | {"minimum": 0}, NUMBER | {"exclusiveMinimum": 0}, [""], []),
    "bound rewritten equivalently": (
        INTEGER | {"minimum": 1},
        INTEGER | {"exclusiveMinimum": 0},
        [],
        [],
    ),
    "64-bit bound": (INTEGER | {"maximum": 2**63}, INTEGER | {"maximum": 2**63 - 1}, [""], []),
    "multipleOf reduced": (NUMBER | {"multipleOf": 0.01}, NUMBER | {"multipleOf": 0.001}, [], [""]),
    "length lowered": (make_string(maxLength=65535), make_string(maxLength=4096), [""], []),
    "pattern widened": (
        make_string(pattern="^[a-z]+$"),
        make_string(pattern="^[a-z0-9_]+$"),
        [],
        [""],
    ),
    "pattern lengthened": (
        make_string(pattern=r"^ORD-\d{6}$"),
        make_string(pattern=r"^ORD-\d{6,8}$"),
        [],
        [""],
    ),
    "pattern rewritten equivalently": (
        make_string(pattern=r"^\d{3}$"),
        make_string(pattern="^[0-9][0-9][0-9]$"),
        [],
        [],
    ),
    "pattern adds an alternative": (
        make_string(pattern=r"^(a|b)-\w+$"),
        make_string(pattern=r"^(a|b|cd)-\w+$"),
        [],
        [""],
    ),
    "pattern anchored": (
        make_string(pattern="[a-z]{2}"),
        make_string(pattern="^[a-z]{2}$"),
        [""],
        [],
    ),
    "pattern implies length": (
        make_string(pattern="^[A-Z]{3}$"),
        make_string(pattern="^[A-Z]{3}$", maxLength=3),
        [],
        [],
    ),
    "length under a pattern": (
        make_string(pattern=r"^\w+@\w+\.com$"),
        make_string(pattern=r"^\w+@\w+\.com$", maxLength=64),
        [""],
        [],
    ),
    "unicode pattern": (
        make_string(pattern=r"^\p{L}+$"),
        make_string(pattern="^[A-Za-z]+$"),
        [""],
        [],
    ),
    "format added": (STRING, make_string(format="email"), [""], []),
    "format changed": (make_string(format="date"), make_string(format="date-time"), [""], [""]),
    "format widened": (make_string(format="uri"), make_string(format="uri-reference"), [], [""]),
    "format unknown": (STRING, make_string(format="colour"), [], []),
    "format implies length": (
        make_string(format="uuid"),
        make_string(format="uuid", maxLength=36),
        [],
        [],
    ),
    "length under a format": (
        make_string(format="uri"),
        make_string(format="uri", maxLength=2048),
        [""],
        [],
    ),
    "length under email": (
        make_string(format="email"),
        make_string(format="email", maxLength=100),
        [""],
        [],
    ),
    "pattern under a format": (
        make_string(format="date-time"),
        make_string(format="date-time", pattern="Z$"),
        [""],
        [],
    ),
    "uuid rewritten equivalently": (make_string(pattern=UUID), make_string(format="uuid"), [], []),
    "item narrowed": (
        make_array(make_object(n=NUMBER)),
        make_array(make_object(n=INTEGER)),
        ["/0/n"],
        [],
    ),
    "array bounded": (
        make_array(STRING),
        make_array(STRING, minItems=1, maxItems=500),
        ["", ""],
        [],
    ),
    "made unique": (make_array(STRING), make_array(STRING, uniqueItems=True), [""], []),
    "unique array bounded": (
        make_array(STRING, uniqueItems=True),
        make_array(STRING, uniqueItems=True, maxItems=100),
        [""],
        [],
    ),
    "unique records bounded": (
        make_array(make_object("id", id=INTEGER), uniqueItems=True),
        make_array(make_object("id", id=INTEGER), uniqueItems=True, maxItems=10),
        [""],
        [],
    ),
    "unique choices bounded": (
        make_array({"enum": ["a", "b"]}, uniqueItems=True),
        make_array({"enum": ["a", "b"]}, uniqueItems=True, maxItems=2),
        [],
        [],
    ),
    "tuple lengthened": (
        make_array([STRING], additionalItems=False),
        make_array([STRING, NULL], additionalItems=False),
        [],
        ["/1"],
    ),
    "contains narrowed": (
        make_array(NUMBER, contains={"minimum": 1}),
        make_array(NUMBER, contains={"minimum": 5}),
        [""],
        [],
    ),
    "minContains raised": (
        LATEST | make_array(NUMBER, contains={"minimum": 5}, minContains=2),
        LATEST | make_array(NUMBER, contains={"minimum": 5}, minContains=3),
        [""],
        [],
    ),
    "moved to definitions": (
        make_object(a=make_object(b=STRING)),
        make_object(a=make_ref("x")) | {"definitions": {"x": make_object(b=STRING)}},
        [],
        [],
    ),
    "shared definition narrowed": (
        make_object(a=make_ref("x"), b=make_ref("x")) | {"definitions": {"x": NUMBER}},
        make_object(a=make_ref("x"), b=make_ref("x")) | {"definitions": {"x": INTEGER}},
        ["/a", "/b"],
        [],
    ),
    "recursion renamed": (make_tree(STRING), make_tree(STRING, "tree"), [], []),
    "recursion through the root": (
        make_tree(STRING),
        make_object(value=STRING, children=make_array({"$ref": "#"})),
        [],
        [],
    ),
    "recursion narrowed": (make_tree(STRING), make_tree(make_string(minLength=1)), ["/value"], []),
    "recursive union narrowed": (make_json_value(NUMBER), make_json_value(INTEGER), [""], []),
    "split into allOf": (
        make_object("a", a=STRING, b=NULL),
        {"allOf": [make_object("a", a=STRING), make_object(b=NULL)]},
        [],
        [],
    ),
    "variant added": (
        {"oneOf": [CARD, BANK]},
        {"oneOf": [CARD, BANK, make_variant("cash")]},
        [],
        ["/kind"],
    ),
    "variants reordered": ({"oneOf": [CARD, BANK]}, {"anyOf": [BANK, CARD]}, [], []),
    "variant narrowed": (
        {"oneOf": [CARD, BANK]},
        {"oneOf": [CARD, make_variant("bank", "iban", "bic", iban=make_string(maxLength=34))]},
        ["/bic", "/iban"],
        [],
    ),
    "variant adds a property of another variant": (
        {"oneOf": [CARD, BANK]},
        {"oneOf": [CARD, make_variant("bank", "iban", iban=STRING, pan=NULL)]},
        [],
        [],
    ),
    "overlapping oneOf": ({"anyOf": [INTEGER, NUMBER]}, {"oneOf": [INTEGER, NUMBER]}, [""], []),
    "condition added": (
        PAYMENT,
        PAYMENT | make_condition("card", {"required": ["pan"]}),
        ["/pan"],
        [],
    ),
    "conditions to variants": (
        PAYMENT
        | {
            "allOf": [
                make_condition("card", {"required": ["pan"]}),
                make_condition("bank", {"required": ["iban"]}),
            ]
        },
        {"oneOf": [CARD, BANK]} | PAYMENT,
        [],
        [],
    ),
    "dependency added": (PAYMENT, PAYMENT | {"dependencies": {"pan": ["iban"]}}, ["/iban"], []),
    "not added": (PAYMENT, PAYMENT | {"not": {"required": ["pan", "iban"]}}, [""], []),
    "draft 7 to 2020-12": (
        make_object(a=make_array([STRING], additionalItems=False), b=NULL)
        | {"dependencies": {"a": ["b"]}},
        LATEST
        | make_object(a=make_array(False, prefixItems=[STRING]), b=NULL)
        | {"dependentRequired": {"a": ["b"]}},
        [],
        [],
    ),
    "draft 4 bound": (
        DRAFT4 | NUMBER | {"minimum": 0, "exclusiveMinimum": True},
        NUMBER | {"exclusiveMinimum": 0},
        [],
        [],
    ),
    "draft 4 rejects 1.0": (DRAFT4 | INTEGER, INTEGER, [], [""]),
    "a later draft activates the siblings of $ref": (
        make_object(a=make_ref("x") | {"maxLength": 1}) | {"definitions": {"x": STRING}},
        make_object(a=make_ref("x") | {"maxLength": 1}) | {"definitions": {"x": STRING}} | LATEST,
        ["/a"],
        [],
    ),
    "unevaluated rewritten equivalently": (
        make_object(a=STRING, b=NULL) | CLOSED,
        LATEST
        | {"allOf": [make_object(a=STRING), make_object(b=NULL)], "unevaluatedProperties": False},
        [],
        [],
    ),
    "unevaluated variant adds a property": (
        LATEST | {"oneOf": [CARD, BANK], "unevaluatedProperties": False},
        LATEST
        | {
            "oneOf": [CARD, make_variant("bank", "iban", iban=STRING, pan=STRING)],
            "unevaluatedProperties": False,
        },
        [],
        ["/pan"],
    ),
    "dynamic reference": (
        LATEST | make_object(a=STRING, b={"$dynamicRef": "#n"}) | {"$dynamicAnchor": "n"},
        make_object(a=STRING, b={"$ref": "#"}),
        [],
        [],
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_is_decided_and_each_finding_has_a_verified_example(name):
    old, new, backward, forward = CHANGES[name]
    findings = find_incompatibilities(old, new)
    assert [finding for finding in findings if finding.severity != "breaking"] == []
    for direction, expected, sender, receiver in (
        ("backward", backward, old, new),
        ("forward", forward, new, old),
    ):
        direction_findings = [finding for finding in findings if finding.direction == direction]
        assert sorted(finding.pointer for finding in direction_findings) == expected
        for finding in direction_findings:
            example = json.loads(finding.example)
            assert compile_validator(sender)(example) and not compile_validator(receiver)(example)


def test_discriminator_excludes_no_branch_for_non_object_value():
    card, bank = (
        {"properties": schema["properties"], "required": ["kind"]} for schema in (CARD, BANK)
    )
    old = card | {"type": "string", "anyOf": [bank, NULL]}
    assert [finding.example for finding in find_incompatibilities(old, NULL, ["backward"])] == [
        '"a"'
    ]


def test_finding_has_schema_pointer_and_minimal_example():
    def make_order_schema(amount):
        fields = make_object(
            "id", id=make_string(format="uuid"), note=STRING, lines=make_array(make_ref("line"))
        )
        return fields | {"definitions": {"line": make_object(amount=amount, sku=STRING)}}

    [finding] = find_incompatibilities(
        make_order_schema(INTEGER | {"maximum": 100}), make_order_schema(INTEGER | {"maximum": 50})
    )
    assert finding.schema_pointer == "#/definitions/line/properties/amount/maximum"
    assert finding.problem == "the new schema rejects 51 (maximum: 50)"
    assert json.loads(finding.example) == {"id": ANY, "lines": [{"amount": 51}]}


def test_change_is_decided_with_many_unchanged_conditions_and_variants():
    def make_schema(amount):
        variants = [
            make_variant(f"k{index}", f"a{index}", **{f"a{index}": STRING}) for index in range(300)
        ]
        conditions = [
            {"if": {"required": [f"b{index}"]}, "then": make_object("c")} for index in range(100)
        ]
        return make_object(amount=amount) | {"oneOf": variants, "allOf": conditions}

    findings = find_incompatibilities(make_schema(NUMBER), make_schema(INTEGER), time_limit=60)
    assert [(finding.severity, finding.pointer) for finding in findings] == [
        ("breaking", "/amount")
    ]


def make_pigeonhole_schema(hole_count):
    """Encode the pigeonhole principle, whose proof by case analysis has exponential length."""
    pigeons = range(hole_count + 1)
    assignments = [
        {"anyOf": [make_object(f"{pigeon}-{hole}") for hole in range(hole_count)]}
        for pigeon in pigeons
    ]
    exclusions = [
        {"not": make_object(f"{one}-{hole}", f"{other}-{hole}")}
        for hole in range(hole_count)
        for one, other in combinations(pigeons, 2)
    ]
    return {"allOf": assignments + exclusions}


UNDECIDED = {
    "time limit": (make_pigeonhole_schema(12), False),
    "no proof": (make_string(pattern=r"^(?=.*\d).{9,}$"), make_string(pattern=r"^(?=.*\d).{8,}$")),
    "maxLength": (STRING, make_string(maxLength=10**9)),
    "maxItems": (make_array(STRING), make_array(STRING, maxItems=10**9)),
    "infinite reference cycle": ({"allOf": [{"$ref": "#"}], "type": "string"}, NULL),
    "unevaluatedItems": (
        LATEST | {"type": "array", "contains": STRING, "unevaluatedItems": INTEGER},
        LATEST | {"type": "array", "contains": STRING, "unevaluatedItems": NUMBER},
    ),
}


@pytest.mark.parametrize("cause", UNDECIDED)
def test_undecidable_change_is_reported_as_undecided_with_its_cause(cause):
    findings = find_incompatibilities(
        *UNDECIDED[cause], ["backward"], 0.3 if cause == "time limit" else 10
    )
    assert {finding.severity for finding in findings} == {"undecided"}
    assert cause in findings[0].problem


def test_findings_above_limit_end_with_truncation_notice():
    findings = find_incompatibilities(
        make_object(), make_object(*map(str, range(150))), ["backward"]
    )
    assert [finding.severity for finding in findings] == ["breaking"] * 100 + ["undecided"]
    assert "stopped after 100 findings" in findings[-1].problem
