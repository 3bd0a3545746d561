"""Starts, pauses and measures each implementation between the producer and the consumer."""

import fcntl
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar, Self

from bench import resource_usage
from bench.environment import DEAD_LETTER, BenchmarkEnvironment
from bench.load_generator import TIMEOUT, MessageCountError
from testkit.gate_process import GateProcess
from testkit.ports import find_free_port, is_listening
from testkit.tool_installer import install_packages

PEERS = Path(__file__).with_name("peers")
SCRAPE_INTERVAL = 5


class Direct:
    """A direct connection to the broker, and the base class of the other implementations."""

    exchange = "target"
    """The exchange that the producer publishes to."""

    def __init__(self, environment: BenchmarkEnvironment) -> None:
        self.environment, self.url = environment, environment.url
        self.figures: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @contextmanager
    def measure_usage(self, messages: int) -> Iterator[None]:
        with self.environment.measure_broker_cpu(self.figures, messages):
            yield

    def _wait_for_start(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not ready():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{type(self).__name__} did not start")
            time.sleep(0.01)


class Shovel(Direct):
    """Runs inside the broker: it has no process to measure, and it validates nothing."""

    exchange = "front{}"

    def __enter__(self) -> Self:
        self.resume_consuming()
        self._wait_for_start(
            lambda: all(map(self.environment.get_consumer_count, self.environment.inbound_queues))
        )
        return self

    def resume_consuming(self) -> None:
        environment = self.environment
        for queue in environment.inbound_queues:
            value = {
                "src-uri": f"amqp:///{environment.vhost}",
                "src-queue": queue,
                "src-prefetch-count": environment.workload.prefetch,
                "dest-uri": f"amqp:///{environment.vhost}",
                "dest-exchange": "target",
                "ack-mode": "on-confirm",
            }
            environment.rabbitmq.call_management_api(
                "PUT", "parameters", "shovel", environment.vhost, queue, value=value
            )

    def pause_consuming(self) -> None:
        for queue in self.environment.inbound_queues:
            self.environment.rabbitmq.call_management_api(
                "DELETE", "parameters", "shovel", self.environment.vhost, queue
            )


class Process(Direct):
    exchange = "front{}"
    process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        def has_started() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"{type(self).__name__} exited: {self.read_log()}")
            return self.is_ready()

        started = time.perf_counter()
        self.process = self.start()
        try:
            self._wait_for_start(has_started)
        except BaseException:
            self.__exit__()
            raise
        self.figures["ready"] = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def start(self) -> subprocess.Popen[bytes]:
        raise NotImplementedError

    def read_log(self) -> str:
        return "see its output above"

    def is_ready(self) -> bool:
        return all(
            map(self.environment.get_consumer_count, reversed(self.environment.inbound_queues))
        )

    def pause_consuming(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume_consuming(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def measure_usage(self, messages: int) -> Iterator[None]:
        before = resource_usage.get_tree_cpu_seconds(self.process.pid)
        with super().measure_usage(messages):
            yield
        self.figures["cpu"] = (
            (resource_usage.get_tree_cpu_seconds(self.process.pid) - before) / messages * 1e6
        )
        self.figures["rss"] = resource_usage.get_peak_rss_mib(self.process.pid)


class AioPika(Process):
    def get_command(self) -> list[str | Path]:
        return [sys.executable, PEERS / "aio_pika_relay.py"]

    def start(self) -> subprocess.Popen[bytes]:
        environment = self.environment
        parameters = {
            "url": environment.relay_url,
            "ca": environment.ca_file,
            "schemas": str(environment.schema_directory),
            "language": environment.workload.language,
            "descriptors": str(environment.descriptor_file),
            "queues": environment.inbound_queues,
            "exchange": "target",
            "envelope": environment.workload.envelope,
            "prefetch": environment.workload.prefetch,
        }
        return subprocess.Popen([*self.get_command(), json.dumps(parameters)])


class Node(AioPika):
    def __init__(self, environment: BenchmarkEnvironment) -> None:
        super().__init__(environment)
        self._node = install_node_peer()

    def get_command(self) -> list[str | Path]:
        return [self._node, PEERS / "relay.js"]


class TcpProxy(Process):
    """Forwards a client's connection without parsing it."""

    exchange = "target"

    def start(self) -> subprocess.Popen[bytes]:
        self.port = find_free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/{self.environment.vhost}"
        ports = self.port, self.environment.rabbitmq.port
        return subprocess.Popen([install_node_peer(), PEERS / "tcp-proxy.js", *map(str, ports)])

    def is_ready(self) -> bool:
        return is_listening(self.port)


@functools.cache
def install_node_peer(directory: Path = PEERS) -> Path:
    """Install the peer's packages, and Node if PATH has none. Return the Node executable."""
    program = Path(shutil.which("node") or install_packages("node", "nodejs 26.*") / "bin/node")
    lock_file = directory / "package-lock.json"
    installed = directory / "node_modules/.package-lock.json"
    with lock_file.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.stat().st_mtime < lock_file.stat().st_mtime:
            env = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
            subprocess.run(
                ["npm", "ci", "--silent", "--no-audit"], cwd=directory, env=env, check=True
            )
    return program


class Relay(Process):
    """The installed command, with default settings, while its metrics are scraped."""

    command: ClassVar[list[str | Path] | None] = None
    profile: ClassVar[Path | None] = None

    def write_settings(self) -> Path:
        return self.environment.write_settings()

    def start(self) -> subprocess.Popen[bytes]:
        self.gate = GateProcess(self.write_settings(), command=self.command).start()
        return self.gate.process

    def read_log(self) -> str:
        return self.gate.log_file.read_text()

    def is_ready(self) -> bool:
        return self.gate.request_endpoint("/readyz")[0] == 200

    @contextmanager
    def measure_usage(self, messages: int) -> Iterator[None]:
        stop_event, statuses = threading.Event(), []

        def scrape_metrics() -> None:
            while not (statuses and stop_event.wait(SCRAPE_INTERVAL)):
                statuses.append(self.gate.request_endpoint("/metrics", TIMEOUT)[0])

        with ExitStack() as stack:
            if self.profile:
                stack.enter_context(resource_usage.record_profile(self.process.pid, self.profile))
            stack.enter_context(super().measure_usage(messages))
            (scraper := threading.Thread(target=scrape_metrics)).start()
            stack.callback(scraper.join)
            stack.callback(stop_event.set)
            yield
        if set(statuses) != {200}:
            raise RuntimeError(f"/metrics returned {statuses}:\n{self.read_log()}")


class Ceiling(Relay):
    command: ClassVar = [sys.executable, PEERS / "ceiling.py"]


class Edge(Relay):
    """Guards what is published to `target`."""

    exchange = "target"
    guard: ClassVar = {"exchange": "target"}

    def write_settings(self) -> Path:
        self.port = find_free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/{self.environment.vhost}"
        guard = {"name": "guard", "dead_letter": DEAD_LETTER, **self.guard}
        return self.environment.write_settings(
            edge={"listen": f"127.0.0.1:{self.port}", "guards": [guard]}
        )

    def is_ready(self) -> bool:
        return super().is_ready() and is_listening(self.port)

    @contextmanager
    def measure_usage(self, messages: int) -> Iterator[None]:
        """Also check the guard's counter: an inactive guard would forward valid messages too."""
        before = self.gate.get_metric("messages_total", outcome="forwarded")
        with super().measure_usage(messages):
            yield
        if (
            validated_count := self.gate.get_metric("messages_total", outcome="forwarded") - before
        ) != messages:
            raise MessageCountError(
                f"the guard validated {validated_count:.0f} of {messages} messages"
            )


class QueueEdge(Edge):
    """Guards what is consumed from `out`."""

    guard: ClassVar = {"queue": "out"}


class Baseline:
    """A mixin that runs the installation that `--baseline` names."""

    command: ClassVar[list[str | Path] | None] = None


IMPLEMENTATIONS: dict[str, type[Direct]] = {
    "gate": Relay,
    "ceiling": Ceiling,
    "node": Node,
    "shovel": Shovel,
    "aio-pika": AioPika,
    "direct": Direct,
    "tcp-proxy": TcpProxy,
    "edge": Edge,
    "queue-edge": QueueEdge,
}
IMPLEMENTATIONS |= {
    f"{name}-baseline": type(f"{name}-baseline", (Baseline, IMPLEMENTATIONS[name]), {})
    for name in ("gate", "edge", "queue-edge")
}
