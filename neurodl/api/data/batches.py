"""Validation of batched inputs, shared by `neurodl.nn` and scallopy. It does not import torch."""

import operator
from collections.abc import Iterable, Mapping, Sized
from itertools import chain

import numpy as np

from neurodl.errors import DataError


def get_batch_size(batches: Mapping[str, Sized]) -> int:
    """Return the length that all `batches` share, or 1 if there are none."""
    try:
        sizes = {name: len(batch) for name, batch in batches.items()}
    except TypeError:
        raise DataError("each input must be a tensor or a list, with an entry for each sample") from None
    if len(set(sizes.values())) > 1:
        description = ", ".join(f"`{name}` has {size}" for name, size in sizes.items())
        raise DataError(f"the batches differ in size: {description}")
    return next(iter(sizes.values()), 1)


def compute_group_ids(name: str, groups: Iterable[Iterable[int]], row_count: int) -> np.ndarray | None:
    """Return each row's exclusion group, as the group's lowest row index, or None if all `groups` are empty."""
    try:
        members = [list(map(operator.index, group)) for group in groups]
    except TypeError:
        raise DataError(f"each exclusion group of `{name}` must be a list of row indices") from None
    if not (indices := list(chain.from_iterable(members))):
        return None
    if len(set(indices)) < len(indices) or not 0 <= min(indices) <= max(indices) < row_count:
        raise DataError(
            f"the exclusion groups of `{name}` must list indices among its {row_count:,} rows, each at most once"
        )
    group_ids = np.arange(row_count)
    group_ids[indices] = np.repeat([min(group, default=0) for group in members], list(map(len, members)))
    return group_ids
