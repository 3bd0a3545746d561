"""Opens what release 0.1.0 stored in a broker and in an export file.

`fixtures/format-1` was captured from that release, running `settings.json`. A message fixture has
the message as it was `published`, and its `stored` wire bytes in base64. A dead letter also has
the fields that `dlq show --json` printed (`shown`) and the queue that a replay reaches.

These tests import nothing from `proxy`.
"""

import json
from base64 import b64decode
from collections import defaultdict
from pathlib import Path

import pytest

from testkit.ports import find_free_port
from testkit.raw_amqp_client import RawAmqpClient, encode_publish

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/format-1"
EXPORT_FILE = FIXTURE_DIRECTORY / "export.jsonl"
DEAD_LETTER_COUNT = 11
RETURN_EXCHANGE = "amqp-gate.labels.work.back"
BROKER_HEADER_PREFIXES = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count")


def read_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text("utf-8"))


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


TOPOLOGY = read_fixture("topology.json")
DEAD_LETTERS = [
    read_fixture(file) for file in sorted(FIXTURE_DIRECTORY.glob("dead-letters/*.json"))
]


@pytest.fixture
def settings():
    """The release's settings, with the edge on a free port."""
    settings = read_fixture("settings.json")
    settings["edge"]["listen"] = f"127.0.0.1:{find_free_port()}"
    return settings


@pytest.fixture
def released_broker(environment):
    """A virtual host with the release's topology and the consumers' queues."""
    channel = environment.channel
    for exchange in map(dict, TOPOLOGY["exchanges"]):
        channel.exchange_declare(exchange.pop("name"), exchange.pop("type"), **exchange)
    for queue in map(dict, TOPOLOGY["queues"]):
        channel.queue_declare(queue.pop("name"), **queue)
    for binding in TOPOLOGY["bindings"]:
        channel.queue_bind(binding["destination"], binding["source"], binding["routing_key"])
    environment.bind_queue("billing", "orders")
    environment.bind_queue("shipping", "shipments")
    return environment


def publish_stored_messages(environment, exchange, fixtures):
    frames = [
        encode_publish(
            exchange.encode(),
            fixture["stored"]["routing_key"].encode(),
            b64decode(fixture["stored"]["properties"]),
            b64decode(fixture["stored"]["body"]),
        )
        for fixture in fixtures
    ]
    with RawAmqpClient(environment.url) as client:
        client.publish_confirmed(frames)


def select_keys(record, keys):
    return {key: record[key] for key in keys}


def assert_message_matches(message, published, added_header_prefixes):
    """Compares the routing key, body and every property, ignoring only the named headers."""
    method, properties, body = message
    actual = {name: value for name, value in vars(properties).items() if value is not None}
    actual["headers"] = {
        name: value
        for name, value in properties.headers.items()
        if not name.startswith(BROKER_HEADER_PREFIXES + added_header_prefixes)
    }
    assert actual == published["properties"]
    assert (method.routing_key, body.decode()) == (published["routing_key"], published["body"])


def assert_all_dead_letters_replayed(environment):
    expected_by_queue = defaultdict(dict)
    for fixture in DEAD_LETTERS:
        message_id = fixture["shown"]["message_id"]
        expected_by_queue[fixture["replay_queue"]][message_id] = fixture["published"]
    for queue, expected in expected_by_queue.items():
        for message in environment.consume_messages(queue, len(expected)):
            published = expected.pop(message[1].message_id)
            assert_message_matches(message, published, ("x-gate-replay-",))


def test_dead_letters_are_listed_shown_and_replayed_unchanged(released_broker, settings, cli):
    assert len(DEAD_LETTERS) == DEAD_LETTER_COUNT
    publish_stored_messages(released_broker, "orders.dlx", DEAD_LETTERS)
    settings_file = released_broker.write_settings(**settings)

    def run_dlq(*arguments):
        result = cli("dlq", *arguments, "--json", "-c", settings_file)
        assert result.returncode == 0, result.stderr
        records = parse_json_lines(result.stdout)
        assert len(records) == DEAD_LETTER_COUNT
        return records

    listed, shown = run_dlq("list"), run_dlq("show", "--reveal", "--limit", 100)
    for fixture, summary, details in zip(DEAD_LETTERS, listed, shown, strict=True):
        expected = fixture["shown"]
        assert select_keys(details, expected) == expected
        assert details["body"] == json.loads(fixture["published"]["body"])
        summary_keys = expected.keys() - {"source", "first_failure", "history", "withheld"}
        assert select_keys(summary, summary_keys) == select_keys(expected, summary_keys)

    released_broker.write_schema("order.created", {"required": ["id"]})
    run_dlq("replay", "--yes", "--include-replied")
    assert_all_dead_letters_replayed(released_broker)
    released_broker.wait_for_depth("orders.dead", 0)


def test_export_file_is_replayed_unchanged(released_broker, settings, cli):
    released_broker.write_schema("order.created", {"required": ["id"]})
    settings_file = released_broker.write_settings(**settings)
    options = ("--from", EXPORT_FILE, "--yes", "--include-replied")
    result = cli("dlq", "replay", "-c", settings_file, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_all_dead_letters_replayed(released_broker)


def test_waiting_route_retry_is_forwarded_unchanged(released_broker, settings):
    fixture = read_fixture("waiting-retries/route.json")
    publish_stored_messages(released_broker, fixture["delay_queue"], [fixture])
    released_broker.start_gate(**settings)
    [message] = released_broker.consume_messages("billing", 1)
    assert_message_matches(message, fixture["published"], ())


def test_waiting_service_retry_keeps_its_attempt_count(released_broker, settings, cli):
    fixture = read_fixture("waiting-retries/service.json")
    publish_stored_messages(released_broker, fixture["delay_queue"], [fixture])
    gate = released_broker.start_gate(**settings)

    released_broker.wait_for_depth("labels.work", 1)
    method, properties, _ = released_broker.channel.basic_get("labels.work")
    assert properties.headers["x-gate-attempt"] == "1"
    released_broker.channel.basic_reject(method.delivery_tag, requeue=False)

    # The settings allow two attempts, so a gate that lost the count would retry again.
    released_broker.wait_for_depth("orders.dead", 1)
    assert gate.get_metric("messages_total", outcome="retried") == 0
    result = cli("dlq", "replay", "--yes", "--json", "-c", gate.settings_file)
    [record] = parse_json_lines(result.stdout)
    assert record["attempts"] == 2
    [message] = released_broker.consume_messages("labels.work", 1)
    assert_message_matches(message, fixture["published"], ("x-gate-replay-",))


def read_declared_entities(environment, kind):
    """Lists exchanges, queues or bindings, except those that the broker predefines."""
    return [
        select_keys(entity, TOPOLOGY[kind][0])
        for entity in environment.rabbitmq.call_management_api("GET", kind, environment.vhost)
        if (name := entity.get("name", entity.get("source"))) and not name.startswith("amq.")
    ]


def test_gate_declares_released_topology(environment, settings):
    environment.start_gate(**settings)
    for kind, expected in TOPOLOGY.items():
        actual = read_declared_entities(environment, kind)
        for entity in actual:
            # A new dead-letter queue also has x-overflow. An existing one is never redeclared.
            if entity.get("arguments", {}).get("x-delivery-limit") == 2**31 - 1:
                assert entity["arguments"].pop("x-overflow") == "reject-publish"
        assert len(actual) == len(expected)
        # A retry's return exchange is no longer internal. test_retry_republishing migrates it.
        migrated = [
            entity | {"internal": False} if entity.get("name") == RETURN_EXCHANGE else entity
            for entity in expected
        ]
        assert [entity for entity in migrated if entity not in actual] == []
