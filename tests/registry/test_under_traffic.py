"""Registry updates and outages while a gate process relays messages."""

import itertools
import json
import signal

import psutil

from testkit.polling import wait_until
from tests.environment import (
    ORDER_SCHEMA,
    get_order_ids,
    make_invalid_order,
    make_order,
    make_route,
)
from tests.validation.helpers import SLOW_FASTJSONSCHEMA_SCHEMA

ORDER_SCHEMA_V2 = {"required": ["id", "total"]}
FAST_RETRY = {"delays": ["200ms"]}


def make_order_v2(number):
    return json.dumps({"id": number, "total": 1}).encode()


def test_version_rollout_under_traffic_dead_letters_nothing(environment):
    environment.write_schema("roll/1", ORDER_SCHEMA)
    environment.bind_queue()
    gate = environment.start_gate()
    numbers = itertools.count()

    def publish_orders(*factories):
        environment.publish_messages(
            [factory(next(numbers)) for factory in factories * 10], type="roll"
        )

    environment.write_schema("roll/2", ORDER_SCHEMA_V2)
    wait_until(lambda: publish_orders(make_order) or gate.get_metric("schemas") == 3, "the reload")
    publish_orders(make_order, make_order_v2)
    (environment.directory / "schemas" / "roll" / "3.json").write_text("{")
    wait_until(
        lambda: (
            publish_orders(make_order, make_order_v2) or not gate.get_metric("registry_healthy")
        ),
        "the failed reload",
    )
    gate.process.send_signal(signal.SIGHUP)
    wait_until(lambda: gate.get_metric("registry_errors_total") == 2, "the reload on SIGHUP")
    publish_orders(make_order, make_order_v2)

    count = next(numbers)
    forwarded = environment.consume_messages("billing", count)
    assert (get_order_ids(forwarded), environment.get_queue_depth("orders.dead")) == (
        list(range(count)),
        0,
    )
    v2_count = sum(b"total" in message[2] for message in forwarded)
    wait_until(lambda: gate.get_metric("versions_total", type="roll", version="2") == v2_count)
    wait_until(
        lambda: gate.get_metric("versions_total", type="roll", version="1") == count - v2_count
    )


def test_unknown_version_is_retried_until_schema_appears_or_attempts_are_exhausted(environment):
    environment.write_schema("roll/1", ORDER_SCHEMA)
    environment.bind_queue()
    gate = environment.start_gate(
        routes=[make_route(version="header:v", retry={"delays": ["1s"] * 4})]
    )
    environment.publish_message(make_order_v2(2), type="roll", headers={"v": 2})
    environment.publish_message(make_order_v2(3), type="roll", headers={"v": 3})
    wait_until(lambda: gate.get_metric("messages_total", outcome="retried") >= 2)
    environment.write_schema("roll/2", ORDER_SCHEMA_V2)
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [3]
    assert gate.get_metric("dead_letters_total", reason="unknown_type") == 1


def test_registry_outage_dead_letters_nothing_and_does_not_exhaust_prefetch(environment, server):
    server.register_schema("refund", ORDER_SCHEMA)
    environment.bind_queue()
    gate = environment.start_gate(
        registry={"url": server.url}, routes=[make_route(prefetch=5, retry=FAST_RETRY)]
    )
    environment.publish_message(make_order(0), type="order")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [0]

    server.start_outage()
    environment.publish_messages(map(make_order, range(100, 130)), type="refund")
    environment.publish_messages(map(make_order, range(1, 21)), type="order")
    assert get_order_ids(environment.consume_messages("billing", 20)) == list(range(1, 21))
    wait_until(
        lambda: gate.get_metric("messages_total", outcome="retried") > 90,
        "more retries than the attempt limit",
    )
    assert (environment.get_queue_depth("orders.dead"), gate.get_metric("registry_healthy")) == (
        0,
        0,
    )

    server.end_outage()
    assert sorted(get_order_ids(environment.consume_messages("billing", 30))) == list(
        range(100, 130)
    )
    environment.publish_message(make_invalid_order(7), type="refund")
    environment.publish_message(make_order(8), type="nonexistent")
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 2))) == [7, 8]


def test_ordered_route_preserves_order_through_registry_outage(environment, server):
    environment.bind_queue()
    server.start_outage()
    gate = environment.start_gate(
        registry={"url": server.url}, routes=[make_route(ordered=True, retry=FAST_RETRY)]
    )
    environment.publish_messages(map(make_order, range(10)), type="order")
    wait_until(lambda: gate.get_metric("registry_errors_total") >= 2)
    server.end_outage()
    assert (
        get_order_ids(environment.consume_messages("billing", 10)),
        environment.get_queue_depth("orders.dead"),
    ) == (list(range(10)), 0)


def test_slow_validation_does_not_block_probes_or_other_routes(environment):
    environment.write_schema("slow", SLOW_FASTJSONSCHEMA_SCHEMA)
    environment.bind_queue()
    other_route = make_route(
        name="other", queue="other.inbound", bind=[{"exchange": "other.front"}]
    )
    registry = {"path": "schemas", "engine": "fastjsonschema"}
    gate = environment.start_gate(registry=registry, routes=[make_route(), other_route])
    environment.publish_message(json.dumps([299] * 100_000), type="slow")
    [worker] = wait_until(psutil.Process(gate.process.pid).children, "a worker")
    wait_until(lambda: worker.cpu_times().user > 0.5, "the worker to use CPU time")
    environment.publish_message(make_order(1), exchange="other.front")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert gate.request_endpoint("/healthz")[0] == 200

    def has_worker_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    gate.kill()
    wait_until(has_worker_exited, "the worker to exit after the gate")
