"""The scenarios, and the targets for their figures."""

from collections.abc import Callable
from typing import NamedTuple

from bench import measurements
from bench.environment import BenchmarkEnvironment
from bench.workloads import Workload


class Scenario(NamedTuple):
    title: str
    workload: Workload
    implementations: str = "gate node"
    measure: Callable[[BenchmarkEnvironment, str], measurements.Figures] = (
        measurements.measure_backlog
    )
    single_round: bool = False
    """The scenario is slow, and stable enough for one round."""

    def supports_implementation(self, implementation: str) -> bool:
        """Return whether an implementation that the default run omits can run this scenario."""
        if implementation in ("ceiling", "shovel") and (
            self.workload.invalid_percent or self.workload.tls
        ):
            return False
        if implementation == "aio-pika" and self.workload.language:
            return False
        relays = "gate", "ceiling", "node", "shovel", "aio-pika"
        return implementation in relays and self.measure in (
            measurements.measure_backlog,
            measurements.measure_stream,
        )


_MESSAGE_COUNT = 30_000
RELAY = {
    "1kb": Scenario("1 kB", Workload(2 * _MESSAGE_COUNT), "gate ceiling node shovel aio-pika"),
    "200b": Scenario("200 B", Workload(_MESSAGE_COUNT, size=200)),
    "60kb": Scenario("60 kB", Workload(2500, size=60_000)),
    "1mb": Scenario("1 MB", Workload(150, size=1_000_000)),
    "60kb-last": Scenario(
        "60 kB, `duplicate_keys: last`", Workload(2500, size=60_000, duplicate_keys="last")
    ),
    "1mb-last": Scenario(
        "1 MB, `duplicate_keys: last`", Workload(150, size=1_000_000, duplicate_keys="last")
    ),
    "classic": Scenario("1 kB, classic queues", Workload(_MESSAGE_COUNT, queue_type="classic")),
    "envelope": Scenario("1 kB in a CloudEvents envelope", Workload(_MESSAGE_COUNT, envelope=True)),
    "gzip": Scenario("1 kB, gzip", Workload(_MESSAGE_COUNT, gzip=True)),
    "500-types": Scenario("1 kB, 500 types", Workload(_MESSAGE_COUNT, types=500)),
    "10-invalid": Scenario("1 kB, 10% invalid", Workload(_MESSAGE_COUNT, invalid_percent=10)),
    "all-invalid": Scenario("1 kB, all invalid", Workload(20_000, invalid_percent=100)),
    "50-routes": Scenario("1 kB, 50 routes", Workload(_MESSAGE_COUNT, routes=50)),
    "tls": Scenario("1 kB, TLS", Workload(_MESSAGE_COUNT, tls=True)),
    "ordering-key": Scenario(
        "1 kB, `ordering_key` with 1,000 keys", Workload(_MESSAGE_COUNT, ordering_keys=1000), "gate"
    ),
    "engine": Scenario(
        "1 kB, fastjsonschema engine",
        Workload(20_000, engine="fastjsonschema"),
        "gate",
        single_round=True,
    ),
}
_BINARY_LANGUAGES = {
    # The title, the Node peer's library, the target for the CPU ratio, and the message counts.
    "protovalidate": ("Protobuf with rules", "protovalidate", 1 / 3, (15_000, 400)),
    "protobuf": ("Protobuf", "protobufjs", 0.5, (_MESSAGE_COUNT, 2500)),
    "avro": ("Avro", "avsc", 1, (_MESSAGE_COUNT, 2000)),
}
_BINARY_SIZES = (1, 60)
BINARY = {
    f"{language}-{size}kb": Scenario(
        f"{title}, {size} kB", Workload(count, size=1000 * size, language=language)
    )
    for language, (title, _, _, counts) in _BINARY_LANGUAGES.items()
    for size, count in zip(_BINARY_SIZES, counts, strict=True)
}
LATENCY = {
    "rate-100": Scenario("100 msg/s", Workload(750, rate=100), measure=measurements.measure_stream),
    "rate-500": Scenario(
        "500 msg/s", Workload(2500, rate=500), measure=measurements.measure_stream
    ),
    "rate-1000": Scenario(
        "1,000 msg/s",
        Workload(5000, rate=1000),
        "gate node shovel direct",
        measurements.measure_stream,
    ),
    "reload": Scenario(
        "1,000 msg/s, reloading 5,000 schemas",
        Workload(8000, types=5000, rate=1000),
        "gate",
        measurements.measure_reload,
        True,
    ),
}
EDGE = {
    "edge-publish": Scenario(
        "Publishing", Workload(_MESSAGE_COUNT), "edge direct", measurements.measure_publish
    ),
    "edge-blocking": Scenario(
        "One publish at a time",
        Workload(2000),
        "edge tcp-proxy",
        measurements.measure_blocking_publish,
    ),
    "edge-consume": Scenario(
        "Consuming", Workload(_MESSAGE_COUNT), "queue-edge direct", measurements.measure_consume
    ),
    "edge-stream": Scenario(
        "Producer to consumer",
        Workload(_MESSAGE_COUNT),
        "edge gate node",
        measurements.measure_stream,
    ),
    "edge-idle": Scenario(
        "1,000 idle connections", Workload(1000), "edge", measurements.measure_connections, True
    ),
    "edge-alarm": Scenario(
        "A publisher blocked by an alarm",
        Workload(4000, size=60_000),
        "edge",
        measurements.measure_alarm,
        True,
    ),
}
START = {
    "idle": Scenario("Idle, 1 route", Workload(10_000), "gate", measurements.measure_idle, True),
    "5000-types": Scenario(
        "Idle, 5,000 schemas", Workload(1000, types=5000), "gate", measurements.measure_idle
    ),
    "commands": Scenario(
        "Command", Workload(1), "version check validate compat dlq", measurements.measure_command
    ),
}
DEAD_LETTERS = {
    "dead-letters": Scenario(
        "100,000 dead letters", Workload(100_000), "gate", measurements.measure_dead_letters, True
    ),
}
SCENARIOS = RELAY | BINARY | LATENCY | EDGE | START | DEAD_LETTERS


class Target(NamedTuple):
    """A figure is written `scenario implementation figure`."""

    title: str
    figure: str
    relation: str
    bound: float
    denominator: str = ""
    """The figure that it is divided by."""


def _create_cpu_target(key: str, bound: float, peer: str = "Node's") -> Target:
    title = f"CPU to {peer}: {SCENARIOS[key].title}"
    return Target(title, f"{key} gate cpu", "≤", bound, f"{key} node cpu")


_CPU_BOUNDS = {
    **dict.fromkeys(["rate-100", "rate-500", "rate-1000"], 0.5),
    "1kb": 0.35,
    **dict.fromkeys(["envelope", "gzip", "tls", "500-types", "10-invalid"], 0.5),
    "all-invalid": 0.8,
    **dict.fromkeys(["60kb", "1mb"], 0.7),
    **dict.fromkeys(["60kb-last", "1mb-last"], 0.5),
}
TARGETS = [
    *(_create_cpu_target(key, bound) for key, bound in _CPU_BOUNDS.items()),
    *(
        _create_cpu_target(f"{language}-{size}kb", bound, f"Node's with {library}")
        for language, (_, library, bound, _) in _BINARY_LANGUAGES.items()
        for size in _BINARY_SIZES
    ),
    Target("Rate at 1 kB, to no validation", "1kb gate rate", "≥", 0.95, "1kb ceiling rate"),
    Target(
        "Rate with 1,000 ordering keys, to unordered",
        "ordering-key gate rate",
        "≥",
        0.5,
        "1kb gate rate",
    ),
    Target("Peak RSS at 1 kB, MiB", "1kb gate rss", "≤", 60),
    Target(
        "Edge publish rate, to direct",
        "edge-publish edge rate",
        "≥",
        0.9,
        "edge-publish direct rate",
    ),
    Target(
        "Edge, time added to a blocking publish, to a TCP proxy's",
        "edge-blocking edge added",
        "≤",
        1.5,
        "edge-blocking tcp-proxy added",
    ),
    Target("Edge with 1,000 connections, MiB", "edge-idle edge rss", "<", 150),
    Target("Edge under an alarm, MiB", "edge-alarm edge rss", "<", 150),
    Target("Start with 5,000 schemas, s", "5000-types gate ready", "<", 3),
    *(
        Target(
            f"Time of `{command}`, to the previous release's",
            f"commands {name} seconds",
            "≤",
            0.5,
            f"commands {name}-baseline seconds",
        )
        for name, command in {
            "version": "--version",
            "check": "check",
            "validate": "validate",
        }.items()
    ),
    *(
        Target(
            f"{title} `dlq list` of 100,000, to a bare client",
            f"dead-letters gate {step}",
            "≤",
            1.25,
            f"dead-letters gate bare_{step}",
        )
        for step, title in {"list": "First", "list_again": "Second"}.items()
    ),
    Target("Replaying them, s", "dead-letters gate replay", "<", 30),
    Target("Listing or replaying them, MiB", "dead-letters gate rss", "<", 200),
]
