"""Where each framework stores the message type and the payload. Data only: see `envelope.py`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

type TypeNameSyntax = Literal["exact", "list", "dotnet", "route"]


class EnvelopeConstraint(NamedTuple):
    """A requirement on one envelope field."""

    pointer: str
    pattern: bytes
    """A regular expression that must match at the start of the field's raw JSON."""
    rule: str
    """The error message if the pattern does not match."""


class ControlBody(NamedTuple):
    """A framework's own message that has a constant body and no payload."""

    body: bytes
    header: bytes | None = None
    """A header that must also be true."""


@dataclass(frozen=True)
class EnvelopePreset:
    """The message layout of one framework."""

    type_locators: tuple[str, ...]
    """The first locator that has a value provides the type."""
    payload_pointer: str = ""
    type_syntax: TypeNameSyntax = "exact"
    """`list` is a JSON array or names joined by `;`. `dotnet` is such a list of `Name, Assembly`.
    `route` also accepts an object or a number, whose name is its compact JSON with sorted keys."""
    constraints: tuple[EnvelopeConstraint, ...] = ()
    is_payload_optional: bool = False
    """Whether an absent payload is validated as `null`."""
    base64_payload_pointer: str | None = None
    """An alternative field that contains the payload in base64."""
    compression_header: bytes | None = None
    built_in_type_prefixes: tuple[str, ...] = ()
    """Types with these prefixes belong to the framework and need no schema."""
    control_bodies: tuple[ControlBody, ...] = ()
    control_fields: tuple[dict[str, bytes], ...] = ()
    """Each identifies a message without a payload, by a regular expression for the raw JSON at each
    pointer. An absent field is empty."""
    has_spring_containers: bool = False
    """Whether headers can declare the body a batch, a collection or a map."""
    reply_variant: EnvelopePreset | None = None
    """The layout of RPC replies. If it has no `type_locators`, `rpc.replies` provides the type."""
    accepts_any_type: bool = False
    """Whether the schemas of all `type_locators` apply, instead of only the first."""
    is_envelope_optional: bool = False
    """Whether a body that has no envelope field is itself the payload."""
    has_confluent_prefix: bool = False
    raw_variant: EnvelopePreset | None = None
    """The layout without an envelope, for content types other than `media_type`."""
    media_type: bytes = b""
    is_raw_by_default: bool = True
    """If False, `raw_variant` applies only to messages that have its type header."""


_MASSTRANSIT_PREFIXES = ("urn:message:MassTransit:", "urn:message:MassTransit.")

ENVELOPE_PRESETS = frozendict(
    {
        "plain": EnvelopePreset(("property:type",)),
        "babelqueue": EnvelopePreset(
            ("body:/job", "body:/urn"),
            "/data",
            constraints=(
                EnvelopeConstraint("/data", rb"\{", "must be an object"),
                EnvelopeConstraint(
                    "/trace_id",
                    rb'"(?: |\\[tnrf]|\\u00(?:0[9a-dA-D]|20))*+[^"]',
                    "must be non-blank text",
                ),
                EnvelopeConstraint("/attempts", rb"-?\d+\Z", "must be an integer"),
                EnvelopeConstraint("/meta/schema_version", rb"1(?:\.0+)?\Z", "must be 1"),
            ),
        ),
        "cloudevents": EnvelopePreset(
            ("body:/type",),
            "/data",
            is_payload_optional=True,
            base64_payload_pointer="/data_base64",
            media_type=b"application/cloudevents",
            raw_variant=EnvelopePreset(
                ("header:cloudEvents_type", "header:cloudEvents:type", "header:ce-type")
            ),
        ),
        "celery": EnvelopePreset(
            ("header:task",),
            compression_header=b"compression",
            built_in_type_prefixes=("celery.",),
            # In every other state, `result` is an exception or progress data.
            reply_variant=EnvelopePreset(
                (), "/result", control_fields=({"/status": rb'"(?!SUCCESS")[^\\]*\Z'},)
            ),
        ),
        "dramatiq": EnvelopePreset(("body:/actor_name",)),
        "spring": EnvelopePreset(("header:__TypeId__",), has_spring_containers=True),
        "masstransit": EnvelopePreset(
            ("body:/messageType",),
            "/message",
            "list",
            media_type=b"application/vnd.masstransit+json",
            built_in_type_prefixes=_MASSTRANSIT_PREFIXES,
            raw_variant=EnvelopePreset(
                ("header:MT-MessageType",),
                type_syntax="list",
                built_in_type_prefixes=_MASSTRANSIT_PREFIXES,
            ),
            is_raw_by_default=False,
        ),
        "nservicebus": EnvelopePreset(
            ("header:NServiceBus.EnclosedMessageTypes",),
            type_syntax="dotnet",
            control_bodies=(ControlBody(b"", b"NServiceBus.ControlMessage"),),
        ),
        "easynetq": EnvelopePreset(
            ("property:type",),
            type_syntax="dotnet",
            reply_variant=EnvelopePreset(
                ("property:type",),
                type_syntax="dotnet",
                control_bodies=(ControlBody(b"", b"IsFaulted"), ControlBody(b"null", b"IsFaulted")),
            ),
        ),
        "rebus": EnvelopePreset(
            ("header:rbs2-msg-type",),
            type_syntax="dotnet",
            compression_header=b"rbs2-content-encoding",
        ),
        "symfony": EnvelopePreset(("header:type",)),
        "nestjs": EnvelopePreset(
            ("body:/pattern",),
            "/data",
            "route",
            is_payload_optional=True,
            reply_variant=EnvelopePreset(
                (),
                "/response",
                is_envelope_optional=True,
                control_fields=(
                    # An error, which the client tests for truthiness.
                    {"/err": rb'[{[t]|"[^"]|-?[1-9]'},
                    # The end of a stream, or the reply of a handler that returns nothing.
                    {"/response": rb"\Z", "/isDisposed": rb"true"},
                ),
            ),
        ),
        "watermill": EnvelopePreset(("header:name",)),
        "debezium": EnvelopePreset(
            ("exchange",),
            "/payload",
            built_in_type_prefixes=("__debezium-heartbeat.",),
            control_bodies=(ControlBody(b"default"),),
        ),
        "confluent": EnvelopePreset((), has_confluent_prefix=True),
    }
)
