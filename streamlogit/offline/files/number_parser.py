"""Parses localized and accounting number formats: 1,234.5 and 1.234,5, $12 and (12)."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamlogit.config.files import format_setting_hint
from streamlogit.offline.files.columns import (
    AmbiguousValueError,
    ParsedColumn,
    contains_any_byte,
    match_pattern,
    quote_cell,
    to_mask,
)
from streamlogit.serde.parsing.coercion_fallback import MISSING_WORDS, format_decimal_hint

GROUP_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
MISSING_MARKERS = MISSING_WORDS | {"-", "?"}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
FLOAT_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
CURRENCY_SYMBOL = re.compile(r"[$£¥\u20a0-\u20bf]")
LETTERS = r"A-Za-z\x{c0}-\x{1fff}\x{3040}-\x{d7ff}"  # \pL takes a millisecond to compile
PROBE_SIZE = 256


class NumberParser:
    """Parses the batches of one string column.

    If `decimal` is None, the decimal mark is inferred from the batch, then from the columns that
    `lookahead` yields. Without evidence, `default_decimal` applies to a column with no comma.
    """

    def __init__(
        self,
        decimal: str | None,
        default_decimal: str | None = ".",
        lookahead: Callable[[], Iterable[pa.Array]] = tuple,
    ) -> None:
        self.decimal, self._default_decimal, self._lookahead = decimal, default_decimal, lookahead

    def __call__(self, column: pa.Array) -> ParsedColumn:
        if self.decimal is None and contains_any_byte(column, b".,"):
            self.decimal = self._infer_decimal_mark(column)
        normalized = column
        if self.decimal == ",":
            # A point is a group separator here, so cells with one must not parse as floats.
            if contains_any_byte(column, b"."):
                normalized = pc.replace_substring(column, ".", "_")
            normalized = pc.replace_substring(normalized, ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            normalized[:PROBE_SIZE].cast(pa.float64())  # A failing cast of the whole is slow.
            return ParsedColumn(normalized.cast(pa.float64()), {})

        is_float = pc.match_substring_regex(normalized, FLOAT_PATTERN)
        values = np.array(pc.if_else(is_float, normalized, None).cast(pa.float64()), np.float64)
        unparsed, errors = np.flatnonzero(to_mask(pc.invert(is_float))), {}
        for index, text in zip(unparsed.tolist(), column.take(unparsed).to_pylist(), strict=True):
            try:
                values[index] = _parse_number(text, self.decimal or ".")
            except ValueError:
                errors[index] = (
                    f"{quote_cell(column, index)} is not a number{format_decimal_hint(text)}"
                )
        return ParsedColumn(pa.array(values, mask=np.isnan(values)), errors)

    def _infer_decimal_mark(self, column: pa.Array) -> str | None:
        """Return the decimal mark of `column`, or None if no cell depends on it."""
        if mark := _detect_decimal_mark(column[:PROBE_SIZE]) or _detect_decimal_mark(column):
            return mark
        ambiguous = match_pattern(column, r"\d[.,]\d{3}")
        if not ambiguous.any():
            return None
        if mark := next(filter(None, map(_detect_decimal_mark, self._lookahead())), None):
            return mark
        if self._default_decimal and not contains_any_byte(column, b","):
            return self._default_decimal
        row_index = int(ambiguous.argmax())
        raise AmbiguousValueError(
            row_index,
            f"{quote_cell(column, row_index)} may have a decimal mark or a thousands separator: "
            + format_setting_hint("decimal", ".", ","),
        )


def _detect_decimal_mark(column: pa.Array) -> str | None:
    """Return the decimal mark that more cells of `column` require, or None if none does."""
    counts = {}
    for mark, separator in GROUP_SEPARATORS.items():
        point, group = re.escape(mark), re.escape(separator)
        pattern = (
            rf"^[^.,{LETTERS}]*{point}(\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)\D*$"  # not three digits
            rf"|^[^.,\d{LETTERS}]*(0?|\d{{4,}}){point}\d+\D*$"  # not a valid leading group
            rf"|^\D?\D?\d{{1,3}}{group}\d{{3}}({point}\d+|{group}\d{{3}}({point}\d+)?)\D*$"
        )
        counts[mark] = match_pattern(column, pattern).sum()
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _parse_number(text: str, decimal: str) -> float:
    """Parse `text` with the decimal mark `decimal`. Raises ValueError if it is not a number."""
    if CURRENCY_SYMBOL.fullmatch(text.strip()):  # a row of units
        raise ValueError(text)
    text = CURRENCY_SYMBOL.sub("", unicodedata.normalize("NFKC", text))
    text = text.replace("−", "-").strip().lower()
    if text in MISSING_MARKERS or text in BOOLEAN_VALUES:
        return BOOLEAN_VALUES.get(text, np.nan)
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):
        text = "-" + (negative[1] or negative[2]).strip()
    group = rf"[{GROUP_SEPARATORS[decimal]} '\u2019]"
    if re.fullmatch(rf"[+-]?\d{{1,3}}({group}\d{{2,3}})*{group}\d{{3}}([{decimal}]\d*)?", text):
        text = re.sub(group, "", text)
    if GROUP_SEPARATORS[decimal] in text or "_" in text:
        raise ValueError(text)
    return float(text.replace(decimal, "."))
