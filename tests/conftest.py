import os
import subprocess
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from testkit.gate_process import COMMAND
from testkit.rabbitmq_node import RabbitMqNode
from testkit.tool_installer import ROOT
from tests.environment import BrokerEnvironment

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def rabbitmq():
    """One node for each pytest worker, so that a test may raise an alarm on it."""
    with RabbitMqNode(advanced_config="[{rabbit, [{channel_tick_interval, 500}]}].") as node:
        yield node


@pytest.fixture
def environment(rabbitmq, tmp_path):
    with BrokerEnvironment(rabbitmq, uuid.uuid4().hex[:12], tmp_path) as environment:
        yield environment


@pytest.fixture
def cli():
    """A function that runs the installed command and returns the completed process."""

    def run_command(*arguments, **options):
        completed = subprocess.run(
            [COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
        )
        assert "Traceback" not in completed.stdout + completed.stderr
        return completed

    return run_command


@pytest.fixture(scope="session")
def public_data():
    """Other projects' test data, which this repository does not contain."""
    directory = Path(os.environ.get("PUBLIC_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public test data is absent; see PUBLIC_TEST_DATA in CONTRIBUTING.md")
    return directory
