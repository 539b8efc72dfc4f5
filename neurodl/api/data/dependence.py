"""Dependence between the uncertain rows of a result, from the connected components of the derivation graph.

A later run that takes the rows as facts uses it to keep their exclusion groups, and to reject other correlations.
"""

import threading
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.foreign.provenance import Provenance
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options

if TYPE_CHECKING:
    from neurodl.probability.graph.derivation_graph import DerivationGraph

CERTAIN = -1
# The relative rounding error allowed between the probability of a disjunction and the sum of its terms.
_TOLERANCE = 1e-12
# The analysis adds gates to a graph that all relations of a result share.
_GRAPH_LOCK = threading.Lock()


class Lineage(Struct, eq=False):
    """A relation with the tags that the evaluator gave it. Without a `graph`, their events are unknown."""

    execution_id: bytes
    table: Table
    graph: DerivationGraph | None = None
    evidence: np.ndarray | None = None


class Dependence(Struct, eq=False):
    """A partition of a relation's rows into components that share no random variable."""

    execution_id: bytes
    # For each row: its component or `CERTAIN`, and whether the rows of that component are mutually exclusive.
    components: np.ndarray
    is_exclusive: np.ndarray
    # The random variables of the run that the rows depend on, and the component of each.
    variables: np.ndarray
    variable_components: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Dependence:
        components = self.components[indices]
        is_used = np.isin(self.variable_components, components)
        variables = self.variables[is_used], self.variable_components[is_used]
        return Dependence(self.execution_id, components, self.is_exclusive[indices], *variables)

    def is_representable(self) -> bool:
        """Return whether independent events and exclusion groups describe the rows exactly."""
        independent_components = self.components[(self.components != CERTAIN) & ~self.is_exclusive]
        return len(np.unique(independent_components)) == len(independent_components)

    def get_exclusion_groups(self) -> np.ndarray | None:
        singleton_groups = -1 - np.arange(len(self.components))
        return np.where(self.is_exclusive, self.components, singleton_groups) if self.is_exclusive.any() else None

    def shares_variables(self, other: Dependence) -> bool:
        return self.execution_id == other.execution_id and bool(np.isin(self.variables, other.variables).any())


def capture_lineage(table: Table, provenance: Provenance, execution_id: bytes) -> Lineage | None:
    """Retain the inputs of `analyze_dependence`, which runs only if the relation is used as facts or pickled."""
    if table.tags is None or provenance.report_kind != "probability":
        return None
    from neurodl.probability.provenances.graph_provenance import GraphProvenance

    if isinstance(provenance, GraphProvenance):
        return Lineage(execution_id, table, provenance.graph, provenance.evidence)
    return Lineage(execution_id, table)


def analyze_dependence(lineage: Lineage, rows: Table, probabilities: np.ndarray) -> Dependence:
    """Partition `rows`, a subset of `lineage.table` in any order, which have these `probabilities`."""
    uncertain = np.flatnonzero(probabilities != 1)
    components, is_exclusive = np.full(rows.size, CERTAIN), np.zeros(rows.size, dtype=bool)
    graph, table = lineage.graph, lineage.table
    if graph is None or lineage.evidence is None or table.tags is None:
        components[uncertain] = 0
        return Dependence(lineage.execution_id, components, is_exclusive, np.array([0]), np.array([0]))

    from neurodl.probability.graph import traversal
    from neurodl.probability.graph.derivation_graph import LEAF

    columns = list(map(np.append, table.columns, rows.columns))
    row_ids, first_indices = group_rows(columns, table.size + rows.size)
    tags = table.tags[first_indices[row_ids[table.size :]]][uncertain]
    with _GRAPH_LOCK:
        # Evidence makes the events that it depends on dependent on one another.
        nodes = np.flatnonzero(traversal.find_descendants(graph, np.append(tags, lineage.evidence) >> 1))
        labels = traversal.label_components(graph, nodes)
        leaves = nodes[graph.kind[nodes] == LEAF]
        components[uncertain] = labels[tags >> 1]
        # Probabilities that sum above 1 rule exclusion out without the solver.
        groups = np.unique(components[uncertain], return_inverse=True)[1]
        totals = np.bincount(groups, probabilities[uncertain])
        may_be_exclusive = ((np.bincount(groups) > 1) & (totals < 1 + 1e-6))[groups]
        if (indices := np.flatnonzero(may_be_exclusive)).size:
            is_exclusive[uncertain[indices]] = _test_exclusion(graph, lineage.evidence, tags[indices], groups[indices])
        return Dependence(lineage.execution_id, components, is_exclusive, graph.value[leaves], labels[leaves])


def _test_exclusion(graph: DerivationGraph, evidence: np.ndarray, tags: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each tag whether its group is mutually exclusive: its disjunction has the summed probability."""
    from neurodl.probability.provenances.exact import ExactProvenance

    distinct_groups, groups = np.unique(groups, return_inverse=True)
    with Execution(Options(quiet=True)) as execution:
        exact = ExactProvenance(execution)
        exact.graph, exact.evidence = graph, evidence
        values = exact.report_tags(np.append(tags, exact.disjoin_groups(tags, groups, len(distinct_groups)))).values
    totals = np.bincount(groups, values[: len(tags)])
    return np.isclose(totals, values[len(tags) :], rtol=_TOLERANCE, atol=0)[groups]
