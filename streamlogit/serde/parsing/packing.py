"""Serializes Python objects to the msgpack array that fields are extracted from."""

import decimal
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import numpy as np

from streamlogit.serde.parsing.msgpack_scanner import BIG_INTEGER_EXTENSION
from streamlogit.serde.rejects import MAX_DEPTH, InvalidRecordError, RowErrors

_ENCODE_ERRORS = OverflowError, UnicodeEncodeError, RecursionError


class PackedRecords(NamedTuple):
    data: bytes  # a msgpack array with one item for each record
    row_count: int
    errors: RowErrors


def pack_records(records: Sequence[object]) -> PackedRecords:
    """Serialize `records`. One that cannot be serialized becomes nil, with an error."""
    errors: RowErrors = {}
    try:
        data = encode_msgpack(records)
    except _ENCODE_ERRORS:
        items = [_pack_record(record, index, errors) for index, record in enumerate(records)]
        data = encode_msgpack(items)
    return PackedRecords(data, len(records), errors)


def _convert_to_builtin(value: object) -> object:
    """Convert `value` from a NumPy type, a pandas type or a subclass to a built-in type.

    An unsupported type becomes an empty object, which no role accepts.
    """
    if isinstance(value, np.datetime64):
        if np.isnat(value):
            return None
        return str(value.astype(np.promote_types(value.dtype, "M8[s]")))
    if isinstance(value, np.floating | float):
        return float(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).replace(tzinfo=None).isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, int) else {}


encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_convert_to_builtin).encode


def _pack_record(record: object, row_index: int, errors: RowErrors) -> msgspec.Raw | None:
    try:
        return msgspec.Raw(encode_msgpack(record))
    except _ENCODE_ERRORS:
        pass
    try:
        return msgspec.Raw(encode_msgpack(_replace_unsupported_values(record, MAX_DEPTH)))
    except RecursionError:
        errors[row_index] = InvalidRecordError.from_depth_limit()
    except _ENCODE_ERRORS:
        errors[row_index] = InvalidRecordError("malformed", "has a value that cannot be serialized")
    return None


def _replace_unsupported_values(value: object, max_depth: int) -> object:
    """Replace what msgpack cannot hold in `value`: surrogates, and integers beyond 64 bits.

    Raises `RecursionError` if `value` is nested more than `max_depth` levels.
    """
    if isinstance(value, str):
        try:
            return value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            return value.encode(errors="replace")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        # Unlike str(), Decimal has no limit on the digit count.
        return msgspec.msgpack.Ext(BIG_INTEGER_EXTENSION, str(decimal.Decimal(value)).encode())
    if isinstance(value, msgspec.Struct):
        members = msgspec.structs.astuple(value)
        value = dict(zip(value.__struct_encode_fields__, members, strict=True))
    if not isinstance(value, Mapping | list | tuple | set):
        return value
    if not max_depth:
        raise RecursionError
    if isinstance(value, Mapping):
        return {
            _replace_unsupported_values(key, 0): _replace_unsupported_values(member, max_depth - 1)
            for key, member in value.items()
        }
    return [_replace_unsupported_values(member, max_depth - 1) for member in value]
