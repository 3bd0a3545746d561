"""A TCP proxy on loopback that can close its connections, or drop or rewrite their traffic."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Self

from testkit.frame_rewriter import FrameRewriter
from testkit.ports import find_free_port


class TcpProxy:
    def __init__(
        self,
        target_port: int,
        create_rewriter: Callable[[socket.socket, socket.socket], FrameRewriter] | None = None,
    ) -> None:
        """`create_rewriter`, usually a FrameRewriter subclass, is called for each connection."""
        self._create_rewriter = create_rewriter
        self.port = find_free_port()
        self._target = ("127.0.0.1", target_port)
        self._sockets: dict[socket.socket, bytes] = {}
        """Each open socket, with the first bytes that it received."""
        self._dropped_sockets: set[socket.socket] = set()
        self._listener: socket.socket | None = None

    def __enter__(self) -> Self:
        self.start_listening()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_listening()

    def start_listening(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(
            target=self._accept_connections, args=[self._listener], daemon=True
        ).start()

    def stop_listening(self) -> None:
        """Close the open connections and refuse new ones."""
        if self._listener:
            _shut_down_socket(self._listener)
            self._listener.close()
            self._listener = None
        self.close_connections()

    def close_connections(self) -> None:
        for connection in list(self._sockets):
            _shut_down_socket(connection)

    def close_dropped_connections(self) -> None:
        """Close both ends of the connections whose traffic is dropped, as a TCP timeout would."""
        for connection in self._dropped_sockets:
            _shut_down_socket(connection)

    def drop_traffic(self, name: bytes = b"") -> None:
        """Discard all further data on the open connections. New connections are unaffected.

        With `name`, discard only the data from clients whose handshake contains it.
        """
        self._dropped_sockets = {
            source for source, handshake in self._sockets.copy().items() if name in handshake
        }

    def _accept_connections(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                try:
                    upstream = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                rewriter = self._create_rewriter and self._create_rewriter(client, upstream)
                for source, sink in ((client, upstream), (upstream, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets[source] = b""
                    threading.Thread(
                        target=self._forward_data, args=[source, sink, rewriter], daemon=True
                    ).start()

    def _forward_data(
        self, source: socket.socket, sink: socket.socket, rewriter: FrameRewriter | None
    ) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if len(self._sockets[source]) < 1024:
                    self._sockets[source] += data[:1024]
                if source in self._dropped_sockets:
                    continue
                if rewriter:
                    rewriter.receive_data(source, data)
                else:
                    sink.sendall(data)
        if source not in self._dropped_sockets:
            _shut_down_socket(sink)
        del self._sockets[source]
        source.close()


def _shut_down_socket(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
