import csv
import gzip
import json
from datetime import timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.event_stream import EventStream
from streamlogit.offline.files import delimited, json_lines
from streamlogit.offline.files.reader import FileReader, Mailboxes
from tests.support.files import (
    create_settings,
    format_csv,
    generate_payments,
    read_batches,
    read_engine_inputs,
    write_file,
)

ROWS = generate_payments(300)
CLEAN_CSV = format_csv(ROWS)
HEADER, BODY = CLEAN_CSV.split("\n", 1)
TEXT_SETTINGS = create_settings(events={}, features={"text": ["memo"]})


def format_with_dates(date_format):
    return format_csv(ROWS, {"time": lambda time: time.strftime(date_format)})


def format_with_amounts(formatter, **dialect):
    return format_csv(ROWS, {"amount": formatter}, **dialect)


def format_json_lines(rows):
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def swap_decimal_marks(text):
    return text.translate(str.maketrans(".,", ",."))


def insert_line(number, line, text=CLEAN_CSV):
    lines = text.split("\n")
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def read_table(path, config=None, **options):
    return pa.Table.from_batches(list(FileReader(path, config or create_settings(), **options)))


VARIANTS = {
    "semicolons.csv": format_csv(ROWS, delimiter=";"),
    "tabs.csv": format_csv(ROWS, delimiter="\t"),
    "pipes.txt": format_csv(ROWS, delimiter="|"),
    "quoted.CSV": format_csv(ROWS, quoting=csv.QUOTE_ALL),
    "bom-crlf.csv": "\ufeff" + format_csv(ROWS, lineterminator="\r\n"),
    "cr.csv": format_csv(ROWS, lineterminator="\r"),
    "no-last-newline.csv": CLEAN_CSV.rstrip(),
    "blank-rows.csv": insert_line(9, "\n,,,,,\n   \n,,\n , ,,,, ") + ",,,,,\n\n",
    "title.csv": "Payments, March\nExported by,Ann,,,,\n\n" + CLEAN_CSV,
    "bom-title.csv": "\ufeffsep=;\r\n\r\n" + format_csv(ROWS, delimiter=";", lineterminator="\r\n"),
    "header.csv": " ID ,Time, AMOUNT,Country ,card,Label\n" + BODY,
    "padded.csv": CLEAN_CSV.replace(",", " , "),
    "trailing-separator.csv": CLEAN_CSV.replace("\n", ",\n"),
    "trailing-separator-on-rows.csv": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "decimal-commas.csv": format_with_amounts(
        lambda amount: swap_decimal_marks(str(amount)), delimiter=";"
    ),
    "quoted-decimal-commas.csv": format_with_amounts(
        lambda amount: swap_decimal_marks(str(amount))
    ),
    "thousands.csv": format_with_amounts("${:,.2f}".format),
    "thousands-points.csv": format_with_amounts(
        lambda amount: swap_decimal_marks(f"{amount:,.2f} €"), delimiter=";"
    ),
    "day-first.csv": format_with_dates("%d/%m/%Y %H:%M:%S"),
    "month-first.csv": format_with_dates("%m/%d/%y %I:%M:%S %p"),
    "spaces.csv": format_with_dates("%d %m %Y %H:%M:%S"),
    "dots.csv": format_with_dates("%d.%m.%Y %H:%M:%S"),
    "year-slashes.csv": format_with_dates("%Y/%m/%d %H:%M:%S"),
    "month-name.csv": format_with_dates("%B %d, %Y %H:%M:%S"),
    "mail-dates.csv": format_with_dates("%a, %d %b %Y %H:%M:%S GMT"),
    "date-command.csv": format_with_dates("%a %b %d %H:%M:%S UTC %Y"),
    "at.csv": format_with_dates("%b %d, %Y at %I:%M:%S %p"),
    "compact.csv": format_with_dates("%Y%m%d%H%M%S"),
    "no-zone.csv": format_with_dates("%Y-%m-%dT%H:%M:%S"),
    "warehouse.csv": format_with_dates("%Y-%m-%d %H:%M:%S.000000 UTC"),
    "zone.csv": format_csv(ROWS, {"time": lambda t: t.astimezone(timezone(timedelta(hours=-5.5)))}),
    "epoch.csv": format_csv(ROWS, {"time": lambda time: int(time.timestamp())}),
    "epoch-ms.csv": format_csv(ROWS, {"time": lambda time: int(time.timestamp()) * 1000}),
    "label-words.csv": format_csv(ROWS, {"label": ["Legit", "FRAUD"].__getitem__}),
    "label-decimals.csv": format_csv(ROWS, {"label": ["0,0", "1.00"].__getitem__}, delimiter=";"),
    "unicode-text.txt": format_csv(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "powershell.jsonl": format_json_lines(ROWS).encode("utf-16"),
    "zipped.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "lines.jsonl": format_json_lines(ROWS),
    "untidy.ndjson.gz": gzip.compress(
        ("\ufeff" + format_json_lines(ROWS).replace("\n", "\r\n\n")).encode()
    ),
}


@pytest.fixture
def clean_inputs(tmp_path):
    return read_engine_inputs(write_file(tmp_path / "clean.csv", CLEAN_CSV))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES", 1000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES_PER_COLUMN", 1)
    monkeypatch.setattr(json_lines, "BATCH_BYTES", 1000)


def test_clean_file_is_read_unchanged(tmp_path):
    actual = read_table(write_file(tmp_path / "a.csv", CLEAN_CSV)).to_pydict()
    for name in ("id", "amount", "country", "card"):
        assert actual[name] == [row[name] for row in ROWS]
    assert actual["time"] == [row["time"].timestamp() for row in ROWS]


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_clean_file(tmp_path, clean_inputs, name):
    assert read_engine_inputs(write_file(tmp_path / name, VARIANTS[name])) == clean_inputs


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_clean_file_with_small_blocks(tmp_path, clean_inputs, small_blocks, name):
    assert read_engine_inputs(write_file(tmp_path / name, VARIANTS[name])) == clean_inputs


@pytest.mark.parametrize("name", ["quoted.CSV", "lines.jsonl"])
def test_progress_is_proportional_to_rows_read(tmp_path, small_blocks, name):
    reader = FileReader(write_file(tmp_path / name, VARIANTS[name]), create_settings())
    row_count = 0
    for batch in reader:
        row_count += len(batch)
        assert reader.progress == pytest.approx(row_count / len(ROWS), abs=0.3)


def test_parquet_equals_clean_file(tmp_path, clean_inputs):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(3, "Country", table["country"].dictionary_encode())
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    assert read_engine_inputs(tmp_path / "a.parquet") == clean_inputs


def test_dotted_names_select_nested_fields(tmp_path):
    rows = [{"pay": {"sum": 1.5, "to": {"shop": "a"}}}, {"pay": None}]
    config = create_settings(
        events={}, features={"numbers": ["pay.sum"], "entities": ["pay.to.shop"]}
    )
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write_file(tmp_path / "a.jsonl", format_json_lines(rows))):
        assert read_table(path, config).to_pydict() == {
            "pay.sum": [1.5, None],
            "pay.to.shop": ["a", None],
            "id": [1, 2],
        }


@pytest.mark.parametrize(
    ("text", "setting", "value"),
    [
        (
            format_csv(ROWS, {"time": lambda t: t.timestamp() / 86400 + 25569}),
            "time_numbers",
            "spreadsheet",
        ),
        (CLEAN_CSV.encode("utf-16-le"), "encoding", "utf-16-le"),
    ],
    ids=["serial-dates", "utf-16"],
)
def test_error_names_required_setting(tmp_path, clean_inputs, text, setting, value):
    path = write_file(tmp_path / "a.csv", text)
    with pytest.raises(InputError, match=f"files.{setting}"):
        read_engine_inputs(path)
    assert read_engine_inputs(path, **{setting: value}) == clean_inputs


def test_ambiguous_dates_require_date_order(tmp_path):
    rows = generate_payments(50, days=10)
    path = write_file(
        tmp_path / "a.csv", format_csv(rows, {"time": lambda t: f"{t:%d/%m/%Y %H:%M:%S}"})
    )
    with pytest.raises(InputError, match=r'line 2: time: "01/03/2026.*files.date_order'):
        read_engine_inputs(path)
    assert read_engine_inputs(path, date_order="day_first") == read_engine_inputs(
        write_file(tmp_path / "b.csv", rows)
    )


@pytest.mark.parametrize(("cell", "separator"), [('"1,234"', ","), ("1.234", ";")])
def test_ambiguous_number_requires_decimal_mark(tmp_path, cell, separator):
    path = write_file(tmp_path / "a.csv", f"x{separator}label\n7{separator}0\n{cell}{separator}1\n")
    config = create_settings(events={}, features={"numbers": ["x"]})
    with pytest.raises(InputError, match=r"line 3: x: .*files.decimal"):
        read_table(path, config)
    actual = {
        read_table(path, config, files=FilesConfig(decimal=mark))["x"][1].as_py() for mark in ".,"
    }
    assert actual == {1.234, 1234}


def test_encoding_error_names_line(tmp_path):
    path = write_file(tmp_path / "a.csv", "memo,label\nhi,0\ncafé,1\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"line 3: memo: .*files.encoding"):
        read_table(path, TEXT_SETTINGS)
    assert (
        read_table(path, TEXT_SETTINGS, files=FilesConfig(encoding="cp1252"))["memo"][1].as_py()
        == "café"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x,2026-03-03,lots,US,c1,0", '"lots" is not a number'),
        ("x,2026-03-03,1,5,US,c1,0", "header has 6 cells, and this row 7"),
        ("x,2026-03-03", "header has 6 cells, and this row 2"),
        ("x,2026-02-30,1,US,c1,0", '"2026-02-30" is not a time'),
        ("x,2026-03-03,1,US,c1,maybe", '"maybe"'),
    ],
)
def test_bad_row_error_names_line(tmp_path, clean_inputs, small_blocks, line, cause):
    path = write_file(
        tmp_path / "a.csv", insert_line(204, line, "Title\n\n" + insert_line(5, "\n,,,,,"))
    )
    with pytest.raises(InputError, match=f"a.csv, line 204: .*{cause}"):
        read_engine_inputs(path)
    assert read_engine_inputs(path, skip_bad_rows=True) == clean_inputs
    stream = EventStream(path, create_settings(), FilesConfig(skip_bad_rows=True))
    read_batches(stream)
    note = stream.notes[0]
    assert "line 204: " in note
    assert cause in note


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_encoding_error_suggests_another_encoding_that_works(tmp_path, name):
    content = b"memo\nhi\n\xe9 \x9d\n" if name == "a.csv" else b'{}\n{}\n{"memo": "\xe9 \x9d"}\n'
    path = write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=r'line 3: the text is not cp1252: .* to "latin-1"'):
        read_table(path, TEXT_SETTINGS, files=FilesConfig(encoding="cp1252"))
    table = read_table(path, TEXT_SETTINGS, files=FilesConfig(encoding="latin-1"))
    assert table["memo"][-1].as_py() == "é \x9d"


@pytest.mark.parametrize("key", ["5.41E+15", "5,41235E+15", "4e+15", "1.23457E+11"])
def test_rounded_entity_key_is_rejected_even_when_skipping_bad_rows(tmp_path, key):
    path = write_file(tmp_path / "a.csv", [*ROWS[:5], ROWS[5] | {"card": key}])
    with pytest.raises(InputError, match=r"line 7: card: .* rounded, which merges different keys"):
        read_engine_inputs(path, skip_bad_rows=True)


def test_entity_key_beyond_float_precision_is_rejected(tmp_path):
    pq.write_table(pa.Table.from_pylist([ROWS[0] | {"card": 6.2e18}]), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 1: card: .* rounded"):
        read_engine_inputs(tmp_path / "a.parquet")


def test_exact_keys_that_resemble_scientific_notation_are_accepted(tmp_path):
    keys = ["+4412345", "4e15", "1E+03", "4.111111111111111e+15"]
    path = write_file(tmp_path / "a.csv", [ROWS[0] | {"card": key} for key in keys])
    assert read_table(path)["card"].to_pylist() == keys


@pytest.mark.parametrize(
    "formats",
    [
        ["%d/%m/%Y", "%H:%M:%S"],
        ["%Y", "%m", "%d", "%I:%M:%S %p"],
        ["%Y", "%B", "%-d", "%-H", "%-M", "%-S"],
    ],
)
def test_time_columns_are_joined(tmp_path, clean_inputs, small_blocks, formats):
    rows = [
        row | {"time": ""} | {f"p{i}": row["time"].strftime(f) for i, f in enumerate(formats)}
        for row in ROWS
    ]
    names = tuple(f"p{index}" for index in range(len(formats)))
    assert (
        read_engine_inputs(write_file(tmp_path / "a.csv", rows), time_columns=names) == clean_inputs
    )


def test_line_numbers_account_for_multiline_cells(tmp_path):
    path = write_file(tmp_path / "a.csv", 'memo,label\n"one\ntwo\nthree",0\nfour,maybe\n')
    with pytest.raises(InputError, match="line 5: "):
        read_engine_inputs(path, TEXT_SETTINGS)


@pytest.mark.parametrize("later", ["0,plain", '0,he said "no" twice'])
def test_unclosed_quote_is_rejected(tmp_path, later):
    path = write_file(tmp_path / "a.csv", f'label,memo\n0,hello\n1,"win now\n{later}\n0,bye\n')
    with pytest.raises(InputError, match=r"line 3: a quote opens here.*files.quotes"):
        read_table(path, TEXT_SETTINGS)
    assert read_table(path, TEXT_SETTINGS, files=FilesConfig(quotes=False)).num_rows == 4


def test_totals_row_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 302: .*totals"):
        read_engine_inputs(write_file(tmp_path / "a.csv", CLEAN_CSV + "Total,,123456.5,,,\n"))


def test_row_larger_than_block_is_read(tmp_path, small_blocks):
    memos = [f"memo {index}" for index in range(500)]
    memos[300] = "long " * 3000
    path = write_file(tmp_path / "a.csv", [{"memo": memo, "label": 0} for memo in memos])
    assert read_table(path, TEXT_SETTINGS)["memo"].to_pylist() == memos


@pytest.mark.parametrize("line", ['{"id": ', "[1, 2]"])
def test_invalid_json_line_is_rejected(tmp_path, line):
    with pytest.raises(InputError, match="line 7: JSON Lines needs"):
        read_engine_inputs(
            write_file(tmp_path / "a.jsonl", insert_line(7, line, format_json_lines(ROWS)))
        )


def test_json_fields_may_change_type_or_be_absent(tmp_path, small_blocks):
    rows = [{"id": index, "x": index, "label": False} for index in range(100)]
    rows += [{"id": "last", "x": "2.5", "kind": 7, "label": "1"}, {"id": 5, "x": float("nan")}]
    config = create_settings(events={}, features={"numbers": ["x"], "categories": ["kind"]})
    plain = [{"id": "", "x": "", "kind": "", "label": ""} | row for row in rows]
    actual = read_engine_inputs(write_file(tmp_path / "a.jsonl", format_json_lines(rows)), config)
    assert actual == read_engine_inputs(write_file(tmp_path / "a.csv", plain), config)


def test_missing_column_error_names_closest_match(tmp_path):
    path = write_file(tmp_path / "a.csv", CLEAN_CSV.replace("country", "county"))
    with pytest.raises(InputError, match='no column "country"; the nearest is "county"'):
        read_engine_inputs(path)


def test_column_names_are_normalized_and_listed_in_errors(tmp_path):
    path = write_file(tmp_path / "a.csv", "Order Note,label\nhi,0\n")
    config = create_settings(events={}, features={"text": ["order_note"]})
    assert read_table(path, config)["order_note"].to_pylist() == ["hi"]
    with pytest.raises(InputError, match='no column "memo"; it has Order Note, label'):
        read_table(path, TEXT_SETTINGS)


def test_duplicate_column_is_rejected(tmp_path):
    with pytest.raises(InputError, match='2 columns are called "memo"'):
        read_table(write_file(tmp_path / "a.csv", "memo,memo,label\na,b,0\n"), TEXT_SETTINGS)


def test_row_numbers_replace_only_default_id_column(tmp_path, small_blocks):
    path = write_file(
        tmp_path / "a.csv", insert_line(9, ",,,,,", CLEAN_CSV.replace("id,", "ref,", 1))
    )
    assert read_table(path)["id"].to_pylist() == list(range(1, 301))
    with pytest.raises(InputError, match='no column "reff"'):
        read_table(path, create_settings(events={"id": "reff"}))


def test_every_column_includes_unconfigured_columns(tmp_path):
    path = write_file(tmp_path / "a.csv", "Memo,other\nhi,007\n")
    assert read_table(path, TEXT_SETTINGS, every_column=True).to_pylist() == [
        {"memo": "hi", "other": "007", "id": 1}
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.jsonl", "\n", "is empty"),
        ("a.xlsx", "PK", "cannot read"),
        ("a.docx", "PK", "must end in .csv"),
        ("a.parquet", CLEAN_CSV, "cannot read"),
        ("a.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-500], "cannot read"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unreadable_file_raises_input_error(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_engine_inputs(write_file(tmp_path / name, content))


def test_event_stream_reads_mailboxes(tmp_path):
    spam, ham = (write_file(tmp_path / f"{name}.eml", f"Subject: {name}\n\nHi\n") for name in "ab")
    config = create_settings(
        events={}, features={"email": "raw", "entities": ["raw.sender_domain"]}
    )
    (batch,) = read_batches(EventStream(Mailboxes([spam], [ham], []), config))
    assert batch.truth.tolist() == [1, 0]
