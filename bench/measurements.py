"""Measurements. Each runs one implementation once, in its own environment, and returns figures.

Each counts its messages in and out, and raises MessageCountError if they differ.
"""

import itertools
import resource
import statistics
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from random import Random

from bench import dead_letters, resource_usage
from bench.environment import BenchmarkEnvironment
from bench.implementations import IMPLEMENTATIONS, Baseline
from bench.load_generator import TIMEOUT, MessageCountError, Producer, run_load
from bench.payloads import encode_json
from bench.workloads import EncodedPublish, encode_publishes
from testkit.gate_process import COMMAND
from testkit.polling import wait_until
from testkit.raw_amqp_client import RawAmqpClient

Figures = dict[str, float]
Progress = list[tuple[float, int]]
"""Timestamps, each with the number of messages relayed so far."""


def _calculate_steady_rate(progress: Progress) -> float:
    """Return the messages per second over the middle 80% of the messages."""
    first, last = progress[0][1], progress[-1][1]
    margin = (last - first) / 10
    start = next(sample for sample in reversed(progress) if sample[1] <= first + margin)
    end = next(sample for sample in progress if sample[1] >= last - margin)
    if end[0] == start[0]:
        raise RuntimeError("too few messages to time; raise --scale")
    return (end[1] - start[1]) / (end[0] - start[0])


def _calculate_rate(times: list[float]) -> float:
    return _calculate_steady_rate(list(zip(times, itertools.count())))


def _calculate_percentiles(seconds: list[float]) -> Figures:
    quantiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"p50": quantiles[49] * 1e3, "p99": quantiles[98] * 1e3, "max": max(seconds) * 1e3}


def _split_publishes(
    environment: BenchmarkEnvironment, exchange: str
) -> tuple[list[EncodedPublish], list[EncodedPublish]]:
    """Return the warm-up fifth, which fills caches and Node's JIT, and the timed remainder."""
    publishes = encode_publishes(environment.workload, exchange)
    return publishes[: len(publishes) // 5], publishes[len(publishes) // 5 :]


def _record_progress(environment: BenchmarkEnvironment, initial_count: int, total: int) -> Progress:
    progress = [(time.perf_counter(), initial_count)]
    while progress[-1][1] < total:
        time.sleep(0.02)
        count = environment.get_queue_depth("dead") + environment.get_queue_depth("out")
        if count > progress[-1][1]:
            progress.append((time.perf_counter(), count))
        elif time.perf_counter() - progress[-1][0] > TIMEOUT:
            raise MessageCountError(f"{total} messages were published and {count} arrived")
    return progress


def measure_backlog(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Pause a warmed-up relay and resume it on a backlog, with no client running."""
    max_unconfirmed = environment.workload.prefetch
    with IMPLEMENTATIONS[name](environment) as relay:
        warmup, timed = _split_publishes(environment, relay.exchange)
        run_load(warmup, publish_url=environment.url, max_unconfirmed=max_unconfirmed)
        _record_progress(environment, 0, len(warmup))
        environment.wait_for_idle_broker()
        relay.pause_consuming()
        run_load(timed, publish_url=environment.url, max_unconfirmed=max_unconfirmed)
        environment.wait_for_idle_broker()
        with relay.measure_usage(len(timed)):
            relay.resume_consuming()
            progress = _record_progress(environment, len(warmup), len(warmup + timed))
        environment.wait_for_idle_broker()
        valid = sum(message.valid for message in warmup + timed)
        environment.assert_queue_depths(out=valid, dead=len(warmup + timed) - valid)
    return {"rate": _calculate_steady_rate(progress), **relay.figures}


def measure_stream(environment: BenchmarkEnvironment, name: str, reload: bool = False) -> Figures:
    """Measure from a producer to a consumer: the latency at the workload's rate, or the rate."""
    interval = 1 / rate if (rate := environment.workload.rate) else 0
    with IMPLEMENTATIONS[name](environment) as relay:
        warmup, timed = _split_publishes(environment, relay.exchange)
        endpoints = {"publish_url": relay.url, "source": (environment.url, "out")}
        # Warm up at full speed: at a fixed rate it would take too long.
        run_load(warmup * (10_000 // rate if rate else 1), **endpoints)
        environment.wait_for_idle_broker()
        environment.assert_queue_depths()
        if reload:
            file = next(environment.schema_directory.iterdir())
            changed = file.read_text().replace("{", '{"title": "changed", ', 1)
            threading.Timer(0.2, file.write_text, [changed]).start()
        with relay.measure_usage(len(timed)):
            sent, arrived = run_load(timed, **endpoints, interval=interval)
        if reload and not relay.gate.read_logs("schemas reloaded"):
            raise RuntimeError("the run ended before the reload did; raise --scale")
        environment.wait_for_idle_broker()
        environment.assert_queue_depths()
    if not interval:
        return {"rate": _calculate_rate(arrived), **relay.figures}
    return (
        _calculate_percentiles([end - start for start, end in zip(sent, arrived, strict=True)])
        | relay.figures
    )


def measure_reload(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure the latency while a schema changes."""
    return measure_stream(environment, name, reload=True)


def measure_publish(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure a producer alone."""
    with IMPLEMENTATIONS[name](environment) as implementation:
        warmup, timed = _split_publishes(environment, implementation.exchange)
        run_load(warmup, publish_url=implementation.url)
        environment.wait_for_idle_broker()
        with implementation.measure_usage(len(timed)):
            sent, _ = run_load(timed, publish_url=implementation.url)
        environment.assert_queue_depths(out=len(warmup + timed))
    return {"rate": _calculate_rate(sent), **implementation.figures}


def _time_confirmed_publish(producer: Producer, message: EncodedPublish) -> float:
    producer.send_publishes([message])
    while producer.confirmed < len(producer.sent):
        producer.handle_readable()
    return time.perf_counter() - producer.sent[-1]


def measure_blocking_publish(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure the time that a proxy adds to a publish whose producer waits for the confirm.

    The broker's latency drifts by more than that, so direct and proxied publishes alternate.
    """
    with IMPLEMENTATIONS[name](environment) as proxy:
        warmup, timed = _split_publishes(environment, proxy.exchange)
        run_load(warmup * 10, publish_url=proxy.url)
        environment.wait_for_idle_broker()
        proxied_times, direct_times = [], []
        with (
            Producer(proxy.url) as proxied,
            Producer(environment.url) as direct,
            proxy.measure_usage(len(timed)),
        ):
            for batch in itertools.batched(timed, 20, strict=False):
                proxied_times += [_time_confirmed_publish(proxied, message) for message in batch]
                direct_times += [_time_confirmed_publish(direct, message) for message in batch]
        environment.assert_queue_depths(out=10 * len(warmup) + 2 * len(timed))
    added_seconds = statistics.median(proxied_times) - statistics.median(direct_times)
    return {"added": added_seconds * 1e6, **proxy.figures}


def measure_consume(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure a consumer alone, on a backlog."""
    with IMPLEMENTATIONS[name](environment) as implementation:
        for batch in _split_publishes(environment, implementation.exchange):
            run_load(batch, publish_url=environment.url)
            environment.wait_for_idle_broker()
            with implementation.measure_usage(len(batch)):
                _, arrived = run_load(batch, source=(implementation.url, "out"))
            environment.wait_for_idle_broker()
            environment.assert_queue_depths()
    return {"rate": _calculate_rate(arrived), **implementation.figures}


def measure_idle(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure an idle process for `workload.count` milliseconds."""
    with IMPLEMENTATIONS[name](environment) as relay:
        time.sleep(1)
        with relay.measure_usage(environment.workload.count):
            time.sleep(environment.workload.count / 1000)
    # Microseconds of CPU in each millisecond, as a percentage.
    return {
        "idle": relay.figures["cpu"] / 10,
        **{key: relay.figures[key] for key in ("rss", "ready")},
    }


def measure_connections(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure the memory for `workload.count` idle clients, each with a channel."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with IMPLEMENTATIONS[name](environment) as edge, ExitStack() as stack:
        clients = [
            stack.enter_context(RawAmqpClient(edge.url)) for _ in range(environment.workload.count)
        ]
        for client, message in zip(
            clients, encode_publishes(environment.workload, edge.exchange), strict=True
        ):
            client.publish_confirmed([message.frames])
        environment.assert_queue_depths(out=len(clients))
        return {"rss": resource_usage.get_peak_rss_mib(edge.process.pid)}


def measure_alarm(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure the memory while a publisher writes under a memory alarm until it blocks."""
    with IMPLEMENTATIONS[name](environment) as edge, Producer(edge.url) as producer:
        publishes, written = encode_publishes(environment.workload, edge.exchange), 0
        producer.socket.settimeout(2)
        with environment.rabbitmq.raise_memory_alarm():
            with suppress(TimeoutError):
                for message in publishes:
                    producer.send_publishes([message])
                    written += 1
            if environment.get_queue_depth("out") == written:
                raise RuntimeError("the alarm blocked no publish")
        environment.wait_for_idle_broker()
        wait_until(
            lambda: environment.get_queue_depth("out") >= written, "the blocked messages", TIMEOUT
        )
        environment.assert_queue_depths(out=written)
        return {"rss": resource_usage.get_peak_rss_mib(edge.process.pid)}


def measure_dead_letters(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Return the worse figures of the two dead-letter methods."""
    results = dead_letters.measure_methods(environment.rabbitmq, environment.workload.count)
    methods = results["reject"], results["copy"]
    seconds = {step: max(method[step]["seconds"] for method in methods) for step in methods[0]}
    return seconds | {
        "rss": max(step["peak_mib"] for method in methods for step in method.values())
    }


def measure_command(environment: BenchmarkEnvironment, name: str) -> Figures:
    """Measure a command from start to exit, on a small input."""
    type_name, shape = next(environment.workload.iter_shapes())
    (environment.directory / "message.json").write_bytes(
        encode_json(shape.generate_payload(Random(1), environment.workload.size))
    )
    settings, schema = (
        ["-c", environment.write_settings()],
        environment.schema_directory / f"{type_name}.json",
    )
    newer = environment.directory / "newer.json"
    newer.write_bytes(encode_json(shape.build_schema() | {"title": "newer"}))
    arguments = {
        "version": ["--version"],
        "check": ["check", *settings],
        "validate": ["validate", *settings, "--type", type_name, "message.json"],
        "compat": ["compat", schema, newer],
        "dlq": ["dlq", "list", *settings],
    }[name.removesuffix("-baseline")]
    command = Baseline.command if name.endswith("-baseline") else [COMMAND]
    started = time.perf_counter()
    subprocess.run(
        [*command, *arguments], cwd=environment.directory, stdout=subprocess.DEVNULL, check=True
    )
    return {"seconds": time.perf_counter() - started}
