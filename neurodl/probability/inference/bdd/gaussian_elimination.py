"""Gaussian elimination over the Boolean semiring, which computes the least fixpoint of a linear recursion."""

from collections.abc import Callable

from oxidd.bcdd import BCDDFunction

# `equations[x]` maps unknowns to coefficients: x = OR(coefficient AND unknown). The key CONSTANT is the constant term.
type Equations = dict[int, dict[int, BCDDFunction]]
CONSTANT = -1


def solve_linear_system(
    equations: Equations, outputs: set[int], collect_garbage: Callable[[], None]
) -> dict[int, BCDDFunction]:
    """Solve for the `outputs`, eliminating unknowns in dict order. `collect_garbage` runs between BDD operations."""
    dependents: dict[int, set[int]] = {unknown: set() for unknown in (*equations, CONSTANT)}
    for unknown, terms in equations.items():
        for other in terms:
            dependents[other].add(unknown)
    needed, eliminated = set(outputs), []
    for unknown in list(equations):
        terms = equations.pop(unknown)
        # In the least fixpoint, a term in which an unknown depends on itself contributes nothing.
        terms.pop(unknown, None)
        for dependent in dependents[unknown] & equations.keys():
            target = equations[dependent]
            factor = target.pop(unknown)
            for other, coefficient in terms.items():
                if other != dependent:
                    collect_garbage()
                    term = factor & coefficient
                    target[other] = target[other] | term if other in target else term
                    dependents[other].add(dependent)
        if unknown in needed:
            needed.update(terms)
            eliminated.append((unknown, terms))
    solution: dict[int, BCDDFunction] = {}
    for unknown, terms in reversed(eliminated):
        solution[unknown] = terms.pop(CONSTANT)
        while terms:
            collect_garbage()
            other, coefficient = terms.popitem()
            solution[unknown] |= coefficient & solution[other]
    return solution
