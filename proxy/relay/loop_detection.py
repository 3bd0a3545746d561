"""Detects routing loops caused by bindings that are not in the settings. No I/O."""

from proxy.amqp.frames import Message
from proxy.broker import topology_spec
from proxy.config.routes import RouteSettings

_MAX_GRAPH_NODES = 10_000


class LoopDetector:
    """A graph of the observed hops between exchanges, shared by all routes.

    A route preserves the routing key, so a loop is a cycle among the hops of one routing key.
    """

    def __init__(self, routes: list[RouteSettings]) -> None:
        self.set_routes(routes)

    def set_routes(self, routes: list[RouteSettings]) -> None:
        """Detect loops among `routes`, and discard the hops of the previous routes."""
        self.output_exchanges = frozenset(
            topology_spec.get_output_exchange_name(route).encode() for route in routes
        )
        self._next_exchanges: dict[tuple[bytes, bytes], set[bytes]] = {}

    def detect_loop(self, delivery: Message, output_exchange: bytes) -> bool:
        """Record the hop of `delivery` to `output_exchange`, and return whether it is a cycle."""
        if delivery.exchange not in self.output_exchanges:
            return False
        graph, routing_key = self._next_exchanges, delivery.routing_key
        if len(graph) > _MAX_GRAPH_NODES:
            graph.clear()
        graph.setdefault((delivery.exchange, routing_key), set()).add(output_exchange)
        reachable = [output_exchange]
        for exchange in reachable:
            if exchange == delivery.exchange:
                return True
            reachable += graph.get((exchange, routing_key), set()).difference(reachable)
        return False

    def clear_history(self) -> None:
        """Discard all recorded hops."""
        self._next_exchanges.clear()
