"""The junction tree algorithm, in log space: variable elimination, then a backward pass for all marginals."""

import heapq
import math
from itertools import combinations

import numpy as np

from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import ImpossibleEvidenceError, Marginals
from neurodl.probability.inference.bayesian.factors import MAX_AXES, Factor
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget


class JunctionTree:
    """Factors are indexed in elimination order. A factor's clique is itself and its neighbors at its elimination."""

    def __init__(self, formula: Formula, groups: list[list[int]], budget: SolverBudget) -> None:
        self._formula, self._budget = formula, budget
        factor_by_node: dict[int, Factor] = {}
        for nodes in groups:
            budget.check_deadline()
            factor_by_node |= dict.fromkeys(nodes, Factor(formula, nodes, factor_by_node))
        cliques = _triangulate_min_fill(list(dict.fromkeys(factor_by_node.values())), budget)
        self._factors = list(cliques)
        positions = {factor: position for position, factor in enumerate(cliques)}
        self._cliques = [sorted(map(positions.__getitem__, (factor, *cliques[factor]))) for factor in cliques]
        # Per factor: the indices of its table's axes, and a clique that contains all axes of length above 1.
        self._axes = [[positions[other] for other in (*factor.parents, factor)] for factor in cliques]
        self._assigned_cliques = [min(self._get_nontrivial_axes(axes), default=axes[-1]) for axes in self._axes]
        # The total size of the clique tables, to which time and memory are proportional.
        self.cell_count = sum(math.prod(self._get_shape(clique, clique)) for clique in self._cliques)

    def _get_nontrivial_axes(self, axes: list[int]) -> list[int]:
        return [axis for axis in axes if self._factors[axis].size > 1]

    def _get_shape(self, axes: list[int], clique: list[int]) -> list[int]:
        return [self._factors[position].size if position in axes else 1 for position in clique]

    def _collect_messages(self, combine: np.ufunc) -> list[np.ndarray]:
        """Return, per clique, the log weights of its first factor given the others and the collected evidence."""
        tables = [np.zeros(self._get_shape(clique, clique)) for clique in self._cliques]
        for factor, axes, clique_index in zip(self._factors, self._axes, self._assigned_cliques, strict=True):
            self._budget.check_deadline()
            table = factor.build_log_table(combine).transpose(np.argsort(axes).tolist())
            tables[clique_index] += table.reshape(self._get_shape(axes, self._cliques[clique_index]))
        for table, (_, *others) in zip(tables, self._cliques, strict=True):
            self._budget.check_deadline()
            message = combine.reduce(table, keepdims=True)
            if (maximum := message.max()) == -np.inf:
                raise ImpossibleEvidenceError
            np.subtract(table, message, out=table, where=message > -np.inf)
            if others:
                tables[others[0]] += (message - maximum).reshape(self._get_shape(others, self._cliques[others[0]]))
        return tables

    def compute_marginals(self) -> Marginals:
        beliefs = self._collect_messages(np.logaddexp)

        def marginalize_clique(position: int, axes: list[int]) -> np.ndarray:
            self._budget.check_deadline()
            others = (index for index, axis in enumerate(self._cliques[position]) if axis not in axes)
            return np.logaddexp.reduce(beliefs[position], axis=tuple(others))

        for position, *others in reversed(self._cliques):
            if others:
                beliefs[position] += marginalize_clique(others[0], others)
        marginals = Marginals.create_unknown(len(self._formula))
        for factor, axes, clique_index in zip(self._factors, self._axes, self._assigned_cliques, strict=True):
            belief = marginalize_clique(clique_index, axes).reshape(self._get_shape(axes, sorted(axes)))
            factor.write_marginals(belief.transpose(np.argsort(axes).argsort().tolist()), marginals)
        return marginals.gather_literals(self._formula.problem.roots)

    def find_mpe(self) -> list[int]:
        """Return the outcome of each variable in the most probable world."""
        tables, values = self._collect_messages(np.maximum), [0] * len(self._factors)
        for position, *others in reversed(self._cliques):
            values[position] = int(np.moveaxis(tables[position], 0, -1)[tuple(values[o] for o in others)].argmax())
        outcomes: dict[int, int] = {}
        for factor, axes in zip(self._factors, self._axes, strict=True):
            outcomes.update(zip(factor.variables, factor.find_mpe([values[a] for a in axes]), strict=True))
        return [outcomes[variable] for variable in range(len(outcomes))]


def _triangulate_min_fill(factors: list[Factor], budget: SolverBudget) -> dict[Factor, set[Factor]]:
    """Return each factor's neighbors, in an elimination order chosen by the weighted min-fill heuristic."""
    adjacency: dict[Factor, set[Factor]] = {factor: set() for factor in factors}
    for factor in factors:
        for first, other in combinations([f for f in (*factor.parents, factor) if f.size > 1], 2):
            adjacency[first].add(other)
            adjacency[other].add(first)
    indices = {factor: index for index, factor in enumerate(factors)}

    def compute_priority(factor: Factor) -> tuple[float, int, int]:
        neighbors = adjacency[factor]
        if len(neighbors) >= MAX_AXES:
            return math.inf, 0, indices[factor]
        fill = sum(a.size * b.size for a, b in combinations(neighbors, 2) if b not in adjacency[a])
        return fill, factor.size * math.prod(other.size for other in neighbors), indices[factor]

    priorities = {factor: compute_priority(factor) for factor in factors}
    queue, cliques = sorted(priorities.values()), {}
    while queue:
        budget.check_deadline()
        priority = heapq.heappop(queue)
        factor = factors[priority[-1]]
        if factor in cliques or priority != priorities[factor]:
            continue
        if priority[0] == math.inf:
            raise BudgetExceededError
        cliques[factor] = neighbors = adjacency.pop(factor)
        changed = set(neighbors)
        for other in neighbors:
            adjacency[other].remove(factor)
        for first, other in combinations(neighbors, 2):
            if other not in adjacency[first]:
                changed |= adjacency[first] & adjacency[other]
                adjacency[first].add(other)
                adjacency[other].add(first)
        for other in changed:
            priorities[other] = compute_priority(other)
            heapq.heappush(queue, priorities[other])
    return cliques
