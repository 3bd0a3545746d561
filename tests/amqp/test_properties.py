import struct

from hypothesis import given
from hypothesis import strategies as st

from proxy.amqp import field_tables
from proxy.amqp.properties import Properties
from proxy.amqp.property_reader import PropertyReader
from testkit.raw_amqp_client import encode_long_string, encode_properties, encode_short_string

# Few and short values, so that different messages often have the same length.
texts = st.sampled_from([b"", b"a", b"b", b"\x01", b"ab", b"\xff\x00"])
values = st.one_of(
    texts.map(lambda text: b"S" + encode_long_string(text)),
    st.sampled_from(
        [b"V", b"t\x01", b"b\x02", b"I\0\0\0\x05", b"F" + encode_long_string(b"\x01kV")]
    ),
)
header_names = st.sampled_from([b"kind", b"else", b"x-gate-a", b"x-late-a", b"x-delivery-count"])
table = st.lists(st.tuples(header_names, values), max_size=3).map(
    lambda entries: b"".join(encode_short_string(name) + value for name, value in entries)
)
optional = dict.fromkeys(
    [
        "content_type",
        "content_encoding",
        "correlation_id",
        "reply_to",
        "expiration",
        "message_id",
        "type",
        "user_id",
        "app_id",
    ],
    texts,
)
optional |= dict.fromkeys(["delivery_mode", "priority"], st.just(b"\x02"))
properties = st.fixed_dictionaries(
    {}, optional={**optional, "headers": table, "timestamp": st.binary(min_size=8, max_size=8)}
).map(lambda fields: encode_properties(**fields))


@given(properties)
def test_properties_round_trip_unchanged(data):
    assert Properties(data).encode() == data


@given(
    st.lists(properties, max_size=40), st.sets(st.sampled_from(["type", "content_type", "app_id"]))
)
def test_property_reader_matches_full_decoder(messages, requested_fields):
    reader = PropertyReader(requested_fields, [b"kind"])
    for data in messages * 2:
        selected, decoded = reader.read_properties(data), Properties(data)
        assert selected.fields == {
            name: value for name, value in decoded.fields.items() if name in requested_fields
        }
        assert selected.headers.get(b"kind") == decoded.get_header(b"kind")
        has_added_header = any(
            name in (b"x-gate-a", b"x-delivery-count") for name, _ in decoded.headers or ()
        )
        assert selected.requires_slow_path == (has_added_header or "user_id" in decoded.fields)


def test_messages_differing_only_in_id_share_cached_result():
    reader = PropertyReader(["type"])
    results = [
        reader.read_properties(encode_properties(type=b"t", message_id=b"%d" % number))
        for number in range(9)
    ]
    assert len(set(map(id, results))) == 1


def test_field_values_decode_in_rabbitmq_dialect():
    array = b"A" + encode_long_string(
        b"s\xff\xfe" + b"d" + struct.pack(">d", 0.1) + b"D\x02\0\0\x07\x6d"
    )
    assert list(map(str, field_tables.decode_value(array))) == ["-2", "0.1", "19.01"]
