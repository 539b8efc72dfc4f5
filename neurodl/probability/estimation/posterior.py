"""The posterior predictive distribution of an uncertain number, given the `calibration_data` of its models.

Each simulated world draws the calibration coefficients from their posterior, and then the models' answers. Besides a
temperature and a bias per class, each predicate gets one coefficient along the gradient of the number, as in targeted
learning. It absorbs a bias that is particular to the rows that the number depends on, such as those of one group.
"""

from collections.abc import Hashable

import numpy as np
from msgspec import Struct
from scipy.sparse import csr_array, hstack

from neurodl.errors import LimitError
from neurodl.foreign.prediction_log import CalibrationSample, PredictionLog, Row
from neurodl.probability.estimation.sensitivity import LinearizedCone
from neurodl.probability.estimation.simulation import WORLD_COUNT, ConeSimulator, get_event_hashes
from neurodl.probability.graph.derivation_graph import TRUE
from neurodl.probability.graph.traversal import label_components
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.statistics.calibration import WEAK_BIAS_SCALE, Outcomes, compute_log_softmax, fit_posterior

# The prior standard deviation, in logits, of the bias along the gradient.
_TARGETED_BIAS_SCALE = 1.5
# More than a point estimate needs, as in the Agresti-Coull interval: a small sample may contain no model error.
_PSEUDO_ROW_COUNT = 3
_MIN_ACCEPTED_WORLDS = 400


class _CalibratedEvent(Struct, frozen=True):
    predicate: str
    inputs: Row
    outcome: Hashable


class PosteriorSampler:
    def __init__(self, provenance: ExactProvenance) -> None:
        self._provenance, self._event_hashes = provenance, get_event_hashes(provenance)
        log = provenance.execution.service(PredictionLog)
        self._samples = log.calibration_samples
        self._event_by_leaf: dict[int, _CalibratedEvent] = {}
        for prediction in log.predictions:
            answers, name = prediction.answers, prediction.header.name
            if name in self._samples and answers in log.answer_tags:
                indices, tags = self._samples[name].closed_indices, log.answer_tags[answers].tolist()
                for tag, row, output in zip(tags, answers.rows, prediction.outputs, strict=True):
                    outcome = tuple(output[index] for index in indices) if output and indices else output or (True,)
                    if tag > TRUE:
                        self._event_by_leaf[tag >> 1] = _CalibratedEvent(name, prediction.inputs[row], outcome)

    def estimate_probabilities(self, tags: np.ndarray, values: np.ndarray, is_group: bool) -> np.ndarray | None:
        """Return the posterior probability of each of `tags`, or None if they depend on no calibrated model.

        The number equals `values[i]` where `tags[i]` holds. `is_group` says that it describes a subpopulation.
        """
        provenance, tag_count = self._provenance, len(tags)
        simulator = ConeSimulator(provenance, np.append(tags, provenance.evidence), self._event_hashes)
        events = list(map(self._event_by_leaf.get, simulator.leaves.tolist()))
        if not (names := sorted({event.predicate for event in events if event})):
            return None
        linearized = LinearizedCone(provenance, simulator)
        masses = linearized.root_probabilities[:tag_count]
        coefficients = np.pad(values - masses @ values / max(masses.sum(), 1e-300), (0, len(provenance.evidence)))
        gradients = linearized.compute_gradients(csr_array(coefficients[None])).toarray()[0]
        generator = np.random.default_rng([provenance.execution.options.seed, 1])
        models = []
        for name in names:
            indices = np.flatnonzero([bool(event and event.predicate == name) for event in events])
            model = _WeightModel(
                self._samples[name],
                [event for index in indices if (event := events[index])],
                simulator.weights[indices],
            )
            model.draw_coefficients(gradients[indices], is_group, generator)
            models.append((indices, model))

        def get_weights(worlds: slice) -> np.ndarray:
            weights = simulator.weights[:, None].repeat(worlds.stop - worlds.start, axis=1)
            for indices, model in models:
                weights[indices] = model.compute_weights(worlds)
            return weights

        roots, evidence = np.split(simulator.cone.roots, [tag_count])
        labels = label_components(simulator.cone.graph)
        evidence = evidence[np.isin(labels[evidence >> 1], labels[roots >> 1])]
        hit_counts, world_count = np.zeros(tag_count), 0
        for bitsets in simulator.simulate_worlds(get_weights):
            mask = np.bitwise_and.reduce(bitsets[np.append(evidence, TRUE)])
            hit_counts += np.bitwise_count(bitsets[roots] & mask).sum(axis=1)
            world_count += int(np.bitwise_count(mask).sum())
        if world_count < _MIN_ACCEPTED_WORLDS:
            raise LimitError(f"only {world_count} of {WORLD_COUNT:,} simulated worlds satisfy the evidence")
        return hit_counts / world_count


class _WeightModel:
    """The weights of one predicate's `events` as a function of the coefficients. An input's events are adjacent."""

    def __init__(self, sample: CalibrationSample, events: list[_CalibratedEvent], weights: np.ndarray) -> None:
        row_by_input: dict[Row, int] = {}
        rows = np.array([row_by_input.setdefault(event.inputs, len(row_by_input)) for event in events])
        self._sample, self._inputs, self._event_count = sample, list(row_by_input), len(events)
        # Each input has one further outcome, in which none of its events holds. For a verdict, that means "no".
        classes = [event.outcome for event in events]
        classes += [(False,) if set(classes) == {(True,)} else None] * len(row_by_input)
        remainders = np.maximum(1 - np.bincount(rows, weights), 0)
        rows, weights = np.append(rows, np.arange(len(remainders))), np.append(weights, remainders)
        self._order = np.flatnonzero(weights > 1e-12 * (np.arange(len(weights)) >= len(events)))
        self._order = self._order[rows[self._order].argsort(kind="stable")]
        self._outcomes = Outcomes(rows[self._order], [classes[index] for index in self._order], weights[self._order])

    def draw_coefficients(self, gradients: np.ndarray, is_group: bool, generator: np.random.Generator) -> None:
        outcomes, checked = self._outcomes, self._sample.outcomes
        assert checked.correct_mask is not None
        keys = list(zip((self._inputs[row] for row in outcomes.rows), outcomes.classes, strict=True))
        checked_keys = list(zip((self._sample.inputs[row] for row in checked.rows), checked.classes, strict=True))
        index_by_key = {key: index for index, key in enumerate(keys)}
        checked_indices = np.array([index_by_key.get(key, -1) for key in checked_keys], dtype=np.int64)
        covariate = np.pad(gradients, (0, len(self._inputs)))[self._order]
        # The scale makes the range of the covariate over an input's outcomes 1, on a weighted average.
        starts = outcomes.rows.searchsorted(np.arange(len(self._inputs)))
        ranges = np.maximum.reduceat(covariate, starts) - np.minimum.reduceat(covariate, starts)
        covariate = covariate * ranges.sum() / max(ranges @ ranges, 1e-300)
        if not is_group and (checked_indices < 0).all():
            # The checked rows are a separate sample of the same population, so they determine the mean effect.
            class_ids = np.unique(list(map(hash, outcomes.classes)), return_inverse=True)[1]
            covariate -= (np.bincount(class_ids, covariate) / np.bincount(class_ids))[class_ids]
        class_indices = (checked if len(checked.rows) else outcomes).index_classes()
        self._features = hstack([outcomes.build_features(class_indices), csr_array(covariate[:, None])], format="csr")
        checked_covariate = csr_array(np.append(covariate, 0)[checked_indices, None])
        features = hstack([checked.build_features(class_indices), checked_covariate], format="csr")
        scales = np.array([1, *[WEAK_BIAS_SCALE] * (features.shape[1] - 2), _TARGETED_BIAS_SCALE])
        posterior = fit_posterior(features, checked.rows, checked.correct_mask, scales, _PSEUDO_ROW_COUNT)
        self._coefficients = posterior.draw_samples(generator, WORLD_COUNT)
        # A checked input has its correct outcome in every world.
        self._logit_offsets = np.zeros((len(keys), 1))
        self._logit_offsets[checked_indices[checked.correct_mask & (checked_indices >= 0)]] = 200

    def compute_weights(self, worlds: slice) -> np.ndarray:
        logits = self._features @ self._coefficients[:, worlds] + self._logit_offsets
        return np.exp(compute_log_softmax(logits, self._outcomes.rows))[self._order.argsort()[: self._event_count]]
