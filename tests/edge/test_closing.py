"""What connection.close-ok and the exit code promise about publishes without confirms."""

import select
import time

import pytest
from structlog.testing import capture_logs

from proxy.amqp.constants import MethodId
from proxy.edge.protocol.session_closer import DEAD_LETTER_CONFIRM_TIMEOUT
from testkit.polling import wait_until
from testkit.raw_amqp_client import RawAmqpClient, encode_publish
from testkit.tcp_proxy import TcpProxy
from tests.edge.conftest import EXCHANGE_GUARD, publish_message
from tests.edge.session_driver import ORDER_PROPERTIES, SessionDriver, encode_method
from tests.environment import DEAD_LETTER, make_invalid_order, make_order

CLOSE_FRAME = encode_method(0, MethodId.CONNECTION_CLOSE, b"\0\xc8" + bytes(5))
OPEN_CHANNEL_FRAME = encode_method(2, MethodId.CHANNEL_OPEN, b"\0")


def encode_publishes(*bodies):
    return b"".join(encode_publish(b"orders", b"k", ORDER_PROPERTIES, body, 2) for body in bodies)


def start_gate_with_full_dead_letter_queue(environment, edge, **sections):
    gate = edge.start_gate(EXCHANGE_GUARD, **sections)
    environment.channel.queue_declare(
        "full", durable=True, arguments={"x-max-length": 0, "x-overflow": "reject-publish"}
    )
    environment.channel.queue_bind("full", DEAD_LETTER["exchange"], "#")
    return gate


def test_close_ok_waits_for_dead_letters_and_full_queue_blocks_only_that_client(environment, edge):
    gate = start_gate_with_full_dead_letter_queue(environment, edge)
    with RawAmqpClient(edge.url) as client, RawAmqpClient(edge.url) as flooding_client:
        client.call_method(OPEN_CHANNEL_FRAME)
        client.socket.sendall(encode_publishes(*map(make_invalid_order, range(1000))) + CLOSE_FRAME)
        wait_until(lambda: gate.get_metric("edge_paused"))
        flooding_client.call_method(OPEN_CHANNEL_FRAME)
        flooding_client.socket.settimeout(2)
        with pytest.raises(TimeoutError):
            flooding_client.socket.sendall(encode_publishes(b"x" * 100_000) * 280)
        publish_message(edge.open_channel(confirms=True), make_order(1))
        assert select.select([client.socket], [], [], 0)[0] == []
        environment.channel.queue_delete("full")
        assert client.read_payload() == MethodId.CONNECTION_CLOSE_OK.to_bytes(4)
        gate.kill()
    bodies = {body for _, _, body in environment.drain_queue("orders.dead")}
    assert bodies >= set(map(make_invalid_order, range(1000)))


def test_shutdown_that_loses_dead_letters_forwards_valid_publishes_and_exits_1(environment, edge):
    gate = start_gate_with_full_dead_letter_queue(environment, edge, shutdown_grace="3s")
    with RawAmqpClient(edge.url) as client:
        client.call_method(OPEN_CHANNEL_FRAME)
        client.socket.sendall(encode_publishes(*[b"{}"] * 2500, make_order(1)) + CLOSE_FRAME)
        wait_until(lambda: gate.get_metric("edge_paused"))
        assert gate.stop() == 1
        with pytest.raises(ConnectionError, match="CONNECTION_FORCED"):
            client.read_payload()
    assert [log["count"] for log in gate.read_logs("dead letters not written")] == [2500]
    assert environment.get_queue_depth("billing") == 1


def test_shutdown_with_silent_broker_ends_within_grace_period(environment, edge):
    with TcpProxy(environment.rabbitmq.port) as proxy:
        url = environment.url.replace(f":{environment.rabbitmq.port}/", f":{proxy.port}/")
        gate = edge.start_gate(EXCHANGE_GUARD, broker={"url": url}, shutdown_grace="2s")
        publish_message(edge.open_channel(), make_invalid_order(1))
        wait_until(lambda: gate.get_metric("dead_letters_total"))
        proxy.drop_traffic()
        start_time = time.monotonic()
        assert gate.stop() == 0
        assert time.monotonic() - start_time < 4


@pytest.mark.parametrize("is_dropped", [False, True])
def test_close_gets_541_if_dead_letter_times_out_or_is_dropped(is_dropped):
    driver = SessionDriver(EXCHANGE_GUARD)
    session = driver.open_session()
    with capture_logs():
        session.receive_client_data(
            OPEN_CHANNEL_FRAME + encode_publishes(make_invalid_order(1)) + CLOSE_FRAME
        )
        session.receive_broker_data(encode_method(2, MethodId.CHANNEL_FLOW_OK, b"\1"))
        for method_id in (MethodId.TX_ROLLBACK_OK, MethodId.CHANNEL_CLOSE_OK):
            session.receive_broker_data(encode_method(session.context.channel_max, method_id))
    assert driver.read_client_output() == []
    if is_dropped:
        driver.sink.dead_letters[0].on_finished(False)
    else:
        driver.get_time = lambda: DEAD_LETTER_CONFIRM_TIMEOUT
    session.process_pending()
    [close] = driver.read_client_output()
    assert close.payload[:6] == MethodId.CONNECTION_CLOSE.to_bytes(4) + (541).to_bytes(2)
    assert driver.read_broker_output()[-1].method_id == MethodId.CONNECTION_CLOSE
