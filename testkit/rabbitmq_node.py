"""A private RabbitMQ node on loopback."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from testkit.polling import wait_until
from testkit.ports import find_free_port, is_listening
from testkit.tool_installer import install_packages

VERSION = os.environ.get("RABBITMQ", "4.2")
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get_rabbitmq_prefix() -> Path:
    """Return RABBITMQ_PREFIX if it is set, and otherwise install the series RABBITMQ."""
    if prefix := os.environ.get("RABBITMQ_PREFIX"):
        return Path(prefix)
    return install_packages(f"rabbitmq-{VERSION}", f"rabbitmq-server {VERSION}.*")


class RabbitMqNode:
    """A context manager that runs one node. `settings` holds lines for rabbitmq.conf."""

    def __init__(
        self,
        settings: str = "",
        *,
        plugins: Sequence[str] = ("rabbitmq_management",),
        advanced_config: str = "[].",
        cluster_peer: RabbitMqNode | None = None,
    ) -> None:
        """The node shares the epmd and cookie of `cluster_peer`, so that the two can cluster."""
        self.prefix = get_rabbitmq_prefix()
        self.home_directory = Path(tempfile.mkdtemp(prefix="rabbit-"))
        self.port, self.http_port = find_free_port(), find_free_port()
        self.name = f"rabbit{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self.process: subprocess.Popen[bytes] | None = None
        self._epmd: subprocess.Popen[bytes] | None = None
        self._epmd_port: int = cluster_peer._epmd_port if cluster_peer else find_free_port()

        lines = [
            f"listeners.tcp.1 = 127.0.0.1:{self.port}",
            "distribution.listener.interface = 127.0.0.1",
            settings,
        ]
        if "rabbitmq_management" in plugins:
            lines += [
                "management.tcp.ip = 127.0.0.1",
                f"management.tcp.port = {self.http_port}",
                "management_agent.disable_metrics_collector = true",
            ]
        self._ports = [self.port] + [self.http_port] * ("rabbitmq_management" in plugins)
        (self.home_directory / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (self.home_directory / "advanced.config").write_text(advanced_config)
        (self.home_directory / "plugins").write_text(f"[{','.join(plugins)}].")
        cookie = self.home_directory / ".erlang.cookie"
        cookie.write_text(
            (cluster_peer.home_directory / cookie.name).read_text()
            if cluster_peer
            else os.urandom(16).hex()
        )
        cookie.chmod(0o400)
        self.env = {
            "PATH": f"{self.prefix / 'bin'}:{os.environ['PATH']}",
            "HOME": str(self.home_directory),
            "LANG": "C.UTF-8",
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.home_directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.home_directory / "advanced.config"),
            "RABBITMQ_MNESIA_BASE": str(self.home_directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.home_directory / "log"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.home_directory / "plugins"),
            # Idle schedulers would otherwise busy-wait and take CPU from the other processes.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
        }

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()
        shutil.rmtree(self.home_directory, ignore_errors=True)

    def start(self, *, wait: bool = True) -> None:
        if not is_listening(self._epmd_port):
            self._epmd = subprocess.Popen(
                [self.prefix / "bin/epmd"], env=self.env, stderr=subprocess.DEVNULL
            )
            wait_until(lambda: is_listening(self._epmd_port), "epmd")
        with (self.home_directory / "output").open("ab") as output:
            self.process = subprocess.Popen(
                [self.prefix / "lib/rabbitmq/sbin/rabbitmq-server"],
                env=self.env,
                cwd=self.home_directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if wait:
            wait_until(self.is_running, "RabbitMQ to start", timeout=150)

    def is_running(self) -> bool:
        if self.process and self.process.poll() is not None:
            raise RuntimeError(
                f"RabbitMQ exited:\n{(self.home_directory / 'output').read_text()[-3000:]}"
            )
        return all(map(is_listening, self._ports))

    def kill(self) -> None:
        """Send SIGKILL to the node, which simulates a power failure."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            wait_until(lambda: not is_listening(self.port), "RabbitMQ to exit")

    def run_rabbitmqctl(self, *arguments: str) -> str:
        command = [self.prefix / "lib/rabbitmq/sbin/rabbitmqctl", "-q", *arguments]
        completed = subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=120
        )
        if completed.returncode:
            raise RuntimeError(
                f"rabbitmqctl {' '.join(arguments)}: {completed.stderr}{completed.stdout}"
            )
        return completed.stdout

    def call_management_api(self, method: str, *path: str, **body: Any) -> Any:
        """Send a request to `/api/<path>` with `body` as JSON, and return the decoded response."""
        quoted_path = "/".join(urllib.parse.quote(segment, safe="") for segment in path)
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.http_port}/api/{quoted_path}",
            json.dumps(body).encode() if method in ("PUT", "POST") else None,
            {
                "Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(),
                "Content-Type": "application/json",
            },
            method=method,
        )
        with _NO_PROXY_OPENER.open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    @contextlib.contextmanager
    def raise_memory_alarm(self) -> Iterator[None]:
        """Keep a memory alarm active, which blocks every connection that publishes."""
        self.run_rabbitmqctl("set_vm_memory_high_watermark", "0.000001")
        try:
            yield
        finally:
            self.run_rabbitmqctl("set_vm_memory_high_watermark", "0.6")
