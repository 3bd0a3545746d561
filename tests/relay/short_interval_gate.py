"""Runs the gate with short polling intervals."""

from proxy.broker import policy_monitor, queue_depth_monitor
from proxy.cli.main import main

if __name__ == "__main__":
    policy_monitor.CHECK_INTERVAL = queue_depth_monitor.POLL_INTERVAL = 0.3
    main()
