"""Maps the type and version of a message to schemas in the catalog."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import SelectedProperties
from proxy.schemas.base import BINARY_LANGUAGES, CompiledSchema, PayloadForm
from proxy.schemas.catalog import CacheMiss, CatalogEntry, SchemaCatalog, SchemaKey, parse_version
from proxy.schemas.collection import CollectionSchema, Container
from proxy.schemas.confluent_prefix import format_schema_id
from proxy.schemas.languages import compile_schema
from proxy.schemas.message_schema import MessageSchema
from proxy.schemas.payload_form import apply_payload_form
from proxy.schemas.result import (
    CONTROL_RESULT,
    UNVALIDATED_RESULT,
    DeadLetterReason,
    ValidationResult,
    ValidationStatus,
)
from proxy.validation.body_codec import BodyCodec
from proxy.validation.duplicate_keys import DuplicateKeyDetector
from proxy.validation.envelope import EnvelopeParser
from proxy.validation.locators import convert_to_text

_MAX_DECLARED_TYPE_LENGTH = 200
_MAX_CACHE_ENTRIES = 8192
_MAX_CACHE_KEY_BYTES = 512

# Callers use the identity of a valid result as a cache key.
_get_collection_schema: Callable[..., CollectionSchema] = lru_cache(1024)(CollectionSchema)
_get_message_schema: Callable[..., MessageSchema] = lru_cache(1024)(MessageSchema)


class SchemaSelection:
    """The schemas that a message's type and version select, newest first."""

    __slots__ = (
        "_with_headers",
        "has_header_schemas",
        "is_binary",
        "is_exact",
        "key",
        "max_explained_bytes",
        "max_inline_bytes",
        "max_short_number_bytes",
        "newest",
        "schemas",
    )

    _with_headers: SchemaSelection | None

    def __init__(self, key: SchemaKey, schemas: Sequence[CompiledSchema], is_exact: bool) -> None:
        self.key = key
        self.is_exact = is_exact
        """Whether the message identifies one version, so that no other version can accept it."""
        self._set_schemas(schemas)

    def apply_form(self, form: PayloadForm) -> SchemaSelection:
        """Return the selection for Protobuf or Avro payloads in `form`."""
        if BINARY_LANGUAGES.isdisjoint(schema.definition.language for schema in self.schemas):
            return self
        selection = copy.copy(self)
        selection._set_schemas(apply_payload_form(self.schemas, form))
        return selection

    def include_headers(self) -> SchemaSelection:
        """Return the selection whose input is the result of `join_message`."""
        if self._with_headers is None:
            schemas = [_get_message_schema(schema, compile_schema) for schema in self.schemas]
            self._with_headers = SchemaSelection(self.key, schemas, self.is_exact)
        return self._with_headers

    def _set_schemas(self, schemas: Sequence[CompiledSchema]) -> None:
        self.schemas, self.newest = schemas, schemas[0]
        self.has_header_schemas = any(schema.definition.headers for schema in schemas)
        self._with_headers = None
        self.is_binary = self.newest.definition.is_binary
        """Whether the payload is not JSON, so that its charset and keys are not checked."""
        limits = self.newest.inline_limits
        self.max_inline_bytes = limits.any_payload
        self.max_short_number_bytes = limits.short_numbers
        self.max_explained_bytes = limits.explanation if len(schemas) == 1 else -1


type SelectionOutcome = SchemaSelection | ValidationResult | CacheMiss
"""The schemas, the final result if there are none, or the key to fetch from the registry."""


class DecodingPlan:
    """Everything that the properties determine, computed once for all messages that share them."""

    __slots__ = (
        "codec",
        "control_bodies",
        "generation",
        "key_detector",
        "max_direct_bytes",
        "parser",
        "selection",
    )

    def __init__(self, generation: int, parser: EnvelopeParser, codec: BodyCodec) -> None:
        self.generation = generation
        """The plan is stale when this differs from the catalog's generation."""
        self.parser, self.codec = parser, codec
        self.control_bodies: tuple[bytes, ...] = ()
        """The bodies that are accepted without validation."""
        self.selection: SchemaSelection | None = None
        """Set if the properties alone select the schemas."""
        self.key_detector: DuplicateKeyDetector | None = None
        """Set with `selection`, unless duplicate keys are allowed."""
        self.max_direct_bytes = -1
        """A body up to this size is validated without decoding."""


class SchemaSelector:
    """Looks up schemas in a catalog, and caches the selections that depend on more than a plan."""

    def __init__(self, catalog: SchemaCatalog, forward_unknown_types: bool) -> None:
        self._catalog = catalog
        self._forward_unknown_types = forward_unknown_types
        # A dict that is cleared when full: an LRU cache would add Python calls to every lookup.
        self._cache: dict[tuple[DecodingPlan, bytes], SchemaSelection] = {}

    def select_with_cache(
        self,
        plan: DecodingPlan,
        message: Message,
        properties: SelectedProperties,
        fields: Sequence[Raw],
        prefix: bytes,
    ) -> SelectionOutcome:
        """Return the outcome of `select_schemas`, reusing a selection made with the same plan."""
        cache_key = (plan, plan.parser.build_cache_key(message, fields, prefix))
        if cached := self._cache.get(cache_key):
            return cached
        outcome = self.select_schemas(plan.parser, message, properties, fields, prefix)
        if not isinstance(outcome, SchemaSelection):
            return outcome
        outcome = outcome.apply_form(plan.parser.get_payload_form(properties))
        if len(cache_key[1]) <= _MAX_CACHE_KEY_BYTES:
            if len(self._cache) >= _MAX_CACHE_ENTRIES:
                self._cache.clear()
            self._cache[cache_key] = outcome
        return outcome

    def select_schemas(
        self,
        parser: EnvelopeParser,
        message: Message,
        properties: SelectedProperties,
        fields: Sequence[Raw],
        prefix: bytes,
    ) -> SelectionOutcome:
        """Select the schemas of the first declared type that is in the catalog."""
        keys = parser.get_schema_keys(message, properties, fields, prefix)
        if not keys:
            return ValidationResult(
                ValidationStatus.INVALID,
                reason=DeadLetterReason.MISSING_TYPE,
                rule=f"no type at {' or '.join(parser.preset.type_locators)}",
            )
        version = parser.get_version(message, properties, fields)
        if channel_types := self.find_channel_types(parser, message, keys):
            outcome = self._select_by_keys(channel_types, version, uses_all_keys=True)
        else:
            outcome = self._select_by_keys(keys, version, parser.preset.accepts_any_type)
        if outcome is None and (element_type := parser.get_element_type(properties)):
            keys = [element_type.name]
            outcome = self._select_by_keys(keys, version)
            outcome = _wrap_selection(outcome, element_type.container, parser, properties)
        if parser.is_batch(properties):
            outcome = _wrap_selection(outcome, "array", parser, properties)
        if outcome is not None:
            return outcome
        type_name = keys[0] if isinstance(keys[0], str) else format_schema_id(prefix)
        built_in_prefixes = parser.preset.built_in_type_prefixes
        if all(isinstance(key, str) and key.startswith(built_in_prefixes) for key in keys):
            return CONTROL_RESULT
        if self._forward_unknown_types:
            return UNVALIDATED_RESULT
        return ValidationResult(
            ValidationStatus.INVALID,
            reason=DeadLetterReason.UNKNOWN_TYPE,
            rule="the registry has no schema for this type",
            declared_type=type_name[:_MAX_DECLARED_TYPE_LENGTH],
        )

    def find_channel_types(
        self, parser: EnvelopeParser, message: Message, keys: Sequence[SchemaKey]
    ) -> Sequence[str]:
        """Return the types of the AsyncAPI channel that `type: routing_key` selects, if any."""
        if parser.preset.type_locators != ("routing_key",) or not keys:
            return ()
        key = str(keys[0])
        is_type_name = key in self._catalog.entries
        if is_type_name and key != convert_to_text(message.routing_key):
            return ()  # `type_map` has chosen the type.
        return self._catalog.channels.find_types(key, is_type_name)

    def _select_by_keys(
        self, keys: Sequence[SchemaKey], version: Any, uses_all_keys: bool = False
    ) -> SelectionOutcome | None:
        """Select by the first key in the catalog, or by all. Return None if it has none."""
        selections: list[SchemaSelection] = []
        for key in keys:
            if (entry := self._catalog.find_entry(key)) is None:
                continue
            outcome = (
                _select_version(key, entry, version) if isinstance(entry, CatalogEntry) else entry
            )
            if not (uses_all_keys and isinstance(outcome, SchemaSelection)):
                return outcome
            selections.append(outcome)
        schemas = [schema for selection in selections for schema in selection.schemas]
        return SchemaSelection(selections[0].key, schemas, is_exact=False) if schemas else None


def _wrap_selection(
    outcome: SelectionOutcome | None,
    container: Container,
    parser: EnvelopeParser,
    properties: SelectedProperties,
) -> SelectionOutcome | None:
    """Make a selection apply to each element of `container`."""
    if not isinstance(outcome, SchemaSelection):
        return outcome
    form = replace(parser.get_payload_form(properties), is_json=True)
    schema = _get_collection_schema(container, tuple(outcome.apply_form(form).schemas))
    return SchemaSelection(outcome.key, [schema], outcome.is_exact)


def _select_version(key: SchemaKey, entry: CatalogEntry, declared_version: Any) -> SelectionOutcome:
    if declared_version in (None, "", b"") or None in entry.schemas:
        is_schema_id = isinstance(key, bytes)
        if entry.schemas:
            is_exact = is_schema_id and not entry.is_stale
            return SchemaSelection(key, list(entry.schemas.values()), is_exact)
        if entry.invalid_versions:
            return CacheMiss(key)
        is_excluded = is_schema_id
    else:
        version = parse_version(convert_to_text(declared_version) or "")
        if version in entry.schemas:
            return SchemaSelection(key, [entry.schemas[version]], is_exact=not entry.is_stale)
        if version in entry.invalid_versions:
            return CacheMiss(key)
        if version is None:
            rule = "the message's version is not a version number"
            return _create_version_error(ValidationStatus.INVALID, entry, rule)
        is_excluded = version in entry.excluded_versions
    if is_excluded:
        rule = "registry.versions does not accept its version"
        return _create_version_error(ValidationStatus.INVALID, entry, rule)
    rule = "the registry has no schema for its version"
    return _create_version_error(ValidationStatus.VERSION_NOT_FOUND, entry, rule)


def _create_version_error(
    status: ValidationStatus, entry: CatalogEntry, rule: str
) -> ValidationResult:
    return ValidationResult(status, entry.name, reason=DeadLetterReason.UNKNOWN_TYPE, rule=rule)
