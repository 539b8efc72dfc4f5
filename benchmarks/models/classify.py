"""Measures the accuracy, calibration and time of `@classify`, against sentence-transformers with scikit-learn.

`--data` is a directory with train.csv and test.csv, each with a header and the columns text and label.
"""

import argparse
import csv
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.timing import NEURODL, PYTHON, Timing, print_header, print_row, time_process

PROGRAM = """
@file("train.csv") type labelled(text: String, label: String)
@file("test.csv") type test(text: String, label: String)
@classify({options}, top = 1) type intent(bound text: String, free label: String)
rel name(l) = labelled(_, l)
rel answer(t, l) = test(t, _) and intent(t, l)
query answer
"""

BASELINE_SCRIPT = """
import csv, json
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

train, test = (list(csv.reader(open(name, encoding="utf-8")))[1:] for name in ("train.csv", "test.csv"))
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
model = LogisticRegression(C=100, max_iter=1000).fit(encoder.encode([t for t, _ in train]), [l for _, l in train])
rows = zip(test, model.predict_proba(encoder.encode([text for text, _ in test])))
answers = [{"tuple": [text, model.classes_[p.argmax()]], "probability": float(p.max())} for (text, _), p in rows]
print(json.dumps({"answer": answers}))
"""


def read_rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def write_rows(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text", "label"], *rows])


def sample_per_label(rows: list[list[str]], count: int, seed: int) -> list[list[str]]:
    rows_by_label, generator = defaultdict(list), random.Random(seed)
    for row in rows:
        rows_by_label[row[1]].append(row)
    return [row for group in rows_by_label.values() for row in generator.sample(group, min(count, len(group)))]


def print_result(title: str, timing: Timing, test_rows: list[list[str]]) -> None:
    """The calibration error is that of the most probable label, over 10 bins of equal width."""
    answers = {row["tuple"][0].strip(): row for row in json.loads(timing.output)["answer"]}
    is_correct = np.array([answers[text.strip()]["tuple"][1] == label for text, label in test_rows])
    confidences = np.array([answers[text.strip()].get("probability", 1) for text, _ in test_rows])
    gaps = np.bincount(np.minimum(confidences * 10, 9).astype(int), confidences - is_correct)
    error = np.abs(gaps).sum() / len(test_rows)
    print_row(title, f"{is_correct.mean():.1%}", f"{error:.3f}", timing.seconds, round(timing.megabytes))


def main() -> None:
    workloads = ("all", "baseline", "few", "names")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=workloads, help="the default is every workload")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1, help="the number of samples of ten examples per label")
    parser.add_argument("--model", help="an encoder to use instead of the default")
    parser.add_argument("--cache", type=Path, help="a cache to keep, instead of an empty one")
    arguments = parser.parse_args()
    selected = arguments.workloads or workloads
    train_rows, test_rows = (read_rows(arguments.data / name) for name in ("train.csv", "test.csv"))

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_rows(directory / "test.csv", test_rows)

        def run_neurodl(title: str, options: str, rows: list[list[str]]) -> None:
            write_rows(directory / "train.csv", rows)
            (directory / "intent.ndl").write_text(PROGRAM.format(options=options), "utf-8")
            cache = arguments.cache.resolve() if arguments.cache else directory / "cache"
            command = [NEURODL, "run", "intent.ndl", "--format", "json", "--cache", cache]
            command += ["--model", f"intent={arguments.model}"] if arguments.model else []
            print_result(title, time_process(command, cwd=directory), test_rows)

        print_header(f"{len(test_rows):,} test rows", "accuracy", "calibration error", "seconds", "MB")
        if "all" in selected:
            for title in f"{len(train_rows):,} examples", "the same, cached":
                run_neurodl(title, 'examples = "labelled"', train_rows)
        if "baseline" in selected:
            write_rows(directory / "train.csv", train_rows)
            baseline = time_process([PYTHON, "-c", BASELINE_SCRIPT], cwd=directory)
            print_result("sentence-transformers and scikit-learn", baseline, test_rows)
        for seed in range(arguments.seeds if "few" in selected else 0):
            run_neurodl(f"10 per label, seed {seed}", 'examples = "labelled"', sample_per_label(train_rows, 10, seed))
        if "names" in selected:
            run_neurodl("names only", 'choices = "name"', train_rows)


if __name__ == "__main__":
    main()
