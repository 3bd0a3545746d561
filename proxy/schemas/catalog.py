"""The in-memory catalog of compiled schemas, by type and version."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import msgspec

from proxy.schemas.base import CompiledSchema, SchemaDefinition
from proxy.schemas.channels import ChannelTable

AcceptedVersions = Literal["any", "latest"] | list[str]
VersionNumber = tuple[int, ...]
SchemaKey = str | bytes
"""A type name, or the Confluent prefix that identifies a schema."""

_VERSION_PATTERN = re.compile(r"[vV]?([0-9]{1,18}(?:\.[0-9]{1,18}){0,3})")


def parse_version(text: str) -> VersionNumber | None:
    """Parse a version, or return None. `2`, `v2`, `02` and `2.0` are equal, and `1.10` > `1.9`."""
    match = _VERSION_PATTERN.fullmatch(text.strip())
    if not match:
        return None
    components = [int(component) for component in match[1].split(".")]
    while len(components) > 1 and not components[-1]:
        components.pop()
    return tuple(components)


def select_accepted_versions(versions: Collection[str], accepted: AcceptedVersions) -> list[str]:
    """Return the accepted `versions`, newest first. `""` (unversioned) is always accepted."""
    ordered = sorted(versions, key=lambda version: parse_version(version) or (), reverse=True)
    if isinstance(accepted, str):
        return ordered[:1] if accepted == "latest" else ordered
    numbers = {parse_version(version) for version in accepted}
    return [version for version in ordered if not version or parse_version(version) in numbers]


class CatalogEntry:
    """All known versions of one message type."""

    __slots__ = ("excluded_versions", "invalid_versions", "is_stale", "name", "schemas")

    def __init__(
        self,
        name: str,
        schemas: Iterable[CompiledSchema],
        excluded_versions: Mapping[str, SchemaDefinition | None] | None = None,
        invalid_versions: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.schemas = {parse_version(schema.definition.version): schema for schema in schemas}
        """The accepted versions, newest first. The key is None for an unversioned type."""
        self.excluded_versions = {
            parse_version(version): definition
            for version, definition in (excluded_versions or {}).items()
        }
        """Versions that `registry.versions` excludes, with their definitions if loaded."""
        self.invalid_versions = {parse_version(version) for version in invalid_versions}
        """Accepted versions that fail to compile. A message that might match one is PENDING."""
        self.is_stale = False
        """Whether the schemas come from the disk cache, so the registry may have changed them."""

    @property
    def is_provisional(self) -> bool:
        """Whether a message that violates these schemas must wait instead of being rejected."""
        return self.is_stale or bool(self.invalid_versions)

    def list_definitions(self) -> list[SchemaDefinition]:
        """Return the definitions of all loaded versions: accepted first, then excluded."""
        accepted = [schema.definition for schema in self.schemas.values()]
        return [*accepted, *filter(None, self.excluded_versions.values())]


class ChannelEntry(CatalogEntry):
    """The first type of a channel. Any of the channel's types may declare a value sensitive."""

    __slots__ = ("_entries",)

    def __init__(self, entries: list[CatalogEntry]) -> None:
        super().__init__(entries[0].name, entries[0].schemas.values())
        self._entries = entries

    def list_definitions(self) -> list[SchemaDefinition]:
        """Return the definitions of all the channel's types."""
        return [definition for entry in self._entries for definition in entry.list_definitions()]


class CacheMiss(msgspec.Struct, frozen=True):
    """`key` must be fetched from the registry before the message can be validated."""

    key: SchemaKey


class SchemaCatalog:
    """A catalog that contains every schema. A remote registry's cache overrides the lookups."""

    def __init__(self) -> None:
        self.entries: dict[SchemaKey, CatalogEntry] = {}
        self.channels = ChannelTable()
        self.generation = 0
        """Changes whenever `find_entry` may return a different entry for some key."""

    def find_entry(self, key: SchemaKey) -> CatalogEntry | CacheMiss | None:
        """Return the entry for `key`, CacheMiss if it must be fetched, or None if none exists."""
        return self.entries.get(key)

    def is_current(self, key: SchemaKey) -> bool:
        """Return False if `key` should be refreshed before a message is rejected."""
        return True
