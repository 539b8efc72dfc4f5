"""CSV files: dialects, cell conversion, options and error locations."""

import gzip
import random
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

import neurodl
from neurodl.io.read import source

COLUMNS = "id: i32, name: String, price: f64"
CLEAN = "id,name,price\n1,Zoë,2.5\n2,Bo,1200\n"
ROWS = [(1, "Zoë", 2.5), (2, "Bo", 1200.0)]

VARIANTS = {
    "clean": CLEAN,
    "no header": "1,Zoë,2.5\n2,Bo,1200",
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": "id;name;price\n1;Zoë;2,5\n2;Bo;1200\n",
    "semicolons, no header": "1;Zoë;2,5\n2;Bo;1200\n",
    "thousands points": "id;name;price\n1;Zoë;2,50\n2;Bo;1.200\n",
    "thousands commas": 'id,name,price\n1,Zoë,2.5\n2,Bo,"1,200"\n',
    "thousands spaces": "id;name;price\n1;Zoë;2,5\n2;Bo;1\u00a0200,00\n",
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Stock list\n\n" + CLEAN,
    "padded title": "Stock list,,\n" + CLEAN,
    "export details": "Made by,Ann\nName,stock\n\n" + CLEAN,
    "empty rows": "\nid,name,price\n\n1,Zoë,2.5\n,,\n   \n2,Bo,1200\n,,\n\n",
    "headings": " PRICE ,Name,Id\n2.5,Zoë,1\n1200,Bo,2\n",
    "other columns": "note,id,name,price\nx,1,Zoë,2.5\n,2,Bo,1200\n,,,\n",
    "empty last column": "id,name,price,\n1,Zoë,2.5,\n2,Bo,1200,\n",
    "all quoted": '"id","name","price"\n"1","Zoë","2.5"\n"","",""\n"2","Bo","1200"\n',
    "spaces after commas": 'id, name, price\n1, "Zoë", 2.5\n2, Bo, 1200\n',
    "other numbers": "id,name,price\n1.0,Zoë,+25e-1\n+2,Bo, 1200 \n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_read_as_the_same_rows(read_file, variant):
    assert list(read_file(COLUMNS, VARIANTS[variant])) == ROWS


@pytest.mark.parametrize(
    ("content", "fragments"),
    [
        (CLEAN + "x7,Cy,3\n", ["data.csv, row 4, column `id`", "'x7'", "i32"]),
        ("Stock\n\n" + CLEAN + "\n,,\n3,Cy,n/a\n", ["row 8, column `price`", "'n/a'"]),
        (CLEAN + "3,Cy,\n", ["row 4, column `price`", "empty", "missing"]),
        (CLEAN + "3,Cy,NaN\n", ["row 4", "nan"]),
        (CLEAN + "3,Cy,1e999\n", ["row 4", "1e999"]),
        (CLEAN + "0xFFFFFFFF,Cy,1\n", ["row 4", "range"]),
        (CLEAN + "25e-1,Cy,1\n", ["row 4", "25e-1"]),
        (CLEAN + "3.5,Cy,1\n", ["row 4", "'3.5'"]),
        (CLEAN + "3000000000,Cy,1\n", ["row 4", "range"]),
        (CLEAN + "3,Cy\n", ["row 4", "expected 3 fields, got 2"]),
        (CLEAN + "3,Cy,1,2\n", ["row 4", "got 4"]),
        ("1,Zoë,2.5,\n2,Bo,1,7\n", ["row 2", "got 4"]),
        ("id,name,price,note\n1,a,2,\n,,,checked\n", ["row 3", "empty"]),
        ('id,price,name\n1,2,"open\n2,3,b\n', ["row 2", "quote"]),
        ('id,name,price\n1,a,"1,200"\n', ["'1,200' is ambiguous", "decimal"]),
        (CLEAN.encode() + b"3,\x81,1\n", ["is not text", "encoding"]),
        ("id;name;price\n1;a;1.200\n", ["'1.200' is ambiguous", "decimal"]),
        ("id,name,cost\n1,a,2\n", ["lacks `price`", "'cost'", "fields"]),
        ("id,name,price,id\n1,a,2,3\n", ["2 columns", "`id`"]),
        ("a,b,c\n1,a,2\n", ["row 1", "header = true"]),
        (CLEAN.encode("utf-16-le").replace(b"\xeb", b"e"), ["encoding"]),
        (gzip.compress(CLEAN.encode())[:-12], ["damaged"]),
    ],
)
def test_error_names_its_location_and_cause(get_read_error, content, fragments):
    message = get_read_error(COLUMNS, content)
    assert all(fragment.lower() in message.lower() for fragment in fragments), message


def test_string_cells_are_not_converted(read_file):
    texts = ["007", "1e3", "NA", "null", "true", "", " padded ", "#x", "it's"]
    content = "".join(f"{number},{text}\n" for number, text in enumerate(texts))
    assert list(read_file("i32, String", content)) == list(enumerate(texts))


def test_quoted_cells_are_one_value(read_file):
    content = '1,"a ""b"", c"\n2,"two\r\nlines"\n3,5" nail\n'
    assert list(read_file("i32, String", content)) == [(1, 'a "b", c'), (2, "two\r\nlines"), (3, '5" nail')]


def test_irregular_row_at_the_end_of_a_long_file(read_file, get_read_error):
    rows = "".join(f'{number},"t{number % 7}"\n' for number in range(150_000))
    assert len(read_file("n: i32, t: String", rows + ',\n150000.0,"a\nb"\n')) == 150_001
    assert read_file("n: i64, t: String", rows + f"{2**40},big\n")[-1] == (2**40, "big")
    assert "row 150001" in get_read_error("n: i32, t: String", rows + '5,"open\n6,b\n')
    assert "row 150001" in get_read_error("n: i32, t: String", rows + '5,"Yes" she said\n')


@pytest.mark.parametrize(("last", "text"), [(b'"a,b"', "a,b"), (b"\xc3\xa9", "é"), (b"\xe9", "é")])
def test_quote_or_non_ascii_byte_only_in_the_last_block(read_file, monkeypatch, last, text):
    monkeypatch.setattr("neurodl.io.read.formats.csv.HEAD_BYTES", 1000)
    monkeypatch.setattr("neurodl.io.read.content._BLOCK_BYTES", 2000)
    assert list(read_file("i32, String", b"1,a\n" * 3000 + b"2," + last)) == [(1, "a"), (2, text)]


@pytest.mark.parametrize("text", ["X©\x1b#$%", "\x1b12 😀→12", "Ã", "charset=koi8-r é"])
def test_utf8_is_never_taken_for_another_encoding(read_file, text):
    assert list(read_file("String", text)) == [(text,)]


def test_a_tsv_file_need_not_quote(read_file):
    assert list(read_file("String, i32", '"a\tb"\t1\n', name="d.tsv")) == [("a\tb", 1)]
    rows = [('"No', 2), ('"Yes" she said', 1)]
    assert list(read_file("String, i32", "".join(f"{text}\t{n}\n" for text, n in rows), name="d.tsv")) == rows


def test_decimal_commas_make_points_in_other_columns_ambiguous(read_file, get_read_error):
    assert "'1.200' is ambiguous" in get_read_error("f64, f64", '"1,5",1.200\n')
    assert list(read_file("String, f64", '"1,5",1.200\n')) == [("1,5", 1.2)]


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_file_of_many_blocks_with_texts_of_every_length(read_file, monkeypatch, quote, threads):
    monkeypatch.setattr("neurodl.io.read.content._BLOCK_BYTES", 2000)
    monkeypatch.setattr("neurodl.io.read.tabular.arrow._BATCH_ROWS", 100)
    rng = random.Random(5)
    rows = [
        ("".join(rng.choices("ab\0é\ufeff"[: 2 + n // 1500], k=rng.randrange(3 + n % 5000 // 250))), n)
        for n in range(1, 9000)
    ]
    content = "text,n\n" + "".join(f"{quote}{text}{quote},{n}\n" for text, n in rows) + "\n" * 5000
    assert list(read_file("text: String, n: i64", content, threads=threads)) == sorted(rows)


def test_row_equal_to_the_column_names_drops_no_earlier_row(read_file):
    assert len(read_file("a: String, b: String", "x,y\na,b\nz,w\n")) == 3


def test_explicit_options_override_detection(read_file):
    assert list(read_file("a: String, b: String", "a,b\nx,y\n", ", header = false")) == [("a", "b"), ("x", "y")]
    assert list(read_file("a: i32, b: i32", "a,b\n1,2\n", ', fields = ["b", "a"]')) == [(2, 1)]
    assert list(read_file("id: i32, b: i32", "key,b\n1,2\n", ", has_header = true")) == [(1, 2)]
    assert list(read_file("String, i32", "a;1,5\n", ', deliminator = ","')) == [("a;1", 5)]
    assert list(read_file("x: f64", 'x\n"1,200"\n', ', decimal = ","')) == [(1.2,)]
    assert list(read_file("x: i32", 'x\n"1,200"\n', ', decimal = "."')) == [(1200,)]
    assert list(read_file("String", "日本\n".encode("shift_jis"), ', encoding = "shift_jis"')) == [("日本",)]


def test_ambiguous_delimiter_is_an_error(get_read_error):
    assert "deliminator" in get_read_error("String, f64", "a;1,5\nb;2,25\n")


def test_one_column_is_not_split_at_other_separators(read_file):
    assert list(read_file("String", "a;b\nc;d\n")) == [("a;b",), ("c;d",)]


@pytest.mark.parametrize(
    "cells",
    [
        ["2030-02-05", "2030-11-28"],
        ["2030-02-05T01:00:00+01:00", "2030-11-28 00:00"],
        ["05/02/2030", "28/11/2030"],
        ["2/5/2030", "11/28/2030"],
        ["5.2.2030", "28.11.2030"],
        ["5. 2. 2030", "28. 11. 2030"],
        ["Tue 05/02/2030", "00:00 28/11/2030"],
        ["05 02 2030", "28 11 2030"],
        ["Feb 5 2030 00:00", "28-Nov-2030"],
        ["2030/02/05", "28 Nov 2030"],
        ['"February 5, 2030"', "20301128"],
    ],
)
def test_dates(read_file, cells):
    expected = [(datetime(2030, 2, 5, tzinfo=UTC),), (datetime(2030, 11, 28, tzinfo=UTC),)]
    assert list(read_file("DateTime", "\n".join(cells))) == expected


def test_ambiguous_date_error_names_date_order(read_file, get_read_error):
    for cell in ("05/02/2030", "Tue 05/02/2030", "9:30 PM 5/2/2030", "05 02 2030"):
        assert "date_order" in get_read_error("DateTime", cell)
    assert "too large" in get_read_error("DateTime", "203002051430")
    assert "ambiguous" in get_read_error("DateTime", "47519\n")
    assert read_file("DateTime", "05/02/2030 14:30\n", ', date_order = "dmy"')[0][0].month == 2


def test_an_integer_may_have_an_exponent_unless_a_spreadsheet_rounded_it(read_file, get_read_error):
    assert list(read_file("i64", "1e+05\n-2.500000000000000000e+01\n")) == [(-25,), (100_000,)]
    assert "1.23457E+11" in get_read_error("i64", "1.23457E+11\n")


def test_bool_char_symbol_wide_integer_and_duration_cells(read_file):
    big = 2**100
    content = f"TRUE,é,ripe,{big},{2**64 - 1},90m,0.1\nno,k,,-1,0,1:00:00,-inf\n"
    assert list(read_file("bool, char, Symbol, i128, u64, Duration, f32", content)) == [
        (False, "k", "", -1, 0, timedelta(hours=1), float("-inf")),
        (True, "é", "ripe", big, 2**64 - 1, timedelta(minutes=90), pytest.approx(0.1)),
    ]


def test_missing_values(read_file):
    options = ', missing = [("price", -1.0), ("name", "?")]'
    assert list(read_file(COLUMNS, "id,name,price\n1,,\n2,b,3\n", options)) == [(1, "?", -1.0), (2, "b", 3.0)]


def test_probabilities(read_file):
    tagged = read_file("i32", "0.25,1\ntrue,2\n", ", has_probability = true")
    assert tagged.probabilities() == {(1,): 0.25, (2,): 1.0}
    assert read_file("n: i32", "n,probability\n1,0.5\n").probabilities() == {(1,): 0.5}
    assert read_file("n: i32", "n,probability\n1,0.5\n", ", has_probability = false").probabilities() == {(1,): 1}


def test_keys_give_a_row_per_cell(read_file):
    content = "tint,id,size\nred,1,007\nblue,2,\n"
    assert list(read_file("i32, Symbol, String", content, ', keys = "id"')) == [
        (1, "size", "007"),
        (1, "tint", "red"),
        (2, "size", ""),
        (2, "tint", "blue"),
    ]
    assert len(read_file("i32, Symbol, String", content, ', keys = ["id"], fields = ["tint"]')) == 2


def test_row_numbers_keep_equal_rows_apart(read_file, tmp_path):
    content = "Sales\n\nday,v\nmon,4\n\nmon,4\n"
    numbered = read_file("n: usize, day: String, v: i32", content, ", row_number = true")
    assert list(numbered) == [(1, "mon", 4), (2, "mon", 4)]
    total = f'@file("{tmp_path}/data.csv") type r(day: String, v: i32)\nrel t = sum(v: r(_, v))'
    with pytest.raises(neurodl.Error, match="row_number"):
        neurodl.compile(total).run()


@pytest.mark.parametrize("name", ["a", "z"])
def test_on_error_reads_the_file_once(tmp_path, monkeypatch, name):
    (tmp_path / "d.csv").write_text("1\nx\n")
    monkeypatch.setattr(source, "read_grid", read_grid := Mock(wraps=source.read_grid))
    result = neurodl.compile(f'@file("{tmp_path}/d.csv", on_error = "{name}") type r(i32) query r query {name}').run()
    assert (len(result["r"]), len(result[name]), read_grid.call_count) == (1, 1, 1)


def test_on_error_collects_invalid_rows(tmp_path):
    (tmp_path / "d.csv").write_text("n,v\n1,2\nx,3\n4\n5,6\n")
    program = f'@file("{tmp_path}/d.csv", on_error = "bad") type r(n: i32, v: i32)\nquery r\nquery bad'
    result = neurodl.compile(program).run()
    assert list(result["r"]) == [(1, 2), (5, 6)]
    assert [location.partition(", ")[2] for location, _ in result["bad"]] == ["row 3, column `n`", "row 4"]


@pytest.mark.parametrize("content", ["", "\n", "id,name,price", "id,name,price\n"])
def test_a_file_with_no_rows(read_file, content):
    assert len(read_file(COLUMNS, content)) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("headr = true", "header"),
        ('deliminator = "ab"', "one ASCII character"),
        ('fields = ["a"]', "fields"),
        ('keys = "a"', "Symbol"),
        ('encoding = "klingon"', "encoding"),
        ('missing = [("c", 1)]', "not a column"),
        ('missing = [("b", "none")]', "does not fit"),
        ("row_number = true", "integer"),
    ],
)
def test_bad_options_are_compile_errors(options, expected):
    with pytest.raises(neurodl.CompileError, match=expected):
        neurodl.compile(f'@file("x.csv", {options}) type r(a: String, b: i32)')
