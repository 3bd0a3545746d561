"""An append-only list of byte strings in an unnamed temporary file, outside the heap."""

import os
import tempfile
import weakref
from array import array
from bisect import bisect_right

_SEARCH_CHUNK_BYTES = 1 << 20


class BlobFile:
    """The file is deleted with the last reference to this object. Methods raise OSError."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("Q", [0])
        weakref.finalize(self, self._file.raw.close)

    def append_blob(self, data: bytes) -> int:
        """Store `data`, and return its index."""
        self._file.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        return len(self._offsets) - 2

    def read_blob(self, index: int) -> bytes:
        """Return the blob at `index`."""
        return self._read_blobs(index, index + 1)

    def find_indexes(self, needle: bytes) -> set[int]:
        """Return the indexes of the blobs that contain `needle`."""
        offsets, indexes, start = self._offsets, set[int](), 0
        while start < len(offsets) - 1:
            base = offsets[start]
            end = max(start + 1, bisect_right(offsets, base + _SEARCH_CHUNK_BYTES) - 1)
            find = self._read_blobs(start, end).find
            indexes.update(
                index
                for index in range(start, end)
                if find(needle, offsets[index] - base, offsets[index + 1] - base) >= 0
            )
            start = end
        return indexes

    def _read_blobs(self, start: int, end: int) -> bytes:
        self._file.flush()
        offset = self._offsets[start]
        return os.pread(self._file.fileno(), self._offsets[end] - offset, offset)
