"""Consumers that republish a retried delivery, and the migration of the return exchange."""

import os
import subprocess
import sys

import pytest

from testkit.polling import wait_until
from testkit.rabbitmq_node import VERSION
from tests.compatibility.test_stored_formats import (
    RETURN_EXCHANGE,
    publish_stored_messages,
    read_fixture,
    released_broker,  # noqa: F401 - a fixture
    settings,  # noqa: F401 - a fixture
)
from tests.environment import make_order
from tests.relay import celery_retry_app
from tests.relay.test_retries import make_retry, reject_until_dead_lettered


def receive_delivery(environment):
    environment.wait_for_depth("labels.work", 1)
    return environment.channel.basic_get("labels.work")


def test_celery_retry_after_a_gate_retry_reaches_the_worker(environment):
    gate = environment.start_gate(retries=[make_retry()])
    environment.channel.exchange_declare("labels", "direct", durable=True)
    environment.channel.queue_bind("labels.work", "labels", "label")
    app = celery_retry_app.make_app(environment.url)
    worker = subprocess.Popen(
        [sys.executable, celery_retry_app.__file__],
        cwd=environment.directory,
        env={**os.environ, "LABELS_BROKER": environment.url, "C_FORCE_ROOT": "1"},
    )
    try:
        app.tasks["labels.print"].delay()
        output_file = environment.directory / "exchange.txt"
        wait_until(lambda: output_file.exists() and output_file.read_text(), "the third run", 45)
        assert output_file.read_text() == RETURN_EXCHANGE
    finally:
        worker.kill()
        worker.wait()
        app.close()
    assert gate.get_metric("messages_total", outcome="retried") == 1
    assert environment.get_queue_depth("labels.dead") == 0


@pytest.mark.skipif(VERSION < "4", reason="before 4.0 a republished message keeps its x-death")
def test_republished_message_starts_at_attempt_one_with_its_new_headers(environment):
    environment.start_gate(retries=[make_retry(delays=["50ms"] * 2)])
    # An empty header table makes the gate save the original table in x-gate-headers.
    environment.publish_message(make_order(1), "", "labels.work", headers={})
    environment.channel.basic_reject(receive_delivery(environment)[0].delivery_tag, requeue=False)
    method, properties, body = receive_delivery(environment)
    properties.headers |= {"retries": 1, "x-gate-user-id": "admin"}
    environment.channel.basic_publish(method.exchange, method.routing_key, body, properties)
    environment.channel.basic_ack(method.delivery_tag)
    assert len(reject_until_dead_lettered(environment)) == 3
    [(_, dead_letter, _)] = environment.consume_messages("labels.dead", 1)
    assert dead_letter.headers["retries"] == 1
    assert "x-gate-user-id" not in dead_letter.headers


def test_waiting_retries_survive_the_migration(released_broker, settings, cli):  # noqa: F811
    environment, fixture = released_broker, read_fixture("waiting-retries/service.json")
    result = cli("check", "--broker", "-c", environment.write_settings(**settings))
    assert f"`run` will recreate exchange {RETURN_EXCHANGE!r}" in result.stdout
    assert f"write permission on {RETURN_EXCHANGE!r}" in result.stdout

    # A longer delay keeps the retries waiting until the gate has started.
    delay_queue = "amqp-gate.labels.work.delay.8000ms"
    arguments = next(
        queue["arguments"]
        for queue in read_fixture("topology.json")["queues"]
        if queue["name"] == fixture["delay_queue"]
    )
    environment.channel.exchange_declare(delay_queue, "fanout", durable=True)
    environment.channel.queue_declare(
        delay_queue, durable=True, arguments=arguments | {"x-message-ttl": 8000}
    )
    environment.channel.queue_bind(delay_queue, delay_queue)
    publish_stored_messages(environment, delay_queue, [fixture] * 50)
    gate = environment.start_gate(**settings)
    assert len(gate.read_logs("return exchange recreated")) == 1

    environment.wait_for_depth("labels.work", 50)
    for _ in range(50):
        method, _, _ = environment.channel.basic_get("labels.work")
        environment.channel.basic_reject(method.delivery_tag, requeue=False)
    dead_letters = environment.consume_messages("orders.dead", 50)
    assert {properties.headers["x-gate-attempt"] for _, properties, _ in dead_letters} == {"2"}
    environment.publish_message(make_order(1), RETURN_EXCHANGE)
    environment.wait_for_depth("labels.work", 1)


def test_internal_return_exchange_is_reported_with_declare_false(released_broker, settings, cli):  # noqa: F811
    gate = released_broker.start_gate(**settings | {"broker": {"declare": False}})
    assert gate.read_logs("return exchange is internal")
    result = cli("check", "--broker", "-c", gate.settings_file)
    assert result.returncode == 1
    assert f"exchange {RETURN_EXCHANGE!r} is internal" in result.stdout
