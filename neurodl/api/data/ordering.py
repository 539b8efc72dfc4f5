"""Applies the `order by` and `limit` of a query to its rows.

A limit selects its rows before they are sorted, one key at a time: only the rows that tie with the last selected row
need the next key.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import argsort_rows
from neurodl.columns.table import Table
from neurodl.errors import UsageError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_null_flag_indices, get_stored_types
from neurodl.foreign.provenance import Provenance
from neurodl.ir.program import Query, SortKey
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.hashing import get_hash_sort_keys
from neurodl.values.types import TEXTS, Type

# Maps rows, and the number of them that are needed, to integers in ascending order. The rows that cannot be among
# that many first rows may all get one integer, above the others.
type _KeyFunction = Callable[[np.ndarray | slice, int], np.ndarray]

# Sorting all texts is faster than a heap once this fraction of them is needed.
_MAX_HEAP_FRACTION = 1 / 20
# The number of candidate rows grows by this factor while too few of them are possible.
_GROWTH_FACTOR = 16


def apply_limit(
    query: Query,
    table: Table,
    schema: Sequence[Column],
    provenance: Provenance,
    resolve_tags: Callable[[list[Table]], list[Table]],
) -> Table:
    """Like `apply_order`, for a `table` with unresolved tags. Inference runs only on rows that may be among the first.

    `resolve_tags` reports the tags, and drops the rows that are not printed.
    """
    assert query.limit is not None
    is_by_columns = table.tags is not None and all(key.column is not None for key in query.order)
    row_count = query.limit if is_by_columns else table.size
    while True:
        candidates = (
            table
            if row_count >= table.size
            else apply_order(replace(query, limit=row_count), table, schema, provenance)
        )
        [reported] = resolve_tags([candidates])
        if reported.size >= query.limit or candidates is table:
            return apply_order(query, reported, schema, provenance)
        row_count *= _GROWTH_FACTOR


def apply_order(query: Query, table: Table, schema: Sequence[Column], provenance: Provenance) -> Table:
    """Return the rows that `query` outputs, in its order. The tags of `table` are reported values."""
    if any(key.column is None for key in query.order) and provenance.report_kind in ("cost", "proofs"):
        raise UsageError(f"{query.span}: cannot order by `probability`: the provenance {provenance.name} has none")
    dictionary, seed = provenance.execution.dictionary, provenance.execution.options.seed
    if query.limit is not None and query.limit < table.size:
        if query.order:
            keys = _iter_sort_keys(query.order, table, schema, dictionary)
        else:
            types = get_stored_types(schema)
            keys = (
                partial(_get_hash_keys, dictionary, *column, seed) for column in zip(table.columns, types, strict=True)
            )
        table = table.take_rows(_select_first_rows(keys, query.limit))
    if not query.order or table.size < 2:
        return table
    key_columns = [key(slice(None), table.size) for key in _iter_sort_keys(query.order, table, schema, dictionary)]
    return table.take_rows(argsort_rows(key_columns, table.size))


def _select_first_rows(keys: Iterator[_KeyFunction], row_count: int) -> np.ndarray:
    """Return the indices, in any order, of the first `row_count` rows. No two rows tie on all `keys`."""
    selected = [np.empty(0, dtype=np.int64)]
    candidates: np.ndarray | None = None
    for key in keys if row_count else ():
        values = key(slice(None) if candidates is None else candidates, row_count)
        threshold = np.partition(values, row_count - 1)[row_count - 1]
        before, tied = np.flatnonzero(values < threshold), np.flatnonzero(values == threshold)
        selected.append(before if candidates is None else candidates[before])
        candidates = tied if candidates is None else candidates[tied]
        if (row_count := row_count - len(before)) == len(candidates):
            break
    return np.concatenate(selected if candidates is None else [*selected, candidates[:row_count]])


def _iter_sort_keys(
    order: Sequence[SortKey], table: Table, schema: Sequence[Column], dictionary: ValueDictionary
) -> Iterator[_KeyFunction]:
    """Yield the keys of `order`, and then the other columns in ascending order, which break all ties."""
    flag_indices = get_null_flag_indices(schema)
    ordered_columns = {key.column for key in order}
    for key in (*order, *(SortKey(index) for index in range(len(schema)) if index not in ordered_columns)):
        if key.column is None:
            if table.tags is not None:
                probabilities = dictionary.encode_values(_get_probabilities(table.tags), Type.F64)
                yield partial(_get_value_keys, dictionary, probabilities, Type.F64, key.descending)
            continue
        if key.column in flag_indices:
            yield partial(
                _get_value_keys, dictionary, table.columns[flag_indices[key.column]], Type.BOOL, key.nulls_first
            )
        yield partial(_get_value_keys, dictionary, table.columns[key.column], schema[key.column].type, key.descending)


def _get_probabilities(tags: np.ndarray) -> np.ndarray:
    """Return each row's probability, or the midpoint of its bounds if only those are known."""
    from neurodl.library.aggregators.core.inputs import round_probabilities

    if not tags.dtype.names:
        return tags.astype(float)
    return round_probabilities(np.where(np.isnan(tags["value"]), (tags["lower"] + tags["upper"]) / 2, tags["value"]))


def _get_value_keys(
    dictionary: ValueDictionary,
    column: np.ndarray,
    type_: Type,
    descending: bool,
    rows: np.ndarray | slice,
    row_count: int,
) -> np.ndarray:
    encoded = column[rows]
    if type_ not in TEXTS or row_count > len(encoded) * _MAX_HEAP_FRACTION:
        keys = dictionary.get_sort_keys(encoded, type_)
        return ~keys if descending else keys
    used_mask = np.zeros(len(dictionary), dtype=bool)
    used_mask[encoded] = True
    texts = dictionary.get_objects(used_mask.nonzero()[0]).tolist()
    first_texts = (heapq.nlargest if descending else heapq.nsmallest)(row_count, texts)
    ranks = np.full(len(used_mask), len(first_texts), dtype=np.int32)
    ranks[dictionary.intern_objects(first_texts)] = np.arange(len(first_texts))
    return ranks[encoded]


def _get_hash_keys(
    dictionary: ValueDictionary, column: np.ndarray, type_: Type, seed: int, rows: np.ndarray | slice, _: int
) -> np.ndarray:
    return get_hash_sort_keys(dictionary, column[rows], type_, seed)
