import json
import os
import signal
import subprocess

import pytest

from tests.environment import make_order, make_route


def test_unbuffered_export_to_nonblocking_pipe_writes_every_line(dlq):
    dlq.declare_topology({})
    dlq.publish_dead_letters(map(make_order, range(1000)))
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    process = dlq.start_command(
        "export", stdout=write_descriptor, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    )
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        queues = [json.loads(line)["queue"] for line in pipe]
    assert (process.wait(30), queues) == (0, ["orders.dead"] * 1000)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_interrupted_export_leaves_no_file_under_final_name(environment, dlq, signal_number):
    dlq.declare_topology({})
    dlq.publish_dead_letters(map(make_order, range(100)))
    # The export stalls after the first queue, because this test holds the lock of the second.
    environment.channel.queue_declare("other.dead", durable=True)
    environment.channel.queue_declare("amqp-gate.other.dead.lock", exclusive=True)
    dead_letter = {"exchange": "other.dlx", "queue": "other.dead"}
    dlq.write_settings(
        routes=[make_route()],
        retries=[{"name": "other", "queue": "work", "dead_letter": dead_letter}],
    )
    output_path = environment.directory / "dead.jsonl"
    process = dlq.start_command("export", "-o", output_path, stderr=subprocess.PIPE)
    assert b"another dlq command" in process.stderr.readline()
    process.send_signal(signal_number)
    assert process.wait(30) != 0
    assert not output_path.exists()
    [partial_path] = output_path.parent.glob("dead.jsonl.*.partial")
    assert partial_path.stat().st_mode & 0o077 == 0
    assert signal_number == signal.SIGKILL or str(partial_path).encode() in process.stderr.read()
