import asyncio
import json
import signal
import subprocess
import threading
from operator import attrgetter

import pytest

from proxy.config.loader import load_settings
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.queue_scan import ScanControl
from proxy.dlq.service import open_dead_letter_service
from testkit.polling import wait_until
from tests.dlq.helpers import DEFAULT_QUORUM, UNLIMITED_QUORUM, make_gate_headers
from tests.environment import get_order_ids, make_invalid_order, make_order


def scan_queue(dlq, scan_count=1, on_message=lambda _: None, **conditions):
    """Scan in this process, as `dlq list` does, and return the dead letters of each scan."""

    async def scan_once():
        dead_letters = []

        async def collect_dead_letter(dead_letter):
            dead_letters.append(dead_letter)
            on_message(len(dead_letters))

        async with (
            open_dead_letter_service(load_settings(dlq.settings_file)) as service,
            service.open_reader(DeadLetterFilter(**conditions), ScanControl()) as reader,
        ):
            await reader.scan_dead_letters(collect_dead_letter)
        return dead_letters

    return [asyncio.run(scan_once()) for _ in range(scan_count)]


def get_ids(dead_letters):
    return [json.loads(dead_letter.message.body)["id"] for dead_letter in dead_letters]


@pytest.mark.parametrize(
    ("arguments", "policy"),
    [
        (DEFAULT_QUORUM, None),
        (UNLIMITED_QUORUM, {"delivery-limit": 1}),
        ({**DEFAULT_QUORUM, "x-delivery-limit": 0}, None),
        ({}, None),
    ],
    ids=["default quorum", "limit in a policy", "zero limit", "classic"],
)
def test_thirty_scans_lose_no_message_and_preserve_order(environment, dlq, arguments, policy):
    if policy:
        environment.set_policy("^orders.dead$", policy)
    dlq.declare_topology(arguments)
    dlq.publish_dead_letters(map(make_order, range(100)))
    assert [get_ids(scan) for scan in scan_queue(dlq, 30)] == [list(range(100))] * 30
    assert get_order_ids(environment.consume_messages("orders.dead", 100)) == list(range(100))


@pytest.mark.parametrize("arguments", [DEFAULT_QUORUM, UNLIMITED_QUORUM])
def test_scan_with_limit_preserves_order_of_whole_queue(environment, dlq, arguments):
    dlq.declare_topology(arguments)
    dlq.publish_dead_letters(map(make_order, range(300)))
    assert [get_ids(scan) for scan in scan_queue(dlq, 4, limit=100)] == [list(range(100))] * 4
    assert get_order_ids(environment.consume_messages("orders.dead", 300)) == list(range(300))


def test_rotation_preserves_metadata_and_routes_only_to_dead_letter_queue(environment, dlq):
    dlq.declare_topology(DEFAULT_QUORUM)
    environment.channel.exchange_declare("side", "fanout")
    environment.channel.queue_bind("orders.dead", "side")
    dlq.reject_messages(
        [make_invalid_order(0)], message_id="m0", user_id="guest", priority=9, expiration="60000"
    )
    dlq.reject_messages(
        [make_invalid_order(1)], headers=make_gate_headers(reason="forged", kept="packed")
    )
    dlq.publish_dead_letters([make_order(2)], make_gate_headers(replied="true"), user_id="guest")
    environment.publish_message(
        make_order(3), "side", "unrelated", headers={"CC": ["billing"]}, expiration="60000"
    )
    environment.publish_message(make_order(4), "side", "unrelated")
    environment.channel.queue_bind("billing", "orders.dlx", "#")
    dlq.write_settings(broker={"url": environment.create_user("operator")})

    def get_attributes(dead_letters):
        get_values = attrgetter(
            "message.body", "reason", "time", "gate_headers", "x_death_entries",
            "message.routing_key", "message.exchange", "source", "properties",
        )  # fmt: skip
        return sorted(
            (*get_values(dead_letter), dead_letter.compute_fingerprint())
            for dead_letter in dead_letters
        )

    first, *later = map(get_attributes, scan_queue(dlq, 3))
    assert later == [first, first]
    assert sorted(values[1] for values in first) == sorted(
        ["schema_violation"] * 2 + ["unroutable", "unknown", "unknown"]
    )
    assert environment.get_queue_depth("billing") == 0
    assert [
        properties.expiration for _, properties, _ in environment.consume_messages("orders.dead", 5)
    ] == [None] * 5


def test_rotation_without_default_exchange_permission_uses_ingress_exchange(environment, dlq):
    dlq.declare_topology(DEFAULT_QUORUM)
    dlq.publish_dead_letters(map(make_order, range(3)))
    dlq.write_settings(
        broker={"url": environment.create_user("restricted", write="^(orders.*|amqp-gate.*)$")}
    )
    assert [get_ids(scan) for scan in scan_queue(dlq, 2)] == [[0, 1, 2]] * 2
    dlq.write_settings(
        broker={"url": environment.create_user("reader", write="^$", configure="^$")}
    )
    assert "may have a delivery limit" in dlq.run_command("list", exit_code=3).stderr
    assert not any(
        method.redelivered for method, _, _ in environment.consume_messages("orders.dead", 3)
    )


def test_scan_of_full_queue_that_nacks_copies_loses_no_message(environment, dlq):
    dlq.declare_topology({**DEFAULT_QUORUM, "x-max-length": 50, "x-overflow": "reject-publish"})
    for number in range(50):
        environment.publish_message(
            make_order(number), "orders.dlx", "orders.dead", headers=make_gate_headers()
        )
    assert [sorted(get_ids(scan)) for scan in scan_queue(dlq, 4)] == [list(range(50))] * 4
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 50))) == list(range(50))


@pytest.mark.parametrize("arguments", [DEFAULT_QUORUM, UNLIMITED_QUORUM])
def test_scan_terminates_while_new_dead_letters_arrive(environment, dlq, arguments):
    dlq.declare_topology(arguments)
    dlq.publish_dead_letters(map(make_order, range(20)))
    [scan] = scan_queue(
        dlq, on_message=lambda count: dlq.publish_dead_letters([make_order(19 + count)])
    )
    assert get_ids(scan) == list(range(20))
    assert sorted(get_order_ids(environment.consume_messages("orders.dead", 40))) == list(range(40))


def test_concurrent_scans_each_read_every_message(environment, dlq):
    dlq.declare_topology(DEFAULT_QUORUM)
    dlq.publish_dead_letters(map(make_order, range(2000)))
    scans = []
    threads = [threading.Thread(target=lambda: scans.extend(scan_queue(dlq))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [get_ids(scan) for scan in scans] == [list(range(2000))] * 2


@pytest.mark.parametrize("arguments", [DEFAULT_QUORUM, UNLIMITED_QUORUM])
def test_scan_of_mixed_body_sizes_preserves_order(environment, dlq, arguments):
    dlq.declare_topology(arguments)
    dlq.publish_dead_letters(
        make_order(number, pad="x" * (10 << 20) * (number in (10, 11, 12))) for number in range(30)
    )
    assert get_ids(scan_queue(dlq)[0]) == list(range(30))
    assert get_order_ids(environment.consume_messages("orders.dead", 30)) == list(range(30))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("command", [["list"], ["replay", "--yes"]], ids=["list", "replay"])
def test_signal_during_scan_loses_no_message(environment, dlq, command, signal_number):
    count = 3000
    dlq.declare_topology(DEFAULT_QUORUM)
    dlq.publish_dead_letters(map(make_order, range(count)))
    process = dlq.start_command(*command)
    wait_until(
        lambda: (
            environment.get_queue_depth("orders.dead") < count - 100 or process.poll() is not None
        )
    )
    process.send_signal(signal_number)
    process.wait(60)
    received_ids = []
    channel = environment.channel.connection.channel()
    channel.basic_qos(prefetch_count=2 * count)
    for queue in ("billing", "orders.dead"):
        channel.basic_consume(
            queue, lambda _, *delivery: received_ids.append(get_order_ids([delivery])[0])
        )

    def has_received_all():
        channel.connection.process_data_events(0.05)
        return len(set(received_ids)) == count

    wait_until(has_received_all)
    if signal_number == signal.SIGINT:
        assert len(received_ids) == count
        assert command != ["list"] or received_ids == list(range(count))


def test_stalled_or_closed_stdout_does_not_block_queue(environment, dlq):
    dlq.declare_topology(DEFAULT_QUORUM)
    dlq.publish_dead_letters(map(make_order, range(2000)))
    process = dlq.start_command("list", "--json", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert json.loads(process.stdout.readline())["reason"] == "unroutable"
    assert get_order_ids(environment.consume_messages("orders.dead", 2000)) == list(range(2000))
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (128 + signal.SIGPIPE, b"")
    dlq.processes.clear()
    process.stderr.close()


def test_scan_during_memory_alarm_succeeds_only_without_rotation(environment, dlq):
    dlq.declare_topology({})
    dlq.publish_dead_letters(map(make_order, range(3)))
    environment.channel.queue_declare("other.dead", durable=True, arguments=DEFAULT_QUORUM)
    environment.publish_message(make_order(9), "", "other.dead")
    with environment.rabbitmq.raise_memory_alarm():
        assert get_ids(scan_queue(dlq)[0]) == [0, 1, 2]
        assert "alarm" in dlq.run_command("replay", "--yes", exit_code=3).stderr
        dead_letter = {"exchange": "other.dlx", "queue": "other.dead"}
        dlq.write_settings(retries=[{"name": "other", "queue": "work", "dead_letter": dead_letter}])
        assert "alarm" in dlq.run_command("list", exit_code=3).stderr
    assert not environment.consume_messages("other.dead", 1)[0][0].redelivered
    assert get_order_ids(environment.consume_messages("orders.dead", 3)) == [0, 1, 2]
    assert environment.get_queue_depth("billing") == 0


def test_scan_terminates_when_another_consumer_empties_queue(environment, dlq):
    dlq.declare_topology()
    dlq.publish_dead_letters(map(make_order, range(5)))
    [scan] = scan_queue(dlq, on_message=lambda _: environment.consume_messages("orders.dead", 4))
    assert get_ids(scan) == [0]
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [0]
