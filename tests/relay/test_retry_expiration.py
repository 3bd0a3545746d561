"""Time in delay queues counts toward a message's `expiration`."""

import time

import pytest

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.relay.retry_schedule import is_expired_at, record_expiry_time
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.environment import make_order, make_route
from tests.relay.test_retries import make_retry, reject_until_dead_lettered


def assert_one_expired_dead_letter(environment, queue, expiration):
    [(_, properties, body)] = environment.consume_messages(queue, 1, timeout=15)
    assert body == make_order(1)
    assert properties.headers["x-gate-reason"] == "expired"
    assert properties.headers["x-gate-expiration"] == expiration


def test_service_retry_stops_when_the_delays_exceed_the_expiration(environment):
    environment.start_gate(retries=[make_retry(delays=["100ms", "1m"])])
    environment.publish_message(make_order(1), "", "labels.work", expiration="60000")
    assert len(reject_until_dead_lettered(environment)) == 2
    assert_one_expired_dead_letter(environment, "labels.dead", "60000")


@pytest.mark.parametrize("ordered", [False, True])
def test_route_retry_stops_when_the_delays_exceed_the_expiration(environment, ordered):
    route = make_route(retry={"delays": ["100ms", "1m"]}, ordered=ordered)
    gate = environment.start_gate(routes=[route])
    environment.publish_message(make_order(1), expiration="60000")
    assert_one_expired_dead_letter(environment, "orders.dead", "60000")
    assert gate.get_metric("messages_total", outcome="retried") == 1


def test_message_that_expires_while_the_gate_is_down_is_not_forwarded(environment):
    routes = [make_route(retry={"delays": ["2s"]})]
    gate = environment.start_gate(routes=routes)
    environment.publish_message(make_order(1), expiration="2500")
    wait_until(lambda: gate.get_metric("messages_total", outcome="retried"))
    expiry_time = time.monotonic() + 2.5
    assert gate.stop() == 0
    environment.bind_queue()
    wait_until(lambda: time.monotonic() > expiry_time)
    environment.start_gate(routes=routes)
    assert_one_expired_dead_letter(environment, "orders.dead", "2500")
    assert environment.get_queue_depth("billing") == 0


def test_message_expires_during_a_registry_outage(environment):
    registry = {"url": f"http://127.0.0.1:{find_free_port()}"}
    routes = [make_route(retry={"delays": ["200ms"]})]
    environment.start_gate("/healthz", registry=registry, routes=routes)
    wait_until(lambda: environment.get_queue_depth("orders.inbound") is not None)
    wait_until(lambda: environment.get_consumer_count("orders.inbound"))
    environment.publish_message(make_order(1), expiration="1000")
    assert_one_expired_dead_letter(environment, "orders.dead", "1000")


def test_expiry_time_starts_at_the_first_failure_and_is_recorded_once():
    properties = Properties()
    properties.fields["expiration"] = b"1000"
    message = Message(b"", b"", properties.encode(), b"")
    gate_headers = record_expiry_time(message, {"since": "5000"}, now=5.5)
    assert record_expiry_time(message, gate_headers, now=9) == gate_headers
    assert [is_expired_at(gate_headers, now) for now in (5.999, 6)] == [False, True]
    assert not is_expired_at({}, 6)
