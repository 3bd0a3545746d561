"""Reads message bodies from JSON and JSON Lines files."""

import codecs
from collections.abc import Iterator
from typing import IO

import msgspec

from proxy.common.json_extractor import BOM
from proxy.sampling.collector import SampleError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def read_bodies(stream: IO[bytes], name: str, max_bytes: int) -> Iterator[tuple[str, bytes]]:
    """Yield the location and the text of each body. Raises SampleError or OSError.

    A file is JSON Lines if it has such a suffix or its first line is a complete JSON value. A body
    above `max_bytes` is truncated to a size that still exceeds the limit.
    """
    read_size = max_bytes + len(BOM) + len(b"\r\n") + 1
    is_json_lines = name.lower().endswith(_JSON_LINES_SUFFIXES)
    line_number = 0
    while line := stream.readline(read_size):
        line_number += 1
        if line_number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise SampleError(f"{name}: the file is UTF-16; save it as UTF-8")
        if not (body := line.removeprefix(BOM).rstrip(b"\r\n")).strip():
            continue
        if not (is_json_lines or _is_json_value(body)):
            yield name, b"\n" * (line_number - 1) + line.removeprefix(BOM) + stream.read(read_size)
            return
        is_json_lines = True
        yield f"{name}:{line_number}", body


def _is_json_value(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except ValueError, RecursionError:
        return False
    return True
