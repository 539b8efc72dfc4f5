"""The lazy model-call operator: passes rows to a costly step in growing batches, until the result is determined.

The rows of each group are taken in the order of the stop condition, and then by a seeded hash of the call's inputs. A
batch adds at most half as many inputs as its group has used, so a group makes at most 1.5 times the calls of a
sequential search, in a logarithmic number of batches. The batches do not depend on the answer cache.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows, mark_run_starts
from neurodl.evaluator.expressions.frames import Frame
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.evaluator.storage.stop_tracker import CounterTable, StopTracker
from neurodl.ir.terms import Const, Var, get_variables
from neurodl.plan.early_stopping import StepStop
from neurodl.plan.nodes import get_literal_variables
from neurodl.plan.schedule import Step, get_input_variables
from neurodl.runtime.execution import Execution
from neurodl.values.hashing import get_quick_sort_keys


def get_batch_size[Count: (int, np.ndarray)](used_count: Count) -> Count:
    return used_count // 2 + 1


def hash_inputs(frame: Frame, step: Step, execution: Execution) -> np.ndarray:
    """Return a seeded int64 hash of the inputs that each row of `frame` passes to `step`."""
    variables = [variable for variable in _get_inputs(step) if frame.columns[variable.name].dtype != object]
    columns, types = [frame.columns[variable.name] for variable in variables], [var.type for var in variables]
    return get_quick_sort_keys(execution.dictionary, columns, types, frame.size, execution.options.seed)


def _get_inputs(step: Step) -> list[Var]:
    inputs = get_input_variables(step.literal) & step.bound
    return [variable for variable in get_literal_variables(step.literal) if variable in inputs]


class LazyCallOperator:
    """Selects the batches of one step of one clause. Its counts persist over all frames that reach the step."""

    def __init__(self, step: Step, stop: StepStop, variant: ClauseVariant, tracker: StopTracker) -> None:
        assert variant.sink.spec.stop is not None
        self._step, self._stop, self._tracker, self._head = step, stop, tracker, variant.clause.head
        self._condition, self._execution = variant.sink.spec.stop, variant.context.execution
        self._input_variables = _get_inputs(step)
        # By input: whether a batch has had it. By group id: the number of inputs that were new in its batches.
        self._inputs, self._group_usage = CounterTable(len(self._input_variables), 1), CounterTable(1, 1)
        self._has_made_calls = True

    def iter_batches(self, frame: Frame, is_only_frame: bool) -> Iterator[Frame]:
        """Yield the needed rows of `frame`. The caller must run each batch to the head before it takes the next.

        `is_only_frame` says that no other rows of the clause can add to the groups of `frame`.
        """
        variables = self._step.bound.intersection(get_variables(*self._head)).union(self._input_variables)
        if any(frame.columns[variable.name].dtype == object for variable in variables):
            yield frame
            return
        tracker, stats = self._tracker, self._execution.stats
        is_bounded = is_only_frame and tracker.is_single_clause and self._stop.is_head_bound
        for rows in self._iter_batch_rows(frame, is_bounded):
            call_count = stats.model_calls
            yield frame.take_rows(rows, frame.columns)
            self._has_made_calls = stats.model_calls > call_count

    def _get_head_column(self, frame: Frame, index: int) -> np.ndarray:
        if isinstance(term := self._head[index], Const):
            return self._execution.dictionary.encode_constants([term.value], term.type).repeat(frame.size)
        assert isinstance(term, Var)
        return frame.columns[term.name]

    def _iter_batch_rows(self, frame: Frame, is_bounded: bool) -> Iterator[np.ndarray]:
        tracker, key_count, size = self._tracker, self._condition.key_count, frame.size
        head = [
            self._get_head_column(frame, index)
            for index in range(len(self._head) if self._stop.is_head_bound else key_count)
        ]
        group_ids = tracker.groups.get_ids(head[:key_count], size)
        usage_ids = self._group_usage.get_ids([group_ids], size)
        input_ids = self._inputs.get_ids([frame.columns[variable.name] for variable in self._input_variables], size)
        order_columns = [self._get_head_column(frame, key.column) for key in self._stop.order]
        head_ids = tracker.rows.get_ids(head, size) if self._stop.is_head_bound and key_count < len(head) else None
        order, witnesses = self._sort_rows(frame, group_ids, order_columns, head_ids)
        [is_requested], [usage] = self._inputs.counters, self._group_usage.counters

        # Each undetermined group has the positions from its cursor to its end in `order`.
        cursors = starts = mark_run_starts(group_ids[order]).nonzero()[0]
        ends, is_pending = np.append(starts[1:], size), np.ones(size, dtype=bool)
        min_window = min(max(self._condition.thresholds, default=0), size) + 1
        while len(cursors):
            self._execution.check_limits(self._execution.operation_name)
            tracker.update_counts()
            # Only a window that grows with the progress is examined, which keeps the total work near linear.
            window_sizes = np.minimum(min_window + cursors - starts + usage[usage_ids[order[cursors]]], ends - cursors)
            positions, segments = (
                concatenate_ranges(cursors, window_sizes),
                np.arange(len(cursors)).repeat(window_sizes),
            )
            keep_mask = is_pending[positions]
            if head_ids is not None:
                keep_mask &= ~tracker.is_certain(head_ids[order[positions]])
            positions, segments, cursors = positions[keep_mask], segments[keep_mask], cursors + window_sizes
            is_first = mark_run_starts(segments)
            cursors[segments[is_first]] = positions[is_first]
            next_rows = order[np.minimum(cursors, ends - 1)]
            next_values = [column[next_rows] for column in order_columns]
            needed = tracker.count_needed_rows(
                group_ids[next_rows], next_values, ends - cursors if is_bounded else None
            )

            keep_mask = needed[segments] > 0
            if witnesses:
                keep_mask &= witnesses.get_batch_mask(positions, cursors[segments], needed[segments])
            positions, segments = positions[keep_mask], segments[keep_mask]
            if len(positions):
                rows = order[positions]
                is_new = (is_requested[input_ids[rows]] == 0) & _mark_first_rows([segments, input_ids[rows]])
                quotas = np.maximum(needed, self._cap_to_budget(get_batch_size(usage[usage_ids[next_rows]])))
                keep_mask = _cumsum_by_segment(is_new, segments) <= quotas[segments]
                rows, positions = rows[keep_mask], positions[keep_mask]
                np.add.at(usage, usage_ids[rows[is_new[keep_mask]]], 1)
                is_requested[input_ids[rows]], is_pending[positions] = 1, False
                yield rows
                needed[np.bincount(segments[keep_mask], minlength=len(cursors)) == ends - cursors] = 0
            is_active = (needed > 0) & (cursors < ends)
            starts, cursors, ends = starts[is_active], cursors[is_active], ends[is_active]

    def _sort_rows(
        self, frame: Frame, group_ids: np.ndarray, order_columns: list[np.ndarray], head_ids: np.ndarray | None
    ) -> tuple[np.ndarray, _WitnessPositions | None]:
        """Return the order in which to try the rows, and their positions if several of them derive one head row."""
        if _mark_first_rows([group_ids]).all():
            return group_ids.argsort(), None
        keys = [group_ids, *map(self._tracker.get_sort_keys, self._stop.order, order_columns)]
        hashes = hash_inputs(frame, self._step, self._execution)
        if head_ids is None or _mark_first_rows([head_ids]).all():
            return argsort_rows([*keys, hashes], frame.size), None
        # The rows of one head must be adjacent, and the lowest of their hashes is independent of the row order.
        head_ids, first_rows = group_rows([head_ids], frame.size)
        np.minimum.at(min_hashes := hashes[first_rows], head_ids, hashes)
        order = argsort_rows([*keys, min_hashes[head_ids], head_ids, hashes], frame.size)
        return order, _WitnessPositions(group_ids[order], head_ids[order])

    def _cap_to_budget(self, batch_sizes: np.ndarray) -> np.ndarray:
        """Keep speculative calls within the run's budgets. While the cache answers, batches keep growing instead."""
        options, stats = self._execution.options, self._execution.stats
        if options.dry_run or not self._has_made_calls:
            return batch_sizes
        call_count = 2**62 if options.max_calls is None else min(options.max_calls - stats.model_calls, 2**62)
        if options.max_cost is not None and stats.cost:
            call_cost = max((model.cost or 0) / max(model.calls, 1) for model in stats.models.values())
            # The gateway reserves the cost of the largest call, which exceeds this mean.
            call_count = int(min(call_count, (options.max_cost - stats.cost) / (1.5 * call_cost)))
        return np.minimum(batch_sizes, call_count // len(batch_sizes))


class _WitnessPositions:
    """For sorted rows of which several derive one head row: limits both the head rows and their witnesses per batch."""

    def __init__(self, group_ids: np.ndarray, head_ids: np.ndarray) -> None:
        self._head_ids = head_ids
        self._head_indices = _cumsum_by_segment(mark_run_starts(head_ids), group_ids) - 1
        self._witness_indices = _cumsum_by_segment(np.ones(len(head_ids), dtype=bool), head_ids) - 1

    def get_batch_mask(self, positions: np.ndarray, cursors: np.ndarray, needed: np.ndarray) -> np.ndarray:
        finished_heads, witness_indices = self._head_indices[cursors], self._witness_indices[positions]
        tried_counts = witness_indices[_get_segment_starts(self._head_ids[positions])]
        is_head_due = self._head_indices[positions] - finished_heads < np.maximum(
            needed, get_batch_size(finished_heads)
        )
        return is_head_due & (witness_indices < tried_counts + get_batch_size(tried_counts))


def _mark_first_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the first occurrence of each distinct row."""
    mask = np.zeros(len(columns[0]), dtype=bool)
    mask[group_rows(columns, len(mask))[1]] = True
    return mask


def _get_segment_starts(segments: np.ndarray) -> np.ndarray:
    """Return, for each element, the index at which its run of equal `segments` starts."""
    return np.maximum.accumulate(np.where(mark_run_starts(segments), np.arange(len(segments)), 0))


def _cumsum_by_segment(mask: np.ndarray, segments: np.ndarray) -> np.ndarray:
    totals = mask.cumsum()
    return totals - (totals - mask)[_get_segment_starts(segments)]
