"""Times functions, aggregates and ordering against DuckDB, from Python (on Arrow) and the command line (on CSV).

Everything runs in this process, so start-up is excluded. Each time is the fastest of `--repeat` runs.
"""

import argparse
import re
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv

import neurodl
from benchmarks.timing import print_header, print_row
from neurodl.cli.dispatch import execute_command

COLUMN_TYPES = {"id": "i64", "g": "i64", "x": "f64", "s": "String", "u": "String", "t": "DateTime", "v": "DateTime"}


def define_function(expression: str, sql: str) -> tuple[str, str]:
    return f"rel out(id, {expression}) = ROW\nquery out", f"select id, {sql} from source"


def define_aggregate(aggregator: str, sql: str) -> tuple[str, str]:
    return f"rel out(g, m) = m := {aggregator}[id](x: ROW)\nquery out", f"select g, {sql} from source group by g"


def define_ordering(clauses: str) -> tuple[str, str]:
    return f"query source {clauses}", f"select * from source {clauses}"


# A program and the equivalent SQL. `ROW` stands for an atom with `id` and the other columns that the SQL names.
CASES = {
    "copy": define_function("x", "x"),
    "$round": define_function("$round(x, 2)", "round(x, 2)"),
    "$sqrt": define_function("$sqrt(x)", "sqrt(x)"),
    "$string_contains": define_function('$string_contains(s, "ab")', "contains(s, 'ab')"),
    "$regex_match": define_function('$regex_match(s, "[a-f]+ [0-9]*7")', "regexp_matches(s, '[a-f]+ [0-9]*7')"),
    "$regex_extract": define_function('$regex_extract(s, " ([0-9]+)", 1)', "regexp_extract(s, ' ([0-9]+)', 1)"),
    "$regex_replace": define_function('$regex_replace(s, "[0-9]+", "#")', "regexp_replace(s, '[0-9]+', '#')"),
    "$levenshtein": define_function("$levenshtein(s, u)", "levenshtein(s, u)"),
    "$jaro_winkler_similarity": define_function("$jaro_winkler_similarity(s, u)", "jaro_winkler_similarity(s, u)"),
    "$date_trunc": define_function('$date_trunc("month", t)', "date_trunc('month', t)"),
    "$date_diff": define_function('$date_diff("day", t, v)', "date_diff('day', t, v)"),
    "median": define_aggregate("median", "median(x)"),
    "quantile": define_aggregate("quantile<0.9>", "quantile(x, 0.9)"),
    "stddev": define_aggregate("stddev", "stddev(x)"),
    "order by number": define_ordering("order by x desc limit 10"),
    "order by group, text": define_ordering("order by g desc, s limit 10"),
    "order by text": define_ordering("order by s limit 10"),
}


def generate_table(row_count: int, repetitions: int) -> pa.Table:
    """Return rows in 1,000 groups. Each string has two words and a number, and occurs about `repetitions` times."""
    rng, text_count = np.random.default_rng(0), row_count // repetitions
    words = rng.integers(ord("a"), ord("z") + 1, (2, text_count, 7), dtype=np.uint32).view("U7")[..., 0].tolist()
    texts = pa.array(map("{} {} {}".format, *words, rng.integers(10_000, size=text_count).tolist()))
    columns = {"id": np.arange(row_count), "g": rng.integers(1000, size=row_count), "x": rng.random(row_count) * 1000}
    columns |= {name: texts.take(rng.permutation(row_count) % text_count) for name in "su"}
    return pa.table(columns | {name: rng.integers(2 * 10**9, size=row_count).astype("M8[s]") for name in "tv"})


def create_runs(source: str, sql: str, table: pa.Table, directory: Path) -> list[Callable[[], object]]:
    """Return the runs of neurodl and DuckDB from Python, and then those of both on files."""
    names = [name for name in COLUMN_TYPES if name == "id" or re.search(rf"\b{name}\b", sql)]
    declaration = f"type source({', '.join(f'{name}: {COLUMN_TYPES[name]}' for name in names)})\n"
    source, table = declaration + source.replace("ROW", f"source({', '.join(names)})"), table.select(names)
    program, connection = neurodl.compile(source), duckdb.connect()
    connection.register("source", table)
    program_path, input_path, output_path = (directory / name for name in ("case.ndl", "in.csv", "out.csv"))
    program_path.write_text(source)
    pyarrow.csv.write_csv(table, input_path)
    command = ["run", str(program_path), f"--input=source={input_path}", f"--output={output_path}", "--quiet"]
    copy = f"copy ({sql.replace('from source', f"from '{input_path}'")}) to '{output_path}'"

    [output_name] = re.findall(r"query (\w+)", source)

    def run_command() -> None:
        if status := execute_command(command):
            raise RuntimeError(f"{command} exited with status {status}")

    return [
        lambda: program.run({"source": table})[output_name].to_arrow(),
        lambda: connection.sql(sql).to_arrow_table(),
        run_command,
        lambda: connection.execute(copy),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="run only the cases whose names contain one of these")
    parser.add_argument("--sizes", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--repetitions", type=int, default=10, help="the number of occurrences of each string")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    print_header("Case", "Rows", "Python (s)", "DuckDB (s)", "Ratio", "Command line (s)", "DuckDB (s)", "Ratio")
    with tempfile.TemporaryDirectory() as directory:
        for size in arguments.sizes:
            table = generate_table(size, arguments.repetitions)
            for name, case in CASES.items():
                if any(substring in name for substring in arguments.names):
                    runs = create_runs(*case, table, Path(directory))
                    times = [min(timeit.repeat(run, number=1, repeat=arguments.repeat)) for run in runs]
                    print_row(name, f"{size:,}", *times[:2], times[0] / times[1], *times[2:], times[2] / times[3])


if __name__ == "__main__":
    main()
