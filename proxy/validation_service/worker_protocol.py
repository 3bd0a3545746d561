"""The messages between the worker pool and a worker process.

A request is REQUEST_HEADER, a task as MessagePack, and the payload. A response is RESPONSE_HEADER
and a WorkerResponse as JSON. A provisional response may precede the final one.
"""

from struct import Struct

import msgspec

from proxy.schemas.base import SchemaDefinition
from proxy.schemas.result import ValidationResult

REQUEST_HEADER = Struct(">dQQQ")
"""The CPU time limit in seconds, and the memory limit, task size and payload size in bytes."""
RESPONSE_HEADER = Struct(">Q")
"""The size of the response."""


class ValidationTask(msgspec.Struct, tag=True):
    """Validate the payload against `definitions`, newest version first."""

    definitions: list[SchemaDefinition]
    max_errors: int = 0
    """If positive, also list up to this many errors of an invalid payload."""
    reveal: bool = False
    """Whether the listed errors include sender-defined keys."""


class SensitiveFieldTask(msgspec.Struct, tag=True):
    """Find the sensitive values in the payload, which is a whole decoded body as JSON."""

    definitions: list[SchemaDefinition]
    payload_pointer: str


class DuplicateKeyTask(msgspec.Struct, tag=True):
    """Search the payload for a duplicate key. The response has a result only if there is one."""

    type_name: str
    definitions: tuple[()] = ()


WorkerTask = ValidationTask | SensitiveFieldTask | DuplicateKeyTask


class WorkerResponse(msgspec.Struct, omit_defaults=True):
    """The output of a task. The last response received applies if the worker is terminated."""

    is_final: bool
    result: ValidationResult | None = None
    errors: list[tuple[str, str]] = []
    sensitive_pointers: list[str] | None = None
