"""Reloading the settings of a running gate."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pika
import psutil
import pytest

from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.environment import (
    DEAD_LETTER,
    ORDER_SCHEMA,
    get_order_ids,
    make_invalid_order,
    make_order,
    make_route,
)

RELOADED = "settings reloaded"
NOT_RELOADED = "settings not reloaded; keeping the running settings"


def write_sections(gate, **sections):
    """Replace top-level sections of the gate's settings file atomically."""
    file = gate.settings_file
    temporary_file = file.with_suffix(".new")
    temporary_file.write_text(json.dumps(json.loads(file.read_text()) | sections))
    os.replace(temporary_file, file)


def reload_sections(gate, event=RELOADED, *, send_signal=False, **sections):
    """Write `sections`, and return the log line of `event` that follows."""
    previous_count = len(gate.read_logs(event))
    write_sections(gate, **sections)
    if send_signal:
        gate.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: gate.read_logs(event)[previous_count:], event)[0]


def make_other_route(**changes):
    bind = [{"exchange": "refunds.front"}]
    return make_route(name="refunds", queue="refunds.inbound", bind=bind, **changes)


def make_edge(port, *guards):
    guards = [{"dead_letter": DEAD_LETTER, **guard} for guard in guards]
    return {"listen": f"127.0.0.1:{port}", "guards": guards}


def connect_to_port(environment, port):
    url = environment.url.replace(str(environment.rabbitmq.port), str(port))
    return pika.BlockingConnection(pika.URLParameters(url + "?heartbeat=0"))


def test_gate_starts_without_schemas_and_enforces_once_they_exist(environment):
    (environment.directory / "schemas/order.created.json").unlink()
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(mode="observe")])
    environment.publish_message(make_invalid_order(1))
    environment.consume_messages("billing", 1)

    failure = reload_sections(gate, NOT_RELOADED, routes=[make_route()])
    assert "contains no schemas" in failure["problems"][0]
    assert gate.get_metric("settings_healthy") == 0
    assert gate.get_metric("route_info", route="orders", mode="observe") == 1

    environment.write_schema("order.created", ORDER_SCHEMA)
    wait_until(lambda: gate.get_metric("settings_healthy"))
    assert gate.get_metric("route_info") == gate.get_metric("route_info", mode="enforce") == 1
    environment.publish_messages([make_invalid_order(2), make_order(3)])
    assert get_order_ids(environment.consume_messages("billing", 1)) == [3]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [2]


def test_unusable_file_keeps_the_running_settings(environment):
    environment.bind_queue()
    gate = environment.start_gate()
    original_text = gate.settings_file.read_text()
    observing_route = make_route(mode="observe")
    for sections, expected_problem in [
        ({"routes": [make_route(mode="observ")]}, "routes[0].mode: must be"),
        ({"routes": [make_route(payload='/a"b')]}, "cannot contain a quote"),
        ({"routes": [observing_route], "limits": {"body": "1kB"}}, "limits.body: a change"),
    ]:
        assert expected_problem in reload_sections(gate, NOT_RELOADED, **sections)["problems"][0]
        assert gate.get_metric("settings_healthy") == 0
    gate.settings_file.unlink()
    wait_until(lambda: "cannot be read" in gate.read_logs(NOT_RELOADED)[-1]["problems"][0])
    environment.publish_message(make_invalid_order(1))
    environment.consume_messages("orders.dead", 1)

    gate.settings_file.write_text(original_text)
    wait_until(lambda: gate.get_metric("settings_healthy"))


def test_schemas_and_settings_take_effect_together(environment):
    environment.bind_queue()
    gate = environment.start_gate()
    with publish_continuously(environment, environment.rabbitmq.port, "orders.front") as order_ids:
        for number in range(4):
            # Each schema rejects every order, so it must never apply without its `observe` entry.
            name = f"order.v{number}"
            route = make_route(type_map={"#": name}, type_modes={name: "observe"})
            environment.write_schema(name, {"required": ["missing"]})
            reload_sections(gate, routes=[route])
            assert gate.get_metric("registry_healthy") == 1
    assert get_order_ids(environment.consume_messages("billing", len(order_ids))) == order_ids
    assert gate.get_metric("rejects_total", reason="schema_violation") > 0
    assert gate.get_metric("rejects_total", reason="unknown_type") == 0


def test_routes_and_retries_are_added_and_removed(environment):
    environment.bind_queue()
    gate = environment.start_gate()
    retry = {"name": "labels", "queue": "labels", "declare": True, "dead_letter": DEAD_LETTER}
    unstartable_route = make_route(name="absent", queue="absent", bind=[], declare=False)
    routes = [make_route(), make_other_route(), unstartable_route]
    log_line = reload_sections(gate, routes=routes, retries=[retry])
    assert log_line["added"] == ["refunds", "absent", "labels"]
    for queue in ("refunds.inbound", "amqp-gate.labels.rejected"):
        wait_until(
            lambda queue=queue: (
                environment.get_queue_depth(queue) == 0 and environment.get_consumer_count(queue)
            )
        )
    environment.publish_message(make_order(1), exchange="refunds.front")
    environment.consume_messages("billing", 1)
    wait_until(lambda: gate.get_metric("route_paused", route="absent"))
    assert gate.request_endpoint("/readyz")[0] == 200

    reload_sections(gate, routes=[make_route()], retries=[])
    names = ('route="refunds"', 'route="absent"', 'route="labels"')
    wait_until(lambda: not any(name in gate.request_endpoint("/metrics")[1] for name in names))
    environment.publish_message(make_order(2), exchange="refunds.front")
    environment.wait_for_depth("refunds.inbound", 1)
    assert gate.stop() == 0


def test_guards_change_on_an_existing_connection(environment):
    environment.bind_queue()
    port, properties = find_free_port(), pika.BasicProperties(type="order.created")
    guard = {"name": "publishes", "exchange": "orders"}
    gate = environment.start_gate(edge=make_edge(port, guard | {"mode": "observe"}))
    with connect_to_port(environment, port) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        deliveries = channel.consume("billing", inactivity_timeout=20)
        channel.basic_publish("orders", "a", make_invalid_order(1), properties)
        unacked_method, _, _ = next(deliveries)

        reload_sections(gate, edge=make_edge(port, guard))
        with pytest.raises(pika.exceptions.NackError):
            channel.basic_publish("orders", "a", make_invalid_order(2), properties)

        queue_guard = {"name": "deliveries", "queue": "billing"}
        reload_sections(gate, edge=make_edge(port, queue_guard))
        for body in (make_invalid_order(3), make_order(4)):
            channel.basic_publish("orders", "a", body, properties)
        assert get_order_ids([next(deliveries)]) == [4]
        assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [3]

        queue_guard["dead_letter"] = {"exchange": "other.dlx", "queue": "other.dead"}
        reload_sections(gate, edge=make_edge(port, queue_guard))
        channel.basic_publish("orders", "a", make_invalid_order(5), properties)
        assert get_order_ids(environment.consume_messages("other.dead", 1)) == [5]

        reload_sections(gate, edge=make_edge(port))
        channel.basic_publish("orders", "a", make_invalid_order(6), properties)
        assert get_order_ids([next(deliveries)]) == [6]
        channel.basic_ack(unacked_method.delivery_tag)
        wait_until(lambda: "route=" not in gate.request_endpoint("/metrics")[1])
    assert get_order_ids(environment.consume_messages("billing", 2)) == [4, 6]
    assert gate.read_logs("queue lost") == []
    assert gate.stop() == 0


@contextmanager
def publish_continuously(environment, port, exchange, first_id=0):
    """Publish confirmed orders from a thread, and yield the list that receives their ids."""
    order_ids, stop_event = [], threading.Event()

    def publish_orders():
        with connect_to_port(environment, port) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            properties = pika.BasicProperties(type="order.created")
            while not stop_event.wait(0.004):
                order_id = first_id + len(order_ids)
                channel.basic_publish(exchange, "order.eu", make_order(order_id), properties)
                order_ids.append(order_id)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(publish_orders)
        try:
            yield order_ids
        finally:
            stop_event.set()
        future.result()


def test_100_reloads_lose_and_duplicate_nothing_and_leak_no_memory(environment):
    environment.bind_queue()
    port, broker_port = find_free_port(), environment.rabbitmq.port
    gate = environment.start_gate(routes=[make_route(), make_other_route()], edge=make_edge(port))
    process = psutil.Process(gate.process.pid)

    def reload_repeatedly(numbers):
        for number in numbers:
            mode = ("observe", "enforce")[number % 2]
            guard = {"name": f"guard{number // 2}", "exchange": "orders", "mode": mode}
            reload_sections(
                gate,
                send_signal=True,
                # `orders` is updated in place, and `refunds` gets a new consumer each time.
                routes=[make_route(mode=mode), make_other_route(prefetch=100 + number)],
                edge=make_edge(port, guard),
            )

    with (
        publish_continuously(environment, broker_port, "orders.front") as updated_ids,
        publish_continuously(environment, broker_port, "refunds.front", 10**6) as replaced_ids,
        publish_continuously(environment, port, "orders", 2 * 10**6) as edge_ids,
    ):
        reload_repeatedly(range(20))
        warm_rss_mib, warm_descriptor_count = gate.get_rss_mib(), process.num_fds()
        reload_repeatedly(range(20, 100))
        growth_mib = gate.get_rss_mib() - warm_rss_mib

    expected_ids = updated_ids + replaced_ids + edge_ids
    received_ids = get_order_ids(environment.consume_messages("billing", len(expected_ids)))
    assert sorted(received_ids) == expected_ids
    # Replacing a consumer may requeue a message, so only the other two paths keep their order.
    assert [order_id for order_id in received_ids if order_id < 10**6] == updated_ids
    assert [order_id for order_id in received_ids if order_id >= 2 * 10**6] == edge_ids
    print(f"{len(expected_ids)} messages, RSS {warm_rss_mib:.1f} MiB + {growth_mib:.1f} MiB")
    assert growth_mib < 2
    wait_until(lambda: process.num_fds() <= warm_descriptor_count + 3)
    assert gate.read_logs("route paused") == []
    assert gate.stop() == 0
    assert environment.get_queue_depth("billing") == 0
    assert environment.get_queue_depth("refunds.inbound") == 0
