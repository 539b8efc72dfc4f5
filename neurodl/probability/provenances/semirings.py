"""The semiring provenances, whose tag is one number and whose operations are NumPy ufuncs."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.provenance import Provenance, TagReport


class SemiringProvenance(Provenance):
    zero: Any
    one: Any
    plus: np.ufunc
    times: np.ufunc

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return weights.astype(type(self.one))

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.full(count, self.one)

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return reduce(self.times, operands)

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        result = self.create_recursive_tags(count)
        self.plus.at(result, groups, tags)
        return result

    def create_recursive_tags(self, count: int) -> np.ndarray:
        return np.full(count, self.zero)

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        previous = stored[rows]
        self.plus.at(stored, rows, derived)
        return np.unique(rows[stored[rows] != previous])

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray:
        return tags != self.zero

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float64)

    def report_tags(self, tags: np.ndarray) -> TagReport:
        return TagReport(self.get_viable_mask(tags), tags)


class BooleanProvenance(SemiringProvenance):
    name = "bool"
    report_kind: str | None = "bool"
    zero, one, plus, times = False, True, np.logical_or, np.logical_and

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return ~tags


class UnitProvenance(BooleanProvenance):
    """Plain Datalog. `report_kind` is None, so the evaluator creates no tags."""

    name, report_kind, supports_negation = "unit", None, False
    has_exact_negation = True


class RealTropicalProvenance(SemiringProvenance):
    """The min-plus semiring: the cost of the cheapest proof."""

    name, report_kind, supports_negation = "realtropical", "cost", False
    zero, one, plus, times = np.inf, 0.0, np.minimum, np.add

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        return -stored


class TropicalProvenance(RealTropicalProvenance):
    """Costs are natural numbers, stored as floats, which are exact up to 2**53."""

    name = "tropical"

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        invalid_costs = weights[(weights < 0) | (weights != np.floor(weights))]
        if len(invalid_costs):
            raise DataError(
                f"a cost under `tropical` must be a natural number, got {invalid_costs.min():g}; "
                "`--provenance realtropical` accepts real costs"
            )
        return super().create_events(weights)

    def report_tags(self, tags: np.ndarray) -> TagReport:
        is_possible = self.get_viable_mask(tags)
        costs = np.where(is_possible, tags, 0)
        if costs.max(initial=0) >= 2**53:
            raise DataError(
                f"a cost of about {costs.max():.3g} is too large to be exact under `tropical`; "
                "`--provenance realtropical` rounds it"
            )
        return TagReport(is_possible, costs.astype(np.int64))


class MinMaxProvenance(SemiringProvenance):
    """The max-min semiring: the maximum, over all proofs, of the lowest tag in the proof."""

    name, drops_zero_weights = "minmaxprob", True
    zero, one, plus = 0.0, 1.0, np.maximum
    times: np.ufunc = np.minimum

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return 1 - tags


class MaxMultProvenance(MinMaxProvenance):
    """The Viterbi semiring: the probability of the best proof, with its facts treated as independent."""

    name, times, drops_zero_weights = "diffmaxmultprob", np.multiply, False


class AddMultProvenance(SemiringProvenance):
    """Treats all proofs as mutually exclusive, and the facts of a proof as independent."""

    name, distributive, idempotent = "addmultprob", False, False
    zero, one, plus = 0.0, 1.0, np.add
    times: np.ufunc = np.multiply

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        return np.minimum(super().disjoin_groups(tags, groups, count), 1)

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return 1 - tags

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        """A sum does not converge on a cycle, so a row is propagated only with its first nonzero tag."""
        new_rows = rows[(stored[rows] == 0) & (derived > 0)]
        np.add.at(stored, rows, derived)
        stored[rows] = np.minimum(stored[rows], 1)
        return np.unique(new_rows)


class NandMultProvenance(AddMultProvenance):
    """Treats all proofs, and the facts of a proof, as independent."""

    name = "diffnandmultprob"

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        return -np.expm1(np.bincount(groups, np.log1p(-tags), count))

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        new_rows = rows[(stored[rows] == 0) & (derived > 0)]
        rows, groups = np.unique(rows, return_inverse=True)
        stored[rows] += (1 - stored[rows]) * self.disjoin_groups(derived, groups, len(rows))
        return np.unique(new_rows)


class NandMinProvenance(NandMultProvenance):
    name, times = "diffnandminprob", np.minimum
