"""The hash table, row id map, CSR index and memo table, compared with Python's dictionaries."""

import threading

import numpy as np
import pytest

from neurodl.columns.hash_table import HashTable
from neurodl.columns.index import CsrIndex
from neurodl.columns.memo_table import MemoTable
from neurodl.columns.row_sets import RowIdMap


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("scale", [1, 10**15])
def test_row_ids_are_stable_across_repacking_and_growth(width, scale):
    rng, id_map, expected = np.random.default_rng(0), RowIdMap(width), {}
    for limit in (3, 20, 900, 900, 4000):
        rows = rng.integers(-limit, limit, (3000, width)) * scale
        keys = list(map(tuple, rows.tolist()))
        assert id_map.find_rows(list(rows.T), len(rows)).tolist() == [expected.get(key, -1) for key in keys]
        row_ids = id_map.insert_rows(list(rows.T), len(rows))
        assert row_ids.tolist() == list(map(expected.setdefault, keys, row_ids.tolist()))
        assert np.array_equal(np.stack(id_map.rows.columns, axis=1)[row_ids], rows)
    assert sorted(expected.values()) == list(range(id_map.rows.size))


def test_a_concurrent_lookup_never_returns_a_wrong_id():
    words = [np.arange(100_000) % 50, np.arange(100_000)]
    table, lookups = HashTable(2, has_ids=True), []

    def insert_all():
        for batch in np.array_split(words[1], 100):
            table.insert_keys([word[batch] for word in words], batch)

    writer = threading.Thread(target=insert_all)
    writer.start()
    while writer.is_alive() and len(lookups) < 200:
        lookups.append(table.find_ids(words))
    writer.join()
    assert all(((ids == -1) | (ids == words[1])).all() for ids in lookups)
    assert np.array_equal(table.find_ids(words), words[1])


def test_csr_index_lists_the_rows_of_each_group_in_order():
    index = CsrIndex(np.array([2, 0, 2, 0, 2]), 4)
    assert [index.get_rows(group).tolist() for group in range(4)] == [[1, 3], [], [0, 2, 4], []]
    assert index.order[index.get_positions(np.array([2, 1, 0]))].tolist() == [0, 2, 4, 1, 3]


def test_memo_table_computes_each_input_once_and_recovers_from_an_error():
    table, computed = MemoTable(1), []

    def repeat_halves(inputs):
        (values,) = inputs.columns
        rows = np.arange(inputs.size).repeat(values)
        computed.extend(values.tolist())
        return rows, [values[rows] / 2]

    def gather_halves(*values):
        rows, (halves,) = table.gather_outputs([np.array(values)], len(values), repeat_halves)
        return rows.tolist(), halves.tolist(), halves.dtype

    assert gather_halves(0) == ([], [], np.float64)
    assert gather_halves(2, 0, 2) == ([0, 0, 2, 2], [1.0] * 4, np.float64)
    with pytest.raises(ValueError, match="negative"):
        gather_halves(1, -1)
    assert gather_halves(1, 2) == ([0, 1, 1], [0.5, 1.0, 1.0], np.float64)
    assert computed == [0, 2, 1]
