"""Guards accept a framework's own replies and control messages."""

import json

import pytest

from testkit.polling import wait_until
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message, receive_messages

NESTJS_REPLIES = [
    ({"response": {"price": 1}, "isDisposed": True}, True),
    ({"err": None, "response": {"refusal": 1}}, True),
    ({"err": {"status": "error"}, "isDisposed": True}, True),
    ({"isDisposed": True}, True),
    ({"price": 1}, True),
    ({"response": {}, "isDisposed": True}, False),
    ({"err": "", "response": {}}, False),
    ({"cost": 1}, False),
]
CELERY_REPLIES = [
    ({"status": "SUCCESS", "result": {"price": 1}}, True),
    ({"status": "FAILURE", "result": {"exc_type": "KeyError"}}, True),
    ({"status": "SUCCESS", "result": {}}, False),
]
EASYNETQ_REPLIES = [(b"", True), ({"price": 1}, True), ({}, False)]


@pytest.mark.parametrize(
    ("preset", "replies"),
    [("nestjs", NESTJS_REPLIES), ("celery", CELERY_REPLIES), ("easynetq", EASYNETQ_REPLIES)],
)
def test_rpc_guard_validates_payload_of_reply(environment, edge, preset, replies):
    environment.write_schema("request", {})
    environment.write_schema("unlisted", {})
    environment.write_schema("priced", {"required": ["price"]})
    environment.write_schema("refused", {"required": ["refusal"]})
    environment.channel.queue_declare("replies", durable=True)
    rpc = {"replies": {"request": ["priced", "refused"]}}
    edge.start_gate({**EXCHANGE_GUARD, "format": preset, "rpc": rpc})
    calls = [("request", *reply) for reply in replies]
    if preset != "easynetq":
        calls.append(("unlisted", {"response": {}, "status": "SUCCESS", "result": {}}, True))
    caller, expected = edge.open_channel(confirms=True), []
    reply_properties = {"type": None}
    if preset == "easynetq":
        reply_properties = {"type": "priced, Shop", "headers": {"IsFaulted": True}}
    for index, (name, reply, is_valid) in enumerate(calls):
        request = json.dumps({"pattern": name, "data": {}})
        properties = {"type": name, "headers": {"task": name}, "reply_to": "replies"}
        publish_message(caller, request, correlation_id=str(index), **properties)
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        publish_message(
            environment.channel, body, "", "replies", correlation_id=str(index), **reply_properties
        )
        expected.append(body if is_valid else "schema_violation")
    assert [
        properties.headers["x-gate-reason"] if properties.type == "amqp-gate.error" else body
        for _, properties, body in receive_messages(caller, "replies", len(calls))
    ] == expected


def test_debezium_tombstone_is_confirmed_and_forwarded(environment, edge):
    environment.write_schema("orders", {"required": ["id"]})
    edge.start_gate({**EXCHANGE_GUARD, "format": "debezium"})
    sink, bodies = edge.open_channel(confirms=True), [b'{"payload": {"id": 1}}', b"default"]
    for body in bodies:
        publish_message(sink, body, type=None)
    assert [body for _, _, body in environment.consume_messages("billing", 2)] == bodies


def test_dramatiq_worker_runs_only_valid_messages(environment, edge):
    import dramatiq
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    schema = {
        "properties": {
            "args": {"items": {"type": "integer"}},
            "kwargs": {"additionalProperties": {"type": "integer"}},
        }
    }
    environment.write_schema("add", schema)
    edge.start_gate({**QUEUE_GUARD, "queue": "tasks", "format": "dramatiq"})
    broker, sums = RabbitmqBroker(url=edge.url, confirm_delivery=True), []
    actor = dramatiq.actor(
        lambda x, y: sums.append(x + y), actor_name="add", queue_name="tasks", broker=broker
    )
    invalid_message = actor.send("a", y="b")
    actor.send(1, 2)
    actor.send(x=3, y=4)
    actor.send_with_options(args=(5, 6), delay=10)
    worker = dramatiq.Worker(broker, worker_threads=1, worker_timeout=50)
    worker.start()
    try:
        [(_, properties, body)] = environment.consume_messages("orders.dead", 1)
        wait_until(lambda: len(sums) == 3)
    finally:
        worker.stop()
        broker.close()
    assert sums == [3, 7, 11]
    assert (body, properties.headers["x-gate-reason"]) == (
        invalid_message.encode(),
        "schema_violation",
    )
