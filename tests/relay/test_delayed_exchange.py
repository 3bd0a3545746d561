"""A delayed-message exchange as the target, which returns a publish and still delivers it."""

import pytest

from proxy.amqp import field_tables, frames
from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Frame, encode_short_string
from proxy.amqp.properties import Properties
from proxy.broker.delayed_exchange import requests_delay
from testkit.frame_rewriter import FrameRewriter
from testkit.polling import wait_until
from testkit.tcp_proxy import TcpProxy
from tests.dlq.helpers import DlqCliRunner, make_gate_headers
from tests.environment import get_order_ids, make_order, make_route

DELAY = {"x-delay": 100}
FAST_RETRY = {"delays": ["50ms"]}


class DelayedExchangeRewriter(FrameRewriter):
    """Makes the topic exchange `orders` imitate the plugin, without the delay itself."""

    def __init__(self, *sockets):
        super().__init__(*sockets)
        self._publish_frames = []

    def handle_client_frame(self, frame):
        if frame.method_id == MethodId.BASIC_PUBLISH and b"\x06orders" in frame.payload:
            self._publish_frames = [frame]
        elif self._publish_frames and frame.channel:
            self._publish_frames.append(frame)
            if frame.frame_type == FrameType.BODY:
                self._return_if_delayed(*self._publish_frames)
            if frame.frame_type != FrameType.HEADER:
                self._publish_frames = []
        self.send_to_broker(frame)

    def _return_if_delayed(self, publish, header, body):
        if b"x-delay" in header.payload:
            payload = MethodId.BASIC_RETURN.to_bytes(4) + (312).to_bytes(2)
            payload += encode_short_string(b"NO_ROUTE") + publish.payload[6:-1]
            self.send_to_client(Frame(FrameType.METHOD, publish.channel, payload), header, body)

    def handle_broker_frame(self, frame):
        if frame.method_id == MethodId.CHANNEL_CLOSE and b"exchange 'orders'" in frame.payload:
            text = frames.decode_close(frame.payload)[1]
            text = text.replace("current is 'topic'", "current is ''x-delayed-message''")
            payload = frame.payload[:6] + encode_short_string(text.encode()) + frame.payload[-4:]
            frame = Frame(frame.frame_type, frame.channel, payload)
        self.send_to_client(frame)


@pytest.fixture
def get_broker_settings(environment, rabbitmq):
    """A function that returns the `broker` section for a URL, behind DelayedExchangeRewriter."""
    environment.bind_queue()
    with TcpProxy(rabbitmq.port, DelayedExchangeRewriter) as tcp_proxy:
        yield lambda url: {"url": url.replace(f":{rabbitmq.port}/", f":{tcp_proxy.port}/")}


@pytest.mark.parametrize(
    ("may_configure", "exchange_type", "dead_letter_count"),
    [(True, None, 0), (False, "x-delayed-message", 0), (False, None, 50)],
    ids=["detected", "configured", "unknown"],
)
def test_delayed_message_is_published_once(
    environment, get_broker_settings, may_configure, exchange_type, dead_letter_count
):
    url = environment.create_user("gate", configure=".*" if may_configure else r"\.")
    route = make_route(exchange_type=exchange_type, retry=FAST_RETRY)
    gate = environment.start_gate(broker=get_broker_settings(url), routes=[route])
    environment.publish_messages(map(make_order, range(50)), headers=DELAY)
    outcome = "dead_lettered" if dead_letter_count else "forwarded"
    wait_until(lambda: gate.get_metric("messages_total", outcome=outcome) == 50)
    assert gate.stop() == 0
    assert sorted(get_order_ids(environment.consume_messages("billing", 50))) == list(range(50))
    assert environment.get_queue_depth("orders.inbound") == 0
    environment.wait_for_depth("orders.dead", dead_letter_count)


def test_replay_publishes_a_delayed_message_once(environment, get_broker_settings, cli):
    dlq = DlqCliRunner(environment, cli)
    dlq.declare_topology()
    dlq.write_settings(broker=get_broker_settings(environment.url))
    dlq.publish_dead_letters([make_order(1)], make_gate_headers() | DELAY)
    dlq.run_command("replay", "--yes")
    assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
    assert environment.get_queue_depth("orders.dead") == 0


def test_return_from_an_ordinary_exchange_is_unroutable_despite_x_delay(environment):
    environment.start_gate(routes=[make_route(retry=FAST_RETRY)])
    environment.publish_message(make_order(1), headers=DELAY)
    [(_, properties, _)] = environment.consume_messages("orders.dead", 1)
    assert "no queue is bound" in properties.headers["x-gate-error"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *[(value, True) for value in (1, 2**32 - 1, 1.5, "250")],
        *[(value, False) for value in (0, -100, 2**32, 0.5, float("nan"), True, "-5", "soon")],
    ],
)
def test_requests_delay_accepts_the_values_that_the_plugin_accepts(value, expected):
    properties = Properties()
    properties.headers = field_tables.split_table(field_tables.encode_table({"x-delay": value})[4:])
    assert requests_delay(properties.encode()) is expected
