"""Metrics for broker connections and queue depths."""

from proxy.broker.errors import PauseCause
from proxy.telemetry.metrics import Counter, Gauge

CONNECT_FAILURES = Counter(
    "connect_failures_total", "Failed attempts to connect to a broker node.", "cause"
)
CONNECT_FAILURES.get_series(PauseCause.UNREACHABLE)
CONNECT_FAILURES.get_series(PauseCause.LOGIN_REFUSED)
BACKLOG = Gauge("backlog_messages", "Ready messages in the queue that a route consumes.", "route")
DEAD_LETTER_QUEUE_DEPTH = Gauge(
    "review_queue_messages", "Ready messages in a dead-letter queue.", "queue", "owner"
)
QUEUE_LOST = Counter(
    "queue_lost_total", "Disappearances of a dead-letter or delay queue with messages.", "queue"
)
UNSAFE_POLICY = Gauge(
    "unsafe_policy", "1 while a policy key can lose messages from a queue.", "queue", "key"
)
POLICY_CHECK_HEALTHY = Gauge(
    "policy_check_healthy", "1 if the last check read the policy of every existing queue."
)
BYPASS_BINDINGS = Gauge(
    "bypass_bindings", "Bindings of an attached route's exchange that avoid the gate.", "route"
)
