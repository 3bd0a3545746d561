"""TCP ports on loopback."""

import os
import random
import socket

_random = random.SystemRandom()
_allocated_ports: set[int] = set()


def find_free_port() -> int:
    """Return an unused port from the range of this pytest worker.

    The ranges are below the ephemeral range, so that no outgoing connection takes the port before
    the caller binds it.
    """
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw7")[2:]) % 8
    while True:
        port = 10_000 + 2_700 * worker_index + _random.randrange(2_700)
        if port not in _allocated_ports:
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", port))
                except OSError:
                    continue
            _allocated_ports.add(port)
            return port


def is_listening(port: int) -> bool:
    """Return whether a server accepts connections on `port`."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
