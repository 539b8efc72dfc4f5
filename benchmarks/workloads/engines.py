"""Translates a workload into a program for each engine: neurodl, DuckDB, Nemo, clingo and Soufflé.

Each program runs in the dataset's directory, and prints the result's row count and a checksum.
The checksum is the sum of the result's last column, or of its lengths if it holds strings.
"""

import functools
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import NEURODL, PYTHON
from benchmarks.workloads.programs import Workload

VARIABLE = re.compile(r"\b[a-z]\b")


def split_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines()]


def get_peer_rules(workload: Workload, peer: str) -> str:
    rules = workload.peer_rules.get(peer, workload.rules)
    assert rules is not None
    return "".join(f"{rule}.\n" for rule in split_lines(rules))


def get_used_inputs(workload: Workload) -> dict[str, str]:
    return {name: kinds for name, kinds in workload.dataset.schema.items() if f"{name}(" in workload.rules}


def get_result_columns(workload: Workload) -> tuple[list[str], bool]:
    """Return a variable for each result column, ending with `z`, and whether the last column holds strings."""
    kinds = workload.derived["result"]
    return list("xyz"[-len(kinds) :]), kinds[-1] == "s"


def format_neurodl_rules(workload: Workload) -> str:
    """Return the input declarations and the rules, without a query."""
    types = {"i": "i64", "s": "String"}
    declarations = [
        f'@file("{name}.csv") type {name}({", ".join(types[kind] for kind in kinds)})\n'
        for name, kinds in get_used_inputs(workload).items()
    ]
    return "".join(declarations + [f"rel {rule}\n" for rule in split_lines(workload.rules)])


def format_neurodl_program(workload: Workload) -> str:
    columns, has_strings = get_result_columns(workload)
    row = ", ".join(columns)
    last = f"result({'_, ' * (len(columns) - 1)}z)"
    total = f"sum(l: {last} and l == $string_length(z))" if has_strings else f"sum(z: {last})"
    return (
        f"{format_neurodl_rules(workload)}"
        f"rel answer(n, s) = n := count({row}: result({row})) and s := {total}\nquery answer\n"
    )


def format_duckdb_inputs(workload: Workload) -> str:
    """A recursive query reads its inputs in every round, so it gets tables; most others scan the files."""
    types = {"i": "INTEGER", "s": "VARCHAR"}
    storage = "TABLE" if workload.needs_tables or workload.sql.startswith("RECURSIVE") else "VIEW"
    statements = []
    for name, kinds in get_used_inputs(workload).items():
        columns = {f"c{index}": types[kind] for index, kind in enumerate(kinds)}
        statements.append(
            f"CREATE {storage} {name} AS "
            f"FROM read_csv('{name}.csv', header = false, auto_detect = false, columns = {columns});\n"
        )
    return "SET enable_progress_bar = false;\nSET preserve_insertion_order = false;\n" + "".join(statements)


def format_duckdb_program(workload: Workload) -> str:
    columns, has_strings = get_result_columns(workload)
    last = f"c{len(columns) - 1}"
    total = f"sum(length({last}))" if has_strings else f"sum({last})"
    query = f"{format_duckdb_inputs(workload)}WITH {workload.sql}\nSELECT count(*), {total} FROM result"
    return f'import duckdb\nprint(*duckdb.execute("""{query}""").fetchone())\n'


def format_nemo_program(workload: Workload) -> str:
    types = {"i": "int", "s": "string"}
    columns, has_strings = get_result_columns(workload)
    row = ", ".join(columns)
    rules = get_peer_rules(workload, "nemo").replace("not ", "~") + f"size(#count({row})) :- result({row}).\n"
    if has_strings:
        rules += f"total(#sum(l, {row})) :- result({row}), l = STRLEN(z).\n"
    else:
        rules += f"total(#sum({', '.join(reversed(columns))})) :- result({row}).\n"
    imports = "".join(
        f'@import {name} :- csv{{resource = "{name}.csv", format = ({", ".join(map(types.get, kinds))})}}.\n'
        for name, kinds in get_used_inputs(workload).items()
    )
    program = imports + VARIABLE.sub(r"?\g<0>", rules) + "@output size. @output total.\n"
    return (
        f'import nmo_python as nemo\nengine = nemo.NemoEngine(nemo.load_string("""{program}"""))\n'
        'engine.reason()\nprint(*next(engine.result("size")), *next(engine.result("total")))\n'
    )


def format_clingo_program(workload: Workload) -> str:
    columns, has_strings = get_result_columns(workload)
    row = ", ".join(columns)
    rules = get_peer_rules(workload, "clingo") + (
        f"answer(n, s) :- n = #count {{ {row} : result({row}) }}, "
        f"s = #sum {{ {'@length(z)' if has_strings else 'z'}, {row} : result({row}) }}.\n"
    )
    cells = {"i": "{}", "s": '"{}"'}
    facts = {name: f"{name}({','.join(map(cells.get, kinds))})." for name, kinds in get_used_inputs(workload).items()}
    return f'''import csv
import clingo

class Functions:
    def length(self, text):
        return clingo.Number(len(text.string))

control = clingo.Control()
for name, fact in {facts}.items():
    control.add("".join(fact.format(*row) for row in csv.reader(open(name + ".csv"))))
control.add("""{VARIABLE.sub(lambda match: match[0].upper(), rules)}""")
control.ground(context=Functions())
print(*next(control.symbolic_atoms.by_signature("answer", 2)).symbol.arguments)
'''


def format_souffle_program(workload: Workload) -> str:
    types = {"i": "number", "s": "symbol"}
    columns, has_strings = get_result_columns(workload)
    row = ", ".join(columns)
    rules = get_peer_rules(workload, "souffle").replace("not ", "!") + (
        f"answer(n, s) :- n = count : {{ result({row}) }}, "
        f"s = sum {'strlen(z)' if has_strings else 'z'} : {{ result({row}) }}.\n"
    )
    declarations = [
        f".decl {name}({', '.join(f'c{index}: {types[kind]}' for index, kind in enumerate(kinds))})"
        + (" btree_delete\n" if f"<= {name}(" in rules else "\n")
        for name, kinds in {**get_used_inputs(workload), **workload.derived, "answer": "ii"}.items()
        if f"{name}(" in rules
    ]
    reads = [f'.input {name}(filename = "{name}.csv", delimiter = ",")\n' for name in get_used_inputs(workload)]
    return "".join(declarations + reads) + rules + ".output answer(IO = stdout)\n"


@functools.cache
def compile_souffle(program: Path) -> list[str | Path]:
    """Compile `program` and return the command that runs it, so that Soufflé's time excludes compilation."""
    executable = program.with_suffix("")
    subprocess.run(["souffle", "--jobs=auto", "-o", executable, program], check=True)
    return [executable]


def get_script_command(script: Path) -> list[str | Path]:
    return [PYTHON, script]


class Engine(NamedTuple):
    suffix: str
    format_program: Callable[[Workload], str]
    get_command: Callable[[Path], list[str | Path]]
    is_installed: bool


def is_importable(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


ENGINES = {
    "neurodl": Engine(".ndl", format_neurodl_program, lambda path: [NEURODL, "run", path, "--quiet"], True),
    "duckdb": Engine("-duckdb.py", format_duckdb_program, get_script_command, is_importable("duckdb")),
    "nemo": Engine("-nemo.py", format_nemo_program, get_script_command, is_importable("nmo_python")),
    "clingo": Engine("-clingo.py", format_clingo_program, get_script_command, is_importable("clingo")),
    "souffle": Engine(".dl", format_souffle_program, compile_souffle, shutil.which("souffle") is not None),
}
