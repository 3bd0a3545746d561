import uuid

import pytest

from testkit.console_process import ConsoleProcess
from tests.console.helpers import ConsoleSite
from tests.environment import BrokerEnvironment


@pytest.fixture(scope="module")
def shared_site(rabbitmq, tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with BrokerEnvironment(rabbitmq, uuid.uuid4().hex[:12], directory) as environment:
        site = ConsoleSite(environment)
        with ConsoleProcess(site.settings_file) as site.console:
            environment.gates.append(site.console)
            yield site


@pytest.fixture
def site(shared_site):
    shared_site.scan_groups()  # Waits for a background scan, whose messages a purge would miss.
    shared_site.purge_queues()
    return shared_site
