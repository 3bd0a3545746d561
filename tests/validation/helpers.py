"""Helpers that run a validation service and a validator without a broker."""

import json

import pika

from proxy.amqp.frames import Message
from proxy.config.model import parse_value
from proxy.config.settings import Settings
from proxy.config.validation import ValidationSettings
from proxy.schemas.base import validate_against_versions
from proxy.schemas.languages import get_language
from proxy.schemas.result import PENDING_RESULT, DeadLetterReason
from proxy.validation_service.service import ValidationService

ENGINES = ["jsonschema-rs", "fastjsonschema"]
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
SLOW_FASTJSONSCHEMA_SCHEMA = {"items": {"anyOf": [{"maximum": limit} for limit in range(300)]}}
"""fastjsonschema raises and catches an exception for each branch that an item fails."""
VALID_ORDER, INVALID_ORDER = {"id": 1, "amount": 9.5}, {"id": 1, "amount": -1}


def make_message(body, exchange="", key="", **properties):
    """Build a message with the default type `order`. A non-bytes `body` is encoded as JSON."""
    encoded = b"".join(pika.BasicProperties(**{"type": "order", **properties}).encode())
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Message(exchange.encode(), key.encode(), encoded, body)


def write_files(directory, files):
    """Write `files` (relative path -> bytes or JSON value) and return `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return directory


class ValidatorFixture:
    """A validation service for `registry`, with one validator."""

    def __init__(self, registry, limits=None, **validation_settings):
        settings = {"broker": {"url": "amqp://127.0.0.1"}, "registry": registry}
        self.service = ValidationService(
            parse_value(Settings, {**settings, "limits": limits or {}})
        )
        self.validator = self.service.create_validator(ValidationSettings(**validation_settings))

    async def __aenter__(self):
        await self.service.__aenter__()
        return self

    async def __aexit__(self, *_):
        await self.service.__aexit__()

    def validate_inline(self, body, **properties):
        message = make_message(body, **properties)
        return self.validator.validate_message(
            message, self.validator.read_properties(message.properties)
        )

    def get_inline_outcome(self, body, **properties):
        return get_outcome(self.validate_inline(body, **properties))

    async def validate_with_service(self, body, timeout=20, **properties):
        return await self.service.validate_message(
            self.validator, make_message(body, **properties), timeout
        )


def validate_without_worker(validator, message):
    """Return a message's result, even if the gate would validate it in a worker process."""
    result = validator.validate_message(message, validator.read_properties(message.properties))
    if result is PENDING_RESULT and isinstance(
        prepared := validator.prepare_payload(message), tuple
    ):
        selection, payload = prepared
        return validate_against_versions(selection.schemas, payload)
    return result


def list_errors(validator, message, limit=20, reveal=False):
    """Return a message's errors without a worker process, which property tests cannot afford."""
    result = validator.prepare_payload(message)
    if isinstance(result, tuple):
        selection, payload = result
        result = validate_against_versions(selection.schemas, payload)
        if result.reason is DeadLetterReason.SCHEMA_VIOLATION:
            return selection.newest.list_errors(payload, limit, reveal) or [
                (result.pointer, result.rule)
            ]
    return [(result.pointer, result.rule)] if result.reason else []


def find_sensitive_pointers(validator, message):
    """Return a message's sensitive pointers without a worker process."""
    if (entry := validator.body_accessor.find_catalog_entry(message)) is None:
        return None
    try:
        document = validator.body_accessor.decode_body(message)
    except ValueError:
        return None
    definitions = entry.list_definitions()
    return get_language(definitions[0].language).find_sensitive_pointers(
        definitions, document, validator.body_accessor.get_payload_pointer(message)
    )


def get_outcome(result):
    """Reduce a result to one string, for concise assertions."""
    return "valid" if result.is_accepted else result.reason or "pending"


def create_validator_fixture(
    directory, schema, name="order", engine=ENGINES[0], **validation_settings
):
    """Return a fixture whose registry directory contains `schema` as the type `name`."""
    write_files(directory, {f"{name}.json": schema})
    return ValidatorFixture({"path": directory, "engine": engine}, **validation_settings)
