"""Converts Protobuf messages to built-in values, and rows to Protobuf's JSON mapping."""

import base64
import decimal
import functools
import struct
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor

from streamlogit.serde.codecs.avro_schema import format_decimal

type Converter = Callable[[Any], object]

_TIMESTAMP_TYPE, _DECIMAL_TYPE = "google.protobuf.Timestamp", "confluent.type.Decimal"
_MSGPACK_TIMESTAMP = struct.Struct(">iq")
_WRAPPED_TYPES = "Double Float Int64 UInt64 Int32 UInt32 Bool String Bytes"


def convert_message(message: Any, field_names: frozenset[str] | None = None) -> object:
    """Convert `message` to a dict of `field_names`, or of all its fields.

    A field that is not set is left out if it tracks presence, and otherwise has its default.
    """
    record = {}
    for name, has_presence, convert in _list_field_converters(message.DESCRIPTOR, field_names):
        if not has_presence or message.HasField(name):
            value = getattr(message, name)
            record[name] = convert(value) if convert else value
    return record


@functools.cache
def _list_field_converters(
    descriptor: Any, field_names: frozenset[str] | None
) -> list[tuple[str, bool, Converter | None]]:
    return [
        (field.name, field.has_presence, _create_field_converter(field))
        for field in descriptor.fields
        if field_names is None or field.name in field_names
    ]


def _create_field_converter(field: Any) -> Converter | None:
    """Return the converter for the value of `field`, or None if it needs none."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert_value = _create_item_converter(field.message_type.fields_by_name["value"])
        if not convert_value:
            return dict
        return lambda entries: {key: convert_value(value) for key, value in entries.items()}
    convert_item = _create_item_converter(field)
    if not field.is_repeated:
        return convert_item
    return (lambda items: list(map(convert_item, items))) if convert_item else list


def _create_item_converter(field: Any) -> Converter | None:
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if field.message_type:
        return _STANDARD_CONVERTERS.get(field.message_type.full_name, convert_message)
    return None


def _convert_struct(message: Any) -> object:
    return {key: _convert_struct_value(value) for key, value in message.fields.items()}


def _convert_struct_list(message: Any) -> object:
    return list(map(_convert_struct_value, message.values))


def _convert_struct_value(message: Any) -> object:
    match message.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "struct_value":
            return _convert_struct(message.struct_value)
        case "list_value":
            return _convert_struct_list(message.list_value)
        case name:
            return getattr(message, name)


_STANDARD_CONVERTERS: dict[str, Converter] = {
    **{f"google.protobuf.{name}Value": attrgetter("value") for name in _WRAPPED_TYPES.split()},
    _TIMESTAMP_TYPE: lambda time: msgspec.msgpack.Ext(
        -1, _MSGPACK_TIMESTAMP.pack(time.nanos, time.seconds)
    ),
    "google.protobuf.Duration": lambda duration: duration.seconds + duration.nanos / 1e9,
    "google.protobuf.Struct": _convert_struct,
    "google.protobuf.ListValue": _convert_struct_list,
    "google.protobuf.Value": _convert_struct_value,
    "google.type.Date": lambda date: f"{date.year:04}-{date.month:02}-{date.day:02}",
    "google.type.Decimal": attrgetter("value"),
    _DECIMAL_TYPE: lambda number: format_decimal(number.value, number.scale),
}


def convert_record(record: Mapping[str, Any], descriptor: Any) -> dict[str, Any]:
    """Convert `record` for `json_format.ParseDict`. Keys that `descriptor` lacks are left out."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name, _, member = key.partition(".")
        if value is not None and name in descriptor.fields_by_name:
            fields[name] = fields.get(name, {}) | {member: value} if member else value
    return {
        name: _cast_to_field(value, descriptor.fields_by_name[name])
        for name, value in fields.items()
    }


def _cast_to_field(value: Any, field: Any) -> object:
    """Cast `value` to the type of `field`, since a file does not distinguish 7, 7.0 and "7"."""
    type_name = field.message_type.full_name if field.message_type else ""
    if isinstance(value, list):
        return [_cast_to_field(item, field) for item in value]
    if type_name == _TIMESTAMP_TYPE and isinstance(value, int | float):
        while abs(value) >= 1e11:  # milliseconds or finer
            value /= 1000
        return datetime.fromtimestamp(value, UTC).isoformat()
    if type_name == _DECIMAL_TYPE:
        number = decimal.Decimal(str(value))
        scale = -int(number.as_tuple().exponent)
        unscaled = int(number.scaleb(scale))
        data = unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)
        return {"value": base64.b64encode(data).decode(), "scale": scale}
    if isinstance(value, dict) and type_name and type_name not in _STANDARD_CONVERTERS:
        is_map = field.message_type.GetOptions().map_entry
        return value if is_map else convert_record(value, field.message_type)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return base64.b64encode(value if isinstance(value, bytes) else str(value).encode()).decode()
    if field.type == FieldDescriptor.TYPE_STRING:
        return value.decode() if isinstance(value, bytes) else str(value)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return msgspec.convert(value, bool, strict=False)
    return value
