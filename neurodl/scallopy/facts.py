"""`TaggedRows`: facts in Scallop's format, `(tag, tuple)` with disjunctions, converted to `neurodl.Facts`."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.api.data.batches import compute_group_ids
from neurodl.api.data.facts import Facts
from neurodl.errors import DataError
from neurodl.ir.program import TypedRelation
from neurodl.values.dictionary import ValueDictionary, build_integer_array
from neurodl.values.python import get_loaded_class, values_to_python
from neurodl.values.text import parse_constant
from neurodl.values.types import Type

type Disjunctions = Iterable[Iterable[int]]


class TaggedRows(Struct, frozen=True, eq=False):
    """Facts of one relation."""

    rows: list[Any]
    # Each row's tag, or None for a certain row. The field itself is None if the rows have no tags.
    tags: list[Any] | None = None
    # Each row's exclusion group, as an integer below the row count. None if all rows are independent.
    groups: np.ndarray | None = None

    @staticmethod
    def parse_rows(relation: TypedRelation, elements: Any, is_tagged: bool, groups: Disjunctions | None) -> TaggedRows:
        """With `is_tagged`, an element is `(tag, tuple)`. An element of another shape is a certain row."""
        if not isinstance(elements, Iterable) or isinstance(elements, str):
            raise DataError(f"the facts for `{relation.name}` must be a list of rows, not {type(elements).__name__}")
        rows, tags, arity = list(elements), None, len(relation.columns)
        if is_tagged:
            pairs = [row if _is_tagged(row, arity) else (None, row) for row in rows]
            tags, rows = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        group_ids = compute_group_ids(relation.name, groups or (), len(rows))
        return TaggedRows(_normalize_rows(rows, relation), tags, group_ids)

    @staticmethod
    def concatenate_all(chunks: Sequence[TaggedRows]) -> TaggedRows:
        if len(chunks) == 1:
            return chunks[0]
        rows, tags, groups = list(chain.from_iterable(chunk.rows for chunk in chunks)), None, None
        if any(chunk.tags is not None for chunk in chunks):
            tags = list(chain.from_iterable(chunk.tags or [None] * len(chunk.rows) for chunk in chunks))
        if any(chunk.groups is not None for chunk in chunks):
            sizes = [len(chunk.rows) for chunk in chunks]
            local_ids = [np.arange(len(chunk.rows)) if chunk.groups is None else chunk.groups for chunk in chunks]
            groups = np.concatenate(local_ids) + np.repeat(np.cumsum(sizes) - sizes, sizes)
        return TaggedRows(rows, tags, groups)

    def select_top_k(self, count: int | None) -> TaggedRows:
        """Return the `count` most probable rows, in their original order."""
        if count is None or self.tags is None or len(self.rows) <= count:
            return self
        probabilities = np.array([1.0 if tag is None else unwrap_scalar(tag) for tag in self.tags])
        indices = np.sort((-probabilities).argsort(kind="stable")[:count])
        groups = None if self.groups is None else np.unique(self.groups[indices], return_inverse=True)[1]
        return TaggedRows([self.rows[index] for index in indices], [self.tags[index] for index in indices], groups)

    def split_ids(self) -> tuple[TaggedRows, dict[Any, Any]]:
        """Split the tags `(probability, id)` of `difftopkproofsdebug`: return the rows without ids, and the ids."""
        pairs = [tag if isinstance(tag, tuple) and len(tag) == 2 else (tag, None) for tag in self.tags or ()]
        ids = {row: id_ for row, (_, id_) in zip(self.rows, pairs, strict=False) if id_ is not None}
        return TaggedRows(self.rows, self.tags and [tag for tag, _ in pairs], self.groups), ids

    @property
    def has_tensors(self) -> bool:
        tensor_class = get_loaded_class("torch", "Tensor")
        return any(isinstance(tag, tensor_class) for tag in self.tags or ())

    def to_facts(self) -> Facts:
        tags = self.tags if self.tags and any(tag is not None for tag in self.tags) else None
        return Facts(self.rows, tags, self.groups)


def unwrap_scalar(tag: Any) -> Any:
    """Return the number in a tensor of one element, and any other `tag` unchanged."""
    return tag.item() if hasattr(tag, "item") else tag


def _is_tagged(row: Any, arity: int) -> bool:
    return isinstance(row, tuple | list) and len(row) == 2 and (arity == 1 or isinstance(row[1], tuple | list))


def _normalize_rows(rows: list[Any], relation: TypedRelation) -> list[Any]:
    """Convert tensors to numbers and text to times, where the column needs it. The first row decides for all."""
    types = [column.type for column in relation.columns]
    if not rows or not any(map(_needs_conversion, _as_sequence(rows[0]), types)):
        return rows
    try:
        # A row of the wrong arity stays as it is, for `FactSource` to reject.
        sequences = map(_as_sequence, rows)
        return [tuple(map(_convert_value, row, types)) if len(row) == len(types) else row for row in sequences]
    except ValueError as error:
        raise DataError(f"the facts passed for `{relation.name}`: {error}") from None


def find_entity_text_columns(row: Any, relation: TypedRelation) -> list[int]:
    """Return the indices of the columns in which `row` has an entity as text, such as `"Leaf()"`."""
    cells = enumerate(zip(_as_sequence(row), relation.types, strict=False))
    return [index for index, (value, type_) in cells if type_ is Type.ENTITY and isinstance(value, str)]


def _as_sequence(row: Any) -> Any:
    return row if isinstance(row, tuple | list) else (row,)


def _needs_conversion(value: Any, type_: Type) -> bool:
    if isinstance(value, str):
        return type_ in (Type.DATETIME, Type.DURATION)
    return type_ is not Type.TENSOR and isinstance(value, get_loaded_class("torch", "Tensor")) and value.numel() == 1


def _convert_value(value: Any, type_: Type) -> Any:
    if not _needs_conversion(value, type_):
        return value
    if isinstance(value, str):
        return values_to_python(ValueDictionary(), build_integer_array([parse_constant(value, type_)]), type_)[0]
    return value.item()
