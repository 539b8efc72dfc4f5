"""The content of each output format, and round trips through the readers."""

import io
import json
import os
import stat
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as parquet
import pytest
from python_calamine import CalamineWorkbook

import neurodl
from neurodl.columns.table import Table
from neurodl.foreign.attribute import Column
from neurodl.io.write import WriteOptions, write_outputs
from neurodl.io.write.atomic_files import open_output
from neurodl.io.write.output import INTERVAL_TAG_DTYPE, TagSpec
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import Type

PROGRAM = """
type Size = SMALL | LARGE
type box(label: String, size: Size)
rel box = {("b", LARGE), ("a", SMALL)}
rel 0.123456789::wet("a")
rel damp(thing) = wet(thing)
"""
EXTENSIONS = ["csv", "tsv", "csv.gz", "json", "jsonl", "parquet", "xlsx"]
TEXTS = ["", " ", "007", "=1+1", "'=1", "-x", "'q", 'a "b", c', "1;2", "x\ny", "\tz", "é😀", "<r>x</r>", "x" * 99]


def render_query(query, format_, **options):
    return neurodl.compile(PROGRAM, query=query, **options).run().render(format_)


def read_first_sheet(workbook):
    book = CalamineWorkbook.from_filelike(io.BytesIO(workbook))
    return book.get_sheet_by_index(0, load_merged_cells=False).to_python()


def test_text():
    assert render_query(["damp", "box"], "text") == 'box: {("a", 0), ("b", 1)}\ndamp: {0.123457::("a")}\n'
    assert render_query("damp", "text", provenance="unit") == 'damp: {("a")}\n'
    assert render_query("box", "text", provenance="tropical") == 'box: {0::("a", 0), 0::("b", 1)}\n'


def test_json():
    assert json.loads(render_query(["damp", "box", 'wet("z")'], "json")) == {
        "box": [{"tuple": ["a", 0], "probability": 1.0}, {"tuple": ["b", 1], "probability": 1.0}],
        "damp": [{"tuple": ["a"], "probability": 0.123456789}],
        'wet("z")': [],
    }
    assert json.loads(render_query("damp", "json", provenance="unit")) == {"damp": [{"tuple": ["a"]}]}


def test_json_values():
    source = """rel r(s"a", 'b', t"2030-01-02 03:04:05", -1.0 / 0.0, true, 2.0, d"1h", 0.1 as f32)  rel e()"""
    rows = json.loads(neurodl.compile(source).run().render("json"))
    assert rows["r"][0]["tuple"] == ["a", "b", "2030-01-02T03:04:05+00:00", "-inf", True, 2.0, "PT3600S", 0.1]
    assert rows["e"] == [{"tuple": [], "probability": 1.0}]


def test_tables_have_headings_and_enum_names():
    assert render_query("box", "csv") == "label,size\na,SMALL\nb,LARGE\n"
    assert render_query("damp", "csv") == "thing,probability\na,0.123456789\n"
    assert json.loads(render_query("damp", "jsonl")) == {"thing": "a", "probability": 0.123456789}
    assert render_query("box", "table").split() == "box: 2 rows label size ───── ───── a SMALL b LARGE".split()  # noqa: SIM905
    assert "0.123457" in render_query("damp", "table")
    assert "█" in render_query("damp", "table")


def test_long_table_is_truncated_with_a_row_count():
    table = neurodl.compile("rel n(x) = x in 0..1500").run().render("table")
    assert "1,500 rows" in table
    assert "1,460 more" in table
    assert len(table.splitlines()) == 44


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_type_round_trips(tmp_path, extension):
    program = neurodl.compile(
        "type Size = SMALL | LARGE\n"
        "type r(t: String, n: i64, x: f64, y: f32, b: bool, s: Size, w: DateTime, d: Duration, h: u128, c: char)"
    )
    timestamps = [datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC), datetime(1700, 1, 1, 0, 0, 0, 7, tzinfo=UTC)]
    durations = [timedelta(days=-1, seconds=5), neurodl.Duration(3)]
    floats = [0.1 + 0.2, float("inf"), -1e-30, 1.234]
    rows = [
        (
            text,
            -(7**n) * 10**7,
            floats[n % 4],
            n / 10,
            n % 2 == 0,
            n % 2,
            timestamps[n % 2],
            durations[n % 2],
            900**n,
            "=",
        )
        for n, text in enumerate(TEXTS)
    ]
    original = program.run({"r": neurodl.Facts(rows, np.linspace(0.01, 1, len(rows)))})
    original.save(tmp_path / f"r.{extension}")
    assert program.run({"r": tmp_path / f"r.{extension}"})["r"].probabilities() == original["r"].probabilities()


@pytest.mark.parametrize("extension", [*EXTENSIONS, "xlsx.gz"])
@pytest.mark.parametrize("arrays", [[[0.1, 2], [3]], [[[1, 2], [3, 4.5]], [[5.5]]], [[0.5], [[0.5]]]])
def test_tensors_round_trip(tmp_path, extension, arrays):
    program = neurodl.compile("type r(n: i32, t: Tensor)")
    arrays = [np.array(array, dtype=np.float32) for array in arrays]
    program.run({"r": enumerate(arrays)}, output=tmp_path / f"r.{extension}")
    restored = [tensor.array for _, tensor in program.run({"r": tmp_path / f"r.{extension}"})["r"]]
    assert [array.tolist() for array in restored] == [array.tolist() for array in arrays]
    assert (restored[0].dtype == np.float32) == (extension == "parquet" and arrays[0].ndim == arrays[1].ndim)


def test_infinity_in_a_tensor_is_a_json_string():
    result = neurodl.compile("type r(Tensor)").run({"r": [np.array([0.5, -np.inf])]})
    assert json.loads(result.render("json"))["r"][0]["tuple"] == [[0.5, "-inf"]]


@pytest.mark.parametrize("extension", ["csv", "json", "jsonl", "parquet"])
@pytest.mark.parametrize("rows", [[], TEXTS])
def test_one_unnamed_column_round_trips(tmp_path, extension, rows):
    program = neurodl.compile("type r(String)")
    program.run({"r": rows}, output=tmp_path / f"r.{extension}")
    assert [text for (text,) in program.run({"r": tmp_path / f"r.{extension}"})["r"]] == sorted(rows)


def test_formulas_stay_text(tmp_path):
    program = neurodl.compile("type r(t: String, n: i32)")
    facts = {"r": [("=A1", -1), ("@x", 2)]}
    assert program.run(facts).render("csv") == "t,n\n'=A1,-1\n'@x,2\n"
    assert program.run(facts, raw_csv=True).render("csv") == "t,n\n=A1,-1\n@x,2\n"
    program.run(facts, output=[tmp_path / "r.csv", tmp_path / "r.xlsx"])
    assert program.run({"r": tmp_path / "r.csv"}, raw_csv=True)["r"][0] == ("'=A1", -1)
    assert read_first_sheet((tmp_path / "r.xlsx").read_bytes())[1] == ["=A1", -1]


@pytest.mark.parametrize("format_", ["text", "table", "json", "jsonl", "csv"])
def test_data_cannot_control_a_terminal(format_):
    relation = neurodl.compile("type r(String)").run({"r": ["\x1b[2J\x9b\u202e\x07"]})["r"]
    stream = io.BytesIO()
    write_outputs(format_, [relation], stream, WriteOptions(is_terminal=True))
    assert stream.getvalue().decode().replace("\n", "").isprintable()


def test_data_is_not_markup_in_a_notebook():
    html = neurodl.compile('rel r("<b>x")').run()._repr_html_()
    assert "<td>&lt;b&gt;x</td>" in html


def test_intervals_in_every_format(tmp_path):
    tags = np.array([(0.5, 0.5, 0.5), (np.nan, 0.1234567, 0.2000001), (0.3, 0.25, 0.35)], dtype=INTERVAL_TAG_DTYPE)
    table = Table([np.arange(3)], 3, tags)
    relation = neurodl.Relation("r", (Column("n", Type.I32),), table, ValueDictionary(), TagSpec("probability"))

    def write_bytes(format_):
        write_outputs(format_, [relation], stream := io.BytesIO(), WriteOptions())
        return stream.getvalue()

    assert write_bytes("text") == b"r: {0.5::(0), [0.123456, 0.200001]::(1), 0.3 [0.25, 0.35]::(2)}\n"
    assert b"[0.123456, 0.200001]" in write_bytes("table")
    assert json.loads(write_bytes("json"))["r"] == [
        {"tuple": [0], "probability": 0.5},
        {"tuple": [1], "lower": 0.1234567, "upper": 0.2000001},
        {"tuple": [2], "probability": 0.3, "lower": 0.25, "upper": 0.35},
    ]
    bounded = {"n": 1, "lower": 0.1234567, "upper": 0.2000001}
    assert json.loads(write_bytes("jsonl").splitlines()[1]) == bounded
    assert write_bytes("csv").splitlines()[::2] == [b"n,probability,lower,upper", b"1,,0.1234567,0.2000001"]
    assert parquet.read_table(io.BytesIO(write_bytes("parquet"))).to_pylist()[1] == bounded | {"probability": None}
    assert read_first_sheet(write_bytes("xlsx"))[2] == [1, "", 0.1234567, 0.2000001]
    assert relation.bounds()[(1,)] == (0.1234567, 0.2000001)
    with pytest.raises(neurodl.Error, match="bounds"):
        relation.probabilities()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.csv"
    path.write_text("old")
    path.chmod(0o600)
    with pytest.raises(KeyboardInterrupt), open_output(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with open_output(path) as stream:
        stream.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("format_", ["csv", "parquet", "xlsx"])
def test_a_full_disk(format_):
    with pytest.raises(neurodl.DataError, match="No space left"):
        neurodl.compile("rel r(1)").run(output="/dev/full", format=format_)


@pytest.mark.skipif(not os.path.exists("/dev/fd"), reason="needs /dev/fd")
def test_output_to_a_file_descriptor_appends(tmp_path):
    with open(tmp_path / "log", "a") as log:
        print("before", file=log, flush=True)
        neurodl.compile("rel r(1)").run(output=f"/dev/fd/{log.fileno()}", format="text")
    assert (tmp_path / "log").read_text() == "before\nr: {(1)}\n"


def test_sheet_accepts_a_reserved_name_and_surrogates(tmp_path):
    neurodl.compile("type history(String)").run({"history": ["caf\udce9"]}, output=tmp_path / "r.xlsx")
    assert read_first_sheet((tmp_path / "r.xlsx").read_bytes())[1] == ["caf\\udce9"]
    assert CalamineWorkbook.from_path(tmp_path / "r.xlsx").sheet_names == ["history (1)"]


def test_text_too_long_for_a_sheet_is_an_error(tmp_path):
    with pytest.raises(neurodl.DataError, match="32,767"):
        neurodl.compile("type r(String)").run({"r": ["x" * 40_000]}, output=tmp_path / "r.xlsx")
    assert not list(tmp_path.iterdir())
