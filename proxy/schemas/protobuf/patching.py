"""Applies the changes between two JSON forms to a message, keeping its unknown fields."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.unknown_fields import UnknownFieldSet

from proxy.schemas.base import PayloadEncodeError
from proxy.schemas.protobuf.descriptors import ANY_TYPE_NAME, get_map_value_field, iter_fields
from proxy.schemas.protobuf.wire import remove_field


def apply_changes(target: Any, before: Any, after: Any) -> None:
    """Change the fields of the message `target` in which `after` differs from `before`.

    `before` is `target` after a round trip through its JSON form. Raises ValueError if data that
    the JSON form lacks would be lost or attached to another item.
    """
    if _serialize_message(before) == _serialize_message(after):
        return
    if target.DESCRIPTOR.full_name == ANY_TYPE_NAME and target.value != before.value:
        raise PayloadEncodeError("an Any has content that the schema does not declare")
    old_values, new_values = dict(before.ListFields()), dict(after.ListFields())
    unknown_fields: Any = UnknownFieldSet(target)
    for field in iter_fields(target.DESCRIPTOR):
        old, new = old_values.get(field), new_values.get(field)
        if old == new:
            continue
        # An unknown field with this number is the old value, with a wrong wire type.
        if any(unknown.field_number == field.number for unknown in unknown_fields):
            if field.is_repeated and old is not None:
                raise PayloadEncodeError(f"{field.name} has items that cannot be decoded")
            if old is None:
                target.ParseFromString(remove_field(_serialize_message(target), field.number))
        if new is None and field.is_extension:
            target.ClearExtension(field)
        elif new is None:
            target.ClearField(field.name)
        elif field.is_repeated or field.message_type:
            current = (
                target.Extensions[field] if field.is_extension else getattr(target, field.name)
            )
            _apply_nested_changes(field, current, old, new)
        elif field.is_extension:
            target.Extensions[field] = new
        else:
            setattr(target, field.name, new)


def _apply_nested_changes(field: FieldDescriptor, target: Any, old: Any, new: Any) -> None:
    if value_field := get_map_value_field(field):
        for key in set(target) - set(new):
            del target[key]
        for key in new:
            if not value_field.message_type:
                target[key] = new[key]
            else:
                _update_message(target[key], old[key] if key in (old or ()) else None, new[key])
    elif not field.is_repeated:
        _update_message(target, old, new)
    elif field.message_type:
        _update_message_list(field, target, old or [], new)
    else:
        target[:] = new


def _update_message(target: Any, old: Any, new: Any) -> None:
    if old is None:
        target.SetInParent()
        target.CopyFrom(new)
    else:
        apply_changes(target, old, new)


def _update_message_list(field: FieldDescriptor, target: Any, old: Any, new: Any) -> None:
    old_items, new_items = list(map(_serialize_message, old)), list(map(_serialize_message, new))
    changed_items = {
        item for other, item in zip(old_items, new_items, strict=False) if item != other
    }
    is_in_place = len(old) == len(new) and changed_items.isdisjoint(old_items)
    if is_in_place or (len(new) > len(old) and not changed_items):
        for items in zip(target, old, new, strict=False):
            apply_changes(*items)
        target.extend(new[len(old) :])
    elif list(map(_serialize_message, target)) == old_items:
        del target[:]
        target.extend(new)
    else:
        raise PayloadEncodeError(f"items of {field.name} that have unknown fields cannot be moved")


def _serialize_message(message: Any) -> bytes:
    data: bytes = message.SerializePartialToString(deterministic=True)
    return data
