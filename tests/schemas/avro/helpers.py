"""Avro schemas and encoders for tests."""

import io

import fastavro

from proxy.schemas.avro.bundle import create_definition
from proxy.schemas.avro.model import TypeResolver
from proxy.schemas.base import validate_against_versions
from proxy.schemas.languages import compile_schema


def make_record(name="Order", /, **field_types):
    fields = [{"name": key, "type": field_type} for key, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}


def make_array(item_type):
    return {"type": "array", "items": item_type}


def make_definition(schema):
    return create_definition("order", "", "order.avsc", TypeResolver({"order.avsc": schema}))


def compile_avro(schema):
    return compile_schema(make_definition(schema))


def validate_avro(schema, payload):
    return validate_against_versions([compile_avro(schema)], payload)


def encode_avro(schema, value):
    fastavro.schemaless_writer(output := io.BytesIO(), schema, value)
    return output.getvalue()


def add_single_object_header(schema, payload):
    canonical_form = fastavro.schema.to_parsing_canonical_form(schema)
    fingerprint = fastavro.schema.fingerprint(canonical_form, "CRC-64-AVRO")
    return b"\xc3\x01" + bytes.fromhex(fingerprint) + payload


def generate_schema(rng, names, depth=0):
    """Return a random schema. `names` collects the named types that later ones may refer to."""
    kinds = [
        "null",
        "boolean",
        "int",
        "long",
        "float",
        "double",
        "bytes",
        "string",
        "enum",
        "fixed",
    ]
    kinds += ["record", "record", "array", "map", "union", "reference"] * (2 if depth < 4 else 0)
    kind, name = rng.choice(kinds), f"T{rng.getrandbits(40)}"
    match kind:
        case "reference":
            return rng.choice(names or ["int"])
        case "array" | "map":
            key = "items" if kind == "array" else "values"
            return {"type": kind, key: generate_schema(rng, names, depth + 1)}
        case "union":
            branch = generate_schema(rng, names, depth + 1)
            return branch if isinstance(branch, list) or branch == "null" else ["null", branch]
        case "record":
            keys = "abc"[: rng.randint(0, 3)]
            schema = make_record(
                name, **{key: generate_schema(rng, names, depth + 1) for key in keys}
            )
        case "enum":
            schema = {"type": kind, "name": name, "symbols": list("ABC"[: rng.randint(1, 3)])}
        case "fixed":
            schema = {"type": kind, "name": name, "size": rng.randint(1, 3)}
        case _:
            return kind
    names.append(name)
    return schema
