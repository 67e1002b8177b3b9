"""UTF-8 decoding, encoding and per-character normalization for kernels."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal

Bytes = bytes | NDArray[np.uint8]
Buffer = bytearray | NDArray[np.uint8]

SPACE = 32
IGNORED = 0
# A character whose normal form depends on adjacent characters, or is longer in UTF-8.
COMPLEX = 0xFFFD

# Inclusive ranges of control characters and of Unicode's default ignorable code points.
_IGNORED_RANGES = (
    (0x00, 0x1F),
    (0x7F, 0x9F),
    (0xAD, 0xAD),
    (0x34F, 0x34F),
    (0x61C, 0x61C),
    (0x115F, 0x1160),
    (0x17B4, 0x17B5),
    (0x180B, 0x180F),
    (0x200B, 0x200F),
    (0x202A, 0x202E),
    (0x2060, 0x206F),
    (0x3164, 0x3164),
    (0xFE00, 0xFE0F),
    (0xFEFF, 0xFEFF),
    (0xFFA0, 0xFFA0),
    (0xFFF0, 0xFFFB),
)
_WHITESPACE = (*b"\t\n\v\f\r\x1c\x1d\x1e\x1f\x85", 0x1680, 0x2028, 0x2029, 0x2800)


def fold_text(text: str) -> str:
    """Return `text` in NFKC, case-folded."""
    return unicodedata.normalize("NFKC", text).casefold()


def _build_fold_table() -> NDArray[np.uint16]:
    """Build the result of `fold_character` for each code point of the Basic Multilingual Plane.

    Only common scripts are computed, to limit import time. COMPLEX is correct for any character.
    """
    table = np.full(0x10000, COMPLEX, np.uint16)
    for code_point in (*range(0x1100), *range(0x1E00, 0x3100), *range(0xFF00, 0xFF9E)):
        folded = fold_text(chr(code_point))
        is_simple = len(folded) == 1 and not unicodedata.category(folded).startswith("M")
        if is_simple and len(folded.encode()) <= len(chr(code_point).encode()):
            table[code_point] = ord(folded)
    for first, last in ((0x4E00, 0x9FFF), (0xAC00, 0xD7A3)):  # ideographs and Hangul syllables
        table[first : last + 1] = np.arange(first, last + 1)
    for first, last in _IGNORED_RANGES:
        table[first : last + 1] = IGNORED
    table[list(_WHITESPACE)] = SPACE
    return table


_FOLD_TABLE = _build_fold_table()


@jit_inline
def fold_character(code_point: int) -> int:
    """Return the normal form of `code_point`, or SPACE, IGNORED or COMPLEX.

    The normal form is never longer in UTF-8 than `code_point`.
    """
    if code_point < len(_FOLD_TABLE):
        return int(_FOLD_TABLE[np.uintp(code_point)])
    if 0x1F300 <= code_point <= 0x1FAFF:  # emoji
        return code_point
    is_ignored = (
        0x1BCA0 <= code_point <= 0x1BCA3
        or 0x1D173 <= code_point <= 0x1D17A
        or 0xE0000 <= code_point <= 0xE0FFF
    )
    return IGNORED if is_ignored else COMPLEX


@jit_inline
def read_character(text: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Decode the non-ASCII character at `offset` of `text[:end]`.

    Return its code point and its width in bytes, or (COMPLEX, 1) for invalid UTF-8.
    """
    lead_byte = text[offset]
    width = 1 + (lead_byte >= 0xC0) + (lead_byte >= 0xE0) + (lead_byte >= 0xF0)
    code_point = lead_byte & (0x7F >> width)
    for byte_index in range(1, width):
        if offset + byte_index >= end or text[offset + byte_index] & 0xC0 != 0x80:
            return COMPLEX, 1
        code_point = code_point << 6 | text[offset + byte_index] & 0x3F
    return (code_point, width) if width > 1 else (COMPLEX, 1)


@jit_inline
def get_utf8_width(code_point: int) -> int:
    return 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)


@jit_internal
def write_character(code_point: int, output: Buffer, offset: int) -> int:
    """Encode `code_point` as UTF-8 at `offset` of `output`, and return the end offset."""
    continuation_count = get_utf8_width(code_point) - 1
    output[offset] = (0, 0xC0, 0xE0, 0xF0)[
        continuation_count
    ] | code_point >> 6 * continuation_count
    for byte_index in range(1, continuation_count + 1):
        output[offset + byte_index] = (
            0x80 | code_point >> 6 * (continuation_count - byte_index) & 0x3F
        )
    return offset + continuation_count + 1
