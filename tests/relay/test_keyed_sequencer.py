"""The I/O-free parts of `ordering_key`: sequencing, selective acks, key reading and settings."""

import gzip
import random
import struct

import pytest

from proxy.amqp.frames import Message
from proxy.config.changes import requires_new_consumer
from proxy.config.model import InvalidSettingsError
from proxy.config.routes import RouteSettings
from proxy.relay.ordering import KeyedSequencer, SelectiveAckTracker
from proxy.validation.ordering_key import OrderingKeyReader
from scripts.chaos.clients import count_reordered
from testkit.raw_amqp_client import encode_properties
from tests.environment import make_route


def make_delivery(tag):
    delivery = Message(b"", b"", b"", b"x" * tag)
    delivery.delivery_tag = tag
    return delivery


@pytest.mark.parametrize("seed", range(20))
def test_active_deliveries_are_exactly_the_oldest_unresolved_of_each_key(seed):
    rng, sequencer = random.Random(seed), KeyedSequencer()
    keys = [None, *range(rng.choice([0, 2, 30]))]
    unresolved, active_tags, last_tag = {}, set(), 0
    while last_tag < 300 or unresolved:
        if last_tag < 300 and (not unresolved or rng.random() < 0.6):
            last_tag += 1
            unresolved[last_tag] = rng.choice(keys)
            if sequencer.add_delivery(unresolved[last_tag], make_delivery(last_tag)):
                active_tags.add(last_tag)
        else:
            tag = rng.choice(sorted(active_tags))
            active_tags.remove(tag)
            del unresolved[tag]
            if successor := sequencer.release_key(tag):
                active_tags.add(successor.delivery_tag)
            assert sequencer.release_key(tag) is None
        oldest_tags = {key: tag for tag, key in reversed(unresolved.items())}
        assert active_tags == set(oldest_tags.values())
        assert len(sequencer) == len(oldest_tags)


@pytest.mark.parametrize("seed", range(20))
def test_selective_acks_settle_each_resolved_tag_once_and_no_other(seed):
    rng, tracker = random.Random(seed), SelectiveAckTracker()
    unresolved, resolved, settled = list(range(1, 101)), {}, {}
    tracker.record_deliveries([make_delivery(tag) for tag in unresolved], 0)

    def apply_frames(data):
        for method_id, tag, multiple in struct.iter_unpack(">9xHQBx", data):
            assert tag not in settled
            for covered_tag in range(1, tag + 1) if multiple else [tag]:
                settled.setdefault(covered_tag, method_id == 80)
        assert settled == resolved

    while len(unresolved) > seed:
        tag = unresolved.pop(rng.randrange(min(len(unresolved), 4)))
        resolved[tag] = rng.random() < 0.8
        (tracker.record_ack if resolved[tag] else tracker.record_reject)(tag)
        if rng.random() < 0.5:
            tracker.collect_resolutions()
            assert tracker.unresolved_bytes == sum(unresolved)
            if rng.random() < 0.4:
                apply_frames(tracker.take_settlement_frames(1))
    apply_frames(tracker.take_final_settlement_frames(1))


@pytest.mark.parametrize(
    ("locator", "envelope_format", "body", "properties", "expected"),
    [
        ("routing_key", "plain", b"", {}, "order.eu"),
        ("property:type", "plain", b"", {"type": b"a"}, "a"),
        ("header:absent", "plain", b"", {}, None),
        ("body:/a/b", "plain", b'{"a": {"b": 7}}', {}, "7"),
        ("body:/a", "plain", b'\xef\xbb\xbf{"a": "\\u0037"}', {}, "7"),
        (
            "body:/a",
            "plain",
            gzip.compress(b'{"a": 7}', mtime=0),
            {"content_encoding": b"gzip"},
            "7",
        ),
        ("body:/a", "confluent", b'\0\0\0\0\1{"a": 7}', {}, "7"),
        ("body:/a", "plain", b'{"a": [7]}', {}, None),
        ("body:/a", "plain", b"{}", {}, None),
        ("body:/a", "plain", b"\xff{", {}, None),
        ("body:/a", "plain", b"not gzip", {"content_encoding": b"gzip"}, None),
        ("body:/a", "plain", b'{"a": 7}' + b" " * 100, {}, None),
    ],
)
def test_key_is_read_as_text_or_is_absent(locator, envelope_format, body, properties, expected):
    route = RouteSettings.parse_fields(**make_route(ordering_key=locator, format=envelope_format))
    message = Message(b"front", b"order.eu", encode_properties(**properties), body)
    assert OrderingKeyReader(locator, route, 100).read_key(message) == expected


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"ordering_key": "routing_key", "ordered": True}, "not both"),
        ({"ordering_key": "customer"}, "header:NAME"),
        ({"ordering_key": 'body:/a"b'}, "ordering_key"),
    ],
)
def test_invalid_ordering_key_is_refused(changes, error):
    with pytest.raises(InvalidSettingsError, match=error):
        RouteSettings.parse_fields(**make_route(**changes))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ordering_key": "body:/b"}, True),
        ({"format": "rebus"}, True),
        ({"mode": "observe"}, False),
    ],
)
def test_reload_replaces_the_consumer_if_keys_can_change(changes, expected):
    route = make_route(ordering_key="body:/a")
    assert (
        requires_new_consumer(
            RouteSettings.parse_fields(**route), RouteSettings.parse_fields(**route | changes)
        )
        is expected
    )


def test_chaos_order_check_counts_only_inversions_within_a_key():
    assert count_reordered([12, 2, 3, 502]) == 0
    assert count_reordered([502, 12, 2, 3]) == 2
