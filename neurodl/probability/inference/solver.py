"""The entry point of exact inference: applies the cheapest exact method to each part of the derivation graph.

A root is a literal whose probability is requested, and its cone is the set of nodes that it depends on. A problem is
irreducible if its gates cannot be decomposed into independent children.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from neurodl.probability.graph.derivation_graph import AND, LEAF, OR, SUM
from neurodl.probability.graph.problem import InferenceProblem, Marginals, SolveFunction
from neurodl.probability.graph.simplification import copy_small_cones, merge_equivalent_leaves, propagate_evidence
from neurodl.probability.graph.simulation import OPERATION_NAME
from neurodl.probability.graph.traversal import label_components
from neurodl.probability.inference import budget
from neurodl.probability.inference.independence import solve_by_decomposition
from neurodl.probability.inference.truth_tables import TruthTableSolver
from neurodl.runtime.execution import Execution

# A root with at most this many edges below it is tried in its own truth table, in batches of ROOT_BATCH_SIZE.
MAX_SMALL_CONE_EDGES = 128
ROOT_BATCH_SIZE = 2**14


class MarginalSolver:
    """Splits a problem by its evidence, then tries truth tables, convolution, decomposition and `solve_components`."""

    def __init__(self, execution: Execution, is_quick: bool = False) -> None:
        self._execution, self._budget = execution, budget.SolverBudget(execution, is_quick)

    def compute_marginals(self, problem: InferenceProblem) -> Marginals:
        """Return the marginals of the roots. Raise `ImpossibleEvidenceError` if no world satisfies the evidence."""
        if not len(problem.evidence):
            return self._compute_prior(problem)
        return self._split_by_evidence(propagate_evidence(problem), self._compute_posterior)

    def _split_by_evidence(self, problem: InferenceProblem, solve: SolveFunction) -> Marginals:
        """Apply `solve` to the roots that are connected to the evidence, and compute priors for the others."""
        labels = label_components(problem.graph)
        has_evidence = np.zeros(len(labels), dtype=bool)
        has_evidence[labels[problem.evidence >> 1]] = True
        is_affected = has_evidence[labels[problem.roots >> 1]]
        marginals = Marginals.create_unknown(len(is_affected))
        if len(problem.evidence):
            marginals[is_affected] = solve(problem.extract_subproblem(problem.roots[is_affected], problem.evidence))
        marginals[~is_affected] = self._compute_prior(InferenceProblem(problem.graph, problem.roots[~is_affected]))
        return marginals

    def _compute_posterior(self, problem: InferenceProblem) -> Marginals:
        tables = self._create_tables(problem)
        marginals = tables.compute_marginals()
        if tables.is_too_large.any():
            rows = (~marginals.is_exact).nonzero()[0]
            evidence = problem.evidence[tables.is_too_large[problem.evidence >> 1]]
            cone = problem.extract_subproblem(problem.roots[rows], evidence)
            marginals[rows] = solve_by_decomposition(cone, self._compute_irreducible_posterior)
        return marginals

    def _compute_irreducible_posterior(self, problem: InferenceProblem) -> Marginals:
        problem = problem.extract_subproblem(problem.roots, problem.evidence)
        return self._split_by_evidence(problem, self._solve_irreducible)

    def _compute_prior(self, problem: InferenceProblem) -> Marginals:
        return self._apply_methods([self._solve_by_truth_tables, self._convolve_sums, self._decompose_gates], problem)

    def _apply_methods(self, methods: Sequence[SolveFunction], problem: InferenceProblem) -> Marginals:
        """Solve a problem without evidence. Each of the `methods` gets the roots that earlier ones left unsolved."""
        graph, roots = problem.graph, problem.roots
        marginals = Marginals.from_constants(roots)
        rows = (graph.kind[roots >> 1] == LEAF).nonzero()[0]
        if len(rows):
            marginals[rows] = problem.get_leaf_priors(roots[rows] >> 1).negate_where(roots[rows] & 1)
        for method in methods:
            rows = (~marginals.is_exact).nonzero()[0]
            if not len(rows):
                break
            self._execution.check_limits(OPERATION_NAME)
            cone = problem.extract_subproblem(roots[rows])
            if cone.graph.leaf_count.max(initial=0) > 2**budget.QUICK_TABLE_BITS:
                cone = merge_equivalent_leaves(cone)
            marginals.tighten_bounds(rows, method(cone))
        return marginals

    def _solve_by_truth_tables(self, problem: InferenceProblem) -> Marginals:
        return TruthTableSolver(problem, budget.QUICK_TABLE_BITS, self._execution).compute_marginals()

    def _create_tables(self, problem: InferenceProblem) -> TruthTableSolver:
        return TruthTableSolver(problem, budget.TABLE_BITS, self._execution)

    def _convolve_sums(self, problem: InferenceProblem) -> Marginals:
        if not (problem.graph.kind == SUM).any():
            return Marginals.create_unknown(len(problem.roots))
        from neurodl.probability.inference.sum_gates import solve_by_convolution

        return solve_by_convolution(problem, self._compute_prior, self._execution)

    def _decompose_gates(self, problem: InferenceProblem) -> Marginals:
        # Sums may become independent once a shared factor has been removed, so convolution is tried again.
        methods = self._convolve_sums, self._solve_small_cones, self._solve_irreducible, self._compute_union_bounds
        return solve_by_decomposition(problem, partial(self._apply_methods, methods))

    def _solve_small_cones(self, problem: InferenceProblem) -> Marginals:
        """Apply truth tables to each root's cone, which may be small even if shared leaves make its component large."""
        marginals = self._create_tables(problem).compute_marginals()
        rows = (~marginals.is_exact).nonzero()[0]
        for start in range(0, len(rows), ROOT_BATCH_SIZE):
            batch_rows = rows[start : start + ROOT_BATCH_SIZE]
            batch = InferenceProblem(problem.graph, problem.roots[batch_rows])
            indices, cones = copy_small_cones(batch, MAX_SMALL_CONE_EDGES)
            marginals[batch_rows[indices]] = self._create_tables(cones).compute_marginals()
        return marginals

    def _solve_irreducible(self, problem: InferenceProblem) -> Marginals:
        tables = self._create_tables(problem)
        marginals = tables.compute_marginals()
        if tables.is_too_large.any():
            from neurodl.probability.inference.component_solver import solve_components

            solve_components(problem, np.where(tables.is_too_large, tables.components, -1), marginals, self._budget)
        return marginals

    def _compute_union_bounds(self, problem: InferenceProblem) -> Marginals:
        """Return bounds from Boole's inequality, which is tight for many rare alternatives, unlike the other bounds."""
        graph, marginals = problem.graph, Marginals.create_unknown(len(problem.roots))
        rows = np.isin(graph.kind[problem.roots >> 1], (AND, OR)).nonzero()[0]
        gates = problem.roots[rows] >> 1
        is_and, degrees = graph.kind[gates] == AND, graph.degree[gates]
        cone = problem.extract_subproblem(graph.get_children(gates) ^ is_and.repeat(degrees))
        children = solve_by_decomposition(cone, partial(self._apply_methods, [self._solve_by_truth_tables]))
        starts = degrees.cumsum() - degrees
        upper_bounds = np.add.reduceat(np.where(children.is_exact, children.p_true, 1 - children.p_false), starts)
        p_true, p_false = np.maximum.reduceat(children.p_true, starts), np.maximum(1 - upper_bounds, 0)
        bounds = Marginals(p_true, p_false, np.zeros(len(gates), dtype=bool))
        marginals[rows] = bounds.negate_where(is_and ^ (problem.roots[rows] & 1))
        return marginals
