"""Masks the body and headers of a dead letter. Whatever cannot be classified is masked."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jsonpointer
import msgspec
from msgspec.structs import replace

from proxy.config.settings import Settings
from proxy.dlq.inspector import SCHEMA_FETCH_TIMEOUT, DeadLetterInspector
from proxy.dlq.models import DeadLetter
from proxy.registry.errors import RegistryError
from proxy.registry.source import SchemaSource, create_schema_source
from proxy.schemas.base import SchemaDefinition
from proxy.schemas.catalog import CacheMiss, CatalogEntry
from proxy.validation_service.service import ValidationService

MASK = "***"
_PAYLOAD_HEADERS = frozenset({"argsrepr", "kwargsrepr"})
"""Celery's abbreviated copies of the task arguments."""
_SERIALIZED_DATA_PATTERN = re.compile(r"""["'\\]|^[\w+/-]{65,}=*$""")
"""JSON, a Python repr or base64, in which a value may be escaped beyond recognition."""
_MIN_SUBSTRING_LENGTH = 4
_MAX_COMPARISON_COST = 1 << 26
"""The most characters to search for one message. Beyond it, every header is masked."""
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class MessageContent(NamedTuple):
    """The parsed body and the headers of a dead letter."""

    body: Any
    headers: dict[str, Any]
    redaction_reason: str | None = None
    """Why `body` is None instead of the masked body."""

    def build_search_text(self) -> str:
        """Return case-folded text that has every key and value, and the body as compact JSON."""
        body_json = "" if self.body is None else _encode_json(self.body).decode()
        # Without an escape sequence, the JSON contains each key and value of the body verbatim.
        texts = iter_texts([self.body if "\\" in body_json else None, self.headers])
        return "\0".join([*texts, body_json]).casefold()


class DeadLetterMasker:
    """Masks dead letters for one request. Call `aclose` afterwards."""

    def __init__(
        self,
        settings: Settings,
        validation_service: ValidationService,
        inspector: DeadLetterInspector,
    ) -> None:
        self._validation_service, self._inspector = validation_service, inspector
        self._all_versions_source: SchemaSource | None = None
        """Validation fetches only the accepted versions, or only one schema id."""
        if settings.registry and settings.registry.url:
            self._all_versions_source = create_schema_source(
                replace(settings.registry, versions={})
            )

    async def aclose(self) -> None:
        """Close the connections to the registry."""
        if self._all_versions_source:
            await self._all_versions_source.close()

    async def mask_content(
        self, dead_letter: DeadLetter, headers: dict[str, Any]
    ) -> MessageContent:
        """Return the masked body of `dead_letter`, and a masked copy of its decoded `headers`."""
        message, pointers, document = dead_letter.message, set[str](), None
        reason: str | None = "no schema identifies the sensitive fields"
        for validator in await self._inspector.find_describing_validators(dead_letter):
            if (entry := validator.body_accessor.find_catalog_entry(message)) is None:
                continue
            if (definitions := await self._fetch_all_versions(entry)) is None:
                reason = "a version of its schema cannot be loaded"
                break
            found = await self._validation_service.find_sensitive_pointers(
                validator, message, definitions
            )
            if found is not None:
                pointers.update(found)
                if reason:
                    document, reason = validator.body_accessor.decode_body(message), None
        if "" in pointers:
            reason = "the whole body may be sensitive"
        if reason:
            body = self._inspector.get_unmasked_body(dead_letter)
            # The values of a body that is not JSON are unknown, so any header may repeat one.
            if isinstance(body, str):
                return MessageContent(None, dict.fromkeys(headers, MASK), reason)
            return MessageContent(None, mask_headers(headers, [body]), reason)
        masked_values = _mask_values(document, pointers, dead_letter.type)
        return MessageContent(document, mask_headers(headers, masked_values))

    async def _fetch_all_versions(self, entry: CatalogEntry) -> list[SchemaDefinition] | None:
        """Return the definitions of every version of `entry`, or None if one is unavailable."""
        definitions = entry.list_definitions()
        if (source := self._all_versions_source) is None:
            return definitions
        if isinstance(source.catalog.find_entry(entry.name), CacheMiss):
            timeout = 0 if self._inspector.registry_error else SCHEMA_FETCH_TIMEOUT
            await source.refresh_entry(entry.name, timeout)
        complete_entry = source.catalog.find_entry(entry.name)
        if isinstance(complete_entry, CacheMiss):
            self._inspector.registry_error = (
                self._inspector.registry_error
                or source.last_error
                or RegistryError(
                    f"timed out fetching every version of {entry.name!r}", unreachable=True
                )
            )
            return None
        if complete_entry is None:  # A schema id that belongs to no subject.
            return definitions
        if complete_entry.invalid_versions:
            return None
        return list(dict.fromkeys(definitions + complete_entry.list_definitions()))


def _mask_values(document: Any, pointers: Iterable[str], type_name: str) -> list[Any]:
    """Replace the values at `pointers` in `document` with MASK, and return the original values."""
    masked_values = []
    # Children are masked first, because masking a parent makes their pointers unresolvable.
    for pointer in sorted(pointers, key=len, reverse=True):
        parent, key = jsonpointer.JsonPointer(pointer).to_last(document)
        if parent[key] != type_name:  # The envelope's type field, which the summary shows.
            masked_values.append(parent[key])
            parent[key] = MASK
    return masked_values


def iter_texts(value: Any, *, include_strings: bool = True) -> Iterator[str]:
    """Yield each number in `value` as text, and each key and string if `include_strings`."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack += [*item.values(), *item]
        elif isinstance(item, list):
            stack += item
        elif isinstance(item, str):
            if include_strings:
                yield item
        elif not (item is None or isinstance(item, bool)):
            yield str(item)


def mask_headers(headers: dict[str, Any], masked_values: list[Any]) -> dict[str, Any]:
    """Return `headers` with MASK for each header that may repeat one of `masked_values`."""
    if not masked_values:
        return headers
    secrets = {text.casefold() for text in iter_texts(masked_values)}
    substrings = [text for text in secrets if len(text) >= _MIN_SUBSTRING_LENGTH]
    joined_secrets = "\0".join(substrings)
    texts_by_name = {
        name: [text.casefold() for text in iter_texts(value)] for name, value in headers.items()
    }
    cost = sum(
        len(text) * len(substrings) + len(joined_secrets)
        for texts in texts_by_name.values()
        for text in texts
    )

    def repeats_payload(text: str) -> bool:
        return (
            text in secrets
            or _SERIALIZED_DATA_PATTERN.search(text) is not None
            or any(secret in text for secret in substrings)
            or (len(stem := text.rstrip(".…")) >= _MIN_SUBSTRING_LENGTH and stem in joined_secrets)
        )

    return {
        name: MASK
        if cost > _MAX_COMPARISON_COST
        or name in _PAYLOAD_HEADERS
        or any(map(repeats_payload, texts_by_name[name]))
        else value
        for name, value in headers.items()
    }
