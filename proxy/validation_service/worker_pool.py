"""Starts worker processes on demand, sends them tasks and stops them when idle."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence

import msgspec

from proxy.schemas.base import CompiledSchema, SchemaDefinition
from proxy.schemas.json_schema.schema import DEFAULT_ENGINE
from proxy.schemas.result import PENDING_RESULT, DeadLetterReason, ValidationResult
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation_service import worker_process
from proxy.validation_service.worker_protocol import (
    REQUEST_HEADER,
    RESPONSE_HEADER,
    DuplicateKeyTask,
    SensitiveFieldTask,
    ValidationTask,
    WorkerResponse,
    WorkerTask,
)
lazy from proxy.telemetry.logs import log

MAX_SMALL_PAYLOAD_BYTES = 256 << 10
SMALL_WORKER_MEMORY_LIMIT = 48 << 20
LARGE_WORKER_MEMORY_LIMIT = 224 << 20
_MEMORY_PER_BODY_BYTE = 14
"""The large worker's limit grows by this factor if `limits.body` exceeds its default."""
CPU_LIMIT_SECONDS = 10.0
_FASTJSONSCHEMA_CPU_FACTOR = 3
"""fastjsonschema gets this multiple of CPU_LIMIT_SECONDS, because it is several times slower."""
IDLE_TIMEOUT = 60.0
MAX_LISTED_ERRORS = 20
_MAX_ATTEMPTS = 2
"""A task is retried once, because something other than the task may have killed its worker."""
_WRITE_CHUNK_BYTES = 1 << 18

_decode_response = msgspec.json.Decoder(WorkerResponse).decode


class _LimitExceededError(Exception):
    """A task exceeded the CPU time or memory limit before it sent any response."""


class _Worker:
    """A child process with a memory limit, which runs one task at a time and starts on demand."""

    def __init__(self, memory_limit: int) -> None:
        self.lock = asyncio.Lock()
        self.memory_limit = memory_limit
        self._process: Process | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run_task(
        self, task: WorkerTask, payload: bytes, cpu_seconds: float
    ) -> tuple[WorkerResponse | None, int]:
        """Return the last response, and the exit status or 0. Raises OSError if it cannot start."""
        async with self.lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            process = self._process = self._process or await _start_process()
            try:
                response = await _send_task(process, task, payload, cpu_seconds, self.memory_limit)
                if not (response and response.is_final):
                    self._process = None
                    return response, await process.wait()
            except BaseException:
                await self.stop_process()
                raise
            self._idle_timer = asyncio.get_running_loop().call_later(
                IDLE_TIMEOUT, self._kill_process
            )
            return response, 0

    async def stop_process(self) -> None:
        """Kill the process, if there is one, and wait for it to exit."""
        if process := self._process:
            self._kill_process()
            await process.wait()

    def _kill_process(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()


class ValidationWorkerPool:
    """Runs tasks in two child processes, whose memory limits bound the whole process tree.

    Only one of them accepts large payloads, so that those never delay a small payload.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._small_worker = _Worker(SMALL_WORKER_MEMORY_LIMIT)
        self._large_worker = _Worker(
            max(LARGE_WORKER_MEMORY_LIMIT, _MEMORY_PER_BODY_BYTE * max_body_bytes)
        )
        self._log_limiter = LogRateLimiter(burst=3, per_second=0.1)

    async def validate_payload(
        self, schemas: Sequence[CompiledSchema], payload: bytes
    ) -> ValidationResult:
        """Validate `payload`. The result is pending only if no worker process can run."""
        task = ValidationTask([schema.definition for schema in schemas])
        result, _ = await self._run_validation(task, schemas, payload)
        if not result.is_accepted:
            return result
        # Callers use the identity of a valid result as a cache key.
        return next(
            schema.valid_result
            for schema in schemas
            if (schema.definition.type, schema.definition.version) == (result.type, result.version)
        )

    async def list_errors(
        self, schemas: Sequence[CompiledSchema], payload: bytes, reveal: bool
    ) -> list[tuple[str, str]]:
        """Return (pointer, rule) pairs: only the first error if listing all exceeds a limit."""
        task = ValidationTask([schema.definition for schema in schemas], MAX_LISTED_ERRORS, reveal)
        result, errors = await self._run_validation(task, schemas, payload)
        return errors or ([(result.pointer, result.rule)] if result.reason else [])

    async def find_sensitive_pointers(
        self, definitions: list[SchemaDefinition], document_json: bytes, payload_pointer: str
    ) -> list[str]:
        """Return pointers to sensitive values, or the root pointer if the search fails."""
        task = SensitiveFieldTask(definitions, payload_pointer)
        with contextlib.suppress(_LimitExceededError):
            response = await self._run_task(task, document_json, CPU_LIMIT_SECONDS)
            if response and response.sensitive_pointers is not None:
                return response.sensitive_pointers
        return [""]

    async def find_duplicate_key(self, type_name: str, text: bytes) -> ValidationResult | None:
        """Return None if no key is duplicated. The result is pending if no worker can run."""
        try:
            response = await self._run_task(DuplicateKeyTask(type_name), text, CPU_LIMIT_SECONDS)
        except _LimitExceededError as error:
            return BodyDecodeError(DeadLetterReason.TOO_LARGE, str(error)).create_result(type_name)
        return response.result if response else PENDING_RESULT

    async def close(self) -> None:
        """Kill all worker processes and wait for them to exit."""
        await self._small_worker.stop_process()
        await self._large_worker.stop_process()

    async def _run_validation(
        self, task: ValidationTask, schemas: Sequence[CompiledSchema], payload: bytes
    ) -> tuple[ValidationResult, list[tuple[str, str]]]:
        cpu_seconds = CPU_LIMIT_SECONDS
        if schemas[0].definition.engine != DEFAULT_ENGINE:
            cpu_seconds *= _FASTJSONSCHEMA_CPU_FACTOR
        try:
            response = await self._run_task(task, payload, cpu_seconds)
        except _LimitExceededError as error:
            return schemas[0].create_invalid_result(DeadLetterReason.TOO_LARGE, str(error)), []
        if response is None or response.result is None:
            return PENDING_RESULT, []
        return response.result, response.errors

    async def _run_task(
        self, task: WorkerTask, payload: bytes, cpu_seconds: float
    ) -> WorkerResponse | None:
        """Return the task's last response, or None if no worker process can run."""
        workers = [self._large_worker] * _MAX_ATTEMPTS
        if len(payload) <= MAX_SMALL_PAYLOAD_BYTES and (
            self._large_worker.lock.locked() or not self._small_worker.lock.locked()
        ):
            workers.insert(0, self._small_worker)
        for worker in workers:
            try:
                response, exit_status = await worker.run_task(task, payload, cpu_seconds)
            except OSError as error:
                self._log_worker_failure(str(error))
                return None
            is_timeout = exit_status == -signal.SIGPROF
            if response and (response.is_final or is_timeout or worker is self._large_worker):
                return response
            if is_timeout:
                raise _LimitExceededError(f"takes more than {cpu_seconds:g} s to validate")
        if exit_status < 0:
            limit_mib = self._large_worker.memory_limit >> 20
            raise _LimitExceededError(f"takes more than {limit_mib} MiB to validate")
        self._log_worker_failure(f"the worker exited with status {exit_status}")
        return None

    def _log_worker_failure(self, cause: str) -> None:
        if (log_fields := self._log_limiter.try_acquire()) is not None:
            log.error("cannot run a process for slow validations", cause=cause, **log_fields)


async def _start_process() -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", worker_process.__name__),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,  # A crash may print parts of the payload.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C must not kill a worker during graceful shutdown.
    )


async def _send_task(
    process: Process, task: WorkerTask, payload: bytes, cpu_seconds: float, memory_limit: int
) -> WorkerResponse | None:
    """Return the final response, or the last one (if any) before the process exited."""
    assert process.stdin and process.stdout
    encoded_task = msgspec.msgpack.encode(task)
    header = REQUEST_HEADER.pack(cpu_seconds, memory_limit, len(encoded_task), len(payload))
    response: WorkerResponse | None = None
    # uvloop raises RuntimeError for a write to a closed pipe.
    with contextlib.suppress(ConnectionError, RuntimeError, asyncio.IncompleteReadError):
        process.stdin.write(header + encoded_task)
        for offset in range(0, len(payload), _WRITE_CHUNK_BYTES):
            process.stdin.write(payload[offset : offset + _WRITE_CHUNK_BYTES])
            await process.stdin.drain()
        while not (response and response.is_final):
            [size] = RESPONSE_HEADER.unpack(await process.stdout.readexactly(RESPONSE_HEADER.size))
            response = _decode_response(await process.stdout.readexactly(size))
    return response
