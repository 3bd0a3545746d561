"""Applies a JSON Patch to a body, restricted to the `correctable` JSON pointers. No I/O."""

import codecs
import copy
import hashlib
import json
from typing import Any

import jsonpatch
import jsonpointer

from proxy.amqp.frames import Message
from proxy.common.json_pointer import split_pointer
from proxy.config.routes import RetrySettings
from proxy.config.settings import Settings
from proxy.schemas.base import PayloadEncodeError
from proxy.validation.body_codec import parse_exact_number
from proxy.validation.validator import MessageValidator

MAX_PATCH_BYTES = 16 << 20
IDENTITY_CHANGE_MESSAGE = "the patch would change the message's identity"
_REQUIRED_MEMBERS = frozendict(
    add="value", remove="path", replace="value", move="from", copy="from", test="value"
)
# The identifying fields of the BabelQueue, CloudEvents, NestJS, MassTransit and Debezium envelopes.
_IDENTITY_POINTERS = (
    "/job",
    "/urn",
    "/trace_id",
    "/meta/id",
    "/id",
    "/source",
    "/type",
    "/pattern",
    "/messageId",
    "/messageType",
    "/correlationId",
    "/requestId",
)


class PatchError(ValueError):
    """A patch is malformed or cannot be applied. The text never contains message data."""


class EditableBody:
    """A decoded body whose identity must not change. The constructor raises PatchError."""

    def __init__(self, validator: MessageValidator, message: Message) -> None:
        self._validator, self._message = validator, message
        try:
            self.document = validator.body_accessor.decode_body(message)
        except ValueError:
            raise PatchError(
                "the patch requires a JSON body, or one that its schema can decode"
            ) from None
        if validator.body_accessor.has_duplicate_key(message):
            raise PatchError("the body has a duplicate key, and a correction would drop one value")
        self._payload_pointer = validator.body_accessor.get_payload_pointer(message)
        self._identity = _extract_identity(self.document, self._payload_pointer)

    def encode_document(self, document: Any) -> bytes:
        """Encode the corrected `document` like the original body. Raises PatchError."""
        if not self._identity.items() <= _extract_identity(document, self._payload_pointer).items():
            raise PatchError(IDENTITY_CHANGE_MESSAGE)
        try:
            return self._validator.body_accessor.encode_body(self._message, document)
        except PayloadEncodeError as error:
            raise PatchError(f"the patched body cannot be encoded: {error}") from None
        except ValueError, RecursionError:
            raise PatchError("the patched body cannot be encoded") from None


class Patch:
    """A parsed JSON Patch (RFC 6902). The constructor raises PatchError."""

    def __init__(self, data: bytes) -> None:
        self._operations = _parse_operations(data)
        changes = ", ".join(
            f"{operation['op']} {operation['path']}"
            for operation in self._operations
            if _get_modified_pointers(operation)
        )
        digest = hashlib.sha256(data.removeprefix(codecs.BOM_UTF8)).hexdigest()
        self.summary = f"sha256:{digest} {changes}"[:512]
        """The description for the audit log. It omits the values, which are payload data."""

    def find_forbidden_pointer(self, correctable: list[str]) -> str | None:
        """Return the first pointer that the patch modifies outside `correctable`."""
        for operation in self._operations:
            for pointer in _get_modified_pointers(operation):
                if not is_correctable(pointer, correctable):
                    return pointer or '""'
        return None

    def find_settings_conflicts(self, settings: Settings, route: str | None) -> list[str]:
        """Return why each source forbids the patch, or an empty list if any source allows it.

        If `route` is not None, only the source with that name is considered.
        """
        conflicts = []
        for source in settings.sources:
            if route not in (None, source.name):
                continue
            guards = [guard for guard in settings.guards if guard.queue == source.queue]
            sections = guards if isinstance(source, RetrySettings) else [source]
            correctable = [pointer for section in sections for pointer in section.correctable]
            if not (forbidden_pointer := self.find_forbidden_pointer(correctable)):
                return []
            conflicts.append(
                f"{forbidden_pointer} is not correctable in {source.name!r}, whose `correctable` "
                f"setting allows {', '.join(correctable) or 'nothing'}"
            )
        return conflicts

    def apply_to_message(
        self, validator: MessageValidator, message: Message, correctable: list[str]
    ) -> bytes:
        """Return the patched body of `message`. Raises PatchError."""
        body = EditableBody(validator, message)
        return body.encode_document(self.apply_to_document(body.document, correctable))

    def apply_to_document(self, document: Any, correctable: list[str]) -> Any:
        """Return the patched `document`, which is modified in place. Raises PatchError."""
        if pointer := self.find_forbidden_pointer(correctable):
            raise PatchError(f"{pointer} is not correctable")
        for number, operation in enumerate(self._operations, 1):
            try:
                if operation["op"] != "replace":
                    _check_array_shift(document, operation, correctable)
                document = jsonpatch.apply_patch(
                    document, [copy.deepcopy(operation)], in_place=True
                )
            except (
                jsonpatch.JsonPatchException,
                jsonpointer.JsonPointerException,
                TypeError,
                LookupError,
                RecursionError,
            ):
                # The library's error text quotes the body, so it is not passed on.
                raise PatchError(
                    f"operation {number} of the patch fails: {operation['op']} {operation['path']}"
                ) from None
        return document


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _build_unique_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(members)) < len(members):
        raise ValueError("an object has a duplicate key")
    return result


def _parse_operations(data: bytes) -> list[dict[str, Any]]:
    if len(data) > MAX_PATCH_BYTES:
        raise PatchError(f"larger than {MAX_PATCH_BYTES >> 20} MiB")
    try:
        operations = json.loads(
            data,
            parse_float=parse_exact_number,
            parse_constant=_reject_constant,
            object_pairs_hook=_build_unique_object,
        )
    except UnicodeError:
        raise PatchError("not UTF-8 text") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise PatchError(f"not JSON: {error}") from None
    if not isinstance(operations, list) or not operations:
        raise PatchError('expected an array such as [{"op": "add", "path": "/a", "value": 1}]')
    for number, operation in enumerate(operations, 1):
        if not isinstance(operation, dict) or str(operation.get("op")) not in _REQUIRED_MEMBERS:
            raise PatchError(
                f"operation {number}: op must be one of {', '.join(_REQUIRED_MEMBERS)}"
            )
        for member in ("path", _REQUIRED_MEMBERS[operation["op"]]):
            if member not in operation:
                raise PatchError(f"operation {number}: {operation['op']} requires {member}")
            try:
                if member != "value":
                    jsonpointer.JsonPointer(operation[member])
            except jsonpointer.JsonPointerException, TypeError, AttributeError:
                raise PatchError(f"operation {number}: {member} is not a JSON pointer") from None
    return operations


def _get_modified_pointers(operation: dict[str, Any]) -> list[str]:
    if operation["op"] == "test":
        return []
    return [operation["path"], *([operation["from"]] if operation["op"] == "move" else [])]


def is_correctable(pointer: str, correctable: list[str]) -> bool:
    """Return whether `pointer` is one of `correctable`, or a descendant of one."""
    return pointer in correctable or _is_descendant(pointer, correctable)


def _is_descendant(pointer: str, ancestors: list[str]) -> bool:
    return any(pointer.startswith(f"{ancestor}/") for ancestor in ancestors)


def _check_array_shift(document: Any, operation: dict[str, Any], correctable: list[str]) -> None:
    """Require the whole array to be correctable when `operation` shifts its items."""
    for pointer in _get_modified_pointers(operation):
        if (
            pointer
            and split_pointer(pointer)[-1] != "-"
            and not _is_descendant(pointer, correctable)
            and isinstance(jsonpointer.JsonPointer(pointer).to_last(document)[0], list)
        ):
            raise PatchError(
                f"{operation['op']} {pointer} would move items that are not correctable"
            )


def _extract_identity(document: Any, payload_pointer: str) -> dict[str, str]:
    """Return the identifying envelope fields of `document`, keyed by pointer."""
    values = {
        pointer: jsonpointer.resolve_pointer(document, pointer, None)
        for pointer in _IDENTITY_POINTERS
        if not f"{pointer}/".startswith(f"{payload_pointer}/")
    }
    return {pointer: repr(value) for pointer, value in values.items() if value not in (None, "")}
