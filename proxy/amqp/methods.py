"""Encoders and decoders for AMQP methods.

A function returns a method payload unless its docstring states that it returns a frame.
"""

from collections.abc import Mapping

from proxy.amqp.constants import FrameType, MethodId, ReplyCode
from proxy.amqp.field_tables import encode_table
from proxy.amqp.frames import SETTLEMENT, Frame, Message, ProtocolError, encode_short_string

type Arguments = Mapping[str, bool | int | float | str]

_METHOD_FRAME = int(FrameType.METHOD)
_BASIC_REJECT = int(MethodId.BASIC_REJECT)
_RESERVED = b"\x00\x00"


def _encode_method(method_id: MethodId, *fields: bytes | str) -> bytes:
    """Join `fields` after the method id. A `str` is encoded as a short string."""
    return method_id.to_bytes(4) + b"".join(
        encode_short_string(field.encode()) if isinstance(field, str) else field for field in fields
    )


def _encode_flags(*flags: bool) -> bytes:
    return bytes((sum(flag << index for index, flag in enumerate(flags)),))


def _encode_reply(reply_code: int, reply_text: str) -> bytes:
    # Some clients drop the connection if the text is truncated inside a UTF-8 sequence.
    truncated_text = reply_text.encode(errors="replace")[:255].decode(errors="ignore")
    return reply_code.to_bytes(2) + encode_short_string(truncated_text.encode())


CHANNEL_OPEN = _encode_method(MethodId.CHANNEL_OPEN, "")
CHANNEL_CLOSE = _encode_method(
    MethodId.CHANNEL_CLOSE, _encode_reply(ReplyCode.SUCCESS, ""), bytes(4)
)
CHANNEL_CLOSE_OK = _encode_method(MethodId.CHANNEL_CLOSE_OK)
BASIC_GET_EMPTY = _encode_method(MethodId.BASIC_GET_EMPTY, "")
CONFIRM_SELECT = _encode_method(MethodId.CONFIRM_SELECT, _encode_flags(False))
TX_SELECT = _encode_method(MethodId.TX_SELECT)
TX_COMMIT = _encode_method(MethodId.TX_COMMIT)
TX_COMMIT_OK = _encode_method(MethodId.TX_COMMIT_OK)
TX_ROLLBACK = _encode_method(MethodId.TX_ROLLBACK)


def encode_method_frame(channel: int, method_id: int, arguments: bytes = b"") -> bytes:
    """Return a method frame with the already encoded `arguments`."""
    return Frame(_METHOD_FRAME, channel, method_id.to_bytes(4) + arguments).encode()


def encode_close_frame(
    channel: int, reply_code: int, reply_text: str, failed_method_id: int = 0
) -> bytes:
    """Return a channel.close frame, or a connection.close frame if `channel` is 0."""
    method_id = MethodId.CHANNEL_CLOSE if channel else MethodId.CONNECTION_CLOSE
    arguments = _encode_reply(reply_code, reply_text) + failed_method_id.to_bytes(4)
    return encode_method_frame(channel, method_id, arguments)


def encode_exchange_declare(
    name: str,
    exchange_type: str,
    arguments: Arguments,
    *,
    passive: bool = False,
    internal: bool = False,
) -> bytes:
    """Encode exchange.declare for a durable exchange."""
    flags = _encode_flags(passive, True, False, internal)
    return _encode_method(
        MethodId.EXCHANGE_DECLARE, _RESERVED, name, exchange_type, flags, encode_table(arguments)
    )


def encode_exchange_delete(name: str) -> bytes:
    """Encode exchange.delete, which also deletes the exchange's bindings."""
    return _encode_method(MethodId.EXCHANGE_DELETE, _RESERVED, name, _encode_flags())


def encode_queue_declare(
    name: str, arguments: Arguments, *, passive: bool = False, exclusive: bool = False
) -> bytes:
    """Encode queue.declare. The queue is durable unless it is `exclusive`."""
    flags = _encode_flags(passive, not exclusive, exclusive)
    return _encode_method(MethodId.QUEUE_DECLARE, _RESERVED, name, flags, encode_table(arguments))


def encode_queue_bind(queue: str, exchange: str, routing_key: str, arguments: Arguments) -> bytes:
    """Encode queue.bind."""
    table = encode_table(arguments)
    return _encode_method(
        MethodId.QUEUE_BIND, _RESERVED, queue, exchange, routing_key, _encode_flags(), table
    )


def encode_queue_unbind(queue: str, exchange: str, routing_key: str, arguments: Arguments) -> bytes:
    """Encode queue.unbind."""
    table = encode_table(arguments)
    return _encode_method(MethodId.QUEUE_UNBIND, _RESERVED, queue, exchange, routing_key, table)


def encode_basic_qos(prefetch_count: int) -> bytes:
    """Encode basic.qos for each later consumer of the channel.

    The global flag is never set: a quorum queue closes the connection if it is.
    """
    return _encode_method(MethodId.BASIC_QOS, bytes(4), prefetch_count.to_bytes(2), _encode_flags())


def encode_basic_consume(
    queue: str, consumer_tag: str, arguments: Arguments | None = None
) -> bytes:
    """Encode basic.consume with manual acknowledgements."""
    table = encode_table(arguments or {})
    return _encode_method(
        MethodId.BASIC_CONSUME, _RESERVED, queue, consumer_tag, _encode_flags(), table
    )


def encode_basic_cancel(consumer_tag: str) -> bytes:
    """Encode basic.cancel."""
    return _encode_method(MethodId.BASIC_CANCEL, consumer_tag, _encode_flags())


def encode_basic_return(message: Message, reply_code: int, reply_text: str) -> bytes:
    """Encode basic.return with the exchange and routing key of `message`."""
    return _encode_method(
        MethodId.BASIC_RETURN,
        _encode_reply(reply_code, reply_text),
        encode_short_string(message.exchange),
        encode_short_string(message.routing_key),
    )


def decode_message_count(queue_declare_ok: bytes) -> int:
    """Return the message count in a queue.declare-ok payload."""
    return int.from_bytes(queue_declare_ok[-8:-4])


def decode_string(payload: bytes, offset: int, length_size: int = 1) -> tuple[bytes, int]:
    """Return the string whose length prefix is at `offset`, and the offset after the string.

    `length_size` is 1 for a short string, and 4 for a long string or a field table.
    """
    start = offset + length_size
    end = start + int.from_bytes(payload[offset:start])
    if end > len(payload):
        raise ProtocolError("a method frame is truncated")
    return payload[start:end], end


def decode_flags(payload: bytes, offset: int) -> int:
    """Return the byte of bit flags at `offset`."""
    if offset >= len(payload):
        raise ProtocolError("a method frame is truncated")
    return payload[offset]


def replace_flags(frame: Frame, offset: int, flags: int) -> bytes:
    """Return `frame`, encoded, with the payload byte at `offset` replaced by `flags`."""
    payload = frame.payload[:offset] + bytes((flags,)) + frame.payload[offset + 1 :]
    return Frame(frame.frame_type, frame.channel, payload).encode()


def replace_delivery_tag(frame: Frame, delivery_tag: int, multiple: bool) -> bytes:
    """Return an ack, nack or reject frame, encoded, with another tag and `multiple` flag.

    basic.reject has no `multiple` flag, so its flags are unchanged.
    """
    method_id, _, flags = SETTLEMENT.unpack_from(frame.payload)
    if method_id != _BASIC_REJECT:
        flags = flags & ~1 | multiple
    payload = SETTLEMENT.pack(method_id, delivery_tag, flags)
    return Frame(_METHOD_FRAME, frame.channel, payload).encode()
