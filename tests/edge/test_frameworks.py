"""Producers and workers that declare their own topology, with only their URL changed."""

import queue

import amqp
import kombu
import pytest
from babelqueue import BabelQueue
from celery import Celery
from celery.contrib.testing.worker import start_worker

from tests.environment import DEAD_LETTER, ORDER_SCHEMA


def make_guards(queue_name, preset):
    shared_settings = {"format": preset, "dead_letter": DEAD_LETTER}
    exchange_guard = {"name": "out", "exchange": "", "routing_key": queue_name, **shared_settings}
    return exchange_guard, {"name": "in", "queue": queue_name, **shared_settings}


def test_celery_producer_and_worker_are_validated_by_edge(environment, edge):
    integer_array = {"items": {"type": "integer"}}
    environment.write_schema("add", {"items": [integer_array]})
    gate = edge.start_gate(*make_guards("celery", "celery"))
    options = {"broker_transport_options": {"confirm_publish": True}, "set_as_current": False}
    options |= {"worker_hijack_root_logger": False, "worker_redirect_stdouts": False}
    executed_tasks = queue.Queue()
    with (
        Celery(broker=edge.url, backend="rpc://", **options) as app,
        Celery(broker=environment.url, **options) as direct_app,
    ):

        @app.task(name="add", shared=False)
        def add_numbers(a, b):
            executed_tasks.put(a)
            return a + b

        with pytest.raises(kombu.exceptions.OperationalError) as error_info:
            add_numbers.delay("1", "2")
        assert isinstance(error_info.value.__cause__, amqp.exceptions.MessageNacked)
        direct_app.send_task("add", ["3", "4"])
        with start_worker(app, perform_ping_check=False, loglevel=None, shutdown_timeout=30):
            assert add_numbers.delay(5, 6).get(timeout=30) == 11
    assert (list(executed_tasks.queue), len(environment.consume_messages("orders.dead", 1))) == (
        [5],
        1,
    )
    assert gate.get_metric("messages_total", route="out", outcome="refused") == 4, (
        "Celery makes 4 publish attempts"
    )


def test_babelqueue_producer_and_worker_are_validated_by_edge(environment, edge):
    environment.write_schema("created", ORDER_SCHEMA)
    edge.start_gate(*make_guards("default", "babelqueue"))
    app, direct_app, received_ids = BabelQueue(edge.url), BabelQueue(environment.url), []
    app.register("created", lambda data, meta: received_ids.append(data["id"]))
    direct_app.publish("created", {"id": 1})
    environment.wait_for_depth("default", 1)
    app.publish("created", {"id": 2})
    app.publish("created", {"id": 3, "amount": 1})
    assert (app.consume(max_messages=1, handle_signals=False), received_ids) == (1, [3])
    for client in (app, direct_app):
        client.transport.close()
    routes = [
        properties.headers["x-gate-route"]
        for _, properties, _ in environment.consume_messages("orders.dead", 2)
    ]
    assert (sorted(routes), environment.get_queue_depth("default")) == (["in", "out"], 0)
