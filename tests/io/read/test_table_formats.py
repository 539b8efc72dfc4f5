"""JSON, Parquet, workbook and database inputs, and how a path is resolved."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import xlsxwriter
from PIL import Image

import neurodl

COLUMNS = "id: i32, name: String, price: f64"
ROWS = [(1, "007", 2.5), (2, "NA", 4.0)]
RECORDS = [{"Price": 2.5, "name": "007", "id": 1, "more": [1]}, {"id": 2, "name": "NA", "Price": 4}]


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.json", json.dumps(RECORDS, indent=2)),
        ("d.json", json.dumps(ROWS).encode("utf-16")),
        ("d.json", json.dumps({"count": 2, "items": RECORDS})),
        ("d.json", json.dumps({"id": [1, 2], "name": ["007", "NA"], "price": [2.5, "4"]})),
        ("d.jsonl", "\ufeff" + "\r\n\n".join(map(json.dumps, RECORDS))),
        ("d.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("unnamed", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_json(read_file, name, content):
    assert list(read_file(COLUMNS, content, name=name)) == ROWS


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        ('{"id": 1}\n{"id": }\n', "line 2"),
        ('[{"id": 1}, {"other": 2}]', "row 2, column `id`: the cell is empty"),
        ('[{"id": 1}, {"id": true}]', "row 2"),
        ('[{"id": 1}, 2]', "row 2"),
        ("[[1], [2, 3]]", "row 2: expected 1 field, got 2"),
        ('{"a": [1], "b": [2]}', "`table`"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(7),
)
def test_json_errors(get_read_error, content, fragment):
    assert fragment in get_read_error("id: i32", content, name="d.json")


def test_malformed_json_line_is_one_invalid_row(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"n":\n{"n": 1}\n\n{"n": nope}\n[7]\n{"n": "x"}\n{"n": 2}\n')
    program = f'@file("{tmp_path}/d.jsonl", on_error = "bad") type r(n: i32)\nquery r\nquery bad'
    result = neurodl.compile(program).run()
    assert list(result["r"]) == [(1,), (2,)]
    locations, reasons = zip(*result["bad"], strict=True)
    assert [location.partition(", ")[2] for location in locations] == ["row 1", "row 3", "row 4", "row 5, column `n`"]
    assert "line 4" in reasons[1] and "nope" in reasons[1]


def test_mixed_integers_floats_and_nulls(read_file):
    content = json.dumps([{"a": 1, "b": 2**60 + 1}, {"a": None, "b": 2.0}, {"a": 2.5, "b": None}])
    rows = read_file("a: f64, b: i64", content, ', missing = [("a", -1.0), ("b", -1)]', name="d.json")
    assert list(rows) == [(-1.0, 2), (1.0, 2**60 + 1), (2.5, -1)]


@pytest.mark.parametrize("name", ["d.json", "d.jsonl"])
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ('{"price": 4, "id": 9007199254740993}', (9007199254740993, "", 4.0)),
        ('{"id": 5000, "name": null, "price": 4}', "row 3001, column `name`: the cell is null"),
        ('{"id": "5000", "name": 7, "price": "4"}', (5000, "7", 4.0)),
        ('{"id": 5000, "name": "é", "price": 4, "more": [1]}', (5000, "é", 4.0)),
        ('{"id": 5000, "name": "x"}', "row 3001, column `price`: the cell is empty"),
        ('{"id": 1.5, "name": "x", "price": 1}', "row 3001, column `id`"),
        ('{"id": 5000, "name": "x", "price": Infinity}', (5000, "x", float("inf"))),
        ("null", "row 3001"),
        ('{"id": 5000', "line 3001"),
    ],
)
def test_irregular_record_at_the_end_of_a_large_json_file(read_file, get_read_error, monkeypatch, name, last, expected):
    monkeypatch.setattr("neurodl.io.read.formats.json._MIN_ARROW_BYTES", 0)
    monkeypatch.setattr("neurodl.io.read.content._BLOCK_BYTES", 30_000)
    monkeypatch.setattr("neurodl.io.read.formats.json_arrow._LIST_BLOCK_BYTES", 30_000)
    rows = [(n, f"n{n % 50}", n / 4) for n in range(3000)]
    lines = [*(json.dumps(dict(zip(("id", "name", "price"), row, strict=True))) for row in rows), last]
    content = "\n".join(lines) if name == "d.jsonl" else "[" + ",\n".join(lines) + "]"
    columns = "id: i64, name: String, price: f64"
    if isinstance(expected, str):
        assert expected in get_read_error(columns, content, name=name)
    else:
        assert list(read_file(columns, content, name=name)) == [*rows, expected]


def test_a_large_json_list_whose_texts_look_like_its_structure(read_file, monkeypatch):
    monkeypatch.setattr("neurodl.io.read.formats.json._MIN_ARROW_BYTES", 0)
    monkeypatch.setattr("neurodl.io.read.formats.json_arrow._LIST_BLOCK_BYTES", 500)
    for text in ("plain", "}, {" * 20):
        content = json.dumps([{"n": n, "text": text} for n in range(100)], indent=1)
        assert list(read_file("n: i32, text: String", content, name="d.json")) == [(n, text) for n in range(100)]


@pytest.mark.parametrize("template", ["[{}]", "{}"])
def test_a_large_flat_json_file_is_read_by_column(read_file, monkeypatch, template):
    monkeypatch.delattr("neurodl.io.read.formats.json._decode_documents")
    rows = (",\n" if "[" in template else "\n").join(f'{{"n": {n}, "text": "t{n % 7}"}}' for n in range(200_000))
    relation = read_file("n: i32, text: String", template.format(rows), name="d.json")
    assert len(relation) == 200_000 and relation[-1] == (199_999, "t2")


def test_parquet(read_file, get_read_error, tmp_path):
    columns = {
        "price": [Decimal("2.50"), Decimal("4.00")],
        "name": ["007", "NA"],
        "id": pa.array([1, 2], pa.uint8()),
        "day": [date(2030, 1, 2), None],
    }
    parquet.write_table(pa.table(columns), tmp_path / "d.parquet", row_group_size=1)
    assert list(read_file(COLUMNS, None, name="d.parquet")) == ROWS
    assert list(read_file("id: String", None, name="d.parquet")) == [("1",), ("2",)]
    assert "row 2, column `day`" in get_read_error("day: DateTime", None, name="d.parquet")
    days = read_file("day: DateTime", None, ', missing = [("day", t"2000-01-01")]', name="d.parquet")
    assert [day.year for (day,) in days] == [2000, 2030]
    assert "Parquet" in get_read_error(COLUMNS, "no table", name="bad.parquet")


HEADER = ["id", "name", "price"]
SHEETS = {
    "clean": [HEADER, *ROWS],
    "no header": ROWS,
    "title": [["Stock"], [], HEADER, *ROWS],
    "export details": [["Made by", "Ann"], ["Name", "stock"], [], HEADER, *ROWS],
    "empty rows": [[], HEADER, [], ROWS[0], [" ", "", "  "], ROWS[1], [], [" "]],
    "headings": [[" PRICE ", "Name", "x", "Id"], [2.5, "007", 0, 1], [4, "NA", None, 2]],
    "margin": [[], [None, *HEADER], *([None, *row] for row in ROWS)],
    "numbers as text": [HEADER, ["1", "007", "2.5"], [" 2 ", "NA", "4"]],
    "decimal commas": [HEADER, [1, "007", "2,5"], [2, "NA", 4]],
}


@pytest.mark.parametrize("variant", SHEETS)
def test_sheet_variants_read_as_the_same_rows(read_file, tmp_path, variant):
    write_workbook(tmp_path / "d.xlsx", First=SHEETS[variant], Empty=[])
    assert list(read_file(COLUMNS, None, name="d.xlsx")) == ROWS


@pytest.mark.parametrize(
    ("type_", "cell", "fragment", "option", "value"),
    [
        ("f64", "1,200", "'1,200' is ambiguous", 'decimal = "."', 1200),
        ("DateTime", "03/04/2031", "ambiguous", 'date_order = "dmy"', datetime(2031, 4, 3, tzinfo=UTC)),
        ("i32", None, "the cell is empty", 'missing = [("v", -1)]', -1),
    ],
)
def test_sheet_cell_error_names_the_option_to_set(
    read_file, get_read_error, tmp_path, type_, cell, fragment, option, value
):
    write_workbook(tmp_path / "d.xlsx", One=[["Title"], [], ["id", "v"], [0, cell]])
    message = get_read_error(f"id: i32, v: {type_}", None, name="d.xlsx")
    assert "d.xlsx, row 4, column `v`" in message and fragment in message and option.split()[0] in message
    assert list(read_file(f"id: i32, v: {type_}", None, f", {option}", name="d.xlsx")) == [(0, value)]


def test_sheet_string_cells_are_not_converted(read_file, tmp_path):
    texts = ["007", "1e3", "NA", "null", "true", "", " x ", 'He said "no", twice', "two\nlines", "Zoë €"]
    write_workbook(tmp_path / "d.xlsx", One=[["n", "text"], *enumerate(texts)])
    assert list(read_file("n: i32, text: String", None, name="d.xlsx")) == list(enumerate(texts))


@pytest.mark.parametrize(
    "cell", [date(2030, 11, 28), "2030-11-28", "28.11.2030", "11/28/2030", "28 Nov 2030", 20301128]
)
def test_sheet_dates(read_file, tmp_path, cell):
    write_workbook(tmp_path / "d.xlsx", One=[["day"], [cell]])
    assert list(read_file("day: DateTime", None, name="d.xlsx")) == [(datetime(2030, 11, 28, tzinfo=UTC),)]


def test_sheet_selection_dates_and_errors(read_file, get_read_error, tmp_path):
    one = [["code", "day"], [7, date(2030, 2, 5)], [1.5, "28/11/2030"]]
    write_workbook(tmp_path / "d.xlsx", One=one, Two=[["n"], [1], [], ["x"]], Three=[["n"], [3]])
    assert list(read_file("code: String, day: DateTime", None, name="d.xlsx")) == [
        ("1.5", datetime(2030, 11, 28, tzinfo=UTC)),
        ("7", datetime(2030, 2, 5, tzinfo=UTC)),
    ]
    assert "`sheet`" in get_read_error("n: i32", None, name="d.xlsx")
    assert list(read_file("n: i32", None, ', sheet = "Three"', name="d.xlsx")) == [(3,)]
    assert "row 4, column `n`: 'x'" in get_read_error("n: i32", None, ', sheet = "Two"', name="d.xlsx")
    assert "Three" in get_read_error("n: i32", None, ', sheet = "Tree"', name="d.xlsx")
    assert "workbook" in get_read_error("n: i32", "no workbook", name="bad.xlsx")


def test_a_hidden_sheet_is_read_only_by_name(read_file, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as book:
        book.add_worksheet("New").write_column(0, 0, ["n", 1])
        old = book.add_worksheet("Old")
        old.write_column(0, 0, ["n", 2])
        old.hide()
    assert list(read_file("n: i32", None, name="d.xlsx")) == [(1,)]
    assert list(read_file("n: i32", None, ', sheet = "Old"', name="d.xlsx")) == [(2,)]


def test_merged_cell_fills_each_of_its_rows(read_file, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range(0, 0, 1, 0, "west")
        sheet.write_column(0, 1, [1, 2])
    assert list(read_file("String, i32", None, name="d.xlsx")) == [("west", 1), ("west", 2)]


def test_sheet_error_value_is_not_read_as_text(get_read_error, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as book:
        book.add_worksheet().write_formula(0, 0, "=1/0", None, "#DIV/0!")
    assert "#DIV/0!" in get_read_error("String", None, name="d.xlsx")


@pytest.mark.parametrize("variant", ["sqlite", "duckdb"])
def test_databases(read_file, get_read_error, tmp_path, variant):
    connect = sqlite3.connect if variant == "sqlite" else pytest.importorskip("duckdb").connect
    with closing(connect(str(tmp_path / "a b#.db"))) as database:
        database.execute('create table "odd ""one" (name text, id int, price double)')
        database.execute("""insert into "odd ""one" values ('007', 1, 2.5), ('NA', 2, 4)""")
        database.execute("create table other (n int)")
        database.commit()
    assert list(read_file(COLUMNS, None, ', table = "odd \\"one"', name="a b#.db")) == ROWS
    assert "`table`" in get_read_error(COLUMNS, None, name="a b#.db")
    assert "no table" in get_read_error(COLUMNS, None, ', table = "other; drop table other"', name="a b#.db")


def test_the_types_of_duckdb(read_file, get_read_error, tmp_path):
    with pytest.importorskip("duckdb").connect(tmp_path / "d.duckdb") as database:
        database.sql(
            "create table r as select interval '1 month 2 days' span, 0::decimal(18, 10) zero, "
            "12::decimal(9, 2) price, 'infinity'::date never"
        )
    rows = read_file("span: Duration, zero: i32, price: String", None, name="d.duckdb")
    assert list(rows) == [(neurodl.Duration(1, timedelta(2)), 0, "12.00")]
    assert "out of range" in get_read_error("never: DateTime", None, name="d.duckdb")


def test_infinite_view_stops_at_the_timeout(read_file, tmp_path):
    with closing(sqlite3.connect(tmp_path / "d.db")) as database:
        database.execute("create view r as with c(n) as (select 1 union all select n from c) select n from c")
    with pytest.raises(neurodl.LimitError, match="reading"):
        read_file("n: i32", None, name="d.db", timeout=0.1)


def test_glob_or_directory_of_tables(read_file, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.csv").write_text("v\n5\n5\n")
    (tmp_path / "parts/b.CSV").write_text("x,v\n0,6\n")
    for name in ("parts/*.csv", "parts"):
        assert list(read_file("n: i32, v: i32", None, ", row_number = true", name=name)) == [(1, 5), (2, 5), (3, 6)]


def test_directory_of_images_and_documents(read_file, tmp_path):
    directory = tmp_path / "media"
    directory.mkdir()
    Image.new("RGB", (3, 2), "red").save(directory / "a.PNG")
    (directory / "b.txt").write_text("a note")
    with pytest.warns(neurodl.NeurodlWarning, match="skipped 1 file"):
        ((path, image),) = read_file("path: String, img: Tensor", None, name="media")
    assert path == str(directory / "a.PNG")
    assert image.array.shape == (2, 3, 3)
    assert list(read_file("String, String", None, name="media")) == [(str(directory / "b.txt"), "a note")]
    assert len(read_file("String", None, name="media/*")) == 2
    assert read_file("i32, Tensor", "4,media/a.PNG\n")[0] == (4, image)


def test_program_directory_is_searched_first(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/p.ndl").write_text('@file("a.csv") type a(i32)\n@file("b.csv") type b(i32)')
    for name, text in {"sub/a.csv": "1", "a.csv": "2", "b.csv": "3"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert str(neurodl.load("sub/p.ndl").run()) == "a: {(1)}\nb: {(3)}"


def test_a_missing_file(get_read_error):
    assert "absent.csv" in get_read_error("i32", None, name="absent.csv")


def test_no_output_replaces_a_table_that_a_glob_reads(tmp_path):
    (tmp_path / "a.csv").write_text("1\n")
    with pytest.raises(neurodl.UsageError, match="also an input"):
        neurodl.compile("type r(i32)").run({"r": tmp_path / "*.csv"}, output=tmp_path / "a.csv")


def test_input_file_infers_undeclared_column_types(tmp_path):
    program = neurodl.compile("rel out(a, b, c) = r(a, b, c)\nquery out")
    (tmp_path / "d.csv").write_text("007,1,2.5\n12,-3,4\n")
    assert list(program.run({"r": tmp_path / "d.csv"})["out"]) == [("007", 1, 2.5), ("12", -3, 4.0)]
    (tmp_path / "d.csv").write_text("a,b,c\nx,1,2\n")
    with pytest.raises(neurodl.DataError, match="header"):
        program.run(input={"r": tmp_path / "d.csv"})
