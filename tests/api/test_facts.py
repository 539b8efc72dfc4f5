"""Facts from Python: every accepted container type, type inference, probabilities and invalid input."""

from collections import OrderedDict, deque
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import neurodl
from neurodl import Facts

ROWS = [(1, "a", 0.5), (2, "b", 3.0)]
COLUMNS = {"weight": [0.5, 3.0], "extra": [None, None], "ID": [1, 2], "name": ["a", "b"]}


def load_relation(columns, facts):
    return neurodl.compile(f"type r({columns})").run({"r": facts})["r"]


@pytest.mark.parametrize(
    "facts",
    [
        lambda: ROWS,
        lambda: map(list, ROWS),
        lambda: set(ROWS),
        lambda: [{"name": name, "id": id_, "weight": weight} for id_, name, weight in ROWS],
        lambda: [OrderedDict(id=id_, name=name, weight=weight) for id_, name, weight in ROWS],
        lambda: map(deque, ROWS),
        lambda: COLUMNS,
        lambda: np.array(ROWS, dtype=object),
        lambda: np.array(ROWS, dtype="i2,U3,f4"),
        lambda: pd.DataFrame(COLUMNS),
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(COLUMNS).astype({"name": "category", "ID": "Int64"}),
        lambda: pd.DataFrame(COLUMNS).astype({"name": object}),
        lambda: pd.DataFrame(COLUMNS).astype({"ID": "Sparse[int]"}),
        lambda: pd.DataFrame(COLUMNS).set_index("name"),
        lambda: pd.DataFrame(COLUMNS).groupby(["ID", "name"])["weight"].sum(),
        lambda: pd.DataFrame(ROWS).rename_axis("line"),
        lambda: pl.DataFrame(COLUMNS),
        lambda: pl.LazyFrame(COLUMNS).cast({"name": pl.Categorical}),
        lambda: pa.table(COLUMNS),
        lambda: pa.concat_tables([pa.table(COLUMNS)] * 2).slice(1, 2),
    ],
)
def test_every_table_type_is_accepted(facts):
    assert list(load_relation("id: i32, name: String, weight: f64", facts())) == ROWS


@pytest.mark.parametrize("convert", [list, iter, np.array, pd.Series, pl.Series, pa.array])
def test_scalars_are_rows_of_one_column(convert):
    assert list(load_relation("u8", convert([3, 1]))) == [(1,), (3,)]
    assert list(load_relation("String", convert(["b", "a"]))) == [("a",), ("b",)]


@pytest.mark.parametrize("empty_table", [pd.DataFrame([]), pl.DataFrame(), {}, Facts(pd.DataFrame(), "p", "id")])
def test_an_empty_table_without_columns_is_accepted(empty_table):
    assert len(load_relation("id: i32, name: String", empty_table)) == 0


def test_a_vector_column_keeps_its_dtype():
    original = load_relation("i32, Tensor", pl.DataFrame({"n": [0, 1], "v": np.eye(2, dtype=np.float32)}))
    assert original[0][1] == neurodl.Tensor(np.array([1, 0], dtype=np.float32))
    assert list(load_relation("i32, Tensor", original.to_polars())) == list(original)


def test_arrays_images_and_paths_as_tensors(tmp_path):
    assert sorted(tensor.array.tolist() for (tensor,) in load_relation("Tensor", np.eye(2))) == [[0, 1], [1, 0]]
    source_image = Image.new("RGB", (4, 2), "blue")
    source_image.save(tmp_path / "p.png")
    rows = load_relation("i32, Tensor", [(0, source_image), (1, tmp_path / "p.png")])
    assert [image.array.shape for _, image in rows] == [(2, 4, 3)] * 2
    assert len(load_relation("Tensor", source_image)) == 1


def test_a_result_does_not_change_with_its_input():
    array = np.array([[1, 2**40]])
    relation = load_relation("i64, i64", array)
    array[:] = 0
    assert list(relation) == [(1, 2**40)]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ([(1, "a"), (2,)], "row 1: the relation has 2 columns"),
        ([(1, "a"), ("2", "b")], "row 1, column `id`: expected i32"),
        ([(2**31, "a")], "range"),
        (pd.DataFrame({"id": [1, 2], "name": ["a", None]}), "row 1, column `name`.*missing"),
        (pl.DataFrame({"id": [1, None], "name": ["a", "b"]}), "row 1, column `id`.*missing"),
        (pd.DataFrame({"name": ["a"], "key": [1]}), r"\(name, key\), but the relation has \(id, name\)"),
        (pd.DataFrame({"id": [1, 2], "name": pd.Categorical(["a", 1])}), "row 1, column `name`"),
        (pd.DataFrame({"id": pd.period_range("2030", periods=1, freq="D"), "name": "a"}), "expected i32"),
        ([np.array(1)], "row 0: the relation has 2 columns"),
        ([{"key": 1, "label": "a"}], r"\(key, label\), but the relation has \(id, name\)"),
        (7, "list of rows"),
        (Facts([(1, "a")], [0.5, 0.5]), "2 probabilities"),
        (Facts([(1, "a")], [float("nan")]), "missing"),
        (Facts([(1, "a")], [1.5]), "1.5"),
        (Facts([(1, "a")], [0.5], exclusive_by="nam"), "did you mean `name`"),
    ],
)
def test_invalid_facts_are_rejected(facts, message):
    with pytest.raises(neurodl.Error, match=message):
        load_relation("id: i32, name: String", facts)


def test_column_types_are_inferred_from_facts():
    program = neurodl.compile("rel both(x) = a(x) and b(x)\nquery both")
    assert list(program.run({"a": ["p", "q"], "b": ["q"]})["both"]) == [("q",)]
    assert list(program.run({"a": [1, 2**40], "b": np.array([2**40])})["both"]) == [(2**40,)]
    assert list(program.run({"a": [1, 2], "b": [2.0, 2.5]})["both"]) == [(2.0,)]
    assert list(program.run({"a": [], "b": ["q"]})["both"]) == []
    assert list(program.run({"a": [1, 2], "b": np.array([2], dtype=np.uint64)})["both"]) == [(2,)]


def test_integers_that_are_added_to_floats_become_floats():
    program = neurodl.compile("rel total(x + y) = a(x) and b(y)")
    assert list(program.run({"a": [1], "b": [2.5]})["total"]) == [(3.5,)]


@pytest.mark.parametrize(("keys", "expected"), [(None, 0.7), ("id", 0.9), ([0], 0.9), ((), 0.9), ("name", 0.7)])
def test_uncertain_facts(keys, expected):
    program = neurodl.compile("type r(id: i32, name: String)\nrel some() = r(_, _)")
    frame = pd.DataFrame({"id": [1, 1], "p": [0.5, 0.4], "name": ["a", "b"]})
    for facts in (Facts([(1, "a"), (1, "b")], iter([0.5, 0.4]), keys), Facts(frame, "p", exclusive_by=keys)):
        assert program.run({"r": facts})["some"].probabilities() == {(): pytest.approx(expected)}


@pytest.mark.parametrize("method", ["to_pandas", "to_polars", "to_arrow"])
def test_dataframes_round_trip(method):
    program = neurodl.compile("type Size = S | L\ntype r(t: String, n: u64, s: Size, w: DateTime, b: bool)")
    rows = [
        ("a", 2**63, 1, datetime(2030, 1, 2, tzinfo=UTC), True),
        ("b", 0, 0, datetime(1500, 1, 1, tzinfo=UTC), False),
    ]
    original = program.run({"r": Facts(rows, [0.25, None])})["r"]
    frame = getattr(original, method)()
    assert pa.table(frame).column_names == ["t", "n", "s", "w", "b", "probability"]
    assert pa.table(frame)["s"].to_pylist() == ["L", "S"]
    reloaded = program.run({"r": Facts(frame, "probability")})["r"]
    assert reloaded.probabilities() == dict(zip(rows, [0.25, 1], strict=True))


def test_to_numpy():
    assert load_relation("i32, u8", [(1, 2)]).to_numpy().dtype == np.int64
    assert load_relation("i64, f64, String", [(2**60 + 1, 0.5, "a")]).to_numpy().tolist() == [[2**60 + 1, 0.5, "a"]]
    assert load_relation("i32, i32", []).to_numpy().shape == (0, 2)


def to_dicts(relation):
    return iter(relation.to_arrow().to_pylist())


@pytest.mark.parametrize(
    "convert", [lambda rows: rows, neurodl.Relation.to_pandas, neurodl.Relation.to_arrow, to_dicts]
)
@pytest.mark.parametrize("columns", ["i32", "n: i32"])
def test_an_uncertain_result_stays_uncertain_as_facts(convert, columns):
    previous_result = neurodl.compile("type u(n: i32)  rel u = {0.25::1, 2}").run()["u"]
    assert load_relation(columns, convert(previous_result)).probabilities() == {(1,): 0.25, (2,): 1.0}


def test_a_declared_column_named_probability_is_data():
    table = {"n": [1], "probability": [0.25], "remark": ["x"]}
    assert load_relation("n: i32, probability: f64", table).probabilities() == {(1, 0.25): 1.0}
    assert load_relation("n: i32", table).probabilities() == {(1,): 1.0}


def test_a_null_that_makes_a_column_float_is_reported_as_missing():
    with pytest.raises(neurodl.DataError, match=r"row 1, .* missing"):
        load_relation("n: i32", pd.DataFrame({"n": [7, None]}))
