"""The index of one scan, from which every page is rendered.

Only the fields that filters need are in memory. Bodies and search texts are in temporary files.
"""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from http import HTTPStatus
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, Self

import msgspec

from proxy.amqp.frames import Message
from proxy.config.field_types import parse_duration
from proxy.console.access import Target
from proxy.console.blob_file import BlobFile
from proxy.console.body_view import encode_json
from proxy.console.errors import RequestError
from proxy.dlq.masking import MessageContent, iter_texts
from proxy.dlq.models import DeadLetter, compute_group_id
from proxy.dlq.reader import StoredMessages
from proxy.dlq.summaries import DeadLetterGroup, GroupedCounts

_MIN_HISTOGRAM_SECONDS = 3600
_get_time = attrgetter("time")


class IndexEntry(msgspec.Struct, gc=False):
    """One dead letter of a snapshot."""

    key: bytes
    """Identifies the message in URLs and in later scans. Exact duplicates share it."""
    group: DeadLetterGroup
    producer: str
    time: float
    """0 if unknown."""
    is_valid: bool
    blob_index: int


class MessageRow(msgspec.Struct, array_like=True, gc=False):
    """The fields of a dead letter that lists and permission checks need."""

    message_id: str | None
    routing_key: str
    byte_count: int
    targets: frozenset[Target]


_decode_row = msgspec.msgpack.Decoder(MessageRow).decode
_decode_message = msgspec.msgpack.Decoder(Message).decode


@dataclass(frozen=True)
class Query:
    """A selection of dead letters. The fields are URL parameters, and `""` matches everything."""

    message: str = ""
    group: str = ""
    queue: str = ""
    type: str = ""
    reason: str = ""
    producer: str = ""
    newer_than: str = ""
    contains: str = ""

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """Read the query from URL or form parameters."""
        return cls(**{field.name: parameters.get(field.name, "") for field in fields(cls)})

    def get_parameters(self) -> dict[str, str]:
        """Return the conditions that are set."""
        return {name: value for name, value in vars(self).items() if value}


class Snapshot:
    """The dead letters of all queues. After `finish_scan`, `entries` is in ascending time order."""

    def __init__(self) -> None:
        self.time = time.time()
        self.entries: list[IndexEntry] = []
        self.depths: dict[str, int] = {}
        """The depth of each existing queue before the scan, less what the console has removed."""
        self.warnings: list[str] = []
        self.groups = GroupedCounts()
        self._producers: dict[str, str] = {}
        self._rows, self._search_texts, self._messages = BlobFile(), BlobFile(), BlobFile()

    def add_dead_letter(
        self,
        dead_letter: DeadLetter,
        key: bytes,
        targets: frozenset[Target],
        content: MessageContent,
    ) -> None:
        """Index `dead_letter`. Only the masked `content` of its body and headers is searchable."""
        message, result = dead_letter.message, dead_letter.validation_result
        row = MessageRow(
            dead_letter.get_property("message_id"),
            message.routing_key.decode(errors="backslashreplace"),
            len(message.body),
            targets,
        )
        texts = (
            row.message_id,
            row.routing_key,
            dead_letter.get_property("correlation_id"),
            dead_letter.trace_id,
            *iter_texts(content.headers),
            "" if content.body is None else encode_json(content.body).decode(),
        )
        self._search_texts.append_blob(
            "\0".join(text for text in texts if text).casefold().encode()
        )
        self._messages.append_blob(msgspec.msgpack.encode(dead_letter.stored))
        producer, group = dead_letter.producer or "", self.groups.add_dead_letter(dead_letter)
        # The group for types beyond MAX_GROUPS has no id, but needs a URL.
        group.id = group.id or compute_group_id(
            (group.queue, group.route, group.reason, group.type, group.error)
        )
        self.entries.append(
            IndexEntry(
                key,
                group,
                self._producers.setdefault(producer, producer),
                min(dead_letter.time or 0.0, self.time),
                bool(result and result.is_accepted),
                self._rows.append_blob(msgspec.msgpack.encode(row)),
            )
        )

    def finish_scan(self) -> None:
        """Sort the entries."""
        self.entries.sort(key=_get_time)

    def remove_entries(self, keys: Counter[bytes]) -> None:
        """Remove one entry for each occurrence in `keys`, which is consumed."""
        remaining_entries = []
        for entry in self.entries:
            if keys[entry.key]:
                keys[entry.key] -= 1
                self.depths[entry.group.queue] = self.depths.get(entry.group.queue, 0) - 1
            else:
                remaining_entries.append(entry)
        self.entries = remaining_entries

    def read_row(self, entry: IndexEntry) -> MessageRow:
        """Return the fields of `entry` that are not in memory."""
        return _decode_row(self._rows.read_blob(entry.blob_index))

    def read_message(self, entry: IndexEntry) -> Message:
        """Return the message of `entry` as the dead-letter queue stores it."""
        return _decode_message(self._messages.read_blob(entry.blob_index))

    def select_messages(self, keys: set[bytes]) -> StoredMessages:
        """Return the messages that have one of `keys`, in the order of the scan."""
        entries = [entry for entry in self.entries if entry.key in keys]
        entries.sort(key=attrgetter("blob_index"))
        messages = ((entry.group.queue, self.read_message(entry)) for entry in entries)
        return StoredMessages("snapshot", len(entries), messages)

    def find_group(self, group_id: str) -> DeadLetterGroup | None:
        """Return the group with `group_id`, even if the console has since emptied it."""
        return next((item for item in self.groups.get_sorted_groups() if item.id == group_id), None)

    def select_entries(self, query: Query, queues: frozenset[str]) -> list[IndexEntry]:
        """Return the entries of `queues` that match `query`. Raises RequestError."""
        try:
            key = bytes.fromhex(query.message)
            start_time = time.time() - parse_duration(query.newer_than) if query.newer_than else 0
        except ValueError as error:
            raise RequestError(HTTPStatus.BAD_REQUEST, f"Invalid filter: {error}") from None
        groups = {
            id(group)
            for group in self.groups.get_sorted_groups()
            if group.queue in queues
            and query.group in ("", group.id)
            and query.queue in ("", group.queue)
            and query.type in ("", group.type)
            and query.reason in ("", group.reason)
        }
        entries = self.entries[bisect_left(self.entries, start_time, key=_get_time) :]
        if query.message:
            return [entry for entry in entries if entry.key == key and id(entry.group) in groups][
                :1
            ]
        entries = [entry for entry in entries if id(entry.group) in groups]
        if query.producer:
            entries = [entry for entry in entries if entry.producer == query.producer]
        if query.contains:
            text = query.contains.casefold().encode(errors="replace")
            # A quote or backslash is escaped within a string of the body.
            needles = {text, encode_json(text.decode())[1:-1]}
            indexes = set[int]().union(*map(self._search_texts.find_indexes, needles))
            entries = [entry for entry in entries if entry.blob_index in indexes]
        return entries


class Histogram(NamedTuple):
    """The number of dead letters in equal intervals from `start_time` to `end_time`."""

    counts: list[int]
    start_time: float
    end_time: float


class GroupSummary(NamedTuple):
    """A group and its entries within a selection."""

    group: DeadLetterGroup
    entries: list[IndexEntry]
    producers: list[tuple[str, int]]
    valid_count: int


def get_oldest_time(entries: list[IndexEntry]) -> float | None:
    """Return the first known time in `entries`, which are sorted by time."""
    index = bisect_left(entries, 1, key=_get_time)
    return entries[index].time if index < len(entries) else None


def build_histogram(
    entries: list[IndexEntry], start_time: float | None, end_time: float, bucket_count: int
) -> Histogram:
    """Count `entries`, which are sorted by time, from `start_time` or at least an hour ago."""
    start_time = min(start_time or end_time, end_time - _MIN_HISTOGRAM_SECONDS)
    width = (end_time - start_time) / bucket_count
    boundaries = [
        bisect_left(entries, start_time + index * width, key=_get_time)
        for index in range(bucket_count)
    ]
    counts = [end - start for start, end in pairwise([*boundaries, len(entries)])]
    return Histogram(counts, start_time, end_time)


def count_producers(entries: list[IndexEntry]) -> list[tuple[str, int]]:
    """Return the known producers of `entries` with their counts, most frequent first."""
    return Counter(filter(None, map(attrgetter("producer"), entries))).most_common()


def summarize_groups(entries: list[IndexEntry]) -> list[GroupSummary]:
    """Return the groups of `entries` in descending order of count."""
    entries_by_group = defaultdict[int, list[IndexEntry]](list)
    for entry in entries:
        entries_by_group[id(entry.group)].append(entry)
    return [
        GroupSummary(
            members[0].group,
            members,
            count_producers(members),
            sum(map(attrgetter("is_valid"), members)),
        )
        for members in sorted(entries_by_group.values(), key=len, reverse=True)
    ]
