"""Drives a ProxySession without sockets. The test supplies the client's and the broker's bytes."""

import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

from proxy.amqp.constants import MethodId
from proxy.amqp.parser import FrameParser
from proxy.config.loader import load_settings
from proxy.edge.protocol.guards import Guard, GuardIndex
from proxy.edge.protocol.session import ProxySession
from proxy.validation_service.service import ValidationService
from testkit import raw_amqp_client
from testkit.raw_amqp_client import encode_long_string, encode_properties, encode_short_string
from tests.environment import ORDER_SCHEMA, BrokerEnvironment


def encode_method(channel, method_id, arguments=b""):
    """Encode a method frame with the test kit's encoder, which is independent of the gate's."""
    return raw_amqp_client.encode_method(channel, *divmod(method_id, 1 << 16), arguments)


def encode_start_ok(mechanism=b"PLAIN", response=b"\0guest\0guest"):
    arguments = (
        encode_long_string(b"")
        + encode_short_string(mechanism)
        + encode_long_string(response)
        + encode_short_string(b"en")
    )
    return encode_method(0, MethodId.CONNECTION_START_OK, arguments)


ORDER_PROPERTIES = encode_properties(type=b"order.created")
START_FRAME = encode_method(
    0,
    MethodId.CONNECTION_START,
    b"\0\x09" + b"".join(map(encode_long_string, (b"", b"EXTERNAL ANONYMOUS PLAIN", b"en"))),
)
OPEN_OK_FRAME = encode_method(0, MethodId.CONNECTION_OPEN_OK, b"\0")
CLIENT_HANDSHAKE = (
    encode_start_ok()
    + encode_method(0, MethodId.CONNECTION_TUNE_OK, struct.pack(">HIH", 2047, 131072, 0))
    + encode_method(0, MethodId.CONNECTION_OPEN, b"\x01/\0\0")
)


class FakeDeadLetterSink:
    """Records the submitted dead letters instead of publishing them."""

    is_full = is_paused = False

    def __init__(self):
        self.dead_letters = []
        self.submit_dead_letter = self.dead_letters.append


class SessionDriver:
    """Creates sessions with the given guards, and acts as their SessionHost."""

    def __init__(self, *guards):
        with tempfile.TemporaryDirectory() as directory:
            unused_broker = SimpleNamespace(url="amqp://127.0.0.1/", http_port=0)
            environment = BrokerEnvironment(unused_broker, "", Path(directory))
            environment.write_schema("order.created", ORDER_SCHEMA)
            self._settings = load_settings(environment.write_settings(edge={"guards": guards}))
            self._validation_service = ValidationService(self._settings)

    def get_time(self):
        return 0.0

    def schedule_processing(self):
        pass

    def create_session(self, **options):
        """Return a new session that has received connection.start."""
        self.sink = FakeDeadLetterSink()
        guard_index = GuardIndex(
            Guard(settings, self._validation_service, self.sink)
            for settings in self._settings.guards
        )
        self.session = ProxySession(self, guard_index, "/", 1 << 20, **options)
        self.session.receive_broker_data(START_FRAME)
        return self.session

    def open_session(self):
        """Return a new session that has completed the handshake."""
        self.create_session().receive_client_data(CLIENT_HANDSHAKE)
        self.session.receive_broker_data(OPEN_OK_FRAME)
        self.discard_output()
        return self.session

    def read_client_output(self):
        return _parse_and_clear(self.session.context.client_output)

    def read_broker_output(self):
        return _parse_and_clear(self.session.context.broker_output)

    def discard_output(self):
        self.read_client_output()
        self.read_broker_output()


def _parse_and_clear(chunks):
    data = b"".join(chunks)
    chunks.clear()
    return FrameParser().receive_data(data)
