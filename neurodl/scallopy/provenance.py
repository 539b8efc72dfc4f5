"""Adapts a script's custom provenance, a semiring over Python objects, to the evaluator's arrays of tags."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from neurodl.api.data.facts import Facts, PretaggedFacts
from neurodl.foreign.provenance import Provenance, TagReport
from neurodl.runtime.execution import Execution
from neurodl.scallopy.facts import TaggedRows

REQUIRED_METHODS = ("zero", "one", "add", "mult")
# The indices of `zero()` and `one()` in the list of tag objects.
_ZERO, _ONE = 0, 1


class ScallopProvenance:
    """An optional base class. A subclass defines `zero`, `one`, `add`, `mult` and, to support negation, `negate`."""

    def tagging_fn(self, tag: Any) -> Any:
        return tag

    def recover_fn(self, tag: Any) -> Any:
        return tag

    def discard(self, tag: Any) -> bool:
        return False


def create_custom_facts(rows: TaggedRows, custom: Any, tag_objects: list[Any]) -> Facts:
    """Append the tags of `rows` to `tag_objects`, and return facts that are tagged with their indices."""
    if not rows.tags:
        return Facts(rows.rows)
    is_certain = np.array([tag is None for tag in rows.tags])
    indices = np.where(is_certain, _ONE, len(tag_objects) - 1 + (~is_certain).cumsum())
    tag_objects += map(getattr(custom, "tagging_fn", lambda tag: tag), (tag for tag in rows.tags if tag is not None))
    return PretaggedFacts(rows.rows, [None if tag is None else 0.0 for tag in rows.tags], tags=indices)


class CustomProvenance(Provenance):
    """A tag is an index into `tag_objects`, an append-only list that starts with `zero()` and `one()`."""

    name, report_kind = "custom", "tag"
    # `add` may count derivations, so the planner must not duplicate or merge any.
    distributive = idempotent = False

    def __init__(self, execution: Execution, custom: Any, tag_objects: list[Any], discards: bool) -> None:
        super().__init__(execution)
        self._custom, self._tags = custom, tag_objects
        self._tagging_fn = getattr(custom, "tagging_fn", lambda tag: tag)
        self._recover_fn = getattr(custom, "recover_fn", lambda tag: tag)
        self._discard = getattr(custom, "discard", None) if discards else None
        self.supports_negation = hasattr(custom, "negate")

    def _store_tags(self, tags: Iterable[Any]) -> np.ndarray:
        start = len(self._tags)
        self._tags += list(tags)
        return np.arange(start, len(self._tags))

    def _get_tag_objects(self, tags: np.ndarray) -> list[Any]:
        return [self._tags[index] for index in tags.tolist()]

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return self._store_tags(map(self._tagging_fn, weights.tolist()))

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.full(count, _ONE)

    def create_recursive_tags(self, count: int) -> np.ndarray:
        return np.full(count, _ZERO)

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        rows = zip(*map(self._get_tag_objects, operands), strict=True)
        return self._store_tags(reduce(self._custom.mult, row) for row in rows)

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        sums = self.create_recursive_tags(count)
        self._accumulate_tags(sums, groups, tags)
        return sums

    def _accumulate_tags(self, sums: np.ndarray, rows: np.ndarray, tags: np.ndarray) -> None:
        for row, tag in zip(rows.tolist(), tags.tolist(), strict=True):
            if sums[row] != _ZERO:
                self._tags.append(self._custom.add(self._tags[sums[row]], self._tags[tag]))
                tag = len(self._tags) - 1
            sums[row] = tag

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return self._store_tags(map(self._custom.negate, self._get_tag_objects(tags)))

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        updated_rows = np.unique(rows)
        old_tags = stored[updated_rows]
        self._accumulate_tags(stored, rows, derived)
        pairs = zip(old_tags.tolist(), stored[updated_rows].tolist(), strict=True)
        has_changed = [old == _ZERO or not self._is_saturated(self._tags[old], self._tags[new]) for old, new in pairs]
        return updated_rows[np.array(has_changed, dtype=bool)]

    def _is_saturated(self, old: Any, new: Any) -> bool:
        if hasattr(self._custom, "saturated"):
            return bool(self._custom.saturated(old, new))
        # Unless `add` is idempotent, propagating the tag again would count `old` twice.
        return _are_equal(old, new) or not _are_equal(self._custom.add(old, new), new)

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray:
        keep_mask = tags != _ZERO
        if self._discard:
            keep_mask &= np.array([not self._discard(tag) for tag in self._get_tag_objects(tags)], dtype=bool)
        return keep_mask

    def report_tags(self, tags: np.ndarray) -> TagReport:
        recovered = map(self._recover_fn, self._get_tag_objects(tags))
        return TagReport(self.get_viable_mask(tags), np.fromiter(recovered, dtype=object, count=len(tags)))


def _are_equal(left: Any, right: Any) -> bool:
    result = left == right
    return bool(result.all() if hasattr(result, "all") else result)
