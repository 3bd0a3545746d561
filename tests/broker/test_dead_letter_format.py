import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.amqp.frames import Message, ProtocolError, fits_in_frame
from proxy.amqp.properties import Properties
from proxy.broker import dead_letter_format, topology_spec
from proxy.config.routes import DeadLetterSettings, RetrySettings, RouteSettings
from testkit.raw_amqp_client import encode_long_string, encode_properties, encode_short_string

DEAD_LETTER = DeadLetterSettings(exchange="dlx", queue="dead")


def encode_string_header(name, value):
    return encode_short_string(name) + b"S" + encode_long_string(value)


names = st.sampled_from(
    [b"a", b"CC", b"BCC", b"x-death", b"x-first-death-queue", b"x-gate-user-id", b"\xff"]
)
incompressible_bytes = st.randoms(use_true_random=False).map(
    lambda generator: generator.randbytes(3900)
)
entries = st.lists(
    st.tuples(names, st.one_of(st.binary(max_size=5), st.just(bytes(3900)), incompressible_bytes)),
    max_size=3,
)
fields = {
    "headers": entries.map(
        lambda headers: b"".join(encode_string_header(*entry) for entry in headers)
    ),
    "expiration": st.just(b"1001"),
    "message_id": st.binary(max_size=255),
}
messages = st.builds(
    Message,
    st.binary(max_size=9),
    st.binary(max_size=9),
    st.fixed_dictionaries({}, optional=fields).map(lambda values: encode_properties(**values)),
    st.binary(max_size=20),
)


@given(messages, st.booleans())
def test_dead_letter_fits_frame_omits_active_properties_and_round_trips(message, compressed):
    dead_letter = dead_letter_format.encode_dead_letter(
        message, {"reason": "too_large"}, DEAD_LETTER, 4096, compressed=compressed
    )
    stored_properties = Properties(dead_letter.properties)
    assert (
        fits_in_frame(dead_letter.properties, 4096) and "expiration" not in stored_properties.fields
    )
    assert (
        stored_properties.get_header(b"CC")
        is stored_properties.get_header(b"BCC")
        is stored_properties.get_header(b"x-death")
        is None
    )
    decoded = dead_letter_format.decode_stored_message(
        Message(
            dead_letter.exchange, dead_letter.routing_key, dead_letter.properties, dead_letter.body
        )
    )
    assert decoded == (message, {"reason": "too_large"})


@given(messages)
def test_delayed_message_round_trips_after_broker_dead_lettering(message):
    delayed_properties = Properties(
        dead_letter_format.encode_delayed_properties(
            message, {"attempt": "1"}, 131072, preserve_header_order=True
        )
    )
    delayed_properties.add_header(b"x-death", b"").add_header(
        b"x-last-death-queue", b"q"
    ).headers.sort()
    decoded = dead_letter_format.decode_stored_message(
        Message(b"back", message.routing_key, delayed_properties.encode(), message.body)
    )
    assert decoded == (message, {"attempt": "1"})


@pytest.mark.parametrize("header_name", [b"x-gate-headers", b"x-gate-packed"])
def test_corrupt_gate_headers_raise_protocol_error(header_name):
    with pytest.raises(ProtocolError):
        dead_letter_format.decode_stored_message(
            Message(
                b"", b"", encode_properties(headers=encode_string_header(header_name, b"12")), b"x"
            )
        )


# The formats below are persisted on users' brokers. Changing one requires a migration.


def test_persisted_dead_letter_format_decodes():
    headers = [
        encode_string_header(b"x-gate-exchange", b"orders.front"),
        encode_string_header(b"x-gate-expiration", b"1001"),
        encode_string_header(b"x-gate-headers", b"eAFjcnYOZmBgYEwCAAZeAT8="),
        encode_string_header(b"x-gate-reason", b"unroutable"),
        encode_string_header(b"x-gate-routing-key", b"order.%FF"),
    ]
    stored = Message(b"dlx", b"dead", encode_properties(headers=b"".join(headers)), b"{}")
    original = encode_properties(headers=encode_string_header(b"CC", b"b"), expiration=b"1001")
    assert dead_letter_format.decode_stored_message(stored) == (
        Message(b"orders.front", b"order.\xff", original, b"{}"),
        {"reason": "unroutable"},
    )


def test_persisted_queue_names_and_arguments_are_unchanged():
    at_least_once_arguments = {
        "x-queue-type": "quorum",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    dead_letter_arguments = {"x-dead-letter-exchange": "dlx", "x-dead-letter-routing-key": "dead"}
    inbound_arguments = {**at_least_once_arguments, **dead_letter_arguments, "x-delivery-limit": 20}
    route = RouteSettings(name="r", queue="in", to_queue="work", dead_letter=DEAD_LETTER)
    retry = RetrySettings(name="t", queue="work", dead_letter=DEAD_LETTER)
    entities = [
        *topology_spec.build_dead_letter_topology(DEAD_LETTER),
        topology_spec.build_inbound_queue(route),
        *topology_spec.build_delay_topology("in", [2.0]),
        *topology_spec.build_rejected_topology(retry),
    ]
    assert {
        entity.name: entity.arguments
        for entity in entities
        if isinstance(entity, topology_spec.Queue)
    } == {
        "dead": {
            "x-queue-type": "quorum",
            "x-overflow": "reject-publish",
            "x-delivery-limit": 2147483647,
        },
        "in": inbound_arguments,
        "amqp-gate.in.delay.2000ms": {
            **at_least_once_arguments,
            "x-dead-letter-exchange": "amqp-gate.in.back",
            "x-message-ttl": 2000,
        },
        "amqp-gate.work.rejected": inbound_arguments,
    }
    assert topology_spec.get_output_exchange_name(route) == "amqp-gate.work.door"
