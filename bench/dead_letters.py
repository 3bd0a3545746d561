"""Times `dlq list` and `dlq replay` on a full dead-letter queue: `python -m bench.dead_letters`.

A real gate creates the dead letters, with the methods `reject` and `copy`. With default settings,
each list rotates the quorum queue: the first reads the original dead letters, and the second reads
their copies. A bare client does the same on a second queue, which receives the same dead letters.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import pika

from testkit import raw_amqp_client
from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.rabbitmq_node import RabbitMqNode

COUNT = 100_000
_SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
_BATCH_SIZE = 1000
_DEAD_LETTER_QUEUE_ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-overflow": "reject-publish",
    "x-delivery-limit": 2**31 - 1,
}
_PROJECT_DIRECTORY = Path(__file__).parent.parent


def _time_command(*command: Any) -> tuple[dict[str, float], str]:
    """A child's `ru_maxrss` would count the memory of this process, so /proc is polled."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        started, peak = time.monotonic(), 0.0
        with subprocess.Popen(
            command, stdout=output, stderr=log, cwd=_PROJECT_DIRECTORY
        ) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                if "VmHWM:" in status:
                    peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
                time.sleep(0.02)
        seconds = time.monotonic() - started
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{output.read()}{log.read()[-2000:]}")
        return {"seconds": round(seconds, 2), "peak_mib": round(peak, 1)}, output.read()


def _publish_messages(url: str, count: int) -> None:
    def encode_message(number: int) -> bytes:
        body = json.dumps({"id": number, "note": "x" * 970}).encode()
        properties = raw_amqp_client.encode_properties(
            delivery_mode=b"\x02", message_id=b"m%d" % number, type=b"order"
        )
        return raw_amqp_client.encode_publish(b"front", b"order.eu", properties, body)

    with raw_amqp_client.RawAmqpClient(url) as client:
        for start in range(0, count, _BATCH_SIZE):
            client.publish_confirmed(
                [encode_message(number) for number in range(start, min(start + _BATCH_SIZE, count))]
            )


def _measure_method(
    url: str, directory: Path, method: str, count: int
) -> dict[str, dict[str, float]]:
    schema, settings = directory / "schemas/order.json", directory / "gate.yaml"
    schema.parent.mkdir()
    schema.write_text(json.dumps({**_SCHEMA, "required": ["amount"]}))
    route = {
        "name": "orders",
        "queue": "inbound",
        "bind": [{"exchange": "front"}],
        "exchange": "orders",
        "dead_letter": {"exchange": "dlx", "queue": "dead", "method": method},
    }
    sections = {"broker": {"url": url}, "registry": {"path": "schemas"}, "routes": [route]}
    settings.write_text(json.dumps(sections))

    with pika.BlockingConnection(pika.URLParameters(f"{url}?heartbeat=0")) as connection:
        channel = connection.channel()

        def get_queue_depth(queue: str) -> int:
            return channel.queue_declare(queue, passive=True).method.message_count

        def wait_for_dead_letters() -> None:
            wait_until(
                lambda: get_queue_depth("dead") == get_queue_depth("bare") == count,
                f"{count} dead letters in each queue",
                timeout=900,
            )

        with GateProcess(settings) as gate:
            gate.wait_for_endpoint()
            channel.queue_declare("billing", durable=True, arguments={"x-queue-type": "quorum"})
            channel.queue_bind("billing", "orders", "#")
            channel.queue_declare("bare", durable=True, arguments=_DEAD_LETTER_QUEUE_ARGUMENTS)
            channel.queue_bind("bare", "dlx", "dead")
            _publish_messages(url, count)
            wait_for_dead_letters()
            gate.stop()

        results = {}
        for name in ("list", "list_again"):
            results[name], listing = _time_command(COMMAND, "dlq", "list", "-c", settings)
            if f"{count:,} dead letters" not in listing:
                raise RuntimeError(f"list did not find {count}:\n{listing}")
            results[f"bare_{name}"], rotated_count = _time_command(
                sys.executable, "-m", "bench.peers.bare_dlq_list", url, "bare"
            )
            if int(rotated_count) != count:
                raise RuntimeError(f"the bare client rotated {rotated_count} instead of {count}")
            wait_for_dead_letters()
        channel.queue_delete("bare")
        schema.write_text(json.dumps(_SCHEMA))
        results["replay"], _ = _time_command(COMMAND, "dlq", "replay", "-c", settings, "--yes")
        wait_until(
            lambda: (get_queue_depth("dead"), get_queue_depth("billing")) == (0, count),
            "each to arrive once",
        )
    return results


def measure_methods(rabbitmq: RabbitMqNode, count: int = COUNT) -> dict[str, Any]:
    """Return seconds and peak MiB, keyed like `["reject"]["replay"]["seconds"]`.

    The steps are `list`, `bare_list`, `list_again`, `bare_list_again` and `replay`.
    """
    results: dict[str, Any] = {"messages": count}
    for method in ("reject", "copy"):
        vhost = f"dead-letters-{uuid.uuid4().hex[:8]}"
        rabbitmq.call_management_api("PUT", "vhosts", vhost)
        try:
            rabbitmq.call_management_api(
                "PUT", "permissions", vhost, "guest", configure=".*", write=".*", read=".*"
            )
            with tempfile.TemporaryDirectory() as directory:
                results[method] = _measure_method(
                    rabbitmq.url + vhost, Path(directory), method, count
                )
        finally:
            rabbitmq.call_management_api("DELETE", "vhosts", vhost)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=COUNT)
    message_count = parser.parse_args().messages
    with RabbitMqNode() as node:
        print(json.dumps(measure_methods(node, message_count), indent=2))
