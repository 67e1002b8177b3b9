import openpyxl
import pytest

from streamlogit.errors import InputError
from tests.support.files import generate_payments, read_engine_inputs, write_file

ROWS = generate_payments(120)
HEADER = list(ROWS[0])
CELLS = [list((row | {"time": row["time"].replace(tzinfo=None)}).values()) for row in ROWS]


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(**sheets):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return write_workbook


@pytest.fixture
def clean_inputs(tmp_path):
    return read_engine_inputs(write_file(tmp_path / "clean.csv", ROWS))


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *CELLS],
        [["Payments; March"], [], HEADER, *CELLS[:9], [], *CELLS[9:]],
        [[], [], *([None, None, *row] for row in [HEADER, *CELLS])],
        [HEADER, *([*map(str, row)] for row in CELLS)],
        [HEADER, *([*row[:-1], bool(row[-1])] for row in CELLS)],
    ],
    ids=["plain", "title and blank rows", "offset", "stored as text", "booleans"],
)
def test_workbook_equals_clean_file(write_workbook, clean_inputs, rows):
    assert read_engine_inputs(write_workbook(Notes=[["Read me"]], Data=rows)) == clean_inputs


def test_text_settings_do_not_change_typed_cells(write_workbook, clean_inputs):
    path = write_workbook(Data=[HEADER, *CELLS])
    assert read_engine_inputs(path, decimal=",", encoding="utf-16", quotes=False) == clean_inputs


def test_several_matching_sheets_require_sheet_setting(write_workbook, clean_inputs):
    path = write_workbook(February=[HEADER, CELLS[0]], March=[HEADER, *CELLS])
    for files in ({}, {"sheet": "April"}):
        with pytest.raises(InputError, match=r'files.sheet .*"February" or "March"'):
            read_engine_inputs(path, **files)
    assert read_engine_inputs(path, sheet="March") == clean_inputs


@pytest.mark.parametrize(
    ("column_index", "cell", "cause"),
    [(2, "#DIV/0!", '"#DIV/0!" is not a number'), (4, 4111111111111110, "has rounded")],
)
def test_bad_cell_error_names_sheet_row(write_workbook, column_index, cell, cause):
    bad_row = [*CELLS[1][:column_index], cell, *CELLS[1][column_index + 1 :]]
    path = write_workbook(Data=[[], HEADER, ["two\nlines", *CELLS[0][1:]], bad_row])
    with pytest.raises(InputError, match=f"a.xlsx, row 4: .*{cause}"):
        read_engine_inputs(path)
