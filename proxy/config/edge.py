"""Settings for the edge listener and its guards."""

from typing import Annotated, override

from proxy.config.address import Address, ListenAddress
from proxy.config.field_types import (
    Duration,
    Locator,
    Name,
    ShortString,
    Size,
)
from proxy.config.model import Bounds, SettingsModel
from proxy.config.routes import DeadLetterSettings
from proxy.config.validation import ValidationSettings


class RpcSettings(SettingsModel):
    timeout: Duration = 30.0
    """How long the gate tracks a request that has no reply."""
    max_pending: Annotated[int, Bounds(1)] = 10_000
    """The maximum number of tracked requests. Above it, the gate evicts the oldest."""
    replies: dict[str, list[str]] = {}
    """The allowed reply types for each request type."""
    operation_id: Locator | None = None
    """The location of a request's operation id, in the same syntax as `type`."""


class GuardSettings(ValidationSettings):
    name: Name
    """The guard's name in metrics, logs and `--route`."""
    queue: Name | None = None
    """Validates the messages that clients consume from this queue."""
    exchange: ShortString | None = None
    """Instead of `queue`: validates the messages that clients publish to this exchange. `""` is the
    default exchange."""
    routing_key: ShortString = "#"
    """A topic pattern that limits an `exchange` guard to matching routing keys."""
    dead_letter: DeadLetterSettings
    """The destination of invalid messages that the gate cannot nack to their publisher."""
    return_reason: bool = False
    """Sends the publisher a `basic.return` with the reason before the nack. On a `queue` guard it
    needs `rpc`, and applies to the server's replies."""
    rpc: RpcSettings | None = None
    """Tracks and validates RPC requests and their replies. Set it on an `exchange` guard for an RPC
    client, or on a `queue` guard for an RPC server."""

    @override
    def check_consistency(self) -> None:
        super().check_consistency()
        if (self.exchange is None) == (self.queue is None):
            raise ValueError("set exactly one of exchange and queue")
        if self.queue is not None and self.routing_key != "#":
            raise ValueError(
                "routing_key needs an exchange guard; a queue guard validates every delivery"
            )
        if self.queue is not None and self.return_reason and not self.rpc:
            raise ValueError(
                "return_reason needs an exchange guard or rpc; this queue guard refuses no publish"
            )


class EdgeSettings(SettingsModel):
    listen: ListenAddress = Address("127.0.0.1", 5673)
    """The address that AMQP clients connect to."""
    max_connections: Annotated[int, Bounds(1, 100_000)] = 2048
    """The maximum number of client connections. The gate closes additional connections
    immediately."""
    max_message: Size = 32 << 20
    """The maximum size of a published message, guarded or not, because the gate buffers each
    message in full. A larger message closes its connection."""
    guards: list[GuardSettings] = []
    """The exchanges and queues whose messages are validated. All other traffic is forwarded
    unchanged."""
