"""The memory budget that all edge connections share."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from proxy.edge.memory_budget import UNRESTRICTED_BYTES, MemoryAccount, MemoryBudget
from testkit.polling import wait_until
from testkit.raw_amqp_client import RawAmqpClient, encode_publish
from tests.edge.conftest import EXCHANGE_GUARD, QUEUE_GUARD, publish_message
from tests.edge.session_driver import ORDER_PROPERTIES
from tests.environment import make_order

CLIENT_COUNT = 50
LARGE_ORDER = make_order(1, padding="x" * 10_000_000)
LARGE_PUBLISH = encode_publish(b"orders", b"k", ORDER_PROPERTIES, LARGE_ORDER)


def test_fifty_clients_with_10_mb_messages_use_bounded_memory(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD, QUEUE_GUARD)
    barrier = Barrier(CLIENT_COUNT, timeout=120)

    def publish_and_get_message(_):
        with RawAmqpClient(edge.url, timeout=120) as client:
            barrier.wait()
            client.publish_confirmed([LARGE_PUBLISH])
            barrier.wait()
            return client.get_message("billing")[2] == LARGE_ORDER

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        assert all(executor.map(publish_and_get_message, range(CLIENT_COUNT)))
    print(f"peak RSS: {gate.get_peak_rss_mib():.0f} MiB")
    assert gate.get_peak_rss_mib() < 256


def test_client_that_stalls_in_message_is_closed_and_never_delays_small_messages(environment, edge):
    gate = edge.start_gate(EXCHANGE_GUARD, limits={"in_flight": "1MiB"})
    with RawAmqpClient(edge.url) as stalled_client, RawAmqpClient(edge.url) as other_client:
        stalled_client.socket.sendall(LARGE_PUBLISH[:-100])
        publish_message(edge.open_channel(confirms=True), make_order(1))
        assert not gate.read_logs("edge connection ended")
        other_client.publish_confirmed([LARGE_PUBLISH])
        [log] = wait_until(lambda: gate.read_logs("edge connection ended"))
    assert (log["cause"], environment.get_queue_depth("billing")) == ("limit", 2)


class SimulatedPublisher:
    def __init__(self, budget, message_sizes):
        self.message_sizes, self.buffered_bytes, self.is_reading = message_sizes, 0, True
        self.account = MemoryAccount(budget, self.schedule_update)
        self.is_update_scheduled = False

    def schedule_update(self):
        self.is_update_scheduled = True

    def run_step(self):
        """Write a complete message or read a chunk. Return False if nothing was possible."""
        if self.message_sizes and self.buffered_bytes >= self.message_sizes[-1]:
            self.buffered_bytes -= self.message_sizes.pop()
        elif self.message_sizes and self.is_reading:
            self.buffered_bytes += UNRESTRICTED_BYTES
            self.buffered_bytes = min(self.buffered_bytes, sum(self.message_sizes))
        elif not self.is_update_scheduled:
            return False
        self.is_update_scheduled = False
        is_complete = bool(self.message_sizes) and self.buffered_bytes >= self.message_sizes[-1]
        self.is_reading = self.account.update_usage(self.buffered_bytes, can_read=not is_complete)
        return True


@pytest.mark.parametrize("seed", range(20))
def test_budget_bounds_memory_and_never_deadlocks(seed):
    rng, max_message_bytes = random.Random(seed), 8 << 20
    budget = MemoryBudget(rng.randrange(1, 16 << 20))
    publishers = [
        SimulatedPublisher(budget, [rng.randrange(1, max_message_bytes) for _ in range(5)])
        for _ in range(20)
    ]
    slack_bytes = max_message_bytes + 2 * UNRESTRICTED_BYTES * len(publishers)
    while any(publisher.run_step() for publisher in rng.sample(publishers, len(publishers))):
        assert budget.used_bytes <= budget.max_bytes + slack_bytes
    assert not any(publisher.message_sizes for publisher in publishers)
    assert (budget.used_bytes, budget.owner, budget.paused_accounts) == (0, None, {})
