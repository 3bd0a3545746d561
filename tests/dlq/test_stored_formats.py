"""The rotation format, the export format, fingerprints and patches, without a broker."""

import io
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.amqp.frames import Message, fits_in_frame
from proxy.amqp.properties import EMPTY_PROPERTIES, Properties
from proxy.config.validation import ValidationSettings
from proxy.dlq import export, rotation_format
from proxy.dlq.models import DeadLetter
from proxy.dlq.patch import Patch, PatchError
from proxy.schemas.catalog import SchemaCatalog
from proxy.validation.validator import MessageValidator

HEADER_NAMES = [b"CC", b"x-death", b"x-gate-reason", b"x-gate-headers", b"x-gate-packed", b"a"]
HEADER_VALUES = st.binary(max_size=8) | st.randoms(use_true_random=True).map(
    lambda generator: generator.randbytes(1300)
)


@st.composite
def generate_messages(draw):
    properties = Properties()
    for name in draw(st.sets(st.sampled_from(["expiration", "user_id", "priority", "type"]))):
        properties.fields[name] = b"7"
    for name in draw(st.lists(st.sampled_from(HEADER_NAMES), max_size=4)):
        properties.add_header(name, draw(HEADER_VALUES))
    short_string = st.binary(max_size=255)
    return Message(draw(short_string), draw(short_string), properties.encode(), draw(st.binary()))


@given(
    generate_messages(), st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=3)
)
def test_repeated_rotation_round_trips_and_removes_side_effect_fields(original, rotations):
    delivery = original
    for compressed, lowest_priority in rotations:
        outgoing = rotation_format.encode_rotated_message(
            delivery,
            "",
            "dead",
            4096,
            scan_id="1f",
            lowest_priority=lowest_priority,
            compressed=compressed,
        )
        outer_properties = Properties(outgoing.properties)
        assert (
            fits_in_frame(outgoing.properties, 4096) and outer_properties.get_header(b"CC") is None
        )
        assert outer_properties.get_header(b"x-gate-scan") == b"1f"
        assert outer_properties.fields.pop("priority", None) == (b"\0" if lowest_priority else None)
        assert outer_properties.fields.keys() <= {"type"}
        delivery = Message(
            outgoing.exchange, outgoing.routing_key, outgoing.properties, outgoing.body
        )
        decoded, _ = rotation_format.decode_rotated_message(delivery)
        assert (decoded.properties, decoded.body) == (original.properties, original.body)
        if Properties(original.properties).get_header(b"x-death") is None:
            assert (decoded.exchange, decoded.routing_key) == (
                original.exchange,
                original.routing_key,
            )


@given(generate_messages(), st.integers(0, 400), st.binary(max_size=2))
def test_export_line_round_trips_and_corruption_reports_line_number(message, offset, corruption):
    message.delivery_tag = 1
    line = export.encode_export_line(DeadLetter("q", message, message, {}), {"queue": "q"})
    assert list(export.read_export_file(io.BytesIO(line))) == [("q", message)]
    try:
        result = list(
            export.read_export_file(io.BytesIO(line[:offset] + corruption + line[offset + 1 :]))
        )
    except export.ExportError as error:
        result = str(error)
    assert len(result) == 1 or result.startswith("line ")


def apply_patch(body, operations, correctable, **settings):
    validator = MessageValidator(ValidationSettings(**settings), SchemaCatalog(), 1 << 20)
    text = operations if isinstance(operations, bytes) else json.dumps(operations).encode()
    return Patch(text).apply_to_message(
        validator, Message(b"", b"", EMPTY_PROPERTIES, body), correctable
    )


def test_patch_preserves_number_precision():
    patch = b'\xef\xbb\xbf[{"op":"test","path":"/c","value":0.1},\r\n'
    patch += b'{"op":"add","path":"/b","value":0.10000000000000000001}]'
    assert apply_patch(b'{"a":1234567890123456789.01,"c":0.1}', patch, ["/b"]) == (
        b'{"a":1234567890123456789.01,"c":0.1,"b":0.10000000000000000001}'
    )


@pytest.mark.parametrize(
    ("operation", "expected_error"),
    [
        ({"op": "add", "path": "/notes", "value": 1}, "/notes is not correctable"),
        ({"op": "replace", "path": "", "value": 1}, "is not correctable"),
        ({"op": "move", "from": "/card", "path": "/note"}, "/card is not correctable"),
        ({"op": "remove", "path": "/items/0"}, "would move items"),
        ({"op": "test", "path": "/card", "value": 1}, "operation 1 of the patch fails"),
        ({"op": "add", "path": "/note/a/b", "value": 1}, "operation 1 of the patch fails"),
        ({"op": "add", "path": "note", "value": 1}, "path is not a JSON pointer"),
        ({"op": "add", "path": 3, "value": 1}, "path is not a JSON pointer"),
        ({"op": "add", "path": "/note"}, "add requires value"),
        ({"op": ["add"]}, "op must be one of"),
    ],
)
def test_inapplicable_patch_reports_cause_without_body_values(operation, expected_error):
    with pytest.raises(PatchError, match=expected_error) as error_info:
        apply_patch(b'{"card":"4111","items":[1,2]}', [operation], ["/note", "/items/0"])
    assert "4111" not in str(error_info.value)


@pytest.mark.parametrize("pointer", ["/job", "/meta/id", "/meta"])
def test_patch_of_envelope_identity_is_refused_even_if_correctable(pointer):
    body = b'{"job":"a","meta":{"id":"1"},"data":{"id":1}}'
    operation = {"op": "replace", "path": pointer, "value": "x"}
    with pytest.raises(PatchError, match="identity"):
        apply_patch(body, [operation], [""], format="babelqueue")
    assert b'{"id":"x"}' in apply_patch(
        body, [operation | {"path": "/data/id"}], [""], format="babelqueue"
    )


def test_fingerprint_is_equal_across_processes_and_depends_on_body():
    script = """
from proxy.amqp.frames import Message
from proxy.dlq.models import DeadLetter
for body in (b"1", b"2"):
    message = Message(b"", b"key", b"", body)
    print(DeadLetter("q", message, message, {"message_id": b"m"}).compute_fingerprint().hex())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": seed})
        for seed in ("1", "2")
    )
    assert first == second
    assert len(set(first.split())) == 2
