"""Seeded random derivation graphs, built through a provenance and also evaluated by enumerating all worlds."""

import numpy as np

from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options


def instantiate_provenance(provenance_class, **options):
    return provenance_class(Execution(Options(**options)))


def to_int_array(*values):
    return np.array(values, dtype=np.int64)


class RandomGraph:
    """`tags[i]` holds in the worlds where `truths[i]` is set. `weights` is 0 where the evidence fails."""

    def __init__(self, provenance, seed, *, steps=14, variables=7, evidence=True):
        self.provenance, self.random = provenance, np.random.default_rng(seed)
        self.tags, self.truths, self.weights = [], [], np.ones(1)
        for _ in range(self.random.integers(2, variables + 1)):
            self._add_variable()
        self.event_count = len(self.tags)
        self._add_tags(provenance.create_true_tags(1), [np.ones(len(self.weights), dtype=bool)])
        operations = [self._add_conjunction] * 3 + [self._add_disjunction] * 3 + [self._add_recursion, self._add_sum]
        operations = operations[: self.random.choice([6, 7, 8, 8])]
        for _ in range(self.random.integers(1, steps)):
            operations[self.random.integers(len(operations))]()
        for index in range(self.random.choice([0, 0, 1, 3]) if evidence else 0):
            tag, truth = self._pick_literal()
            provenance.add_evidence(tag, f"fact{index}")
            self.weights = self.weights * truth
        self.tags, self.truths = np.array(self.tags), np.array(self.truths)

    def compute_probabilities(self):
        return self.truths @ self.weights / self.weights.sum()

    def _add_tags(self, tags, truths):
        self.tags += list(tags)
        self.truths += list(truths)

    def _add_variable(self):
        leaf_count = self.random.choice([1, 1, 1, 2, 3])
        weights = self.random.dirichlet(np.ones(leaf_count + 1))
        if self.random.random() < 0.25:
            weights[self.random.choice([0, -1])] = 0
            weights /= weights.sum()
        outcomes = np.tile(np.arange(leaf_count + 1), len(self.weights))
        self.truths = [truth.repeat(leaf_count + 1) for truth in self.truths]
        self.weights = np.outer(self.weights, weights).ravel()
        groups = np.zeros(leaf_count, dtype=np.int64) if leaf_count > 1 else None
        self._add_tags(self.provenance.create_events(weights[:-1], groups), [outcomes == m for m in range(leaf_count)])

    def _pick_literal(self):
        index = self.random.integers(self.event_count if self.random.random() < 0.4 else len(self.tags))
        tag, truth = to_int_array(self.tags[index]), self.truths[index]
        return (self.provenance.negate_tags(tag), ~truth) if self.random.random() < 0.25 else (tag, truth)

    def _pick_literals(self, min_count, max_count):
        return zip(*(self._pick_literal() for _ in range(self.random.integers(min_count, max_count + 1))), strict=True)

    def _add_conjunction(self):
        tags, truths = self._pick_literals(2, 3)
        self._add_tags(self.provenance.conjoin_tags(tags), [np.all(truths, axis=0)])

    def _add_disjunction(self):
        tags, truths = self._pick_literals(1, 6)
        tag = self.provenance.disjoin_groups(np.concatenate(tags), np.zeros(len(tags), dtype=np.int64), 1)
        self._add_tags(tag, [np.any(truths, axis=0)])

    def _add_recursion(self):
        count = self.random.integers(1, 5)
        rows, rules = self.provenance.create_recursive_tags(count), []
        for head in [*range(count), *self.random.integers(count, size=count + 1)]:
            tag, truth = self._pick_literal()
            body = self.random.integers(count, size=self.random.choice([0, 1, 1, 1, 2]))
            tag = self.provenance.conjoin_tags([tag, *rows[body, None]]) if len(body) else tag
            self.provenance.add_derivations(rows, to_int_array(head), tag)
            rules.append((head, truth, body))
        truths = np.zeros((count, len(self.weights)), dtype=bool)
        for _ in range(count):
            for head, truth, body in rules:
                truths[head] |= truth & truths[body].all(axis=0)
        self._add_tags(rows, truths)

    def _add_sum(self):
        tags, truths = self._pick_literals(1, 6)
        amounts = self.random.integers(-2, 5, len(tags))
        groups = self.random.integers(2, size=len(tags)) * (self.random.random() < 0.3)
        total_groups, totals, total_tags = self.provenance.sum_subsets(np.concatenate(tags), amounts, groups, 2)
        sums = [(amounts * (groups == group)) @ np.array(truths) for group in range(2)]
        for group in range(2):
            assert set(sums[group][self.weights > 0]) <= set(totals[total_groups == group])
        self._add_tags(total_tags, [sums[group] == total for group, total in zip(total_groups, totals, strict=True)])
