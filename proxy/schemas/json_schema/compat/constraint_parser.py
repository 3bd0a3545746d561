"""Translates a schema of any draft to constraints, with the semantics of the gate's validator.

Keywords that the validator ignores in a draft are ignored here. Each constraint records the
location of its keyword.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from jsonschema_rs import Resolved, Resolver

from proxy.common.json_pointer import join_pointer
from proxy.schemas.json_schema.compat.constraints import (
    NUMBER_KINDS,
    Constraint,
    KeywordLocation,
    compile_predicate,
    to_canonical_json,
)
from proxy.schemas.json_schema.compat.normalization import remove_no_op_constraints
from proxy.schemas.json_schema.compat.unevaluated import resolve_unevaluated
from proxy.schemas.json_schema.compiler import create_resolver
from proxy.schemas.json_schema.keywords import DRAFT_URIS, KEYWORDS_BY_DRAFT
from proxy.schemas.json_schema.references import SchemaBundle, get_document_name

_SIZE_KEYWORDS = frozendict(
    minItems=("min_size", "array"),
    maxItems=("max_size", "array"),
    minProperties=("min_size", "object"),
    maxProperties=("max_size", "object"),
)
_EMBEDDED_SCHEMA_NAME = re.compile(r"(.*\.\w+#(?:/.*?)?)(?: \([\w .]+\))?", re.DOTALL)
"""A schema in an API document is named `file#pointer`, with an optional remark in parentheses."""
_FORMAT_PROBE = "\\ %[{(~\x00"
"""A string that violates every format and content keyword that the validator asserts."""


class _ParseContext(NamedTuple):
    resolver: Resolver
    draft: int
    schema_pointer: str

    def enter_child(self, *tokens: object) -> _ParseContext:
        """Return the context of the subschema at the relative path `tokens`."""
        return self._replace(schema_pointer=self.schema_pointer + join_pointer(tokens))


def parse_constraints(bundle: SchemaBundle, check_deadline: Callable[[], None]) -> Constraint:
    """Return the root constraint of `bundle`. Calls `check_deadline` for each subschema."""
    return _ConstraintParser(bundle, check_deadline).parse_root()


class _ConstraintParser:
    def __init__(self, bundle: SchemaBundle, check_deadline: Callable[[], None]) -> None:
        self._bundle = bundle
        self._check_deadline = check_deadline
        self._reference_targets: dict[tuple[str, str], Constraint] = {}
        self._pending_targets: list[tuple[Constraint, Resolved, str]] = []
        self._resource_uris: set[str] = set()
        self._dynamic_references: list[Constraint] = []
        self._unevaluated: list[tuple[Constraint, Constraint, int]] = []

    def parse_root(self) -> Constraint:
        """Parse the root schema and every schema that it references."""
        context = _ParseContext(create_resolver(self._bundle), self._bundle.draft, "")
        root = self._resolve_reference("#", context)
        for target, resolved, schema_pointer in self._pending_targets:  # Grows during the loop.
            context = _ParseContext(resolved.resolver, resolved.draft, schema_pointer)
            target.operands = (self._parse_schema(resolved.contents, context),)
        # Within a single resource, a dynamic reference is equivalent to `$ref`.
        if len(self._resource_uris) > 1:
            for reference in self._dynamic_references:
                reference.operator, reference.argument = "opaque", object()
        resolve_unevaluated(self._unevaluated, self._check_deadline)
        remove_no_op_constraints(root)
        return root

    def _parse_subschema(self, schema: Any, context: _ParseContext) -> Constraint:
        """Parse a nested schema, whose `$id` may change the base URI and the draft."""
        if isinstance(schema, dict) and (context.draft > 7 or "$ref" not in schema):
            schema_id = schema.get("id" if context.draft == 4 else "$id")
            if isinstance(schema_id, str) and schema_id.partition("#")[0]:
                resolved = context.resolver.lookup(schema_id)
                context = _ParseContext(resolved.resolver, resolved.draft, context.schema_pointer)
        return self._parse_schema(schema, context)

    def _parse_schema(self, schema: Any, context: _ParseContext) -> Constraint:
        self._check_deadline()
        if not isinstance(schema, dict):
            source = KeywordLocation(context.schema_pointer, "", schema)
            return Constraint("all" if schema else "any", source=source)
        self._resource_uris.add(context.resolver.base_uri)
        if context.draft <= 7 and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}
        known_keywords = KEYWORDS_BY_DRAFT[context.draft]
        schema = {keyword: value for keyword, value in schema.items() if keyword in known_keywords}
        operands = []
        for keyword, value in schema.items():
            for constraint in self._parse_keyword(keyword, value, schema, context):
                constraint.source = constraint.source or KeywordLocation(
                    context.enter_child(keyword).schema_pointer, keyword, value
                )
                operands.append(constraint)
        conjunction = Constraint("all", None, tuple(operands))
        self._unevaluated += [
            (operand, conjunction, context.draft)
            for operand in operands
            if operand.operator == "unevaluated"
        ]
        return conjunction

    def _parse_keyword(
        self, keyword: str, value: Any, schema: Any, context: _ParseContext
    ) -> Iterator[Constraint]:
        def parse_child(*tokens: Any) -> Constraint:
            child = value[tokens[0]] if tokens else value
            return self._parse_subschema(child, context.enter_child(keyword, *tokens))

        match keyword:
            case "$ref":
                yield Constraint("all", None, (self._resolve_reference(value, context),))
            case "$dynamicRef" | "$recursiveRef":
                reference = Constraint("all", None, (self._resolve_reference(value, context),))
                self._dynamic_references.append(reference)
                yield reference
            case "allOf" | "anyOf" | "oneOf":
                operands = tuple(map(parse_child, range(len(value))))
                yield Constraint(keyword.removesuffix("Of"), None, operands)
            case "not":
                yield _negate_constraint(parse_child())
            case "if":
                test = parse_child()
                for name, condition in (("then", test), ("else", _negate_constraint(test))):
                    branch_context = context.enter_child(name)
                    branch = self._parse_subschema(schema.get(name, True), branch_context)
                    yield Constraint("if", None, (condition, branch))
            case "type":
                yield _parse_type(value, context.draft)
            case "enum" | "const":
                values = value if keyword == "enum" else [value]
                yield Constraint("enum", frozenset(map(to_canonical_json, values)))
            case "minimum" | "maximum" if schema.get(f"exclusive{keyword.title()}") is True:
                exclusive_keyword = f"exclusive{keyword.title()}"
                schema_pointer = context.enter_child(keyword).schema_pointer
                source = KeywordLocation(schema_pointer, exclusive_keyword, value)
                yield Constraint("number", json.dumps({exclusive_keyword: value}), source=source)
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf":
                if not isinstance(value, bool):
                    yield Constraint("number", json.dumps({keyword: value}))
            case "minLength" | "maxLength" | "pattern":
                yield Constraint("string", json.dumps({keyword: value}))
            case "format" | "contentEncoding" | "contentMediaType":
                yield from _parse_format(keyword, schema, context.draft)
            case "minItems" | "maxItems" | "minProperties" | "maxProperties":
                operator, kind = _SIZE_KEYWORDS[keyword]
                yield Constraint(operator, (kind, int(value)))
            case "required":
                yield from (Constraint("required", name) for name in value)
            case "properties":
                yield from (Constraint("property", name, (parse_child(name),)) for name in value)
            case "patternProperties":
                for pattern in value:
                    operands = _make_pattern_constraint(pattern), parse_child(pattern)
                    yield Constraint("properties", keyword, operands)
            case "additionalProperties":
                names = frozenset(map(to_canonical_json, schema.get("properties", ())))
                patterns = map(_make_pattern_constraint, schema.get("patternProperties", ()))
                declared = Constraint("any", None, (Constraint("enum", names), *patterns))
                operands = _negate_constraint(declared), parse_child()
                yield Constraint("properties", keyword, operands)
            case "propertyNames":
                operands = _negate_constraint(parse_child()), Constraint("any")
                yield Constraint("properties", keyword, operands)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, dependency in value.items():
                    operands = _make_type_constraint("object"), Constraint("required", name)
                    is_present = Constraint("all", None, operands)
                    if isinstance(dependency, list):
                        schema_pointer = context.enter_child(keyword, name).schema_pointer
                        source = KeywordLocation(schema_pointer, keyword, name)
                        for required_name in dependency:
                            required = Constraint("required", required_name, source=source)
                            yield Constraint("if", None, (is_present, required))
                    else:
                        yield Constraint("if", keyword, (is_present, parse_child(name)))
            case "prefixItems" | "items" if isinstance(value, list):
                for index in range(len(value)):
                    yield Constraint("item", index, (parse_child(index),))
            case "items":
                yield Constraint("items", len(schema.get("prefixItems", ())), (parse_child(),))
            case "additionalItems" if isinstance(schema.get("items"), list):
                yield Constraint("items", len(schema["items"]), (parse_child(),))
            case "uniqueItems" if value is True:
                yield Constraint("unique")
            case "contains":
                yield from _parse_contains(parse_child(), schema, context)
            case "unevaluatedProperties" | "unevaluatedItems":
                yield Constraint("unevaluated", keyword, (parse_child(),))

    def _resolve_reference(self, reference: str, context: _ParseContext) -> Constraint:
        """Return a placeholder for the target, which `parse_root` fills in. This allows cycles."""
        key = context.resolver.base_uri, reference
        if key not in self._reference_targets:
            target = self._reference_targets[key] = Constraint("all")
            uri, _, fragment = reference.partition("#")
            if uri:
                prefix = self._get_root_pointer(uri)
            elif context.schema_pointer:
                prefix = context.schema_pointer.partition("#")[0] + "#"
            else:
                prefix = self._get_root_pointer(self._bundle.uri)
            resolved = context.resolver.lookup(reference)
            self._pending_targets.append((target, resolved, prefix + unquote(fragment)))
        return self._reference_targets[key]

    def _get_root_pointer(self, uri: str) -> str:
        """Return the schema pointer of the root of the resource `uri`."""
        name = get_document_name(uri)
        if embedded_name := _EMBEDDED_SCHEMA_NAME.fullmatch(name):
            return embedded_name[1]
        return "#" if uri == self._bundle.uri else f"{name}#"


def _negate_constraint(constraint: Constraint) -> Constraint:
    return Constraint("not", None, (constraint,))


def _make_pattern_constraint(pattern: str) -> Constraint:
    return Constraint("string", json.dumps({"pattern": pattern}))


def _make_type_constraint(kind: str) -> Constraint:
    return Constraint("type", frozenset({kind}))


def _parse_type(value: str | list[str], draft: int) -> Constraint:
    integer_kinds = ("integer", "integral_float") if draft > 4 else ("integer",)
    kinds_by_name = {"number": NUMBER_KINDS, "integer": integer_kinds}
    names = [value] if isinstance(value, str) else value
    kinds = (kind for name in names for kind in kinds_by_name.get(name, (name,)))
    return Constraint("type", frozenset(kinds))


def _parse_format(keyword: str, schema: Any, draft: int) -> Iterator[Constraint]:
    """Yield a constraint for a format or content keyword, if the validator asserts it."""
    keywords = [keyword] if keyword == "format" else ["contentEncoding", "contentMediaType"]
    format_schema = {name: schema[name] for name in keywords if name in schema}
    text_with_draft = json.dumps({"$schema": DRAFT_URIS[draft], **format_schema})
    if not compile_predicate(text_with_draft)(_FORMAT_PROBE):
        # Before draft 7, the validator does not check the punycode in a host name.
        depends_on_draft = keyword != "format" or (schema[keyword] == "hostname" and draft < 7)
        schema_text = text_with_draft if depends_on_draft else json.dumps(format_schema)
        yield Constraint("string", schema_text)


def _parse_contains(item: Constraint, schema: Any, context: _ParseContext) -> Iterator[Constraint]:
    def make_fewer_than(match_count: int) -> Constraint:
        if match_count == 1:
            return Constraint("items", 0, (_negate_constraint(item),))
        has_fewer = _negate_constraint(Constraint("count", match_count, (item,)))
        return Constraint("if", "contains", (_make_type_constraint("array"), has_fewer))

    min_count = int(schema.get("minContains", 1))
    # With `minContains: 0` the constraint is always satisfied, but still marks items as evaluated.
    is_not_array = _negate_constraint(_make_type_constraint("array"))
    without_match = is_not_array if min_count else Constraint("all")
    yield Constraint("if", "contains", (make_fewer_than(1), without_match))
    if min_count > 1:
        yield Constraint("min_size", ("array", min_count))
        yield Constraint("count", min_count, (item,))
    if (max_count := schema.get("maxContains")) is not None:
        schema_pointer = context.enter_child("maxContains").schema_pointer
        source = KeywordLocation(schema_pointer, "maxContains", max_count)
        yield Constraint("all", "contains", (make_fewer_than(int(max_count) + 1),), source)
