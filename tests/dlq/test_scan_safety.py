"""Scans of queues that have a delivery-limit policy, or that deliver by priority."""

import pytest

from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Frame
from proxy.amqp.properties import Properties
from testkit.frame_rewriter import FrameRewriter
from testkit.ports import find_free_port
from testkit.tcp_proxy import TcpProxy
from tests.dlq.helpers import make_gate_headers
from tests.dlq.test_list import get_ids, scan_queue
from tests.environment import get_order_ids, make_order

PROPERTIES_OFFSET = 12


class DefaultPriorityRewriter(FrameRewriter):
    """Makes a classic priority queue behave like a quorum queue of RabbitMQ 4.3."""

    def handle_client_frame(self, frame):
        if frame.frame_type == FrameType.HEADER:
            properties = Properties(frame.payload[PROPERTIES_OFFSET:])
            properties.fields.setdefault("priority", b"\4")
            payload = frame.payload[:PROPERTIES_OFFSET] + properties.encode()
            frame = Frame(frame.frame_type, frame.channel, payload)
        self.send_to_broker(frame)


def publish_with_priorities(environment, priorities, first_id=0):
    for number, priority in enumerate(priorities, first_id):
        environment.publish_message(
            make_order(number),
            "orders.dlx",
            "orders.dead",
            headers=make_gate_headers(),
            message_id=f"m{number}",
            priority=priority,
        )


def enable_management_api(environment, dlq, port=None):
    management_url = f"http://127.0.0.1:{port or environment.rabbitmq.http_port}"
    dlq.write_settings(broker={"url": environment.url, "management_url": management_url})


@pytest.mark.parametrize("management_api", ["unset", "reachable", "unreachable"])
def test_scan_under_zero_delivery_limit_policy_loses_no_message(environment, dlq, management_api):
    environment.set_policy("^orders.dead$", {"delivery-limit": 0})
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(30)))
    if management_api != "unset":
        enable_management_api(
            environment, dlq, management_api == "unreachable" and find_free_port()
        )
    assert [get_ids(scan) for scan in scan_queue(dlq, 3)] == [list(range(30))] * 3
    assert get_order_ids(environment.consume_messages("orders.dead", 30)) == list(range(30))


def test_quorum_queue_is_held_if_management_api_shows_no_delivery_limit(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(30)))
    reader_url = environment.create_user("reader", "management", write="^$")
    dlq.write_settings(broker={"url": reader_url})
    assert "broker.management_url" in dlq.run_command("list", exit_code=3).stderr
    management_url = f"http://127.0.0.1:{environment.rabbitmq.http_port}"
    dlq.write_settings(broker={"url": reader_url, "management_url": management_url})
    assert [get_ids(scan) for scan in scan_queue(dlq, 3)] == [list(range(30))] * 3
    assert get_order_ids(environment.consume_messages("orders.dead", 30)) == list(range(30))


@pytest.mark.parametrize("priorities", [[1] * 200, [9, 4, 1, 0] * 49 + [0] * 4], ids=["1", "mixed"])
def test_replay_finds_last_message_under_strict_priorities(environment, dlq, priorities):
    dlq.declare_topology({"x-max-priority": 9})
    publish_with_priorities(environment, priorities)
    port = environment.rabbitmq.port
    with TcpProxy(port, DefaultPriorityRewriter) as tcp_proxy:
        dlq.write_settings(broker={"url": environment.url.replace(str(port), str(tcp_proxy.port))})
        dlq.run_command("replay", "--message-id", "m199", "--yes")
    assert environment.get_queue_depth("billing") == 1
    [(_, properties, _)] = environment.consume_messages("billing", 1)
    assert (properties.message_id, properties.priority) == ("m199", priorities[-1])
    remaining_ids = get_order_ids(environment.consume_messages("orders.dead", 199))
    assert remaining_ids == sorted(range(199), key=lambda number: -priorities[number])


@pytest.mark.parametrize("priorities", [[1], [9], [9, None, 1, 0]], ids=str)
def test_scan_of_quorum_queue_with_priorities_reads_each_message_once(environment, dlq, priorities):
    priorities = priorities * (100 // len(priorities))
    dlq.declare_topology()
    publish_with_priorities(environment, priorities)
    for scan in scan_queue(dlq, 3):
        assert sorted(get_ids(scan)) == list(range(100))
        for number, dead_letter in zip(get_ids(scan), scan, strict=True):
            priority = dead_letter.properties.get("priority")
            assert (priority and priority[0]) == priorities[number]
    dlq.run_command("replay", "--message-id", "m99", "--yes")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [99]
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 99))) == list(range(99))


def test_scan_that_leaves_messages_unread_exits_with_code_1(environment, dlq):
    class ArrivalRewriter(FrameRewriter):
        def handle_broker_frame(self, frame):
            if frame.frame_type == FrameType.METHOD and frame.method_id == MethodId.BASIC_DELIVER:
                publish_with_priorities(environment, [9])
            self.send_to_client(frame)

    dlq.declare_topology({"x-max-priority": 9})
    publish_with_priorities(environment, [9, 1, 1, 1] * 3)
    port = environment.rabbitmq.port
    with TcpProxy(port, ArrivalRewriter) as tcp_proxy:
        dlq.write_settings(broker={"url": environment.url.replace(str(port), str(tcp_proxy.port))})
        assert "were not read" in dlq.run_command("list", exit_code=1).stderr


def test_new_message_of_higher_priority_does_not_displace_older_message(environment, dlq):
    dlq.declare_topology({"x-max-priority": 9})
    publish_with_priorities(environment, [1] * 20)

    def publish_new_messages(read_count):
        if read_count == 1:
            publish_with_priorities(environment, [9] * 5, first_id=20)

    [scan] = scan_queue(dlq, on_message=publish_new_messages)
    assert sorted(get_ids(scan)) == list(range(25))
