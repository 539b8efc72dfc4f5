"""Counts the model calls of searches over SemBench's film reviews, against a sequential search in the same order.

By default, a `FakeModel` answers with each review's true label. `--model` uses a real model, whose own answers the
sequential search then replays. `--warm` times runs over generated rows whose answers are all cached.
`--cascade` counts the calls of a cascade over banking77, and `--guarantees` simulates each guarantee of a cascade.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import neurodl
from benchmarks.models.cascades import report_intent_calls, report_violations
from benchmarks.timing import print_header, print_row
from neurodl.testing import FakeModel

SEED = 1234
DECLARATIONS = """
    type review(film: String, id: i64, day: String, text: String)
    @gpt("Review: {{text}}\\nIts sentiment is {{label}}", choices = ["positive", "negative"], decide = true)
    type sentiment(bound text: String, free label: String)
    rel label(film, id, label) = review(film, id, _, text) and sentiment(text, label)
"""
POSITIVE = 'sentiment(text, "positive")'
PAIR = "label(film, a, x) and label(film, b, y) and x != y and a < b"


class Review(NamedTuple):
    film: str
    id: int
    day: str
    text: str


type Labeller = Callable[[str], str]


def hash_value(seed: int, value: str | int, is_input: bool = False) -> int:
    """Return the key by which neurodl orders `value`, as a column under a limit or as the input of a call."""
    from neurodl.values.dictionary import ValueDictionary
    from neurodl.values.hashing import get_hash_sort_keys, get_quick_sort_keys
    from neurodl.values.types import Type

    dictionary, type_ = ValueDictionary(), Type.STRING if isinstance(value, str) else Type.I64
    codes = dictionary.encode_constants([value], type_)
    if is_input:
        return get_quick_sort_keys(dictionary, [codes], [type_], 1, seed).item()
    return get_hash_sort_keys(dictionary, codes, type_, seed).item()


def take_hits(reviews: Iterable[Review], get_label: Labeller, count: int) -> list[Review]:
    return list(islice((review for review in reviews if get_label(review.text) == "positive"), count))


def search_any_hit(reviews: list[Review], get_label: Labeller, get_key: Callable[..., int]) -> None:
    take_hits(sorted(reviews, key=lambda review: get_key(review.text, is_input=True)), get_label, 1)


def search_five_hits(reviews: list[Review], get_label: Labeller, get_key: Callable[..., int]) -> None:
    take_hits(sorted(reviews, key=lambda review: get_key(review.id)), get_label, 5)


def search_ten_pairs(reviews: list[Review], get_label: Labeller, get_key: Callable[..., int]) -> None:
    ordered = sorted(reviews, key=lambda review: (get_key(review.film), get_key(review.id)))
    films = (list(group) for _, group in groupby(ordered, attrgetter("film")))
    pairs = ((a, b) for film in films for a in film for b in film if a.id < b.id)
    list(islice((pair for pair in pairs if get_label(pair[0].text) != get_label(pair[1].text)), 10))


def search_latest_hits(reviews: list[Review], get_label: Labeller, get_key: Callable[..., int]) -> None:
    ordered = sorted(
        reviews, key=lambda review: (review.film, review.day, -get_key(review.text, is_input=True)), reverse=True
    )
    for _, film in groupby(ordered, attrgetter("film")):
        take_hits(film, get_label, 1)


# By name: the rules and query, and the sequential search.
JOBS = {
    "exists": (f"rel out = exists(text: review(_, _, _, text) and {POSITIVE}) query out", search_any_hit),
    "five hits": (f"rel out(id) = review(_, id, _, text) and {POSITIVE} query out limit 5", search_five_hits),
    "ten disagreeing pairs": (f"rel out(film, a, b) = {PAIR} query out limit 10", search_ten_pairs),
    "latest hit per film": (
        f"rel out(film, day) = day := max(day: review(film, _, day, text) and {POSITIVE}) query out",
        search_latest_hits,
    ),
}


def read_reviews(data_directory: Path) -> tuple[list[Review], dict[str, str]]:
    """Return the distinct reviews, and the label of each text."""
    with (data_directory / "movies" / "reviews.csv").open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    reviews = {Review(record["movie"], int(record["review"]), record["date"], record["text"]) for record in records}
    return sorted(reviews), {record["text"]: record["sentiment"].lower() for record in records}


def count_calls(job: str, reviews: list[Review], get_label: Labeller, seed: int, **options: Any) -> tuple[int, int]:
    """Return the number of distinct requests that neurodl makes for `job`, and that of the sequential search."""
    rules, search = JOBS[job]
    stats = neurodl.compile(DECLARATIONS + rules, seed=seed, quiet=True, **options).run({"review": reviews}).stats
    search(reviews, counted_labeller := cache(get_label), partial(hash_value, seed))
    return stats.model_calls + stats.cache_hits, counted_labeller.cache_info().currsize


def compare_searches(data_directory: Path, model: str | None, seed_count: int) -> None:
    reviews, labels = read_reviews(data_directory)
    with tempfile.TemporaryDirectory() as cache_directory:
        options = {"model": model or FakeModel(labels), "cache": cache_directory}
        program = neurodl.compile(f"{DECLARATIONS} query label", quiet=True, **options)

        def get_label(text: str) -> str:
            return next(iter(program.run({"review": [("", 0, "", text)]})["label"]))[2] if model else labels[text]

        print(f"{len(reviews):,} reviews with {len(labels):,} distinct texts; medians over {seed_count} seed(s)\n")
        print_header("job", "calls", "sequential search", "highest calls / (2 * sequential + 16)")
        for job in JOBS:
            seeds = range(SEED, SEED + seed_count)
            calls, sequential = np.array([count_calls(job, reviews, get_label, seed, **options) for seed in seeds]).T
            print_row(job, round(np.median(calls)), round(np.median(sequential)), max(calls / (2 * sequential + 16)))


def iter_warm_times(row_count: int, repeat: int = 3) -> Iterator[tuple[str, float]]:
    """Yield the fastest time of programs that need every answer, which is the worst case for early stopping."""
    reviews = [
        (f"film {index % 1000}", index, f"{index * 7919 % 9973:04}", f"text {index}") for index in range(row_count)
    ]
    programs = {"every row": "query label", **{job: JOBS[job][0] for job in ("exists", "latest hit per film")}}
    programs["exists, through a relation"] = 'rel out() = label(_, _, "positive") query out'
    with tempfile.TemporaryDirectory() as cache_directory:
        options = {"model": FakeModel({}, default="negative"), "cache": cache_directory, "quiet": True}
        neurodl.compile(f"{DECLARATIONS} query label", **options).run({"review": reviews})
        for name, rules in programs.items():
            program, seconds = neurodl.compile(DECLARATIONS + rules, **options), []
            for _ in range(repeat):
                start_time = time.perf_counter()
                program.run({"review": reviews}, cached_only=True)
                seconds.append(time.perf_counter() - start_time)
            yield name, min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory that has movies/ and banking77/")
    parser.add_argument("--model", help="a real model to use instead of the true labels")
    parser.add_argument("--seeds", type=int, default=20, help="the number of seeds for each job")
    parser.add_argument("--warm", type=int, metavar="ROWS", help="time runs over ROWS cached answers")
    parser.add_argument("--cascade", action="store_true", help="run the cascade on --data instead of the searches")
    parser.add_argument("--guarantees", action="store_true", help="count the violations of each guarantee")
    arguments = parser.parse_args()
    if not (arguments.data or arguments.warm or arguments.guarantees):
        parser.error("give --data, --warm or --guarantees")
    if arguments.guarantees:
        report_violations(arguments.seeds)
    if arguments.data and arguments.cascade:
        report_intent_calls(arguments.data, range(SEED, SEED + arguments.seeds))
    elif arguments.data:
        compare_searches(arguments.data, arguments.model, arguments.seeds)
    if arguments.warm:
        print_header("job", "seconds")
        for row in iter_warm_times(arguments.warm):
            print_row(*row)


if __name__ == "__main__":
    main()
