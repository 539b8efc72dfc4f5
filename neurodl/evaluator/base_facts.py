"""Loads the base facts of a relation: those written in the program, external inputs, entities and rejected rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.events import create_events, name_events
from neurodl.evaluator.storage.tagged_tables import filter_table, merge_duplicates
from neurodl.foreign.rows import InputRows
from neurodl.ir.program import FactSet
from neurodl.plan.nodes import RelationSpec
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import Type

type InputLoaders = Mapping[str, Callable[[], InputRows]]


def encode_facts(facts: FactSet, types: Sequence[Type], dictionary: ValueDictionary, origin: str = "") -> InputRows:
    weights = None if facts.weights is None else np.array(facts.weights, dtype=np.float64)
    groups = np.zeros(facts.size, dtype=np.int64) if facts.exclusive else None
    return InputRows(list(map(dictionary.encode_constants, facts.columns, types)), facts.size, origin, weights, groups)


def _has_equal_certain_rows(rows: InputRows | None) -> bool:
    """Return whether `rows` has certain duplicates. Uncertain duplicates are alternative causes of one tuple."""
    if rows is None or rows.weights is None or rows.groups is not None:
        return False
    indices = np.flatnonzero(np.isnan(rows.weights) | (rows.weights == 1))
    return len(group_rows([column[indices] for column in rows.columns], len(indices))[1]) < len(indices)


class BaseFactLoader:
    def __init__(self, inputs: InputLoaders, context: EvaluationContext) -> None:
        self._inputs, self._context = inputs, context
        # By input name: its file, if duplicate records were merged, which would make `count` and `sum` too low.
        self.merged_origins: dict[str, str] = {}
        execution = context.execution
        for variant, rows in context.plan.entities.items():
            if rows:
                types = (Type.ENTITY, *context.plan.variants[variant])
                columns = list(map(execution.dictionary.encode_constants, zip(*rows, strict=True), types))
                execution.database.entities.add_entities(variant, columns)

    def load_tables(self, spec: RelationSpec) -> list[Table]:
        """Return the non-empty tables of base facts for `spec`. Each has distinct rows."""
        return [table for table in self._iter_tables(spec) if table.size]

    def _iter_tables(self, spec: RelationSpec) -> Iterator[Table]:
        context = self._context
        for facts in spec.facts:
            yield self._build_table(encode_facts(facts, spec.types, context.execution.dictionary), facts.span, spec)
        if spec.input:
            rows = replace(self._inputs[spec.input]())
            tagged_rows = replace(rows) if rows.weights is not None else None
            table = self._build_table(rows, rows.origin, spec)
            has_merged = rows.are_records and table.size < rows.size
            if has_merged and (table.tags is None or _has_equal_certain_rows(tagged_rows)):
                self.merged_origins[spec.input] = rows.origin
            yield table
        if spec.variant and (created := context.execution.database.entities.get_rows_since(spec.variant, 0)):
            yield created
        if spec.holds_failures:
            yield from context.rejected_rows.get(spec.name, ())

    def _build_table(self, rows: InputRows, origin: object, spec: RelationSpec) -> Table:
        """Tag and deduplicate `rows`. It clears `rows.columns`, so that a large input is never held twice."""
        table, provenance = Table(rows.columns, rows.size), self._context.provenance
        if rows.size and self._context.tracks_tags and (rows.weights is not None or rows.groups is not None):
            weights = np.full(rows.size, np.nan) if rows.weights is None else rows.weights
            tags = create_events(provenance, weights, rows.groups, origin) if rows.tags is None else rows.tags
            identity_columns = slice(rows.copy_column_count, None)
            name_events(provenance, tags, spec.label, rows.columns[identity_columns], spec.types[identity_columns])
            table = filter_table(Table(rows.columns, rows.size, tags), provenance.get_viable_mask(tags))
        rows.columns = []
        return merge_duplicates(table, provenance, consume=True)
