"""An exception in the edge's own code is reported as `internal`, and the gate recovers."""

import sys

import pika
import pytest

from testkit.gate_process import GateProcess
from tests.edge.conftest import EXCHANGE_GUARD, publish_message
from tests.environment import make_invalid_order

FAULTY_GATE = """
import sys
from importlib.metadata import entry_points
from proxy.edge.connection import ClientConnection
from proxy.edge.dead_letter_writer import DeadLetterWriter

def raise_once(owner, name):
    original = getattr(owner, name)
    def raise_error(*_):
        setattr(owner, name, original)
        raise KeyError(name)
    setattr(owner, name, raise_error)

raise_once(ClientConnection, "_start_session")
raise_once(DeadLetterWriter, "_encode_dead_letter")
sys.exit(entry_points(group="console_scripts")["amqp-gate"].load()())
"""


def test_exceptions_in_connection_and_dead_letter_writer_are_internal(environment, edge):
    edge_settings = {"listen": f"127.0.0.1:{edge.port}", "guards": [EXCHANGE_GUARD]}
    settings_file = environment.write_settings(edge=edge_settings)
    with GateProcess(settings_file, command=[sys.executable, "-c", FAULTY_GATE]) as gate:
        gate.wait_for_endpoint()
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            edge.open_connection()
        assert gate.get_metric("edge_connections_closed_total", cause="internal") == 1
        publish_message(edge.open_channel(), make_invalid_order(1))
        environment.wait_for_depth("orders.dead", 1)
        assert [log["cause"] for log in gate.read_logs("guard cannot dead-letter")] == ["internal"]
