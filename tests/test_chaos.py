import pytest

from scripts.chaos.runner import run_chaos


@pytest.mark.timeout(480)
def test_injected_faults_lose_and_misroute_no_message():
    faults = ["kill_gate", "close_all_connections", "raise_alarm", "drop_publishes", "kill_node"]
    faults += ["interrupt_registry", "kill_dlq_commands"]
    report = run_chaos(28_000, faults, seed=7)
    assert report.passed, report


@pytest.mark.timeout(480)
def test_chaos_run_detects_loss_when_gate_acks_before_confirm():
    report = run_chaos(10_000, ["drop_publishes"], seed=7, ack_early=True, drain_timeout=2)
    assert report.lost > 0
    assert not report.passed
