"""Matches a guard's RPC replies to its requests, for metrics and logs only. No I/O."""

from collections import OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

from cachetools import FIFOCache

from proxy.config.edge import RpcSettings
from proxy.edge import metrics
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log

MIN_HISTORY_SIZE = 1000
_MAX_OPERATION_ID_LENGTH = 200

type RpcCallKey = tuple[bytes, bytes]
"""A reply address and a correlation id. Different callers can use the same correlation id."""


@dataclass(slots=True)
class RpcCall:
    """A request that a guard has forwarded."""

    request_type: str
    operation_id: str | None
    start_time: float
    is_answered: bool = False


class RpcTracker:
    """The pending and recently finished calls of one guard. It never retries or drops a message."""

    def __init__(self, guard_name: str, settings: RpcSettings) -> None:
        history_size = max(settings.max_pending, MIN_HISTORY_SIZE)
        self.reply_addresses: FIFOCache[bytes, None] = FIFOCache(history_size)
        """The `reply_to` values of recent requests. A message sent to one of them is a reply."""
        self._guard_name = guard_name
        self.settings = settings
        self._pending_calls: OrderedDict[RpcCallKey, RpcCall] = OrderedDict()
        self._finished_calls: FIFOCache[RpcCallKey, RpcCall] = FIFOCache(history_size)
        self._correlation_ids_by_operation: FIFOCache[bytes, bytes] = FIFOCache(history_size)
        self._log_limiter = LogRateLimiter()
        self._request_counter = metrics.REQUESTS.get_series(guard_name)
        self._pending_gauge = metrics.PENDING.get_series(guard_name)
        self._timeout_counter = metrics.TIMEOUTS.get_series(guard_name)
        self._eviction_counter = metrics.EVICTIONS.get_series(guard_name)
        self._repeat_counter = metrics.REPEATED_OPERATIONS.get_series(guard_name)
        self._duration_histogram = metrics.REPLY_DURATION.get_series(guard_name)
        self._reply_counters = {
            outcome: metrics.REPLIES.get_series(guard_name, outcome)
            for outcome in metrics.REPLY_OUTCOMES
        }

    def discard_pending_calls(self) -> None:
        """Stop tracking the pending calls, without counting them as timeouts."""
        self._pending_calls.clear()
        self._pending_gauge.value = 0

    def find_call(self, key: RpcCallKey) -> RpcCall | None:
        """Return the pending or recently finished call with `key`, if there is one."""
        return self._pending_calls.get(key) or self._finished_calls.get(key)

    def record_request(
        self, key: RpcCallKey, request_type: str, operation_id: str | None, now: float
    ) -> None:
        """Track a forwarded request. Above `max_pending`, the oldest pending call is evicted."""
        self.expire_calls(now)
        self._request_counter.value += 1
        reply_address, correlation_id = key
        self.reply_addresses[reply_address] = None
        call = RpcCall(request_type, operation_id and operation_id[:_MAX_OPERATION_ID_LENGTH], now)
        if operation_id is not None:
            log.debug("request", route=self._guard_name, **_build_log_fields(key, call))
            digest = blake2b(operation_id.encode(errors="replace"), digest_size=16).digest()
            if self._correlation_ids_by_operation.get(digest, correlation_id) != correlation_id:
                self._repeat_counter.value += 1
                self._log_warning("operation repeated", key, call)
            self._correlation_ids_by_operation[digest] = correlation_id
        if key not in self._pending_calls:
            self._finished_calls.pop(key, None)
            self._pending_calls[key] = call
            if len(self._pending_calls) > self.settings.max_pending:
                self._eviction_counter.value += 1
                self._log_warning("request evicted", *self._pending_calls.popitem(last=False))
            self._pending_gauge.value = len(self._pending_calls)

    def record_reply(self, key: RpcCallKey, now: float, *, is_valid: bool) -> None:
        """Finish the call whose reply reaches the caller, unchanged or as an error reply."""
        self.expire_calls(now)
        if call := self._pending_calls.pop(key, None):
            outcome = "ok"
            self._pending_gauge.value = len(self._pending_calls)
            self._finished_calls[key] = call
        elif call := self._finished_calls.get(key):
            outcome = "duplicate" if call.is_answered else "late"
        else:
            outcome = "unknown"
        if call and not call.is_answered:
            call.is_answered = True
            self._duration_histogram.record_duration(now - call.start_time)
        if not is_valid:
            self.record_invalid_reply(key)
            return
        self._reply_counters[outcome].value += 1
        if outcome != "ok":
            self._log_warning(f"{outcome} reply", key, call)

    def record_invalid_reply(self, key: RpcCallKey) -> None:
        """Count an invalid reply. The call stays pending, because its server may reply again."""
        self._reply_counters["invalid"].value += 1
        self._log_warning("invalid reply", key, self.find_call(key))

    def expire_calls(self, now: float) -> None:
        """Count every pending call that is older than `rpc.timeout` as timed out."""
        pending_calls, cutoff_time = self._pending_calls, now - self.settings.timeout
        while pending_calls and next(iter(pending_calls.values())).start_time <= cutoff_time:
            key, call = pending_calls.popitem(last=False)
            self._finished_calls[key] = call
            self._timeout_counter.value += 1
            self._pending_gauge.value = len(pending_calls)
            self._log_warning("request timed out", key, call)

    def _log_warning(self, event: str, key: RpcCallKey, call: RpcCall | None) -> None:
        if (suppressed := self._log_limiter.try_acquire()) is not None:
            log.warning(event, route=self._guard_name, **_build_log_fields(key, call), **suppressed)


def _build_log_fields(key: RpcCallKey, call: RpcCall | None) -> dict[str, object]:
    fields: dict[str, object] = {"correlation_id": key[1]}
    if call:
        fields["request_type"] = call.request_type
        if call.operation_id is not None:
            fields["operation_id"] = call.operation_id
    return fields
