"""The export format: JSON Lines with every byte of each dead letter. This is a persisted format."""

import codecs
import json
from collections.abc import Iterator
from typing import IO, Any, Literal

import msgspec

from proxy.amqp.frames import Message, ProtocolError
from proxy.amqp.properties import Properties
from proxy.dlq.models import DeadLetter

MAX_LINE_BYTES = 1 << 30
_GZIP_MAGIC = b"\x1f\x8b"


class ExportError(ValueError):
    """An export file contains a malformed line."""


class _StoredMessage(msgspec.Struct, gc=False):
    exchange: bytes = msgspec.field(name="exchange")
    routing_key: bytes = msgspec.field(name="routing_key")
    properties: bytes = msgspec.field(name="properties")
    body: bytes = msgspec.field(name="body")


class _ExportRecord(msgspec.Struct, gc=False):
    format: Literal[1] = msgspec.field(name="format")
    queue: str = msgspec.field(name="queue")
    stored: _StoredMessage = msgspec.field(name="stored")


_decode_record = msgspec.json.Decoder(_ExportRecord).decode


def escape_json_control_characters(data: bytes) -> bytes:
    """Return equivalent JSON in which every non-printable character is escaped."""
    if data.isascii() and b"\x7f" not in data:
        return data
    text = data.decode()
    escapes = {
        ord(character): json.dumps(character)[1:-1]
        for character in set(text) - {"\n"}
        if not character.isprintable()
    }
    return text.translate(escapes | {0x7F: "\\u007f"}).encode()


def encode_export_line(dead_letter: DeadLetter, summary: dict[str, Any]) -> bytes:
    """Encode one line. Of `summary`, only `queue` is read back; the rest is informational."""
    message = dead_letter.stored
    stored = _StoredMessage(message.exchange, message.routing_key, message.properties, message.body)
    line = msgspec.json.encode({"format": 1, **summary, "stored": stored})
    return escape_json_control_characters(line) + b"\n"


def read_export_file(stream: IO[bytes]) -> Iterator[tuple[str, Message]]:
    """Yield each dead-letter queue name and message, with the line number as the delivery tag.

    Raises ExportError for a malformed line.
    """
    for line_number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1):
        if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
            continue
        try:
            if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise ProtocolError("the file is UTF-16; save it as UTF-8")
            if line.startswith(_GZIP_MAGIC):
                raise ProtocolError("the file is gzip-compressed; decompress it with gunzip")
            record = _decode_record(line)
            stored = record.stored
            if max(len(stored.exchange), len(stored.routing_key)) > 255:
                raise ProtocolError("the exchange or routing key exceeds 255 bytes")
            if Properties(stored.properties).encode() != stored.properties:
                raise ProtocolError("the message properties are malformed")
        except (ValueError, RecursionError) as error:
            raise ExportError(f"line {line_number} is not a `dlq export` record: {error}") from None
        yield (
            record.queue,
            Message(
                stored.exchange, stored.routing_key, stored.properties, stored.body, line_number
            ),
        )
