"""`PredictionLog`: the answers of an execution's models, which `credible_interval`, `review` and `diff` analyse."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from neurodl.errors import Span
from neurodl.foreign.attribute import Header
from neurodl.foreign.predicate import Answers
from neurodl.runtime.execution import Execution

if TYPE_CHECKING:
    from neurodl.statistics.calibration import Outcomes

type Row = tuple[Any, ...]


class Prediction(Struct, eq=False):
    """The `answers` of one model predicate to a batch of `inputs`. They have probabilities even under `decide`."""

    header: Header
    # The constants of each input, and the free constants of each answer.
    inputs: list[Row]
    outputs: list[Row]
    answers: Answers
    # As `Predictor.get_choices`, for some of `inputs`.
    get_choices: Callable[[Sequence[Row]], list[tuple[Sequence[Any], ...]]]


class CalibrationSample(Struct, eq=False):
    """The rows of a predicate's `calibration_data`, with their calibrated `outcomes`."""

    inputs: list[Row]
    outcomes: Outcomes
    # The indices of the closed columns among the free ones. An outcome's class is the tuple of their values.
    closed_indices: list[int]


class MarginalSums(Struct, eq=False):
    """For each group id, the sum of `values` times the probabilities of `tags`. Without `values`, a probability."""

    tags: np.ndarray
    groups: np.ndarray
    values: np.ndarray | None = None


class PredictionLog:
    """An execution service. It stays empty unless `is_enabled` is set before the evaluation."""

    def __init__(self, execution: Execution) -> None:
        self.is_enabled = False
        self.predictions: list[Prediction] = []
        # The tags that the evaluator has created for uncertain answers.
        self.answer_tags: dict[Answers, np.ndarray] = {}
        # By `Answers.identities`: the probability of the outcome that `decide` has selected, even if it is no row.
        self.confidences: dict[Hashable, float] = {}
        # By predicate name.
        self.calibration_samples: dict[str, CalibrationSample] = {}
        # By the span of each aggregation that reads this log: the result of `find_calibrated_inputs` for its source.
        self.calibrated_inputs: dict[Span, dict[str, bool]] = {}
        # The tags of events, and a content hash of each.
        self.event_hashes: list[tuple[np.ndarray, np.ndarray]] = []
        # The marginals that aggregators have turned into certain values, which ends their path through the graph.
        self.marginal_sums: list[MarginalSums] = []

    def add_marginal_sums(
        self, tags: np.ndarray, groups: np.ndarray | None = None, values: np.ndarray | None = None
    ) -> None:
        if self.is_enabled:
            self.marginal_sums.append(MarginalSums(tags, np.arange(len(tags)) if groups is None else groups, values))
