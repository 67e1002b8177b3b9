"""The slow path of coercion: normalizes or rejects the values that a kernel did not parse."""

import contextlib
import decimal
import functools
import json
import re
import struct
import unicodedata
import zoneinfo
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.serde.parsing.coercion import MAX_DAY_COUNT, MIN_DAY_COUNT
from streamlogit.serde.parsing.label_vocabulary import Vocabulary
from streamlogit.serde.parsing.roles import Binding, BindingTable, Role
from streamlogit.serde.parsing.values import (
    BIG_INTEGER,
    BOOLEAN,
    FLOAT,
    INTEGER,
    LIST,
    MISSING,
    OTHER,
    TEXT,
    TIMESTAMP,
    UNSIGNED,
    VALIDATED_BIG_INTEGER,
    VALIDATED_TEXT,
    FieldValues,
    Value,
)
from streamlogit.serde.rejects import MAX_ID_BYTES, InvalidRecordError

# Text that means a missing number, time or label. In other roles "NA" is a country code.
MISSING_WORDS = frozenset(["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "none", "null", "\\n"])

# The error of each invalid value, by binding index and row index, in that order.
type ValueErrors = dict[tuple[int, int], InvalidRecordError]

_REJECTION_CAUSES = {
    Role.ID: "bad_id",
    Role.LABEL: "bad_label",
    Role.ACTION: "bad_action",
    Role.TIME: "bad_time",
    Role.DATE: "bad_time",
    Role.AMOUNT: "bad_number",
    Role.NUMBER: "bad_number",
    Role.NUMBER_OR_TIME: "bad_number",
    Role.CATEGORY: "bad_category",
    Role.ENTITY: "bad_category",
    Role.TEXT: "bad_text",
}
_MISSING_VALUE: Value = MISSING, 0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_INTEGER_PATTERN = re.compile(rb"-?[1-9][0-9]*")
_INT64, _FLOAT64 = struct.Struct("q"), struct.Struct("d")
_MAX_QUOTED_LENGTH = 60
_list_time_zones = functools.cache(zoneinfo.available_timezones)
# Base64 of up to 18 bytes, which is not just a word.
_BASE64_PATTERN = re.compile(r"(?![A-Z]?[a-z]*$)(?=(.{4}){1,6}$)[A-Za-z0-9+/]+={0,2}")
_ZONED_TIME_PATTERN = re.compile(r"([^\[]+)\[([\w/+:-]{1,64})\]", re.ASCII)


class CoercionResult(Protocol):
    """The output of a coercion kernel."""

    parsed_mask: NDArray[np.bool_]  # (bindings, rows)

    @property
    def unparsed_count(self) -> int: ...


def coerce_with_fallback[Result: CoercionResult](
    run_kernel: Callable[[bytes, FieldValues, NDArray[np.intp]], Result],
    data: bytes,
    values: FieldValues,
    table: BindingTable,
    vocabulary: Vocabulary,
) -> tuple[Result, ValueErrors]:
    """Coerce `values` with `run_kernel`, and again after normalizing any that it did not parse.

    `run_kernel` takes the data buffer, the values and the array of `table`. An invalid value is
    missing in the result, and has an entry in the returned errors.
    """
    result = run_kernel(data, values, table.array)
    errors: ValueErrors = {}
    if not result.unparsed_count:
        return result, errors
    # A value may need normalization in one role only, so each binding gets a copy of its field.
    values, bindings = values.select_fields(table.array[:, 1]), table.array.copy()
    bindings[:, 1] = range(len(bindings))
    binding_indexes, row_indexes = (~result.parsed_mask).nonzero()

    @functools.cache
    def normalize_cached(binding_index: int, value: Value) -> Value | InvalidRecordError:
        return _normalize_value(value, table.bindings[binding_index], vocabulary)

    unparsed = values.get_values(data, binding_indexes, row_indexes)
    normalized: list[Value] = []
    results = map(normalize_cached, binding_indexes.tolist(), unparsed, strict=True)
    for index, value in enumerate(results):
        if isinstance(value, InvalidRecordError):
            errors[int(binding_indexes[index]), int(row_indexes[index])] = value
            value = _MISSING_VALUE
        normalized.append(value)
    data = values.set_values(data, binding_indexes, row_indexes, normalized)
    return run_kernel(data, values, bindings), errors


def _normalize_value(
    value: Value, binding: Binding, vocabulary: Vocabulary
) -> Value | InvalidRecordError:
    """Return `value` in a representation that kernels parse for `binding`, or its error."""
    try:
        match binding.role:
            case Role.NUMBER | Role.AMOUNT:
                return _parse_amount(_format_string(value))
            case Role.NUMBER_OR_TIME:
                return _parse_number_or_time(_format_string(value))
            case Role.TIME | Role.DATE if value[0] == LIST:
                return _parse_time_components(value)
            case Role.TIME:
                return _parse_time(_format_string(value))
            case Role.DATE:
                return _parse_date(_format_string(value), binding.field_name)
            case Role.LABEL | Role.ACTION:
                return _parse_word(_format_string(value), binding.role, vocabulary)
            case Role.CATEGORY | Role.ENTITY:
                return _normalize_key(value)
            case Role.ID:
                return _normalize_id(value)
            case _:
                return _format_value(value)
    except ValueError as error:
        cause = _REJECTION_CAUSES[binding.role]
        return InvalidRecordError(cause, f'"{binding.field_name}" {error}')


def _format_value(value: Value) -> tuple[int, bytes]:
    """Convert the scalar `value` to text, or to the digits of an integer."""
    kind, content = value
    if isinstance(content, bytes):
        if kind == LIST or (kind == BIG_INTEGER and not _INTEGER_PATTERN.fullmatch(content)):
            return _format_value((OTHER, 0))
        return VALIDATED_BIG_INTEGER if kind == BIG_INTEGER else kind, content
    if kind == FLOAT:
        (number,) = _FLOAT64.unpack(_INT64.pack(content))
        if number.is_integer():
            return VALIDATED_BIG_INTEGER, b"%d" % number
        return VALIDATED_TEXT, repr(number).encode()
    if kind in (INTEGER, UNSIGNED):
        return VALIDATED_BIG_INTEGER, b"%d" % (content if kind == INTEGER else content % 2**64)
    if kind == BOOLEAN:
        return VALIDATED_TEXT, b"true" if content else b"false"
    if kind == TIMESTAMP:
        with contextlib.suppress(OverflowError):
            timestamp = _EPOCH + timedelta(microseconds=content)
            return VALIDATED_TEXT, timestamp.isoformat().removesuffix("+00:00").encode()
    raise ValueError("is not a single string, number or boolean")


def _format_string(value: Value) -> str:
    return _format_value(value)[1].decode(errors="replace").strip()


def _create_value_error(text: str, expected: str) -> ValueError:
    quoted = json.dumps(text[:_MAX_QUOTED_LENGTH], ensure_ascii=False)
    ellipsis = "..." if len(text) > _MAX_QUOTED_LENGTH else ""
    return ValueError(f"is {quoted}{ellipsis}, which is not {expected}")


def _normalize_key(value: Value) -> Value:
    kind, content = _format_value(value)
    if kind != TEXT:
        return kind, content
    composed = unicodedata.normalize("NFC", content.decode(errors="surrogateescape"))
    return VALIDATED_TEXT, composed.encode(errors="surrogateescape")


def _normalize_id(value: Value) -> Value:
    if value[0] == BOOLEAN:
        raise _create_value_error(_format_string(value), "a string or an integer")
    kind, content = _format_value(value)
    try:
        content.decode()
    except UnicodeDecodeError:
        content = content.hex().encode()
    if len(content) > MAX_ID_BYTES:
        raise ValueError(f"has {len(content):,} bytes; the limit is {MAX_ID_BYTES:,}")
    return VALIDATED_TEXT if kind == TEXT else kind, content


def _parse_number(text: str) -> Value:
    if text.lower() in MISSING_WORDS:
        return _MISSING_VALUE
    if text.lower() in ("false", "true"):
        return BOOLEAN, text.lower() == "true"
    with contextlib.suppress(ValueError):
        if "_" not in text:
            return FLOAT, _INT64.unpack(_FLOAT64.pack(float(text)))[0]
    raise _create_value_error(text, "a number")


def _parse_time(text: str) -> Value:
    with contextlib.suppress(ValueError):
        if (number := _parse_number(text))[0] != BOOLEAN:
            return number
    match = _ZONED_TIME_PATTERN.fullmatch(text)
    local_text, zone_name = match.groups() if match else (text, None)
    try:
        timestamp = datetime.fromisoformat(local_text.upper().removesuffix(" UTC"))
        if not timestamp.tzinfo:
            timestamp = timestamp.replace(tzinfo=_find_time_zone(zone_name) if zone_name else UTC)
    except ValueError:
        expected = "an ISO 8601 time, or seconds or milliseconds since 1970"
        raise _create_value_error(text, expected) from None
    return TIMESTAMP, (timestamp - _EPOCH) // timedelta(microseconds=1)


def _find_time_zone(name: str) -> zoneinfo.ZoneInfo:
    if name not in _list_time_zones():
        raise ValueError(f'unknown time zone "{name}"')
    return zoneinfo.ZoneInfo(name)


def _parse_time_components(value: Value) -> Value:
    assert isinstance(value[1], bytes)
    try:
        components = msgspec.msgpack.decode(value[1], type=list[int])
    except ValueError:
        components = []
    return _convert_time_components(components)


def _convert_time_components(components: list[int]) -> Value:
    """Convert a UTC time as Jackson writes it: `components` from the year to the nanosecond."""
    with contextlib.suppress(ValueError, OverflowError):
        padded = components + [0] * (7 - len(components))
        year, month, day, hour, minute, second, nanosecond = padded
        timestamp = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        if 0 <= nanosecond < 10**9:
            microseconds = (timestamp - _EPOCH) // timedelta(microseconds=1)
            return TIMESTAMP, microseconds + (nanosecond + 500) // 1000
    raise ValueError("is a list, but not [year, month, day, hour, minute, second, nanosecond]")


def _parse_date(text: str, field_name: str | None) -> Value:
    """Call `_parse_time`, and reject a number that probably counts days."""
    value = _parse_time(text)
    if value[0] == FLOAT and MIN_DAY_COUNT <= float(text) < MAX_DAY_COUNT:
        raise ValueError(
            f"is {text}, which as seconds is in January 1970. If it counts days, add"
            f' "{field_name}" = "{field_name} * 86400" to [features.derived]; if seconds, use * 1'
        )
    return value


def _parse_amount(text: str) -> Value:
    """Call `_parse_number` on `text`, and add `format_decimal_hint` to its error."""
    try:
        return _parse_number(text)
    except ValueError as error:
        raise ValueError(f"{error}{format_decimal_hint(text)}") from None


def format_decimal_hint(text: str) -> str:
    """Return advice to append to an error if the invalid number `text` may be in base64."""
    if not _BASE64_PATTERN.fullmatch(text):
        return ""
    return (
        ". If it is a Kafka Connect decimal in base64, read it with decimal(FIELD, SCALE)"
        " in [features.derived]"
    )


def parse_java_time(text: str) -> float:
    """Return the epoch seconds of `text`: a JSON list of components, or a time with a zone name.

    Raises `ValueError` if it is neither.
    """
    if text.startswith("["):
        components = msgspec.json.decode(text, type=list[int])
        microseconds = _convert_time_components(components)[1]
    elif _ZONED_TIME_PATTERN.fullmatch(text):
        microseconds = _parse_time(text)[1]
    else:
        raise _create_value_error(text, "a time")
    assert isinstance(microseconds, int)
    return microseconds / 1e6


def _parse_number_or_time(text: str) -> Value:
    try:
        return _parse_number(text)
    except ValueError:
        with contextlib.suppress(ValueError):
            return _parse_time(text)
        raise


def _parse_word(text: str, role: Role, vocabulary: Vocabulary) -> Value:
    word = text.casefold()
    if word not in vocabulary.codes[role]:
        with contextlib.suppress(ArithmeticError):  # A decimal column has 1.000 and 0E-18.
            if abs(number := decimal.Decimal(word)) < 10**18 and number == int(number):
                word = str(int(number))
    if word in vocabulary.codes[role]:
        return TEXT, word.encode()
    if word in MISSING_WORDS:
        return _MISSING_VALUE
    raise _create_value_error(text, vocabulary.descriptions[role])
