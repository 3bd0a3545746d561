import json
import time

import pytest

from testkit.ports import find_free_port
from tests.dlq.helpers import make_gate_headers
from tests.environment import DEAD_LETTER, make_invalid_order, make_order, make_route

SECRET = "ana@example.org"
PERSON_SCHEMA = {
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "integer"},
        "email": {"maxLength": 3, "x-gdpr-sensitive": True},
        "notes": {"additionalProperties": {"type": "integer"}, "x-gdpr-sensitive": "health"},
    },
}


def test_sensitive_and_unclassified_values_are_shown_only_with_reveal(environment, dlq):
    environment.write_schema("person", PERSON_SCHEMA)
    retries = [{"name": "work", "queue": "work", "dead_letter": DEAD_LETTER}]
    dlq.write_settings(routes=[make_route()], retries=retries)
    dlq.declare_topology()
    body = json.dumps({"id": 1, "email": SECRET, "notes": {SECRET: "x"}}).encode()
    dlq.reject_messages([body, body[:-1], b"[%b]" % body], type="person")
    dlq.reject_messages([body], type="nameless")
    dlq.publish_dead_letters(
        [b'{"data":%b}' % body], make_gate_headers(route="work", type="person"), type="person"
    )
    dlq.publish_dead_letters(
        [b'{"id":2,"email":"a@b"}'], make_gate_headers(route="work", type="person"), type="person"
    )

    for command in (["show", "--limit", 9], ["list"], ["replay"]):
        result = dlq.run_command(*command)
        assert SECRET not in result.stdout + result.stderr
    masked = dlq.run_json("show", "--limit", 9)
    assert SECRET not in json.dumps(masked)
    assert [details["body"] for details in masked] == [
        {"id": 1, "email": "***", "notes": "***"},
        *[None] * 4,
        {"id": 2, "email": "***"},
    ]
    assert [error["pointer"] for error in masked[0]["errors"]] == ["/email", "/notes/*"]
    revealed = dlq.run_json("show", "--limit", 5, "--reveal")
    assert [SECRET in json.dumps(details["body"]) for details in revealed] == [True] * 5


def test_control_characters_and_markup_are_escaped_within_80_columns(environment, dlq, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    dlq.declare_topology()
    text = "\x1b[2J[bold]\x9b\x7f\u202e\r\n" + "long" * 30
    headers = {**make_gate_headers(reason=text, type=text, error=text, route=text), text[:20]: text}
    dlq.publish_dead_letters([b"\x1b]0;title\x07"], headers, message_id=text)
    for command in (["list"], ["show", "--reveal"], ["discard", "--all"]):
        lines = dlq.run_command(*command).stdout.split("\n")
        assert [line for line in lines if len(line) > 80 or not line.isprintable()] == []
        assert "\\x1b[2J[bold]" in "".join(lines)
    for command in (["list", "--json"], ["export"]):
        line = dlq.run_command(*command).stdout.removesuffix("\n")
        assert line.isprintable() and json.loads(line)["message_id"] == text


def test_filters_select_by_reason_type_id_and_age(environment, dlq):
    dlq.declare_topology()
    dlq.reject_messages([make_invalid_order(0)], message_id="a")
    dlq.reject_messages([make_order(1)], message_id="b", type="order.lost")
    dlq.publish_dead_letters([make_order(2)], message_id="c")
    dlq.publish_dead_letters(
        [make_order(3)], make_gate_headers(time=str(round(time.time() * 1000))), message_id="d"
    )

    def list_message_ids(*flags):
        return "".join(summary["message_id"] for summary in dlq.run_json("list", *flags))

    assert (
        list_message_ids("--reason", "unknown_type", "--reason", "UNROUTABLE", "--limit", 2) == "bc"
    )
    assert list_message_ids("--type", "order.created", "--newer-than", "1h") == "ad"
    assert list_message_ids("--older-than", "1h") == "c"
    [details] = dlq.run_json("show", "d")
    assert (details["passes"], details["body"]) == (True, json.loads(make_order(3)))
    assert "no dead letter matches" in dlq.run_command("show", "z", exit_code=1).stderr


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--route", "nonexistent"], "choose from orders"),
        (["--reason", "nonexistent"], "choose from schema_violation"),
        (["--older-than", "3"], "--older-than: write a number and one of the units"),
        (["--from", "absent.jsonl"], "absent.jsonl: cannot be read"),
    ],
)
def test_invalid_option_exits_2_and_names_cause(dlq, flags, expected_error):
    assert expected_error in dlq.run_command("replay", *flags, exit_code=2).stderr


def test_unreachable_broker_exits_3(dlq):
    dlq.write_settings(broker={"url": f"amqp://127.0.0.1:{find_free_port()}"})
    [failure] = dlq.run_json("list", exit_code=3)
    assert "cannot use the broker" in failure["errors"][0]


def test_show_reports_the_position_of_a_duplicate_key(dlq):
    dlq.declare_topology()
    dlq.reject_messages(['{"id": 1,\n"amount": 1,\n"amount": 2}'])
    [details] = dlq.run_json("show")
    assert "a duplicate key at line 3 column" in details["errors"][0]["rule"]
