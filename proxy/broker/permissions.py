"""Checks the permissions of the gate's user without changing anything on the broker.

The broker checks a permission before it validates a method's arguments. A method with an invalid
argument therefore fails with 403 if the permission is missing, and with another code otherwise.
Permissions match names only, and do not distinguish queues from exchanges.
"""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from proxy.amqp import methods, properties
from proxy.amqp.constants import ReplyCode
from proxy.broker import topology_spec
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection
from proxy.broker.errors import BrokerError
from proxy.broker.publisher import dry_run_publish
from proxy.broker.topology_spec import Binding, Queue, RequiredTopology, TopologyEntity
from proxy.config.broker import BrokerSettings
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import SourceSettings

type Permission = Literal["configure", "write", "read"]

_INVALID_ARGUMENT = "amqp-gate check"


@dataclass
class Permissions:
    """The resource names on which each of RabbitMQ's three permissions is required."""

    configure: set[str] = field(default_factory=set)
    write: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)

    def list_requirements(self) -> list[tuple[Permission, str]]:
        """Return each permission with each resource name that requires it."""
        groups: dict[Permission, set[str]] = {
            "configure": self.configure,
            "write": self.write,
            "read": self.read,
        }
        return [
            (permission, name) for permission, names in groups.items() for name in sorted(names)
        ]

    def add_runtime_permissions(self, source: SourceSettings, required: RequiredTopology) -> None:
        """Add the permissions that `source` needs to consume and publish."""
        self.write.add(source.dead_letter.exchange)
        if isinstance(source, RouteSettings):
            self.write.add(topology_spec.get_output_exchange_name(source))
            if source.error_reply:
                self.write.add("amq.default")
        if isinstance(source, RouteSettings | RetrySettings):
            self.read.add(topology_spec.get_consumed_queue_name(source))
            for delay in required.delays:
                self.write.add(topology_spec.get_delay_queue_name(source.queue, delay))

    def add_declare_permissions(self, entities: Iterable[TopologyEntity]) -> None:
        """Add the permissions that are required to declare `entities`."""
        for entity in entities:
            if isinstance(entity, Binding):
                self.write.add(entity.queue)
                self.read.add(entity.exchange)
                continue
            self.configure.add(entity.name)
            if isinstance(entity, Queue) and "x-dead-letter-exchange" in entity.arguments:
                self.read.add(entity.name)
                self.write.add(str(entity.arguments["x-dead-letter-exchange"]))

    def build_patterns(self) -> dict[str, str]:
        """Return the regular expression for each permission that matches exactly its names."""
        groups = {"configure": self.configure, "write": self.write, "read": self.read}
        return {
            permission: f"^({'|'.join(map(re.escape, sorted(names)))})$" if names else "^$"
            for permission, names in groups.items()
        }

    def format_rabbitmqctl_command(self, broker: BrokerSettings) -> str:
        """Return the shell command that grants exactly these permissions."""
        patterns = self.build_patterns().values()
        return shlex.join(
            ["rabbitmqctl", "set_permissions", "-p", broker.vhost, broker.user, *patterns]
        )


async def has_permission(connection: BrokerConnection, permission: Permission, name: str) -> bool:
    """Return whether the user has `permission` on the resource `name`. Raises BrokerError."""
    try:
        if permission == "write":
            await dry_run_publish(
                connection, OutgoingMessage(name.encode(), b"", properties.EMPTY_PROPERTIES, b"")
            )
        else:
            channel = await connection.open_channel()
            await channel.call_method(
                methods.encode_queue_declare(name, {"x-message-ttl": _INVALID_ARGUMENT})
                if permission == "configure"
                else methods.encode_basic_consume(
                    name, _INVALID_ARGUMENT, {"x-priority": _INVALID_ARGUMENT}
                )
            )
            channel.close_nowait()
    except BrokerError as error:
        if connection.close_error or not error.reply_code:
            raise
        # The broker also uses 403 for an internal exchange, a topic permission or a reserved name.
        return not (
            error.reply_code == ReplyCode.ACCESS_REFUSED
            and re.search("access to (queue|exchange) ", str(error))
        )
    return True
