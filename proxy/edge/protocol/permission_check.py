"""Checks whether the broker would have accepted a publish from this client. No I/O.

The gate writes dead letters as its own user. Without this check, a client could get a message that
it may not publish into a dead-letter queue, from where an operator could replay it. The check is a
dry run: a publish in a transaction that is rolled back, on an unused channel of the client's own
connection.
"""

from collections.abc import Generator

from cachetools import TTLCache

from proxy.amqp.constants import FrameType, MethodId, ReplyCode
from proxy.amqp.frames import (
    Frame,
    Message,
    append_message_frames,
    decode_close,
    encode_basic_publish,
)
from proxy.amqp.methods import CHANNEL_CLOSE, encode_method_frame
from proxy.amqp.properties import ROUTING_HEADERS, Properties
from proxy.edge.protocol.context import BLOCK_CONNECTION, ProxyChannel, SessionContext

PERMISSION_CACHE_TTL = 5.0
_PERMISSION_CACHE_SIZE = 256

type CloseReason = tuple[int, str]
"""The reply code and reply text of a channel.close."""
type _Probe = tuple[bytes, bytes]
"""The method payload and the properties of a dry-run publish."""


class PublishPermissionCheck:
    """Runs dry-run publishes on one client connection, and caches the successful ones."""

    def __init__(self, context: SessionContext) -> None:
        self.probe_channel_number: int | None = None
        """The channel of the running check. Pass its frames to `receive_frame`."""
        self._context = context
        self._received_frames: dict[int, Frame] = {}
        self._accepted_body_sizes: TTLCache[_Probe, int] = TTLCache(
            _PERMISSION_CACHE_SIZE, PERMISSION_CACHE_TTL, context.host.get_time
        )

    def receive_frame(self, frame: Frame) -> None:
        """Record a frame that the broker sent on the probe channel."""
        self._received_frames[frame.method_id] = frame

    def clear_cache(self) -> None:
        """Discard the cached results, because the client's permissions may have changed."""
        self._accepted_body_sizes.clear()

    def check_publish(
        self, channel: ProxyChannel, message: Message
    ) -> Generator[bool, None, CloseReason | None]:
        """Return why the broker would refuse `message`, or None if it would accept it.

        The client's frames are queued meanwhile, so the client cannot open the probe channel.
        """
        context = self._context
        cache, probe, body_size = (
            self._accepted_body_sizes,
            _build_probe(message),
            len(message.body),
        )
        if body_size <= cache.get(probe, -1):
            return None

        # The broker runs channels concurrently, and `channel` may still be declaring the exchange.
        # A channel.flow round trip waits until the broker has processed its earlier methods.
        channel.pending_flow_count += 1
        context.broker_output.append(
            encode_method_frame(channel.number, MethodId.CHANNEL_FLOW, b"\x01")
        )
        while channel.pending_flow_count and not channel.state.is_closed:
            yield BLOCK_CONNECTION
        if channel.state.is_closed:
            return 0, ""
        for channel_number in range(context.channel_max, 0, -1):
            if channel_number not in context.channels:
                break
        else:
            return (
                ReplyCode.PRECONDITION_FAILED,
                "PRECONDITION_FAILED - amqp-gate needs one free channel, and all are in use",
            )

        self.probe_channel_number = channel_number
        close_reason = yield from self._publish_probe(channel_number, probe, body_size)
        self.probe_channel_number = None
        if close_reason is None:
            cache[probe] = body_size
        return close_reason

    def _publish_probe(
        self, channel_number: int, probe: _Probe, body_size: int
    ) -> Generator[bool, None, CloseReason | None]:
        output, received_frames = self._context.broker_output, self._received_frames
        received_frames.clear()
        output.append(encode_method_frame(channel_number, MethodId.CHANNEL_OPEN, b"\x00"))
        output.append(encode_method_frame(channel_number, MethodId.TX_SELECT))
        append_message_frames(
            output, channel_number, *probe, bytes(body_size), self._context.frame_max
        )
        output.append(encode_method_frame(channel_number, MethodId.TX_ROLLBACK))
        while not received_frames.keys() & {MethodId.TX_ROLLBACK_OK, MethodId.CHANNEL_CLOSE}:
            yield BLOCK_CONNECTION
        if close_frame := received_frames.get(MethodId.CHANNEL_CLOSE):
            output.append(encode_method_frame(channel_number, MethodId.CHANNEL_CLOSE_OK))
            return decode_close(close_frame.payload)
        output.append(Frame(FrameType.METHOD, channel_number, CHANNEL_CLOSE).encode())
        while MethodId.CHANNEL_CLOSE_OK not in received_frames:
            yield BLOCK_CONNECTION
        return None


def _build_probe(message: Message) -> _Probe:
    """Reduce the method and properties of `message` to the fields that the broker checks.

    Two kinds of routing take effect immediately, even in a transaction: Direct Reply-to on
    RabbitMQ 3, and the recent-history exchange. The first needs the default exchange, where the
    broker checks no routing key, so the probe omits the key there. A header disables the second.
    """
    checks_routing_key = bool(message.exchange)
    properties = Properties(message.properties)
    fields = properties.fields
    properties.fields = {name: fields[name] for name in ("user_id", "expiration") if name in fields}
    properties.drop_headers(lambda name: not (checks_routing_key and name in ROUTING_HEADERS))
    properties.headers = [*(properties.headers or ()), (b"x-recent-history-no-store", b"t\x01")]
    routing_key = message.routing_key if checks_routing_key else b""
    return encode_basic_publish(message.exchange, routing_key, mandatory=False), properties.encode()
