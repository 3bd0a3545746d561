import json

import pytest

from testkit.polling import wait_until
from tests.environment import get_order_ids, make_invalid_order, make_order
from tests.interception.helpers import (
    SWITCH,
    assert_succeeded,
    get_broker_variables,
    list_bindings,
    make_intercepting_route,
    start_intercepting_gate,
)


def test_preview_names_side_effects_and_changes_nothing(environment, cli):
    environment.bind_queue()
    gate = start_intercepting_gate(environment)
    bindings = list_bindings(environment)
    preview = assert_succeeded(cli("attach", "-c", gate.settings_file))
    for text in ("write permission on 'orders.checked'", "not validated", "BCC", "mandatory"):
        assert text in preview
    assert "unbind 'orders' -> queue 'billing', key '#'" in preview
    assert "Nothing was changed" in preview
    assert "already detached" in assert_succeeded(cli("detach", "-c", gate.settings_file, "--yes"))
    assert list_bindings(environment) == bindings


def test_attach_refuses_without_consumer_and_with_mismatch(environment, cli):
    environment.bind_queue()
    environment.set_policy("^orders$", {"alternate-exchange": "unmatched"})
    gate = start_intercepting_gate(environment, exchange_type="direct")
    gate.stop()
    bindings = list_bindings(environment)
    completed = cli("attach", "-c", gate.settings_file, "--yes")
    assert completed.returncode == 1
    for text in ("has no consumer", "exchange_type is 'direct'", "is none, but 'orders' has 'unm"):
        assert text in completed.stderr
    assert list_bindings(environment) == bindings


def test_bindings_that_cannot_be_moved_are_named(environment, cli):
    environment.bind_queue()
    channel = environment.channel
    channel.queue_declare("private", exclusive=True)
    channel.queue_bind("private", "orders", "#")
    unwritable = [("void", {"region": None}), ("binary", {"region": b"\xff"})]
    for key, arguments in unwritable:
        channel.queue_bind("billing", "orders", key, arguments)
    file = start_intercepting_gate(environment).settings_file
    bindings = list_bindings(environment)
    completed = cli("attach", "-c", file, "--yes")
    assert completed.returncode == 1
    for text in ("'private', key '#': the queue is exclusive", "void argument", "not UTF-8"):
        assert text in completed.stderr
    assert list_bindings(environment) == bindings

    for key, arguments in unwritable:
        channel.queue_unbind("billing", "orders", key, arguments)
    assert_succeeded(cli("attach", "-c", file, "--yes", "--skip-exclusive"))
    environment.publish_message(make_order(1), "orders")
    environment.consume_messages("billing", 1)
    assert environment.get_queue_depth("private") == 1

    channel.queue_bind("private", "orders.checked", "#")
    completed = cli("detach", "-c", file, "--yes")
    assert completed.returncode == 1
    assert "the queue is exclusive" in completed.stderr
    assert list_bindings(environment, SWITCH) == []


def test_bypass_is_reported_and_repaired(environment, cli):
    environment.bind_queue()
    gate = start_intercepting_gate(environment)
    file = gate.settings_file
    assert "is not attached" in assert_succeeded(cli("check", "-c", file, "--broker"))
    assert_succeeded(cli("attach", "-c", file, "--yes"))
    environment.bind_queue()
    environment.bind_queue("new", key="order.*")
    wait_until(lambda: gate.get_metric("bypass_bindings", route="orders") == 2)
    completed = cli("check", "-c", file, "--broker")
    assert completed.returncode == 1
    assert "bypass: queue 'billing' is bound to 'orders'" in completed.stdout

    output = assert_succeeded(cli("attach", "-c", file, "--yes"))
    assert "may duplicate messages and never loses one" in output
    assert output.index("done: bind") < output.index("done: unbind")
    assert_succeeded(cli("check", "-c", file, "--broker"))
    environment.publish_message(make_order(1), "orders")
    for queue in ("billing", "new"):
        assert environment.consume_messages(queue, 1)[0][0].exchange == "orders.checked"
    wait_until(lambda: gate.get_metric("bypass_bindings") == 0)


def test_detach_drains_inbound_and_delay_queues_while_gate_is_down(environment, cli):
    environment.bind_queue(key="order.*")
    retry = {"delays": ["1h"], "deadline": "2h"}
    gate = start_intercepting_gate(environment, unroutable="retry", retry=retry)
    assert_succeeded(cli("attach", "-c", gate.settings_file, "--yes"))
    delay_queue = "amqp-gate.orders.inbound.delay.3600000ms"
    environment.publish_messages(map(make_order, range(100)), "orders", "late")
    environment.wait_for_depth(delay_queue, 100)
    gate.stop()
    environment.bind_queue("late", "orders.checked", "late")
    environment.publish_messages(map(make_order, range(2000)), "orders")
    environment.publish_message(make_invalid_order(7), "orders")

    assert_succeeded(cli("detach", "-c", gate.settings_file, "--yes", "--remove"))
    assert get_order_ids(environment.drain_queue("billing")) == list(range(2000))
    delayed = environment.drain_queue("late")
    assert sorted(get_order_ids(delayed)) == list(range(100))
    assert not any(properties.headers for _, properties, _ in delayed)
    assert get_order_ids(environment.consume_messages("orders.dead", 1)) == [7]
    for queue in ("orders.inbound", delay_queue):
        assert environment.get_queue_depth(queue) == 0


@pytest.mark.parametrize(
    ("changes", "arguments", "expected_error"),
    [
        ({"intercept": None}, [], "no route has intercept"),
        ({}, ["--route", "other"], "expected one of 'orders'"),
        ({}, [], "broker.management_url is required"),
        ({"exchange": "orders"}, [], "intercept requires exchange"),
        ({"intercept": "orders.dlx"}, [], "the dead-letter exchange of 'orders'"),
    ],
)
def test_unusable_settings_are_usage_errors(environment, cli, changes, arguments, expected_error):
    file = environment.write_settings(routes=[make_intercepting_route(**changes)])
    completed = cli("attach", "-c", file, *arguments)
    assert completed.returncode == 2
    assert expected_error in completed.stderr


def test_init_writes_nothing_for_unusable_input(environment, cli):
    output_directory, variables = environment.directory / "new", get_broker_variables(environment)
    wrong_login = {"AMQP_URL": environment.url.replace(":guest@", ":s3cret@")}
    for arguments, changes, expected_code, expected_error in (
        (["--exchange", "absent"], {}, 2, "exchange 'absent' does not exist"),
        (["--exchange", "amq.topic", "--type", "nowhere"], {}, 2, "--type: "),
        (["--exchange", "amq.topic"], wrong_login, 3, "HTTP 401"),
    ):
        completed = cli("init", output_directory, *arguments, env=variables | changes)
        assert completed.returncode == expected_code
        assert expected_error in completed.stderr
        assert "s3cret" not in completed.stderr
        assert not output_directory.exists()
    arguments = "--exchange", "amq.direct", "--type", "routing_key"
    assert_succeeded(cli("init", output_directory, *arguments, env=variables))
    text = (output_directory / "gate.yaml").read_text()
    for line in ("exchange: amq-direct.checked", "exchange_type: direct", "type: routing_key"):
        assert f"    {line}\n" in text
    assert list((output_directory / "schemas").iterdir()) == []


def test_exported_definitions_suffice_with_declare_false(environment, cli):
    url = environment.create_user("gate", tags="management", configure="^$", write="^$", read="^$")
    environment.set_policy(".*", {"message-ttl": 1})
    sections = {
        "broker": {"url": url, "declare": False, "management_url": environment.management_url},
        "routes": [
            make_intercepting_route(unroutable="retry"),
            {
                "name": "refunds",
                "queue": "refunds.inbound",
                "bind": [{"exchange": "amq.topic", "routing_key": "refund.#"}],
                "to_queue": "refunds",
                "dead_letter": {"exchange": "orders.dlx", "queue": "refunds.dead"},
            },
        ],
        "retries": [
            {
                "name": "worker",
                "queue": "work",
                "dead_letter": {"exchange": "orders.dlx", "queue": "orders.dead"},
            }
        ],
    }
    file = environment.write_settings(**sections)
    definitions = json.loads(assert_succeeded(cli("topology", "export", "-c", file)))
    environment.rabbitmq.call_management_api("POST", "definitions", **definitions)
    assert_succeeded(cli("check", "-c", file, "--broker"))

    environment.rabbitmq.call_management_api("DELETE", "policies", environment.vhost, "test")
    environment.bind_queue()
    environment.start_gate(**sections)
    sections["broker"]["url"] = environment.url
    assert_succeeded(cli("attach", "-c", environment.write_settings(**sections), "--yes"))
    for exchange, queue, dead_letter_queue in (
        ("orders", "billing", "orders.dead"),
        ("amq.topic", "refunds", "refunds.dead"),
    ):
        environment.publish_messages([make_order(1), make_invalid_order(2)], exchange, "refund.eu")
        assert get_order_ids(environment.consume_messages(queue, 1)) == [1]
        assert get_order_ids(environment.consume_messages(dead_letter_queue, 1)) == [2]
