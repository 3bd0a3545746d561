"""The settings file of a running gate, and whether it changed since it was last read."""

import stat
from pathlib import Path


class SettingsFile:
    """Polls with `stat`, which also detects a replaced symlink, as in a ConfigMap update.

    Create it before the first read, so that no change is missed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._signature = self._read_signature()
        self.is_reloadable = bool(self._signature)
        """False for a pipe, such as /dev/stdin, which can be read only once."""

    def has_changed(self) -> bool:
        """Return whether the file changed since the last `mark_as_read`."""
        return self.is_reloadable and self._read_signature() != self._signature

    def mark_as_read(self) -> None:
        """Make the current state of the file the baseline of `has_changed`."""
        self._signature = self._read_signature()

    def _read_signature(self) -> tuple[int, ...]:
        """Return an empty tuple unless the path is a regular file."""
        try:
            status = self.path.stat()
        except OSError:
            return ()
        if not stat.S_ISREG(status.st_mode):
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
