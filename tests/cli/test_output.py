"""The output of every command is complete, or the exit code reports the failure."""

import os
import signal
import subprocess

import pytest

from testkit.gate_process import COMMAND


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--version"], ["dlq", "--help"], ["init", "project"]])
def test_write_failure_exits_2_and_names_cause(tmp_path, arguments, unbuffered):
    with open("/dev/full", "wb") as full_device:
        result = subprocess.run(
            [COMMAND, *arguments],
            stdout=full_device,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert (result.returncode, result.stderr) == (
        2,
        b"cannot write the output: No space left on device\n",
    )


def test_closed_stdout_exits_2():
    result = subprocess.run(["sh", "-c", '"$0" --version >&-', COMMAND], capture_output=True)
    assert (result.returncode, result.stderr) == (
        2,
        b"cannot write the output: Bad file descriptor\n",
    )


def test_closed_pipe_exits_141_without_message():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = subprocess.run([COMMAND, "--version"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")
