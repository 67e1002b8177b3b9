"""Truncation of large messages, which bounds the MIME library's work.

Truncating only the end would lose text that follows a large attachment. Instead, each section, from
one line that starts with `--` to the next, is truncated separately.
"""

import numpy as np

from streamlogit.jit.decorators import jit_internal, kernel

# A message up to this size is not truncated: its parsing time is small in the worst case.
MAX_UNSCANNED_BYTES = 8 << 10
SCANNED_BYTES = 64 << 20
KEPT_BYTES = 2 << 20
MAX_LINE_COUNT = 50_000  # excluding blank lines
# A section may use half of the remaining lines and SHARED_BYTES, and at least the minimums below.
SHARED_BYTES = KEPT_BYTES // 2
MIN_SECTION_BYTES = 4 << 10
MIN_SECTION_LINE_COUNT = 50
# The library searches the rest of the line from each `=?`, the start of an encoded word.
MAX_ENCODED_WORD_COUNT = 1000
MAX_ENCODED_LINE_BYTES = 2000

NEWLINE, SPACE, DASH, EQUALS, QUESTION = b"\n -=?"


def truncate_message(raw: bytes) -> bytes:
    """Return `raw` with each section truncated to this module's limits."""
    if len(raw) <= MAX_UNSCANNED_BYTES:
        return raw
    output = bytearray(min(len(raw) + 2 * MAX_ENCODED_WORD_COUNT + 4, KEPT_BYTES))
    del output[_truncate_sections(raw, output) :]
    return bytes(output)


@kernel
def _truncate_sections(raw: bytes, output: bytearray) -> int:
    """Copy the retained prefix of each section of `raw` to `output`, and return the length."""
    end = min(len(raw), SCANNED_BYTES)
    offset = output_offset = line_count = encoded_word_count = 0
    while offset < end and output_offset + 3 < len(output) and line_count < MAX_LINE_COUNT:
        section_end = _find_next_section(raw, offset, end)
        copy_end = offset + max((SHARED_BYTES - output_offset) // 2, MIN_SECTION_BYTES)
        line_limit = line_count + max((MAX_LINE_COUNT - line_count) // 2, MIN_SECTION_LINE_COUNT)
        fold_offset, previous_byte = end, NEWLINE
        for source_offset in range(offset, min(section_end, copy_end)):
            byte = raw[np.uintp(source_offset)]
            if output_offset + 3 >= len(output) or line_count >= line_limit:
                copy_end = source_offset
                break
            if byte == NEWLINE:
                line_count += (
                    output_offset > 1
                    and output[output_offset - 2] != NEWLINE
                    and previous_byte != NEWLINE
                )
                fold_offset = end
            elif source_offset >= fold_offset:
                output[output_offset], output[output_offset + 1] = NEWLINE, SPACE
                output_offset += 2
                fold_offset = end
            if byte == QUESTION and previous_byte == EQUALS:
                encoded_word_count += 1
                if encoded_word_count > MAX_ENCODED_WORD_COUNT:
                    byte = SPACE
                else:
                    fold_offset = min(fold_offset, source_offset + MAX_ENCODED_LINE_BYTES)
            output[np.uintp(output_offset)] = previous_byte = byte
            output_offset += 1
        if copy_end < section_end:
            output[output_offset] = NEWLINE
            output_offset += 1
        offset = section_end
    return output_offset


@jit_internal
def _find_next_section(raw: bytes, start: int, end: int) -> int:
    for offset in range(start + 1, end - 1):
        if raw[np.uintp(offset)] == DASH and raw[offset - 1] == NEWLINE and raw[offset + 1] == DASH:
            return offset
    return end
