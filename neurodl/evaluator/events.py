"""Creates the probabilistic events, and so the tags, of weighted facts, probabilistic rules and predicate answers."""

from collections.abc import Hashable, Sequence

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import concatenate_ranges, group_rows, mark_run_starts
from neurodl.columns.row_sets import RowIdMap
from neurodl.errors import DataError
from neurodl.foreign.predicate import Answers
from neurodl.foreign.provenance import Provenance
from neurodl.values.hashing import compute_fingerprints, hash_rows
from neurodl.values.types import Type

# Rounded probabilities, such as thirds in decimals or in single precision, may exceed 1 in total by this much.
_SUM_TOLERANCE = 1e-6


def create_events(provenance: Provenance, weights: np.ndarray, groups: np.ndarray | None, origin: object) -> np.ndarray:
    """Return tags for rows with these `weights` and exclusion `groups`. `origin` is the location for errors.

    A weight of NaN marks an untagged row, which is certain, or in a group shares the group's remaining probability.
    """
    is_untagged = np.isnan(weights)
    if provenance.report_kind == "probability" and len(invalid := weights[(weights < 0) | (weights > 1)]):
        raise DataError(f"{origin}: expected a probability between 0 and 1, got {invalid[0]:g}")
    if groups is None:
        if not is_untagged.any():
            return provenance.create_events(weights)
        tags = provenance.create_true_tags(len(weights))
        if not is_untagged.all():
            tags[~is_untagged] = provenance.create_events(weights[~is_untagged])
        return tags

    order = None if (groups[:-1] <= groups[1:]).all() else groups.argsort(kind="stable")
    if order is not None:
        weights, is_untagged, groups = weights[order], is_untagged[order], groups[order]
    groups = mark_run_starts(groups).cumsum() - 1
    default_weights: float | np.ndarray = 0.0 if provenance.report_kind == "cost" else 1.0
    if provenance.report_kind == "probability":
        totals = np.bincount(groups, np.where(is_untagged, 0, weights))
        if provenance.possible_worlds and totals.max() > 1 + _SUM_TOLERANCE:
            raise DataError(
                f"{origin}: the members of an exclusion group cannot sum above 1, but here they sum to {totals.max():g}"
            )
        if is_untagged.any():
            remaining = np.where(totals > 1 - 1e-12, 0, 1 - totals)
            default_weights = (remaining / np.maximum(np.bincount(groups, is_untagged), 1))[groups]
    tags = provenance.create_events(np.where(is_untagged, default_weights, weights), groups)
    return tags if order is None else tags[order.argsort()]


def name_events(
    provenance: Provenance, tags: np.ndarray, source_name: str, columns: Sequence[np.ndarray], types: Sequence[Type]
) -> None:
    """Identify each event by a hash of `source_name` and its row, so that results do not depend on creation order."""
    dictionary = provenance.execution.dictionary
    provenance.name_events(
        tags, lambda: hash_rows(dictionary, columns, types, len(tags), compute_fingerprints([source_name]).item())
    )


class RuleEventTable:
    """The events of one probabilistic rule or disjunctive head. Each is created when its binding first appears."""

    def __init__(self, provenance: Provenance, width: int, member_count: int) -> None:
        self._provenance = provenance
        self._binding_ids = RowIdMap(width)
        self._tags = ColumnBuffer(member_count)

    def get_tags(self, binding: list[np.ndarray], weights: list[np.ndarray], member: int, origin: object) -> np.ndarray:
        known_count = self._tags.size
        binding_ids = self._binding_ids.insert_rows(binding, len(weights[0]))
        if new_count := self._binding_ids.rows.size - known_count:
            new_rows = (binding_ids >= known_count).nonzero()[0]
            rows = new_rows[group_rows([binding_ids[new_rows]], len(new_rows))[1]]
            weight_matrix = np.stack([column[rows] for column in weights], axis=1)
            groups = np.arange(new_count).repeat(len(weights)) if len(weights) > 1 else None
            tags = create_events(self._provenance, weight_matrix.ravel(), groups, origin)
            self._tags.append_rows(list(tags.reshape(weight_matrix.shape).T), new_count)
        return self._tags.columns[member].take(binding_ids)


class AnswerEventTable:
    """The events of predicate answers. Inputs with equal `Answers.identities` share their events."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._starts: dict[Hashable, int] = {}
        self._tags = ColumnBuffer(1)

    def get_tags(self, answers: Answers, origin: str) -> np.ndarray:
        if answers.probabilities is None:
            return self._provenance.create_true_tags(len(answers.rows))
        if answers.identities is None:
            return self._create_events(answers, slice(None), origin)
        # Most inputs may have no answer, so only the others are visited.
        input_indices, counts = np.unique(answers.rows, return_counts=True)
        starts, is_new, tag_count = [], [], self._tags.size
        for key in zip(map(answers.identities.__getitem__, input_indices.tolist()), counts.tolist(), strict=True):
            is_new.append(key not in self._starts)
            starts.append(self._starts.setdefault(key, tag_count))
            tag_count += key[1] * is_new[-1]
        if tag_count > self._tags.size:
            tags = self._create_events(answers, np.repeat(is_new, counts), origin)
            self._tags.append_rows([tags], len(tags))
        return self._tags.columns[0].take(concatenate_ranges(np.array(starts), counts))

    def _create_events(self, answers: Answers, selection: np.ndarray | slice, origin: str) -> np.ndarray:
        assert answers.probabilities is not None
        weights = answers.probabilities[selection].astype(np.float64, copy=False)
        groups = answers.rows[selection] if answers.exclusive else None
        tags = create_events(self._provenance, weights, groups, origin)
        if answers.bounds is not None and (has_bounds := answers.bounds[selection, 2] > 0).any():
            self._provenance.set_event_bounds(tags[has_bounds], answers.bounds[selection][has_bounds], origin)
        return tags
