"""A producer and consumers that reconnect after each fault and record every message number."""

import contextlib
import itertools
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

from testkit.raw_amqp_client import (
    RawAmqpClient,
    encode_method,
    encode_properties,
    encode_publish,
    encode_short_string,
)

BATCH_SIZE = 500
_ACK_INTERVAL = 200
_PROPERTIES = encode_properties(type=b"order.created", delivery_mode=b"\x02")


def is_invalid(number: int) -> bool:
    return number % 17 == 5


def get_key(number: int) -> bytes:
    return b"k%d" % (number // 10 % 50)


def count_reordered(first_arrivals: Iterable[int]) -> int:
    """Return how many numbers arrived after a higher number of the same key."""
    highest_numbers: dict[bytes, int] = {}
    reordered_count = 0
    for number in first_arrivals:
        key = get_key(number)
        highest_numbers[key] = max(number, highest_numbers.get(key, 0))
        reordered_count += number < highest_numbers[key]
    return reordered_count


def build_body(number: int) -> bytes:
    return b'{"id":%d%b}' % (number, b"" if is_invalid(number) else b',"amount":9.5')


class _ReconnectingClient(threading.Thread):
    def __init__(self, urls: list[str]) -> None:
        super().__init__(daemon=True)
        self.stop_event = threading.Event()
        self.is_paused = False
        self._urls = itertools.cycle(urls)

    def run(self) -> None:
        while not self.stop_event.is_set():
            if not self.is_paused:
                with (
                    contextlib.suppress(OSError),
                    RawAmqpClient(next(self._urls), timeout=15) as client,
                ):
                    self.use_connection(client)
            time.sleep(0.1)

    def use_connection(self, client: RawAmqpClient) -> None:
        raise NotImplementedError


class Producer(_ReconnectingClient):
    """Publishes the selected numbers below `limit`, and repeats a batch until it is confirmed."""

    def __init__(self, urls: list[str], exchange: str, is_selected: Callable[[int], bool]) -> None:
        super().__init__(urls)
        self.limit = self.confirmed = 0
        self.sent_twice: set[int] = set()
        self.refused: set[int] = set()
        """Invalid messages that were nacked. A nacked valid message is published again."""
        self._exchange, self._is_selected = exchange.encode(), is_selected
        self._attempted_count = 0

    def use_connection(self, client: RawAmqpClient) -> None:
        while not self.stop_event.wait(0.01 * (self.confirmed == self.limit)):
            end = min(self.confirmed + BATCH_SIZE, self.limit)
            batch = list(filter(self._is_selected, range(self.confirmed, end)))
            self.sent_twice.update(number for number in batch if number < self._attempted_count)
            self._attempted_count = max(self._attempted_count, end)
            nacked_indexes = client.publish_batch(
                [
                    encode_publish(self._exchange, get_key(number), _PROPERTIES, build_body(number))
                    for number in batch
                ]
            )
            nacked = [batch[index] for index in nacked_indexes]
            if all(map(is_invalid, nacked)):
                self.refused.update(nacked)
                self.confirmed = end


class Consumer(_ReconnectingClient):
    def __init__(self, urls: list[str], queue: str) -> None:
        super().__init__(urls)
        self.received_counts: Counter[int] = Counter()
        """In the order of first arrival."""
        self.altered = 0
        self._queue = queue.encode()

    def use_connection(self, client: RawAmqpClient) -> None:
        client.call_method(encode_method(1, 60, 10, struct.pack(">IHB", 0, 2000, 0)))
        arguments = b"\0\0" + encode_short_string(self._queue) + b"\x01c\0" + bytes(4)
        client.call_method(encode_method(1, 60, 20, arguments))
        for delivery_count in itertools.count(1):
            deliver = client.read_payload()
            if deliver[3] != 60 or self.is_paused or self.stop_event.is_set():
                return
            tag, redelivered = struct.unpack_from(">QB", deliver, 6)
            _, body = client.read_payload(), client.read_payload()
            number = int(body[6:].rstrip(b"}").partition(b",")[0])
            self.altered += body != build_body(number)
            # A redelivery after this consumer reconnects is not a duplicate from the gate.
            if not (redelivered and number in self.received_counts):
                self.received_counts[number] += 1
            if delivery_count % _ACK_INTERVAL == 0:
                client.socket.sendall(encode_method(1, 60, 80, struct.pack(">QB", tag, 1)))
