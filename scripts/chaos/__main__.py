import argparse
import statistics
import sys

from scripts.chaos.runner import DRAIN_TIMEOUT, run_chaos, shuffle_faults

parser = argparse.ArgumentParser("make chaos ARGS=", description="Counts messages through faults.")
parser.add_argument("--messages", type=int, default=1_000_000)
parser.add_argument("--rounds", type=int, default=3, help="how often each fault occurs")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--drain-timeout",
    type=float,
    default=DRAIN_TIMEOUT,
    help="seconds to wait for the last messages",
)
parser.add_argument("--ack-early", action="store_true", help="run a gate that must lose messages")
options = parser.parse_args()

faults = shuffle_faults(options.rounds, options.seed)
report = run_chaos(
    options.messages,
    faults,
    options.seed,
    ack_early=options.ack_early,
    drain_timeout=options.drain_timeout,
)
print()
for name, value in vars(report).items():
    if isinstance(value, int):
        print(f"{name.replace('_', ' '):<20} {value:>9}")
for fault, seconds in sorted(report.recoveries.items()):
    print(f"{fault:<21} median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s")
print("RSS after each fault:", " ".join(f"{rss:.0f}" for rss in report.rss_mib), "MiB")
print("passed" if report.passed else "FAILED")
sys.exit(not report.passed)
