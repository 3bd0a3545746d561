"""Reads the file that lists the ids of intended findings."""

import re
from pathlib import Path

from proxy.cli.compat.report import FINDING_ID_LENGTH

_FINDING_ID_PATTERN = re.compile(f"[0-9a-f]{{{FINDING_ID_LENGTH}}}")


class AcceptFileError(Exception):
    """The file of `--accept` is unreadable or malformed."""


def read_accepted_ids(path: Path) -> dict[str, int]:
    """Return the line number of each finding id in `path`. Raises AcceptFileError."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AcceptFileError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AcceptFileError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    line_numbers = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if not (finding_id := line.partition("#")[0].strip().lower()):
            continue
        if not _FINDING_ID_PATTERN.fullmatch(finding_id):
            raise AcceptFileError(
                f"{path}:{line_number}: expected a finding id of {FINDING_ID_LENGTH} hexadecimal"
                f" digits and an optional # comment, found {line[:60]!r}"
            )
        line_numbers[finding_id] = line_number
    return line_numbers
