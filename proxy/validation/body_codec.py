"""Decodes a message body to a JSON document, and encodes a modified document the same way."""

import json
from decimal import Decimal
from typing import Any, override

import msgspec

from proxy.common.json_extractor import BOM
from proxy.schemas.confluent_prefix import split_prefix
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.result import DeadLetterReason
from proxy.validation.content_encoding import (
    BodyDecodeError,
    ContentEncoding,
    compress_body,
    decompress_body,
)

MAX_BATCH_PARTS = 10_000
_PART_LENGTH_BYTES = 4


def parse_exact_number(text: str) -> float | Decimal:
    """Parse a JSON number as a float if that round-trips exactly, and as a Decimal otherwise."""
    if repr(number := float(text)) == text:
        return number
    try:
        return number if Decimal(repr(number)) == Decimal(text) else Decimal(text)
    except ArithmeticError:
        raise msgspec.DecodeError("number out of range") from None


_decode_json = msgspec.json.Decoder(float_hook=parse_exact_number).decode
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class BodyCodec:
    """The layers around a body's content: compression, then the Confluent prefix, then charset."""

    __slots__ = ("_has_prefix", "_max_body_bytes", "encoding")

    def __init__(self, encoding: ContentEncoding, has_prefix: bool, max_body_bytes: int) -> None:
        self.encoding = encoding
        self._has_prefix = has_prefix
        self._max_body_bytes = max_body_bytes

    def unpack_body_within(self, body: bytes, max_bytes: int) -> tuple[bytes, bytes] | None:
        """Return the Confluent prefix, if any, and the decompressed content in its own charset.

        Returns None if the body exceeds `max_bytes` but may be within `limits.body`.
        Raises BodyDecodeError.
        """
        limit = self._max_body_bytes
        if len(body) > limit:
            raise BodyDecodeError(
                DeadLetterReason.TOO_LARGE, f"larger than limits.body, {limit} bytes"
            )
        if self.encoding.is_compressed:
            decompressed = decompress_body(body, min(max_bytes, limit))
            if decompressed is None:
                if max_bytes < limit:
                    return None
                rule = f"larger than limits.body, {limit} bytes, after decompression"
                raise BodyDecodeError(DeadLetterReason.TOO_LARGE, rule)
            body = decompressed
        elif len(body) > max_bytes:
            return None
        if not self._has_prefix:
            return b"", body
        if unpacked := split_prefix(body):
            return unpacked
        raise BodyDecodeError(
            DeadLetterReason.MALFORMED_BODY, "does not start with a schema id or GUID prefix"
        )

    def unpack_body(self, body: bytes) -> tuple[bytes, bytes]:
        """Unpack a body of any size up to `limits.body`. Raises BodyDecodeError."""
        unpacked = self.unpack_body_within(body, self._max_body_bytes)
        assert unpacked is not None
        return unpacked

    def decode_body(self, body: bytes) -> Any:
        """Parse the whole body as JSON with exact numbers. Raises BodyDecodeError."""
        _, content = self.unpack_body(body)
        try:
            return _decode_json(self.encoding.convert_to_utf8(content).removeprefix(BOM))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BodyDecodeError(*classify_parse_error(error)) from None

    def encode_body(self, document: Any, original_body: bytes) -> bytes:
        """Encode `document` with the charset, prefix and compression of `original_body`.

        Raises ValueError.
        """
        return self._compress_body(self._encode_content(document, original_body), original_body)

    def replace_content(self, content: bytes, original_body: bytes) -> bytes:
        """Return binary `content` with the prefix and compression of `original_body`."""
        return self._compress_body(self.unpack_body(original_body)[0] + content, original_body)

    def _compress_body(self, body: bytes, original_body: bytes) -> bytes:
        return compress_body(body, original_body) if self.encoding.is_compressed else body

    def _encode_content(self, document: Any, original_body: bytes) -> bytes:
        prefix, original_content = self.unpack_body(original_body)
        return prefix + _encode_document(document, self.encoding, original_content)


class BatchCodec(BodyCodec):
    """Presents a Spring batch, in which each part follows its 4-byte length, as a JSON array."""

    __slots__ = ("_part_encoding",)

    def __init__(self, encoding: ContentEncoding, max_body_bytes: int) -> None:
        # Compression applies to the whole batch, and the charset to each part.
        super().__init__(ContentEncoding(encoding.is_compressed), False, max_body_bytes)
        self._part_encoding = encoding

    @override
    def unpack_body_within(self, body: bytes, max_bytes: int) -> tuple[bytes, bytes] | None:
        """Return an empty prefix and the array in UTF-8. Raises BodyDecodeError."""
        if (unpacked := super().unpack_body_within(body, max_bytes)) is None:
            return None
        texts = []
        for index, part in enumerate(_split_batch(unpacked[1])):
            texts.append(self._part_encoding.convert_to_utf8(part).removeprefix(BOM))
            # Each part must be one value, or the array would have other elements than the batch.
            try:
                msgspec.json.decode(texts[-1], type=msgspec.Raw)
            except (ValueError, RecursionError) as error:
                raise BodyDecodeError(*classify_parse_error(error), f"/{index}") from None
        return b"", b"[%b]" % b",".join(texts)

    @override
    def _encode_content(self, document: Any, original_body: bytes) -> bytes:
        if not isinstance(document, list):
            raise ValueError("a batch must remain an array")
        unpacked = super().unpack_body_within(original_body, self._max_body_bytes)
        assert unpacked is not None
        first_part = _split_batch(unpacked[1])[0]
        parts = (_encode_document(item, self._part_encoding, first_part) for item in document)
        return b"".join(len(part).to_bytes(_PART_LENGTH_BYTES) + part for part in parts)


def _split_batch(content: bytes) -> list[bytes]:
    parts, end = [], 0
    for _ in range(MAX_BATCH_PARTS):
        start = end + _PART_LENGTH_BYTES
        end = start + int.from_bytes(content[end:start])
        if end > len(content):
            raise BodyDecodeError(DeadLetterReason.MALFORMED_BODY, "the batch is truncated")
        parts.append(content[start:end])
        if end == len(content):
            return parts
    raise BodyDecodeError(DeadLetterReason.TOO_LARGE, f"more than {MAX_BATCH_PARTS} batch parts")


def _encode_document(document: Any, encoding: ContentEncoding, original_content: bytes) -> bytes:
    text = _encode_json(document).decode()
    try:
        return encoding.encode_text(text, original_content)
    except UnicodeEncodeError:
        escaped = "".join(char if char.isascii() else json.dumps(char)[1:-1] for char in text)
        return encoding.encode_text(escaped, original_content)
