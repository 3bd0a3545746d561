"""The broker calls of `dlq list` on a quorum queue, without any inspection of the messages.

Usage: python -m bench.peers.bare_dlq_list URL QUEUE. Prints the number of rotated messages.

It omits the calls that `dlq list` makes once to check the queue type and the publish permission.
"""

import struct
import sys

from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_frame,
    encode_long_string,
    encode_method,
    encode_short_string,
)

_MAX_BATCH_SIZE = 1000
_BATCH_GROWTH_FACTOR = 8
_CONSUMER_CHANNEL = 2
_CONSUMER_TAG = encode_short_string(b"bare")
_PASSIVE, _EXCLUSIVE = b"\x01", b"\x04"
_EMPTY_TABLE = encode_long_string(b"")
_COMMIT_OK = struct.pack(">HH", 90, 21)


def _call_method(
    client: RawAmqpClient, class_id: int, method_id: int, arguments: bytes = b""
) -> bytes:
    """Return the reply, skipping that of an earlier tx.commit, for which nothing waits."""
    reply = client.call_method(encode_method(_CONSUMER_CHANNEL, class_id, method_id, arguments))
    return client.read_payload() if reply == _COMMIT_OK else reply


def _declare_queue(client: RawAmqpClient, queue: bytes, flags: bytes) -> int:
    """Return the depth of `queue`."""
    arguments = b"\0\0" + encode_short_string(queue) + flags + _EMPTY_TABLE
    return int.from_bytes(_call_method(client, 50, 10, arguments)[-8:-4])


def _read_copy(client: RawAmqpClient, publish_method: bytes) -> bytes:
    """Read one delivery, and return the frames that publish its content."""
    client.read_payload()  # basic.deliver
    header = client.read_payload()
    frames, missing_size = publish_method + encode_frame(2, 1, header), int.from_bytes(header[4:12])
    while missing_size:
        fragment = client.read_payload()
        frames += encode_frame(3, 1, fragment)
        missing_size -= len(fragment)
    return frames


def rotate_queue(url: str, queue: bytes) -> int:
    """Republish each message to the tail of `queue`, and return the number of messages."""
    address = b"\0\0" + encode_short_string(queue)
    mandatory_publish = encode_method(1, 60, 40, b"\0\0\0" + encode_short_string(queue) + b"\x01")
    with RawAmqpClient(url) as consumer, RawAmqpClient(url) as publisher:
        _call_method(consumer, 20, 10, b"\0")  # channel.open
        _declare_queue(consumer, b"amqp-gate.%b.lock" % queue, _EXCLUSIVE)
        depth = _declare_queue(consumer, queue, _PASSIVE)
        _call_method(consumer, 90, 10)  # tx.select
        rotated_count, batch_size = 0, 1
        while batch_size := min(batch_size, _MAX_BATCH_SIZE, depth - rotated_count):
            _call_method(consumer, 60, 10, struct.pack(">IHB", 0, batch_size, 0))  # basic.qos
            _call_method(consumer, 60, 20, address + _CONSUMER_TAG + b"\0" + _EMPTY_TABLE)
            copies = [_read_copy(consumer, mandatory_publish) for _ in range(batch_size)]
            _call_method(consumer, 60, 30, _CONSUMER_TAG + b"\0")  # basic.cancel
            publisher.publish_confirmed(copies)
            rotated_count += batch_size
            consumer.socket.sendall(
                encode_method(_CONSUMER_CHANNEL, 60, 80, struct.pack(">QB", rotated_count, 1))
                + encode_method(_CONSUMER_CHANNEL, 90, 20)  # basic.ack and tx.commit
            )
            batch_size *= _BATCH_GROWTH_FACTOR
        _call_method(consumer, 20, 40, struct.pack(">HBHH", 200, 0, 0, 0))  # channel.close
    return rotated_count


if __name__ == "__main__":
    print(rotate_queue(sys.argv[1], sys.argv[2].encode()))
