"""A setting either takes effect or is refused with its cause."""

import pytest

from proxy.broker.connection import ConnectionFactory
from proxy.config.broker import BrokerSettings
from proxy.config.edge import GuardSettings
from proxy.config.model import InvalidSettingsError
from tests.environment import DEAD_LETTER

QUEUE_GUARD = {"name": "billing", "queue": "billing", "dead_letter": DEAD_LETTER}


@pytest.mark.parametrize(("key", "value"), [("routing_key", "order.*"), ("return_reason", True)])
def test_queue_guard_refuses_settings_of_an_exchange_guard(key, value):
    with pytest.raises(InvalidSettingsError, match=f"{key} needs an exchange guard"):
        GuardSettings.parse_fields(**QUEUE_GUARD, **{key: value})


def test_queue_guard_with_rpc_accepts_return_reason():
    assert GuardSettings.parse_fields(**QUEUE_GUARD, return_reason=True, rpc={}).return_reason


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "amqp://a?heartbeat=0"}, "must be 1 to 3600"),
        ({"url": "amqp://a?heartbeat=5s"}, "must be 1 to 3600"),
        ({"url": "amqp://a?heartbeat=5", "heartbeat": "10s"}, "different values"),
        ({"url": ["amqp://a?heartbeat=5", "amqp://b?heartbeat=6"]}, "different values"),
        ({"url": "amqp://a?frame_max=4096"}, "only auth and heartbeat"),
    ],
)
def test_unusable_url_parameter_is_refused(settings, cause):
    with pytest.raises(InvalidSettingsError, match=cause):
        BrokerSettings.parse_fields(**settings)


async def test_heartbeat_in_url_is_negotiated(environment, rabbitmq):
    factory = ConnectionFactory(BrokerSettings.parse_fields(url=f"{environment.url}?heartbeat=7"))
    connection = await factory.open_connection("test")
    try:
        listing = rabbitmq.run_rabbitmqctl("list_connections", "vhost", "timeout")
    finally:
        await connection.close()
    assert f"{environment.vhost}\t7" in listing.splitlines()
