"""Parses and formats the common text representations of scalars inside kernels.

A parser takes the non-empty text `data[start:end]`. It returns the kind and payload of the value,
or the kind TEXT if the representation is not one that it supports.
"""

import numpy as np

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.hashing import FNV_OFFSET, update_hash
from streamlogit.serde.parsing.values import FLOAT, INTEGER, TEXT, TIMESTAMP, Bytes

MAX_INTEGER_BYTES = 20  # of a 64-bit integer in decimal, with its sign

_ZERO, _PLUS, _MINUS, _POINT, _COLON, _SPACE, _LETTER_T, _LETTER_Z = b"0+-.: tz"
_OPENING_BRACKET, _CLOSING_BRACKET = b"[]"
_LOWERCASE_BIT = 0x20
_POWERS_OF_TEN = np.array([10**power for power in range(MAX_INTEGER_BYTES)], np.uint64)
_DAYS_BEFORE_MONTH = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE_EPOCH = 719_162
_INVALID_DIGITS = 10_000  # out of range for every component of a timestamp
_TRUE, _FALSE = (int.from_bytes(word) for word in (b"true", b"false"))


@jit_internal
def parse_decimal(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Parse digits with an optional sign and point, if one division rounds them correctly."""
    sign = -1 if data[start] == _MINUS else 1
    digits_offset = start + (sign < 0 or data[start] == _PLUS)
    mantissa, point_offset = 0, -1
    if not 0 < end - digits_offset <= 19:
        return TEXT, 0
    for offset in range(digits_offset, end):
        digit = data[np.uint64(offset)] - _ZERO
        if 0 <= digit <= 9:
            mantissa = mantissa * 10 + digit
        elif digit == _POINT - _ZERO and point_offset < 0 and end - digits_offset > 1:
            point_offset = offset
        else:
            return TEXT, 0
    if mantissa < 0 or (point_offset >= 0 and mantissa > 2**53):
        return TEXT, 0
    if point_offset < 0:
        return INTEGER, sign * mantissa
    number = np.float64(sign * mantissa / np.float64(_POWERS_OF_TEN[end - point_offset - 1]))
    return FLOAT, number.view(np.int64)  # type: ignore[return-value]


@jit_internal
def parse_iso_timestamp(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Parse 2026-03-04T05:06:07.89+01:00, which may end after the day, minute or second."""
    if end - start < 10 or data[start + 4] != _MINUS or data[start + 7] != _MINUS:
        return TEXT, 0
    year = _parse_two_digits(data, start) * 100 + _parse_two_digits(data, start + 2)
    month, day = _parse_two_digits(data, start + 5), _parse_two_digits(data, start + 8)
    hour = minute = second = 0
    offset = start + 10
    if offset < end:
        has_separator = data[offset] == _SPACE or data[offset] | _LOWERCASE_BIT == _LETTER_T
        if end - offset < 6 or not has_separator or data[offset + 3] != _COLON:
            return TEXT, 0
        hour, minute = _parse_two_digits(data, offset + 1), _parse_two_digits(data, offset + 4)
        offset += 6
    has_seconds = end - offset >= 3 and data[offset] == _COLON
    if has_seconds:
        second, offset = _parse_two_digits(data, offset + 1), offset + 3
    if not (1 <= year <= 9999 and 1 <= month <= 12 and hour < 24 and minute < 60 and second <= 60):
        return TEXT, 0
    days = _count_days_since_epoch(year, month) + day - 1
    if day < 1 or (day > 28 and days >= _count_days_since_epoch(year, month + 1)):
        return TEXT, 0
    nanoseconds = 0
    if has_seconds and offset < end and data[offset] == _POINT:
        offset, exponent = offset + 1, 8
        while offset < end and 0 <= data[offset] - _ZERO <= 9:
            if exponent >= 0:
                nanoseconds += (data[offset] - _ZERO) * np.int64(_POWERS_OF_TEN[exponent])
            offset, exponent = offset + 1, exponent - 1
    if data[end - 1] == _CLOSING_BRACKET:  # Java appends the zone's name to its UTC offset.
        while end > offset and data[end - 1] != _OPENING_BRACKET:
            end -= 1
        end -= 1
        if end <= offset:
            return TEXT, 0
    zone_size = end - offset
    if zone_size in (3, 5, 6) and data[offset] in (_PLUS, _MINUS):
        zone_hours = _parse_two_digits(data, offset + 1)
        zone_minutes = _parse_two_digits(data, end - 2) if zone_size > 3 else 0
        if zone_hours > 23 or zone_minutes > 59 or (zone_size == 6 and data[offset + 3] != _COLON):
            return TEXT, 0
        minute += (zone_hours * 60 + zone_minutes) * (1 if data[offset] == _MINUS else -1)
    elif zone_size and (zone_size > 1 or data[offset] | _LOWERCASE_BIT != _LETTER_Z):
        return TEXT, 0
    seconds = ((days * 24 + hour) * 60 + minute) * 60 + second
    return TIMESTAMP, seconds * 1_000_000 + (nanoseconds + 500) // 1000


@jit_internal
def parse_compact_date(number: int) -> tuple[int, int]:
    """Convert `number` to a timestamp if it is YYYYMMDD from 1970 to 2099, or else return it."""
    year, month, day = number // 10_000, number // 100 % 100, number % 100
    if 1970 <= year < 2100 and 1 <= month <= 12 and day >= 1:
        days = _count_days_since_epoch(year, month) + day - 1
        if days < _count_days_since_epoch(year, month + 1):
            return TIMESTAMP, days * 86_400_000_000
    return INTEGER, number


@jit_inline
def _parse_two_digits(data: Bytes, offset: int) -> int:
    tens, ones = data[np.uint64(offset)] - _ZERO, data[np.uint64(offset + 1)] - _ZERO
    return tens * 10 + ones if 0 <= tens <= 9 and 0 <= ones <= 9 else _INVALID_DIGITS


@jit_inline
def _count_days_since_epoch(year: int, month: int) -> int:
    """Return the days from the epoch to the first day of `month`, from 1 to 13, in `year`."""
    last_year = year - 1 if month <= 2 else year
    leap_day_count = last_year // 4 - last_year // 100 + last_year // 400
    return (year - 1) * 365 + leap_day_count + _DAYS_BEFORE_MONTH[month - 1] - _DAYS_BEFORE_EPOCH  # type: ignore[no-any-return]


@jit_inline
def parse_boolean(data: Bytes, start: int, end: int) -> int:
    """Return 1 if `data[start:end]` is "true" in any case, 0 if it is "false", and otherwise -1."""
    if not 4 <= end - start <= 5 or data[np.uint64(end - 1)] | _LOWERCASE_BIT != _TRUE & 0xFF:
        return -1
    letters = 0
    for offset in range(start, end):
        letters = letters << 8 | data[np.uint64(offset)] | _LOWERCASE_BIT
    return 1 if letters == _TRUE else 0 if letters == _FALSE else -1


@jit_inline
def strip_zero_fraction(data: Bytes, start: int, end: int) -> int:
    """Return the end offset of "7" if `data[start:end]` has the form "7.0", and otherwise `end`."""
    if end - start < 3 or data[np.uint64(end - 2)] != _POINT or data[end - 1] != _ZERO:
        return end
    return end - 2 if parse_decimal(data, start, end - 2)[0] == INTEGER else end


@jit_inline
def hash_ignoring_case(data: Bytes, start: int, end: int) -> int:
    """Return a signed hash of `data[start:end]` with its ASCII letters in lowercase."""
    state = FNV_OFFSET
    for offset in range(start, end):
        byte = data[np.uint64(offset)]
        state = update_hash(state, byte | _LOWERCASE_BIT if 0x41 <= byte <= 0x5A else byte)
    return np.int64(state)  # type: ignore[return-value]


@jit_internal
def write_integer(output: Bytes, offset: int, value: int, is_signed: bool) -> int:
    """Write `value` in decimal at `offset` of `output`, and return the end offset."""
    if is_signed and value < 0:
        output[offset] = _MINUS
        offset, value = offset + 1, -value
    magnitude, base, digit_count = np.uint64(value), np.uint64(10), 1
    while digit_count < MAX_INTEGER_BYTES and magnitude >= _POWERS_OF_TEN[digit_count]:
        digit_count += 1
    for digit_index in range(1, digit_count + 1):
        output[np.uint64(offset + digit_count - digit_index)] = np.uint64(_ZERO) + magnitude % base
        magnitude //= base
    return offset + digit_count
