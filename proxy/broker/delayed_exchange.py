"""Recognizes the returns of a delayed-message exchange, which are not failures.

The `x-delayed-message` exchange type stores a message that has an `x-delay` header, and routes it
when the delay ends. It returns every such mandatory publish, because no queue has it yet.
"""

import asyncio
import re

from proxy.amqp import field_tables, methods
from proxy.amqp.constants import ReplyCode
from proxy.amqp.properties import Properties
from proxy.broker.errors import BrokerError
from proxy.broker.topology_client import TopologyClient
from proxy.config.routes import RouteSettings
from proxy.config.settings import SourceSettings

DELAYED_EXCHANGE_TYPE = "x-delayed-message"
UNKNOWN_TYPE_EXPLANATION = (
    "the exchange returned a message with x-delay, and still delivers it if its type is "
    "x-delayed-message; set exchange_type, or grant the configure permission on the exchange"
)

_DELAY_HEADER = b"x-delay"
_MAX_DELAY_MILLISECONDS = 2**32 - 1
_NUMERIC_TYPE_CODES = b"BsuIilLfd"
"""The field types that the plugin accepts, in addition to strings."""
_INTEGER_PATTERN = re.compile(rb"\+?0*(\d{1,10})")
_CURRENT_TYPE_PATTERN = re.compile(r"inequivalent arg 'type' .* but current is '+([^']+)'+$")


def requests_delay(properties: bytes) -> bool:
    """Return whether a delayed-message exchange would store a message with `properties`."""
    if _DELAY_HEADER not in properties:
        return False
    values = [
        value for name, value in Properties(properties).headers or () if name == _DELAY_HEADER
    ]
    return bool(values) and all(map(_is_valid_delay, values))


def _is_valid_delay(encoded_value: bytes) -> bool:
    value = field_tables.decode_value(encoded_value)
    if isinstance(value, bytes) and (match := _INTEGER_PATTERN.fullmatch(value)):
        value = int(match[1])
    elif encoded_value[0] not in _NUMERIC_TYPE_CODES:
        return False
    return bool(1 <= value <= _MAX_DELAY_MILLISECONDS)


class DelayedExchangeDetector:
    """Determines on demand, and then caches, whether one exchange is a delayed-message exchange."""

    def __init__(self, client: TopologyClient, exchange: str, source: SourceSettings) -> None:
        """An explicit `exchange_type` in `source` applies if the broker hides the type."""
        self.is_delayed: bool | None = None
        """The result of `detect_type`. None before that call, or if the type is unknown."""
        self.is_detected = False
        self._client, self._exchange, self._source = client, exchange, source
        self._lock = asyncio.Lock()

    def clear_cache(self) -> None:
        """Discard the result, because the exchange may have been recreated with another type."""
        self.is_delayed, self.is_detected = None, False

    async def detect_type(self) -> None:
        """Set `is_delayed` and `is_detected`, unless they are cached. Raises BrokerError."""
        async with self._lock:
            if not self.is_detected:
                self.is_delayed = await self._query_broker()
                self.is_detected = True

    async def is_stored_on_return(self, properties: bytes) -> bool:
        """Return whether the exchange has stored a message that it returned. Raises BrokerError."""
        if not requests_delay(properties):
            return False
        await self.detect_type()
        return bool(self.is_delayed)

    async def _query_broker(self) -> bool | None:
        """AMQP cannot read a type, but the error for a declare with another type names it."""
        try:
            # The passive declare fails for a deleted exchange, which the second would create.
            for passive in (True, False):
                await self._client.call_method(
                    methods.encode_exchange_declare(self._exchange, "fanout", {}, passive=passive)
                )
        except BrokerError as error:
            if error.reply_code not in (ReplyCode.ACCESS_REFUSED, ReplyCode.PRECONDITION_FAILED):
                raise
            # The broker truncates a reply text to 255 bytes, so long names can hide the type.
            if match := _CURRENT_TYPE_PATTERN.search(str(error)):
                return match[1] == DELAYED_EXCHANGE_TYPE
            source = self._source
            if isinstance(source, RouteSettings) and source.exchange_type:
                return source.exchange_type == DELAYED_EXCHANGE_TYPE
            return None
        return False
