"""Bounded retries of the messages that a service rejects."""

import time
from itertools import pairwise

import pytest

from testkit.polling import wait_until
from testkit.rabbitmq_node import VERSION
from tests.environment import get_order_ids, make_order

LABELS_DEAD_LETTER = {"exchange": "labels.dlx", "queue": "labels.dead", "owner": "lab"}


def make_retry(**changes):
    delays = ["200ms", "400ms", "800ms"]
    settings = {"name": "labels", "queue": "labels.work", "delays": delays, "declare": True}
    return {**settings, "dead_letter": LABELS_DEAD_LETTER, **changes}


def reject_until_dead_lettered(environment, after_attempt=lambda _: None):
    """Reject every delivery, and return a (time, method, properties, body) tuple for each."""
    attempts = []

    def reject_next_delivery():
        method, properties, body = environment.channel.basic_get("labels.work")
        if method:
            attempts.append((time.monotonic(), method, properties, body))
            environment.channel.basic_reject(method.delivery_tag, requeue=False)
            after_attempt(len(attempts))
        return environment.get_queue_depth("labels.dead")

    wait_until(reject_next_delivery)
    return attempts


def test_rejected_message_gets_four_identical_attempts_across_a_restart(environment):
    gate = environment.start_gate(retries=[make_retry()])
    environment.bind_queue("audit", "labels")
    environment.channel.queue_bind("labels.work", "labels", "#")
    environment.publish_message(
        make_order(1),
        "labels",
        "label.print",
        message_id="m1",
        correlation_id="c1",
        headers={"a": 1},
    )

    def restart_gate(attempt):
        if attempt == 2:
            assert gate.stop() == 0
            environment.start_gate(retries=[make_retry()])

    attempts = reject_until_dead_lettered(environment, restart_gate)
    identities = [
        (
            method.routing_key,
            properties.message_id,
            properties.correlation_id,
            properties.headers["a"],
            body,
        )
        for _, method, properties, body in attempts
    ]
    assert identities == [("label.print", "m1", "c1", 1, make_order(1))] * 4
    intervals = [later[0] - earlier[0] for earlier, later in pairwise(attempts)]
    assert all(
        interval >= delay for interval, delay in zip(intervals, (0.19, 0.39, 0.79), strict=True)
    )
    [(_, dead_letter, _)] = environment.consume_messages("labels.dead", 1)
    assert (dead_letter.headers["x-gate-reason"], dead_letter.headers["x-gate-attempt"]) == (
        "retries_exhausted",
        "4",
    )
    assert (dead_letter.headers["x-gate-exchange"], dead_letter.headers["x-gate-routing-key"]) == (
        "labels",
        "label.print",
    )
    assert environment.get_queue_depth("audit") == 1


def test_retry_deadline_limits_the_attempt_count(environment):
    gate = environment.start_gate(retries=[make_retry(delays=["100ms", "1m"], deadline="30s")])
    environment.publish_message(make_order(1), "", "labels.work")
    assert len(reject_until_dead_lettered(environment)) == 2
    assert (
        environment.consume_messages("labels.dead", 1)[0][1].headers["x-gate-reason"]
        == "deadline_exceeded"
    )
    wait_until(
        lambda: gate.get_metric("dead_letters_total", route="labels", reason="deadline_exceeded")
    )


@pytest.mark.skipif(VERSION < "4", reason="before 4.0 a sender can forge the newest x-death entry")
def test_forged_attempt_count_and_history_are_ignored(environment):
    environment.start_gate(retries=[make_retry(delays=["50ms"] * 3)])
    death = {"queue": "labels.work", "reason": "rejected", "count": 9, "routing-keys": ["x"]}
    headers = {
        "x-gate-attempt": "3",
        "x-gate-since": "1",
        "x-death": [{**death, "exchange": "amqp-gate.labels.work.back"}],
    }
    environment.publish_message(make_order(1), "", "labels.work", headers=headers)
    assert len(reject_until_dead_lettered(environment)) == 4


def test_retry_ignores_cc(environment):
    environment.start_gate(retries=[make_retry(delays=["1500ms"])])
    environment.bind_queue("labels.other", "elsewhere")
    environment.channel.exchange_declare("labels", "fanout")
    environment.channel.queue_bind("labels.work", "labels")
    environment.publish_message(make_order(1), "labels", "k", headers={"CC": ["labels.other"]})
    first, second = reject_until_dead_lettered(environment)
    assert second[0] - first[0] >= 1.49
    assert environment.get_queue_depth("labels.other") == 0


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("expired", {"x-message-ttl": 1}),
        ("maxlen", {"x-max-length": 0}),
        ("delivery_limit", {"x-delivery-limit": 1}),
    ],
)
def test_message_dead_lettered_by_the_broker_is_not_retried(environment, reason, arguments):
    queue_type = "classic" if reason == "maxlen" else "quorum"
    gate = environment.start_gate(
        retries=[make_retry(queue_type=queue_type, queue_arguments=arguments)]
    )
    environment.publish_message(make_order(1), "", "labels.work")

    def requeue_delivery():
        if reason == "delivery_limit" and (
            method := environment.channel.basic_get("labels.work")[0]
        ):
            environment.channel.basic_reject(method.delivery_tag)
        return environment.get_queue_depth("labels.dead")

    wait_until(requeue_delivery)
    assert environment.consume_messages("labels.dead", 1)[0][1].headers["x-gate-reason"] == reason
    assert gate.get_metric("messages_total", outcome="retried") == 0


def test_gate_waits_for_a_service_that_declares_its_own_queue(environment):
    gate = environment.start_gate("/healthz", retries=[make_retry(declare=False, delays=["50ms"])])
    wait_until(lambda: gate.get_metric("route_paused", cause="missing"))
    assert environment.get_queue_depth("labels.work") is None
    environment.set_policy(
        "^labels.work$", {"dead-letter-exchange": "amqp-gate.labels.work.rejected"}
    )
    environment.channel.queue_declare("labels.work", durable=True)
    gate.wait_for_endpoint("/readyz")
    environment.publish_message(make_order(1), "", "labels.work")
    assert len(reject_until_dead_lettered(environment)) == 2
    assert get_order_ids(environment.consume_messages("labels.dead", 1)) == [1]
