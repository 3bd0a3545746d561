"""Reloads the settings when their file changes and on SIGHUP.

A reload is atomic: every step that can fail comes first, and then the new schemas and settings
take effect within one event loop iteration.
"""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from proxy.common.waiting import wait_for_event
from proxy.config.changes import compare_sources, list_restart_settings
from proxy.config.loader import SettingsError, SettingsIssue, load_settings
from proxy.config.settings import Settings
from proxy.registry.errors import RegistryError
from proxy.server import metrics
from proxy.server.settings_file import SettingsFile
from proxy.telemetry.logs import log
from proxy.validation_service.service import ValidationService

POLL_INTERVAL = 0.5
DEBOUNCE_DELAY = 0.1
"""The file must stay unchanged for this long, because a partly written file can be valid."""
_MAX_LOGGED_PROBLEMS = 20


class SettingsReloader:
    """Passes each valid version of the settings file to `apply_settings`."""

    def __init__(
        self,
        file: SettingsFile,
        settings: Settings,
        validation_service: ValidationService,
        apply_settings: Callable[[Settings], None],
    ) -> None:
        self._file, self._settings = file, settings
        self._validation_service = validation_service
        self._apply_settings = apply_settings
        self._wakeup_event = asyncio.Event()
        self._is_forced = self._is_reloading = False
        self._waits_for_schemas = False
        """Whether the file is valid, and only the schemas keep it from taking effect."""
        self._healthy_gauge = metrics.SETTINGS_HEALTHY.get_series()
        self._healthy_gauge.value = 1
        metrics.record_modes(settings)
        validation_service.set_reload_interceptor(self._intercept_schema_reload)

    def request_reload(self) -> None:
        """Reload the settings and schemas immediately, even if no file has changed."""
        self._is_forced = True
        self._wakeup_event.set()

    async def watch_settings(self) -> None:
        """Poll the settings file until cancelled."""
        while True:
            if await wait_for_event(self._wakeup_event, POLL_INTERVAL) or self._file.has_changed():
                self._wakeup_event.clear()
                is_forced, self._is_forced = self._is_forced, False
                self._is_reloading = True
                if self._file.is_reloadable:
                    await self._reload_settings()
                self._is_reloading = False
                if is_forced:
                    self._validation_service.request_reload()

    def _intercept_schema_reload(self) -> bool:
        """Return True if changed schemas must wait, to take effect with changed settings."""
        if self._is_reloading:
            return True
        if must_wait := self._waits_for_schemas or self._file.has_changed():
            self._wakeup_event.set()
        return must_wait

    async def _reload_settings(self) -> None:
        """Apply the file together with the current schemas, or log why not."""
        self._waits_for_schemas = False
        try:
            settings = await self._read_settings()
            changes = asdict(compare_sources(self._settings, settings))
            if has_changes := any(changes.values()):
                for source in (*settings.routes, *settings.guards):
                    self._validation_service.create_validator(source)
                self._waits_for_schemas = True
                await self._validation_service.reload_schemas(settings)
                self._waits_for_schemas = False
        except SettingsError as error:
            self._report_failure([str(issue) for issue in error.issues])
            return
        except RegistryError as error:
            self._report_failure(error.problems)
            return
        if has_changes:
            self._apply_settings(settings)
            self._settings = settings
            metrics.record_modes(settings)
            # Replaced consumers are in reference cycles, and traffic rarely triggers a collection.
            gc.collect()
        if has_changes or not self._healthy_gauge.value:
            log.info("settings reloaded", **changes)
        self._healthy_gauge.value = 1

    async def _read_settings(self) -> Settings:
        """Read the file once it is stable. Raise SettingsError if it cannot be applied."""
        path = self._file.path
        while True:
            self._file.mark_as_read()
            await asyncio.sleep(DEBOUNCE_DELAY)
            try:
                settings = await _load_settings_in_thread(path)
            except SettingsError:
                if not self._file.has_changed():
                    raise
            if not self._file.has_changed():
                break
        if setting_paths := list_restart_settings(self._settings, settings):
            cause = "a change of this setting needs a restart"
            raise SettingsError(*(SettingsIssue(path, None, key, cause) for key in setting_paths))
        return settings

    def _report_failure(self, problems: list[str]) -> None:
        self._healthy_gauge.value = 0
        log.error(
            "settings not reloaded; keeping the running settings",
            problems=problems[:_MAX_LOGGED_PROBLEMS],
        )


async def _load_settings_in_thread(path: Path) -> Settings:
    """Run `load_settings` without blocking the event loop. Raise SettingsError."""
    # A collection in the thread would run aio-pika's finalizers, which need the loop's thread.
    gc.disable()
    try:
        return await asyncio.to_thread(load_settings, path)
    finally:
        gc.enable()
