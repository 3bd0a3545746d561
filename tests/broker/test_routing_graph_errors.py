"""Management API errors in `RoutingGraph.fetch_snapshot`, with a stub client."""

import pytest

from proxy.broker.management import ManagementError, ManagementFailure
from proxy.broker.routing_graph import ExchangeInfo, RoutingGraph


class FailingBindingsClient:
    """A management client whose request for the bindings fails with HTTP `status`."""

    vhost = "shop"

    def __init__(self, status):
        self._status = status

    async def get_json(self, _response_type, resource, *_path, **_query):
        if resource == "bindings":
            text = f"HTTP {self._status}"
            raise ManagementError(ManagementFailure.UNREACHABLE, text, self._status)
        return [ExchangeInfo("orders", "topic")] if resource == "exchanges" else []


@pytest.mark.parametrize(
    ("status", "expected_pattern"),
    [(500, "^HTTP 500 .* virtual host 'shop'.* '~' in its routing key"), (503, "^HTTP 503$")],
)
async def test_only_http_500_names_the_binding_key_limit(status, expected_pattern):
    with pytest.raises(ManagementError, match=expected_pattern) as caught:
        await RoutingGraph.fetch_snapshot(FailingBindingsClient(status))
    assert caught.value.failure is ManagementFailure.UNREACHABLE
    assert caught.value.status == status
