"""Property tests: each function and aggregate that follows DuckDB gives DuckDB's results on seeded random rows."""

import math
import random
from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow as pa
import pytest

import neurodl

# More rows than the smallest memoized batch.
ROW_COUNT = 1200
COLUMNS = "id: i32, g: i32, x: f64, y: f32, n: i64, d: i32, s: String, u: String, p: String, t: DateTime, v: DateTime"
ATOM = "row(id, g, x, y, n, d, s, u, p, t, v)"
UNITS = "microsecond millisecond second minute hour day week month quarter year decade century millennium Days"
PATTERNS = [
    *["", "a", "a*?", "^a|b$", r"\bab", r"\Ba", r"(a|é)(b)?", r"(?i)(?P<name>A+)", r"[(\]]+(.)", r"[]a(]", r"\pL\s"],
    *[r"\(([[:alpha:](]*)", r"(?:a(b))+", r"\Q(a", ".+", r"(a)$|(a)"],
]
# Each neurodl expression and its equivalent in SQL.
FUNCTIONS = {
    **{f"${name}({args})": f"{name}({args})" for name in ("round", "trunc") for args in ("x", "x, d", "y, d", "n, d")},
    **{f"${call}": call for call in ("sqrt(x)", "sqrt(n)", "strip_accents(s)")},
    "$log10(x)": "case when x > 0 then log10(x) end",
    **{f"$string_{name}(s, u)": f"{name}(s, u)" for name in ("contains", "starts_with", "ends_with")},
    **{
        f"${name}(s, u)": f"{name}(s, u)"
        for name in ("levenshtein", "damerau_levenshtein", "jaro_similarity", "jaro_winkler_similarity")
    },
    **{f'$regex_match(s, p, "{options}")': f"regexp_matches(s, p, '{options}')" for options in ("", "i", "s", "l")},
    "$regex_full_match(s, p)": "regexp_full_match(s, p)",
    "$regex_extract(s, p)": "case when regexp_matches(s, p) then regexp_extract(s, p) end",
    '$try($regex_extract(s, "(a)|(b+)", 2), "")': "regexp_extract(s, '(a)|(b+)', 2)",
    r'$regex_replace(s, p, "<\\0\\\\>")': r"regexp_replace(s, p, '<\0\\>')",
    r'$regex_replace(s, p, "<\\0>", "g")': r"regexp_replace(s, p, '<\0>', 'g')",
    r'$regex_replace(s, "(a)(.)?", "\\2\\1", "i")': r"regexp_replace(s, '(a)(.)?', '\2\1', 'i')",
    '$regex_replace(s, "a", u)': "regexp_replace(s, 'a', u)",
    **{f'$date_trunc("{unit}", t)': f"date_trunc('{unit}', t)" for unit in UNITS.split()},
    **{f'$date_diff("{unit}", t, v)': f"date_diff('{unit}', t, v)" for unit in UNITS.split()},
    '$date_diff(if d > 0 then "day" else "year", t, v)': "date_diff(if(d > 0, 'day', 'year'), t, v)",
    "$datetime_weekday(t)": "isodow(t)",
    "$datetime_hour(t)": "hour(t)",
}


def generate_row(rng, index):
    x = rng.choice([rng.uniform(-1e3, 1e3), rng.randrange(-999, 999) / 8, rng.randrange(9999) / 1000, 1e15 + index])
    s, u = ("".join(rng.choices("aaabbAé日 (]\n", k=rng.randrange(length))) for length in (9, 5))
    t = datetime(1970, 1, 1) + timedelta(days=rng.uniform(-1, 1) * rng.choice([2, 20_000, 250_000]))
    v = t + timedelta(days=rng.uniform(-1, 1) * rng.choice([1e-7, 0.1, 20, 50_000]))
    n, d = rng.randrange(-400, 400) * rng.choice([5, 10**12]), rng.randrange(-4, 5)
    group, y = int(rng.expovariate(0.03)), rng.randrange(-9999, 9999) / 16
    return dict(id=index, g=group, x=x, y=y, n=n, d=d, s=s, u=u, p=rng.choice(PATTERNS), t=t, v=v)  # noqa: C408


@pytest.fixture(scope="module")
def table():
    rng = random.Random(0)
    rows = pa.Table.from_pylist([generate_row(rng, index) for index in range(ROW_COUNT)])
    return rows.set_column(3, "y", rows["y"].cast(pa.float32())).set_column(5, "d", rows["d"].cast(pa.int32()))


def assert_equal_results(table, rule, sql, tolerance=1e-12):
    """Compare the (key, value) rows of `rule` with those of `sql` whose value is neither null nor NaN."""
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("source", table)
        expected = {key: value for key, value in connection.sql(sql).fetchall() if value is not None and value == value}
    actual = dict(iter(neurodl.compile(f"type row({COLUMNS})\n{rule}\nquery out").run({"row": table})["out"]))
    assert expected
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, float):
            assert math.isclose(actual[key], value, rel_tol=tolerance), table.slice(key, 1).to_pylist()
        else:
            value = value.replace(tzinfo=UTC) if isinstance(value, datetime) else value
            assert actual[key] == value, table.slice(key, 1).to_pylist()


@pytest.mark.parametrize(("expression", "sql"), FUNCTIONS.items(), ids=FUNCTIONS)
def test_function_matches_duckdb(table, expression, sql):
    rule = f"rel out(id, {expression}) = {ATOM}"
    assert_equal_results(table, rule, f"select id, {sql} from source", 1e-7 if "(y" in expression else 1e-15)


AGGREGATES = {
    **{name: f"{name}(%s)" for name in ("median", "stddev", "variance", "stddev_pop", "var_pop")},
    **{f"{name}<{q}>": f"{name}(%s, {q})" for name in ("quantile", "quantile_cont") for q in (0, 0.07, 0.5, 0.9, 1)},
}


@pytest.mark.parametrize(("aggregator", "sql"), AGGREGATES.items(), ids=AGGREGATES)
@pytest.mark.parametrize(("column", "key"), [("x", "g"), ("n", "g"), ("d", "g"), ("x", "id % 2")])
def test_aggregate_matches_duckdb(table, aggregator, sql, column, key):
    rule = f"rel out(k, m) = m := {aggregator}({column}: {ATOM} and k == {key})"
    assert_equal_results(table, rule, f"select {key}, {sql % column} from source group by 1", 1e-9)


@pytest.mark.parametrize("column", ["s", "t"])
def test_quantile_of_other_types_matches_duckdb(table, column):
    rule = f"rel out(g, m) = m := quantile<0.3>({column}: {ATOM})"
    assert_equal_results(table, rule, f"select g, quantile({column}, 0.3) from source group by g")
