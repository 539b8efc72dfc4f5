"""Selects the inputs that a model must answer, so that a proxy can answer the others under a statistical guarantee.

Each guarantee is a budget for the total cost of the proxy's errors on the pending inputs. Two kinds of batch alternate:

- A *targeted* batch has the inputs on which the proxy is most probably wrong. It removes errors and trains the proxy.
- A *sample* is drawn at random, with weights and without replacement, while the proxy's predictions are fixed. It
  updates a betting martingale for each guarantee (see `_Certifier`).

Estimated error probabilities select the batches and the bets. They affect the number of calls, but not the guarantee.
"""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from msgspec import Struct

# The label of an input that the model has not received, and of one on which a call has failed.
PENDING, FAILED = -2, -1
# Fewer inputs than this all go to the model.
MIN_INPUTS = 64
MAX_TRAINING_ROWS = 4000
_MIN_BATCH_SIZE, _MAX_FIRST_BATCH_SIZE = 16, 200
# A targeted batch has this size, relative to the number of answered inputs.
_TRAINING_GROWTH, _TARGETED_GROWTH = 1 / 6, 1 / 16
# The share of a targeted batch that is drawn from the other inputs, to estimate their error probabilities.
_EXPLORATION_SHARE = 0.1
# A proxy that is wrong more often than this is not used, even if a budget would cover its errors on a few inputs.
_MAX_ERROR_RATE = 0.25
_MAX_LOG_ODDS = 12
# The share of the wealth that the worst outcome of a draw loses.
_BET_FRACTIONS = np.array([0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9])
# The share of the sampling weight that is independent of the error probabilities.
_UNIFORM_SHARES = (1.0, 0.6, 0.3)

# Maps the indices of inputs to the model's labels, which are non-negative or `FAILED`.
type ModelFunction = Callable[[np.ndarray], np.ndarray]
# Maps the model's labels to a label for every input (`FAILED` for none), and the margin between the probabilities of
# its best two labels.
type ProxyFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Guarantee(Struct, frozen=True, kw_only=True):
    """Under `min_recall` or `min_precision`, the label 1 means yes, and a proxy rejects with the label 0."""

    min_accuracy: float | None = None
    min_recall: float | None = None
    min_precision: float | None = None
    confidence: float = 0.95

    def iter_significance_levels(self) -> Iterator[float]:
        """Yield a level for each certification of one run. By the union bound, all hold with `confidence`."""
        yield 0.8 * (1 - self.confidence)
        yield from (0.2 * (1 - self.confidence) / (index * (index + 1)) for index in count(1))

    def compute_error_costs(self, predictions: np.ndarray) -> np.ndarray:
        """Return the cost of an error in each prediction, with one row for each stated minimum."""
        rows = [np.ones(len(predictions))] if self.min_accuracy else []
        if recall := self.min_recall:
            # A false positive also reduces the number of true positives.
            rows.append(np.where(predictions == 1, (1 - recall) / recall, 1.0))
        return np.array([*rows, predictions == 1] if self.min_precision else rows, dtype=np.float64)

    def compute_budgets(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the limit on each row of `compute_error_costs`, summed over the errors on the pending inputs."""
        yes_count = np.count_nonzero(np.where(labels == PENDING, predictions, labels) == 1)
        budgets = [(1 - self.min_accuracy) * np.count_nonzero(labels != FAILED)] if self.min_accuracy else []
        budgets += [(1 - self.min_recall) / self.min_recall * yes_count] if self.min_recall else []
        return np.array(budgets + ([(1 - self.min_precision) * yes_count] if self.min_precision else []))


def run_cascade(
    input_count: int,
    guarantee: Guarantee,
    call_model: ModelFunction,
    call_proxy: ProxyFunction,
    *,
    is_trainable: bool,
    generator: np.random.Generator,
    significance_levels: Iterator[float],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the final label of each input, and a mask of those that the proxy gave. The inputs must be shuffled."""
    labels = np.full(input_count, PENDING)
    first_size = int(np.clip(input_count // 100, 2 * _MIN_BATCH_SIZE, _MAX_FIRST_BATCH_SIZE))
    minimums = (guarantee.min_accuracy, guarantee.min_recall, guarantee.min_precision)
    if input_count < MIN_INPUTS or 1 in minimums:
        return call_model(np.arange(input_count)), np.zeros(input_count, dtype=bool)
    max_error_rate = max(_MAX_ERROR_RATE, 1 - min(filter(None, minimums)))
    size = first_size if is_trainable else _MIN_BATCH_SIZE
    labels[:size] = call_model(np.arange(size))
    error_model, certifier, training_size, needs_prediction = _ErrorModel(), _Certifier(), 0, True

    while len(pending := np.flatnonzero(labels == PENDING)) >= _MIN_BATCH_SIZE:
        answered_count = input_count - len(pending)
        if needs_prediction:
            predictions, log_odds = _restrict_predictions(guarantee, *call_proxy(labels))
            costs, certifier = guarantee.compute_error_costs(predictions), _Certifier()
            training_size, needs_prediction = answered_count, False
            if not is_trainable:
                error_model.add_observations(log_odds[:size], labels[:size] != predictions[:size])
            if len(batch := pending[predictions[pending] == FAILED]):
                labels[batch] = call_model(batch)
                continue
        pending_costs = costs[:, pending]
        budgets = np.minimum(guarantee.compute_budgets(labels, predictions), max_error_rate * pending_costs.sum(axis=1))
        # A guarantee is certain if no pending error counts against it.
        is_active = pending_costs.any(axis=1)
        deficits = certifier.compute_deficits(budgets)[is_active]
        if (deficits <= 0).all():
            return np.where(labels == PENDING, predictions, labels), labels == PENDING

        # A proxy whose certification has doubled the number of answers is fitted again.
        can_train = is_trainable and answered_count < MAX_TRAINING_ROWS
        can_train = can_train and (certifier.level is None or answered_count >= 2 * training_size)
        relative_costs = pending_costs[is_active] / budgets[is_active, None].clip(1e-9)
        risks = error_model.predict_probabilities(log_odds[pending])
        expected_costs = risks * relative_costs.max(axis=0)
        order = np.argsort(-expected_costs, kind="stable")
        size = _select_batch_size(expected_costs[order], answered_count, first_size if can_train else None)
        targeted, rest = np.split(order, [size])
        plan = _plan_sample(relative_costs, risks, deficits)
        later_size = len(targeted) + _plan_sample(relative_costs[:, rest], risks[rest], deficits).size
        if plan.size < min(later_size, len(pending) - _MIN_BATCH_SIZE):
            certifier.level = certifier.level or next(significance_levels)
            size = int(np.clip(plan.size / 3, _MIN_BATCH_SIZE / 2, size))
            drawn, probabilities = _draw_sample(plan.weights, size, generator)
            batch = pending[drawn]
            labels[batch] = call_model(batch)
            bets = np.zeros((len(costs), len(batch)))
            bets[is_active] = (plan.bets / budgets[is_active])[:, None]
            certifier.add_errors(costs[:, batch] * (labels[batch] != predictions[batch]), bets, probabilities)
        else:
            explored, _ = _draw_sample(risks[rest].clip(1e-9), int(size * _EXPLORATION_SHARE), generator)
            batch = pending[np.append(targeted[: len(targeted) - len(explored)], rest[explored])]
            labels[batch] = call_model(batch)
            certifier.add_errors(costs[:, batch] * (labels[batch] != predictions[batch]))
            needs_prediction = can_train
        error_model.add_observations(log_odds[batch], labels[batch] != predictions[batch], is_stale=needs_prediction)

    if len(pending):
        labels[pending] = call_model(pending)
    return labels, np.zeros(input_count, dtype=bool)


def _select_batch_size(expected_costs: np.ndarray, answered_count: int, min_training_size: int | None) -> int:
    """Return the size of a targeted batch. `expected_costs` are relative to the budgets, in descending order."""
    min_size, growth = (
        (min_training_size, _TRAINING_GROWTH) if min_training_size else (_MIN_BATCH_SIZE, _TARGETED_GROWTH)
    )
    # While the errors far exceed a budget, larger batches save rounds and waste no calls.
    excess_count = np.count_nonzero(expected_costs[::-1].cumsum() > 2)
    return int(max(min_size, answered_count * growth, min(excess_count / 4, answered_count / 2)))


def _restrict_predictions(
    guarantee: Guarantee, predictions: np.ndarray, margins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions and their log-odds of an error. Recall alone allows only no, and precision only yes."""
    log_odds = -2 * np.arctanh(margins.clip(0, np.tanh(_MAX_LOG_ODDS / 2)))
    if bool(guarantee.min_recall) == bool(guarantee.min_precision):
        return predictions, log_odds
    label = int(bool(guarantee.min_precision))
    return np.where(predictions == FAILED, FAILED, label), np.where(predictions == label, log_odds, -log_odds)


class _Certifier:
    """An anytime-valid upper bound on the cost of the errors that fixed predictions make on the pending inputs.

    Let R be that cost before a draw, and let the drawn input have probability q and error cost e. Then E[e / q] = R, so
    the product of the factors `1 + bet * (R - e / q)` is a non-negative martingale. By Ville's inequality, it ever
    reaches `1 / level` with probability at most `level`. R is the cost that remains now plus the cost found since the
    draw, and each factor increases with R. If the product reaches `1 / level` with a budget in place of the remaining
    cost, the remaining cost is therefore below that budget.
    """

    def __init__(self) -> None:
        # Set before the first draw. The guarantees share it equally.
        self.level: float | None = None
        self._found_costs: np.ndarray | float = 0.0
        # By guarantee and draw: the bet, and `e / q` plus the cost that was found before the draw.
        self._bets: list[np.ndarray] = []
        self._estimates: list[np.ndarray] = []

    def add_errors(
        self, error_costs: np.ndarray, bets: np.ndarray | None = None, probabilities: np.ndarray | None = None
    ) -> None:
        """Record a batch in the order of its draws. A targeted batch has neither `bets` nor `probabilities`."""
        totals = self._found_costs + error_costs.cumsum(axis=1)
        if bets is not None:
            self._bets.append(bets)
            self._estimates.append(totals - error_costs + error_costs / probabilities)
        self._found_costs = totals[:, -1:]

    def compute_deficits(self, budgets: np.ndarray) -> np.ndarray:
        """Return the log-wealth that each guarantee still lacks. Before the first draw, assume a typical level."""
        deficits = np.full(len(budgets), np.log(len(budgets) / (self.level or 0.04)))
        if self._bets:
            gains = self._found_costs + budgets[:, None] - np.hstack(self._estimates)
            deficits -= np.log1p(np.hstack(self._bets) * gains).sum(axis=1)
        return deficits


class _ErrorModel:
    """A logistic regression from the proxy's own log-odds of an error to the observed errors, with a Gaussian prior."""

    # For the intercept, the log-odds, and their sign, which corrects a proxy whose margins are all too small.
    _PRIOR_MEAN, _PRIOR_PRECISION = np.array([0.0, 1.0, 0.0]), np.diag([0.25, 2.0, 0.25])
    # The factor by which a new fit of the proxy reduces the weight of earlier observations.
    _DECAY = 0.6
    _MAX_NEWTON_STEPS, _MAX_LOGIT_STEP = 20, 2

    def __init__(self) -> None:
        self._features, self._errors, self._weights = np.empty((0, 3)), np.empty(0), np.empty(0)
        self._coefficients = self._PRIOR_MEAN

    def predict_probabilities(self, log_odds: np.ndarray) -> np.ndarray:
        return self._apply_coefficients(self._build_features(log_odds))

    def add_observations(self, log_odds: np.ndarray, errors: np.ndarray, is_stale: bool = False) -> None:
        features = self._features = np.vstack([self._features, self._build_features(log_odds)])
        self._errors = np.append(self._errors, errors)
        self._weights = np.append(self._weights * (self._DECAY if is_stale else 1), np.ones(len(errors)))
        for _ in range(self._MAX_NEWTON_STEPS):
            probabilities = self._apply_coefficients(features)
            step = np.linalg.solve(
                (features.T * (self._weights * probabilities * (1 - probabilities))) @ features + self._PRIOR_PRECISION,
                features.T @ (self._weights * (self._errors - probabilities))
                + self._PRIOR_PRECISION @ (self._PRIOR_MEAN - self._coefficients),
            )
            logit_step = np.abs(features @ step).max()
            self._coefficients = self._coefficients + step / max(logit_step / self._MAX_LOGIT_STEP, 1)
            if logit_step < 0.01:
                break

    def _build_features(self, log_odds: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(log_odds)), log_odds, np.where(log_odds > 0, 1, -1)])

    def _apply_coefficients(self, features: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(features @ self._coefficients / 2)) / 2


class _SamplePlan(Struct):
    # The expected number of draws until all guarantees are certified.
    size: float = np.inf
    weights: np.ndarray = np.empty(0)
    # By guarantee: the bet, times the budget. Later draws have higher probabilities, so no factor becomes negative.
    bets: np.ndarray = np.empty(0)


def _plan_sample(relative_costs: np.ndarray, risks: np.ndarray, deficits: np.ndarray) -> _SamplePlan:
    """Return the weights and the bets that maximize the expected log-wealth. The costs are relative to the budgets."""
    best = _SamplePlan()
    if not len(risks) or (relative_costs @ risks >= 1).any():
        return best
    # Weights in proportion to `cost * sqrt(risk)` minimize the variance, but a low weight limits the bet.
    scales, shapes = relative_costs.max(axis=0), np.sqrt(risks.clip(1e-12))
    for share in _UNIFORM_SHARES:
        weights = scales * (share + (1 - share) * shapes / shapes.mean())
        total = weights.sum()
        estimates = relative_costs * total / weights
        bets = _BET_FRACTIONS[:, None] / estimates.max(axis=1).clip(1)
        growths = np.array(
            [
                np.log1p(-(bet / (1 + bet))[:, None] * estimates) @ (weights * risks) / total + np.log1p(bet)
                for bet in bets
            ]
        )
        size = (deficits.clip(0) / growths.max(axis=0).clip(1e-12)).max()
        if size < best.size:
            best = _SamplePlan(size, weights, bets[growths.argmax(axis=0), np.arange(len(deficits))])
    return best


def _draw_sample(weights: np.ndarray, size: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw indices without replacement. Return them in order, with the probability of each at its draw."""
    order = np.argsort(generator.exponential(size=len(weights)) / weights)
    remaining_weights = weights[order][::-1].cumsum()[::-1]
    return order[:size], (weights[order] / remaining_weights)[:size]
