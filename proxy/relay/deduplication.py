"""Prevents duplicates when a delivery is requeued after its outgoing message was confirmed.

Each pending settlement stands for one delivery that was handled but not settled, and it settles
one redelivery with identical content. The number of messages published therefore equals the
number received, regardless of which replica receives which redelivery.
"""

import asyncio
from hashlib import blake2b
from typing import NamedTuple

from proxy.amqp import frames, methods
from proxy.amqp.frames import Message
from proxy.broker.connection import BrokerConnection
from proxy.broker.dead_letter_format import strip_gate_headers
from proxy.common.waiting import wait_for_event
from proxy.telemetry.message_metrics import CounterGroup

_SCAN_CONSUMER_TAG = "amqp-gate-sweep"
_SCAN_IDLE_TIMEOUT = 0.5


class PendingSettlement(NamedTuple):
    """Whether to ack or reject a redelivery, and the counters to increment for a reject."""

    is_ack: bool
    counters: CounterGroup = ()


def _compute_fingerprint(delivery: Message) -> bytes:
    digest = blake2b(digest_size=24)
    for field in (delivery.exchange, delivery.routing_key, strip_gate_headers(delivery).properties):
        digest.update(len(field).to_bytes(4) + field)
    digest.update(delivery.body)
    return digest.digest()


class RedeliveryDeduplicator:
    """Pending settlements, indexed by message content. An instance is falsy when it has none."""

    def __init__(self) -> None:
        self._pending: dict[bytes, list[PendingSettlement]] = {}

    def __bool__(self) -> bool:
        return bool(self._pending)

    def record_pending_ack(self, delivery: Message) -> None:
        """Record that the outgoing message for `delivery` was confirmed."""
        self._add_settlement(delivery, PendingSettlement(is_ack=True))

    def record_pending_reject(self, delivery: Message, counters: CounterGroup) -> None:
        """Record that `delivery` must be rejected because it cannot be republished."""
        self._add_settlement(delivery, PendingSettlement(is_ack=False, counters=counters))

    def pop_settlement(self, delivery: Message) -> PendingSettlement | None:
        """Remove and return one pending settlement that matches `delivery`, if there is one."""
        if not self._pending:
            return None
        fingerprint = _compute_fingerprint(delivery)
        settlements = self._pending.get(fingerprint)
        if not settlements:
            return None
        if len(settlements) == 1:
            del self._pending[fingerprint]
        return settlements.pop()

    def clear_settlements(self) -> None:
        """Discard all pending settlements."""
        self._pending.clear()

    def _add_settlement(self, delivery: Message, settlement: PendingSettlement) -> None:
        self._pending.setdefault(_compute_fingerprint(delivery), []).append(settlement)


async def ack_forwarded_redeliveries(
    connection: BrokerConnection,
    queue: str,
    prefetch_count: int,
    deduplicator: RedeliveryDeduplicator,
) -> None:
    """Before shutdown, scan `queue` and ack the redeliveries that have a pending ack.

    A quorum queue orders requeued messages by requeue time, so the original of a retried publish
    can be up to `prefetch_count` messages from the head, and the next gate process would forward
    it again. The other scanned messages are requeued, which increases their delivery count by 1.

    Raises BrokerError if the channel or the connection fails.
    """
    channel = await connection.open_channel()
    wakeup_event = asyncio.Event()
    tags_to_ack: list[int] = []
    reached_first_delivery = False

    def match_redeliveries(deliveries: list[Message]) -> None:
        nonlocal reached_first_delivery
        for delivery in deliveries:
            settlement = deduplicator.pop_settlement(delivery) if delivery.redelivered else None
            if settlement and settlement.is_ack:
                tags_to_ack.append(delivery.delivery_tag)
        reached_first_delivery |= not deliveries[-1].redelivered
        wakeup_event.set()

    channel.on_messages = match_redeliveries
    try:
        await channel.call_method(methods.encode_basic_qos(prefetch_count))
        await channel.call_method(methods.encode_basic_consume(queue, _SCAN_CONSUMER_TAG))
        while deduplicator and not reached_first_delivery:
            wakeup_event.clear()
            if not await wait_for_event(wakeup_event, _SCAN_IDLE_TIMEOUT):
                break  # Another replica may have consumed the redeliveries.
        await channel.call_method(methods.encode_basic_cancel(_SCAN_CONSUMER_TAG))
        channel.write_frames(
            b"".join(frames.encode_ack(channel.number, tag) for tag in tags_to_ack)
        )
        await channel.wait_for_settlements(queue)
    finally:
        channel.close_nowait()
