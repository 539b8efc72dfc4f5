"""Weighted model counting on BDDs in log space, vectorized over the nodes of each level."""

import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec import Struct
from oxidd.bcdd import BCDDFunction, BCDDManager

from neurodl.columns.groups import mark_run_starts
from neurodl.errors import LimitError


class BddArrays(Struct, eq=False):
    """BDD nodes, from the terminal up. An edge is `2 * node`, plus 1 if it is complemented. Node 0 is true."""

    levels: np.ndarray
    # Per node: the edges to follow if its level is true and if it is false.
    branches: np.ndarray
    roots: np.ndarray


class WeightedModelCounter:
    def __init__(self, manager: BCDDManager, log_weights: np.ndarray) -> None:
        """`log_weights` has a row (true, false) per level. A level that a path skips has weight 1."""
        self._manager, self._log_weights = manager, log_weights

    def count_weighted_models(self, functions: Sequence[BCDDFunction]) -> np.ndarray:
        nodes = self.export_arrays(functions)
        return self._compute_edge_weights(nodes, np.logaddexp)[nodes.roots]

    def find_max_weight_assignment(self, function: BCDDFunction) -> list[bool]:
        """Return the value of each level in the satisfying assignment of `function` with the maximum weight."""
        nodes = self.export_arrays([function])
        values = self._compute_edge_weights(nodes, np.maximum)
        assignment = self._log_weights[:, 0] >= self._log_weights[:, 1]
        edge = nodes.roots[0]
        while edge > 1:
            level, branches = nodes.levels[edge >> 1], nodes.branches[edge >> 1] ^ (edge & 1)
            side = (values[branches] + self._log_weights[level]).argmax()
            assignment[level], edge = side == 0, branches[side]
        return assignment.tolist()

    def _compute_edge_weights(self, nodes: BddArrays, combine: np.ufunc) -> np.ndarray:
        """Return the log weight of each edge."""
        values = np.empty(2 * len(nodes.levels))
        values[:2] = 0, -np.inf
        high_edges, low_edges = (np.stack([side, side ^ 1], axis=1).ravel() for side in nodes.branches.T)
        starts = mark_run_starts(nodes.levels).nonzero()[0][1:]
        spans = pairwise([*(2 * starts).tolist(), len(values)])
        for (start, stop), log_weights in zip(spans, self._log_weights[nodes.levels[starts]].tolist(), strict=True):
            high, low = values[high_edges[start:stop]], values[low_edges[start:stop]]
            combine(high + log_weights[0], low + log_weights[1], out=values[start:stop])
        return values

    def export_arrays(self, functions: Sequence[BCDDFunction]) -> BddArrays:
        """Return `functions` as arrays, through a temporary DDDMP file, which is OxiDD's only bulk export."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "diagram")
            try:
                self._manager.export_dddmp(path, functions, ascii=True)
            except OSError as error:
                raise LimitError(f"cannot write a decision diagram under {path.parents[1]}: {error}") from None
            with path.open() as file:
                header = {}
                while (line := file.readline()) != ".nodes\n":
                    name, *header[name] = line.split()
                table = np.zeros((int(header[".nnodes"][0]), 4), dtype=np.int64)
                if len(table) > 1:
                    table[1:] = np.loadtxt(file, dtype=np.int64, skiprows=1, max_rows=len(table) - 1, ndmin=2)
        levels = np.array([*header[".permids"], -1], dtype=np.int64)
        table[0, 1] = -1
        root_edges = _decode_edges(np.array(header[".rootids"], np.int64))
        return BddArrays(levels[table[:, 1]], _decode_edges(table[:, 2:]), root_edges)


def _decode_edges(node_ids: np.ndarray) -> np.ndarray:
    return 2 * (np.abs(node_ids) - 1) + (node_ids < 0)
