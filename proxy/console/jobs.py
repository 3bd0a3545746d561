"""Runs an action in two steps: a preview, and after its confirmation the execution.

Both steps match only the snapshot entries that the user selected and may write to. The preview
reads the snapshot's copies, unless a queue's depth has changed. The execution reads the live queue,
and matches only the messages that the preview counted.
"""

import asyncio
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from http import HTTPStatus
from typing import IO, Any, override

from proxy.config.settings import Settings
from proxy.console.access import BrokerUser, Target, list_targets
from proxy.console.errors import RequestError
from proxy.console.scanner import Progress, SnapshotScanner, describe_failure
from proxy.console.snapshot import Query, Snapshot
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.models import DeadLetter
from proxy.dlq.operation import OperationKind, OperationRequest, OperationResult, ReplayOptions
from proxy.dlq.queue_scan import ScanControl
from proxy.dlq.service import DeadLetterService
from proxy.dlq.summaries import DeadLetterGroup, GroupedCounts
from proxy.telemetry.logs import log

MAX_FINISHED_JOBS = 100
MAX_OPEN_JOBS_PER_USER = 4
RETENTION_SECONDS = 900
"""How long a preview can be confirmed, and an export downloaded."""


class Action(StrEnum):
    """What a job does. An edit and a transform are replays with a patch."""

    REPLAY = "replay"
    DISCARD = "discard"
    EXPORT = "export"


class JobState(StrEnum):
    """A job passes through these in order, and can be cancelled or fail in the first three."""

    PREVIEWING = "previewing"
    UNCONFIRMED = "unconfirmed"
    RUNNING = "running"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class _SelectionFilter(DeadLetterFilter):
    """Matches the dead letters that `is_selected` accepts, whatever the other conditions."""

    is_selected: Callable[[DeadLetter], bool]
    query: Query

    @override
    def matches_metadata(self, dead_letter: DeadLetter) -> bool:
        return self.is_selected(dead_letter)

    @override
    def get_audit_fields(self) -> dict[str, object]:
        parameters: dict[str, object] = {**self.query.get_parameters(), "via": "console"}
        # The search text is payload data.
        return parameters | ({"contains": True} if self.query.contains else {})


class _KeyRecorder(GroupedCounts):
    """Also records the key of each dead letter, so that it can be removed from the snapshot."""

    def __init__(self, compute_key: Callable[[DeadLetter], bytes]) -> None:
        super().__init__()
        self.keys = Counter[bytes]()
        self._compute_key = compute_key

    @override
    def add_dead_letter(self, dead_letter: DeadLetter, error: str | None = None) -> DeadLetterGroup:
        self.keys[self._compute_key(dead_letter)] += 1
        return super().add_dead_letter(dead_letter, error)


@dataclass(kw_only=True)
class Job:
    """One action of one user."""

    action: Action
    user_name: str
    query: Query
    options: ReplayOptions
    queues: frozenset[str]
    selected_count: int
    forbidden_count: int
    """The selected dead letters whose targets the user may not write to."""
    keys: set[bytes]
    targets: frozenset[Target]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    time: float = field(default_factory=time.time)
    state: JobState = JobState.PREVIEWING
    error: str | None = None
    was_confirmed: bool = False
    previewed_count: int = 0
    exported_count: int = 0
    result: OperationResult = field(default_factory=OperationResult)
    """The result of the preview until the confirmation, and then that of the execution."""
    export_file: IO[bytes] | None = None
    progress: Progress = field(default_factory=Progress)
    control: ScanControl = field(default_factory=ScanControl)
    is_cancel_requested: bool = False
    task: asyncio.Task[None] | None = None

    @property
    def is_active(self) -> bool:
        """Whether the job is reading the queues, or waiting to."""
        return self.state in (JobState.PREVIEWING, JobState.RUNNING)

    @property
    def is_open(self) -> bool:
        """Whether the job can be cancelled."""
        return self.is_active or self.state is JobState.UNCONFIRMED

    @property
    def completed_count(self) -> int:
        """The number of dead letters that were processed or, in a preview, that would be."""
        if self.action is not Action.EXPORT:
            return self.result.completed.total_count
        return self.exported_count if self.was_confirmed else self.previewed_count

    def list_remaining(self) -> list[tuple[str, int]]:
        """Return why selected dead letters were not processed, with the count for each cause."""
        counts = Counter({"no write permission on the target": self.forbidden_count})
        for group in self.result.skipped.get_sorted_groups():
            counts[group.error or "other causes"] += group.count
        cause = {
            JobState.CANCELLED: "the action was cancelled",
            JobState.FAILED: "the action failed",
        }.get(self.state, "no longer in the queue, or not counted by the preview")
        counts[cause] += self.selected_count - self.completed_count - counts.total()
        return (+counts).most_common()


class JobRunner:
    """Starts, confirms and cancels jobs. Methods raise RequestError or BrokerError."""

    def __init__(
        self, settings: Settings, service: DeadLetterService, scanner: SnapshotScanner
    ) -> None:
        self._settings, self._service, self._scanner = settings, service, scanner
        self._jobs: dict[str, Job] = {}

    def list_jobs(self, user: BrokerUser) -> list[Job]:
        """Return the jobs of `user`, newest first."""
        return [job for job in reversed(self._jobs.values()) if job.user_name == user.name]

    def get_job(self, user: BrokerUser, job_id: str) -> Job:
        """Return the job `job_id` if it belongs to `user`."""
        if (job := self._jobs.get(job_id)) is None or job.user_name != user.name:
            raise RequestError(HTTPStatus.NOT_FOUND, "You have no action with this id.")
        return job

    async def start_preview(
        self,
        user: BrokerUser,
        snapshot: Snapshot,
        action: Action,
        query: Query,
        options: ReplayOptions,
    ) -> Job:
        """Check the permissions of `user` for the selection, and start the preview."""
        entries = snapshot.select_entries(query, await user.get_readable_queues(use_cache=False))
        if not entries:
            raise RequestError(HTTPStatus.NOT_FOUND, "No dead letter matches the selection.")
        targets = {target for entry in entries for target in snapshot.read_row(entry).targets}
        writable_targets = await user.select_writable_targets(targets)
        allowed_entries = entries
        if len(writable_targets) < len(targets):
            allowed_entries = [
                entry for entry in entries if snapshot.read_row(entry).targets <= writable_targets
            ]
        if not allowed_entries:
            raise user.create_permission_error(targets - writable_targets)
        job = Job(
            action=action,
            user_name=user.name,
            query=query,
            options=options,
            queues=frozenset(entry.group.queue for entry in allowed_entries),
            selected_count=len(entries),
            forbidden_count=len(entries) - len(allowed_entries),
            keys={entry.key for entry in allowed_entries},
            targets=writable_targets,
        )
        self._add_job(user, job)
        job.task = asyncio.create_task(self._run_step(job, self._preview_job, JobState.UNCONFIRMED))
        return job

    async def check_permissions(self, user: BrokerUser, job: Job) -> None:
        """Raise RequestError if `user` has lost a permission that the preview of `job` used."""
        if queues := job.queues - await user.get_readable_queues(use_cache=False):
            text = f"User {user.name!r} lacks read permission on queue {min(queues)!r}."
            raise RequestError(HTTPStatus.FORBIDDEN, text)
        await user.require_write_permission(job.targets)

    async def confirm_job(self, user: BrokerUser, job: Job) -> None:
        """Check the permissions again, and start the execution."""
        await self.check_permissions(user, job)
        if job.state is not JobState.UNCONFIRMED:
            raise RequestError(HTTPStatus.CONFLICT, f"The action is already {job.state}.")
        preview, job.result = job.result, OperationResult()
        job.state, job.was_confirmed, job.progress = JobState.RUNNING, True, Progress()
        job.task = asyncio.create_task(
            self._run_step(job, lambda job: self._execute_job(job, preview), JobState.COMPLETED)
        )

    def cancel_job(self, job: Job) -> None:
        """Stop `job` after its current batch, or withdraw its preview."""
        job.is_cancel_requested = True
        job.control.stop_requested.set()
        if job.state is JobState.UNCONFIRMED:
            self._set_state(job, JobState.CANCELLED)

    async def close(self) -> None:
        """Cancel all jobs, and wait for them."""
        for job in self._jobs.values():
            self.cancel_job(job)
        await asyncio.gather(*(job.task for job in self._jobs.values() if job.task))

    def _add_job(self, user: BrokerUser, new_job: Job) -> None:
        open_jobs = [job for job in self.list_jobs(user) if job.is_open]
        if len(open_jobs) >= MAX_OPEN_JOBS_PER_USER:
            if not (previews := [job for job in open_jobs if not job.is_active]):
                text = f"You have {len(open_jobs)} actions in progress. Wait, or cancel one."
                raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, text)
            self.cancel_job(previews[-1])
        for job in [job for job in self._jobs.values() if not job.is_open][:-MAX_FINISHED_JOBS]:
            del self._jobs[job.id]
        self._jobs[new_job.id] = new_job

    async def _run_step(
        self, job: Job, step: Callable[[Job], Awaitable[None]], next_state: JobState
    ) -> None:
        try:
            async with self._scanner.queue_lock:
                if not job.is_cancel_requested:
                    job.control = job.progress.create_control()
                    await step(job)
        except Exception as error:
            job.error = describe_failure(error)
            self._set_state(job, JobState.FAILED)
        else:
            self._set_state(job, JobState.CANCELLED if job.is_cancel_requested else next_state)

    def _set_state(self, job: Job, state: JobState) -> None:
        job.state = state
        if state is not JobState.UNCONFIRMED:
            job.result.samples.clear()
            job.keys.clear()
            job.result.fingerprints.clear()
        if state in (JobState.CANCELLED, JobState.FAILED):
            self._expire_job(job, state)
            if not job.was_confirmed:
                job.result, job.previewed_count = OperationResult(), 0
        else:
            asyncio.get_running_loop().call_later(RETENTION_SECONDS, self._expire_job, job, state)

    def _expire_job(self, job: Job, state: JobState) -> None:
        if job.state is not state:
            return
        if state is JobState.UNCONFIRMED:
            self.cancel_job(job)
            return
        if job.export_file:
            job.export_file.close()
        job.export_file, job.targets = None, frozenset()

    def _build_filter(self, job: Job) -> DeadLetterFilter:
        def is_selected(dead_letter: DeadLetter) -> bool:
            # The key does not cover the headers, which determine the targets.
            return (
                self._scanner.compute_key(dead_letter) in job.keys
                and list_targets(self._settings, dead_letter) <= job.targets
            )

        # `route` only restricts the queues, and `message_ids` allows editing a valid message.
        routes = [
            source.name
            for source in self._settings.sources
            if {source.dead_letter.queue} == job.queues
        ]
        return _SelectionFilter(
            is_selected=is_selected,
            query=job.query,
            route=next(iter(routes), None),
            message_ids=frozenset(filter(None, [job.query.message])),
            limit=job.selected_count - job.forbidden_count,
        )

    def _build_request(self, job: Job) -> OperationRequest:
        return OperationRequest(
            kind=OperationKind.REPLAY if job.action is Action.REPLAY else OperationKind.DISCARD,
            dead_letter_filter=self._build_filter(job),
            operator=job.user_name,
            replay_options=job.options,
        )

    async def _preview_job(self, job: Job) -> None:
        current = await self._scanner.find_current_snapshot(job.queues)
        stored = current.select_messages(job.keys) if current else None
        if job.action is not Action.EXPORT:
            await self._service.preview_operation(
                self._build_request(job), job.control, result=job.result, stored_messages=stored
            )
            job.previewed_count = job.completed_count
        elif stored:
            job.previewed_count = min(stored.total_count, job.selected_count - job.forbidden_count)
        else:
            snapshot = await self._service.create_snapshot(self._build_filter(job), job.control)
            job.previewed_count = snapshot.groups.total_count

    async def _execute_job(self, job: Job, preview: OperationResult) -> None:
        if job.action is Action.EXPORT:
            await self._export_dead_letters(job)
            return
        job.result.completed = recorder = _KeyRecorder(self._scanner.compute_key)
        try:
            await self._service.execute_operation(
                self._build_request(job), job.control, preview=preview, result=job.result
            )
        finally:
            if self._scanner.snapshot:
                self._scanner.snapshot.remove_entries(recorder.keys)
            recorder.keys.clear()

    async def _export_dead_letters(self, job: Job) -> None:
        job.export_file = file = tempfile.TemporaryFile()  # noqa: SIM115

        def write_line(line: bytes) -> None:
            file.write(line)
            job.exported_count += 1

        dead_letter_filter = replace(self._build_filter(job), limit=job.previewed_count)
        try:
            await self._service.export(dead_letter_filter, job.control, write_line)
            file.flush()
        finally:
            fields: dict[str, Any] = dead_letter_filter.get_audit_fields()
            queues, count = sorted(job.queues), job.exported_count
            log.info("exported in all", by=job.user_name, exported=count, queues=queues, **fields)
