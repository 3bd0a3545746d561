"""Pausing, recovery and shutdown of a route under broker and network failures."""

import json
import time

import pytest

from testkit.polling import wait_until
from testkit.tcp_proxy import TcpProxy
from tests.environment import get_order_ids, make_invalid_order, make_order, make_route


def wait_for_pause(gate, cause):
    wait_until(
        lambda: gate.get_metric("route_paused", route="orders", cause=cause),
        f"a pause with cause {cause}",
    )


def build_proxied_url(tcp_proxy, url):
    return f"{url.rsplit(':', 1)[0]}:{tcp_proxy.port}/{url.rsplit('/', 1)[1]}"


def drain_delivery_counts(environment, count):
    environment.wait_for_depth("orders.inbound", count)
    return [
        (properties.headers or {}).get("x-delivery-count", 0)
        for _, properties, _ in environment.drain_queue("orders.inbound")
    ]


def test_missing_exchange_pauses_only_its_route_and_dead_letters_nothing(environment):
    environment.bind_queue()
    environment.bind_queue("audit", "payments")
    other_route = make_route(
        name="pay", queue="pay.in", bind=[{"exchange": "pay.front"}], exchange="payments"
    )
    gate = environment.start_gate(routes=[make_route(), other_route])
    environment.channel.exchange_delete("orders")
    environment.publish_messages(make_order(number) for number in range(200))
    wait_for_pause(gate, "missing")
    environment.wait_for_depth("orders.inbound", 200)
    environment.publish_message(make_order(7), "pay.front")
    assert get_order_ids(environment.consume_messages("audit", 1)) == [7]
    assert gate.request_endpoint("/readyz")[0] == 200

    environment.bind_queue()
    assert sorted(get_order_ids(environment.consume_messages("billing", 200))) == list(range(200))
    assert environment.get_queue_depth("orders.dead") == 0
    assert len(gate.read_logs("route paused")) == len(gate.read_logs("route resumed")) == 1
    assert gate.get_metric("route_paused") == 0


def test_pause_longer_than_consumer_timeout_adds_one_delivery_and_no_duplicate(
    environment, rabbitmq
):
    environment.bind_queue()
    url = environment.create_user("gate")
    environment.start_gate().stop()
    environment.publish_messages(make_order(number) for number in range(300))
    environment.set_permissions(f"gate-{environment.vhost}", write="^(orders\\.|amqp-gate)")
    rabbitmq.run_rabbitmqctl("eval", "application:set_env(rabbit, consumer_timeout, 1000).")
    try:
        gate = environment.start_gate(broker={"url": url})
        wait_for_pause(gate, "forbidden")
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            environment.wait_for_depth("orders.inbound", 300)
            assert environment.get_consumer_count("orders.inbound") == 0
            time.sleep(0.25)
        with environment.channel.connection.channel() as channel:
            assert channel.basic_get("orders.inbound")[1].headers["x-delivery-count"] == 1
    finally:
        rabbitmq.run_rabbitmqctl("eval", "application:set_env(rabbit, consumer_timeout, 1800000).")
    environment.set_permissions(f"gate-{environment.vhost}")
    wait_until(lambda: gate.get_metric("messages_total", outcome="forwarded") >= 300)
    assert gate.stop() == 0
    assert sorted(get_order_ids(environment.consume_messages("billing", 300))) == list(range(300))
    assert environment.get_queue_depth("orders.dead") == 0


def test_full_queue_with_a_slow_consumer_causes_no_dead_letter_or_duplicate(environment):
    environment.bind_queue(x_max_length=10, x_overflow="reject-publish")
    gate = environment.start_gate()
    environment.publish_messages(make_order(number) for number in range(260))
    wait_for_pause(gate, "full")
    received_ids = []
    # The number of iterations exceeds the inbound queue's delivery limit.
    while len(received_ids) < 260:
        environment.wait_for_depth("billing", min(10, 260 - len(received_ids)))
        received_ids += get_order_ids(environment.drain_queue("billing"))
    assert gate.stop() == 0
    assert sorted(received_ids) == list(range(260))
    assert [
        environment.get_queue_depth(queue) for queue in ("billing", "orders.dead", "orders.inbound")
    ] == [
        0,
        0,
        0,
    ]


def test_sigterm_with_an_intermittently_full_queue_causes_no_duplicate(environment):
    environment.bind_queue(x_max_length=10, x_overflow="reject-publish")
    environment.start_gate().stop()
    environment.publish_messages(make_order(number) for number in range(200))
    gate = environment.start_gate()
    received_ids = []
    # Each iteration starts with a retried publish, whose original is at the inbound queue's tail.
    for _ in range(5):
        environment.wait_for_depth("billing", 10)
        wait_for_pause(gate, "full")
        received_ids += get_order_ids(environment.drain_queue("billing"))
    environment.wait_for_depth("billing", 10)
    wait_for_pause(gate, "full")
    assert gate.stop() == 0
    received_ids += get_order_ids(environment.drain_queue("billing"))
    wait_until(lambda: len(received_ids) + environment.get_queue_depth("orders.inbound") >= 200)
    assert sorted(received_ids + get_order_ids(environment.drain_queue("orders.inbound"))) == list(
        range(200)
    )


@pytest.mark.parametrize("consumer_timeout", [1_800_000, 1000])
def test_memory_alarm_pauses_the_route_and_causes_no_duplicate(
    environment, rabbitmq, consumer_timeout
):
    environment.bind_queue()
    environment.start_gate().stop()
    environment.publish_messages(make_order(number) for number in range(500))
    rabbitmq.run_rabbitmqctl(
        "eval", f"application:set_env(rabbit, consumer_timeout, {consumer_timeout})."
    )
    try:
        with rabbitmq.raise_memory_alarm():
            gate = environment.start_gate()
            wait_for_pause(gate, "alarm")
            if consumer_timeout == 1000:
                list_command = ["list_queues", "-p", environment.vhost, "name", "consumers"]
                wait_until(lambda: "orders.inbound\t0" in rabbitmq.run_rabbitmqctl(*list_command))
            assert gate.request_endpoint("/healthz")[0] == 200
    finally:
        rabbitmq.run_rabbitmqctl("eval", "application:set_env(rabbit, consumer_timeout, 1800000).")
    wait_until(lambda: gate.get_metric("messages_total", outcome="forwarded") >= 500)
    wait_until(
        lambda: (
            environment.get_queue_depth("orders.inbound") == 0
            and not gate.get_metric("route_paused")
        )
    )
    assert gate.stop() == 0
    assert sorted(get_order_ids(environment.consume_messages("billing", 500))) == list(range(500))


def test_gate_waits_for_a_broker_and_fails_over_between_nodes(environment, rabbitmq):
    environment.bind_queue()
    first_proxy, second_proxy = TcpProxy(rabbitmq.port), TcpProxy(rabbitmq.port)
    urls = [
        build_proxied_url(first_proxy, environment.url),
        build_proxied_url(second_proxy, environment.url),
    ]
    gate = environment.start_gate("/healthz", broker={"url": urls})
    wait_for_pause(gate, "unreachable")
    assert gate.request_endpoint("/readyz")[0] == 503
    with second_proxy:
        gate.wait_for_endpoint("/readyz")
        environment.publish_message(make_order(1))
        environment.wait_for_depth("billing", 1)
        wait_until(lambda: gate.get_metric("relay_duration_seconds_count") == 1)
    wait_for_pause(gate, "unreachable")
    assert gate.request_endpoint("/readyz")[0] == 200
    environment.publish_message(make_order(2))
    with first_proxy:
        wait_until(lambda: gate.get_metric("messages_total", outcome="forwarded") >= 2)
        assert gate.stop() == 0
    assert set(get_order_ids(environment.drain_queue("billing"))) == {1, 2}


def test_heartbeat_timeout_reconnects_to_an_unresponsive_broker(environment, rabbitmq):
    environment.bind_queue()
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        gate = environment.start_gate(
            broker={"url": build_proxied_url(tcp_proxy, environment.url), "heartbeat": "1s"}
        )
        tcp_proxy.drop_traffic()
        environment.publish_message(make_order(1))
        assert get_order_ids(environment.consume_messages("billing", 1, timeout=60)) == [1]
    assert gate.read_logs("route paused")[0]["cause"] == "unreachable"


def test_steady_traffic_causes_no_heartbeat_timeout(environment):
    """A busy broker sends no heartbeats, and the message frames bypass aiormq."""
    environment.bind_queue()
    gate = environment.start_gate(broker={"heartbeat": "1s"})
    deadline, sent_count = time.monotonic() + 8, 0
    while time.monotonic() < deadline:
        environment.publish_message(make_order(sent_count := sent_count + 1))
        time.sleep(0.05)
    environment.consume_messages("billing", sent_count)
    assert not gate.read_logs("route paused")


@pytest.mark.parametrize("queue", ["orders.inbound", "billing"])
def test_deleted_queue_is_redeclared(environment, queue):
    gate = environment.start_gate(routes=[make_route(exchange=None, to_queue="billing")])
    environment.channel.queue_delete(queue)
    if queue == "orders.inbound":
        wait_until(lambda: gate.read_logs("route resumed"))
    environment.publish_message(make_order(1))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert environment.get_queue_depth("orders.dead") == 0


def test_rotated_password_is_reloaded_and_a_refused_login_is_counted(environment, rabbitmq):
    environment.bind_queue()
    environment.create_user("gate")
    password_file = environment.directory / "password"
    password_file.write_text("outdated\n")
    gate = environment.start_gate(
        "/healthz", broker={"username": f"gate-{environment.vhost}", "password_file": "password"}
    )
    wait_for_pause(gate, "login_refused")
    assert gate.get_metric("connect_failures_total", cause="login_refused") >= 1
    password_file.write_bytes(b"\xef\xbb\xbfs3cret-pw\r\n")
    gate.wait_for_endpoint("/readyz")
    environment.publish_message(make_order(1))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert "outdated" not in gate.log_file.read_text()


def test_declare_false_waits_for_the_topology_and_needs_no_configure_permission(environment):
    broker = {"url": environment.create_user("gate", configure="^$"), "declare": False}
    gate = environment.start_gate(
        "/healthz", broker=broker, routes=[make_route(retry={"delays": ["100ms"]})]
    )
    wait_until(lambda: gate.get_metric("route_paused"))
    assert environment.get_queue_depth("orders.inbound") is None
    environment.bind_queue(key="order.*")
    environment.bind_queue("orders.dead", "orders.dlx")
    environment.bind_queue("orders.inbound", "orders.front")
    gate.wait_for_endpoint("/readyz")
    environment.publish_messages([make_order(1), make_invalid_order(2)])
    environment.publish_message(make_order(3), key="nobody")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    reasons = [
        properties.headers["x-gate-reason"]
        for _, properties, _ in environment.consume_messages("orders.dead", 2)
    ]
    assert reasons == ["schema_violation", "unroutable"]
    assert gate.get_metric("messages_total", outcome="retried") == 1


@pytest.mark.parametrize("hop_count", [1, 2])
def test_loop_caused_by_a_binding_pauses_the_route(environment, hop_count):
    environment.bind_queue()
    second_route = make_route(
        name="next", queue="next.in", bind=[{"exchange": "orders"}], exchange="last_gate"
    )
    gate = environment.start_gate(routes=[make_route(), second_route][:hop_count])
    environment.channel.queue_bind(
        "orders.inbound", "orders" if hop_count == 1 else "last_gate", "#"
    )
    environment.publish_message(make_order(1))
    wait_until(lambda: gate.get_metric("route_paused", cause="loop"))
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert environment.get_queue_depth("orders.dead") == 0


def test_sigterm_under_load_exits_zero_and_causes_no_duplicate(environment):
    environment.bind_queue()
    environment.start_gate().stop()
    environment.publish_messages(make_order(number) for number in range(20_000))
    for _ in range(3):
        initial_depth = environment.get_queue_depth("billing")
        gate = environment.start_gate()
        wait_until(
            lambda initial_depth=initial_depth: (
                environment.get_queue_depth("billing")
                in range(min(initial_depth + 1, 20_000), 10**6)
            )
        )
        assert gate.stop() == 0
    last_gate = environment.start_gate()
    wait_until(lambda: environment.get_queue_depth("billing") >= 20_000)
    assert last_gate.stop() == 0
    assert sorted(get_order_ids(environment.consume_messages("billing", 20_000))) == list(
        range(20_000)
    )


def test_crash_loop_increases_the_delivery_count_of_one_message_at_a_time(environment):
    environment.bind_queue(x_max_length=0, x_overflow="reject-publish")
    environment.start_gate().stop()
    environment.publish_messages(make_order(number) for number in range(50))
    for _ in range(4):
        gate = environment.start_gate()
        wait_for_pause(gate, "full")
        environment.wait_for_depth("orders.inbound", 50)
        gate.kill()
    assert sum(drain_delivery_counts(environment, 50)) <= 50 + 3


def test_replicas_share_a_route(environment):
    environment.bind_queue()
    gates = [environment.start_gate(routes=[make_route(prefetch=10)]) for _ in range(2)]
    environment.publish_messages(make_order(number) for number in range(2000))
    assert sorted(get_order_ids(environment.consume_messages("billing", 2000))) == list(range(2000))
    assert all(gate.get_metric("messages_total", outcome="forwarded") > 0 for gate in gates)


def test_ordered_route_preserves_order_through_errors_and_failovers(environment, rabbitmq):
    environment.bind_queue()
    routes = [make_route(ordered=True, retry={"delays": ["100ms"] * 50})]
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        broker = {"url": build_proxied_url(tcp_proxy, environment.url)}
        first, second, third = (
            environment.start_gate(broker=broker, routes=routes) for _ in range(3)
        )
        environment.channel.queue_unbind("billing", "orders", "#")
        environment.bind_queue(key="order.eu")
        environment.publish_message(make_order(0), key="late")
        environment.publish_messages(make_order(number) for number in range(1, 900))
        wait_until(lambda: first.get_metric("messages_total", outcome="retried"))
        environment.bind_queue()
        for step, inject_failure in enumerate(
            [first.stop, second.kill, tcp_proxy.close_connections], 1
        ):
            wait_until(lambda step=step: environment.get_queue_depth("billing") > step * 100)
            inject_failure()
        wait_until(lambda: environment.get_queue_depth("orders.inbound") == 0, timeout=90)
        wait_until(lambda: environment.get_queue_depth("billing") >= 900)
        assert third.stop() == 0
    assert list(dict.fromkeys(get_order_ids(environment.drain_queue("billing")))) == list(
        range(900)
    )


def test_ordered_route_refuses_a_queue_without_a_single_active_consumer(environment):
    environment.channel.queue_declare(
        "orders.inbound", durable=True, arguments={"x-queue-type": "quorum"}
    )
    gate = environment.start_gate("/healthz", routes=[make_route(ordered=True)])
    wait_for_pause(gate, "refused")
    assert "x-single-active-consumer" in gate.read_logs("route paused")[0]["error"]
    assert (
        environment.get_consumer_count("orders.inbound"),
        gate.request_endpoint("/readyz")[0],
    ) == (
        0,
        503,
    )


def test_backlog_of_large_messages_stays_within_the_memory_limit(environment):
    environment.bind_queue()
    environment.start_gate(routes=[make_route(queue_type="classic")]).stop()
    lines = [
        {"sku": f"sku-{number}", "quantity": number, "note": "x" * 60} for number in range(98_000)
    ]
    body = json.dumps({"id": 1, "amount": 1, "lines": lines}).encode()
    assert len(body) > 10 * 2**20
    for _ in range(30):
        environment.publish_message(body)
    gate = environment.start_gate()
    environment.wait_for_depth("billing", 30, timeout=120)
    assert gate.get_peak_rss_mib() < 256


def test_messages_larger_than_the_in_flight_limit_are_forwarded(environment):
    environment.bind_queue()
    environment.start_gate(limits={"in_flight": "1KiB"})
    environment.publish_messages(make_order(number, note="x" * 300_000) for number in range(20))
    assert get_order_ids(environment.consume_messages("billing", 20, timeout=20)) == list(range(20))
