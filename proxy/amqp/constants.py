"""Constants of AMQP 0-9-1 and of RabbitMQ's extensions.

CPython specializes comparisons only for exact integers. Code that runs for each message therefore
binds the members it needs at module level: `_BASIC_ACK = int(MethodId.BASIC_ACK)`.
"""

from enum import IntEnum

DIRECT_REPLY_TO = b"amq.rabbitmq.reply-to"
"""The pseudo-queue of RabbitMQ's direct reply-to."""


class FrameType(IntEnum):
    """The first byte of a frame."""

    METHOD = 1
    HEADER = 2
    BODY = 3
    HEARTBEAT = 8


class MethodId(IntEnum):
    """The first four bytes of a method payload: the class id, then the method id."""

    CONNECTION_START = 10 << 16 | 10
    CONNECTION_START_OK = 10 << 16 | 11
    CONNECTION_TUNE = 10 << 16 | 30
    CONNECTION_TUNE_OK = 10 << 16 | 31
    CONNECTION_OPEN = 10 << 16 | 40
    CONNECTION_OPEN_OK = 10 << 16 | 41
    CONNECTION_CLOSE = 10 << 16 | 50
    CONNECTION_CLOSE_OK = 10 << 16 | 51
    CONNECTION_BLOCKED = 10 << 16 | 60
    CONNECTION_UNBLOCKED = 10 << 16 | 61
    CONNECTION_UPDATE_SECRET = 10 << 16 | 70

    CHANNEL_OPEN = 20 << 16 | 10
    CHANNEL_OPEN_OK = 20 << 16 | 11
    CHANNEL_FLOW = 20 << 16 | 20
    CHANNEL_FLOW_OK = 20 << 16 | 21
    CHANNEL_CLOSE = 20 << 16 | 40
    CHANNEL_CLOSE_OK = 20 << 16 | 41

    EXCHANGE_DECLARE = 40 << 16 | 10
    EXCHANGE_DELETE = 40 << 16 | 20

    QUEUE_DECLARE = 50 << 16 | 10
    QUEUE_DECLARE_OK = 50 << 16 | 11
    QUEUE_BIND = 50 << 16 | 20
    QUEUE_UNBIND = 50 << 16 | 50

    BASIC_QOS = 60 << 16 | 10
    BASIC_QOS_OK = 60 << 16 | 11
    BASIC_CONSUME = 60 << 16 | 20
    BASIC_CONSUME_OK = 60 << 16 | 21
    BASIC_CANCEL = 60 << 16 | 30
    BASIC_CANCEL_OK = 60 << 16 | 31
    BASIC_PUBLISH = 60 << 16 | 40
    BASIC_RETURN = 60 << 16 | 50
    BASIC_DELIVER = 60 << 16 | 60
    BASIC_GET = 60 << 16 | 70
    BASIC_GET_OK = 60 << 16 | 71
    BASIC_GET_EMPTY = 60 << 16 | 72
    BASIC_ACK = 60 << 16 | 80
    BASIC_REJECT = 60 << 16 | 90
    BASIC_RECOVER_ASYNC = 60 << 16 | 100
    BASIC_RECOVER = 60 << 16 | 110
    BASIC_RECOVER_OK = 60 << 16 | 111
    BASIC_NACK = 60 << 16 | 120

    CONFIRM_SELECT = 85 << 16 | 10
    CONFIRM_SELECT_OK = 85 << 16 | 11

    TX_SELECT = 90 << 16 | 10
    TX_COMMIT = 90 << 16 | 20
    TX_COMMIT_OK = 90 << 16 | 21
    TX_ROLLBACK = 90 << 16 | 30
    TX_ROLLBACK_OK = 90 << 16 | 31


class ReplyCode(IntEnum):
    """The reply code of connection.close, channel.close and basic.return."""

    SUCCESS = 200
    CONTENT_TOO_LARGE = 311
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    NOT_ALLOWED = 530
    INTERNAL_ERROR = 541
