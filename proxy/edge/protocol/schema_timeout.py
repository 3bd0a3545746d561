"""Decides how long a message waits for a schema that is not cached. No I/O."""

import math

from proxy.edge.protocol.context import SchemaDeadline, SessionContext
from proxy.edge.protocol.frame_queue import FrameQueue
from proxy.edge.protocol.guards import Guard

PUBLISH_SCHEMA_TIMEOUT = 5.0
OBSERVE_SCHEMA_TIMEOUT = 2.0
MIN_SCHEMA_TIMEOUT = 1.0
"""Applies unless the guard has just had a timeout, so that a working registry gets time to answer
even if the publisher fills its queue at once."""


class SchemaTimeoutPolicy:
    """The schema deadlines of the messages from one peer."""

    def __init__(self, context: SessionContext, queue: FrameQueue, *, is_client: bool) -> None:
        self._context, self._queue, self._is_client = context, queue, is_client

    def create_deadline(self) -> SchemaDeadline:
        """Return the deadline of the message that the queue is handling."""
        context, queue, arrival_time = self._context, self._queue, self._queue.arrival_time
        start_time = context.host.get_time()

        def get_deadline(guard: Guard) -> float:
            if guard.is_enforcing and not self._is_client:
                return math.inf  # The broker keeps the message, so waiting loses nothing.
            timeout = PUBLISH_SCHEMA_TIMEOUT if guard.is_enforcing else OBSERVE_SCHEMA_TIMEOUT
            deadline = arrival_time + (0 if queue.is_full or context.is_shutting_down else timeout)
            if start_time < guard.schema_timeout_time + PUBLISH_SCHEMA_TIMEOUT:
                return deadline
            return max(deadline, start_time + MIN_SCHEMA_TIMEOUT)

        return get_deadline
