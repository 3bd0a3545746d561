"""The management API client, against a real node."""

import pytest

from proxy.broker.management import ManagementClient, ManagementError, ManagementFailure
from proxy.config.broker import BrokerSettings
from proxy.config.model import InvalidSettingsError
from testkit.ports import find_free_port


def create_client(environment, **changes):
    settings = {"url": environment.url, "management_url": environment.management_url}
    return ManagementClient(BrokerSettings.parse_fields(**settings | changes))


async def test_names_may_contain_any_character(environment):
    client = create_client(environment, url=environment.create_user("gate", "management"))
    for name in ("a/b#c?d", "100% +&", "zażółć/../x"):
        environment.bind_queue(name, key="#")
        assert (await client.get_queue(name)).name == name
        assert {binding.source for binding in await client.list_queue_bindings(name)} == {
            "",
            "orders",
        }
    assert await client.get_queue("absent") is None
    with pytest.raises(ManagementError, match="cannot address"):
        await client.get_queue("..")


async def test_errors_name_their_cause_and_not_the_password(environment):
    for changes, failure, cause in (
        ({"url": environment.create_user("untagged")}, "UNAUTHORIZED", "`management` tag"),
        ({"management_url": f"http://127.0.0.1:{find_free_port()}"}, "UNREACHABLE", "refused"),
        ({"management_url": environment.management_url + "/x"}, "NOT_FOUND", "check broker"),
    ):
        with pytest.raises(ManagementError, match=cause) as caught:
            await create_client(environment, **changes).verify_vhost()
        assert caught.value.failure is ManagementFailure[failure]
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("url", ["rabbit:15672", "amqp://rabbit", "http://u:p@rabbit", "http://["])
def test_invalid_management_url_is_refused(url):
    with pytest.raises(InvalidSettingsError, match="management_url"):
        BrokerSettings.parse_fields(url="amqp://rabbit", management_url=url)
