"""Runs the amqp-gate command with a shutdown step that blocks the event loop indefinitely."""

import threading

from proxy.cli.main import main
from proxy.relay.component import RelayComponent

if __name__ == "__main__":
    RelayComponent.stop = lambda *_: threading.Event().wait()
    main()
