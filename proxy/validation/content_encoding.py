"""Compression and character sets of message bodies."""

import codecs
import gzip
import re
import zlib
from compression import zstd
from encodings import normalize_encoding
from encodings.aliases import aliases

import msgspec

from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus

MAX_COMPRESSED_MEMBERS = 256
"""The limit on concatenated gzip members or zstd frames."""

_GZIP_OR_ZLIB_WBITS = 32 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"
_COMPRESSION_NAMES = frozenset({"gzip", "x_gzip", "deflate", "zlib", "zstd"})
# The magic number of a frame, or of a skippable frame.
_match_zstd_magic = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18").match
_INPUT_CHUNK_BYTES = 64 << 10
# An allowlist, because Python has codecs that are not character sets (such as punycode) and
# caches every codec name that is looked up.
_CHARSETS = frozenset(
    name
    for name in {*aliases.values(), "koi8_u", "cp874"}
    if re.match(r"utf_(16|32)|latin|iso8859|cp\d|shift_jis|euc|gb|big5|koi8|mac_|tis", name)
)
_BIG_ENDIAN_BOMS = frozendict(utf_16=codecs.BOM_UTF16_BE, utf_32=codecs.BOM_UTF32_BE)


def import_charset_codecs() -> None:
    """Import the codec of every supported charset, which Python otherwise does on first use."""
    for charset in _CHARSETS:
        codecs.lookup(charset)


class BodyDecodeError(ValueError):
    """A body cannot be decoded. The error message contains no data from the body."""

    def __init__(self, reason: DeadLetterReason, rule: str, pointer: str = "") -> None:
        super().__init__(rule)
        self.reason, self.rule, self.pointer = reason, rule, pointer

    def create_result(self, type_name: str) -> ValidationResult:
        """Return the INVALID result for a message of the registered type `type_name`."""
        return ValidationResult(
            ValidationStatus.INVALID, type_name, "", self.reason, self.pointer, self.rule
        )


class ContentEncoding(msgspec.Struct, frozen=True):
    """The compression and character set that a message declares for its body."""

    is_compressed: bool = False
    charset: str | None = None
    """A Python codec name, or None for UTF-8."""

    @classmethod
    def from_properties(
        cls, content_type: bytes, content_encoding: bytes, compression: object
    ) -> ContentEncoding:
        """Parse the two properties and the value of a framework's `compression` header.

        Unrecognized tokens are ignored, because clients send many non-standard values.
        """
        tokens = re.findall(rb'charset\s*=\s*"?([-\w]+)', content_type.lower())
        tokens += re.findall(rb"[-\w]+", content_encoding.lower())
        if isinstance(compression, bytes):
            tokens.append(compression.lower().rpartition(b"/")[2][:16])
        names = [normalize_encoding(token.decode()) for token in tokens if token.isascii()]
        codec_names = (aliases.get(name, name) for name in names)
        charset = next((name for name in codec_names if name in _CHARSETS or name == "utf_8"), None)
        is_compressed = not _COMPRESSION_NAMES.isdisjoint(names)
        return cls(is_compressed, None if charset == "utf_8" else charset)

    def convert_to_utf8(self, data: bytes) -> bytes:
        """Convert decompressed `data` from the declared charset. Raises BodyDecodeError."""
        if self.charset is None:
            return data
        try:
            return data.decode(self._get_codec_name(data)).encode()
        except UnicodeError:
            raise BodyDecodeError(
                DeadLetterReason.MALFORMED_BODY, "cannot be decoded with the declared charset"
            ) from None

    def encode_text(self, text: str, original: bytes) -> bytes:
        """Encode `text` in the declared charset, with the byte order and BOM of `original`."""
        codec_name = self._get_codec_name(original)
        has_bom = original[:4].decode(codec_name, "ignore").startswith("\ufeff")
        return ("\ufeff" + text if has_bom else text).encode(codec_name)

    def _get_codec_name(self, data: bytes) -> str:
        if self.charset not in _BIG_ENDIAN_BOMS:
            return self.charset or "utf_8"
        # Without a BOM, Java writes big-endian and .NET little-endian. JSON starts with an ASCII
        # character, so a leading zero byte means big-endian.
        is_big_endian = data.startswith((_BIG_ENDIAN_BOMS[self.charset], b"\x00"))
        return self.charset + ("_be" if is_big_endian else "_le")


def decompress_body(body: bytes, max_bytes: int) -> bytes | None:
    """Decompress gzip, zlib or zstd data, or return None once the output exceeds `max_bytes`.

    Raises BodyDecodeError.
    """
    is_zstd = _match_zstd_magic(body)
    chunks, size, offset = [], 0, 0
    for _ in range(MAX_COMPRESSED_MEMBERS):
        decompressor = (
            zstd.ZstdDecompressor() if is_zstd else zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
        )
        # The input is passed in chunks, because each member copies the unused input.
        while not decompressor.eof:
            if not (data := body[offset : offset + _INPUT_CHUNK_BYTES]):
                raise BodyDecodeError(
                    DeadLetterReason.MALFORMED_BODY, "the compressed data is truncated"
                )
            try:
                chunks.append(decompressor.decompress(data, max_bytes + 1 - size))
            except zlib.error, zstd.ZstdError:
                raise BodyDecodeError(
                    DeadLetterReason.MALFORMED_BODY, "not valid gzip, zlib or zstd data"
                ) from None
            size += len(chunks[-1])
            if size > max_bytes:
                return None
            offset += len(data) - len(decompressor.unused_data)
        if offset == len(body):
            return b"".join(chunks)
    rule = f"more than {MAX_COMPRESSED_MEMBERS} {'zstd frames' if is_zstd else 'gzip members'}"
    raise BodyDecodeError(DeadLetterReason.TOO_LARGE, rule)


def compress_body(data: bytes, original: bytes) -> bytes:
    """Compress `data` in the same format (gzip, zlib or zstd) as `original`."""
    if _match_zstd_magic(original):
        return zstd.compress(data)
    return gzip.compress(data, mtime=0) if original.startswith(_GZIP_MAGIC) else zlib.compress(data)
