"""The installed `amqp-gate console`, as a child process, and an HTTP client for it."""

import base64
import http.client
import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple, Self, override
from urllib.parse import urlencode

from testkit.gate_process import COMMAND, GateProcess
from testkit.polling import wait_until
from testkit.ports import is_listening


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def parse_json(self) -> Any:
        return json.loads(self.text)


class ConsoleProcess(GateProcess):
    """A context manager that runs the console on a free loopback port."""

    def __init__(self, settings: Path, *options: str | Path) -> None:
        super().__init__(settings)
        self._options = options
        self.url = f"http://127.0.0.1:{self.port}"

    @override
    def start(self) -> Self:
        arguments = ["-c", self.settings_file, "--listen", f"127.0.0.1:{self.port}", *self._options]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [COMMAND, "console", *arguments],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(
            lambda: is_listening(self.port) or self.process.poll() is not None, "the console", 90
        )
        if self.process.poll() is not None:
            raise RuntimeError(f"the console exited:\n{self.log_file.read_text()}")
        return self

    def send_request(
        self,
        path: str,
        headers: dict[str, str] | None = None,
        *,
        login: tuple[str, str] | None = None,
        form: dict[str, str] | None = None,
        json_body: Any = None,
    ) -> HttpResponse:
        """Send a POST request if there is a body, and otherwise GET. Redirects are not followed."""
        defaults, body = {}, None
        if login:
            token = base64.b64encode(":".join(login).encode()).decode()
            defaults["Authorization"] = f"Basic {token}"
        if form is not None:
            defaults["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(form)
        elif json_body is not None:
            defaults["Content-Type"], body = "application/json", json.dumps(json_body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        try:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, defaults | (headers or {}))
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def open_session(self, user: str, password: str, prefix: str = "") -> dict[str, str]:
        """Log in, and return the Cookie header of the session."""
        form = {"username": user, "password": password}
        cookie = self.send_request(f"{prefix}/login", form=form).headers["Set-Cookie"]
        return {"Cookie": cookie.partition(";")[0]}
