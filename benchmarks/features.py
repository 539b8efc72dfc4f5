"""Times each group of built-in functions and each aggregator at 100,000 and 1,000,000 rows, to check linear scaling.

Each time is the faster of two calls of `program.run` in this process, from arrays to a stored result. Command-line
arguments select the features whose names contain any of them.
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import neurodl
from benchmarks.timing import print_header, print_row
from neurodl.library.aggregators import AGGREGATORS

SIZES = (100_000, 1_000_000)

DECLARATIONS = """
type number(i: i32, g: i32, n: i32), real(i: i32, g: i32, x: f64), text(i: i32, g: i32, s: String)
type moment(i: i32, t: DateTime), vector(i: i32, v: Tensor), probe(j: i32, w: Tensor)
type Item = Plain(i32) | Pair(i32, Item)
query out
"""

# The rule for `out`, by feature.
FUNCTIONS = {
    "copy (no function)": "out(i, n) = number(i, _, n)",
    "integer operators": "out(i, (n * 3 - i) / 7 % 11) = number(i, _, n)",
    "beyond 64 bits": "out(i, (n as i128) * 100000000000000000000 % 97) = number(i, _, n)",
    "float operators": "out(i, (x * 1.5 - 2.0) / x) = real(i, _, x)",
    "conditional": "out(i, if n > i && n % 2 == 0 then n else i) = number(i, _, n)",
    "integer functions": "out(i, $max($abs(n - i), $pow(n % 9, 3), $sign(n))) = number(i, _, n)",
    "float functions": "out(i, $sin(x) + $log(x) + $floor($exp(x))) = real(i, _, x)",
    "numeric casts": "out(i, n as u8, (n as f32) as i64) = number(i, _, n)",
    "number to String": "out(i, n as String) = number(i, _, n)",
    "float to String": "out(i, x as String) = real(i, _, x)",
    "String to number": "out(i, s as i64) = text(i, _, s)",
    "string functions": 'out(i, $string_length($string_replace(s, "1", "ab"))) = text(i, _, s)',
    "$format": 'out(i, $format("{}: {}", g, s)) = text(i, g, s)',
    "string predicates": 'out(i, p) = text(i, _, s) and string_split(s, "5", p)',
    "string_chars": "out(i, k) = text(i, _, s) and string_chars(s, k, '7')",
    "chunks": "out(i, p) = text(i, _, s) and chunks(s, 8, 2, _, p)",
    "$hash of numbers": "out(i, $hash(i, n) % 1000) = number(i, _, n)",
    "$hash of strings": "out(i, $hash(s)) = text(i, _, s)",
    "date functions": "out(i, $datetime_year(t), $datetime_day(t)) = moment(i, t)",
    "date arithmetic": 'out(i, t + d"1 month 2h" - t) = moment(i, t)',
    "range": "out(i, k) = number(i, _, n) and k in n..(n + 2)",
    "new and case": "out(i, m) = number(i, _, n) and p == new Pair(n, new Plain(i)) and case p is Pair(m, _)",
    "$parse_entity": 'out(i, $parse_entity("Plain(" + s + ")")) = text(i, _, s)',
    "soft_gt": "out(i) = real(i, _, x) and soft_gt<f64>(x, 0.5)",
    "soft_eq of tensors": "out(i, j) = vector(i, v) and probe(j, w) and soft_eq<Tensor>(v, w)",
    "extension, by row": "out(i, $add_one(n)) = number(i, _, n)",
    "extension, by batch": "out(i, $add_one_to_all(n)) = number(i, _, n)",
    "extension predicate": "out(i, m) = number(i, _, n) and iter_successors(n, m)",
}

# The argument of each aggregator for which it is not `(x: real(i, g, x))`. Groups have ten rows.
AGGREGATIONS = {
    "forall": "(i, x: real(i, g, x) implies x > 0.1)",
    "string_join": "(s: text(_, g, s))",
    "nearest": "<10>[i](v, w: vector(i, v) and probe(g, w))",
    "text_search": '<10>[i](q, s: text(i, _, s) and g in 0..10 and q == $format("{}", g * 1111))',
    "max_weight_matching": "[i, n](x: real(i, _, x) and number(i, g, n))",
}


@neurodl.function
def add_one(n: int) -> int:
    return n + 1


@neurodl.function(batch=True)
def add_one_to_all(numbers: np.ndarray) -> np.ndarray:
    return numbers + 1


@neurodl.predicate
def iter_successors(n: int) -> Iterator[int]:
    yield n + 1


def iter_aggregation_rules() -> Iterator[tuple[str, str]]:
    for name, aggregator in AGGREGATORS.items():
        args = "[i]" * (aggregator.args != "none")
        count = len(aggregator.results) + (aggregator.arg_count == 2) - (not args and "args" in aggregator.results)
        results = ", ".join("abc"[:count])
        applied = AGGREGATIONS.get(name, f"{args}(x: real({'i' if args else '_'}, g, x))")
        yield name, f"out(g, {results}) = {f'({results})' if count > 1 else results} := {name}{applied}"


def generate_inputs(size: int) -> dict[str, Any]:
    """Each number and string occurs about ten times. The 100 probes form `size` pairs with the vectors."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    ids, groups = np.arange(size), rng.integers(size // 10, size=size)
    numbers = rng.integers(size // 10, size=size)
    return {
        "number": pa.table({"i": ids, "g": groups, "n": numbers}),
        "real": pa.table({"i": ids, "g": groups, "x": rng.random(size)}),
        "text": pa.table({"i": ids, "g": groups, "s": pa.array(numbers).cast(pa.string())}),
        "moment": pa.table({"i": ids, "t": rng.integers(2 * 10**9, size=size).astype("M8[s]")}),
        "vector": list(enumerate(rng.normal(size=(size // 100, 64)))),
        "probe": list(enumerate(rng.normal(size=(100, 64)))),
    }


def time_rule(rule: str, facts: dict[str, Any]) -> float:
    program = neurodl.compile(f"{DECLARATIONS} rel {rule}", extensions=[add_one, add_one_to_all, iter_successors])
    used = {name: rows for name, rows in facts.items() if f"{name}(" in rule}
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        assert len(program.run(used)["out"])
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def main() -> None:
    facts = [generate_inputs(size) for size in SIZES]
    print_header("Feature", *(f"{size:,} rows (s)" for size in SIZES), "Ratio")
    for name, rule in (*FUNCTIONS.items(), *iter_aggregation_rules()):
        if any(substring in name for substring in sys.argv[1:] or [""]):
            small, large = (time_rule(rule, inputs) for inputs in facts)
            print_row(name, small, large, large / small)


if __name__ == "__main__":
    main()
