"""Range join: turns comparisons such as `lo <= t and t < hi` into bounds that are looked up in a `RangeIndex`.

The comparisons are still tested afterwards, so a bound only has to admit every row that satisfies them. If the bounds
are exact, redundant matches are skipped too: all but one if any witness suffices, or all but the best for `min` or
`max`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import group_rows
from neurodl.columns.index import JoinIndex
from neurodl.columns.range_index import RangeIndex, RankBound, RankedColumn
from neurodl.evaluator.expressions.formulas import Formula, broadcast_values, compile_formula
from neurodl.evaluator.expressions.frames import Frame
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.foreign.function import FailureKind
from neurodl.ir.binding import has_exact_inverse, isolate_unknown
from neurodl.ir.terms import Apply, Expr, Var, get_variables, iter_operations
from neurodl.library.builtins.failures import find_fallible_operations
from neurodl.library.builtins.kernels import arithmetic
from neurodl.plan.nodes import RelationSpec
from neurodl.plan.schedule import Step
from neurodl.values.types import FLOATS, Type

type ValueGetter = Callable[[Frame], np.ndarray]


class RangeBound(Struct, frozen=True):
    """A bound on a variable of the joined atom, whose values can be computed before the join."""

    get_values: ValueGetter
    is_upper: bool
    is_strict: bool


# The bounds that a comparison implies. A None means that they are not exact: a row may meet them and still fail.
type VariableBounds = Iterator[tuple[Var, RangeBound] | None]

_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class RangeJoin:
    """Narrows the matches of the join `step` by its comparisons. It is falsy if they imply no bound.

    `columns` are the variables of the step's view. `can_skip_matches` is False if every match affects the tags.
    """

    def __init__(self, step: Step, columns: Sequence[Var], variant: ClauseVariant, can_skip_matches: bool) -> None:
        self._execution = variant.context.execution
        self._bound_variables, self._definitions = step.bound, dict(step.definitions)
        self._fallible_formulas: list[Formula] = []
        bounds = [bound for comparison in step.comparisons for bound in self._extract_bounds(comparison)]
        self._bounds = list(filter(None, bounds))
        # A variable with bounds on both sides is preferred as the sort column.
        bound_counts = Counter(variable for variable, _ in self._bounds)
        self._variables = [variable for variable, _ in bound_counts.most_common()]
        self._candidate_count = max(sum(count > 1 for count in bound_counts.values()), 1)
        self._columns = tuple(columns)
        self._filters: tuple[Expr, ...] = ()

        # If every match within the bounds passes, the clause may need only one, or only the minimum or maximum.
        self._needs_one_match = False
        self._needs_min: bool | None = None
        if not (can_skip_matches and step.only_compares and all(bounds) and len(self._variables) == 1):
            return
        are_filters_safe = _can_speculate(*step.filters) and not any(find_fallible_operations(*step.filters))
        if not are_filters_safe or None in map(self._is_increasing, self._definitions):
            return
        new_variables, head = {*columns, *self._definitions} - step.bound, variant.clause.head
        used = {index: expr for index, expr in enumerate(head) if not new_variables.isdisjoint(get_variables(expr))}
        self._needs_one_match = not used
        self._needs_min = self._prefers_min(used, variant.subsumptive_spec)
        if self._needs_one_match or self._needs_min is not None:
            self._filters = step.filters

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def is_applicable(self, frame: Frame) -> bool:
        """Return False if a bound has a failure to report, which skipping matches would hide."""
        failures = (failure for formula in self._fallible_formulas for failure in formula(frame)[2])
        return all(failure.kind is FailureKind.NO_MATCH for failure in failures)

    def count_matches(self, frame: Frame, index: JoinIndex, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return an upper bound on the number of each row's matches that are within the bounds."""
        lows, highs, _ = self._narrow_ranges(frame, self._get_range_index(index), starts, counts)
        return highs - lows

    def iter_pairs(
        self, frame: Frame, index: JoinIndex, starts: np.ndarray, counts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield rows of `frame`, and the positions in `index` that may be within their bounds."""
        range_index = self._get_range_index(index)
        return range_index.iter_pairs(*self._narrow_ranges(frame, range_index, starts, counts))

    def _narrow_ranges(
        self, frame: Frame, range_index: RangeIndex, starts: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[RankBound]]:
        rank_bounds = []
        for variable, bound in self._bounds:
            column, values = self._variables.index(variable), broadcast_values(bound.get_values(frame), frame.size)
            rank_bounds.append(range_index.rank_bound(column, values, bound.is_upper, bound.is_strict))
        lows, highs = range_index.narrow_ranges(starts, counts, rank_bounds)
        if self._needs_one_match:
            highs = np.minimum(highs, lows + 1)
        elif self._needs_min is not None:
            lows, highs = range_index.narrow_to_extreme(lows, highs, self._needs_min)
        return lows, highs, rank_bounds

    def _get_range_index(self, index: JoinIndex) -> RangeIndex:
        column_indices = tuple(map(self._columns.index, self._variables))
        key = self._candidate_count, column_indices, self._filters and (self._filters, self._columns)
        if key not in index.range_indexes:
            columns = [self._rank_column(index, variable) for variable in self._variables]
            mask = self._evaluate_filters(index)
            index.range_indexes[key] = RangeIndex(index.get_group_starts(), columns, self._candidate_count, mask)
        return index.range_indexes[key]

    def _rank_column(self, index: JoinIndex, variable: Var) -> RankedColumn:
        dictionary, type_ = self._execution.dictionary, variable.type
        codes = index.get_column(self._columns.index(variable))
        ranks, first_rows = group_rows([dictionary.get_sort_keys(codes, type_)], len(codes))
        values = dictionary.decode_values(codes.take(first_rows), type_)
        return dictionary.get_comparable_values(values, type_), ranks

    def _evaluate_filters(self, index: JoinIndex) -> np.ndarray | None:
        """Return a mask of the rows of `index` that pass the filters, or None if there are no filters."""
        if not self._filters:
            return None
        used = get_variables(*self._filters)
        rows = Frame({variable.name: index.get_column(self._columns.index(variable)) for variable in used}, index.size)
        keep_mask = np.ones(index.size, dtype=bool)
        for test in self._filters:
            truth, valid, _ = compile_formula(test, self._execution)(rows)
            keep_mask &= truth if valid is None else np.logical_and(truth, valid)
        return keep_mask

    def _prefers_min(self, head_expressions: dict[int, Expr], spec: RelationSpec | None) -> bool | None:
        """Return True if the lowest match subsumes the others, False if the highest does, and None if neither does."""
        if not (spec and spec.subsumption) or spec.subsumption[0] not in head_expressions:
            return None
        column, is_min = spec.subsumption
        is_increasing = self._is_increasing(head_expressions[column])
        rest_is_payload = all(
            index == column or (index in spec.payload_columns and isinstance(expr, Var))
            for index, expr in head_expressions.items()
        )
        return is_increasing == is_min if is_increasing is not None and rest_is_payload else None

    def _is_increasing(self, expr: Expr) -> bool | None:
        """Return whether `expr` strictly increases or decreases with the bounded variable, or None if unknown."""
        match list(self._isolate_variable(expr, RangeBound(lambda frame: np.zeros(1), True, True))):
            case [(variable, bound)] if variable == self._variables[0]:
                return bound.is_upper
        return None

    def _extract_bounds(self, comparison: Apply) -> VariableBounds:
        name = comparison.function.name
        if name == "!" and isinstance(comparison.args[0], Apply):
            comparison = comparison.args[0]
            name = _OPPOSITES[comparison.function.name]
        left, right = comparison.args
        for side, other, is_upper in ((left, right, "<" in name), (right, left, ">" in name)):
            if get_values := self._compile_known(other):
                return self._isolate_variable(side, RangeBound(get_values, is_upper, "=" not in name))
        return iter([None])

    def _compile_known(self, expr: Expr) -> ValueGetter | None:
        """Compile `expr` if it can be evaluated speculatively before the join. A failing row gets any value."""
        if not _can_speculate(expr) or not self._bound_variables.issuperset(get_variables(expr)):
            return None
        values = compile_formula(expr, self._execution)
        if any(find_fallible_operations(expr)):
            self._fallible_formulas.append(values)
        return lambda frame: self._execution.dictionary.get_comparable_values(values(frame)[0], expr.type)

    def _isolate_variable(self, side: Expr, bound: RangeBound) -> VariableBounds:
        """Convert a `bound` on `side` to bounds on the variable inside it, by inverting `+`, `-` and `$abs`."""
        side, steps = isolate_unknown(side, self._bound_variables)
        for step in steps:
            is_float, is_datetime = step.operation.type in FLOATS, step.operation.type is Type.DATETIME
            if is_float or is_datetime:
                # The operation may round or fail, so the bound is not exact.
                yield None
            # Adding months to a DateTime has no inverse.
            is_invertible = not is_datetime or has_exact_inverse(step.operation)
            if not (step.term and is_invertible and (term := self._compile_known(step.term))):
                yield None
                return
            bound = _shift_bound(bound, term, step.adds_term, is_float)
            bound = _negate_bound(bound, is_float) if step.negates else bound
        if isinstance(side, Var) and side in self._definitions:
            yield from self._isolate_variable(self._definitions[side], bound)
        elif isinstance(side, Apply) and side.function.name == "$abs" and bound.is_upper:
            yield from self._isolate_variable(side.args[0], bound)
            yield from self._isolate_variable(side.args[0], _negate_bound(bound, side.type in FLOATS))
        else:
            yield (side, bound) if isinstance(side, Var) and side not in self._bound_variables else None


def _can_speculate(*exprs: Expr) -> bool:
    return all(operation.function.can_speculate for operation in iter_operations(*exprs))


def _negate_bound(bound: RangeBound, is_float: bool) -> RangeBound:
    negate = np.negative if is_float else arithmetic.negate_integers
    return RangeBound(lambda frame: negate(bound.get_values(frame)), not bound.is_upper, bound.is_strict)


def _shift_bound(bound: RangeBound, term: ValueGetter, is_addition: bool, is_float: bool) -> RangeBound:
    if not is_float:
        shift = arithmetic.add_integers if is_addition else arithmetic.subtract_integers
        return RangeBound(lambda frame: shift(bound.get_values(frame), term(frame)), bound.is_upper, bound.is_strict)

    def get_values(frame: Frame) -> np.ndarray:
        # The comparison rounds, so the bound is relaxed by one ulp. Where infinities cancel, there is no bound.
        infinity = np.inf if bound.is_upper else -np.inf
        shifted = (np.add if is_addition else np.subtract)(np.nextafter(bound.get_values(frame), infinity), term(frame))
        return np.where(np.isnan(shifted), infinity, shifted)

    return RangeBound(get_values, bound.is_upper, False)
