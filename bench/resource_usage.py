"""The CPU time and memory of a process and its children. Linux only."""

import collections
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


def list_process_tree(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def get_cpu_seconds(pids: list[int]) -> float:
    """Return the CPU time of all threads, in nanosecond resolution; /proc has only 10 ms."""
    # The id that clock_getcpuclockid(3) gives, which Python does not wrap.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def get_tree_cpu_seconds(pid: int) -> float:
    """Return the CPU time of the process tree, including children that have exited."""
    cpu_times = psutil.Process(pid).cpu_times()
    return (
        get_cpu_seconds(list_process_tree(pid))
        + cpu_times.children_user
        + cpu_times.children_system
    )


def get_peak_rss_mib(pid: int) -> float:
    statuses = (
        Path(f"/proc/{process_id}/status").read_text() for process_id in list_process_tree(pid)
    )
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


@contextmanager
def record_profile(pid: int, file: Path) -> Iterator[None]:
    """Write py-spy's folded stacks to `file`, and print the lines with the most samples."""
    command = [Path(sys.executable).with_name("py-spy"), "record", f"--pid={pid}", "--rate=500"]
    command += ["--nonblocking", "--format=raw", f"--output={file}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as profiler:
        if not profiler.stdout.readline():
            raise RuntimeError("py-spy could not attach")
        try:
            yield
        finally:
            profiler.send_signal(signal.SIGINT)
            profiler.communicate()
    samples: collections.Counter[str] = collections.Counter()
    for line in file.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        samples[stack.rpartition(";")[2]] += int(count)
    for location, count in samples.most_common(25):
        print(f"{count / samples.total():7.1%}  {location}")
