"""Converts a HIR formula to disjunctive normal form (DNF), with a limit on its size."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, product
from math import prod

from msgspec.structs import replace

from neurodl.compiler.checks.resolve.hir import Formula, HirConstraint, HirJunction, HirNegation, HirVariable


class DnfTooLargeError(Exception):
    pass


def convert_to_dnf(formula: Formula, outer: Collection[HirVariable], max_literals: int) -> list[list[Formula]]:
    """Return conjunctions with at most `max_literals` in total. `outer` has the variables that occur elsewhere.

    A negation is pushed down to atoms and aggregations, but stops at a conjunction whose operands share a local
    variable: `not (p(x, y) and q(y))` means that no `y` satisfies both.
    """
    if isinstance(formula, HirNegation) and (pushed := _push_negation(formula.operand, outer)):
        return convert_to_dnf(pushed, outer, max_literals)
    if not isinstance(formula, HirJunction):
        return [[formula]]
    shared = find_shared_variables(formula.operands if formula.is_conjunction else ())
    operand_dnfs, literal_count = [], 0
    for operand in formula.operands:
        operand_outer = {variable for variable in operand.variables if variable in shared or variable in outer}
        operand_dnfs.append(convert_to_dnf(operand, operand_outer, max_literals - literal_count))
        literal_count += sum(map(len, operand_dnfs[-1]))
    if not formula.is_conjunction:
        return list(chain.from_iterable(operand_dnfs))
    count = prod(map(len, operand_dnfs))
    if count > max_literals or sum(count // len(dnf) * sum(map(len, dnf)) for dnf in operand_dnfs) > max_literals:
        raise DnfTooLargeError
    return [list(chain.from_iterable(conjunctions)) for conjunctions in product(*operand_dnfs)]


def find_shared_variables(formulas: Iterable[Formula]) -> dict[HirVariable, None]:
    """Return the variables that occur in several of `formulas`, in source order."""
    counts = Counter(chain.from_iterable(formula.variables for formula in formulas))
    return {variable: None for variable, count in counts.items() if count > 1}


def _push_negation(formula: Formula, outer: Collection[HirVariable]) -> Formula | None:
    """Return the negation of `formula` with the `not` moved one level down, or None if it cannot move."""
    match formula:
        case HirNegation():
            return formula.operand
        case HirConstraint():
            return replace(formula, truth=not formula.truth)
        case HirJunction(is_conjunction, operands):
            if not is_conjunction or all(variable in outer for variable in find_shared_variables(operands)):
                negated: list[Formula] = [HirNegation(operand, operand.span) for operand in operands]
                return replace(formula, is_conjunction=not is_conjunction, operands=negated)
    return None
