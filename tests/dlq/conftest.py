import pytest

from tests.dlq.helpers import DlqCliRunner


@pytest.fixture
def dlq(environment, cli):
    runner = DlqCliRunner(environment, cli)
    yield runner
    for process in runner.processes:
        process.kill()
        process.communicate()
