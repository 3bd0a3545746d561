"""The interface of a schema source, and the factory that selects an implementation."""

import asyncio
from typing import Protocol

from proxy.config.registry import RegistrySettings
from proxy.registry import metrics
from proxy.registry.errors import RegistryError
from proxy.schemas.catalog import SchemaCatalog, SchemaKey
lazy from proxy.registry.confluent.source import ConfluentSchemaSource
lazy from proxy.registry.file_source import FileSchemaSource


class SchemaSource(Protocol):
    """Fills a catalog with schemas and keeps it current."""

    @property
    def catalog(self) -> SchemaCatalog:
        """The loaded schemas. The same object is updated in place."""

    @property
    def supports_schema_ids(self) -> bool:
        """Whether the catalog resolves the schema id prefix of a Confluent serializer."""

    @property
    def last_error(self) -> RegistryError | None:
        """The most recent error that left a lookup unresolved."""

    def was_missing(self, key: SchemaKey) -> bool:
        """Return whether `key` is a cache miss only because a "not found" response expired."""

    async def refresh_entry(self, key: SchemaKey, timeout: float) -> bool:
        """Update the entry for `key`, waiting at most `timeout` seconds for the network.

        Return whether the catalog now reflects the source's recent state for `key`.
        """

    async def watch_schemas(self) -> None:
        """Keep the catalog current until cancelled."""

    def request_reload(self) -> None:
        """Make `watch_schemas` reload immediately."""

    async def check_schemas(self) -> list[str]:
        """Compile every schema and return warnings. Raise RegistryError if one is invalid."""

    async def close(self) -> None:
        """Cancel background requests and release connections."""


class EmptySchemaSource:
    """The source for settings without a `registry` section."""

    supports_schema_ids = False
    last_error = None

    def __init__(self) -> None:
        self.catalog = SchemaCatalog()
        metrics.record_success()

    def was_missing(self, key: SchemaKey) -> bool:
        """Return False: there is no negative cache."""
        return False

    async def refresh_entry(self, key: SchemaKey, timeout: float) -> bool:
        """Return True: the empty catalog is always current."""
        return True

    async def watch_schemas(self) -> None:
        """Wait until cancelled."""
        await asyncio.Future()

    def request_reload(self) -> None:
        """Do nothing: there are no schemas to reload."""

    async def check_schemas(self) -> list[str]:
        """Return no warnings."""
        return []

    async def close(self) -> None:
        """Do nothing: there are no resources to release."""


def create_schema_source(
    settings: RegistrySettings | None, use_disk_cache: bool = False, allow_empty: bool = False
) -> SchemaSource:
    """Create the source that `settings` select, without using the network.

    Schema files are loaded immediately. Raise RegistryError if they are invalid, or if there are
    none and `allow_empty` is False.
    """
    if settings is None:
        return EmptySchemaSource()
    if settings.path is not None:
        return FileSchemaSource(settings, allow_empty)
    return ConfluentSchemaSource(settings, use_disk_cache)
