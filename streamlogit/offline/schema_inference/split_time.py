"""Detects an event time that is split over several columns."""

import numpy as np

from streamlogit.offline.schema_inference.sample import SampledColumn

# Each part's name words and range, in the order of `files.time_columns`.
DATE_PARTS = (("year yr", 1990, 2100), ("month mon", 1, 12), ("day dom", 1, 31))
CLOCK_PARTS = (("hour hr", 0, 23), ("minute min", 0, 59), ("second sec", 0, 59))
MONTH_NAME_PATTERN = r"(?i)^(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*$"
TIME_OF_DAY_PATTERN = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s*([AP]M)?$"


def find_time_parts(
    columns: list[SampledColumn], date: SampledColumn | None
) -> list[SampledColumn]:
    """Return the `columns` to join into a time, or an empty list.

    `date` is the best single time column, if there is one.
    """
    if date is None:
        parts = _find_date_parts(columns)
        return parts and parts + _find_clock_parts(
            columns, _get_qualifier(parts[0], DATE_PARTS[0][0])
        )
    if date.times is None or np.nanmax(date.times % 86400) > 0:
        return []
    clock = _find_clock_parts(columns, _get_qualifier(date, "date day dt"))
    return [date, clock[0]] if clock else []


def _find_date_parts(columns: list[SampledColumn]) -> list[SampledColumn]:
    for year in columns:
        qualifier = _get_qualifier(year, DATE_PARTS[0][0])
        if _is_part(year, qualifier, *DATE_PARTS[0]):
            parts = [year, *_find_parts(columns, qualifier, DATE_PARTS[1:])]
            if len(parts) == len(DATE_PARTS):
                return parts
    return []


def _find_clock_parts(columns: list[SampledColumn], qualifier: set[str]) -> list[SampledColumn]:
    clocks = [
        column
        for column in columns
        if column.value_count and column.compute_match_fraction(TIME_OF_DAY_PATTERN) > 0.99
    ]
    matching = [column for column in clocks if _get_qualifier(column, "time") <= qualifier]
    return matching[:1] or _find_parts(columns, qualifier, CLOCK_PARTS)


def _find_parts(
    columns: list[SampledColumn], qualifier: set[str], parts: tuple[tuple[str, int, int], ...]
) -> list[SampledColumn]:
    """Return a column for each of `parts`, up to the first that `columns` lack."""
    found = []
    for part in parts:
        if not (matches := [column for column in columns if _is_part(column, qualifier, *part)]):
            break
        found.append(matches[0])
    return found


def _get_qualifier(column: SampledColumn, part_words: str) -> set[str]:
    """Return the words of the name of `column` besides `part_words`: "claim" for claim_year."""
    return set(column.words) - {*part_words.split(), "of", "date"}


def _is_part(
    column: SampledColumn, qualifier: set[str], words: str, minimum: int, maximum: int
) -> bool:
    other_words = _get_qualifier(column, f"{words} month" if "day" in words.split() else words)
    if not (column.value_count and column.has_name_word(words) and other_words == qualifier):
        return False
    if "month" in words.split() and column.compute_match_fraction(MONTH_NAME_PATTERN) == 1:
        return True
    return column.compute_match_fraction(r"^\d{1,4}(\.0)?$") == 1 and all(
        minimum <= float(value) <= maximum for value in column.distinct_values.to_pylist()
    )
