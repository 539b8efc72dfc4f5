"""The cascade jobs of `model_calls`: calls on banking77, and violations of each guarantee in simulations."""

import csv
import time
from pathlib import Path

import numpy as np

import neurodl
from benchmarks.timing import print_header, print_row
from neurodl.statistics.cascade import Guarantee, run_cascade
from neurodl.testing import FakeModel

GUARANTEES = {
    "accuracy": ("min_accuracy",),
    "recall": ("min_recall",),
    "precision": ("min_precision",),
    "recall and precision": ("min_recall", "min_precision"),
}
PROXIES = ("calibrated", "overconfident", "useless")
INTENT_PROGRAM = """
    type message(text: String), category(name: String)
    @gpt("Message: {{text}}\\nIts intent is {{name}}", choices = "category", decide = true, min_accuracy = 0.95)
    type intent(bound text: String, free name: String)
    rel out(text, name) = message(text) and intent(text, name)
    query out
"""
_YES_SHARE = 0.4


def simulate_cascade(guarantee: Guarantee, proxy: str, input_count: int, seed: int) -> tuple[float, bool]:
    """Return the share of the inputs that the model receives, and whether the result violates `guarantee`."""
    # The population is the same for all seeds, which only shuffle and sample it.
    population_generator, generator = np.random.default_rng(0), np.random.default_rng(seed + 1)
    truth = (population_generator.random(input_count) < _YES_SHARE).astype(int)
    if proxy == "calibrated":
        log_odds = 4 * population_generator.normal(4 * truth - 2) + np.log(_YES_SHARE / (1 - _YES_SHARE))
    elif proxy == "overconfident":
        # Its error rate slightly exceeds the allowed one, and no margin reveals the errors.
        minimum = guarantee.min_accuracy or guarantee.min_recall or guarantee.min_precision or 1
        log_odds = 8 * (2 * truth - 1) * np.where(np.arange(input_count) < 1.2 * (1 - minimum) * input_count, -1, 1)
    else:
        log_odds = population_generator.normal(0, 4, input_count)
    order = generator.permutation(input_count)
    truth, log_odds = truth[order], log_odds[order]
    labels, is_approximate = run_cascade(
        input_count,
        guarantee,
        truth.__getitem__,
        lambda labels: ((log_odds > 0).astype(int), np.tanh(np.abs(log_odds) / 2)),
        is_trainable=False,
        generator=generator,
        significance_levels=guarantee.iter_significance_levels(),
    )
    true_positive_count = (labels & truth).sum()
    return 1 - is_approximate.mean(), (
        (labels == truth).mean() < (guarantee.min_accuracy or 0)
        or true_positive_count < (guarantee.min_recall or 0) * truth.sum()
        or true_positive_count < (guarantee.min_precision or 0) * labels.sum()
    )


def report_violations(seed_count: int, input_count: int = 1000) -> None:
    print_header("minimum of 0.9", "proxy", "mean share of calls", f"violations in {seed_count} seeds")
    for name, options in GUARANTEES.items():
        for proxy in PROXIES:
            guarantee = Guarantee(**dict.fromkeys(options, 0.9))
            results = np.array([simulate_cascade(guarantee, proxy, input_count, seed) for seed in range(seed_count)])
            print_row(name, proxy, results[:, 0].mean(), int(results[:, 1].sum()))


def report_intent_calls(data_directory: Path, seeds: range) -> None:
    """Run each seed twice. The second run is warm."""
    with (data_directory / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        labels = {record["text"]: record["category"] for record in csv.DictReader(file)}
    facts = {"message": list(zip(labels)), "category": list(zip(set(labels.values())))}
    print_header("seed", "calls", "share of the inputs", "accuracy", "warm seconds")
    for seed in seeds:
        program = neurodl.compile(INTENT_PROGRAM, model=FakeModel(labels), seed=seed, quiet=True)
        result, start_time = program.run(facts), time.perf_counter()
        program.run(facts, cached_only=True)
        accuracy, calls = len(labels.items() & set(result["out"])) / len(labels), result.stats.model_calls
        print_row(seed, calls, calls / len(labels), accuracy, time.perf_counter() - start_time)
