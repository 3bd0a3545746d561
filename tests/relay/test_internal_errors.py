"""An exception in the gate's own code pauses the route with cause `internal`, without loss."""

import sys
from pathlib import Path

import pytest

from testkit.gate_process import GateProcess
from testkit.polling import wait_until
from tests.environment import get_order_ids, make_order

FAULT_COMMAND = [sys.executable, Path(__file__).with_name("fault_injecting_gate.py")]
FAULT_TARGETS = {
    "dispatch": "proxy.relay.route_handler:RouteHandler.handle_deliveries",
    "confirm": "proxy.broker.confirm_tracker:ConfirmTracker.record_confirm",
    "task": "proxy.relay.consumer:QueueConsumer._subscribe_to_queue",
}


def create_faulty_gate(environment, target):
    return GateProcess(environment.write_settings(), {"FAULT_TARGET": target}, FAULT_COMMAND)


@pytest.mark.parametrize("target", FAULT_TARGETS.values(), ids=FAULT_TARGETS)
def test_exception_under_traffic_pauses_the_route_and_loses_nothing(environment, target):
    environment.bind_queue()
    with create_faulty_gate(environment, target) as gate:
        gate.wait_for_endpoint()
        (environment.directory / "fault").touch()
        environment.publish_messages(map(make_order, range(20)))
        received_ids = set()

        def has_received_all():
            received_ids.update(get_order_ids(environment.drain_queue("billing")))
            return received_ids == set(range(20))

        wait_until(has_received_all)
        wait_until(lambda: gate.read_logs("route resumed"))
        assert [line["cause"] for line in gate.read_logs("route paused")] == ["internal"]
        assert len(gate.read_logs("internal error")) == 1
        assert gate.stop() == 0
    assert environment.get_queue_depth("orders.dead") == 0


def test_exception_in_the_supervisor_pauses_the_route_until_it_ends(environment):
    environment.bind_queue()
    trigger_file = environment.directory / "fault"
    trigger_file.write_text("repeat")
    target = "proxy.relay.route_handler:RouteHandler.prepare_topology"
    with create_faulty_gate(environment, target) as gate:
        gate.wait_for_endpoint("/healthz")
        wait_until(lambda: gate.get_metric("route_paused", cause="internal") == 1)
        trigger_file.unlink()
        gate.wait_for_endpoint()
        environment.publish_message(make_order(1))
        assert get_order_ids(environment.consume_messages("billing", 1)) == [1]
        assert gate.get_metric("route_paused") == 0
