"""Compiles `.proto` sources to bundles, in a child process."""

import contextlib
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from proxy.schemas.base import SchemaError
from proxy.schemas.protobuf.descriptors import (
    RULES_FILE_NAME,
    is_built_in,
    load_built_in_file,
)

type CompiledFiles = dict[str, bytes | str]
"""The bundle of each root, or its error message."""

_DIRECTORY_PREFIX = "amqp-gate-protoc-"
_POLL_SECONDS = 0.002
_CACHE_BYTES = 8 << 20
_ERROR_LINE = re.compile(r"^(?:sources/)?(.+?):(\d+):\d+: (?!warning:)(.*)", re.MULTILINE)

_cache = LRUCache[bytes, CompiledFiles](
    _CACHE_BYTES, getsizeof=lambda results: sum(map(len, results.values()))
)


def is_safe_path(name: str) -> bool:
    """Return whether `name` stays within the directory to which it is relative."""
    return name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))


class CompileJob(NamedTuple):
    """`roots` to compile, which may import `sources`, `descriptors` and the built-in files."""

    sources: Mapping[str, bytes]
    roots: Sequence[str]
    descriptors: Sequence[FileDescriptorProto] = ()

    def compute_cache_key(self) -> bytes:
        """Return a digest of the whole job."""
        descriptors = FileDescriptorSet(file=self.descriptors).SerializeToString()
        content = msgspec.msgpack.encode((self.sources, self.roots, descriptors))
        return hashlib.sha256(content).digest()

    def write_files(self, directory: Path) -> None:
        """Create `directory` with the input of `protoc_process`. Raises OSError."""
        directory.mkdir()
        for name, source in self.sources.items():
            if is_safe_path(name) and not is_built_in(name):
                (path := directory / "sources" / name).parent.mkdir(parents=True, exist_ok=True)
                # protoc does not end a comment at a lone carriage return.
                path.write_bytes(b"\n".join(source.splitlines()))
        imports = FileDescriptorSet(file=self.descriptors)
        if any(RULES_FILE_NAME.encode() in source for source in self.sources.values()) or any(
            RULES_FILE_NAME in file.dependency for file in self.descriptors
        ):
            imports.file.append(load_built_in_file(RULES_FILE_NAME))
        (directory / "descriptors.binpb").write_bytes(imports.SerializeToString())
        (directory / "roots.json").write_text(json.dumps(self.roots))


def iter_compile_steps(jobs: Sequence[CompileJob]) -> Generator[None, None, list[CompiledFiles]]:
    """Return the result of each job. One process compiles all jobs that are not cached.

    Yields at short intervals, so that an asynchronous caller can return to the event loop. Raises
    SchemaError if the compiler cannot run.
    """
    keys = [job.compute_cache_key() for job in jobs]
    results = {key: cached for key in keys if (cached := _cache.get(key))}
    if pending := {key: job for key, job in zip(keys, jobs, strict=True) if key not in results}:
        try:
            with _create_temporary_directory() as directory:
                results |= yield from _compile_jobs(pending, Path(directory))
        except OSError as error:
            raise SchemaError(
                f"{jobs[0].roots[0]}: cannot run the Protobuf compiler: {error}"
            ) from None
    return [results[key] for key in keys]


def _compile_jobs(
    jobs: Mapping[bytes, CompileJob], directory: Path
) -> Generator[None, None, dict[bytes, CompiledFiles]]:
    """Compile `jobs` in `directory`, and cache each result under the key of its job."""
    for key, job in jobs.items():
        job.write_files(directory / key.hex())
        yield None
    exit_status = yield from _run_compiler(directory)
    results: dict[bytes, CompiledFiles] = {}
    for key, job in jobs.items():
        files = results[key] = {}
        for index, name in enumerate(job.roots):
            files[name] = _read_result(directory / key.hex() / str(index), name, exit_status)
            yield None
        shutil.rmtree(directory / key.hex())
        if exit_status == 0 and _cache.getsizeof(files) <= _CACHE_BYTES:
            _cache[key] = files
    return results


def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX)
    except OSError:
        # The only writable directory in a container with a read-only root file system.
        return tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, dir="/dev/shm")


def _run_compiler(directory: Path) -> Generator[None, None, int]:
    command = [sys.executable, "-P", "-m", "proxy.registry.protobuf.protoc_process"]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL_SECONDS)
                yield None
        finally:
            process.kill()


def _read_result(output_stem: Path, name: str, exit_status: int) -> bytes | str:
    output_file, log_file = output_stem.with_suffix(".binpb"), output_stem.with_suffix(".log")
    if output_file.exists():
        return output_file.read_bytes()
    log = log_file.read_text(errors="replace") if log_file.exists() else ""
    if match := _ERROR_LINE.search(log):
        return f"{match[1]}:{match[2]}: {match[3]}"
    cause = log.strip().rpartition("\n")[2] or f"the compiler exited with status {exit_status}"
    return f"{name}: {cause.removeprefix('sources/').removeprefix(f'{name}: ')}"


def get_bundle(results: CompiledFiles, name: str) -> bytes:
    """Return the bundle of the root `name`. Raises SchemaError if it did not compile."""
    if isinstance(result := results[name], str):
        raise SchemaError(result)
    return result


def compile_job(job: CompileJob) -> CompiledFiles:
    """Run `iter_compile_steps` to completion for one job."""
    steps = iter_compile_steps([job])
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            results: CompiledFiles = stop.value[0]
            return results
