"""`order by` and `limit`, against DuckDB and through every output; assertions and modules from Python."""

import csv
import json
import pickle
import random
import re

import duckdb
import pyarrow as pa
import pyarrow.parquet
import pytest
from python_calamine import CalamineWorkbook

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.testing import FakeModel

RANKING = """
type zeta(name: String, total: i32)
rel zeta = {("ann", 2), ("bo", 9), ("cy", 5), ("di", 1)}
rel alpha(1)
query zeta order by total desc limit 3
query alpha
"""


@pytest.mark.parametrize("seed", range(25))
def test_order_and_limit_agree_with_duckdb(seed):
    rng = random.Random(seed)
    domains = {
        "a": [None, -(2**63), 2**63 - 1, 0, -1, 7],
        "b": [None, "", "é", "Z", "😀", "￮", *(f"t{number}" for number in range(rng.choice([1, 200])))],
        "c": [-1.5, 0.0, 1e300, float("-inf"), 2.25],
        "d": [None, True, False],
    }
    rows = list({tuple(map(rng.choice, domains.values())): None for _ in range(400)})
    names = rng.sample(list(domains), rng.randint(1, 3))
    keys = [name + rng.choice(["", " asc", " desc"]) + rng.choice(["", "", " nulls first"]) for name in names]
    limit = rng.choice(["", " limit 1", " limit 4", " limit 90"])
    source = f"type t(a: i64?, b: String?, c: f64, d: bool?)\nquery t order by {', '.join(keys)}{limit}"
    table = duckdb.from_arrow(pa.table(list(zip(*rows, strict=True)), list(domains)))
    expected = table.query("t", f"from t order by {', '.join(keys)}, a, b, c, d{limit}").fetchall()
    assert list(neurodl.compile(source).run({"t": rows})["t"]) == expected


def test_every_output_keeps_the_order(tmp_path):
    result, expected = neurodl.compile(RANKING).run(), ["bo", "cy", "ann"]
    for extension in ("csv", "parquet", "jsonl"):
        result.save(tmp_path / f"out.{extension}", "zeta")
    for relation in (result["zeta"], pickle.loads(pickle.dumps(result))["zeta"]):
        assert [name for name, _ in relation] == list(relation.to_pandas()["name"]) == expected
    assert [row["name"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())] == expected
    assert [json.loads(line)["name"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["name"].to_pylist() == expected
    for format_ in ("text", "table", "json"):
        assert re.findall(r"\b(ann|bo|cy|di)\b", result.render(format_)) == expected


def test_sheets_and_sections_follow_the_queries(tmp_path):
    result = neurodl.compile(RANKING).run(output=tmp_path / "out.xlsx", title="<Sales>")
    workbook, page = CalamineWorkbook.from_path(tmp_path / "out.xlsx"), result.render("html")
    assert workbook.sheet_names == re.findall(r"<h2>(\w+)", page) == ["zeta", "alpha"]
    assert [row[0] for row in workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()] == [
        "name",
        "bo",
        "cy",
        "ann",
    ]
    assert "<h1>&lt;Sales&gt;</h1>" in page
    assert list(result) == ["alpha", "zeta"]


def test_an_evaluation_scores_the_rows_beyond_a_limit():
    program = neurodl.compile("rel hit = {1, 2, 3}\nquery hit order by column1 desc limit 1")
    assert list(program.run(query="hit")["hit"]) == [(3,)]
    assert neurodl.evaluate_relations(program, {"hit": [1, 2, 3]})["hit"]["recall"] == 1


def test_a_module_has_gradients_for_the_rows_beyond_a_limit():
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("neurodl.nn")
    source = "type x(f64)\nrel m = median(v: x(v))\nquery m order by v limit 1"
    module = nn.Module(source, inputs={"x": nn.AnyOf([1.0, 3.0, 8.0])}, outputs={"m": [2.0, 3.0]})
    probabilities = torch.tensor([[0.5, 0.4, 0.8]], dtype=torch.float64, requires_grad=True)
    assert module(x=probabilities)[0].tolist() == pytest.approx([0.04, 0.2])
    assert torch.autograd.gradcheck(lambda x: module(x=x), probabilities)


def test_a_limit_without_an_order_selects_the_rows_of_any():
    program = neurodl.compile("rel picked = any<3>(x, y: t(x, y))\nquery picked\nquery t limit 3")
    rows = [(f"k{number % 7}", number) for number in range(50)]
    results = [program.run({"t": rows[::step]}, seed=seed) for seed, step in ((1, 1), (1, -1), (2, 1))]
    assert all(list(result["t"]) == list(result["picked"]) for result in results)
    assert list(results[0]["t"]) == list(results[1]["t"]) != list(results[2]["t"])


@pytest.mark.parametrize("provenance", ["exact", "minmaxprob", "addmultprob", "topkproofs", "sample"])
def test_probabilities_order_rows_and_violate_assertions(provenance):
    source = "rel p = {0.6::1, 0.9::2, 0.3::3}\nquery p order by probability desc limit 2\n"
    assert list(neurodl.compile(source + "assert not p(4)").run(provenance=provenance)["p"]) == [(2,), (1,)]
    with pytest.raises(neurodl.DataError, match=r"x = 3 with probability 0\.[23]"):
        neurodl.compile(source + "assert p(x) implies x < 3").run(provenance=provenance)


def test_a_false_assertion_writes_nothing_and_can_be_explained(tmp_path, capfd):
    (path := tmp_path / "p.ndl").write_text("rel a(1)\nrel bad(x) = a(x)\nassert not bad(_)\nquery a")
    assert execute_command(["run", str(path), "--output", str(tmp_path / "a.csv")]) == 1
    assert not (tmp_path / "a.csv").exists()
    assert execute_command(["why", str(path), "bad(1)"]) == 0
    assert "a(1)" in capfd.readouterr().out


def test_a_false_assertion_stops_the_run_before_a_query_calls_a_model():
    source = '@gpt("{{t}}?") type good(bound t: String)\nrel a(t) = z(t) and good(t)\nquery a\nassert not z("")'
    with pytest.raises(neurodl.DataError, match="assertion failed"):
        neurodl.compile(source).run({"z": ["", "x"]}, model=(model := FakeModel({}, default=True)))
    assert not model.calls


def test_a_module_has_qualified_names_in_python(tmp_path):
    (tmp_path / "m.ndl").write_text(
        'type text(String)\nrel label = {"cat", "dog"}\n'
        '@gpt("{{t}}: {{kind}}", choices = "label", decide = true) type kind(bound t: String, free kind: String)\n'
        "rel sorted(t, k) = text(t) and kind(t, k)"
    )
    (tmp_path / "main.ndl").write_text('import "m.ndl" as m\nrel label("fish")\nquery m.sorted')
    result = neurodl.load(tmp_path / "main.ndl").run({"m.text": ["woof"]}, model={"m.kind": FakeModel({"woof": "dog"})})
    assert list(result["m.sorted"]) == [("woof", "dog")]
    assert "m.ndl:4" in str(result.why('m.sorted("woof", _)'))
