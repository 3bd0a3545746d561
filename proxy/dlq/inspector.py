"""Revalidates and decodes dead letters."""

from typing import Any

from proxy.amqp.frames import Message
from proxy.config.edge import GuardSettings
from proxy.config.routes import RetrySettings, RouteSettings
from proxy.config.settings import Settings, SourceSettings
from proxy.config.validation import ValidationSettings
from proxy.dlq.models import DeadLetter
from proxy.registry.errors import RegistryError
from proxy.schemas.result import ValidationResult, ValidationStatus
from proxy.validation.validator import MessageValidator
from proxy.validation_service.service import ValidationService

SCHEMA_FETCH_TIMEOUT = 10.0


class DeadLetterInspector:
    """Has one validator for each source. The constructor raises RegistryError."""

    def __init__(self, settings: Settings, validation_service: ValidationService) -> None:
        self.registry_error: RegistryError | None = None
        """The first error that prevented a validation."""
        self._validation_service = validation_service
        self._validation_settings: dict[str, RouteSettings | GuardSettings] = {
            source.name: source
            for source in settings.sources
            if not isinstance(source, RetrySettings)
        }
        self._validators = {
            name: validation_service.create_validator(source)
            for name, source in self._validation_settings.items()
        }
        self._fallback_validators = [
            *self._validators.values(),
            validation_service.create_validator(ValidationSettings()),
        ]
        for retry in settings.retries:
            for guard in settings.guards:
                if guard.queue == retry.queue:
                    self._validation_settings[retry.name] = guard
                    self._validators[retry.name] = self._validators[guard.name]

    def get_validation_settings(
        self, source: SourceSettings
    ) -> RouteSettings | GuardSettings | None:
        """Return the settings that validate `source`. A retry uses its queue's guard, if any."""
        return self._validation_settings.get(source.name)

    def get_validator(self, source: SourceSettings | None) -> MessageValidator | None:
        """Return the validator of `source`, or None if its messages are not validated."""
        return self._validators.get(source.name) if source else None

    async def validate_message(
        self, validator: MessageValidator, message: Message
    ) -> ValidationResult | None:
        """Return the validation result, or None if the schema is unavailable.

        Only the first message with an unavailable schema waits for the fetch timeout.
        """
        timeout = 0 if self.registry_error else SCHEMA_FETCH_TIMEOUT
        result = await self._validation_service.validate_message(validator, message, timeout)
        if result.status is not ValidationStatus.PENDING:
            return result
        self.registry_error = self.registry_error or self._validation_service.get_last_error()
        return None

    async def list_errors(self, dead_letter: DeadLetter, *, reveal: bool) -> list[tuple[str, str]]:
        """Return the JSON pointer and rule of each current validation error."""
        result, validator = dead_letter.validation_result, self.get_validator(dead_letter.source)
        if result is None or result.is_accepted:
            return []
        service = self._validation_service
        errors = (
            await service.list_errors(validator, dead_letter.message, reveal) if validator else []
        )
        return errors or [(result.pointer, result.rule)]

    def get_unmasked_body(self, dead_letter: DeadLetter) -> Any:
        """Return the parsed body, or its text if it is not JSON."""
        for validator in self._get_candidate_validators(dead_letter):
            try:
                return validator.body_accessor.decode_body(dead_letter.message)
            except ValueError:
                continue
        return dead_letter.message.body.decode(errors="backslashreplace")

    async def find_describing_validators(self, dead_letter: DeadLetter) -> list[MessageValidator]:
        """Return the validators whose schemas are known to describe the body of `dead_letter`."""
        validators = self._get_candidate_validators(dead_letter)
        if self.get_validator(dead_letter.source):
            return validators if dead_letter.validation_result else []
        # Another source's schema is known to describe this body only if it accepts the body.
        results = [
            await self.validate_message(validator, dead_letter.message) for validator in validators
        ]
        is_described = any(
            result and result.is_accepted and result.type == dead_letter.type for result in results
        )
        return validators if is_described else []

    def _get_candidate_validators(self, dead_letter: DeadLetter) -> list[MessageValidator]:
        validator = self.get_validator(dead_letter.source)
        return [validator] if validator else self._fallback_validators
