"""The process ends within `shutdown_grace` of SIGTERM, whatever state it is in."""

import socket
import sys
import time
from pathlib import Path

import pika
import pytest

from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.tcp_proxy import TcpProxy
from tests.edge.conftest import EXCHANGE_GUARD, publish_message
from tests.environment import make_invalid_order, make_order, make_route

SHUTDOWN_GRACE = 3
SCHEDULING_TOLERANCE = 1


@pytest.fixture
def sections():
    """The settings of a gate with a route and an edge."""
    edge = {"listen": f"127.0.0.1:{find_free_port()}", "guards": [EXCHANGE_GUARD]}
    return {"routes": [make_route()], "edge": edge, "shutdown_grace": f"{SHUTDOWN_GRACE}s"}


def assert_timely_exit(gate, expected_exit_code=0):
    start_time = time.monotonic()
    assert gate.stop() == expected_exit_code
    assert time.monotonic() - start_time < SHUTDOWN_GRACE + SCHEDULING_TOLERANCE


def test_exit_with_a_broker_that_stopped_responding(environment, rabbitmq, sections):
    environment.bind_queue()
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        url = environment.url.replace(f":{rabbitmq.port}/", f":{tcp_proxy.port}/")
        gate = environment.start_gate(broker={"url": url}, **sections)
        edge_url = f"amqp://guest:guest@{sections['edge']['listen']}/{environment.vhost}"
        client = pika.BlockingConnection(pika.URLParameters(edge_url))
        # The guard opens its own connection for the first dead letter.
        publish_message(client.channel(), make_invalid_order(1))
        wait_until(lambda: gate.get_metric("dead_letters_total") == 1)
        environment.publish_message(make_order(2))
        environment.wait_for_depth("billing", 1)
        tcp_proxy.drop_traffic()
        assert_timely_exit(gate)


def test_exit_during_a_handshake_that_gets_no_reply(environment, sections):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        url = f"amqp://guest:guest@127.0.0.1:{listener.getsockname()[1]}/"
        gate = environment.start_gate("/healthz", broker={"url": url}, **sections)
        with listener.accept()[0]:
            assert_timely_exit(gate)


def test_exit_with_a_refused_connection(environment, sections):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"amqp://guest:guest@127.0.0.1:{unlistening_socket.getsockname()[1]}/"
        gate = environment.start_gate("/healthz", broker={"url": url}, **sections)
        wait_until(lambda: gate.read_logs("route paused"))
        assert_timely_exit(gate)


def test_exit_with_an_unconfirmed_publish_during_an_alarm(environment, rabbitmq, sections):
    environment.bind_queue()
    environment.channel.queue_declare("orders.inbound", durable=True)
    environment.publish_messages(map(make_order, range(100)), "", "orders.inbound")
    with rabbitmq.raise_memory_alarm():
        gate = environment.start_gate(**sections)
        wait_until(lambda: gate.get_metric("route_paused", cause="alarm") == 1)
        assert_timely_exit(gate)


def test_exit_is_forced_if_the_event_loop_is_blocked(environment, sections):
    command = [sys.executable, Path(__file__).with_name("blocking_gate.py")]
    with GateProcess(environment.write_settings(**sections), command=command) as gate:
        assert_timely_exit(gate.wait_for_endpoint(), expected_exit_code=1)
