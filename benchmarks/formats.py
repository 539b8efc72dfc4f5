"""Times reading and writing each file format, as whole processes, against DuckDB or the format's own library.

python -m benchmarks.formats [--rows 100000 --rows 1000000] [--only 'read csv'] [--skip xlsx] [--shape integers]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.timing import NEURODL, PYTHON, print_header, print_row, time_process

# For each table shape: its columns in neurodl, and the SQL that generates its row `i`. All rows are distinct.
SHAPES = {
    "integers": ("a: i32, b: i32", "(hash(i) % 1000000)::int a, i::int b"),
    "mixed": ("a: String, b: i32, c: f64", "'key' || hash(i) % 100000 a, i::int b, hash(i + 1) % 1000000 / 100 c"),
}

DUCKDB = "import duckdb; c = duckdb.connect(); "
ROWS = DUCKDB + "t = c.sql(\"from 't.parquet' order by all\"); "
# Scripts that convert `t.parquet` to a format and that read it, where DuckDB's default `copy` and `from` cannot.
WRITERS = {
    "json": DUCKDB + "c.sql(\"copy (from 't.parquet') to 't.json' (array true)\")",
    "sqlite": ROWS + "import sqlite3; t.df().to_sql('t', sqlite3.connect('t.sqlite'), index=False)",
    "duckdb": "import duckdb; duckdb.connect('t.duckdb').sql(\"create table r as from 't.parquet'\")",
    "xlsx": ROWS + "import xlsxwriter; b = xlsxwriter.Workbook('t.xlsx', {'constant_memory': True}); "
    "s = b.add_worksheet(); [s.write_row(n, 0, r) for n, r in enumerate([t.columns, *t.fetchall()])]; b.close()",
}
READERS = {
    "sqlite": "import sqlite3; sqlite3.connect('t.sqlite').execute('select * from t').fetchall()",
    "duckdb": "import duckdb; duckdb.connect('t.duckdb', read_only=True).sql('from r').to_arrow_table()",
    "xlsx": "from python_calamine import CalamineWorkbook as B; "
    "B.from_path('t.xlsx').get_sheet_by_index(0, load_merged_cells=False).to_python()",
}
# For each data frame library: a script that loads the rows, and the export methods of neurodl and of DuckDB.
FRAMES = {
    "pandas": ("import pandas; f = pandas.read_parquet('t.parquet')", "to_pandas", "df"),
    "Polars": ("import polars; f = polars.read_parquet('t.parquet')", "to_polars", "pl"),
    "Arrow": ("import pyarrow.parquet as q; f = q.read_table('t.parquet')", "to_arrow", "to_arrow_table"),
    "NumPy": (DUCKDB + "f = c.sql(\"from 't.parquet'\").fetchnumpy()", "to_numpy", "fetchnumpy"),
}


def list_jobs(columns: str) -> dict[str, tuple[list[str], str]]:
    """Return neurodl's command and the peer's script for each job. neurodl also removes duplicate rows."""
    program = f"import neurodl; from pathlib import Path; p = neurodl.compile('type t({columns})'); "
    jobs_by_name = {}
    for file_format in ("csv", "csv.gz", "parquet", "jsonl", "json", "sqlite", "duckdb", "xlsx"):
        peer = READERS.get(file_format) or DUCKDB + f"c.sql(\"create table t as from 't.{file_format}'\")"
        jobs_by_name[f"read {file_format}"] = (
            [PYTHON, "-c", program + f"len(p.run({{'t': Path('t.{file_format}')}})['t'])"],
            peer,
        )
    for file_format in ("csv", "parquet", "jsonl", "json", "xlsx"):
        peer = DUCKDB + f"c.sql(\"copy (from 't.parquet' order by all) to 'out.{file_format}'\")"
        command = [NEURODL, "run", "t.ndl", "--input", "t=t.parquet", "--output", f"out.{file_format}"]
        jobs_by_name[f"write {file_format}"] = (command, WRITERS[file_format] if file_format == "xlsx" else peer)
    for library, (load, neurodl_method, duckdb_method) in FRAMES.items():
        jobs_by_name[f"{library} in and out"] = (
            [PYTHON, "-c", f"{load}; {program}p.run({{'t': f}})['t'].{neurodl_method}()"],
            f"{load}; {DUCKDB}c.sql('select distinct * from f order by all').{duckdb_method}()",
        )
    return jobs_by_name


def generate_files(directory: Path, shape: str, rows: int, file_formats: set[str]) -> None:
    columns, select = SHAPES[shape]
    (directory / "t.ndl").write_text(f"type t({columns})")
    parquet_script = DUCKDB + f"c.sql(\"copy (select {select} from range({rows}) r(i)) to 't.parquet'\")"
    conversion_scripts = [
        WRITERS.get(file_format) or DUCKDB + f"c.sql(\"copy (from 't.parquet') to 't.{file_format}'\")"
        for file_format in file_formats - {"parquet"}
    ]
    # Run in subprocesses, because a child process inherits its parent's peak memory figure.
    for code in (parquet_script, *conversion_scripts):
        time_process([PYTHON, "-c", code], cwd=directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, action="append")
    parser.add_argument("--shape", choices=SHAPES, default="mixed")
    parser.add_argument("--only", action="append", help="run the jobs whose names contain this, such as 'write csv'")
    parser.add_argument("--skip", action="append", default=[], help="skip the jobs whose names contain this")
    arguments = parser.parse_args()
    selected = {
        name: job
        for name, job in list_jobs(SHAPES[arguments.shape][0]).items()
        if any(substring in name for substring in arguments.only or [""])
        and not any(substring in name for substring in arguments.skip)
    }
    file_formats = {name.split()[1] for name in selected if name.startswith("read")}
    print_header("Job", "Rows", "neurodl, s", "Peer, s", "Ratio", "neurodl, MB", "Peer, MB")
    for rows in arguments.rows or [100_000, 1_000_000]:
        with tempfile.TemporaryDirectory() as directory:
            generate_files(Path(directory), arguments.shape, rows, file_formats)
            for name, (command, peer) in selected.items():
                neurodl_timing = time_process(command, cwd=Path(directory))
                peer_timing = time_process([PYTHON, "-c", peer], cwd=Path(directory))
                times = (neurodl_timing.seconds, peer_timing.seconds, neurodl_timing.seconds / peer_timing.seconds)
                print_row(name, f"{rows:,}", *times, round(neurodl_timing.megabytes), round(peer_timing.megabytes))


if __name__ == "__main__":
    main()
