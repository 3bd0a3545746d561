"""Model-based tests of a session, with arbitrary interleavings of client and broker actions."""

import struct

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from proxy.amqp.constants import MethodId
from proxy.config.topic_patterns import compile_topic_pattern
from proxy.edge.protocol.confirm_mapper import ConfirmSequenceMapper
from testkit.raw_amqp_client import encode_content, encode_publish, encode_short_string
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD
from tests.edge.session_driver import ORDER_PROPERTIES, SessionDriver, encode_method
from tests.environment import make_invalid_order, make_order

ACK, REJECT, NACK = MethodId.BASIC_ACK, MethodId.BASIC_REJECT, MethodId.BASIC_NACK
DRIVER = SessionDriver(EXCHANGE_GUARD, QUEUE_GUARD)
CHANNEL_NUMBERS, INDEXES = st.sampled_from([1, 2]), st.integers(0, 50)


def encode_settlement(channel, method_id, tag, multiple):
    return encode_method(channel, method_id, struct.pack(">QB", tag, multiple))


def pop_settled(unsettled, payload):
    """Apply an ack, nack or reject to `unsettled`. Return its method id and the removed entries."""
    method_id, tag, flags = struct.unpack(">IQB", payload)
    assert tag in unsettled
    is_multiple = flags & 1 and method_id != REJECT
    settled_tags = [other for other in unsettled if other <= tag] if is_multiple else [tag]
    return method_id, {settled_tag: unsettled.pop(settled_tag) for settled_tag in settled_tags}


class PublisherModel:
    """The publishes of one channel, as the client and the broker number them."""

    def __init__(self):
        self.client_count = self.broker_count = 0
        self.client_unconfirmed, self.broker_unconfirmed = {}, {}
        self.expected_confirms, self.confirmed = {}, {}


class ConfirmMachine(RuleBasedStateMachine):
    """Two channels in confirm mode, which are closed and reopened."""

    def __init__(self):
        super().__init__()
        self.session, self.publishers, self.order_id = DRIVER.open_session(), {}, 0
        for channel in (1, 2):
            self.open_channel(channel)

    def open_channel(self, channel):
        self.session.receive_client_data(encode_method(channel, MethodId.CHANNEL_OPEN, b"\0"))
        self.session.receive_client_data(encode_method(channel, MethodId.CONFIRM_SELECT, b"\0"))
        self.session.receive_broker_data(
            encode_method(channel, MethodId.CHANNEL_OPEN_OK, bytes(4))
            + encode_method(channel, MethodId.CONFIRM_SELECT_OK)
        )
        self.publishers[channel] = PublisherModel()
        DRIVER.discard_output()

    @rule(channel=CHANNEL_NUMBERS, validities=st.lists(st.booleans(), max_size=5))
    def publish_messages(self, channel, validities):
        publisher, valid_bodies = self.publishers[channel], []
        for is_valid in validities:
            self.order_id += 1
            publisher.client_count += 1
            body = (make_order if is_valid else make_invalid_order)(self.order_id)
            publisher.client_unconfirmed[publisher.client_count] = body
            if is_valid:
                valid_bodies.append(body)
                publisher.broker_count += 1
                publisher.broker_unconfirmed[publisher.broker_count] = body
            else:
                publisher.expected_confirms[body] = NACK
            self.session.receive_client_data(
                encode_publish(b"orders", b"k", ORDER_PROPERTIES, body, channel)
            )
        assert [message.body for message in DRIVER.read_broker_output()] == valid_bodies

    @rule(
        channel=CHANNEL_NUMBERS,
        index=INDEXES,
        method_id=st.sampled_from([ACK, NACK]),
        multiple=st.booleans(),
    )
    def confirm_publish(self, channel, index, method_id, multiple):
        publisher = self.publishers[channel]
        if tags := list(publisher.broker_unconfirmed):
            data = encode_settlement(channel, method_id, tags[index % len(tags)], multiple)
            _, settled = pop_settled(publisher.broker_unconfirmed, data[7:-1])
            publisher.expected_confirms |= dict.fromkeys(settled.values(), method_id)
            self.session.receive_broker_data(data)

    @rule(
        channel=CHANNEL_NUMBERS,
        closing_peers=st.sampled_from([("client",), ("broker",), ("client", "broker")]),
    )
    def reopen_channel(self, channel, closing_peers):
        session = self.session
        send_as = {"client": session.receive_client_data, "broker": session.receive_broker_data}
        for peer in closing_peers:
            send_as[peer](encode_method(channel, MethodId.CHANNEL_CLOSE, bytes(7)))
        for peer in closing_peers:
            other_peer = "broker" if peer == "client" else "client"
            send_as[other_peer](encode_method(channel, MethodId.CHANNEL_CLOSE_OK))
        self.open_channel(channel)

    @invariant()
    def check_client_receives_expected_confirms(self):
        for frame in DRIVER.read_client_output():
            publisher = self.publishers[frame.channel]
            method_id, settled = pop_settled(publisher.client_unconfirmed, frame.payload)
            assert all(
                b"amount" in body or not min(settled) < number < max(settled)
                for number, body in publisher.confirmed.items()
            ), "a multiple confirm spans a refused publish"
            assert all(
                publisher.expected_confirms.pop(body) == method_id for body in settled.values()
            )
            publisher.confirmed |= settled
        assert not any(publisher.expected_confirms for publisher in self.publishers.values())


class SettlementMachine(RuleBasedStateMachine):
    """Two consumers on one channel: one with manual acks and one with no-ack."""

    def __init__(self):
        super().__init__()
        self.session = DRIVER.open_session()
        self.session.receive_client_data(encode_method(1, MethodId.CHANNEL_OPEN, b"\0"))
        for consumer_tag, flags in ((b"manual", 0), (b"auto", 2)):
            encoded_tag = encode_short_string(consumer_tag)
            arguments = b"\0\0\x07billing" + encoded_tag + bytes([flags, 0, 0, 0, 0])
            self.session.receive_client_data(encode_method(1, MethodId.BASIC_CONSUME, arguments))
            self.session.receive_broker_data(
                encode_method(1, MethodId.BASIC_CONSUME_OK, encoded_tag)
            )
        DRIVER.discard_output()
        self.delivery_tag = 0
        self.broker_unacked, self.client_unacked, self.expected_settlements = {}, {}, {}

    @rule(consumer_tag=st.sampled_from([b"manual", b"auto"]), is_valid=st.booleans())
    def deliver_message(self, consumer_tag, is_valid):
        self.delivery_tag = tag = self.delivery_tag + 1
        self.broker_unacked[tag] = body = (make_order if is_valid else make_invalid_order)(tag)
        arguments = encode_short_string(consumer_tag) + struct.pack(">QB", tag, 0) + b"\0\0"
        self.session.receive_broker_data(
            encode_method(1, MethodId.BASIC_DELIVER, arguments)
            + encode_content(1, ORDER_PROPERTIES, body)
        )
        assert [message.body for message in DRIVER.read_client_output()] == [body] * is_valid
        if is_valid and consumer_tag == b"auto":
            self.expected_settlements[tag] = ACK
        elif is_valid:
            self.client_unacked[tag] = body

    @rule(index=INDEXES, method_id=st.sampled_from([ACK, NACK, REJECT]), multiple=st.booleans())
    def settle_delivery(self, index, method_id, multiple):
        if tags := list(self.client_unacked):
            data = encode_settlement(1, method_id, tags[index % len(tags)], multiple)
            _, settled = pop_settled(self.client_unacked, data[7:-1])
            self.expected_settlements |= dict.fromkeys(settled, method_id)
            self.session.receive_client_data(data)

    @rule(method_id=st.sampled_from([ACK, NACK]))
    def settle_all_deliveries(self, method_id):
        self.expected_settlements |= dict.fromkeys(self.client_unacked, method_id)
        self.client_unacked.clear()
        self.session.receive_client_data(encode_settlement(1, method_id, 0, True))

    @rule(index=INDEXES)
    def confirm_dead_letter(self, index):
        if dead_letters := DRIVER.sink.dead_letters:
            dead_letter = dead_letters.pop(index % len(dead_letters))
            self.expected_settlements[dead_letter.message.delivery_tag] = ACK
            dead_letter.on_finished(True)
            self.session.process_pending()

    @invariant()
    def check_broker_receives_expected_settlements(self):
        settlements = {}
        for frame in DRIVER.read_broker_output():
            method_id, settled = pop_settled(self.broker_unacked, frame.payload)
            settlements |= dict.fromkeys(settled, method_id)
        assert settlements == self.expected_settlements
        self.expected_settlements = {}


TestEachPublishIsConfirmedOnceWithItsOutcome = ConfirmMachine.TestCase
TestEachDeliveryIsSettledOnceByItsOwner = SettlementMachine.TestCase
ConfirmMachine.TestCase.settings = SettlementMachine.TestCase.settings = settings(max_examples=120)


def test_confirm_mapper_discards_gaps_once_confirmed():
    mapper = ConfirmSequenceMapper()
    for number in range(1, 1001):
        mapper.forward_count += 1
        assert mapper.record_refusal() == 2 * number
        if number > 1:
            assert mapper.map_confirm(number - 1, False) == [2 * number - 3]
        assert len(mapper._gaps) == 1
    assert mapper.map_confirm(1000, True) == [1999]
    assert (mapper.is_fully_confirmed, mapper._gaps) == (True, [])


def generate_words(*choices):
    return st.lists(st.sampled_from(choices), max_size=5)


def match_words(pattern, key):
    """The reference implementation of topic matching, on lists of words."""
    if pattern[:1] == ["#"]:
        return any(match_words(pattern[1:], key[index:]) for index in range(len(key) + 1))
    if not (pattern and key):
        return pattern == key
    return pattern[0] in ("*", key[0]) and match_words(pattern[1:], key[1:])


@settings(max_examples=500)
@given(
    generate_words("a", "b", "*", "#", "a+"), generate_words("a", "b", "*", "#", "a+", "aa", "\n")
)
def test_topic_pattern_agrees_with_reference_implementation(pattern, key):
    matches_key = compile_topic_pattern(".".join(pattern))
    assert matches_key(".".join(key).encode()) == match_words(pattern, key)
