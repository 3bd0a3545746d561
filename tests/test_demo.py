import subprocess
import sys

from testkit.tool_installer import ROOT
from tests.interception.helpers import get_broker_variables


def test_demo_prints_each_outcome_and_leaves_existing_broker_unchanged(environment, rabbitmq):
    environment.bind_queue("orders.inbound", "orders")
    environment.publish_message(b"a real order", "orders")
    completed = subprocess.run(
        [sys.executable, "-m", "scripts.demo"],
        cwd=ROOT,
        env=get_broker_variables(environment),
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    for expected_text in ('"currency"', "NackError", 'outcome="forwarded"', 'outcome="refused"'):
        assert expected_text in completed.stdout
    assert "dead-lettered: 1" in completed.stdout
    assert [
        queue["name"] for queue in rabbitmq.call_management_api("GET", "queues", environment.vhost)
    ] == ["orders.inbound"]
    assert not any(
        "demo" in exchange["name"]
        for exchange in rabbitmq.call_management_api("GET", "exchanges", environment.vhost)
    )
    assert environment.get_queue_depth("orders.inbound") == 1
