"""Reads the dead letters that match a filter, from dead-letter queues or from an export file."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import IO, NamedTuple

from proxy.amqp.frames import Message, ProtocolError
from proxy.amqp.properties import Properties
from proxy.broker import topology_spec
from proxy.broker.connection import ConnectionFactory
from proxy.broker.topology_client import TopologyClient
from proxy.config.settings import Settings
from proxy.dlq.batch_consumer import BATCH_BYTES
from proxy.dlq.export import read_export_file
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.inspector import DeadLetterInspector
from proxy.dlq.masking import DeadLetterMasker, MessageContent
from proxy.dlq.models import DeadLetter, DeadLetterParser
from proxy.dlq.queue_scan import MAX_BATCH_SIZE, QueueScan, RemoveCallback, ScanControl
from proxy.dlq.summaries import decode_headers
from proxy.schemas.result import DeadLetterReason

type BatchHandler = Callable[[AsyncIterator[DeadLetter], RemoveCallback], Awaitable[None]]
"""Receives the matches of one batch, and calls `count_toward_limit` for each that it processes."""

_YIELD_INTERVAL = 64
"""After this many messages, the event loop handles the rotation, signals and console requests."""
_UNDESCRIBED_REASONS = (
    DeadLetterReason.MALFORMED_BODY,
    DeadLetterReason.MISSING_TYPE,
    DeadLetterReason.UNKNOWN_TYPE,
)


class StoredMessages(NamedTuple):
    """Dead letters that an earlier scan has saved."""

    name: str
    total_count: int
    messages: Iterable[tuple[str, Message]]
    """Each message, after the name of its dead-letter queue."""


class DeadLetterReader:
    """The state of one request to DeadLetterService. Its methods raise BrokerError."""

    def __init__(
        self,
        settings: Settings,
        connection_factory: ConnectionFactory,
        inspector: DeadLetterInspector,
        masker: DeadLetterMasker,
        dead_letter_filter: DeadLetterFilter,
        control: ScanControl,
        stored_messages: StoredMessages | None = None,
    ) -> None:
        """A scan that removes nothing reads `stored_messages`, if given, instead of the queues."""
        self._stored_messages = stored_messages
        self.settings, self.inspector, self.control = settings, inspector, control
        self.connection_factory, self.masker = connection_factory, masker
        self.topology = TopologyClient(connection_factory)
        self.excluded_count = 0
        """The number of dead letters that were read and did not match the filter."""
        self._filter = dead_letter_filter
        self._sources = [
            source for source in settings.sources if dead_letter_filter.route in (None, source.name)
        ]
        self._processed_count = 0
        self._unseen_groups = set(dead_letter_filter.groups)
        self._parsers: dict[str, DeadLetterParser] = {}

    def count_toward_limit(self) -> None:
        """Count one processed dead letter, and stop the scan at the filter's limit."""
        self._processed_count += 1
        if self._processed_count == self._filter.limit:
            self.control.stop_requested.set()

    async def scan_dead_letters(
        self, on_dead_letter: Callable[[DeadLetter], Awaitable[None]]
    ) -> None:
        """Call `on_dead_letter` for each match, and remove nothing."""

        async def handle_batch(dead_letters: AsyncIterator[DeadLetter], _: RemoveCallback) -> None:
            async for dead_letter in dead_letters:
                await on_dead_letter(dead_letter)
                self.count_toward_limit()

        await self.read_queues(handle_batch, removes_messages=False)

    async def read_queues(self, handle_batch: BatchHandler, *, removes_messages: bool) -> None:
        """Scan the dead-letter queue of each selected source once."""
        if self._stored_messages and not removes_messages:
            await self._read_stored_messages(self._stored_messages, handle_batch)
            return
        queues = {source.dead_letter.queue: source.dead_letter for source in self._sources}
        for queue, queue_settings in queues.items():

            async def visit_batch(
                batch: list[Message], remove_messages: RemoveCallback, queue: str = queue
            ) -> None:
                await handle_batch(self._iter_matches(queue, batch), remove_messages)

            if self.control.stop_requested.is_set():
                break
            if await self.topology.entity_exists(topology_spec.Queue(queue, {})):
                scan = QueueScan(
                    self.connection_factory, self.topology, queue_settings, self.control
                )
                await scan.visit_messages(visit_batch, removes_messages=removes_messages)
            else:
                self.control.on_notice(f"the dead-letter queue {queue!r} does not exist")
        if not self.control.stop_requested.is_set():
            for group_id in sorted(self._unseen_groups):
                self.control.on_notice(
                    f"no dead letter of group {group_id} matches; a schema change can move dead "
                    "letters to another group, which `dlq list` shows"
                )

    async def read_export(self, stream: IO[bytes], handle_batch: BatchHandler) -> None:
        """Read an export file. A malformed line raises ExportError before any batch is handled."""
        stream.seek(0)
        total_count = sum(1 for _ in read_export_file(stream))
        stream.seek(0)
        source = StoredMessages(stream.name, total_count, read_export_file(stream))
        await self._read_stored_messages(source, handle_batch)

    async def _read_stored_messages(
        self, source: StoredMessages, handle_batch: BatchHandler
    ) -> None:
        batch: list[Message] = []
        batch_queue, batch_bytes = "", 0
        for read_count, (queue, message) in enumerate(source.messages):
            is_full = len(batch) == MAX_BATCH_SIZE or batch_bytes > BATCH_BYTES
            if batch and (queue != batch_queue or is_full):
                await handle_batch(self._iter_matches(batch_queue, batch), lambda _: None)
                self.control.on_progress(source.name, read_count, source.total_count)
                await asyncio.sleep(0)
                batch, batch_bytes = [], 0
            if self.control.stop_requested.is_set():
                return
            batch.append(message)
            batch_queue = queue
            batch_bytes += len(message.body) + len(message.properties)
        await handle_batch(self._iter_matches(batch_queue, batch), lambda _: None)

    async def parse_message(self, queue: str, stored: Message) -> DeadLetter:
        """Parse and revalidate a message that an earlier scan read from `queue`."""
        parser = self._get_parser(queue)
        dead_letter = parser.parse_delivery(stored)
        await self._validate_dead_letter(dead_letter, parser)
        return dead_letter

    def _get_parser(self, queue: str) -> DeadLetterParser:
        if queue not in self._parsers:
            default_source = self._sources[0] if self._filter.adopt else None
            self._parsers[queue] = DeadLetterParser(self.settings, queue, default_source)
        return self._parsers[queue]

    async def _validate_dead_letter(
        self, dead_letter: DeadLetter, parser: DeadLetterParser
    ) -> None:
        inspector = self.inspector
        # Used only to describe a dead letter with an unknown source, never to replay it.
        probable_source = parser.sources[0] if len(parser.sources) == 1 else None
        validator = inspector.get_validator(dead_letter.source or probable_source)
        if validator and not (dead_letter.has_malformed_headers or dead_letter.is_reply):
            try:
                result = await inspector.validate_message(validator, dead_letter.message)
                if result:
                    dead_letter.apply_validation_result(result)
            except ProtocolError:
                dead_letter.has_malformed_headers = True

    async def _iter_matches(self, queue: str, batch: list[Message]) -> AsyncIterator[DeadLetter]:
        parser = self._get_parser(queue)
        for index, message in enumerate(batch, 1):
            if index % _YIELD_INTERVAL == 0:
                await asyncio.sleep(0)
            if self.control.stop_requested.is_set():
                return
            dead_letter = parser.parse_delivery(message)
            if self._filter.matches_metadata(dead_letter):
                await self._validate_dead_letter(dead_letter, parser)
                if self._filter.matches_validation_result(dead_letter) and (
                    not self._filter.contains
                    or await self._contains_text(dead_letter, self._filter.contains.casefold())
                ):
                    if self._unseen_groups:
                        self._unseen_groups.discard(dead_letter.group_id)
                    yield dead_letter
                    continue
            self.excluded_count += 1

    async def _contains_text(self, dead_letter: DeadLetter, text: str) -> bool:
        headers = decode_headers(Properties(dead_letter.message.properties))
        content = MessageContent(self.inspector.get_unmasked_body(dead_letter), headers)
        is_match = text in content.build_search_text()
        if self._filter.reveal:
            return is_match
        if not (dead_letter.validation_result and dead_letter.source) or (
            dead_letter.reason in _UNDESCRIBED_REASONS
        ):
            # The notice must not depend on `is_match`, which would disclose a masked value.
            self.control.on_notice(
                "bodies that no schema describes are searched only with --reveal"
            )
        # Masking is much slower than the search, so only a possible match is masked.
        return is_match and (
            text in (await self.masker.mask_content(dead_letter, headers)).build_search_text()
        )
