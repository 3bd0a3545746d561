"""Finds Chromium for Playwright, and installs Debian's package if it is missing."""

import fcntl
import os
import shutil
import subprocess

from testkit.tool_installer import TOOLS_DIRECTORY


def find_chromium() -> str | None:
    """Return the path of Chromium, or None if it is missing and apt-get cannot be used."""
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with (TOOLS_DIRECTORY / "chromium.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not shutil.which("chromium") and os.geteuid() == 0 and shutil.which("apt-get"):
            env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
            packages = ["--no-install-recommends", "chromium", "fonts-liberation"]
            for arguments in (["update"], ["install", *packages]):
                subprocess.run(["apt-get", "-qq", "--yes", *arguments], env=env, check=True)
    return shutil.which("chromium")
