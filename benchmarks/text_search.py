"""Times `text_search<10>` against `bm25s`, each in a process of its own that reads two CSV files and writes one.

A text has 8 to 20 words, drawn by their frequency in real prose, and a product code. A query has six words of one text,
one of them with a character missing. Recall is the fraction of queries for which that text is among the results.
"""

import argparse
import csv
import random
import re
import tempfile
from pathlib import Path

from benchmarks.timing import NEURODL, PYTHON, print_header, print_row, time_process

K = 10
PROGRAM = f"""
type question(id: i32, text: String), document(id: i32, text: String)
rel hit(q, d, s) = (s, d) := text_search<{K}>[d](x, y: question(q, x) and document(d, y))
query hit
"""
PYTHON_RUN = """
import neurodl, pathlib
facts = {name: pathlib.Path(f"{name}.csv") for name in ("question", "document")}
for q, d, s in neurodl.load("search.ndl").run(facts)["hit"]:
    print(f"{q},{d},{s}")
"""
BM25S_RUN = f"""
import bm25s, csv
questions, documents = ([row[1] for row in csv.reader(open(path))][1:] for path in ("question.csv", "document.csv"))
index = bm25s.BM25()
index.index(bm25s.tokenize(documents, show_progress=False), show_progress=False)
tokens = bm25s.tokenize(questions, show_progress=False)
hits, scores = index.retrieve(tokens, k={K}, n_threads=%d, show_progress=False)
for q, row in enumerate(zip(hits.tolist(), scores.tolist())):
    for d, s in zip(*row):
        print(f"{{q}},{{d}},{{s}}")
"""


def write_inputs(directory: Path, prose_paths: list[Path], query_count: int, text_count: int) -> None:
    rng = random.Random(0)
    words = re.findall(r"[A-Za-z]+", " ".join(path.read_text("utf-8") for path in prose_paths))
    texts = [[*rng.choices(words, k=rng.randint(8, 20)), f"{rng.getrandbits(24):X}"] for _ in range(text_count)]
    queries = [rng.sample(text, 6) for text in texts[:query_count]]
    for query in queries:
        index = rng.randrange(len(query[0]))
        query[0] = query[0][:index] + query[0][index + 1 :]
    for name, rows in (("question", queries), ("document", texts)):
        with open(directory / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(map(" ".join, rows))])
    (directory / "search.ndl").write_text(PROGRAM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs=2, type=int, default=[10_000, 100_000], help="queries, texts")
    default_prose = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    parser.add_argument("--prose", nargs="+", type=Path, default=default_prose, help="files to draw words from")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    inputs = [f"--input={name}={name}.csv" for name in ("question", "document")]
    commands = {
        "neurodl, command line": [NEURODL, "run", "search.ndl", *inputs, "--format=csv"],
        "neurodl, Python": [PYTHON, "-c", PYTHON_RUN],
        "bm25s, one thread": [PYTHON, "-c", BM25S_RUN % 0],
        "bm25s, all cores": [PYTHON, "-c", BM25S_RUN % -1],
    }
    print_header("Search", "Seconds", "Peak MB", f"Recall at {K}")
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), arguments.prose, *arguments.sizes)
        for name, command in commands.items():
            timing = time_process(command, repeat=arguments.repeat, cwd=Path(directory))
            recall = sum(q == d for q, d, _ in csv.reader(timing.output.splitlines())) / arguments.sizes[0]
            print_row(name, timing.seconds, round(timing.megabytes), recall)


if __name__ == "__main__":
    main()
