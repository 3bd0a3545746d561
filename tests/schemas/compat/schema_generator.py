"""Seeded generators of random schemas, schema edits and messages."""

import copy

from proxy.schemas.json_schema.keywords import DRAFT_URIS

NAMES = ["a", "b", "k", "x-1"]
SCALARS = [None, True, False, -1, 0, 1, 2, 3, 6, 1.0, 0.5, 2.5, "", "a", "b", "ab", "abc", "A1"]
SCALARS += ["2024-01-31"]
TYPES = ["string", "integer", "number", "object", "array", "boolean", "null"]
ENUM_VALUES = [None, True, 0, 1, 2.5, "a", "b", "ab", [], ["a"], {}]


def generate_keyword(random, draft, depth, family):
    choice, randint = random.choice, random.randint

    def generate_member_schema():
        if random.random() < 0.15:
            return {"$ref": choice(["#", "#/definitions/d"])}
        return generate_schema(random, draft, depth - 1)

    def generate_in_place_schema():
        return generate_schema(random, draft, depth - 1, family if random.random() < 0.7 else None)

    def generate_additional_schema():
        return False if random.random() < 0.5 else generate_member_schema()

    def generate_variants():
        tagged = [
            {"properties": {"k": {"enum": [tag]}, choice("ab"): generate_member_schema()}}
            for tag in "ab"
        ]
        return [branch | ({"required": ["k"]} if randint(0, 3) else {}) for branch in tagged]

    leaf_generators = {
        "string": [
            lambda: {choice(["minLength", "maxLength"]): randint(0, 3)},
            lambda: {"pattern": choice(["^a", "b$", "^[a-z]+$", "^.{2}$", r"\d"])},
            lambda: {"format": choice(["date", "email", "colour"])},
        ],
        "number": [
            lambda: {choice(["minimum", "maximum"]): choice([0, 1, 2.5, 3])},
            lambda: {"multipleOf": choice([0.5, 1, 2, 3])},
            lambda: (
                {choice(["exclusiveMinimum", "exclusiveMaximum"]): choice([0, 1, 3])}
                if draft > 4
                else {"minimum": randint(0, 2), "exclusiveMinimum": choice([True, False])}
            ),
        ],
        "array": [
            lambda: {choice(["minItems", "maxItems"]): randint(0, 3)},
            lambda: {"uniqueItems": True},
        ],
        "object": [
            lambda: {"required": random.sample(NAMES, randint(1, 2))},
            lambda: {choice(["minProperties", "maxProperties"]): randint(0, 3)},
            lambda: {
                choice(["dependencies", "dependentRequired"]): {choice(NAMES): [choice(NAMES)]}
            },
            lambda: {"propertyNames": choice([{"maxLength": 1}, {"enum": ["a", "k"]}])},
        ],
    }[family]
    nested_generators = {
        "array": [
            lambda: {"items": generate_member_schema()},
            lambda: {
                "prefixItems" if draft == 20 else "items": [
                    generate_member_schema(),
                    generate_member_schema(),
                ]
            },
            lambda: {choice(["additionalItems", "unevaluatedItems"]): generate_additional_schema()},
            lambda: {
                "contains": generate_member_schema(),
                choice(["minContains", "maxContains", "x"]): randint(0, 2),
            },
        ],
        "object": [
            *[
                lambda: {
                    "properties": {
                        name: generate_member_schema() for name in random.sample(NAMES, 2)
                    }
                }
            ]
            * 4,
            lambda: {
                choice(
                    ["additionalProperties", "unevaluatedProperties"]
                ): generate_additional_schema()
            },
            lambda: {
                choice(
                    ["additionalProperties", "unevaluatedProperties"]
                ): generate_additional_schema()
            },
            lambda: {"patternProperties": {choice(["^x-", "^[ab]$"]): generate_member_schema()}},
            lambda: {
                choice(["dependencies", "dependentSchemas"]): {
                    choice(NAMES): generate_in_place_schema()
                }
            },
            lambda: {choice(["oneOf", "anyOf"]): generate_variants()},
        ],
    }.get(family, [])
    nested_generators += [
        lambda: {
            choice(["allOf", "anyOf", "oneOf"]): [
                generate_in_place_schema(),
                generate_in_place_schema(),
            ]
        },
        lambda: choice(
            [
                {"not": generate_in_place_schema()},
                {
                    "if": generate_in_place_schema(),
                    choice(["then", "else"]): generate_in_place_schema(),
                },
            ]
        ),
    ]
    generic_generators = [
        lambda: {"type": random.sample(TYPES, randint(1, 2))},
        lambda: choice(
            [{"enum": random.sample(ENUM_VALUES, randint(1, 3))}, {"const": choice(ENUM_VALUES)}]
        ),
    ]
    return choice(
        generic_generators
        if random.random() < 0.15
        else leaf_generators + (nested_generators if depth > 0 else [])
    )()


def generate_schema(random, draft, depth, family=None):
    families = ["string", "number", *["array", "object", "object"] * (1 + 2 * (depth > 1))]
    family = family or random.choice(families)
    schema = {"type": family} if random.random() < 0.7 else {}
    for _ in range(random.randint(0, 2) + (depth > 0)):
        schema |= generate_keyword(random, draft, depth, family)
    return schema


def iter_subschemas(schema):
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "definitions", "dependentSchemas"):
            value = list(value.values())
        elif key in ("enum", "const", "dependencies", "dependentRequired"):
            continue
        for child in value if isinstance(value, list) else [value]:
            yield from iter_subschemas(child)


def generate_schema_pair(random):
    draft = random.choice([4, 6, 7, 7, 19, 20, 20])
    old = generate_schema(random, draft, 2) | {
        "definitions": {"d": generate_schema(random, draft, 1)}
    }
    new = copy.deepcopy(old)
    for _ in range(random.randint(1, 2)):
        subschema = random.choice(list(iter_subschemas(new)))
        if (keys := [key for key in subschema if key != "definitions"]) and random.random() < 0.4:
            removed_keyword = random.choice(keys)
            subschema.pop(removed_keyword)
            if draft == 4 and removed_keyword == "minimum":
                subschema.pop("exclusiveMinimum", None)
        else:
            family = subschema.get("type")
            family = family if isinstance(family, str) else random.choice(["object", "string"])
            subschema |= generate_keyword(random, draft, 1, family)
    new_draft = 19 if draft in (6, 7) and random.random() < 0.2 else draft
    return old | {"$schema": DRAFT_URIS[draft]}, new | {"$schema": DRAFT_URIS[new_draft]}


def generate_message(random, depth=3):
    roll = random.random()
    if depth == 0 or roll < (0.15 if depth == 3 else 0.6):
        return random.choice(SCALARS)
    if random.random() < 0.35:
        return [generate_message(random, depth - 1) for _ in range(random.randint(0, 3))]
    return {
        name: generate_message(random, depth - 1)
        for name in random.sample(NAMES, random.randint(0, 3))
    }


def declares_all_names(root, schemas, value):
    """Return whether the schemas that unconditionally apply to `value` declare all its names."""
    schemas = [schema for schema in schemas if isinstance(schema, dict)]
    for index, schema in enumerate(schemas):
        if "$ref" in schema:
            target = root if schema["$ref"] == "#" else root["definitions"]["d"]
            schemas += [target] if all(target is not other for other in schemas) else []
            schemas[index] = {}
        else:
            schemas += schema.get("allOf", [])
    if isinstance(value, list):
        return all(
            declares_all_names(root, [schema.get("items") for schema in schemas], item)
            for item in value
        )
    if not isinstance(value, dict):
        return True
    for name, member in value.items():
        children = [
            schema["properties"][name] for schema in schemas if name in schema.get("properties", {})
        ]
        if not children and not any(name in schema.get("required", []) for schema in schemas):
            children = [schema["additionalProperties"] for schema in schemas if is_map(schema)]
            if not children:
                return False
        if not declares_all_names(root, children, member):
            return False
    return True


def is_map(schema):
    values = schema.get("additionalProperties")
    return (
        isinstance(values, dict)
        and "type" in values
        and "$ref" not in values
        and ("patternProperties" not in schema)
    )
