"""`OutputRelation`, the input of every writer: one relation of a result, with its sorted rows, tags and headings."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import get_bounds, group_rows
from neurodl.columns.table import Table
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_null_flag_indices
from neurodl.io.write.sorting import sort_rows
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import NUMBERS, Type

# A numeric tag with its bounds. `value` is NaN if only the bounds are known, and equals both bounds if it is exact.
INTERVAL_TAG_DTYPE = np.dtype([("value", "f8"), ("lower", "f8"), ("upper", "f8")])


class TagSpec(Struct, frozen=True):
    """The meaning of an execution's tags."""

    # "probability", "cost", "bool" or "proofs". None if tags are ignored.
    kind: str | None
    # The tag of a certain row.
    one: Any = 1.0


class ReportSource(Protocol):
    """What an HTML report needs from the program and the execution that produced its relations."""

    @property
    def title(self) -> str: ...

    def iter_notes(self) -> Iterator[str]: ...

    def find_total_column(self, name: str) -> int | None: ...

    def render_proofs(
        self,
        outputs: Sequence[OutputRelation],
        row_indices: Sequence[np.ndarray],
        render_thumbnail: Callable[[Any], str],
    ) -> list[tuple[list[str], str]]: ...


class OutputRelation:
    """Distinct rows, which are sorted on first access. Float tags have the dtype `INTERVAL_TAG_DTYPE`."""

    def __init__(
        self,
        name: str,
        columns: tuple[Column, ...],
        table: Table,
        dictionary: ValueDictionary,
        tag_spec: TagSpec,
        report_source: ReportSource | None = None,
        is_ordered: bool = False,
    ) -> None:
        self.name = name
        self.schema = columns
        self.dictionary = dictionary
        self.tag_spec = tag_spec
        self.report_source = report_source
        # Whether the rows already have the order of an `order by`.
        self.is_ordered = is_ordered
        self._table = table

    def __len__(self) -> int:
        return self._table.size

    @cached_property
    def table(self) -> Table:
        """The stored rows in the order of their query, or else in ascending order with nulls last."""
        if not self.is_ordered:
            self._table = sort_rows(self._table, self.schema, self.dictionary)
        return self._table

    @property
    def shows_tags(self) -> bool:
        """Whether writers add tag columns. They omit the probabilities of a certain relation."""
        return self._table.tags is not None or self.tag_spec.kind not in (None, "probability")

    @property
    def shows_probabilities(self) -> bool:
        return self.shows_tags and self.tag_spec.kind == "probability"

    def get_null_mask(self, index: int, rows: Any = slice(None)) -> np.ndarray | None:
        """Return a mask of the `rows` that are null in column `index`, or None if none of them is."""
        flag_index = get_null_flag_indices(self.schema).get(index)
        null_mask = None if flag_index is None else self.table.columns[flag_index][rows].astype(bool)
        return null_mask if null_mask is not None and null_mask.any() else None

    def is_numeric_column(self, index: int) -> bool:
        return self.schema[index].type in NUMBERS and not self.schema[index].members

    def get_tag_columns(self) -> dict[str, np.ndarray]:
        """Map headings to arrays in row order: the tags, then `lower` and `upper` if any row has an interval."""
        heading = "probability" if self.tag_spec.kind in (None, "probability") else "tag"
        tags = self.table.tags
        if tags is None:
            one = np.empty(1, dtype=float if isinstance(self.tag_spec.one, float) else object)
            one[0] = self.tag_spec.one
            return {heading: np.broadcast_to(one, len(self))}
        if tags.dtype != INTERVAL_TAG_DTYPE:
            return {heading: tags}
        if has_interval(tags["value"], tags["lower"], tags["upper"]).any():
            return {heading: tags["value"], "lower": tags["lower"], "upper": tags["upper"]}
        return {heading: tags["value"]}

    def get_headings(self) -> list[str]:
        """Return a unique name for each column, followed by the headings of the tag columns if they are shown."""
        tag_headings = list(self.get_tag_columns()) if self.shows_tags else []
        names: list[str] = []
        for index, column in enumerate(self.schema):
            name = column.name or get_default_heading(index)
            while name in names or name in tag_headings:
                name = f"{name}_{index + 1}"
            names.append(name)
        return names + tag_headings

    def decode_cells(self, index: int, encoded: np.ndarray, enum_names: bool) -> tuple[list[Any], Type]:
        """Decode values of column `index`, and return their type. With `enum_names`, enum values become strings."""
        column = self.schema[index]
        constants = self.dictionary.decode_constants(encoded, column.type)
        if not (enum_names and column.members):
            return constants, column.type
        name_by_value = {value: name for name, value in column.members}
        return [name_by_value.get(value) or str(value) for value in constants], Type.STRING

    def factorize_column(self, index: int, enum_names: bool) -> tuple[list[Any], Type, np.ndarray]:
        """Return `decode_cells` of the distinct values of column `index`, and each row's index among them.

        The index of a null is the number of distinct values.
        """
        encoded, null_mask = self.table.columns[index], self.get_null_mask(index)
        encoded = encoded if null_mask is None else encoded[~null_mask]
        low, high = get_bounds(encoded)
        if low >= 0 and high <= 4 * len(encoded):
            used_mask = np.zeros(high + 1, dtype=bool)
            used_mask[encoded] = True
            distinct, codes = used_mask.nonzero()[0], (used_mask.cumsum(dtype=np.int32) - 1)[encoded]
        else:
            codes, first_rows = group_rows([encoded], len(encoded))
            distinct = encoded[first_rows]
        if null_mask is not None:
            value_codes, codes = codes, np.full(len(null_mask), len(distinct), dtype=np.int32)
            codes[~null_mask] = value_codes
        return *self.decode_cells(index, distinct, enum_names), codes


def get_default_heading(index: int) -> str:
    return f"column{index + 1}"


def has_interval(value: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return np.isnan(value) | (lower < upper)
