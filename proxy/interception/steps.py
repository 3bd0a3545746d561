"""The single changes that a plan consists of. Each is one idempotent management API request."""

import json
from dataclasses import dataclass

from proxy.broker.management import BindingInfo, ManagementClient
from proxy.broker.topology_spec import Exchange


def describe_binding(binding: BindingInfo) -> str:
    """Return the source, destination, key and arguments of `binding` as text."""
    arguments = f" {json.dumps(binding.arguments)}" if binding.arguments else ""
    return (
        f"{binding.source!r} -> {binding.destination_type} {binding.destination!r},"
        f" key {binding.routing_key!r}{arguments}"
    )


def _build_binding_path(client: ManagementClient, binding: BindingInfo) -> tuple[str, ...]:
    kind = binding.destination_type[0]
    return "bindings", client.vhost, "e", binding.source, kind, binding.destination


@dataclass(frozen=True)
class DeclareExchange:
    """Declares one of the gate's own exchanges."""

    exchange: Exchange

    def __str__(self) -> str:
        return f"declare {self.exchange}"

    async def apply_change(self, client: ManagementClient) -> None:
        """Send the request. Raises ManagementError."""
        exchange = self.exchange
        body = {
            "type": exchange.exchange_type,
            "durable": True,
            "internal": exchange.internal,
            "arguments": dict(exchange.arguments),
        }
        await client.send_request("PUT", "exchanges", client.vhost, exchange.name, body=body)


@dataclass(frozen=True)
class DeleteExchange:
    """Deletes an exchange with its bindings."""

    name: str

    def __str__(self) -> str:
        return f"delete exchange {self.name!r}"

    async def apply_change(self, client: ManagementClient) -> None:
        """Send the request. Raises ManagementError."""
        await client.send_request("DELETE", "exchanges", client.vhost, self.name)


@dataclass(frozen=True)
class Bind:
    """Creates a binding."""

    binding: BindingInfo

    def __str__(self) -> str:
        return f"bind {describe_binding(self.binding)}"

    async def apply_change(self, client: ManagementClient) -> None:
        """Send the request. Raises ManagementError."""
        body = {"routing_key": self.binding.routing_key, "arguments": self.binding.arguments}
        await client.send_request("POST", *_build_binding_path(client, self.binding), body=body)


@dataclass(frozen=True)
class Unbind:
    """Deletes a binding that was read from the API."""

    binding: BindingInfo

    def __str__(self) -> str:
        return f"unbind {describe_binding(self.binding)}"

    async def apply_change(self, client: ManagementClient) -> None:
        """Send the request. Raises ManagementError."""
        # The API percent-decodes this segment twice, which makes the keys . and .. addressable.
        key = self.binding.properties_key.replace(".", "%2E")
        await client.send_request("DELETE", *_build_binding_path(client, self.binding), key)


@dataclass(frozen=True)
class DrainQueues:
    """Relays the messages in a route's inbound queue and delay queues."""

    queue: str

    def __str__(self) -> str:
        return f"drain queue {self.queue!r} and its delay queues through validation"


type Step = DeclareExchange | DeleteExchange | Bind | Unbind | DrainQueues
