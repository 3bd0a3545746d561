"""The asynchronous entry point for validation: fetches schemas and enforces the time limit."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Self, cast

import msgspec
from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.config.settings import Settings
from proxy.config.validation import ValidationSettings
from proxy.registry.errors import RegistryError
from proxy.registry.metrics import SCHEMA_WAITS
from proxy.registry.source import create_schema_source
from proxy.schemas.base import AVRO_LANGUAGE, SchemaDefinition, ValidationStep
from proxy.schemas.catalog import CacheMiss, SchemaCatalog, SchemaKey
from proxy.schemas.cpu_budget import MAX_STEP_SECONDS, CpuBudget
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE
from proxy.schemas.languages import compile_schema, find_sensitive_pointers
from proxy.schemas.result import (
    PENDING_RESULT,
    DeadLetterReason,
    ValidationResult,
    ValidationStatus,
)
from proxy.validation.validator import (
    DeferredKeyCheck,
    MessageValidator,
    Preparation,
    PreparedPayload,
)
from proxy.validation_service.worker_pool import (
    MAX_LISTED_ERRORS,
    MAX_SMALL_PAYLOAD_BYTES,
    ValidationWorkerPool,
)
lazy from proxy.registry.file_source import FileSchemaSource
lazy from proxy.schemas.json_schema.fastjsonschema_engine import enable_cpu_timer

VERSION_REFRESH_TIMEOUT = 1.0
"""The minimum wait for a refresh that could reverse a rejection, whatever the caller's timeout."""

_MAX_REPEATED_DECODE_BYTES = 32 << 10
"""A larger body skips the synchronous attempt, after which it could be decoded a second time."""
_SEARCH_COST_FACTOR = 10
"""The search for sensitive values visits the same subschemas as listing errors, but in Python."""

_compile_with_cache = lru_cache(512)(compile_schema)
"""Masking a queue needs the same definitions for each message."""

type _Attempt = tuple[ValidationResult, SchemaKey | None]
"""A result from the cached schemas, and the key to refresh if that could change the result."""


class ValidationService:
    """Owns the schema source, the event loop's CPU budget and the worker processes.

    Use it as an asynchronous context manager.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        use_disk_cache: bool = False,
        isolate_redeliveries: bool = False,
    ) -> None:
        """Load schema files without using the network. Raise RegistryError if one is invalid.

        `isolate_redeliveries` validates every redelivered message in a worker process.
        """
        self._isolate_redeliveries = isolate_redeliveries
        self._body_limit = settings.limits.body
        self._engine = settings.registry.engine if settings.registry else DEFAULT_ENGINE
        self._source = create_schema_source(
            settings.registry, use_disk_cache, settings.allows_empty_registry
        )
        self._file_source = (
            cast("FileSchemaSource", self._source)
            if settings.registry and settings.registry.path is not None
            else None
        )
        self._catalog = self._source.catalog
        self._cpu_budget = CpuBudget()
        self._workers = ValidationWorkerPool(self._body_limit)
        self._large_payload_lock = asyncio.Lock()
        """Held while a large or decompressed payload waits for, or is in, a worker."""
        self._decode_lock = asyncio.Lock()
        self._names_versions: dict[str, bool] = {}
        """Whether each route or guard reads a version or a schema id from its messages."""
        self._referenced_types: dict[str, list[tuple[str, str]]] = {}
        """The types that each route or guard names, by the prefix of its error messages."""

    async def __aenter__(self) -> Self:
        self._set_event_loop(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._set_event_loop(None)
        await self._workers.close()
        await self._source.close()

    @property
    def catalog(self) -> SchemaCatalog:
        """The schemas that are loaded."""
        return self._catalog

    @property
    def type_names(self) -> list[str]:
        """The sorted names of the types that are loaded."""
        return sorted({entry.name for entry in self._catalog.entries.values()})

    def create_validator(self, settings: ValidationSettings) -> MessageValidator:
        """Create the validator for a route or guard. Raise RegistryError for unusable settings."""
        prefix = f"{name}: " if (name := getattr(settings, "name", None)) else ""
        if name:
            SCHEMA_WAITS.get_series(name)
        needs_schema_ids = settings.format == "confluent" and not settings.type
        if needs_schema_ids and not self._source.supports_schema_ids:
            raise RegistryError(
                f"{prefix}format confluent needs registry.url to resolve schema ids"
            )
        self._referenced_types[prefix] = _list_referenced_types(settings)
        self._names_versions[prefix] = bool(settings.version) or needs_schema_ids
        try:
            return MessageValidator(
                settings,
                self._catalog,
                self._body_limit,
                self._cpu_budget,
                self._isolate_redeliveries,
            )
        except ValueError:
            cause = "a JSON pointer cannot contain a quote, backslash or control character"
            raise RegistryError(prefix + cause) from None

    async def validate_message(
        self, validator: MessageValidator, message: Message, timeout: float
    ) -> ValidationResult:
        """Validate `message`, fetching its schema and using a worker process if necessary.

        The result is pending if the schema is not available within `timeout` seconds, or if no
        worker process can run. `get_last_error` then returns the cause.
        """
        deadline = time.monotonic() + timeout
        is_confirmed_by_key: dict[SchemaKey, bool] = {}
        result, key = await self._validate_with_cache(validator, message)
        while key is not None and key not in is_confirmed_by_key:
            generation, remaining = self._catalog.generation, deadline - time.monotonic()
            is_pending = result.status is ValidationStatus.PENDING
            if not is_pending or self._source.was_missing(key):
                remaining = max(remaining, VERSION_REFRESH_TIMEOUT)
            is_confirmed_by_key[key] = await self._source.refresh_entry(key, remaining)
            if is_pending or generation != self._catalog.generation:
                result, key = await self._validate_with_cache(validator, message)
        if key is None:
            return result
        if result.status is ValidationStatus.VERSION_NOT_FOUND:
            # During an outage, the version may exist in the registry.
            must_wait = not is_confirmed_by_key[key]
        else:
            entry = self._catalog.entries.get(key)
            must_wait = bool(entry and entry.is_provisional)
        if must_wait or result.status is ValidationStatus.PENDING:
            SCHEMA_WAITS.get_series(validator.source_name).value += 1
            # The type selects the mode, which decides whether the message waits.
            return replace(PENDING_RESULT, declared_type=key if isinstance(key, str) else "")
        return result

    async def validate_with_retries(
        self,
        validator: MessageValidator,
        message: Message,
        timeout: float,
        retry_interval: float,
        on_retry: Callable[[RegistryError], None] | None = None,
    ) -> ValidationResult:
        """Repeat `validate_message` until the result is not pending.

        After each pending result, call `on_retry` and sleep for `retry_interval` seconds.
        """
        while True:
            result = await self.validate_message(validator, message, timeout)
            if result.status is not ValidationStatus.PENDING:
                return result
            if on_retry:
                on_retry(self.get_last_error())
            await asyncio.sleep(retry_interval)

    async def list_errors(
        self, validator: MessageValidator, message: Message, reveal: bool = False
    ) -> list[tuple[str, str]]:
        """Return the (pointer, rule) pairs of a message that `validate_message` rejected.

        `reveal` includes sender-defined keys. If listing the errors exceeds the time or memory
        limit, only the first is returned. The list is empty if no worker process can run.
        """
        async with self._large_payload_lock:
            prepared = await self._finish_key_check(validator.prepare_payload(message))
            if isinstance(prepared, tuple):
                selection, payload = prepared
                if errors := _list_errors_inline(validator, prepared, reveal):
                    return errors
                return await self._workers.list_errors(selection.schemas, payload, reveal)
        if isinstance(prepared, ValidationResult) and prepared.reason:
            return [(prepared.pointer, prepared.rule)]
        return []

    async def find_sensitive_pointers(
        self,
        validator: MessageValidator,
        message: Message,
        definitions: list[SchemaDefinition] | None = None,
    ) -> list[str] | None:
        """Return pointers into the decoded body to the values that any version declares sensitive.

        `definitions` replaces the cached versions of the message's type.
        Return None if the message has no cached schema or cannot be decoded. If the search fails or
        exceeds the time limit, return the root pointer, which masks the whole body.
        """
        async with self._large_payload_lock:
            if (entry := validator.body_accessor.find_catalog_entry(message)) is None:
                return None
            try:
                document = validator.body_accessor.decode_body(message)
                document_json = msgspec.json.encode(document)
            except ValueError, RecursionError:
                return None
            definitions, pointer = (
                definitions or entry.list_definitions(),
                validator.body_accessor.get_payload_pointer(message),
            )
            seconds = _SEARCH_COST_FACTOR * sum(
                _compile_with_cache(definition).estimate_seconds(
                    ValidationStep.LIST_ERRORS, document_json
                )
                for definition in definitions
            )
            if seconds <= MAX_STEP_SECONDS:
                return find_sensitive_pointers(definitions, document, pointer)
            return await self._workers.find_sensitive_pointers(definitions, document_json, pointer)

    def get_last_error(self) -> RegistryError:
        """Return the cause of the most recent pending result."""
        return self._source.last_error or RegistryError(
            "timed out waiting for the schema", unreachable=True
        )

    async def watch_schemas(self) -> None:
        """Keep the schemas current until cancelled."""
        await self._source.watch_schemas()

    def request_reload(self) -> None:
        """Make `watch_schemas` reload immediately."""
        self._source.request_reload()

    async def reload_schemas(self, settings: Settings) -> None:
        """Load changed schema files for reloaded `settings`. Raise RegistryError.

        No other task runs between the update of the schemas and the return of this call.
        """
        if self._file_source:
            await self._file_source.reload_schemas(settings.allows_empty_registry)

    def set_reload_interceptor(self, intercept_reload: Callable[[], bool]) -> None:
        """Make `watch_schemas` postpone changed schema files while the callback returns True."""
        if self._file_source:
            self._file_source.intercept_reload = intercept_reload

    async def check_schemas(self) -> list[str]:
        """Compile every schema and return warnings. Raise RegistryError if one is invalid."""
        warnings = await self._source.check_schemas()
        warnings += [
            f"{prefix}the registry has no schema for its {setting} type {type_name!r}"
            for prefix, references in self._referenced_types.items()
            for setting, type_name in references
            if type_name not in self._catalog.entries
        ]
        return warnings + [
            f"{prefix}{entry.name!r} has several Avro versions, so only single-object messages are"
            " valid; set version or format: confluent, or select one in registry.versions"
            for entry in self._catalog.entries.values()
            if len(entry.schemas) > 1 and entry.list_definitions()[0].language == AVRO_LANGUAGE
            for prefix, names_versions in self._names_versions.items()
            if not names_versions
        ]

    def _set_event_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Enforce the CPU budget on `loop`, or stop enforcing it."""
        self._cpu_budget.call_soon = loop.call_soon if loop else None
        if self._engine != DEFAULT_ENGINE:
            enable_cpu_timer(loop is not None)

    async def _finish_key_check(self, prepared: Preparation | DeferredKeyCheck) -> Preparation:
        """Run a deferred duplicate key check. The caller holds `_large_payload_lock`."""
        if not isinstance(prepared, DeferredKeyCheck):
            return prepared
        result = await self._workers.find_duplicate_key(
            prepared.type_name, b" ".join(prepared.texts)
        )
        return result or prepared.preparation

    async def _validate_with_cache(self, validator: MessageValidator, message: Message) -> _Attempt:
        result = PENDING_RESULT
        if len(message.body) <= _MAX_REPEATED_DECODE_BYTES:
            properties = validator.read_properties(message.properties)
            result = validator.validate_message(message, properties)
        if result.status is not ValidationStatus.PENDING:
            return _with_refresh_key(result)
        # Decoding can take tens of milliseconds, so each event loop iteration decodes one message.
        async with self._decode_lock:
            await asyncio.sleep(0)
            while self._cpu_budget.is_exhausted():  # noqa: ASYNC110
                await asyncio.sleep(0)
        prepared = validator.prepare_payload(message)
        if isinstance(prepared, DeferredKeyCheck):
            if self._large_payload_lock.locked():
                prepared = PENDING_RESULT  # Do not retain the decompressed text while waiting.
            async with self._large_payload_lock:
                if prepared is PENDING_RESULT:
                    prepared = validator.prepare_payload(message)
                prepared = await self._finish_key_check(prepared)
        if isinstance(prepared, tuple):
            if not validator.requires_worker(message):
                result = validator.validate_within_budget(*prepared)
            if result.status is ValidationStatus.PENDING:
                is_small = len(prepared[1]) <= min(MAX_SMALL_PAYLOAD_BYTES, len(message.body))
                # A message that waits for the lock must not retain its decompressed payload.
                retained = prepared if is_small or not self._large_payload_lock.locked() else None
                del prepared
                async with contextlib.nullcontext() if is_small else self._large_payload_lock:
                    prepared = retained or await self._finish_key_check(
                        validator.prepare_payload(message)
                    )
                    if isinstance(prepared, tuple):
                        selection, payload = prepared
                        result = await self._workers.validate_payload(selection.schemas, payload)
        if isinstance(prepared, CacheMiss):
            return PENDING_RESULT, prepared.key
        if isinstance(prepared, ValidationResult):
            return _with_refresh_key(prepared)
        selection, _ = prepared
        is_violation = result.reason is DeadLetterReason.SCHEMA_VIOLATION
        if is_violation and not validator.is_selection_current(selection):
            return result, selection.key
        return result, None


def _list_referenced_types(settings: ValidationSettings) -> list[tuple[str, str]]:
    """Return the (setting, type) pairs whose type needs a schema."""
    references = [("type_map", name) for name in dict.fromkeys(settings.type_map.values())]
    references += [("type_modes", name) for name in settings.type_modes]
    if settings.type and settings.type.startswith("fixed:"):
        references.append(("fixed", settings.type.removeprefix("fixed:")))
    return [(key, name) for key, name in references if settings.type_modes.get(name) != "skip"]


def _with_refresh_key(result: ValidationResult) -> _Attempt:
    return result, result.type if result.status is ValidationStatus.VERSION_NOT_FOUND else None


def _list_errors_inline(
    validator: MessageValidator, prepared: PreparedPayload, reveal: bool
) -> list[tuple[str, str]]:
    """Return the errors of a schema violation, or an empty list if a worker must list them."""
    selection, payload = prepared
    if (
        selection.newest.estimate_seconds(ValidationStep.LIST_ERRORS, payload) > MAX_STEP_SECONDS
        or validator.validate_within_budget(*prepared).reason
        is not DeadLetterReason.SCHEMA_VIOLATION
    ):
        return []
    return selection.newest.list_errors(payload, MAX_LISTED_ERRORS, reveal)
