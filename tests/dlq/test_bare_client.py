"""The benchmark's bare client is a valid baseline only while it makes the calls of `dlq list`."""

from bench.peers.bare_dlq_list import rotate_queue
from proxy.amqp.constants import MethodId
from testkit.frame_rewriter import FrameRewriter
from testkit.tcp_proxy import TcpProxy
from tests.environment import get_order_ids, make_order

COUNT = 1700
RECORDED_METHODS = (MethodId.BASIC_CONSUME, MethodId.BASIC_CANCEL, MethodId.TX_COMMIT)


def test_bare_client_makes_the_broker_calls_of_list(environment, dlq):
    calls = []

    class CallRecorder(FrameRewriter):
        def handle_client_frame(self, frame):
            if frame.method_id in RECORDED_METHODS:
                calls.append(frame.method_id)
            elif frame.method_id in (MethodId.BASIC_QOS, MethodId.BASIC_ACK) or (
                # The permission check of `dlq` is not a mandatory publish.
                frame.method_id == MethodId.BASIC_PUBLISH and frame.payload[-1]
            ):
                calls.append(frame.payload)
            self.send_to_broker(frame)

    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(COUNT)))
    environment.wait_for_depth("orders.dead", COUNT)
    with TcpProxy(environment.rabbitmq.port, CallRecorder) as proxy:
        url = environment.url.replace(f":{environment.rabbitmq.port}", f":{proxy.port}")
        dlq.write_settings(broker={"url": url})
        assert f"{COUNT:,} dead letters" in dlq.run_command("list").stdout
        list_calls, calls[:] = calls.copy(), []
        assert rotate_queue(url, b"orders.dead") == COUNT
    assert len(list_calls) > COUNT
    assert calls == list_calls
    assert get_order_ids(environment.consume_messages("orders.dead", COUNT)) == list(range(COUNT))
