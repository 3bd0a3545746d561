import struct
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.amqp.frames import (
    ContentTooLargeError,
    Frame,
    Message,
    ProtocolError,
    append_message_frames,
    encode_basic_publish,
)
from proxy.amqp.parser import FrameParser
from testkit import raw_amqp_client

names = st.binary(max_size=12)


@st.composite
def stream_items(draw, channel):
    """Generate an expected parser result and the encoded frames that produce it."""
    kind = draw(st.sampled_from(["deliver", "get", "publish", "return", "method"]))
    if kind == "method":
        payload = b"\x00\x3c\x00\x50" + draw(names)
        return Frame(1, channel, payload), [raw_amqp_client.encode_frame(1, channel, payload)]
    exchange, routing_key, body = draw(names), draw(names), draw(st.binary(max_size=40))
    properties = b"\0\0" + draw(names)
    tag = draw(st.integers(1, 2**64 - 1)) if kind in ("deliver", "get") else 0
    redelivered = draw(st.integers(0, 1)) if tag else 0
    address = raw_amqp_client.encode_short_string(exchange) + raw_amqp_client.encode_short_string(
        routing_key
    )
    method_number, arguments = {
        "deliver": (
            60,
            raw_amqp_client.encode_short_string(draw(names))
            + struct.pack(">QB", tag, redelivered)
            + address,
        ),
        "get": (71, struct.pack(">QB", tag, redelivered) + address + bytes(4)),
        "publish": (40, b"\0\0" + address + b"\0"),
        "return": (50, b"\x01\x38" + raw_amqp_client.encode_short_string(b"NO_ROUTE") + address),
    }[kind]
    method = struct.pack(">HH", 60, method_number) + arguments
    fragment_size = draw(st.sampled_from([7, 100]))
    frames = [
        raw_amqp_client.encode_frame(1, channel, method),
        raw_amqp_client.encode_frame(
            2, channel, struct.pack(">HHQ", 60, 0, len(body)) + properties
        ),
        *(
            raw_amqp_client.encode_frame(3, channel, body[offset : offset + fragment_size])
            for offset in range(0, len(body), fragment_size)
        ),
    ]
    expected = Message(
        exchange,
        routing_key,
        properties,
        body,
        tag,
        redelivered,
        channel,
        60 << 16 | method_number,
        method,
    )
    return expected, frames


@st.composite
def frame_streams(draw):
    channel_queues = [
        [(Frame(8, 0, b""), raw_amqp_client.encode_frame(8, 0, b""))] * draw(st.integers(0, 2))
    ]
    for channel in (1, 300):
        channel_queue = []
        for expected, frames in draw(st.lists(stream_items(channel), max_size=4)):
            channel_queue += [(None, frame) for frame in frames[:-1]] + [(expected, frames[-1])]
        channel_queues.append(channel_queue)
    interleaved = []
    while channel_queues := [channel_queue for channel_queue in channel_queues if channel_queue]:
        channel_queue = channel_queues[draw(st.integers(0, len(channel_queues) - 1))]
        interleaved += [
            channel_queue.pop(0)
            for _ in range(min(len(channel_queue), draw(st.sampled_from([1, 9]))))
        ]
    return [expected for expected, _ in interleaved if expected], b"".join(
        data for _, data in interleaved
    )


def parse_in_chunks(data, split_offsets, **limits):
    parser = FrameParser(**limits)
    boundaries = [0, *sorted(offset % (len(data) + 1) for offset in split_offsets), len(data)]
    return [
        result
        for start, end in pairwise(boundaries)
        for result in parser.receive_data(data[start:end])
    ]


@given(frame_streams(), st.lists(st.integers(0, 10_000), max_size=12))
def test_parser_result_is_independent_of_chunking(stream, split_offsets):
    expected, data = stream
    assert (
        parse_in_chunks(data, [])
        == parse_in_chunks(data, split_offsets)
        == parse_in_chunks(data, range(len(data)))
        == expected
    )


@given(frame_streams(), st.integers(0, 10_000), st.integers(0, 255))
def test_corrupt_stream_result_is_independent_of_chunking(stream, index, value):
    data = bytearray(stream[1] or b"\0")
    data[index % len(data)] = value

    def parse_or_report_error(split_offsets):
        try:
            return parse_in_chunks(bytes(data), split_offsets, frame_max=4096, content_max=10_000)
        except ProtocolError:
            return "error"

    assert parse_or_report_error([]) == parse_or_report_error(range(len(data)))


@given(names, st.binary(max_size=200), st.sampled_from([40, 4096]))
def test_message_frames_match_independent_encoder(routing_key, body, frame_max):
    chunks = []
    append_message_frames(
        chunks,
        5,
        encode_basic_publish(b"x", routing_key, mandatory=False),
        b"\0\0",
        body,
        frame_max,
    )
    method = raw_amqp_client.encode_method(
        5, 60, 40, b"\0\0\x01x" + raw_amqp_client.encode_short_string(routing_key) + b"\0"
    )
    assert b"".join(chunks) == method + raw_amqp_client.encode_content(
        5, b"\0\0", body, frame_max - 8
    )


def test_size_limits_apply_before_payload_is_received():
    with pytest.raises(ProtocolError, match="frame is larger"):
        FrameParser(frame_max=4096).receive_data(struct.pack(">BHI", 1, 1, 2**31))
    with pytest.raises(ContentTooLargeError, match="bodies are larger"):
        FrameParser(content_max=100).receive_data(
            raw_amqp_client.encode_publish(b"", b"", b"\0\0", bytes(101))[:-60]
        )
