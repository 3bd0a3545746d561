"""Opening and closing connections, and their limits."""

import contextlib
import resource
import signal
import socket
import struct
import threading
import time

import pika
import pytest

from proxy.amqp.constants import FrameType, MethodId
from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.ports import find_free_port, is_listening
from testkit.rabbitmq_node import VERSION
from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_frame,
    encode_properties,
    encode_publish,
    encode_short_string,
)
from testkit.tcp_proxy import TcpProxy
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message, receive_messages
from tests.edge.session_driver import encode_method
from tests.environment import get_order_ids, make_invalid_order, make_order

PERSISTENT_PROPERTIES = encode_properties(type=b"order.created", delivery_mode=b"\x02")


def get_closed_count(gate, cause):
    return gate.get_metric("edge_connections_closed_total", cause=cause)


def read_until_eof(peer):
    with peer, peer.makefile("rb") as stream:
        return stream.read()


def test_malformed_input_closes_only_that_connection(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD, edge={"max_message": "1MiB"})
    healthy_channel = edge.open_channel(confirms=True)
    silent, stalled = (socket.create_connection(("127.0.0.1", edge.port), 40) for _ in range(2))
    stalled.sendall(b"AMQP\0\0\x09\x01")

    for header in (b"AMQP\0\x01\0\0", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03"):
        peer = socket.create_connection(("127.0.0.1", edge.port), 30)
        peer.sendall(header)
        assert read_until_eof(peer) == b"AMQP\0\0\x09\x01"
    too_large = encode_publish(b"", b"k", PERSISTENT_PROPERTIES, bytes(2 << 20))[:200]
    for data, error_pattern in [
        (struct.pack(">BHI", 1, 1, 1 << 30), "a frame is larger"),
        (encode_frame(FrameType.BODY, 1, b"body"), "unexpected frame of type 3"),
        (encode_publish(b"orders", b"k", b"\xff\xfc", b"{}"), "truncated"),
        (too_large, "edge.max_message"),
    ]:
        with RawAmqpClient(edge.url) as client, pytest.raises(ConnectionError, match=error_pattern):
            client.call_method(data)
    wait_until(lambda: get_closed_count(gate, "protocol") == 7)

    assert (read_until_eof(silent), read_until_eof(stalled)[7:11]) == (
        b"",
        MethodId.CONNECTION_START.to_bytes(4),
    )
    wait_until(lambda: get_closed_count(gate, "handshake_timeout") == 2)
    publish_message(healthy_channel, make_order(1))
    assert (
        get_order_ids(environment.consume_messages("billing", 1)),
        gate.get_metric("edge_connections"),
    ) == ([1], 1)


def test_client_uses_own_credentials_and_only_configured_vhost(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD)
    with pytest.raises(pika.exceptions.AMQPConnectionError, match="403"):
        edge.open_connection(edge.url.replace("guest:guest", "guest:wrong-pw"))
    with pytest.raises(pika.exceptions.AMQPConnectionError, match=r"530.*serves only vhost"):
        edge.open_connection(edge.url.replace(environment.vhost, "%2F"))
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
        publish_message(
            edge.open_channel(environment.create_user("reader", write="^$"), confirms=True),
            make_order(1),
        )
    wait_until(lambda: get_closed_count(gate, "refused") == 2)
    assert "wrong-pw" not in gate.log_file.read_text()


def test_edge_listens_while_broker_is_down_and_closes_clients_on_broker_disconnect(
    environment, edge
):
    tcp_proxy = TcpProxy(environment.rabbitmq.port)
    urls = [
        environment.url.replace(str(environment.rabbitmq.port), str(port))
        for port in (find_free_port(), tcp_proxy.port)
    ]
    gate = edge.start_gate(EXCHANGE_GUARD, broker={"url": urls}, endpoint="/healthz")
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        edge.open_connection()
    wait_until(lambda: get_closed_count(gate, "unreachable") == 1)
    assert gate.request_endpoint("/readyz")[0] == 503
    with tcp_proxy:
        channel = edge.open_channel(confirms=True)
        publish_message(channel, make_order(1))
        gate.wait_for_endpoint("/readyz")
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        publish_message(channel, make_order(2))
    wait_until(lambda: get_closed_count(gate, "broker") == 1)


def test_listen_port_in_use_reports_clear_error(environment, cli):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        listen = f"127.0.0.1:{occupied_socket.getsockname()[1]}"
        process = cli("run", "-c", environment.write_settings(edge={"listen": listen}))
    assert process.returncode == 2
    assert f"edge.listen: cannot listen on {listen}" in " ".join(process.stderr.split())


def test_client_with_only_refused_publishes_does_not_miss_heartbeats(environment, edge):
    edge.start_gate(EXCHANGE_GUARD)
    peer = pika.BlockingConnection(pika.URLParameters(edge.url + "?heartbeat=1"))
    peer._impl._heartbeat_checker.stop()  # Like a busy client, it sends no heartbeats.
    channel = peer.channel()
    channel.confirm_delivery()
    deadline = time.monotonic() + 4
    while time.monotonic() < deadline:
        with pytest.raises(pika.exceptions.NackError):
            publish_message(channel, make_invalid_order(0))
        time.sleep(0.05)
    publish_message(channel, make_order(1))
    peer.close()
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]


def test_sigterm_confirms_forwarded_publishes_then_sends_connection_forced(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD, shutdown_grace="100s")
    publishes = [
        encode_publish(b"orders", b"k", PERSISTENT_PROPERTIES, make_order(index))
        for index in range(101)
    ]
    confirms = []
    with RawAmqpClient(edge.url) as client:
        with environment.rabbitmq.raise_memory_alarm():
            client.socket.sendall(b"".join(publishes[:100]))
            wait_until(lambda: gate.get_metric("messages_total") == 100)
            gate.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(edge.port))
            client.socket.sendall(publishes[100])
        with pytest.raises(ConnectionError, match="CONNECTION_FORCED - amqp-gate is shutting down"):
            confirms += iter(client.read_payload, None)
        assert gate.process.wait(30) == 0, "the wait for close-ok must time out"
    assert {int.from_bytes(payload[:4]) for payload in confirms} == {MethodId.BASIC_ACK}
    assert max(int.from_bytes(payload[4:12]) for payload in confirms) == 100
    assert get_order_ids(environment.consume_messages("billing", 100)) == list(range(100))


def test_sigterm_leaves_each_delivery_in_source_or_dead_letter_queue(environment, edge):
    gate = edge.start_gate(QUEUE_GUARD)
    environment.publish_messages(
        [make_order(index) if index % 2 else make_invalid_order(index) for index in range(400)],
        "orders",
    )
    channel = edge.open_channel()
    receive_messages(channel, "billing", 1)
    gate.process.send_signal(signal.SIGTERM)
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
        wait_until(lambda: channel.connection.process_data_events(0.1))
    assert gate.process.wait(30) == 0
    remaining_messages = environment.consume_messages(
        "billing", 400 - environment.get_queue_depth("orders.dead")
    ) + environment.drain_queue("orders.dead")
    assert sorted(get_order_ids(remaining_messages)) == list(range(400))


def test_memory_alarm_blocks_publisher_with_bounded_memory(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD)
    publish = encode_publish(
        b"orders", b"k", PERSISTENT_PROPERTIES, make_order(1, note="x" * 10_000)
    )
    sent_count = 0
    blocked, connection = threading.Event(), edge.open_connection()
    connection.add_on_connection_blocked_callback(lambda *_: blocked.set())
    channel = connection.channel()
    with RawAmqpClient(edge.url) as client:
        with environment.rabbitmq.raise_memory_alarm():
            wait_until(
                lambda: (
                    publish_message(channel, b"", "", "nowhere")
                    or connection.sleep(0)
                    or blocked.is_set()
                )
            )
            client.socket.settimeout(1)
            with contextlib.suppress(TimeoutError):
                while sent_count < 30_000:
                    client.socket.sendall(publish)
                    sent_count += 1
            assert sent_count < 10_000
            assert gate.get_peak_rss_mib() < 150
        environment.wait_for_depth("billing", sent_count)


def test_slow_consumer_leaves_backlog_on_broker(environment, edge):
    gate = edge.start_gate(QUEUE_GUARD)
    environment.publish_messages(
        [make_order(index, note="x" * 20_000) for index in range(3000)], "orders"
    )
    initial_rss_mib = gate.get_peak_rss_mib()
    with RawAmqpClient(edge.url) as client:
        client.call_method(
            encode_method(
                1, MethodId.BASIC_CONSUME, b"\0\0" + encode_short_string(b"billing") + bytes(6)
            )
        )
        counts = [-1]

        def has_delivery_stopped():
            time.sleep(0.3)
            counts.append(gate.get_metric("messages_total"))
            return 0 < counts[-1] == counts[-2]

        wait_until(has_delivery_stopped, "the deliveries to stop")
        assert counts[-1] < 1500
        assert sum(len(client.read_payload()) > 20_000 for _ in range(9000)) == 3000
    assert gate.get_peak_rss_mib() - initial_rss_mib < 20


def test_thousand_idle_connections_fit_default_file_limit_and_150_mib(environment, edge):
    count = 800 if VERSION.startswith("3.") else 1000  # The 3.10 node accepts only 832.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    edge_settings = {
        "listen": f"127.0.0.1:{edge.port}",
        "guards": [EXCHANGE_GUARD, QUEUE_GUARD],
        "max_connections": count,
    }
    command = ["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "-", COMMAND]
    with (
        GateProcess(environment.write_settings(edge=edge_settings), command=command) as gate,
        contextlib.ExitStack() as stack,
    ):
        gate.wait_for_endpoint()
        clients = [stack.enter_context(RawAmqpClient(edge.url)) for _ in range(count)]
        with pytest.raises(ConnectionError):
            RawAmqpClient(edge.url)
        clients[0].publish_confirmed(
            [encode_publish(b"orders", b"k", PERSISTENT_PROPERTIES, make_order(1))]
        )
        assert (gate.get_metric("edge_connections"), get_closed_count(gate, "limit")) == (count, 1)
        assert gate.get_peak_rss_mib() < 150
