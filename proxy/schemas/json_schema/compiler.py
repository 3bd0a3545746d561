"""Compiles schemas with jsonschema-rs, using the same options for every caller."""

import copy
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs as rs
import msgspec

from proxy.common.json_pointer import join_pointer, split_pointer
from proxy.schemas.base import SchemaError
from proxy.schemas.json_schema.keywords import iter_subschemas
from proxy.schemas.json_schema.patterns import translate_pattern
from proxy.schemas.json_schema.references import REGISTRY_BASE_URI, SchemaBundle, get_document_name

_LEADING_LOOKAHEADS = re.compile(r"\^(?:\(\?[=!](?:\\.|\[(?:\\.|[^]\\])*\]|[^()\\[])*\))+")
_LINEAR_REGEX_OPTIONS = rs.RegexOptions()
_is_uuid = rs.Draft202012Validator({"format": "uuid"}, validate_formats=True).is_valid


def get_extra_formats(draft: int) -> dict[str, Any]:
    """Return the format validators that are added to the built-in formats of `draft`."""
    return {"uuid": _is_uuid} if draft < rs.Draft201909 else {}


@cache
def get_known_formats(draft: int) -> frozenset[str]:
    """Return the names of all formats that are validated under `draft`."""
    return frozenset(rs.known_formats(draft, formats=get_extra_formats(draft)))


@lru_cache(4096)
def _is_linear(pattern: str) -> bool:
    if "(?" not in pattern and not re.search(r"\\[1-9k]", pattern):
        return True
    try:
        rs.JsonTextValidator({"pattern": pattern}, pattern_options=_LINEAR_REGEX_OPTIONS)
    except ValueError:
        return False
    return True


def may_backtrack(pattern: str) -> bool:
    """Return whether matching can be superlinear. A lookahead directly after `^` runs once."""
    pattern = translate_pattern(pattern)
    if _is_linear(pattern):
        return False
    lookaheads = _LEADING_LOOKAHEADS.match(pattern)
    return not (
        lookaheads
        and _is_linear(re.sub(r"\(\?[=!]", "(?:", lookaheads[0]))
        and _is_linear(pattern[lookaheads.end() :])
    )


def map_patterns(bundle: SchemaBundle) -> dict[str, str]:
    """Return the distinct engine pattern for each pattern in `bundle`."""
    backtracks = not all(_is_linear(translate_pattern(pattern)) for pattern in bundle.patterns)
    originals: dict[str, str] = {}
    for pattern in dict.fromkeys(bundle.patterns):
        translated = translate_pattern(pattern, backtracks)
        while translated in originals:  # Equivalent keys of `patternProperties` must not merge.
            translated += "(?:)"
        originals[translated] = pattern
    return {pattern: translated for translated, pattern in originals.items()}


def translate_bundle(bundle: SchemaBundle) -> SchemaBundle:
    """Return `bundle` with the patterns that jsonschema-rs needs. `bundle` is not mutated."""
    translations = map_patterns(bundle)
    if all(pattern == translated for pattern, translated in translations.items()):
        return bundle
    resources = copy.deepcopy(bundle.resources)
    pending = [root for root in resources.values() if isinstance(root, dict)]
    while pending:
        node = pending.pop()
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = translations.get(pattern, pattern)
        if isinstance(schemas := node.get("patternProperties"), dict):
            node["patternProperties"] = {
                translations.get(pattern, pattern): child for pattern, child in schemas.items()
            }
        if isinstance(reference := node.get("$ref"), str) and "/patternProperties/" in reference:
            uri, _, fragment = reference.partition("#")
            tokens = split_pointer(unquote(fragment))
            for index, previous_token in enumerate(tokens[:-1], 1):
                if previous_token == "patternProperties":
                    tokens[index] = translations.get(tokens[index], tokens[index])
            node["$ref"] = f"{uri}#{quote(join_pointer(tokens))}"
        pending += (child for _, _, child in iter_subschemas(node))
    return msgspec.structs.replace(bundle, resources=resources, patterns=[*translations.values()])


@lru_cache(1024)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
    """Return a function that searches a string for `pattern`. Raises ValueError."""
    is_linear = _is_linear(translate_pattern(pattern))
    return rs.validator_for(
        {"pattern": translate_pattern(pattern, not is_linear)},
        pattern_options=_LINEAR_REGEX_OPTIONS if is_linear else None,
    ).is_valid


def _reject_retrieval(uri: str) -> Any:
    raise LookupError("the URI is not in the registry")


def create_resolver(bundle: SchemaBundle) -> rs.Resolver:
    """Return a resolver for the root of `bundle` that never retrieves a remote URI."""
    return rs.Registry(list(bundle.resources.items()), retriever=_reject_retrieval).resolver(
        bundle.uri
    )


def build_engine_options(bundle: SchemaBundle) -> dict[str, Any]:
    """Return the keyword arguments for compiling the root of a translated `bundle`."""
    has_other_resources = any(uri != bundle.uri for uri in bundle.resources)
    registry = None
    if has_other_resources:
        registry = rs.Registry(list(bundle.resources.items()), retriever=_reject_retrieval)
    return {
        "base_uri": bundle.uri,
        "registry": registry,
        "offline": True,
        "validate_formats": True,
        "formats": get_extra_formats(rs.Draft7 if has_other_resources else bundle.draft),
        "pattern_options": _LINEAR_REGEX_OPTIONS if all(map(_is_linear, bundle.patterns)) else None,
    }


def compile_bundle(bundle: SchemaBundle) -> rs.JsonTextValidator:
    """Compile `bundle` to a validator of JSON text. Raises SchemaError."""
    name, bundle = bundle.name, translate_bundle(bundle)
    try:
        for uri, schema in bundle.resources.items():
            # Compilation checks only the root schema, and masks the invalid value.
            if isinstance(schema, dict) and REGISTRY_BASE_URI not in schema["$schema"]:
                name = get_document_name(uri)
                rs.meta.validate(schema)
        name = bundle.name
        return rs.JsonTextValidator(bundle.root, mask="the value", **build_engine_options(bundle))
    except rs.ValidationError as error:
        pointer = join_pointer(error.instance_path)
        branches = getattr(error.kind, "context", None)
        text = branches[0][0].message if branches and branches[0] else error.message
        cause = f"at {pointer}: {text}" if pointer else text
    except (ValueError, rs.ReferencingError) as error:
        cause = str(error)
    raise SchemaError(f"{name}: not a valid schema: {cause.replace(REGISTRY_BASE_URI, '')[:400]}")
