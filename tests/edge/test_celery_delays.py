"""Celery tasks with a countdown, which go to another exchange if the queues are quorum queues."""

import kombu
import pytest
from amqp.exceptions import MessageNacked
from celery import Celery
from kombu.transport import native_delayed_delivery

from tests.environment import DEAD_LETTER


def test_exchange_guard_validates_task_with_countdown_on_quorum_queue(environment, edge):
    environment.write_schema("add", {"items": [{"items": {"type": "integer"}}]})
    guard = {"name": "out", "exchange": "tasks", "routing_key": "math.*", "format": "celery"}
    edge.start_gate({**guard, "dead_letter": DEAD_LETTER})
    exchange, arguments = kombu.Exchange("tasks", "topic"), {"x-queue-type": "quorum"}
    queues = [
        kombu.Queue(name, exchange, f"{name}.task", queue_arguments=arguments)
        for name in ("math", "other")
    ]
    with kombu.Connection(environment.url) as connection:
        native_delayed_delivery.declare_native_delayed_delivery_exchanges_and_queues(
            connection, "classic"
        )
        for queue in queues:
            queue.bind(connection).declare()
            native_delayed_delivery.bind_queue_to_native_delayed_delivery_exchange(
                connection, queue
            )
    with Celery(broker=edge.url, set_as_current=False) as app:
        app.conf.update(task_queues=queues, task_default_queue="math", task_publish_retry=False)
        app.conf.broker_transport_options = {"confirm_publish": True}
        with pytest.raises((kombu.exceptions.OperationalError, MessageNacked)) as error_info:
            app.send_task("add", ["1", "2"], queue="math", countdown=1)
        assert isinstance(error_info.value.__cause__ or error_info.value, MessageNacked)
        app.send_task("add", [3, 4], queue="math", countdown=1)
        app.send_task("unregistered", queue="other", countdown=1)
    [(method, _, body)] = environment.consume_messages("math", 1)
    assert (method.exchange, body[:7]) == ("celery_delayed_delivery", b"[[3, 4]")
    environment.wait_for_depth("other", 1)
