"""Times nearest-neighbour search by `nearest<k>` and by `top<k>` over `soft_eq`, against a NumPy matrix product.

Each implementation runs in its own process, which generates the same vectors, searches, and prints a checksum of the
resulting pairs.
"""

import argparse
import time

import numpy as np

from benchmarks.timing import PYTHON, print_header, print_row, time_process

K = 10
RULES = {
    "nearest": f"rel found(q, d) = (_, d) := nearest<{K}>[d](x, y: question(q, x) and document(d, y))",
    "top": f"rel found(q, d) = d := top<{K}>(d: question(q, x) and document(d, y) and soft_eq<Tensor>(x, y))",
}


def search_with_numpy(queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Process `queries` in blocks, which is as fast as one matrix product and takes far less memory."""
    queries, documents = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (queries, documents))
    blocks = np.split(queries, range(250, len(queries), 250))
    best = np.concatenate([np.argpartition(block @ documents.T, -K)[:, -K:].copy() for block in blocks])
    return np.column_stack([np.arange(len(best)).repeat(K), best.ravel()])


def search_with_rule(rule: str, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
    import neurodl

    types = "type question(id: i32, vector: Tensor), document(id: i32, vector: Tensor)"
    facts = {
        name: {"id": np.arange(len(vectors)), "vector": vectors}
        for name, vectors in (("question", queries), ("document", documents))
    }
    return np.array(list(neurodl.compile(f"{types}\n{rule}\nquery found").run(facts)["found"]))


def run_search(name: str, sizes: list[int]) -> None:
    rng = np.random.default_rng(0)
    vectors = [rng.standard_normal((count, sizes[2]), dtype=np.float32) for count in sizes[:2]]
    start_time = time.perf_counter()
    pairs = search_with_numpy(*vectors) if name == "NumPy" else search_with_rule(RULES[name], *vectors)
    print(time.perf_counter() - start_time, ((pairs[:, 0] + 1) * pairs[:, 1]).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs=3, type=int, default=[1000, 100_000, 384], help="queries, rows, width")
    parser.add_argument("--implementation", choices=["NumPy", *RULES], help="run only this one, in this process")
    arguments = parser.parse_args()
    if arguments.implementation:
        run_search(arguments.implementation, arguments.sizes)
        return
    print_header("Search", "Seconds", "Whole process", "Peak MB", "Same pairs")
    expected = None
    for name in ("NumPy", *RULES):
        command = [PYTHON, "-m", "benchmarks.nearest", "--implementation", name, "--sizes", *map(str, arguments.sizes)]
        timing = time_process(command, repeat=3)
        seconds, checksum = timing.output.split()
        expected = expected or checksum
        print_row(name, float(seconds), timing.seconds, round(timing.megabytes), checksum == expected)


if __name__ == "__main__":
    main()
