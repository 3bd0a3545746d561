"""Extracts the payloads of messages as a route would, and stores them by type."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO

import msgspec
from msgspec import Raw

from proxy.amqp.frames import Message, ProtocolError
from proxy.common.json_extractor import BOM
from proxy.config.validation import ValidationSettings
from proxy.sampling.schema_files import encode_file_name
from proxy.schemas.collection import Container
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.json_schema.inference.values import check_payload
from proxy.schemas.result import DeadLetterReason
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.duplicate_keys import DuplicateKeyDetector, scan_keys
from proxy.validation.envelope import EnvelopeSelector, extract_payload

MAX_TYPES = 200
_LENGTH_BYTES = 8


class SampleError(Exception):
    """A message or a file provides no sample. The text contains no payload data."""


class PayloadSpool:
    """The payloads of one type, in an unlinked temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add_payload(self, payload: bytes) -> None:
        """Append `payload`. Raises OSError."""
        self._file.write(len(payload).to_bytes(_LENGTH_BYTES) + payload)

    def read_payloads(self) -> Iterator[bytes]:
        """Yield every payload, after the last call of `add_payload`."""
        self._file.seek(0)
        while prefix := self._file.read(_LENGTH_BYTES):
            yield self._file.read(int.from_bytes(prefix))


class SampleCollector:
    """Sorts payloads by type. With `selected_type`, it ignores the messages of other types."""

    def __init__(
        self,
        settings: ValidationSettings,
        max_body_bytes: int,
        *,
        selected_type: str | None = None,
        max_count: int | None = None,
    ) -> None:
        """Raises ValueError for a JSON pointer that `JsonFieldExtractor` does not support."""
        self.spools: dict[str, PayloadSpool] = {}
        self.message_count = 0
        """The number of messages that were sampled or skipped."""
        self.skipped_counts: Counter[str] = Counter()
        """The number of messages that provided no sample, by cause."""
        self.has_omitted_types = False
        """Whether a type was skipped because of its name or MAX_TYPES."""
        self._settings, self._max_body_bytes = settings, max_body_bytes
        self._selected_type, self._max_count = selected_type, max_count
        self._envelope_selector = EnvelopeSelector(settings)
        self._key_detector = DuplicateKeyDetector()
        self._files = contextlib.ExitStack()

    @property
    def is_full(self) -> bool:
        """Whether `max_count` messages have been counted."""
        return self._max_count is not None and self.message_count >= self._max_count

    def close(self) -> None:
        """Delete the temporary files."""
        with contextlib.suppress(OSError):  # Closing flushes data that is no longer needed.
            self._files.close()

    def offer_message(self, message: Message) -> None:
        """Add `message` unless the collector is full, and count any SampleError. Raises OSError."""
        if not self.is_full:
            try:
                self.add_message(message)
            except SampleError as error:
                self.message_count += 1
                # The position in the body would make every cause unique.
                self.skipped_counts[str(error).partition(" at ")[0]] += 1

    def add_message(self, message: Message) -> None:
        """Store the payloads of `message`. Raises SampleError or OSError."""
        try:
            if not (samples := self._extract_samples(message)):
                return
        except BodyDecodeError as error:
            result = error.create_result("")
            raise SampleError(f"{result.reason}: {result.rule}") from None
        except (ValueError, RecursionError) as error:
            raise SampleError(": ".join(classify_parse_error(error))) from None
        except ProtocolError:
            raise SampleError("the properties are malformed") from None
        type_name, payloads = samples
        for payload in payloads:
            self._get_spool(type_name).add_payload(payload)
        self.message_count += 1

    def _extract_samples(self, message: Message) -> tuple[str, list[bytes]] | None:
        """Return the type and the payloads, or None for a message that needs no schema."""
        selector = self._envelope_selector
        properties = selector.property_reader.read_properties(message.properties)
        parser = selector.select_parser(properties)
        if message.body in parser.get_control_bodies(properties):
            return None
        extracted = extract_payload(selector, message, self._max_body_bytes)
        names = [key for key in extracted.schema_keys if isinstance(key, str)]
        containers: list[Container] = ["array"] if parser.is_batch(properties) else []
        if element_type := parser.get_element_type(properties):
            names = [element_type.name]
            containers.append(element_type.container)
        if not names:
            locators = " or ".join(parser.preset.type_locators)
            raise SampleError(f"{DeadLetterReason.MISSING_TYPE}: {locators} has no value")
        names = [
            name
            for name in names
            if self._selected_type in (None, name)
            and self._settings.type_modes.get(name) != "skip"
            and not name.startswith(parser.preset.built_in_type_prefixes)
        ]
        if not names:
            return None
        payloads = [extracted.payload.removeprefix(BOM)]
        check_payload(payloads[0])
        if self._settings.duplicate_keys == "reject" and not self._key_detector.check_keys(
            payloads[0]
        ):
            scan_keys(payloads[0])
        for container in containers:
            payloads = [item for text in payloads for item in _split_container(text, container)]
        return names[0], payloads

    def _get_spool(self, type_name: str) -> PayloadSpool:
        if type_name not in self.spools:
            if not encode_file_name(type_name) or len(self.spools) >= MAX_TYPES:
                self.has_omitted_types = True
                raise SampleError(
                    f"there are more than {MAX_TYPES} types; check `type` and `type_map`"
                    if encode_file_name(type_name)
                    else "the type cannot be a file name; rename it with `type_map`"
                )
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self.spools[type_name] = PayloadSpool(file)
        return self.spools[type_name]


def _split_container(text: bytes, container: Container) -> list[bytes]:
    try:
        if container == "array":
            return [*map(bytes, msgspec.json.decode(text, type=list[Raw]))]
        return [*map(bytes, msgspec.json.decode(text, type=dict[str, Raw]).values())]
    except msgspec.ValidationError:
        raise SampleError(f"the headers declare a JSON {container}, but the body is none") from None
