"""Detects a delimited file's separator and its header row, which may follow title rows."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from streamlogit.serde.names import normalize_column_name

SAMPLE_ROW_COUNT = 200
HEADER_CANDIDATE_COUNT = 50
NON_ALPHABETIC = re.compile(r"[^A-Za-z\u00c0-\uffff]*")


class Header(NamedTuple):
    separator: str
    names: list[str]
    line_count: int  # up to and including the header row


def find_header(
    sample: str, expected_columns: Collection[str], separators: str, quoting: int
) -> Header | None:
    """Return the first non-title row of `sample` with the most `expected_columns`.

    Each of `separators` is tried. `quoting` is a `csv.QUOTE_*` constant.
    Returns None if `sample` is blank.
    """
    expected = {normalize_column_name(name) for name in expected_columns}
    candidates = [_try_separator(sample, separator, expected, quoting) for separator in separators]
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _try_separator(
    sample: str, separator: str, expected: set[str], quoting: int
) -> tuple[tuple[int, float, int], Header | None]:
    """Return a sort key for how well `separator` parses `sample`, and the resulting header."""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
    nonblank = ((row, reader.line_num) for row in reader if "".join(row).strip())
    rows = list(islice(nonblank, SAMPLE_ROW_COUNT))
    if not rows:
        return (0, 0, 0), None
    width, width_frequency = Counter(len(row) for row, _ in reversed(rows)).most_common(1)[0]

    candidates = [row for row, _ in rows[:HEADER_CANDIDATE_COUNT]]
    median_cell_count = statistics.median(_count_nonblank_cells(row) for row, _ in rows)
    max_word_count = max(map(_count_alphabetic_cells, candidates))

    def rank_row(row: list[str]) -> tuple[int, bool]:
        # A title has fewer non-blank cells than a data row, but so has a header with blanks.
        is_complete = (
            _count_nonblank_cells(row[1:]) + 1 >= median_cell_count
            or _count_alphabetic_cells(row) == max_word_count
        )
        match_count = len(expected.intersection(map(normalize_column_name, row)))
        return match_count, is_complete and len(row) >= max(width - 1, min(width, 2))

    header_index = max(range(len(candidates)), key=lambda index: rank_row(candidates[index]))
    cells, line_count = rows[header_index]
    names = [name.strip() for name in cells]
    # A trailing separator may be on the header only, or on the data rows only.
    data = [row for row, _ in rows[header_index + 1 :] if len(row) == width]
    if data and not any(names[width:]) and not any("".join(row[len(names) :]) for row in data):
        names = (names + [""] * width)[:width]
    consistency = width_frequency / len(rows) if width > 1 else 0
    return (rank_row(names)[0], consistency, width), Header(separator, names, line_count)


def _count_nonblank_cells(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _count_alphabetic_cells(row: list[str]) -> int:
    return sum(not NON_ALPHABETIC.fullmatch(cell) for cell in row)
