"""The fastjsonschema engine, with the references, formats and limits of the default engine."""

import inspect
import signal
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import fastjsonschema
import jsonschema_rs as rs
import msgspec

from proxy.common.json_extractor import BOM
from proxy.schemas.base import SchemaError
from proxy.schemas.cpu_budget import CPU_BUDGET_SECONDS, CpuBudgetExceededError
from proxy.schemas.json_schema import compiler
from proxy.schemas.json_schema.keywords import (
    DATA_KEYWORDS,
    DRAFT_NAMES,
    DRAFT_URIS,
    KEYWORDS_BY_DRAFT,
    SCHEMA_MAP_KEYWORDS,
    parse_draft,
)
from proxy.schemas.json_schema.references import SchemaBundle, get_document_name

_timer_enabled = False
"""True while an event loop runs. The timer interrupts the generated Python code."""

_OMITTED_KEYWORDS = frozenset({"$id", "id", "$schema", "definitions", "default", "examples"})
_check_json_syntax = rs.JsonTextValidator(True).is_valid
_decode_json = msgspec.json.Decoder(float_hook=float).decode


def _handle_timer_signal(_signal_number: int, _frame: FrameType | None) -> None:
    raise CpuBudgetExceededError


def enable_cpu_timer(enabled: bool) -> None:
    """Enable or disable the CPU timer that interrupts validation. Main thread only."""
    global _timer_enabled
    _timer_enabled = enabled and threading.current_thread() is threading.main_thread()
    if _timer_enabled:
        signal.signal(signal.SIGVTALRM, _handle_timer_signal)


@cache
def _create_format_validator(draft: int, name: str) -> Callable[[str], bool]:
    """Use jsonschema-rs, because the format patterns of fastjsonschema accept 2024-02-30."""
    schema = {"$schema": DRAFT_URIS[draft], "format": name}
    formats = compiler.get_extra_formats(draft)
    return rs.validator_for(schema, validate_formats=True, formats=formats).is_valid


class _SchemaFlattener:
    """Merges a bundle into one schema with local references, so that no URL is ever opened."""

    def __init__(self, bundle: SchemaBundle) -> None:
        self._draft = bundle.draft
        self._definition_names: dict[tuple[str, str], str] = {}
        self.formats: dict[str, Callable[[str], bool]] = {}
        self.matchers: dict[str, SimpleNamespace] = {}
        """The replacements for the `re.Pattern`s that fastjsonschema compiles, by placeholder."""
        self._pending_definitions: list[tuple[str, rs.Resolved]] = []
        root = self._copy_schema(bundle.root, compiler.create_resolver(bundle))
        definitions = {}
        while self._pending_definitions:
            name, target = self._pending_definitions.pop()
            definitions[name] = self._copy_schema(target.contents, target.resolver)
        self.schema = {
            "$schema": DRAFT_URIS[self._draft],
            "definitions": definitions,
            "allOf": [root],
        }

    def _replace_pattern(self, pattern: str) -> str:
        """Return a placeholder that matches everything, because `re` is not ECMA-262."""
        placeholder = f"(?#{len(self.matchers)})"
        self.matchers[placeholder] = SimpleNamespace(search=compiler.compile_pattern(pattern))
        return placeholder

    def _copy_schema(self, node: Any, resolver: rs.Resolver) -> Any:
        if isinstance(node, list):
            return [self._copy_schema(child, resolver) for child in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            key = (resolver.base_uri, node["$ref"])
            if key not in self._definition_names:
                self._definition_names[key] = f"n{len(self._definition_names)}"
                self._pending_definitions.append(
                    (self._definition_names[key], resolver.lookup(node["$ref"]))
                )
            return {"$ref": f"#/definitions/{self._definition_names[key]}"}
        # Linking gives each embedded resource a URI with a query string.
        if "?" in (schema_id := str(node.get("id" if self._draft == 4 else "$id"))):
            resolver = resolver.lookup(schema_id).resolver
        copy = {}
        for keyword in KEYWORDS_BY_DRAFT[self._draft].intersection(node) - _OMITTED_KEYWORDS:
            value = node[keyword]
            if keyword in SCHEMA_MAP_KEYWORDS:
                convert_key = self._replace_pattern if keyword == "patternProperties" else str
                value = {
                    convert_key(name): self._copy_schema(child, resolver)
                    for name, child in value.items()
                }
            elif keyword == "pattern":
                value = self._replace_pattern(value)
            elif keyword == "format":
                self.formats[value] = _create_format_validator(self._draft, value)
            elif keyword not in DATA_KEYWORDS:
                value = self._copy_schema(value, resolver)
            copy[keyword] = value
        return dict(sorted(copy.items()))


def compile_with_fastjsonschema(
    bundle: SchemaBundle, fallback: Callable[[bytes], bool]
) -> Callable[[bytes], bool]:
    """Compile `bundle` to an `is_valid` function. Raises SchemaError.

    The function raises ValueError for invalid JSON and CpuBudgetExceededError when the timer
    expires. It calls `fallback` for a payload that fastjsonschema cannot process.
    """
    for uri, schema in bundle.resources.items():
        draft = parse_draft(schema["$schema"]) if isinstance(schema, dict) else bundle.draft
        if draft is None or draft > 7 or draft != bundle.draft:
            dialect = DRAFT_NAMES.get(draft or 0, "a custom dialect")
            raise SchemaError(
                f"{get_document_name(uri)}: is {dialect}, but fastjsonschema supports only drafts"
                " 4, 6 and 7, with the same draft for a schema and its references;"
                " use the default registry.engine"
            )
    try:
        flattened = _SchemaFlattener(bundle)
        validate = fastjsonschema.compile(
            flattened.schema, formats=flattened.formats, use_default=False
        )
        inspect.unwrap(validate).__globals__["REGEX_PATTERNS"].update(flattened.matchers)
    except Exception as error:  # The library generates code, so any exception is possible.
        raise SchemaError(f"{bundle.name}: fastjsonschema cannot compile it: {error}") from None

    def is_valid(payload: bytes) -> bool:
        _check_json_syntax(payload)
        try:
            try:
                if _timer_enabled:
                    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_BUDGET_SECONDS)
                validate(_decode_json(payload.removeprefix(BOM)))
            finally:
                if _timer_enabled:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except fastjsonschema.JsonSchemaValueException:
            return False
        except CpuBudgetExceededError:
            raise
        except Exception:  # For example, float overflow or infinite recursion.
            return fallback(payload)
        return True

    return is_valid
