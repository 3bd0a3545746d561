"""Stores the registry's responses on disk, for a restart during a registry outage."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

from yarl import URL

from proxy.config.registry import RegistrySettings
from proxy.telemetry.logs import log


class ResponseCache:
    """One file for each request URL, in a directory for the registry URL and login.

    It stores responses instead of compiled schemas, so that the current settings and release
    decide how they are read. A cache that cannot be written logs one warning.
    """

    def __init__(self, settings: RegistrySettings) -> None:
        # A password or a token file's content can rotate while the login stays the same.
        login = [
            str(URL(settings.url or "").with_password(None)),
            settings.username,
            settings.token,
            str(settings.token_file),
            {name.lower(): value for name, value in settings.headers.items()},
        ]
        root = settings.cache_directory or _get_default_directory()
        self._directory = root / _compute_digest(json.dumps(login, sort_keys=True))
        self._has_warned = False

    def read_response(self, url: URL) -> bytes | None:
        """Return the stored body for `url`, or None."""
        try:
            return self._get_path(url).read_bytes()
        except OSError:
            return None

    def write_response(self, url: URL, body: bytes) -> None:
        """Store `body` atomically with mode 0600, unless it is already stored."""
        if body == self.read_response(url):
            return
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._directory, delete_on_close=False) as file:
                file.write(body)
                file.close()
                os.replace(file.name, self._get_path(url))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                directory = str(self._directory.parent)
                log.warning("schema cache not writable", directory=directory, error=error.strerror)

    def delete_response(self, url: URL) -> None:
        """Delete the stored body for `url`, if there is one."""
        with contextlib.suppress(OSError):
            self._get_path(url).unlink()

    def _get_path(self, url: URL) -> Path:
        return self._directory / f"{_compute_digest(str(url))}.json"


def _get_default_directory() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amqp-gate"
    except RuntimeError:
        # The user has no home directory, which is common in containers.
        return Path("/var/cache/amqp-gate")


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
