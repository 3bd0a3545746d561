"""Validation settings that routes and guards share."""

import re
from typing import Annotated, Literal, override

from msgspec import field

from proxy.config.field_types import (
    Locator,
    NonEmptyString,
    Pointer,
    ShortString,
)
from proxy.config.model import SettingsModel

EnvelopePresetName = Literal[
    "plain",
    "babelqueue",
    "cloudevents",
    "celery",
    "dramatiq",
    "spring",
    "masstransit",
    "nservicebus",
    "easynetq",
    "rebus",
    "symfony",
    "nestjs",
    "watermill",
    "debezium",
    "confluent",
]
DEFAULT_PRODUCER_LOCATORS = ("property:app_id", "property:user_id")


def _validate_producer_locator(value: str) -> str:
    # A `body:` locator would put payload values in logs and metrics.
    if not re.fullmatch(r"property:(app_id|user_id)|(header|fixed):.+|routing_key|exchange", value):
        raise ValueError(
            "expected property:app_id, property:user_id, header:NAME, routing_key, exchange or"
            " fixed:NAME"
        )
    return value


class ValidationSettings(SettingsModel):
    format: EnvelopePresetName = "plain"
    """The envelope format, which provides defaults for `type` and `payload`."""
    type: Locator | None = None
    """The location of the message type: `property:type`, `header:NAME`, `body:/pointer`,
    `routing_key`, `exchange` or `fixed:NAME`. The default depends on `format`."""
    type_map: dict[ShortString, NonEmptyString] = {}
    """Maps a topic pattern, such as `order.created.*`, to a type. The first pattern that matches
    the name at `type` applies. Without a match, the name is the type."""
    payload: Pointer | None = None
    """A JSON pointer to the part of the body that is validated; `""` is the whole body. The default
    depends on `format`."""
    version: Locator | None = None
    """The location of the schema version, in the same syntax as `type`."""
    unknown_type: Literal["reject", "forward"] = "reject"
    """The action for a message whose type has no schema."""
    duplicate_keys: Literal["reject", "last"] = "reject"
    """`reject` makes a body with a duplicate JSON key `malformed_body`. `last` validates only the
    last value, which saves CPU but is safe only if every consumer reads that value."""
    unknown_fields: Literal["allow", "reject"] = "allow"
    """The action for a Protobuf message that has a field which its schema does not declare."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`observe` counts and logs invalid messages, but forwards all messages."""
    type_modes: dict[str, Literal["enforce", "observe", "skip"]] = {}
    """Overrides `mode` for each listed type. `skip` forwards a message without parsing its
    payload, and needs no schema."""
    correctable: list[Pointer] = []
    """JSON pointers to the parts of the body that a replay's `--patch` or `--transform` may change,
    including their descendants."""
    producer: list[Annotated[str, _validate_producer_locator]] = field(
        default_factory=lambda: list(DEFAULT_PRODUCER_LOCATORS)
    )
    """The locations of the sender's name, for logs, metrics and `dlq`. The first that is present
    applies; for a publish at the edge, the client's login is the last resort. Each is
    `property:app_id`, `property:user_id`, `header:NAME`, `routing_key`, `exchange` or
    `fixed:NAME`."""

    @property
    def enforces_any_type(self) -> bool:
        """Whether `mode` or an entry of `type_modes` is `enforce`."""
        return self.mode == "enforce" or "enforce" in self.type_modes.values()

    @override
    def check_consistency(self) -> None:
        has_no_name = self.type.startswith("fixed:") if self.type else self.format == "confluent"
        if self.type_map and has_no_name:
            raise ValueError(
                "type_map has no effect on a fixed type or a schema id; set type to the location"
                " of a name, such as routing_key"
            )


class ReplySettings(ValidationSettings):
    """A guard's settings for RPC replies, in a format whose replies have their own layout."""

    name: str
    reply_types: list[str] = []
    """The types that the request allows, for a reply that does not declare its type."""
