import base64
import gzip
import json
import os
import pty
import signal
import time

import pika
import pytest

from testkit import raw_amqp_client
from testkit.polling import wait_until
from testkit.ports import find_free_port
from tests.dlq.helpers import make_gate_headers
from tests.environment import (
    DEAD_LETTER,
    ORDER_SCHEMA,
    get_order_ids,
    make_invalid_order,
    make_order,
    make_route,
)

ADD_AMOUNT = [{"op": "add", "path": "/amount", "value": 0}]


def write_patch_file(environment, operations):
    file = environment.directory / "patch.json"
    file.write_text(json.dumps(operations))
    return file


def get_skip_reasons(outcomes):
    return [outcome["why"] for outcome in outcomes]


@pytest.mark.parametrize("method", ["reject", "copy"])
def test_list_fix_schema_replay_and_patch_workflow(environment, dlq, method):
    routes = [make_route(dead_letter={**DEAD_LETTER, "method": method}, correctable=["/amount"])]
    environment.bind_queue()
    gate = environment.start_gate(routes=routes)
    dlq.write_settings(routes=routes)
    bodies = [
        make_invalid_order(0),
        make_invalid_order(1),
        make_order(2, amount=-1),
        make_invalid_order(3),
        make_order("4"),
    ]
    for number, body in enumerate(bodies):
        environment.publish_message(
            body, message_id=f"m{number}", correlation_id="c", headers={"tenant": 7}
        )
    wait_until(lambda: gate.get_metric("dead_letters_total", reason="schema_violation") == 5)
    environment.wait_for_depth("orders.dead", 5)

    # The broker does not always dead-letter in the order of the rejects.
    queued_ids = [int(summary["message_id"][1:]) for summary in dlq.run_json("list")]
    fixed_ids = [number for number in queued_ids if number in (0, 1, 3)]
    listing = dlq.run_command("list").stdout
    assert "5 dead letters of orders, owner team-orders" in listing
    assert listing.splitlines()[2].split()[::3] == ["3", "schema_violation"]
    assert listing.splitlines()[3].strip() == 'required: lacks the property "amount"'

    environment.write_schema("order.created", {**ORDER_SCHEMA, "required": ["id"]})
    assert "Would replay 3 dead letters" in dlq.run_command("replay").stdout
    assert environment.get_queue_depth("billing") == 0
    result = dlq.run_command(
        "replay", "--reason", "schema_violation", "--by", "ana", "--yes", exit_code=1
    )
    assert [
        (
            method.routing_key,
            properties.message_id,
            properties.correlation_id,
            properties.headers["tenant"],
            body,
        )
        for method, properties, body in environment.consume_messages("billing", 3)
    ] == [("order.eu", f"m{number}", "c", 7, make_invalid_order(number)) for number in fixed_ids]
    records = [json.loads(line) for line in result.stderr.splitlines() if line.startswith("{")]
    assert [
        (record["by"], record["message_id"]) for record in records if record["event"] == "replayed"
    ] == [("ana", f"m{number}") for number in fixed_ids]

    dlq.run_command(
        "replay",
        "--patch",
        write_patch_file(environment, ADD_AMOUNT),
        "--by",
        "ana",
        "--yes",
        exit_code=1,
    )
    [(_, properties, body)] = environment.consume_messages("billing", 1)
    assert json.loads(body) == {"id": 2, "amount": 0}
    assert properties.headers["x-gate-replay-by"] == "ana"
    assert properties.headers["x-gate-replay-patch"].endswith(" add /amount")
    replay_headers = {f"x-gate-replay-{name}" for name in ("by", "at", "reason", "patch")}
    assert properties.headers.keys() == {"tenant", *replay_headers}
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == ["4"]


def test_replay_after_retries_exhausted_targets_service_queue_and_resets_attempts(environment, dlq):
    retry = {"name": "labels", "queue": "labels.work", "delays": ["20ms"], "declare": True}
    retries = [{**retry, "dead_letter": DEAD_LETTER}]
    environment.start_gate(retries=retries)
    dlq.write_settings(retries=retries)
    environment.bind_queue("audit", "labels")
    environment.channel.queue_bind("labels.work", "labels", "#")
    environment.publish_message(make_order(1), "labels", "label.print", headers={"CC": ["audit"]})

    def reject_until_dead_lettered():
        keys = []

        def reject_next_delivery():
            if method := environment.channel.basic_get("labels.work")[0]:
                keys.append(method.routing_key)
                environment.channel.basic_reject(method.delivery_tag, requeue=False)
            return environment.get_queue_depth("orders.dead")

        wait_until(reject_next_delivery)
        return keys

    assert reject_until_dead_lettered() == ["label.print"] * 2
    [details] = dlq.run_json("show")
    assert (details["reason"], details["attempts"]) == ("retries_exhausted", 2)
    assert (details["history"][0]["queue"], details["history"][0]["reason"]) == (
        "labels.work",
        "rejected",
    )
    dlq.run_command("replay", "--yes")
    assert reject_until_dead_lettered() == ["label.print"] * 2
    assert environment.get_queue_depth("audit") == 1


def test_replay_restores_message_dead_lettered_from_rejected_queue(environment, dlq):
    dlq.declare_topology()
    dlq.write_settings(retries=[{"name": "labels", "queue": "work", "dead_letter": DEAD_LETTER}])
    rejected_queue = "amqp-gate.work.rejected"
    dead_letter_arguments = {
        "x-dead-letter-exchange": "orders.dlx",
        "x-dead-letter-routing-key": "orders.dead",
    }
    environment.bind_queue(rejected_queue, rejected_queue, **dead_letter_arguments, x_max_length=0)
    environment.bind_queue("work", "labels", x_dead_letter_exchange=rejected_queue)
    environment.publish_message(make_order(1), "labels", "label.print", headers={"a": 1})
    environment.channel.basic_reject(
        environment.channel.basic_get("work")[0].delivery_tag, requeue=False
    )
    environment.wait_for_depth("orders.dead", 1)
    [outcome] = dlq.run_json("replay", "--yes")
    assert (outcome["route"], outcome["reason"]) == ("labels", "maxlen")
    [(method, properties, _)] = environment.consume_messages("work", 1)
    assert (method.routing_key, properties.headers["a"]) == ("label.print", 1)
    assert "x-death" not in properties.headers


def test_expired_and_replied_messages_are_replayed_only_with_include_flags(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters([make_order(1)], make_gate_headers(reason="expired"))
    dlq.publish_dead_letters([make_order(2)], make_gate_headers(replied="true"))
    dlq.reject_messages(
        [make_order(3)], headers=make_gate_headers(replied="true", routing_key="forged")
    )
    for flags, exit_code, number in (
        ([], 1, 3),
        (["--include-replied"], 1, 2),
        (["--include-expired"], 0, 1),
    ):
        dlq.run_command("replay", "--yes", *flags, exit_code=exit_code)
        [(method, _, body)] = environment.consume_messages("billing", 1)
        assert (method.routing_key, body) == ("order.eu", make_order(number))


def test_returned_or_nacked_replays_remain_in_order(environment, dlq):
    dlq.declare_topology()
    environment.channel.queue_unbind("billing", "orders", "#")
    environment.channel.queue_bind("billing", "orders", "order.eu")
    environment.bind_queue("full", key="full", x_max_length=0, x_overflow="reject-publish")
    for number, key in enumerate(["nowhere", "order.eu", "full", "order.eu", "nowhere"]):
        dlq.publish_dead_letters(
            [make_order(number)], make_gate_headers(routing_key=key), message_id="duplicate"
        )
    dlq.publish_dead_letters([make_invalid_order(5)])
    assert (
        sum(
            outcome["outcome"] == "stays"
            for outcome in dlq.run_json("replay", "--yes", exit_code=1)
        )
        == 4
    )
    assert get_order_ids(environment.consume_messages("billing", 2)) == [1, 3]
    environment.channel.exchange_delete("orders")
    assert "no exchange 'orders'" in dlq.run_json("replay", "--yes", exit_code=1)[0]["why"]
    assert get_order_ids(environment.consume_messages("orders.dead", 4)) == [0, 2, 4, 5]


def test_replay_target_comes_from_source_settings_not_from_headers(environment, dlq):
    dlq.declare_topology()
    guards = [
        {"name": "in", "queue": "work", "dead_letter": DEAD_LETTER},
        {"name": "out", "exchange": "", "routing_key": "jobs", "dead_letter": DEAD_LETTER},
    ]
    pay_dead_letter = {"exchange": "pay.dlx", "queue": "pay.dead"}
    pay_route = make_route(
        name="pay", queue="pay.in", bind=None, exchange="pay", dead_letter=pay_dead_letter
    )
    dlq.write_settings(routes=[make_route(), pay_route], edge={"guards": guards})
    for queue in ("work", "jobs", "vault"):
        environment.bind_queue(queue, "pay")
    dlq.publish_dead_letters([make_order(0)], make_gate_headers(exchange="", routing_key="vault"))
    dlq.publish_dead_letters(
        [make_order(1)], make_gate_headers(route="in", exchange="", routing_key="vault")
    )
    dlq.publish_dead_letters(
        [make_order(2)], make_gate_headers(route="out", exchange="", routing_key="jobs")
    )
    dlq.publish_dead_letters(
        [make_order(3)], make_gate_headers(route="out", exchange="", routing_key="vault")
    )
    dlq.publish_dead_letters(
        [make_order(4)], make_gate_headers(route="out", exchange="pay", routing_key="jobs")
    )
    dlq.publish_dead_letters(
        [make_order(5)], make_gate_headers(route="out", exchange="", routing_key="#")
    )
    dlq.publish_dead_letters(
        [make_order(6)],
        {**make_gate_headers(route="out", exchange="", routing_key="jobs"), "CC": ["vault"]},
    )
    dlq.publish_dead_letters([make_order(7)], make_gate_headers(route="pay"))
    dlq.publish_dead_letters([make_order(8)], make_gate_headers(headers="damaged"))
    dlq.reject_messages([make_order(9)], "foreign", headers=make_gate_headers())
    dlq.run_command("replay", "--yes", exit_code=1)
    ids_by_queue = {
        queue: get_order_ids(environment.drain_queue(queue))
        for queue in ("billing", "work", "jobs", "vault")
    }
    assert ids_by_queue == {"billing": [0], "work": [1], "jobs": [2], "vault": []}
    assert [summary["route"] for summary in dlq.run_json("list")] == ["out"] * 4 + [None] * 3
    dlq.run_command("replay", "--route", "orders", "--adopt", "--yes", exit_code=1)
    assert get_order_ids(environment.consume_messages("billing", 2)) == [7, 9]


@pytest.mark.parametrize("tags", ["", "impersonator"])
def test_foreign_user_id_is_kept_only_with_impersonator_tag(environment, dlq, tags):
    dlq.declare_topology()
    dlq.reject_messages([make_order(1)], user_id="guest")
    dlq.write_settings(broker={"url": environment.create_user("operator", tags)})
    dlq.run_command("replay", "--yes")
    [(_, properties, _)] = environment.consume_messages("billing", 1)
    expected = ("guest", None) if tags else (None, "guest")
    assert (properties.user_id, properties.headers.get("x-gate-user-id")) == expected


def test_rate_throttles_replay_and_limit_counts_replayed_messages(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters([make_invalid_order(99), *map(make_order, range(20))])
    process = dlq.start_command("replay", "--yes", "--rate", 10, "--limit", 12)
    start_time = time.monotonic()
    process.wait(60)
    assert time.monotonic() - start_time > 1.0
    assert get_order_ids(environment.consume_messages("billing", 12)) == list(range(12))
    assert get_order_ids(environment.consume_messages("orders.dead", 9)) == [99, *range(12, 20)]


def test_prompt_leaves_queue_ready_and_confirms_only_previewed_messages(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(3)))
    master_fd, slave_fd = pty.openpty()
    process = dlq.start_command(
        "discard", "--all", stdin=slave_fd, stdout=slave_fd, stderr=slave_fd
    )
    os.close(slave_fd)
    terminal_output = b""
    while b"Discard 3 dead letters?" not in terminal_output:
        terminal_output += os.read(master_fd, 4096)
    assert environment.get_queue_depth("orders.dead") == 3
    dlq.publish_dead_letters([make_order(3)])
    os.write(master_fd, b"y\n")
    assert process.wait(60) == 0
    os.close(master_fd)
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [3]


def test_discard_by_reason_skips_messages_with_undetermined_reason(environment, dlq):
    dlq.declare_topology()
    dlq.reject_messages([make_invalid_order(0), make_order(1)], message_id="m")
    dlq.publish_dead_letters([make_order(2)])
    assert (
        "needs a filter"
        in dlq.run_command("discard", "--route", "orders", "--yes", exit_code=2).stderr
    )
    assert "Would discard 3" in dlq.run_command("discard", "--all").stdout
    result = dlq.run_command("discard", "--reason", "schema_violation", "--yes")
    record = json.loads(result.stderr.splitlines()[0])
    assert (record["event"], record["message_id"]) == ("discarded", "m")
    assert "@" in record["by"] and record["timestamp"]
    assert get_order_ids(environment.consume_messages("orders.dead", 2)) == [1, 2]


def test_export_preserves_every_byte_and_can_be_replayed(environment, dlq):
    dlq.declare_topology()
    custom_header = raw_amqp_client.encode_short_string(b"\xff") + b"d" + bytes(range(8))
    table = custom_header + b"".join(
        raw_amqp_client.encode_short_string(name.encode())
        + b"S"
        + raw_amqp_client.encode_long_string(value.encode())
        for name, value in make_gate_headers(routing_key="k%FF").items()
    )
    unusual_properties = {"message_id": b"\xfe", "timestamp": b"\x7f" * 8, "type": b"order.created"}
    body = gzip.compress(make_order(1))
    with raw_amqp_client.RawAmqpClient(environment.url) as client:
        properties = raw_amqp_client.encode_properties(
            headers=table, content_encoding=b"gzip", **unusual_properties
        )
        client.publish_confirmed(
            [raw_amqp_client.encode_publish(b"orders.dlx", b"orders.dead", properties, body)]
        )
        file = environment.directory / "dead.jsonl"
        dlq.run_command("export", "-o", file)
        assert file.stat().st_mode & 0o077 == 0
        assert "File exists" in dlq.run_command("export", "-o", file, exit_code=2).stderr
        line = file.read_bytes()
        stored = json.loads(line)["stored"]
        assert base64.b64decode(stored["body"]) == body

        file.write_bytes(line + b"{}\n")
        assert "line 2" in dlq.run_command("replay", "--from", file, "--yes", exit_code=2).stderr
        assert environment.get_queue_depth("billing") == 0
        other_queue_line = line.replace(b'"queue":"orders.dead"', b'"queue":"billing"')
        file.write_bytes(
            b"\xef\xbb\xbf" + (line + b"\n" + other_queue_line).replace(b"\n", b"\r\n")
        )
        dlq.run_command("replay", "--from", file, "--yes", exit_code=1)
        routing_key, replayed_properties, replayed_body = client.get_message("billing")
    assert (routing_key, replayed_body) == (b"k\xff", body)
    assert custom_header in replayed_properties and replayed_properties.endswith(
        raw_amqp_client.encode_properties(**unusual_properties)[2:]
    )
    assert (environment.get_queue_depth("billing"), environment.get_queue_depth("orders.dead")) == (
        0,
        1,
    )


def test_patch_applies_only_to_correctable_fields_of_invalid_messages(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters([make_invalid_order(0), make_order(1), b"{"])
    file = write_patch_file(environment, ADD_AMOUNT)
    assert (
        "/amount is not correctable"
        in dlq.run_command("replay", "--patch", file, "--yes", exit_code=2).stderr
    )
    dlq.set_correctable("/amount")
    assert get_skip_reasons(dlq.run_json("replay", "--patch", file, "--yes", exit_code=1)) == [
        None,
        "already valid; omit --patch, or select the message with --message-id",
        "the patch requires a JSON body, or one that its schema can decode",
    ]
    assert environment.consume_messages("billing", 1)[0][2] == b'{"id":0,"amount":0}'
    assert [body for _, _, body in environment.consume_messages("orders.dead", 2)] == [
        make_order(1),
        b"{",
    ]


def test_replay_waits_for_memory_alarm_and_delivers_each_message_once(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(300)))
    log_file = environment.directory / "log_file"
    with log_file.open("w") as stderr:
        process = dlq.start_command("replay", "--yes", "--rate", 100, stderr=stderr)
    wait_until(lambda: environment.get_queue_depth("billing"))
    process.send_signal(signal.SIGSTOP)
    with environment.rabbitmq.raise_memory_alarm():
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: "waiting for the broker's memory or disk alarm" in log_file.read_text())
    assert process.wait(60) == 0
    assert get_order_ids(environment.consume_messages("billing", 300)) == list(range(300))
    assert environment.get_queue_depth("orders.dead") == 0


def test_poison_message_does_not_block_replay_of_others(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(3)), reply_to="amq.rabbitmq.reply-ta")
    lines = [json.loads(line) for line in dlq.run_command("export").stdout.splitlines()]
    stored = lines[0]["stored"]
    refused_properties = base64.b64decode(stored["properties"]).replace(b"reply-ta", b"reply-to")
    stored["properties"] = base64.b64encode(refused_properties).decode()
    file = environment.directory / "dead.jsonl"
    file.write_text("\n".join(map(json.dumps, lines)))
    outcomes = dlq.run_json("replay", "--from", file, "--yes", exit_code=1)
    assert [outcome["outcome"] for outcome in outcomes] == ["replayed", "replayed", "stays"]
    assert get_order_ids(environment.consume_messages("billing", 2)) == [1, 2]


def test_guard_dead_letter_is_replayed_to_its_queue_and_rpc_reply_is_skipped(environment, dlq):
    dlq.declare_topology()
    guard = {"name": "in", "queue": "billing", "dead_letter": DEAD_LETTER}
    edge = {"listen": f"127.0.0.1:{find_free_port()}", "guards": [guard]}
    environment.start_gate(edge=edge)
    dlq.write_settings(edge=edge)
    environment.bind_queue("audit")
    environment.publish_message(make_invalid_order(1), "orders")
    with pika.BlockingConnection(
        pika.URLParameters(f"amqp://guest:guest@{edge['listen']}/{environment.vhost}")
    ) as connection:
        assert connection.channel().basic_get("billing")[0] is None
        environment.wait_for_depth("orders.dead", 1)
    dlq.publish_dead_letters(
        [make_order(2)], make_gate_headers(route="in", replied="true", rpc="reply")
    )
    environment.write_schema("order.created", {})
    dlq.run_command("replay", "--include-replied", "--yes", exit_code=1)
    [(method, _, body)] = environment.consume_messages("billing", 1)
    assert (method.routing_key, body, environment.get_queue_depth("audit")) == (
        "order.eu",
        make_invalid_order(1),
        1,
    )
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [2]
