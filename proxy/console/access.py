"""Checks a console user's login and permissions with the broker, which is the only user database.

No check consumes or enqueues a message.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from typing import NamedTuple

from msgspec.structs import replace
from yarl import URL

from proxy.amqp.constants import ReplyCode
from proxy.amqp.frames import ProtocolError
from proxy.amqp.properties import Properties, get_routing_keys
from proxy.broker import topology_spec
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection, ConnectionFactory
from proxy.broker.errors import BrokerError, PauseCause, create_alarm_error
from proxy.broker.permissions import has_permission
from proxy.broker.publisher import dry_run_publish
from proxy.common.waiting import Deadline
from proxy.config.settings import Settings
from proxy.console.errors import RequestError
from proxy.dlq.models import DeadLetter
from proxy.dlq.replay import get_replay_exchange

READ_PERMISSION_TTL = 5.0
LOGIN_REFUSED_TEXT = "The user name or password is wrong, or the user may not use the virtual host."
_MAX_SHORT_STRING_BYTES = 255


class Target(NamedTuple):
    """A resource on which an action needs write permission."""

    name: str
    routing_key: bytes | None = None
    """The key to check against topic permissions. None for a queue or the default exchange."""

    def __str__(self) -> str:
        if self.routing_key is None:
            return repr(self.name or "amq.default")
        key = self.routing_key.decode(errors="backslashreplace")
        return f"exchange {self.name!r} with routing key {key!r}"


def list_targets(settings: Settings, dead_letter: DeadLetter) -> frozenset[Target]:
    """Return the targets of `dead_letter`: if its source is unknown, those of its whole queue."""
    sources = (
        [dead_letter.source]
        if dead_letter.source
        else [item for item in settings.sources if item.dead_letter.queue == dead_letter.queue]
    )
    try:
        routing_keys = get_routing_keys(dead_letter.message)
    except ProtocolError:
        routing_keys = [dead_letter.message.routing_key]
    targets = set()
    for source in sources:
        if queue := topology_spec.get_target_queue_name(source):
            targets.add(Target(queue))
        elif exchange := get_replay_exchange(source):
            targets.update(Target(exchange, key) for key in routing_keys)
        else:
            targets.add(Target(""))
    return frozenset(targets)


class BrokerUser:
    """A RabbitMQ login. Methods raise BrokerError, or RequestError if the login is refused."""

    def __init__(self, settings: Settings, name: str, password: str) -> None:
        # An empty value would select a default login, and NUL separates the fields of SASL PLAIN.
        if not (name and password and name.isprintable()) or "\0" in password:
            raise RequestError(HTTPStatus.UNAUTHORIZED, LOGIN_REFUSED_TEXT)
        self.name = name
        # Without its query, a URL cannot select the console's own client certificate as the login.
        urls = [
            str(URL(url).with_query(None).with_user(name).with_password(password))
            for url in settings.broker.url
        ]
        login = {"url": urls, "username": None, "password_file": None}
        self._connection_factory = ConnectionFactory(replace(settings.broker, **login))
        self._queues = {source.dead_letter.queue for source in settings.sources}
        self._readable_queues = frozenset[str]()
        self._read_deadline = Deadline(0)

    async def get_readable_queues(self, *, use_cache: bool = True) -> frozenset[str]:
        """Return the dead-letter queues on which the user has read permission."""
        if self._read_deadline.is_expired or not use_cache:
            async with self._open_connection() as connection:
                self._readable_queues = frozenset(
                    [
                        name
                        for name in self._queues
                        if await has_permission(connection, "read", name)
                    ]
                )
            self._read_deadline = Deadline(READ_PERMISSION_TTL)
        return self._readable_queues

    async def select_writable_targets(self, targets: Iterable[Target]) -> frozenset[Target]:
        """Return those of `targets` that the user may write to now."""
        writable_targets, is_writable_by_name = [], {}
        async with self._open_connection() as connection:
            # A resource alarm blocks a connection that publishes, and with it every further check.
            connection.on_blocked = lambda: connection.abort(create_alarm_error())
            for target in targets:
                if target.name not in is_writable_by_name:
                    is_writable_by_name[target.name] = await has_permission(
                        connection, "write", target.name
                    )
                if is_writable_by_name[target.name] and await _has_topic_permission(
                    connection, target
                ):
                    writable_targets.append(target)
                await asyncio.sleep(0)
        return frozenset(writable_targets)

    async def require_write_permission(self, targets: frozenset[Target]) -> None:
        """Raise RequestError unless the user may write to all of `targets`."""
        if denied_targets := targets - await self.select_writable_targets(targets):
            raise self.create_permission_error(denied_targets)

    def create_permission_error(self, denied_targets: Iterable[Target]) -> RequestError:
        """Return the 403 error that names one of `denied_targets`."""
        text = f"User {self.name!r} lacks write permission on {min(map(str, denied_targets))}."
        return RequestError(HTTPStatus.FORBIDDEN, text)

    @contextlib.asynccontextmanager
    async def _open_connection(self) -> AsyncIterator[BrokerConnection]:
        try:
            connection = await self._connection_factory.open_connection("console permission check")
        except BrokerError as error:
            if error.cause is PauseCause.LOGIN_REFUSED:
                raise RequestError(HTTPStatus.UNAUTHORIZED, LOGIN_REFUSED_TEXT) from None
            raise
        try:
            yield connection
        finally:
            await connection.close()


async def _has_topic_permission(connection: BrokerConnection, target: Target) -> bool:
    if target.routing_key is None:
        return True
    properties = Properties()
    # A recent-history exchange would otherwise store the message despite the rollback.
    properties.headers = [(b"x-recent-history-no-store", b"t\x01")]
    # A key in a CC header can be longer than a basic.publish allows.
    routing_key = target.routing_key[:_MAX_SHORT_STRING_BYTES]
    try:
        await dry_run_publish(
            connection, OutgoingMessage(target.name.encode(), routing_key, properties.encode(), b"")
        )
    except BrokerError as error:
        if connection.close_error or not error.reply_code:
            raise
        return error.reply_code != ReplyCode.ACCESS_REFUSED
    return True
