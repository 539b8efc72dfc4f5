"""`Relation`: a queried relation as Python tuples, NumPy arrays or dataframes, decoded on demand."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs

from neurodl.api.data.dependence import Dependence, Lineage, analyze_dependence
from neurodl.columns.table import Table
from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import replace_nulls
from neurodl.io.write.output import OutputRelation, TagSpec
from neurodl.values.dictionary import INTERNED_TYPES, WIDE_TYPES, ValueDictionary
from neurodl.values.python import to_python
from neurodl.values.types import FLOATS, INTEGERS, Type

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

_ROWS_PER_CHUNK = 1 << 14


class Relation(OutputRelation):
    """The rows of one query, ascending unless it has an `order by`. Iteration yields tuples of Python values."""

    lineage: Lineage | None = None

    @cached_property
    def dependence(self) -> Dependence | None:
        """The dependence between the rows, or None if they have no probabilities."""
        if self.lineage is None:
            return None
        return analyze_dependence(self.lineage, self.table, self.get_tag_columns()["probability"])

    @property
    def columns(self) -> list[str]:
        """The declared column names, or else the names of the variables in the rule's head."""
        return self.get_headings()[: len(self.schema)]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        chunks = (slice(start, start + _ROWS_PER_CHUNK) for start in range(0, len(self), _ROWS_PER_CHUNK))
        return chain.from_iterable(map(self._iter_rows, chunks))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = self._iter_rows(index)
            return RelationSlice(rows, self) if self.shows_probabilities else list(rows)
        row = range(len(self))[index]
        return next(self._iter_rows(slice(row, row + 1)))

    def __contains__(self, row: object) -> bool:
        return row in self._row_set

    @cached_property
    def _row_set(self) -> frozenset[tuple[Any, ...]]:
        return frozenset(self)

    def _iter_rows(self, rows: slice) -> Iterator[tuple[Any, ...]]:
        if not self.schema:
            return repeat((), len(range(len(self))[rows]))
        return zip(*(self._to_objects(index, rows) for index in range(len(self.schema))), strict=True)

    def _to_objects(self, index: int, rows: slice = slice(None)) -> list[Any]:
        objects = to_python(self.dictionary, self.table.columns[index][rows], self.schema[index].type)
        return replace_nulls(objects, self.get_null_mask(index, rows))

    def probabilities(self) -> dict[tuple[Any, ...], Any]:
        """Return each row's probability, or its tag under a provenance that has no probabilities."""
        values = next(iter(self.get_tag_columns().values()))
        if values.dtype.kind == "f" and (unknown_count := np.isnan(values).sum()):
            raise DataError(f"only bounds are known for {unknown_count:,} of the rows of `{self.name}`: see `bounds()`")
        return dict(zip(self, values.tolist(), strict=True))

    def bounds(self) -> dict[tuple[Any, ...], tuple[float, float]]:
        """Return the lower and upper bound of each row's probability. They are equal where it is exact."""
        values, *bounds = self.get_tag_columns().values()
        lower, upper = bounds or (values, values)
        return dict(zip(self, zip(lower.tolist(), upper.tolist(), strict=True), strict=True))

    def to_numpy(self) -> np.ndarray:
        """Return the rows as a matrix. Its dtype is `object` unless one numeric dtype holds all values exactly."""
        types = {column.type for column in self.schema}
        columns = list(map(self.dictionary.decode_values, self.table.columns, [column.type for column in self.schema]))
        is_one_integer_dtype = types <= INTEGERS | {Type.ENTITY} and len({column.dtype for column in columns}) == 1
        has_nulls = any(flags.any() for flags in self.table.columns[len(columns) :])
        if columns and not has_nulls and (is_one_integer_dtype or types <= FLOATS or types == {Type.BOOL}):
            return np.column_stack(columns)
        matrix = np.empty((len(self), len(columns)), dtype=object)
        for index in range(len(columns)):
            matrix[:, index] = self._to_object_array(index)
        return matrix

    def _to_object_array(self, index: int) -> np.ndarray:
        return np.fromiter(self._to_objects(index), dtype=object, count=len(self))

    def to_arrow(self) -> pyarrow.Table:
        """Return an Arrow table with the same columns as the CSV output."""
        from neurodl.io.write.formats.arrow import to_arrow

        return to_arrow(self)

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        table = self.to_arrow()
        frame = table.to_pandas()
        for index, column in enumerate(self.schema):
            if column.type in (Type.TENSOR, Type.I128, Type.U128):
                frame.isetitem(index, self._to_object_array(index))
            elif column.nullable and column.type in {*INTEGERS, Type.BOOL} and not column.members:
                # By default, pandas converts integers with nulls to floats, which lose digits.
                dtype = str(table[index].type).replace("uint", "UInt").replace("int", "Int").replace("bool", "boolean")
                frame.isetitem(index, pandas.api.types.pandas_dtype(dtype).__from_arrow__(table[index]))
        return frame

    def to_polars(self) -> polars.DataFrame:
        import polars

        return polars.DataFrame(self.to_arrow())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the values that these rows use, and not the execution's whole dictionary."""
        dictionary = ValueDictionary()
        table = structs.replace(self._table, columns=reencode_columns(self, self._table, dictionary))
        objects = dictionary.get_objects(np.arange(len(dictionary))).tolist()
        return _unpickle_relation, (
            self.name,
            self.schema,
            table,
            objects,
            self.tag_spec,
            self.dependence,
            self.is_ordered,
        )

    def __repr__(self) -> str:
        from neurodl.io.write.formats.table import render_text_table

        return render_text_table(self).rstrip("\n")

    def _repr_html_(self) -> str:
        from neurodl.io.write.formats.table import render_html_table

        return render_html_table(self)


class RelationSlice(list[tuple[Any, ...]]):
    """Rows of an uncertain `relation`, which keep their probabilities when they are passed to a run."""

    def __init__(self, rows: Iterable[tuple[Any, ...]], relation: Relation) -> None:
        super().__init__(rows)
        self.relation = relation

    def __getitem__(self, index: Any) -> Any:
        rows = super().__getitem__(index)
        return RelationSlice(rows, self.relation) if isinstance(index, slice) else rows

    def __add__(self, other: Any) -> Any:
        rows = super().__add__(other)
        return rows if rows is NotImplemented else RelationSlice(rows, self.relation)

    def copy(self) -> RelationSlice:
        return self[:]


def reencode_columns(relation: OutputRelation, rows: Table, target: ValueDictionary) -> list[np.ndarray]:
    """Translate `rows` of `relation` from its own dictionary to `target`."""
    columns = list(rows.columns)
    for index, type_ in enumerate(column.type for column in relation.schema):
        if type_ in INTERNED_TYPES | WIDE_TYPES:
            columns[index] = target.encode_constants(relation.dictionary.decode_constants(columns[index], type_), type_)
    return columns


def _unpickle_relation(
    name: str,
    schema: tuple[Column, ...],
    table: Table,
    objects: list[Any],
    tag_spec: TagSpec,
    dependence: Any = None,
    is_ordered: bool = False,
) -> Relation:
    dictionary = ValueDictionary()
    dictionary.intern_objects(objects)
    relation = Relation(name, schema, table, dictionary, tag_spec, is_ordered=is_ordered)
    relation.dependence = dependence
    return relation
