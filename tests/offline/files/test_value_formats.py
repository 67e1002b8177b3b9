"""Tests of the number and time parsers."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.config.files import FilesConfig
from streamlogit.offline.files.number_parser import NumberParser
from streamlogit.offline.files.time_parser import TimeParser


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "(12.50)", "3-", "−4", "1e3", "１２"], [1.5, -12.5, -3, -4, 1000, 12]),  # noqa: RUF001
        (["1,234.5", "1,234", "1,00,000", "-$5"], [1234.5, 1234, 100000, -5]),
        (["12,5", "1.234", "1\u00a0234,5", "1.234.567"], [12.5, 1234, 1234.5, 1234567]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1", "NA", "n/a", None, "null", "TRUE"], [1, None, None, None, None, 1]),
    ],
)
def test_number_formats_are_parsed(cells, expected):
    values, errors = NumberParser(None)(pa.array(cells))
    assert (values.to_pylist(), errors) == (expected, {})


@pytest.mark.parametrize("cell", ["12,5", "1,23,4", "1_000", "12 kg", "#DIV/0!", "$", "1.2.3"])
def test_invalid_number_is_reported(cell):
    assert list(NumberParser(None)(pa.array(["1.5", "2.25", cell])).errors) == [2]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_decimal_commas_round_trip_exactly(numbers):
    cells = pa.array([repr(number).replace(".", ",") for number in numbers])
    assert NumberParser(",")(cells).values.to_pylist() == numbers


@given(
    st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1)), min_size=1),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%fZ", "%d/%m/%Y %I:%M:%S.%f %p", "%d %b %Y %H:%M:%S,%f"]),
)
def test_times_round_trip_to_the_microsecond(times, date_format):
    parse = TimeParser(FilesConfig(date_order="day_first"))
    values, errors = parse(pa.array([time.strftime(date_format) for time in times]))
    assert not errors
    assert values.to_pylist() == [time.replace(tzinfo=UTC).timestamp() for time in times]


def test_column_may_mix_time_formats():
    cells = ["2026-03-04", "4th March 2026", "2026-03-04T01:00+01:00", "04.03.2026", "1772582400"]
    values, errors = TimeParser(FilesConfig())(pa.array([*cells, None, "NaT", "soon"]))
    assert values.to_pylist() == [1772582400] * 5 + [None] * 3
    assert list(errors) == [7]


def test_date_in_minority_order_is_reported():
    parsed = TimeParser(FilesConfig())(pa.array(["13/01/2026", "14/01/2026", "01/15/2026"]))
    assert list(parsed.errors) == [2]
