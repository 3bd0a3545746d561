"""Describes and edits one dead letter of a snapshot, without reading the queue."""

import time
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from proxy.amqp.frames import Message
from proxy.console.body_view import encode_json, iter_patch_operations
from proxy.dlq.filters import DeadLetterFilter
from proxy.dlq.inspector import DeadLetterInspector
from proxy.dlq.models import DeadLetter
from proxy.dlq.patch import Patch, PatchError
from proxy.dlq.queue_scan import ScanControl
from proxy.dlq.service import DeadLetterService, describe_dead_letter
from proxy.registry.errors import RegistryError
from proxy.schemas.result import ValidationResult
from proxy.validation.body_codec import parse_exact_number
from proxy.validation.validator import MessageValidator
from proxy.validation_service.service import ValidationService


class ValidationReport(NamedTuple):
    """The outcome of validating text that a user entered."""

    result: ValidationResult | None
    errors: list[tuple[str, str]]
    """The pointer and rule of each error. Empty if the message is accepted."""


async def create_validation_report(
    service: ValidationService,
    inspector: DeadLetterInspector,
    validator: MessageValidator,
    message: Message,
    *,
    reveal: bool,
) -> ValidationReport:
    """Validate `message` and list its errors."""
    if (result := await inspector.validate_message(validator, message)) is None:
        return ValidationReport(None, [("", "the schema is unavailable")])
    if result.is_accepted:
        return ValidationReport(result, [])
    errors = await service.list_errors(validator, message, reveal)
    return ValidationReport(result, errors or [(result.pointer, result.rule)])


class MessageView:
    """One dead letter, validated against the current schemas."""

    def __init__(
        self,
        service: ValidationService,
        inspector: DeadLetterInspector,
        dead_letter: DeadLetter,
        details: dict[str, Any],
    ) -> None:
        self._service, self._inspector, self.dead_letter = service, inspector, dead_letter
        source = dead_letter.source
        self._validator = inspector.get_validator(source)
        validation_settings = inspector.get_validation_settings(source) if source else None
        self.correctable = validation_settings.correctable if validation_settings else []
        errors = [(error["pointer"], error["rule"]) for error in details["errors"]]
        self.details = details | {"errors": self._add_payload_pointer(errors)}
        """What `dlq show --json` prints, with error pointers relative to the whole body."""

    def create_patch(self, text: str) -> Patch:
        """Return the patch from the masked body to the edited JSON `text`. Raises PatchError."""
        try:
            document = msgspec.json.Decoder(float_hook=parse_exact_number).decode(text)
            operations = list(iter_patch_operations(self.details["body"], document))
            encoded_operations = encode_json(operations)
        except PatchError:
            raise
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise PatchError(f"not JSON: {error}") from None
        if not operations:
            raise PatchError("the body is unchanged")
        patch = Patch(encoded_operations)
        if pointer := patch.find_forbidden_pointer(self.correctable):
            raise PatchError(f"{pointer} is not correctable")
        return patch

    async def validate_edit(self, text: str) -> ValidationReport:
        """Return whether the message would be valid with the edited JSON `text`."""
        message, validator = self.dead_letter.message, self._validator
        try:
            if validator is None:
                raise PatchError("nothing is correctable")
            patch = self.create_patch(text)
            body = patch.apply_to_message(validator, message, self.correctable)
        except PatchError as error:
            return ValidationReport(None, [("", str(error))])
        report = await create_validation_report(
            self._service, self._inspector, validator, replace(message, body=body), reveal=False
        )
        return report._replace(errors=self._add_payload_pointer(report.errors))

    def _add_payload_pointer(self, errors: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if not (errors and self._validator):
            return errors
        prefix = self._validator.body_accessor.get_payload_pointer(self.dead_letter.message)
        return [(prefix + pointer, rule) for pointer, rule in errors]


async def load_message_view(
    service: DeadLetterService,
    validation_service: ValidationService,
    queue: str,
    stored: Message,
    *,
    reveal: bool,
) -> MessageView:
    """Revalidate and mask `stored`. Without its schema, the body is withheld."""
    view = None
    try:
        async with service.open_reader(DeadLetterFilter(), ScanControl()) as reader:
            dead_letter = await reader.parse_message(queue, stored)
            details = await describe_dead_letter(reader, dead_letter, time.time(), reveal=reveal)
            view = MessageView(validation_service, reader.inspector, dead_letter, details)
    except RegistryError:
        if view is None:
            raise
    return view
