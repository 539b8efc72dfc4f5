"""Measures `calibration_data`, `credible_interval` and `review` on film reviews.

`reviews.csv` in the data directory has the columns movie, review, text and sentiment, as in SemBench's Movie scenario.
The model scores a sample of the reviews once. The experiments replay those scores, and those of simulated models.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import numpy as np

import neurodl
from neurodl.statistics.binomial import compute_interval
from neurodl.testing import FakeModel

FILM_COUNT, MAX_REVIEWS_PER_FILM = 13, 50
CALIBRATION_ROWS, INTERVAL_ROWS = 200, 40
PROGRAM = """
type review(film: String, text: String), checked(text: String, answer: bool)
@gpt("Is this film review positive? {{text}}" OPTIONS)
type positive(bound text: String)

rel liked(text) = review(_, text) and positive(text)
rel size(film, n) = n := count(t: review(film, t))
rel likes(film, n) = n := count(t: review(film, t) and liked(t) where film: size(film, _))
rel share(film, n as f64 / m as f64) = likes(film, n) and size(film, m)
rel total(n) = n := count(t: liked(t))
rel total_interval(mean, lower, upper) = (mean, lower, upper) := credible_interval<0.95>(n: total(n))
rel film_interval(film, mean, lower, upper) = (mean, lower, upper) := credible_interval<0.95>(s: share(film, s))
"""


def compile_program(option: str = "", **options: object) -> neurodl.Program:
    return neurodl.compile(PROGRAM.replace(" OPTIONS", option and f', {option} = "checked"'), quiet=True, **options)


class Sample:
    """The first reviews, by id, of the films that have the most. Each text occurs once."""

    def __init__(self, directory: Path) -> None:
        with open(directory / "reviews.csv", encoding="utf-8", newline="") as stream:
            rows = sorted({row["text"]: row for row in csv.DictReader(stream)}.values(), key=lambda row: row["review"])
        self.films = sorted(film for film, _ in Counter(row["movie"] for row in rows).most_common(FILM_COUNT))
        rows = [
            row for film in self.films for row in [row for row in rows if row["movie"] == film][:MAX_REVIEWS_PER_FILM]
        ]
        self.reviews = [(row["movie"], row["text"]) for row in rows]
        self.truth = {row["text"]: row["sentiment"] == "POSITIVE" for row in rows}
        self.true_shares = {
            film: np.mean([self.truth[text] for name, text in self.reviews if name == film]) for film in self.films
        }

    def shuffle_texts(self, seed: int) -> list[str]:
        texts = list(self.truth)
        return [texts[index] for index in np.random.default_rng(seed).permutation(len(texts))]

    def label_texts(self, texts: list[str]) -> list[tuple[str, bool]]:
        return [(text, self.truth[text]) for text in texts]

    def build_facts(self, checked_texts: list[str]) -> dict[str, object]:
        return {"review": self.reviews, "checked": self.label_texts(checked_texts)}


def simulate_models(sample: Sample) -> dict[str, dict[str, float]]:
    generator, signs = np.random.default_rng(0), 2 * np.array(list(sample.truth.values())) - 1
    evidence = 1.2 * signs + generator.normal(size=len(signs))
    film_biases = dict(zip(sample.films, generator.normal(size=len(sample.films)), strict=True))
    logits = {
        "simulated: optimistic": 3 * evidence + 4,
        "simulated: biased by film": 3 * (evidence + [film_biases[film] for film, _ in sample.reviews]),
    }
    return {name: dict(zip(sample.truth, 1 / (1 + np.exp(-values)), strict=True)) for name, values in logits.items()}


def measure_calibration(sample: Sample, model: FakeModel, seed_count: int) -> None:
    for option in ("", "calibration_data"):
        program, results = compile_program(option, model=model), []
        for texts in map(sample.shuffle_texts, range(seed_count)):
            truth = {"positive": sample.label_texts(texts[CALIBRATION_ROWS:])}
            metrics = neurodl.evaluate_relations(program, truth, sample.build_facts(texts[:CALIBRATION_ROWS]))[
                "positive"
            ]
            results.append((metrics["accuracy"], metrics["calibration_error"]))
        accuracy, error = np.mean(results, axis=0)
        print(
            f"  {option or 'uncalibrated'}: accuracy {accuracy:.3f}, "
            f"calibration error {error:.3f} (worst {np.max(results, axis=0)[1]:.3f})"
        )


def measure_intervals(sample: Sample, model: FakeModel, seed_count: int) -> None:
    program, results, film_results = compile_program("calibration_data", model=model), [], []
    true_count = sum(sample.truth.values())
    for seed in range(seed_count):
        texts = sample.shuffle_texts(seed)[:INTERVAL_ROWS]
        [(_, lower, upper)] = program.run(sample.build_facts(texts), query="total_interval")["total_interval"]
        share = np.mean([sample.truth[text] for text in texts])
        exact_width = np.ptp(compute_interval(round(share * len(texts)), len(texts)))
        normal_width = 2 * 1.96 * np.sqrt(share * (1 - share) / len(texts))
        results.append((lower <= true_count <= upper, (upper - lower) / len(sample.truth), normal_width, exact_width))
        if seed % 10 == 0:
            for film, _, lower, upper in program.run(sample.build_facts(texts), query="film_interval")["film_interval"]:
                film_results.append((lower <= sample.true_shares[film] <= upper, upper - lower))
    text = "  overall share: coverage {:.3f}, width {:.3f}; the checked rows alone: {:.3f} (normal), {:.3f} (exact)"
    print(text.format(*np.mean(results, axis=0)))
    print("  share per film: coverage {:.3f}, width {:.3f}".format(*np.mean(film_results, axis=0)))


def measure_review(sample: Sample, model: FakeModel, seed_count: int) -> None:
    program = compile_program("overrides", model=model, query="share")

    def compute_errors(texts: list[str]) -> np.ndarray:
        """Return the mean absolute error of the films' expected shares, and of their ranks."""
        from scipy.stats import rankdata

        shares = dict.fromkeys(sample.films, 0.0)
        for (film, share), probability in program.run(sample.build_facts(texts))["share"].probabilities().items():
            shares[film] += share * probability
        estimates, truths = (np.array(list(values.values())) for values in (shares, sample.true_shares))
        return np.array([np.abs(estimates - truths).mean(), np.abs(rankdata(estimates) - rankdata(truths)).mean()])

    initial = compute_errors([])
    for limit in (20, 50, 100):
        selected = [item.inputs[0] for item in neurodl.review_answers(program, sample.build_facts([]), limit=limit)]
        removed = initial - compute_errors(selected)
        baseline = initial - np.mean(
            [compute_errors(sample.shuffle_texts(seed)[:limit]) for seed in range(seed_count)], axis=0
        )
        for index, name in enumerate(("share", "rank")):
            print(
                f"  {limit} checks remove {removed[index]:.4f} of the {name} error {initial[index]:.4f}; "
                f"random ones {baseline[index]:.4f}"
            )


def main() -> None:
    experiments = {
        "calibration": (measure_calibration, 20),
        "intervals": (measure_intervals, 200),
        "review": (measure_review, 20),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of reviews.csv")
    parser.add_argument("--model", help="default: neurodl's default model")
    parser.add_argument("--only", choices=experiments, action="append")
    parser.add_argument("--simulated", action="store_true", help="use simulated models, and load no real one")
    arguments = parser.parse_args()
    sample = Sample(arguments.data)
    if arguments.simulated:
        scores_by_model = simulate_models(sample)
    else:
        liked = (
            compile_program().run(sample.build_facts([]), query="liked", model=arguments.model)["liked"].probabilities()
        )
        scores_by_model = {arguments.model or "default model": {text: liked.get((text,), 0.0) for text in sample.truth}}
    for name, scores in scores_by_model.items():
        print(f"{name}, {len(scores)} reviews", flush=True)
        for experiment in arguments.only or experiments:
            measure, seed_count = experiments[experiment]
            measure(sample, FakeModel(lambda text, scores=scores: float(scores[text])), seed_count)


if __name__ == "__main__":
    main()
