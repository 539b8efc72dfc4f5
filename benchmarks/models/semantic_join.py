"""Counts the calls and the recall of a semantic join of the Amazon-Google catalogues under `max_candidates`.

By default, a `FakeModel` answers with each pair's true label. `--model` uses a real model.
"""

import argparse
import csv
from pathlib import Path
from typing import Any, NamedTuple

import neurodl
from benchmarks.timing import print_header, print_row
from neurodl.testing import FakeModel

PROGRAM = """
    @gpt("Product A: {{a}}\\nProduct B: {{b}}\\nAre they the same product?", decide = true, max_candidates = %d)
    type same(bound a: String, bound b: String)
    type left(text: String), right(text: String)
    rel out(a, b) = left(a) and right(b) and same(a, b)
    query out
"""


class Catalogues(NamedTuple):
    left: list[str]
    right: list[str]
    matches: set[tuple[str, str]]


def read_catalogues(data_directory: Path, stride: int = 1) -> Catalogues:
    """Return the distinct texts of every `stride`-th row of each catalogue, and the partners of those left rows."""

    def read_rows(name: str) -> list[list[str]]:
        with (data_directory / "products" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))[1:]

    left, right = dict(read_rows("left")), dict(read_rows("right"))
    left_texts = set(list(left.values())[::stride])
    matches = {(left[a], right[b]) for a, b in read_rows("matches") if left[a] in left_texts}
    right_texts = set(list(right.values())[::stride]) | {text for _, text in matches}
    return Catalogues(sorted(left_texts), sorted(right_texts), matches)


def run_join(catalogues: Catalogues, max_candidates: int, **options: Any) -> neurodl.Result:
    program = neurodl.compile(PROGRAM % max_candidates, quiet=True, **options)
    return program.run({"left": catalogues.left, "right": catalogues.right})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that has products/")
    parser.add_argument("--model", help="a real model to use instead of the true labels")
    parser.add_argument("--stride", type=int, default=1, help="use only one in so many rows")
    parser.add_argument("--max-candidates", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    left, right, matches = catalogues = read_catalogues(arguments.data, arguments.stride)
    pair_count = len(left) * len(right)
    print(f"{len(left):,} x {len(right):,} distinct texts, {pair_count:,} pairs, {len(matches):,} matches\n")
    print_header("max_candidates", "calls", "share of the pairs", "recall", "precision")
    for count in arguments.max_candidates:
        result = run_join(catalogues, count, model=arguments.model or FakeModel(lambda a, b: (a, b) in matches))
        call_count, pairs = result.stats.model_calls + result.stats.cache_hits, set(result["out"])
        hit_count = len(pairs & matches)
        recall, precision = hit_count / len(matches), hit_count / max(len(pairs), 1)
        print_row(count, f"{call_count:,}", f"{call_count / pair_count:.3%}", recall, precision)


if __name__ == "__main__":
    main()
