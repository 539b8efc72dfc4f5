"""Batched Shannon expansion: builds a circuit for the probabilities of many DNF formulas with few proofs each.

A formula's variables are expanded in order of first occurrence. A state is a one-word bitset of the proofs that can
still hold, and equal states are merged.
"""

import numpy as np

from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows
from neurodl.nn.circuit.arithmetic import SUM
from neurodl.nn.circuit.layered_circuit import ONE, CircuitBuilder
from neurodl.probability.graph.derivation_graph import DerivationGraph
from neurodl.probability.provenances.dnf_store import ProofBatch

# A formula of `k` proofs can have 2**k simultaneous states.
MAX_EXPANDED_PROOFS = 12


def add_shannon_expansions(
    builder: CircuitBuilder,
    graph: DerivationGraph,
    weights: np.ndarray,
    remainders: np.ndarray,
    proofs: ProofBatch,
    negated: np.ndarray,
) -> np.ndarray:
    """Add gates to `builder`, and return the node of each formula or, where it is `negated`, of its negation.

    `proofs.literals` are literals of the leaves of `graph`. `weights` has the builder's node for each leaf, and
    `remainders` its node for the probability that no leaf of a variable is true.
    """
    sizes = np.bincount(proofs.formula_ids, minlength=len(negated))
    proof_ids, leaves, is_positive = proofs.proof_ids, proofs.literals >> 1, proofs.literals & 1 == 0
    formula_ids = proofs.formula_ids[proof_ids]
    bits = 1 << (proof_ids - (sizes.cumsum() - sizes)[formula_ids])

    # A step is one variable of one formula. Its outcomes are the leaves that the formula mentions, and "other".
    steps, first_literals = group_rows([formula_ids, graph.value[leaves]], len(leaves))
    order = first_literals.argsort()
    steps, first_literals = order.argsort()[steps], first_literals[order]
    outcomes, literals = group_rows([steps, leaves], len(leaves))
    mentioning_proofs = _union_bitsets(steps, bits, len(first_literals))
    requiring_proofs = _union_bitsets(steps, bits * is_positive, len(first_literals))
    # An outcome falsifies the proofs that require another leaf of its variable, or that negate its own leaf.
    falsified = requiring_proofs[steps[literals]] & ~_union_bitsets(outcomes, bits * is_positive, len(literals))
    falsified |= _union_bitsets(outcomes, bits * ~is_positive, len(literals))
    # Per step: the proofs whose last variable it is.
    last_steps = np.full(len(proofs.formula_ids), -1)
    np.maximum.at(last_steps, proof_ids, steps)
    completed_proofs = _union_bitsets(last_steps[proof_ids], bits, len(first_literals))
    other_outcome_gates = builder.add_gates(SUM, len(first_literals))
    outcome_steps = np.append(steps[literals], np.arange(len(first_literals)))
    order, counts = argsort_rows([outcome_steps], len(outcome_steps)), np.bincount(outcome_steps)
    falsified = np.append(falsified, requiring_proofs)[order]
    outcome_nodes = np.append(weights[leaves[literals]], other_outcome_gates)[order]
    starts = counts.cumsum() - counts

    roots = builder.add_gates(SUM, len(sizes))
    lengths = np.bincount(formula_ids[first_literals], minlength=len(sizes))
    true_formulas = ((lengths == 0) & ((sizes > 0) != negated)).nonzero()[0]
    builder.add_terms(roots[true_formulas], np.full(len(true_formulas), ONE))
    step, live_proofs = (lengths.cumsum() - lengths)[lengths > 0], (1 << sizes[lengths > 0]) - 1
    nodes = np.full(len(step), ONE)
    formulas = formula_ids[first_literals]
    is_used = np.zeros(len(outcome_nodes), dtype=bool)
    while len(step):
        # Skip a variable that no live proof mentions.
        is_relevant = mentioning_proofs[step] & live_proofs != 0
        branch_counts = np.where(is_relevant, counts[step], 1)
        transitions = concatenate_ranges(starts[step], branch_counts)
        states = np.arange(len(step)).repeat(branch_counts)
        step, live_proofs, nodes = step[states], live_proofs[states] & ~falsified[transitions], nodes[states]
        factors = np.where(is_relevant[states], outcome_nodes[transitions], ONE)
        is_proved = live_proofs & completed_proofs[step] != 0
        is_undecided = ~is_proved & (live_proofs != 0)
        is_accepted = np.where(negated[formulas[step]], live_proofs == 0, is_proved)
        builder.add_terms(roots[formulas[step[is_accepted]]], nodes[is_accepted], factors[is_accepted])
        is_used[transitions[is_relevant[states] & (is_undecided | is_accepted)]] = True
        step, live_proofs = step[is_undecided] + 1, live_proofs[is_undecided]
        merged, example_indices = group_rows([step, live_proofs], len(step))
        gates = builder.add_gates(SUM, len(example_indices))
        builder.add_terms(gates[merged], nodes[is_undecided], factors[is_undecided])
        step, live_proofs, nodes = step[example_indices], live_proofs[example_indices], gates

    # "Other" is the sum of the remaining leaves and the remainder, because `1 - mentioned` would lose precision.
    needed = is_used[starts + counts - 1].nonzero()[0]
    variables = graph.value[leaves[first_literals[needed]]]
    builder.add_terms(other_outcome_gates[needed], remainders[variables])
    leaf_steps, members = needed.repeat(graph.leaf_count[variables]), graph.get_leaves(variables)
    is_unmentioned = ~np.isin(leaf_steps * len(graph) + members, steps[literals] * len(graph) + leaves[literals])
    builder.add_terms(other_outcome_gates[leaf_steps[is_unmentioned]], weights[members[is_unmentioned]])
    return roots


def _union_bitsets(groups: np.ndarray, bits: np.ndarray, count: int) -> np.ndarray:
    bitsets = np.zeros(count, dtype=np.int64)
    np.bitwise_or.at(bitsets, groups, bits)
    return bitsets
