"""The installed `amqp-gate run`, as a child process."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from testkit.polling import wait_until
from testkit.ports import find_free_port

COMMAND = Path(sys.executable).with_name("amqp-gate")
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class GateProcess:
    """A context manager that runs the gate. The settings file must not set `http.listen`."""

    def __init__(
        self, settings: Path, env: dict[str, str] | None = None, command: list[Any] | None = None
    ) -> None:
        self.settings_file = settings
        self.port = find_free_port()
        self.log_file = settings.with_name(f"gate-{self.port}.log")
        self._command = command or [COMMAND]
        self._env = {
            **os.environ,
            "XDG_CACHE_HOME": str(settings.with_name(".cache")),
            "AMQP_GATE_HTTP_LISTEN": f"127.0.0.1:{self.port}",
            **(env or {}),
        }

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> Self:
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, "run", "-c", self.settings_file],
                env=self._env,
                cwd=self.settings_file.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def wait_for_endpoint(self, path: str = "/readyz", timeout: float = 60) -> Self:
        def is_responding() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"the gate exited:\n{self.log_file.read_text()}")
            return self.request_endpoint(path)[0] == 200

        wait_until(is_responding, f"the gate's {path}", timeout)
        return self

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        """Send SIGTERM and return the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def request_endpoint(self, path: str, timeout: float = 10) -> tuple[int, str]:
        try:
            with _NO_PROXY_OPENER.open(
                f"http://127.0.0.1:{self.port}{path}", timeout=timeout
            ) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""
        except OSError:
            return 0, ""

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum over the series of `amqp_gate_<name>` that have these labels."""
        status, text = self.request_endpoint("/metrics")
        if status != 200:
            raise RuntimeError(f"/metrics did not respond:\n{self.log_file.read_text()[-3000:]}")
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"amqp_gate_{name}" and labels.items() <= sample.labels.items()
        )

    def read_logs(self, event: str | None = None) -> list[dict[str, Any]]:
        lines = map(json.loads, self.log_file.read_text().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def get_rss_mib(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def get_peak_rss_mib(self) -> float:
        """Return the peak resident set size. Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024
