"""Reads and writes the body of a message as a document, for display, masking and corrections."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import SelectedProperties
from proxy.schemas.base import (
    BinarySchema,
)
from proxy.schemas.catalog import CatalogEntry, ChannelEntry, SchemaCatalog
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.duplicate_keys import DuplicateKeyDetector, scan_keys
from proxy.validation.schema_selector import (
    DecodingPlan,
    SchemaSelection,
    SchemaSelector,
)


class _DecodedPayload(NamedTuple):
    schema: BinarySchema
    payload: bytes
    document: Any


class BodyAccessor:
    """Decodes bodies in the same way as the `MessageValidator` that owns it."""

    def __init__(
        self,
        get_plan: Callable[[Message], tuple[DecodingPlan, SelectedProperties]],
        schema_selector: SchemaSelector,
        catalog: SchemaCatalog,
    ) -> None:
        self._get_plan = get_plan
        self._schema_selector = schema_selector
        self._catalog = catalog

    def decode_body(self, message: Message) -> Any:
        """Parse the whole body, including its envelope. Raises ValueError.

        A Protobuf or Avro body is decoded with its schema, which must already be cached.
        """
        if decoded := self._decode_binary_payload(message):
            return decoded.document
        plan, _ = self._get_plan(message)
        return plan.codec.decode_body(message.body)

    def has_duplicate_key(self, message: Message) -> bool:
        """Return whether `decode_body`, which must have succeeded, drops a value of a JSON body."""
        if self._decode_binary_payload(message):
            return False
        codec = self._get_plan(message)[0].codec
        text = codec.encoding.convert_to_utf8(codec.unpack_body(message.body)[1])
        # The faster parser also raises for other causes, so it only rules out a duplicate.
        with suppress(BodyDecodeError):
            if DuplicateKeyDetector().check_keys(text):
                return False
        try:
            scan_keys(text)
        except BodyDecodeError:
            return True
        return False

    def encode_body(self, message: Message, document: Any) -> bytes:
        """Encode `document` in the same way as the body of `message`. Raises ValueError."""
        plan, _ = self._get_plan(message)
        if decoded := self._decode_binary_payload(message):
            payload = decoded.schema.encode_payload(document, decoded.payload)
            return plan.codec.replace_content(payload, message.body)
        return plan.codec.encode_body(document, message.body)

    def get_payload_pointer(self, message: Message) -> str:
        """Return the JSON pointer to the payload within the decoded body."""
        return self._get_plan(message)[0].parser.preset.payload_pointer

    def find_catalog_entry(self, message: Message) -> CatalogEntry | None:
        """Return the entry of the first declared type that has schemas, whatever the version.

        Returns None if there is no such type or the envelope cannot be decoded, and for a batch,
        because the entry's schemas do not describe the array of its parts.
        """
        plan, properties = self._get_plan(message)
        if plan.parser.is_batch(properties):
            return None
        try:
            prefix, content = plan.codec.unpack_body(message.body)
            if plan.parser.has_json_envelope:
                content = plan.codec.encoding.convert_to_utf8(content)
            fields = plan.parser.extract_fields(content)
        except BodyDecodeError:
            return None
        keys = plan.parser.get_schema_keys(message, properties, fields, prefix)
        if channel_types := self._schema_selector.find_channel_types(plan.parser, message, keys):
            return ChannelEntry([self._catalog.entries[name] for name in channel_types])
        for key in keys:
            entry = self._catalog.find_entry(key)
            if isinstance(entry, CatalogEntry) and entry.schemas:
                return entry
        return None

    def _decode_binary_payload(self, message: Message) -> _DecodedPayload | None:
        """Decode a binary body with the first selected version that can. Raises ValueError.

        Returns None if the body is not binary, or has no schema.
        """
        plan, properties = self._get_plan(message)
        if plan.parser.has_json_envelope:
            return None
        prefix, payload = plan.codec.unpack_body(message.body)
        selection = self._schema_selector.select_with_cache(plan, message, properties, (), prefix)
        if not (isinstance(selection, SchemaSelection) and selection.is_binary):
            return None
        *newer_schemas, oldest = cast("list[BinarySchema]", selection.schemas)
        for schema in newer_schemas:
            with suppress(ValueError):
                return _DecodedPayload(schema, payload, schema.decode_payload(payload))
        return _DecodedPayload(oldest, payload, oldest.decode_payload(payload))
