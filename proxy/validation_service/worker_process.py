"""The child process for slow validations. A thread would not help: both engines hold the GIL."""

import os
import resource
import signal
import sys
from functools import lru_cache

import msgspec

from proxy.schemas.base import (
    TOO_COMPLEX_MESSAGE,
    CompiledSchema,
    ValidationStep,
    validate_against_versions,
)
from proxy.schemas.languages import compile_schema, find_sensitive_pointers
from proxy.schemas.result import DeadLetterReason
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.duplicate_keys import scan_keys
from proxy.validation_service.worker_protocol import (
    REQUEST_HEADER,
    RESPONSE_HEADER,
    DuplicateKeyTask,
    SensitiveFieldTask,
    ValidationTask,
    WorkerResponse,
    WorkerTask,
)

_MEMORY_PER_SCHEMA_BYTE = 32
"""Added to the memory limit, so that a large schema does not make every payload too large."""

_compile_cached = lru_cache(64)(compile_schema)
_decode_task = msgspec.msgpack.Decoder(WorkerTask).decode


def _send_response(response: WorkerResponse) -> None:
    data = msgspec.json.encode(response)
    sys.stdout.buffer.write(RESPONSE_HEADER.pack(len(data)) + data)
    sys.stdout.buffer.flush()


def _set_memory_limit(limit_bytes: int) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard_limit != resource.RLIM_INFINITY:
        limit_bytes = min(limit_bytes, hard_limit)
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, hard_limit))


def _validate_payload(
    task: ValidationTask, schemas: list[CompiledSchema], payload: bytes
) -> WorkerResponse:
    violation = DeadLetterReason.SCHEMA_VIOLATION

    def report_violation(schema: CompiledSchema, step: ValidationStep) -> None:
        # This response applies if locating the error exceeds the time or memory limit.
        if step is ValidationStep.EXPLAIN_VIOLATION:
            provisional = schema.create_invalid_result(violation, TOO_COMPLEX_MESSAGE)
            _send_response(WorkerResponse(is_final=False, result=provisional))

    result = validate_against_versions(schemas, payload, report_violation)
    errors = []
    if task.max_errors and result.reason is violation:
        _send_response(WorkerResponse(is_final=False, result=result))
        errors = schemas[0].list_errors(payload, task.max_errors, task.reveal)
    return WorkerResponse(is_final=True, result=result, errors=errors)


def _find_sensitive_pointers(task: SensitiveFieldTask, payload: bytes) -> WorkerResponse:
    document = msgspec.json.decode(payload)
    pointers = find_sensitive_pointers(task.definitions, document, task.payload_pointer)
    return WorkerResponse(is_final=True, sensitive_pointers=pointers)


def _find_duplicate_key(task: DuplicateKeyTask, payload: bytes) -> WorkerResponse:
    try:
        scan_keys(payload)
    except BodyDecodeError as error:
        return WorkerResponse(is_final=True, result=error.create_result(task.type_name))
    return WorkerResponse(is_final=True)


def _run_request(header: bytes) -> WorkerResponse:
    cpu_seconds, memory_limit, task_size, payload_size = REQUEST_HEADER.unpack(header)
    _set_memory_limit(memory_limit + _MEMORY_PER_SCHEMA_BYTE * task_size)
    task = _decode_task(sys.stdin.buffer.read(task_size))
    payload = sys.stdin.buffer.read(payload_size)
    # Compilation does not count toward the time limit.
    schemas = [_compile_cached(definition) for definition in task.definitions]
    # SIGPROF terminates the process, which is the only way to interrupt jsonschema-rs.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    if isinstance(task, ValidationTask):
        response = _validate_payload(task, schemas, payload)
    elif isinstance(task, DuplicateKeyTask):
        response = _find_duplicate_key(task, payload)
    else:
        response = _find_sensitive_pointers(task, payload)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return response


def main() -> None:
    """Run the tasks that arrive on standard input until it is closed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)
    # A busy worker does not read its input, so it checks whether the gate was killed.
    parent_pid = os.getppid()
    signal.signal(signal.SIGVTALRM, lambda *_: os.getppid() == parent_pid or os._exit(0))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2, 0.2)
    try:
        while len(header := sys.stdin.buffer.read(REQUEST_HEADER.size)) == REQUEST_HEADER.size:
            _send_response(_run_request(header))
    except BaseException as error:
        # Native code reports a failed allocation of a Python object as a panic or a SystemError.
        if isinstance(error, MemoryError | SystemError) or type(error).__name__ == "PanicException":
            os.abort()  # The same exit status as a failed allocation in Rust.
        raise


if __name__ == "__main__":
    main()
