import json

from proxy.schemas.json_schema.compat.comparison import compare_schemas
from proxy.schemas.json_schema.compat.schema_pair import SchemaPair
from proxy.schemas.json_schema.compiler import compile_bundle
from proxy.schemas.json_schema.references import create_standalone_bundle


def compile_validator(schema):
    """Return a predicate that validates a decoded value with the gate's default engine."""
    is_valid = compile_bundle(create_standalone_bundle(schema)).is_valid
    return lambda value: is_valid(json.dumps(value))


def find_incompatibilities(old, new, directions=("backward", "forward"), time_limit=10):
    """Return the findings for two decoded schemas."""
    bundles = create_standalone_bundle(old, "old.json"), create_standalone_bundle(new, "new.json")
    return compare_schemas(SchemaPair(*bundles), directions, time_limit)
