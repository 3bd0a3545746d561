"""Errors of a connection, a channel or the topology, as opposed to invalid messages."""

from enum import StrEnum

from proxy.amqp.constants import ReplyCode
from proxy.broker.confirm_tracker import PublishFailure
from proxy.telemetry.logs import log


class PauseCause(StrEnum):
    """Why a route is paused. The values are metric labels and log values."""

    UNREACHABLE = "unreachable"
    LOGIN_REFUSED = "login_refused"
    FORBIDDEN = "forbidden"
    MISSING = "missing"
    REFUSED = "refused"
    FULL = "full"
    UNCONFIRMED = "unconfirmed"
    ALARM = "alarm"
    DEAD_LETTER_PATH = "dead_letter_path"
    LOOP = "loop"
    REGISTRY = "registry"
    INTERNAL = "internal"


_CAUSE_BY_REPLY_CODE: frozendict[int, PauseCause] = frozendict(
    {
        ReplyCode.CONNECTION_FORCED: PauseCause.UNREACHABLE,
        ReplyCode.ACCESS_REFUSED: PauseCause.FORBIDDEN,
        ReplyCode.NOT_FOUND: PauseCause.MISSING,
    }
)
_POISON_MESSAGE_REPLY_CODES = (
    ReplyCode.CONTENT_TOO_LARGE,
    ReplyCode.PRECONDITION_FAILED,
    ReplyCode.FRAME_ERROR,
    ReplyCode.SYNTAX_ERROR,
    ReplyCode.INTERNAL_ERROR,
)


class BrokerError(Exception):
    """A failed broker operation. The text contains no credentials and no payload."""

    def __init__(self, cause: PauseCause, text: str, reply_code: int = 0) -> None:
        super().__init__(text)
        self.cause = cause
        self.reply_code = reply_code
        """The reply code if the broker closed the channel or connection; otherwise 0."""
        self.is_connection_error = False
        """Whether an open connection, and not only a channel, closed with this error."""

    @classmethod
    def from_close(cls, reply_code: int, reply_text: str) -> BrokerError:
        """Create the error for a channel.close or connection.close from the broker."""
        return cls(_CAUSE_BY_REPLY_CODE.get(reply_code, PauseCause.REFUSED), reply_text, reply_code)

    @property
    def may_be_poison_message(self) -> bool:
        """Whether the content of a published message can cause this reply code."""
        return self.reply_code in _POISON_MESSAGE_REPLY_CODES

    # RabbitMQ uses one reply code for several causes, so these inspect its reply text.

    @property
    def is_entity_missing(self) -> bool:
        """Whether an entity does not exist. A queue whose node is down gets a 404 too."""
        return self.reply_code == ReplyCode.NOT_FOUND and str(self).startswith("NOT_FOUND - no ")

    @property
    def is_user_id_mismatch(self) -> bool:
        """Whether the broker refused a `user_id` property that names another user."""
        return self.may_be_poison_message and "user_id" in str(self)

    @property
    def is_size_limit_exceeded(self) -> bool:
        """Whether the broker refused a message or a frame because of its size."""
        return self.may_be_poison_message and (
            "size" in str(self) or "frame_too_large" in str(self)
        )


class PublishError(BrokerError):
    """The broker returned or nacked a message that was published to `exchange`."""

    def __init__(self, exchange: str, failure: PublishFailure) -> None:
        if failure is PublishFailure.NACKED:
            text = f"a queue bound to {exchange!r} is full or down, and sent a nack"
            super().__init__(PauseCause.FULL, text)
        else:
            super().__init__(PauseCause.MISSING, f"no queue is bound to {exchange!r}")
        self.failure = failure


class MissingEntityError(BrokerError):
    """An exchange or a queue does not exist, and the caller may not declare it."""

    def __init__(self, entity_label: str) -> None:
        self.description = f"{entity_label}, which does not exist"
        """The text for a caller that does not wait for the entity."""
        super().__init__(PauseCause.MISSING, f"waiting for {self.description}")


def convert_exception(error: BaseException, **log_fields: str) -> BrokerError:
    """Return a BrokerError unchanged. Log any other `error`, and give it the cause INTERNAL."""
    if isinstance(error, BrokerError):
        return error
    log.error("internal error", **log_fields, exc_info=error)
    return BrokerError(PauseCause.INTERNAL, f"internal error: {type(error).__name__}")


def create_alarm_error() -> BrokerError:
    """Create the error for a connection that a resource alarm has blocked."""
    return BrokerError(PauseCause.ALARM, "the broker has a memory or disk alarm")
