import gzip
import json

import pytest

from testkit.fake_registry import FakeSchemaRegistry
from tests.environment import ORDER_SCHEMA, make_route
from tests.validation.helpers import INVALID_ORDER, VALID_ORDER, write_files


@pytest.fixture
def run_validate(cli, tmp_path):
    schema = ORDER_SCHEMA | {"additionalProperties": False}
    write_files(
        tmp_path,
        {"schemas/order/1.json": schema, "valid.json": VALID_ORDER, "invalid.json": INVALID_ORDER},
    )

    def run_command(*arguments, routes=({},), registry=None, **options):
        settings = {
            "broker": {"url": "amqp://127.0.0.1"},
            "registry": registry or {"path": "schemas"},
            "routes": [
                make_route(name=f"r{index}", queue=f"q{index}", **overrides)
                for index, overrides in enumerate(routes)
            ],
        }
        write_files(tmp_path, {"gate.yaml": settings})
        return cli("validate", "-c", "gate.yaml", *arguments, cwd=tmp_path, **options)

    return run_command


def test_invalid_message_lists_all_errors_and_exits_1(run_validate):
    process = run_validate(
        "--type", "order", "valid.json", "-", input='{"amount": -1, "\\u001bx": 1}'
    )
    first, second, *errors = process.stdout.splitlines()
    assert (process.returncode, first) == (1, "valid.json: valid (order, version 1)")
    assert second == "-: schema_violation (order)"
    assert sorted(errors) == [
        "  /amount: minimum: must be at least 0",
        '  additionalProperties: has a property that the schema does not allow: "\\u001bx"',
        '  required: lacks the property "id"',
    ]


def test_type_in_body_needs_no_flag_and_json_reports_results(run_validate, tmp_path):
    events = {
        "a": {"type": "order", "data": VALID_ORDER},
        "b": {"type": "ordre", "data": VALID_ORDER},
    }
    write_files(
        tmp_path,
        {name: gzip.compress(json.dumps(event).encode()) for name, event in events.items()},
    )
    arguments = ["--route", "r1", "--content-encoding", "gzip", "--json", "a"]
    routes = [{}, {"format": "cloudevents"}]
    assert run_validate(*arguments, routes=routes).returncode == 0
    process = run_validate(*arguments, "b", routes=routes)
    report = json.loads(process.stdout)
    assert (process.returncode, report["ok"]) == (1, False)
    assert [(message["reason"], message["nearest_type"]) for message in report["messages"]] == [
        (None, None),
        ("unknown_type", "order"),
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["valid.json"], {}, "pass --type"),
        (["--type", "order", "absent.json"], {}, "absent.json: cannot be read"),
        (
            ["valid.json"],
            {"routes": [{}, {"format": "celery"}]},
            "pass --route; choose from r0, r1",
        ),
        (["--type", "order", "valid.json"], {"registry": {"path": "absent"}}, "cannot be read"),
    ],
)
def test_usage_error_exits_2_with_cause(run_validate, arguments, options, cause):
    process = run_validate(*arguments, **options)
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr


def test_unreachable_registry_exits_3(run_validate):
    with FakeSchemaRegistry() as server:
        server.register_schema("order", ORDER_SCHEMA)
        arguments = ["--type", "order", "invalid.json"]
        assert run_validate(*arguments, registry={"url": server.url}).returncode == 1
        server.start_outage()
        process = run_validate(*arguments, registry={"url": server.url})
    assert (process.returncode, process.stdout, process.stderr) == (
        3,
        "",
        f"{server.url}: HTTP 503\n",
    )
