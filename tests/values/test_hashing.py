"""The content hash of rows."""

import numpy as np

from neurodl.values.dictionary import ValueDictionary
from neurodl.values.hashing import hash_rows
from neurodl.values.types import Type


def test_the_content_hash_depends_on_values_and_seed_alone():
    types = (Type.STRING, Type.I128, Type.F32)
    rows = [("b", 2**62, -1.5), ("a", -(2**90), 0.0), ("b", -1, 2.0), ("a", 2**90, 0.0)]

    def compute_hashes(rows, seed=7):
        dictionary = ValueDictionary()
        columns = list(map(dictionary.encode_constants, zip(*rows, strict=True), types))
        return hash_rows(dictionary, columns, types, len(rows), seed).tolist()

    assert compute_hashes(rows) == compute_hashes(rows[::-1])[::-1] == [compute_hashes([row])[0] for row in rows]
    assert len({*compute_hashes(rows), *compute_hashes(rows, seed=-8)}) == 8
    grid = [np.arange(200).repeat(200), np.tile(np.arange(200), 200)]
    grid_hashes = hash_rows(ValueDictionary(), grid, (Type.I32,) * 2, 40_000, 0)
    assert len(set(grid_hashes.tolist())) == 40_000 and abs((grid_hashes < 2**63).mean() - 0.5) < 0.01
