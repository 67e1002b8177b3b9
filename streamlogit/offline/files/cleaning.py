"""Converts a source's raw columns to the type that each field requires."""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.offline.files.columns import (
    AmbiguousValueError,
    ParsedColumn,
    cast_to_string,
    contains_any_byte,
    get_data_bytes,
    is_text,
    match_pattern,
)
from streamlogit.offline.files.delimited import DelimitedSource
from streamlogit.offline.files.identifiers import find_rounded_identifier
from streamlogit.offline.files.number_parser import PROBE_SIZE, NumberParser
from streamlogit.offline.files.source import FileSource, RowBatch
from streamlogit.offline.files.time_parser import TimeParser, join_time_parts

type FieldType = Literal[
    "number", "time", "number_or_time", "string", "key", "binary_label", "text", "mail"
]

DECIMAL_LABEL_PATTERN = r"^([01])[.,]0+$"  # from a label column that was formatted as numbers
# A numeric date, a time of day, or a date with the name of a month.
DATE_PATTERN = r"\d(-\d+-|/\d+/|\.\d\d?\.)\d|\d:\d\d|\d\W[A-Za-z]{3,}\W+\d|[A-Za-z]{3,} \d+, \d"
PADDING_CHARACTERS = " \t\u00a0"


class FieldMapping(NamedTuple):
    column: str  # the name in the source
    type: FieldType
    extra_columns: tuple[str, ...] = ()  # the remaining parts of a time; see `join_time_parts`

    @property
    def columns(self) -> tuple[str, ...]:
        return self.column, *self.extra_columns


class RowFilter(NamedTuple):
    """`events.filter`: the fields that it reads, and a function that finds the rows it skips."""

    field_names: Container[str]
    find_filtered_rows: Callable[[pa.RecordBatch], NDArray[np.intp]]


def get_label_type(settings: Settings) -> FieldType:
    return "string" if settings.model.classes else "binary_label"


def read_clean_rows(
    source: FileSource, fields: Mapping[str, FieldMapping], row_filter: RowFilter | None = None
) -> Iterator[RowBatch]:
    """Read and parse `fields` from `source`, into columns named by the mapping's keys.

    Rows that fail to parse are passed to `source.reject_row`, unless `row_filter` skips them.
    """
    number_columns = [field.column for field in fields.values() if field.type == "number"]
    parsers = {name: create_parser(source, field, number_columns) for name, field in fields.items()}
    for rows in source.read(_list_columns(fields.values())):
        columns: dict[str, pa.Array] = {}
        errors: dict[int, str] = {}
        undecidable_rows: set[int] = set()  # The filter reads a cell that is invalid.
        for name, field in fields.items():
            try:
                cells, decode_errors = _decode_field(source, rows.batch, field)
                columns[name], parse_errors = (
                    parsers[name](cells) if is_text(cells) else (cells, {})
                )
            except AmbiguousValueError as error:
                position = rows.positions[error.row_index]
                raise source.create_error(position, f"{name}: {error}") from None
            if field.type == "key" and (rounded := find_rounded_identifier(cells)):
                raise source.create_error(rows.positions[rounded[0]], f"{name}: {rounded[1]}")
            for row_index, message in (parse_errors | decode_errors).items():
                errors[row_index] = f"{name}: {message}"
                if row_filter and name in row_filter.field_names:
                    undecidable_rows.add(row_index)
        batch = pa.record_batch(columns)
        if errors and row_filter:
            for row_index in set(row_filter.find_filtered_rows(batch).tolist()) - undecidable_rows:
                errors.pop(row_index, None)
        rows = reject_rows(RowBatch(batch, rows.positions), errors, source)
        if len(rows.positions):
            yield rows


def reject_rows(rows: RowBatch, errors: Mapping[int, str], source: FileSource) -> RowBatch:
    """Report `errors`, keyed by row index, to `source`, and return `rows` without those rows."""
    if not errors:
        return rows
    for row_index in sorted(errors):
        source.reject_row(int(rows.positions[row_index]), errors[row_index])
    return rows.filter(~np.isin(np.arange(len(rows.positions)), list(errors)))


def create_parser(
    source: FileSource, field: FieldMapping, number_columns: list[str]
) -> Callable[[pa.Array], ParsedColumn]:
    """Create the string parser for `field`. It may scan `number_columns` for the decimal mark."""
    if field.type == "number_or_time":
        return _create_number_or_time_parser(source, field, [*number_columns, field.column])
    if field.type == "number":
        number_fields = [FieldMapping(name, "number") for name in number_columns]
        lookahead = functools.partial(_read_string_columns, source, number_fields)
        return NumberParser(source.files.decimal, source.default_decimal, lookahead)
    if field.type == "time":
        lookahead = functools.partial(_read_string_columns, source, [field])
        return TimeParser(source.files, lookahead)
    if field.type == "binary_label":
        return _normalize_binary_labels
    return lambda column: ParsedColumn(column, {})


def _create_number_or_time_parser(
    source: FileSource, field: FieldMapping, number_columns: list[str]
) -> Callable[[pa.Array], ParsedColumn]:
    """Create a parser that reads a batch of `field` as times if it has dates, else as numbers."""
    parse_times = create_parser(source, field._replace(type="time"), number_columns)
    parse_numbers = create_parser(source, field._replace(type="number"), number_columns)

    def parse_column(column: pa.Array) -> ParsedColumn:
        has_dates = match_pattern(column.drop_null()[:PROBE_SIZE], DATE_PATTERN).any()
        return parse_times(column) if has_dates else parse_numbers(column)

    return parse_column


def _normalize_binary_labels(labels: pa.Array) -> ParsedColumn:
    if contains_any_byte(labels, b".,"):
        labels = pc.replace_substring_regex(labels, DECIMAL_LABEL_PATTERN, r"\1")
    if contains_any_byte(labels, b"-?"):
        labels = pc.if_else(pc.is_in(labels, pa.array(["-", "?"], labels.type)), None, labels)
    return ParsedColumn(labels, {})


def _list_columns(fields: Iterable[FieldMapping]) -> list[str]:
    return list(dict.fromkeys(name for field in fields for name in field.columns))


def _read_string_columns(source: FileSource, fields: list[FieldMapping]) -> Iterator[pa.Array]:
    for rows in source.read(_list_columns(fields)):
        yield from filter(is_text, (_decode_field(source, rows.batch, f).values for f in fields))


def _decode_field(source: FileSource, batch: pa.RecordBatch, field: FieldMapping) -> ParsedColumn:
    """Decode the columns of `field` in `batch`, and join them if there are several."""
    parts = [_decode_column(source, batch[name], field.type) for name in field.columns]
    if not field.extra_columns:
        return parts[0]
    errors = {index: message for part in parts for index, message in part.errors.items()}
    return ParsedColumn(join_time_parts([part.values for part in parts]), errors)


def _decode_column(source: FileSource, column: pa.Array, field_type: FieldType) -> ParsedColumn:
    """Decode a delimited file's `column` to strings, trimmed unless `field_type` is text."""
    if field_type == "mail":
        return ParsedColumn(column, {})
    if not isinstance(source, DelimitedSource):
        needs_parsing = field_type in ("number", "time", "number_or_time") and is_text(column)
        needs_parsing |= field_type == "time" and pa.types.is_list(column.type)
        return ParsedColumn(cast_to_string(column) if needs_parsing else column, {})
    errors, data = {}, get_data_bytes(column)
    try:
        # Arrow validates UTF-8 cell by cell, which is slow for short cells.
        column = column.view(pa.string()) if data.isascii() else column.cast(pa.string())
    except pa.ArrowInvalid:
        cells = column.to_pylist()
        for row_index, cell in enumerate(cells):
            if cell and cell.decode(errors="ignore").encode() != cell:
                cells[row_index], errors[row_index] = None, source.format_encoding_error()
        column = pa.array(cells, pa.string())
    if field_type != "text" and any(space in data for space in b" \t\xa0"):
        column = pc.utf8_trim(column, PADDING_CHARACTERS)
        if pc.min(pc.binary_length(column)).as_py() == 0:
            column = pc.if_else(pc.equal(column, ""), None, column)
    return ParsedColumn(column, errors)
