"""Installs programs from conda-forge into .tools/, without root."""

import asyncio
import fcntl
import os
import subprocess
import sys
from pathlib import Path

lazy import rattler

ROOT = Path(__file__).resolve().parent.parent
TOOLS_DIRECTORY = ROOT / ".tools"


def install_packages(name: str, *specs: str) -> Path:
    """Install `specs` once and return their prefix. Concurrent processes share a file lock."""
    prefix = TOOLS_DIRECTORY / name
    marker_file = prefix / ".installed"
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with (TOOLS_DIRECTORY / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_file.exists() or marker_file.read_text() != " ".join(specs):
            print(f"Installing {', '.join(specs)} into {prefix.relative_to(ROOT)}", file=sys.stderr)
            subprocess.run([sys.executable, __file__, prefix, *specs], check=True)
            marker_file.write_text(" ".join(specs))
    return prefix


async def _install_specs(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install_specs(sys.argv[1], sys.argv[2:]))
    # The installer's threads can crash the interpreter during a normal shutdown.
    os._exit(0)
