"""Avro through the commands, the schema sources and a real broker."""

import json

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from testkit.fake_registry import FakeSchemaRegistry
from tests.environment import make_order, make_route
from tests.schemas.avro.helpers import add_single_object_header, encode_avro, make_record
from tests.validation.helpers import ValidatorFixture, get_outcome, write_files

MONEY = {**make_record("Money", cents="int"), "namespace": "shop"}
PAYMENT = make_record("shop.Payment", total="Money", card=["null", "string"])
PAYMENT["fields"][1]["x-gdpr-sensitive"] = True
WIDE_MONEY = {**make_record("Money", cents="long"), "namespace": "shop"}
STANDALONE_PAYMENT = make_record("shop.Payment", total=WIDE_MONEY, card=["null", "string"])


def encode_payment(cents):
    return encode_avro(STANDALONE_PAYMENT, {"total": {"cents": cents}, "card": "4111-secret"})


def test_route_forwards_avro_unchanged_and_replays_dead_letters_after_a_fix(environment, cli):
    schemas = environment.directory / "schemas"
    write_files(schemas, {"payment.avsc": PAYMENT, "money.avsc": MONEY})
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(correctable=["/total"])])
    valid_bodies = [encode_payment(1), b'{"total": {"cents": 2}, "card": {"string": "x"}}']
    environment.publish_message(valid_bodies[0], type="payment")
    environment.publish_message(valid_bodies[1], type="payment", content_type="application/json")
    environment.publish_message(make_order(3))
    invalid_bodies = [encode_payment(2**40), encode_payment(2**41), encode_payment(1) + b"\0"]
    for index, body in enumerate(invalid_bodies):
        environment.publish_message(body, type="payment", message_id=f"m{index}")
    forwarded = environment.consume_messages("billing", 3)
    assert [body for _, _, body in forwarded] == [*valid_bodies, make_order(3)]
    environment.wait_for_depth("orders.dead", 3)

    options = ("-c", gate.settings_file)
    shown = cli("dlq", "show", *options, "--message-id", "m0").stdout
    assert "/total/cents" in shown and str(2**40) in shown and "secret" not in shown

    patch = environment.directory / "patch.json"
    patch.write_text(json.dumps([{"op": "replace", "path": "/total/cents", "value": 5}]))
    cli("dlq", "replay", *options, "--message-id", "m0", "--patch", patch, "--yes")
    assert environment.consume_messages("billing", 1)[0][2] == encode_payment(5)

    write_files(schemas, {"money.avsc": WIDE_MONEY})
    cli("dlq", "replay", *options, "--yes")
    assert environment.consume_messages("billing", 1)[0][2] == invalid_bodies[1]
    assert environment.consume_messages("orders.dead", 1)[0][2] == invalid_bodies[2]


async def test_message_must_name_one_of_several_versions(tmp_path):
    old, new = make_record(a="int"), make_record(b="int")
    write_files(tmp_path, {"order/1.avsc": old, "order/2.avsc": new})
    async with ValidatorFixture({"path": tmp_path}, version="header:v") as fixture:
        assert "several versions" in (await fixture.validate_with_service(b"\2")).rule
        assert (await fixture.validate_with_service(b"\2", headers={"v": 1})).version == "1"
        body = add_single_object_header(old, b"\2")
        assert (await fixture.validate_with_service(body)).version == "1"
        assert await fixture.service.check_schemas() == []
    async with ValidatorFixture({"path": tmp_path}) as fixture:
        [warning] = await fixture.service.check_schemas()
        assert "'order'" in warning and "set version" in warning


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ({"total": {"cents": 1}}, 'required: lacks the field "card"'),
        ({"total": {"cents": 1.5}, "card": None}, "/total/cents: type"),
        ({"total": {"cents": True}, "card": None}, "/total/cents: type"),
        ({"total": {"cents": 1}, "card": "x"}, "/card: union"),
        ({"total": {"cents": 1, "x": 1}, "card": None}, "/total: fields"),
        (b"{", "not valid JSON"),
    ],
)
async def test_invalid_json_encoding_has_pointer_and_rule(tmp_path, document, error):
    write_files(tmp_path, {"order.avsc": PAYMENT, "money.avsc": MONEY})
    async with ValidatorFixture({"path": tmp_path}) as fixture:
        result = await fixture.validate_with_service(document, content_type="application/json")
    assert result.error.startswith(error)


async def test_confluent_serializer_output_is_valid_with_references():
    with FakeSchemaRegistry() as server:
        server.register_schema("money", MONEY, kind=None)
        server.register_schema("pay", PAYMENT, kind=None, references=[("shop.Money", "money", 1)])
        serialize = AvroSerializer(
            SchemaRegistryClient({"url": server.url}),
            conf={
                "auto.register.schemas": False,
                "use.latest.version": True,
                "subject.name.strategy": lambda *_: "pay",
            },
        )
        context = SerializationContext("pay", MessageField.VALUE)
        body = serialize({"total": {"cents": 1}, "card": None}, context)
        async with ValidatorFixture({"url": server.url}, format="confluent") as fixture:
            results = [await fixture.validate_with_service(data) for data in (body, body + b"\0")]
    assert list(map(get_outcome, results)) == ["valid", "malformed_body"]


async def test_asyncapi_payload_in_avro_is_enforced(tmp_path):
    payload = {"schemaFormat": "application/vnd.apache.avro;version=1.9.0", "schema": MONEY}
    channel = {"address": "orders", "messages": {"order": {"payload": payload}}}
    write_files(tmp_path, {"api.json": {"asyncapi": "3.0.0", "channels": {"orders": channel}}})
    async with ValidatorFixture({"path": tmp_path}) as fixture:
        results = [await fixture.validate_with_service(body) for body in (b"\2", b"\2\2")]
    assert list(map(get_outcome, results)) == ["valid", "malformed_body"]


def test_schema_error_and_breaking_change_name_file_and_line(tmp_path, cli):
    for name, field_type in (("old", "long"), ("new", "int"), ("broken", "Missing")):
        text = json.dumps(make_record(id="string", amount=field_type), indent=1)
        write_files(tmp_path / name, {"order.avsc": text.encode()})
    breaking = cli("compat", tmp_path / "old", tmp_path / "new", "--format", "github")
    assert breaking.returncode == 1
    assert "order.avsc,line=9" in breaking.stdout and "cannot be read as int" in breaking.stdout
    files = (tmp_path / "new/order.avsc", tmp_path / "old/order.avsc")
    assert cli("compat", *files, "--mode", "backward").returncode == 0
    broken = cli("compat", tmp_path / "old", tmp_path / "broken")
    assert broken.returncode == 2 and "order.avsc:11: 'Missing'" in broken.stderr
