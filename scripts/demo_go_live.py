"""The part of `make demo` that takes a live exchange from no schemas to enforcement."""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pika
from pika.adapters.blocking_connection import BlockingChannel

from proxy.broker import topology_spec
from proxy.config.loader import load_settings
from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until


def print_step(text: str) -> None:
    print(f"\n== {text}", flush=True)


def get_queue_depth(channel: BlockingChannel, queue: str) -> int:
    return channel.queue_declare(queue, passive=True).method.message_count


def delete_topology(channel: BlockingChannel, file: Path, consumer_queue: str) -> None:
    """Delete `consumer_queue`, and each queue and exchange of the route in `file`."""
    settings = load_settings(file)
    [route] = settings.routes
    channel.queue_delete(consumer_queue)
    for entity in (
        *topology_spec.build_required_topology(route, settings).list_entities(),
        topology_spec.build_switch_exchange(route),
    ):
        if isinstance(entity, topology_spec.Queue):
            channel.queue_delete(entity.name)
        elif isinstance(entity, topology_spec.Exchange):
            channel.exchange_delete(entity.name)


def run_go_live_demo(stack: contextlib.ExitStack, channel: BlockingChannel, exchange: str) -> None:
    """Attach a gate to `exchange` under traffic. Reads AMQP_URL and AMQP_MANAGEMENT_URL."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    file, consumer_queue = directory / "my-gate" / "gate.yaml", f"{exchange}.billing"
    order_ids = itertools.count()

    def publish_order(**fields: object) -> None:
        body = json.dumps({"order_id": next(order_ids), **fields})
        channel.basic_publish(exchange, "eu", body, pika.BasicProperties(type="order.created"))

    def run_under_traffic(*arguments: str) -> None:
        print_step(f"amqp-gate {' '.join(arguments)}")
        with subprocess.Popen([COMMAND, *arguments], cwd=directory) as process:
            while process.poll() is None:
                publish_order(amount=int.from_bytes(os.urandom(2)))
                channel.connection.sleep(0.01)
        if process.returncode:
            raise RuntimeError(f"amqp-gate {arguments[0]} exited with {process.returncode}")

    print_step(f"A producer keeps publishing to {exchange}, which has no schemas")
    channel.exchange_declare(exchange, "topic", durable=True)
    stack.callback(channel.exchange_delete, exchange)
    channel.queue_declare(consumer_queue, durable=True)
    stack.callback(channel.queue_delete, consumer_queue)
    channel.queue_bind(consumer_queue, exchange, "#")

    config = "-c", "my-gate/gate.yaml"
    run_under_traffic("init", "my-gate", "--exchange", exchange)
    stack.callback(delete_topology, channel, file, consumer_queue)
    print_step("amqp-gate run -c my-gate/gate.yaml &")
    gate = stack.enter_context(GateProcess(file)).wait_for_endpoint()
    run_under_traffic("attach", *config, "--yes")
    run_under_traffic("infer", *config, "-o", "my-gate/schemas", "--count", "100")

    print_step("With mode: enforce in the file, an order without an amount is dead-lettered")
    file.write_text(file.read_text().replace("mode: observe", "mode: enforce"))
    wait_until(lambda: gate.get_metric("route_info", mode="enforce"))
    publish_order()
    wait_until(lambda: get_queue_depth(channel, f"{exchange}.dead"))
    run_under_traffic("detach", *config, "--yes")

    published_count = next(order_ids)
    delivered_count = get_queue_depth(channel, consumer_queue)
    dead_letter_count = get_queue_depth(channel, f"{exchange}.dead")
    print_step(
        f"Published: {published_count}, delivered: {delivered_count},"
        f" dead-lettered: {dead_letter_count}"
    )
    if delivered_count + dead_letter_count != published_count:
        raise RuntimeError("messages were lost or duplicated")
