"""Proxies the handshake, and refuses logins that would use the gate's identity. No I/O."""

import contextlib
from struct import Struct

from proxy.amqp import field_tables
from proxy.amqp.constants import FrameType, MethodId, ReplyCode
from proxy.amqp.frames import Frame, ProtocolError
from proxy.amqp.methods import decode_string
from proxy.edge.protocol.context import SessionContext
from proxy.validation.attribution import MAX_PRODUCER_LENGTH, ClientIdentity
from proxy.validation.locators import convert_to_text

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
ACCEPTED_PROTOCOL_HEADERS = (PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")
"""Older clients send the second header, which RabbitMQ also treats as AMQP 0-9-1."""

_MIN_FRAME_MAX = 4096
_TUNE_PAYLOAD = Struct(">IHIH")


class LoginRefusedError(Exception):
    """The gate refuses the client's mechanism, user or virtual host."""

    def __init__(self, reply_code: ReplyCode, reply_text: str) -> None:
        super().__init__(f"{reply_code.name} - {reply_text}")
        self.reply_code = reply_code


class Handshake:
    """Checks and forwards the frames from connection.start to connection.open."""

    def __init__(
        self, context: SessionContext, vhost: str, is_remote_client_via_loopback: bool
    ) -> None:
        """`is_remote_client_via_loopback`: the broker sees a remote client as a local one."""
        self.heartbeat_timeout = 0
        self._context = context
        self._vhost = vhost
        self._is_remote_client_via_loopback = is_remote_client_via_loopback
        # EXTERNAL would log the client in with the gate's certificate, and ANONYMOUS as guest.
        self._allowed_mechanisms = [b"PLAIN", b"AMQPLAIN"]
        if not is_remote_client_via_loopback:
            self._allowed_mechanisms.append(b"ANONYMOUS")
        self._expected_methods = [
            MethodId.CONNECTION_START_OK,
            MethodId.CONNECTION_TUNE_OK,
            MethodId.CONNECTION_OPEN,
        ]

    def forward_broker_frame(self, frame: Frame) -> None:
        """Forward a channel 0 frame to the client, offering only the allowed mechanisms."""
        context, payload = self._context, frame.payload
        if frame.method_id == MethodId.CONNECTION_START:
            _, start = decode_string(payload, 6, 4)
            offered, end = decode_string(payload, start, 4)
            allowed = b" ".join(
                name for name in offered.split() if name in self._allowed_mechanisms
            )
            payload = payload[:start] + len(allowed).to_bytes(4) + allowed + payload[end:]
        elif frame.method_id == MethodId.CONNECTION_TUNE:
            context.channel_max = _decode_tune(payload)[0] or context.channel_max
        context.client_output.append(Frame(frame.frame_type, 0, payload).encode())

    def forward_client_frame(self, frame: Frame) -> None:
        """Forward a handshake frame to the broker. Raises LoginRefusedError or ProtocolError."""
        context, payload = self._context, frame.payload
        if frame.channel or [frame.method_id] != self._expected_methods[:1]:
            raise ProtocolError(f"unexpected frame on channel {frame.channel} during the handshake")
        del self._expected_methods[0]
        if frame.method_id == MethodId.CONNECTION_START_OK:
            client_properties, offset = decode_string(payload, 4, 4)
            mechanism, offset = decode_string(payload, offset)
            response = decode_string(payload, offset, 4)[0]
            self._check_login(mechanism, response)
            context.consumer_identity = _read_identity(client_properties, mechanism, response)
            context.publisher_identity = context.consumer_identity._replace(is_publisher=True)
        elif frame.method_id == MethodId.CONNECTION_TUNE_OK:
            channel_max, frame_max, self.heartbeat_timeout = _decode_tune(payload)
            context.frame_max = max(frame_max or context.frame_max, _MIN_FRAME_MAX)
            if 0 < channel_max < context.channel_max:
                # Reserve one more channel than the client will use, for permission checks.
                context.channel_max = channel_max + 1
                payload = _TUNE_PAYLOAD.pack(
                    frame.method_id, context.channel_max, frame_max, self.heartbeat_timeout
                )
        elif decode_string(payload, 4)[0] != self._vhost.encode():
            raise LoginRefusedError(
                ReplyCode.NOT_ALLOWED, f"this amqp-gate serves only vhost {self._vhost!r}"
            )
        context.broker_output.append(Frame(FrameType.METHOD, 0, payload).encode())

    def _check_login(self, mechanism: bytes, response: bytes) -> None:
        if mechanism not in self._allowed_mechanisms:
            raise LoginRefusedError(
                ReplyCode.ACCESS_REFUSED,
                "amqp-gate requires a user name and password (mechanism PLAIN or AMQPLAIN)",
            )
        if self._is_remote_client_via_loopback and b"guest" in _read_user_names(
            mechanism, response
        ):
            raise LoginRefusedError(
                ReplyCode.ACCESS_REFUSED, "user 'guest' can only connect via localhost"
            )


def _find_table_values(table: bytes, key: bytes) -> list[object]:
    entries = field_tables.split_table(table)
    return [field_tables.decode_value(value) for name, value in entries if name == key]


def _read_user_names(mechanism: bytes, response: bytes) -> list[object]:
    """Return the names in a SASL response. For PLAIN, the second is the one that logs in."""
    if mechanism == b"PLAIN":
        return list(response.split(b"\0")[:2])
    return _find_table_values(response, b"LOGIN") if mechanism == b"AMQPLAIN" else []


def _read_identity(client_properties: bytes, mechanism: bytes, response: bytes) -> ClientIdentity:
    """Return the login and the connection name. A malformed table is the broker's to refuse."""

    def get_name(values: list[object]) -> str:
        return (convert_to_text(values[0]) or "")[:MAX_PRODUCER_LENGTH] if values else ""

    login = connection_name = ""
    with contextlib.suppress(ProtocolError):
        user_names = _read_user_names(mechanism, response)
        login = get_name(user_names[1:] if mechanism == b"PLAIN" else user_names)
        connection_name = get_name(_find_table_values(client_properties, b"connection_name"))
    return ClientIdentity(login, connection_name)


def _decode_tune(payload: bytes) -> tuple[int, ...]:
    """Return channel_max, frame_max and heartbeat from connection.tune or connection.tune-ok."""
    if len(payload) != _TUNE_PAYLOAD.size:
        raise ProtocolError(
            f"the tune method has {len(payload)} bytes, expected {_TUNE_PAYLOAD.size}"
        )
    return _TUNE_PAYLOAD.unpack(payload)[1:]
