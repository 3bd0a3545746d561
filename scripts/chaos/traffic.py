"""Sends numbered messages through the relay and both kinds of guard, and counts the outcomes."""

import contextlib
from collections import Counter

from scripts.chaos.clients import Consumer, Producer
from scripts.chaos.environment import ChaosEnvironment
from testkit.polling import wait_until


class Traffic:
    """Of ten messages, one passes each kind of guard, two a keyed route, and six a plain route."""

    def __init__(self, stack: contextlib.ExitStack, environment: ChaosEnvironment) -> None:
        urls, edge_urls = [node.url for node in environment.nodes], environment.edge_urls
        self.producers = [
            Producer(edge_urls, "orders", lambda number: number % 10 == 0),
            Producer(urls, "unguarded", lambda number: number % 10 == 1),
            Producer(urls, "keyed.front", lambda number: number % 10 in (2, 3)),
            Producer(urls, "front", lambda number: number % 10 > 3),
        ]
        self.keyed_consumer = Consumer(urls, "ledger")
        self.target_consumers = [
            Consumer(urls, "billing"),
            Consumer(edge_urls, "audit"),
            self.keyed_consumer,
        ]
        self.dead_letter_consumer = Consumer(urls, "dead")
        self.consumers = [*self.target_consumers, self.dead_letter_consumer]
        for client in (*self.producers, *self.consumers):
            client.start()
            stack.callback(client.stop_event.set)
        self.limit = 0

    def set_limit(self, limit: int) -> None:
        """Let the producers publish the numbers below `limit`."""
        self.limit = limit
        for producer in self.producers:
            producer.limit = limit

    def is_confirmed(self) -> bool:
        """Return whether every number below the limit was confirmed or refused."""
        return all(producer.confirmed == self.limit for producer in self.producers)

    def count_forwarded(self) -> int:
        return sum(len(consumer.received_counts) for consumer in self.target_consumers)

    def count_accounted(self) -> int:
        """Return how many distinct messages were forwarded, dead-lettered or refused."""
        accounted = set().union(*(producer.refused for producer in self.producers))
        return len(accounted.union(*(consumer.received_counts for consumer in self.consumers)))

    def count_duplicates(self) -> int:
        """Return the extra copies of messages that were published once."""
        sent_twice = set().union(*(producer.sent_twice for producer in self.producers))
        counts = sum((consumer.received_counts.copy() for consumer in self.consumers), Counter())
        return sum(count - 1 for number, count in counts.items() if number not in sent_twice)

    def wait_for_deliveries(self, limit: int, timeout: float) -> None:
        """Wait until `limit` messages are accounted for, or none is for `timeout` seconds."""
        self.set_limit(limit)
        wait_until(self.is_confirmed, "the producers", 600)
        with contextlib.suppress(TimeoutError):
            while (count := self.count_accounted()) < limit:
                wait_until(lambda count=count: self.count_accounted() > count, timeout=timeout)
