"""One seeded run, and its report."""

import contextlib
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from scripts.chaos.clients import count_reordered, is_invalid
from scripts.chaos.environment import FAULTS, ChaosEnvironment
from scripts.chaos.traffic import Traffic
from testkit.polling import wait_until

DRAIN_TIMEOUT = 60


@dataclass
class ChaosReport:
    messages: int
    lost: int = 0
    invalid_forwarded: int = 0
    valid_dead_lettered: int = 0
    altered: int = 0
    reordered: int = 0
    duplicates: int = 0
    tracebacks: int = 0
    recoveries: dict[str, list[float]] = field(default_factory=dict)
    rss_mib: list[float] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        error_counts = self.lost, self.invalid_forwarded, self.valid_dead_lettered, self.altered
        return not any(error_counts) and not self.reordered and not self.tracebacks


def run_chaos(
    messages: int,
    faults: Sequence[str],
    seed: int,
    *,
    ack_early: bool = False,
    drain_timeout: float = DRAIN_TIMEOUT,
) -> ChaosReport:
    rng, report = random.Random(seed), ChaosReport(messages)
    with contextlib.ExitStack() as stack:
        environment = ChaosEnvironment(stack, rng, ack_early=ack_early)
        traffic = Traffic(stack, environment)
        messages_per_fault = messages // len(faults)
        for fault_number, fault in enumerate(faults, 1):
            environment.restore_cluster(fault)
            limit = messages_per_fault * fault_number
            # `dlq` needs dead letters to work on.
            traffic.dead_letter_consumer.is_paused = fault == "kill_dlq_commands"
            # Reserve a fifth of the messages, to measure the recovery with.
            traffic.set_limit(limit - messages_per_fault // 5)
            threshold = traffic.count_forwarded() + messages_per_fault * rng.uniform(0.05, 0.3)
            wait_until(lambda count=threshold: traffic.count_forwarded() > count, "traffic", 300)
            getattr(environment, fault)()
            traffic.dead_letter_consumer.is_paused = False
            seconds = _measure_recovery(environment, traffic, limit)
            report.recoveries.setdefault(fault, []).append(seconds)
            traffic.wait_for_deliveries(limit, timeout=3)
            report.rss_mib.append(environment.gates[0].get_rss_mib())
            print(f"{limit:>9} sent  {fault:<21} recovered in {seconds:4.1f} s", flush=True)
        environment.restore_cluster("")
        traffic.wait_for_deliveries(messages, drain_timeout)
        for gate in environment.gates:
            for line in gate.log_file.read_text().splitlines():
                if "Traceback" in line:
                    report.tracebacks += 1
                    print(line)

    report.lost = messages - traffic.count_accounted()
    report.invalid_forwarded = sum(
        is_invalid(number)
        for consumer in traffic.target_consumers
        for number in consumer.received_counts
    )
    report.valid_dead_lettered = sum(
        not is_invalid(number) for number in traffic.dead_letter_consumer.received_counts
    )
    report.altered = sum(consumer.altered for consumer in traffic.consumers)
    report.reordered = count_reordered(traffic.keyed_consumer.received_counts)
    report.duplicates = traffic.count_duplicates()
    return report


def _measure_recovery(environment: ChaosEnvironment, traffic: Traffic, limit: int) -> float:
    """Return the seconds until each replica has settled another message."""
    start = time.monotonic()
    before = environment.get_settled_counts()

    def has_recovered() -> bool:
        is_complete = traffic.is_confirmed() and traffic.limit == limit
        if traffic.is_confirmed():
            traffic.set_limit(min(traffic.limit + 4, limit))
        has_progressed = all(
            current > previous
            for current, previous in zip(environment.get_settled_counts(), before, strict=True)
        )
        return environment.are_routes_active() and (has_progressed or is_complete)

    wait_until(has_recovered, "both replicas to recover", 180)
    return time.monotonic() - start


def shuffle_faults(rounds: int, seed: int) -> list[str]:
    return random.Random(seed).sample(FAULTS * rounds, len(FAULTS) * rounds)
