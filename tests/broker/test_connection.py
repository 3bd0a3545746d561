import asyncio
import socket
import threading

import pytest
import trustme

from proxy.amqp import methods
from proxy.broker import topology_spec
from proxy.broker.connection import ConnectionFactory
from proxy.broker.errors import BrokerError, PauseCause
from proxy.broker.topology_client import TopologyClient
from proxy.config.broker import BrokerSettings
from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.rabbitmq_node import RabbitMqNode
from testkit.tcp_proxy import TcpProxy
from tests.environment import BrokerEnvironment, get_order_ids, make_order


async def test_channel_close_raises_error_and_connection_stays_usable(environment):
    connection = await ConnectionFactory(
        BrokerSettings.parse_fields(url=environment.url)
    ).open_connection("test")
    channel = await connection.open_channel()
    with pytest.raises(BrokerError, match="no queue 'absent'") as caught:
        await channel.call_method(methods.encode_queue_declare("absent", {}, passive=True))
    assert (caught.value.cause, connection.frame_max) == (PauseCause.MISSING, 131072)
    await (await connection.open_channel()).call_method(
        methods.encode_queue_declare("größe/" + "n" * 200, {})
    )
    await connection.close()
    assert environment.get_queue_depth("größe/" + "n" * 200) == 0


async def test_paused_reading_does_not_cause_heartbeat_timeout(environment):
    connection = await ConnectionFactory(
        BrokerSettings.parse_fields(url=environment.url, heartbeat="1s")
    ).open_connection("test")
    connection.set_reading(False)
    await asyncio.sleep(8)
    connection.set_reading(True)
    await (await connection.open_channel()).call_method(methods.encode_queue_declare("alive", {}))
    await connection.close()
    assert environment.get_queue_depth("alive") == 0


async def test_collecting_a_closed_connection_in_a_thread_warns_nothing(environment, recwarn):
    factory = ConnectionFactory(BrokerSettings.parse_fields(url=environment.url))
    connection = await factory.open_connection("test")
    await connection.close()
    await asyncio.to_thread(connection._control_connection.__del__)
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


async def test_heartbeat_injection_during_disconnect_does_not_raise(rabbitmq):
    with TcpProxy(rabbitmq.port) as tcp_proxy:
        connection = await ConnectionFactory(
            BrokerSettings.parse_fields(url=f"amqp://127.0.0.1:{tcp_proxy.port}")
        ).open_connection("test")
        tcp_proxy.close_connections()
        while connection.close_error is None:
            connection._inject_heartbeat(60, previous_bytes_read=0)
            await asyncio.sleep(0)
    assert str(connection.close_error) == "the connection was lost"
    # aiormq's cleanup tasks must finish before the event loop closes.
    while other_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        assert not (await asyncio.wait(other_tasks, timeout=10))[1]


@pytest.mark.parametrize(
    ("url_replacement", "expected_text"),
    [((":guest@", ":wr0ng@"), "ACCESS_REFUSED"), (("guest:", "who:"), "ACCESS_REFUSED")],
)
async def test_refused_login_has_own_cause_and_omits_password(
    environment, url_replacement, expected_text
):
    with pytest.raises(BrokerError, match=expected_text) as caught:
        await ConnectionFactory(
            BrokerSettings.parse_fields(url=environment.url.replace(*url_replacement))
        ).open_connection("test")
    assert caught.value.cause is PauseCause.LOGIN_REFUSED and "wr0ng" not in str(caught.value)


async def test_password_and_vhost_accept_special_characters(environment, rabbitmq, tmp_path):
    password, name = "p@ss/w%41:é #?", f"odd/{environment.vhost}"
    rabbitmq.call_management_api("PUT", "vhosts", name)
    rabbitmq.call_management_api("PUT", "users", environment.vhost, password=password, tags="")
    rabbitmq.call_management_api(
        "PUT", "permissions", name, environment.vhost, configure="", write="", read=""
    )
    (tmp_path / "password").write_text(password)
    url = f"{rabbitmq.url}odd%2F{environment.vhost}"
    broker = BrokerSettings.parse_fields(
        url=url, username=environment.vhost, password_file=tmp_path / "password"
    )
    connection = await ConnectionFactory(broker).open_connection("test")
    assert connection.close_error is None and broker.vhost == name
    await connection.close()


async def test_non_amqp_server_raises_protocol_error():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send_http_response():
            with server.accept()[0] as peer:
                peer.recv(8)
                peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=send_http_response, daemon=True).start()
        with pytest.raises(BrokerError, match="invalid AMQP 0-9-1"):
            await ConnectionFactory(
                BrokerSettings.parse_fields(url=f"amqp://127.0.0.1:{server.getsockname()[1]}")
            ).open_connection("test")


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-queue-type": "quorum", "x-delivery-limit": 5, "x-single-active-consumer": True},
        {"x-queue-type": "quorum", "x-dead-letter-exchange": "7", "x-expires": 600_000},
        {"x-queue-type": "classic", "x-max-length": 3, "x-max-priority": 4},
    ],
)
async def test_queue_arguments_are_discovered_from_declare_errors(environment, arguments):
    environment.channel.queue_declare("q", durable=True, arguments=arguments)
    topology = TopologyClient(ConnectionFactory(BrokerSettings.parse_fields(url=environment.url)))
    initial_arguments = {
        **topology_spec.AT_LEAST_ONCE_ARGUMENTS,
        "x-dead-letter-exchange": "dlx",
        "x-delivery-limit": 20,
    }
    assert (
        await topology.discover_queue_arguments(topology_spec.Queue("q", initial_arguments))
        == arguments
    )
    await topology.close()


def test_tls_verifies_broker_and_reloads_rotated_client_certificate(tmp_path, cli):
    authority, untrusted_authority, port = trustme.CA(), trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    untrusted_authority.cert_pem.write_to_path(tmp_path / "other-ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "node.pem"
    )
    untrusted_authority.issue_cert("gate").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "gate.pem"
    )
    broker_config = f"""
        listeners.ssl.1 = 127.0.0.1:{port}
        ssl_options.cacertfile = {tmp_path}/ca.pem
        ssl_options.certfile = {tmp_path}/node.pem
        ssl_options.keyfile = {tmp_path}/node.pem
        ssl_options.verify = verify_peer
        ssl_options.fail_if_no_peer_cert = true
    """.replace("    ", "")
    with (
        RabbitMqNode(broker_config) as rabbitmq,
        BrokerEnvironment(rabbitmq, "tls", tmp_path) as environment,
    ):
        url = f"amqps://guest:guest@127.0.0.1:{port}/tls"
        environment.bind_queue()
        gate = environment.start_gate(
            "/healthz", broker={"url": url, "tls": {"ca_file": "ca.pem", "cert_file": "gate.pem"}}
        )
        wait_until(lambda: gate.get_metric("route_paused", cause="unreachable"))
        authority.issue_cert("gate").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "gate.pem"
        )
        gate.wait_for_endpoint("/readyz")
        environment.publish_messages(make_order(number, note="x" * 50_000) for number in range(100))
        assert get_order_ids(environment.consume_messages("billing", 100)) == list(range(100))
        assert gate.stop() == 0

        wrong_ca_settings = environment.write_settings(
            broker={"url": url, "tls": {"ca_file": "other-ca.pem"}}
        )
        result = cli("check", "-c", wrong_ca_settings, "--broker")
        assert result.returncode == 3 and "certificate verify failed" in result.stderr
