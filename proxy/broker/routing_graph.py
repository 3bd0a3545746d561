"""A snapshot of a virtual host's exchanges, queues and bindings, from the management API."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec

from proxy.broker.management import BindingInfo, ManagementClient, ManagementError
from proxy.broker.policies import Policy
from proxy.broker.topology_spec import ALTERNATE_EXCHANGE_ARGUMENT

type Node = tuple[str, str]
"""`queue` or `exchange`, and a name."""


class ExchangeInfo(msgspec.Struct, frozen=True):
    """An exchange as the API reports it."""

    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: dict[str, Any] = {}
    policy: str | None = None


class QueueFlags(msgspec.Struct, frozen=True):
    """The attributes of a queue that decide whether another client can move its bindings."""

    name: str
    exclusive: bool = False
    auto_delete: bool = False


def get_destination(binding: BindingInfo) -> Node:
    """Return the queue or exchange that `binding` routes to."""
    return binding.destination_type, binding.destination


async def _fetch_vhost_bindings(client: ManagementClient) -> list[BindingInfo]:
    """Return all bindings of `client.vhost`. An HTTP 500 error names its known cause."""
    try:
        return await client.get_json(list[BindingInfo], "bindings", client.vhost) or []
    except ManagementError as error:
        if error.status != 500:
            raise
        text = (
            f"{error} for the bindings of virtual host {client.vhost!r}; RabbitMQ 4.2 cannot list "
            "a binding that has both arguments and '~' in its routing key, so check "
            "`rabbitmqctl list_bindings` for one"
        )
        raise ManagementError(error.failure, text, error.status) from None


class RoutingGraph:
    """The entities of one virtual host. The default exchange's implicit bindings are omitted."""

    def __init__(
        self,
        exchanges: Iterable[ExchangeInfo],
        queues: Iterable[QueueFlags],
        bindings: Iterable[BindingInfo],
        policies: Iterable[Policy] = (),
    ) -> None:
        self.exchanges = {exchange.name: exchange for exchange in exchanges if exchange.name}
        self.queues = {queue.name: queue for queue in queues}
        self._policies = {policy.name: policy for policy in policies}
        self._bindings: dict[str, list[BindingInfo]] = {}
        for binding in bindings:
            self._bindings.setdefault(binding.source, []).append(binding)

    @classmethod
    async def fetch_snapshot(cls, client: ManagementClient) -> Self:
        """Read the virtual host of `client`. Raises ManagementError."""
        vhost, query = client.vhost, {"disable_stats": "true"}
        if not (
            exchanges := await client.get_json(list[ExchangeInfo], "exchanges", vhost, **query)
        ):
            await client.verify_vhost()
        columns = ",".join(QueueFlags.__struct_fields__)
        return cls(
            exchanges or (),
            await client.get_json(list[QueueFlags], "queues", vhost, columns=columns, **query)
            or (),
            await _fetch_vhost_bindings(client),
            await client.get_json(list[Policy], "policies", vhost) or (),
        )

    def list_bindings(self, source: str, destination: str | None = None) -> list[BindingInfo]:
        """Return the bindings of the exchange `source`, or those to the exchange `destination`."""
        return [
            binding
            for binding in self._bindings.get(source, ())
            if destination is None or get_destination(binding) == ("exchange", destination)
        ]

    def get_alternate_exchange(self, name: str) -> str | None:
        """Return the alternate exchange of `name`. An argument takes precedence over a policy."""
        if (exchange := self.exchanges.get(name)) is None:
            return None
        policy = self._policies.get(exchange.policy or "")
        values = {**(policy.definition if policy else {}), **exchange.arguments}
        return values.get(ALTERNATE_EXCHANGE_ARGUMENT)

    def iter_successors(self, name: str) -> Iterator[Node]:
        """Yield each destination of the exchange `name`, including its alternate exchange."""
        yield from map(get_destination, self._bindings.get(name, ()))
        if alternate := self.get_alternate_exchange(name):
            yield "exchange", alternate

    def find_reachable_nodes(self, start: Node, terminal: str) -> set[Node]:
        """Return `start` and all that it can route to, without passing the exchange `terminal`."""
        visited, pending = {start}, [start]
        for kind, name in pending:
            if kind == "exchange" and name != terminal:
                successors = set(self.iter_successors(name)) - visited
                visited |= successors
                pending += successors
        return visited

    def find_upstream_exchanges(self, name: str) -> list[str]:
        """Return the other exchanges that can route to the exchange `name`."""
        predecessors: dict[Node, set[str]] = {}
        for source in self.exchanges:
            for node in self.iter_successors(source):
                predecessors.setdefault(node, set()).add(source)
        visited, pending = {name}, [name]
        for exchange in pending:
            sources = predecessors.get(("exchange", exchange), set()) - visited
            visited |= sources
            pending += sorted(sources)
        return pending[1:]
