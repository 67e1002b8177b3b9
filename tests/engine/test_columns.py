from typing import NamedTuple

import numpy as np
import pytest

from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.columns import concatenate_rows, take_rows

ROWS = [(1, b"a", b""), (2, b"bb", b"x" * 40), (3, b"", b"ccc")]


class Table(NamedTuple):
    numbers: np.ndarray
    strings: BinaryArray


def build_table(rows):
    strings = [string for row in rows for string in row[1:]]
    return Table(np.array([row[0] for row in rows]), BinaryArray.from_values(strings, len(rows), 2))


def list_rows(table):
    return [
        (number, table.strings.get_value(index, 0), table.strings.get_value(index, 1))
        for index, number in enumerate(table.numbers.tolist())
    ]


@pytest.mark.parametrize(
    "rows", [slice(1, 3), slice(0), np.array([2, 0, 2]), np.array([True, False, True])]
)
def test_take_rows_keeps_only_the_selected_bytes(rows):
    table = build_table(ROWS)
    selected = take_rows(table, rows)
    expected = [ROWS[index] for index in np.arange(len(ROWS))[rows]]
    assert list_rows(selected) == expected
    assert len(selected.strings.data) == sum(len(row[1] + row[2]) for row in expected)
    assert list_rows(table) == ROWS


def test_concatenate_rows_preserves_order():
    assert (
        list_rows(concatenate_rows([build_table(ROWS[2:]), build_table(ROWS)])) == ROWS[2:] + ROWS
    )
