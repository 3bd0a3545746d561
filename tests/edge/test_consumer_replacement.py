"""Consumers of a guarded queue while the guard cannot dead-letter."""

from testkit.polling import wait_until
from tests.edge.conftest import QUEUE_GUARD
from tests.environment import DEAD_LETTER, get_order_ids, make_invalid_order, make_order


class RecordingConsumer:
    def __init__(self, channel, queue, prefetch_count, global_qos=False, **options):
        self.channel, self.messages, self.is_acking = channel, [], True
        channel.basic_qos(prefetch_count=prefetch_count, global_qos=global_qos)
        self.tag = channel.basic_consume(queue, self.handle_delivery, **options)

    def handle_delivery(self, channel, *message):
        self.messages.append(message)
        if self.is_acking:
            channel.basic_ack(message[0].delivery_tag, multiple=True)

    def wait_for_messages(self, count):
        wait_until(lambda: self.channel.connection.sleep(0.01) or len(self.messages) >= count)


def test_consumers_drain_classic_and_quorum_queues_in_memory_alarm(environment, edge):
    environment.bind_queue("quorum", x_queue_type="quorum")
    gate = edge.start_gate(QUEUE_GUARD, {**QUEUE_GUARD, "name": "quorum", "queue": "quorum"})
    valid_ids = [number for number in range(1000) if number % 20]
    environment.publish_messages(
        [(make_order if number % 20 else make_invalid_order)(number) for number in range(1000)],
        "orders",
    )
    with environment.rabbitmq.raise_memory_alarm():
        consumers = [
            RecordingConsumer(edge.open_channel(), queue, 10) for queue in ("billing", "quorum")
        ]
        for consumer in consumers:
            consumer.wait_for_messages(950)
            assert get_order_ids(consumer.messages) == valid_ids
            assert {method.consumer_tag for method, *_ in consumer.messages} == {consumer.tag}
        assert gate.get_metric("edge_paused") == 2
    environment.wait_for_depth("orders.dead", 100)
    for consumer, queue in zip(consumers, ("billing", "quorum"), strict=True):
        consumer.channel.basic_cancel(consumer.tag)
        assert environment.get_consumer_count(queue) == 0
        consumer.channel.connection.close()
        assert environment.get_queue_depth(queue) == 0


def test_replacement_keeps_prefetch_count_and_forwards_broker_cancel(environment, edge):
    edge.start_gate(QUEUE_GUARD)
    environment.bind_queue("full", "unused", x_max_length=0, x_overflow="reject-publish")
    environment.channel.queue_bind("full", DEAD_LETTER["exchange"], "#")
    consumer, cancel_frames = RecordingConsumer(edge.open_channel(), "billing", 2), []
    consumer.is_acking = False
    consumer.channel.add_on_cancel_callback(cancel_frames.append)
    consumer.channel.basic_qos(prefetch_count=5)
    environment.publish_messages(
        [*map(make_invalid_order, range(200)), *map(make_order, range(10))], "orders"
    )
    consumer.wait_for_messages(2)
    assert environment.get_queue_depth("billing") == 8
    assert environment.get_consumer_count("billing") == 1
    consumer.channel.basic_consume("billing", consumer.handle_delivery)
    consumer.wait_for_messages(7)
    assert environment.get_queue_depth("billing") == 3
    environment.channel.queue_delete("billing")
    wait_until(lambda: consumer.channel.connection.sleep(0.01) or len(cancel_frames) == 2)
    assert consumer.tag in {frame.method.consumer_tag for frame in cancel_frames}


def test_global_prefetch_limit_excludes_withheld_deliveries(environment, edge):
    gate = edge.start_gate(QUEUE_GUARD)
    environment.bind_queue("full", "unused", x_max_length=0, x_overflow="reject-publish")
    environment.channel.queue_bind("full", DEAD_LETTER["exchange"], "#")
    environment.publish_messages(
        [*map(make_invalid_order, range(20)), *map(make_order, range(10))], "orders"
    )
    consumer = RecordingConsumer(edge.open_channel(), "billing", 2, global_qos=True)
    consumer.is_acking = False
    consumer.wait_for_messages(2)
    assert environment.get_queue_depth("billing") == 8
    environment.channel.queue_delete("full")
    wait_until(lambda: gate.get_metric("dead_letters_total") == 20)
    consumer.channel.basic_ack(consumer.messages[0][0].delivery_tag)
    consumer.wait_for_messages(3)
    assert environment.get_queue_depth("billing") == 7


def test_exclusive_consumer_is_not_replaced_and_resumes(environment, edge):
    gate = edge.start_gate(QUEUE_GUARD)
    environment.bind_queue("full", "unused", x_max_length=0, x_overflow="reject-publish")
    environment.channel.queue_bind("full", DEAD_LETTER["exchange"], "#")
    environment.publish_messages([make_invalid_order(0), make_order(1)], "orders")
    consumer = RecordingConsumer(edge.open_channel(), "billing", 1, exclusive=True)
    wait_until(lambda: gate.get_metric("edge_paused"))
    consumer.channel.connection.sleep(0.6)  # Two timer intervals, in which nothing may happen.
    assert (consumer.messages, consumer.channel.is_open) == ([], True)
    environment.channel.queue_delete("full")
    consumer.wait_for_messages(1)
