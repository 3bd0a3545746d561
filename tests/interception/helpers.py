"""Live traffic and topology snapshots for the tests of `attach` and `detach`."""

import contextlib
import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pika

from testkit.polling import wait_until
from tests.environment import get_order_ids, make_order, make_route

SWITCH, TAP = "amqp-gate.orders.inbound.switch", "amqp-gate.orders.inbound.tap"


def make_intercepting_route(**changes):
    defaults = {"intercept": "orders", "exchange": "orders.checked", "unroutable": "drop"}
    return make_route(bind=None, **defaults | changes)


def start_intercepting_gate(environment, **changes):
    broker = {"management_url": environment.management_url}
    return environment.start_gate(broker=broker, routes=[make_intercepting_route(**changes)])


def get_broker_variables(environment):
    return os.environ | {
        "AMQP_URL": environment.url,
        "AMQP_MANAGEMENT_URL": environment.management_url,
    }


def list_bindings(environment, source=None):
    """Return sorted (source, destination, key, arguments) tuples, without the default exchange."""
    return sorted(
        (item["source"], item["destination"], item["routing_key"], json.dumps(item["arguments"]))
        for item in environment.rabbitmq.call_management_api("GET", "bindings", environment.vhost)
        if item["source"] and source in (None, item["source"])
    )


def list_exchanges(environment):
    exchanges = environment.rabbitmq.call_management_api("GET", "exchanges", environment.vhost)
    return {exchange["name"] for exchange in exchanges}


def assert_succeeded(completed):
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


class Traffic:
    """Publishes orders in a thread. `cases` holds (routing key, headers, expected queues)."""

    def __init__(self, environment, cases, exchange="orders"):
        self._environment, self._cases, self._exchange = environment, cases, exchange
        self._expected_ids = {queue: [] for *_, queues in cases for queue in queues}
        self._confirmed_count = 0
        self._stop_event = threading.Event()

    @contextlib.contextmanager
    def publish_continuously(self):
        """On exit, assert that each queue has each of its messages exactly once."""
        with ThreadPoolExecutor(1) as pool:
            publisher = pool.submit(self._publish_orders)
            try:
                self.wait_for_messages()
                yield self
                self.wait_for_messages()
            finally:
                self._stop_event.set()
                publisher.result()
        for queue, expected_ids in self._expected_ids.items():
            messages = self._environment.consume_messages(queue, len(expected_ids))
            assert sorted(get_order_ids(messages)) == expected_ids, queue

    def wait_for_messages(self):
        expected_count = self._confirmed_count + 3 * len(self._cases)
        wait_until(lambda: self._confirmed_count > expected_count, "more confirms")

    def _publish_orders(self):
        with pika.BlockingConnection(pika.URLParameters(self._environment.url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for order_id, (key, headers, queues) in enumerate(itertools.cycle(self._cases)):
                if self._stop_event.wait(0.01):
                    return
                properties = pika.BasicProperties(type="order.created", headers=headers)
                channel.basic_publish(self._exchange, key, make_order(order_id), properties)
                for queue in queues:
                    self._expected_ids[queue].append(order_id)
                self._confirmed_count += 1


def bind_three_queues(environment):
    """Bind three queues to the topic exchange `orders`, and return the traffic for them."""
    for queue, key in (("billing", "order.*"), ("audit", "#"), ("shipping", "*.eu")):
        environment.bind_queue(queue, key=key)
    return Traffic(
        environment,
        [
            ("order.eu", None, ["billing", "audit", "shipping"]),
            ("order.us", None, ["billing", "audit"]),
            ("", None, ["audit"]),
        ],
    )
