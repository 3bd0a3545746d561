"""Compares two versions of the settings, to decide how a running gate applies a change."""

from dataclasses import dataclass

import msgspec

from proxy.config.model import SettingsModel, get_fields
from proxy.config.settings import Settings, SourceSettings
from proxy.config.validation import ValidationSettings

# The chart's rollout checksum omits the same settings.
_RELOADABLE_SETTINGS = frozenset({"routes", "retries", "edge.guards"})


@dataclass(frozen=True)
class SourceChanges:
    """The names of the routes, retries and guards that differ between two settings."""

    added: list[str]
    changed: list[str]
    removed: list[str]


def compare_sources(old: Settings, new: Settings) -> SourceChanges:
    """Match the routes, retries and guards of `old` and `new` by name."""
    old_sources = {source.name: source for source in old.sources}
    new_sources = {source.name: source for source in new.sources}
    return SourceChanges(
        added=[name for name in new_sources if name not in old_sources],
        changed=[
            name
            for name, source in new_sources.items()
            if name in old_sources and is_source_changed(old_sources[name], source)
        ],
        removed=[name for name in old_sources if name not in new_sources],
    )


def is_source_changed(old: SourceSettings, new: SourceSettings) -> bool:
    """Return whether any setting differs. JSON preserves the order of `type_map`, unlike `==`."""
    return msgspec.json.encode(old) != msgspec.json.encode(new)


def requires_new_consumer(old: SourceSettings, new: SourceSettings) -> bool:
    """Return whether a route or retry differs in more than its validation settings."""
    excluded = set(get_fields(ValidationSettings))
    if getattr(new, "ordering_key", None):
        excluded.remove("format")  # It determines how a body is unpacked to read the key.
    return type(old) is not type(new) or not excluded.issuperset(_list_changed_keys(old, new))


def list_restart_settings(old: Settings, new: Settings) -> list[str]:
    """Return the paths, such as `broker.url`, of the changed settings that need a restart."""
    paths = []
    for section in _list_changed_keys(old, new):
        old_value, new_value = getattr(old, section), getattr(new, section)
        if isinstance(old_value, SettingsModel) and isinstance(new_value, SettingsModel):
            paths += [f"{section}.{key}" for key in _list_changed_keys(old_value, new_value)]
        else:
            paths.append(section)
    return [path for path in paths if path not in _RELOADABLE_SETTINGS]


def _list_changed_keys(old: SettingsModel, new: SettingsModel) -> list[str]:
    return [key for key in get_fields(type(old)) if getattr(old, key) != getattr(new, key)]
