"""Reads the effective policies of the gate's queues periodically, for the relay and the metrics."""

import asyncio
import contextlib

from proxy.broker import metrics
from proxy.broker.management import ManagementClient, ManagementError
from proxy.broker.policies import EffectiveQueue, fetch_effective_queue
from proxy.broker.policy_hazards import (
    HAZARD_KEYS,
    GateQueue,
    QueueRole,
    find_hazards,
    list_gate_queues,
)
from proxy.config.settings import Settings
from proxy.telemetry.logs import log

CHECK_INTERVAL = 30.0
UNVERIFIED_CHECK_INTERVAL = 5.0
"""The interval while the API does not report the policy of an existing queue yet."""
MAX_CHECK_WAIT = 3.0


class PolicyMonitor:
    """Keeps the last verified state of each queue, also while the management API is unreachable."""

    def __init__(self, settings: Settings) -> None:
        self.effective_queues: dict[str, EffectiveQueue] = {}
        """The last verified state of each queue, by name."""
        self._hazards: dict[str, dict[str, str]] = {}
        self._client = ManagementClient(settings.broker)
        self._queues = list_gate_queues(settings)
        self._check_requested = asyncio.Event()
        self._next_check_finished = asyncio.Event()
        self._is_failing = False

    def apply_settings(self, settings: Settings) -> None:
        """Check the queues of `settings` from now on, and discard the state of other queues."""
        self._queues = list_gate_queues(settings)
        for name in self._hazards.keys() - {queue.spec.name for queue in self._queues}:
            del self._hazards[name], self.effective_queues[name]
            for key in HAZARD_KEYS:
                metrics.UNSAFE_POLICY.remove_series(name, key)
        self._check_requested.set()

    def has_unsafe_delay_queue(self, source_name: str) -> bool:
        """Return whether a policy can lose messages from a delay queue of this route or retry."""
        return any(
            queue.role is QueueRole.DELAY
            and queue.source.name == source_name
            and self._hazards.get(queue.spec.name)
            for queue in self._queues
        )

    async def run_checks(self) -> None:
        """Check every queue each CHECK_INTERVAL seconds and on request, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            self._check_requested.clear()
            finished, self._next_check_finished = self._next_check_finished, asyncio.Event()
            start_time = loop.time()
            interval = await self._check_queues()
            finished.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(start_time + interval):
                    await self._check_requested.wait()

    async def wait_for_check(self) -> None:
        """Request a check, and wait at most MAX_CHECK_WAIT seconds for it.

        Returns immediately while the API is failing, so that it never delays traffic.
        """
        if not self._is_failing:
            self._check_requested.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(MAX_CHECK_WAIT):
                    await self._next_check_finished.wait()

    async def _check_queues(self) -> float:
        """Check each queue, and return the seconds until the next check."""
        interval, failure = CHECK_INTERVAL, None
        for gate_queue in self._queues:
            try:
                queue = await fetch_effective_queue(self._client, gate_queue.spec.name)
                if queue is None and not self.effective_queues:
                    await self._client.verify_vhost()
            except ManagementError as error:
                failure = error
                if error.is_specific_to_resource:
                    continue
                break
            # A missing queue keeps its hazards: `expires` may be why it is missing.
            if gate_queue not in self._queues:
                continue  # A reload removed it during this check.
            if queue and queue.is_verified:
                self._record_queue(gate_queue, queue)
            elif queue:
                interval = UNVERIFIED_CHECK_INTERVAL
        if failure and not self._is_failing:
            log.warning("policies not checked", error=str(failure))
        elif self._is_failing and not failure:
            log.info("policies checked again")
        self._is_failing = failure is not None
        metrics.POLICY_CHECK_HEALTHY.get_series().value = not failure and interval == CHECK_INTERVAL
        return interval

    def _record_queue(self, gate_queue: GateQueue, queue: EffectiveQueue) -> None:
        hazards = find_hazards(gate_queue.role, queue)
        was_delay_unsafe = self.has_unsafe_delay_queue(gate_queue.source.name)
        if hazards != self._hazards.get(queue.name, {}):
            if hazards:
                log.error("unsafe policy", queue=queue.name, why="; ".join(hazards.values()))
            else:
                log.info("unsafe policy removed", queue=queue.name)
        self.effective_queues[queue.name], self._hazards[queue.name] = queue, hazards
        if not was_delay_unsafe and self.has_unsafe_delay_queue(gate_queue.source.name):
            why = f"a policy on {gate_queue.spec} is unsafe"
            log.info("retries wait in place", route=gate_queue.source.name, why=why)
        for key in HAZARD_KEYS:
            metrics.UNSAFE_POLICY.get_series(queue.name, key).value = key in hazards
