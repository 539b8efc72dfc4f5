"""Bottom-up compilation of a formula to binary decision diagrams (BDDs), with least fixpoints for cycles.

A literal is `2 * node`, plus 1 if it is negated.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence

import numpy as np
from oxidd.bcdd import BCDDFunction as Bdd
from oxidd.bcdd import BCDDManager
from oxidd.util import DDMemoryError

from neurodl.probability.graph.derivation_graph import AND, EQUALS, SUM
from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import MIN_PROBABILITY, ImpossibleEvidenceError, Marginals
from neurodl.probability.inference.bdd.gaussian_elimination import CONSTANT, Equations, solve_linear_system
from neurodl.probability.inference.bdd.weighted_model_counting import BddArrays, WeightedModelCounter
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget
from neurodl.probability.inference.variable_ordering import VariableOrder

# OxiDD recurses once per level, so it runs in a thread whose stack is sized to match. MiB are whole pages.
STACK_MEBIBYTES = 16
LEVELS_PER_MEBIBYTE = 256
# Python on Windows rejects a thread stack of 256 MiB or more.
MAX_STACK_MEBIBYTES = 255 if sys.platform == "win32" else sys.maxsize
# A formula whose variable order has at most this width, in bits, is treated as a chain.
MAX_CHAIN_WIDTH = 6
# If `1 - p` is below this threshold, the complement is counted directly, to avoid cancellation.
COMPLEMENT_THRESHOLD = 0.01
# Held while a process-wide setting has a temporary value.
_SETTINGS_LOCK = threading.Lock()


def run_on_bdds[T](
    operation: Callable[[BddCompiler], T], formula: Formula, order: VariableOrder, node_limit: int, budget: SolverBudget
) -> T:
    """Compile `formula` to at most `node_limit` BDD nodes, and return the result of `operation` on the compiler.

    Both run in a worker thread, so that the caller can handle limits and Ctrl-C during a long BDD operation.
    """
    cancelled, finished = threading.Event(), threading.Event()
    results: list[T] = []
    errors: list[type[Exception] | BaseException] = []

    def run_operation() -> None:
        try:
            results.append(operation(BddCompiler(formula, order, node_limit, cancelled)))
        except MemoryError, DDMemoryError, BudgetExceededError:
            # Store the class only: a traceback would keep the BDDs alive.
            errors.append(BudgetExceededError)
        except BaseException as error:
            errors.append(error)
        finished.set()

    budget.check_deadline()
    # A daemon thread that returns from OxiDD during interpreter shutdown crashes the process.
    thread = threading.Thread(target=run_operation, daemon=False)
    level_count = sum(len(formula.outcomes[variable]) - 1 for variable in order.variables)
    stack_mebibytes = STACK_MEBIBYTES + level_count // LEVELS_PER_MEBIBYTE
    if stack_mebibytes > MAX_STACK_MEBIBYTES:
        raise BudgetExceededError
    try:
        with _SETTINGS_LOCK:
            previous_size = threading.stack_size(stack_mebibytes << 20)
            try:
                thread.start()
            finally:
                threading.stack_size(previous_size)
        # If Ctrl-C interrupts `Thread.join`, Python marks the thread as finished and does not wait for it at exit.
        while not finished.wait(0.02):
            budget.check_deadline()
    finally:
        cancelled.set()
    if errors:
        raise errors[0]
    return results[0]


def _create_manager(node_capacity: int, cache_capacity: int) -> BCDDManager:
    """Return a manager with a small stack. By default OxiDD reserves 1 GiB, and aborts the process if it cannot.

    Only an environment variable changes that. `os.putenv` sets it for this call without changing `os.environ`.
    """
    variable_name = "OXIDD_STACK_SIZE"
    with _SETTINGS_LOCK:
        os.putenv(variable_name, os.environ.get(variable_name, str(STACK_MEBIBYTES << 20)))
        try:
            return BCDDManager(node_capacity, cache_capacity, 1)
        finally:
            if variable_name not in os.environ:
                os.unsetenv(variable_name)


def _divide_logs(log_numerator: np.ndarray, log_denominator: np.ndarray) -> np.ndarray:
    """Return `exp(log_numerator - log_denominator)`, which is 0 only if the numerator is 0."""
    with np.errstate(invalid="ignore"):
        quotients = np.maximum(np.exp(log_numerator - log_denominator), MIN_PROBABILITY)
    return np.where(log_numerator > -np.inf, quotients, 0)


class BddCompiler:
    """Builds a BDD per literal: the worlds in which it holds for all outcomes of the variables not in `order`."""

    def __init__(self, formula: Formula, order: VariableOrder, node_limit: int, cancelled: threading.Event) -> None:
        self._formula, self._order, self._capacity, self._cancelled = formula, order, node_limit, cancelled
        self._has_all_variables = len(order.variables) == len(formula.leaves)
        # Without all variables, a gate has two BDDs: where it definitely holds, and where it may hold.
        self._bound_kinds = (True,) if self._has_all_variables else (True, False)
        # A BDD operation takes exponential time if it overflows the operation cache, so the cache is large.
        self._manager = _create_manager(node_limit, min(node_limit // 2, 1 << min(len(formula), 24)))
        self._true, self._false = self._manager.true(), self._manager.false()
        self._gc_threshold = node_limit // 2
        self._literal_bdds = [self._false] * (2 * len(formula))
        self._sum_bdds: dict[int, list[dict[int, Bdd]]] = {}
        # Per level: (variable, start, middle, stop). The level splits the outcomes `start:stop` at `middle`.
        self._level_splits: list[tuple[int, int, int, int]] = []
        # With later variables on top, adding a variable is O(1), but other operations are quadratic in the width.
        for variable in order.variables[:: -1 if order.width <= MAX_CHAIN_WIDTH else 1]:
            self._encode_variable(variable, 0, len(formula.outcomes[variable]), self._true)
        for gate in formula.find_constant_gates():
            self._literal_bdds[2 * gate + 1] = self._true
        for scc in formula.sccs:
            if not formula.is_cycle(scc):
                self._update_gate(scc[0])
            elif formula.is_linear(scc):
                self._solve_linear_cycle(scc)
            else:
                self._iterate_to_fixpoint(scc)

    def _encode_variable(self, variable: int, start: int, stop: int, path: Bdd) -> None:
        """Encode each outcome of `variable` as a path through a balanced binary tree of levels."""
        if stop - start > 1:
            self._collect_garbage()
            middle = (start + stop) // 2
            level = self._manager.var(self._manager.add_vars(1)[0])
            self._level_splits.append((variable, start, middle, stop))
            self._encode_variable(variable, start, middle, path & level)
            self._encode_variable(variable, middle, stop, path & ~level)
        elif start < len(leaves := self._formula.leaves[variable]):
            self._literal_bdds[2 * leaves[start]], self._literal_bdds[2 * leaves[start] + 1] = path, ~path

    def _collect_garbage(self) -> None:
        if self._cancelled.is_set():
            raise BudgetExceededError
        if self._manager.approx_num_inner_nodes() > self._gc_threshold:
            self._manager.gc()
            self._gc_threshold = max((self._manager.num_inner_nodes() + self._capacity) // 2, self._capacity // 2)
            if self._gc_threshold > 0.93 * self._capacity:
                raise BudgetExceededError

    def _combine_literals(self, literals: Sequence[int], is_conjunction: bool) -> Bdd:
        operands = [self._literal_bdds[literal] for literal in literals]
        if len(operands) > 2:
            operands.sort(key=lambda operand: -(operand.node_level() or 0))
        result = operands[0] if operands else self._true if is_conjunction else self._false
        for operand in operands[1:]:
            self._collect_garbage()
            result = result & operand if is_conjunction else result | operand
        return result

    def _update_gate(self, gate: int) -> bool:
        """Recompute the BDDs of `gate` from those of its children. Return whether they changed."""
        kind, children = self._formula.kind[gate], self._formula.children[gate]
        if kind == SUM:
            self._sum_bdds[gate] = [self._compile_sum(gate, is_definite) for is_definite in self._bound_kinds]
            return True
        if kind == EQUALS:
            bounds = [bound.get(self._formula.value[gate], self._false) for bound in self._sum_bdds[children[0] >> 1]]
            true_bdd, false_bdd = bounds[0], ~bounds[-1]
        else:
            true_bdd = self._combine_literals(children, kind == AND)
            negations = [child ^ 1 for child in children]
            false_bdd = ~true_bdd if self._has_all_variables else self._combine_literals(negations, kind != AND)
        changed = true_bdd != self._literal_bdds[2 * gate] or false_bdd != self._literal_bdds[2 * gate + 1]
        self._literal_bdds[2 * gate], self._literal_bdds[2 * gate + 1] = true_bdd, false_bdd
        return changed

    def _compile_sum(self, gate: int, is_definite: bool) -> dict[int, Bdd]:
        """Map each total to the worlds in which the SUM `gate` must have it or, if not `is_definite`, may have it."""
        totals = {0: self._true}
        terms = zip(self._formula.children[gate], self._formula.amounts[gate], strict=True)
        for child, amount in sorted(terms, key=lambda term: -(self._literal_bdds[term[0]].node_level() or 0)):
            previous_totals, totals = totals, {}
            for literal, increment in ((child, amount), (child ^ 1, 0)):
                condition = self._literal_bdds[literal] if is_definite else ~self._literal_bdds[literal ^ 1]
                for total, worlds in previous_totals.items():
                    self._collect_garbage()
                    if (conjunction := worlds & condition).satisfiable():
                        totals[total + increment] = conjunction | totals.get(total + increment, self._false)
        return totals

    def _solve_linear_cycle(self, scc: list[int]) -> None:
        """Solve a linear recursion by Gaussian elimination, whose intermediate BDDs are smaller than iteration's."""
        formula, cycle_nodes = self._formula, set(scc)
        output_gates = {
            gate for gate in scc if gate in formula.query_nodes or not cycle_nodes.issuperset(formula.parents[gate])
        }
        order = sorted(scc, key=lambda gate: (formula.kind[gate], self._order.node_positions[gate]))
        for negated in (not is_definite for is_definite in self._bound_kinds):
            equations: Equations = {}
            for gate in order:
                children, is_conjunction = formula.children[gate], formula.kind[gate] == AND
                external_children = [child ^ negated for child in children if child >> 1 not in cycle_nodes]
                external_bdd = self._combine_literals(external_children, is_conjunction != negated)
                external_bdd = ~external_bdd if negated else external_bdd
                cycle_children = (child >> 1 for child in children if child >> 1 in cycle_nodes)
                equations[gate] = dict.fromkeys(cycle_children, external_bdd if is_conjunction else self._true)
                equations[gate][CONSTANT] = self._false if is_conjunction else external_bdd
            for gate, worlds in solve_linear_system(equations, output_gates, self._collect_garbage).items():
                if not negated:
                    self._literal_bdds[2 * gate] = worlds
                self._literal_bdds[2 * gate + 1] = ~worlds

    def _iterate_to_fixpoint(self, scc: list[int]) -> None:
        """Update the gates of `scc` in alternating directions until none changes. An AND precedes its row's OR."""
        formula = self._formula
        stale, cycle_nodes = set(scc), set(scc)
        for gate in scc:
            self._literal_bdds[2 * gate + 1] = self._true
        positions, sign = self._order.node_positions, 1
        while stale:
            for gate in sorted(scc, key=lambda gate: (sign * positions[gate], formula.kind[gate])):
                if gate in stale:
                    stale.remove(gate)
                    if self._update_gate(gate):
                        stale.update(cycle_nodes.intersection(formula.parents[gate]))
            sign = -sign

    def _create_counter(self, combine: Callable[[Sequence[float]], float]) -> WeightedModelCounter:
        outcomes = self._formula.outcomes
        halves = [
            (combine(outcomes[variable][start:middle]), combine(outcomes[variable][middle:stop]))
            for variable, start, middle, stop in self._level_splits
        ]
        log_weights = np.log(halves).reshape(-1, 2) - np.log([combine(pair) for pair in halves])[:, None]
        return WeightedModelCounter(self._manager, log_weights)

    def export_roots(self) -> tuple[BddArrays, np.ndarray]:
        """Return the BDDs of the roots, and a row (variable, start, middle, stop) for each level."""
        arrays = self._create_counter(sum).export_arrays([self._literal_bdds[root] for root in self._formula.roots])
        return arrays, np.array(self._level_splits, dtype=np.int64).reshape(-1, 4)

    def _compile_evidence(self) -> tuple[Bdd, Bdd]:
        """Return the worlds in which the evidence definitely holds, and those in which it may hold."""
        evidence = self._formula.evidence
        definite = possible = self._combine_literals(evidence, is_conjunction=True)
        if evidence and not self._has_all_variables:
            possible = ~self._combine_literals([literal ^ 1 for literal in evidence], is_conjunction=False)
        if not possible.satisfiable():
            raise ImpossibleEvidenceError
        return definite, possible

    def compute_marginals(self) -> Marginals:
        """Return exact marginals if the order has every variable, or else bounds that treat the others as unknown."""
        definite, possible = self._compile_evidence()
        roots = [(self._literal_bdds[root], self._literal_bdds[root ^ 1]) for root in self._formula.roots]
        self._literal_bdds.clear()
        self._sum_bdds.clear()
        counter = self._create_counter(sum)
        if self._has_all_variables:
            pairs = [(self._true, definite), *((true_bdd, definite) for true_bdd, _ in roots)]
            log_weights = self._count_conjunctions(counter, pairs)
            p_true = _divide_logs(log_weights[1:], log_weights[0])
            near_one_rows, p_false = (p_true > 1 - COMPLEMENT_THRESHOLD).nonzero()[0], 1 - p_true
            pairs = [(roots[row][1], definite) for row in near_one_rows]
            p_false[near_one_rows] = _divide_logs(self._count_conjunctions(counter, pairs), log_weights[0])
            return Marginals.create_exact(p_true, p_false)
        # For each root and its negation: its minimum weight, and the maximum weight of its complement.
        pairs = [pair for sides in roots for side in sides for pair in ((side, definite), (~side, possible))]
        min_weights, max_other_weights = self._count_conjunctions(counter, pairs).reshape(-1, 2, 2).T
        is_certain = max_other_weights == -np.inf
        lower_bounds = _divide_logs(min_weights, np.logaddexp(min_weights, max_other_weights))
        p_true, p_false = np.where(is_certain, 1, lower_bounds)
        is_determined = np.array([true_bdd == ~false_bdd for true_bdd, false_bdd in roots], dtype=bool)
        return Marginals(p_true, p_false, (is_determined & (definite == possible)) | is_certain.any(axis=0))

    def _count_conjunctions(self, counter: WeightedModelCounter, pairs: list[tuple[Bdd, Bdd]]) -> np.ndarray:
        """Return the log weight of each pair's conjunction. Pairs are batched to stay within the node limit."""
        log_weights, batch = [np.empty(0)], []
        for count, (left, right) in enumerate(pairs, 1):
            self._collect_garbage()
            batch.append(left & right)
            if count == len(pairs) or self._gc_threshold > self._capacity * 3 // 4:
                log_weights.append(counter.count_weighted_models(batch))
                batch.clear()
                self._gc_threshold = 0
        return np.concatenate(log_weights)

    def find_mpe(self) -> list[int]:
        """Return the outcome of each variable in the most probable world."""
        level_values = self._create_counter(max).find_max_weight_assignment(self._compile_evidence()[0])
        outcomes = [0] * len(self._formula.leaves)
        # Levels are in preorder, so each variable's outcome is found by narrowing its range.
        outcome_ranges = [(0, len(weights)) for weights in self._formula.outcomes]
        for (variable, start, middle, stop), is_lower_half in zip(self._level_splits, level_values, strict=True):
            if outcome_ranges[variable] == (start, stop):
                outcome_ranges[variable] = (start, middle) if is_lower_half else (middle, stop)
                outcomes[variable] = outcome_ranges[variable][0]
        return outcomes
