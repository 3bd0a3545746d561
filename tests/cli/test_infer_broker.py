import contextlib
import gzip
import json
import signal
import subprocess

import pika
import pytest

from testkit.gate_process import COMMAND
from tests.environment import DEAD_LETTER, make_order, make_route

GUARD = {"name": "guard", "exchange": "orders", "dead_letter": DEAD_LETTER}


@contextlib.contextmanager
def start_infer(environment, *arguments, **sections):
    """Yield the process once its queue is bound."""
    settings = environment.write_settings(**sections)
    command = [COMMAND, "infer", "-c", settings, "-o", environment.directory / "out", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = []
            while not (line := process.stderr.readline()).startswith("sampling"):
                assert line, lines
                lines.append(line)
            yield process
        finally:
            process.kill()


def read_schema(environment, name="order.created"):
    return json.loads((environment.directory / "out" / f"{name}.json").read_text())


@pytest.mark.parametrize("uses_management", [False, True])
def test_infer_mirrors_bindings_and_keeps_mandatory_returns(environment, uses_management):
    environment.bind_queue("orders.inbound", "orders.front", "order.*")
    key = "#" if uses_management else "order.*"  # The broker's bindings override the settings.
    route = make_route(bind=[{"exchange": "orders.front", "routing_key": key}])
    broker = {"management_url": environment.management_url} if uses_management else {}
    sections = {"routes": [route], "broker": broker, "registry": {"path": "absent"}}
    with start_infer(environment, "--count", "22", **sections) as process:
        with pytest.raises(pika.exceptions.UnroutableError):
            environment.channel.basic_publish("orders.front", "other", b"{}", mandatory=True)
        environment.publish_message(b"not JSON")
        environment.publish_message(gzip.compress(b"[]"), type="list", content_encoding="gzip")
        environment.publish_messages(map(make_order, range(20)))
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 0 and "skipped 1 of 22 messages: malformed_body" in errors
    assert read_schema(environment)["required"] == ["id", "amount"]
    assert read_schema(environment, "list")["type"] == "array"
    assert environment.get_queue_depth("orders.inbound") == 22


def test_stalled_infer_neither_nacks_nor_dead_letters_under_a_policy(environment):
    environment.bind_queue("orders.inbound", "orders.front")
    environment.bind_queue("dropped", "policy.dlx")
    policy = {"overflow": "reject-publish", "max-length": 5, "dead-letter-exchange": "policy.dlx"}
    environment.set_policy("^amqp-gate", policy)
    with start_infer(environment, "--duration", "1h") as process:
        process.send_signal(signal.SIGSTOP)
        for number in range(100):
            environment.publish_message(make_order(number))
        process.send_signal(signal.SIGCONT)
        assert "types: 1" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 0 and "samples pass" in output and "100 samples" not in output
    assert environment.get_queue_depth("orders.inbound") == 100
    assert environment.get_queue_depth("dropped") == 0


def test_infer_for_a_guard_names_the_effect_and_needs_confirmation(environment, cli):
    environment.bind_queue()
    settings = environment.write_settings(edge={"guards": [GUARD]})
    result = cli("infer", "-c", settings, "-o", environment.directory / "out", input="")
    assert result.returncode == 2
    assert "alternate exchange" in result.stderr and "--yes" in result.stderr
    with start_infer(environment, "--yes", "--count", "1", edge={"guards": [GUARD]}) as process:
        environment.publish_message(make_order(1), exchange="orders")
        assert process.wait(60) == 0


def test_infer_asks_before_mirroring_bindings_that_do_not_exist_yet(environment, cli):
    environment.bind_queue("other", "orders.front", "other")
    settings = environment.write_settings()
    result = cli("infer", "-c", settings, "-o", environment.directory / "out", input="")
    assert result.returncode == 2 and "--yes" in result.stderr


def test_infer_refuses_an_exchange_that_divides_messages_among_queues(environment, cli):
    environment.bind_queue("orders.inbound", "orders.front")
    route = make_route(bind=[{"exchange": "shards", "exchange_type": "x-consistent-hash"}])
    settings = environment.write_settings(routes=[route])
    result = cli("infer", "-c", settings, "-o", environment.directory / "out", "--yes")
    assert result.returncode == 2 and "could take messages" in result.stderr


def test_infer_with_intercept_binds_only_to_the_tap_exchange(environment):
    tap = "amqp-gate.orders.inbound.tap"
    environment.channel.exchange_declare(tap, "fanout", durable=True, internal=True)
    route = make_route(bind=None, intercept="live")
    with start_infer(environment, "--duration", "1h", routes=[route]) as process:
        bindings = environment.rabbitmq.call_management_api("GET", "bindings", environment.vhost)
        assert [binding["source"] for binding in bindings if binding["source"]] == [tap]
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "attach" in errors


def test_infer_splits_spring_collections_into_elements(environment):
    environment.bind_queue("orders.inbound", "orders.front")
    headers = {"__TypeId__": "java.util.ArrayList", "__ContentTypeId__": "shop.Order"}
    with start_infer(environment, "--count", "1", routes=[make_route(format="spring")]) as process:
        environment.publish_message(b'[{"id": 1}, {"id": 2}]', headers=headers)
        assert "2 of 2 samples" in process.communicate(timeout=60)[0]
    assert read_schema(environment, "shop.Order")["type"] == "object"


def test_infer_from_dead_letters_uses_the_original_key_and_removes_none(environment, cli):
    environment.bind_queue()
    route = make_route(type="routing_key", type_map={"refund.*": "refund"})
    environment.start_gate(routes=[route])
    environment.publish_messages(map(make_order, range(20)), key="refund.eu")
    environment.wait_for_depth("orders.dead", 20)
    settings = environment.write_settings(routes=[route], registry={"path": "absent"})
    result = cli("infer", "-c", settings, "-o", environment.directory / "out", "--dead-letters")
    assert result.returncode == 0 and "20 of 20 samples" in result.stdout
    assert read_schema(environment, "refund")["required"] == ["id", "amount"]
    environment.wait_for_depth("orders.dead", 20)
