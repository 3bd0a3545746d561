"""Login checks, and the session's handling of arbitrary client input."""

import random
import struct

import pytest
from structlog.testing import capture_logs

from proxy.amqp.constants import FrameType, MethodId
from proxy.amqp.frames import Message
from proxy.edge.metrics import CloseCause
from testkit import raw_amqp_client
from testkit.raw_amqp_client import (
    encode_content,
    encode_frame,
    encode_long_string,
    encode_properties,
    encode_publish,
    encode_short_string,
)
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD
from tests.edge.session_driver import (
    CLIENT_HANDSHAKE,
    OPEN_OK_FRAME,
    ORDER_PROPERTIES,
    SessionDriver,
    encode_method,
    encode_start_ok,
)
from tests.environment import make_invalid_order, make_order

DRIVER = SessionDriver(
    {**EXCHANGE_GUARD, "routing_key": "k", "return_reason": True, "rpc": {}}, QUEUE_GUARD
)
HEARTBEAT_FRAME = encode_frame(FrameType.HEARTBEAT, 0, b"")


def encode_amqplain_start_ok(user):
    response = encode_short_string(b"LOGIN") + b"S" + encode_long_string(user)
    return encode_start_ok(b"AMQPLAIN", response)


@pytest.mark.parametrize(
    ("start_ok", "is_allowed_locally", "is_allowed_remotely"),
    [
        (encode_start_ok(), True, False),
        (encode_start_ok(response=b"admin\0guest\0pw"), True, False),
        (encode_amqplain_start_ok(b"guest"), True, False),
        (encode_start_ok(b"ANONYMOUS", b""), True, False),
        (encode_start_ok(b"EXTERNAL", b""), False, False),
        (encode_start_ok(response=b"\0billing\0guest"), True, True),
        (encode_amqplain_start_ok(b"billing"), True, True),
    ],
)
def test_login_cannot_use_gate_loopback_address_or_certificate(
    start_ok, is_allowed_locally, is_allowed_remotely
):
    for is_remote, is_allowed in ((False, is_allowed_locally), (True, is_allowed_remotely)):
        session = DRIVER.create_session(is_remote_client_via_loopback=is_remote)
        start = DRIVER.read_client_output()[0].payload
        assert (b"EXTERNAL" in start, b"ANONYMOUS" in start) == (False, not is_remote)
        session.receive_client_data(start_ok)
        assert [frame.encode() for frame in DRIVER.read_broker_output()] == [start_ok] * is_allowed
        reply_codes = [int.from_bytes(frame.payload[4:6]) for frame in DRIVER.read_client_output()]
        assert reply_codes == ([] if is_allowed else [403])


def test_publish_before_login_is_accepted_is_not_validated():
    session = DRIVER.create_session()
    publish = encode_publish(b"orders", b"k", ORDER_PROPERTIES, make_invalid_order(1))
    channel_open = encode_method(1, MethodId.CHANNEL_OPEN, b"\0")
    session.receive_client_data(CLIENT_HANDSHAKE + channel_open + publish)
    session.receive_broker_data(
        encode_method(0, MethodId.CONNECTION_CLOSE, (403).to_bytes(2) + bytes(5))
    )
    assert [frame.channel for frame in DRIVER.read_broker_output()] == [0, 0, 0]
    assert (session.closer.close_reason[0], DRIVER.sink.dead_letters) == (CloseCause.REFUSED, [])


def test_connection_blocked_and_update_secret_are_forwarded_unchanged():
    session = DRIVER.open_session()
    arguments = encode_long_string(b"token") + encode_short_string(b"refresh")
    update_secret = encode_method(0, MethodId.CONNECTION_UPDATE_SECRET, arguments)
    broker_frames = [
        encode_method(0, MethodId.CONNECTION_BLOCKED, encode_short_string(b"low on memory")),
        raw_amqp_client.encode_method(0, 10, 71),  # connection.update-secret-ok
    ]
    session.receive_client_data(update_secret)
    session.receive_broker_data(b"".join(broker_frames))
    output = DRIVER.read_broker_output() + DRIVER.read_client_output()
    assert [frame.encode() for frame in output] == [update_secret, *broker_frames]


def test_full_dead_letter_buffer_delays_deliveries_but_not_channel_close():
    session = DRIVER.open_session()
    session.receive_client_data(
        encode_method(1, MethodId.CHANNEL_OPEN, b"\0")
        + encode_method(1, MethodId.BASIC_GET, b"\0\0\x07billing\0")
    )
    DRIVER.sink.is_full = True
    get_ok = encode_method(1, MethodId.BASIC_GET_OK, struct.pack(">QB", 1, 0) + bytes(6))
    session.receive_broker_data(
        get_ok + encode_content(1, ORDER_PROPERTIES, make_invalid_order(1)) + HEARTBEAT_FRAME
    )
    assert [frame.encode() for frame in DRIVER.read_client_output()] == [HEARTBEAT_FRAME]
    assert DRIVER.sink.dead_letters == []
    DRIVER.read_broker_output()
    session.receive_client_data(encode_method(1, MethodId.CHANNEL_CLOSE, bytes(7)))
    session.receive_broker_data(encode_method(1, MethodId.CHANNEL_CLOSE_OK))
    assert [frame.method_id for frame in DRIVER.read_broker_output()] == [MethodId.CHANNEL_CLOSE]
    assert DRIVER.read_client_output()[-1].method_id == MethodId.CHANNEL_CLOSE_OK
    assert DRIVER.sink.dead_letters == []


@pytest.mark.parametrize("client_answers", [True, False])
def test_shutdown_closes_client_and_then_broker_connection(client_answers):
    session = DRIVER.open_session()
    session.closer.start_shutdown(1)
    session.process_pending()
    [close] = DRIVER.read_client_output()
    assert (close.method_id, close.payload[4:6]) == (MethodId.CONNECTION_CLOSE, (320).to_bytes(2))
    assert DRIVER.read_broker_output() == []
    if client_answers:
        session.receive_client_data(encode_method(0, MethodId.CONNECTION_CLOSE_OK))
    else:
        session.closer.handle_client_disconnect()
        session.process_pending()
    assert [frame.method_id for frame in DRIVER.read_broker_output()] == [MethodId.CONNECTION_CLOSE]
    assert (session.state.client.is_closed, session.state.broker.is_closed) == (True, False)
    session.receive_broker_data(encode_method(0, MethodId.CONNECTION_CLOSE_OK))
    assert (session.state.broker.is_closed, DRIVER.read_client_output()) == (True, [])


def build_client_frames():
    """Return a sample of what a client sends on channels 1 and 2."""
    nested_array = b"A" + encode_long_string(
        b"S" + encode_long_string(b"k") + b"F" + encode_long_string(b"\x01at\x01")
    )
    rpc_properties = encode_properties(
        type=b"order.created", headers=b"\x02CC" + nested_array, reply_to=b"r", correlation_id=b"c"
    )
    settlement, queue = struct.pack(">QB", 1, 1), b"\0\0\x07billing"
    return [
        encode_method(1, MethodId.BASIC_ACK, settlement),
        encode_method(1, MethodId.BASIC_NACK, settlement),
        encode_method(1, MethodId.BASIC_REJECT, settlement),
        encode_method(1, MethodId.QUEUE_DECLARE, queue + bytes(5)),
        encode_method(1, MethodId.BASIC_CONSUME, queue + b"\x01t\x0a" + bytes(4)),
        encode_method(1, MethodId.BASIC_CANCEL, b"\x01t\x01"),
        *(
            encode_publish(b"orders", routing_key, properties, make_body(1), channel)
            for routing_key, properties in ((b"k", ORDER_PROPERTIES), (b"other", rpc_properties))
            for make_body in (make_order, make_invalid_order)
            for channel in (1, 2)
        ),
        encode_method(2, MethodId.TX_COMMIT),
        encode_method(2, MethodId.TX_ROLLBACK),
        HEARTBEAT_FRAME,
        encode_method(2, MethodId.CHANNEL_CLOSE, bytes(7)),
        encode_method(2, MethodId.CHANNEL_CLOSE_OK),
    ]


def corrupt_frames(rng, data):
    data = bytearray(data)
    offset = rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            data[offset] = rng.choice([0, 1, 255, rng.randrange(256)])
        case 1:
            data[offset : offset + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
        case 2:  # A well-formed frame with a truncated payload.
            size = int.from_bytes(data[3:7])
            data[3 : 7 + size] = encode_long_string(data[7 : 7 + rng.randrange(size + 1)])
        case 3:  # An arbitrary method of a known class.
            channel, class_id = rng.randrange(3), rng.choice([10, 20, 60, 85, 90])
            data = raw_amqp_client.encode_method(channel, class_id, offset)
    return bytes(data)


def test_corrupted_client_input_never_crashes_or_hangs_session():
    rng, client_frames = random.Random(6), build_client_frames()
    close_causes, forwarded_count = set(), 0
    setup_frames = [
        encode_method(1, MethodId.CHANNEL_OPEN, b"\0"),
        encode_method(1, MethodId.CONFIRM_SELECT, b"\0"),
        encode_method(2, MethodId.CHANNEL_OPEN, b"\0"),
        encode_method(2, MethodId.TX_SELECT),
    ]
    for _ in range(4000):
        inputs = [CLIENT_HANDSHAKE, *setup_frames, *rng.choices(client_frames, k=8)]
        for index in rng.sample(range(len(inputs)), rng.randint(1, 2)):
            inputs[index] = corrupt_frames(rng, inputs[index])
        session = DRIVER.create_session(is_remote_client_via_loopback=rng.random() < 0.02)
        data = b"".join(inputs[1:])
        with capture_logs():
            session.receive_client_data(inputs[0])
            session.receive_broker_data(OPEN_OK_FRAME)
            chunk_size = rng.choice([3, 50, len(data)])
            for offset in range(0, len(data), chunk_size):
                session.receive_client_data(data[offset : offset + chunk_size])
            session.receive_broker_data(
                encode_method(1, MethodId.CHANNEL_OPEN_OK, bytes(4))
                + encode_method(1, MethodId.CONFIRM_SELECT_OK)
            )
        for item in DRIVER.read_broker_output():
            if isinstance(item, Message) and (item.exchange, item.routing_key) == (b"orders", b"k"):
                forwarded_count += 1
                assert b'"amount"' in item.body
        DRIVER.read_client_output()
        close_causes.add(session.closer.close_reason and session.closer.close_reason[0])
    assert close_causes >= {None, CloseCause.PROTOCOL, CloseCause.REFUSED}
    assert forwarded_count > 1000
