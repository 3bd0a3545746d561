"""Deletes dead letters from their queues."""

from collections.abc import AsyncIterator

from proxy.dlq.models import DeadLetter
from proxy.dlq.operation import BulkOperation
from proxy.dlq.queue_scan import RemoveCallback
from proxy.dlq.reader import DeadLetterReader


async def discard_dead_letters(reader: DeadLetterReader, operation: BulkOperation) -> None:
    """Acknowledge the dead letters that `reader` selects, or only count them in a dry run."""

    async def discard_batch(
        dead_letters: AsyncIterator[DeadLetter], remove_messages: RemoveCallback
    ) -> None:
        selected = []
        async for dead_letter in dead_letters:
            if operation.claim_confirmation(dead_letter):
                selected.append(dead_letter)
                reader.count_toward_limit()
        # The audit record precedes the ack, so that no message is deleted without one.
        operation.record_completed(selected)
        if not operation.is_dry_run:
            remove_messages([dead_letter.stored.delivery_tag for dead_letter in selected])

    await reader.read_queues(discard_batch, removes_messages=not operation.is_dry_run)
