"""Dense renumbering: a recursion over sparse codes, such as ids or hashes, runs on consecutive integers instead.

Bitmaps, bitset rows and direct-address indexes all need dense codes. The planner offers this strategy if the clauses
only copy codes and test them for equality, so that any one-to-one renumbering gives the same result.
"""

from copy import copy

import numpy as np

from neurodl import tuning
from neurodl.columns.groups import get_bounds, get_chunks
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.strategies.semi_naive import FixpointStrategy, ProgressHandler, SemiNaiveFixpoint, Tables
from neurodl.plan.nodes import RenumberingSpec, drop_base_clauses


class DenseRenumbering(FixpointStrategy[RenumberingSpec]):
    def before_round(self, fixpoint: SemiNaiveFixpoint, on_progress: ProgressHandler) -> Tables | None:
        if fixpoint.round_count:
            return None
        inputs = {name: fixpoint.context.relations[name].get_table() for name in self.spec.read_columns}
        if not self._is_profitable(inputs):
            return None
        dense_ids, context = RowIdMap(1), copy(fixpoint.context)
        context.relations = {}
        for name, table in inputs.items():
            columns = list(table.columns)
            for index in self.spec.read_columns[name]:
                columns[index] = _encode_column(columns[index], dense_ids)
            context.relations[name] = StoredRelation(Table(columns, table.size))

        fixpoint.run_base_clauses()
        fixpoint.add_delta(())
        dense = SemiNaiveFixpoint(drop_base_clauses(fixpoint.stratum), context, fixpoint.thread_count)
        dense.add_delta(
            (name, Table([_encode_column(codes, dense_ids) for codes in relation.get_table().columns], relation.size))
            for name, relation in fixpoint.relations.items()
        )
        return {
            name: Table([_decode_column(ids, dense_ids) for ids in table.columns], table.size)
            for name, table in dense.compute_tables(self.inner_strategies, on_progress).items()
        }

    def _is_profitable(self, inputs: Tables) -> bool:
        row_count = sum(table.size for table in inputs.values())
        if row_count < tuning.SAMPLE_ROWS or any(table.tags is not None for table in inputs.values()):
            return False
        columns = (inputs[name].columns[index] for name in inputs for index in self.spec.read_columns[name])
        return any(high - low > tuning.DIRECT_BYTES_PER_ROW * row_count // 8 for low, high in map(get_bounds, columns))


def _encode_column(codes: np.ndarray, dense_ids: RowIdMap) -> np.ndarray:
    ids = np.empty(len(codes), dtype=np.int32)
    for chunk in get_chunks(len(codes)):
        ids[chunk] = dense_ids.insert_rows([codes[chunk]], len(codes[chunk]))
    return ids


def _decode_column(ids: np.ndarray, dense_ids: RowIdMap) -> np.ndarray:
    (code_by_id,) = dense_ids.rows.columns
    codes = np.empty(len(ids), dtype=code_by_id.dtype)
    for chunk in get_chunks(len(ids)):
        codes[chunk] = code_by_id.take(ids[chunk])
    return codes
