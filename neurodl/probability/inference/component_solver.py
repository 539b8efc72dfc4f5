"""Solves the components that are too large for truth tables, by junction tree, frontier DP or BDDs.

The methods are retried with growing size limits. Roots that remain unsolved get anytime bounds.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np

from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import InferenceProblem, Marginals
from neurodl.probability.inference import frontier_dp
from neurodl.probability.inference.bayesian.factors import partition_nodes
from neurodl.probability.inference.bayesian.junction_tree import JunctionTree
from neurodl.probability.inference.budget import BudgetExceededError, SizeLimit, SolverBudget
from neurodl.probability.inference.variable_ordering import VariableOrder, choose_variable_order

# Above this width, BDDs that exceed the first size limit exceed all of them, so the time is left for bounds.
MAX_BDD_RETRY_WIDTH = 48
# The fraction of the remaining time that may be spent on improving the variable order.
ORDERING_TIME_FRACTION = 0.05
# A junction tree's maximum cells per state of the largest size limit, and the size up to which it is always chosen.
CELLS_PER_STATE = 32
SMALL_TREE_CELLS = 2**21
# Frontier DP is faster than a junction tree if the nodes and the states per factor are both below these values.
MIN_NODES_PER_FACTOR = 10
MIN_STATES_PER_FACTOR = 256


class ComponentSolver:
    """Selects the inference method for one connected problem. `rows` are the indices of its roots in the result."""

    def __init__(self, problem: InferenceProblem, rows: np.ndarray, budget: SolverBudget) -> None:
        budget.check_deadline(len(problem.graph))
        self.problem, self.rows, self._budget = problem, rows, budget
        self._formula = Formula(problem)
        self._tried_state_limit = 0

    @cached_property
    def _order(self) -> VariableOrder:
        time_limit_seconds = ORDERING_TIME_FRACTION * self._budget.get_remaining_seconds()
        return choose_variable_order(self._formula, time_limit_seconds, self._budget.check_limits)

    @cached_property
    def _junction_tree(self) -> JunctionTree | None:
        """The junction tree, or None if it is too large or frontier DP is estimated to be faster."""
        if self._formula.is_cyclic or self._formula.amounts:
            return None
        groups = partition_nodes(self._formula)
        has_small_factors = len(self._formula) < MIN_NODES_PER_FACTOR * len(groups)
        if has_small_factors and self._order.state_count < MIN_STATES_PER_FACTOR * len(groups):
            return None
        with suppress(BudgetExceededError):
            tree = JunctionTree(self._formula, groups, self._budget)
            is_within_limit = tree.cell_count <= CELLS_PER_STATE * self._budget.size_limits[-1].states
            if is_within_limit and (tree.cell_count <= SMALL_TREE_CELLS or tree.cell_count <= self._order.state_count):
                return tree
        return None

    def compute_marginals(self, size_limit: SizeLimit) -> Marginals:
        if self._junction_tree:
            return self._junction_tree.compute_marginals()
        with suppress(BudgetExceededError):
            state_limit = self._choose_state_limit(size_limit)
            return frontier_dp.compute_marginals(self._formula, self._order.variables, state_limit, self._budget)
        if self._order.width > MAX_BDD_RETRY_WIDTH and size_limit != self._budget.size_limits[0]:
            raise BudgetExceededError
        from neurodl.probability.inference.bdd.bdd_compiler import BddCompiler, run_on_bdds

        return run_on_bdds(BddCompiler.compute_marginals, self._formula, self._order, size_limit.nodes, self._budget)

    def find_mpe(self, size_limit: SizeLimit) -> list[int]:
        """Return the outcome of each variable in the most probable world."""
        if self._junction_tree:
            return self._junction_tree.find_mpe()
        with suppress(BudgetExceededError):
            state_limit = self._choose_state_limit(size_limit)
            return frontier_dp.find_mpe(self._formula, self._order.variables, state_limit, self._budget)
        from neurodl.probability.inference.bdd.bdd_compiler import BddCompiler, run_on_bdds

        return run_on_bdds(BddCompiler.find_mpe, self._formula, self._order, size_limit.nodes, self._budget)

    def _choose_state_limit(self, size_limit: SizeLimit) -> int:
        """Return the state limit for frontier DP: the largest limit if the estimated width fits it."""
        max_states = self._budget.size_limits[-1].states
        state_limit = max_states if self._order.width < math.log2(max_states) else size_limit.states
        if self._formula.is_cyclic or not self._order.variables or state_limit <= self._tried_state_limit:
            raise BudgetExceededError
        self._tried_state_limit = state_limit
        return state_limit

    def iter_bounds(self) -> Iterator[Marginals | None]:
        from neurodl.probability.inference.anytime_bounds import iter_bounds

        return iter_bounds(self._formula, self._order, self._budget)

    def iter_single_root_solvers(self, marginals: Marginals) -> Iterator[ComponentSolver]:
        """Yield a solver for each unsolved root, in creation order, because one root's cone may be much smaller."""
        if len(self.rows) > 1:
            roots = self.problem.roots
            for index in np.argsort(roots).tolist():
                if not marginals.is_exact[self.rows[index]]:
                    subproblem = self.problem.extract_subproblem(roots[index : index + 1], self.problem.evidence)
                    yield ComponentSolver(subproblem, self.rows[index : index + 1], self._budget)


def solve_components(problem: InferenceProblem, labels: np.ndarray, marginals: Marginals, budget: SolverBudget) -> None:
    """Write the `marginals` of the roots in the components whose `labels` are not negative."""
    budget.extend_deadline(node_count := int((labels >= 0).sum()))
    subproblems, unsolved = problem.iter_subproblems(labels), []
    with suppress(BudgetExceededError):
        for rows, subproblem in subproblems:
            unsolved.append(ComponentSolver(subproblem, rows, budget))
            if _try_solve(unsolved[-1], budget.size_limits[0], marginals):
                unsolved.pop()
        for previous_limit, size_limit in pairwise(budget.size_limits):
            unsolved = [solver for solver in unsolved if not _try_solve(solver, size_limit, marginals)]
            for solver in unsolved:
                _solve_roots_separately(solver, previous_limit, marginals)
            # A component without roots stays, because its evidence may be impossible.
            unsolved = [s for s in unsolved if not marginals.is_exact[s.rows].all() or not len(s.rows)]
    if not budget.is_quick and not marginals.is_exact.all():
        budget.start_bounds_phase(node_count)
        with suppress(BudgetExceededError):
            _refine_bounds(unsolved, subproblems, marginals, budget)


def _try_solve(solver: ComponentSolver, size_limit: SizeLimit, marginals: Marginals) -> bool:
    with suppress(BudgetExceededError):
        marginals[solver.rows] = solver.compute_marginals(size_limit)
        return True
    return False


def _solve_roots_separately(solver: ComponentSolver, size_limit: SizeLimit, marginals: Marginals) -> None:
    """Solve the roots one at a time, and stop when the failures outnumber the successes by two."""
    remaining_failures = 2
    for root_solver in solver.iter_single_root_solvers(marginals):
        remaining_failures += 1 if _try_solve(root_solver, size_limit, marginals) else -1
        if not remaining_failures:
            return


def _refine_bounds(
    unsolved: list[ComponentSolver],
    untried: Iterator[tuple[np.ndarray, InferenceProblem]],
    marginals: Marginals,
    budget: SolverBudget,
) -> None:
    """Tighten the bounds in round-robin order. Each round adds a solver: for a component, then for a single root."""

    def iter_solvers() -> Iterator[ComponentSolver]:
        yield from unsolved
        for rows, subproblem in untried:
            unsolved.append(ComponentSolver(subproblem, rows, budget))
            yield unsolved[-1]
        for solver in unsolved:
            yield from solver.iter_single_root_solvers(marginals)

    pending_solvers = iter_solvers()
    queue: deque[tuple[np.ndarray, Iterator[Marginals | None]]] = deque()
    while (next_solver := next(pending_solvers, None)) or queue:
        if next_solver:
            queue.append((next_solver.rows, next_solver.iter_bounds()))
        budget.check_deadline()
        rows, attempts = queue.popleft()
        if not marginals.is_exact[rows].all():
            for bounds in attempts:
                if bounds is not None:
                    marginals.tighten_bounds(rows, bounds)
                queue.append((rows, attempts))
                break
