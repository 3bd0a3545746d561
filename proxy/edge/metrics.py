"""The metrics of the edge and of its RPC tracking."""

from enum import StrEnum

from proxy.telemetry.metrics import Counter, Gauge, Histogram


class CloseCause(StrEnum):
    """Why a client's connection closed."""

    CLIENT = "client"
    BROKER = "broker"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
    PROTOCOL = "protocol"
    HANDSHAKE_TIMEOUT = "handshake_timeout"
    LIMIT = "limit"
    DEAD_LETTER_PATH = "dead_letter_path"
    SHUTDOWN = "shutdown"
    INTERNAL = "internal"


CONNECTIONS = Gauge("edge_connections", "Clients that are connected to the edge.")
CONNECTIONS.get_series()
CLOSED = Counter(
    "edge_connections_closed_total", "Client connections to the edge that have closed.", "cause"
)
for _cause in CloseCause:
    CLOSED.get_series(_cause)
PAUSED = Gauge("edge_paused", "1 while a guard cannot write to its dead-letter queue.", "route")

REPLY_OUTCOMES = ("ok", "invalid", "late", "duplicate", "unknown")
REQUESTS = Counter("rpc_requests_total", "RPC requests that a guard forwarded.", "route")
PENDING = Gauge("rpc_pending", "RPC requests that are waiting for a reply.", "route")
REPLIES = Counter(
    "rpc_replies_total",
    "RPC replies, by the outcome of matching them to a request.",
    "route",
    "outcome",
)
TIMEOUTS = Counter(
    "rpc_timeouts_total",
    "RPC requests with no reply within rpc.timeout. The server may have processed them.",
    "route",
)
EVICTIONS = Counter(
    "rpc_evictions_total", "Pending RPC requests that were evicted at rpc.max_pending.", "route"
)
REPEATED_OPERATIONS = Counter(
    "rpc_repeated_operations_total",
    "RPC requests that repeat an operation id under a new correlation id.",
    "route",
)
REPLY_DURATION = Histogram(
    "rpc_reply_duration_seconds",
    "Time from an RPC request to its first reply, including late replies.",
    "route",
)
