"""A producer and a consumer in one thread, which only count frames."""

import select
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter, sleep

from bench.workloads import EncodedPublish
from testkit import raw_amqp_client

_unpack_frame_header = struct.Struct(">BHI").unpack_from
_unpack_confirm = struct.Struct(">QB").unpack_from
TIMEOUT = 60


class MessageCountError(Exception):
    """The number of messages received differs from the number published."""


class _Client(raw_amqp_client.RawAmqpClient):
    _partial_frame = b""

    def read_methods(self) -> list[bytes]:
        """Read once and return the method frames. Content frames are skipped."""
        if not (data := self.socket.recv(2**18)):
            raise ConnectionError("the connection was closed")
        data, offset, payloads = self._partial_frame + data, 0, []
        while offset + 7 <= len(data):
            frame_type, _, size = _unpack_frame_header(data, offset)
            if offset + size + 8 > len(data):
                break
            if frame_type == 1:
                payloads.append(data[offset + 7 : offset + 7 + size])
            offset += size + 8
        self._partial_frame = data[offset:]
        return payloads


class Producer(_Client):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.sent: list[float] = []
        self.confirmed = 0
        """Every publish up to this one is confirmed."""
        self._confirmed_out_of_order: set[int] = set()

    def send_publishes(self, publishes: Sequence[EncodedPublish]) -> None:
        self.sent += [perf_counter()] * len(publishes)
        self.socket.sendall(b"".join([publish.frames for publish in publishes]))

    def handle_readable(self) -> None:
        for method in self.read_methods():
            if method[:4] != b"\0\x3c\0\x50":
                raise MessageCountError(f"a publish was answered with {method!r}")
            number, multiple = _unpack_confirm(method, 4)
            if multiple:
                self.confirmed = max(self.confirmed, number)
            else:
                self._confirmed_out_of_order.add(number)
            while self.confirmed + 1 in self._confirmed_out_of_order:
                self.confirmed += 1


class Consumer(_Client):
    def __init__(self, url: str, queue: str) -> None:
        super().__init__(url)
        self.arrived: list[float] = []
        self.call_method(raw_amqp_client.encode_method(1, 60, 10, struct.pack(">IHB", 0, 1000, 0)))
        no_wait = (
            b"\0\0"
            + raw_amqp_client.encode_short_string(queue.encode())
            + raw_amqp_client.encode_short_string(b"c")
            + b"\x08"
            + raw_amqp_client.encode_long_string(b"")
        )
        self.socket.sendall(raw_amqp_client.encode_method(1, 60, 20, no_wait))

    def handle_readable(self) -> None:
        if methods := self.read_methods():
            if any(method[:4] != b"\0\x3c\0\x3c" for method in methods):
                raise MessageCountError(f"a consumer was sent {methods[-1]!r}")
            self.arrived += [perf_counter()] * len(methods)
            self.socket.sendall(
                raw_amqp_client.encode_method(1, 60, 80, methods[-1][6:14] + b"\x01")
            )

    def cancel_consumer(self) -> None:
        """Cancel first: a closed channel drops the acks that its queue has not yet received."""
        self.socket.sendall(
            raw_amqp_client.encode_method(
                1, 60, 30, raw_amqp_client.encode_short_string(b"c") + b"\0"
            )
        )
        while not (methods := self.read_methods()):
            pass
        if methods[0][:4] != b"\0\x3c\0\x1f":
            raise MessageCountError("more messages arrived than were published")
        sleep(0.05)


def run_load(
    publishes: Sequence[EncodedPublish],
    *,
    publish_url: str | None = None,
    source: tuple[str, str] | None = None,
    max_unconfirmed: int = 1000,
    interval: float = 0,
) -> tuple[list[float], list[float]]:
    """Publish to `publish_url`, consume from `source` (a URL and a queue), or both.

    Return the send times and the arrival times, once every message is confirmed and has arrived.
    With `interval`, publish one message every `interval` seconds.
    """
    total = len(publishes)
    with ExitStack() as stack:
        consumer = stack.enter_context(Consumer(*source)) if source else None
        producer = stack.enter_context(Producer(publish_url)) if publish_url else None
        clients = {client.socket: client for client in (consumer, producer) if client}
        sent, arrived = producer.sent if producer else [], consumer.arrived if consumer else []
        start = perf_counter()
        while (producer and producer.confirmed < total) or (consumer and len(arrived) < total):
            timeout = TIMEOUT
            if producer and len(sent) < (
                allowed := min(total, producer.confirmed + max_unconfirmed)
            ):
                if not interval:
                    producer.send_publishes(publishes[len(sent) : allowed])
                elif (timeout := max(0, start + len(sent) * interval - perf_counter())) == 0:
                    producer.send_publishes(publishes[len(sent) : len(sent) + 1])
            readable = select.select(list(clients), [], [], timeout)[0]
            if not readable and timeout == TIMEOUT:
                raise MessageCountError(
                    f"of {total} messages, {len(sent)} were published and {len(arrived)} arrived"
                )
            for ready_socket in readable:
                clients[ready_socket].handle_readable()
        if consumer:
            consumer.cancel_consumer()
    if len(arrived) > total:
        raise MessageCountError(f"{total} messages were published and {len(arrived)} arrived")
    return sent, arrived
