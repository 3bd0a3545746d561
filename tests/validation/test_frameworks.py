"""Messages from the real frameworks, through a real broker."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from testkit.polling import wait_until
from tests.environment import ORDER_SCHEMA, make_route
from tests.validation import celery_app
from tests.validation.helpers import INVALID_ORDER, VALID_ORDER


def make_task_schema(*schemas):
    return {"items": [{"items": list(schemas), "minItems": len(schemas)} if schemas else {}]}


def test_celery_worker_runs_valid_tasks_chord_and_retry(environment):
    from celery import chord

    environment.write_schema("shop.add", make_task_schema({"type": "integer"}, {"type": "integer"}))
    environment.write_schema("shop.total", make_task_schema({"type": "array"}))
    environment.write_schema("shop.flaky", make_task_schema())
    environment.bind_queue("tasks")
    gate = environment.start_gate(routes=[make_route(format="celery")])
    app = celery_app.make_app(environment.url, environment.directory)
    add_task, total_task, flaky_task = (
        app.tasks[f"shop.{name}"] for name in ("add", "total", "flaky")
    )
    worker_environment = {**os.environ, "SHOP_BROKER": environment.url, "C_FORCE_ROOT": "1"}
    worker = subprocess.Popen(
        [sys.executable, celery_app.__file__], cwd=environment.directory, env=worker_environment
    )
    try:
        invalid_task = add_task.delay("one", "two")
        results = [
            add_task.delay(1, 2),
            add_task.apply_async((3, 4), compression="gzip"),
            chord([add_task.s(1, 1), add_task.s(2, 2)], app=app)(total_task.s()),
            flaky_task.delay(),
        ]
        wait_until(lambda: all(result.ready() for result in results), "the tasks' results", 90)
        assert [result.result for result in results] == [3, 7, 6, 1]
    finally:
        worker.kill()
        worker.wait()
        app.close()
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)
    assert (properties.headers["id"], invalid_task.state) == (invalid_task.id, "PENDING")
    wait_until(
        lambda: gate.get_metric("messages_total", type="shop.total", outcome="forwarded") == 1
    )
    assert gate.get_metric("messages_total", type="shop.add", outcome="forwarded") == 4
    # The worker publishes a retry to the target exchange, which bypasses the gate.
    assert gate.get_metric("messages_total", type="shop.flaky", outcome="forwarded") == 1


def test_babelqueue_sdk_publishes_and_consumes_through_gate(environment):
    from babelqueue import BabelQueue

    environment.write_schema("urn:shop:order", ORDER_SCHEMA)
    for queue in ("orders.inbound", "work"):
        environment.channel.queue_declare(queue, durable=True)
    environment.start_gate(
        routes=[make_route(format="babelqueue", bind=None, exchange=None, to_queue="work")]
    )
    app, received = BabelQueue(environment.url, queue="work"), []
    app.register("urn:shop:order", lambda data, meta: received.append(data))
    for payload in (INVALID_ORDER, VALID_ORDER):
        app.publish("urn:shop:order", payload, queue="orders.inbound")
    [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
    assert json.loads(body)["data"] == INVALID_ORDER
    assert properties.headers["x-gate-error"] == "/amount: minimum: must be at least 0"
    environment.wait_for_depth("work", 1)
    app.consume(max_messages=1)
    app.transport.close()
    assert received == [VALID_ORDER]


@pytest.mark.parametrize("binding", ["rabbitmq", "amqp"])
def test_cloudevents_sdk_messages_are_validated_in_binary_and_structured_mode(environment, binding):
    from cloudevents.core.v1.event import CloudEvent

    sdk = importlib.import_module(f"cloudevents.core.bindings.{binding}")
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(format="cloudevents")])
    expected_bodies = {"billing": [], "orders.dead": []}
    for queue, payload in (("billing", VALID_ORDER), ("orders.dead", INVALID_ORDER)):
        for data in (payload, json.dumps(payload).encode()):
            attributes = {"type": "order.created", "source": "/shop", "id": "1"}
            event = CloudEvent(attributes | {"datacontenttype": "application/json"}, data)
            for encoded in (sdk.to_binary_event(event), sdk.to_structured_event(event)):
                if binding == "amqp":
                    body, headers = encoded.application_data, encoded.application_properties
                    content_type = encoded.properties["content-type"]
                else:
                    body, headers, content_type = (
                        encoded.body,
                        encoded.headers,
                        encoded.content_type,
                    )
                environment.publish_message(
                    body, type=None, headers=headers, content_type=content_type
                )
                expected_bodies[queue].append(body)
    for queue, bodies in expected_bodies.items():
        assert [body for _, _, body in environment.consume_messages(queue, 4)] == bodies
    assert gate.get_metric("rejects_total", type="order.created", reason="schema_violation") == 4
