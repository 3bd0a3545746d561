"""A gate that acks before the confirm, to verify that a chaos run detects message loss."""

from proxy.broker.confirm_tracker import ConfirmTracker, OutgoingMessage
from proxy.cli.main import main

_record_publishes = ConfirmTracker.record_publishes


def _record_and_ack(
    tracker: ConfirmTracker[OutgoingMessage], messages: list[OutgoingMessage]
) -> None:
    _record_publishes(tracker, messages)
    for message in messages:
        if message.delivery_tag:
            tracker.record_ack(message.delivery_tag)
            message.delivery_tag = 0


if __name__ == "__main__":
    ConfirmTracker.record_publishes = _record_and_ack
    main()
