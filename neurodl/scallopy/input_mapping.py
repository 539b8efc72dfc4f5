"""`InputMapping`: assigns a tuple to each cell of an input tensor, and selects cells by threshold or top k."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from neurodl.api.data.batches import compute_group_ids
from neurodl.errors import UsageError
from neurodl.scallopy.facts import Disjunctions, TaggedRows

if TYPE_CHECKING:
    from torch import Tensor


class InputMapping:
    """`mapping` is a range or nested list of values or tuples, `{axis: values}`, or one tuple or value.

    `disjunctive` makes all cells exclusive, and `disjunctive_dim` those along one axis. `retain_threshold`
    keeps the cells above it, and `retain_k` the k largest or k random draws, from all cells or along `sample_dim`.
    """

    def __init__(
        self,
        mapping: Any,
        disjunctive: bool = False,
        disjunctive_dim: int | None = None,
        retain_k: int | None = None,
        retain_threshold: float | None = None,
        sample_dim: int | None = None,
        sample_strategy: str = "top",
    ) -> None:
        self.shape, self.rows = _expand_axes(mapping) if isinstance(mapping, Mapping) else _flatten_mapping(mapping)
        self.dimension, self.is_singleton = len(self.shape), all(len(row) == 1 for row in self.rows)
        self.kind = "dict" if isinstance(mapping, Mapping) else "list" if self.shape else "value"
        self.kind = "tuple" if isinstance(mapping, tuple) else self.kind
        if len(set(map(len, self.rows))) != 1:
            raise UsageError("an input mapping needs at least one tuple, and all must be of one length")
        for option, axis in (("disjunctive_dim", disjunctive_dim), ("sample_dim", sample_dim)):
            if axis is not None and axis not in range(-self.dimension, self.dimension):
                raise UsageError(f"`{option}` is {axis!r}, but the mapping has the shape {self.shape}")
        if sample_strategy not in ("top", "categorical"):
            raise UsageError(f'`sample_strategy` is "top" or "categorical", not {sample_strategy!r}')
        self.retain_k, self.retain_threshold = check_positive_count("retain_k", retain_k), retain_threshold
        self.sample_dim, self.sample_strategy = sample_dim, sample_strategy
        # Each cell's exclusion group, as the index of the group's first cell.
        self.groups: np.ndarray | None = None
        if disjunctive or disjunctive_dim is not None:
            cells = np.arange(len(self.rows)).reshape(self.shape)
            self.groups = np.broadcast_to(cells.min(disjunctive_dim, keepdims=True), self.shape).flatten()

    @property
    def retains_all(self) -> bool:
        return self.retain_k is None and self.retain_threshold is None

    def process_tensor(self, tensor: Tensor) -> list[Any]:
        """Return the retained `(probability, tuple)` pairs of one sample, or a list of such lists for a batch."""
        from neurodl.nn.inputs import flatten_batch

        is_single_sample = tensor.shape == self.shape
        cells = flatten_batch("tensor", tensor[None] if is_single_sample else tensor, self.shape)
        samples = self.select_facts("tensor", cells, [None] * len(cells))
        facts = [list(zip(sample.tags or (), sample.rows, strict=True)) for sample in samples]
        return facts[0] if is_single_sample else facts

    def select_facts(self, name: str, cells: Tensor, disjunctions: Sequence[Disjunctions | None]) -> list[TaggedRows]:
        """Return the retained facts of each row of `cells`. A sample's `disjunctions` override the mapping's."""
        samples, masks = [], self._compute_keep_mask(cells.detach()).cpu().numpy()
        for values, mask, sample_disjunctions in zip(cells, masks, disjunctions, strict=True):
            indices = mask.nonzero()[0]
            groups = compute_group_ids(name, sample_disjunctions, len(mask)) if sample_disjunctions else self.groups
            groups = None if groups is None else np.unique(groups[indices], return_inverse=True)[1]
            samples.append(TaggedRows([self.rows[index] for index in indices], list(values[indices.tolist()]), groups))
        return samples

    def _compute_keep_mask(self, cells: Tensor) -> Tensor:
        keep_mask = cells > (-math.inf if self.retain_threshold is None else self.retain_threshold)
        # Keep NaN too, so that the module rejects it.
        keep_mask |= cells.isnan()
        if self.retain_k is None:
            return keep_mask
        axis = -1 if self.sample_dim is None else self.sample_dim % self.dimension + 1
        slices = (cells if self.sample_dim is None else cells.reshape(-1, *self.shape)).movedim(axis, -1)
        if self.sample_strategy == "top":
            indices = slices.argsort(dim=-1, descending=True, stable=True)[..., : self.retain_k]
        else:
            # On the CPU, because MPS has no float64.
            weights = slices.reshape(-1, slices.shape[-1]).cpu().double().nan_to_num().clamp(min=1e-300)
            indices = weights.multinomial(self.retain_k, replacement=True).reshape(*slices.shape[:-1], -1)
        selected_mask = keep_mask.new_zeros(slices.shape).scatter(-1, indices.to(keep_mask.device), True)
        return keep_mask & selected_mask.movedim(-1, axis).reshape(cells.shape)


def check_positive_count(option: str, count: Any) -> int | None:
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise UsageError(f"`{option}` must be an integer, 1 or more, not {count!r}")
    return None if count is None else int(count)


def as_row(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _flatten_mapping(mapping: Any) -> tuple[tuple[int, ...], list[tuple[Any, ...]]]:
    """Return the shape of the nested lists `mapping`, and its tuples in row-major order."""
    mapping = mapping.tolist() if hasattr(mapping, "tolist") else mapping
    if not isinstance(mapping, list | range):
        return (), [as_row(mapping)]
    children = list(map(_flatten_mapping, mapping))
    if len(shapes := {shape for shape, _ in children}) != 1:
        raise UsageError("the lists of an input mapping must be non-empty, and of equal length at each depth")
    return (len(children), *shapes.pop()), [row for _, rows in children for row in rows]


def _expand_axes(mapping: Mapping[int, Any]) -> tuple[tuple[int, ...], list[tuple[Any, ...]]]:
    """Return the shape of `{axis: values}`, and the Cartesian product of its axes."""
    if set(mapping) != set(range(len(mapping))) or not mapping:
        raise UsageError(f"the keys of an input mapping are its axes, from 0, not {list(mapping)}")
    axes = [_flatten_mapping(mapping[axis]) for axis in range(len(mapping))]
    if any(len(shape) != 1 for shape, _ in axes):
        raise UsageError("each axis of an input mapping needs a range or a flat list")
    rows = [sum(combination, ()) for combination in product(*(rows for _, rows in axes))]
    return tuple(shape[0] for shape, _ in axes), rows
