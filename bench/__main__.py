"""`make bench ARGS="..."`: runs scenarios on a private broker and prints their figures."""

import argparse
import dataclasses
import sys
import time
import traceback
from pathlib import Path

from bench import report
from bench.environment import BenchmarkBroker, BenchmarkEnvironment
from bench.implementations import IMPLEMENTATIONS, Baseline, Relay
from bench.results import Results, describe_machine
from bench.scenarios import SCENARIOS, TARGETS
from testkit.tool_installer import ROOT

SLOW_PEER_DIVISOR = 5
"""Divides the message count of the aio-pika relay, so that its run takes about as long."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", help=f"by default all: {' '.join(SCENARIOS)}")
    add("--rounds", type=int, help="rounds for each implementation (3, or 5 for a target)")
    add("--scale", type=float, default=1, help="multiplies the number of messages (1)")
    add(
        "--implementations",
        type=lambda text: text.split(","),
        help=f"some of {','.join(IMPLEMENTATIONS)}",
    )
    add("--baseline", type=Path, metavar="COMMAND", help="another amqp-gate to compare with")
    add("--profile", type=Path, metavar="FILE", help="run py-spy on the gate; saves no results")
    add("--results", type=Path, metavar="FILE", default=ROOT / "bench/results.json")
    add("--report", action="store_true", help="run nothing; write the results into the page")
    add("--page", type=Path, metavar="FILE", default=ROOT / "docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario {', '.join(unknown)}; there are {' '.join(SCENARIOS)}")
    if unknown := set(options.implementations or []) - IMPLEMENTATIONS.keys():
        parser.error(
            f"no implementation {', '.join(unknown)}; there are {' '.join(IMPLEMENTATIONS)}"
        )
    if (options.rounds is not None and options.rounds < 1) or options.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    if options.profile:
        options.rounds = 1
        options.implementations = options.implementations or ["gate", "edge", "queue-edge"]
    return options


def _has_baseline(key: str, name: str, options: argparse.Namespace) -> bool:
    """Without named scenarios, only those whose targets refer to the baseline run it."""
    if any(target.denominator.startswith(f"{key} {name}-baseline") for target in TARGETS):
        return True
    return key in options.scenarios and f"{name}-baseline" in IMPLEMENTATIONS


def run_scenario(
    broker: BenchmarkBroker, key: str, options: argparse.Namespace
) -> dict[str, list[dict]]:
    scenario = SCENARIOS[key]
    # On a shared machine, the rounds differ by more than most targets allow.
    default_rounds = 5 if any(target.figure.split()[0] == key for target in TARGETS) else 3
    names = scenario.implementations.split()
    if options.implementations:
        names = [
            name
            for name in options.implementations
            if name in names or scenario.supports_implementation(name)
        ]
    if options.baseline:
        names += [f"{name}-baseline" for name in names if _has_baseline(key, name, options)]
    rounds: dict[str, list[dict]] = {name: [] for name in names}
    for number in range(1 if scenario.single_round else options.rounds or default_rounds):
        # Every other round runs in reverse order, which cancels a drift in machine speed.
        for name in names[:: -1 if number % 2 else 1]:
            count = scenario.workload.count * options.scale
            count /= SLOW_PEER_DIVISOR if name == "aio-pika" else 1
            workload = dataclasses.replace(scenario.workload, count=max(20, round(count)))
            broker.roll_over_wal()
            with BenchmarkEnvironment(broker, workload) as environment:
                rounds[name].append(scenario.measure(environment, name))
            figures = (
                f"{figure} {report.format_number(value)}"
                for figure, value in rounds[name][-1].items()
            )
            print(f"  {name:<19}", "  ".join(figures), flush=True)
    return rounds


def main() -> None:
    options = parse_options()
    results = Results(options.results)
    if options.report:
        return report.write_page(results, options.page)
    Relay.profile = options.profile
    Baseline.command = [options.baseline]
    run_timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
    selected = options.scenarios or list(SCENARIOS)
    failed = []
    with BenchmarkBroker() as broker:
        results.machine = describe_machine(broker)
        for name in selected:
            print(f"{name}: {SCENARIOS[name].title}", flush=True)
            started = time.monotonic()
            try:
                for implementation, rounds in run_scenario(broker, name, options).items():
                    results.record_rounds(
                        name, implementation, rounds, run=run_timestamp, scale=options.scale
                    )
            except Exception:
                # Continue with the other scenarios, and delete this one's stale figures.
                traceback.print_exc()
                results.scenarios.pop(name, None)
                failed.append(name)
            if not options.profile:
                results.save_results()
            print(f"  took {time.monotonic() - started:.0f} s\n")
    if not options.profile:
        print(*filter(None, report.build_sections(results, selected).values()), sep="\n\n")
    return sys.exit(f"Failed: {' '.join(failed)}" if failed else 0)


main()
