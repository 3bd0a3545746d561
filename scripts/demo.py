"""`make demo`: runs the installed command on the example in config/, against a real broker."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
import warnings
from pathlib import Path

import pika
from pika.adapters.blocking_connection import BlockingChannel
from yarl import URL

from scripts.demo_go_live import delete_topology, get_queue_depth, print_step, run_go_live_demo
from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.rabbitmq_node import RabbitMqNode
from testkit.tool_installer import ROOT

ORDERS = [
    {"order_id": "A-1", "amount": 19.01, "currency": "EUR"},
    {"order_id": "A-2", "amount": 250},
    {"order_id": "A-3", "amount": 7.5, "currency": "GBP"},
]


def open_channel(stack: contextlib.ExitStack, url: str) -> BlockingChannel:
    channel = stack.enter_context(pika.BlockingConnection(pika.URLParameters(url))).channel()
    channel.confirm_delivery()
    return channel


def publish_order(channel: BlockingChannel, exchange: str, order: dict[str, object]) -> None:
    print(f"   {json.dumps(order)}")
    properties = pika.BasicProperties(type="order.created", message_id=order["order_id"])
    channel.basic_publish(exchange, "order.eu", json.dumps(order), properties)


def copy_example_config(directory: Path, prefix: str) -> Path:
    """Copy config/ to `directory`, with `prefix` in the names of its queues and exchanges."""
    file = shutil.copytree(ROOT / "config", directory / "config") / "gate.yaml"
    file.write_text(re.sub(r"((?:queue|exchange): )orders", rf"\g<1>{prefix}", file.read_text()))
    return file


def run_demo(stack: contextlib.ExitStack) -> None:
    prefix = "orders"
    if url := os.environ.get("AMQP_URL"):
        # A unique prefix avoids the queues and exchanges that this broker already has.
        prefix = f"demo-{uuid.uuid4().hex[:6]}.orders"
        print_step(f"Using the broker at AMQP_URL, under the name {prefix}")
    else:
        print_step("Starting a private RabbitMQ")
        node = stack.enter_context(RabbitMqNode())
        url, os.environ["AMQP_MANAGEMENT_URL"] = node.url, f"http://127.0.0.1:{node.http_port}"
    file = copy_example_config(Path(stack.enter_context(tempfile.TemporaryDirectory())), prefix)
    edge_port, consumer_queue = find_free_port(), f"{prefix}.billing"
    os.environ.update(AMQP_URL=url, EDGE_LISTEN=f"127.0.0.1:{edge_port}")
    channel = open_channel(stack, url)
    stack.callback(delete_topology, channel, file, consumer_queue)

    print_step("amqp-gate run -c config/gate.yaml")
    gate = stack.enter_context(GateProcess(file)).wait_for_endpoint("/readyz")
    channel.queue_declare(consumer_queue, durable=True)
    channel.queue_bind(consumer_queue, prefix, "#")

    print_step(f"A producer sends three orders to {prefix}.front. The second lacks its currency.")
    for order in ORDERS:
        publish_order(channel, f"{prefix}.front", order)
    wait_until(
        lambda: (
            (get_queue_depth(channel, consumer_queue), get_queue_depth(channel, f"{prefix}.dead"))
            == (2, 1)
        )
    )

    print_step(f"The consumer of {prefix} receives the valid orders")
    while body := channel.basic_get(consumer_queue, auto_ack=True)[2]:
        print(f"   {body.decode()}")

    print_step(
        "The invalid order is in the dead-letter queue: amqp-gate dlq list -c config/gate.yaml"
    )
    subprocess.run([COMMAND, "dlq", "list", "-c", file], check=True)

    print_step("A service that publishes the invalid order through the edge receives a nack")
    edge_url = URL(url).with_scheme("amqp").with_host("127.0.0.1").with_port(edge_port)
    try:
        publish_order(open_channel(stack, str(edge_url.with_query(None))), prefix, ORDERS[1])
    except pika.exceptions.NackError as error:
        print(f"   NackError: {error.messages[0].method.reply_text}")
    else:
        raise RuntimeError("the edge accepted an invalid publish")

    print_step("The counters at /metrics")
    for line in gate.request_endpoint("/metrics")[1].splitlines():
        if re.match(r"amqp_gate_(messages|rejects|dead_letters)_total.* [1-9]", line):
            print(f"   {line}")
    if os.environ.get("AMQP_MANAGEMENT_URL"):
        run_go_live_demo(stack, channel, f"{prefix}.live")
    else:
        print_step("Set AMQP_MANAGEMENT_URL to also see attach, infer and detach")
    print_step("Cleaning up")


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    try:
        with contextlib.ExitStack() as resources:
            run_demo(resources)
    except (pika.exceptions.AMQPError, OSError) as error:
        sys.exit(f"The demo cannot use the broker: {error!r}")
