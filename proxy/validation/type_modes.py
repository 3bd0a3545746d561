"""Applies the `mode` and `type_modes` settings to messages and their validation results."""

from collections.abc import Sequence

from msgspec import Raw

from proxy.amqp.frames import Message
from proxy.amqp.property_reader import SelectedProperties
from proxy.config.validation import ValidationSettings
from proxy.schemas.catalog import SchemaCatalog
from proxy.schemas.result import DeadLetterReason, ValidationResult, ValidationStatus
from proxy.validation.envelope import EnvelopeParser
from proxy.validation.schema_selector import SchemaSelection, SchemaSelector, SelectionOutcome

_SKIP_RULE = "type_modes skips this type"


def is_enforced(settings: ValidationSettings, result: ValidationResult) -> bool:
    """Return whether the mode of the message's type is `enforce`.

    If an unavailable schema leaves the type undetermined, any enforced type makes this True.
    """
    if not result.declared_type and (
        result.status is ValidationStatus.PENDING
        or result.reason is DeadLetterReason.REGISTRY_UNAVAILABLE
    ):
        return settings.enforces_any_type
    return settings.type_modes.get(result.declared_type or result.type, settings.mode) == "enforce"


def is_skipped(outcome: SelectionOutcome) -> bool:
    """Return whether `outcome` is the result for a type whose mode is `skip`."""
    return isinstance(outcome, ValidationResult) and outcome.rule == _SKIP_RULE


def create_schema_selector(settings: ValidationSettings, catalog: SchemaCatalog) -> SchemaSelector:
    """Return a selector that applies `unknown_type` and the `skip` entries of `type_modes`."""
    forward_unknown_types = settings.unknown_type == "forward"
    if skipped_types := [name for name, mode in settings.type_modes.items() if mode == "skip"]:
        return _SkippingSelector(catalog, forward_unknown_types, skipped_types)
    return SchemaSelector(catalog, forward_unknown_types)


class _SkippingSelector(SchemaSelector):
    def __init__(
        self, catalog: SchemaCatalog, forward_unknown_types: bool, skipped_types: list[str]
    ) -> None:
        super().__init__(catalog, forward_unknown_types)
        self._skip_results: dict[str | bytes, ValidationResult] = {
            name: ValidationResult(ValidationStatus.UNVALIDATED, name, rule=_SKIP_RULE)
            for name in skipped_types
        }

    def select_schemas(
        self,
        parser: EnvelopeParser,
        message: Message,
        properties: SelectedProperties,
        fields: Sequence[Raw],
        prefix: bytes,
    ) -> SelectionOutcome:
        """Return an accepting result for a skipped type, which needs no schema."""
        results = self._skip_results
        for key in parser.get_schema_keys(message, properties, fields, prefix):
            if key in results:
                return results[key]
            if self._catalog.find_entry(key) is not None:
                break
        outcome = super().select_schemas(parser, message, properties, fields, prefix)
        # For a schema id or an AsyncAPI channel, only the selection names the type.
        if isinstance(outcome, SchemaSelection):
            if all(schema.definition.type in results for schema in outcome.schemas):
                return results[outcome.newest.definition.type]
        elif isinstance(outcome, ValidationResult):
            return results.get(outcome.type, outcome)
        return outcome
