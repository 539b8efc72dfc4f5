"""The cached form of a language model's answer, which is a flat list of tuples, and probability intervals."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class ProbabilityInterval(NamedTuple):
    """A probability that the model determines only within bounds. It is cached as a JSON array."""

    # For ranking, and for the provenances that cannot use bounds.
    estimate: float
    lower: float
    upper: float
    # 1 minus the sum of `lower` over all outcomes of the request, including "unknown".
    unassigned: float


type Probability = float | ProbabilityInterval
# The concatenated tuples that answer one request. If the task has probabilities, each tuple is followed by its
# probability, and the tuples are in order of descending probability.
type FlatAnswer = Sequence[Any]
# The values of one field with their probabilities. The value None means "unknown".
type Distribution = Sequence[tuple[Any, Probability]]


def get_bounds(probability: Probability) -> ProbabilityInterval:
    if isinstance(probability, ProbabilityInterval):
        return probability
    return ProbabilityInterval(probability, probability, probability, 0)


def get_estimate(probability: Probability) -> float:
    return probability.estimate if isinstance(probability, ProbabilityInterval) else probability


def flatten_tuples(tuples: Iterable[Sequence[Any]]) -> FlatAnswer:
    """Concatenate the distinct `tuples`, which have no probabilities."""
    return list(itertools.chain.from_iterable(dict.fromkeys(map(tuple, tuples))))


def flatten_scored_tuples(tuples: Iterable[tuple[Sequence[Any], Probability]]) -> FlatAnswer:
    """Sort and concatenate `(values, probability)` pairs, omitting those with probability 0 or an unknown value."""
    ranked = sorted(tuples, key=lambda pair: -get_estimate(pair[1]))
    return [
        cell
        for values, probability in ranked
        if get_estimate(probability) > 0 and None not in values
        for cell in (*values, probability)
    ]


def combine_distributions(distributions: Sequence[Distribution]) -> FlatAnswer:
    """Return the product distribution of the fields' `distributions`."""
    return flatten_scored_tuples(
        ([value for value, _ in cells], _multiply_probabilities([probability for _, probability in cells]))
        for cells in itertools.product(*distributions)
    )


def _multiply_probabilities(probabilities: Sequence[Any]) -> Probability:
    if not any(isinstance(probability, ProbabilityInterval) for probability in probabilities):
        return math.prod(probabilities)
    estimates, lowers, uppers, unassigned = zip(*map(get_bounds, probabilities), strict=True)
    any_unassigned = functools.reduce(lambda left, right: left + right - left * right, unassigned)
    return ProbabilityInterval(math.prod(estimates), math.prod(lowers), math.prod(uppers), any_unassigned)


def split_tuples(answer: FlatAnswer, width: int) -> list[tuple[Any, ...]]:
    return list(itertools.batched(answer, width, strict=False))
