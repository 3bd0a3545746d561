"""Prints the scaling table as Markdown: `python -m bench.scaling [--cpu] [FEATURE...]`. Linux only.

Each time includes the start of the process, except for a reload. One run is measured at each size.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from bench.scaling import broker_cases, file_cases
from bench.scaling.measurement import Case, Measurement
from testkit.rabbitmq_node import RabbitMqNode

SCALE_FACTOR = 10


def _measure_case(case: Case, size: int) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="bench-scaling-") as directory:
        return case.measure(Path(directory), size)


def _measure_row(case: Case, reports_cpu: bool) -> str:
    results = [_measure_case(case, case.usual_size * factor) for factor in (1, SCALE_FACTOR)]
    usual, large = (each.cpu_seconds if reports_cpu else each.seconds for each in results)
    return (
        f"| {case.feature} | {case.usual_size:,} {case.unit} | {usual:.2f} | {large:.2f}"
        f" | {large / usual:.1f} | {results[1].peak_mib:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("features", nargs="*", help="run only the rows that contain one of these")
    parser.add_argument("--cpu", action="store_true", help="report CPU time, not elapsed time")
    options = parser.parse_args()
    heading = "CPU seconds" if options.cpu else "Seconds"
    print(f"| Feature | Usual size | {heading} | At 10× | Ratio | Peak MiB at 10× |")
    print("|---|---|--:|--:|--:|--:|")
    with ExitStack() as stack:
        get_node = cache(lambda: stack.enter_context(RabbitMqNode()))
        for case in (*file_cases.CASES, *broker_cases.list_cases(get_node)):
            if any(text in case.feature for text in options.features or [""]):
                print(_measure_row(case, options.cpu), flush=True)


if __name__ == "__main__":
    main()
