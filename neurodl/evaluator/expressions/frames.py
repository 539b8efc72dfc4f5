"""`Frame`: a batch of variable bindings in columnar form, which the operators of a clause pass to one another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

import numpy as np
from msgspec import Struct

from neurodl.foreign.provenance import Provenance

type TagFactors = tuple[np.ndarray, ...]


class Frame(Struct, eq=False):
    """`size` bindings, at least one, as a column of codes for each variable name.

    An object array holds unencoded values instead, some of which may be outside the variable's type. A row's tag is
    the conjunction of the factors in `tags` and `recursive_tags`; the latter come from relations that are still
    growing. With `bitsets`, one variable is packed as in `columns.bitset_rows`, and each row stands for up to 64
    bindings.
    """

    columns: dict[str, np.ndarray]
    size: int
    tags: TagFactors = ()
    recursive_tags: TagFactors = ()
    bitsets: np.ndarray | None = None

    def with_tags(self, tags: np.ndarray, is_recursive: bool = False) -> Frame:
        """Return a frame that shares these columns, and has `tags` as a further factor."""
        if is_recursive:
            return Frame(self.columns, self.size, self.tags, (*self.recursive_tags, tags), self.bitsets)
        return Frame(self.columns, self.size, (*self.tags, tags), self.recursive_tags, self.bitsets)

    def take_rows(self, rows: np.ndarray | None, names: Iterable[str]) -> Frame:
        """Return a new frame with the `rows` (None for all) of the variables `names`."""
        if rows is None:
            columns = {name: self.columns[name] for name in names}
            return Frame(columns, self.size, self.tags, self.recursive_tags, self.bitsets)
        return self._map_arrays(lambda array: array.take(rows), names, len(rows))

    def filter_rows(self, mask: np.ndarray | None, names: Iterable[str]) -> tuple[Frame, ...]:
        """Return one frame with the rows of `mask`, or none if it is empty. A mask of None or [True] keeps all rows."""
        if mask is not None and (count := np.count_nonzero(mask)) < len(mask):
            return (self.take_rows(mask.nonzero()[0], names),) if count else ()
        return (self.take_rows(None, names),)

    def iter_chunks(self, chunk_size: int) -> Iterator[Frame]:
        for start in range(0, self.size, chunk_size):
            yield self.slice_rows(start, min(start + chunk_size, self.size))

    def slice_rows(self, start: int, stop: int) -> Frame:
        return self._map_arrays(itemgetter(slice(start, stop)), self.columns, stop - start)

    def sample_rows(self, sample_size: int) -> Frame:
        """Return about `sample_size` evenly spaced rows, or `self` if it is small."""
        step = self.size // sample_size | 1
        return self if step == 1 else self._map_arrays(lambda array: array[::step], self.columns, -(-self.size // step))

    def _map_arrays(self, function: Callable[[np.ndarray], np.ndarray], names: Iterable[str], row_count: int) -> Frame:
        return Frame(
            {name: function(self.columns[name]) for name in names},
            row_count,
            self.tags and tuple(map(function, self.tags)),
            self.recursive_tags and tuple(map(function, self.recursive_tags)),
            None if self.bitsets is None else function(self.bitsets),
        )


def conjoin_tags(provenance: Provenance, factors: TagFactors) -> np.ndarray | None:
    return provenance.conjoin_tags(factors) if len(factors) > 1 else factors[0] if factors else None


def concatenate_frames(frames: Sequence[Frame]) -> Frame:
    """Concatenate frames that have the same variables and the same number of tag factors."""
    if len(frames) == 1:
        return frames[0]
    bitsets = [frame.bitsets for frame in frames if frame.bitsets is not None]
    return Frame(
        {name: np.concatenate([frame.columns[name] for frame in frames]) for name in frames[0].columns},
        sum(frame.size for frame in frames),
        tuple(map(np.concatenate, zip(*(frame.tags for frame in frames), strict=True))),
        tuple(map(np.concatenate, zip(*(frame.recursive_tags for frame in frames), strict=True))),
        np.concatenate(bitsets) if bitsets else None,
    )
