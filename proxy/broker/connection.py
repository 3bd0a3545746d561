"""A connection to the broker. This is the only module that imports aio-pika and aiormq.

They handle channel 0: the login, heartbeats and the closing handshake. Frames of other channels
never reach them, because their decoder is slow, alters the values that it decodes, and closes the
connection over properties that the broker accepts (an id that is not UTF-8, a timestamp in
microseconds).
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from itertools import count
from socket import gethostname
from typing import Any
from weakref import WeakSet

import aio_pika
import aiormq
from yarl import URL

from proxy.amqp import frames, methods
from proxy.amqp.constants import MethodId, ReplyCode
from proxy.amqp.frames import Frame, Message, ProtocolError
from proxy.amqp.parser import FrameParser
from proxy.broker import metrics
from proxy.broker.channel import CALL_TIMEOUT, BrokerChannel
from proxy.broker.endpoints import (
    CONNECT_TIMEOUT,
    EndpointList,
    describe_connect_error,
    get_host_and_port,
    open_socket,
    read_password,
)
from proxy.broker.errors import BrokerError, PauseCause, convert_exception
from proxy.common.waiting import Deadline, wait_for_event
from proxy.config.broker import BrokerSettings

# A broker delivers header frames that exceed frame_max. This limit only detects a non-AMQP peer.
_MAX_FRAME_SIZE = 1 << 27
_DEFAULT_FRAME_MAX = 131072
_MAX_CHANNEL_NUMBER = 65535
_CLOSE_TIMEOUT = 2.0

# Both libraries log each error with a traceback, which duplicates the gate's own log event.
for _library in ("aio_pika", "aiormq"):
    logging.getLogger(_library).addHandler(logging.NullHandler())
    logging.getLogger(_library).propagate = False


class _ControlConnection(aio_pika.Connection):
    def __del__(self) -> None:
        """Do nothing, because `BrokerConnection.abort` closes the socket.

        aio-pika starts a task here, which prints a warning if a thread runs the garbage collector.
        """


class BrokerConnection:
    """A connection from `ConnectionFactory.open_connection`. It does not reconnect."""

    def __init__(self, user: str) -> None:
        self.user = user.encode()
        self.frame_max = 0
        self.broker_product = ""
        """The `product` that the broker named in connection.start."""
        self.channel_max = _MAX_CHANNEL_NUMBER
        self.close_error: BrokerError | None = None
        """Why the connection closed, or None while it is open."""
        self.is_blocked = False
        """Whether a resource alarm has made the broker stop reading from this connection."""
        self.on_blocked: Callable[[], None] = lambda: None
        """The owner's callback for connection.blocked and connection.unblocked."""
        self.bytes_read = 0
        self._blocked_listeners: list[Callable[[], object]] = []
        self._channels: dict[int, BrokerChannel] = {}
        self._channel_released = asyncio.Event()
        self._parser = FrameParser(frame_max=_MAX_FRAME_SIZE)
        self._control_reader = asyncio.StreamReader()
        self._transport: asyncio.Transport | None = None
        self._control_connection: aio_pika.Connection | None = None
        self._is_reading = True
        self._heartbeat_timer: asyncio.TimerHandle | None = None

    @property
    def is_at_channel_max(self) -> bool:
        """Whether `open_channel` would have to wait for a channel to close."""
        return len(self._channels) >= self.channel_max

    async def open_channel(self) -> BrokerChannel:
        """Open a channel with the lowest free number. Raises BrokerError.

        The broker closes a connection that exceeds `channel_max`, and a closing channel counts
        until its close-ok. At the limit, this therefore waits for a channel to close.
        """
        deadline = Deadline(CALL_TIMEOUT)
        while self.is_at_channel_max:
            self._channel_released.clear()
            await wait_for_event(self._channel_released, deadline.remaining_seconds)
            if deadline.is_expired:
                text = f"all channels are in use (channel_max is {self.channel_max})"
                raise BrokerError(PauseCause.REFUSED, text)
        if self.close_error:
            raise self.close_error
        number = next(candidate for candidate in count(1) if candidate not in self._channels)
        channel = BrokerChannel(number, self._write_data, lambda: self._release_channel(number))
        self._channels[number] = channel
        await channel.call_method(methods.CHANNEL_OPEN)
        return channel

    def set_reading(self, reading: bool) -> None:
        """Resume or pause reading. While paused, further deliveries stay with the broker."""
        if reading != self._is_reading and self._transport and not self._transport.is_closing():
            self._is_reading = reading
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    @contextlib.contextmanager
    def watch_blocked_state(self, listener: Callable[[], object]) -> Iterator[None]:
        """Within the `with` block, call `listener` whenever `is_blocked` is updated."""
        self._blocked_listeners.append(listener)
        try:
            yield
        finally:
            self._blocked_listeners.remove(listener)

    async def wait_until_unblocked(self) -> None:
        """Wait until the resource alarm ends or the connection closes."""
        state_changed = asyncio.Event()
        with self.watch_blocked_state(state_changed.set):
            while self.is_blocked:
                state_changed.clear()
                await state_changed.wait()

    async def close(self) -> None:
        """Close the connection, with the closing handshake if the broker is reading."""
        self.set_reading(True)
        try:
            if self._control_connection and self.close_error is None and not self.is_blocked:
                with contextlib.suppress(Exception):
                    handshake = asyncio.ensure_future(self._close_gracefully())
                    await asyncio.wait([handshake], timeout=_CLOSE_TIMEOUT)
        finally:
            self.abort(BrokerError(PauseCause.UNREACHABLE, "the connection is closed"))

    def abort(self, error: BrokerError) -> None:
        """Close the socket immediately, and fail every channel with `error`."""
        if self.close_error is None:
            error.is_connection_error = True
            self.close_error = error
            self._set_blocked(False)
            for channel in list(self._channels.values()):
                channel.handle_closed(error)
        if self._heartbeat_timer:
            self._heartbeat_timer.cancel()
        if self._transport:
            self._transport.abort()

    def _release_channel(self, number: int) -> None:
        self._channels.pop(number, None)
        self._channel_released.set()

    def _set_blocked(self, is_blocked: bool) -> None:
        self.is_blocked = is_blocked
        for listener in self._blocked_listeners:
            listener()

    async def _close_gracefully(self) -> None:
        # aio-pika's own `close` waits for a callback even when it is cancelled, and that callback
        # never runs if the event loop is shutting down.
        if self._control_connection and self._control_connection.transport:
            with contextlib.suppress(Exception):
                await self._control_connection.transport.connection.close()

    async def _perform_handshake(self, settings: BrokerSettings, url: URL, name: str) -> None:
        heartbeat = round(settings.effective_heartbeat)
        query = {"heartbeat": str(heartbeat), "name": name, "auth": url.query.get("auth", "plain")}
        self._control_connection = _ControlConnection(url.with_query(query))
        self._control_connection.kwargs["transport_factory"] = _TransportFactory(self, settings)
        await self._control_connection.connect(CONNECT_TIMEOUT)
        assert self._control_connection.transport
        aiormq_connection = self._control_connection.transport.connection
        self.frame_max = aiormq_connection.connection_tune.frame_max or _DEFAULT_FRAME_MAX
        self.channel_max = aiormq_connection.connection_tune.channel_max or _MAX_CHANNEL_NUMBER
        self.broker_product = str(aiormq_connection.server_properties.get("product", ""))
        aiormq_connection.closing.add_done_callback(self._on_control_connection_closed)
        self._inject_heartbeat(heartbeat, 0)

    def _on_control_connection_closed(self, closing: asyncio.Future[Any]) -> None:
        if not closing.cancelled():
            closing.exception()  # Marks the exception as retrieved.
        self.abort(BrokerError(PauseCause.UNREACHABLE, "the broker stopped responding"))

    def _inject_heartbeat(self, interval: float, previous_bytes_read: int) -> None:
        # aiormq closes a connection on which it receives no frame. Under load the broker sends no
        # heartbeats, and the frames of other channels bypass aiormq.
        if self.close_error is None:
            if self.bytes_read != previous_bytes_read or not self._is_reading:
                self._control_reader.feed_data(frames.HEARTBEAT_FRAME)
            self._heartbeat_timer = asyncio.get_running_loop().call_later(
                interval, self._inject_heartbeat, interval, self.bytes_read
            )

    def _write_data(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def _receive_data(self, data: bytes) -> None:
        self.bytes_read += len(data)
        batch: list[Message] = []  # Consecutive messages of one channel.
        for item in self._parser.receive_data(data):
            if batch and (type(item) is Frame or item.channel != batch[0].channel):
                self._dispatch_messages(batch)
                batch = []
            if type(item) is Message:
                batch.append(item)
            elif isinstance(item, Frame):
                self._dispatch_frame(item)
        if batch:
            self._dispatch_messages(batch)

    def _dispatch_messages(self, messages: list[Message]) -> None:
        if channel := self._channels.get(messages[0].channel):
            channel.receive_messages(messages)

    def _dispatch_frame(self, frame: Frame) -> None:
        if frame.channel:
            if channel := self._channels.get(frame.channel):
                channel.receive_frame(frame)
        elif frame.method_id in (MethodId.CONNECTION_BLOCKED, MethodId.CONNECTION_UNBLOCKED):
            self._set_blocked(frame.method_id == MethodId.CONNECTION_BLOCKED)
            self.on_blocked()
        elif frame.method_id == MethodId.CONNECTION_CLOSE:
            self._write_data(methods.encode_method_frame(0, MethodId.CONNECTION_CLOSE_OK))
            self.abort(BrokerError.from_close(*frames.decode_close(frame.payload)))
        else:
            self._control_reader.feed_data(frame.encode())


class _DemultiplexingProtocol(asyncio.StreamReaderProtocol):
    """Passes received bytes to the BrokerConnection, which forwards only channel 0 to aiormq."""

    def __init__(self, connection: BrokerConnection) -> None:
        super().__init__(connection._control_reader)
        self._connection = connection

    def data_received(self, data: bytes) -> None:
        try:
            self._connection._receive_data(data)
        except ProtocolError as error:
            self._abort_connection(f"the server sent invalid AMQP 0-9-1: {error}")
        except Exception as error:
            self._connection.abort(convert_exception(error))

    def eof_received(self) -> None:
        """Abort: AMQP has no half-open connections, and a reader at EOF accepts no heartbeat."""
        self._abort_connection("the connection was lost")

    def connection_lost(self, exc: Exception | None) -> None:
        detail = f": {exc}" if exc else ""
        self._abort_connection(f"the connection was lost{detail}")
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        """Ignore backpressure: publishers bound their own data, and heartbeats must not wait."""

    def resume_writing(self) -> None:
        """Do nothing, because writing is never paused."""

    def _abort_connection(self, text: str) -> None:
        self._connection.abort(BrokerError(PauseCause.UNREACHABLE, text))


class _TransportFactory(aiormq.TransportFactory):
    """Gives aiormq a stream that carries only channel 0."""

    def __init__(self, connection: BrokerConnection, settings: BrokerSettings) -> None:
        self._connection = connection
        self._settings = settings

    async def create(self, url: URL, **_: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        connection, reader = self._connection, self._connection._control_reader
        transport, protocol = await open_socket(
            self._settings, url, lambda: _DemultiplexingProtocol(connection)
        )
        connection._transport = transport
        return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


class ConnectionFactory:
    """Opens connections to the first node of the cluster that accepts one."""

    def __init__(self, settings: BrokerSettings) -> None:
        self.settings = settings
        self.endpoints = EndpointList(settings)
        self._connections: WeakSet[BrokerConnection] = WeakSet()

    def abort_connections(self) -> None:
        """Close the socket of every connection, including those that are in their handshake."""
        for connection in list(self._connections):
            connection.abort(BrokerError(PauseCause.UNREACHABLE, "the gate is stopping"))

    async def open_connection(self, purpose: str) -> BrokerConnection:
        """Open a connection whose name includes `purpose`. Raises BrokerError."""

        async def connect_and_count_failure(url: URL) -> BrokerConnection:
            try:
                return await self._connect_to_node(url, f"amqp-gate {purpose} on {gethostname()}")
            except BrokerError as error:
                metrics.CONNECT_FAILURES.get_series(error.cause).value += 1
                raise

        return await self.endpoints.connect_with_failover(connect_and_count_failure)

    async def _connect_to_node(self, url: URL, name: str) -> BrokerConnection:
        user = self.settings.username or url.user or "guest"
        login_url = url.with_user(user).with_password(read_password(self.settings, url))
        connection = BrokerConnection(user)
        self._connections.add(connection)
        try:
            await connection._perform_handshake(self.settings, login_url, name)
        except BaseException as error:
            reported_error = connection.close_error
            if reported_error is None or isinstance(error, TimeoutError):
                reported_error = BrokerError(PauseCause.UNREACHABLE, describe_connect_error(error))
            connection.abort(reported_error)
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            is_login_refused = isinstance(error, aiormq.AuthenticationError) or (
                reported_error.reply_code in (ReplyCode.ACCESS_REFUSED, ReplyCode.NOT_ALLOWED)
            )
            cause = PauseCause.LOGIN_REFUSED if is_login_refused else PauseCause.UNREACHABLE
            raise BrokerError(cause, f"{get_host_and_port(url)}: {reported_error}") from None
        return connection
