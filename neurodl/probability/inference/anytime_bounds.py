"""Anytime probability bounds, from BDDs over a growing subset of the variables and from removing cycles.

A literal is `2 * node`, plus 1 if it is negated.
"""

import heapq
import math
import time
from collections.abc import Iterator
from itertools import chain

import numpy as np

from neurodl.probability.graph.derivation_graph import EMPTY, FALSE, LEAF, OR
from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import InferenceProblem, Marginals
from neurodl.probability.inference import frontier_dp
from neurodl.probability.inference.bdd.bdd_compiler import BddCompiler, run_on_bdds
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget
from neurodl.probability.inference.variable_ordering import VariableOrder, choose_variable_order

INITIAL_VARIABLE_COUNT = 24
VARIABLE_GROWTH_FACTOR = 1.4


def iter_bounds(formula: Formula, order: VariableOrder, budget: SolverBudget) -> Iterator[Marginals | None]:
    """Yield bounds on the roots of `formula`, one item per attempt. None means that the attempt exceeded its limit."""
    ranker = _VariableRanker(formula, budget)
    by_proof, by_cut = ranker.rank_by_proof_probability(), ranker.rank_by_boundary_distance()
    strategies = [
        _iter_partial_bdd_bounds(formula, order, ranking, use_ranking_order, budget)
        for ranking, use_ranking_order in ((by_proof, False), (by_cut, False), (by_proof, True))
    ]
    if formula.is_cyclic and not formula.evidence:
        strategies.append(_iter_acyclic_bounds(formula, ranker.proof_order, budget))
    # The strategy that has used the least time runs next.
    queue = [(0.0, index) for index in range(len(strategies))]
    while queue:
        elapsed_seconds, index = heapq.heappop(queue)
        start_time = time.perf_counter()
        for marginals in strategies[index]:
            heapq.heappush(queue, (elapsed_seconds + time.perf_counter() - start_time, index))
            yield marginals
            break


def _iter_partial_bdd_bounds(
    formula: Formula, order: VariableOrder, ranking: list[int], use_ranking_order: bool, budget: SolverBudget
) -> Iterator[Marginals | None]:
    """Yield bounds from BDDs over growing prefixes of `ranking`. The other variables are treated as unknown."""
    solved_count, variable_count = 0, min(INITIAL_VARIABLE_COUNT, len(ranking) // 2)
    for size_limit in budget.size_limits:
        while solved_count < len(ranking):
            variable_count = min(max(variable_count, solved_count + 1), len(ranking))
            chosen = set(ranking[:variable_count])
            variables = ranking[:variable_count] if use_ranking_order else [v for v in order.variables if v in chosen]
            partial_order = VariableOrder(variables, order.node_positions, order.width)
            try:
                yield run_on_bdds(BddCompiler.compute_marginals, formula, partial_order, size_limit.nodes, budget)
            except BudgetExceededError:
                yield None
                variable_count = (solved_count + variable_count) // 2
                if solved_count or not variable_count:
                    break
            else:
                solved_count, variable_count = variable_count, math.ceil(variable_count * VARIABLE_GROWTH_FACTOR)


def _iter_acyclic_bounds(formula: Formula, proof_order: list[int], budget: SolverBudget) -> Iterator[Marginals | None]:
    """Yield bounds from an acyclic formula, in which a row depends only on rows earlier in `proof_order`."""
    children, proof_order = formula.children.copy(), proof_order.copy()
    # The literals that removing derivations can change from true to false.
    weakened: set[int] = set()
    for scc in formula.sccs:
        budget.check_deadline()
        child_literals = {child for gate in scc for child in children[gate]}
        can_decrease = not weakened.isdisjoint(child_literals)
        can_increase = any(child ^ 1 in weakened for child in child_literals)
        if formula.kind[scc[0]] > OR:
            can_decrease = can_increase = can_decrease or can_increase
        if formula.is_cycle(scc):
            can_decrease, cycle = True, set(scc)
            for gate in sorted(scc, key=proof_order.__getitem__):
                if formula.kind[gate] != OR:
                    proof_order[gate] = max(proof_order[child >> 1] for child in children[gate] if child >> 1 in cycle)
            for gate in (gate for gate in scc if formula.kind[gate] == OR):
                acyclic = [c for c in children[gate] if c >> 1 not in cycle or proof_order[c >> 1] < proof_order[gate]]
                children[gate] = acyclic or [FALSE]
        weakened.update(2 * gate + sign for gate in scc for sign in (0, 1) if (can_decrease, can_increase)[sign])
    # A root's marginal is a lower bound only if removing derivations cannot have increased it.
    is_true_valid = np.array([root ^ 1 not in weakened for root in formula.roots])
    is_false_valid = np.array([root not in weakened for root in formula.roots])
    if not (is_true_valid | is_false_valid).any():
        return
    graph = formula.problem.graph
    graph = graph.copy_subgraph(np.arange(1, len(graph)), graph.get_edges()[1])
    graph.set_children(np.arange(len(graph)), np.array(list(map(len, children))), np.fromiter(chain(*children), int))
    acyclic_formula = Formula(InferenceProblem(graph, EMPTY).extract_subproblem(formula.problem.roots))
    if acyclic_formula.is_cyclic:
        return
    variables = choose_variable_order(acyclic_formula, 0, budget.check_deadline).variables
    for size_limit in budget.size_limits:
        try:
            marginals = frontier_dp.compute_marginals(acyclic_formula, variables, size_limit.states, budget)
        except BudgetExceededError:
            yield None
        else:
            is_exact = np.zeros_like(is_true_valid)
            yield Marginals(marginals.p_true * is_true_valid, marginals.p_false * is_false_valid, is_exact)
            return


class _VariableRanker:
    """Ranks variables by each node's most probable proof and its most probable path to a root.

    The ranking is a heuristic: it ignores negation, and treats a SUM gate as an AND.
    """

    def __init__(self, formula: Formula, budget: SolverBudget) -> None:
        self._formula, self._budget = formula, budget
        self._roots = sorted(formula.query_nodes)
        self._costs = [math.inf] * len(formula)
        self._heights = [0] * len(formula)
        # Per node: the number of nodes that are proved before it.
        self.proof_order = [len(formula)] * len(formula)
        # Per node: the children in its most probable proof.
        self._proof_children: list[list[int]] = [[] for _ in formula.kind]
        self._find_best_proofs()
        self._outside_costs = [math.inf] * len(formula)
        self._depths = [len(formula)] * len(formula)
        self._parent = [0] * len(formula)
        self._compute_outside_costs()

    def _find_best_proofs(self) -> None:
        """Compute each node's minimum proof cost with Knuth's generalization of Dijkstra's algorithm."""
        formula, costs = self._formula, self._costs
        pending_counts = [1 if kind == OR else len(c) for kind, c in zip(formula.kind, formula.children, strict=True)]
        queue = [(0.0, 0)]
        for leaves, outcomes in zip(formula.leaves, formula.outcomes, strict=True):
            queue += [(-math.log(weight), leaf) for leaf, weight in zip(leaves, outcomes, strict=False)]
        heapq.heapify(queue)
        proved_count = 0
        while queue:
            self._budget.check_deadline()
            cost, node = heapq.heappop(queue)
            costs[node], self.proof_order[node], proved_count = cost, proved_count, proved_count + 1
            for parent in formula.parents[node]:
                pending_counts[parent] -= 1
                if pending_counts[parent] >= 0:
                    self._proof_children[parent].append(node)
                    self._heights[parent] = max(self._heights[parent], self._heights[node] + 1)
                if pending_counts[parent] == 0:
                    heapq.heappush(queue, (sum(costs[child] for child in self._proof_children[parent]), parent))

    def _compute_outside_costs(self) -> None:
        """Compute each node's minimum cost of completing a proof of a root, with Dijkstra's algorithm."""
        formula, costs = self._formula, self._costs
        queue = [(0.0, 0, root, 0) for root in self._roots]
        while queue:
            self._budget.check_deadline()
            cost, depth, node, parent = heapq.heappop(queue)
            if self._outside_costs[node] == math.inf and costs[node] < math.inf:
                self._outside_costs[node], self._depths[node], self._parent[node] = cost, depth, parent
                for child in formula.children[node]:
                    sibling_cost = 0 if formula.kind[node] == OR else costs[node] - costs[child >> 1]
                    heapq.heappush(queue, (cost + sibling_cost, depth + 1, child >> 1, node))

    def rank_by_proof_probability(self) -> list[int]:
        """Return the variables of the most probable proofs first. These raise the lower bound fastest."""
        formula = self._formula
        variables: dict[int, None] = {}
        proved, connected = {0}, {0}
        nodes = sorted(range(len(formula)), key=lambda node: round(self._outside_costs[node] + self._costs[node], 9))
        for node in self._roots + nodes:
            self._budget.check_deadline()
            pending = [node]
            while node not in connected:
                connected.add(node)
                node = self._parent[node]
                if formula.kind[node] != OR:
                    pending += [child for child in self._proof_children[node] if child not in connected]
            while pending:
                node = pending.pop()
                if node not in proved:
                    proved.add(node)
                    pending += self._proof_children[node]
                    if formula.kind[node] == LEAF:
                        variables[formula.value[node]] = None
        return list(variables)

    def rank_by_boundary_distance(self) -> list[int]:
        """Return the variables near the roots or the base facts first, where small cuts reduce the upper bound."""
        formula = self._formula

        def get_boundary_distance(variable: int) -> int:
            gates = [gate for leaf in formula.leaves[variable] for gate in formula.parents[leaf]]
            return min((min(self._depths[gate], self._heights[gate]) for gate in gates), default=0)

        return sorted(range(len(formula.leaves)), key=get_boundary_distance)
