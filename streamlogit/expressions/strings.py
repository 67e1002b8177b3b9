"""String operations for the interpreter. A string is a cell, with its UTF-8 bytes in `data`."""

import math
import string

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal

type Bytes = NDArray[np.uint8]

_AT_SIGN, _CLOSING_ANGLE, _SPACE, _PADDING = b"@> ="
_ROLLING_HASH_BASE = 0x100000001B3
_BASE64_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_BASE64_VALUES = np.array([_BASE64_ALPHABET.find(byte) for byte in range(256)], np.int8)


@jit_inline
def pack_span(start: int, end: int) -> int:
    return start << 32 | end if end > start else 0


@jit_inline
def unpack_span(cell: int) -> tuple[int, int]:
    return cell >> 32, cell & 0xFFFFFFFF


@jit_inline
def has_match(data: Bytes, offset: int, pattern: int) -> bool:
    """Test whether the string `pattern` occurs at `offset`, where it must fit in `data`."""
    start, end = unpack_span(pattern)
    index = 0
    while start + index < end and data[offset + index] == data[start + index]:
        index += 1
    return start + index == end


@jit_internal
def has_substring(data: Bytes, text: int, pattern: int) -> bool:
    """Search `text` for `pattern` with a rolling hash (Rabin-Karp)."""
    (start, end), (pattern_start, pattern_end) = unpack_span(text), unpack_span(pattern)
    size, pattern_hash, window_hash, leading_weight = pattern_end - pattern_start, 0, 0, 1
    for offset in range(pattern_start, pattern_end):
        pattern_hash = pattern_hash * _ROLLING_HASH_BASE + data[offset]
        leading_weight *= _ROLLING_HASH_BASE
    for offset in range(start, end):
        window_hash = window_hash * _ROLLING_HASH_BASE + data[offset]
        if offset - size >= start:
            window_hash -= leading_weight * data[offset - size]
        window_start = offset + 1 - size
        is_candidate = window_hash == pattern_hash and window_start >= start
        if is_candidate and has_match(data, window_start, pattern):
            return True
    return False


@jit_internal
def count_characters(data: Bytes, text: int) -> int:
    start, end = unpack_span(text)
    count = 0
    for offset in range(start, end):
        count += data[offset] >> 6 != 2
    return count


@jit_internal
def find_character_offset(data: Bytes, text: int, index: float) -> int:
    """Return the offset of the character `index` of `text`, clamped like a slice bound."""
    offset, end = unpack_span(text)
    if index >= end - offset:
        return end
    if index < 0:
        index += count_characters(data, text)
    while index >= 1 and offset < end:
        offset, index = offset + 1, index - 1
        while offset < end and data[offset] >> 6 == 2:
            offset += 1
    return offset


@jit_internal
def find_domain(data: Bytes, address: int) -> int:
    """Return the part of `address` after its last "@", up to any ">" or space."""
    start, end = unpack_span(address)
    domain_start = end
    while domain_start > start and data[domain_start - 1] != _AT_SIGN:
        domain_start -= 1
    domain_end = domain_start
    while domain_end < end and data[domain_end] > _SPACE and data[domain_end] != _CLOSING_ANGLE:
        domain_end += 1
    return pack_span(domain_start, domain_end) if domain_start > start else 0


@jit_internal
def copy_string(data: Bytes, text: int, offset: int, first_letter: int) -> int:
    """Copy `text` to `offset`, and return the end offset.

    If `first_letter` is not 0, the case of the 26 ASCII letters from it is swapped.
    """
    start, end = unpack_span(text)
    for index in range(end - start):
        byte = data[start + index]
        is_swapped = first_letter and first_letter <= byte < first_letter + 26
        data[offset + index] = byte ^ 0x20 if is_swapped else byte
    return offset + end - start


@jit_internal
def decode_base64_integer(data: Bytes, text: int) -> float:
    """Decode `text` as a big-endian two's complement integer in base64. Return NaN if it is not."""
    start, end = unpack_span(text)
    if start == end or (end - start) % 4:
        return math.nan
    end -= (data[end - 1] == _PADDING) + (data[end - 2] == _PADDING)
    number, bits, bit_count, is_first_byte = 0.0, 0, 0, True
    for offset in range(start, end):
        sextet = _BASE64_VALUES[data[offset]]
        if sextet < 0:
            return math.nan
        bits, bit_count = (bits << 6 | sextet) & 0xFFFF, bit_count + 6
        if bit_count >= 8:
            bit_count -= 8
            byte = bits >> bit_count & 0xFF
            number = number * 256 + (byte - 256 if is_first_byte and byte >= 128 else byte)
            is_first_byte = False
    return number
