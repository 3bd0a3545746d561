"""Checks the reference pages and the generated files against the code."""

import ast
import functools
import json
import re

import jsonschema_rs
import pytest

from proxy.broker.errors import PauseCause
from proxy.config.json_schema import build_settings_schema
from proxy.edge.protocol.state import ChannelState, SessionState
from proxy.relay.consumer import ConsumerState
from proxy.relay.supervisor import RouteState
from proxy.schemas.result import DeadLetterReason
from scripts.generate_reference import render_generated_files
from testkit.tool_installer import ROOT
from tests.deploy.programs import read_yaml
from tests.environment import make_route

LOG_METHODS = {"debug", "info", "warning", "error", "exception"}


def read_first_column(page, heading):
    """Returns the code spans in the first column of the table under `heading`."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    section = text.split(f"# {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.M)
    values = {value for cell in cells for value in re.findall(r"`(.+?)`", cell)}
    assert values
    return values


@functools.cache
def parse_source_nodes():
    trees = (ast.parse(file.read_bytes()) for file in ROOT.glob("proxy/**/*.py"))
    return [node for tree in trees for node in ast.walk(tree)]


@functools.cache
def collect_source_strings():
    """Returns every string literal in `proxy`, with `…` for each field of an f-string."""
    strings = set()
    for node in parse_source_nodes():
        match node:
            case ast.Constant(str(text)):
                strings.add(text)
            case ast.JoinedStr(parts):
                texts = (part.value if isinstance(part, ast.Constant) else "…" for part in parts)
                strings.add("".join(texts))
    return strings


def test_generated_files_are_current():
    files = render_generated_files()
    stale_files = [file.name for file, text in files.items() if file.read_text("utf-8") != text]
    assert not stale_files, "run `make reference`"


def test_reference_lists_exactly_the_reasons_and_pause_causes():
    reasons = read_first_column("reference/reasons.md", "Dead-letter reasons")
    assert reasons == {*DeadLetterReason, "rejected", "unknown"}
    assert read_first_column("reference/reasons.md", "Pause causes") == set(PauseCause)


def test_reference_lists_every_literal_log_event():
    logged_events = set()
    for node in parse_source_nodes():
        match node:
            case ast.Call(ast.Attribute(ast.Name("log"), method), [ast.Constant(event), *_]):
                if method in LOG_METHODS:
                    logged_events.add(event)
    assert "route paused" in logged_events
    assert logged_events - read_first_column("reference/log-events.md", "Log events") == set()


def test_documented_log_events_exist_in_source():
    strings = collect_source_strings()
    missing_events = [
        event
        for event in read_first_column("reference/log-events.md", "Log events")
        # The first word of an event such as "late reply" may be an f-string field.
        if not {event, re.sub(r"^\w+ ", "… ", event)} & strings
    ]
    assert missing_events == []


@pytest.mark.parametrize("heading", ["Startup", "Routes", "Edge", "Dead-letter commands"])
def test_troubleshooting_errors_exist_in_source(heading):
    strings = collect_source_strings()
    errors = read_first_column("troubleshooting.md", heading)
    assert [error for error in errors if not any(error in string for string in strings)] == []


def test_state_diagrams_show_every_state():
    text = (ROOT / "docs/internals/states.md").read_text("utf-8")
    diagrams = re.findall(r"`(\w+State)`.*?```mermaid(.*?)```", text, re.S)
    documented = {name: set(re.findall(r"\b[A-Z_]{2,}\b", diagram)) for name, diagram in diagrams}
    enums = (RouteState, ConsumerState, SessionState, ChannelState)
    assert documented == {enum.__name__: set(enum.__members__) for enum in enums}


def test_chart_app_version_matches_cli_version(cli):
    chart = read_yaml(ROOT / "helm/amqp-gate/Chart.yaml")
    assert cli("--version").stdout.split() == ["amqp-gate", chart["appVersion"]]


@pytest.mark.parametrize(
    ("changes", "valid"),
    [
        ({}, True),
        ({"mode": "${MODE:-observe}", "prefetch": "${N:-5}", "ordered": "${O:-true}"}, True),
        ({"retry": {"delays": ["1.5s", "${LATER:-2m}"]}}, True),
        ({"mode": "watch"}, False),
        ({"prefetch": 0}, False),
        ({"retry": {"delays": [2]}}, False),
        ({"exchnage": "orders"}, False),
        ({"queue": None}, False),
    ],
)
def test_settings_schema_and_check_agree(cli, tmp_path, changes, valid):
    settings = {
        "broker": {"url": "amqp://127.0.0.1"},
        "registry": {"path": str(ROOT / "config/schemas")},
        "routes": [make_route(**changes)],
    }
    (tmp_path / "gate.yaml").write_text(json.dumps(settings))
    assert jsonschema_rs.is_valid(build_settings_schema(), settings) is valid
    assert cli("check", "-c", tmp_path / "gate.yaml").returncode == (0 if valid else 2)
