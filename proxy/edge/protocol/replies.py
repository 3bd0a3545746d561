"""The reply text and the basic.return that report an invalid publish to a client. No I/O."""

from proxy.amqp.constants import ReplyCode
from proxy.amqp.frames import Message
from proxy.amqp.methods import encode_basic_return
from proxy.schemas.result import ValidationResult


def format_refusal_text(result: ValidationResult) -> str:
    """Return the reply text for a message that failed validation with `result`."""
    return f"PRECONDITION_FAILED - {result.reason}: {result.error}"


def encode_refusal_return(message: Message, result: ValidationResult) -> bytes:
    """Return the payload of the basic.return method that reports `result` for `message`."""
    return encode_basic_return(message, ReplyCode.PRECONDITION_FAILED, format_refusal_text(result))
