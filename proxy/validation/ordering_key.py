"""Reads the `ordering_key` of a message."""

from proxy.amqp.frames import Message, ProtocolError
from proxy.common.json_extractor import JsonFieldExtractor
from proxy.config.validation import ValidationSettings
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.envelope import EnvelopeSelector
from proxy.validation.locators import convert_to_text, parse_json_value, read_locator


class OrderingKeyReader:
    """Reads one locator. A body is unpacked as the `format` of `settings` specifies."""

    def __init__(self, locator: str, settings: ValidationSettings, max_body_bytes: int) -> None:
        """Raises ValueError for a JSON pointer that `JsonFieldExtractor` does not support."""
        self._locator = locator
        self._max_body_bytes = max_body_bytes
        self._envelope_selector = EnvelopeSelector(settings)
        self._extractor = None
        if locator.startswith("body:"):
            self._extractor = JsonFieldExtractor([locator.removeprefix("body:")])

    def read_key(self, message: Message) -> str | None:
        """Return the key as text, or None unless the message has a string or number there."""
        try:
            if self._extractor is None:
                return read_locator(self._locator, message)
            selector = self._envelope_selector
            properties = selector.property_reader.read_properties(message.properties)
            parser = selector.select_parser(properties)
            codec = parser.create_codec(properties, self._max_body_bytes)
            text = codec.encoding.convert_to_utf8(codec.unpack_body(message.body)[1])
            return convert_to_text(parse_json_value(self._extractor.extract_fields(text)[-1]))
        except BodyDecodeError, ProtocolError, ValueError, RecursionError:
            return None
