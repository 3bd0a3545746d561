"""Reads protovalidate rules from descriptors, and describes violations without message data."""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, OneofDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
lazy import protovalidate

from proxy.common.json_pointer import escape_pointer_token
from proxy.schemas.base import SchemaError
from proxy.schemas.protobuf.descriptors import DescriptorBundle, get_file
from proxy.schemas.protobuf.wire import FieldError, WireType, iter_records

_RULES_OPTION_TAG = 1159 << 3 | WireType.LEN
"""The number of `buf.validate.field`, `buf.validate.message` and `buf.validate.oneof`."""
_EVALUATED_RULE = re.compile(r"error evaluating ([\w.-]+):")
_CUSTOM_RULE_FIELDS = ("cel", "cel_expression")


def read_rules(element: Descriptor | FieldDescriptor | OneofDescriptor) -> Any:
    """Return the `MessageRules`, `FieldRules` or `OneofRules` of `element`, or None."""
    data = element.GetOptions().SerializeToString()
    records = iter_records(data, 0, len(data))
    content = b"".join(data[start:end] for tag, start, end in records if tag == _RULES_OPTION_TAG)
    if isinstance(element, OneofDescriptor):
        kind, pool = "Oneof", element.containing_type.file.pool
    else:
        kind, pool = (
            "Message" if isinstance(element, Descriptor) else "Field",
            get_file(element).pool,
        )
    try:
        rules_type = pool.FindMessageTypeByName(f"buf.validate.{kind}Rules") if content else None
    except KeyError:
        return None
    return GetMessageClass(rules_type).FromString(content) if rules_type else None


def iter_rule_values(rules: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each rule in the result of `read_rules`, such as `int32.gt`."""
    for field, value in rules.ListFields() if rules else ():
        path = prefix + (f"[{field.full_name}]" if field.is_extension else field.name)
        is_rules = field.message_type and field.message_type.name.endswith("Rules")
        if is_rules and not field.is_repeated:
            yield from iter_rule_values(value, f"{path}.")
        else:
            yield path, list(value) if field.is_repeated else value


def list_message_rules(message: Descriptor) -> list[tuple[str, Any]]:
    """Return the rules of `message`, its fields and its oneofs."""
    elements: list[Any] = [message, *message.fields, *message.oneofs]
    return [rule for element in elements for rule in iter_rule_values(read_rules(element))]


def compile_rules(bundle: DescriptorBundle, message: Descriptor) -> None:
    """Compile the rules of `message`, but not those of its fields' types. Raises SchemaError."""
    try:
        bundle.rule_validator.collect_violations(GetMessageClass(message)())
    except protovalidate.CompilationError as error:
        cause = str(error).partition("\n")[0]
        raise SchemaError(
            f"{bundle.locate_element(message)}: a rule of {message.full_name} is invalid: {cause}"
        ) from None
    except protovalidate.EvaluationError:
        pass


def iter_violations(
    bundle: DescriptorBundle, message: Message, is_first_only: bool, reveal: bool
) -> Iterator[FieldError]:
    """Yield the violated rules of `message`. `reveal` includes map keys in the pointers."""
    try:
        violations = bundle.rule_validator.collect_violations(message, fail_fast=is_first_only)
    except protovalidate.EvaluationError as error:
        # The remaining text can quote values.
        match = _EVALUATED_RULE.match(str(error))
        cause = "cannot be evaluated for this message"
        if str(error).endswith("Iteration budget exceeded"):
            cause = "exceeds the limit of 10,000 iterations"
        yield "", f"cel: {match[1] if match else 'a rule'} {cause}"
        return
    for violation in violations:
        details = violation.proto
        elements = details.field.elements if details.field else ()
        pointer = "".join(_format_path_element(element, reveal) for element in elements)
        yield pointer, _describe_rule(violation) + " (in the key)" * details.for_key


def _format_path_element(element: Any, reveal: bool) -> str:
    if not (subscript := element.subscript):
        return f"/{element.field_name}"
    if subscript.field != "index" and not reveal:
        return f"/{element.field_name}/*"
    key = str(subscript.value).lower() if subscript.field == "bool_key" else str(subscript.value)
    return f"/{element.field_name}/{escape_pointer_token(key)}"


def _describe_rule(violation: protovalidate.Violation) -> str:
    """A message that a user's CEL expression computes can quote values, so it is omitted."""
    details = violation.proto
    names = [element.field_name for element in details.rule.elements] if details.rule else []
    if names:
        is_standard = not (names[-1] in _CUSTOM_RULE_FIELDS or names[-1].startswith("["))
    else:
        is_standard = details.rule_id in ("required", "message.oneof") and not violation.rule_value
    if is_standard:
        return f"{details.rule_id}: {details.message}"
    static_message = getattr(violation.rule_value, "message", "")
    return ": ".join(filter(None, ["cel", details.rule_id, static_message]))
