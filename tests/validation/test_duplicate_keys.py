"""A body with a duplicate JSON key is malformed, on every path that validates it."""

import base64
import gzip
import json
from random import Random

import jiter
import pytest

from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.duplicate_keys import DuplicateKeyDetector, KeyCheck, scan_keys
from proxy.validation.key_layout import KeyLayout, remove_escaped_quotes
from testkit.polling import wait_until
from tests.environment import make_route
from tests.validation.helpers import ENGINES, create_validator_fixture, get_outcome, make_message

SCHEMA = {"properties": {"n": {"minimum": 0}}}
STRUCTURED = {"content_type": "application/cloudevents+json"}
DUPLICATE = b'{"n": -1, "n": 1}'
LONG_INTEGER = b"1" * 5000
LARGE_ARRAY = b"[" + b'{"a":"b","c":{"a":1}},' * 60_000 + b"0]"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "body",
    [
        DUPLICATE,
        b'{"n": 1, "n": -1}',
        b'{"n": 1, "n": 1}',
        b'{"n": -1, "\\u006e": 1}',
        b'\xef\xbb\xbf{"n"\r\n: -1, "n": 1}',
        b'{"a": [[{"b": {"/": 1, "\\/": 2}}]]}',
        '{"😀": 1, "\\ud83d\\uDE00": 2}'.encode(),
        b'{"secret at line 7 column 7": 1, "secret at line 7 column 7": "secret"}',
    ],
)
def test_duplicate_key_is_malformed_and_error_has_only_its_position(tmp_path, engine, body):
    result = create_validator_fixture(tmp_path, SCHEMA, engine=engine).validate_inline(body)
    assert (result.reason, result.type) == ("malformed_body", "order")
    assert result.error.rstrip("0123456789") in {
        f"a duplicate key at line {line} column " for line in (1, 2)
    }


def test_duplicate_keys_last_validates_last_value(tmp_path):
    fixture = create_validator_fixture(tmp_path, SCHEMA, duplicate_keys="last")
    assert fixture.get_inline_outcome(DUPLICATE) == "valid"
    assert fixture.get_inline_outcome(b'{"n": 1, "n": -1}') == "schema_violation"


def test_duplicate_key_is_found_after_decompression_and_charset_conversion(tmp_path):
    fixture = create_validator_fixture(tmp_path, SCHEMA)
    body = gzip.compress(DUPLICATE.decode().encode("utf-16"))
    result = fixture.validate_inline(body, content_encoding="gzip, UTF-16")
    assert result.error.startswith("a duplicate key")


@pytest.mark.parametrize(
    "body",
    [
        b'{"type": "other", "type": "order", "data": {}}',
        b'{"type": "order", "typ\\u0065": "unregistered", "data": {"n": -1}}',
        b'{"type": "order", "data": {"n": -1}, "data": {}}',
        b'{"type": "order", "data": {}, "extension": {"a": 1, "a": 2}}',
        b'{"type": "order", "data": %s}' % DUPLICATE,
        b'{"type": "order", "data_base64": "%s"}' % base64.b64encode(DUPLICATE),
    ],
)
def test_duplicate_key_in_envelope_is_malformed(tmp_path, body):
    fixture = create_validator_fixture(
        tmp_path, SCHEMA, format="cloudevents", unknown_type="forward"
    )
    assert fixture.validate_inline(body, **STRUCTURED).error.startswith("a duplicate key")


@pytest.mark.parametrize("filler", [LONG_INTEGER, LARGE_ARRAY], ids=["long-integer", "large"])
async def test_worker_checks_body_that_is_not_parsed_inline(tmp_path, filler):
    settings = {"format": "cloudevents", "unknown_type": "forward"}
    binary = {"headers": {"ce-type": "order"}}
    async with create_validator_fixture(tmp_path, SCHEMA, **settings) as fixture:
        for members, properties, expected in [
            (b'"n": 1', binary, "valid"),
            (b'"n": -1', binary, "schema_violation"),
            (b'"type": "order", "data": {"n": 1}', STRUCTURED, "valid"),
            (b'"type": "order", "type": "unregistered"', STRUCTURED, "malformed_body"),
            (b'"n": -1, "\\u006e": 1', binary, "malformed_body"),
        ]:
            body = b'{"filler": %s, %s}' % (filler, members)
            result = await fixture.validate_with_service(body, **properties)
            assert get_outcome(result) == expected, members
        errors = await fixture.service.list_errors(fixture.validator, make_message(body, **binary))
        assert errors == [("", f"a duplicate key at byte {body.rindex(b'"\\u006e')}")]


async def test_numbers_stay_exact_before_and_after_layout_is_compiled(tmp_path):
    schema = {"properties": {"n": {"maximum": 1, "multipleOf": 0.01}, "m": {"type": "integer"}}}
    async with create_validator_fixture(tmp_path, schema) as fixture:
        for _ in range(10):
            assert (await fixture.validate_with_service(b'{"n":0.07,"m":1e400}')).is_accepted
            for body in (b'{"n":1.00000000000000000001,"m":1}', b'{"n":1,"m":1e-400}'):
                assert (await fixture.validate_with_service(body)).reason == "schema_violation"


@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_text_with_known_layout_is_not_parsed(monkeypatch, options):
    detector = DuplicateKeyDetector()
    document = {"id": 'a\n"b"\\', "lines": [{"n": 1}, {"note": None, "n": 2.5, "tags": []}]}
    text = json.dumps(document, **options).encode()
    for _ in range(16):
        assert detector.check_keys(text)
    with pytest.raises(BodyDecodeError):
        detector.check_keys(text.replace(b'"note"', b'"n"'))
    monkeypatch.delattr(jiter, "from_json")
    assert detector.check_keys(text.replace(b"2.5", b"-17"))


def test_escaped_quote_cannot_imitate_known_layout():
    detector = DuplicateKeyDetector()
    for _ in range(16):
        detector.check_keys(b'["a"]')
    # If `\\"` is read as a delimiter, this is an array of four strings.
    with pytest.raises(BodyDecodeError):
        detector.check_keys(b'["\\"",{"":1,"":"\\""}]')


def generate_json(random, depth=0):
    """Return JSON text with so few distinct keys and strings that many texts nearly match."""
    kind = random.choice(
        ["object"] * 3 + ["array", "scalar", "scalar"] if depth < 2 else ["scalar"]
    )
    if kind == "scalar":
        return random.choice(["1", "null", '"a"', '"{"', '":"', '"\\\\"', '"\\":"'])
    values = [generate_json(random, depth + 1) for _ in range(random.randrange(4))]
    if kind == "array":
        return f"[{','.join(values)}]"
    keys = random.choices(
        ['"a"', '"b"', '"c" ', '"\\u0061"', '"}"', '""', '"\\""', '"\\u0022"', '"a\\\\"'],
        k=len(values),
    )
    return "{" + ",".join(f"{key}:{value}" for key, value in zip(keys, values, strict=True)) + "}"


def has_duplicate_key(text):
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def is_rejected(check, text):
    try:
        check(text)
    except BodyDecodeError:
        return True
    return False


def test_detector_scanner_and_layouts_agree_with_standard_library():
    random, detector = Random(1), DuplicateKeyDetector()
    texts = {generate_json(random).encode() for _ in range(6000)}
    expected = {text: has_duplicate_key(text) for text in sorted(texts)}
    for check in (detector.check_keys, scan_keys):
        assert {text: is_rejected(check, text) for text in expected} == expected
    match_count = 0
    for index in range(30):
        layout = KeyLayout()
        for text in random.sample(list(expected), 1 + index):
            layout.add_document(json.loads(text))
        pattern = layout.compile_pattern(
            allow_whitespace=index % 2 == 0, allow_long_numbers=index % 3 == 0
        )
        matches = [text for text in texts if pattern.fullmatch(remove_escaped_quotes(text))]
        assert not any(map(expected.get, matches))
        match_count += len(matches)
    assert match_count > 1000


def test_scanner_is_linear_and_limits_depth():
    scan_keys(b'{"' + b'\\"' * 500_000)
    with pytest.raises(BodyDecodeError, match="nested more than"):
        scan_keys(b'{"a":' * 500_000)


def test_route_dead_letters_duplicate_key_unchanged(environment):
    environment.write_schema("order.created", SCHEMA)
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route()])
    for body in [b'{"n": 1}'] * 20 + [DUPLICATE]:
        environment.publish_message(body)
    [(_, _, body)] = environment.consume_messages("orders.dead", 1)
    assert body == DUPLICATE
    wait_until(lambda: gate.get_metric("rejects_total", reason="malformed_body") == 1)
    assert len(environment.consume_messages("billing", 20)) == 20


@pytest.mark.parametrize("sample", [b'[1,true,"a"]', b'[1e-20,null,"a"]'])
@pytest.mark.parametrize("number", [b"1e5000", b"1E-5000", b"1.5e+100"])
def test_known_layout_excludes_huge_exponents(sample, number):
    detector = DuplicateKeyDetector()
    for _ in range(20):
        detector.check_keys(sample)
    assert detector.check_keys(sample) >= KeyCheck.NO_HUGE_EXPONENT
    assert detector.check_keys(b'[%b,"a"]' % number) is KeyCheck.NO_DUPLICATE


@pytest.mark.parametrize("template", [b"[%b]", b"[1, %b ]", b'{"a":%b}', b'[{"a":%b},2]', b"%b"])
@pytest.mark.parametrize("number", [b"1" * 17, b"1" * 32, b"0." + b"3" * 17, b"1e-9"])
def test_layout_reports_short_numbers_only_until_it_has_a_long_one(template, number):
    detector, short_text = DuplicateKeyDetector(), template % (b"1" * 16)
    short_results = [detector.check_keys(short_text) for _ in range(20)]
    long_results = [detector.check_keys(template % number) for _ in range(40)]
    assert short_results[-1] is KeyCheck.SHORT_NUMBERS
    assert sorted(set(long_results)) == [KeyCheck.NO_DUPLICATE, KeyCheck.NO_HUGE_EXPONENT]


@pytest.mark.parametrize("item_count", [20_000, 100_000])
def test_layout_is_learned_from_one_large_text(item_count):
    detector, items = DuplicateKeyDetector(), b'{"id":"a","n":1},' * item_count
    text = b'{"id":"a","lines":[%b{"id":"a","n":1}]}' % items
    assert detector.check_keys(text) <= KeyCheck.NO_DUPLICATE
    assert detector.check_keys(text) is KeyCheck.SHORT_NUMBERS
    duplicate = text.removesuffix(b"}]}") + b',"n":2}]}'
    assert is_rejected(detector.check_keys, duplicate) or not detector.check_keys(duplicate)
