"""Tracks whether the client or the gate settles each delivery of a channel. No I/O.

Invariants:
- No frame from the client settles a delivery that the gate owns.
- The gate acks a withheld delivery only after `release_withheld_tag`.
- Each delivery tag is settled exactly once, because the broker closes the channel on a repeat.
"""

from collections import OrderedDict

type Settlement = tuple[int, bool]
"""A delivery tag and the `multiple` flag."""


class DeliveryTracker:
    """The unacknowledged delivery tags of one channel, by owner."""

    __slots__ = ("_undo_log", "forwarded_tags", "pending_ack_tags", "withheld_tags")

    def __init__(self) -> None:
        self.forwarded_tags: OrderedDict[int, bool] = OrderedDict()
        """Tags that the client will settle, in order. The value is False if the client received
        an error reply instead of the message, in which case the gate owns the tag."""
        self.withheld_tags: OrderedDict[int, None] = OrderedDict()
        """Tags that the gate owns and must not ack yet, in order."""
        self.pending_ack_tags: list[int] = []
        """Tags that the gate owns and can ack."""
        self._undo_log: list[tuple[int, bool]] | None = None

    def release_withheld_tag(self, delivery_tag: int) -> None:
        """Allow the gate to ack `delivery_tag`, if it is still withheld."""
        if delivery_tag in self.withheld_tags:
            del self.withheld_tags[delivery_tag]
            self.pending_ack_tags.append(delivery_tag)

    def pop_pending_acks(self) -> list[Settlement]:
        """Remove and return the acks that the gate can send."""
        ack_tags, self.pending_ack_tags = self.pending_ack_tags, []
        oldest_tags = (
            next(iter(tags)) for tags in (self.forwarded_tags, self.withheld_tags) if tags
        )
        return _coalesce_settlements(sorted(ack_tags), min(oldest_tags, default=None))

    def map_client_settlement(self, delivery_tag: int, multiple: bool) -> list[Settlement]:
        """Return the settlements to send to the broker for a client's ack, nack or reject."""
        forwarded_tags = self.forwarded_tags
        if delivery_tag not in forwarded_tags and (delivery_tag or not multiple):
            if delivery_tag in self.withheld_tags or delivery_tag in self.pending_ack_tags:
                return []
            # The broker reports the unknown tag, as it would without the gate.
            return [(delivery_tag, False)]
        if not multiple:
            is_client_owned = forwarded_tags.pop(delivery_tag)
            if self._undo_log is not None:
                self._undo_log.append((delivery_tag, is_client_owned))
            return [(delivery_tag, False)] if is_client_owned else []
        # Tag 0 means all deliveries. Forwarded unchanged, it would include those still in transit.
        settled_entries = []
        while forwarded_tags and (not delivery_tag or delivery_tag in forwarded_tags):
            settled_entries.append(forwarded_tags.popitem(last=False))
        if self._undo_log is not None:
            self._undo_log += settled_entries
        gate_tags = self.pending_ack_tags
        if self.withheld_tags:
            gate_tags = [*gate_tags, next(iter(self.withheld_tags))]
        client_tags = [tag for tag, is_client_owned in settled_entries if is_client_owned]
        return _coalesce_settlements(client_tags, min(gate_tags, default=None))

    def begin_transaction(self) -> None:
        """Start recording the client's settlements, after tx.select or tx.commit."""
        self._undo_log = []

    def roll_back_transaction(self) -> None:
        """Restore the tags that the client settled in the current transaction."""
        if self._undo_log:
            self.forwarded_tags = OrderedDict(
                sorted([*self.forwarded_tags.items(), *self._undo_log])
            )
            self._undo_log = []

    def clear_tags(self) -> None:
        """Discard all tags, after the broker has requeued their deliveries."""
        self.forwarded_tags.clear()
        self.withheld_tags.clear()
        self.pending_ack_tags.clear()


def _coalesce_settlements(tags: list[int], barrier_tag: int | None) -> list[Settlement]:
    """Settle the sorted `tags` below `barrier_tag` with one `multiple`, and the rest one by one."""
    lower_tags = tags if barrier_tag is None else [tag for tag in tags if tag < barrier_tag]
    upper_tags = tags[len(lower_tags) :]
    return [(tag, True) for tag in lower_tags[-1:]] + [(tag, False) for tag in upper_tags]
