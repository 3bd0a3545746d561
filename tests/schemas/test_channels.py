"""The lookup of AsyncAPI channels by routing key."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.config.topic_patterns import compile_topic_pattern
from proxy.schemas import channels
from proxy.schemas.base import SchemaDefinition


def create_table(patterns):
    return channels.ChannelTable(
        SchemaDefinition(pattern, "", "", b"", routing_keys=(pattern,)) for pattern in patterns
    )


def join_words(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=4).map(".".join)


@given(st.sets(join_words("a", "b", "*", "#", "a{}")), join_words("a", "b", "ab", ""))
def test_most_specific_matching_pattern_wins(patterns, key):
    matches = [each for each in patterns if compile_topic_pattern(each, b"{}")(key.encode())]
    expected = [key] if key in patterns else sorted(matches, key=channels._rank_pattern)[:1]
    assert list(create_table(patterns).find_types(key, is_type_name=False)) == expected


def test_patterns_with_another_prefix_are_not_tried(monkeypatch):
    tried_patterns = []
    monkeypatch.setattr(
        channels,
        "compile_topic_pattern",
        lambda pattern, _: lambda _: tried_patterns.append(pattern),
    )
    create_table(f"shop.event{n}.{{id}}" for n in range(100)).find_types("shop.event9.1", False)
    assert tried_patterns == ["shop.event9.*"]
