"""Checks that need no container engine. `make image` builds the image and runs it."""

import json
import subprocess

from proxy.config.loader import load_settings
from testkit.gate_process import COMMAND
from testkit.tool_installer import ROOT
from tests.deploy.programs import read_yaml, run_program


def test_dockerfile_passes_hadolint():
    completed = subprocess.run(
        [COMMAND.with_name("hadolint"), ROOT / "Dockerfile"], capture_output=True
    )
    assert (completed.returncode, completed.stdout) == (0, b"")


def test_compose_file_is_valid_and_mounts_valid_configuration(cli, tmp_path):
    command = "-f", ROOT / "compose.yaml", "config", "--format", "json"
    services = json.loads(run_program("docker-compose", *command, env={"HOME": tmp_path}))[
        "services"
    ]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {
        "127.0.0.1"
    }
    for name, service in services.items():
        for volume in service.get("volumes", ()):
            target = tmp_path / name / volume["target"].lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(volume["source"])
            assert target.exists()

    settings = tmp_path / "gate/etc/amqp-gate/gate.yaml"
    assert cli("check", "-c", settings, env=services["gate"]["environment"]).returncode == 0
    grace = int(services["gate"]["stop_grace_period"].removesuffix("s"))
    assert grace > load_settings(settings).shutdown_grace

    prometheus = tmp_path / "prometheus/etc/prometheus/prometheus.yml"
    assert "rules found" in run_program("promtool", "check", "config", prometheus)
    grafana = tmp_path / "grafana"
    [provider] = read_yaml(next(grafana.glob("**/provisioning/dashboards/*")))["providers"]
    assert list((grafana / provider["options"]["path"].lstrip("/")).glob("*.json"))
