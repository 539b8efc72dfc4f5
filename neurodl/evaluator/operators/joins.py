"""Index nested-loop join of a frame with an atom, and anti-join with a negated atom.

A join that binds no variable is a set-membership test. A join with many matches per row may be narrowed by a range
index, or may read the relation as bitset rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from neurodl import tuning
from neurodl.columns.bitset_rows import is_bitset_profitable
from neurodl.columns.distinct import deduplicate_rows
from neurodl.columns.groups import expand_ranges
from neurodl.columns.index import JoinIndex
from neurodl.columns.table import Table
from neurodl.evaluator.expressions.formulas import EncodedColumns, encode_variables
from neurodl.evaluator.expressions.frames import Frame, concatenate_frames
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.evaluator.operators.range_join import RangeJoin
from neurodl.evaluator.storage.views import RowScope
from neurodl.foreign.provenance import Provenance
from neurodl.ir.terms import get_variables
from neurodl.plan.nodes import get_atom
from neurodl.plan.schedule import Step


class JoinOperator:
    def __init__(self, step: Step, variant: ClauseVariant) -> None:
        atom, provenance = get_atom(step.literal), variant.context.provenance
        assert atom is not None
        self.step, self.view, self.scope = step, variant.views[step.index], variant.get_scope(step.index)
        self._provenance, self._dictionary = provenance, provenance.execution.dictionary
        self._is_negated, self._is_recursive = atom.negated, variant.is_recursive(step.index)
        self._is_tagged = self.view.relation.is_tagged and (provenance.supports_negation or not atom.negated)
        # The view has one column for each of these.
        self._variables = variables = get_variables(*atom.args)
        self._key_variables = [variable for variable in variables if variable in step.bound]
        outputs = {variable.name: column for column, variable in enumerate(variables) if variable not in step.bound}
        self._outputs = [(name, column) for name, column in outputs.items() if name in step.live_names]
        self._kept_names = [name for name in step.live_names if name not in outputs]
        # The member set has all rows whatever the scope, so using it may repeat a derivation.
        can_ignore_scope = self.scope is RowScope.ALL or provenance.idempotent
        self._is_membership_test = not outputs and not self._is_tagged and can_ignore_scope
        # The view's column of the clause's bitset variable, if this step binds that variable.
        self.bitset_column = outputs.get(variant.bitset_variable.name) if variant.bitset_variable else None
        can_skip_matches = provenance.distributive and not self._is_tagged
        self._range_join = (step.comparisons and RangeJoin(step, variables, variant, can_skip_matches)) or None
        # If the new variable only has to differ from some value, then one of any two distinct matches does.
        self._needs_two_matches = step.only_differs and can_skip_matches and not self.view.relation.allows_duplicates
        self._uses_bitsets, self._min_bitset_rows = False, 0
        self._cached_indexes: tuple[tuple[int, int, bool], list[JoinIndex]] = (-1, -1, False), []

    def __call__(self, frame: Frame) -> Iterable[Frame]:
        columns, overflow_mask = keys = encode_variables(self._dictionary, frame, self._key_variables)
        if self._is_membership_test:
            is_present = self.view.get_member_set().contains_rows(columns, frame.size)
            is_present = is_present if overflow_mask is None else is_present & ~overflow_mask
            return frame.filter_rows(~is_present if self._is_negated else is_present, self._kept_names)
        if self._is_negated:
            matches = [
                (np.arange(frame.size) if rows is None else rows, self._take_tags(index, positions))
                for index in self._get_indexes(False)
                for rows, positions in self._iter_pairs(frame, index, keys)
            ]
            return negate_matches(frame, self._kept_names, matches, self._provenance)
        if self.bitset_column is not None and not self._uses_bitsets:
            self._consider_bitsets(frame, self.bitset_column)
        use_bitsets = self._uses_bitsets
        indexes = self._get_indexes(use_bitsets)
        if len(indexes) == 1:
            return self._probe_index(frame, indexes[0], keys, use_bitsets)
        return _coalesce_frames(
            chunk for index in indexes for chunk in self._probe_index(frame, index, keys, use_bitsets)
        )

    def count_matches(self, frame: Frame) -> np.ndarray:
        """Return an upper bound on the number of matches of each row."""
        keys = encode_variables(self._dictionary, frame, self._key_variables)[0]
        total = np.zeros(frame.size, dtype=np.int64)
        for index in self._get_indexes(self._uses_bitsets):
            starts, counts, range_join = self._find_ranges(frame, index, keys)
            total += range_join.count_matches(frame, index, starts, counts) if range_join else counts
        return total

    def create_frame(self, table: Table) -> Frame:
        """Convert rows of the view to bindings, for the step that starts a clause."""
        frame = Frame({name: table.columns[column] for name, column in self._outputs}, table.size)
        return frame if table.tags is None else frame.with_tags(self.view.resolve_tags(table.tags), self._is_recursive)

    def _get_indexes(self, use_bitsets: bool) -> list[JoinIndex]:
        relation = self.view.relation
        version, indexes = self._cached_indexes
        if version != (relation.delta_start, relation.size, use_bitsets):
            key_columns = tuple(map(self._variables.index, self._key_variables))
            indexes = self.view.get_indexes(key_columns, self.scope, self.bitset_column if use_bitsets else None)
            self._cached_indexes = (relation.delta_start, relation.size, use_bitsets), indexes
        return indexes

    def _consider_bitsets(self, frame: Frame, column: int) -> None:
        """Switch to indexes of bitset rows if a sample of the matches shows that `column` packs densely."""
        if frame.size * tuning.SAMPLE_ROWS < tuning.LARGE_ROWS:
            return
        if (row_count := self.view.get_range(self.scope)[1]) < self._min_bitset_rows:
            return
        sample = frame.sample_rows(tuning.SAMPLE_ROWS)
        keys, fan_out = encode_variables(self._dictionary, sample, self._key_variables)[0], 0.0
        for index in self._get_indexes(False):
            starts, counts = index.find_ranges(keys, sample.size)
            fan_out += counts.sum() / sample.size
            if fan_out >= tuning.BITSET_FAN_OUT and fan_out * frame.size >= tuning.LARGE_ROWS:
                for rows, positions in islice(expand_ranges(starts, counts, 8 * tuning.SAMPLE_ROWS), 1):
                    packed = deduplicate_rows(Table([rows, index.get_column(column).take(positions) >> 6], len(rows)))
                    self._uses_bitsets = is_bitset_profitable(fan_out, len(rows), packed.size)
                # Bitsets get denser as the relation grows, so try again when it has doubled.
                self._min_bitset_rows = 2 * row_count
                return

    def _probe_index(self, frame: Frame, index: JoinIndex, keys: EncodedColumns, use_bitsets: bool) -> Iterator[Frame]:
        for rows, positions in self._iter_pairs(frame, index, keys):
            joined = frame.take_rows(rows, self._kept_names)
            for name, column in self._outputs:
                joined.columns[name] = index.get_column(column).take(positions)
            if self._is_tagged:
                joined = joined.with_tags(self._take_tags(index, positions), self._is_recursive)
            elif use_bitsets:
                joined.bitsets = index.get_column(len(self._variables)).take(positions)
            yield joined

    def _take_tags(self, index: JoinIndex, positions: np.ndarray) -> np.ndarray:
        return self.view.resolve_tags(index.get_column(-1).take(positions))

    def _find_ranges(
        self, frame: Frame, index: JoinIndex, keys: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, RangeJoin | None]:
        """Return the start and count of each row's matches, and the range join if it should narrow them."""
        starts, counts = index.find_ranges(keys, frame.size)
        if self._needs_two_matches:
            np.minimum(counts, 2, out=counts)
        join = self._range_join
        is_large = join and counts.sum() >= tuning.LARGE_ROWS // 8 + tuning.RANGE_JOIN_FAN_OUT * frame.size
        return starts, counts, join if join and is_large and join.is_applicable(frame) else None

    def _iter_pairs(
        self, frame: Frame, index: JoinIndex, keys: EncodedColumns
    ) -> Iterable[tuple[np.ndarray | None, np.ndarray]]:
        """Yield matching rows of `frame` and positions in `index`. Rows of None means each row exactly once."""
        columns, overflow_mask = keys
        starts, counts, range_join = self._find_ranges(frame, index, columns)
        if overflow_mask is not None:
            counts[overflow_mask] = 0
        if range_join:
            return range_join.iter_pairs(frame, index, starts, counts)
        if not index.is_unique:
            return expand_ranges(starts, counts, tuning.CHUNK_ROWS)
        if np.count_nonzero(counts) == frame.size:
            return ((None, starts),)
        rows = counts.astype(bool).nonzero()[0]
        return ((rows, starts.take(rows)),) if len(rows) else ()


def _coalesce_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Merge the small frames that come from several index segments, because each later step has a cost per frame."""
    pending: list[Frame] = []
    pending_count = 0
    for frame in frames:
        if pending and pending_count + frame.size > tuning.CHUNK_ROWS:
            yield concatenate_frames(pending)
            pending, pending_count = [], 0
        pending.append(frame)
        pending_count += frame.size
    if pending:
        yield concatenate_frames(pending)


def negate_matches(
    frame: Frame, names: Iterable[str], matches: Sequence[tuple[np.ndarray, np.ndarray | None]], provenance: Provenance
) -> Iterable[Frame]:
    """Negate `matches`, chunks of (rows of `frame`, tags). A certain match drops its row, and any other tags it."""
    if not matches:
        return (frame.take_rows(None, names),)
    rows = np.concatenate([rows for rows, _ in matches])
    is_matched = np.zeros(frame.size, dtype=bool)
    is_matched[rows] = True
    tag_chunks = [tags for _, tags in matches if tags is not None]
    if not tag_chunks or not provenance.supports_negation:
        return frame.filter_rows(~is_matched, names)
    tags, count = np.concatenate(tag_chunks), int(np.count_nonzero(is_matched))
    if count < len(rows):
        tags = provenance.disjoin_groups(tags, (is_matched.cumsum() - 1).take(rows), count)
        rows = is_matched.nonzero()[0]
    negations = provenance.create_true_tags(frame.size)
    negations[rows] = provenance.negate_tags(tags)
    return frame.with_tags(negations).filter_rows(provenance.get_viable_mask(negations), names)
