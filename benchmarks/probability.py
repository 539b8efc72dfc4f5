"""Times exact inference against ProbLog with SDDs, and the overhead of probabilities on typical model outputs.

python -m benchmarks.probability                 the sizes that take ProbLog about 5 s or more
python -m benchmarks.probability --largest       the largest size that each engine finishes in a minute
python -m benchmarks.probability grid=9 --seed 4
"""

import argparse
import json
import math
import re
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import NEURODL, PYTHON, print_header, print_row, time_process

ENGINES = ["neurodl", "problog"]
MINUTE = 60


class ProgramPair(NamedTuple):
    """One model in both languages. Each queries the same atoms, whose arguments are integers."""

    neurodl: str
    problog: str


def format_facts(name: str, rows) -> ProgramPair:
    rows = [", ".join(map(str, row)) for row in rows]
    return ProgramPair(
        f"rel {name} = {{{', '.join(f'({row})' for row in rows)}}}\n", "".join(f"{name}({row}).\n" for row in rows)
    )


def format_evidence(atom: str, holds: bool = True) -> ProgramPair:
    return ProgramPair(f"evidence {'' if holds else 'not '}{atom}\n", f"evidence({atom}, {str(holds).lower()}).\n")


def format_disjunction(atoms: list[str], weights, body: list[str]) -> str:
    """Return a ProbLog annotated disjunction."""
    head = "; ".join(f"{weight}::{atom}" for weight, atom in zip(weights, atoms, strict=True))
    return head + (f" :- {', '.join(body)}" if body else "") + ".\n"


def concatenate_programs(*programs: ProgramPair) -> ProgramPair:
    return ProgramPair(*map("".join, zip(*programs, strict=True)))


def sample_distribution(rng: np.random.Generator, size: int) -> list[float]:
    """Return `size` positive multiples of 0.01 that sum to 1."""
    return ((rng.multinomial(100 - size, rng.dirichlet(np.ones(size))) + 1) / 100).tolist()


def generate_grid(size: int, rng: np.random.Generator) -> ProgramPair:
    """Return reachability between opposite corners of a grid whose uncertain edges lead right and down."""
    last = size * size - 1
    edges = [(n, n + 1) for n in range(last) if (n + 1) % size] + [(n, n + size) for n in range(last + 1 - size)]
    weights = rng.integers(50, 71, len(edges)) / 100
    tagged = list(zip(weights, edges, strict=True))
    return ProgramPair(
        f"rel edge = {{{', '.join(f'{p}::{edge}' for p, edge in tagged)}}}\n"
        "rel path(a, b) = edge(a, b) or (edge(a, c) and path(c, b))\n"
        f"query path(0, {last})\n",
        "".join(f"{p}::edge{edge}.\n" for p, edge in tagged)
        + f"path(A, B) :- edge(A, B).\npath(A, B) :- edge(A, C), path(C, B).\nquery(path(0, {last})).\n",
    )


def generate_smokers(size: int, rng: np.random.Generator) -> ProgramPair:
    """Return the smokers model on a preferential-attachment graph, in which each new person has two friends."""
    pairs = [(0, 1)]
    for person in range(2, size):
        counts = np.bincount(np.ravel(pairs))
        pairs += [(int(other), person) for other in rng.choice(person, 2, False, counts / counts.sum())]
    observed = rng.choice(size, 3, replace=False)
    return concatenate_programs(
        format_facts("person", [(person,) for person in range(size)]),
        format_facts("friend", pairs + [pair[::-1] for pair in pairs]),
        ProgramPair(
            "rel 0.3::stress(x) = person(x)\nrel 0.2::influences(x, y) = friend(x, y)\n"
            "rel smokes(x) = stress(x) or (influences(y, x) and smokes(y))\n"
            "rel 0.4::asthma(x) = smokes(x)\nquery smokes\nquery asthma\n",
            "0.3::stress(X) :- person(X).\n0.2::influences(X, Y) :- friend(X, Y).\n"
            "smokes(X) :- stress(X).\nsmokes(X) :- influences(Y, X), smokes(Y).\n"
            "0.4::asthma(X) :- smokes(X).\nquery(smokes(X)) :- person(X).\nquery(asthma(X)) :- person(X).\n",
        ),
        format_evidence(f"smokes({observed[0]})"),
        format_evidence(f"smokes({observed[1]})", False),
        format_evidence(f"asthma({observed[2]})"),
    )


def generate_markov(size: int, rng: np.random.Generator) -> ProgramPair:
    """Return a hidden Markov model with three states and three signals, which queries all states given all signals."""
    states = range(3)
    start = sample_distribution(rng, 3)
    neurodl_source = "rel state = {" + "; ".join(f"{p}::(0, {s})" for s, p in enumerate(start)) + "}\n"
    problog_source = format_disjunction([f"state(0, {s})" for s in states], start, [])
    for state in states:
        for name in ("move", "emit"):
            weights, atoms = sample_distribution(rng, 3), [f"{name}(t, {state}, {n})" for n in states]
            neurodl_source += "rel {" + "; ".join(map("{}::{}".format, weights, atoms)) + "} = time(t)\n"
            problog_source += format_disjunction([atom.replace("(t", "(T") for atom in atoms], weights, ["time(T)"])
    return concatenate_programs(
        format_facts("time", [(time,) for time in range(size)]),
        ProgramPair(
            neurodl_source + "rel state(t + 1, n) = state(t, s) and move(t, s, n) and time(t + 1)\n"
            "rel signal(t, n) = state(t, s) and emit(t, s, n)\nquery state\n",
            problog_source + "state(U, N) :- U > 0, T is U - 1, state(T, S), move(T, S, N).\n"
            "signal(T, N) :- state(T, S), emit(T, S, N).\nquery(state(T, S)) :- time(T), between(0, 2, S).\n",
        ),
        *(format_evidence(f"signal({time}, {rng.integers(3)})") for time in range(size)),
    )


def generate_network(size: int, rng: np.random.Generator) -> ProgramPair:
    """Return a binary Bayesian network with a sixth of its nodes observed. Parents are among the 12 previous nodes."""
    neurodl_source = problog_source = ""
    for node in range(size):
        earlier = range(max(node - 12, 0), node)
        parents = rng.choice(earlier, min(node, rng.integers(1, 4)), replace=False)
        for signs in product((True, False), repeat=len(parents)):
            weight, row = rng.integers(5, 96) / 100, list(zip(signs, parents, strict=True))
            body = " and ".join(f"{'' if sign else 'not '}n{parent}(0)" for sign, parent in row)
            neurodl_source += f"rel {weight}::n{node}(0)" + (f" = {body}\n" if body else "\n")
            problog_source += format_disjunction(
                [f"n{node}(0)"], [weight], [("" if s else "\\+") + f"n{p}(0)" for s, p in row]
            )
        neurodl_source += f"query n{node}\n"
        problog_source += f"query(n{node}(0)).\n"
    observed = rng.choice(size, size // 6, replace=False)
    return concatenate_programs(
        ProgramPair(neurodl_source, problog_source),
        *(format_evidence(f"n{node}(0)", rng.random() < 0.5) for node in observed),
    )


class InferenceWorkload(NamedTuple):
    build: Callable[[int, np.random.Generator], ProgramPair]
    size: int
    # The factor from one size to the next, in the search for the largest.
    growth: float


WORKLOADS = {
    "grid": InferenceWorkload(generate_grid, 8, 1),
    "smokers": InferenceWorkload(generate_smokers, 14, 1),
    "markov": InferenceWorkload(generate_markov, 11, 1.5),
    "network": InferenceWorkload(generate_network, 35, 1.3),
}
Answers = dict[tuple[str, ...], float]


def run_neurodl(path: Path, timeout_seconds: float, repeat: int = 1) -> tuple[float, Answers] | None:
    """Return the seconds and the probabilities, or None after a timeout or if only bounds are known."""
    command = [NEURODL, "run", path, "--format", "json", "--timeout", str(2 * timeout_seconds)]
    try:
        timing = time_process(command, timeout_seconds=timeout_seconds, repeat=repeat)
    except TimeoutError:
        return None
    if '"lower"' in timing.output:
        return None
    return timing.seconds, {
        (name.partition("(")[0], *map(str, row["tuple"])): row["probability"]
        for name, rows in json.loads(timing.output).items()
        for row in rows
    }


def run_problog(path: Path, timeout_seconds: float) -> tuple[float, Answers] | None:
    try:
        timing = time_process([PYTHON, "-m", "problog", path, "--knowledge", "sdd"], timeout_seconds=timeout_seconds)
    except TimeoutError:
        return None
    lines = (line.rsplit(":", 1) for line in timing.output.splitlines())
    return timing.seconds, {tuple(re.findall(r"\w+", atom)): float(value) for atom, value in lines}


def write_programs(directory: Path, name: str, size: int, seed: int) -> tuple[Path, Path]:
    paths = directory / f"{name}.ndl", directory / f"{name}.pl"
    for path, text in zip(paths, WORKLOADS[name].build(size, np.random.default_rng(seed)), strict=True):
        path.write_text(text)
    return paths


def compare_engines(directory: Path, name: str, size: int, seed: int, timeout_seconds: float) -> None:
    paths = write_programs(directory, name, size, seed)
    neurodl_result = run_neurodl(paths[0], timeout_seconds, repeat=3)
    problog_result = run_problog(paths[1], timeout_seconds)
    if neurodl_result is None or problog_result is None:
        cells = (result[0] if result else f"over {timeout_seconds:g}" for result in (neurodl_result, problog_result))
        print_row(name, size, *cells, "")
        return
    for atom in neurodl_result[1].keys() | problog_result[1].keys():
        # ProbLog prints eight digits.
        if not math.isclose(neurodl_result[1].get(atom, 0), problog_result[1].get(atom, 0), abs_tol=1e-7):
            raise SystemExit(
                f"{name}: {atom} is {neurodl_result[1].get(atom)} here and {problog_result[1].get(atom)} in ProbLog"
            )
    print_row(name, size, neurodl_result[0], problog_result[0], problog_result[0] / neurodl_result[0])


def find_largest_size(directory: Path, name: str, size: int, seed: int, engines: list[str]) -> None:
    cells = []
    for engine in engines:
        index, run_engine = (0, run_neurodl) if engine == "neurodl" else (1, run_problog)
        best, trial_size = f"under {size}", size
        while result := run_engine(write_programs(directory, name, trial_size, seed)[index], MINUTE):
            best = f"{trial_size} ({result[0]:.0f} s)"
            trial_size = max(trial_size + 1, round(trial_size * WORKLOADS[name].growth))
        cells.append(f"{best}, not {trial_size}")
    print_row(name, *cells)


TAXONOMY = """
type label(item: i32, kind: i32), fresh(item: i32)
rel parent = {(0, 10), (1, 10), (2, 10), (3, 11), (4, 11), (5, 12), (6, 12), (7, 13), (8, 13), (9, 14)}
rel parent = {(10, 20), (11, 20), (12, 21), (13, 21), (14, 22)}
rel within(k, c) = parent(k, c) or (within(k, b) and parent(b, c))
rel is_a(i, c) = label(i, k) and within(k, c)
"""
TESTS = {
    "labels": "rel selected(i) = (is_a(i, 20) or is_a(i, 13)) and not is_a(i, 11)",
    "labels and a second fact": "rel selected(i) = (is_a(i, 20) or fresh(i)) and not is_a(i, 11)",
}
# Exclusion groups cannot come from a file, so this goes through the Python interface.
LABELLING = """
import sys, numpy as np, neurodl
random, items = np.random.default_rng(0), np.arange(100_000)
rows = np.stack([items.repeat(10), np.tile(np.arange(10), len(items))], axis=1)
weights = random.dirichlet(np.ones(10), len(items)).ravel()
facts = {
    "label": neurodl.Facts(rows, probabilities=weights, exclusive_by="item"),
    "fresh": neurodl.Facts(items, probabilities=random.random(len(items))),
}
print(len(neurodl.compile(sys.argv[1], provenance=sys.argv[2]).run(facts)["selected"]))
"""


def time_command(*command: str | Path) -> float:
    return time_process(command, repeat=3).seconds


def benchmark_shapes(directory: Path, seed: int) -> None:
    print_header("shape", "exact (s)", "baseline", "baseline (s)", "ratio")
    for name, test in TESTS.items():
        source = f"{TAXONOMY}{test}\nquery selected"
        exact, unit = (time_command(PYTHON, "-c", LABELLING, source, mode) for mode in ("exact", "unit"))
        print_row(f"100,000 items, {name}", exact, "`unit`", unit, exact / unit)
    weights = np.random.default_rng(seed).integers(1, 100, 5000) / 100
    count, small = directory / "count.ndl", directory / "small.ndl"
    count.write_text(
        f"rel sold = {{{', '.join(f'{p}::{n}' for n, p in enumerate(weights))}}}\n"
        "rel sales = count(x: sold(x))\nquery sales"
    )
    small.write_text(format_facts("sold", [(n,) for n in range(10)]).neurodl)
    exact, baseline = time_command(NEURODL, "run", count), time_command(NEURODL, "run", small)
    print_row("count of 5,000 facts", exact, "ten facts", baseline, exact / baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME[=SIZE]", default=[*WORKLOADS, "shapes"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--limit", type=float, default=MINUTE, help="the timeout of each run, in seconds")
    parser.add_argument("--largest", action="store_true")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="the engines for --largest")
    arguments = parser.parse_args()
    selected = [name.partition("=") for name in arguments.names if name != "shapes"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.largest:
            print_header("workload", *arguments.engines)
        elif selected:
            print_header("workload", "size", "neurodl (s)", "ProbLog (s)", "ratio")
        for name, _, size_text in selected:
            size = int(size_text or WORKLOADS[name].size)
            if arguments.largest:
                find_largest_size(directory, name, size, arguments.seed, arguments.engines)
            else:
                compare_engines(directory, name, size, arguments.seed, arguments.limit)
        if "shapes" in arguments.names and not arguments.largest:
            benchmark_shapes(directory, arguments.seed)


if __name__ == "__main__":
    main()
