"""Connects a session to its client socket and its broker socket, with backpressure between them."""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address
from time import monotonic
from typing import Protocol

from proxy.amqp.frames import HEARTBEAT_FRAME, Message, ProtocolError
from proxy.broker.endpoints import EndpointList
from proxy.broker.errors import BrokerError
from proxy.config.address import Address
from proxy.edge.memory_budget import UNRESTRICTED_BYTES, MemoryBudget
from proxy.edge.metrics import CloseCause
from proxy.edge.peer_socket import PeerSocket
from proxy.edge.protocol.context import SchemaDeadline
from proxy.edge.protocol.frame_queue import FrameQueue
from proxy.edge.protocol.guards import Guard, GuardIndex
from proxy.edge.protocol.handshake import ACCEPTED_PROTOCOL_HEADERS, PROTOCOL_HEADER
from proxy.edge.protocol.session import ProxySession
from proxy.schemas.result import ValidationResult
from proxy.telemetry.logs import log
from proxy.validation.validator import MessageValidator

HANDSHAKE_TIMEOUT = 10.0
LINGER_TIMEOUT = 30.0
"""The seconds that both sockets have to close after the client side of the session has closed."""
STALLED_PUBLISH_TIMEOUT = 10.0
MAX_UNREAD_REFUSAL_BYTES = 4 << 20
"""The bytes of nacks and returns to buffer for a client that publishes but does not read."""

_HANDSHAKE_TIMEOUT_MESSAGE = f"the handshake did not complete within {HANDSHAKE_TIMEOUT:g} s"


class ConnectionOwner(Protocol):
    """The part of the edge server that a connection uses."""

    endpoints: EndpointList
    vhost: str
    guard_index: GuardIndex
    max_message_bytes: int
    publish_budget: MemoryBudget
    delivery_budget: MemoryBudget

    def register_connection(self, connection: ClientConnection) -> bool:
        """Add a new connection. Return False if the connection limit is reached."""

    def unregister_connection(
        self, connection: ClientConnection, cause: CloseCause, error_text: str
    ) -> None:
        """Remove a closed connection, and record why it closed."""

    async def validate_message(
        self, guard: Guard, validator: MessageValidator, message: Message, deadline: SchemaDeadline
    ) -> ValidationResult:
        """Validate a message that needs a schema fetch or a worker process."""


def is_loopback(host: str) -> bool:
    """Return whether the IP address `host` is a loopback address, IPv4-mapped or not."""
    address = ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class ClientConnection:
    """One client's socket, its own socket to the broker, and the session between them."""

    def __init__(self, owner: ConnectionOwner) -> None:
        self.client = PeerSocket(self, self._receive_protocol_header, owner.publish_budget)
        self.client_address = Address("::", 0)
        self.lost_publish_count = 0
        """The publishes without confirms that were still queued when the connection closed."""
        self._owner = owner
        self._broker: PeerSocket | None = None
        self._session: ProxySession | None = None
        self._initial_data = b""
        self._last_progress: tuple[float, int] | None = None
        """A time and the client's buffered bytes at that time, while other clients wait."""
        self._connect_task: asyncio.Task[None] | None = None
        self._deadline: float | None = monotonic() + HANDSHAKE_TIMEOUT
        self._is_lingering = self._is_processing_scheduled = self._is_closed = False

    get_time = staticmethod(monotonic)

    def schedule_processing(self) -> None:
        """Resume the session and write its output in the next event loop iteration."""
        if self._session and not self._is_processing_scheduled:
            self._is_processing_scheduled = True
            asyncio.get_running_loop().call_soon(self.run_handler, self._resume_session)

    def start_validation(
        self, guard: Guard, validator: MessageValidator, message: Message, deadline: SchemaDeadline
    ) -> asyncio.Task[ValidationResult]:
        """Validate `message` in a task, and resume the session when the task finishes."""
        task = asyncio.create_task(
            self._owner.validate_message(guard, validator, message, deadline)
        )
        task.add_done_callback(lambda _: self.schedule_processing())
        return task

    def run_handler[*Arguments](
        self, handler: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        """Call `handler` and write the session's output. An error aborts only this connection."""
        if self._is_closed:
            return
        try:
            handler(*arguments)
            if self._session and self._broker and not self._is_closed:
                self._flush_output(self._session, self._broker)
        except ProtocolError as error:
            self.abort_connection(
                CloseCause.UNREACHABLE, f"the broker does not speak AMQP 0-9-1: {error}"
            )
        except Exception as error:
            self._abort_after_exception(error)

    def _abort_after_exception(self, error: Exception) -> None:
        log.exception("internal error")
        self.abort_connection(CloseCause.INTERNAL, type(error).__name__)

    def handle_peer_connected(self, peer: PeerSocket) -> None:
        """Register a new client, or start the session once the broker socket is connected."""
        if peer is self.client:
            self.client_address = peer.remote_address
            if not self._owner.register_connection(self):
                self.abort_connection(CloseCause.LIMIT, "edge.max_connections is reached")
        elif self._is_closed:
            peer.transport.abort()
        else:
            self.run_handler(self._start_session, peer)

    def _start_session(self, broker: PeerSocket) -> None:
        owner = self._owner
        is_broker_local = is_loopback(broker.remote_address.host)
        is_client_local = is_loopback(self.client_address.host)
        session = ProxySession(
            self,
            owner.guard_index,
            owner.vhost,
            owner.max_message_bytes,
            is_remote_client_via_loopback=is_broker_local and not is_client_local,
        )
        session.context.client_address = str(self.client_address)
        self._broker, self._session = broker, session
        self._deadline = monotonic() + HANDSHAKE_TIMEOUT
        broker.on_data = session.receive_broker_data
        self.client.on_data = session.receive_client_data
        data, self._initial_data = self._initial_data, b""
        session.context.broker_output.append(data[: len(PROTOCOL_HEADER)])
        self.run_handler(session.receive_client_data, data[len(PROTOCOL_HEADER) :])

    def handle_peer_disconnected(self, peer: PeerSocket) -> None:
        """Notify the session that the socket to `peer` has closed."""
        session = self._session
        if session is None:
            if peer is self.client:
                self.abort_connection(CloseCause.CLIENT)
        elif peer is self.client:
            session.closer.handle_client_disconnect()
            session.process_pending()
        elif peer is self._broker:
            # The broker has the same handshake timeout, and its timer may expire first.
            if not session.state.is_authenticated and monotonic() > (self._deadline or 0) - 1:
                session.closer.record_close_reason(
                    CloseCause.HANDSHAKE_TIMEOUT, _HANDSHAKE_TIMEOUT_MESSAGE
                )
            session.closer.handle_broker_disconnect()

    def handle_timer(self, now: float) -> None:
        """Enforce the deadline, send heartbeats, and resume operations that have a timeout."""
        try:
            self._check_timeouts(now)
        except Exception as error:
            self._abort_after_exception(error)

    def _check_timeouts(self, now: float) -> None:
        session, broker = self._session, self._broker
        if session and session.state.is_authenticated and not self._is_lingering:
            self._deadline = None
        elif (
            self._is_lingering
            and session
            and broker
            and (session.client_queue.backlogs or broker.is_write_paused)
        ):
            self._deadline = now + LINGER_TIMEOUT  # An abort would lose the client's publishes.
        if self._deadline is not None and now > self._deadline:
            self.abort_connection(CloseCause.HANDSHAKE_TIMEOUT, _HANDSHAKE_TIMEOUT_MESSAGE)
        elif session and broker and session.state.is_authenticated:
            client_queue, broker_queue = session.client_queue, session.broker_queue
            if session.handshake.heartbeat_timeout and not session.state.broker.is_closed:
                self._send_proxy_heartbeat(self.client, broker, client_queue)
                self._send_proxy_heartbeat(broker, self.client, broker_queue)
            if session.needs_timer:
                self.run_handler(session.process_pending)
            self._check_publish_progress(now)

    def _check_publish_progress(self, now: float) -> None:
        """Close a client that stops in the middle of a message while others wait for its memory."""
        account = self.client.memory_account
        if not (account.is_delaying_others and self.client.is_reading):
            self._last_progress = None
        elif not self._last_progress or (
            abs(account.used_bytes - self._last_progress[1]) >= UNRESTRICTED_BYTES
        ):
            self._last_progress = now, account.used_bytes
        elif now > self._last_progress[0] + STALLED_PUBLISH_TIMEOUT:
            self.abort_connection(
                CloseCause.LIMIT,
                f"the client stalled for {STALLED_PUBLISH_TIMEOUT:g} s in the middle of a message, "
                "and limits.in_flight is reached",
            )

    def _send_proxy_heartbeat(
        self, source: PeerSocket, destination: PeerSocket, queue: FrameQueue
    ) -> None:
        """Send a heartbeat for a live `source` whose frames were all withheld or queued."""
        # A peer that has sent connection.close (channel 0) or disconnected sends no heartbeats.
        is_finished = 0 in queue.backlogs or (source.is_disconnected and bool(queue.backlogs))
        is_source_alive = (
            source.has_received_data
            or queue.is_full
            or source.memory_account.is_paused
            or is_finished
        )
        if is_source_alive and not (destination.has_sent_data or destination.is_write_paused):
            destination.write_chunks([HEARTBEAT_FRAME])
        source.has_received_data = destination.has_sent_data = False

    def reassign_guards(self) -> None:
        """Apply reloaded guards to the connection's existing consumers."""
        if self._session:
            self._session.reassign_guards()

    def start_shutdown(self, timeout: float) -> None:
        """Close gracefully, waiting up to `timeout` seconds for outstanding confirms."""
        if self._session:
            self.run_handler(self._session.closer.start_shutdown, timeout)
            self.schedule_processing()
        else:
            self.abort_connection(CloseCause.SHUTDOWN)

    def abort_connection(self, cause: CloseCause, error_text: str = "") -> None:
        """Close both sockets now. The session's close reason overrides any `cause` but INTERNAL."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._connect_task:
            self._connect_task.cancel()
        if session := self._session:
            if cause is not CloseCause.INTERNAL:
                cause, error_text = session.closer.close_reason or (cause, error_text)
            session.closer.handle_broker_disconnect()
            self.lost_publish_count = session.closer.lost_publish_count
        for peer in (self.client, self._broker):
            if peer:
                peer.memory_account.update_usage(0, can_read=False)
                if not peer.is_disconnected:
                    peer.transport.abort()
        self._owner.unregister_connection(self, cause, error_text)

    def _resume_session(self) -> None:
        self._is_processing_scheduled = False
        if self._session:
            self._session.process_pending()

    def _receive_protocol_header(self, data: bytes) -> None:
        self._initial_data += data
        prefix = self._initial_data[: len(PROTOCOL_HEADER)]
        if not any(header.startswith(prefix) for header in ACCEPTED_PROTOCOL_HEADERS):
            self.client.write_chunks([PROTOCOL_HEADER])
            self.client.transport.close()
            self.client.is_disconnected = True  # An abort would discard the buffered header.
            self.abort_connection(
                CloseCause.PROTOCOL, "the client does not speak AMQP 0-9-1 without TLS"
            )
        elif prefix in ACCEPTED_PROTOCOL_HEADERS and not self._connect_task:
            self.client.update_reading(0, can_read=False)
            self._deadline = None
            self._connect_task = asyncio.create_task(self._connect_upstream())

    async def _connect_upstream(self) -> None:
        try:
            await self._owner.endpoints.open_first_socket(
                lambda: PeerSocket(self, self._receive_protocol_header, self._owner.delivery_budget)
            )
        except BrokerError as error:
            self._connect_task = None
            self.abort_connection(CloseCause.UNREACHABLE, str(error))
        except Exception as error:
            self._connect_task = None
            self._abort_after_exception(error)

    def _flush_output(self, session: ProxySession, broker: PeerSocket) -> None:
        context, client = session.context, self.client
        if context.broker_output:
            broker.write_chunks(context.broker_output)
        if not client.is_write_paused:
            context.refusal_bytes = 0
        if context.client_output:
            client.write_chunks(context.client_output)
        # Keep reading from a client that is slow to read deliveries, so that its acks arrive.
        client_queue, broker_queue = session.client_queue, session.broker_queue
        client.update_reading(
            client_queue.queued_bytes + client_queue.parser.partial_bytes + broker.unsent_bytes,
            can_read=not (broker.is_write_paused or client_queue.is_full or client.is_disconnected)
            and context.refusal_bytes <= MAX_UNREAD_REFUSAL_BYTES,
        )
        broker.update_reading(
            broker_queue.queued_bytes + broker_queue.parser.partial_bytes + client.unsent_bytes,
            can_read=not (client.is_write_paused or broker_queue.is_full),
        )
        if session.state.client.is_closed:
            if not self._is_lingering:
                self._is_lingering, self._deadline = True, monotonic() + LINGER_TIMEOUT
            client.transport.close()
            if session.state.broker.is_closed:
                broker.transport.close()
                if client.is_disconnected and broker.is_disconnected:
                    self.abort_connection(CloseCause.CLIENT)
