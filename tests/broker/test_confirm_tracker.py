from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from proxy.amqp import frames
from proxy.amqp.constants import MethodId
from proxy.amqp.frames import Message
from proxy.amqp.parser import FrameParser
from proxy.broker.confirm_tracker import ConfirmTracker, OutgoingMessage, PublishFailure


class BrokerModel(RuleBasedStateMachine):
    """Simulates the broker on both channels, and checks the tracker's invariants."""

    def __init__(self):
        super().__init__()
        self.tracker = ConfirmTracker()
        self.last_tag = self.sequence = 0
        self.unsettled_tags = set()
        self.unconfirmed_tags = {}
        self.bodies = {}
        self.returned = set()
        self.rejected = set()
        self.confirmed = set()
        self.nacked = set()
        self.enqueued = Counter()

    def deliver_message(self):
        self.last_tag += 1
        self.unsettled_tags.add(self.last_tag)
        return self.last_tag

    def publish_message(self, tag):
        self.sequence += 1
        self.unconfirmed_tags[self.sequence] = tag
        self.tracker.record_publishes([OutgoingMessage(b"x", b"k", b"\0\0", self.bodies[tag], tag)])

    @rule(body=st.sampled_from([b"same", b"same", b"other"]), unroutable=st.booleans())
    def forward_delivery(self, body, unroutable):
        tag = self.deliver_message()
        self.bodies[tag] = body
        self.publish_message(tag)
        if unroutable:
            self.returned.add(self.sequence)
            self.tracker.record_return(Message(b"x", b"k", b"\0\0", body))

    @rule()
    def reject_delivery(self):
        self.rejected.add(tag := self.deliver_message())
        self.tracker.record_reject(tag)

    @precondition(lambda self: self.unconfirmed_tags)
    @rule(data=st.data(), multiple=st.booleans(), is_ack=st.sampled_from([True, True, True, False]))
    def confirm_publish(self, data, multiple, is_ack):
        number = data.draw(st.sampled_from(sorted(self.unconfirmed_tags)))
        covered = [
            candidate
            for candidate in self.unconfirmed_tags
            if candidate == number or (multiple and candidate < number)
        ]
        is_ack = is_ack or bool(self.returned.intersection(covered))
        for candidate in covered:
            tag = self.unconfirmed_tags.pop(candidate)
            (self.confirmed if is_ack else self.nacked).add(tag)
            self.enqueued[self.bodies[tag]] += is_ack and candidate not in self.returned
        for message, failure in self.tracker.record_confirm(number, multiple, is_ack)[1]:
            self.confirmed.discard(message.delivery_tag)
            if failure is PublishFailure.RETURNED:
                self.publish_message(message.delivery_tag)

    @rule()
    def advance_resolved_tag(self):
        self.tracker.advance_resolved_tag()

    @rule()
    def flush_settlements(self):
        self.apply_settlements(self.tracker.take_settlement_frames(1))

    def apply_settlements(self, data):
        for frame in FrameParser().receive_data(data):
            tag, multiple = frames.decode_settlement(frame.payload)
            assert tag in self.unsettled_tags, "the broker would close the channel"
            covered = {
                candidate
                for candidate in self.unsettled_tags
                if candidate == tag or (multiple and candidate < tag)
            }
            self.unsettled_tags -= covered
            if frame.method_id == MethodId.BASIC_NACK:
                assert covered <= self.rejected
            else:
                assert covered <= self.confirmed
                self.enqueued.subtract(self.bodies[candidate] for candidate in covered)
                assert min(self.enqueued.values()) >= 0, "more were acked than were enqueued"

    def teardown(self):
        self.apply_settlements(self.tracker.take_final_settlement_frames(1))
        assert self.unsettled_tags == self.nacked | set(self.unconfirmed_tags.values())


test_each_tag_is_settled_once_and_only_after_confirm = BrokerModel.TestCase
BrokerModel.TestCase.settings = settings(max_examples=300, stateful_step_count=30)


def test_consecutive_confirms_produce_one_multiple_ack():
    tracker = ConfirmTracker()
    for tag in range(1, 6):
        tracker.record_publishes([OutgoingMessage(b"", b"", b"", b"", tag)])
    tracker.record_confirm(5, False, True)
    assert tracker.take_settlement_frames(1) == b""
    tracker.record_confirm(4, True, True)
    assert tracker.take_settlement_frames(1) == frames.encode_ack(1, 5, multiple=True)


def test_return_with_changed_properties_counts_as_failure():
    tracker = ConfirmTracker()
    tracker.record_publishes([message := OutgoingMessage(b"x", b"k", b"sent", b"body", 1)])
    tracker.record_return(Message(b"x", b"k", b"stamped by the broker", b"body"))
    assert tracker.record_confirm(1, False, True) == ([], [(message, PublishFailure.RETURNED)])
