"""The most probable explanation (MPE): reports the rows that hold in the most probable world given the evidence.

A literal is `2 * node`, plus 1 if it is negated.
"""

from contextlib import suppress

import numpy as np

from neurodl.columns.groups import mark_run_starts
from neurodl.errors import LimitError
from neurodl.foreign.provenance import TagReport
from neurodl.probability.graph.derivation_graph import EMPTY, FALSE, LEAF
from neurodl.probability.graph.problem import ImpossibleEvidenceError, InferenceProblem
from neurodl.probability.graph.simplification import split_conjuncts
from neurodl.probability.graph.simulation import BitParallelSimulator
from neurodl.probability.graph.traversal import find_descendants
from neurodl.probability.inference import budget
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget
from neurodl.probability.inference.component_solver import ComponentSolver
from neurodl.probability.inference.truth_tables import TruthTableSolver
from neurodl.probability.provenances.exact import ContentHashedProvenance

# To break ties, each leaf's weight grows by up to this fraction, which is larger than rounding error.
TIE_BREAK_EPSILON = 1e-10


class MpeProvenance(ContentHashedProvenance):
    name = "mpe"
    # The variables that the first `_solved_evidence_count` evidence literals depend on, and their true leaves.
    _constrained_variables = _true_leaves = EMPTY
    _solved_evidence_count = 0

    def report_tags(self, tags: np.ndarray) -> TagReport:
        graph = self.graph
        graph.commit_edges()
        if len(self.evidence) > self._solved_evidence_count:
            try:
                self._solve_evidence()
            except ImpossibleEvidenceError:
                raise self.create_evidence_error() from None
        cone = InferenceProblem(graph, tags).extract_cone()
        simulator = BitParallelSimulator(cone.graph, self.execution)
        is_true = self._build_world()[cone.source_nodes[simulator.leaves - 1]]
        holds_in_world = simulator(is_true.view(np.uint8)[:, None] * np.uint8(255))[cone.roots, 0] > 0
        return TagReport(holds_in_world, np.ones(len(tags)))

    def _perturb_weights(self, leaves: np.ndarray) -> np.ndarray:
        return self.graph.weight[leaves] * (1 + TIE_BREAK_EPSILON * (0.5 + self.hash_leaves(leaves) / 2.0**64))

    def _build_world(self) -> np.ndarray:
        """Return a mask of the nodes that are true leaves in the most probable world."""
        graph = self.graph
        leaves = graph.find_nodes(LEAF)
        weights, variables = self._perturb_weights(leaves), graph.value[leaves]
        starts = graph.leaf_count.cumsum() - graph.leaf_count
        max_weights = np.maximum(np.maximum.reduceat(weights, starts), graph.remainder)
        max_weights[self._constrained_variables] = np.inf
        best = leaves[weights == max_weights[variables]]
        world = np.zeros(len(graph), dtype=bool)
        world[best[mark_run_starts(graph.value[best])]] = world[self._true_leaves] = True
        return world

    def _solve_evidence(self) -> None:
        graph = self.graph
        evidence = split_conjuncts(graph, self.evidence)
        variables = graph.sort_unique(graph.value[find_descendants(graph, evidence >> 1) & (graph.kind == LEAF)])
        # A world selects one leaf, so leaves outside the evidence must not be merged into the remainder.
        problem = InferenceProblem(graph, EMPTY).extract_subproblem(2 * graph.get_leaves(variables), evidence)
        if (problem.evidence == FALSE).any():
            raise ImpossibleEvidenceError
        problem.roots, leaves = EMPTY, problem.graph.find_nodes(LEAF)
        problem.graph.weight[leaves] = self._perturb_weights(problem.source_nodes[leaves - 1])
        tables = TruthTableSolver(problem, budget.TABLE_BITS, self.execution)
        true_leaves = [table.problem.source_nodes[table.find_mpe() - 1] for _, table in tables]
        solver_budget = SolverBudget(self.execution)
        solver_budget.extend_deadline(int(tables.is_too_large.sum()))
        for _, component in problem.iter_subproblems(np.where(tables.is_too_large, tables.components, -1)):
            outcomes = np.array(_find_component_mpe(component, solver_budget), dtype=np.int64)
            selected_leaves = (component.graph.first_leaf + outcomes)[outcomes < component.graph.leaf_count]
            true_leaves.append(component.source_nodes[selected_leaves - 1])
        self._true_leaves = problem.source_nodes[np.concatenate([EMPTY, *true_leaves]) - 1]
        self._constrained_variables, self._solved_evidence_count = variables, len(self.evidence)


def _find_component_mpe(problem: InferenceProblem, solver_budget: SolverBudget) -> list[int]:
    with suppress(BudgetExceededError):
        component_solver = ComponentSolver(problem, EMPTY, solver_budget)
        for size_limit in solver_budget.size_limits:
            with suppress(BudgetExceededError):
                return component_solver.find_mpe(size_limit)
    raise LimitError("the evidence connects too many uncertain facts for `mpe`; a longer `--timeout` raises the limit")
