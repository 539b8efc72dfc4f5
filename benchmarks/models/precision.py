"""Compares language models on three few-shot tasks, and each model's reduced precision with float32.

python -m benchmarks.models.precision --data DIRECTORY --models HuggingFaceTB/SmolLM2-360M-Instruct

`--data` holds `movies/`, `banking77/` and `products/`. With `--cache`, a later run reuses the answers, and then
reports no speed.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

import neurodl
from benchmarks.timing import print_header, print_row
from neurodl.models.predictors.client import DEFAULT_LANGUAGE_MODEL

PROGRAM = """
@gpt({prompt}, choices = "labels", examples = "shown")
type classify(bound text: String, free label: String)
type labels(String), shown(String, String), question(String)
rel out(t, l) = question(t) and classify(t, l)
query out
"""
INTENT_COUNT = 8


class Task(NamedTuple):
    prompt: str
    # Pairs of a text and its label.
    rows: list[tuple[str, str]]
    examples_per_label: int


def read_rows(path: Path, *columns: str) -> list[tuple[str, ...]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


def read_movies(directory: Path) -> Task:
    rows = [(text, label.lower()) for text, label in read_rows(directory / "reviews.csv", "text", "sentiment")]
    return Task("Review: {{text}}\nSentiment: {{label}}", rows, 3)


def read_banking77(directory: Path) -> Task:
    rows = read_rows(directory / "test.csv", "text", "category")
    intents = random.Random(0).sample(sorted({intent for _, intent in rows}), INTENT_COUNT)
    return Task("Customer: {{text}}\nIntent: {{label}}", [(text, label) for text, label in rows if label in intents], 1)


def read_products(directory: Path) -> Task:
    """Pair each matched product with its match, and with the other product that shares the most words."""
    left, right = (
        {key: text.partition(" |")[0] for key, text in read_rows(directory / f"{side}.csv", "id", "text")}
        for side in ("left", "right")
    )
    matches, rows = read_rows(directory / "matches.csv", "left", "right"), []
    for left_id, right_id in matches:
        words, excluded_ids = set(left[left_id].split()), {other for key, other in matches if key == left_id}
        other_ids = (key for key in right if key not in excluded_ids)
        other_id = max(other_ids, key=lambda key: len(words.intersection(right[key].split())))
        rows += [
            (f"A: {left[left_id]}\nB: {right[key]}", label) for key, label in ((right_id, "yes"), (other_id, "no"))
        ]
    return Task("{{text}}\nAre A and B the same product? {{label}}", rows, 3)


TASK_READERS = {"movies": read_movies, "banking77": read_banking77, "products": read_products}


def run_task(task: Task, row_count: int, **options: object) -> tuple[np.ndarray, np.ndarray, float | str]:
    """Return the probabilities of each row's labels, the index of each correct label, and the rows per second."""
    rows = list(dict(task.rows).items())
    random.Random(0).shuffle(rows)
    labels = sorted({label for _, label in rows})
    examples = [row for label in labels for row in [row for row in rows if row[1] == label][: task.examples_per_label]]
    questions = [row for row in rows if row not in examples][:row_count]
    facts = {"labels": labels, "shown": [row for row in rows if row in examples]}
    program = neurodl.compile(PROGRAM.format(prompt=json.dumps(task.prompt)), **options)
    # The first run loads the model.
    program.run(facts | {"question": [rows[-1][0]]})
    result = program.run(facts | {"question": [text for text, _ in questions]})
    probabilities, stats = result["out"].probabilities(), result.stats.models["classify"]
    matrix = np.array([[probabilities.get((text, label), 0) for label in labels] for text, _ in questions])
    speed = "cached" if stats.hits else len(questions) / stats.seconds
    return matrix, np.array([labels.index(label) for _, label in questions]), speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_LANGUAGE_MODEL])
    parser.add_argument("--tasks", nargs="+", default=list(TASK_READERS), choices=TASK_READERS)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--precision", default="int8", help="the precision to compare with float32")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    tasks = {name: TASK_READERS[name](arguments.data / name) for name in arguments.tasks}
    options = {"cache": arguments.cache} if arguments.cache else {"no_cache": True}
    measures = (f"{measure}, {name}" for measure in ("accuracy", "rows/s") for name in ("float32", arguments.precision))
    print_header("model", "task", *measures, "same top choice", "mean difference of its probability")
    for model in arguments.models:
        for name, task in tasks.items():
            (expected, correct_labels, expected_speed), (actual, _, speed) = (
                run_task(task, arguments.rows, model=model, precision=precision, **options)
                for precision in ("float32", arguments.precision)
            )
            expected_labels, actual_labels = expected.argmax(1), actual.argmax(1)
            accuracies = (np.mean(labels == correct_labels) for labels in (expected_labels, actual_labels))
            differences = np.abs(actual - expected)[np.arange(len(actual)), expected_labels]
            agreement = np.mean(expected_labels == actual_labels)
            print_row(model, name, *accuracies, expected_speed, speed, agreement, differences.mean())


if __name__ == "__main__":
    main()
