"""A channel sends about 32 settlements at a time to a quorum queue; closing drops the rest."""

import asyncio

from proxy.amqp import frames, methods
from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.config.broker import BrokerSettings
from proxy.dlq.batch_consumer import BatchConsumer
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_order


def fill_queue(environment):
    environment.bind_queue(x_queue_type="quorum")
    environment.publish_messages(map(make_order, range(600)), "orders")


def drain_remaining_ids(environment, minimum_depth):
    wait_until(lambda: environment.get_queue_depth("billing") >= minimum_depth)
    return sorted(get_order_ids(environment.drain_queue("billing")))


async def test_ack_burst_is_applied_before_channel_closes(environment):
    fill_queue(environment)
    connection = await ConnectionFactory(
        BrokerSettings.parse_fields(url=environment.url)
    ).open_connection("test")
    channel, deliveries = await connection.open_channel(), asyncio.Queue()
    channel.on_messages = lambda messages: [deliveries.put_nowait(message) for message in messages]
    await channel.call_method(methods.encode_basic_qos(300))
    await channel.call_method(methods.encode_basic_consume("billing", "test"))
    tags = [(await deliveries.get()).delivery_tag for _ in range(300)]
    await channel.call_method(methods.encode_basic_cancel("test"))

    channel.write_frames(b"".join(frames.encode_ack(channel.number, tag) for tag in tags[1:]))
    await channel.wait_for_settlements("billing")
    await connection.close()
    assert drain_remaining_ids(environment, 301) == [0, *range(300, 600)]


async def test_batch_consumer_final_acks_are_applied_before_close(environment):
    fill_queue(environment)
    connection_factory = ConnectionFactory(BrokerSettings.parse_fields(url=environment.url))
    connection, topology = (
        await connection_factory.open_connection("test"),
        TopologyClient(connection_factory),
    )
    consumer = BatchConsumer(connection, topology, "billing")
    await consumer.request_messages(await topology.get_queue_depth("billing"))
    consumer.ack_messages(
        [message.delivery_tag for message in (await consumer.receive_batch())[1:]]
    )
    await consumer.close()
    await connection.close()
    await topology.close()
    assert drain_remaining_ids(environment, 1) == [0]
