"""The error reply that reports to an RPC caller why a message was dead-lettered. No I/O."""

import msgspec

from proxy.amqp.frames import Message
from proxy.amqp.properties import Properties
from proxy.broker.confirm_tracker import OutgoingMessage
from proxy.schemas.result import ValidationResult

ERROR_REPLY_TYPE = b"amqp-gate.error"


def build_error_reply(
    message: Message, source_name: str, result: ValidationResult
) -> OutgoingMessage:
    """Return the error reply for `message`. Its routing key is `reply_to`, or empty without one."""
    fields = Properties(message.properties).fields
    reply = Properties()
    reply.fields = {"content_type": b"application/json", "type": ERROR_REPLY_TYPE}
    if "correlation_id" in fields:
        reply.fields["correlation_id"] = fields["correlation_id"]
    reply.add_header(b"x-gate-reason", str(result.reason).encode())
    body = {
        "reason": result.reason,
        "error": result.error,
        "type": result.type,
        "route": source_name,
    }
    return OutgoingMessage(
        b"", fields.get("reply_to", b""), reply.encode(), msgspec.json.encode(body)
    )
