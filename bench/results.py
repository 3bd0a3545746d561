"""The results file: the latest figures for each scenario, implementation and round."""

import json
import os
import platform
import statistics
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from bench.implementations import PEERS, install_node_peer
from testkit.rabbitmq_node import RabbitMqNode


class Results:
    def __init__(self, file: Path) -> None:
        self.file = file
        stored = json.loads(file.read_text()) if file.exists() else {}
        self.machine: dict[str, str] = stored.get("machine", {})
        self.scenarios: dict[str, dict[str, Any]] = stored.get("scenarios", {})

    def save_results(self) -> None:
        document = {"machine": self.machine, "scenarios": self.scenarios}
        self.file.write_text(json.dumps(document, indent=1) + "\n")

    def record_rounds(
        self, scenario: str, implementation: str, rounds: list[dict], **run: Any
    ) -> None:
        figures = {key: [round(measured[key], 4) for measured in rounds] for key in rounds[0]}
        self.scenarios.setdefault(scenario, {})[implementation] = {**run, "figures": figures}

    def get_entry(self, scenario: str, implementation: str) -> dict[str, Any]:
        return self.scenarios.get(scenario, {}).get(implementation, {})

    def get_values(self, scenario: str, implementation: str, figure: str) -> list[float]:
        """Return one value for each round. `+p99` is `p99` minus the median `p99` of `direct`."""
        if not figure.startswith("+"):
            return self.get_entry(scenario, implementation).get("figures", {}).get(figure, [])
        base = self.get_median(scenario, "direct", figure[1:])
        if base is None or implementation == "direct":
            return []
        return [value - base for value in self.get_values(scenario, implementation, figure[1:])]

    def get_median(self, scenario: str, implementation: str, figure: str) -> float | None:
        values = self.get_values(scenario, implementation, figure)
        return statistics.median(values) if values else None


def describe_machine(rabbitmq: RabbitMqNode) -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    broker = rabbitmq.call_management_api("GET", "overview")
    libraries = "amqp-gate aio-pika jsonschema-rs fastjsonschema uvloop"
    return {
        "CPU": f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Linux": platform.release().partition("-")[0],
        "RabbitMQ": broker["rabbitmq_version"],
        "Erlang": broker["erlang_version"],
        "Python": platform.python_version(),
        **{library: version(library) for library in libraries.split()},
        "Node": subprocess.check_output([install_node_peer(), "--version"], text=True).strip("v\n"),
        **json.loads((PEERS / "package.json").read_text())["dependencies"],
    }
