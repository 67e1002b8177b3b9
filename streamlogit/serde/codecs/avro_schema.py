"""Parses Avro schemas as leniently as the Schema Registry does.

The registry accepts invalid defaults and logical types, which fastavro rejects. fastavro also
fails a whole record for one logical value that is out of range. So a schema is reduced to the
attributes that decoding needs, and its logical types are replaced by ones that never raise.
"""

import decimal
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

MAX_EMPTY_ITEM_COUNT = 10_000  # array items that take no bytes, such as nulls
MAX_DECIMAL_BYTES = 256  # conversion time is quadratic in the size

_PRIMITIVE_TYPES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_STRUCTURAL_KEYS = ("type", "name", "namespace", "symbols", "size", "scale")
_LENIENT_PREFIX = "streamlogit-"
_DEBEZIUM_DATE = "io.debezium.time.Date"
_DEBEZIUM_DECIMAL = "io.debezium.data.VariableScaleDecimal"


def parse_schema(schemas: Sequence[Any]) -> Any:
    """Parse the last of `schemas` as the type of the only field, "value", of a wrapper record.

    The others are its references. fastavro keeps named types only in a record schema, and the
    schema may be a union of them.
    """
    named_types: dict[str, Any] = {}
    *references, schema = schemas
    for reference in references:
        import_fastavro().parse_schema(reference, named_types)
    wrapper = {"type": "record", "name": "_Wrapper", "fields": [{"name": "value", "type": schema}]}
    return import_fastavro().parse_schema(wrapper, named_types)


def parse_lenient_schema(texts: Sequence[str], time_field: str | None) -> Any:
    """Call `parse_schema` for reading. A Debezium date in `time_field` is read as a date."""
    time_name = time_field and time_field.rpartition(".")[2]
    return parse_schema([_simplify_schema(json.loads(text), time_name, False) for text in texts])


def _simplify_schema(schema: Any, time_name: str | None, is_time: bool) -> Any:
    """Keep only the structure of `schema`. `is_time` is true for the field named `time_name`."""
    if isinstance(schema, list):
        return [_simplify_schema(branch, time_name, is_time) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: schema[key] for key in _STRUCTURAL_KEYS if schema.get(key) is not None}
    match schema["type"]:
        case "record" | "error":
            result["fields"] = [
                {
                    "name": field["name"],
                    "type": _simplify_schema(field["type"], time_name, field["name"] == time_name),
                }
                for field in schema["fields"]
            ]
        case "array":
            result["items"] = _simplify_schema(schema["items"], time_name, False)
        case "map":
            result["values"] = _simplify_schema(schema["values"], time_name, False)
        case other if other not in (*_PRIMITIVE_TYPES, "enum", "fixed"):
            return _simplify_schema(other, time_name, is_time)
    logical_type = schema.get("logicalType")
    if schema.get("connect.name") == _DEBEZIUM_DECIMAL:
        logical_type = "decimal"
    elif schema.get("connect.name") == _DEBEZIUM_DATE and is_time:
        logical_type = "date"
    if isinstance(logical_type, str):
        result["logicalType"] = _LENIENT_PREFIX + logical_type
    return result


def format_decimal(unscaled: bytes, scale: object) -> object:
    """Format the big-endian integer `unscaled`, divided by 10 ** `scale`.

    An invalid decimal becomes an empty object, which is rejected only if its field is read.
    """
    if len(unscaled) > MAX_DECIMAL_BYTES or not isinstance(scale, int) or abs(scale) >= 2**31:
        return {}
    return str(decimal.Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}"))


def _read_decimal(value: Any, schema: Any, _reader_schema: Any) -> object:
    match value:
        case bytes():
            return format_decimal(value, schema.get("scale", 0))
        case {"value": bytes(unscaled), "scale": scale}:
            return format_decimal(unscaled, scale)
    return value


def _read_leniently(read_logical: Callable[..., object], value: Any, *schemas: Any) -> object:
    """Call `read_logical`. A time that is out of range is missing, and a bad UUID stays text."""
    try:
        return read_logical(value, *schemas)
    except ValueError, OverflowError:
        return None if isinstance(value, int) else value


@functools.cache
def import_fastavro() -> Any:
    """Import fastavro, limit the time that it spends on a small record, and add logical types."""
    os.environ.setdefault("FASTAVRO_MAX_ZERO_BYTE_ITEMS", str(MAX_EMPTY_ITEM_COUNT))
    import fastavro

    readers: dict[str, Any] = fastavro.read.LOGICAL_READERS
    for key, read_logical in list(readers.items()):
        lenient_key = key.replace("-", f"-{_LENIENT_PREFIX}", 1)
        readers[lenient_key] = functools.partial(_read_leniently, read_logical)
    for avro_type in ("bytes", "fixed", "record"):
        readers[f"{avro_type}-{_LENIENT_PREFIX}decimal"] = _read_decimal
    return fastavro
