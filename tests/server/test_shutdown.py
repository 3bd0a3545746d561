"""The shutdown deadline of `amqp-gate run`."""

from datetime import datetime

from testkit.polling import wait_until
from testkit.tcp_proxy import TcpProxy
from tests.environment import get_order_ids, make_order


def test_normal_shutdown_does_not_reach_the_deadline(environment):
    gate = environment.start_gate()
    assert gate.stop() == 0
    assert [line["event"] for line in gate.read_logs()[-2:]] == ["stopping", "stopped"]


def test_shutdown_with_an_unresponsive_broker_ends_at_the_deadline_without_loss(
    environment, rabbitmq
):
    environment.bind_queue()
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        url = environment.url.replace(f":{rabbitmq.port}/", f":{tcp_proxy.port}/")
        gate = environment.start_gate(broker={"url": url}, shutdown_grace="1s")
        environment.publish_message(make_order(1))
        wait_until(lambda: gate.get_metric("relay_duration_seconds_count") == 1)
        tcp_proxy.drop_traffic()
        environment.publish_message(make_order(2))
        assert gate.stop() == 0
        [warning] = gate.read_logs("shutdown deadline exceeded")
        assert warning["shutdown_grace"] == 1
        start_time, end_time = (
            datetime.fromisoformat(gate.read_logs(event)[0]["timestamp"])
            for event in ("stopping", "stopped")
        )
        # One connection.close handshake after the deadline would add 2 s.
        assert (end_time - start_time).total_seconds() < 2.9
    environment.start_gate()
    order_ids = set()

    def has_both_orders():
        # The first order arrives twice if its ack was dropped.
        order_ids.update(get_order_ids(environment.drain_queue("billing")))
        return order_ids == {1, 2}

    wait_until(has_both_orders)
