"""Column lineage analysis for totals, which warns if set semantics may have merged rows before they are counted.

A *total* is a `sum`, `prod` or `avg` without `[args]`, which counts each match of its body. Two rows are one match if
they are equal in an input, or if a rule has projected away the columns in which they differ.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.ir.dependencies import find_components, find_reachable
from neurodl.ir.literals import Atom, Equal, PredicateCall, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import Aggregation, FactSet, Rule, TypedProgram
from neurodl.ir.terms import Const, Var, get_variables
from neurodl.plan.nodes import find_connected_variables


def check_totals(program: TypedProgram, report: DiagnosticReport) -> TypedProgram:
    """Warn about projections before totals. Return `program` with each total's `counted_relations` set."""
    if not any(map(_counts_matches, program.aggregations)):
        return program
    analysis = _TotalAnalysis(program, report)
    aggregations = []
    for aggregation in program.aggregations:
        if _counts_matches(aggregation):
            analysis.warn_of_projections(aggregation)
            aggregation = replace(aggregation, counted_relations=analysis.find_counted_relations(aggregation))
        aggregations.append(aggregation)
    return replace(program, aggregations=tuple(aggregations))


def _counts_matches(aggregation: Aggregation) -> bool:
    return aggregation.aggregator.per_binding and not aggregation.arg_count


class _TotalAnalysis:
    def __init__(self, program: TypedProgram, report: DiagnosticReport) -> None:
        self._relations, self._report = program.relations, report
        self._aggregations = {aggregation.relation: aggregation for aggregation in program.aggregations}
        self._rules: dict[str, list[Rule]] = {name: [] for name in program.relations}
        self._facts: dict[str, list[FactSet]] = {}
        for facts in program.facts:
            self._facts.setdefault(facts.relation, []).append(facts)
        for rule in program.rules:
            self._rules[rule.relation].append(rule)
        self._copied = _find_copied_relations(self._rules)

    def find_counted_relations(self, total: Aggregation) -> tuple[str, ...]:
        return tuple(sorted(name for name in find_reachable(self._copied, [total.source]) if not is_generated(name)))

    def warn_of_projections(self, total: Aggregation) -> None:
        """Follow the summed column back through the rules, and report each one that may merge its rows."""
        worklist = [(total.source, total.key_count)]
        visited = set(worklist)
        while worklist:
            relation, column = worklist.pop()
            for rule in self._rules[relation]:
                for atom, value_columns in _find_value_sources(rule, column):
                    # The total's own body retains every variable.
                    if relation != total.source:
                        self._check_projection(total, rule, atom, value_columns)
                    sources = {(atom.relation, index) for index in value_columns} - visited
                    visited |= sources
                    worklist += sorted(sources)

    def _check_projection(self, total: Aggregation, rule: Rule, atom: Atom, value_columns: list[int]) -> None:
        # A variable also counts as retained if a retained key determines it.
        retained, previous_count = _find_linked_variables(rule, get_variables(*rule.head)), -1
        while previous_count < len(retained):
            previous_count = len(retained)
            for other in _get_atoms(rule):
                ignored = _find_dropped_columns(other, retained) + (value_columns if other is atom else [])
                if self._has_key(other, ignored):
                    if other is atom:
                        return
                    retained.update(get_literal_variables(other))
        if dropped := _find_dropped_columns(atom, retained):
            name = self._get_column_name(atom, dropped[0])
            aggregation = self._aggregations.get(atom.relation)
            self._report.add(
                codes.PROJECTION_BEFORE_TOTAL,
                atom.span,
                column=f"column `{name}`" if name else f"column {dropped[0] + 1}",
                source=aggregation.aggregator.name if aggregation else atom.relation,
                name=rule.relation,
                aggregator=total.aggregator.name,
                notes=[f"the total is at {total.span}"],
            )

    def _has_key(self, atom: Atom, ignored_columns: list[int]) -> bool:
        """Return whether the other columns of `atom` are known to identify its rows."""
        columns = [index for index in range(len(atom.args)) if index not in ignored_columns]
        relation = self._relations[atom.relation]
        if aggregation := self._aggregations.get(atom.relation):
            return set(range(aggregation.key_count)) <= set(columns)
        if relation.file and relation.file.options.get("row_number") and 0 in columns:
            return True
        fact_sets = self._facts.get(atom.relation)
        if fact_sets and not (relation.file or self._rules[atom.relation]):
            rows = {row for facts in fact_sets for row in zip(*facts.columns, strict=True)}
            return len({tuple(row[index] for index in columns) for row in rows}) == len(rows)
        key_names = "id", f"{atom.relation}_id", f"{atom.relation.removesuffix('s')}_id"
        return any(self._get_column_name(atom, index).lower() in key_names for index in columns)

    def _get_column_name(self, atom: Atom, index: int) -> str:
        argument = atom.args[index]
        variable_name = argument.name if isinstance(argument, Var) and not is_generated(argument.name) else ""
        columns = self._relations[atom.relation].columns
        return (columns[index].name or variable_name) if index < len(columns) else ""


def _find_copied_relations(rules: dict[str, list[Rule]]) -> dict[str, list[str]]:
    """Map each relation to the relations whose rows its `rules` copy with all their columns."""
    copied: dict[str, list[str]] = {name: [] for name in rules}
    projected: dict[str, list[str]] = {name: [] for name in rules}
    for name, relation_rules in rules.items():
        for rule in relation_rules:
            retained = _find_linked_variables(rule, get_variables(*rule.head))
            for atom in _get_atoms(rule):
                (projected if _find_dropped_columns(atom, retained) else copied)[name].append(atom.relation)
    for component in map(set, find_components({name: copied[name] + projected[name] for name in rules})):
        # A recursion that drops columns, such as a transitive closure, merges equal rows by design.
        if any(component.intersection(projected[name]) for name in component):
            copied |= {name: [] for name in component}
    return copied


def _get_atoms(rule: Rule) -> list[Atom]:
    return [literal for literal in rule.body if isinstance(literal, Atom) and not literal.negated]


def _find_dropped_columns(atom: Atom, retained: set[Var]) -> list[int]:
    return [index for index, arg in enumerate(atom.args) if not (isinstance(arg, Const) or arg in retained)]


def _find_linked_variables(rule: Rule, start: list[Var]) -> set[Var]:
    """Return `start` and the variables that equations and foreign predicates compute them from."""
    computations = [set(get_literal_variables(node)) for node in rule.body if isinstance(node, Equal | PredicateCall)]
    return find_connected_variables(start, computations)


def _find_value_sources(rule: Rule, column: int) -> Iterator[tuple[Atom, list[int]]]:
    """Yield each atom that contributes to the head's `column`, with the columns that do."""
    operands = _find_linked_variables(rule, get_variables(rule.head[column]))
    for atom in _get_atoms(rule):
        if value_columns := [index for index, arg in enumerate(atom.args) if arg in operands]:
            yield atom, value_columns
