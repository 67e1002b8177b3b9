"""Kernel functions that scan names, attribute values and character references in HTML and CSS."""

from html.entities import html5

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.serde.characters import SPACE

LESS, GREATER, SLASH, AMPERSAND, HASH, SEMICOLON, EQUALS, COLON = b"<>/&#;=:"
QUOTE, APOSTROPHE, BANG, QUESTION, DOT, ZERO, NINE, A, F, X, Z = b"\"'!?.09afxz"
LOWER_CASE = 0x20

# The key of a name is its bytes, read as a big-endian integer, modulo this prime.
_NAME_MODULUS = 2**55 - 55
_IS_NAME_BYTE = np.array(
    [byte > SPACE and byte not in b"<>/=:;!'\"{}(),.#[" for byte in range(256)]
)
_MAX_ENTITY_LENGTH = max(map(len, html5))


def hash_names(names: str) -> tuple[int, ...]:
    """Return the key of each of the space-separated `names`."""
    return tuple(int.from_bytes(name.encode()) % _NAME_MODULUS for name in names.split())


def build_name_table(values: dict[str, int]) -> NDArray[np.int64]:
    """Build the table for `look_up_name` that maps each name in `values` to its value."""
    return np.array(sorted(zip(hash_names(" ".join(values)), values.values(), strict=True)))


_ENTITIES = build_name_table({name: ord(text[0]) for name, text in html5.items()})


@jit_inline
def look_up_name(table: NDArray[np.int64], key: int, default: int) -> int:
    low, high = 0, len(table) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[middle, 0] < key else (low, middle)
    return int(table[low, 1]) if table[low, 0] == key else default


@jit_inline
def peek_byte(html: bytes, offset: int) -> int:
    return html[np.uintp(offset)] if offset < len(html) else 0


@jit_inline
def is_letter(byte: int) -> bool:
    return A <= byte | LOWER_CASE <= Z


@jit_inline
def parse_hex_digit(byte: int) -> int:
    """Return the value of the hexadecimal digit `byte`, or 16 if it is not one."""
    if ZERO <= byte <= NINE:
        return byte - ZERO
    return (byte | LOWER_CASE) - A + 10 if A <= byte | LOWER_CASE <= F else 16


@jit_inline
def _update_key(key: int, byte: int) -> int:
    key = key << 8 | byte
    return key if key < _NAME_MODULUS else key % _NAME_MODULUS


@jit_internal
def parse_name(html: bytes, offset: int) -> tuple[int, int]:
    """Return the key of the lowercased name at `offset` of `html`, and its end offset."""
    key = 0
    while offset < len(html) and _IS_NAME_BYTE[html[np.uintp(offset)]]:
        key = _update_key(key, html[np.uintp(offset)] | LOWER_CASE)
        offset += 1
    return key, offset


@jit_inline
def skip_whitespace(html: bytes, offset: int) -> int:
    while 0 < peek_byte(html, offset) <= SPACE:
        offset += 1
    return offset


@jit_internal
def skip_comment(html: bytes, offset: int) -> int:
    """Return the offset past the declaration (`>`) or comment (`-->`, `--!>`) at `offset`."""
    is_comment = _is_double_dash(html, offset + 2)
    for end in range(offset + 2, len(html)):
        if html[end] == GREATER and (
            not is_comment or _is_double_dash(html, end - 2 - (html[end - 1] == BANG))
        ):
            return end + 1
    return len(html)


@jit_inline
def _is_double_dash(html: bytes, offset: int) -> bool:
    return peek_byte(html, offset) == peek_byte(html, offset + 1) == ord("-")


@jit_internal
def find_tag(html: bytes, start: int, tag: int, is_end_tag: bool) -> int:
    """Return the offset of the first start or end `tag` from `start` on, or `len(html)`."""
    for offset in range(start, len(html) - 1):
        if (
            html[np.uintp(offset)] == LESS
            and (html[offset + 1] == SLASH) == is_end_tag
            and parse_name(html, offset + 1 + is_end_tag)[0] == tag
        ):
            return offset
    return len(html)


@jit_inline
def find_attribute_value(html: bytes, offset: int) -> tuple[int, int, int]:
    """Return the start and end of the attribute value at `offset`, and the offset past it."""
    quote, start = peek_byte(html, offset), offset
    if quote in (QUOTE, APOSTROPHE):
        offset += 1
        while offset < len(html) and html[np.uintp(offset)] != quote:
            offset += 1
        return start + 1, offset, offset + 1
    while peek_byte(html, offset) > SPACE and html[offset] != GREATER:
        offset += 1
    return start, offset, offset


@jit_internal
def parse_entity(html: bytes, start: int) -> tuple[int, int]:
    """Return the code point and the end offset of the character reference at `start`."""
    if peek_byte(html, start + 1) == HASH:
        return _parse_numeric_entity(html, start)
    code_point, end, key = AMPERSAND, start + 1, 0
    # Use the longest match, because some entity names need no semicolon.
    for offset in range(start + 1, min(start + 1 + _MAX_ENTITY_LENGTH, len(html))):
        byte = html[offset]
        if not (is_letter(byte) or ZERO <= byte <= NINE or byte == SEMICOLON):
            break
        key = _update_key(key, byte)
        match = look_up_name(_ENTITIES, key, 0)
        if match and peek_byte(html, offset + 1) != SEMICOLON:
            code_point, end = match, offset + 1
        if byte == SEMICOLON:
            break
    return code_point, end


@jit_inline
def _parse_numeric_entity(html: bytes, start: int) -> tuple[int, int]:
    is_hex = peek_byte(html, start + 2) | LOWER_CASE == X
    offset = digits_start = start + 2 + is_hex
    code_point, base = 0, 16 if is_hex else 10
    while parse_hex_digit(peek_byte(html, offset)) < base:
        code_point = min(code_point * base + parse_hex_digit(html[offset]), 0x110000)
        offset += 1
    if offset == digits_start:
        return AMPERSAND, start + 1
    is_character = code_point < 0xD800 or 0xE000 <= code_point < 0x110000
    return code_point if is_character else 0xFFFD, offset + (peek_byte(html, offset) == SEMICOLON)
