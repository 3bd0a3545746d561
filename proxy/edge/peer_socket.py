"""The socket to one peer of an edge connection: the client or the broker."""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

from proxy.config.address import Address
from proxy.edge.memory_budget import MemoryAccount, MemoryBudget


class SocketOwner(Protocol):
    """The part of a connection that its sockets use."""

    def run_handler[*Arguments](
        self, handler: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        """Call `handler` and write the resulting output."""

    def schedule_processing(self) -> None:
        """Resume the connection in the next event loop iteration."""

    def handle_peer_connected(self, peer: PeerSocket) -> None:
        """Handle the opening of `peer`."""

    def handle_peer_disconnected(self, peer: PeerSocket) -> None:
        """Handle the closing of `peer`."""


class PeerSocket(asyncio.Protocol):
    """Passes received data to `on_data`, and tracks the state of flow control."""

    transport: asyncio.Transport

    def __init__(
        self, connection: SocketOwner, on_data: Callable[[bytes], None], budget: MemoryBudget
    ) -> None:
        self.on_data = on_data
        self.memory_account = MemoryAccount(budget, connection.schedule_processing)
        """Counts the data from this peer until it is written to the other peer."""
        self.is_write_paused = self.is_disconnected = False
        self.has_received_data = self.has_sent_data = False
        """Both are reset by each heartbeat check."""
        self.is_reading = True
        self.unsent_bytes = 0
        """The size of the writes since writing paused. A partly sent one stays in memory."""
        self._connection = connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connection.handle_peer_connected(self)

    def data_received(self, data: bytes) -> None:
        self.has_received_data = True
        self._connection.run_handler(self.on_data, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_disconnected, self.is_write_paused, self.unsent_bytes = True, False, 0
        self._connection.run_handler(self._connection.handle_peer_disconnected, self)

    def pause_writing(self) -> None:
        self.is_write_paused = True

    def resume_writing(self) -> None:
        self.is_write_paused, self.unsent_bytes = False, 0
        self._connection.schedule_processing()

    def write_chunks(self, chunks: list[bytes]) -> None:
        """Write `chunks` with one call, and empty the list."""
        data = b"".join(chunks)
        chunks.clear()
        if not self.transport.is_closing():
            self.has_sent_data = True
            self.transport.write(data)
            if self.is_write_paused:
                self.unsent_bytes += len(data)

    def update_reading(self, buffered_bytes: int, *, can_read: bool) -> None:
        """Read from the socket if `can_read` and the budget allows more than `buffered_bytes`."""
        account = self.memory_account
        if buffered_bytes or account.used_bytes:
            can_read = account.update_usage(buffered_bytes, can_read=can_read)
        if can_read != self.is_reading and not self.transport.is_closing():
            self.is_reading = can_read
            (self.transport.resume_reading if can_read else self.transport.pause_reading)()

    @property
    def remote_address(self) -> Address:
        """The peer's address, or `[::]:0` if the socket is already disconnected."""
        return Address(*(self.transport.get_extra_info("peername") or ("::", 0))[:2])
