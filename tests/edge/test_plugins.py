"""The edge with a broker that has TLS, certificate authentication and a recent-history exchange."""

import pika
import pytest
import trustme

from testkit.polling import wait_until
from testkit.ports import find_free_port
from testkit.rabbitmq_node import RabbitMqNode
from tests.edge.conftest import EXCHANGE_GUARD, publish_message, receive_messages
from tests.environment import get_order_ids, make_invalid_order, make_order


@pytest.fixture(scope="module")
def rabbitmq(tmp_path_factory):
    directory, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name, subject in (("node", "127.0.0.1"), ("gate", "gate")):
        certificate = authority.issue_cert(subject, common_name="guest")
        certificate.private_key_and_cert_chain_pem.write_to_path(directory / f"{name}.pem")
    config_lines = [
        f"listeners.ssl.1 = 127.0.0.1:{port}",
        f"ssl_options.cacertfile = {directory}/ca.pem",
        *(f"ssl_options.{kind}file = {directory}/node.pem" for kind in ("cert", "key")),
        "ssl_options.verify = verify_peer",
        "ssl_cert_login_from = common_name",
        "auth_mechanisms.1 = PLAIN",
        "auth_mechanisms.2 = EXTERNAL",
    ]
    plugins = ["management", "auth_mechanism_ssl", "recent_history_exchange"]
    with RabbitMqNode(
        "\n".join(config_lines), plugins=[f"rabbitmq_{plugin}" for plugin in plugins]
    ) as node:
        node.tls_port, node.certificates = port, directory
        yield node


def test_upstream_uses_tls_and_gate_certificate_does_not_authenticate_clients(
    rabbitmq, environment, edge
):
    url = f"amqps://127.0.0.1:{rabbitmq.tls_port}/{environment.vhost}?auth=external"
    certificate_file, trusted_certificate = (
        environment.directory / "gate.pem",
        (rabbitmq.certificates / "gate.pem").read_bytes(),
    )
    trustme.CA().issue_cert("untrusted").private_key_and_cert_chain_pem.write_to_path(
        certificate_file
    )
    tls = {"ca_file": f"{rabbitmq.certificates}/ca.pem", "cert_file": "gate.pem"}
    gate = edge.start_gate(EXCHANGE_GUARD, broker={"url": url, "tls": tls}, endpoint="/healthz")
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        edge.open_connection()
    certificate_file.write_bytes(trusted_certificate)

    channel = edge.open_channel()
    for body in (make_order(1, note="x" * 2_000_000), make_invalid_order(2)):
        publish_message(channel, body)
    assert get_order_ids(receive_messages(channel, "billing", 1)) == [1]
    wait_until(lambda: gate.get_metric("dead_letters_total") == 1)
    channel.connection.close()
    wait_until(lambda: gate.get_metric("edge_connections") == 0)

    parameters = pika.URLParameters(edge.url)
    parameters.credentials = pika.credentials.ExternalCredentials()
    with pytest.raises(pika.exceptions.AuthenticationError):
        pika.BlockingConnection(parameters)


def test_permission_check_leaves_no_message_in_recent_history_exchange(environment, edge):
    environment.channel.exchange_declare("history", "x-recent-history")
    edge.start_gate({**EXCHANGE_GUARD, "exchange": "history"})
    channel = edge.open_channel()
    publish_message(channel, make_invalid_order(1), "history")
    publish_message(channel, make_order(2), "history")
    channel.basic_qos()
    environment.channel.queue_bind("billing", "history")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [2]
