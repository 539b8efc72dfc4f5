"""Relational operations on tables that combine the rows' provenance tags: deduplication, selection and pairing."""

from functools import partial

import numpy as np

from neurodl import tuning
from neurodl.columns.distinct import deduplicate_rows
from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.evaluator.threads import get_thread_count, run_in_threads
from neurodl.foreign.provenance import Provenance


def ensure_tags(table: Table, provenance: Provenance) -> Table:
    """Return `table` with tags. Untagged rows are certain, so they get true tags."""
    return Table(table.columns, table.size, provenance.create_true_tags(table.size)) if table.tags is None else table


def merge_duplicates(table: Table, provenance: Provenance, consume: bool = False) -> Table:
    """Return each distinct row once, with the disjunction of its tags. `consume` is as in `deduplicate_rows`."""
    if table.tags is None:
        execution = provenance.execution
        thread_count = get_thread_count(execution) if table.size > 4 * tuning.CHUNK_ROWS else 1
        return deduplicate_rows(table, partial(run_in_threads, thread_count=thread_count, execution=execution), consume)
    group_ids, first_rows = group_rows(table.columns, table.size)
    if len(first_rows) == table.size:
        return table
    tags = provenance.disjoin_groups(table.tags, group_ids, len(first_rows))
    return Table([column.take(first_rows) for column in table.columns], len(first_rows), tags)


def filter_table(table: Table, mask: np.ndarray | None) -> Table:
    return table if mask is None or mask.all() else table.take_rows(mask.nonzero()[0])


def zip_tables(left: Table, right: Table, provenance: Provenance) -> Table:
    """Concatenate row `i` of `left` with row `i` of `right`, conjoin their tags, and drop the false rows."""
    tags = right.tags if left.tags is None else left.tags
    if left.tags is not None and right.tags is not None and left.size:
        tags = provenance.conjoin_tags([left.tags, right.tags])
    table = Table([*left.columns, *right.columns], right.size, tags)
    return table if tags is None else filter_table(table, provenance.get_viable_mask(tags))
