"""Extracts the type, version and payload of a message, as its envelope preset specifies."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Raw

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import SelectedProperties
from proxy.common.json_extractor import BOM, JsonFieldExtractor
from proxy.config.topic_patterns import compile_type_map
from proxy.config.validation import ReplySettings, ValidationSettings
from proxy.schemas.base import PayloadForm
from proxy.schemas.catalog import SchemaKey
from proxy.schemas.json_errors import classify_parse_error
from proxy.schemas.result import DeadLetterReason
from proxy.validation import locators, spring
from proxy.validation.body_codec import BatchCodec, BodyCodec
from proxy.validation.content_encoding import BodyDecodeError
from proxy.validation.envelope_presets import ENVELOPE_PRESETS, EnvelopePreset

_match_json_media_type = re.compile(rb"\s*[^/;]+/(?:[^;]*\+|x-)?json\s*(?:;|\Z)", re.I).match


def _apply_overrides(preset: EnvelopePreset, settings: ValidationSettings) -> EnvelopePreset:
    if settings.type:
        syntax = "exact" if settings.type.startswith("fixed:") else preset.type_syntax
        preset = replace(preset, type_locators=(settings.type,), type_syntax=syntax)
    if settings.payload not in (None, preset.payload_pointer):
        preset = replace(
            preset,
            payload_pointer=settings.payload or "",
            is_payload_optional=False,
            base64_payload_pointer=None,
        )
    return preset


def _get_preset(settings: ValidationSettings) -> EnvelopePreset:
    preset = ENVELOPE_PRESETS[settings.format]
    if not (isinstance(settings, ReplySettings) and preset.reply_variant):
        return preset
    if preset.reply_variant.type_locators:
        return preset.reply_variant
    type_locators = tuple(f"fixed:{name}" for name in settings.reply_types)
    return replace(preset.reply_variant, type_locators=type_locators, accepts_any_type=True)


def _create_envelope_error(rule: str, pointer: str) -> BodyDecodeError:
    return BodyDecodeError(DeadLetterReason.MALFORMED_BODY, f"envelope: {rule}", pointer)


class EnvelopeParser:
    """Parses one envelope preset, with the `type`, `version` and `payload` settings applied."""

    def __init__(self, preset: EnvelopePreset, settings: ValidationSettings) -> None:
        """Raises ValueError for a JSON pointer that `JsonFieldExtractor` does not support."""
        self.preset = preset = _apply_overrides(preset, settings)
        self._version_locator = settings.version
        self._map_type_name = None
        if settings.type_map and not (settings.type or "").startswith("fixed:"):
            self._map_type_name = compile_type_map(settings.type_map)
        self.locators = [*preset.type_locators, *filter(None, [settings.version])]
        locator_pointers = [
            locator.removeprefix("body:")
            for locator in self.locators
            if locator.startswith("body:")
        ]
        envelope_pointers = [
            preset.payload_pointer,
            preset.base64_payload_pointer,
            *(constraint.pointer for constraint in preset.constraints),
            *(pointer for patterns in preset.control_fields for pointer in patterns),
        ]
        pointers = list(dict.fromkeys([*locator_pointers, *filter(None, envelope_pointers)]))
        self._extractor = JsonFieldExtractor(pointers) if pointers else None
        self._field_indexes = self._extractor.field_indexes if self._extractor else {}
        self._locator_indexes = [self._field_indexes[pointer] for pointer in locator_pointers]
        self._uses_exchange = "exchange" in self.locators
        self._uses_routing_key = "routing_key" in self.locators
        self._constraints = [
            (self._field_indexes[pointer], re.compile(pattern).match, pointer, rule)
            for pointer, pattern, rule in preset.constraints
        ]
        self._control_fields = [
            [
                (self._field_indexes[pointer], re.compile(pattern).match)
                for pointer, pattern in patterns.items()
            ]
            for patterns in preset.control_fields
        ]
        self.selects_by_body = bool(locator_pointers) or not preset.type_locators
        """Whether schema selection depends on the body."""
        self.selects_by_properties = not (
            self.selects_by_body or self._uses_exchange or self._uses_routing_key
        )
        """Whether schema selection depends only on the properties."""
        self.body_is_payload = not (pointers or preset.has_confluent_prefix)
        self.has_json_envelope = bool(pointers)
        """Whether the body must be JSON, whatever the language of its schema."""
        self._rejects_unknown_fields = settings.unknown_fields == "reject"

    def get_payload_form(self, properties: SelectedProperties) -> PayloadForm:
        """Return the form of Protobuf and Avro payloads in messages that have these properties."""
        has_prefix = self.preset.has_confluent_prefix
        # Serializers that write a schema id never use a JSON encoding.
        is_json = self.has_json_envelope or bool(
            not has_prefix and _match_json_media_type(properties.fields.get("content_type", b""))
        )
        return PayloadForm(is_json, has_prefix, self._rejects_unknown_fields)

    def create_codec(self, properties: SelectedProperties, max_body_bytes: int) -> BodyCodec:
        """Return the codec for the bodies of messages that have these properties."""
        encoding = locators.get_content_encoding(properties, self.preset.compression_header)
        if self.is_batch(properties):
            return BatchCodec(encoding, max_body_bytes)
        return BodyCodec(encoding, self.preset.has_confluent_prefix, max_body_bytes)

    def is_batch(self, properties: SelectedProperties) -> bool:
        """Return whether the body is a batch. A JSON pointer cannot apply to its parts."""
        return (
            self.preset.has_spring_containers
            and self.body_is_payload
            and spring.is_batch(properties)
        )

    def get_element_type(self, properties: SelectedProperties) -> spring.ElementType | None:
        """Return the type of the elements, if the message's type is a collection or a map."""
        is_type_declared = self.preset.type_locators == (spring.TYPE_LOCATOR,)
        if self.preset.has_spring_containers and self.body_is_payload and is_type_declared:
            return spring.get_element_type(properties)
        return None

    def get_control_bodies(self, properties: SelectedProperties) -> tuple[bytes, ...]:
        """Return the bodies that are control messages if they have these properties."""
        return tuple(
            body
            for body, header in self.preset.control_bodies
            if header is None or properties.headers.get(header) in (True, b"True", b"true")
        )

    def has_control_fields(self, fields: Sequence[Raw]) -> bool:
        """Return whether the envelope declares that it has no payload."""
        return any(
            all(match_pattern(fields[index]) for index, match_pattern in patterns)
            for patterns in self._control_fields
        )

    def extract_fields(self, text: bytes) -> Sequence[Raw]:
        """Return the raw JSON at each pointer that this parser uses. Raises BodyDecodeError."""
        if self._extractor is None:
            return ()
        try:
            # msgspec does not validate UTF-8 in the strings that it skips.
            if not text.isascii():
                text.decode()
            return self._extractor.extract_fields(text)
        except (ValueError, RecursionError) as error:
            raise BodyDecodeError(*classify_parse_error(error)) from None

    def build_cache_key(self, message: Message, fields: Sequence[Raw], prefix: bytes) -> bytes:
        """Concatenate every input of schema selection other than the properties."""
        key = prefix
        # NUL is an unambiguous separator: JSON cannot contain it, and the routing key is last.
        for index in self._locator_indexes:
            key += b"\0" + fields[index]
        if self._uses_exchange:
            key += b"\0" + message.exchange
        if self._uses_routing_key:
            key += b"\0" + message.routing_key
        return key

    def get_schema_keys(
        self, message: Message, properties: SelectedProperties, fields: Sequence[Raw], prefix: bytes
    ) -> Sequence[SchemaKey]:
        """Return the candidate type names in priority order, or the Confluent prefix."""
        if not self.preset.type_locators:
            return [prefix]
        if self.preset.accepts_any_type:
            return [locator.removeprefix("fixed:") for locator in self.preset.type_locators]
        for locator in self.preset.type_locators:
            value = self._read_value(locator, message, properties, fields)
            if names := locators.parse_type_names(value, self.preset.type_syntax):
                return list(map(self._map_type_name, names)) if self._map_type_name else names
        return []

    def get_version(
        self, message: Message, properties: SelectedProperties, fields: Sequence[Raw]
    ) -> Any:
        """Return the unparsed version that the message declares, or None.

        A Confluent prefix already identifies one version, so the version locator is then ignored.
        """
        if not (self._version_locator and self.preset.type_locators):
            return None
        return self._read_value(self._version_locator, message, properties, fields)

    def check_constraints(self, fields: Sequence[Raw]) -> None:
        """Raise BodyDecodeError if an envelope field violates a constraint of the preset."""
        for index, match_pattern, pointer, rule in self._constraints:
            if not match_pattern(fields[index]):
                raise _create_envelope_error(rule, pointer)

    def get_payload(self, text: bytes, fields: Sequence[Raw]) -> bytes:
        """Return the payload in the UTF-8 body `text`. Raises BodyDecodeError."""
        preset = self.preset
        if not preset.payload_pointer:
            return text
        payload = fields[self._field_indexes[preset.payload_pointer]]
        base64_pointer = preset.base64_payload_pointer
        if base64_pointer and (encoded := fields[self._field_indexes[base64_pointer]]):
            if not payload:
                return _decode_base64(encoded, base64_pointer)
            if bytes(encoded) != b"null":
                rule = f"must not be set together with {preset.payload_pointer}"
                raise _create_envelope_error(rule, base64_pointer)
        if payload:
            return bytes(payload)
        if preset.is_envelope_optional and not any(fields):
            return text
        if preset.is_payload_optional and text.removeprefix(BOM).lstrip()[:1] == b"{":
            return b"null"
        raise _create_envelope_error("the payload is missing", preset.payload_pointer)

    def has_base64_payload(self, fields: Sequence[Raw]) -> bool:
        """Return whether `get_payload` decodes the payload from a string in the envelope."""
        pointer, indexes = self.preset.base64_payload_pointer, self._field_indexes
        return bool(
            pointer
            and fields[indexes[pointer]]
            and not fields[indexes[self.preset.payload_pointer]]
        )

    def _read_value(
        self, locator: str, message: Message, properties: SelectedProperties, fields: Sequence[Raw]
    ) -> Any:
        if locator.startswith("body:"):
            index = self._field_indexes[locator.removeprefix("body:")]
            return locators.parse_json_value(fields[index])
        if locator in locators.METHOD_LOCATORS:
            return locators.METHOD_LOCATORS[locator](message)
        return locators.get_property_value(locator, properties)


def _decode_base64(field: Raw, pointer: str) -> bytes:
    try:
        return msgspec.json.decode(field, type=bytes)
    except ValueError:
        raise _create_envelope_error("must be base64", pointer) from None


class EnvelopeSelector:
    """Chooses between the enveloped and the raw variant of the configured preset."""

    def __init__(self, settings: ValidationSettings) -> None:
        """Raises ValueError for a JSON pointer that `JsonFieldExtractor` does not support."""
        self._preset = preset = _get_preset(settings)
        self._envelope_parser = self._raw_parser = EnvelopeParser(preset, settings)
        self._raw_type_locators: tuple[str, ...] = ()
        if preset.raw_variant:
            self._raw_parser = EnvelopeParser(preset.raw_variant, settings)
            if not preset.is_raw_by_default:
                self._raw_type_locators = preset.raw_variant.type_locators
        self.property_reader = locators.create_property_reader(
            [*self._envelope_parser.locators, *self._raw_parser.locators, *self._raw_type_locators],
            *filter(None, [preset.compression_header]),
            *filter(None, (control.header for control in preset.control_bodies)),
            *(spring.HEADERS if preset.has_spring_containers else ()),
        )

    def select_parser(self, properties: SelectedProperties) -> EnvelopeParser:
        """Return the parser for a message. `properties` must come from `property_reader`."""
        if properties.fields.get("content_type", b"").lower().startswith(self._preset.media_type):
            return self._envelope_parser
        is_raw = self._preset.is_raw_by_default or any(
            locators.get_property_value(locator, properties) for locator in self._raw_type_locators
        )
        return self._raw_parser if is_raw else self._envelope_parser


class ExtractedPayload(msgspec.Struct, frozen=True):
    """A message's payload, with the type and version that the message declares."""

    schema_keys: Sequence[SchemaKey]
    """The candidate type names in priority order, or the Confluent prefix. May be empty."""
    version: str | None
    payload: bytes


def extract_payload(
    envelope_selector: EnvelopeSelector, message: Message, max_body_bytes: int
) -> ExtractedPayload:
    """Extract the type, version and payload without a schema catalog. Raises BodyDecodeError."""
    properties = envelope_selector.property_reader.read_properties(message.properties)
    parser = envelope_selector.select_parser(properties)
    codec = parser.create_codec(properties, max_body_bytes)
    prefix, content = codec.unpack_body(message.body)
    text = codec.encoding.convert_to_utf8(content)
    fields = parser.extract_fields(text)
    parser.check_constraints(fields)
    return ExtractedPayload(
        parser.get_schema_keys(message, properties, fields, prefix),
        locators.convert_to_text(parser.get_version(message, properties, fields)),
        parser.get_payload(text, fields),
    )
