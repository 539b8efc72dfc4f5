"""The keys and values of JSON records, decoded row by row and parsed by Arrow as large files are."""

import json

import pytest

import neurodl


@pytest.fixture(autouse=True, params=["row-wise", "columnar"])
def select_parser(request, monkeypatch):
    if request.param == "columnar":
        monkeypatch.setattr("neurodl.io.read.formats.json._MIN_ARROW_BYTES", 0)
        monkeypatch.setattr("neurodl.io.read.formats.json._SAMPLE_BYTES", 100)


@pytest.fixture(params=["data.json", "data.jsonl"])
def read_records(request, read_file):
    def read_records(columns, records, options=""):
        is_list = request.param.endswith(".json")
        content = json.dumps(records) if is_list else "\n".join(map(json.dumps, records))
        return read_file(columns, content, options, name=request.param)

    return read_records


@pytest.mark.parametrize("repeat_count", [1, 20])
@pytest.mark.parametrize("keys", [("Note", "note"), ("note", "NOTE "), ("Note", "NOTE")])
def test_keys_that_differ_in_case_are_one_column(read_records, keys, repeat_count):
    records = [{"id": 1, keys[0]: "a"}] * repeat_count + [{keys[1]: "b", "ID": 2}]
    assert list(read_records("id: i32, note: String", records)) == [(1, "a"), (2, "b")]


def test_keys_in_one_record_are_different_columns(read_records):
    records = [{"_id": 7, "id": 1, "Note": "x", "note": "a"}, {"id": 2, "NOTE": "b"}]
    assert list(read_records("id: i32, note: String", records)) == [(1, "a"), (2, "b")]
    assert list(read_records("x: String, X: String", [{"x": "a"}, {"X": "b"}])) == [("", "b"), ("a", "")]


def test_a_key_that_is_only_sometimes_beside_its_other_case_is_ambiguous(read_records):
    records = [{"id": 1, "Note": "x", "note": "a"}, {"id": 2, "Note": "b"}]
    with pytest.raises(neurodl.Error, match=r"both 'note' and 'Note'.*ambiguous"):
        read_records("id: i32, note: String", records)


def test_named_columns_are_not_read_by_position(read_records):
    records = [{"count": 3, "cost": 100}]
    with pytest.raises(neurodl.Error, match=r"keys 'count', 'cost'.*`price`, `qty`"):
        read_records("price: i32, qty: i32", records)
    assert list(read_records("price: i32, qty: i32", records, ', fields = ["cost", "count"]')) == [(100, 3)]
    assert list(read_records("i32, i32", records)) == [(3, 100)]
    assert list(read_records("price: i32, qty: i32", [{"column1": 100, "column2": 3}])) == [(100, 3)]


@pytest.mark.parametrize("repeat_count", [0, 20])
def test_nan_is_a_missing_value(read_records, repeat_count):
    records = [{"text": 'a" NaN', "x": 1.5}] * (1 + repeat_count)
    records += [{"text": float("nan"), "x": float("nan")}, {"text": "Infinity", "x": float("-inf")}]
    rows = read_records("text: String?, x: f64", records, ', missing = [("x", 0.0)]')
    assert list(rows) == [("Infinity", float("-inf")), ('a" NaN', 1.5), (None, 0.0)]
    with pytest.raises(neurodl.Error, match=f"row {repeat_count + 2}, column `x`: the cell is empty"):
        read_records("x: f64", records)


def test_bounds_without_a_probability_are_an_error(read_records):
    records = [{"n": 1, "lower": 0.2, "upper": 0.3}]
    with pytest.raises(neurodl.Error, match="no probability"):
        read_records("n: i32", records)
    with pytest.raises(neurodl.Error, match="probability is missing"):
        read_records("n: i32", [*records, {"n": 2, "probability": 0.5}])
    assert list(read_records("n: i32", [{"n": 1, "lower": 5.0, "upper": 9.0}])) == [(1,)]


def test_large_float_is_no_integer(read_records):
    with pytest.raises(neurodl.Error, match="may have lost digits"):
        read_records("n: i64", [{"n": 4.9e18}])


def test_numbers_as_datetimes(read_records):
    rows = read_records("day: DateTime", [{"day": 20310423}, {"day": 2_000_000_000}])
    assert [str(day.date()) for (day,) in rows] == ["2031-04-23", "2033-05-18"]
    with pytest.raises(neurodl.Error, match="ambiguous"):
        read_records("day: DateTime", [{"day": 203104}])


@pytest.mark.parametrize(
    "document",
    [[["City", "Name"], ["Oslo", "Ann"]], {"city": {"7": "Oslo"}, "name": {"7": "Ann"}}],
    ids=["header row", "pandas columns"],
)
def test_column_names_outside_the_records(read_file, document):
    assert list(read_file("name: String, city: String", json.dumps(document), name="data.json")) == [("Ann", "Oslo")]


def test_object_and_its_items_with_the_same_keys_are_ambiguous(read_file, get_read_error):
    content = json.dumps({"name": "shop", "items": [{"name": "pen"}]}, indent=2)
    assert 'table = "items"' in get_read_error("name: String", content, name="data.json")
    assert list(read_file("name: String", content, ', table = "items"', name="data.json")) == [("pen",)]
    assert list(read_file("name: String", content, ', format = "jsonl"', name="data.json")) == [("shop",)]


@pytest.mark.parametrize("index", [0, 1, 30])
def test_record_with_only_unrelated_keys_is_invalid(read_records, index):
    records = [{"name": "Ann", "id": 1}] * 30 + [{"id": 2}]
    assert list(read_records("name: String", records)) == [("",), ("Ann",)]
    records.insert(index, {"error": "timeout"})
    assert list(read_records("name: String", records, ', missing = [("name", "?")]')) == [("?",), ("Ann",)]
    with pytest.raises(neurodl.DataError, match=rf"row {index + 1}: expected a key among .*, got \['error'\]"):
        read_records("name: String", records)
