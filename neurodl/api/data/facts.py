"""Converts facts from Python (tuples, arrays, dataframes or earlier results) to encoded columns with probabilities."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from contextlib import suppress
from functools import cached_property
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec import Struct, structs

from neurodl.api.data.dataframes import ExternalTable, convert_array, wrap_table
from neurodl.api.data.dependence import Dependence
from neurodl.api.data.relation import Relation as ResultRelation
from neurodl.api.data.relation import RelationSlice
from neurodl.columns.groups import group_rows
from neurodl.errors import DataError, UsageError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_fill_value, get_null_flag_indices
from neurodl.foreign.rows import InputRows
from neurodl.io.read.tabular.cells import (
    CellColumn,
    encode_objects,
    find_nulls,
    get_nonempty_numbers,
    infer_column_type,
)
from neurodl.io.read.tabular.headers import find_name
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.python import PATH_HINT, ValueConversionError, get_loaded_class, is_missing_value
from neurodl.values.tensor import Tensor
from neurodl.values.types import INTEGERS, Type


class Facts(Struct, frozen=True, eq=False):
    """Rows with probabilities.

    `probabilities` is a number for each row, one number for all rows, or the name of a dataframe column.
    Rows with equal values in the columns `exclusive_by` (names or indices) are mutually exclusive; with `()`, all
    rows are. `exclusive_by` may also be a NumPy array of group ids. By default, the rows are independent.
    """

    rows: Any
    probabilities: Any = None
    exclusive_by: str | int | Sequence[str | int] | np.ndarray | None = None


class PretaggedFacts(Facts, frozen=True):
    """Facts whose `tags` the provenance already knows. `probabilities` only marks the certain rows, with None."""

    tags: np.ndarray | None = None


class FactSource:
    """The facts for one relation. They are split into columns once, so that an iterator can serve several runs."""

    def __init__(self, facts: Any, relation: TypedRelation) -> None:
        self._facts = facts if isinstance(facts, Facts) else Facts(facts)
        self._origin = f"the facts passed for `{relation.name}`"
        self._relation = relation
        rows = self._facts.rows
        rows = list(rows) if isinstance(rows, Iterator | ValuesView | deque) else rows
        self._table = wrap_table(rows)
        # Set for the uncertain rows of an earlier result, unless `Facts` states how they depend on one another.
        self.dependence: Dependence | None = None
        if self._facts.probabilities is None:
            self._facts = structs.replace(self._facts, probabilities=self._infer_probabilities())
        if not isinstance(facts, Facts) and (source := self._result_rows):
            result, indices = source
            self.dependence = result.dependence and result.dependence.select_rows(indices)
            groups = self.dependence.get_exclusion_groups() if self.dependence else None
            self._facts = structs.replace(self._facts, exclusive_by=groups)
        # For each column of the relation, the index of its column in `_table`.
        self._table_indices: list[int] = []
        if self._table and (self._table.names or self._table.row_count):
            self._table_indices = self._match_columns(self._table)
            self._columns = list(map(self._table.get_cells, self._table_indices))
            self._row_count = self._table.row_count
        else:
            # A table that was built from an empty list has no columns.
            self._columns, self._row_count = self._split_into_columns([] if self._table else rows)

    def get_type_hints(self, relation: TypedRelation, execution: Execution) -> list[Type | None]:
        untyped = relation.untyped_columns
        return [infer_column_type(cells) if index in untyped else None for index, cells in enumerate(self._columns)]

    def read_rows(self, relation: TypedRelation, execution: Execution) -> InputRows:
        dictionary = execution.dictionary
        null_masks = {i: find_nulls(self._columns[i], relation.columns[i]) for i in relation.nullable_indices}
        columns = [
            self._encode_column(index, column, null_masks.get(index), dictionary)
            for index, column in enumerate(relation.columns)
        ]
        columns += [self._columns[index].expand_to_rows(mask).astype(np.int32) for index, mask in null_masks.items()]
        probabilities, groups = self._probabilities, self._compute_group_ids(columns)
        tags = self._facts.tags if isinstance(self._facts, PretaggedFacts) else None
        return InputRows(columns, self._row_count, self._origin, probabilities, groups, are_records=True, tags=tags)

    @cached_property
    def _result_rows(self) -> tuple[ResultRelation, np.ndarray] | None:
        """The uncertain relation of an earlier result that the rows come from, and their indices in that relation."""
        rows = self._facts.rows
        if isinstance(rows, ResultRelation) and rows.shows_probabilities:
            return rows, np.arange(len(rows))
        if not isinstance(rows, RelationSlice):
            return None
        index_by_row = {row: index for index, row in enumerate(rows.relation)}
        try:
            return rows.relation, np.array([index_by_row[row] for row in rows], dtype=np.int64)
        except KeyError, TypeError:
            raise DataError(
                f"{self._origin} mix a slice of the uncertain relation `{rows.relation.name}` with other rows; "
                "pass `neurodl.Facts(rows, probabilities)`"
            ) from None

    def _infer_probabilities(self) -> Any:
        """Return the probabilities of an earlier result's rows, or the name of the table column that holds them."""
        if self._result_rows:
            result, indices = self._result_rows
            probabilities = result.get_tag_columns()["probability"][indices]
            if unknown_count := np.isnan(probabilities).sum():
                raise DataError(f"{self._origin}: only bounds are known for {unknown_count:,} of the rows")
            return probabilities
        columns = self._relation.columns
        names = self._table.names if self._table else []
        tag_columns = {"probability", "lower", "upper"}.intersection(names) - {column.name for column in columns}
        return "probability" if "probability" in tag_columns and len(names) == len(columns) + len(tag_columns) else None

    def _split_into_columns(self, rows: Any) -> tuple[list[CellColumn], int]:
        """Transpose an array or an iterable of `rows`, and return the columns and the row count."""
        types = tuple(column.type for column in self._relation.columns)
        if isinstance(rows, get_loaded_class("torch", "Tensor")):
            rows = rows.detach().cpu().numpy()
        if isinstance(rows, np.ndarray) and rows.ndim:
            rows = rows.A if isinstance(rows, np.matrix) else rows
            if rows.ndim == 1 and len(types) == 1:
                return [convert_array(rows)], len(rows)
            if rows.ndim == 2 and rows.shape[1] == len(types) and Type.TENSOR not in types:
                return list(map(convert_array, rows.T)), len(rows)
        elif isinstance(rows, (Tensor, get_loaded_class("PIL.Image", "Image"))):
            rows = [rows]
        elif not isinstance(rows, Iterable) or isinstance(rows, str | bytes | np.ndarray):
            hint = f"; {PATH_HINT}" if isinstance(rows, str) else ""
            raise DataError(f"{self._origin} must be a list of rows or a table, not {type(rows).__name__}{hint}")
        rows = list(rows)
        row_types = set(map(type, rows))
        sequence_types = tuple if types == (Type.TENSOR,) else (Sequence, np.ndarray)
        scalar_types = {cls for cls in row_types if not issubclass(cls, sequence_types) or issubclass(cls, str | bytes)}
        if scalar_types:
            if scalar_types == row_types and len(types) == 1:
                return [CellColumn(rows)], len(rows)
            rows = [(row,) if type(row) in scalar_types else row for row in rows]
        if np.ndarray in row_types - scalar_types:
            rows = [np.atleast_1d(row) if type(row) is np.ndarray else row for row in rows]
        if set(map(len, rows)) - {len(types)}:
            index = next(index for index, row in enumerate(rows) if len(row) != len(types))
            raise DataError(
                f"{self._origin}, row {index}: the relation has {len(types)} "
                f"column{'s' * (len(types) != 1)}, but the row is {repr(rows[index])[:80]}"
            )
        return [CellColumn(list(map(itemgetter(column_index), rows))) for column_index in range(len(types))], len(rows)

    def _match_columns(self, table: ExternalTable) -> list[int]:
        """Return the index in `table` of each column of the relation: by name if all names match, else by position."""
        headers, columns = list(map(str, table.names)), self._relation.columns
        name_matches = [find_name(headers, column.name) if column.name else [] for column in columns]
        if all(len(indices) == 1 for indices in name_matches):
            return [indices[0] for indices in name_matches]
        probability_column = self._facts.probabilities if isinstance(self._facts.probabilities, str) else None
        data_indices = [index for index, header in enumerate(headers) if header != probability_column]
        non_index_columns = [index for index in data_indices if index >= table.index_level_count]
        # The order of a dict's keys is arbitrary, so dicts never match named columns by position.
        is_named = self._relation.is_declared and len(columns) > 1 and all(column.name for column in columns)
        for candidates in () if is_named and table.from_dicts else (non_index_columns, data_indices):
            if len(candidates) == len(columns) and all(
                indices in ([], [index]) for indices, index in zip(name_matches, candidates, strict=True)
            ):
                return candidates
        expected = ", ".join(column.name or str(column.type) for column in columns)
        raise DataError(f"{self._origin} have the columns ({', '.join(headers)}), but the relation has ({expected})")

    def _encode_column(
        self, index: int, column: Column, null_mask: np.ndarray | None, dictionary: ValueDictionary
    ) -> np.ndarray:
        """`null_mask` has the null values of a nullable column."""
        cells = self._columns[index]
        if null_mask is None:
            values = cells.values if cells.empty_mask is None else cells.to_objects()
        else:
            values, value_mask = cells.values, ~null_mask
            values = values[value_mask] if isinstance(values, np.ndarray) else [*compress(values, value_mask.tolist())]
            # pandas stores integers as floats if one of them is missing.
            with suppress(OverflowError):
                if column.type in INTEGERS and (integers := get_nonempty_numbers(CellColumn(values), column.type)):
                    values = integers.values
        if column.members and isinstance(values, list):
            members = dict(column.members)
            values = [members.get(value, value) if isinstance(value, str) else value for value in values]
        try:
            encoded = encode_objects(dictionary, values, column.type)
        except ValueConversionError as error:
            value_index = error.index if null_mask is None else np.flatnonzero(~null_mask)[error.index]
            row = value_index if cells.codes is None else int((cells.codes == value_index).argmax())
            name = f"`{column.name}`" if column.name else index
            hint = f"; declare the column as `{column.type}?`" * is_missing_value(values[error.index])
            raise DataError(f"{self._origin}, row {row}, column {name}: {error}{hint}") from None
        if null_mask is not None:
            stored = dictionary.encode_constants([get_fill_value(column.type)], column.type).repeat(len(null_mask))
            stored[~null_mask] = encoded
            return cells.expand_to_rows(stored)
        return cells.expand_to_rows(encoded)

    @cached_property
    def _probabilities(self) -> np.ndarray | None:
        """The probability of each row, with NaN for a certain one. None if the facts have no tags."""
        values = self._facts.probabilities
        if not self._row_count and isinstance(values, str):
            values = []
        if values is None:
            return None if self._facts.exclusive_by is None else np.full(self._row_count, np.nan)
        if isinstance(values, str):
            names = self._table.names if self._table else []
            if not self._table or values not in names:
                hint = suggest_name(values, names)
                raise UsageError(f"{self._origin} have no column {values!r} of probabilities; {hint}")
            cells = self._table.get_cells(names.index(values))
            values = cells.expand_to_rows(np.array(cells.values if cells.empty_mask is None else cells.to_objects()))
        values = list(values) if isinstance(values, Iterator) else values
        try:
            probabilities = np.array(values, dtype=float)
            probabilities = np.full(self._row_count, probabilities) if not probabilities.ndim else probabilities
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(f"{self._origin}: the probabilities are not all numbers ({error})") from None
        if probabilities.shape != (self._row_count,):
            raise DataError(f"{self._origin} have {self._row_count:,} rows, but {probabilities.size:,} probabilities")
        # None marks a certain row, but a NaN from the caller is probably a missing value.
        for row in np.flatnonzero(np.isnan(probabilities)).tolist():
            if not isinstance(values, list | tuple) or values[row] is not None:
                raise DataError(f"{self._origin}, row {row}: its probability is missing (nan)")
        return probabilities

    def _compute_group_ids(self, columns: list[np.ndarray]) -> np.ndarray | None:
        if (keys := self._facts.exclusive_by) is None or not self._row_count:
            return None
        if isinstance(keys, np.ndarray):
            if keys.shape != (self._row_count,) or keys.dtype.kind not in "iu":
                raise UsageError(f"{self._origin}: an array for `exclusive_by` needs an integer for each row")
            return keys.astype(np.int64)
        index_by_name = {column.name: index for index, column in enumerate(self._relation.columns) if column.name}
        if self._table:
            index_by_name |= {self._table.names[source]: index for index, source in enumerate(self._table_indices)}
        indices, width = [], len(self._relation.columns)
        for key in keys if isinstance(keys, list | tuple) else [keys]:
            index = index_by_name.get(key) if isinstance(key, str) else key
            if type(index) is not int or not -width <= index < width:
                can_suggest = isinstance(key, str) and index_by_name
                hint = suggest_name(str(key), index_by_name) if can_suggest else "pass its index, counted from 0"
                raise UsageError(f"{self._origin}: `exclusive_by` names {key!r}, which is not a column; {hint}")
            indices.append(index % width)
        indices += [flag for index, flag in get_null_flag_indices(self._relation.columns).items() if index in indices]
        return group_rows([columns[index] for index in indices], self._row_count)[0]
