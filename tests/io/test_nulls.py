"""Nullable columns in every file format, in dataframes and in Python rows."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import neurodl
from neurodl.io.read.formats import json as json_reader

DECLARATION = """
type Size = SMALL | NA
type r(id: i32, n: i64?, x: f32?, s: String?, b: bool?, t: DateTime?, d: Duration?, c: char?, e: Size?, w: i128?)
"""
ROWS = [
    (1, 2**62 + 1, 0.5, "NA", True, datetime(2029, 1, 2, tzinfo=UTC), timedelta(days=1), "c", 1, 2**100),
    (2, *[None] * 9),
    (3, 0, 0.0, "x" * 99, False, datetime(1970, 1, 1, tzinfo=UTC), timedelta(0), "0", 0, 0),
]


def load_rows(columns, rows):
    return neurodl.compile(f"type r({columns})").run({"r": rows})["r"]


@pytest.fixture
def read_text(tmp_path):
    def read_text(columns, text, options="", name="data.csv"):
        (path := tmp_path / name).write_text(text)
        return list(neurodl.compile(f'@file("{path}"{options}) type r({columns})').run()["r"])

    return read_text


@pytest.mark.parametrize("rows", [ROWS, ROWS[1:2]], ids=["mixed", "only_nulls"])
@pytest.mark.parametrize("extension", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_files_round_trip(extension, rows, tmp_path):
    program, path = neurodl.compile(DECLARATION), tmp_path / f"r.{extension}"
    program.run({"r": rows}).save(path)
    assert list(program.run({"r": path})["r"]) == rows


@pytest.mark.parametrize("method", ["to_pandas", "to_polars", "to_arrow", "to_numpy", "__iter__"])
def test_dataframes_round_trip(method):
    program = neurodl.compile(DECLARATION.replace(", w: i128?", ""))
    rows = [row[:-1] for row in ROWS]
    assert list(program.run({"r": getattr(program.run({"r": rows})["r"], method)()})["r"]) == rows


def test_written_forms():
    result = neurodl.compile("type r(a: i32?, s: String?, x: f64?)").run({"r": [(None,) * 3, (1, "", -2.5)]})
    assert result.render("text") == 'r: {(1, "", -2.5), (null, null, null)}\n'
    assert result.render("csv") == 'a,s,x\n1,"",-2.5\n,,\n'
    assert json.loads(result.render("jsonl").splitlines()[1]) == {"a": None, "s": None, "x": None}
    assert result.render("table").splitlines()[-1] == ""
    assert ">0<" not in result.render("html").replace('data-rank="0"', "")
    assert result["r"].to_pandas()["a"].dtype == "Int32"


@pytest.mark.parametrize("rows", [[("", "a"), (None, None)], [("a",), (None,)]], ids=["two_columns", "one_column"])
def test_csv_keeps_a_row_of_nulls(rows, tmp_path):
    program = neurodl.compile(f"type r({', '.join(['a: String?', 'b: String?'][: len(rows[0])])})")
    program.run({"r": rows}).save(tmp_path / "r.csv")
    assert list(program.run({"r": tmp_path / "r.csv"})["r"]) == rows


@pytest.mark.parametrize("cell", ["", '""', "NA", "n/a", "NaN", "NULL", " N/a "])
@pytest.mark.parametrize(
    ("type_name", "value"), [("i32", "7"), ("f64", "1.5"), ("bool", "no"), ("DateTime", "2029-01-02")]
)
def test_null_texts(read_text, type_name, value, cell):
    rows = read_text(f"id: i32, x: {type_name}?, s: String?", f"id,x,s\n1,{value},\n2,{cell},NA\n")
    assert [(row[1] is None, row[2]) for row in rows] == [(False, None), (True, "NA")]


def test_a_file_that_quotes_every_cell(read_text):
    assert read_text("a: i32, s: String?", '"a","s"\n"1",""\n') == [(1, None)]


def test_file_options(read_text):
    assert read_text("a: i32?, b: i32?", "a,b\n,NA\n", ', missing = [("b", 4)]') == [(None, 4)]
    assert read_text("n: i32, a: i32?, b: i32", "a,b\n,1\n", ", row_number = true") == [(1, None, 1)]
    rows = read_text("k: i32?, Symbol, String?", "k,p,q\n,x,\n", ', keys = "k"')
    assert rows == [(None, "p", "x"), (None, "q", None)]


@pytest.mark.parametrize("cell", ["", "NA"])
def test_the_error_for_a_plain_number_names_the_nullable_type(read_text, cell):
    with pytest.raises(neurodl.DataError, match=r"row 3, column `x`.*`f64\?`"):
        read_text("id: i32, x: f64", f"id,x\n1,2\n2,{cell}\n")


@pytest.mark.parametrize("min_arrow_bytes", [0, 1 << 30])
def test_json_distinguishes_a_null_from_an_absent_key(read_text, min_arrow_bytes, monkeypatch):
    monkeypatch.setattr(json_reader, "_MIN_ARROW_BYTES", min_arrow_bytes)
    absent = '{"a": 1, "s": "x"}\n{"a": 2}\n'
    null = absent + '{"a": 3, "s": null}\n'
    assert read_text("a: i32, s: String", absent, name="r.jsonl") == [(1, "x"), (2, "")]
    assert read_text("a: i32, s: String?", null, name="r.jsonl") == [(1, "x"), (2, None), (3, None)]
    assert read_text("a: i32, s: String", null, ', missing = [("s", "")]', "r.jsonl")[2] == (3, "")
    with pytest.raises(neurodl.DataError, match=r"row 3, column `s`.*`String\?`"):
        read_text("a: i32, s: String", null, name="r.jsonl")


def create_source(kind, directory):
    table = pa.table({"a": [1, 2], "s": ["", None]})
    path = directory / f"r.{kind}"
    if kind == "parquet":
        parquet.write_table(table, path)
    elif kind in ("sqlite", "duckdb"):
        with closing((sqlite3 if kind == "sqlite" else duckdb).connect(path)) as connection:
            connection.execute("create table r as select 1 as a, '' as s union all select 2, null")
    else:
        return {"arrow": table, "pandas": table.to_pandas(), "polars": pl.DataFrame(table), "dicts": table.to_pylist()}[
            kind
        ]
    return path


@pytest.mark.parametrize("kind", ["parquet", "sqlite", "duckdb", "arrow", "pandas", "polars", "dicts"])
def test_a_null_needs_a_nullable_string_column(kind, tmp_path):
    source = create_source(kind, tmp_path)
    assert list(load_rows("a: i32, s: String?", source)) == [(1, ""), (2, None)]
    with pytest.raises(neurodl.DataError, match=r"column `s`.*`String\?`"):
        load_rows("a: i32, s: String", source)


def test_python_values():
    assert list(load_rows("i32?", pd.Series([2, None]))) == [(2,), (None,)]
    assert list(load_rows("f64?", [np.nan, pd.NA, None, 0])) == [(0.0,), (None,)]
    assert list(load_rows("a: i32, b: i32?", [{"a": 1}, {"a": 2, "b": 3}])) == [(1, None), (2, 3)]
    with pytest.raises(neurodl.DataError, match=r"row 2, column 0: expected i32, but got 'x'"):
        load_rows("i32?", [None, 1, "x"])


def test_tensors():
    relation = load_rows("id: i32, v: Tensor?", [(1, np.ones((1, 2), np.float32)), (2, None)])
    assert relation.to_arrow()["v"].to_pylist() == [[[1.0, 1.0]], None]
    assert relation[1] == (2, None)


def test_a_null_key_is_its_own_exclusion_group():
    facts = neurodl.Facts([(0, 1), (None, 2)], 0.6, exclusive_by="key")
    result = neurodl.compile("type r(key: i32?, x: i32) rel both() = r(_, 1) and r(_, 2)").run({"r": facts})
    assert result["both"].probabilities() == {(): pytest.approx(0.36)}
