"""The proto3 JSON mapping, with the protos' field names, zero values kept, and integers as numbers."""

import base64
import functools
import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from google.protobuf.message import Message

_Convert = Callable[[Any], Any]


def to_dict(message: "Message") -> dict[str, Any]:
    """protobuf's own MessageToDict takes longer than an estimate does, and quotes 64-bit integers.

    Quoted, they make `jq '.bytes > 0'` true for "0". Parsers of the mapping accept both forms.
    """
    return {
        name: convert(getattr(message, name))
        for name, optional, convert in _fields(message.DESCRIPTOR)
        if not optional or message.HasField(name)
    }


@functools.cache
def _fields(descriptor: Any) -> list[tuple[str, bool, _Convert]]:
    return [(field.name, field.has_presence, _whole_field(field)) for field in descriptor.fields]


def _whole_field(field: Any) -> _Convert:
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert = _one_value(field.message_type.fields_by_name["value"])
        return lambda entries: {key: convert(entries[key]) for key in sorted(entries)}
    convert = _one_value(field)
    return (lambda values: list(map(convert, values))) if field.is_repeated else convert


def _one_value(field: Any) -> _Convert:
    if field.message_type:
        is_time = field.message_type.full_name == "google.protobuf.Timestamp"
        return (lambda time: time.ToJsonString()) if is_time else to_dict
    if field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        return lambda number: names.get(number, number)
    if field.type == field.TYPE_BYTES:
        return lambda data: base64.b64encode(data).decode()
    if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT):
        # JSON has no NaN or Infinity, so the mapping quotes them.
        return lambda number: number if math.isfinite(number) else json.dumps(number)
    return lambda value: value
