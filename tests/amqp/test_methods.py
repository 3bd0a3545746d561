"""Checks the constants and method encoders against pika."""

import pytest
from pika import frame, spec

from proxy.amqp import methods
from proxy.amqp.constants import MethodId, ReplyCode
from proxy.amqp.frames import Frame


def test_method_ids_match_pika():
    expected_ids = {
        method.NAME.replace(".", "").upper(): index for index, method in spec.methods.items()
    }
    for method_id in MethodId:
        assert method_id == expected_ids[method_id.name.replace("_", "")]


def test_reply_codes_match_pika():
    for code in ReplyCode:
        assert code == getattr(spec, "REPLY_SUCCESS" if code is ReplyCode.SUCCESS else code.name)


@pytest.mark.parametrize(
    ("channel", "method"), [(0, spec.Connection.Close), (3, spec.Channel.Close)]
)
def test_close_frame_truncates_text_at_character_boundary(channel, method):
    encoded = methods.encode_close_frame(channel, 406, "é" * 200, MethodId.BASIC_PUBLISH)
    assert encoded == frame.Method(channel, method(406, "é" * 127, 60, 40)).marshal()


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        (spec.Basic.Ack(1, False), spec.Basic.Ack(9, True)),
        (spec.Basic.Nack(1, False, True), spec.Basic.Nack(9, True, True)),
        (spec.Basic.Reject(1, False), spec.Basic.Reject(9, False)),
    ],
)
def test_replace_delivery_tag_preserves_requeue_flag(original, expected):
    original_frame = Frame(1, 2, frame.Method(2, original).marshal()[7:-1])
    encoded = methods.replace_delivery_tag(original_frame, 9, multiple=True)
    assert encoded == frame.Method(2, expected).marshal()
