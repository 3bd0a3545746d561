"""Handling of the `user_id` property when the gate republishes a message.

RabbitMQ closes the channel if `user_id` names another user, unless the connection's user has the
`impersonator` tag. Without that tag the gate moves the value to the `x-gate-user-id` header.
"""

from msgspec.structs import replace

from proxy.amqp.constants import ReplyCode
from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.broker.connection import BrokerConnection
from proxy.broker.dead_letter_format import USER_ID_HEADER
from proxy.broker.errors import BrokerError
from proxy.broker.publisher import dry_run_publish

_PROBE_USER_ID = b"amqp-gate asks whether it may keep user_id"
_REFUSAL_REPLY_CODES = (
    ReplyCode.ACCESS_REFUSED,
    ReplyCode.NOT_FOUND,
    ReplyCode.PRECONDITION_FAILED,
)


def move_user_id_to_header(message: Message) -> Message:
    """Return `message` with its `user_id` property moved to the `x-gate-user-id` header."""
    properties = Properties(message.properties)
    user_id = properties.fields.pop("user_id")
    properties.drop_headers(USER_ID_HEADER.__eq__).add_header(USER_ID_HEADER, user_id)
    return replace(message, properties=properties.encode())


class UserIdPolicy:
    """Keeps or moves `user_id`, according to the permission of one connection's user.

    The permission is checked once, at the first message that needs it. Create a new policy for
    each publishing channel: a revoked permission closes the channel.
    """

    def __init__(self, connection: BrokerConnection) -> None:
        self.may_impersonate: bool | None = None
        """Whether the user may publish another user's `user_id`. None until it is checked."""
        self._connection = connection

    def try_apply_policy(self, message: Message) -> Message | None:
        """Return `message` in publishable form, or None if `check_permission` must run first."""
        if self.may_impersonate:
            return message
        user = self._connection.user
        if Properties(message.properties).fields.get("user_id", user) == user:
            return message
        return None if self.may_impersonate is None else move_user_id_to_header(message)

    async def apply_policy(self, message: Message, exchange: bytes, routing_key: bytes) -> Message:
        """Return `message` in publishable form, calling `check_permission` first if necessary."""
        while (publishable_message := self.try_apply_policy(message)) is None:
            await self.check_permission(exchange, routing_key)
        return publishable_message

    async def check_permission(self, exchange: bytes, routing_key: bytes) -> None:
        """Set `may_impersonate` from a dry-run publish to `exchange`. Raises BrokerError."""
        properties = Properties()
        properties.fields["user_id"] = _PROBE_USER_ID
        probe = OutgoingMessage(exchange, routing_key, properties.encode(), b"")
        try:
            await dry_run_publish(self._connection, probe)
        except BrokerError as error:
            if error.reply_code not in _REFUSAL_REPLY_CODES:
                raise
            self.may_impersonate = False
        else:
            self.may_impersonate = True
