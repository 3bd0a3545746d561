"""A schema source that loads files and reloads them when they change.

Changes are detected by polling. Unlike file system events, polling detects a replaced symlink
anywhere in the path (which is how ConfigMaps and git-sync update), and works on network volumes.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from proxy.common.time_slicing import collect_cooperatively
from proxy.common.waiting import wait_for_event
from proxy.config.registry import RegistrySettings
from proxy.registry import metrics
from proxy.registry.errors import RegistryError
from proxy.registry.file_registry import FileRegistry
from proxy.registry.file_snapshot import FileSnapshot
from proxy.registry.warning_log import log_schema_warnings
from proxy.schemas.base import CompiledSchema
from proxy.schemas.catalog import CatalogEntry, SchemaCatalog, SchemaKey, select_accepted_versions
from proxy.schemas.channels import ChannelTable
from proxy.schemas.json_schema.references import KeywordPolicy
lazy from proxy.telemetry.logs import log

POLL_INTERVAL = 0.5
_MAX_POLL_CPU_FRACTION = 0.01
"""A large directory is polled less often, so that polling uses at most this fraction of a core."""
_SCAN_SECONDS_PER_FILE = 5e-6
_DEBOUNCE_DELAY = 0.1


class _Load(NamedTuple):
    """The result of reading the files once. `entries` is empty if there are `problems`."""

    snapshot: FileSnapshot
    entries: list[CatalogEntry | None]
    warnings: list[str]
    problems: list[str]


class FileSchemaSource:
    """Serves the last set of schema files that loaded without errors."""

    supports_schema_ids = False
    last_error = None

    def __init__(self, settings: RegistrySettings, allow_empty: bool = False) -> None:
        """Load the schemas at `settings.paths`. Raise RegistryError if one is invalid."""
        self.catalog = SchemaCatalog()
        self._settings = settings
        self._allow_empty = allow_empty
        self.intercept_reload: Callable[[], bool] = lambda: False
        """Returns True to postpone changed files until a `reload_schemas` call or the next poll."""
        self._snapshot = FileSnapshot()
        """The state of the files at the last load, whether or not it succeeded."""
        self._problems: list[str] = []
        self._reload_requested = asyncio.Event()
        self._check_lock = asyncio.Lock()
        self._last_check_time = 0.0
        self._poll_interval = POLL_INTERVAL
        self._warnings: list[str] = []
        self._replace_entries(list(self._load_entries(self._snapshot, self._warnings, allow_empty)))

    def was_missing(self, key: SchemaKey) -> bool:
        """Return False: there is no negative cache."""
        return False

    def request_reload(self) -> None:
        """Make `watch_schemas` reload immediately, even if no file has changed."""
        self._reload_requested.set()

    async def watch_schemas(self) -> None:
        """Poll for changed files until cancelled."""
        log_schema_warnings(self._warnings)
        while True:
            await wait_for_event(self._reload_requested, self._poll_interval)
            force_reload = self._reload_requested.is_set()
            self._reload_requested.clear()
            async with self._check_lock:
                await self._check_for_changes(force_reload)

    async def refresh_entry(self, key: SchemaKey, timeout: float) -> bool:
        """Check all files for changes, unless that happened within half a poll interval."""
        async with self._check_lock:
            if time.monotonic() - self._last_check_time > self._poll_interval / 2:
                await self._check_for_changes(force_reload=False)
        return True

    async def reload_schemas(self, allow_empty: bool) -> None:
        """Load the current files, and return within the event loop iteration that applies them.

        Raise RegistryError, and keep the loaded schemas, if the files are invalid.
        """
        async with self._check_lock:
            is_empty_error = not (self.catalog.entries or allow_empty)
            if is_empty_error or self._problems or await self._has_changed(self._snapshot):
                while not (load := await self._load_files(allow_empty)):
                    pass
                if load.problems:
                    raise RegistryError(*load.problems)
                self._apply_load(load)
            self._allow_empty = allow_empty

    async def check_schemas(self) -> list[str]:
        """Return lint warnings, unused files and unknown types in `registry.versions`."""
        return self._warnings

    async def close(self) -> None:
        """Do nothing: no file stays open."""

    def _load_entries(
        self, snapshot: FileSnapshot, warnings: list[str], allow_empty: bool
    ) -> Iterator[CatalogEntry | None]:
        """Yield an entry or None after each unit of work, and append to `warnings`.

        Raise RegistryError after the last entry if a schema is invalid.
        """
        policy = KeywordPolicy(self._settings.ignore_keywords, self._settings.ignore_formats)
        registry = FileRegistry(self._settings.paths, snapshot, policy)
        current_schemas = (
            schema for entry in self.catalog.entries.values() for schema in entry.schemas.values()
        )
        schemas_by_type: dict[str, dict[str, CompiledSchema]] = {}
        for schema in registry.iter_schemas(self._settings.engine, reusable=current_schemas):
            if schema:
                definition = schema.definition
                schemas = schemas_by_type.setdefault(definition.type, {})
                schemas[definition.version] = schema
            yield None
        for type_name, schemas in schemas_by_type.items():
            accepted = select_accepted_versions(
                schemas, self._settings.get_accepted_versions(type_name)
            )
            if not accepted and len(schemas) == len(registry.definitions[type_name]):
                index = registry.get_index(next(iter(schemas.values())).definition)
                cause = f"registry.versions accepts none of the versions of {type_name!r}"
                index.problems.append(f"{index.path}: {cause}: {', '.join(schemas)}")
            excluded = {
                version: schema.definition
                for version, schema in schemas.items()
                if version not in accepted
            }
            yield CatalogEntry(type_name, [schemas[version] for version in accepted], excluded)
        if registry.problems:
            raise RegistryError(*registry.problems)
        if not (registry.definitions or allow_empty):
            raise registry.create_empty_error()
        for file_warnings in registry.iter_warnings(self._settings.ignore_keywords):
            warnings += file_warnings
            yield None
        for type_name in sorted(self._settings.versions.keys() - registry.definitions.keys()):
            warnings.append(f"registry.versions: there is no type {type_name!r}")

    def _replace_entries(self, entries: list[CatalogEntry | None]) -> str:
        """Replace the catalog's content and return its digest."""
        self.catalog.entries = {entry.name: entry for entry in entries if entry}
        self.catalog.channels = ChannelTable(
            schema.definition
            for entry in self.catalog.entries.values()
            for schema in entry.schemas.values()
        )
        self.catalog.generation += 1
        metrics.record_success()
        return metrics.record_loaded_schemas(self.catalog.entries.values())

    async def _has_changed(self, snapshot: FileSnapshot) -> bool:
        differences = await collect_cooperatively(snapshot.iter_differences())
        min_interval = len(differences) * _SCAN_SECONDS_PER_FILE / _MAX_POLL_CPU_FRACTION
        self._poll_interval = min(max(POLL_INTERVAL, min_interval), self._settings.refresh)
        return any(differences)

    async def _check_for_changes(self, force_reload: bool) -> None:
        if force_reload or await self._has_changed(self._snapshot):
            load = await self._load_files(self._allow_empty)
            if load is None:
                self._reload_requested.set()
            elif not self.intercept_reload():
                self._apply_load(load)
        elif not self._problems:
            metrics.record_success()
        self._last_check_time = time.monotonic()

    async def _load_files(self, allow_empty: bool) -> _Load | None:
        """Load the files. Return None if they changed meanwhile (a partial update)."""
        entries: list[CatalogEntry | None] = []
        snapshot, warnings, problems = FileSnapshot(), list[str](), list[str]()
        try:
            entries = await collect_cooperatively(
                self._load_entries(snapshot, warnings, allow_empty)
            )
        except RegistryError as error:
            problems = error.problems
        await asyncio.sleep(_DEBOUNCE_DELAY)
        if await self._has_changed(snapshot):
            return None
        return _Load(snapshot, entries, warnings, problems)

    def _apply_load(self, load: _Load) -> None:
        snapshot, entries, warnings, problems = load
        self._snapshot, self._problems = snapshot, problems
        if problems:
            metrics.record_failure()
            log.error("schemas not reloaded; keeping the last good set", problems=problems[:20])
            return
        digest = self._replace_entries(entries)
        log.info("schemas reloaded", types=len(self.catalog.entries), digest=digest)
        previous_warnings, self._warnings = set(self._warnings), warnings
        log_schema_warnings([text for text in warnings if text not in previous_warnings])
