"""The provenance of a process that evaluates only certain rows, such as a Ray worker. Its only tag is "true"."""

from collections.abc import Sequence

import numpy as np

from neurodl.foreign.provenance import Provenance, TagReport


class UntaggedProvenance(Provenance):
    name, report_kind, supports_negation = "untagged", None, False

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.ones(count, dtype=bool)

    create_recursive_tags = create_true_tags

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return self.create_true_tags(len(weights))

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return operands[0]

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        return self.create_true_tags(count)

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        return rows[:0]

    def report_tags(self, tags: np.ndarray) -> TagReport:
        return TagReport(tags, tags)
