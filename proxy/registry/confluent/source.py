"""A schema source that caches the schemas of a Confluent-compatible registry."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from cachetools import FIFOCache, LRUCache

from proxy.common.waiting import wait_for_event
from proxy.config.registry import RegistrySettings
from proxy.registry import metrics
from proxy.registry.confluent.api import ConfluentApi, FetchResult
from proxy.registry.confluent.http_client import (
    OfflineRegistryClient,
    RegistryHttpClient,
    UnexpectedResponseError,
    is_forbidden,
    is_unauthorized,
)
from proxy.registry.confluent.response_cache import ResponseCache
from proxy.registry.confluent.schema_checks import SchemaChecker
from proxy.registry.errors import RegistryError
from proxy.registry.warning_log import log_schema_warnings
from proxy.schemas.catalog import CacheMiss, CatalogEntry, SchemaCatalog, SchemaKey
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log

MIN_REFETCH_INTERVAL = 1.0
"""The minimum number of seconds between two fetches of one key."""
NEGATIVE_CACHE_TTL = 3.0
"""The number of seconds for which a "not found" response is cached."""
_RATE_LIMITED_NEGATIVE_CACHE_TTL = 300.0
# An invalid message waits for a refetch of its type, in case a new version accepts it. After an
# initial burst, these waits take at most a fraction of the elapsed time.
_REFETCH_WAIT_MAX_FRACTION = 0.1
_REFETCH_WAIT_BURST_SECONDS = 10.0
_INITIAL_PROBE_DELAY = 0.5
_MAX_PROBE_DELAY = 5.0
_REQUESTS_PER_REFRESH = 2
_MAX_CONCURRENT_FETCHES = 64
_MAX_SUBJECT_LENGTH = 512
_MIN_TRACKED_KEYS = 10_000
_MIN_FAILURE_TTL = 60.0


class _ActiveFetch(NamedTuple):
    task: asyncio.Task[None]
    start_time: float


class ConfluentSchemaSource(SchemaCatalog):
    """Fetches schemas on demand, refreshes them periodically and serves them during an outage.

    The source is its own catalog, because a lookup depends on the state of the fetches.
    """

    supports_schema_ids = True

    def __init__(self, settings: RegistrySettings, use_disk_cache: bool = False) -> None:
        super().__init__()
        self.catalog: SchemaCatalog = self
        self.last_error: RegistryError | None = None
        self._settings = settings
        cache = ResponseCache(settings) if use_disk_cache else None
        self._client = RegistryHttpClient(settings, cache)
        self._api = ConfluentApi(settings, self._client)
        self._checker = SchemaChecker(settings, self._api, self._client.url)
        self._offline_api = cache and ConfluentApi(settings, OfflineRegistryClient(settings, cache))
        self._lru_keys: LRUCache[SchemaKey, None] = LRUCache(settings.cache_size)
        """The keys of `entries`. Separate, so that metrics and refreshes do not count as use."""
        self._active_fetches: dict[SchemaKey | None, _ActiveFetch] = {}
        """The key None stands for the subject list."""
        max_keys = max(settings.cache_size, _MIN_TRACKED_KEYS)
        self._fetch_times: FIFOCache[SchemaKey, float] = FIFOCache(max_keys)
        """When the last fetch of each key ended, successfully or not."""
        self._not_found_times: FIFOCache[SchemaKey, float] = FIFOCache(max_keys)
        """The negative cache. `was_missing` also reads its expired items."""
        self._failure_times: FIFOCache[SchemaKey, float] = FIFOCache(max_keys)
        """The keys whose last fetch failed or returned a schema that does not compile."""
        self._disk_lookups: FIFOCache[SchemaKey, None] = FIFOCache(max_keys)
        """The keys that were looked up on disk during the current outage."""
        self._subjects: frozenset[str] = frozenset()
        self._list_success_time = self._list_attempt_time = float("-inf")
        self._overload_time = float("-inf")
        """When an unknown type was last not fetched because of the rate or concurrency limit."""
        self._refetch_budget_refill_time = 0.0
        """When the time already spent waiting for refetches is within the allowed fraction."""
        self._is_unreachable = False
        self._wakeup_event = asyncio.Event()
        self._is_watching = False
        self._reload_requested = False
        self._log_limiter = LogRateLimiter(burst=10, per_second=0.2)
        metrics.record_loaded_schemas(())

    async def close(self) -> None:
        """Cancel the active fetches and close the HTTP session."""
        tasks = [fetch.task for fetch in self._active_fetches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    def find_entry(self, key: SchemaKey) -> CatalogEntry | CacheMiss | None:
        """Return the cached entry, None if `key` is known not to exist, or else a CacheMiss."""
        if entry := self.entries.get(key):
            self._lru_keys[key] = None
            return entry
        now = time.monotonic()
        if isinstance(key, str):
            if not _is_valid_subject(self._api.get_subject(key)):
                return None
            cutoff = now - NEGATIVE_CACHE_TTL
            if self._overload_time > cutoff and self._is_unlisted(key, cutoff):
                return None
        if key in self._not_found_times and not self._is_unreachable:
            # With the short TTL, a backlog of nonexistent ids would expire faster than the rate
            # limit allows it to be fetched, and would never drain.
            has_backlog = isinstance(key, bytes) and self._client.is_rate_limited
            ttl = _RATE_LIMITED_NEGATIVE_CACHE_TTL if has_backlog else NEGATIVE_CACHE_TTL
            if now - self._not_found_times[key] < ttl:
                return None
        return CacheMiss(key)

    def was_missing(self, key: SchemaKey) -> bool:
        """Return whether `key` is a cache miss only because a "not found" response expired."""
        return key in self._not_found_times or (
            self._is_unlisted(key, 0) and self._overload_time > 0
        )

    def is_current(self, key: SchemaKey) -> bool:
        """Return False if a message that violates the cached schemas should wait for a refetch."""
        entry = self.entries.get(key)
        if entry and entry.is_provisional:
            return False
        now = time.monotonic()
        is_budget_spent = self._refetch_budget_refill_time - now > _REFETCH_WAIT_BURST_SECONDS
        if is_budget_spent or self._is_unreachable:
            return True
        if fetch := self._active_fetches.get(key):
            return now - fetch.start_time > MIN_REFETCH_INTERVAL
        return self._is_fresh(key)

    async def refresh_entry(self, key: SchemaKey, timeout: float) -> bool:
        """Fetch `key` unless it is fresh, and wait at most `timeout` seconds for the response.

        Return whether the cache now reflects a recent, successful response for `key`.
        """
        task = self._active_fetches[key].task if key in self._active_fetches else None
        if not (task or self._is_unreachable or self._is_fresh(key)):
            is_overloaded = self._client.is_rate_limited or not self._has_fetch_capacity()
            if is_overloaded and isinstance(key, str) and key not in self.entries:
                await self._fetch_if_listed(key, timeout)
            elif self._has_fetch_capacity() or key in self.entries:
                task = self._start_fetch(key)
        if task and not self._is_unreachable and timeout > 0:
            start_time, is_refetch = time.monotonic(), key in self.entries
            await asyncio.wait([task], timeout=timeout)
            if is_refetch:
                self._record_refetch_wait(start_time)
        if self._is_unreachable and key not in self.entries:
            await self._load_from_disk(key)
        return self._is_fresh(key) and key not in self._active_fetches and not self._has_failed(key)

    def request_reload(self) -> None:
        """Make `watch_schemas` refresh the cached entries immediately."""
        self._reload_requested = True
        self._wakeup_event.set()

    async def watch_schemas(self) -> None:
        """Refresh the cache periodically, and probe the registry during an outage."""
        self._is_watching = True
        next_refresh_time, probe_delay = 0.0, _INITIAL_PROBE_DELAY
        while True:
            self._wakeup_event.clear()
            if self._is_unreachable:
                await wait_for_event(self._wakeup_event, probe_delay)
                await asyncio.wait([self._start_fetch(None)])
                next_refresh_time, probe_delay = 0.0, min(2 * probe_delay, _MAX_PROBE_DELAY)
            elif self._reload_requested or time.monotonic() >= next_refresh_time:
                self._reload_requested = False
                await self._refresh_all_entries()
                next_refresh_time = time.monotonic() + self._settings.refresh
                if not self._is_unreachable:
                    probe_delay = _INITIAL_PROBE_DELAY
            else:
                await wait_for_event(self._wakeup_event, next_refresh_time - time.monotonic())

    async def check_schemas(self) -> list[str]:
        """Fetch and compile every type and return warnings. Raise RegistryError for errors."""
        return await self._checker.check_types(
            lambda type_name, entry: self._store_result(type_name, FetchResult(entry, []))
        )

    async def _load_from_disk(self, key: SchemaKey) -> None:
        """Cache a stale entry for `key`, if the disk cache has every response that it needs."""
        if not self._offline_api or key in self._disk_lookups or is_unauthorized(self.last_error):
            return
        self._disk_lookups[key] = None
        with contextlib.suppress(RegistryError):
            result = await self._offline_api.fetch_entry(key, None)
            if result and result.entry.schemas:
                result.entry.is_stale = True
                self._add_entry(key, result.entry)
                self._announce_change()

    def _discard_stale_entries(self) -> None:
        self._disk_lookups.clear()
        if stale_keys := [key for key, entry in self.entries.items() if entry.is_stale]:
            for key in stale_keys:
                del self.entries[key], self._lru_keys[key]
            self._announce_change()

    def _announce_change(self) -> None:
        self.generation += 1
        metrics.record_loaded_schemas(self.entries.values())

    def _add_entry(self, key: SchemaKey, entry: CatalogEntry) -> None:
        if key not in self.entries:
            self._evict_if_full()
            self._lru_keys[key] = None
        self.entries[key] = entry

    def _is_unlisted(self, key: SchemaKey, since: float) -> bool:
        """Return whether a subject list fetched after `since` lacks the subject of `key`."""
        if self._is_unreachable or self._list_success_time < since or not isinstance(key, str):
            return False
        return self._api.get_subject(key) not in self._subjects

    def _is_fresh(self, key: SchemaKey) -> bool:
        fetch_time = self._fetch_times.get(key)
        return fetch_time is not None and time.monotonic() - fetch_time < MIN_REFETCH_INTERVAL

    def _has_failed(self, key: SchemaKey) -> bool:
        """Return whether the last request for `key` failed. An invalid schema does not count."""
        entry = self.entries.get(key)
        has_invalid_schema = bool(entry and entry.invalid_versions)
        return self._is_unreachable or (key in self._failure_times and not has_invalid_schema)

    def _has_fetch_capacity(self) -> bool:
        return len(self._active_fetches) < _MAX_CONCURRENT_FETCHES

    def _record_refetch_wait(self, start_time: float) -> None:
        refill_time = self._refetch_budget_refill_time
        if refill_time < start_time + 2 * _REFETCH_WAIT_BURST_SECONDS:
            cost = (time.monotonic() - start_time) / _REFETCH_WAIT_MAX_FRACTION
            self._refetch_budget_refill_time = max(refill_time, start_time) + cost

    async def _fetch_if_listed(self, key: str, timeout: float) -> None:
        """Consult the subject list first: one request rules out any number of unknown types."""
        now = self._overload_time = time.monotonic()
        if None in self._active_fetches or now - self._list_attempt_time > NEGATIVE_CACHE_TTL:
            list_task = self._start_fetch(None)
            await asyncio.wait([list_task], timeout=max(0, timeout))
            if not list_task.done():
                return
        has_subject_list = self._list_success_time >= self._list_attempt_time
        if self.find_entry(key) is not None and (has_subject_list or self._has_fetch_capacity()):
            remaining = now + timeout - time.monotonic()
            await asyncio.wait([self._start_fetch(key)], timeout=max(0, remaining))

    def _start_fetch(self, key: SchemaKey | None) -> asyncio.Task[None]:
        """Return the task that fetches `key`, starting one if none is active."""
        if key not in self._active_fetches:
            task = asyncio.create_task(
                self._fetch_subject_list() if key is None else self._fetch_entry(key)
            )
            self._active_fetches[key] = _ActiveFetch(task, time.monotonic())
            task.add_done_callback(lambda _: self._active_fetches.pop(key))
        return self._active_fetches[key].task

    async def _fetch_subject_list(self) -> None:
        """Update the subject list. This request is also the registry's health probe."""
        self._list_attempt_time = time.monotonic()
        try:
            self._subjects = frozenset(await self._api.list_subjects())
            self._list_success_time = self._list_attempt_time = time.monotonic()
            self._set_unreachable(False)
        except RegistryError as error:
            # Credentials without permission to list subjects may still read individual ones.
            self._set_unreachable(not is_forbidden(error))
            if self._is_unreachable:
                self._record_error(error)

    async def _fetch_entry(self, key: SchemaKey) -> None:
        try:
            result = await self._api.fetch_entry(key, self.entries.get(key))
        except RegistryError as error:
            self._failure_times[key] = time.monotonic()
            self._record_error(error)
            if not isinstance(error, UnexpectedResponseError):
                self._set_unreachable(True)
            elif not is_forbidden(error):
                await self._classify_error_response(key)
        else:
            self._store_result(key, result)
        self._fetch_times[key] = time.monotonic()

    async def _classify_error_response(self, key: SchemaKey) -> None:
        """Distinguish an outage from a subject name that the registry or a proxy rejects."""
        failure_time = time.monotonic()
        await asyncio.wait([self._start_fetch(None)])
        if key not in self.entries and self._is_unlisted(key, failure_time):
            self._store_result(key, None)

    def _store_result(self, key: SchemaKey, result: FetchResult | None) -> None:
        """Cache `result`, where None means that `key` does not exist."""
        previous = self.entries.get(key)
        self._failure_times.pop(key, None)
        if result is None:
            self.entries.pop(key, None)
            self._lru_keys.pop(key, None)
            self._not_found_times[key] = time.monotonic()
        else:
            self._add_entry(key, result.entry)
            self._not_found_times.pop(key, None)
            if result.errors:
                self._failure_times[key] = time.monotonic()
                problems = [f"{self._client.url}: {error}" for error in result.errors]
                self._record_error(RegistryError(*problems))
        if previous or result:
            self.generation += 1
            if not (previous and result and previous.schemas == result.entry.schemas):
                metrics.record_loaded_schemas(self.entries.values())
                if result and self._is_watching:
                    log_schema_warnings(self._checker.list_warnings(result.entry))
        self._set_unreachable(False)

    def _evict_if_full(self) -> None:
        if len(self._lru_keys) == self._lru_keys.maxsize:
            evicted_key, _ = self._lru_keys.popitem()
            del self.entries[evicted_key]
            self._fetch_times.pop(evicted_key, None)

    def _discard_failures(self, predicate: Callable[[SchemaKey], bool]) -> None:
        for key in list(filter(predicate, self._failure_times)):
            del self._failure_times[key]

    def _set_unreachable(self, is_unreachable: bool) -> None:
        if is_unreachable != self._is_unreachable:
            self._is_unreachable = is_unreachable
            self._wakeup_event.set()
            if not is_unreachable:
                self._fetch_times.clear()
                self._discard_stale_entries()
                self._discard_failures(lambda key: key not in self.entries)
                log.info("the registry is back")
        metrics.HEALTHY.value = not (is_unreachable or self._failure_times)
        if metrics.HEALTHY.value and not metrics.LOADED.value:
            metrics.record_success()

    def _record_error(self, error: RegistryError) -> None:
        self.last_error = error
        metrics.record_failure()
        if (log_fields := self._log_limiter.try_acquire()) is not None:
            log.error(
                "schemas not fetched; keeping what is cached",
                problems=error.problems[:20],
                **log_fields,
            )

    async def _refresh_all_entries(self) -> None:
        """Refetch mutable entries at half the rate limit, leaving the rest to waiting messages."""
        # A failure expires unless messages keep triggering it.
        cutoff = time.monotonic() - max(self._settings.refresh, _MIN_FAILURE_TTL)
        self._discard_failures(lambda key: self._failure_times[key] <= cutoff)
        keys: list[SchemaKey | None] = [
            key
            for key, entry in self.entries.items()
            if isinstance(key, str)
            or key in self._failure_times
            or self._settings.get_accepted_versions(entry.name) == "latest"
        ]
        for key in keys or [None]:
            await asyncio.wait([self._start_fetch(key)])
            if self._is_unreachable:
                return
            await asyncio.sleep(2 * _REQUESTS_PER_REFRESH / self._settings.requests_per_second)
        if not self._failure_times:
            metrics.record_success()


def _is_valid_subject(subject: str) -> bool:
    """Return whether `subject` can be sent as a URL path segment."""
    return (
        len(subject) <= _MAX_SUBJECT_LENGTH and subject.isprintable() and subject not in (".", "..")
    )
