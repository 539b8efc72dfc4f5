"""Arrow and pandas types, from Parquet files and from Python."""

import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

import neurodl


@pytest.fixture(params=["parquet", "python"])
def read_table(request, tmp_path):
    """Return a function that gives the rows of a dataframe or an Arrow table, by either route."""

    def read_rows(columns, table):
        if request.param == "parquet":
            parquet.write_table(pa.table(table), tmp_path / "d.parquet")
            table = tmp_path / "d.parquet"
        return list(neurodl.compile(f"type r({columns})").run({"r": table})["r"])

    return read_rows


@pytest.mark.parametrize("store_schema", [True, False])
def test_int96_timestamps(read_file, tmp_path, store_schema):
    times = [datetime(1, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    table = pa.table({"far": times, "near": pa.array([1, 2], pa.timestamp("ns"))})
    parquet.write_table(table, tmp_path / "d.parquet", use_deprecated_int96_timestamps=True, store_schema=store_schema)
    assert list(read_file("far: DateTime", None, name="d.parquet")) == [(time,) for time in times]
    assert len(read_file("near: DateTime", None, name="d.parquet")) == 2


def test_a_double_beyond_2_to_the_53_is_not_an_integer(read_table):
    with pytest.raises(neurodl.DataError, match="column `n`"):
        read_table("n: i64", pa.table({"n": [4.9e18 + 1024]}))


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        (pd.Period("2029-03", "M"), (2029, 3, 1)),
        (pd.Period("2029Q1", "Q-MAR"), (2028, 4, 1)),
        (pd.Period("2029", "Y"), (2029, 1, 1)),
        (pd.Period("2029-01-03", "W"), (2029, 1, 1)),
        (pd.Period("9999-12-31", "D"), (9999, 12, 31)),
    ],
)
def test_a_period_is_its_start(read_table, period, expected):
    frame = pd.DataFrame({"p": [period], "n": [1]})
    for table in (frame, frame.set_index("p"), pa.table(frame)):
        assert read_table("p: DateTime", table) == [(datetime(*expected, tzinfo=UTC),)]


def test_a_period_in_a_process_that_has_not_imported_pandas(tmp_path):
    pd.DataFrame({"p": pd.PeriodIndex(["2029-03", None], freq="M")}).to_parquet(tmp_path / "d.parquet")
    program = '@file("d.parquet", missing = [("p", t"2000-01-01")]) type r(p: DateTime)'
    command = [sys.executable, "-m", "neurodl", "run", "-", "--format", "csv"]
    output = subprocess.check_output(command, input=program, cwd=tmp_path, text=True)
    assert [line[:10] for line in output.splitlines()] == ["p", "2000-01-01", "2029-03-01"]


@pytest.mark.parametrize("ids", [[101, 102, 103], [101, 102, 107]])
@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_a_named_index_precedes_the_columns(read_table, ids, convert):
    table = convert(pd.DataFrame({"id": ids, "n": [1, 2, 3]}).set_index("id"))
    assert read_table("n: i32, id: i32", table) == list(zip([1, 2, 3], ids, strict=True))
    assert read_table("i32, i32", table) == list(zip(ids, [1, 2, 3], strict=True))
    assert read_table("id: i32", table) == list(zip(ids))
    assert read_table("i32", table) == [(1,), (2,), (3,)]


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_tensor_keeps_its_shape(read_table, axes):
    tensors = np.arange(12, dtype=np.float32).reshape(2, 2, 3).transpose(axes)
    table = pa.table({"n": [0, 1], "t": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    rows = read_table("n: i32, t: Tensor", table.slice(1))
    assert [np.asarray(tensor).tolist() for _, tensor in rows] == [tensors[1].tolist()]


def test_a_null_tensor_is_an_error(read_table):
    tensors = pa.array([[1, 2], None], pa.fixed_shape_tensor(pa.int32(), [1, 2]))
    with pytest.raises(neurodl.DataError, match="column `t`"):
        read_table("t: Tensor", pa.table({"t": tensors}))


def test_a_variable_shape_tensor_keeps_its_shape_and_permutation(read_file, tmp_path):
    storage_type = pa.struct([("data", pa.list_(pa.int32())), ("shape", pa.list_(pa.int32(), 2))])
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": '{"permutation":[1,0]}',
    }
    schema = pa.schema([pa.field("t", storage_type, metadata=metadata)])
    parquet.write_table(pa.table({"t": [{"data": [1, 2, 3], "shape": [1, 3]}]}, schema), tmp_path / "d.parquet")
    ((tensor,),) = read_file("t: Tensor", None, name="d.parquet")
    assert np.asarray(tensor).tolist() == [[1], [2], [3]]
