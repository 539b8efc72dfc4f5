"""Adaptive join ordering: where the schedule allows several joins next, a sample of the frame chooses among them.

The choice can differ from row to row. Each row goes to the atom with fewer matches, and the other atom then only tests
those matches. For a cyclic body, that is an intersection which iterates over the shorter list, so a triangle query
stays within its worst-case optimal bound.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import numpy as np

from neurodl import tuning
from neurodl.columns.bitset_rows import is_bitset_profitable, pack_bitsets
from neurodl.columns.row_sets import RowSet
from neurodl.columns.table import Table
from neurodl.evaluator.expressions.frames import Frame, conjoin_tags
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.evaluator.operators.joins import JoinOperator
from neurodl.evaluator.storage.tagged_tables import merge_duplicates
from neurodl.foreign.provenance import Provenance
from neurodl.ir.literals import Atom, Test
from neurodl.plan.schedule import Stage, Step

# Frames, each with the bit mask of the body literals that it has passed.
type FrameStream = Iterable[tuple[Frame, int]]


class JoinOrderer:
    """Holds the join operators of one clause variant, and chooses which of them runs next."""

    def __init__(self, variant: ClauseVariant) -> None:
        self._variant, self._schedule = variant, variant.schedule
        indices = [index for index in variant.schedule.join_indices if index != variant.delta_index]
        self._required_views = [(variant.views[index], variant.get_scope(index)) for index in indices]
        self._joins: dict[tuple[int, int], JoinOperator] = {}
        # By done mask, for the current round.
        self.deduplicators: dict[int, FrameDeduplicator] = {}
        # After bitsets have proved unprofitable: the relation size at which to try them again.
        self._min_bitset_rows = 0

    def has_empty_input(self) -> bool:
        return not all(view.get_range(scope)[1] for view, scope in self._required_views)

    def get_join(self, step: Step) -> JoinOperator:
        if (join := self._joins.get((step.index, step.done_mask))) is None:
            join = self._joins[step.index, step.done_mask] = JoinOperator(step, self._variant)
        return join

    def scan_first_atom(self, indices: list[int]) -> tuple[Frame, int, int] | None:
        """Scan one of the atoms at `indices`: by default the delta, or else the largest.

        Return the frame, its done mask and the estimated rows after the next join (0 if not estimated), or None if
        there are no rows.
        """
        delta_index = self._variant.delta_index
        join = _choose_scan(list(map(self._get_scan, indices))) if delta_index is None else self._get_scan(delta_index)
        if not (table := join.view.scan_rows(join.scope)).size:
            return None
        frame = join.create_frame(table)
        if table.size * 4 < tuning.SAMPLE_ROWS or not self._schedule.get_stage(join.step.done_mask).steps:
            return frame, join.step.done_mask, 0
        fan_out = self._estimate_next_fan_out(join, frame)
        # Rows whose tags have changed are in no index, so a delta that has any must be scanned.
        must_scan = delta_index is not None and len(join.view.relation.changed_rows)
        if fan_out * table.size >= tuning.LARGE_ROWS and fan_out > 2 and not must_scan:
            for other in self._get_alternative_scans(join, indices):
                other_frame = other.create_frame(other_table := other.view.scan_rows(other.scope))
                other_fan_out = self._estimate_next_fan_out(other, other_frame)
                if (1 + other_fan_out) * other_table.size < (1 + fan_out) * table.size:
                    join, table, frame, fan_out = other, other_table, other_frame, other_fan_out
        should_try_bitsets = fan_out >= tuning.BITSET_FAN_OUT and fan_out * table.size >= tuning.LARGE_ROWS
        if join.bitset_column is not None and should_try_bitsets and join.view.relation.size >= self._min_bitset_rows:
            bitsets = pack_bitsets(table, join.bitset_column)
            if is_bitset_profitable(fan_out, table.size, bitsets.size):
                frame = join.create_frame(bitsets)
                frame.bitsets = bitsets.columns[-1]
            else:
                self._min_bitset_rows = 2 * join.view.relation.size
        return frame, join.step.done_mask, int(frame.size * max(fan_out, 1))

    def _get_scan(self, index: int) -> JoinOperator:
        return self.get_join(self._schedule.get_first_step(index))

    def _get_alternative_scans(self, join: JoinOperator, indices: list[int]) -> list[JoinOperator]:
        """Return all other atoms before a range join, which may help in one direction only; else the smallest."""
        has_comparisons = any(step.comparisons for step in self._get_next_stage(join).steps)
        if not has_comparisons and len(indices) < 3:
            return []
        scans = list(map(self._get_scan, indices))
        return [scan for scan in (scans if has_comparisons else [min(scans, key=_count_rows)]) if scan is not join]

    def _get_next_stage(self, join: JoinOperator) -> Stage:
        """Return the stage after `join`, skipping filters if they lead to a range join."""
        stage = first = self._schedule.get_stage(join.step.done_mask)
        while stage.kind == "single" and stage.steps and isinstance(stage.steps[0].literal, Atom | Test):
            stage = self._schedule.get_stage(stage.steps[0].done_mask)
        return stage if stage.kind == "join" and any(step.comparisons for step in stage.steps) else first

    def _estimate_next_fan_out(self, join: JoinOperator, frame: Frame) -> float:
        stage = self._get_next_stage(join)
        return _estimate_fan_out(list(map(self.get_join, stage.steps)), frame) if stage.kind == "join" else 1.0

    def join_frame(self, done_mask: int, stage: Stage, joins: list[JoinOperator], frame: Frame) -> FrameStream:
        """Apply the best of `joins`, the operators of `stage`, after removing duplicate rows if that is profitable."""
        provenance = self._variant.context.provenance
        can_merge = provenance.idempotent or not self._variant.is_tagged
        if stage.is_projected and can_merge and frame.size * 8 >= tuning.LARGE_ROWS:
            deduplicator = self.deduplicators.setdefault(done_mask, FrameDeduplicator(provenance))
            if deduplicator.is_profitable and (
                stage.pending_join_count > 1 or _estimate_fan_out(joins, frame) >= tuning.BITSET_FAN_OUT
            ):
                frame = deduplicator(frame)
        if not frame.size:
            return ()
        if len(joins) == 1 or stage.kind == "cross":
            join = joins[0] if len(joins) == 1 else min(joins, key=_count_rows)
            return zip(join(frame), repeat(join.step.done_mask))
        return ((result, join.step.done_mask) for join, routed in _route_rows(joins, frame) for result in join(routed))


def _count_rows(join: JoinOperator) -> int:
    start, stop = join.view.get_range(join.scope)
    return stop - start


def _choose_scan(joins: list[JoinOperator]) -> JoinOperator:
    """Scan the largest atom and index the others, unless it is scanned repeatedly to match far fewer rows."""
    smallest, largest = min(joins, key=_count_rows), max(joins, key=_count_rows)
    if _count_rows(smallest) * 16 < _count_rows(largest):
        largest.view.scan_count += 1
        if largest.view.scan_count > 2:
            return smallest
    return largest


def _estimate_fan_out(joins: Sequence[JoinOperator], frame: Frame) -> float:
    """Estimate the mean number of matches per row of `frame`, in the join that has the fewest."""
    sample = frame.sample_rows(tuning.SAMPLE_ROWS)
    return min(float(join.count_matches(sample).mean()) for join in joins)


def _route_rows(joins: Sequence[JoinOperator], frame: Frame) -> Iterator[tuple[JoinOperator, Frame]]:
    """Send `frame` to the join with the fewest matches, or split it between two joins if that saves much more."""
    sample = frame.sample_rows(tuning.SAMPLE_ROWS)
    counts = [join.count_matches(sample) for join in joins]
    totals = [int(join_counts.sum()) for join_counts in counts]
    best = totals.index(min(totals))
    if totals[best] >= tuning.LARGE_ROWS or sample is not frame:
        savings = [totals[best] - int(np.minimum(counts[best], join_counts).sum()) for join_counts in counts]
        # Counting the matches of every row costs about as much as one match per row.
        if max(savings) > sample.size:
            pair = joins[best], joins[savings.index(max(savings))]
            first, second = (join.count_matches(frame) for join in pair)
            has_matches = (first > 0) & (second > 0)
            for join, mask in zip(pair, (first <= second, first > second), strict=True):
                yield from zip(repeat(join), frame.filter_rows(mask & has_matches, frame.columns))
            return
    yield joins[best], frame


class FrameDeduplicator:
    """Removes the bindings that have become duplicates at one stage, because a variable was projected away."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._seen: RowSet | None = None
        self._lock = threading.Lock()
        self._input_count = self._output_count = 0

    @property
    def is_profitable(self) -> bool:
        return self._input_count < 4 * tuning.LARGE_ROWS + 64 or 3 * self._output_count < 2 * self._input_count

    def __call__(self, frame: Frame) -> Frame:
        """Return the new rows of `frame`, possibly none. Tagged rows are merged only within the frame."""
        names = sorted(frame.columns)
        columns, factors = [frame.columns[name] for name in names], frame.tags + frame.recursive_tags
        has_unencoded_values = any(column.dtype == object for column in columns)
        if frame.bitsets is not None or has_unencoded_values or (factors and not self._provenance.distributive):
            return frame
        with self._lock:
            if (tags := conjoin_tags(self._provenance, factors)) is not None:
                table = merge_duplicates(Table(columns, frame.size, tags), self._provenance)
            else:
                self._seen = self._seen or RowSet(len(columns))
                start = self._seen.rows.size
                self._seen.add_rows(columns, frame.size)
                table = self._seen.rows.get_table(start)
            self._input_count += frame.size
            self._output_count += table.size
        result = Frame(dict(zip(names, table.columns, strict=True)), table.size)
        return result if table.tags is None else result.with_tags(table.tags, bool(frame.recursive_tags))
