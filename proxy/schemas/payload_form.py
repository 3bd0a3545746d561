"""Adapts Protobuf and Avro schemas to the way in which a route and a message present a payload."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from proxy.schemas.base import AVRO_LANGUAGE, BINARY_LANGUAGES, CompiledSchema, PayloadForm
from proxy.schemas.languages import compile_schema


def apply_payload_form(
    schemas: Sequence[CompiledSchema], form: PayloadForm
) -> list[CompiledSchema]:
    """Return the variants of `schemas` for `form`. Either all are binary, or none is.

    If a type has versions in JSON Schema and in a binary language, and the payload is not declared
    as JSON, the first schema decides which of them apply.
    """
    if not form.is_json and len(schemas) > 1 and schemas[0].definition.language == AVRO_LANGUAGE:
        form = replace(form, has_several_versions=True)
    variants = [
        _get_variant(schema, form) if schema.definition.language in BINARY_LANGUAGES else schema
        for schema in schemas
    ]
    is_binary = variants[0].definition.is_binary
    return [schema for schema in variants if schema.definition.is_binary == is_binary]


def _compile_variant(schema: CompiledSchema, form: PayloadForm) -> CompiledSchema:
    if schema.definition.form == form:
        return schema
    return compile_schema(replace(schema.definition, form=form))


# Callers use the identity of a valid result as a cache key.
_get_variant: Callable[..., CompiledSchema] = lru_cache(1024)(_compile_variant)
