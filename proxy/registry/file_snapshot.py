"""Records the state of the directories and files that a load used, to detect changes."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from proxy.registry.errors import RegistryError

MAX_DIRECTORY_DEPTH = 8

type FileSignature = tuple[int, ...]
"""The `stat` fields that change when a file's content does. Empty if it is not a regular file."""


def _get_signature(path: Path) -> FileSignature:
    try:
        status = path.stat()
    except OSError, ValueError:
        return ()
    if not stat.S_ISREG(status.st_mode):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def scan_directory(directory: Path) -> Iterator[str]:
    """Yield the relative path of each file and broken symlink below `directory`.

    Symlinks are followed and hidden names are skipped, as a mounted ConfigMap requires.
    Raise RegistryError if a directory cannot be listed.
    """
    pending: list[tuple[str, tuple[int, ...]]] = [("", ())]
    while pending:
        prefix, parent_inodes = pending.pop()
        try:
            entries = list(os.scandir(f"{directory}/{prefix}"))
        except OSError as error:
            if prefix == "lost+found/":
                continue
            raise RegistryError(f"{directory / prefix}: cannot be read: {error.strerror}") from None
        for entry in entries:
            if entry.name.startswith("."):
                continue
            try:
                inode = entry.stat().st_ino if entry.is_dir() else None
                is_file = entry.is_file() or not os.path.exists(entry)
            except OSError:
                inode, is_file = None, True
            if is_file:
                yield prefix + entry.name
            elif inode and len(parent_inodes) < MAX_DIRECTORY_DEPTH and inode not in parent_inodes:
                pending.append((f"{prefix}{entry.name}/", (*parent_inodes, inode)))


@dataclass
class FileSnapshot:
    """The listing of each directory and the signature of each file, when it was first used."""

    listings: dict[Path, set[str] | None] = field(default_factory=dict)
    """None for a directory that cannot be listed."""
    signatures: dict[Path, FileSignature] = field(default_factory=dict)

    def list_directory(self, directory: Path) -> set[str]:
        """Return and record the result of `scan_directory`. Raises RegistryError."""
        if (listing := self.listings.setdefault(directory)) is None:
            listing = self.listings[directory] = set(scan_directory(directory))
        return listing

    def record_file(self, path: Path) -> None:
        """Record the signature of `path`, which may be missing. Call it before reading."""
        if path not in self.signatures:
            self.signatures[path] = _get_signature(path)

    def iter_differences(self) -> Iterator[bool]:
        """Yield a value after each unit of work. A True value means that something changed."""
        for path, signature in self.signatures.items():
            yield _get_signature(path) != signature
        for directory, listing in self.listings.items():
            names = set()
            try:
                for name in scan_directory(directory):
                    names.add(name)
                    yield False
            except RegistryError:
                yield listing is not None
            else:
                yield names != listing
