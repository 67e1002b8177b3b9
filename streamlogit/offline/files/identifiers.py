"""Detects long numeric identifiers that were rounded to floating point."""

import re

import numpy as np
import pyarrow as pa

from streamlogit.offline.files.columns import cast_to_string, contains_any_byte, match_pattern

SCIENTIFIC_PATTERN = r"^-?\d(?:[.,](\d+))?[eE]\+(\d\d)$"
MIN_ROUNDED_EXPONENT = 11  # Excel displays 12 digits or more in scientific notation.
MAX_EXACT_FLOAT = 2.0**53


def find_rounded_identifier(column: pa.Array) -> tuple[int, str] | None:
    """Return the row index of the first rounded key in `column`, and an error message."""
    if pa.types.is_floating(column.type):
        magnitudes = np.abs(np.asarray(column))
        is_rounded = np.isfinite(magnitudes) & (magnitudes > MAX_EXACT_FLOAT)
        rounded = iter(np.flatnonzero(is_rounded).tolist())
    elif column.type == pa.string() and contains_any_byte(column, b"+"):
        candidates = np.flatnonzero(match_pattern(column, SCIENTIFIC_PATTERN)).tolist()
        rounded = (index for index in candidates if _lacks_digits(column[index].as_py()))
    else:
        return None
    if (row_index := next(rounded, None)) is None:
        return None
    value = cast_to_string(column.slice(row_index, 1))[0].as_py()
    return row_index, (
        f'"{value}" is a long key that a spreadsheet or a float column has rounded, which merges'
        " different keys; export the column as text from the original data"
    )


def _lacks_digits(text: str) -> bool:
    match = re.match(SCIENTIFIC_PATTERN, text)
    assert match is not None
    return int(match[2]) >= max(MIN_ROUNDED_EXPONENT, len(match[1] or "") + 1)
