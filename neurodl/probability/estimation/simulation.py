"""`ConeSimulator`: samples possible worlds of some tags, under weights that may differ from world to world.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Callable, Iterator

import numpy as np

from neurodl.foreign.prediction_log import PredictionLog
from neurodl.probability.graph.problem import InferenceProblem
from neurodl.probability.graph.simulation import BitParallelSimulator, pack_bits
from neurodl.probability.provenances.exact import ExactProvenance

WORLD_COUNT = 2048
# The value of nodes * worlds for one batch.
_BATCH_BITS = 2**24


def get_event_hashes(provenance: ExactProvenance) -> np.ndarray:
    """Return the content hash of each node of the graph that is an event, which the prediction log has recorded."""
    hashes = np.zeros(len(provenance.graph), dtype=np.uint64)
    for tags, event_hashes in provenance.execution.service(PredictionLog).event_hashes:
        hashes[tags >> 1] = event_hashes
    return hashes


class ConeSimulator:
    """`leaves` has all leaves of each variable that `tags` depend on, and `variables` numbers these from 0.

    Both are ordered by content hash, so that the samples do not depend on the order of rows or rules.
    """

    def __init__(self, provenance: ExactProvenance, tags: np.ndarray, event_hashes: np.ndarray) -> None:
        graph, self._execution = provenance.graph, provenance.execution
        graph.commit_edges()
        self.cone = InferenceProblem(graph, tags).extract_cone()
        self._simulator = BitParallelSimulator(self.cone.graph, self._execution)
        cone_leaves = self.cone.source_nodes[self._simulator.leaves - 1]
        leaves = graph.get_leaves(variables := np.unique(graph.value[cone_leaves]))
        counts = graph.leaf_count[variables]
        variable_hashes = np.add.reduceat(event_hashes[leaves], counts.cumsum() - counts).repeat(counts)
        order = np.lexsort([event_hashes[leaves], graph.value[leaves], variable_hashes])
        self.leaves = leaves[order]
        self.variables = (np.diff(graph.value[self.leaves], prepend=-1) != 0).cumsum() - 1
        self.weights = graph.weight[self.leaves]
        # The index in `leaves` of each leaf of the cone's graph.
        self.cone_indices = order.argsort()[leaves.searchsorted(cone_leaves)]

    def simulate_worlds(self, get_weights: Callable[[slice], np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """Yield, for each batch of the `WORLD_COUNT` worlds, a bitset for each literal of `cone`.

        `get_weights` returns a matrix with the weights of `leaves` in each of a range of worlds.
        """
        generator = np.random.default_rng([self._execution.options.seed, 0])
        starts = self.variables.searchsorted(self.variables)
        batch_size = int(np.clip(1 << (_BATCH_BITS // len(self.cone.graph)).bit_length() >> 1, 64, 256))
        for start in range(0, WORLD_COUNT, batch_size):
            weights = get_weights(slice(start, start + batch_size)) if get_weights else self.weights[:, None]
            ends = weights.cumsum(axis=0)
            ends -= (ends - weights)[starts]
            # One row of numbers per world, so that the batch size does not affect them.
            draws = generator.random((batch_size, self.variables[-1] + 1)).T[self.variables]
            yield self._simulator(pack_bits(((draws < ends) & (draws >= ends - weights))[self.cone_indices]))
