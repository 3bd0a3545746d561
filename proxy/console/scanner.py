"""Keeps the current snapshot, and scans again when the depth of a dead-letter queue has changed."""

import asyncio
import hashlib
import time
from dataclasses import dataclass
from http import HTTPStatus

from yarl import URL

from proxy.amqp.properties import Properties
from proxy.broker.connection import ConnectionFactory
from proxy.broker.endpoints import read_password
from proxy.broker.errors import BrokerError, convert_exception
from proxy.broker.topology_client import TopologyClient
from proxy.common.waiting import Deadline
from proxy.config.settings import Settings
from proxy.console.access import list_targets
from proxy.console.errors import RequestError
from proxy.console.snapshot import Snapshot
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.models import DeadLetter
from proxy.dlq.patch import PatchError
from proxy.dlq.queue_scan import IncompleteScanError, ScanControl
from proxy.dlq.reader import DeadLetterReader
from proxy.dlq.service import DeadLetterService
from proxy.dlq.summaries import decode_headers
from proxy.registry.errors import RegistryError
from proxy.telemetry.logs import log

MIN_CHECK_INTERVAL = 5.0
_CHECK_WAIT_SECONDS = 2.0
"""How long an API request waits for a check that it started, to avoid an outdated response."""
_CHECK_INTERVAL_FACTOR = 10
"""Automatic scans take at most a tenth of the time."""


@dataclass
class Progress:
    """The latest progress and notice of the scans that use `create_control`."""

    read_count: int = 0
    total_count: int = 0
    notice: str = ""

    def create_control(self) -> ScanControl:
        """Reset the progress, and return a control that updates it."""

        def record_progress(_queue: str, read_count: int, total_count: int) -> None:
            self.read_count, self.total_count, self.notice = read_count, total_count, ""

        record_progress("", 0, 0)
        return ScanControl(lambda text: setattr(self, "notice", text), record_progress)


def describe_failure(error: Exception) -> str:
    """Return the text to show for an error of a scan. An unexpected error is also logged."""
    if isinstance(error, RequestError | PatchError | IncompleteScanError):
        return str(error)
    if isinstance(error, RegistryError):
        return f"Cannot load a schema: {'; '.join(error.problems)}"
    if isinstance(error, BrokerError):
        return f"Cannot use the broker: {error}"
    if isinstance(error, OSError):
        return f"Cannot write a temporary file: {error.strerror}. TMPDIR sets the directory."
    return str(convert_exception(error))


class SnapshotScanner:
    """Scans only in response to requests, so an unused console does not read the queues."""

    def __init__(self, settings: Settings, service: DeadLetterService) -> None:
        self.snapshot: Snapshot | None = None
        self.error: str | None = None
        """Why the most recent scan failed."""
        self.is_scanning = False
        self.progress = Progress()
        self.queue_lock = asyncio.Lock()
        """Held by the scan or action that is reading the queues."""
        self._settings, self._service = settings, service
        self._topology = TopologyClient(ConnectionFactory(settings.broker))
        self._control = ScanControl()
        self._task: asyncio.Task[None] | None = None
        self._is_scan_required = self._is_closing = False
        self._check_deadline = Deadline(0)
        password = read_password(settings.broker, URL(settings.broker.url[0]))
        self._secret = hashlib.blake2b(password.encode()).digest()

    def compute_key(self, dead_letter: DeadLetter) -> bytes:
        """Return the id of `dead_letter` in URLs, which survives a restart.

        It is keyed, because a plain digest would confirm a guess at a masked value.
        """
        fingerprint = dead_letter.compute_fingerprint()
        return hashlib.blake2b(fingerprint, key=self._secret, digest_size=12).digest()

    def request_scan(self, *, force: bool = False) -> None:
        """Start a scan if `force` is true, or if a check is due and finds a changed depth."""
        if self.is_scanning or not (force or self._check_deadline.is_expired):
            return
        self.is_scanning = self._is_scan_required = force or not self.snapshot or bool(self.error)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._update_snapshot())

    async def wait_for_snapshot(self, timeout: float | None = None) -> Snapshot | None:
        """Return the snapshot after the running scan, or after `timeout` seconds."""
        if self._task:
            await asyncio.wait([self._task], timeout=timeout)
        return self.snapshot

    async def require_snapshot(self, *, refresh: bool = False) -> Snapshot:
        """Return the snapshot, waiting for the first scan. Raises RequestError if that fails."""
        if refresh:
            await self.wait_for_snapshot()  # A running scan may have missed recent messages.
        previous_task = self._task
        self.request_scan(force=refresh)
        if refresh or self.snapshot is None:
            await self.wait_for_snapshot()
        elif self._task is not previous_task:
            await self.wait_for_snapshot(_CHECK_WAIT_SECONDS)
        if self.snapshot is None or (refresh and self.error):
            raise RequestError(
                HTTPStatus.SERVICE_UNAVAILABLE, self.error or "The scan was stopped."
            )
        return self.snapshot

    async def find_current_snapshot(self, queues: frozenset[str]) -> Snapshot | None:
        """Return the snapshot if it is complete and the depths of `queues` still match it.

        The caller holds `queue_lock`. Raises BrokerError.
        """
        if (snapshot := self.snapshot) is None or snapshot.warnings:
            return None
        depths = await self._read_depths()
        is_current = all(depths.get(queue) == snapshot.depths.get(queue) for queue in queues)
        return snapshot if is_current else None

    async def close(self) -> None:
        """Stop the running scan, after it has restored the queue order."""
        self._is_closing = True
        self._control.stop_requested.set()
        await self.wait_for_snapshot()
        await self._topology.close()

    async def _update_snapshot(self) -> None:
        duration = 0.0
        try:
            async with self.queue_lock:
                start_time, depths = time.monotonic(), await self._read_depths()
                is_current = self.snapshot is not None and self.snapshot.depths == depths
                if not self._is_closing and (self._is_scan_required or not is_current):
                    self.is_scanning = True
                    self.snapshot, self.error = await self._scan_queues(depths), None
                    duration = time.monotonic() - start_time
                    message_count = len(self.snapshot.entries)
                    log.info("console scanned", messages=message_count, seconds=round(duration, 2))
        except Exception as error:
            self.error = describe_failure(error)
            log.warning("console scan failed", error=self.error)
        finally:
            self.is_scanning = self._is_scan_required = False
            interval = max(MIN_CHECK_INTERVAL, duration * _CHECK_INTERVAL_FACTOR)
            self._check_deadline = Deadline(interval)

    async def _read_depths(self) -> dict[str, int]:
        depths = {}
        for queue in {source.dead_letter.queue for source in self._settings.sources}:
            try:
                depths[queue] = await self._topology.get_queue_depth(queue)
            except BrokerError as error:
                if not error.is_entity_missing:
                    raise
        return depths

    async def _scan_queues(self, depths: dict[str, int]) -> Snapshot:
        snapshot, self._control = Snapshot(), self.progress.create_control()
        snapshot.depths = depths

        async def add_dead_letter(dead_letter: DeadLetter) -> None:
            assert reader
            headers = decode_headers(Properties(dead_letter.message.properties))
            content = await reader.masker.mask_content(dead_letter, headers)
            targets = list_targets(self._settings, dead_letter)
            snapshot.add_dead_letter(dead_letter, self.compute_key(dead_letter), targets, content)

        reader: DeadLetterReader | None = None
        try:
            async with self._service.open_reader(DeadLetterFilter(), self._control) as reader:
                await reader.scan_dead_letters(add_dead_letter)
        except (RegistryError, IncompleteScanError) as error:
            if reader is None:
                raise
            # What was read is usable: the bodies without a schema are withheld.
            snapshot.warnings.append(describe_failure(error))
        snapshot.finish_scan()
        return snapshot
