"""Text normalization, which gives obfuscated forms of a word one representation.

Normalized text is UTF-8 in NFKC, case-folded, with no invisible characters and single spaces
between words. It is truncated last, so padding cannot move words past the limit.
"""

import re

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import MAX_TEXT_BYTES, BinaryArray
from streamlogit.jit.decorators import jit_internal, kernel
from streamlogit.serde.characters import (
    COMPLEX,
    IGNORED,
    SPACE,
    Buffer,
    Bytes,
    fold_character,
    fold_text,
    get_utf8_width,
    read_character,
    write_character,
)

_MAX_UTF8_WIDTH = 4
# NFKC takes quadratic time on a long run of combining marks, so it is applied to bounded chunks.
_CHUNK = re.compile(r"(?s).{1,500}\S{0,100}")


def normalize_text(text: str, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    return normalize_utf8(text.encode(errors="replace"), max_bytes)


def normalize_utf8(text: bytes, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Normalize `text`, and truncate it to `max_bytes` at a character boundary."""
    text, is_complete = _normalize_fast(text, max_bytes)
    if is_complete:
        return text
    chunks = _CHUNK.findall(text.decode(errors="replace"))
    folded = "".join([chunk if chunk.isascii() else fold_text(chunk) for chunk in chunks])
    # Folding can produce spaces and increase the length.
    text, _ = _normalize_fast(folded.encode(), max_bytes)
    return text[:max_bytes].decode(errors="ignore").rstrip().encode()


def normalize_texts(values: BinaryArray) -> BinaryArray:
    """Normalize each of `values`. Only those with COMPLEX characters take the Python slow path."""
    capacity = np.minimum(values.ends - values.starts, _MAX_UTF8_WIDTH * MAX_TEXT_BYTES).sum()
    data = np.empty(capacity, np.uint8)
    starts, ends = np.empty_like(values.starts), np.empty_like(values.ends)
    needs_slow_path = np.empty(starts.shape, np.bool_)
    output_size = _normalize_array(*values, data, starts, ends, needs_slow_path)
    if not needs_slow_path.any():
        return BinaryArray(data[:output_size], starts, ends)
    spans = zip(
        values.starts[needs_slow_path].tolist(), values.ends[needs_slow_path].tolist(), strict=True
    )
    texts = [normalize_utf8(values.data[start:end].tobytes()) for start, end in spans]
    slow_results = BinaryArray.from_values(texts, len(texts), 1)
    starts[needs_slow_path], ends[needs_slow_path] = (
        slow_results.starts[:, 0] + output_size,
        slow_results.ends[:, 0] + output_size,
    )
    return BinaryArray(np.concatenate((data[:output_size], slow_results.data)), starts, ends)


def _normalize_fast(text: bytes, max_bytes: int) -> tuple[bytes, bool]:
    """Apply `_normalize_span` to `text`. Return the result and whether it is complete."""
    if not text:
        return text, True
    output = bytearray(min(len(text), _MAX_UTF8_WIDTH * max_bytes))
    end, is_complete = _normalize_bytes(text, output, max_bytes)
    del output[end:]
    return bytes(output), is_complete


@kernel
def _normalize_bytes(text: bytes, output: bytearray, max_bytes: int) -> tuple[int, bool]:
    return _normalize_span(text, 0, len(text), output, 0, max_bytes)


@kernel
def _normalize_array(
    data: NDArray[np.uint8],
    starts: NDArray[np.int32],
    ends: NDArray[np.int32],
    output: NDArray[np.uint8],
    output_starts: NDArray[np.int32],
    output_ends: NDArray[np.int32],
    needs_slow_path: NDArray[np.bool_],
) -> int:
    """Normalize each span of `data` into `output`, and return the number of bytes written.

    A span that is marked in `needs_slow_path` has no valid output.
    """
    output_size = 0
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            end, is_complete = _normalize_span(
                data, starts[row, column], ends[row, column], output, output_size, MAX_TEXT_BYTES
            )
            output_starts[row, column], output_ends[row, column] = output_size, end
            needs_slow_path[row, column] = not is_complete
            output_size = end if is_complete else output_size
    return output_size


@jit_internal
def _normalize_span(
    text: Bytes, start: int, end: int, output: Buffer, output_start: int, max_bytes: int
) -> tuple[int, bool]:
    """Normalize `text[start:end]`, character by character, into `output` at `output_start`.

    Return the end offset in `output` and whether the result is complete. It is incomplete if it has
    a COMPLEX character, which is copied unchanged and counts as one byte of `max_bytes`, because
    its normal form may be shorter.
    """
    offset, output_offset, output_limit = start, output_start, output_start + max_bytes
    is_after_space, is_complete = True, True
    while offset < end and output_offset < output_limit:
        code_point, width = text[np.uintp(offset)], 1
        if code_point >= 0x80:
            code_point, width = read_character(text, offset, end)
        folded = fold_character(code_point)
        if IGNORED < folded < 0x80:
            # Branchless, because the positions of spaces are unpredictable.
            output[np.uintp(output_offset)] = folded
            output_offset += not (is_after_space & (folded == SPACE))
            is_after_space = folded == SPACE
        elif folded == COMPLEX:
            for byte_index in range(width):
                output[output_offset + byte_index] = text[offset + byte_index]
            output_offset += width
            output_limit += width - 1
            is_after_space, is_complete = False, False
        elif folded != IGNORED:
            if output_offset + get_utf8_width(folded) > output_limit:
                break
            output_offset = write_character(folded, output, output_offset)
            is_after_space = False
        offset += width
    return output_offset - (is_after_space and output_offset > output_start), is_complete
