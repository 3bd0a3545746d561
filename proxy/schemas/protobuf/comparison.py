"""Compares two versions of a message type: the wire format, then the protovalidate rules.

The wire checks follow the `WIRE` category of `buf breaking`, except that message and enum types
are compared by structure, not by name.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, EnumDescriptorProto
from google.protobuf.message_factory import GetMessageClass
lazy import protovalidate

from proxy.schemas.base import CompatibilityFinding, Direction, SchemaDefinition
from proxy.schemas.protobuf.descriptors import (
    DescriptorBundle,
    get_file,
    get_map_value_field,
    get_pointer_token,
    get_type_keyword,
    iter_fields,
    load_bundle,
)
from proxy.schemas.protobuf.rule_comparison import RuleChange, compare_rules
from proxy.schemas.protobuf.rules import iter_rule_values, read_rules

_INTERCHANGEABLE_TYPES = (
    {"int32", "uint32", "int64", "uint64", "bool"},
    {"sint32", "sint64"},
    {"fixed32", "sfixed32"},
    {"fixed64", "sfixed64"},
)

type _Problem = tuple[Literal["breaking", "undecided"], Descriptor | FieldDescriptor, str]
"""The severity, the element of the new schema, and the description."""

_retain_bundle = lru_cache(256)(load_bundle)
"""Keeps a pool alive between the comparisons of its messages, each of which would rebuild it."""


def compare_schemas(
    old: SchemaDefinition, new: SchemaDefinition, directions: Sequence[Direction]
) -> list[CompatibilityFinding]:
    """Return the findings for the message types of `old` and `new`, and those of their fields."""
    old_bundle, new_bundle = _retain_bundle(old.bundle), _retain_bundle(new.bundle)
    pairs = [(old_bundle.get_default_message(old), new_bundle.get_default_message(new), "")]
    visited, findings = {pairs[0][:2]}, []
    for old_message, new_message, pointer in pairs:
        for direction in directions:
            problems = list(
                _MessageComparison(old_message, new_message, direction).iter_problems(
                    old_bundle, new_bundle
                )
            )
            # These changes endanger the messages of both sides, so they are reported once.
            if direction == directions[0]:
                problems += _iter_evolution_problems(old_message, new_message)
            for severity, element, problem in problems:
                is_field = isinstance(element, FieldDescriptor)
                findings.append(
                    CompatibilityFinding(
                        severity,
                        direction,
                        problem,
                        pointer + (_get_pointer_suffix(element) if is_field else ""),
                        f"{get_file(element).name}#{element.full_name}",
                        location=new_bundle.locate_element(element),
                    )
                )
        for old_field, new_field in _pair_fields(old_message, new_message):
            old_type, new_type = old_field.message_type, new_field.message_type
            if old_type and new_type and (old_type, new_type) not in visited:
                visited.add((old_type, new_type))
                is_list = new_field.is_repeated and not get_map_value_field(new_field)
                suffix = _get_pointer_suffix(new_field) + "/*" * is_list
                pairs.append((old_type, new_type, pointer + suffix))
    return findings


def _get_pointer_suffix(field: Any) -> str:
    return "/*" if field.containing_type.GetOptions().map_entry else f"/{get_pointer_token(field)}"


def _map_fields(message: Descriptor) -> dict[int, FieldDescriptor]:
    return {field.number: field for field in iter_fields(message)}


def _pair_fields(
    first: Descriptor, second: Descriptor
) -> list[tuple[FieldDescriptor, FieldDescriptor]]:
    fields = _map_fields(second)
    return [(each, fields[each.number]) for each in iter_fields(first) if each.number in fields]


def _list_reserved_ranges(element: Any) -> list[range]:
    """Return the reserved numbers of a message or an enum, with adjacent ranges merged."""
    is_message = isinstance(element, Descriptor)
    element.CopyToProto(proto := DescriptorProto() if is_message else EnumDescriptorProto())
    ranges: list[range] = []
    for start, end in sorted((each.start, each.end) for each in proto.reserved_range):
        if ranges and ranges[-1].stop == start:
            start = ranges.pop().start
        ranges.append(range(start, end + (not is_message)))
    return ranges


def _iter_number_problems(old: Any, new: Any, names: dict[int, str], noun: str) -> Iterator[str]:
    """Yield the changes that allow a number to be reused. `names` has the removed numbers."""
    ranges = _list_reserved_ranges(new)
    for number, name in names.items():
        if not any(number in each for each in ranges):
            yield f"{noun} {number} ({name}) is removed, but its number is not reserved"
    for numbers in _list_reserved_ranges(old):
        if not any(numbers[0] in each and numbers[-1] in each for each in ranges):
            suffix = f" to {numbers[-1]}" if len(numbers) > 1 else ""
            yield f"{noun} number {numbers[0]}{suffix} is no longer reserved"


def _iter_evolution_problems(old: Descriptor, new: Descriptor) -> Iterator[_Problem]:
    new_numbers = _map_fields(new)
    removed = {each.number: each.name for each in old.fields if each.number not in new_numbers}
    for problem in _iter_number_problems(old, new, removed, "field"):
        yield "breaking", new, problem
    for old_field, field in _pair_fields(old, new):
        if old_field.is_repeated != field.is_repeated:
            change = "becomes" if field.is_repeated else "is no longer"
            yield "breaking", field, f"field {field.number} {change} repeated"
        elif _get_oneof_name(old_field) != _get_oneof_name(field):
            yield "breaking", field, f"field {field.number} moves into or out of a oneof"
        elif _has_changed_default(old_field, field):
            yield "breaking", field, f"the default value of field {field.number} changes"
        if (old_enum := old_field.enum_type) and (enum := field.enum_type):
            removed = {
                value.number: value.name
                for value in old_enum.values
                if value.number not in enum.values_by_number
            }
            for problem in _iter_number_problems(old_enum, enum, removed, "enum value"):
                yield "breaking", field, problem


def _get_oneof_name(field: FieldDescriptor) -> str | None:
    oneof = field.containing_oneof
    # The compiler puts each proto3 `optional` field in a synthetic oneof.
    is_synthetic = oneof and len(oneof.fields) == 1 and oneof.name.lstrip("X").startswith("_")
    return oneof.name if oneof and not is_synthetic else None


def _has_changed_default(old: FieldDescriptor, new: FieldDescriptor) -> bool:
    if old.is_repeated or old.message_type or new.message_type:
        return False
    first, second = (
        value.encode() if isinstance(value, str) else value
        for value in (old.default_value, new.default_value)
    )
    return bool(first or second) and first != second and repr(first) != repr(second)


class _MessageComparison:
    """Checks that the reader's version of one message type accepts the writer's messages."""

    def __init__(self, old: Descriptor, new: Descriptor, direction: Direction) -> None:
        self._is_backward = direction == "backward"
        self._writer, self._reader = (old, new) if self._is_backward else (new, old)
        self._writer_name, self._reader_name = ("old", "new")[:: 1 if self._is_backward else -1]
        self._new = new
        self._writer_fields = _map_fields(self._writer)

    def iter_problems(
        self, old_bundle: DescriptorBundle, new_bundle: DescriptorBundle
    ) -> Iterator[_Problem]:
        """Yield the problems of the fields, without those inside their message types."""
        for field in iter_fields(self._reader):
            written = self._writer_fields.get(field.number)
            if field.is_required and not (written and written.is_required):
                problem = f"only the {self._reader_name} schema requires field {field.number}"
                yield "breaking", self._get_new_element(field), problem
            if written and not _can_read(written, field):
                problem = (
                    f"the {self._reader_name} schema reads field {field.number} as"
                    f" {get_type_keyword(field)}, not {get_type_keyword(written)}"
                )
                yield "breaking", self._get_new_element(field), problem
        bundles = (old_bundle, new_bundle)[:: 1 if self._is_backward else -1]
        if bundles[1].imports_rules:
            writer_rules = dict(iter_rule_values(read_rules(self._writer)))
            for severity, element, problem in (
                *self._iter_absence_problems(*bundles),
                *self._iter_field_rule_problems(),
                *self._iter_message_rule_problems(writer_rules),
            ):
                # A message rule of the writer can imply any rule of the reader.
                yield "undecided" if writer_rules else severity, element, problem

    def _get_new_element(self, field: FieldDescriptor | None) -> Descriptor | FieldDescriptor:
        return (field and _map_fields(self._new).get(field.number)) or self._new

    def _iter_absence_problems(
        self, writer_bundle: DescriptorBundle, reader_bundle: DescriptorBundle
    ) -> Iterator[_Problem]:
        """Yield the fields and oneofs that only the writer may leave unset."""
        writer_violations = _validate_empty_message(writer_bundle, self._writer) or {}
        reader_violations = _validate_empty_message(reader_bundle, self._reader)
        if reader_violations is None:
            if self._list_presence_rules(self._writer) != self._list_presence_rules(self._reader):
                yield "undecided", self._new, "a CEL rule fails on unset fields, and rules change"
            return
        mandatory = [_get_numbers(self._writer, name) for name in writer_violations]
        mandatory += [{field.number} for field in self._writer.fields if field.is_required]
        for name, rule_id in reader_violations.items():
            numbers = _get_numbers(self._reader, name)
            if not any(each <= numbers for each in mandatory):
                element = self._get_new_element(self._reader.fields_by_name.get(name))
                problem = f"the {self._reader_name} rule {rule_id} rejects messages without {name}"
                yield "breaking", element, problem

    @staticmethod
    def _list_presence_rules(message: Descriptor) -> list[object]:
        return [
            (element.name, getattr(element, "has_presence", None), rules.SerializeToString())
            for element in list[Any]([*message.fields, *message.oneofs])
            if (rules := read_rules(element)) is not None
        ]

    def _iter_field_rule_problems(self) -> Iterator[_Problem]:
        for written, field in _pair_fields(self._writer, self._reader):
            writer_rules = dict(iter_rule_values(read_rules(written)))
            reader_rules = dict(iter_rule_values(read_rules(field)))
            changes = list(compare_rules(writer_rules, reader_rules))
            if _can_write_rejected_zero(written, field, writer_rules, reader_rules):
                changes.append(RuleChange("undecided", "presence"))
            if _has_undeclared_enum_value(written, field, reader_rules):
                changes.append(RuleChange("breaking", "enum.defined_only"))
            is_same_type = written.type == field.type
            if not is_same_type and any(path.startswith("cel") for path in reader_rules):
                changes.append(RuleChange("undecided", "cel"))
            for severity, path in dict.fromkeys(changes):
                verb = "rejects" if severity == "breaking" and is_same_type else "may reject"
                problem = (
                    f"the {self._reader_name} rule {path} {verb} values of field {field.number}"
                    f" that the {self._writer_name} schema accepts"
                )
                yield (
                    severity if is_same_type else "undecided",
                    self._get_new_element(field),
                    problem,
                )

    def _iter_message_rule_problems(self, writer_rules: dict[str, Any]) -> Iterator[_Problem]:
        reader_rules = dict(iter_rule_values(read_rules(self._reader)))
        paths = [change.path for change in compare_rules(writer_rules, reader_rules)]
        for path, value in reader_rules.items():
            names = set(re.findall(r"\w+", str(value)))
            if any(
                _describe_field(field) != _describe_field(self._writer.fields_by_name.get(name))
                for name, field in self._reader.fields_by_name.items()
                if name in names
            ):
                paths.append(path)
        for path in dict.fromkeys(paths):
            problem = (
                f"the {self._reader_name} message rule {path} may reject messages that the"
                f" {self._writer_name} schema accepts"
            )
            yield "undecided", self._new, problem


def _describe_field(field: FieldDescriptor | None) -> object:
    return field and (field.number, field.type, field.has_presence)


def _can_read(written: FieldDescriptor, field: FieldDescriptor) -> bool:
    types = get_type_keyword(written), get_type_keyword(field)
    return (
        written.type == field.type
        or types == ("string", "bytes")
        or any(group.issuperset(types) for group in _INTERCHANGEABLE_TYPES)
    )


def _can_write_rejected_zero(
    written: FieldDescriptor,
    field: FieldDescriptor,
    writer_rules: dict[str, Any],
    reader_rules: dict[str, Any],
) -> bool:
    """Return whether a change of presence changes the rules for a zero that is set explicitly."""
    if written.has_presence == field.has_presence or not reader_rules:
        return False
    return bool(
        reader_rules.get("required") if written.has_presence else writer_rules.get("ignore")
    )


def _has_undeclared_enum_value(
    written: FieldDescriptor, field: FieldDescriptor, reader_rules: dict[str, Any]
) -> bool:
    writer_enum = (get_map_value_field(written) or written).enum_type
    reader_enum = (get_map_value_field(field) or field).enum_type
    return bool(
        writer_enum
        and reader_enum
        and any(value for path, value in reader_rules.items() if path.endswith("defined_only"))
        and set(writer_enum.values_by_number) - set(reader_enum.values_by_number)
    )


def _get_numbers(message: Descriptor, name: str) -> set[int]:
    """Return the number of the field `name`, or the numbers of the oneof `name`."""
    oneof = message.oneofs_by_name.get(name)
    return {field.number for field in (oneof.fields if oneof else [message.fields_by_name[name]])}


def _validate_empty_message(bundle: DescriptorBundle, message: Descriptor) -> dict[str, str] | None:
    """Return a violated rule for each unset field or oneof, or None if CEL cannot be evaluated."""
    if not bundle.imports_rules:
        return {}
    try:
        violations = bundle.rule_validator.collect_violations(GetMessageClass(message)())
    except protovalidate.EvaluationError, protovalidate.CompilationError:
        return None
    return {
        details.field.elements[0].field_name: details.rule_id
        for details in (violation.proto for violation in violations)
        if details.field and details.field.elements
    }
