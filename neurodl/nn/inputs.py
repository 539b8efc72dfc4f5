"""The input types of `Module`, and their conversion to fact layouts and vectors of probabilities."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from neurodl.api.data.batches import compute_group_ids
from neurodl.api.data.facts import Facts
from neurodl.api.data.relation import RelationSlice
from neurodl.errors import DataError, UsageError
from neurodl.nn.circuit.arithmetic import LinearArithmetic
from neurodl.runtime.suggestions import suggest_name

# How far a probability may lie outside [0, 1], to allow for finite differences and rounding error.
TOLERANCE = 1e-4


class FactLayout(Struct, eq=False):
    """One relation's facts without their probabilities. The tagged rows have consecutive slots."""

    rows: Any
    # None if all rows are certain.
    is_tagged: np.ndarray | None = None
    # Each row's exclusion group. With `exclusive_by`, it is set after the rows have been read.
    groups: np.ndarray | None = None
    exclusive_by: Any = None

    def get_cache_key(self) -> Hashable | None:
        """Return a key that is equal for equal layouts, or None if the rows hold objects, which may be mutable."""
        # A `RelationSlice` carries probabilities, which encoding it as a list would omit.
        if isinstance(self.rows, RelationSlice):
            return None
        try:
            return _ENCODER.encode([self.rows, self.is_tagged, self.groups, self.exclusive_by])
        except TypeError, ValueError, OverflowError:
            return None


# One sample's facts for one relation, and the probabilities of the tagged facts.
type SampleFacts = tuple[FactLayout, Tensor | list[Any]]


class AnyOf:
    """Independent facts, one for each element of a sample's tensor.

    Each axis lists values or tuples, and an element's fact concatenates those at its indices. For example,
    `AnyOf(range(4), range(4))` takes shape (batch, 4, 4), and `AnyOf()` takes (batch,) for a fact without columns.
    """

    def __init__(self, *axes: Iterable[Any]) -> None:
        self._axes = [to_rows(axis) for axis in axes]
        self.shape = tuple(map(len, self._axes))
        rows = [sum(axis_values, ()) for axis_values in product(*self._axes)]
        self.layout = FactLayout(rows, np.ones(len(rows), dtype=bool))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.shape)}"


def flatten_batch(name: str, batch: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `batch` with one flat row per sample. Each sample must have the given `shape`, or be flat already."""
    size = math.prod(shape)
    if not batch.ndim or batch.shape[1:] not in (shape, (size,)):
        expected = ", ".join(map(str, ("batch", *shape)))
        raise DataError(f"`{name}` must have the shape ({expected}), got {tuple(batch.shape)}")
    return batch.reshape(len(batch), size)


class OneOf(AnyOf):
    """Like `AnyOf`, but the facts along the last axis are mutually exclusive, as after a softmax."""

    def __init__(self, *axes: Iterable[Any]) -> None:
        super().__init__(*axes)
        self.layout.groups = np.arange(math.prod(self.shape)) // max(math.prod(self.shape[-1:]), 1)


class Tagged(Struct, frozen=True, eq=False):
    """One sample's facts, as pairs (probability, tuple). A probability is a number, a tensor, or None for certain.

    Each of the `groups` lists the indices of mutually exclusive facts.
    """

    facts: Iterable[tuple[Any, Any]]
    groups: Iterable[Iterable[int]] = ()


def to_rows(values: Iterable[Any]) -> list[tuple[Any, ...]]:
    if isinstance(values, Tensor | np.ndarray):
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise UsageError(f"expected a list or a range of values or tuples, but got {values!r}")
    return [tuple(value) if isinstance(value, tuple | list) else (value,) for value in values]


def parse_batches(
    batches: Mapping[str, Any], inputs: Mapping[str, AnyOf]
) -> tuple[dict[str, Tensor], dict[str, list[SampleFacts]]]:
    """Return the `batches` that are tensors, flattened, and those that list each sample's facts."""
    dense, sample_facts = {}, {}
    for name, batch in sorted(batches.items()):
        if isinstance(batch, Tensor | np.ndarray):
            if name not in inputs:
                raise UsageError(f"got a tensor for `{name}`, which is not in `inputs`; {suggest_name(name, inputs)}")
            dense[name] = flatten_batch(name, torch.as_tensor(batch), inputs[name].shape)
        elif isinstance(batch, Sequence) and not isinstance(batch, str):
            sample_facts[name] = [_split_facts(name, facts) for facts in batch]
        else:
            raise DataError(f"`{name}` must be a tensor or a list of samples, got {type(batch).__name__}")
    return dense, sample_facts


def _split_facts(name: str, facts: Any) -> SampleFacts:
    if isinstance(facts, Tagged):
        pairs = list(facts.facts)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise DataError(f"the tagged facts for `{name}` must be pairs of a probability and a tuple")
        layout = FactLayout([row for _, row in pairs], groups=compute_group_ids(name, facts.groups, len(pairs)))
        weights = [weight for weight, _ in pairs]
    elif isinstance(facts, Facts) and facts.probabilities is not None:
        rows = facts.rows if hasattr(facts.rows, "__len__") else list(facts.rows)
        layout, weights = FactLayout(rows, exclusive_by=facts.exclusive_by), facts.probabilities
        if isinstance(weights, str):
            return FactLayout(facts), []
        if isinstance(weights, list | tuple):
            weights = list(weights)
        else:
            weights = weights if isinstance(weights, Tensor) else torch.tensor(np.asarray(weights, dtype=float))
            weights = weights if weights.ndim else weights.expand(len(rows))
        if len(weights) != len(rows) or getattr(weights, "ndim", 1) != 1:
            raise DataError(f"the {len(rows):,} facts passed for `{name}` need one probability each")
    else:
        return FactLayout(facts), []
    if isinstance(weights, Tensor):
        layout.is_tagged = np.ones(len(weights), dtype=bool)
        return layout, weights
    layout.is_tagged = np.array([weight is not None for weight in weights], dtype=bool)
    return layout, [weight for weight in weights if weight is not None]


def to_vector(name: str, weights: Tensor | list[Any], template: Tensor) -> Tensor:
    if isinstance(weights, Tensor):
        return weights.to(template)
    try:
        if any(isinstance(weight, Tensor) for weight in weights):
            scalars = (torch.as_tensor(weight, dtype=template.dtype, device=template.device) for weight in weights)
            return torch.stack([scalar.reshape(()) if scalar.ndim else scalar for scalar in scalars])
        return template.new_tensor(weights).reshape(len(weights))
    except TypeError, ValueError, RuntimeError:
        raise DataError(f"each probability passed for `{name}` must be one number") from None


def check_weights(name: str, values: Tensor, groups: np.ndarray | None, arithmetic: LinearArithmetic) -> None:
    """Raise `DataError` if `values`, of shape (samples, facts), is out of range or one of the `groups` sums above 1."""
    if not values.numel() or values.is_meta:
        return
    values = values if values.is_floating_point() else values.float()
    tolerance = max(TOLERANCE, 4 * torch.finfo(values.dtype).eps)
    values = arithmetic.to_probabilities(values.detach().to(torch.promote_types(values.dtype, torch.float32)))
    low, high = map(float, torch.aminmax(values))
    if not -tolerance <= low <= high <= 1 + tolerance:
        invalid_value = high if low >= -tolerance else low
        if arithmetic.one == 0:
            raise DataError(f"`{name}` must be log-probabilities of at most 0, got {math.log(invalid_value):g}")
        raise DataError(f"`{name}` must be probabilities from 0 to 1, got {invalid_value:g}")
    if groups is None:
        return
    if groups.min() == groups.max():
        totals = values.sum(1)
    else:
        index = torch.as_tensor(groups, device=values.device)
        totals = values.new_zeros(int(groups.max()) + 1, len(values)).index_add_(0, index, values.T)
    if (total := float(totals.max())) > 1 + tolerance:
        raise DataError(
            f"the facts of an exclusion group cannot sum above 1, but in `{name}` they sum to {total:g}; "
            "apply a softmax, or declare them independent with `AnyOf`"
        )


def _encode_array(item: Any) -> Any:
    if isinstance(item, np.ndarray | np.generic | Tensor):
        return item.tolist()
    if isinstance(item, range):
        return list(item)
    raise TypeError


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_array)
