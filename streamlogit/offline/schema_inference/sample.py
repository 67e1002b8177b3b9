"""Samples the first rows of a file, and computes the properties of each column."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.files.cleaning import FieldMapping, create_parser, read_clean_rows
from streamlogit.offline.files.columns import (
    AmbiguousValueError,
    ParsedColumn,
    cast_to_string,
    match_pattern,
    to_mask,
)
from streamlogit.offline.files.identifiers import find_rounded_identifier
from streamlogit.offline.files.number_parser import NumberParser
from streamlogit.offline.files.source import FileSource
from streamlogit.offline.files.time_parser import COMPACT_PATTERN, TimeParser

SAMPLE_ROW_COUNT = 200_000
SAMPLE_BYTES = 16 << 20
PROBE_SIZE = 200
MIN_LONG_INTEGER = 1e14
MAX_CODE_COUNT = 20  # So few distinct values are codes if any is not a number.
# A column keeps its type if at most this fraction of its values fails to parse.
MAX_ERROR_FRACTION = 0.01
DATE_ORDERS: tuple[Literal["day_first", "month_first"], ...] = ("day_first", "month_first")
DATE_PATTERN = r"\d[-/. ]\w+[-/., ]+\d|^(\pL{3} )?\pL+ +\d\d?\w*,? \d"


class SampledColumn:
    """The sampled `strings` of the column `name`. An envelope's `prefix` is not part of `words`."""

    def __init__(
        self,
        source: FileSource,
        name: str,
        strings: pa.Array,
        source_type: pa.DataType,
        prefix: str = "",
    ) -> None:
        self.name, self.strings, self.source_type, self._source = name, strings, source_type, source
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.removeprefix(prefix))
        self.words = re.findall(r"[^\W\d_]+", spaced.casefold())
        self.is_present = to_mask(strings.is_valid())
        self.value_count = int(self.is_present.sum())
        self.error_count = 0
        self.source_columns: tuple[str, ...] = (name,)

    def has_name_word(self, words: str) -> bool:
        """Return whether the column's name contains one of the space-separated `words`."""
        return not set(words.split()).isdisjoint(self.words)

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.strings.dictionary_encode()

    @property
    def distinct_values(self) -> pa.Array:
        return self._encoded.dictionary

    @cached_property
    def codes(self) -> NDArray[np.intp]:
        """Each row's index in `distinct_values` plus one; 0 for an empty cell."""
        return np.asarray(self._encoded.indices.fill_null(-1)).astype(np.intp) + 1

    def compute_match_fraction(self, pattern: str) -> float:
        """Return the fraction of the first 5,000 distinct values that match `pattern`."""
        return float(match_pattern(self.distinct_values[:5000], pattern).mean())

    @cached_property
    def numbers(self) -> NDArray[np.float64] | None:
        """The parsed numbers, with NaN for missing values; None if the column is not numeric."""
        if (
            self.source_type == pa.bool_()
            or not self.value_count
            or self.compute_match_fraction(r"^[+-]?0\d") > 0
        ):
            return None
        probe = self.strings.drop_null()[:PROBE_SIZE]
        if min(len(NumberParser(mark)(probe).errors) for mark in ".,") > len(probe) / 10:
            return None
        if not self.compute_match_fraction(r"\d"):
            return None
        values, errors = self.parse_as("number")
        if errors and len(self.distinct_values) <= MAX_CODE_COUNT:
            return None
        numbers = np.where(np.isfinite(values), values, np.nan)
        return numbers if self._has_few_errors(errors) else None

    @cached_property
    def times(self) -> NDArray[np.float64] | None:
        """The parsed epoch seconds; None unless the column contains formatted dates."""
        is_named = self.has_name_word("date time")
        pattern = f"{DATE_PATTERN}|{COMPACT_PATTERN}" if is_named else DATE_PATTERN
        if not self.value_count or self.compute_match_fraction(pattern) < 0.5:
            return None
        # Either date order is accepted here: only `events.time` must be unambiguous.
        parsers = [TimeParser(FilesConfig(date_order=order)) for order in DATE_ORDERS]
        probe = self.distinct_values[:PROBE_SIZE]
        error_counts = [len(parser(probe).errors) for parser in parsers]
        if min(error_counts) > len(probe) / 10:
            return None
        results = (parser(self.strings) for parser in parsers)
        return next(
            (np.asarray(times) for times, errors in results if self._has_few_errors(errors)), None
        )

    def parse_as(self, kind: Literal["number", "time"]) -> ParsedColumn:
        """Parse the column as `kind`, as `replay` would. Raises InputError if it is ambiguous."""
        field = FieldMapping(self.source_columns[0], kind, self.source_columns[1:])
        try:
            parsed = create_parser(self._source, field, self._source.column_names)(self.strings)
        except AmbiguousValueError as error:
            raise InputError(f"{self._source.path}, {self.name}: {error}") from None
        self.error_count = len(parsed.errors)
        return parsed

    @cached_property
    def is_integral(self) -> bool:
        if self.numbers is None:
            return False
        return bool(np.all((self.numbers == np.rint(self.numbers)) | np.isnan(self.numbers)))

    @cached_property
    def has_long_integers(self) -> bool:
        """Whether most values are too large for a quantity, as 64-bit keys and card numbers are."""
        if self.numbers is None or not self.is_integral:
            return False
        return bool(np.nanmedian(np.abs(self.numbers)) >= MIN_LONG_INTEGER)

    @property
    def rounding_error(self) -> str | None:
        """The error message if the values are keys that have lost digits."""
        is_float = pa.types.is_floating(self.source_type)
        rounded = find_rounded_identifier(
            self.strings.cast(pa.float64()) if is_float else self.strings
        )
        return rounded[1] if rounded else None

    def _has_few_errors(self, errors: dict[int, str]) -> bool:
        return len(errors) <= max(
            MAX_ERROR_FRACTION * self.value_count, self.value_count > MAX_CODE_COUNT
        )


def read_sample(
    source: FileSource, prefix: str, select_rows: Callable[[pa.RecordBatch], pa.Array] | None = None
) -> list[SampledColumn]:
    """Sample each uniquely named column of `source`, whose payload fields start with `prefix`.

    `select_rows` returns a mask of the rows of a batch that are eligible; by default all are.
    """
    names = [name for name in source.column_names if source.column_names.count(name) == 1]
    chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
    source_type = dict.fromkeys(names, pa.null())
    row_count = size = 0
    for batch, _ in read_clean_rows(source, {name: FieldMapping(name, "string") for name in names}):
        batch = batch.filter(select_rows(batch)) if select_rows else batch
        for name in names:
            source_type[name] = (
                source_type[name] if batch[name].type == pa.null() else batch[name].type
            )
            chunks[name].append(cast_to_string(batch[name]))
        row_count, size = row_count + len(batch), size + batch.nbytes
        if row_count >= SAMPLE_ROW_COUNT or (size >= SAMPLE_BYTES and row_count >= 1000):
            break
    if not row_count:
        raise InputError(f"{source.path} has no rows to infer a config from")
    return [
        SampledColumn(source, name, pa.concat_arrays(chunks[name]), source_type[name], prefix)
        for name in names
    ]
