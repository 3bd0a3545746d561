"""Renumbers the broker's confirms on a channel where the gate has refused publishes. No I/O.

The client numbers every publish. The broker numbers only those that the gate forwards.

Invariants:
- Each client sequence number is confirmed exactly once.
- A `multiple` confirm never spans a refused publish while an earlier publish is unconfirmed. A
  client that orders confirms would apply it to the refused publish and report success.
- Memory is proportional to the unconfirmed publishes, not to all publishes ever refused.
"""

from bisect import bisect_left, bisect_right


class ConfirmSequenceMapper:
    """Maps the broker's publish sequence numbers to the client's."""

    __slots__ = (
        "_confirmed_out_of_order",
        "_confirmed_up_to",
        "_gaps",
        "_offsets",
        "forward_count",
    )

    def __init__(self) -> None:
        self.forward_count = 0
        """The broker's sequence number of the last forwarded publish. The caller increments it."""
        self._confirmed_up_to = 0
        self._confirmed_out_of_order: set[int] = set()
        self._gaps: list[int] = []
        """The broker's sequence number before each run of refused publishes."""
        self._offsets = [0]
        """The client's number minus the broker's, before the first gap and after each gap."""

    @property
    def is_fully_confirmed(self) -> bool:
        """Whether the broker has confirmed every forwarded publish."""
        return self._confirmed_up_to >= self.forward_count

    def record_refusal(self) -> int:
        """Return the client's sequence number of a refused publish, to be nacked immediately."""
        if not self.is_fully_confirmed and self._gaps[-1:] != [self.forward_count]:
            self._gaps.append(self.forward_count)
            self._offsets.append(self._offsets[-1])
        self._offsets[-1] += 1
        return self.forward_count + self._offsets[-1]

    def map_confirm(self, broker_number: int, multiple: bool) -> list[int]:
        """Return the client's numbers for a broker ack or nack, each to be sent with `multiple`."""
        gaps, out_of_order = self._gaps, self._confirmed_out_of_order
        confirmed_up_to = self._confirmed_up_to
        gap_count = bisect_left(gaps, broker_number)
        client_numbers = []
        if multiple:
            for gap, offset in zip(gaps[:gap_count], self._offsets, strict=False):
                last_unconfirmed = gap
                while last_unconfirmed > confirmed_up_to and last_unconfirmed in out_of_order:
                    last_unconfirmed -= 1
                if last_unconfirmed > confirmed_up_to:
                    client_numbers.append(last_unconfirmed + offset)
                confirmed_up_to = gap
            confirmed_up_to = max(confirmed_up_to, broker_number)
            if out_of_order:
                out_of_order.difference_update(
                    range(self._confirmed_up_to + 1, confirmed_up_to + 1)
                )
        else:
            out_of_order.add(broker_number)
        client_numbers.append(broker_number + self._offsets[gap_count])
        while confirmed_up_to + 1 in out_of_order:
            out_of_order.remove(confirmed_up_to := confirmed_up_to + 1)
        self._confirmed_up_to = confirmed_up_to
        if gaps and (obsolete_count := bisect_right(gaps, confirmed_up_to)):
            del gaps[:obsolete_count], self._offsets[:obsolete_count]
        return client_numbers
