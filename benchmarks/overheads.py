"""Times the work around evaluation against DuckDB: start-up, threading, reading files and exporting rows."""

import argparse
import filecmp
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import NEURODL, PYTHON, Timing, print_header, print_row, time_process
from benchmarks.workloads import engines, inputs
from benchmarks.workloads.programs import WORKLOADS

CLOSURE = WORKLOADS["closure-left-dense"]
FIVE_MILLION_ROWS = inputs.DENSE._replace(sizes=(2260, 715))
TEN_EDGES = ", ".join(f"({node}, {node + 1})" for node in range(10))
TEN_FACTS = f"rel edge = {{{TEN_EDGES}}}\n" + "".join(f"rel {rule}\n" for rule in CLOSURE.rules.splitlines())
TEN_FACTS_SQL = (
    f"WITH {CLOSURE.sql.replace('RECURSIVE', f'RECURSIVE edge(c0, c1) AS (VALUES {TEN_EDGES}),')} FROM result"
)


def build_python_command(script: str) -> list[str]:
    return [PYTHON, "-c", script]


def build_duckdb_command(sql: str, fetch: str = "fetchall()") -> list[str]:
    return build_python_command(f"import duckdb\nprint(len(duckdb.execute({sql!r}).{fetch}))")


class OverheadBenchmark:
    def __init__(self, root: Path, seed: int, repeat: int) -> None:
        self.root = root
        self.seed = seed
        self.repeat = repeat

    def time_command(self, command: Sequence[str | Path], directory: Path, repeat: int = 0) -> Timing:
        return time_process(command, repeat=repeat or self.repeat, cwd=directory)

    def print_comparison(self, title: str, neurodl_timing: Timing, peer_name: str, peer_timing: Timing) -> None:
        cells = [f"{timing.seconds:.3f} s, {timing.megabytes:.0f} MB" for timing in (neurodl_timing, peer_timing)]
        print_row(title, cells[0], peer_name, cells[1], neurodl_timing.seconds / peer_timing.seconds)

    def measure_startup(self) -> None:
        (self.root / "ten.ndl").write_text(TEN_FACTS)
        neurodl_timing = self.time_command([NEURODL, "run", "ten.ndl"], self.root, 15)
        assert "(0, 10)" in neurodl_timing.output
        self.print_comparison(
            "ten facts",
            neurodl_timing,
            "`import numpy`",
            self.time_command(build_python_command("import numpy"), self.root, 15),
        )

    def measure_compiled(self) -> None:
        def time_expression(setup: str, rows: str) -> float:
            script = (
                f"import timeit\n{setup}\nassert len({rows}) == 55\n"
                f"print(min(timeit.repeat(lambda: {rows}, number=20, repeat=7)) / 20)"
            )
            return float(self.time_command(build_python_command(script), self.root, 1).output)

        neurodl_seconds = time_expression(
            f"import neurodl\nprogram = neurodl.compile({TEN_FACTS!r})", "list(program.run()['result'])"
        )
        peer_seconds = time_expression("import duckdb", f"duckdb.connect().execute({TEN_FACTS_SQL!r}).fetchall()")
        cells = [f"{1000 * time:.2f} ms" for time in (neurodl_seconds, peer_seconds)]
        print_row(
            "`program.run()` on ten facts",
            cells[0],
            "`duckdb.connect()` and query",
            cells[1],
            neurodl_seconds / peer_seconds,
        )

    def measure_threads(self) -> None:
        for graph in ["dense", "sparse", "chain"]:
            workload = WORKLOADS[f"closure-left-{graph}"]
            directory = inputs.prepare_dataset(workload.dataset, self.root, seed=self.seed)
            (directory / "threads.ndl").write_text(engines.format_neurodl_program(workload))
            one_thread, two_threads = (
                self.time_command([NEURODL, "run", "threads.ndl", "--threads", n], directory) for n in "12"
            )
            assert one_thread.output == two_threads.output
            self.print_comparison(f"{workload.name}, two threads", two_threads, "one thread", one_thread)

    def measure_read(self) -> None:
        """A relation is a set, so DuckDB is timed both with and without deduplication."""
        for source, relation in [(inputs.ROOTED, "edge"), (inputs.SALES, "sale")]:
            directory = inputs.prepare_dataset(source, self.root, seed=self.seed)
            kinds = source.schema[relation]
            types = ", ".join("i64" if kind == "i" else "String" for kind in kinds)
            row = ", ".join("xyz"[: len(kinds)])
            (directory / "read.ndl").write_text(
                f'@file("{relation}.csv") type row({types})\nrel size = count({row}: row({row}))\nquery size\n'
            )
            neurodl_timing = self.time_command([NEURODL, "run", "read.ndl"], directory)
            for peer_name, select in [("DuckDB", "*"), ("DuckDB, distinct rows", "DISTINCT *")]:
                load = f"CREATE TABLE t AS SELECT {select} FROM read_csv('{relation}.csv', header = false)"
                peer_timing = self.time_command(
                    build_python_command(f"import duckdb\nprint(*duckdb.execute({load!r}).fetchone())"), directory
                )
                rows = int(peer_timing.output.split()[-1])
                assert f"({rows})" in neurodl_timing.output
                self.print_comparison(f"read {rows:,} rows ({types})", neurodl_timing, peer_name, peer_timing)

    def prepare_large_result(self) -> tuple[Path, str]:
        """Return the directory of `rows.ndl`, and DuckDB's query for the same closure."""
        directory = inputs.prepare_dataset(FIVE_MILLION_ROWS, self.root, seed=self.seed)
        (directory / "rows.ndl").write_text(engines.format_neurodl_rules(CLOSURE) + "query result\n")
        return directory, f"WITH {CLOSURE.sql} FROM result"

    def measure_write(self) -> None:
        directory, query = self.prepare_large_result()
        for kind in ["csv", "parquet"]:
            neurodl_timing = self.time_command([NEURODL, "run", "rows.ndl", "--output", f"neurodl.{kind}"], directory)
            peer_timing = self.time_command(
                build_duckdb_command(f"{engines.format_duckdb_inputs(CLOSURE)}COPY ({query}) TO 'duckdb.{kind}'"),
                directory,
            )
            for side in ["neurodl", "duckdb"]:
                sort = f"COPY (FROM '{side}.{kind}' ORDER BY ALL) TO '{side}.sorted' (HEADER false)"
                self.time_command(build_duckdb_command(sort), directory, 1)
            assert filecmp.cmp(directory / "neurodl.sorted", directory / "duckdb.sorted", shallow=False)
            self.print_comparison(f"derive 5 million rows, write {kind}", neurodl_timing, "DuckDB", peer_timing)

    def measure_fetch(self) -> None:
        directory, query = self.prepare_large_result()
        for target, neurodl_code, duckdb_code in [
            ("tuples", "list(rows)", "fetchall()"),
            ("Arrow", "rows.to_arrow()", "to_arrow_table()"),
            ("pandas", "rows.to_pandas()", "df()"),
        ]:
            script = f"import neurodl\nrows = neurodl.load('rows.ndl').run()['result']\nprint(len({neurodl_code}))"
            neurodl_timing = self.time_command(build_python_command(script), directory)
            peer_timing = self.time_command(
                build_duckdb_command(engines.format_duckdb_inputs(CLOSURE) + query, duckdb_code), directory
            )
            assert neurodl_timing.output == peer_timing.output
            self.print_comparison(f"derive 5 million rows, fetch as {target}", neurodl_timing, "DuckDB", peer_timing)


def main() -> None:
    topics = ["startup", "compiled", "threads", "read", "write", "fetch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=topics, default=topics)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=1, help="keep the fastest of this many runs")
    parser.add_argument("--keep", type=Path, help="keep the inputs and programs here, and reuse the inputs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        root = (arguments.keep or Path(temp_directory)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        overheads = OverheadBenchmark(root, arguments.seed, arguments.repeat)
        print_header("work", "neurodl", "against", "takes", "ratio of times")
        for topic in arguments.only:
            getattr(overheads, f"measure_{topic}")()


if __name__ == "__main__":
    main()
