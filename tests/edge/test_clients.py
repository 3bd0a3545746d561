"""Four client libraries connect through the edge. Every seventh message is invalid."""

import asyncio
import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import aio_pika
import amqp
import kombu
import pika
import pytest

from testkit.polling import wait_until
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message, receive_messages
from tests.environment import get_order_ids, make_invalid_order, make_order

MESSAGE_COUNT = 1000
BODIES = [
    make_order(number) if number % 7 else make_invalid_order(number)
    for number in range(MESSAGE_COUNT)
]
VALID_IDS = [number for number in range(MESSAGE_COUNT) if number % 7]
INVALID_IDS = [number for number in range(MESSAGE_COUNT) if not number % 7]


class PikaClient:
    def publish_orders(self, url):
        nacked_ids = []
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for number, body in enumerate(BODIES):
                try:
                    publish_message(channel, body)
                except pika.exceptions.NackError:
                    nacked_ids.append(number)
        return nacked_ids

    def consume_orders(self, url):
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            messages = receive_messages(channel, "billing", len(VALID_IDS))
            channel.basic_ack(messages[-1][0].delivery_tag, multiple=True)
        return get_order_ids(messages)

    def consume_then_kill(self, url, count, kill_gate):
        """Consume and ack `count` messages, then call `kill_gate` while still connected."""
        channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
        channel.basic_qos(prefetch_count=100)
        received_ids = []
        for method, _, body in channel.consume("billing", inactivity_timeout=30):
            received_ids.append(json.loads(body)["id"])
            channel.basic_ack(method.delivery_tag, multiple=True)
            if len(received_ids) == count:
                break
        kill_gate()
        with contextlib.suppress(pika.exceptions.AMQPError):
            channel.connection.close()
        return received_ids


class AioPikaClient:
    def publish_orders(self, url):
        async def publish_concurrently():
            async with await aio_pika.connect(url) as connection:
                exchange = await (await connection.channel()).get_exchange("orders")
                messages = [aio_pika.Message(body, type="order.created") for body in BODIES]
                publishes = (exchange.publish(message, "order.eu") for message in messages)
                return await asyncio.gather(*publishes, return_exceptions=True)

        outcomes = enumerate(asyncio.run(publish_concurrently()))
        return [
            index
            for index, outcome in outcomes
            if isinstance(outcome, aio_pika.exceptions.DeliveryError)
        ]

    def consume_orders(self, url):
        return self.consume_then_kill(url, len(VALID_IDS), None)

    def consume_then_kill(self, url, count, kill_gate):
        received_ids, killed = [], False

        async def run_consumer():
            nonlocal killed
            async with await aio_pika.connect(url) as connection:
                channel = await connection.channel()
                await channel.set_qos(20)
                async with (await channel.get_queue("billing")).iterator() as messages:
                    async for message in messages:
                        received_ids.append(json.loads(message.body)["id"])
                        await message.ack()
                        if len(received_ids) == count:
                            break
                    if kill_gate:
                        kill_gate()
                        killed = True

        try:
            asyncio.run(run_consumer())
        except Exception:
            # Closing on a lost connection raises one of several errors, a bare Exception included.
            if not killed:
                raise
        assert len(received_ids) == count
        return received_ids


class KombuClient:
    def publish_orders(self, url):
        nacked_ids = []
        with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
            producer = connection.Producer()
            for number, body in enumerate(BODIES):
                try:
                    producer.publish(body, "order.eu", exchange="orders", type="order.created")
                except amqp.exceptions.MessageNacked:
                    nacked_ids.append(number)
        return nacked_ids

    def consume_orders(self, url):
        received_ids = []
        queue = kombu.Queue("billing", no_declare=True)

        def on_message(message):
            received_ids.append(json.loads(message.body)["id"])

        with (
            kombu.Connection(url) as connection,
            connection.Consumer(queue, on_message=on_message, no_ack=True),
        ):
            while len(received_ids) < len(VALID_IDS):
                connection.drain_events(timeout=30)
        return received_ids

    def consume_then_kill(self, url, count, kill_gate):
        received_ids = []

        def on_message(message):
            received_ids.append(json.loads(message.body)["id"])
            message.ack()

        connection, queue = kombu.Connection(url), kombu.Queue("billing", no_declare=True)
        connection.Consumer(queue, on_message=on_message, prefetch_count=100).consume()
        while len(received_ids) < count:
            connection.drain_events(timeout=30)
        kill_gate()
        connection.collect()
        return received_ids


class AmqplibClient:
    def __init__(self, directory):
        self.directory = directory

    def run_script(self, *arguments):
        command = ["node", "client.js", *map(str, arguments)]
        return json.loads(subprocess.check_output(command, cwd=self.directory, timeout=90))

    def publish_orders(self, url):
        return self.run_script("publish", url, MESSAGE_COUNT)

    def consume_orders(self, url):
        return self.run_script("consume", url, len(VALID_IDS))

    def consume_then_kill(self, url, count, kill_gate):
        command = ["node", "client.js", "consume-and-wait", url, str(count)]
        with subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE) as process:
            received_ids = json.loads(process.stdout.readline())
            kill_gate()
        return received_ids


@pytest.fixture(params=[PikaClient, AioPikaClient, KombuClient, AmqplibClient])
def client(request, tmp_path):
    if request.param is not AmqplibClient:
        return request.param()
    if not shutil.which("node"):
        pytest.skip("Node is not installed")
    source, ignored = Path(__file__).with_name("node"), shutil.ignore_patterns("node_modules")
    directory = shutil.copytree(source, tmp_path / "node", ignore=ignored)
    install_command = [
        "npm",
        "ci",
        "--prefer-offline",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
    ]
    subprocess.run(install_command, cwd=directory, check=True, timeout=120)
    return AmqplibClient(directory)


def test_only_invalid_messages_are_nacked_or_withheld_from_consumer(environment, edge, client):
    gate = edge.start_gate(EXCHANGE_GUARD, QUEUE_GUARD)
    assert client.publish_orders(edge.url) == INVALID_IDS
    assert (
        sorted(get_order_ids(environment.consume_messages("billing", len(VALID_IDS)))) == VALID_IDS
    )
    assert gate.get_metric("messages_total", route="out", outcome="forwarded") == len(VALID_IDS)
    assert gate.get_metric("messages_total", route="out", outcome="refused") == len(INVALID_IDS)
    assert gate.get_metric("rejects_total", route="out", reason="schema_violation") == len(
        INVALID_IDS
    )
    assert environment.get_queue_depth("orders.dead") == 0

    environment.publish_messages(BODIES, "orders")
    assert client.consume_orders(edge.url) == VALID_IDS
    wait_until(lambda: gate.get_metric("edge_connections") == 0)
    assert (
        get_order_ids(environment.consume_messages("orders.dead", len(INVALID_IDS))) == INVALID_IDS
    )
    assert environment.get_queue_depth("billing") == 0
    assert gate.get_metric("edge_connections_closed_total", cause="client") == 2


def test_killing_gate_during_consumption_loses_no_message(environment, edge, client):
    environment.channel.queue_delete("billing")
    environment.bind_queue(x_queue_type="quorum")
    environment.publish_messages(BODIES, "orders")
    received_ids = []
    for count in (130, 251, 200):
        received_ids += client.consume_then_kill(edge.url, count, edge.start_gate(QUEUE_GUARD).kill)
        wait_until(lambda: environment.get_consumer_count("billing") == 0)
    edge.start_gate(QUEUE_GUARD)
    channel = edge.open_channel()
    channel.basic_qos(prefetch_count=100)
    for method, _, body in channel.consume("billing", inactivity_timeout=30):
        received_ids.append(json.loads(body)["id"])
        channel.basic_ack(method.delivery_tag, multiple=True)
        if received_ids[-1] == VALID_IDS[-1]:
            break
    channel.connection.close()
    assert sorted(set(received_ids)) == VALID_IDS
    assert sorted(set(get_order_ids(environment.drain_queue("orders.dead")))) == INVALID_IDS
