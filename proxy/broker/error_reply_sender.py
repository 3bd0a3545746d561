"""Publishes error replies in the background, at most once each."""

import asyncio
from collections import deque

from proxy.broker.batch_publisher import BatchPublisher
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError, PublishError
from proxy.telemetry.log_rate_limiter import LogRateLimiter
from proxy.telemetry.logs import log

MAX_REPLY_CHANNELS = 16
MAX_QUEUED_REPLIES = 10_000
"""Beyond this limit the oldest reply is dropped, as its caller has most likely timed out."""


class ErrorReplySender:
    """Sends the error replies of one route or guard.

    The caller chooses `reply_to`, so a reply can close its channel or never be confirmed. Each
    channel therefore carries one reply at a time, and no other traffic.
    """

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._queued_replies: deque[OutgoingMessage] = deque(maxlen=MAX_QUEUED_REPLIES)
        self._in_flight_count = 0
        self._workers: set[asyncio.Task[None]] = set()
        self._connection: BrokerConnection
        self._log_limiter = LogRateLimiter(burst=1, per_second=0.1)

    @property
    def pending_count(self) -> int:
        """The number of replies that are queued or unconfirmed."""
        return len(self._queued_replies) + self._in_flight_count

    def send_reply(self, connection: BrokerConnection, reply: OutgoingMessage) -> None:
        """Queue `reply`. From now on, new channels are opened on `connection`."""
        self._connection = connection
        self._queued_replies.append(reply)
        self._workers = {worker for worker in self._workers if not worker.done()}
        # Half of `channel_max` stays free for the connection's other publishers.
        if len(self._workers) < max(1, min(MAX_REPLY_CHANNELS, connection.channel_max // 2)):
            self._workers.add(asyncio.create_task(self._publish_queued_replies()))

    async def wait_until_idle(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the pending replies."""
        if self._workers:
            await asyncio.wait(self._workers, timeout=timeout)

    def cancel_pending(self) -> None:
        """Drop the queued replies, and stop waiting for the unconfirmed ones."""
        self._queued_replies.clear()
        for worker in self._workers:
            worker.cancel()

    async def _get_connection(self) -> BrokerConnection:
        return self._connection

    async def _publish_queued_replies(self) -> None:
        publisher = BatchPublisher(self._get_connection, abort_on_timeout=False)
        try:
            while self._queued_replies:
                self._in_flight_count += 1
                try:
                    failures = await publisher.publish_batch([self._queued_replies.popleft()])
                finally:
                    self._in_flight_count -= 1
                for _, error in failures:
                    self._log_failure(error)
        finally:
            publisher.close_channel()

    def _log_failure(self, error: BrokerError) -> None:
        if isinstance(error, PublishError):
            return  # Expected when the caller has disconnected or its reply queue is full.
        if (skipped := self._log_limiter.try_acquire()) is not None:
            log.warning("error reply failed", route=self._source_name, error=str(error), **skipped)
