"""Monte Carlo estimation with seeded worlds, rejection sampling for evidence, and Wilson score intervals.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Iterator

import numpy as np

from neurodl.columns.groups import mark_run_starts
from neurodl.columns.hash_table import hash_keys
from neurodl.errors import LimitError
from neurodl.foreign.provenance import TagReport
from neurodl.probability.graph.derivation_graph import EMPTY, EQUALS, FALSE, TRUE
from neurodl.probability.graph.problem import ImpossibleEvidenceError, InferenceProblem
from neurodl.probability.graph.simplification import split_conjuncts
from neurodl.probability.graph.simulation import BitParallelSimulator, pack_bits, split_into_blocks, unpack_bits
from neurodl.probability.graph.traversal import label_components
from neurodl.probability.inference.convolution import OPERATION_NAME, check_outcome_count
from neurodl.probability.provenances.exact import ContentHashedProvenance
from neurodl.probability.provenances.graph_provenance import MAX_ENUMERATED_TERMS
from neurodl.runtime.execution import Execution

WORLD_COUNT = 2**14
# With evidence, sampling continues until WORLD_COUNT worlds satisfy it, or up to these worlds and nodes * worlds.
MAX_WORLDS = 2**24
MAX_DRAWS = 2**31
# The value of nodes * worlds for one batch.
BATCH_BITS = 2**27
MAX_CACHED_GATES = 2**16
DIGIT_BITS = 26
# The standard normal quantile of a 95% confidence interval.
Z_SCORE = 1.959964


class MonteCarloProvenance(ContentHashedProvenance):
    """Each outcome is a hash of the variable, the world and the seed, so all queries see the same worlds."""

    name = "sample"

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        # After rows that hold in none of the first WORLD_COUNT worlds are dropped, no other world may be sampled.
        self._has_pruned_rows = False
        # Whether a sum lists only its totals in those worlds, which makes the graph invalid for the exact solver.
        self._has_partial_sums = False
        # The last possible gates and their values per world, because an aggregate extends them incrementally.
        self._cached_gates, self._cached_bitsets = EMPTY, np.empty((0, WORLD_COUNT // 64), dtype=np.uint64)
        # Per variable: its hash key. Per leaf: the start of its interval of the 32-bit random numbers.
        self._variable_keys = self._interval_starts = EMPTY

    def sum_subsets(
        self, tags: np.ndarray, amounts: np.ndarray, groups: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """If there are too many totals to enumerate, return only those of the first `WORLD_COUNT` worlds.

        `amounts` may overflow the graph's int64, so the gates add random fingerprints that identify the true terms.
        """
        exact_result, sizes = super().sum_subsets(tags, amounts, groups, count), np.bincount(groups, minlength=count)
        if exact_result is not None or sizes.max(initial=0) <= MAX_ENUMERATED_TERMS:
            return exact_result
        graph, order = self.graph, groups.argsort(kind="stable")
        graph.commit_edges()
        self._has_pruned_rows = self._has_partial_sums = True
        problem = InferenceProblem(graph, tags[order]).extract_cone()
        bitsets = np.hstack([values[problem.roots] for values in self._simulate_worlds(problem, WORLD_COUNT)])
        fingerprints = np.random.default_rng(0).integers(2**61 // sizes.max(), size=len(tags))
        sums, chunks, outcome_count = graph.add_sums(sizes, tags[order], fingerprints), [], 0
        for group, rows in enumerate(np.split(np.arange(len(tags)), sizes.cumsum()[:-1])):
            world_keys = self._sum_per_world(bitsets[rows], fingerprints[rows]).astype(np.int64)
            keys, worlds = np.unique(world_keys, return_index=True)
            gates = graph.add_gates(EQUALS, np.ones_like(keys), sums[group].repeat(len(keys)), keys)
            world_totals = self._sum_per_world(bitsets[rows], amounts[order[rows]])
            totals, indices = np.unique(world_totals[worlds], return_inverse=True)
            total_tags = graph.add_disjunctions(gates, indices, len(totals)) if len(rows) else self.create_true_tags(1)
            chunks.append((np.full(len(totals), group), totals, total_tags))
            check_outcome_count(outcome_count := outcome_count + len(totals))
        groups, totals, tags = map(np.concatenate, zip(*chunks, strict=True))
        return groups, totals, tags

    def _sum_per_world(self, bitsets: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Return each world's total as a Python integer. Amounts are split into digits, which floats add exactly."""
        amounts = amounts.astype(object)
        shifts = np.arange(0, max(abs(amounts), default=0).bit_length() + 1, DIGIT_BITS).astype(object)
        digits = ((abs(amounts) >> shifts[:, None]) % 2**DIGIT_BITS * np.sign(amounts)).astype(np.float64)
        totals = np.zeros((len(shifts), WORLD_COUNT))
        for block in split_into_blocks(len(bitsets), WORLD_COUNT):
            self.execution.check_limits(OPERATION_NAME)
            totals += digits[:, block] @ unpack_bits(bitsets[block])
        return (totals.astype(np.int64).astype(object) << shifts[:, None]).sum(axis=0)

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        self.graph.commit_edges()
        with self.graph.hide_children(self._cached_gates):
            problem = InferenceProblem(self.graph, tags).extract_cone()
        seen, batches = np.zeros(len(tags), dtype=bool), []
        for values in self._simulate_worlds(problem, WORLD_COUNT, self._cached_gates):
            seen |= values.take(problem.roots, axis=0).any(axis=1)
            batches.append(values.take(problem.roots[:MAX_CACHED_GATES] & ~1, axis=0))
        nodes = tags[:MAX_CACHED_GATES] >> 1
        rows = np.unique(np.where(seen[:MAX_CACHED_GATES], nodes, 0), return_index=True)[1]
        rows = rows[seen[rows] & (self.graph.degree[nodes[rows]] > 0)]
        self._cached_gates, self._cached_bitsets = nodes[rows], np.hstack([batch[rows] for batch in batches])
        self._has_pruned_rows |= bool((tags[~seen] != FALSE).any())
        return seen

    def get_relative_probabilities(self, tags: np.ndarray) -> np.ndarray | None:
        """Return None: an estimate of 0 is not an underflow, so there is no ratio to recover."""
        return None

    def report_tags(self, tags: np.ndarray) -> TagReport:
        self.graph.commit_edges()
        try:
            hits, trials = self._count_hits(tags)
        except ImpossibleEvidenceError:
            raise self.create_evidence_error() from None
        estimates = hits / trials
        # The Wilson score interval remains valid for estimates of 0 and 1.
        center = (hits + Z_SCORE**2 / 2) / (trials + Z_SCORE**2)
        radius = Z_SCORE * np.sqrt(hits * (1 - estimates) + Z_SCORE**2 / 4) / (trials + Z_SCORE**2)
        lower = np.where(hits == 0, 0, np.where(tags == TRUE, 1, center - radius))
        upper = np.where(hits == trials, 1, center + radius)
        is_possible = hits > 0
        if not is_possible.all() and not self._has_partial_sums:
            is_possible[~is_possible] = super().get_possible_mask(tags[~is_possible])
        return TagReport(is_possible, estimates, lower, upper)

    def _count_hits(self, tags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of worlds in which each tag holds, and the number that satisfy its component's evidence."""
        problem = InferenceProblem(self.graph, tags, split_conjuncts(self.graph, self.evidence)).extract_cone()
        component_roots, labels = np.unique(label_components(problem.graph), return_inverse=True)
        root_components = labels[problem.roots >> 1]
        hits, trials = np.zeros(len(tags), dtype=np.int64), np.zeros(len(component_roots), dtype=np.int64)
        world_limit = np.clip(0 if self._has_pruned_rows else MAX_DRAWS // len(problem.graph), WORLD_COUNT, MAX_WORLDS)
        for batch_index, values in enumerate(self._simulate_worlds(problem, int(world_limit))):
            masks = np.tile(values[TRUE], (len(component_roots), 1))
            problem.apply_evidence(values, labels, masks)
            trials += np.bitwise_count(masks).sum(axis=1, dtype=np.int64)
            hits += np.bitwise_count(values[problem.roots] & masks[root_components]).sum(axis=1, dtype=np.int64)
            if not batch_index and not trials.all() and self.is_contradictory(self.evidence):
                raise ImpossibleEvidenceError
            if trials[root_components].min(initial=WORLD_COUNT) >= WORLD_COUNT:
                break
        if not trials[root_components].all():
            raise LimitError(
                f"the evidence is too unlikely for `--provenance sample`: none of {world_limit:,} sampled worlds "
                "satisfies it. `--provenance exact` supports unlikely evidence"
            )
        return hits, trials[root_components]

    def _simulate_worlds(
        self, problem: InferenceProblem, count: int, cached: np.ndarray = EMPTY
    ) -> Iterator[np.ndarray]:
        """Yield a bitset for each literal with its values in the first `count` worlds, one batch at a time."""
        graph = problem.graph
        _, cone_indices, cache_indices = np.intersect1d(problem.source_nodes, cached, True, return_indices=True)
        simulator = BitParallelSimulator(graph, self.execution, cone_indices + 1)
        leaves = problem.source_nodes[simulator.leaves - 1]
        starts, widths = (column[:, None] for column in self._get_leaf_intervals(leaves))
        variables = graph.value[simulator.leaves]
        seed = np.array([self.execution.options.seed % 2**63])
        keys = hash_keys([self._variable_keys[self.graph.value[problem.source_nodes[graph.first_leaf - 1]]], seed], 64)
        batch_size = int(np.clip(1 << (BATCH_BITS // len(graph)).bit_length() >> 1, 64, WORLD_COUNT))
        for first_world in range(0, count, batch_size):
            # Each 64-bit hash provides the random numbers of two worlds.
            worlds = hash_keys([np.arange(first_world // 2, (first_world + batch_size) // 2), seed], 64)
            bitsets = np.empty((len(leaves), batch_size // 64), dtype=np.uint64)
            for block in split_into_blocks(len(leaves), 8 * batch_size):
                rows = variables[block]
                draws = hash_keys([keys[rows[0] : rows[-1] + 1, None] ^ worlds], 64).view(np.uint64)
                draws ^= draws >> 32
                bitsets[block] = pack_bits(draws.view(np.uint32)[rows - rows[0]] - starts[block] < widths[block])
            if len(cache_indices):
                words = slice(first_world // 64, (first_world + batch_size) // 64)
                bitsets = np.vstack([bitsets, self._cached_bitsets[cache_indices, words]])
            yield simulator(bitsets)

    def _get_leaf_intervals(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the width of each leaf's interval of the 32-bit random numbers."""
        if len(self._variable_keys) < len(self.graph.first_leaf):
            self._assign_intervals()
        starts, widths = self._interval_starts[leaves], _to_interval_widths(self.graph.weight[leaves])
        return starts.astype(np.uint32), np.clip(2**32 - starts, 0, widths).astype(np.uint32)

    def _assign_intervals(self) -> None:
        """Derive variable keys and leaf intervals from content hashes, so that row order does not affect any world."""
        graph = self.graph
        leaves = graph.get_leaves(np.arange(len(graph.first_leaf)))
        leaf_hashes = self.hash_leaves(leaves)
        first_indices = graph.leaf_count.cumsum() - graph.leaf_count
        keys = np.add.reduceat(leaf_hashes, first_indices)
        # Variables with equal hashes must still be independent, so their keys are made distinct.
        order, indices = keys.argsort(kind="stable"), np.arange(len(keys))
        keys[order] += indices - np.maximum.accumulate(indices * mark_run_starts(keys[order]))
        leaves = leaves[np.lexsort([leaf_hashes, graph.value[leaves]])]
        widths = _to_interval_widths(graph.weight[leaves])
        offsets = widths.cumsum() - widths
        self._variable_keys, self._interval_starts = keys, np.zeros(len(graph), dtype=np.int64)
        self._interval_starts[leaves] = offsets - offsets[first_indices].repeat(graph.leaf_count)


def _to_interval_widths(weights: np.ndarray) -> np.ndarray:
    return np.minimum(np.rint(weights * 2**32), 2**32 - 1).astype(np.int64)
