"""Protobuf through a real broker, the relay, the edge and `dlq`."""

import json
import subprocess

import pika

from bench.implementations import PEERS, install_node_peer
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.environment import make_order, make_route
from tests.schemas.protobuf.helpers import (
    HEADER,
    LEGACY,
    MONEY,
    ORDER_ID,
    UNKNOWN_FIELD,
    encode_record,
    load_message_class,
    write_sources,
)

NODE_SCRIPT = """
const root = require("protobufjs").parse(process.argv[1]).root;
const legacy = { id: -1, children: [{ id: 0 }], detail: { text: "é" }, kind: 1 };
const payment = require("avsc").Type.forSchema(JSON.parse(process.argv[2]));
const bodies = [root.lookupType("Legacy").encode(legacy).finish(), payment.toBuffer({ note: "é" })];
console.log(bodies.map((body) => Buffer.from(body).toString("hex")).join(" "));
"""
PAYMENT = json.dumps(
    {"type": "record", "name": "P", "fields": [{"name": "note", "type": ["null", "string"]}]}
)


def test_route_forwards_bodies_unchanged_and_replays_each_kind_after_a_fix(environment, cli):
    schemas = write_sources(environment.directory / "schemas")
    write_sources(schemas, {"payment.avsc": PAYMENT})
    environment.bind_queue()
    gate = environment.start_gate(routes=[make_route(correctable=["/order_id", "/id"])])
    command = [install_node_peer(), "--input-type=commonjs", "-e", NODE_SCRIPT, LEGACY, PAYMENT]
    node_bodies = subprocess.check_output(command, cwd=PEERS, text=True).split()
    order = load_message_class(schemas)(order_id="o1", fees={"a": {"cents": 1}}, codes=[-1])
    valid = [
        ("shop.Order", order.SerializeToString() + UNKNOWN_FIELD),
        *zip(("shop.Legacy", "payment"), map(bytes.fromhex, node_bodies), strict=True),
        ("order.created", make_order(1)),
    ]
    card = encode_record(4, b"4111-secret")
    invalid = {
        "wire_type": ("shop.Order", b"\x08\x01" + card + UNKNOWN_FIELD),
        "required": ("shop.Legacy", UNKNOWN_FIELD),
        "int64.gt": ("shop.Money", b""),
        "corrupt": ("shop.Order", card[:-1]),
    }
    for type_name, body in valid:
        environment.publish_message(body, type=type_name)
    for rule, (type_name, body) in invalid.items():
        environment.publish_message(body, type=type_name, message_id=rule)
    forwarded = environment.consume_messages("billing", len(valid))
    assert [body for _, _, body in forwarded] == [body for _, body in valid]
    environment.wait_for_depth("orders.dead", len(invalid))
    assert gate.get_metric("violations_total", pointer="/cents", keyword="int64.gt") == 1

    options = ("-c", gate.settings_file, "--message-id")
    for rule in invalid:
        shown = cli("dlq", "show", *options, rule, "--json").stdout
        assert shown.count(rule) > 1 and "secret" not in shown
        assert ('"card": "***"' in json.dumps(json.loads(shown))) == (rule == "wire_type")

    patch = environment.directory / "patch.json"
    for rule, path, value, expected in [
        ("wire_type", "/order_id", "o1", ORDER_ID + card),
        ("required", "/id", 7, b"\x08\x07"),
    ]:
        patch.write_text(json.dumps([{"op": "add", "path": path, "value": value}]))
        cli("dlq", "replay", *options, rule, "--patch", patch, "--yes")
        assert environment.consume_messages("billing", 1)[0][2] == expected + UNKNOWN_FIELD

    write_sources(schemas, {"shop/money.proto": MONEY.replace("gt =", "gte =")})
    wait_until(lambda: gate.read_logs("schemas reloaded"), "the reload", 60)
    environment.publish_message(b"", type="shop.Money")
    cli("dlq", "replay", *options, "int64.gt", "--yes")
    assert [body for _, _, body in environment.consume_messages("billing", 2)] == [b"", b""]
    assert environment.consume_messages("orders.dead", 1)[0][2] == card[:-1]


def test_edge_forwards_only_valid_protobuf(environment):
    write_sources(
        environment.directory / "schemas", {"a.proto": HEADER + "message A { int32 a = 1; }"}
    )
    environment.bind_queue()
    port = find_free_port()
    guard = {"name": "guard", "exchange": "orders", "dead_letter": make_route()["dead_letter"]}
    environment.start_gate(edge={"listen": f"127.0.0.1:{port}", "guards": [guard]})
    url = f"amqp://guest:guest@127.0.0.1:{port}/{environment.vhost}"
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        for body in (b"\x0a\x00", b"\x08\x01"):
            channel.basic_publish("orders", "key", body, pika.BasicProperties(type="shop.A"))
        assert environment.consume_messages("billing", 1)[0][2] == b"\x08\x01"
    assert environment.consume_messages("orders.dead", 1)[0][2] == b"\x0a\x00"
