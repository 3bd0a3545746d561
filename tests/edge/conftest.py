"""Fixtures and helpers for the edge tests."""

import contextlib

import pika
import pytest

from testkit.ports import find_free_port
from tests.environment import DEAD_LETTER

EXCHANGE_GUARD = {"name": "out", "exchange": "orders", "dead_letter": DEAD_LETTER}
QUEUE_GUARD = {"name": "in", "queue": "billing", "dead_letter": DEAD_LETTER}


class EdgeFixture:
    """Starts a gate with an edge, and opens pika connections through it."""

    def __init__(self, environment):
        self.environment, self.port = environment, find_free_port()
        self.url = self.rewrite_url(environment.url)
        self.connections = []

    def rewrite_url(self, url):
        return url.replace(f":{self.environment.rabbitmq.port}/", f":{self.port}/")

    def start_gate(self, *guards, edge=None, **sections):
        edge_settings = {"listen": f"127.0.0.1:{self.port}", "guards": guards, **(edge or {})}
        self.gate = self.environment.start_gate(edge=edge_settings, **sections)
        return self.gate

    def open_connection(self, url=None, query="heartbeat=0"):
        parameters = pika.URLParameters(f"{self.rewrite_url(url or self.url)}?{query}")
        self.connections.append(pika.BlockingConnection(parameters))
        return self.connections[-1]

    def open_channel(self, url=None, *, confirms=False):
        channel = self.open_connection(url).channel()
        if confirms:
            channel.confirm_delivery()
        return channel


def publish_message(channel, body, exchange="orders", key="order.eu", **properties):
    properties = pika.BasicProperties(**{"type": "order.created", **properties})
    channel.basic_publish(exchange, key, body, properties)


def receive_messages(channel, queue, count, **options):
    """Return `count` (method, properties, body) tuples, without acking or cancelling."""
    messages = []
    for message in channel.consume(queue, inactivity_timeout=30, **options):
        assert message[0], f"{queue} delivered {len(messages)} of {count} messages"
        messages.append(message)
        if len(messages) == count:
            break
    return messages


@pytest.fixture
def edge(environment):
    environment.bind_queue()
    yield (edge := EdgeFixture(environment))
    for gate in environment.gates:
        gate.kill()
    for connection in edge.connections:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()
