"""Parses date and time strings to epoch numbers. The default time zone is UTC."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlogit.config.files import FilesConfig, format_setting_hint
from streamlogit.offline.files.columns import (
    AmbiguousValueError,
    ParsedColumn,
    cast_to_string,
    map_distinct_values,
    match_pattern,
    quote_cell,
    to_mask,
)
from streamlogit.offline.files.number_parser import MISSING_MARKERS, PROBE_SIZE, NumberParser
from streamlogit.serde.parsing.coercion_fallback import parse_java_time

DATETIME_PATTERN = (
    r"(?is)^(?P<date>.*?)(?:(?: at)?[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?[\s\p{Zs}]*(?P<meridiem>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?P<zone>[+-]\d\d(?::?\d\d)?)?(?: UTC)?)?$"
)
COMPACT_PATTERN = (
    r"^((?:199|20\d)\d)(0[1-9]|1[0-2])([0-2]\d|3[01])(?:T?([0-2]\d)([0-5]\d)([0-5]\d)(Z?))?$"
)
CTIME_PATTERN = r"^(\w{3} \w{3} +\d\d?) ([\d:]{8}(?: UTC| GMT| [+-]\d{4})?) (\d{4})$"
MIDNIGHT_PATTERN = r"[T ]00:00:00[.0]*Z?$"
NUMBER_PATTERN = r"^[+-]?[\d.,]*\d([eE][+-]?\d+)?$"
DOTTED_DATE_PATTERN = r"\d\.\d\d?\.\d"
YEAR_LAST_DATE = re.compile(r"(\d\d?)([./ -])(\d\d?)\2(\d{4}|\d\d)")
WEEKDAY_PREFIX = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
DATE_FORMATS = (
    "%Y %m %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
    "%Y %b %d",
    "%Y %B %d",
)
UNIX_EPOCH_SERIAL_DATE = 25569
SERIAL_DATE_RANGE = (36526, 54789)  # a spreadsheet's day numbers for the years 2000 to 2049
MICROSECONDS_PER_SECOND = 1_000_000


class TimeParser:
    """Parses the batches of one string column under the `files` settings.

    `lookahead` yields the whole column, and is called if a batch leaves the date order ambiguous.
    """

    def __init__(
        self, files: FilesConfig, lookahead: Callable[[], Iterable[pa.Array]] = tuple
    ) -> None:
        self._date_order: str | None = files.date_order
        self._time_numbers: str | None = files.time_numbers
        self._number_parser = NumberParser(files.decimal)
        self._lookahead = lookahead

    def __call__(self, column: pa.Array) -> ParsedColumn:
        probe = column[:PROBE_SIZE].drop_null()
        probe = probe if len(probe) else column.drop_null()
        if self._time_numbers is None and _is_compact(probe) and _is_compact(column):
            column = pc.replace_substring_regex(column, COMPACT_PATTERN, r"\1-\2-\3 \4:\5:\6")
            return self._parse_datetimes(pc.utf8_rtrim(column, " :"))
        if (
            match_pattern(probe, NUMBER_PATTERN) & ~match_pattern(probe, DOTTED_DATE_PATTERN)
        ).all():
            return self._parse_numbers(column)
        for timestamp_type in (pa.timestamp("us", "UTC"), pa.timestamp("us")):
            with contextlib.suppress(pa.ArrowInvalid):
                probe.cast(timestamp_type)  # A failing cast of the whole column is slow.
                ticks = column.cast(timestamp_type).cast(pa.int64()).cast(pa.float64(), safe=False)
                return ParsedColumn(pc.divide(ticks, float(MICROSECONDS_PER_SECOND)), {})
        return self._parse_datetimes(column)

    def _parse_numbers(self, column: pa.Array) -> ParsedColumn:
        """Parse `column` as epoch times or as a spreadsheet's serial dates."""
        values, errors = self._number_parser(column)
        if errors:
            return self._parse_datetimes(column)
        if self._time_numbers is None and values.null_count < len(values):
            minimum, maximum = pc.min(values).as_py(), pc.max(values).as_py()
            if SERIAL_DATE_RANGE[0] <= minimum <= maximum <= SERIAL_DATE_RANGE[1]:
                row_index = int(to_mask(values.is_valid()).argmax())
                raise AmbiguousValueError(
                    row_index,
                    f"{quote_cell(column, row_index)} may be epoch seconds or a spreadsheet's"
                    f" serial date: {format_setting_hint('time_numbers', 'epoch', 'spreadsheet')}",
                )
            self._time_numbers = "epoch"
        if self._time_numbers == "spreadsheet":
            values = pc.round(pc.multiply(pc.subtract(values, UNIX_EPOCH_SERIAL_DATE), 86400))
        return ParsedColumn(values, {})

    def _parse_datetimes(self, column: pa.Array) -> ParsedColumn:
        """Parse `column` in any mix of formats, with one Python call per distinct date or zone."""
        strings = column.fill_null("")
        if match_pattern(column.drop_null()[:PROBE_SIZE], CTIME_PATTERN).any():
            strings = pc.replace_substring_regex(strings, CTIME_PATTERN, r"\1 \3 \2")
        parts = pc.extract_regex(strings, DATETIME_PATTERN)
        dates = parts.field("date")
        self._date_order = self._date_order or self._infer_date_order(column, dates)
        hour, minute, second = (
            map_distinct_values(parts.field(name), lambda text: int(text or 0))
            for name in ("hour", "minute", "second")
        )
        meridiem = map_distinct_values(
            parts.field("meridiem"), lambda text: ("am", "pm", "").index(text.lower())
        )
        hour = np.where((meridiem < 2) & (hour <= 12), hour % 12 + 12 * meridiem, hour)
        seconds = map_distinct_values(dates, lambda date: _parse_date(date, self._date_order))
        utc_offsets = map_distinct_values(parts.field("zone"), _parse_utc_offset)
        seconds += 3600 * hour + 60 * minute + second - utc_offsets
        seconds[(hour > 24) | (minute > 59) | (second > 60)] = np.nan
        microseconds = np.asarray(pc.utf8_rpad(parts.field("fraction"), 6, "0").cast(pa.int64()))
        values = (seconds * MICROSECONDS_PER_SECOND + microseconds) / MICROSECONDS_PER_SECOND

        unparsed, errors = np.flatnonzero(np.isnan(values) & to_mask(column.is_valid())), {}
        for index, text in zip(unparsed.tolist(), column.take(unparsed).to_pylist(), strict=True):
            if re.fullmatch(r"-?\d+(\.\d+)?", text):
                values[index] = float(text)
            elif text.lower() not in MISSING_MARKERS:
                try:
                    values[index] = parse_java_time(text)
                except ValueError:
                    errors[index] = f"{quote_cell(column, index)} is not a time"
        return ParsedColumn(pa.array(values, mask=np.isnan(values)), errors)

    def _infer_date_order(self, column: pa.Array, dates: pa.Array) -> str | None:
        """Return the day and month order of `column`, or None if none of `dates` depends on it."""
        ambiguous = [date for date in dates.unique().to_pylist() if _needs_date_order(date)]
        if not ambiguous:
            return None
        if order := _detect_date_order(column):
            return order
        if order := next(filter(None, map(_detect_date_order, self._lookahead())), None):
            return order
        if "." in ambiguous[0]:
            return "day_first"  # No locale writes the month first with dots.
        row_index = pc.index(dates, ambiguous[0]).as_py()
        raise AmbiguousValueError(
            row_index,
            f"{quote_cell(column, row_index)} may have the day or the month first: "
            + format_setting_hint("date_order", "day_first", "month_first"),
        )


def join_time_parts(parts: list[pa.Array]) -> pa.Array:
    """Join the columns `parts` into date and time strings.

    They are a date and a time of day; or a year, month and day, and optionally a time of day. An
    hour, or an hour, minute and second in separate columns, can replace the time of day.
    """
    strings = [
        pc.replace_substring_regex(cast_to_string(part), r"^(\d+)\.0$", r"\1") for part in parts
    ]
    if len(strings) == 2:
        date, clock = pc.replace_substring_regex(strings[0], MIDNIGHT_PATTERN, ""), strings[1:]
    else:
        date, clock = pc.binary_join_element_wise(*strings[:3], "-"), strings[3:]
    if not clock:
        return date
    time_of_day = pc.binary_join_element_wise(*(pc.utf8_lpad(part, 2, "0") for part in clock), ":")
    time_of_day = pc.replace_substring_regex(time_of_day, r"^(\d\d)$", r"\1:00")
    return pc.coalesce(pc.binary_join_element_wise(date, time_of_day, " "), date)


def _is_compact(column: pa.Array) -> bool:
    return bool(match_pattern(column, COMPACT_PATTERN).sum() == len(column) - column.null_count)


def _needs_date_order(date: str) -> bool:
    parts = YEAR_LAST_DATE.fullmatch(date)
    return parts is not None and int(parts[1]) != int(parts[3])


def _detect_date_order(column: pa.Array) -> str | None:
    """Return the order that the days above 12 in `column` imply, or None if there are none."""
    above_twelve, any_part = r"(1[3-9]|2\d|3[01])[./ -]", r"\d\d?[./ -]"
    day_first_count = match_pattern(column, f"^{above_twelve}{any_part}").sum()
    month_first_count = match_pattern(column, f"^{any_part}{above_twelve}").sum()
    if day_first_count or month_first_count:
        return "day_first" if day_first_count >= month_first_count else "month_first"
    return None


@functools.lru_cache(1 << 14)
def _parse_date(date: str, order: str | None) -> float:
    """Return the epoch seconds of midnight on `date`, read in `order`; NaN if it is invalid."""
    formats: Iterable[str] = DATE_FORMATS
    if parts := YEAR_LAST_DATE.fullmatch(date):
        year = "%Y" if len(parts[4]) == 4 else "%y"
        formats = [f"%m %d {year}" if order == "month_first" else f"%d %m {year}"]
    normalized = re.sub(r"[\s,./-]+|(?<=\d)(st|nd|rd|th)\b", " ", WEEKDAY_PREFIX.sub("", date))
    for date_format in formats:
        with contextlib.suppress(ValueError):
            return (
                datetime.strptime(normalized.strip(), date_format).replace(tzinfo=UTC).timestamp()
            )
    return np.nan


def _parse_utc_offset(zone: str) -> float:
    digits = zone[1:].replace(":", "").ljust(4, "0")
    return (3600 * int(digits[:2]) + 60 * int(digits[2:])) * (-1 if zone[:1] == "-" else 1)
