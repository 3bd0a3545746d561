"""Inspects the broker's topology and declares missing entities. Queues are never changed."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import replace

from proxy.amqp import methods
from proxy.amqp.constants import ReplyCode
from proxy.amqp.methods import Arguments
from proxy.broker import topology_spec
from proxy.broker.channel import BrokerChannel
from proxy.broker.connection import BrokerConnection, ConnectionFactory
from proxy.broker.errors import BrokerError, MissingEntityError, PauseCause
from proxy.broker.queue_loss import QueueLossDetector
from proxy.broker.topology_spec import Binding, Exchange, Queue, TopologyEntity
from proxy.config.routes import DeadLetterSettings
lazy from proxy.broker.policy_monitor import PolicyMonitor

_INEQUIVALENT_ARGUMENT_PATTERN = re.compile(
    r"inequivalent arg '(x-[^']+)' .* but current is "
    r"(?:none|the value '(?P<typed>.*)' of type '(?P<type>\w+)'|'(?P<bare>.*)')$"
)
_MAX_CHANNELS = 16
_MAX_DECLARE_ATTEMPTS = 32
_REDECLARE_REPLY_CODES = (
    ReplyCode.ACCESS_REFUSED,
    ReplyCode.RESOURCE_LOCKED,
    ReplyCode.PRECONDITION_FAILED,
)


class TopologyClient:
    """A client with its own connection, which never publishes and so is never blocked by an alarm.

    Its methods raise BrokerError.
    """

    def __init__(
        self, connection_factory: ConnectionFactory, policy_monitor: PolicyMonitor | None = None
    ) -> None:
        self.policy_monitor = policy_monitor
        """Set in `run` if `broker.management_url` is set."""
        self.loss_detector = QueueLossDetector()
        self._connection_factory = connection_factory
        self._connection: BrokerConnection | None = None
        self._connect_task: asyncio.Task[BrokerConnection | BrokerError] | None = None
        self._idle_channels: list[BrokerChannel] = []
        self._channel_semaphore = asyncio.Semaphore(_MAX_CHANNELS)

    async def close(self) -> None:
        """Cancel any connection attempt and close the connection."""
        if self._connect_task:
            self._connect_task.cancel()
        if self._connection:
            await self._connection.close()

    async def ensure_entities(self, entities: Iterable[TopologyEntity], *, declare: bool) -> None:
        """Check that `entities` exist, and declare the missing ones if `declare` is true.

        Otherwise raises MissingEntityError. AMQP cannot query a binding, so bindings are redeclared
        if `declare` is true and skipped if it is false. An entity whose existence the user may not
        query is assumed to exist.
        """
        for entity in entities:
            if isinstance(entity, Binding):
                if declare:
                    bind_method = methods.encode_queue_bind(
                        entity.queue, entity.exchange, entity.routing_key, entity.arguments
                    )
                    await self.call_method(bind_method)
            elif not await self.entity_exists(entity):
                if not declare:
                    raise MissingEntityError(str(entity))
                await self.call_method(_encode_declaration(entity, passive=False))

    async def ensure_dead_letter_topology(
        self, dead_letter: DeadLetterSettings, *, declare: bool
    ) -> None:
        """Like `ensure_entities`, but a topology error has the cause DEAD_LETTER_PATH."""
        try:
            await self.ensure_entities(
                topology_spec.build_dead_letter_topology(dead_letter), declare=declare
            )
        except BrokerError as error:
            if error.cause in (PauseCause.MISSING, PauseCause.FORBIDDEN, PauseCause.REFUSED):
                raise BrokerError(PauseCause.DEAD_LETTER_PATH, str(error)) from None
            raise

    async def entity_exists(self, entity: Exchange | Queue) -> bool:
        """Return False only if `entity` is known to be missing. See `query_existence`."""
        return await self.query_existence(entity) is not False

    async def query_existence(self, entity: Exchange | Queue) -> bool | None:
        """Return whether `entity` exists, or None if the user may not declare it passively.

        RabbitMQ 4.2.6 and 4.3.0 require configure permission on the name, and later versions
        require any one permission on it.
        """
        try:
            await self.call_method(_encode_declaration(entity, passive=True))
        except BrokerError as error:
            if _is_permission_denied(error):
                return None
            if error.reply_code != ReplyCode.NOT_FOUND:
                raise
            if isinstance(entity, Queue) and error.is_entity_missing:
                self.loss_detector.record_missing_queue(entity.name)
            return False
        return True

    async def query_internal_flag(self, exchange: Exchange) -> bool | None:
        """Return whether the existing `exchange` is internal, or None if that cannot be read.

        Reading requires configure permission, and the expected type and arguments.
        """
        try:
            await self.call_method(
                _encode_declaration(replace(exchange, internal=False), passive=False)
            )
        except BrokerError as error:
            if error.reply_code == ReplyCode.PRECONDITION_FAILED:
                return True if "arg 'internal'" in str(error) else None
            if _is_permission_denied(error):
                return None
            raise
        return False

    async def recreate_exchange(self, exchange: Exchange, binding: Binding) -> None:
        """Delete `exchange`, whose flags cannot be changed, and declare it with `binding`."""
        # Binding first proves that the user has the permissions to restore the binding.
        await self.ensure_entities([binding], declare=True)
        await self.call_method(methods.encode_exchange_delete(exchange.name))
        await self.call_method(_encode_declaration(exchange, passive=False))
        await self.ensure_entities([binding], declare=True)

    async def explain_unsupported_broker(self) -> str | None:
        """Return why the broker's rejects cannot be trusted, or None if it is RabbitMQ.

        Other brokers can accept the at-least-once arguments and ignore them.
        """
        product = (await self._get_connection()).broker_product
        if "RabbitMQ" in product:
            return None
        return f"the broker is {product[:64]!r}, whose at-least-once dead-lettering is unverified"

    async def get_queue_depth(self, queue: str) -> int:
        """Return the number of ready messages in `queue`."""
        reply = await self.call_method(methods.encode_queue_declare(queue, {}, passive=True))
        return methods.decode_message_count(reply)

    async def discover_queue_arguments(self, queue: Queue) -> Arguments | None:
        """Return the arguments of an existing queue, or None if they cannot be determined.

        AMQP cannot read arguments, but a declare with different ones fails with a reply text that
        names one difference. This corrects `queue.arguments` until a declare succeeds. Policies are
        not detected.
        """
        candidate = dict(queue.arguments)
        for _ in range(_MAX_DECLARE_ATTEMPTS):
            try:
                await self.call_method(methods.encode_queue_declare(queue.name, candidate))
            except BrokerError as error:
                if error.reply_code not in _REDECLARE_REPLY_CODES:
                    raise
                previous_candidate = dict(candidate)
                _correct_arguments(candidate, str(error))
                if candidate == previous_candidate:
                    return None
            else:
                return candidate
        return None

    async def call_method(self, method: bytes) -> bytes:
        """Call `method` on a pooled channel, and return the payload of its reply."""
        async with self._channel_semaphore:
            self._idle_channels = [
                channel for channel in self._idle_channels if channel.close_error is None
            ]
            channel = (
                self._idle_channels.pop()
                if self._idle_channels
                else await (await self._get_connection()).open_channel()
            )
            reply = await channel.call_method(method)
            if self._connection and self._connection.is_at_channel_max:
                channel.close_nowait()  # Another caller may be waiting for a free channel number.
            else:
                self._idle_channels.append(channel)
            return reply

    async def _get_connection(self) -> BrokerConnection:
        """Return the connection. Concurrent callers share one attempt, and so one timeout."""
        if self._connection and self._connection.close_error is None:
            return self._connection
        if self._connect_task is None or self._connect_task.done():
            self._connect_task = asyncio.create_task(self._open_connection())
        if isinstance(outcome := await asyncio.shield(self._connect_task), BrokerError):
            raise outcome
        return outcome

    async def _open_connection(self) -> BrokerConnection | BrokerError:
        try:
            self._connection = await self._connection_factory.open_connection("topology")
        except BrokerError as error:
            return error
        return self._connection


def _is_permission_denied(error: BrokerError) -> bool:
    """Return whether `error` is a 403 for one method, as opposed to a refused login."""
    return error.reply_code == ReplyCode.ACCESS_REFUSED and not error.is_connection_error


def _encode_declaration(entity: Exchange | Queue, *, passive: bool) -> bytes:
    arguments = {} if passive else entity.arguments
    if isinstance(entity, Queue):
        return methods.encode_queue_declare(entity.name, arguments, passive=passive)
    return methods.encode_exchange_declare(
        entity.name, entity.exchange_type, arguments, passive=passive, internal=entity.internal
    )


def _correct_arguments(candidate: dict[str, bool | int | float | str], reply_text: str) -> None:
    """Update the argument of `candidate` that the broker's `reply_text` names."""
    if invalid := re.search(r"invalid arg '(x-[^']+)'", reply_text):
        candidate.pop(invalid[1], None)
    elif mismatch := _INEQUIVALENT_ARGUMENT_PATTERN.search(reply_text):
        name, text = mismatch[1], mismatch["typed"] if mismatch["type"] else mismatch["bare"]
        value_type = mismatch["type"] or {str: "longstr", bool: "bool"}.get(
            type(candidate.get(name, ""))
        )
        if text is None:
            candidate.pop(name, None)
        elif value_type == "bool":
            candidate[name] = text == "true"
        else:
            candidate[name] = (
                int(text) if value_type != "longstr" and re.fullmatch(r"-?\d+", text) else text
            )
        # The broker compares only the arguments that apply to the queue's type.
        if name == "x-queue-type" and text != "quorum":
            candidate.pop("x-dead-letter-strategy", None)
            candidate.pop("x-delivery-limit", None)


def explain_unsafe_rejects(
    arguments: Arguments | None, dead_letter: DeadLetterSettings
) -> str | None:
    """Return why a queue with `arguments` can lose rejected messages, or None if it cannot."""
    if arguments is None:
        return "the queue's arguments cannot be read"
    required = topology_spec.build_safe_reject_arguments(dead_letter)
    missing = [
        f"{name}={value}" for name, value in required.items() if arguments.get(name) != value
    ]
    return f"the queue lacks {', '.join(missing)}" if missing else None
