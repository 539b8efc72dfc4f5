"""Measures how `--cluster local` scales from one single-core worker to two, and the driver's CPU time per row.

Start-up is excluded: a warm-up run starts the cluster and loads the model on every worker.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import neurodl
from benchmarks.models.clip import LABELS, generate_photos
from benchmarks.timing import print_header, print_row

CLIP = f"""
@clip({str(LABELS).replace("'", '"')}, decide = true)
type kind(bound Tensor, String)
rel top(p, l) = path(p) and kind($load_image(p), l)
query top
"""
CLOSURE = """
type edge(i32, i32)
rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))
query path
"""


def measure_run(source: str, facts: dict[str, Any], **options: Any) -> tuple[float, float, int]:
    """Return the wall-clock seconds, the CPU seconds of this process, and the number of result rows."""
    program = neurodl.compile(source, quiet=True, **options)
    with tempfile.TemporaryDirectory() as cache:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        [rows] = program.run(facts, cache=cache).values()
        return time.perf_counter() - start_time, time.process_time() - start_cpu_time, len(rows)


def compare_worker_counts(title: str, source: str, facts: dict[str, Any], repeat: int) -> None:
    # The warm-up must last long enough for the last worker to start and receive a batch.
    measure_run(source, facts, cluster="local", threads=2)
    rounds = [[measure_run(source, facts, cluster="local", threads=count) for count in (1, 2)] for _ in range(repeat)]
    print_header(title, "seconds", "rows a second", "of linear", "driver µs per row", "workers it can feed")
    single_worker_seconds = 0.0
    for workers, runs in enumerate(zip(*rounds, strict=True), 1):
        seconds, driver_seconds, rows = sorted(runs)[len(runs) // 2]
        single_worker_seconds = single_worker_seconds or seconds
        efficiency = f"{single_worker_seconds / seconds / workers:.0%}"
        print_row(
            workers,
            seconds,
            f"{rows / seconds:,.1f}",
            efficiency,
            f"{driver_seconds / rows * 1e6:.4g}",
            int(single_worker_seconds / driver_seconds),
        )
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=256)
    parser.add_argument("--width", type=int, default=1024, help="the width of the generated photos, in pixels")
    parser.add_argument(
        "--nodes", type=int, default=4000, help="the graph's node count; it has five times as many edges"
    )
    parser.add_argument("--repeat", type=int, default=3, help="show the median of this many runs")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        paths = list(map(str, generate_photos(Path(directory), arguments.photos, arguments.width)))
        compare_worker_counts(f"workers, on {len(paths)} photos", CLIP, {"path": paths}, arguments.repeat)
    edges = {"edge": np.random.default_rng(3).integers(0, arguments.nodes, (5 * arguments.nodes, 2))}
    compare_worker_counts(f"workers, on the closure of {arguments.nodes:,} nodes", CLOSURE, edges, arguments.repeat)
    print(f"The closure on two threads, with no cluster: {measure_run(CLOSURE, edges, threads=2)[0]:.3g} s")


if __name__ == "__main__":
    main()
