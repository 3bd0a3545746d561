"""The real programs that deployments are tested with, installed into .tools/ without root."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from testkit.tool_installer import ROOT, TOOLS_DIRECTORY, install_packages

CHART = ROOT / "helm/amqp-gate"
ALERTS = CHART / "files/alerts.yaml"
DASHBOARD = CHART / "files/dashboard.json"
_KUBERNETES = ("kubernetes", "kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd")
_PACKAGES = {
    # HELM=3 in the environment tests with that series.
    "helm": ("helm", f"kubernetes-helm {os.environ.get('HELM', '4')}.*"),
    "prometheus": ("prometheus", "prometheus"),
    "docker-compose": ("compose", "docker-compose 5.*"),
    **dict.fromkeys(("etcd", "kube-apiserver", "kubectl"), _KUBERNETES),
}


@functools.cache
def install_program(name):
    return (
        _install_promtool()
        if name == "promtool"
        else install_packages(*_PACKAGES[name]) / "bin" / name
    )


def _install_promtool():
    """Unpack promtool from Debian's package; conda-forge's Prometheus omits it."""
    file = TOOLS_DIRECTORY / "promtool"
    if found := shutil.which(file) or shutil.which("promtool"):
        return found
    if not shutil.which("apt-get"):
        pytest.skip("promtool is not on PATH, and there is no apt-get to fetch it")
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS_DIRECTORY) as directory:
        run_command = functools.partial(subprocess.run, cwd=directory, check=True)
        Path(directory, "lists/partial").mkdir(parents=True)
        apt_options = ["-qq", f"-oDir::State::Lists={directory}/lists", f"-oDir::Cache={directory}"]
        run_command(["apt-get", *apt_options, "update"])
        # Newer releases give it a package of its own.
        has_own_package = run_command(
            ["apt-cache", *apt_options, "pkgnames", "promtool"], capture_output=True
        ).stdout
        run_command(
            ["apt-get", *apt_options, "download", "promtool" if has_own_package else "prometheus"]
        )
        run_command(["dpkg-deb", "--extract", next(Path(directory).glob("*.deb")), "."])
        Path(directory, "usr/bin/promtool").replace(file)
    return file


def run_program(name, *arguments, expect_failure=False, **options):
    """Return stdout. With `expect_failure`, require a non-zero exit code and return stderr."""
    command = [install_program(name), *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert bool(completed.returncode) == expect_failure, completed.stdout + completed.stderr
    return completed.stderr if expect_failure else completed.stdout


@contextlib.contextmanager
def run_server(directory, name, *arguments):
    log = directory / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [install_program(name), *map(str, arguments)],
            cwd=directory,
            stdout=output,
            stderr=output,
        )
    try:
        yield
    except TimeoutError:
        print(log.read_text()[-3000:])
        raise
    finally:
        process.kill()
        process.wait()


def read_yaml(source):
    return YAML(typ="safe").load(source)


def write_yaml(file, value):
    file.write_text(json.dumps(value))
    return file
